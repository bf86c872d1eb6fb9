// Attention of one head for a strip of queries, in shorts, over a block of keys at a time.
//
// Queries lie in the lanes, and keys and values are the shared words. The softmax then runs down
// the rows, and its weights are the next product's lanes as they are. A value has a step for each
// token, which no sum over tokens could take out. So its logarithm joins the token's score, and the
// softmax's denominator divides by it again.
#pragma once

#include "cpu/transformer/strips.h"
#include "cpu/vector_math.h"

namespace mlic::cpu {
namespace {

constexpr float kLargest = 4095;          // of a short: 128 products of two fit 32 bits
constexpr float kLargestPower = 11.999f;  // of two, below that
constexpr int64_t kMostKeys = 96;         // in a block, whose scores stay in the L1 cache
constexpr float kNoScore = -1e30f;

// One head's queries, keys and values. Rows of tokens are `padded` long.
struct Head {
  int64_t tokens, padded, width;
  Ints* queries;    // strips of [pair of channels][vector]
  int32_t* keys;    // [pair of channels][token]
  int16_t* values;  // [channel][token]
  float *query_steps, *key_steps, *value_logs, *value_inverses;
};

// Calls `take(v, step)` with each token's step, and leaves its integers, plus kRound, in `x`.
template <int kVectors, class Take>
MLIC_INLINE void round_to_shorts(Vec* x, int64_t channels, Take&& take) {
  const Range<kVectors> range(x, channels);
  for (int v = 0; v < kVectors; ++v) {
    const Vec step = most(most(range.high[v], -range.low[v]) / kLargest, splat(kSmallestStep));
    const Vec inverse = 1.0f / step;
    take(v, step);
    for (int64_t c = 0; c < channels; ++c)
      x[c * kVectors + v] = x[c * kVectors + v] * inverse + kRound;
  }
}

// Each takes the floats of the strip that begins with the token `first`, and spoils them.

template <int kVectors>
void keep_queries(const Head& head, int64_t first, Vec* x) {
  round_to_shorts<kVectors>(
      x, head.width, [&](int v, Vec step) { store(head.query_steps + first + v * kLanes, step); });
  Ints* words = head.queries + first / kLanes * head.width / 2;
  for (int64_t c = 0; c < head.width; c += 2, x += 2 * kVectors) {
    for (int v = 0; v < kVectors; ++v) *words++ = paired(x[v], x[kVectors + v]);
  }
}

template <int kVectors>
void keep_keys(const Head& head, int64_t first, Vec* x) {
  round_to_shorts<kVectors>(
      x, head.width, [&](int v, Vec step) { store(head.key_steps + first + v * kLanes, step); });
  int32_t* row = head.keys + first;
  for (int64_t c = 0; c < head.width; c += 2, x += 2 * kVectors, row += head.padded) {
    for (int v = 0; v < kVectors; ++v) write(row + v * kLanes, paired(x[v], x[kVectors + v]));
  }
}

template <int kVectors>
void keep_values(const Head& head, int64_t first, Vec* x) {
  round_to_shorts<kVectors>(x, head.width, [&](int v, Vec step) {
    const int64_t at = first + v * kLanes;
    const Ints exists = kLane < int32_t(head.tokens - at);
    store(head.value_logs + at, exists ? Math::log(step) * 1.44269504f : splat(kNoScore));
    store(head.value_inverses + at, keep(exists, 1.0f / step));
  });
  int16_t* row = head.values + first;
  for (int64_t c = 0; c < head.width; ++c, x += kVectors, row += head.padded) {
    for (int v = 0; v < kVectors; ++v) store_halves(row + v * kLanes, Words(x[v]));
  }
}

// Writes the head's channels of that strip to `out`. The scores are exponents of two.
template <int kVectors>
void attend(const Head& head, int64_t first, Vec* out) {
  const int64_t keys = round_up(head.tokens, 8);
  const int64_t block = round_up(ceil_div(keys, ceil_div(keys, kMostKeys)), 8);
  const Ints* const queries = head.queries + first / kLanes * head.width / 2;
  Vec scores[kMostKeys * kVectors], steps[kVectors], peak[kVectors], total[kVectors] = {};
  Ints weights[kMostKeys / 2 * kVectors];
  for (int v = 0; v < kVectors; ++v) {
    steps[v] = load(head.query_steps + first + v * kLanes);
    peak[v] = splat(kNoScore);
  }
  std::memset(static_cast<void*>(out), 0, sizeof(Vec) * head.width * kVectors);

  for (int64_t start = 0; start < keys; start += block) {
    const int64_t count = lesser(block, keys - start);
    Vec top[kVectors], sum[kVectors] = {}, before[kVectors], now[kVectors];
    for (Vec& each : top) each = splat(kNoScore);
    for (int64_t m = 0; m < count; m += kRows) {
      const float *key_steps = head.key_steps + start + m, *logs = head.value_logs + start + m;
      const Shared shared{head.keys + start + m, 1, head.padded};
      dot_tile<Shorts, kVectors>(shared, queries, head.width / 2, [&](int r, int v, Vec whole) {
        const Vec score = whole * steps[v] * key_steps[r] + logs[r];
        scores[(m + r) * kVectors + v] = score;
        top[v] = most(top[v], score);
      });
    }

    // The weights are relative to this block's own peak, which uses all of a short's range.
    for (Vec& each : top) each -= kLargestPower;
    for (int64_t m = 0; m < count; m += 2) {
      const float* inverses = head.value_inverses + start + m;
      for (int v = 0; v < kVectors; ++v) {
        const Vec even = power_of_two(scores[m * kVectors + v] - top[v]);
        const Vec odd = power_of_two(scores[(m + 1) * kVectors + v] - top[v]);
        sum[v] += even * inverses[0];
        sum[v] += odd * inverses[1];
        weights[m / 2 * kVectors + v] = paired(even + kRound, odd + kRound);
      }
    }
    for (int v = 0; v < kVectors; ++v) {
      const Vec highest = most(peak[v], top[v]);
      before[v] = power_of_two(peak[v] - highest), now[v] = power_of_two(top[v] - highest);
      peak[v] = highest;
      total[v] = total[v] * before[v] + sum[v] * now[v];
      if (start + count == keys) before[v] /= total[v], now[v] /= total[v];
    }

    for (int64_t c = 0; c < head.width; c += kRows) {
      const auto* words = reinterpret_cast<const int32_t*>(head.values + c * head.padded + start);
      Vec* const tile = out + c * kVectors;
      dot_tile<Shorts, kVectors>({words, head.padded / 2, 1}, weights, count / 2,
                                 [&](int r, int v, Vec whole) {
                                   Vec& result = tile[r * kVectors + v];
                                   result = result * before[v] + whole * now[v];
                                 });
    }
  }
}

}  // namespace
}  // namespace mlic::cpu
