// What both passes of graph attention share: the threads' places, what they stage, and the score.
#pragma once

#include "common/graph_attention.h"
#include "cuda/sparse_rows.cuh"

namespace mlic::cuda {

constexpr int kMaxHeads = 8;  // in a block at once, one to a warp
constexpr int kMaxThreads = kMaxHeads * kWarp;

MLIC_INLINE int64_t num_pieces(const Attention& in, const Csr& csr) {
  return csr.num_segments + in.nodes;
}

// A thread's place when numbers per edge and head are read: heads run fastest, as in memory.
struct HeadsFirst {
  int heads, head, edge;

  MLIC_DEVICE HeadsFirst(int thread, int head_bits)
      : heads(1 << head_bits), head(thread & (heads - 1)), edge(thread >> head_bits) {}
};

// A gathering block's shared memory is kSegment nodes, and then one of these for each warp.
struct alignas(16) HeadStage {
  float numbers[2 * kSegment];
  float padding[4];  // heads-first accesses then meet no bank twice
};

MLIC_DEVICE int32_t* staged_nodes() { return shared<int32_t>(); }  // Graph allows 2^31 - 1 nodes
MLIC_DEVICE float* staged(int head) {
  return reinterpret_cast<HeadStage*>(staged_nodes() + kSegment)[head].numbers;
}

struct Layout {
  int head_bits, lane_bits;
  bool whole_packs;  // every pack that is gathered is aligned and complete

  template <class T>
  static Layout of(const Attention& in, const T* gathered) {
    return {log2_to_hold(in.heads, kMaxHeads), log2_to_hold(ceil_div(in.features, kPack<T>), kWarp),
            in.features % kPack<T> == 0 && is_aligned<kPack<T>>(gathered)};
  }

  Shape shape(int64_t blocks) const {
    const size_t bytes = kSegment * sizeof(int32_t) + (sizeof(HeadStage) << head_bits);
    return {blocks, kWarp << head_bits, bytes};
  }
};

// One pack from each of the next kDepth nodes that fall to this lane, and zeros past the last.
// All the loads are issued before any is used, and the test of alignment is outside them.
template <class T>
MLIC_DEVICE void gather(Pack<T, kPack<T>> (&packs)[kDepth], const T* base, int64_t node_stride,
                        int count, bool whole_packs, int first, int step, int size) {
  if (whole_packs) {
#pragma unroll
    for (int d = 0; d < kDepth; ++d) {
      const int k = first + d * step;
      packs[d] = {};
      if (k < size && count)
        packs[d] = load_aligned<kPack<T>>(base + staged_nodes()[k] * node_stride);
    }
  } else {
#pragma unroll
    for (int d = 0; d < kDepth; ++d) {
      const int k = first + d * step;
      packs[d] = {};
      if (k < size) packs[d] = load_each<kPack<T>>(base + staged_nodes()[k] * node_stride, count);
    }
  }
}

// The intrinsics forbid fusing the product into the sum. Backward subtracts the peak that forward
// found, so each kernel must round a score the same way.
MLIC_DEVICE float edge_score(const Attention& in, float raw, int64_t edge) {
  const float score = raw > 0 ? raw : __fmul_rn(raw, in.negative_slope);
  return in.edge_bias ? __fadd_rn(score, in.edge_bias[edge]) : score;
}

// What multiplies an edge's share: its dropout, and the mean over heads.
class EdgeFactor {
 public:
  MLIC_DEVICE EdgeFactor(const Attention& in, int64_t sample, int64_t head)
      : key_(in.seed ? dropout_key(*in.seed, sample, static_cast<uint32_t>(head)) : 0),
        threshold_(in.seed ? in.drop_threshold : 0),
        kept_(in.concat ? in.keep_scale : in.keep_scale / static_cast<float>(in.heads)) {}

  // By reference, so that the number is loaded only if there is dropout.
  MLIC_DEVICE float operator()(const int64_t& edge) const {
    return threshold_ == 0 || dropout_draw(key_, edge) >= threshold_ ? kept_ : 0.0f;
  }

 private:
  uint32_t key_, threshold_;
  float kept_;
};

}  // namespace mlic::cuda
