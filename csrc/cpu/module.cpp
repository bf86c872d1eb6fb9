// mlic_fast._cpu: one function per contract.
#include <memory>
#include <string>
#include <vector>

#include "common/binding.h"
#include "cpu/choices.h"
#include "cpu/team.h"

namespace mlic::cpu {
namespace {

template <class Arguments>
py::list variants() {
  py::list names;
  for (const Choice<Arguments>& choice : choices<Arguments>()) names.append(choice.name);
  return names;
}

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
      dispatch(variant, arguments, {memory, greater(threads, 1)});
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
