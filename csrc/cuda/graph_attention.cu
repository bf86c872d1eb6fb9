// Graph attention, forward: one launch, and two small ones more if some row is long.
//
// A piece's scores all fit in shared memory, so its softmax is exact before the first value is
// read, and the gather is a plain weighted sum with nothing to rescale.
#include "cuda/graph_attention.cuh"

namespace mlic::cuda {
namespace {

// The largest score, -inf if there is none, and the sum of exp(score - offset()).
struct alignas(8) Softmax {
  float peak, sum;

  MLIC_DEVICE float offset() const { return peak == -INFINITY ? 0.0f : peak; }
  MLIC_DEVICE float inverse_sum() const { return sum == 0 ? 0.0f : 1 / sum; }
};

// The whole block stages the piece's sources, and its scores for the heads from `first_head` on.
MLIC_DEVICE void stage_scores(const Attention& in, int head_bits, int64_t sample,
                              const Piece& piece, int64_t first_head) {
  const HeadsFirst place(thread_id(), head_bits);
  const int64_t head = first_head + place.head;
  if (head >= in.heads) return;
  const int64_t base = sample * in.nodes * in.heads + head;
  const float own = in.target_score[base + piece.node * in.heads];
#pragma unroll 1
  for (int k = place.edge; k < piece.size; k += kWarp) {
    const int64_t source = in.rows.index[piece.start + k];
    const int64_t edge = in.edge_bias ? in.rows.edge[piece.start + k] : 0;
    staged(place.head)[k] = edge_score(in, own + in.source_score[base + source * in.heads], edge);
    if (place.head == 0) staged_nodes()[k] = static_cast<int32_t>(source);
  }
}

// A warp's softmax over `count` parts, which are single scores or the softmaxes of segments.
template <class Index, class Part>
MLIC_DEVICE Softmax warp_softmax(Index count, Part part) {
  Softmax all{-INFINITY, 0};
#pragma unroll 1
  for (Index k = lane_id(); k < count; k += kWarp) all.peak = fmaxf(all.peak, part(k).peak);
  all.peak = warp_max(all.peak);
#pragma unroll 1
  for (Index k = lane_id(); k < count; k += kWarp) {
    all.sum = fmaf(part(k).sum, expf(part(k).peak - all.offset()), all.sum);
  }
  all.sum = warp_sum(all.sum);
  return all;
}

MLIC_DEVICE Softmax staged_softmax(int size) {
  return warp_softmax(size, [](int k) { return Softmax{staged(warp_id())[k], 1.0f}; });
}

// `softmaxes` is [batch, heads, segments].
__global__ void __launch_bounds__(kMaxThreads)
    segment_softmax_kernel(const Attention in, const int head_bits, Softmax* softmaxes) {
  const int64_t segments = in.rows.num_segments;
  for (int64_t task = blockIdx.x; task < in.batch * segments; task += gridDim.x) {
    const int64_t sample = task / segments;
    const Piece piece(in.rows, task % segments);
    for (int64_t first_head = 0; first_head < in.heads; first_head += block_warps()) {
      stage_scores(in, head_bits, sample, piece, first_head);
      __syncthreads();
      const int64_t head = first_head + warp_id();
      if (head < in.heads) {
        const Softmax softmax = staged_softmax(piece.size);
        if (lane_id() == 0)
          softmaxes[(sample * in.heads + head) * segments + piece.segment] = softmax;
      }
      __syncthreads();
    }
  }
}

// A warp turns its head's staged scores into weights, and saves the row's statistics if asked to.
MLIC_DEVICE void stage_weights(const AttentionForward& a, const Softmax* softmaxes, int64_t sample,
                               const Piece& piece, int64_t head, bool save) {
  const Attention& in = a.inputs;
  Softmax row;
  if (piece.segment < 0) {
    row = staged_softmax(piece.size);
  } else {
    const int64_t first = piece.first_segment(in.rows);
    const Softmax* parts = softmaxes + (sample * in.heads + head) * in.rows.num_segments + first;
    row = warp_softmax(piece.num_segments(in.rows), [&](int64_t k) { return parts[k]; });
    save = save && piece.segment == first;
  }
  const float peak = row.offset(), inverse_sum = row.inverse_sum();
  if (save && lane_id() == 0) {
    const int64_t index = (sample * in.nodes + piece.node) * in.heads + head;
    a.peak[index] = peak;
    a.inverse_sum[index] = inverse_sum;
  }

  const EdgeFactor factor(in, sample, head);
  float* numbers = staged(warp_id());
#pragma unroll 1
  for (int k = lane_id(); k < piece.size; k += kWarp) {
    numbers[k] = expf(numbers[k] - peak) * inverse_sum * factor(in.rows.edge[piece.start + k]);
  }
  __syncwarp();
}

template <class T>
MLIC_INLINE int64_t feature_tiles(const Attention& in) {
  return ceil_div(in.features, kWarp * kPack<T>);
}

// A block takes one piece and one tile of the features, with a warp for each head. Pieces run
// fastest, so that the blocks in flight gather from the same slice of the values.
template <class T>
__global__ void __launch_bounds__(kMaxThreads, 3)
    attend_kernel(const AttentionForward a, const Layout layout, const Softmax* softmaxes,
                  const RowSums<T> out) {
  constexpr int N = kPack<T>;
  const Attention& in = a.inputs;
  const FeaturesFirst place(layout.lane_bits);
  const int64_t pieces = num_pieces(in, in.rows), tiles = feature_tiles<T>(in);
  const int64_t node_stride = in.heads * in.features;
  float* numbers = staged(warp_id());

  for (int64_t task = blockIdx.x; task < in.batch * tiles * pieces; task += gridDim.x) {
    const Piece piece(in.rows, task % pieces);
    if (piece.is_covered) continue;
    const int64_t sample = task / pieces / tiles, tile = task / pieces % tiles;
    const int64_t feature = (tile * kWarp + place.pack) * N;
    const int count = up_to<N>(in.features - feature);
    const T* values = in.values.as<T>() + sample * in.nodes * node_stride + feature;

    Floats<N> sum{};
    for (int64_t first_head = 0; first_head < in.heads; first_head += block_warps()) {
      stage_scores(in, layout.head_bits, sample, piece, first_head);
      __syncthreads();
      const int64_t head = first_head + warp_id();
      if (head < in.heads) {
        stage_weights(a, softmaxes, sample, piece, head, tile == 0);
#pragma unroll 1
        for (int first = place.edge; first < piece.size; first += kDepth * place.edges) {
          Pack<T, N> packs[kDepth];
          gather(packs, values + head * in.features, node_stride, count, layout.whole_packs, first,
                 place.edges, piece.size);
#pragma unroll
          for (int d = 0; d < kDepth; ++d) {
            const int k = first + d * place.edges;
            add_scaled(sum, k < piece.size ? numbers[k] : 0.0f, packs[d].widened());
          }
        }
        if (in.concat) {
          sum = warp_sum(sum, place.lanes);
          if (place.edge == 0) out.put(sample, piece, head * in.features + feature, sum, count);
          sum = {};
        }
      }
      __syncthreads();
    }
    if (in.concat) continue;

    // The weights already hold 1 / heads, so the mean is the sum over the warps.
    sum = warp_sum(sum, place.lanes);
    if (place.edge == 0) write(numbers + place.pack * N, sum);
    __syncthreads();
    if (thread_id() < place.lanes) {
#pragma unroll 1
      for (int other = 1; other < block_warps(); ++other) {
        add_scaled(sum, 1.0f, read<N>(staged(other) + place.pack * N));
      }
      out.put(sample, piece, feature, sum, count);
    }
    __syncthreads();
  }
}

}  // namespace

void run(const AttentionForward& a, const Gpu& gpu) {
  const Attention& in = a.inputs;
  with_real(in.values.dtype, [&](auto real) {
    using T = decltype(real);
    const Layout layout = Layout::of(in, in.values.as<T>());
    const int64_t segments = in.batch * in.rows.num_segments;
    Softmax* softmaxes = gpu.scratch<Softmax>(segments * in.heads);
    if (softmaxes) {
      gpu.launch(segment_softmax_kernel, layout.shape(segments), in, layout.head_bits, softmaxes);
    }
    const RowSums<T> out(gpu, in, in.rows, (in.concat ? in.heads : 1) * in.features, a.out.as<T>());
    const int64_t tasks = in.batch * feature_tiles<T>(in) * num_pieces(in, in.rows);
    gpu.launch(attend_kernel<T>, layout.shape(tasks), a, layout, softmaxes, out);
    finish_long_rows(gpu, out);
  });
}

}  // namespace mlic::cuda
