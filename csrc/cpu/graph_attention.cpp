// Graph attention: the products over an edge's features, which have one feature per lane. Backward
// gathers over the transposed graph, so no two threads add to the same place.
#include "cpu/attention_scores.h"
#include "cpu/sparse_rows.h"

namespace mlic::cpu {
namespace {

// Sizes with the features padded to whole vectors, and the conversions to and from that form.
struct Layout {
  Layout(const Attention& a, const Context& context)
      : a(a),
        context(context),
        width(round_up(a.features, kLanes)),
        out_heads(a.concat ? a.heads : 1),
        threads(threads_for(context, a.batch * (a.edges + a.nodes) * a.heads * (width + 16))) {}

  // [batch, nodes, heads, width] floats.
  const float* padded(Array from, int64_t heads) const {
    return padded_vectors(from, a.batch * a.nodes * heads, a.features, threads, context);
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
  const int64_t width, out_heads;
  const int threads;
};

// Rows go together where the graph is dense and its values do not fit in the L1 cache.
int64_t rows_together(const Layout& layout) {
  const Attention& a = layout.a;
  const bool large = a.nodes * a.heads * layout.width > 12'000 && layout.width >= 3 * kLanes;
  if (a.concat || a.heads < 4 || !large || a.edges < a.nodes * a.nodes / 3) return 1;
  return ceil_div(a.nodes, round_up(ceil_div(a.nodes, kMostTogether), layout.threads));
}

template <class Scores>
void forward(const AttentionForward& call, const Layout& layout, int64_t stride) {
  const Attention& a = call.inputs;
  const float* values = layout.padded(a.values, a.heads);
  const int64_t together = rows_together(layout), size = kSegment * stride;
  const Buffers buffers(layout.context, layout.threads, together * size);
  Scores::long_row_statistics(call, layout.threads);

  const auto compute = [&](const Piece* pieces, int count, float* sums, int thread) {
    Neighbours from[kMostTogether];
    const float* shares[kMostTogether];
    float* next = buffers[thread];
    for (int i = 0; i < count; next += pieces[i++].count * stride) {
      Scores::row_shares(call, pieces[i], next, stride);
      from[i] = layout.neighbours(values, a.heads, a.rows, pieces[i]);
      shares[i] = next;
    }
    if (count == 1) return weighted_sums(from[0], shares[0], stride, a.heads, !a.concat, sums);
    for_each_block(layout.width, [&](auto block, int64_t feature) {
      shared_window_block<block()>(from, count, a.nodes, shares, stride, a.heads, feature, sums);
    });
  };
  const auto emit = [&](int64_t sample, int64_t node, const float* sum) {
    layout.unpad(sum, call.out, sample * a.nodes + node, layout.out_heads);
  };
  const int64_t width = layout.out_heads * layout.width;
  sum_by_row(a.rows, a.batch, a.nodes, width, together, layout.threads, layout.context, compute,
             emit);
}

template <class Scores>
void backward(const AttentionBackward& call, const Layout& layout, int64_t stride) {
  const Attention& a = call.inputs;
  const float* values = layout.padded(a.values, a.heads);
  const float* grad_out = layout.padded(call.grad_out, layout.out_heads);
  float* pulls = layout.context.memory.scratch<float>(a.batch * a.edges * a.heads);
  const int64_t width = a.heads * layout.width;
  const Buffers buffers(layout.context, layout.threads, 2 * kSegment * stride);

  const auto compute = [&](const Piece* pieces, int, float* sum, int thread) {
    const Piece& piece = *pieces;
    float *shares = buffers[thread], *dots = shares + kSegment * stride;
    const Neighbours grads = layout.neighbours(grad_out, layout.out_heads, a.columns, piece);
    const float* own = values + (piece.sample * a.nodes + piece.row) * width;
    dot_products(grads, own, a.heads, dots, stride);
    Scores::column_shares(call, piece, dots, shares, stride, pulls);
    weighted_sums(grads, shares, stride, a.heads, false, sum);
  };
  const auto emit = [&](int64_t sample, int64_t node, const float* sum) {
    layout.unpad(sum, call.grad_values, sample * a.nodes + node, a.heads);
  };
  sum_by_row(a.columns, a.batch, a.nodes, width, 1, layout.threads, layout.context, compute, emit);
  Scores::gradients(call, pulls, layout.threads);
}

// Calls `body(scores, stride)` with the AttentionScores for so many heads, and their padded count.
template <class Body>
void with_scores(int64_t heads, Body&& body) {
  if constexpr (kVariant == Variant::avx512) {
    if (heads <= 8) return body(AttentionScores<Variant::avx2>{}, 8);
  }
  body(AttentionScores<kVariant>{}, round_up(heads, kLanes));
}

}  // namespace

template <>
void Kernels<kVariant>::run(const AttentionForward& call, const Context& context) {
  const Attention& a = call.inputs;
  check_bounds(a.rows, a.nodes, a.edges);
  with_scores(a.heads, [&](auto scores, int64_t stride) {
    forward<decltype(scores)>(call, Layout(a, context), stride);
  });
}

template <>
void Kernels<kVariant>::run(const AttentionBackward& call, const Context& context) {
  const Attention& a = call.inputs;
  check_bounds(a.rows, a.nodes, a.edges);
  check_bounds(a.columns, a.nodes, a.edges);
  with_scores(a.heads, [&](auto scores, int64_t stride) {
    backward<decltype(scores)>(call, Layout(a, context), stride);
  });
}

}  // namespace mlic::cpu
