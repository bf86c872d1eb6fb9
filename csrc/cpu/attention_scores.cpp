// Attention's softmax and its gradient, with one head per lane.
#include "cpu/attention_scores.h"

#include <cmath>

#include "common/graph_attention.h"
#include "cpu/parallel.h"
#include "cpu/vector_math.h"

namespace mlic::cpu {
namespace {

// An edge's score, share and dropout, for the kLanes heads from `head` on, in one sample.
class Scores {
 public:
  Scores(const Attention& a, int64_t sample, int64_t head)
      : source_(a.source_score),
        target_(a.target_score),
        bias_(a.edge_bias),
        first_(sample * a.nodes * a.heads + head),
        heads_(a.heads),
        lanes_(a.heads - head),
        slope_(a.negative_slope),
        // The mean over heads rides on the same factor as dropout's scale.
        scale_((a.seed ? a.keep_scale : 1.0f) / (a.concat ? 1 : a.heads)),
        threshold_(a.seed ? a.drop_threshold : 0),
        key_(a.seed ? dropout_key(*a.seed, sample, Words(kLane + int32_t(head))) : Words{}) {}

  // A node's lanes of a [batch, nodes, heads] tensor.
  MLIC_INLINE Vec get(const float* from, int64_t node) const {
    return load(from + first_ + node * heads_, lanes_);
  }
  MLIC_INLINE void set(float* to, int64_t node, Vec value) const {
    store(to + first_ + node * heads_, value, lanes_);
  }
  MLIC_INLINE int64_t lanes() const { return lanes_; }

  MLIC_INLINE Vec raw(int64_t target, int64_t source) const {
    return get(target_, target) + get(source_, source);
  }
  MLIC_INLINE Vec slope(Vec raw) const { return raw > 0.0f ? splat(1) : splat(slope_); }
  MLIC_INLINE Vec score(Vec raw, int64_t edge) const {
    const Vec leaky = raw > 0.0f ? raw : raw * slope_;
    return bias_ ? leaky + bias_[edge] : leaky;
  }
  MLIC_INLINE Vec dropped(Vec share, int64_t edge) const {
    share *= scale_;
    return threshold_ ? keep(Ints(dropout_draw(key_, edge)) >= threshold_, share) : share;
  }

 private:
  const float *source_, *target_, *bias_;
  int64_t first_, heads_, lanes_;
  float slope_, scale_;
  int32_t threshold_;
  Words key_;
};

struct Softmax {
  Vec peak, inverse_sum;

  MLIC_INLINE Vec share(Vec score) const { return Math::exp(score - peak) * inverse_sum; }
};

// The statistics of `count` scores, `stride` floats apart. Each is replaced by exp(score - peak).
MLIC_INLINE Softmax exponentiate(float* scores, int64_t stride, int64_t count) {
  Vec peak = splat(-INFINITY), total{};
  for (int64_t k = 0; k < count; ++k) {
    const Vec score = load(scores + k * stride);
    peak = score > peak ? score : peak;
  }
  peak = keep(peak != -INFINITY, peak);
  for (int64_t k = 0; k < count; ++k) {
    const Vec weight = Math::exp(load(scores + k * stride) - peak);
    store(scores + k * stride, weight);
    total += weight;
  }
  return {peak, keep(total != 0.0f, 1.0f / total)};
}

// The sum of `term(k)` over [begin, end), in pieces so that a hub's rounding error stays small.
template <class Term>
MLIC_INLINE Vec sum_over(int64_t begin, int64_t end, Term&& term) {
  Vec total{};
  for (int64_t piece = begin; piece < end; piece += kSegment) {
    Vec part{};
    for (int64_t k = piece; k < lesser(end, piece + kSegment); ++k) part += term(k);
    total += part;
  }
  return total;
}

// By target: through the softmax, which turns each pull into the gradient of the raw score.
void target_gradients(const AttentionBackward& call, int64_t row, float* pulls) {
  const Attention& a = call.inputs;
  const int64_t begin = a.rows.ptr[row], end = a.rows.ptr[row + 1], heads = a.heads;
  const int64_t *source = a.rows.index, *edge = a.rows.edge;
  float* grad_bias = call.grad_bias;
  for (int64_t k = begin; grad_bias && k < end; ++k) grad_bias[edge[k]] = 0;
  for (int64_t sample = 0; sample < a.batch; ++sample) {
    for (int64_t head = 0; head < heads; head += kLanes) {
      const Scores scores(a, sample, head);
      const Softmax softmax{scores.get(call.peak, row), scores.get(call.inverse_sum, row)};
      const int64_t lanes = scores.lanes();
      float* pull = pulls + sample * a.edges * heads + head;
      const auto pull_of = [&](int64_t k) { return load(pull + edge[k] * heads, lanes); };
      const Vec row_pull = sum_over(begin, end, pull_of);
      const Vec grad_target = sum_over(begin, end, [&](int64_t k) {
        const Vec raw = scores.raw(row, source[k]);
        const Vec grad_score = pull_of(k) - softmax.share(scores.score(raw, edge[k])) * row_pull;
        if (grad_bias) grad_bias[edge[k]] += sum(keep(kLane < int32_t(lanes), grad_score));
        const Vec grad_raw = grad_score * scores.slope(raw);
        store(pull + edge[k] * heads, grad_raw, lanes);
        return grad_raw;
      });
      scores.set(call.grad_target, row, grad_target);
    }
  }
}

void source_gradients(const AttentionBackward& call, int64_t node, const float* grad_raw) {
  const Attention& a = call.inputs;
  const int64_t sample = node / a.nodes, *ptr = a.columns.ptr + node % a.nodes;
  for (int64_t head = 0; head < a.heads; head += kLanes) {
    const float* from = grad_raw + sample * a.edges * a.heads + head;
    const Vec total = sum_over(ptr[0], ptr[1], [&](int64_t k) {
      return load(from + a.columns.edge[k] * a.heads, a.heads - head);
    });
    store(call.grad_source + node * a.heads + head, total, a.heads - head);
  }
}

}  // namespace

template <>
void AttentionScores<kVariant>::long_row_statistics(const AttentionForward& call, int threads) {
  const Attention& a = call.inputs;
  const Csr& rows = a.rows;
  parallel_for(threads, a.batch * rows.num_segments, [&](int64_t item, int) {
    if (!starts_a_row(rows, item % rows.num_segments)) return;
    const int64_t row = rows.segments[2 * (item % rows.num_segments)];
    const int64_t begin = rows.ptr[row], end = rows.ptr[row + 1];
    for (int64_t head = 0; head < a.heads; head += kLanes) {
      const Scores scores(a, item / rows.num_segments, head);
      const auto score = [&](int64_t k) {
        return scores.score(scores.raw(row, rows.index[k]), rows.edge[k]);
      };
      Vec peak = splat(-INFINITY);
      for (int64_t k = begin; k < end; ++k) peak = score(k) > peak ? score(k) : peak;
      peak = keep(peak != -INFINITY, peak);
      const Vec total = sum_over(begin, end, [&](int64_t k) { return Math::exp(score(k) - peak); });
      scores.set(call.peak, row, peak);
      scores.set(call.inverse_sum, row, keep(total != 0.0f, 1.0f / total));
    }
  });
}

template <>
void AttentionScores<kVariant>::row_shares(const AttentionForward& call, const Piece& piece,
                                           float* shares, int64_t stride) {
  const Attention& a = call.inputs;
  const int64_t *source = a.rows.index + piece.begin, *edge = a.rows.edge + piece.begin;
  for (int64_t head = 0; head < a.heads; head += kLanes) {
    const Scores scores(a, piece.sample, head);
    float* share = shares + head;
    for (int64_t k = 0; k < piece.count; ++k) {
      store(share + k * stride, scores.score(scores.raw(piece.row, source[k]), edge[k]));
    }
    Softmax softmax;
    if (piece.whole) {
      softmax = exponentiate(share, stride, piece.count);
      scores.set(call.peak, piece.row, softmax.peak);
      scores.set(call.inverse_sum, piece.row, softmax.inverse_sum);
    } else {
      softmax = {scores.get(call.peak, piece.row), scores.get(call.inverse_sum, piece.row)};
    }
    for (int64_t k = 0; k < piece.count; ++k) {
      const Vec held = load(share + k * stride);
      const Vec before = piece.whole ? held * softmax.inverse_sum : softmax.share(held);
      store(share + k * stride, scores.dropped(before, edge[k]));
    }
  }
}

template <>
void AttentionScores<kVariant>::column_shares(const AttentionBackward& call, const Piece& piece,
                                              const float* dots, float* shares, int64_t stride,
                                              float* pulls) {
  const Attention& a = call.inputs;
  const int64_t *target = a.columns.index + piece.begin, *edge = a.columns.edge + piece.begin;
  const int64_t heads = a.heads, source = piece.row, count = piece.count;
  const float *peak = call.peak, *inverse_sum = call.inverse_sum;
  for (int64_t head = 0; head < heads; head += kLanes) {
    const Scores scores(a, piece.sample, head);
    float* pull = pulls + piece.sample * a.edges * heads + head;
    for (int64_t k = 0; k < count; ++k) {
      const int64_t i = target[k];
      const Softmax softmax{scores.get(peak, i), scores.get(inverse_sum, i)};
      const Vec score = scores.score(scores.raw(i, source), edge[k]);
      const Vec share = scores.dropped(softmax.share(score), edge[k]);
      store(shares + k * stride + head, share);
      const Vec dot = load(dots + k * stride + head, scores.lanes());
      store(pull + edge[k] * heads, share * dot, scores.lanes());
    }
  }
}

template <>
void AttentionScores<kVariant>::gradients(const AttentionBackward& call, float* pulls,
                                          int threads) {
  const Attention& a = call.inputs;
  parallel_items(threads, a.nodes, [&](int64_t row, int) { target_gradients(call, row, pulls); });
  parallel_items(threads, a.batch * a.nodes,
                 [&](int64_t node, int) { source_gradients(call, node, pulls); });
}

}  // namespace mlic::cpu
