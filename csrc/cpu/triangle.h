// Finding the products that a block of the expansion's columns holds.
#pragma once

#include "common/interaction.h"

namespace mlic::cpu {
namespace {

// Calls `visit(i, j, count, offset)` for each stretch of the columns [begin, begin + size) that
// holds x[i] * x[j], ..., x[i] * x[j + count - 1]. For the linear terms i is `features`, where
// callers keep a 1.
template <class Visit>
MLIC_INLINE void for_each_run(int64_t features, int64_t begin, int64_t size, Visit&& visit) {
  int64_t offset = 0;
  if (begin < features) {
    offset = lesser(size, features - begin);
    visit(features, begin, offset, 0);
  }
  int64_t i = 0;
  for (int64_t end = features; i + 1 < end;) {
    const int64_t middle = (i + end) / 2;
    (run_start(middle, features) <= begin + offset ? i : end) = middle;
  }
  for (int64_t j = i + begin + offset - run_start(i, features); offset < size; j = ++i) {
    const int64_t count = lesser(size - offset, features - j);
    visit(i, j, count, offset);
    offset += count;
  }
}

}  // namespace
}  // namespace mlic::cpu
