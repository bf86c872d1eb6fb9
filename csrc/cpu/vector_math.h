// exp and log on vectors, within a few units in the last place. The polynomials are minimax fits
// of the relative error, which is 3e-9 for exp and 3e-8 for log before rounding.
#pragma once

#include "cpu/simd.h"

namespace mlic::cpu {
namespace {

// e^x for |x| <= 87.
MLIC_INLINE Vec bounded_exp(Vec x) {
  constexpr float kRound = 0x1.8p23f;  // adding it leaves an integer in the low bits
  const Vec shifted = x * 1.44269504f + kRound, n = shifted - kRound;
  const Vec r = (x - n * 0.693359375f) + n * 2.12194440e-4f;  // ln 2 in two parts
  const Vec r2 = r * r;
  const Vec low = 0.49999994f + 0.166665211f * r, high = 0.041668389f + 0.00836871471f * r;
  const Vec power = (1.0f + r) + r2 * (low + r2 * (high + 0.00138145848f * r2));
  return Vec(Words(power) + (Words(shifted) << 23));
}

// log x for positive normal x. Near 1 the result rests on `excess`, which is x - 1 before rounding.
MLIC_INLINE Vec log_with_excess(Vec x, Vec excess) {
  const Ints exponent = (Ints(x) - 0x3F3504F3) >> 23;  // leaves a mantissa in [√½, √2)
  const Vec f = exponent == 0 ? excess : Vec(Words(x) - (Words(exponent) << 23)) - 1.0f;
  const Vec f2 = f * f;
  const Vec a = -0.499999911f + 0.333339512f * f, b = -0.250017554f + 0.199620724f * f;
  const Vec c = -0.165705159f + 0.149179801f * f, d = -0.143074736f + 0.0873477831f * f;
  const Vec log_mantissa = f + f2 * (a + f2 * (b + f2 * (c + f2 * d)));
  return log_mantissa + 0.693147181f * __builtin_convertvector(exponent, Vec);
}

// What common/asymmetric_loss.h asks for.
struct Math {
  using Real = Vec;
  static MLIC_INLINE Vec exp(Vec x) { return x >= -87.0f ? bounded_exp(x) : keep(x != x, x); }
  static MLIC_INLINE Vec log(Vec x) { return log_with_excess(x, x - 1.0f); }
  static MLIC_INLINE Vec log1p(Vec x) { return log_with_excess(1.0f + x, x); }
  static MLIC_INLINE bool all(Ints mask) { return cpu::all(mask); }
};

}  // namespace
}  // namespace mlic::cpu
