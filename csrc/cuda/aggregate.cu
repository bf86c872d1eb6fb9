// A weighted sum over each row's neighbours. Backward is the same kernel over the columns, where
// each gathered pack also gives its part of the dot product that is its weight's gradient.
#include "cuda/parts.cuh"
#include "cuda/sparse_rows.cuh"

namespace mlic::cuda {
namespace {

constexpr int kWarps = 4;

// A warp takes one piece and one tile of the features, and shares nothing with the other warps.
// Pieces run fastest, so that the warps in flight gather from the same slice of x.
template <class T>
__global__ void __launch_bounds__(kWarps* kWarp)
    aggregate_kernel(const Aggregate a, const int lane_bits, const RowSums<T> out,
                     const Result<float> dots) {
  constexpr int N = kPack<T>;
  const FeaturesFirst place(lane_bits);
  const int64_t pieces = a.csr.num_segments + a.nodes, tiles = dots.count;

  for (int64_t task = grid_warp(); task < a.batch * tiles * pieces; task += grid_warps()) {
    const Piece piece(a.csr, task % pieces);
    if (piece.is_covered) continue;
    const int64_t sample = task / pieces / tiles, tile = task / pieces % tiles;
    const int64_t feature = (tile * kWarp + place.pack) * N;
    const int count = up_to<N>(a.features - feature);
    const int64_t base = sample * a.nodes * a.features + feature;
    const float* weight = a.weight + sample * a.weight_step;

    Floats<N> sum{}, own{};
    if (dots.whole) own = load<N>(a.own.as<T>() + base + piece.node * a.features, count);
#pragma unroll 1
    for (int first = 0; first < piece.size; first += kDepth * place.edges) {
      // All the loads are issued before any is used. Past the last edge they give zeros.
      Pack<T, N> packs[kDepth] = {};
      int64_t edges[kDepth] = {};
      float weights[kDepth] = {};
      const auto position = [&](int d) { return first + d * place.edges + place.edge; };
#pragma unroll
      for (int d = 0; d < kDepth; ++d) {
        if (position(d) >= piece.size) continue;
        const int64_t node = a.csr.index[piece.start + position(d)];
        edges[d] = a.csr.edge[piece.start + position(d)];
        packs[d] = load_packed<N>(a.x.as<T>() + base + node * a.features, count);
        weights[d] = weight[edges[d]];
      }
#pragma unroll
      for (int d = 0; d < kDepth; ++d) {
        const Floats<N> other = packs[d].widened();
        add_scaled(sum, weights[d], other);
        if (!dots.whole) continue;
        const float product = warp_sum(dot(own, other), 1, place.lanes);
        if (place.pack == 0 && position(d) < piece.size)
          dots.put(tile, sample * a.edges + edges[d], product);
      }
    }
    sum = warp_sum(sum, place.lanes);
    if (place.edge == 0) out.put(sample, piece, feature, sum, count);
  }
}

}  // namespace

void run(const Aggregate& a, const Gpu& gpu) {
  with_real(a.x.dtype, [&](auto real) {
    using T = decltype(real);
    const int64_t packs = ceil_div(a.features, kPack<T>), tiles = ceil_div(packs, kWarp);
    const RowSums<T> out(gpu, a, a.csr, a.features, a.out.as<T>());
    const auto dots = make_result<float>(gpu, {a.dots, DType::float32}, tiles, a.batch * a.edges);
    const int64_t tasks = a.batch * tiles * (a.csr.num_segments + a.nodes);
    gpu.launch(aggregate_kernel<T>, {ceil_div(tasks, kWarps), kWarps * kWarp}, a,
               log2_to_hold(packs, kWarp), out, dots);
    finish_long_rows(gpu, out);
    add_parts(gpu, dots);
  });
}

}  // namespace mlic::cuda
