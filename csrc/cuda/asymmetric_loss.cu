// The asymmetric loss and its gradient in one pass over the flattened logits.
#include "common/asymmetric_loss.h"
#include "cuda/device.cuh"
#include "cuda/gpu.h"

namespace mlic::cuda {
namespace {

constexpr int kThreads = 512;
constexpr int kItems = 8;  // per thread and step; their arithmetic hides other warps' loads
// Up to here one block does everything, which is sooner done than a second launch.
constexpr int64_t kOneBlock = kThreads * kItems;

// For normal numbers these are __fdividef(1, x), __expf(x) and __logf(x), less the guards for
// subnormal ones, which cost more than the instructions themselves.
MLIC_DEVICE float rough_reciprocal(float x) {
#ifdef __CUDA_ARCH__
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
#else
  return __fdividef(1.0f, x);
#endif
}

MLIC_DEVICE float rough_exp(float x) {
  x *= 1.44269502f;
#ifdef __CUDA_ARCH__
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
#else
  return exp2f(x);
#endif
}

MLIC_DEVICE float rough_log(float x) {
#ifdef __CUDA_ARCH__
  asm("lg2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x * 0.693147182f;
#else
  return __logf(x);
#endif
}

// The library's logarithms serve any argument, and would make the pass wait for arithmetic rather
// than memory. These serve only the ranges that common/asymmetric_loss.h needs.
struct Math {
  using Real = float;

  static MLIC_DEVICE float exp(float x) { return expf(x); }

  // 2 atanh(s) with s = x / (2 + x), so |s| <= 1/3. As 2s = x - sx, the division's error reaches
  // only the small second term.
  static MLIC_DEVICE float log1p(float x) {
    const float s = x * rough_reciprocal(2.0f + x), t = s * s;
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

// q^gamma and its derivative, for a whole gamma up to 8, without a branch.
struct Focus {
  float value, slope;

  MLIC_DEVICE Focus(float q, float gamma, int gamma_less_one) {
    const float square = q * q;
    float power = gamma_less_one & 1 ? q : 1.0f;
    if (gamma_less_one & 2) power *= square;
    if (gamma_less_one & 4) power *= square * square;
    value = gamma == 0 ? 1.0f : power * q;
    slope = gamma * power;
  }
};

// What nearly every element is: a target of 0 or 1, whole gammas, and a logit at which the sigmoid
// does not underflow. element_cost branches on all three, and a warp would run every branch that
// any lane takes. This is straight-line code, so a thread's elements also overlap one another.
class UsualCase {
 public:
  MLIC_DEVICE explicit UsualCase(const Loss& a)
      : a_(a),
        limit_(is_small(a.gamma_pos) && is_small(a.gamma_neg) ? 80.0f : -1.0f),
        lower_pos_(limit_ > 0 ? static_cast<int>(a.gamma_pos) - 1 : 0),
        lower_neg_(limit_ > 0 ? static_cast<int>(a.gamma_neg) - 1 : 0) {}

  MLIC_DEVICE bool covers(float x, float y) const {
    return fabsf(x) <= limit_ && (y == 0 || y == 1);
  }

  // A positive is a negative of the opposite logit, with no clip.
  MLIC_DEVICE Cost<float> cost(float x, float y) const {
    const bool positive = y == 1;
    const float clip = positive ? 0.0f : a_.clip;
    const float odds = rough_exp(positive ? -x : x), rest = reciprocal(1 + odds), p = odds * rest;
    const float q = fmaxf(p - clip, 0.0f), others = rest + clip;
    const float near = Math::log1p(-q), far = rough_log(others), cost = q < 0.5f ? -near : -far;
    const Focus focus(q, positive ? a_.gamma_pos : a_.gamma_neg,
                      positive ? lower_pos_ : lower_neg_);
    float slope = focus.value * rough_reciprocal(others);
    if (!a_.detach_focus) slope = fmaf(focus.slope, cost, slope);
    const float grad = q > 0 ? p * rest * slope : 0.0f;
    return {focus.value * cost, positive ? -grad : grad};
  }

 private:
  static MLIC_DEVICE bool is_small(float gamma) { return is_whole(gamma) && gamma <= 8; }

  // The power magnifies this one's error, so the hardware's estimate gets a Newton step.
  static MLIC_DEVICE float reciprocal(float x) {
    const float estimate = rough_reciprocal(x);
    return fmaf(fmaf(-x, estimate, 1.0f), estimate, estimate);
  }

  const Loss& a_;
  float limit_;
  int lower_pos_, lower_neg_;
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
  const double mean_factor = a.mean ? 1 / greater(sum.known, 1.0) : 1;
  *a.total = static_cast<float>(sum.loss * a.scale * mean_factor);
  if (a.mean) *a.mean_factor = static_cast<float>(mean_factor);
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

// Each element's weight from `label` on, which wraps around at the end of a row.
template <bool kPosWeight>
MLIC_DEVICE Floats<kItems> load_weights(const Loss& a, int64_t label, Floats<kItems> y) {
  Floats<kItems> weight;
#pragma unroll
  for (int k = 0; k < kItems; ++k) {
    weight[k] = !kPosWeight || a.weight ? a.weight[label] : 1.0f;
    if (kPosWeight && y[k] == 1) weight[k] *= a.pos_weight[label];
    if (++label == a.labels) label = 0;
  }
  return weight;
}

// Does one element again, by the formula for any target and logit, if the usual case left it out.
template <class T, bool kPosWeight>
MLIC_DEVICE void add_unusual(const Loss& a, const UsualCase& usual, int64_t index, float scale,
                             float& loss, float& known) {
  const float x = widen(a.logits.as<T>()[index]), y = load_targets<T>(a.targets, index, 1)[0];
  if (y == kUnknown || usual.covers(x, y)) return;
  const Cost<float> cost =
      element_cost<Math>(x, y, kPosWeight ? a.pos_weight[index % a.labels] : 1.0f, a);
  const float weight = a.weight ? a.weight[index % a.labels] : 1.0f;
  if (a.upstream_step) scale *= a.upstream[index];
  if (a.elements) a.elements[index] = cost.loss * weight;
  if (a.grad) a.grad.as<T>()[index] = narrow<T>(cost.grad * weight * scale);
  loss += cost.loss * weight;
  known += 1;
}

// An H100 has time for about 80 instructions an element at the speed of its memory. So the loop
// holds only the usual case, and each option is a branch that the whole grid takes or skips.
// `tallies` takes one sum per block, and is null when there is one block or no total.
// A weight on the positives needs more registers than two blocks leave, so it has its own form.
template <class T, bool kPosWeight>
__global__ void __launch_bounds__(kThreads, kPosWeight ? 1 : 2)
    loss_kernel(const Loss a, Tally* tallies) {
  const int64_t size = a.rows * a.labels, start = grid_thread() * kItems;
  const int64_t stride = grid_threads() * kItems;
  const float scale =
      static_cast<float>(a.scale) * (a.upstream && !a.upstream_step ? *a.upstream : 1.0f);
  // The label moves along with the element, so that the loop has no division.

  int64_t label = kPosWeight || a.weight ? start % a.labels : 0;
  const int64_t label_stride = kPosWeight || a.weight ? stride % a.labels : 0;
  const UsualCase usual(a);

  Tally tally{};
  for (int64_t first = start; first < size; first += stride) {
    const int count = up_to<kItems>(size - first);
    // The logits stay packed until the targets are asked for, so the two loads wait together.
    const Pack<T, kItems> packed = load_packed<kItems>(a.logits.as<T>() + first, count);
    Floats<kItems> y = load_targets<T>(a.targets, first, count), loss, grad;
    const Floats<kItems> x = packed.widened();
    if (count < kItems) {
#pragma unroll
      for (int k = 0; k < kItems; ++k) y[k] = k < count ? y[k] : kUnknown;
    }

    float step_loss = 0, step_known = 0;  // most cards are too slow at float64 to add each one
    bool any_unusual = false;
#pragma unroll
    for (int k = 0; k < kItems; ++k) {
      const Cost<float> cost = usual.cost(x[k], y[k]);
      const bool covered = usual.covers(x[k], y[k]);
      loss[k] = covered ? cost.loss : 0.0f;
      grad[k] = covered ? cost.grad * scale : 0.0f;
      if (covered) step_known += 1;
      any_unusual |= !covered && y[k] != kUnknown;
    }
    if (kPosWeight || a.weight || a.upstream_step) {
      const Floats<kItems> weight =
          kPosWeight || a.weight ? load_weights<kPosWeight>(a, label, y) : ones<kItems>();
      const Floats<kItems> upstream =
          a.upstream_step ? load<kItems>(a.upstream + first, count) : ones<kItems>();
#pragma unroll
      for (int k = 0; k < kItems; ++k) {
        if (y[k] == kUnknown) continue;
        loss[k] *= weight[k];
        grad[k] *= weight[k] * upstream[k];
      }
      label += label_stride;
      if (label >= a.labels) label -= a.labels;
    }
#pragma unroll
    for (int k = 0; k < kItems; ++k) step_loss += loss[k];
    if (a.elements) store(a.elements + first, loss, count);
    if (a.grad) store(a.grad.as<T>() + first, grad, count);

#pragma unroll 1
    for (int k = 0; any_unusual && k < count; ++k) {
      add_unusual<T, kPosWeight>(a, usual, first + k, scale, step_loss, step_known);
    }
    tally.loss += step_loss;
    tally.known += step_known;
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
  const float factor = *a.upstream * (a.mean_factor ? *a.mean_factor : 1);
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
  // Each block ends with a reduction, so there are few. 24 per multiprocessor makes whole waves
  // whether it holds one, two, three or four at a time.
  const int64_t wished = lesser(ceil_div(size, kThreads * kItems), 24 * gpu.multiprocessors());
  const int64_t blocks = a.total && size <= kOneBlock ? 1 : gpu.grid(wished);
  Tally* tallies = gpu.scratch<Tally>(a.total && blocks > 1 ? blocks : 0);
  with_real(a.logits.dtype, [&](auto real) {
    using T = decltype(real);
    gpu.launch(a.pos_weight ? loss_kernel<T, true> : loss_kernel<T, false>,
               {blocks, kThreads, kShared}, a, tallies);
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
