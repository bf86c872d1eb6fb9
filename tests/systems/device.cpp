// A torch device that refuses what Apple's mps refuses: float64, and an op on tensors of two
// devices. It has no sparse tensors either. Its memory is the host's, and the CPU does its sums.
#include <ATen/EmptyTensor.h>
#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <ATen/native/CPUFallback.h>
#include <ATen/ops/_reshape_alias_native.h>
#include <ATen/ops/as_strided_native.h>
#include <ATen/ops/from_blob.h>
#include <ATen/ops/unfold_native.h>
#include <ATen/ops/view_native.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <c10/core/impl/alloc_cpu.h>
#include <torch/library.h>

namespace {

constexpr auto kType = c10::DeviceType::PrivateUse1;
constexpr c10::DispatchKeySet kKeys(c10::DispatchKey::PrivateUse1);
template <class T>
using Maybe = std::optional<T>;

struct Allocator final : at::Allocator {
  at::DataPtr allocate(size_t count) override {
    void* data = c10::alloc_cpu(count);
    return {data, data, c10::free_cpu, c10::Device(kType, 0)};
  }
  void copy_data(void* to, const void* from, size_t count) const override {
    default_copy_data(to, from, count);
  }
} allocator;

struct Guard final : c10::impl::NoOpDeviceGuardImpl<kType> {
  c10::Device exchangeDevice(c10::Device) const override { return getDevice(); }
  c10::Device getDevice() const override { return {kType, 0}; }
  c10::Stream getStream(c10::Device) const noexcept override { return stream(); }
  c10::Stream exchangeStream(c10::Stream) const noexcept override { return stream(); }
  void synchronizeDevice(c10::DeviceIndex) const override {}
  c10::Stream stream() const { return c10::Stream(c10::Stream::DEFAULT, getDevice()); }
};

struct Hooks final : at::PrivateUse1HooksInterface {
  bool hasPrimaryContext(c10::DeviceIndex) const override { return true; }
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  at::Allocator* getPinnedMemoryAllocator() const override { return c10::GetAllocator(at::kCPU); }
};

const bool registered = [] {
  c10::SetAllocator(kType, &allocator);
  at::RegisterPrivateUse1HooksInterface(new Hooks);
  return true;
}();
C10_REGISTER_GUARD_IMPL(PrivateUse1, Guard);

at::ScalarType allowed(Maybe<at::ScalarType> dtype) {
  TORCH_CHECK_TYPE(dtype != at::kDouble, "the stand-in device has no float64");
  return c10::dtype_or_default(dtype);
}

at::Tensor empty(at::IntArrayRef size, Maybe<at::ScalarType> dtype, Maybe<at::Layout>,
                 Maybe<at::Device>, Maybe<bool>, Maybe<at::MemoryFormat> format) {
  return at::detail::empty_generic(size, &allocator, kKeys, allowed(dtype), format);
}

at::Tensor empty_strided(at::IntArrayRef size, at::IntArrayRef stride, Maybe<at::ScalarType> dtype,
                         Maybe<at::Layout>, Maybe<at::Device>, Maybe<bool>) {
  return at::detail::empty_strided_generic(size, stride, &allocator, kKeys, allowed(dtype));
}

at::Tensor on_host(const at::Tensor& x) {
  return x.is_cpu() ? x : at::from_blob(x.data_ptr(), x.sizes(), x.strides(), x.scalar_type());
}

at::Tensor copy(const at::Tensor& from, const at::Tensor& to, bool) {
  on_host(to).copy_(on_host(from));
  return to;
}

at::Tensor& set_part(at::Tensor& x, at::Storage storage, int64_t offset, at::IntArrayRef size,
                     at::IntArrayRef stride) {
  x.unsafeGetTensorImpl()->set_storage_keep_dtype(storage);
  x.unsafeGetTensorImpl()->set_sizes_and_strides(size, stride, offset);
  return x;
}

at::Tensor& set_whole(at::Tensor& x, at::Storage storage) {
  return set_part(x, storage, 0, {static_cast<int64_t>(storage.nbytes() / x.itemsize())}, {1});
}

const at::Tensor& resize(const at::Tensor& x, at::IntArrayRef size, Maybe<at::MemoryFormat>) {
  if (x.sizes() == size) return x;
  const at::Tensor fresh = empty(size, x.scalar_type(), {}, {}, {}, {});
  return set_part(const_cast<at::Tensor&>(x), fresh.storage(), 0, size, fresh.strides());
}

at::Tensor copy_and_resize(const at::Tensor& from, const at::Tensor& to) {
  return copy(from, resize(to, from.sizes(), {}), false);
}

// Indices may be on the CPU, as on any device. They come as a list of optional tensors.
void through_the_cpu(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  for (const c10::IValue& value : torch::jit::last(stack, op.schema().arguments().size())) {
    const auto tensors = value.isTensorList() ? value.toTensorVector()
                         : value.isTensor()   ? std::vector{value.toTensor()}
                                              : std::vector<at::Tensor>{};
    for (const at::Tensor& x : tensors) {
      TORCH_CHECK(!x.defined() || !x.is_cpu() || !x.dim(), op.schema().name(), " got a CPU tensor");
    }
  }
  at::native::cpu_fallback(op, stack);
}

TORCH_LIBRARY_IMPL(aten, PrivateUse1, library) {
  library.impl("empty.memory_format", empty);
  library.impl("empty_strided", empty_strided);
  library.impl("_copy_from", copy);
  library.impl("_copy_from_and_resize", copy_and_resize);
  library.impl("resize_", resize);
  library.impl("set_.source_Storage", set_whole);
  library.impl("set_.source_Storage_storage_offset", set_part);
  library.impl("as_strided", at::native::as_strided_tensorimpl);
  library.impl("view", at::native::view);
  library.impl("_reshape_alias", at::native::_reshape_alias);
  library.impl("unfold", at::native::unfold);
  for (const char* name : {"convolution", "convolution_backward"}) {
    library.impl(name, torch::CppFunction::makeFromBoxedFunction<through_the_cpu>());
  }
}

TORCH_LIBRARY_IMPL(_, PrivateUse1, library) {
  library.fallback(torch::CppFunction::makeFromBoxedFunction<through_the_cpu>());
}

}  // namespace
