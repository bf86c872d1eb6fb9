// The steps between the products, on a strip: a few vectors of tokens, as [channel][vector].
//
// A lane is a token, so no step ever adds or compares across lanes. A token's result is therefore
// the same at any vector width, in any strip and on any thread.
#pragma once

#include "cpu/transformer/dot.h"

namespace mlic::cpu {
namespace {

constexpr float kRound = 0x1.8p23f;  // adding it leaves an integer in the low bits
constexpr uint32_t kRoundBits = 0x4B400000;
constexpr float kSmallestStep = 1e-20f;

// Beside a constant, GCC makes two instructions of the portable form.
#if defined(MLIC_AVX512)
MLIC_INLINE Vec least(Vec a, Vec b) { return _mm512_maskz_min_ps(0xFFFF, a, b); }
MLIC_INLINE Vec most(Vec a, Vec b) { return _mm512_maskz_max_ps(0xFFFF, a, b); }
#elif defined(MLIC_AVX2)
MLIC_INLINE Vec least(Vec a, Vec b) { return _mm256_min_ps(a, b); }
MLIC_INLINE Vec most(Vec a, Vec b) { return _mm256_max_ps(a, b); }
#else
MLIC_INLINE Vec least(Vec a, Vec b) { return a < b ? a : b; }
MLIC_INLINE Vec most(Vec a, Vec b) { return a > b ? a : b; }
#endif

struct Norm {
  const float *gain, *shift;
};

template <int kVectors>
void layer_norm(const Vec* x, int64_t width, Norm norm, float epsilon, Vec* out) {
  Vec mean[kVectors] = {}, factor[kVectors] = {};
  for (int64_t c = 0; c < width; ++c) {
    for (int v = 0; v < kVectors; ++v) mean[v] += x[c * kVectors + v];
  }
  for (Vec& each : mean) each /= float(width);
  for (int64_t c = 0; c < width; ++c) {
    for (int v = 0; v < kVectors; ++v) {
      const Vec centred = x[c * kVectors + v] - mean[v];
      factor[v] += centred * centred;
    }
  }
  for (Vec& each : factor) {
    const Vec variance = each / float(width) + epsilon;
    for (int i = 0; i < kLanes; ++i) each[i] = 1.0f / __builtin_sqrtf(variance[i]);
  }
  for (int64_t c = 0; c < width; ++c) {
    const float gain = norm.gain[c], shift = norm.shift[c];
    for (int v = 0; v < kVectors; ++v) {
      out[c * kVectors + v] = (x[c * kVectors + v] - mean[v]) * factor[v] * gain + shift;
    }
  }
}

// x · Φ(x) within 3e-4. Φ is an odd polynomial about one half, which reaches 0 and 1 at ±4.
MLIC_INLINE Vec gelu(Vec x) {
  const Vec t = least(most(x, splat(-4.0f)), splat(4.0f)), s = t * t;
  Vec p = splat(2.25885053e-08f);
  for (const float c : {-1.58884404e-06f, 4.77642679e-05f, -0.000812191691f, 0.00876371469f,
                        -0.0645544678f, 0.397870302f})
    p = p * s + c;
  return x * (p * t + 0.5f);
}

// 2^x within 1.1e-4, for x up to 100. Below -100 it gives 2^-100.
MLIC_INLINE Vec power_of_two(Vec x) {
  x = most(x, splat(-100.0f));
  const Vec shifted = x + kRound, f = x - (shifted - kRound);
  const Vec power = ((0.0550089821f * f + 0.242210971f) * f + 0.693282916f) * f + 1.0f;
  return Vec(Words(power) + (Words(shifted) << 23));
}

// Each token's lowest and highest value, or 0 if that lies beyond them.
template <int kVectors>
struct Range {
  Vec low[kVectors] = {}, high[kVectors] = {};

  MLIC_INLINE Range(const Vec* x, int64_t channels) {
    for (int64_t c = 0; c < channels; c += 2, x += 2 * kVectors) {
      for (int v = 0; v < kVectors; ++v) {
        low[v] = least(low[v], least(x[v], x[kVectors + v]));
        high[v] = most(high[v], most(x[v], x[kVectors + v]));
      }
    }
  }
};

// An integer i of a token stands for (i - zero) · step.
struct Coding {
  Vec step, zero;
};

// Rounds each token's channels to 0 ... Kind::kLevels, and packs them for `dot_tile`.
template <class Kind, int kVectors>
void quantise(const Vec* x, int64_t channels, Ints* words, Coding* codings) {
  constexpr int kBits = 32 / Kind::kPerWord;
  const Range<kVectors> range(x, channels);
  Vec inverse[kVectors], start[kVectors];
  for (int v = 0; v < kVectors; ++v) {
    // The zero is rounded up, for which one level is kept free.
    const Vec step =
        most((range.high[v] - range.low[v]) / (Kind::kLevels - 1), splat(kSmallestStep));
    inverse[v] = 1.0f / step;
    start[v] = (0.5f - range.low[v] / step) + kRound;
    codings[v] = {step, start[v] - (kRound + Kind::kLowered)};
  }
  for (int64_t c = 0; c < channels; c += Kind::kPerWord, x += Kind::kPerWord * kVectors) {
    for (int v = 0; v < kVectors; ++v) {
      Words word{};
      for (int i = 0; i < Kind::kPerWord; ++i) {
        word += (Words(x[i * kVectors + v] * inverse[v] + start[v]) - kRoundBits) << kBits * i;
      }
      *words++ = Ints(word ^ Kind::kLowered * 0x01010101u);
    }
  }
}

// Two numbers that have had kRound added, as the shorts of one word.
MLIC_INLINE Ints paired(Vec first, Vec second) {
  return Ints((Words(first) & 0xFFFFu) | Words(second) << 16);
}

}  // namespace
}  // namespace mlic::cpu
