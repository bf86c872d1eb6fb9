// The host's side of a call: where it runs, and the one way that kernels are launched.
#pragma once

#include <cuda_runtime.h>

#include <stdexcept>
#include <string>

#include "common/arguments.h"

namespace mlic::cuda {

inline void check(cudaError_t error) {
  if (error == cudaSuccess) return;
  cudaGetLastError();  // or the next call would report it again
  throw std::runtime_error(std::string("CUDA error in mlic_fast: ") + cudaGetErrorString(error));
}

// Every kernel strides over its work, so `blocks` is a wish that may exceed the grid's limit.
struct Shape {
  int64_t blocks;
  int threads;
  size_t shared_bytes = 0;
};

// Nothing here waits for the device or allocates outside torch, so a call can be captured.
class Gpu {
 public:
  Gpu(int device, cudaStream_t stream, Memory& memory) : stream_(stream), memory_(memory) {
    check(cudaSetDevice(device));  // a new thread, such as autograd's, may have no context yet
    check(cudaDeviceGetAttribute(&multiprocessors_, cudaDevAttrMultiProcessorCount, device));
    check(cudaDeviceGetAttribute(&max_blocks_, cudaDevAttrMaxGridDimX, device));
  }

  int64_t multiprocessors() const { return multiprocessors_; }

  // The blocks that a launch gets when it wishes for `blocks`.
  int64_t grid(int64_t blocks) const { return lesser<int64_t>(blocks, max_blocks_); }

  template <class T>
  T* scratch(int64_t count) const {
    return count ? memory_.scratch<T>(count) : nullptr;
  }

  template <class... Parameters, class... Arguments>
  void launch(void (*kernel)(Parameters...), Shape shape, const Arguments&... arguments) const {
    cudaLaunchConfig_t config{};
    config.gridDim = dim3(static_cast<unsigned>(grid(shape.blocks)));
    config.blockDim = dim3(static_cast<unsigned>(shape.threads));
    config.dynamicSmemBytes = shape.shared_bytes;
    config.stream = stream_;
    check(cudaLaunchKernelEx(&config, kernel, arguments...));
  }

 private:
  cudaStream_t stream_;
  Memory& memory_;
  int multiprocessors_ = 0, max_blocks_ = 0;
};

// One function per contract.
void run(const Loss& a, const Gpu& gpu);
void run(const Rescale& a, const Gpu& gpu);
void run(const AttentionForward& a, const Gpu& gpu);
void run(const AttentionBackward& a, const Gpu& gpu);
void run(const Aggregate& a, const Gpu& gpu);
void run(const CountEdges& a, const Gpu& gpu);
void run(const WeighEdges& a, const Gpu& gpu);
void run(const ExpandForward& a, const Gpu& gpu);
void run(const ExpandBackward& a, const Gpu& gpu);
void run(const LinearForward& a, const Gpu& gpu);
void run(const LinearBackward& a, const Gpu& gpu);
void run(const PeakForward& a, const Gpu& gpu);
void run(const PeakBackward& a, const Gpu& gpu);

// Loads one kernel on the current device, which fails if the build has no code that it can run.
cudaError_t load_a_kernel();

}  // namespace mlic::cuda
