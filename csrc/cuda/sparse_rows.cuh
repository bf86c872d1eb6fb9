// Walking the rows of a graph in pieces, and putting the long rows' sums back together.
#pragma once

#include "cuda/device.cuh"
#include "cuda/gpu.h"

namespace mlic::cuda {

constexpr int kDepth = 4;  // gathers that a lane has in flight

// The unit of work: at most kSegment edges of one row. The pieces of long rows come first, so that
// the longest tasks start first, and then comes one piece for each node.
struct Piece {
  int64_t node, start;
  int size;
  int64_t segment;  // in Csr.segments, or -1 for a whole row
  bool is_covered;  // a long row's own piece, which its segments stand in for

  MLIC_DEVICE Piece(const Csr& csr, int64_t number) {
    segment = number < csr.num_segments ? number : -1;
    node = segment < 0 ? number - csr.num_segments : csr.segments[2 * segment];
    start = segment < 0 ? csr.ptr[node] : csr.segments[2 * segment + 1];
    const int64_t left = csr.ptr[node + 1] - start;
    size = up_to<kSegment>(left);
    is_covered = segment < 0 && left > kSegment;
  }

  // Of a long row's segments.
  MLIC_DEVICE int64_t first_segment(const Csr& csr) const {
    return segment - (start - csr.ptr[node]) / kSegment;
  }
  MLIC_DEVICE int64_t num_segments(const Csr& csr) const {
    return ceil_div(csr.ptr[node + 1] - csr.ptr[node], kSegment);
  }
};

// A lane's place when features are gathered: `lanes` neighbours cover a tile of one edge's features
// with a pack each, and so a warp takes `edges` edges at once when the features are few.
struct FeaturesFirst {
  int lanes, edges, pack, edge;

  MLIC_DEVICE explicit FeaturesFirst(int lane_bits)
      : lanes(1 << lane_bits),
        edges(kWarp >> lane_bits),
        pack(lane_id() & (lanes - 1)),
        edge(lane_id() >> lane_bits) {}
};

// A sum over each row's edges, of `width` numbers. A whole row writes its result, and a segment
// writes a float32 part for `finish` to add up.
template <class T>
struct RowSums {
  Csr csr;
  int64_t batch, nodes, width;
  T* whole;      // [batch, nodes, width]
  float* parts;  // [batch, segments, width]

  template <class Call>
  RowSums(const Gpu& gpu, const Call& in, const Csr& by, int64_t numbers, T* result)
      : csr(by),
        batch(in.batch),
        nodes(in.nodes),
        width(numbers),
        whole(result),
        parts(gpu.scratch<float>(num_parts())) {}

  template <int N>
  MLIC_DEVICE void put(int64_t sample, const Piece& piece, int64_t first, const Floats<N>& sums,
                       int count = N) const {
    if (piece.segment < 0) {
      store(whole + (sample * nodes + piece.node) * width + first, sums, count);
    } else {
      store(parts + (sample * csr.num_segments + piece.segment) * width + first, sums, count);
    }
  }

  MLIC_INLINE int64_t num_parts() const { return batch * csr.num_segments * width; }

  // Adds up one column of the parts of the row that `piece` belongs to. They are read from L2, as
  // another multiprocessor may just have written them.
  MLIC_DEVICE void finish(int64_t sample, const Piece& piece, int64_t column) const {
    const float* part = parts + (sample * csr.num_segments + piece.first_segment(csr)) * width;
    const int64_t count = piece.num_segments(csr);
    float sum = 0;
#pragma unroll 8
    for (int64_t k = 0; k < count; ++k) sum += __ldcg(part + k * width + column);
    whole[(sample * nodes + piece.node) * width + column] = narrow<T>(sum);
  }
};

// Each thread of the grid adds up some of the long rows' parts, which an earlier launch wrote.
template <class T>
MLIC_DEVICE void add_segments(const RowSums<T>& a) {
  const Csr& csr = a.csr;
  for (int64_t index = grid_thread(); index < a.num_parts(); index += grid_threads()) {
    const int64_t part = index / a.width;
    const Piece piece(csr, part % csr.num_segments);
    if (piece.first_segment(csr) == piece.segment) {
      a.finish(part / csr.num_segments, piece, index % a.width);
    }
  }
}

// The same within the launch that writes the parts: a warp calls this once it has put its piece's
// sums, and the last of a row's warps to arrive adds them up. `arrivals` is [batch, segments], and
// starts as zeros. The order of the sum is that of the segments, whichever warp is last.
template <class T>
MLIC_DEVICE void add_segments_if_last(const RowSums<T>& a, unsigned* arrivals, int64_t sample,
                                      const Piece& piece) {
  if (piece.segment < 0) return;
  __threadfence();  // the parts must be visible before the arrival is
  __syncwarp();
  unsigned* arrived = arrivals + sample * a.csr.num_segments + piece.first_segment(a.csr);
  const bool last = lane_id() == 0 && atomicAdd(arrived, 1u) + 1 == piece.num_segments(a.csr);
  if (!__any_sync(kAllLanes, last)) return;
  __threadfence();
  for (int64_t column = lane_id(); column < a.width; column += kWarp) {
    a.finish(sample, piece, column);
  }
}

namespace {  // each file that launches the kernel has a copy of its own

constexpr int kFinishingThreads = 256;

template <class T>
__global__ void __launch_bounds__(kFinishingThreads) add_segments_kernel(const RowSums<T> out) {
  add_segments(out);
}

template <class T>
void finish_long_rows(const Gpu& gpu, const RowSums<T>& out) {
  if (!out.parts) return;
  gpu.launch(add_segments_kernel<T>,
             {ceil_div(out.num_parts(), kFinishingThreads), kFinishingThreads}, out);
}

}  // namespace
}  // namespace mlic::cuda
