// AddressSanitizer does not see masked loads and stores. Here each also reads its lanes one by one.
#pragma once

#ifdef __AVX2__
#include <immintrin.h>

__attribute__((noinline)) inline void touch_lanes(const volatile float* address, unsigned lanes) {
  for (; lanes; lanes >>= 1, ++address) {
    if (lanes & 1) static_cast<void>(float(*address));
  }
}

#define LANES_OF(mask) _mm256_movemask_ps(__m256(mask))
#define _mm256_maskload_ps(p, m) (touch_lanes(p, LANES_OF(m)), _mm256_maskload_ps(p, m))
#define _mm256_maskstore_ps(p, m, x) (touch_lanes(p, LANES_OF(m)), _mm256_maskstore_ps(p, m, x))
#define _mm512_maskz_loadu_ps(m, p) (touch_lanes(p, m), _mm512_maskz_loadu_ps(m, p))
#define _mm512_mask_storeu_ps(p, m, x) (touch_lanes(p, m), _mm512_mask_storeu_ps(p, m, x))
#endif
