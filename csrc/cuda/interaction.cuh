// Columns of the interaction features as pairs (i, j). Taking x[-1] as 1 makes the leading copy of
// x the run i = -1, so one rule serves every column: x[i] * x[j].
#pragma once

#include "common/interaction.h"
#include "cuda/device.cuh"

namespace mlic::cuda {

// Both fit 32 bits, since one row of about features^2 / 2 elements fits the card.
struct Pair {
  int i, j;
};

// The column of (i, j) is this plus j.
MLIC_DEVICE int64_t run_base(int i, int features) { return i < 0 ? 0 : run_start(i, features) - i; }

// Seen from the row's end the runs have 1, 2, 3, ... columns, so a square root finds the run.
MLIC_DEVICE Pair pair_at(int64_t column, int features) {
  const int64_t from_end = expanded_width(features) - 1 - column;
  const float square = fmaf(static_cast<float>(from_end), 2.0f, 0.25f);
  int run = static_cast<int>(fmaf(square, rsqrtf(square), -0.5f));
  int64_t within = from_end - (int64_t{run} * (run + 1) >> 1);
  while (within < 0) within += run--;  // the root is only a guess
  while (within > run) within -= ++run;
  return {features - 1 - run, features - 1 - static_cast<int>(within)};
}

template <class T>
MLIC_DEVICE float factor(const T* x, int i) {
  return i < 0 ? 1.0f : widen(x[i]);
}

}  // namespace mlic::cuda
