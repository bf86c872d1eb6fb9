// Prints the multiply-adds a second of one core, in bytes and in shorts, when nothing is loaded.
#include <chrono>
#include <cstdio>

#include "cpu/transformer/dot.h"

using namespace mlic::cpu;

template <class Kind>
double peak() {
  constexpr int kSums = 12, kSteps = 1 << 20;
  double best = 0;
  for (int round = 0; round < 50; ++round) {
    Ints sums[kSums] = {}, lanes = kLane;
    const auto started = std::chrono::steady_clock::now();
    for (int step = 0; step < kSteps; ++step) {
#pragma GCC unroll 12
      for (Ints& sum : sums) {
        asm volatile("" : "+v"(lanes));  // or the compiler would compute one product for all
        sum = Kind::dot(sum, lanes, kLane);
        asm volatile("" : "+v"(sum));
      }
    }
    const std::chrono::duration<double> took = std::chrono::steady_clock::now() - started;
    best = mlic::greater(best, 1.0 * kSteps * kSums * kLanes * Kind::kPerWord / took.count());
  }
  return best;
}

int main() { std::printf("%g %g\n", peak<Bytes>(), peak<Shorts>()); }
