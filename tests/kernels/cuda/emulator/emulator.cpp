// Runs a grid on one host thread, with a fiber for each CUDA thread.
//
// A lane runs alone until it meets its warp, and a warp until it meets its block. That is the most
// uneven schedule that CUDA allows, so a missing barrier shows in one order or in the other.
#include <algorithm>
#include <cstdio>
#include <cstdlib>

#include "cuda_runtime.h"

dim3 threadIdx, blockIdx, blockDim, gridDim;
unsigned char (*emulated_shared)[];

// `Card` in backend.py has the same fields, and says what they mean.
struct Card {
  int64_t multiprocessors, max_blocks, last_blocks, reverse, shared_fill;
  int64_t driver_version, driver_error, load_error, launch_error;
  int64_t launches, device, stream;
};
extern "C" {
Card emulated_card;
void switch_fiber(void** from, void* to);
}

// swapcontext would make a system call on every switch.
asm(R"(
  .pushsection .text
switch_fiber:
  push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15
  mov %rsp, (%rdi)
  mov %rsi, %rsp
  pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp
  ret
  .popsection
)");

namespace emulator {
namespace {

constexpr int kWarp = 32, kMaxThreads = 1024;
constexpr size_t kMaxShared = 48 * 1024;       // what every card gives without being asked
constexpr size_t kStackWords = 8 * 1024 + 40;  // not a power of two, which would thrash the cache

enum class State { ready, at_warp, at_block, done };

struct Fiber {
  void* stack_pointer;
  State state;
  int line;
  uint64_t offer;
};

Card& card = emulated_card;
alignas(16) void* stacks[kMaxThreads][kStackWords];
Fiber fibers[kMaxThreads];
void* scheduler;
uint64_t offers[kWarp];
void (*body)(void*);
void* body_state;

[[noreturn]] void fail(const char* what, int line) {
  std::fprintf(stderr, "emulator: %s (block %u, line %d)\n", what, blockIdx.x, line);
  std::_Exit(1);
}

void wait(State state, int line) {
  Fiber& fiber = fibers[threadIdx.x];
  fiber.state = state, fiber.line = line;
  switch_fiber(&fiber.stack_pointer, scheduler);
}

void enter() {
  body(body_state);
  wait(State::done, 0);
}

int64_t in_order(int64_t k, int64_t count) { return card.reverse ? count - 1 - k : k; }

// Whether the threads are in `state`. If one is, all must be, and at the same line.
bool all_are(State state, const Fiber* first, int count, const char* otherwise) {
  const Fiber* one = std::find_if(first, first + count, [&](auto& f) { return f.state == state; });
  if (one == first + count) return false;
  for (const Fiber* f = first; f < first + count; ++f) {
    if (f->state != state || f->line != one->line) fail(otherwise, one->line);
  }
  return true;
}

void run_warp(int first) {
  while (true) {
    for (int k = 0; k < kWarp; ++k) {
      threadIdx.x = first + in_order(k, kWarp);
      switch_fiber(&scheduler, fibers[threadIdx.x].stack_pointer);
    }
    if (!all_are(State::at_warp, fibers + first, kWarp, "only part of a warp met")) return;
    for (int lane = 0; lane < kWarp; ++lane) offers[lane] = fibers[first + lane].offer;
  }
}

void run_block(size_t shared_bytes) {
  // From the heap and of the exact size, so that AddressSanitizer guards both ends.
  auto* shared = static_cast<uint32_t*>(std::malloc(shared_bytes));
  std::fill_n(shared, shared_bytes / 4, static_cast<uint32_t>(card.shared_fill));
  emulated_shared = reinterpret_cast<unsigned char (*)[]>(shared);

  const int threads = blockDim.x, warps = threads / kWarp;
  for (int thread = 0; thread < threads; ++thread) {
    void** top = stacks[thread] + kStackWords;
    top[-1] = nullptr, top[-2] = reinterpret_cast<void*>(enter);
    std::fill_n(top - 8, 6, nullptr);  // the registers that switch_fiber pops
    fibers[thread] = {top - 8, State::ready, 0, 0};
  }
  do {
    for (int k = 0; k < warps; ++k) run_warp(in_order(k, warps) * kWarp);
  } while (all_are(State::at_block, fibers, threads, "only part of a block met"));
  std::free(shared);
}

}  // namespace

void meet_block(int line) { wait(State::at_block, line); }

const uint64_t* meet_warp(unsigned mask, uint64_t offer, int line) {
  if (mask != ~0u) fail("only whole warps are emulated", line);
  fibers[threadIdx.x].offer = offer;
  wait(State::at_warp, line);
  return offers;
}

cudaError_t launch(const cudaLaunchConfig_t& config, void (*thread)(void*), void* state) {
  gridDim = config.gridDim, blockDim = config.blockDim;
  if (card.launch_error) return static_cast<cudaError_t>(card.launch_error);
  if (gridDim.x < 1 || gridDim.x > card.max_blocks || blockDim.x < 1 || blockDim.x > kMaxThreads ||
      config.dynamicSmemBytes > kMaxShared) {
    return cudaErrorInvalidConfiguration;
  }
  if (blockDim.x % kWarp || gridDim.y * gridDim.z * blockDim.y * blockDim.z != 1) {
    fail("only whole warps in one dimension are emulated", 0);
  }
  ++card.launches;
  card.stream = reinterpret_cast<intptr_t>(config.stream);
  body = thread, body_state = state;
  const int64_t blocks = std::min<int64_t>(gridDim.x, card.last_blocks);
  for (int64_t k = 0; k < blocks; ++k) {
    blockIdx.x = gridDim.x - blocks + in_order(k, blocks);
    run_block(config.dynamicSmemBytes);
  }
  return cudaSuccess;
}

cudaError_t load_kernel() { return static_cast<cudaError_t>(card.load_error); }

}  // namespace emulator

cudaError_t cudaGetLastError() { return cudaSuccess; }

const char* cudaGetErrorName(cudaError_t error) {
  switch (error) {
    case cudaSuccess: return "cudaSuccess";
    case cudaErrorInvalidConfiguration: return "cudaErrorInvalidConfiguration";
    case cudaErrorInsufficientDriver: return "cudaErrorInsufficientDriver";
    case cudaErrorNoDevice: return "cudaErrorNoDevice";
    case cudaErrorNoKernelImageForDevice: return "cudaErrorNoKernelImageForDevice";
    case cudaErrorUnsupportedPtxVersion: return "cudaErrorUnsupportedPtxVersion";
  }
  return "cudaErrorUnknown";
}

const char* cudaGetErrorString(cudaError_t error) { return cudaGetErrorName(error); }

cudaError_t cudaDriverGetVersion(int* version) {
  *version = emulated_card.driver_version;
  return cudaSuccess;
}

cudaError_t cudaGetDeviceCount(int* count) {
  *count = 2;
  return static_cast<cudaError_t>(emulated_card.driver_error);
}

cudaError_t cudaSetDevice(int device) {
  emulated_card.device = device;
  return cudaSuccess;
}

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int) {
  *value = attribute == cudaDevAttrMaxGridDimX ? emulated_card.max_blocks
                                               : emulated_card.multiprocessors;
  return cudaSuccess;
}
