// The linear layer over interaction features, as three matrix products whose wide operand is made
// a block of columns at a time and never leaves the cache.
//
// Forward and the gradient of x put the batch in the lanes: a block of products is then plain
// vector multiplies whatever the triangle's shape, and the weights are read as they lie. The
// gradient of the weights puts the columns in the lanes, which is how it must be stored.
#include "cpu/few_rows.h"
#include "cpu/matrix_tile.h"
#include "cpu/parallel.h"
#include "cpu/triangle.h"

namespace mlic::cpu {
namespace {

constexpr int64_t kSlab = 128;     // batch rows at a time
constexpr int64_t kColumns = 192;  // columns of the expansion at a time
constexpr int64_t kOutputs = 48;   // rows of the weights at a time

// Rows [first, first + count) of a [rows, columns] tensor, transposed, with zeros in spare lanes.
void transpose_in(Array from, int64_t first, int64_t count, int64_t columns, Strips to) {
  for (int64_t b = 0; b < round_up(count, kStrip); b += kLanes) {
    for (int64_t start = 0; start < columns; start += kLanes) {
      const int64_t size = lesser<int64_t>(kLanes, columns - start);
      Vec square[kLanes] = {};
      with_real(from.dtype, [&](auto zero) {
        for (int64_t i = 0; i < lesser<int64_t>(kLanes, count - b); ++i) {
          square[i] = load(from.as<decltype(zero)>() + (first + b + i) * columns + start, size);
        }
      });
      transpose(square);
      for (int64_t k = 0; k < size; ++k)
        store(to.at(b / kStrip, start + k) + b % kStrip, square[k]);
    }
  }
}

// A block of the weights as floats, and the block that follows it.
struct Weights {
  Weights(const Linear& a, int64_t output, int64_t column, float* buffer) {
    const int64_t width = expanded_width(a.features);
    outputs = lesser(kOutputs, a.outputs - output);
    columns = lesser(kColumns, width - column);
    if (a.weight.dtype == DType::float32 && width % 256 != 0) {
      data = a.weight.as<float>() + output * width + column, stride = width;
    } else {  // half precision, or rows that would all fall into the same cache sets
      data = buffer, stride = kColumns;
      for (int64_t o = 0; o < outputs; ++o) {
        widen(a.weight, (output + o) * width + column, columns, buffer + o * kColumns);
      }
    }
    output += kOutputs;
    if (output >= a.outputs) output = 0, column += kColumns;
    if (column + kColumns > width) return;
    const int64_t bytes = a.weight.dtype == DType::float32 ? 4 : 2;
    next = {a.weight.as<char>() + (output * width + column) * bytes,
            lesser(kOutputs, a.outputs - output), kColumns * bytes, width * bytes};
  }

  const float* data;
  int64_t outputs, columns, stride;
  Lookahead next;
};

// One slab of the batch and one part of the columns, with x transposed and room to work.
struct Task {
  int64_t first, count, strips;  // of the batch
  int64_t begin, end;            // of the columns
  Strips x, block, extra, sum;
  float* weights;
};

// Computes a [rows, size] result that is a sum over the columns. `body(task)` adds to `task.sum`,
// which starts at 0. Where there are fewer slabs than threads the columns are shared out too, and
// the parts are added in order.
template <class Body>
void sum_over_columns(const Linear& a, const Context& context, int64_t size, int64_t extra_rows,
                      Array bias, Array out, Body&& body) {
  const int64_t width = expanded_width(a.features), blocks = ceil_div(width, kColumns);
  const int threads = threads_for(context, round_up(a.rows, kStrip) * width * (a.outputs + 4));
  const int64_t slab = round_up(ceil_div(a.rows, ceil_div(a.rows, kSlab)), kStrip);
  const int64_t slabs = ceil_div(a.rows, slab);
  const int64_t parts =
      slabs % threads == 0 ? 1 : lesser(blocks, ceil_div((slabs > 1 ? 4 : 1) * threads, slabs));
  const int64_t x_rows = a.features + 1, sum_rows = size + 1;
  const Buffers work(context, threads,
                     slab * (x_rows + kColumns + extra_rows) + kOutputs * kColumns);
  const Buffers sums(context, slabs * parts, slab * sum_rows);

  parallel_for(threads, slabs * parts, [&](int64_t index, int thread) {
    Task task;
    task.first = index / parts * slab;
    task.count = lesser(slab, a.rows - task.first);
    task.strips = ceil_div(task.count, kStrip);
    task.begin = index % parts * width / parts;
    task.end = (index % parts + 1) * width / parts;
    task.x = {work[thread], x_rows * kStrip};
    task.block = {task.x.data + slab * x_rows, kColumns * kStrip};
    task.extra = {task.block.data + slab * kColumns, extra_rows * kStrip};
    task.weights = task.extra.data + slab * extra_rows;
    task.sum = {sums[index], sum_rows * kStrip};
    std::memset(task.sum.data, 0, slab * sum_rows * sizeof(float));
    transpose_in(a.x, task.first, task.count, a.features, task.x);
    for (int64_t v = 0; v < 2 * task.strips; ++v) {
      store(task.x.at(v / 2, a.features) + v % 2 * kLanes, splat(1));
    }
    body(task);
  });

  const int finishers = threads_for(context, 4 * a.rows * size * parts);
  parallel_items(finishers, ceil_div(a.rows, kLanes), [&](int64_t group, int) {
    const int64_t row = group * kLanes, b = row % slab;
    for (int64_t start = 0; start < size; start += kLanes) {
      const int64_t count = lesser<int64_t>(kLanes, size - start);
      Vec square[kLanes] = {};
      for (int64_t part = 0; part < parts; ++part) {
        const Strips sum{sums[row / slab * parts + part], sum_rows * kStrip};
        for (int64_t k = 0; k < count; ++k)
          square[k] += load(sum.at(b / kStrip, start + k) + b % kStrip);
      }
      transpose(square);
      with_real(out.dtype, [&](auto zero) {
        using T = decltype(zero);
        const Vec offset = bias ? load(bias.as<T>() + start, count) : Vec{};
        for (int64_t i = 0; i < lesser<int64_t>(kLanes, a.rows - row); ++i) {
          store(out.as<T>() + (row + i) * size + start, square[i] + offset, count);
        }
      });
    }
  });
}

void forward_task(const Linear& a, const Task& task) {
  for (int64_t column = task.begin; column < task.end; column += kColumns) {
    const int64_t size = lesser(kColumns, task.end - column);
    for_each_run(a.features, column, size,
                 [&](int64_t i, int64_t j, int64_t count, int64_t offset) {
                   for (int64_t s = 0; s < task.strips; ++s) {
                     const Vec left = load(task.x.at(s, i)), right = load(task.x.at(s, i) + kLanes);
                     const float* from = task.x.at(s, j);
                     float* to = task.block.at(s, offset);
                     for (int64_t k = 0; k < count * kStrip; k += kStrip) {
                       store(to + k, left * load(from + k));
                       store(to + k + kLanes, right * load(from + k + kLanes));
                     }
                   }
                 });
    for (int64_t output = 0; output < a.outputs; output += kOutputs) {
      const Weights w(a, output, column, task.weights);
      multiply({w.data, w.stride, 1}, task.block, task.sum.from_row(output), w.outputs, size,
               task.count, true, w.next);
    }
  }
}

void input_gradient_task(const LinearBackward& call, const Task& task) {
  const Linear& a = call.inputs;
  transpose_in(call.grad_out, task.first, task.count, a.outputs, task.extra);
  if (ceil_div(task.count, kLanes) % 2) {  // half a strip that the product never writes
    std::memset(task.block.at(task.strips - 1, 0), 0, kColumns * kStrip * sizeof(float));
  }
  for (int64_t column = task.begin; column < task.end; column += kColumns) {
    const int64_t size = lesser(kColumns, task.end - column);
    for (int64_t output = 0; output < a.outputs; output += kOutputs) {
      const Weights w(a, output, column, task.weights);
      multiply({w.data, 1, w.stride}, task.extra.from_row(output), task.block, size, w.outputs,
               task.count, output > 0, w.next);
    }
    // The block is the gradient of the products: x[i] x[j] sends it on, times the other factor.
    for_each_run(a.features, column, size,
                 [&](int64_t i, int64_t j, int64_t count, int64_t offset) {
                   for (int64_t s = 0; s < task.strips; ++s) {
                     const Vec factor[2] = {load(task.x.at(s, i)), load(task.x.at(s, i) + kLanes)};
                     const float *x = task.x.at(s, j), *grad = task.block.at(s, offset);
                     float *to_other = task.sum.at(s, j), *to_self = task.sum.at(s, i);
                     Vec dot[2] = {};
                     for (int64_t k = 0; k < count * kStrip; k += kStrip) {
                       for (int half = 0; half < 2; ++half) {
                         const int64_t at = k + half * kLanes;
                         const Vec g = load(grad + at);
                         dot[half] += g * load(x + at);
                         store(to_other + at, load(to_other + at) + g * factor[half]);
                       }
                     }
                     store(to_self, load(to_self) + dot[0]);
                     store(to_self + kLanes, load(to_self + kLanes) + dot[1]);
                   }
                 });
  }
}

// [rows, columns] as floats, `stride` apart, with room after each row.
float* widened(Array from, int64_t rows, int64_t columns, int64_t stride, const Context& context) {
  float* to = context.memory.scratch<float>(rows * stride);
  parallel_items(threads_for(context, 4 * rows * columns), rows,
                 [&](int64_t row, int) { widen(from, row * columns, columns, to + row * stride); });
  return to;
}

// The products of columns [column, column + size) for `count` rows, with the columns in the lanes.
// `x` has margins, so a vector that straddles two runs is a blend of two whole loads.
void expand_block(const float* x, int64_t stride, int64_t count, int64_t features, int64_t column,
                  int64_t size, Strips block) {
  for_each_run(features, column, size, [&](int64_t i, int64_t j, int64_t run, int64_t offset) {
    for (int64_t at = offset / kLanes * kLanes; at < offset + run; at += kLanes) {
      float* to = block.at(at / kStrip, 0) + at % kStrip;
      const float *factor = x + i, *other = x + j + at - offset;
      const Ints mine = kLane >= static_cast<int32_t>(offset - at);
      const auto product = [=](int64_t b) { return factor[b * stride] * load(other + b * stride); };
      if (at >= offset) {
        for (int64_t b = 0; b < count; ++b) store(to + b * kStrip, product(b));
      } else {
        for (int64_t b = 0; b < count; ++b) {
          store(to + b * kStrip, mine ? product(b) : load(to + b * kStrip));
        }
      }
    }
  });
}

void weight_gradient(const LinearBackward& call, const float* grad, int64_t grad_stride,
                     const Context& context) {
  const Linear& a = call.inputs;
  const int64_t width = expanded_width(a.features), slab = lesser(a.rows, kSlab);
  const int threads = threads_for(context, a.rows * width * (a.outputs + 4));
  const int64_t stride = (round_up(a.features + 1, 16) + 2 * 16) | 16;  // an odd count of lines
  float* x = context.memory.scratch<float>(a.rows * stride);
  std::memset(x, 0, a.rows * stride * sizeof(float));
  x += 16;
  for (int64_t row = 0; row < a.rows; ++row) {
    widen(a.x, row * a.features, a.features, x + row * stride);
    x[row * stride + a.features] = 1;
  }

  const Buffers work(context, threads, (slab + a.outputs) * kColumns);
  // Narrower blocks where a few whole ones would leave a thread idle.
  const int64_t step =
      round_up(ceil_div(width, round_up(ceil_div(width, kColumns), threads)), kStrip);
  parallel_items(threads, ceil_div(width, step), [&](int64_t index, int thread) {
    const int64_t column = index * step, size = lesser(step, width - column);
    const Strips block{work[thread], slab * kStrip};
    const bool in_place = a.x.dtype == DType::float32 && size % kStrip == 0;
    const Strips sum = in_place ? Strips{call.grad_weight.as<float>() + column, kStrip, width}
                                : Strips{block.data + slab * kColumns, kStrip, kColumns};
    if (size % kStrip) std::memset(block.data, 0, slab * kColumns * sizeof(float));
    for (int64_t first = 0; first < a.rows; first += slab) {
      const int64_t count = lesser(slab, a.rows - first);
      expand_block(x + first * stride, stride, count, a.features, column, size, block);
      multiply({grad + first * grad_stride, 1, grad_stride}, block, sum, a.outputs, count, size,
               first > 0);
    }
    for (int64_t o = 0; o < a.outputs && !in_place; ++o) {
      narrow(sum.at(0, o), size, call.grad_weight, o * width + column);
    }
  });
}

void bias_gradient(const LinearBackward& call, const float* grad, int64_t stride) {
  const Linear& a = call.inputs;
  for (int64_t o = 0; o < a.outputs; o += kLanes) {
    Vec total{};
    for (int64_t first = 0; first < a.rows; first += kSlab) {
      Vec part{};
      for (int64_t b = first; b < lesser(a.rows, first + kSlab); ++b)
        part += load(grad + b * stride + o);
      total += part;
    }
    alignas(64) float line[kLanes];
    store(line, total);
    narrow(line, lesser<int64_t>(kLanes, a.outputs - o), call.grad_bias, o);
  }
}

}  // namespace

template <>
void Kernels<kVariant>::run(const LinearForward& call, const Context& context) {
  const Linear& a = call.inputs;
  if (a.rows <= kFewRows) {
    return with_few_rows(a, context, a.outputs, [&](const auto& few) { few.forward(call); });
  }
  sum_over_columns(a, context, a.outputs, 0, call.bias, call.out,
                   [&](const Task& task) { forward_task(a, task); });
}

template <>
void Kernels<kVariant>::run(const LinearBackward& call, const Context& context) {
  const Linear& a = call.inputs;
  const int64_t stride = round_up(a.outputs, 16) | 16;
  const float* grad = widened(call.grad_out, a.rows, a.outputs, stride, context);
  if (call.grad_bias) bias_gradient(call, grad, stride);
  if (a.rows <= kFewRows) {
    return with_few_rows(a, context, a.features,
                         [&](const auto& few) { few.backward(call, grad, stride); });
  }
  if (call.grad_x) {
    sum_over_columns(a, context, a.features, a.outputs, Array{}, call.grad_x,
                     [&](const Task& task) { input_gradient_task(call, task); });
  }
  if (call.grad_weight) weight_gradient(call, grad, stride, context);
}

}  // namespace mlic::cpu
