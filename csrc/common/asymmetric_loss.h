// The loss of one element and its derivative, written once for a CUDA thread and a CPU vector.
//
// `Math` supplies the type `Real` (float, or a vector of them) and these functions of it:
//   exp(x)       for x <= 0 or NaN; it may flush to 0 below -87
//   log(x)       for positive normal x
//   log1p(x)     for x in [-0.5, 1], accurate near 0
//   all(mask)    whether a comparison holds in every lane
// Comparisons and `?:` work lane by lane on both types.
#pragma once

#include <cmath>

#include "common/arguments.h"

namespace mlic {

template <class Real>
struct Cost {
  Real loss, grad;
};

// base^gamma by squaring, for the small whole exponents that people use.
template <class Real>
MLIC_INLINE Real whole_power(Real base, int gamma) {
  Real result = gamma & 1 ? base : Real{} + 1.0f;
  for (gamma >>= 1; gamma; gamma >>= 1) {
    base *= base;
    if (gamma & 1) result *= base;
  }
  return result;
}

MLIC_INLINE bool is_whole(float gamma) { return gamma <= 16 && gamma == floorf(gamma); }

// -q^gamma * log(1 - q) with q = max(sigmoid(z) - clip, 0), and its derivative in z, for any z.
// This is a negative's cost; a positive's is the same at -z with no clip.
template <class Math, class Real = typename Math::Real>
MLIC_INLINE Cost<Real> side_cost(Real z, float gamma, float clip, bool detach_focus) {
  const Real zero{}, one = zero + 1.0f;
  const Real e = Math::exp(z < 0.0f ? z : -z);
  const Real larger = one / (one + e), smaller = e * larger;
  const Real p = z < 0.0f ? smaller : larger, rest = z < 0.0f ? larger : smaller;

  Real q, cost, log_q;  // cost is -log(1 - q)
  Real cost_slope, log_q_slope;
  if (clip == 0) {
    const Real tail = Math::log1p(e);
    q = p;
    cost = (z < 0.0f ? zero : z) + tail;
    log_q = (z < 0.0f ? z : zero) - tail;
    cost_slope = p;
    log_q_slope = rest;
  } else {
    const auto easy = p <= clip;
    q = easy ? zero : p - clip;
    const Real others = rest + clip, safe_q = easy ? one : q;
    cost = -(q < 0.5f ? Math::log1p(-(q < 0.5f ? q : zero)) : Math::log(others));
    cost = z == z ? cost : z;
    log_q = is_whole(gamma) ? zero : Math::log(safe_q > 1e-37f ? safe_q : zero + 1e-37f);
    cost_slope = easy ? zero : p * rest / others;
    log_q_slope = easy ? zero : p * rest / safe_q;
  }
  if (gamma == 0) return {cost, cost_slope};

  const Real focus =
      is_whole(gamma) ? whole_power(q, static_cast<int>(gamma)) : Math::exp(gamma * log_q);
  Real grad = cost_slope * focus;
  // At an infinite logit the cost is infinite and its factor is 0: the limit is 0.
  if (!detach_focus) grad += log_q_slope == 0.0f ? zero : gamma * focus * (log_q_slope * cost);
  return {focus * cost, grad};
}

// An element before its label's weight, for any logit and any target. An UNKNOWN target gives
// zeros, and an invalid one NaN.
template <class Math, class Real = typename Math::Real>
MLIC_INLINE Cost<Real> element_cost(Real x, Real y, Real pos_weight, const Loss& a) {
  const Real zero{};
  const Real target = y == kUnknown ? zero : y, negative = y == kUnknown ? zero : 1.0f - y;
  const Real start = target >= 0.0f ? (negative >= 0.0f ? zero : zero + NAN) : zero + NAN;
  const Real positive = target * pos_weight;
  Cost<Real> sum{start, start};
  if (!Math::all(positive == 0.0f)) {
    const Cost<Real> side = side_cost<Math>(-x, a.gamma_pos, 0.0f, a.detach_focus);
    sum.loss += positive == 0.0f ? zero : positive * side.loss;
    sum.grad -= positive == 0.0f ? zero : positive * side.grad;
  }
  if (!Math::all(negative == 0.0f)) {
    const Cost<Real> side = side_cost<Math>(x, a.gamma_neg, a.clip, a.detach_focus);
    sum.loss += negative == 0.0f ? zero : negative * side.loss;
    sum.grad += negative == 0.0f ? zero : negative * side.grad;
  }
  return sum;
}

}  // namespace mlic
