// The four instructions of VNNI that the kernel uses, a lane at a time, for a processor without
// them.
#pragma once

#include <immintrin.h>

#include <cstdint>
#include <cstring>

template <class Left, class Right, class Vector>
Vector emulated_dot(Vector sum, Vector left, Vector right) {
  constexpr int kLanes = sizeof(Vector) / 4, kParts = 4 / sizeof(Left);
  int32_t sums[kLanes];
  Left a[kLanes * kParts];
  Right b[kLanes * kParts];
  std::memcpy(sums, &sum, sizeof sum);
  std::memcpy(a, &left, sizeof left);
  std::memcpy(b, &right, sizeof right);
  for (int i = 0; i < kLanes * kParts; ++i) sums[i / kParts] += a[i] * b[i];
  std::memcpy(&sum, sums, sizeof sum);
  return sum;
}

#define _mm256_dpbusd_avx_epi32 emulated_dot<uint8_t, int8_t>
#define _mm512_dpbusd_epi32 emulated_dot<uint8_t, int8_t>
#define _mm256_dpwssd_avx_epi32 emulated_dot<int16_t, int16_t>
#define _mm512_dpwssd_epi32 emulated_dot<int16_t, int16_t>
