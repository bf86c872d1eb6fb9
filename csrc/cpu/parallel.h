// Threads. A task's result never depends on which thread runs it, so every run gives the same bits.
#pragma once

#include "cpu/kernels.h"
#include "cpu/team.h"

namespace mlic::cpu {
namespace {

// All threads, or one where waking the others would cost more than `work`, which counts roughly
// in multiply-adds. A team of another size would make OpenMP tear down and restart torch's threads.
inline int threads_for(const Context& context, int64_t work) {
  return work < 200'000 ? 1 : context.threads;
}

// Calls `body(task, thread)` for each task. A thread works through a range of its own, and then
// helps with the others'. So threads write far apart, and find the last pass's data in their cache.
template <class Body>
void parallel_for(int threads, int64_t tasks, Body&& body) {
  if (threads < 2 || tasks < 2) {
    for (int64_t task = 0; task < tasks; ++task) body(task, 0);
    return;
  }
  constexpr int kMostRanges = 64;
  struct alignas(64) {
    int64_t task;
  } next[kMostRanges];
  const int ranges = lesser(threads, kMostRanges);
  for (int i = 0; i < ranges; ++i) next[i].task = i * tasks / ranges;
  as_team(threads, [&](int thread) {
    for (int turn = 0; turn < ranges; ++turn) {
      const int range = (thread + turn) % ranges;
      const int64_t end = (range + 1) * tasks / ranges;
      int64_t* const counter = &next[range].task;
      while (__atomic_load_n(counter, __ATOMIC_RELAXED) < end) {
        const int64_t task = __atomic_fetch_add(counter, 1, __ATOMIC_RELAXED);
        if (task < end) body(task, thread);
      }
    }
  });
}

// Calls `body(item, thread)` for each item, in about eight runs of neighbours per thread.
template <class Body>
void parallel_items(int threads, int64_t items, Body&& body) {
  const int64_t run = greater<int64_t>(ceil_div(items, 8 * threads), 1);
  parallel_for(threads, ceil_div(items, run), [&](int64_t task, int thread) {
    const int64_t end = lesser(items, (task + 1) * run);
    for (int64_t item = task * run; item < end; ++item) body(item, thread);
  });
}

// Equal float buffers, one per thread or task, that share no cache line.
class Buffers {
 public:
  Buffers(const Context& context, int64_t count, int64_t floats)
      : stride_(round_up(floats, 16)),
        data_(count && floats ? context.memory.scratch<float>(count * stride_) : nullptr) {}
  float* operator[](int64_t index) const { return data_ + index * stride_; }

 private:
  int64_t stride_;
  float* data_;
};

}  // namespace
}  // namespace mlic::cpu
