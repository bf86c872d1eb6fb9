// The choice of an instruction set, among those that this processor has.
#pragma once

#if defined(__x86_64__)
#include <cpuid.h>
#elif defined(__linux__)
#include <sys/auxv.h>
#endif

#include <string>
#include <type_traits>
#include <vector>

#include "cpu/kernels.h"

namespace mlic::cpu {

#ifdef __x86_64__
// Asked of the processor itself: the compilers' own check needs a library that Windows lacks.
struct X86 {
  bool avx2 = false, avx_vnni = false, avx512 = false, avx512_vnni = false;

  X86() {
    const auto has = [](unsigned word, unsigned bits) { return (word & bits) == bits; };
    unsigned a = 0, b = 0, c = 0, d = 0, saved = 0;
    if (!__get_cpuid(1, &a, &b, &c, &d) || !has(c, bit_OSXSAVE | bit_FMA | bit_F16C)) return;
    __asm__ volatile("xgetbv" : "=a"(saved), "=d"(d) : "c"(0));  // the registers that the OS saves
    if (!__get_cpuid_count(7, 0, &a, &b, &c, &d)) return;
    avx2 = has(saved, 0x6) && has(b, bit_AVX2);
    avx512 = avx2 && has(saved, 0xE0) &&
             has(b, bit_AVX512F | bit_AVX512BW | bit_AVX512DQ | bit_AVX512VL);
    avx512_vnni = avx512 && has(c, bit_AVX512VNNI);
    avx_vnni = avx2 && a > 0 && __get_cpuid_count(7, 1, &a, &b, &c, &d) && has(a, 1 << 4);
  }
};
#endif

template <class Arguments>
struct Choice {
  const char* name;
  void (*run)(const Arguments&, const Context&);
};

// The variants of a kernel that this processor can run, fastest first.
template <class Arguments>
std::vector<Choice<Arguments>> choices() {
  [[maybe_unused]] constexpr bool kHasDots = std::is_same_v<Arguments, Transformer>;
  std::vector<Choice<Arguments>> found;
#define OFFER(name, usable) \
  if (usable) found.push_back({#name, Kernels<Variant::name>::run})
#ifdef __x86_64__
  static const X86 has;
  if constexpr (kHasDots) {
    OFFER(avx512_vnni, has.avx512_vnni);
#ifdef MLIC_HAS_AVX_VNNI
    OFFER(avx_vnni, has.avx_vnni);
#endif
  }
  OFFER(avx512, has.avx512);
  OFFER(avx2, has.avx2);
#elif defined(MLIC_HAS_DOTPROD) && defined(__linux__)
  if constexpr (kHasDots) OFFER(dotprod, getauxval(AT_HWCAP) & HWCAP_ASIMDDP);
#elif defined(MLIC_HAS_DOTPROD) && defined(__APPLE__)
  if constexpr (kHasDots) OFFER(dotprod, true);
#endif
  OFFER(baseline, true);
#undef OFFER
  return found;
}

template <class Arguments>
void dispatch(const std::string& variant, const Arguments& arguments, const Context& context) {
  static const std::vector<Choice<Arguments>> usable = choices<Arguments>();
  for (const Choice<Arguments>& choice : usable) {
    if (variant == choice.name) return choice.run(arguments, context);
  }
  throw std::invalid_argument("this processor cannot run the variant " + variant);
}

}  // namespace mlic::cpu
