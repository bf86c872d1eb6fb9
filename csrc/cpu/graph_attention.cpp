// Graph attention. The softmax runs with one head per lane, and the products with one feature per
// lane. Backward gathers over the transposed graph, so no two threads add to the same place.
#include "common/graph_attention.h"

#include <cmath>

#include "cpu/sparse_rows.h"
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

// Sizes with the features padded to whole vectors, and the conversions to and from that form.
struct Layout {
  Layout(const Attention& a, const Context& context)
      : a(a),
        context(context),
        width(round_up(a.features, kLanes)),
        head_lanes(round_up(a.heads, kLanes)),
        out_heads(a.concat ? a.heads : 1),
        threads(threads_for(context, a.batch * (a.edges + a.nodes) * a.heads * (width + 16))) {}

  // [batch, nodes, heads, width] floats: the tensor itself if it has that form, or else a copy.
  const float* padded(Array from, int64_t heads) const {
    if (from.dtype == DType::float32 && width == a.features) return from.as<float>();
    float* copy = context.memory.scratch<float>(a.batch * a.nodes * heads * width);
    parallel_items(threads, a.batch * a.nodes, [&](int64_t node, int) {
      for (int64_t i = node * heads; i < (node + 1) * heads; ++i) {
        widen(from, i * a.features, a.features, copy + i * width);
      }
    });
    return copy;
  }

  void unpad(const float* from, Array to, int64_t node, int64_t heads) const {
    if (width == a.features) return narrow(from, heads * width, to, node * heads * width);
    for (int64_t h = 0; h < heads; ++h) {
      narrow(from + h * width, a.features, to, (node * heads + h) * a.features);
    }
  }

  Neighbours neighbours(const float* from, int64_t heads, const Csr& csr, const Piece& p) const {
    const int64_t stride = heads * width;
    return {from + p.sample * a.nodes * stride,
            csr.index + p.begin,
            p.count,
            stride,
            heads > 1 ? width : 0,
            width};
  }

  const Attention& a;
  const Context& context;
  const int64_t width, head_lanes, out_heads;
  const int threads;
};

// The pieces of a long row need its statistics before they start. This pass touches no features.
void long_row_statistics(const AttentionForward& call, int threads) {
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
      Vec peak = splat(-INFINITY), total{};
      for (int64_t k = begin; k < end; ++k) peak = score(k) > peak ? score(k) : peak;
      peak = keep(peak != -INFINITY, peak);
      for (int64_t piece = begin; piece < end; piece += kSegment) {
        Vec part{};
        for (int64_t k = piece; k < lesser(end, piece + kSegment); ++k) {
          part += Math::exp(score(k) - peak);
        }
        total += part;
      }
      scores.set(call.peak, row, peak);
      scores.set(call.inverse_sum, row, keep(total != 0.0f, 1.0f / total));
    }
  });
}

// share[k][h] for a piece of a row, after dropout. A whole row also records its statistics.
void row_shares(const AttentionForward& call, const Piece& piece, float* shares, int64_t stride) {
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

// By source: the gradient of the values, and pull[edge][h] = share * d loss / d share.
void value_gradients(const AttentionBackward& call, const Layout& layout, float* pulls) {
  const Attention& a = call.inputs;
  const float* values = layout.padded(a.values, a.heads);
  const float* grad_out = layout.padded(call.grad_out, layout.out_heads);
  const int64_t stride = layout.head_lanes, node_width = a.heads * layout.width;
  const Buffers buffers(layout.context, layout.threads, 2 * kSegment * stride);

  const auto compute = [&](const Piece& piece, float* sum, int thread) {
    float *shares = buffers[thread], *dots = shares + kSegment * stride;
    const int64_t *target = a.columns.index + piece.begin, *edge = a.columns.edge + piece.begin;
    const Neighbours grads = layout.neighbours(grad_out, layout.out_heads, a.columns, piece);
    const float* own = values + (piece.sample * a.nodes + piece.row) * node_width;
    dot_products(grads, own, a.heads, dots, stride);
    for (int64_t head = 0; head < a.heads; head += kLanes) {
      const Scores scores(a, piece.sample, head);
      float* pull = pulls + piece.sample * a.edges * a.heads + head;
      for (int64_t k = 0; k < piece.count; ++k) {
        const int64_t i = target[k];
        const Softmax softmax{scores.get(call.peak, i), scores.get(call.inverse_sum, i)};
        const Vec score = scores.score(scores.raw(i, piece.row), edge[k]);
        const Vec share = scores.dropped(softmax.share(score), edge[k]);
        store(shares + k * stride + head, share);
        const Vec dot = load(dots + k * stride + head, scores.lanes());
        store(pull + edge[k] * a.heads, share * dot, scores.lanes());
      }
    }
    weighted_sums(grads, shares, stride, a.heads, false, sum);
  };
  const auto emit = [&](int64_t sample, int64_t node, const float* sum) {
    layout.unpad(sum, call.grad_values, sample * a.nodes + node, a.heads);
  };
  sum_by_row(a.columns, a.batch, a.nodes, node_width, layout.threads, layout.context, compute,
             emit);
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
void Kernels<kVariant>::run(const AttentionForward& call, const Context& context) {
  const Attention& a = call.inputs;
  check_bounds(a.rows, a.nodes, a.edges);
  const Layout layout(a, context);
  const float* values = layout.padded(a.values, a.heads);
  const int64_t stride = layout.head_lanes;
  const Buffers shares(context, layout.threads, kSegment * stride);
  long_row_statistics(call, layout.threads);

  const auto compute = [&](const Piece& piece, float* sum, int thread) {
    row_shares(call, piece, shares[thread], stride);
    const Neighbours from = layout.neighbours(values, a.heads, a.rows, piece);
    weighted_sums(from, shares[thread], stride, a.heads, !a.concat, sum);
  };
  const auto emit = [&](int64_t sample, int64_t node, const float* sum) {
    layout.unpad(sum, call.out, sample * a.nodes + node, layout.out_heads);
  };
  const int64_t width = layout.out_heads * layout.width;
  sum_by_row(a.rows, a.batch, a.nodes, width, layout.threads, context, compute, emit);
}

template <>
void Kernels<kVariant>::run(const AttentionBackward& call, const Context& context) {
  const Attention& a = call.inputs;
  check_bounds(a.rows, a.nodes, a.edges);
  check_bounds(a.columns, a.nodes, a.edges);
  const Layout layout(a, context);
  float* by_edge = context.memory.scratch<float>(a.batch * a.edges * a.heads);
  value_gradients(call, layout, by_edge);
  parallel_items(layout.threads, a.nodes,
                 [&](int64_t row, int) { target_gradients(call, row, by_edge); });
  parallel_items(layout.threads, a.batch * a.nodes,
                 [&](int64_t node, int) { source_gradients(call, node, by_edge); });
}

}  // namespace mlic::cpu
