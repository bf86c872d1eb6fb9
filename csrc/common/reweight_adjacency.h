// The entries of ML-GCN's matrices B and A, in float64 as the reference has them.
#pragma once

#include <cmath>

#include "common/arguments.h"

namespace mlic {

MLIC_INLINE bool is_valid_count(double count) { return count >= 0 && count < HUGE_VAL; }

// B[i, j] for i != j, where `own` is the count of label i.
MLIC_INLINE bool is_linked(double count, double own, double tau) {
  return count > 0 && count / own >= tau;
}

MLIC_INLINE double self_weight(const Reweight& a) {
  return a.scheme == Scheme::binary ? 1 : 1 - a.p;
}

// A[i, j] where B[i, j] is 1, from the entries of B in row i and in column j.
MLIC_INLINE double link_weight(const Reweight& a, int64_t row_degree, int64_t column_degree) {
  if (a.scheme == Scheme::binary) return 1;
  return a.p / static_cast<double>(a.scheme == Scheme::paper ? row_degree : column_degree);
}

MLIC_INLINE double inverse_root(double degree) { return degree > 0 ? 1 / sqrt(degree) : 0; }

}  // namespace mlic
