// The expansion and its gradient. Each reads or writes the wide tensor once, from end to end.
#include "common/interaction.h"

#include "cpu/parallel.h"
#include "cpu/simd.h"

namespace mlic::cpu {
namespace {

// `x` is readable for a vector past its end.
template <class T>
void expand_row(const float* x, int64_t features, T* out) {
  const T* const end = out + expanded_width(features);
  // A run's last vector spills into the next run, which then overwrites it.
  const auto write_run = [&](float factor, int64_t first) __attribute__((always_inline)) {
    const int64_t count = features - first;
    if (end - out >= count + kLanes) {
      for (int64_t j = 0; j < count; j += kLanes) store(out + j, factor * load(x + first + j));
    } else {
      for (int64_t j = 0; j < count; j += kLanes) {
        store(out + j, factor * load(x + first + j), count - j);
      }
    }
    out += count;
  };
  write_run(1, 0);
  for (int64_t i = 0; i < features; ++i) write_run(x[i], i);
}

// Adds the gradient from kRuns runs, starting with run i: a product x[i] x[j] sends
// grad * x[j] to i and grad * x[i] to j. Vectors are aligned to the end of the row, so that all
// runs share them; they may start up to a vector before element 0 of `x` and `grad_x`.
template <int kRuns, class T>
MLIC_INLINE void add_runs(const T* grad_row, int64_t i, int64_t features, const float* x,
                          float* grad_x, float* to_self) {
  const T* grad[kRuns];  // indexed by j
  Vec dot[4] = {}, factor[kRuns];
  for (int r = 0; r < kRuns; ++r) {
    grad[r] = grad_row + run_start(i + r, features) - (i + r);
    factor[r] = splat(x[i + r]);
  }
  int64_t j = features - round_up(features - i, kLanes);
  for (; j < i + kRuns - 1; j += kLanes) {  // some lanes belong to an earlier run
    Vec sent = load(grad_x + j);
    for (int r = 0; r < kRuns; ++r) {
      const Ints inside = kLane >= static_cast<int32_t>(i + r - j);
      const Vec g = load(grad[r] + j);
      dot[r] += keep(inside, g * load(x + j));
      sent += keep(inside, g * factor[r]);
    }
    store(grad_x + j, sent);
  }
  for (; j < features; j += kLanes) {
    Vec sent{};
#pragma GCC unroll 4
    for (int r = 0; r < kRuns; ++r) {
      const Vec g = load(grad[r] + j);
      dot[r] += g * load(x + j);
      sent += g * factor[r];
    }
    store(grad_x + j, load(grad_x + j) + sent);
  }
  const Quad dots = sums(dot[0], dot[1], dot[2], dot[3]);
  for (int r = 0; r < kRuns; ++r) to_self[i + r] = dots[r];
}

template <class T>
void contract_row(const T* grad, int64_t features, const float* x, float* grad_x, float* to_self) {
  int64_t i = 0;
  for (; i + 4 <= features; i += 4) add_runs<4>(grad, i, features, x, grad_x, to_self);
  for (; i < features; ++i) add_runs<1>(grad, i, features, x, grad_x, to_self);
}

}  // namespace

template <>
void Kernels<kVariant>::run(const ExpandForward& a, const Context& context) {
  const int64_t features = a.features, width = expanded_width(features);
  const int threads = threads_for(context, 4 * a.rows * width);
  const Buffers buffers(context, threads, features + 2 * kLanes);
  with_real(a.x.dtype, [&](auto zero) {
    parallel_items(threads, a.rows, [&](int64_t row, int thread) {
      float* x = buffers[thread];
      widen(a.x, row * features, features, x);
      store(x + features, Vec{});
      expand_row(x, features, a.out.as<decltype(zero)>() + row * width);
    });
  });
}

template <>
void Kernels<kVariant>::run(const ExpandBackward& a, const Context& context) {
  const int64_t features = a.features, width = expanded_width(features);
  const int threads = threads_for(context, 4 * a.rows * width);
  // Each array has a margin on both sides, and ends on a vector boundary.
  const int64_t padded = round_up(features, kLanes), size = padded + kLanes;
  const int64_t margin = padded - features, copy = features < kLanes ? width + 2 * kLanes : 0;
  const Buffers buffers(context, threads, 3 * size + copy);
  with_real(a.x.dtype, [&](auto zero) {
    parallel_items(threads, a.rows, [&](int64_t row, int thread) {
      float *x = buffers[thread] + margin, *grad_x = x + size, *to_self = grad_x + size;
      std::memset(buffers[thread], 0, (3 * size + copy) * sizeof(float));
      widen(a.x, row * features, features, x);
      widen(a.grad_out, row * width, features, grad_x);
      if (copy) {  // a vector that ends with the first run would start before the row
        float* grad = buffers[thread] + 3 * size + kLanes;
        widen(a.grad_out, row * width, width, grad);
        contract_row(grad, features, x, grad_x, to_self);
      } else {
        contract_row(a.grad_out.as<decltype(zero)>() + row * width, features, x, grad_x, to_self);
      }
      for (int64_t j = 0; j < features; j += kLanes) {
        store(grad_x + j, load(grad_x + j) + load(to_self + j));
      }
      narrow(grad_x, features, a.grad_x, row * features);
    });
  });
}

}  // namespace mlic::cpu
