// Vectors of MLIC_LANES floats, on the compiler's vector extensions. Intrinsics appear only where
// the portable form compiles badly. Everything has internal linkage, as it differs by variant.
#pragma once

#ifdef __x86_64__
#include <immintrin.h>
#endif

#include <cstring>
#include <type_traits>
#include <utility>

#include "cpu/kernels.h"

#if MLIC_LANES == 16 && defined(__AVX512F__)
#define MLIC_AVX512
#elif MLIC_LANES == 8 && defined(__AVX2__)
#define MLIC_AVX2
#endif

namespace mlic::cpu {
namespace {

constexpr Variant kVariant = Variant::MLIC_VARIANT;
constexpr int kLanes = MLIC_LANES;
#if MLIC_LANES == 16 || defined(__aarch64__)
constexpr int kRegisters = 32;
#else
constexpr int kRegisters = 16;
#endif

using Vec = float __attribute__((vector_size(4 * kLanes)));
using Ints = int32_t __attribute__((vector_size(4 * kLanes)));  // also what a comparison gives
using Words = uint32_t __attribute__((vector_size(4 * kLanes)));
using Halves = uint16_t __attribute__((vector_size(2 * kLanes)));
using Quad = float __attribute__((vector_size(16)));
using Lanes = std::make_integer_sequence<int, kLanes>;

template <class To, class From>
MLIC_INLINE To read(const From* address) {
  To value;
  std::memcpy(&value, address, sizeof value);
  return value;
}
template <class To, class From>
MLIC_INLINE void write(To* address, From value) {
  std::memcpy(address, &value, sizeof value);
}

// Calls `body` with `value`, which is in [1, kMost], as a compile-time constant.
template <int kMost, class Body>
MLIC_INLINE void with_constant(int64_t value, Body&& body) {
  if constexpr (kMost > 1) {
    if (value < kMost) return with_constant<kMost - 1>(value, body);
  }
  body(std::integral_constant<int, kMost>{});
}

template <int... i>
constexpr Ints lane_numbers(std::integer_sequence<int, i...>) {
  return Ints{i...};
}
constexpr Ints kLane = lane_numbers(Lanes{});

MLIC_INLINE Vec splat(float value) { return value - Vec{}; }  // unlike a sum, this folds away
MLIC_INLINE Vec abs(Vec x) { return Vec(Ints(x) & 0x7FFFFFFF); }
MLIC_INLINE Vec keep(Ints mask, Vec x) { return Vec(Ints(x) & mask); }

// Bit i is the sign of lane i.
MLIC_INLINE uint32_t signs(Ints x) {
#if defined(MLIC_AVX512)
  return _mm512_movepi32_mask(__m512i(x));
#elif defined(MLIC_AVX2)
  return _mm256_movemask_ps(__m256(x));
#else
  uint32_t bits = 0;
  for (int i = 0; i < kLanes; ++i) bits |= uint32_t{x[i] < 0} << i;
  return bits;
#endif
}
MLIC_INLINE bool all(Ints mask) { return signs(mask) == (1u << kLanes) - 1; }

// Loads and stores, which convert. Narrowing rounds to the nearest even.

MLIC_INLINE Vec load(const float* from) { return read<Vec>(from); }
MLIC_INLINE void store(float* to, Vec x) {
  // Not memcpy, after which the compiler must assume that any variable has changed.
  // Clang lowers the alignment only in a typedef, and ignores it after `using`.
  typedef float Unaligned __attribute__((vector_size(4 * kLanes), aligned(4)));
  *reinterpret_cast<Unaligned*>(to) = x;
}

MLIC_INLINE Words load_halves(const void* from) {
#if defined(MLIC_AVX512)
  return Words(_mm512_maskz_cvtepu16_epi32(0xFFFF, read<__m256i>(from)));
#elif defined(MLIC_AVX2)
  return Words(_mm256_cvtepu16_epi32(read<__m128i>(from)));
#else
  return __builtin_convertvector(read<Halves>(from), Words);
#endif
}
MLIC_INLINE void store_halves(void* to, Words bits) {
  write(to, __builtin_convertvector(bits, Halves));
}

MLIC_INLINE Vec load(const BFloat16* from) { return Vec(load_halves(from) << 16); }
MLIC_INLINE void store(BFloat16* to, Vec x) {
  const Words bits = Words(x), rounded = (bits + 0x7FFFu + ((bits >> 16) & 1u)) >> 16;
  store_halves(to, x == x ? rounded : Words{} + 0x7FC0u);
}

MLIC_INLINE Vec load(const Float16* from) {
#if defined(MLIC_AVX512)
  return _mm512_maskz_cvtph_ps(0xFFFF, read<__m256i>(from));
#elif defined(MLIC_AVX2)
  return _mm256_cvtph_ps(read<__m128i>(from));
#else
  const Words bits = load_halves(from);
  const Ints size = Ints(bits & 0x7FFFu);
  const Ints normal = (size << 13) + (size >= 0x7C00 ? Ints{} + (224 << 23) : Ints{} + (112 << 23));
  const Ints subnormal = Ints(__builtin_convertvector(size, Vec) * 0x1p-24f);
  return Vec(Words(size < 0x400 ? subnormal : normal) | (bits & 0x8000u) << 16);
#endif
}
MLIC_INLINE void store(Float16* to, Vec x) {
#if defined(MLIC_AVX512)
  write(to, _mm512_maskz_cvtps_ph(0xFFFF, x, _MM_FROUND_TO_NEAREST_INT));
#elif defined(MLIC_AVX2)
  write(to, _mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT));
#else
  const Vec size = abs(x);
  const Words bits = Words(size);
  const Words normal = (bits - (112u << 23) + 0xFFFu + ((bits >> 13) & 1u)) >> 13;
  const Words subnormal = Words(size + 0.5f) & 0x7FFu;  // the sum rounds to steps of 2^-24
  Words half = size < 0x1p-14f ? subnormal : normal;
  half = size < 65520.0f ? half : (x == x ? Words{} + 0x7C00u : Words{} + 0x7E00u);
  store_halves(to, half | (Words(x) >> 16 & 0x8000u));
#endif
}

// The first `count` lanes, or all if there are more; the rest load as 0.
template <class T>
MLIC_INLINE Vec load(const T* from, int64_t count) {
  if (count >= kLanes) return load(from);
  if constexpr (std::is_same_v<T, float>) {
#if defined(MLIC_AVX512)
    return _mm512_maskz_loadu_ps(static_cast<__mmask16>((1u << count) - 1), from);
#elif defined(MLIC_AVX2)
    return _mm256_maskload_ps(from, __m256i(kLane < static_cast<int>(count)));
#endif
  }
  T part[kLanes] = {};
  std::memcpy(part, from, count * sizeof(T));
  return load(part);
}
template <class T>
MLIC_INLINE void store(T* to, Vec x, int64_t count) {
  if (count >= kLanes) return store(to, x);
  if constexpr (std::is_same_v<T, float>) {
#if defined(MLIC_AVX512)
    return _mm512_mask_storeu_ps(to, static_cast<__mmask16>((1u << count) - 1), x);
#elif defined(MLIC_AVX2)
    return _mm256_maskstore_ps(to, __m256i(kLane < static_cast<int>(count)), x);
#endif
  }
  T part[kLanes];
  store(part, x);
  std::memcpy(to, part, count * sizeof(T));
}

// Reads `count` elements as floats, and pads them with zeros to a whole vector.
inline void widen(Array from, int64_t offset, int64_t count, float* to) {
  with_real(from.dtype, [=](auto zero) {
    const auto* source = from.as<decltype(zero)>() + offset;
    for (int64_t i = 0; i < count; i += kLanes) store(to + i, load(source + i, count - i));
  });
}

// Writes `count` elements from floats, which must be readable to a whole vector.
inline void narrow(const float* from, int64_t count, Array to, int64_t offset) {
  with_real(to.dtype, [=](auto zero) {
    auto* target = to.as<decltype(zero)>() + offset;
    for (int64_t i = 0; i < count; i += kLanes) store(target + i, load(from + i), count - i);
  });
}

// Moving lanes.

#ifdef __clang__
#define MLIC_SHUFFLE(a, b, ...) __builtin_shufflevector(a, b, __VA_ARGS__)
#else
#define MLIC_SHUFFLE(a, b, ...) __builtin_shuffle(a, b, Ints{__VA_ARGS__})
#endif

// The lanes of `a` and `b` in turns, from lane `first` on.
template <int first, int... i>
MLIC_INLINE Vec zip(Vec a, Vec b, std::integer_sequence<int, i...>) {
  return MLIC_SHUFFLE(a, b, (first + i / 2 + i % 2 * kLanes)...);
}

MLIC_INLINE void transpose(Vec (&square)[kLanes]) {
#pragma GCC unroll 4
  for (int round = 1; round < kLanes; round *= 2) {
    Vec zipped[kLanes];
#pragma GCC unroll 8
    for (int i = 0; i < kLanes / 2; ++i) {
      zipped[2 * i] = zip<0>(square[i], square[i + kLanes / 2], Lanes{});
      zipped[2 * i + 1] = zip<kLanes / 2>(square[i], square[i + kLanes / 2], Lanes{});
    }
#pragma GCC unroll 16
    for (int i = 0; i < kLanes; ++i) square[i] = zipped[i];
  }
}

// Sums across lanes.

// Lanes `first` and `second` of each four in `a`, then those of `b`.
template <int first, int second, int... i>
MLIC_INLINE Vec pick(Vec a, Vec b, std::integer_sequence<int, i...>) {
  return MLIC_SHUFFLE(a, b, (i / 4 * 4 + (i % 2 ? second : first) + (i & 2 ? kLanes : 0))...);
}

MLIC_INLINE Quad add_quads(Vec x) {
  Quad total{x[0], x[1], x[2], x[3]};
#pragma GCC unroll 4
  for (int i = 4; i < kLanes; i += 4) total += Quad{x[i], x[i + 1], x[i + 2], x[i + 3]};
  return total;
}

MLIC_INLINE float sum(Vec x) {
  const Quad quad = add_quads(x);
  return (quad[0] + quad[2]) + (quad[1] + quad[3]);
}

// The sums of four vectors, for little more than the price of one.
MLIC_INLINE Quad sums(Vec a, Vec b, Vec c, Vec d) {
  const Vec ab = pick<0, 1>(a, b, Lanes{}) + pick<2, 3>(a, b, Lanes{});
  const Vec cd = pick<0, 1>(c, d, Lanes{}) + pick<2, 3>(c, d, Lanes{});
  return add_quads(pick<0, 2>(ab, cd, Lanes{}) + pick<1, 3>(ab, cd, Lanes{}));
}

}  // namespace
}  // namespace mlic::cpu
