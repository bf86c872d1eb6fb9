// The threads of a build without OpenMP.
#include "cpu/team.h"

#ifndef _OPENMP
#ifndef _WIN32
#include <pthread.h>
#endif

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <mutex>
#include <system_error>
#include <thread>

namespace mlic::cpu {
namespace {

// A kernel's passes follow each other sooner than a sleeping thread wakes. A longer wait would take
// cores from torch's threads, which run between the kernels.
constexpr std::chrono::microseconds kStayAwake{50};

class Helpers {
 public:
  // While one caller has the helpers, any other works alone.
  void run(int threads, Job job, const void* body) {
    if (taken_.exchange(true)) return job(body, 0);
    {
      const std::lock_guard lock(mutex_);
      start(threads - 1);
      job_ = job, body_ = body, places_ = threads - 1;
    }
    wanted_.notify_all();
    job(body, 0);
    {
      const std::lock_guard lock(mutex_);
      places_ = 0;
    }
    while (working_) std::this_thread::yield();  // each has one task left, at most
    taken_ = false;
  }

 private:
  void start(int count) {
    try {
      for (; started_ < count; ++started_) std::thread([this] { serve(); }).detach();
    } catch (const std::system_error&) {  // the system gives no more, and fewer can do the work
    }
  }

  void serve() {
    for (;;) {
      const auto until = std::chrono::steady_clock::now() + kStayAwake;
      while (!places_ && std::chrono::steady_clock::now() < until) std::this_thread::yield();
      std::unique_lock lock(mutex_);
      wanted_.wait(lock, [this] { return places_ > 0; });
      const int thread = places_--;
      ++working_;
      lock.unlock();
      job_(body_, thread);
      --working_;
    }
  }

  std::mutex mutex_;
  std::condition_variable wanted_;
  std::atomic<bool> taken_{false};
  std::atomic<int> places_{0}, working_{0};
  int started_ = 0;
  Job job_ = nullptr;
  const void* body_ = nullptr;
};

// They are never freed, as their threads last until the process ends. A forked child has none of
// those threads, and starts again.
Helpers* helpers = [] {
#ifndef _WIN32
  pthread_atfork(nullptr, nullptr, [] { helpers = new Helpers; });
#endif
  return new Helpers;
}();

}  // namespace

void run_on_own_threads(int threads, Job job, const void* body) {
  helpers->run(threads, job, body);
}

}  // namespace mlic::cpu
#endif
