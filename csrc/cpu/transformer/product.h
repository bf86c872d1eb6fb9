// A linear layer on a strip, in integers. mlic_fast/kernels/transformer.py packs its weights.
#pragma once

#include "cpu/transformer/strips.h"

namespace mlic::cpu {
namespace {

constexpr int64_t kGroup = 8;          // rows whose words lie side by side
constexpr int64_t kLongestSpan = 512;  // of inputs: their sum fits 32 bits, and their bytes the L1

// The inputs are cut into spans. In each, every token and every row has a scale of its own.
struct Product {
  struct Row {
    float step, sum, bias;  // `sum` is that of its integers, and only the first span has a bias
  };

  const int32_t* words;  // [span][group][word][row of the group]
  const Row* constants;  // [span][row]
  int64_t rows, depth;
  bool wide;  // shorts in place of bytes

  int64_t spans() const { return ceil_div(depth, kLongestSpan); }
  int64_t span() const { return round_up(ceil_div(depth, spans()), kGroup); }
  int64_t words_in(int64_t channels) const { return channels / (wide ? 2 : 4); }
};

// A strip's input to a product: words as [word][vector], and codings as [span][vector].
struct Coded {
  Ints* words;
  Coding* codings;
};

// Quantises the spans of `product` in turn. `make(start, count)` gives the floats of each.
template <int kVectors, class Make>
void encode(const Product& product, Coded coded, Make&& make) {
  for (int64_t start = 0; start < product.depth; start += product.span()) {
    const int64_t count = lesser(product.span(), product.depth - start);
    const auto rounding = product.wide ? quantise<Shorts, kVectors> : quantise<Bytes, kVectors>;
    rounding(make(start, count), count, coded.words, coded.codings);
    coded.words += product.words_in(count) * kVectors;
    coded.codings += kVectors;
  }
}

template <int kVectors>
void encode_all(const Product& product, Coded coded, const Vec* x) {
  encode<kVectors>(product, coded, [=](int64_t start, int64_t) { return x + start * kVectors; });
}

enum class Ending { store, add, gelu };

template <class Kind, int kVectors>
void multiply_as(const Product& product, Coded coded, int64_t first, int64_t count, Ending ending,
                 Vec* out) {
  const Product::Row* constants = product.constants + first;
  for (int64_t start = 0; start < product.depth; start += product.span()) {
    const int64_t steps = lesser(product.span(), product.depth - start) / Kind::kPerWord;
    const int32_t* words = product.words + start / Kind::kPerWord * product.rows + first * steps;
    const bool adds = start > 0 || ending == Ending::add;
    const bool activates = ending == Ending::gelu && start + product.span() >= product.depth;
    for (int64_t m = 0; m < count; m += kRows) {
      Vec* __restrict const tile = out + m * kVectors;
      const Product::Row* __restrict const rows = constants + m;
      const Coding* __restrict const codings = coded.codings;
      if (!adds) std::memset(static_cast<void*>(tile), 0, sizeof(Vec) * kRows * kVectors);
      const Shared shared{words + m / kGroup * kGroup * steps + m % kGroup, 1, kGroup};
      dot_tile<Kind, kVectors, true>(shared, coded.words, steps, [&](int r, int v, Vec sum) {
        const Vec whole = sum - codings[v].zero * rows[r].sum;
        tile[r * kVectors + v] += whole * codings[v].step * rows[r].step + rows[r].bias;
      });
      if (activates) {
#pragma GCC unroll 6
        for (int i = 0; i < kRows * kVectors; ++i) tile[i] = gelu(tile[i]);
      }
    }
    constants += product.rows;
    coded.words += steps * kVectors;
    coded.codings += kVectors;
  }
}

// `out` gets `count` rows of the product from row `first` on. Both are multiples of kGroup.
template <int kVectors>
void multiply(const Product& product, Coded coded, int64_t first, int64_t count, Ending ending,
              Vec* out) {
  const auto form = product.wide ? multiply_as<Shorts, kVectors> : multiply_as<Bytes, kVectors>;
  form(product, coded, first, count, ending, out);
}

}  // namespace
}  // namespace mlic::cpu
