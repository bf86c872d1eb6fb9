// The asymmetric loss and its gradient in one pass over the flattened logits.
#include "common/asymmetric_loss.h"
#include "cuda/device.cuh"
#include "cuda/gpu.h"

namespace mlic::cuda {
namespace {

constexpr int kThreads = 512;
constexpr int kItems = 4;  // per thread and step; their arithmetic hides other warps' loads
// Up to here one block does everything, which is sooner done than a second launch.
constexpr int64_t kOneBlock = 2 * kThreads * kItems;

// The library's logarithms serve any argument, and would make the pass wait for arithmetic rather
// than memory. These serve only the ranges that common/asymmetric_loss.h needs.
struct Math {
  using Real = float;

  static MLIC_DEVICE float exp(float x) { return expf(x); }

  // 2 atanh(s) with s = x / (2 + x), so |s| <= 1/3. As 2s = x - sx, the division's error reaches
  // only the small second term.
  static MLIC_DEVICE float log1p(float x) {
    const float s = __fdividef(x, 2.0f + x), t = s * s;
    float series = 2.0f / 13;
    series = fmaf(series, t, 2.0f / 11);
    series = fmaf(series, t, 2.0f / 9);
    series = fmaf(series, t, 2.0f / 7);
    series = fmaf(series, t, 2.0f / 5);
    series = fmaf(series, t, 2.0f / 3);
    return fmaf(s, fmaf(series, t, -x), x);
  }

  // The hardware's logarithm is accurate except near 1.
  static MLIC_DEVICE float log(float x) { return x > 0.5f && x < 2 ? log1p(x - 1) : __logf(x); }

  static MLIC_DEVICE bool all(bool holds) { return holds; }
};

// In float64, where the count is exact and the order of the sum does not reach a float32 result.
struct Tally {
  double loss, known;
};

// The result is in the first warp.
MLIC_DEVICE Tally block_sum(Tally mine) {
  Tally* warps = shared<Tally>();
  mine = {warp_sum(mine.loss), warp_sum(mine.known)};
  if (lane_id() == 0) warps[warp_id()] = mine;
  __syncthreads();
  if (warp_id() != 0) return {};
  mine = lane_id() < block_warps() ? warps[lane_id()] : Tally{};
  return {warp_sum(mine.loss), warp_sum(mine.known)};
}

MLIC_DEVICE void write_total(const Loss& a, Tally sum) {
  const double pending = a.mean ? 1 / greater(sum.known, 1.0) : 1;
  *a.total = static_cast<float>(sum.loss * a.scale * pending);
  *a.pending = static_cast<float>(pending);
}

// The whole grid takes the same branch, which costs less than a kernel per pair of dtypes.
template <class T>
MLIC_DEVICE Floats<kItems> load_targets(Array targets, int64_t first, int count) {
  switch (targets.dtype) {
    case DType::float32: return load<kItems>(targets.as<float>() + first, count);
    case DType::int64: return load<kItems>(targets.as<int64_t>() + first, count);
    case DType::int8: return load<kItems>(targets.as<int8_t>() + first, count);
    case DType::uint8:
    case DType::boolean: return load<kItems>(targets.as<uint8_t>() + first, count);
    default: return load<kItems>(targets.as<T>() + first, count);
  }
}

// The weights from `label` on, which wrap around at the end of a row.
MLIC_DEVICE Floats<kItems> load_weights(const Loss& a, int64_t label) {
  Floats<kItems> weight;
#pragma unroll
  for (int k = 0; k < kItems; ++k) {
    weight[k] = a.weight[label];
    if (++label == a.labels) label = 0;
  }
  return weight;
}

// `tallies` takes one sum per block, and is null when there is one block or no total.
template <class T>
__global__ void __launch_bounds__(kThreads, 2) loss_kernel(const Loss a, Tally* tallies) {
  const int64_t size = a.rows * a.labels, start = grid_thread() * kItems;
  const int64_t stride = grid_threads() * kItems;
  const float scale =
      static_cast<float>(a.scale) * (a.upstream && !a.upstream_step ? *a.upstream : 1.0f);
  // The label moves along with the element, so that the loop has no division.
  int64_t label = a.weight ? start % a.labels : 0;
  const int64_t label_stride = a.weight ? stride % a.labels : 0;

  Tally tally{};
  for (int64_t first = start; first < size; first += stride) {
    const int count = up_to<kItems>(size - first);
    const Floats<kItems> x = load<kItems>(a.logits.as<T>() + first, count);
    const Floats<kItems> y = load_targets<T>(a.targets, first, count);
    Floats<kItems> weight{{1, 1, 1, 1}}, upstream{{1, 1, 1, 1}}, loss, grad;
    if (a.upstream_step) upstream = load<kItems>(a.upstream + first, count);
    if (a.weight) {
      weight = load_weights(a, label);
      label += label_stride;
      if (label >= a.labels) label -= a.labels;
    }

    int known = 0;
#pragma unroll
    for (int k = 0; k < kItems; ++k) {
      loss[k] = grad[k] = 0;
      if (k >= count || y[k] == kUnknown) continue;
      const Cost<float> cost = element_cost<Math>(x[k], y[k], a);
      loss[k] = cost.loss * weight[k];
      grad[k] = cost.grad * weight[k] * (scale * upstream[k]);
      tally.loss += loss[k];
      ++known;
    }
    tally.known += known;
    if (a.elements) store(a.elements + first, loss, count);
    if (a.grad) store(a.grad.as<T>() + first, grad, count);
  }

  if (!a.total) return;
  tally = block_sum(tally);
  if (thread_id() != 0) return;
  if (tallies) {
    tallies[blockIdx.x] = tally;
  } else {
    write_total(a, tally);
  }
}

__global__ void __launch_bounds__(kThreads)
    total_kernel(const Loss a, const Tally* tallies, int64_t count) {
  Tally tally{};
  for (int64_t block = thread_id(); block < count; block += kThreads) {
    tally.loss += tallies[block].loss;
    tally.known += tallies[block].known;
  }
  tally = block_sum(tally);
  if (thread_id() == 0) write_total(a, tally);
}

template <class T>
__global__ void __launch_bounds__(kThreads) rescale_kernel(const Rescale a) {
  constexpr int N = kPack<T>;
  const float factor = *a.upstream * *a.pending;
  if (factor == 1) return;
  for (int64_t first = grid_thread() * N; first < a.size; first += grid_threads() * N) {
    const int count = up_to<N>(a.size - first);
    Floats<N> grad = load<N>(a.grad.as<T>() + first, count);
#pragma unroll
    for (int k = 0; k < N; ++k) grad[k] *= factor;
    store(a.grad.as<T>() + first, grad, count);
  }
}

}  // namespace

void run(const Loss& a, const Gpu& gpu) {
  constexpr size_t kShared = kThreads / kWarp * sizeof(Tally);
  const int64_t size = a.rows * a.labels;
  const int64_t blocks =
      a.total && size <= kOneBlock ? 1 : gpu.whole_waves(ceil_div(size, kThreads * kItems));
  Tally* tallies = gpu.scratch<Tally>(a.total && blocks > 1 ? blocks : 0);
  with_real(a.logits.dtype, [&](auto real) {
    gpu.launch(loss_kernel<decltype(real)>, {blocks, kThreads, kShared}, a, tallies);
  });
  if (tallies) gpu.launch(total_kernel, {1, kThreads, kShared}, a, tallies, blocks);
}

void run(const Rescale& a, const Gpu& gpu) {
  with_real(a.grad.dtype, [&](auto real) {
    using T = decltype(real);
    // One wave: the factor is usually 1, and then starting blocks is the whole cost.
    const int64_t blocks = lesser(ceil_div(a.size, kThreads * kPack<T>), 4 * gpu.multiprocessors());
    gpu.launch(rescale_kernel<T>, {blocks, kThreads}, a);
  });
}

cudaError_t load_a_kernel() {
  cudaFuncAttributes attributes;
  return cudaFuncGetAttributes(&attributes, total_kernel);
}

}  // namespace mlic::cuda
