// ML-GCN's graph from pair counts. A warp reads a row, dense or sparse, through the same code.
#include "common/reweight_adjacency.h"
#include "cuda/device.cuh"
#include "cuda/gpu.h"

namespace mlic::cuda {
namespace {

constexpr int kWarps = 4;
// Loads that a lane has in flight. Rows of odd length start at any alignment, so depth stands in
// for width.
constexpr int kDepth = 8;

Shape warp_per_row(const Reweight& a) { return {ceil_div(a.labels, kWarps), kWarps * kWarp}; }

template <class T>
class Row {
 public:
  MLIC_DEVICE Row(const Reweight& a, int64_t i) {
    const int64_t start = a.ptr ? a.ptr[i] : i * a.labels;
    length_ = a.ptr ? a.ptr[i + 1] - start : a.labels;
    counts_ = a.counts.as<T>() + start;
    columns_ = a.ptr ? a.index + start : nullptr;
  }

  MLIC_DEVICE int64_t column(int64_t place) const { return columns_ ? columns_[place] : place; }

  MLIC_DEVICE double count_in(int64_t wanted) const {
    int64_t low = columns_ ? 0 : wanted, high = columns_ ? length_ : wanted;
    while (low < high) {
      const int64_t middle = (low + high) / 2;
      if (columns_[middle] < wanted) {
        low = middle + 1;
      } else {
        high = middle;
      }
    }
    return low < length_ && column(low) == wanted ? static_cast<double>(counts_[low]) : 0;
  }

  // Calls visit(place, count) in order, with the whole warp, for about as long as wanted() holds.
  // Past the end the count is 0.
  template <class Wanted, class Visit>
  MLIC_DEVICE void scan(Wanted wanted, Visit visit) const {
    for (int64_t first = 0; first < length_ && wanted(); first += kDepth * kWarp) {
      T counts[kDepth];
#pragma unroll
      for (int k = 0; k < kDepth; ++k) {
        const int64_t place = first + k * kWarp + lane_id();
        counts[k] = place < length_ ? counts_[place] : 0;
      }
#pragma unroll
      for (int k = 0; k < kDepth; ++k) {
        // Most pairs never occur, and float64 is slow on most cards.
        if (!__any_sync(kAllLanes, counts[k] != 0)) continue;
        visit(first + k * kWarp + lane_id(), static_cast<double>(counts[k]));
      }
    }
  }

 private:
  const T* counts_;
  const int64_t* columns_;
  int64_t length_;
};

// Whether a sparse row lies inside the arrays, with columns that are in range and ascend.
MLIC_DEVICE bool is_canonical(const Reweight& a, int64_t i) {
  const int64_t start = a.ptr[i], end = a.ptr[i + 1];
  if (start < 0 || end < start || end > a.stored) return false;
  bool fault = (i == 0 && start != 0) || (i == a.labels - 1 && end != a.stored);
#pragma unroll 8
  for (int64_t place = start + lane_id(); place < end; place += kWarp) {
    const int64_t column = a.index[place], before = place > start ? a.index[place - 1] : -1;
    fault |= column <= before || column >= a.labels;
  }
  return !__any_sync(kAllLanes, fault);
}

// Integer atomics give the same sum in any order.
MLIC_DEVICE void increment(int64_t* tally) {
  atomicAdd(reinterpret_cast<unsigned long long*>(tally), 1ull);
}

template <class T>
__global__ void __launch_bounds__(kWarps* kWarp) count_kernel(const CountEdges a) {
  const Reweight& in = a.inputs;
  for (int64_t i = grid_warp(); i < in.labels; i += grid_warps()) {
    if (in.ptr && !is_canonical(in, i)) {
      if (lane_id() == 0) increment(a.faults + 2);
      continue;
    }
    const Row<T> row(in, i);
    const double own = row.count_in(i);
    int degree = 0;
    bool bad_count = false, no_diagonal = false;
    const auto to_the_end = [] { return true; };
    row.scan(to_the_end, [&](int64_t place, double count) {
      bad_count |= !is_valid_count(count);
      no_diagonal |= count > 0 && own == 0;
      if (!is_linked(count, own, in.tau) || row.column(place) == i) return;
      increment(a.column_degree + row.column(place));
      ++degree;
    });
    degree = warp_sum(degree);
    if (lane_id() == 0) a.row_degree[i] = degree;
    if (bad_count) increment(a.faults);
    if (no_diagonal) increment(a.faults + 1);
  }
}

// Lists each row's entries, and leaves its D^-1/2 in `scale`.
template <class T>
__global__ void __launch_bounds__(kWarps* kWarp) list_kernel(const WeighEdges a, double* scale) {
  const Reweight& in = a.inputs;
  for (int64_t i = grid_warp(); i < in.labels; i += grid_warps()) {
    const int64_t start = a.start[i], degree = a.row_degree[i];
    int found = 0, before_diagonal = 0;
    if (degree > 0) {
      const Row<T> row(in, i);
      const double own = row.count_in(i);
      const auto some_are_missing = [&] { return found < degree; };
      row.scan(some_are_missing, [&](int64_t place, double count) {
        const int64_t column = is_linked(count, own, in.tau) ? row.column(place) : i;
        const unsigned links = __ballot_sync(kAllLanes, column != i);
        const int rank = found + __popc(links & ((1u << lane_id()) - 1));
        if (column != i) a.column[start + rank + (column > i)] = column;
        found += __popc(links);
        before_diagonal += __popc(__ballot_sync(kAllLanes, column < i));
      });
    }
    if (lane_id() == 0) a.column[start + before_diagonal] = i;
    __syncwarp();

    double sum = 0;
    for (int64_t edge = start + lane_id(); edge <= start + degree; edge += kWarp) {
      const int64_t column = a.column[edge];
      a.row[edge] = i;
      if (column != i) sum += link_weight(in, degree, a.column_degree[column]);
    }
    sum = warp_sum(sum);
    if (lane_id() == 0) scale[i] = inverse_root(self_weight(in) + sum);
  }
}

__global__ void __launch_bounds__(kWarps* kWarp)
    weigh_kernel(const WeighEdges a, const double* scale) {
  for (int64_t edge = grid_thread(); edge < a.edges; edge += grid_threads()) {
    const int64_t i = a.row[edge], j = a.column[edge];
    const double entry =
        i == j ? self_weight(a.inputs) : link_weight(a.inputs, a.row_degree[i], a.column_degree[j]);
    a.weight[edge] = static_cast<float>(scale[i] * entry * scale[j]);
  }
}

}  // namespace

void run(const CountEdges& a, const Gpu& gpu) {
  with_count(a.inputs.counts.dtype, [&](auto count) {
    gpu.launch(count_kernel<decltype(count)>, warp_per_row(a.inputs), a);
  });
}

void run(const WeighEdges& a, const Gpu& gpu) {
  double* scale = gpu.scratch<double>(a.inputs.labels);
  with_count(a.inputs.counts.dtype, [&](auto count) {
    gpu.launch(list_kernel<decltype(count)>, warp_per_row(a.inputs), a, scale);
  });
  gpu.launch(weigh_kernel, {ceil_div(a.edges, kWarps * kWarp), kWarps * kWarp}, a, scale);
}

}  // namespace mlic::cuda
