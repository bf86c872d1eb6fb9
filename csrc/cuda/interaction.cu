// interaction_features: the expansion written out, and its gradient.
#include "cuda/gpu.h"
#include "cuda/interaction.cuh"

namespace mlic::cuda {
namespace {

constexpr int kWarps = 8, kThreads = kWarps * kWarp;

// Writing is the whole cost, so threads follow the flattened output in aligned packs, across the
// ends of runs and rows, and fetch their factors from the cache.
template <class T>
__global__ void __launch_bounds__(kThreads) expand_kernel(const ExpandForward a) {
  constexpr int N = kPack<T>;
  const int features = static_cast<int>(a.features);
  const int64_t width = expanded_width(features), size = a.rows * width;
  const int64_t start = grid_thread() * N, stride = grid_threads() * N;
  const int64_t row_stride = stride / width, column_stride = stride % width;
  int64_t row = start / width, column = start % width;

  for (int64_t first = start; first < size; first += stride) {
    const int count = up_to<N>(size - first);
    const T* x = a.x.as<T>() + row * features;
    auto [i, j] = pair_at(column, features);
    Floats<N> out{};
    if (j + N <= features) {
      const float left = factor(x, i);
#pragma unroll
      for (int k = 0; k < N; ++k) out[k] = left * widen(x[j + k]);
    } else {
#pragma unroll
      for (int k = 0; k < N; ++k) {
        if (k < count) out[k] = factor(x, i) * widen(x[j]);
        if (++j == features) j = ++i;
        if (i == features) x += features, i = -1, j = 0;
      }
    }
    store(a.out.as<T>() + first, out, count);

    row += row_stride, column += column_stride;
    if (column >= width) ++row, column -= width;
  }
}

// grad_x[k] is the sum of g(i, k) x[i] over i <= k and of g(k, j) x[j] over j >= k. A block takes
// 32 values of k in one row. Each g is read by two blocks, which run together and share it through
// L2; in return all blocks have the same work, and there is one launch and no scratch.
template <class T>
__global__ void __launch_bounds__(kThreads) expand_backward_kernel(const ExpandBackward a) {
  constexpr int kRuns = kWarp / kWarps;  // that a warp reads along
  const int features = static_cast<int>(a.features), lane = lane_id(), warp = warp_id();
  const int64_t panels = ceil_div(features, kWarp);
  float* sums = shared<float>();  // [kWarps][kWarp]

  for (int64_t task = blockIdx.x; task < a.rows * panels; task += gridDim.x) {
    const int64_t row = task / panels;
    const int first = static_cast<int>(task % panels) * kWarp, k = first + lane;
    const T* x = a.x.as<T>() + row * features;
    const T* g = a.grad_out.as<T>() + row * expanded_width(features);

    // Across the runs: a lane is a k, and the warps share out i.
    float sum = 0;
    if (k < features) {
#pragma unroll 8
      for (int i = warp - 1; i <= k; i += kWarps) {
        sum = fmaf(widen(g[run_base(i, features) + k]), factor(x, i), sum);
      }
    }

    // Along the runs: a warp has kRuns values of k, and the lanes share out j.
    const int first_run = first + warp * kRuns;
    Floats<kRuns> along{};
#pragma unroll 2
    for (int j = k; j < features; j += kWarp) {
      const float right = widen(x[j]);
#pragma unroll
      for (int r = 0; r < kRuns; ++r) {
        const int i = first_run + r;
        if (i <= j) along[r] = fmaf(widen(g[run_base(i, features) + j]), right, along[r]);
      }
    }
    along = warp_sum(along);
#pragma unroll
    for (int r = 0; r < kRuns; ++r) {
      if (k == first_run + r) sum += along[r];
    }

    sums[warp * kWarp + lane] = sum;
    __syncthreads();
    if (warp == 0 && k < features) {
      for (int other = 1; other < kWarps; ++other) sum += sums[other * kWarp + lane];
      a.grad_x.as<T>()[row * features + k] = narrow<T>(sum);
    }
    __syncthreads();
  }
}

}  // namespace

void run(const ExpandForward& a, const Gpu& gpu) {
  with_real(a.x.dtype, [&](auto real) {
    using T = decltype(real);
    // Four packs to a thread repay the divisions that it starts with.
    const int64_t blocks = ceil_div(a.rows * expanded_width(a.features), 4 * kThreads * kPack<T>);
    gpu.launch(expand_kernel<T>, {gpu.whole_waves(blocks), kThreads}, a);
  });
}

void run(const ExpandBackward& a, const Gpu& gpu) {
  const Shape shape{a.rows * ceil_div(a.features, kWarp), kThreads, kThreads * sizeof(float)};
  with_real(a.x.dtype,
            [&](auto real) { gpu.launch(expand_backward_kernel<decltype(real)>, shape, a); });
}

}  // namespace mlic::cuda
