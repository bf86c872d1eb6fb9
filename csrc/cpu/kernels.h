// What module.cpp calls. Each op's file defines its members, once per variant.
#pragma once

#include "common/arguments.h"

namespace mlic::cpu {

// Only the transformer has the last three, which add instructions for integer dot products.
enum class Variant { baseline, avx2, avx512, avx_vnni, avx512_vnni, dotprod };

struct Context {
  Memory& memory;
  int threads;
};

template <Variant>
struct Kernels {
  static void run(const Loss&, const Context&);
  static void run(const Rescale&, const Context&);
  static void run(const AttentionForward&, const Context&);
  static void run(const AttentionBackward&, const Context&);
  static void run(const Aggregate&, const Context&);
  static void run(const Reweight&, const Context&);
  static void run(const ExpandForward&, const Context&);
  static void run(const ExpandBackward&, const Context&);
  static void run(const LinearForward&, const Context&);
  static void run(const LinearBackward&, const Context&);
  static void run(const PeakForward&, const Context&);
  static void run(const PeakBackward&, const Context&);
  static void run(const Transformer&, const Context&);
};

// Raises ValueError with the text that mlic_fast.reference.<op> holds under `name`.
struct Refusal {
  const char *op, *name;
};

}  // namespace mlic::cpu
