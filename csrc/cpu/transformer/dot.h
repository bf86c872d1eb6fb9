// Each processor's integer dot products, and the register tile that is built on them.
//
// A 32-bit lane holds four bytes or two shorts of one token. A dot product multiplies them with one
// word that all lanes share, and adds the products to the lane's sum. Every form below gives the
// same integers.
#pragma once

#ifdef __ARM_NEON
#include <arm_neon.h>
#endif

#include "cpu/simd.h"

namespace mlic::cpu {
namespace {

using Shorts16 = int16_t __attribute__((vector_size(4 * kLanes)));

MLIC_INLINE Ints low_short(Ints x) { return Ints(Words(x) << 16) >> 16; }

// The lanes' bytes are unsigned, and the shared ones are signed. Two neighbouring shared bytes add
// up to at most 128, so that the sum of their two products fits a short.
struct Bytes {
  static constexpr int kPerWord = 4;
  static constexpr float kLevels = 255;
#ifdef __ARM_FEATURE_DOTPROD
  static constexpr uint32_t kLowered =
      128;  // ARM's lanes are signed, so they hold a byte less this
#else
  static constexpr uint32_t kLowered = 0;
#endif

  static MLIC_INLINE Ints dot(Ints sum, Ints lanes, Ints shared) {
#if defined(MLIC_VNNI) && MLIC_LANES == 16
    return Ints(_mm512_dpbusd_epi32(__m512i(sum), __m512i(lanes), __m512i(shared)));
#elif defined(MLIC_VNNI)
    return Ints(_mm256_dpbusd_avx_epi32(__m256i(sum), __m256i(lanes), __m256i(shared)));
#elif defined(MLIC_AVX512)
    const __m512i pairs = _mm512_maddubs_epi16(__m512i(lanes), __m512i(shared));
    return sum + Ints(_mm512_madd_epi16(pairs, _mm512_set1_epi16(1)));
#elif defined(MLIC_AVX2)
    const __m256i pairs = _mm256_maddubs_epi16(__m256i(lanes), __m256i(shared));
    return sum + Ints(_mm256_madd_epi16(pairs, _mm256_set1_epi16(1)));
#elif defined(__ARM_FEATURE_DOTPROD)
    return Ints(vdotq_s32(int32x4_t(sum), int8x16_t(lanes), int8x16_t(shared)));
#else
    const Shorts16 even = Shorts16(lanes & 0x00FF00FF), odd = Shorts16(lanes >> 8 & 0x00FF00FF);
    const Shorts16 first = Shorts16(Words(shared) << 8) >> 8, second = Shorts16(shared) >> 8;
    const Ints pairs = Ints(even * first + odd * second);
    return sum + low_short(pairs) + (pairs >> 16);
#endif
  }
};

// Both sides are signed.
struct Shorts {
  static constexpr int kPerWord = 2;
  static constexpr float kLevels = 2047;
  static constexpr uint32_t kLowered = 0;

  static MLIC_INLINE Ints dot(Ints sum, Ints lanes, Ints shared) {
#if defined(MLIC_VNNI) && MLIC_LANES == 16
    return Ints(_mm512_dpwssd_epi32(__m512i(sum), __m512i(lanes), __m512i(shared)));
#elif defined(MLIC_VNNI)
    return Ints(_mm256_dpwssd_avx_epi32(__m256i(sum), __m256i(lanes), __m256i(shared)));
#elif defined(MLIC_AVX512)
    return sum + Ints(_mm512_madd_epi16(__m512i(lanes), __m512i(shared)));
#elif defined(MLIC_AVX2)
    return sum + Ints(_mm256_madd_epi16(__m256i(lanes), __m256i(shared)));
#elif defined(__ARM_NEON) && MLIC_LANES == 4
    const int16x4_t pair = vget_low_s16(int16x8_t(shared));
    const int32x4_t half = vmlal_lane_s16(int32x4_t(sum), vmovn_s32(int32x4_t(lanes)), pair, 0);
    return Ints(vmlal_lane_s16(half, vshrn_n_s32(int32x4_t(lanes), 16), pair, 1));
#else
    return sum + low_short(lanes) * low_short(shared) + (lanes >> 16) * (shared >> 16);
#endif
  }
};

// A tile's sums, one vector of each column and one shared word must all fit in the registers.
// Without VNNI, x86 needs two more for the steps of a dot product.
constexpr int kRows = kRegisters == 32 ? 8 : 4;
#if defined(MLIC_VNNI) || MLIC_LANES == 16 || defined(__aarch64__)
constexpr int kMostVectors = 3;
#else
constexpr int kMostVectors = 2;
#endif

// Words that are shared with all lanes: that of a row and a step is at these strides.
struct Shared {
  const int32_t* words;
  int64_t row_stride, step_stride;
};

// Calls `take(row, vector, sum)` with the sums of kRows rows of `shared`, each multiplied with
// kVectors vectors of tokens over `steps` words. With kStreams, the words come from far away.
template <class Kind, int kVectors, bool kStreams = false, class Take>
MLIC_INLINE void dot_tile(Shared shared, const Ints* lanes, int64_t steps, Take&& take) {
  constexpr int kWordsAhead = 512;
  Ints sums[kRows][kVectors] = {};
  do {
    if constexpr (kStreams) __builtin_prefetch(shared.words + kWordsAhead);
#pragma GCC unroll 8
    for (int row = 0; row < kRows; ++row) {
      const Ints word = read<int32_t>(shared.words + row * shared.row_stride) - Ints{};
#pragma GCC unroll 3
      for (int v = 0; v < kVectors; ++v) sums[row][v] = Kind::dot(sums[row][v], lanes[v], word);
    }
    shared.words += shared.step_stride;
    lanes += kVectors;
  } while (--steps);
#pragma GCC unroll 8
  for (int row = 0; row < kRows; ++row) {
#pragma GCC unroll 3
    for (int v = 0; v < kVectors; ++v) take(row, v, __builtin_convertvector(sums[row][v], Vec));
  }
}

}  // namespace
}  // namespace mlic::cpu
