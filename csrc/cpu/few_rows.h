// The interaction layer on a batch too small to fill the lanes. Reading the weights is then the
// whole cost, so they are streamed in long stretches, with the columns in the lanes.
#pragma once

#include "cpu/parallel.h"
#include "cpu/simd.h"
#include "cpu/triangle.h"

namespace mlic::cpu {
namespace {

constexpr int kFewRows = 4;

template <int kRows, class T>
class FewRows {
 public:
  // `size` is the length of each row of the result that the parts sum to.
  FewRows(const Linear& a, const Context& context, int64_t size)
      : a_(a),
        width_(expanded_width(a.features)),
        threads_(threads_for(context, 4 * width_ * (a.outputs + 4))),
        blocks_(round_up(ceil_div(width_, kMostColumns), threads_)),
        columns_(round_up(ceil_div(width_, blocks_), kLanes)),
        x_stride_(round_up(a.features + 1, kLanes) + kLanes),
        sum_stride_(round_up(size + 1, kLanes) + kLanes),
        x_(context, kRows, x_stride_),
        sums_(context, threads_, kRows * sum_stride_),
        work_(context, threads_, 2 * kRows * (columns_ + kLanes)) {
    for (int b = 0; b < kRows; ++b) {
      std::memset(x_[b], 0, x_stride_ * sizeof(float));
      widen(a.x, b * a.features, a.features, x_[b]);
      x_[b][a.features] = 1;
    }
  }

  void forward(const LinearForward& call) const {
    for_each_block([&](int64_t column, int64_t size, const float* products, float*, float* sum) {
      for (int64_t o = 0; o < a_.outputs; o += 4) {
        const T* weight[4];
        for (int i = 0; i < 4; ++i) weight[i] = weights(lesser(o + i, a_.outputs - 1), column);
        Vec dot[kRows][4] = {};
        for_each_vector(size, [&](int64_t k, int64_t count) __attribute__((always_inline)) {
          for (int i = 0; i < 4; ++i) {
            const Vec w = load(weight[i] + k, count);
            for (int b = 0; b < kRows; ++b) dot[b][i] += w * load(products + b * stride() + k);
          }
        });
        for (int b = 0; b < kRows; ++b) {
          float* to = sum + b * sum_stride_ + o;
          write(to, read<Quad>(to) + sums(dot[b][0], dot[b][1], dot[b][2], dot[b][3]));
        }
      }
    });
    finish(a_.outputs, call.bias, call.out);
  }

  // `grad` is grad_out as floats.
  void backward(const LinearBackward& call, const float* grad, int64_t grad_stride) const {
    for_each_block(
        [&](int64_t column, int64_t size, const float* products, float* pulls, float* sum) {
          const int64_t step = stride();
          std::memset(pulls, 0, kRows * step * sizeof(float));
          for (int64_t o = 0; o < a_.outputs; ++o) {
            Vec g[kRows];
            for (int b = 0; b < kRows; ++b) g[b] = splat(grad[b * grad_stride + o]);
            const T* weight = call.grad_x ? weights(o, column) : nullptr;
            T* to = call.grad_weight ? call.grad_weight.as<T>() + o * width_ + column : nullptr;
            for_each_vector(size, [&](int64_t k, int64_t count) __attribute__((always_inline)) {
              if (weight) {
                const Vec w = load(weight + k, count);
                for (int b = 0; b < kRows; ++b) {
                  store(pulls + b * step + k, load(pulls + b * step + k) + g[b] * w);
                }
              }
              if (to) {
                Vec total{};
                for (int b = 0; b < kRows; ++b) total += g[b] * load(products + b * step + k);
                store(to + k, total, count);
              }
            });
          }
          for (int b = 0; b < kRows && call.grad_x; ++b) {
            send_to_factors(pulls + b * step, column, size, x_[b], sum + b * sum_stride_);
          }
        });
    if (call.grad_x) finish(a_.features, Array{}, call.grad_x);
  }

 private:
  static constexpr int64_t kMostColumns = 4096 / kRows;

  int64_t stride() const { return columns_ + kLanes; }
  const T* weights(int64_t output, int64_t column) const {
    return a_.weight.as<T>() + output * width_ + column;
  }

  template <class Body>
  static MLIC_INLINE void for_each_vector(int64_t size, Body&& body) {
    int64_t k = 0;
    for (; k + kLanes <= size; k += kLanes) body(k, kLanes);
    if (k < size) body(k, size - k);
  }

  // Calls `body(column, size, products, spare, sum)`. Each part has its own `sum`, which starts at
  // 0.
  template <class Body>
  void for_each_block(Body&& body) const {
    parallel_for(threads_, threads_, [&](int64_t part, int) {
      std::memset(sums_[part], 0, kRows * sum_stride_ * sizeof(float));
      const int64_t share = blocks_ / threads_ * columns_, end = lesser(width_, (part + 1) * share);
      for (int64_t column = part * share; column < end; column += columns_) {
        const int64_t size = lesser(columns_, end - column);
        for (int b = 0; b < kRows; ++b) expand(x_[b], column, size, work_[part] + b * stride());
        body(column, size, work_[part], work_[part] + kRows * stride(), sums_[part]);
      }
    });
  }

  void expand(const float* x, int64_t column, int64_t size, float* to) const {
    for_each_run(a_.features, column, size, [&](int64_t i, int64_t j, int64_t run, int64_t at) {
      for (int64_t k = 0; k < run; k += kLanes) store(to + at + k, x[i] * load(x + j + k));
    });
    store(to + size, Vec{});
  }

  void send_to_factors(const float* pulls, int64_t column, int64_t size, const float* x,
                       float* grad_x) const {
    for_each_run(a_.features, column, size, [&](int64_t i, int64_t j, int64_t run, int64_t at) {
      Vec dot{};
      for (int64_t k = 0; k < run; k += kLanes) {
        const Ints inside = kLane < static_cast<int32_t>(run - k);
        const Vec pull = load(pulls + at + k);
        dot += keep(inside, pull * load(x + j + k));
        store(grad_x + j + k, load(grad_x + j + k) + keep(inside, pull * x[i]));
      }
      grad_x[i] += sum(dot);
    });
  }

  void finish(int64_t size, Array bias, Array out) const {
    for (int b = 0; b < kRows; ++b) {
      for (int64_t k = 0; k < size; k += kLanes) {
        Vec total = bias ? load(bias.as<T>() + k, size - k) : Vec{};
        for (int part = 0; part < threads_; ++part)
          total += load(sums_[part] + b * sum_stride_ + k);
        store(out.as<T>() + b * size + k, total, size - k);
      }
    }
  }

  const Linear& a_;
  const int64_t width_;
  const int threads_;
  const int64_t blocks_, columns_, x_stride_, sum_stride_;
  const Buffers x_, sums_, work_;
};

template <class Body>
void with_few_rows(const Linear& a, const Context& context, int64_t size, Body&& body) {
  with_real(a.x.dtype, [&](auto zero) {
    with_constant<kFewRows>(
        a.rows, [&](auto rows) { body(FewRows<rows(), decltype(zero)>(a, context, size)); });
  });
}

}  // namespace
}  // namespace mlic::cpu
