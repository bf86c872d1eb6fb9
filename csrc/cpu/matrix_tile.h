// The register tile of a matrix product.
#pragma once

#include "cpu/simd.h"

namespace mlic::cpu {
namespace {

constexpr int kTileRows = kRegisters == 32 ? 12 : 6;
constexpr int64_t kStrip = 2 * kLanes;  // the tile's columns

// A matrix whose elements are broadcast, so any strides will do.
struct Strided {
  const float* data;
  int64_t row_stride, column_stride;

  Strided from_row(int64_t row) const {
    return {data + row * row_stride, row_stride, column_stride};
  }
};

// Memory that the next product will read, fetched a line at a time behind this one's arithmetic.
// Its rows are too short and too far apart for the processor to see them coming.
struct Lookahead {
  const char* row = nullptr;
  int64_t rows = 0, row_bytes = 0, stride = 0, offset = 0;

  MLIC_INLINE void step() {
    if (rows <= 0) return;
    __builtin_prefetch(row + offset, 0, 2);
    offset += 64;
    if (offset >= row_bytes + 63) offset = 0, row += stride, --rows;
  }
};

// c[kRows, kVectors] = a[kRows, depth] · b[depth, kVectors], added to c if `add`. `b` is a strip,
// of which one vector or both are used.
template <int kRows, int kVectors>
MLIC_INLINE void multiply_tile(Strided a, const float* b, int64_t depth, float* c, int64_t c_stride,
                               bool add, Lookahead& lookahead) {
  Vec left[kRows] = {}, right[kRows] = {};
  Lookahead ahead = lookahead;
  if (c_stride != kStrip) {  // rows of a tensor, which are seldom in the cache
#pragma GCC unroll 12
    for (int m = 0; m < kRows; ++m) {
      for (int at = 0; at < kVectors * kLanes; at += 16)
        __builtin_prefetch(c + m * c_stride + at, 1);
    }
  }
  const auto step = [&]() __attribute__((always_inline)) {
    const Vec first = load(b), second = kVectors == 2 ? load(b + kLanes) : Vec{};
#pragma GCC unroll 12
    for (int m = 0; m < kRows; ++m) {
      const float factor = a.data[m * a.row_stride];
      left[m] += factor * first;
      if constexpr (kVectors == 2) right[m] += factor * second;
    }
    a.data += a.column_stride;
    b += kStrip;
  };
  for (; depth >= 4; depth -= 4) {
    ahead.step();
    step(), step(), step(), step();
  }
  for (; depth > 0; --depth) step();
  lookahead = ahead;
#pragma GCC unroll 12
  for (int m = 0; m < kRows; ++m, c += c_stride) {
    store(c, add ? load(c) + left[m] : left[m]);
    if constexpr (kVectors == 2) store(c + kLanes, add ? load(c + kLanes) + right[m] : right[m]);
  }
}

// A matrix cut into strips of kStrip columns: element (m, n) is at
// `data + n / kStrip * strip_stride + m * row_stride + n % kStrip`.
struct Strips {
  float* data;
  int64_t strip_stride, row_stride = kStrip;

  float* at(int64_t strip, int64_t row) const {
    return data + strip * strip_stride + row * row_stride;
  }
  Strips from_row(int64_t row) const { return {at(0, row), strip_stride, row_stride}; }
};

// c[rows, columns] = a[rows, depth] · b[depth, columns], added to c if `add`. The columns are
// rounded up to whole vectors.
inline void multiply(Strided a, Strips b, Strips c, int64_t rows, int64_t depth, int64_t columns,
                     bool add, Lookahead ahead = {}) {
  const int64_t step = ceil_div(rows, ceil_div(rows, kTileRows));  // even tiles: 20 is 2 times 10
  const int64_t vectors = ceil_div(columns, kLanes), whole = vectors / 2;
  for (int64_t m = 0; m < rows; m += step) {
    with_constant<kTileRows>(lesser(step, rows - m), [&](auto count) {
      const Strided part = a.from_row(m);
      for (int64_t s = 0; s < whole; ++s) {
        multiply_tile<count(), 2>(part, b.at(s, 0), depth, c.at(s, m), c.row_stride, add, ahead);
      }
      if (vectors % 2 == 0) return;
      multiply_tile<count(), 1>(part, b.at(whole, 0), depth, c.at(whole, m), c.row_stride, add,
                                ahead);
    });
  }
}

}  // namespace
}  // namespace mlic::cpu
