// The loss and its gradient in one pass over memory, a tile at a time.
//
// A tile of hard targets and ordinary logits, which is nearly every tile, takes a short path of one
// exp and one log per element, and a still shorter one if it holds little but negatives. Any other
// tile takes the general path that CUDA shares.
#include "common/asymmetric_loss.h"

#include "cpu/parallel.h"
#include "cpu/vector_math.h"

namespace mlic::cpu {
namespace {

constexpr int64_t kTile = 256;
constexpr int64_t kMostTasks = 256;

// Floats in L1, or in place where the tensor already has that form. Lanes past the end of the
// tensor have UNKNOWN targets.
struct Tile {
  const float *x, *y, *weight, *pos_weight, *upstream;
  float* result;  // the gradient, or the loss of each element
  int64_t size;   // a whole number of vectors
};

struct Tally {
  double loss = 0;
  int64_t known = 0;
  bool invalid = false;
};

// Applies the label weights and the upstream gradient, stores, and sums.
class Finisher {
 public:
  Finisher(const Loss& a, const Tile& tile)
      : tile_(tile),
        factor_(
            splat(static_cast<float>(a.scale) * (a.upstream && !tile.upstream ? *a.upstream : 1))),
        keeps_loss_(a.elements) {}

  MLIC_INLINE void add(int64_t i, Cost<Vec> cost, Ints known) {
    if (tile_.weight) {
      const Vec weight = load(tile_.weight + i);
      cost = {cost.loss * weight, cost.grad * weight};
    }
    if (tile_.upstream) cost.grad *= load(tile_.upstream + i);
    cost.loss = keep(known, cost.loss);
    loss_ += cost.loss;
    known_ -= known;
    store(tile_.result + i, keeps_loss_ ? cost.loss : keep(known, cost.grad * factor_));
  }

  MLIC_INLINE void add_to(Tally& tally) const {
    const float loss = sum(loss_);
    if (std::isinf(loss)) {  // perhaps only the sum overflowed, and a mean would not
      for (int lane = 0; lane < kLanes; ++lane) tally.loss += loss_[lane];
    } else {
      tally.loss += loss;
    }
    tally.known += static_cast<int64_t>(sum(__builtin_convertvector(known_, Vec)));
  }

 private:
  const Tile tile_;
  const Vec factor_;
  const bool keeps_loss_;
  Vec loss_{};
  Ints known_{};
};

void general_tile(const Loss& a, const Tile& tile, Tally& tally) {
  Finisher finisher(a, tile);
  for (int64_t i = 0; i < tile.size; i += kLanes) {
    const Vec y = load(tile.y + i);
    tally.invalid |= !all(((y >= 0.0f) & (y <= 1.0f)) | (y == kUnknown));
    const Vec pos_weight = tile.pos_weight ? load(tile.pos_weight + i) : splat(1);
    finisher.add(i, element_cost<Math>(load(tile.x + i), y, pos_weight, a), y != kUnknown);
  }
  finisher.add_to(tally);
}

// With z = x for a negative and -x for a positive, p = sigmoid(z), q = max(p - clip, 0) and
// s = 1 - q, the loss is -q^gamma log s. Its steps are separate loops: as one loop, the chain of
// dependent instructions is too long for the processor to overlap one vector with the next.
// Returns false, having added nothing, if the tile needs the general path.
bool hard_tile(const Loss& a, const Tile& tile, Tally& tally) {
  alignas(64) float odds[kTile], qs[kTile], ss[kTile], slopes[kTile], costs[kTile], focuses[kTile];
  const float *const x = tile.x, *const y = tile.y;
  const int64_t size = tile.size;

  Ints ordinary = ~Ints{};
  for (int64_t i = 0; i < size; i += kLanes) {
    const Vec logit = load(x + i), target = load(y + i);
    const Ints positive = target == 1.0f;
    ordinary &= (abs(logit) <= 80.0f) & (positive | (target == 0.0f) | (target == kUnknown));
    store(odds + i, bounded_exp(Vec(Words(logit) ^ (~Words(positive) & 0x80000000u))));
  }
  if (!all(ordinary)) return false;

  const Vec clip = splat(a.clip);
  for (int64_t i = 0; i < size; i += kLanes) {
    const Vec against = load(odds + i), p = 1.0f / (1.0f + against), rest = against * p;
    const Vec margin = keep(load(y + i) != 1.0f, clip);
    const Ints hard = p > margin;
    store(qs + i, keep(hard, p - margin));
    store(ss + i, hard ? rest + margin : splat(1));
    store(slopes + i, p * rest);
  }
  for (int64_t i = 0; i < size; i += kLanes) {
    store(costs + i, -log_with_excess(load(ss + i), -load(qs + i)));
  }

  const Vec gamma_pos = splat(a.gamma_pos), gamma_neg = splat(a.gamma_neg);
  const auto fill_focus = [&](auto&& focus) {
    for (int64_t i = 0; i < size; i += kLanes) {
      store(focuses + i, focus(load(qs + i), load(y + i) == 1.0f));
    }
  };
  if (!is_whole(a.gamma_pos) || !is_whole(a.gamma_neg)) {
    fill_focus([=](Vec q, Ints positive) {  // where q is 0, so is the cost
      return Math::exp((positive ? gamma_pos : gamma_neg) * Math::log(q > 0.0f ? q : splat(1)));
    });
  } else if (const int pos = a.gamma_pos, neg = a.gamma_neg; pos <= 4 && neg <= 4) {
    with_constant<5>(pos + 1, [&](auto pos_1) {
      with_constant<5>(neg + 1, [&](auto neg_1) {
        fill_focus([=](Vec q, Ints positive) {
          return positive ? whole_power(q, pos_1() - 1) : whole_power(q, neg_1() - 1);
        });
      });
    });
  } else {
    fill_focus(
        [=](Vec q, Ints positive) { return positive ? whole_power(q, pos) : whole_power(q, neg); });
  }

  if (tile.pos_weight) {  // the focus is a factor of both the loss and its gradient
    for (int64_t i = 0; i < size; i += kLanes) {
      const Vec focus = load(focuses + i);
      store(focuses + i, load(y + i) == 1.0f ? focus * load(tile.pos_weight + i) : focus);
    }
  }

  const Vec live_pos = a.detach_focus ? Vec{} : gamma_pos;
  const Vec live_neg = a.detach_focus ? Vec{} : gamma_neg;
  Finisher finisher(a, tile);
  for (int64_t i = 0; i < size; i += kLanes) {
    const Vec target = load(y + i), q = load(qs + i), s = load(ss + i);
    const Vec cost = load(costs + i), focus = load(focuses + i);
    const Ints positive = target == 1.0f;
    // p (1 - p) q^gamma (1 / s + gamma cost / q), over one denominator.
    const Vec above = ((positive ? live_pos : live_neg) * (cost * s) + q) * focus;
    const Vec slope = keep(q > 0.0f, load(slopes + i) / (q * s) * above);
    const Vec grad = Vec(Words(slope) ^ (Words(positive) << 31));
    finisher.add(i, {focus * cost, grad}, target != kUnknown);
  }
  finisher.add_to(tally);
  return true;
}

// With many labels nearly every vector holds only negatives, and needs none of `hard_tile`'s
// selections. The few others go through it one at a time. `kGamma` is gamma_neg.
// Returns false, having added nothing, if the tile is not of this kind.
template <int kGamma>
bool negative_tile(const Loss& a, const Tile& tile, Tally& tally) {
  constexpr int kMostOthers = kTile / kLanes / 8;
  alignas(64) float qs[kTile], ss[kTile], slopes[kTile], costs[kTile];
  const float *const x = tile.x, *const y = tile.y;
  const int64_t size = tile.size;

  uint64_t others = 0;
  for (int64_t i = 0; i < size; i += kLanes) {
    const Vec logit = load(x + i);
    const Ints ordinary = abs(logit) <= 80.0f;
    others |= uint64_t{!all(ordinary & (load(y + i) == 0.0f))} << (i / kLanes);
    // The others' values go unused, but must stay in the range that exp and log are defined on.
    store(ss + i, bounded_exp(keep(ordinary, -logit)));
  }
  if (__builtin_popcountll(others) > kMostOthers) return false;

  const Vec clip = splat(a.clip);
  for (int64_t i = 0; i < size; i += kLanes) {
    const Vec against = load(ss + i), p = 1.0f / (1.0f + against), rest = against * p;
    const Ints hard = p > clip;
    store(qs + i, keep(hard, p - clip));
    store(ss + i, hard ? rest + clip : splat(1));
    store(slopes + i, keep(hard, p * rest));
  }
  for (int64_t i = 0; i < size; i += kLanes) {
    store(costs + i, -log_with_excess(load(ss + i), -load(qs + i)));
  }

  const Vec live = splat(a.detach_focus ? 0 : kGamma);
  Finisher finisher(a, tile);
  for (int64_t i = 0; i < size; i += kLanes) {
    if (__builtin_expect(others >> (i / kLanes) & 1, false)) continue;
    const Vec q = load(qs + i), s = load(ss + i), slope = load(slopes + i), cost = load(costs + i);
    if constexpr (kGamma == 0) {
      finisher.add(i, {cost, slope / s}, ~Ints{});
    } else {
      const Vec lower = whole_power(q, kGamma - 1);
      finisher.add(i, {lower * q * cost, slope * lower * (q / s + live * cost)}, ~Ints{});
    }
  }
  finisher.add_to(tally);
  for (; others; others &= others - 1) {
    const int64_t i = __builtin_ctzll(others) * kLanes;
    const auto from = [i](const float* part) { return part ? part + i : nullptr; };
    const Tile one{
        x + i,           y + i, from(tile.weight), from(tile.pos_weight), from(tile.upstream),
        tile.result + i, kLanes};
    if (!hard_tile(a, one, tally)) general_tile(a, one, tally);
  }
  return true;
}

template <class T>
void widen_integers(const T* __restrict from, int64_t count, float* __restrict to) {
  if constexpr (sizeof(T) == 8) {
    // Few processors convert 64-bit integers in vectors. Whatever does not fit in 8 bits is
    // invalid.
    uint64_t large = 0;
    for (int64_t i = 0; i < count; ++i) {
      large |= static_cast<uint64_t>(from[i]) + 128;
      to[i] = static_cast<float>(static_cast<int32_t>(from[i]));
    }
    if (large > 255) to[0] = NAN;
  } else {
    for (int64_t i = 0; i < count; ++i) to[i] = from[i];
  }
}

const float* as_floats(Array from, int64_t start, int64_t count, float* buffer) {
  switch (from.dtype) {
    case DType::int64: widen_integers(from.as<int64_t>() + start, count, buffer); break;
    case DType::int8: widen_integers(from.as<int8_t>() + start, count, buffer); break;
    case DType::uint8:
    case DType::boolean: widen_integers(from.as<uint8_t>() + start, count, buffer); break;
    default:
      if (from.dtype == DType::float32 && count % kLanes == 0) return from.as<float>() + start;
      widen(from, start, count, buffer);
  }
  return buffer;
}

// Any `weights` of the labels, for `size` elements from `start` on, which may span rows.
const float* by_element(const Loss& a, const float* weights, int64_t start, int64_t size,
                        float* buffer) {
  if (!weights) return nullptr;
  int64_t label = start % a.labels;
  if (label + size <= a.labels) return weights + label;
  for (int64_t done = 0; done < size; label = 0) {
    const int64_t run = lesser(size - done, a.labels - label);
    std::memcpy(buffer + done, weights + label, run * sizeof(float));
    done += run;
  }
  return buffer;
}

Tally run_span(const Loss& a, int64_t begin, int64_t end) {
  alignas(64) float x[kTile], y[kTile], weight[kTile], pos_weight[kTile], upstream[kTile],
      result[kTile];
  const Array out = a.elements ? Array{a.elements, DType::float32} : a.grad;
  const Array each_upstream{const_cast<float*>(a.upstream), DType::float32};
  Tally tally;
  // The first tile with many positives ends the tries, since each wastes an exp per element.
  bool mostly_negative = is_whole(a.gamma_neg) && a.gamma_neg <= 4;
  for (int64_t start = begin; start < end; start += kTile) {
    const int64_t count = lesser(kTile, end - start), size = round_up(count, kLanes);
    const bool in_place = out && out.dtype == DType::float32 && count == size;
    const Tile tile{as_floats(a.logits, start, count, x),
                    as_floats(a.targets, start, count, y),
                    by_element(a, a.weight, start, size, weight),
                    by_element(a, a.pos_weight, start, size, pos_weight),
                    a.upstream_step ? as_floats(each_upstream, start, count, upstream) : nullptr,
                    in_place ? out.as<float>() + start : result,
                    size};
    for (int64_t i = count; i < size; ++i) y[i] = kUnknown;
    if (mostly_negative) {
      with_constant<5>(static_cast<int>(a.gamma_neg) + 1, [&](auto gamma_1) {
        mostly_negative = negative_tile<gamma_1() - 1>(a, tile, tally);
      });
    }
    if (!mostly_negative && !hard_tile(a, tile, tally)) general_tile(a, tile, tally);
    if (out && !in_place) narrow(result, count, out, start);
  }
  return tally;
}

}  // namespace

template <>
void Kernels<kVariant>::run(const Loss& a, const Context& context) {
  const int64_t size = a.rows * a.labels;
  const int64_t span = round_up(greater(ceil_div(size, kMostTasks), 8 * kTile), kTile);
  const int64_t tasks = ceil_div(size, span);
  Tally tallies[kMostTasks], all;
  parallel_for(threads_for(context, 24 * size), tasks, [&](int64_t task, int) {
    tallies[task] = run_span(a, task * span, lesser(size, (task + 1) * span));
  });
  for (int64_t task = 0; task < tasks; ++task) {
    if (tallies[task].invalid) throw Refusal{"asymmetric_loss", "BAD_TARGET"};
    all.loss += tallies[task].loss;
    all.known += tallies[task].known;
  }
  if (a.total) {
    const double mean_factor = a.mean ? 1.0 / greater<int64_t>(all.known, 1) : 1.0;
    *a.total = static_cast<float>(all.loss * a.scale * mean_factor);
    if (a.mean) *a.mean_factor = static_cast<float>(mean_factor);
  }
}

template <>
void Kernels<kVariant>::run(const Rescale& a, const Context& context) {
  const float factor = *a.upstream * (a.mean_factor ? *a.mean_factor : 1);
  if (factor == 1) return;
  constexpr int64_t kSpan = 1 << 14;
  with_real(a.grad.dtype, [&](auto zero) {
    parallel_items(threads_for(context, 4 * a.size), ceil_div(a.size, kSpan),
                   [&](int64_t span, int) {
                     auto* grad = a.grad.as<decltype(zero)>() + span * kSpan;
                     const int64_t count = lesser(kSpan, a.size - span * kSpan);
                     for (int64_t i = 0; i < count; i += kLanes) {
                       store(grad + i, load(grad + i, count - i) * factor, count - i);
                     }
                   });
  });
}

}  // namespace mlic::cpu
