// Running one function on several threads. With OpenMP they are torch's own. Elsewhere a second
// OpenMP library would clash with the one inside torch, so team.cpp keeps threads of its own.
#pragma once

#ifdef _OPENMP
#include <omp.h>
#endif

namespace mlic::cpu {

#ifdef _OPENMP
constexpr bool kOpenMp = true;
#else
constexpr bool kOpenMp = false;

using Job = void (*)(const void* body, int thread);
void run_on_own_threads(int threads, Job job, const void* body);
#endif

// Calls `body(0)`, and `body(thread)` at most once for each other number below `threads`. A thread
// that is late or busy may be left out, so the bodies must take their work from a common stock.
// A body must not throw.
template <class Body>
void as_team(int threads, const Body& body) {
#ifdef _OPENMP
#pragma omp parallel num_threads(threads)
  body(omp_get_thread_num());
#else
  const Job job = [](const void* erased, int thread) {
    (*static_cast<const Body*>(erased))(thread);
  };
  run_on_own_threads(threads, job, &body);
#endif
}

}  // namespace mlic::cpu
