// mlic_fast._cpu: one function per contract, and the choice of instruction set.
#if defined(__x86_64__)
#include <cpuid.h>
#elif defined(__linux__)
#include <sys/auxv.h>
#endif

#include <memory>
#include <string>
#include <vector>

#include "common/binding.h"
#include "cpu/kernels.h"

namespace mlic::cpu {
namespace {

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
#define HAS(feature) __builtin_cpu_supports(feature)
  const bool avx2 = HAS("avx2") && HAS("fma");  // F16C is older
  const bool avx512 = HAS("avx512f") && HAS("avx512bw") && HAS("avx512dq") && HAS("avx512vl");
  if constexpr (kHasDots) {
    OFFER(avx512_vnni, avx512 && HAS("avx512vnni"));
#ifdef MLIC_HAS_AVX_VNNI
    unsigned eax = 0, unused = 0;  // not every compiler knows this feature's name
    OFFER(avx_vnni, avx2 && __get_cpuid_count(7, 1, &eax, &unused, &unused, &unused) && eax & 16);
#endif
  }
  OFFER(avx512, avx512);
  OFFER(avx2, avx2);
#elif defined(MLIC_HAS_DOTPROD) && defined(__linux__)
  if constexpr (kHasDots) OFFER(dotprod, getauxval(AT_HWCAP) & HWCAP_ASIMDDP);
#elif defined(MLIC_HAS_DOTPROD) && defined(__APPLE__)
  if constexpr (kHasDots) OFFER(dotprod, true);
#endif
  OFFER(baseline, true);
  return found;
}

template <class Arguments>
py::list variants() {
  py::list names;
  for (const Choice<Arguments>& choice : choices<Arguments>()) names.append(choice.name);
  return names;
}

template <class Arguments>
void dispatch(const std::string& variant, const Arguments& arguments, const Context& context) {
  static const std::vector<Choice<Arguments>> usable = choices<Arguments>();
  for (const Choice<Arguments>& choice : usable) {
    if (variant == choice.name) return choice.run(arguments, context);
  }
  throw std::invalid_argument("this processor cannot run the variant " + variant);
}

#ifdef _OPENMP
constexpr bool kOpenMp = true;
#else
constexpr bool kOpenMp = false;
#endif

// Small scratch comes from the C++ heap: a trip to torch's allocator costs as much as a small
// kernel.
class HostMemory final : public Memory {
 public:
  explicit HostMemory(Memory& torch) : torch_(torch) {}

  void* bytes(int64_t count) override {
    if (count > kSmallBytes) return torch_.bytes(count);
    return small_.emplace_back(operator new(count, kLine)).get();
  }
  void* result(DType dtype, Shape shape) override { return torch_.result(dtype, shape); }

 private:
  static constexpr int64_t kSmallBytes = 256 << 10;
  static constexpr std::align_val_t kLine{64};
  struct Free {
    void operator()(void* block) const { operator delete(block, kLine); }
  };

  Memory& torch_;
  std::vector<std::unique_ptr<void, Free>> small_;
};

template <class Arguments>
py::list launch(py::handle call, const py::tuple& link, const std::string& variant, int threads) {
  try {
    return Binding(link).run<Arguments>(call, [&](const Arguments& arguments, Memory& from_torch) {
      HostMemory memory(from_torch);
      dispatch(variant, arguments, {memory, kOpenMp ? greater(threads, 1) : 1});
    });
  } catch (const Refusal& refusal) {
    const std::string home = std::string("mlic_fast.reference.") + refusal.op;
    throw py::value_error(py::module_::import(home.c_str()).attr(refusal.name).cast<std::string>());
  }
}

}  // namespace

PYBIND11_MODULE(_cpu, module) {
  module.attr("openmp") = kOpenMp;
  module.def("variants", variants<Loss>);
  module.def("transformer_variants", variants<Transformer>);
  module.def("Loss", launch<Loss>);
  module.def("Rescale", launch<Rescale>);
  module.def("AttentionForward", launch<AttentionForward>);
  module.def("AttentionBackward", launch<AttentionBackward>);
  module.def("Aggregate", launch<Aggregate>);
  module.def("Reweight", launch<Reweight>);
  module.def("ExpandForward", launch<ExpandForward>);
  module.def("ExpandBackward", launch<ExpandBackward>);
  module.def("LinearForward", launch<LinearForward>);
  module.def("LinearBackward", launch<LinearBackward>);
  module.def("PeakForward", launch<PeakForward>);
  module.def("PeakBackward", launch<PeakBackward>);
  module.def("Transformer", launch<Transformer>);
}

}  // namespace mlic::cpu
