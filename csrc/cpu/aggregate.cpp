// A weighted sum over each row's neighbours. Backward is the same kernel over the columns, where
// the dot products for the weights' gradient leave the neighbours in the cache for the sum.
#include "cpu/sparse_rows.h"

namespace mlic::cpu {

template <>
void Kernels<kVariant>::run(const Aggregate& a, const Context& context) {
  check_bounds(a.csr, a.nodes, a.edges);
  const int64_t width = round_up(a.features, kLanes), vectors = a.batch * a.nodes;
  const int threads = threads_for(context, a.batch * (a.edges + a.nodes) * (width + 16));
  const float* x = padded_vectors(a.x, vectors, a.features, threads, context);
  const float* own =
      a.dots ? padded_vectors(a.own, vectors, a.features, threads, context) : nullptr;

  const auto compute = [&](const Piece* piece, int, float* sum, int) {
    const int64_t first = piece->sample * a.nodes, *edge = a.csr.edge + piece->begin;
    const Neighbours from{
        x + first * width, a.csr.index + piece->begin, piece->count, width, 0, width};
    alignas(64) float numbers[kSegment];
    if (own) {
      dot_products(from, own + (first + piece->row) * width, 1, numbers, 1);
      float* dots = a.dots + piece->sample * a.edges;
      for (int64_t k = 0; k < from.count; ++k) dots[edge[k]] = numbers[k];
    }
    const float* weight = a.weight + piece->sample * a.weight_step;
    for (int64_t k = 0; k < from.count; ++k) numbers[k] = weight[edge[k]];
    weighted_sums(from, numbers, 1, 1, false, sum);
  };
  const auto emit = [&](int64_t sample, int64_t node, const float* sum) {
    narrow(sum, a.features, a.out, (sample * a.nodes + node) * a.features);
  };
  sum_by_row(a.csr, a.batch, a.nodes, width, 1, threads, context, compute, emit);
}

}  // namespace mlic::cpu
