// Element types and small helpers, for host and device code.
#pragma once

#include <cstdint>
#include <stdexcept>

#ifdef __CUDACC__
#define MLIC_INLINE __host__ __device__ __forceinline__
#else
#define MLIC_INLINE inline __attribute__((always_inline))
#endif

namespace mlic {

using std::int32_t;
using std::int64_t;
using std::int8_t;
using std::uint16_t;
using std::uint32_t;
using std::uint8_t;

// In the order of _DTYPES in mlic_fast/kernels/native.py.
enum class DType { float32, bfloat16, float16, float64, int64, int32, int8, uint8, boolean };

// Storage only: arithmetic is in float, and each back end converts with its own instructions.
struct BFloat16 {
  uint16_t bits;
};
struct Float16 {
  uint16_t bits;
};

// A contiguous tensor whose element type is known only at run time.
struct Array {
  void* data;
  DType dtype;

  template <class T>
  MLIC_INLINE T* as() const {
    return static_cast<T*>(data);
  }
  MLIC_INLINE explicit operator bool() const { return data != nullptr; }
};

template <class T>
MLIC_INLINE T lesser(T a, T b) {
  return b < a ? b : a;
}
template <class T>
MLIC_INLINE T greater(T a, T b) {
  return a < b ? b : a;
}
MLIC_INLINE int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
MLIC_INLINE int64_t round_up(int64_t a, int64_t b) { return ceil_div(a, b) * b; }

// Each calls `body` with a value of the element type.
template <class Body>
void with_real(DType dtype, Body&& body) {
  switch (dtype) {
    case DType::float32: return body(float{});
    case DType::bfloat16: return body(BFloat16{});
    case DType::float16: return body(Float16{});
    default: throw std::invalid_argument("expected float32, bfloat16 or float16");
  }
}

template <class Body>
void with_count(DType dtype, Body&& body) {
  switch (dtype) {
    case DType::int64: return body(int64_t{});
    case DType::int32: return body(int32_t{});
    case DType::float32: return body(float{});
    case DType::float64: return body(double{});
    default: throw std::invalid_argument("expected int64, int32, float32 or float64");
  }
}

}  // namespace mlic
