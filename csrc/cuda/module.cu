// mlic_fast._cuda. This file holds no device code.
#include "common/binding.h"
#include "cuda/gpu.h"

namespace mlic::cuda {
namespace {

template <class Arguments>
void call(py::handle contract, const py::tuple& link, int device, uintptr_t stream) {
  Binding(link).run<Arguments>(contract, [&](const Arguments& a, Memory& memory) {
    run(a, Gpu(device, reinterpret_cast<cudaStream_t>(stream), memory));
  });
}

// None for success, or the error's name and description.
py::object describe(cudaError_t error) {
  if (error == cudaSuccess) return py::none();
  cudaGetLastError();
  return py::make_tuple(cudaGetErrorName(error), cudaGetErrorString(error));
}

py::object driver_error() {
  int devices = 0;
  return describe(cudaGetDeviceCount(&devices));
}

py::object device_error(int device) {
  const cudaError_t error = cudaSetDevice(device);
  return describe(error == cudaSuccess ? load_a_kernel() : error);
}

int driver_version() {  // 0 without a driver
  int version = 0;
  check(cudaDriverGetVersion(&version));
  return version;
}

}  // namespace

PYBIND11_MODULE(_cuda, module) {
  module.def("Loss", call<Loss>);
  module.def("Rescale", call<Rescale>);
  module.def("AttentionForward", call<AttentionForward>);
  module.def("AttentionBackward", call<AttentionBackward>);
  module.def("Aggregate", call<Aggregate>);
  module.def("CountEdges", call<CountEdges>);
  module.def("WeighEdges", call<WeighEdges>);
  module.def("ExpandForward", call<ExpandForward>);
  module.def("ExpandBackward", call<ExpandBackward>);
  module.def("LinearForward", call<LinearForward>);
  module.def("LinearBackward", call<LinearBackward>);
  module.def("PeakForward", call<PeakForward>);
  module.def("PeakBackward", call<PeakBackward>);
  module.def("driver_error", driver_error);
  module.def("device_error", device_error);
  module.def("driver_version", driver_version);
  module.attr("runtime_version") = CUDART_VERSION;
  module.attr("architectures") = MLIC_FAST_ARCHITECTURES;
}

}  // namespace mlic::cuda
