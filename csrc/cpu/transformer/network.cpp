// A vision transformer from pixels to tokens. A block takes three passes, whose tasks threads can
// share: strips to queries, keys and values; heads of strips to attention; strips to the next
// block.
#include <chrono>

#include "cpu/parallel.h"
#include "cpu/transformer/attention.h"
#include "cpu/transformer/product.h"

namespace mlic::cpu {
namespace {

// Reads the packed layers in the order of their use.
struct Layers {
  const int32_t* words;
  const float* constants;
  const bool* wide;

  Product product(int64_t rows, int64_t depth) {
    const Product next{words, reinterpret_cast<const Product::Row*>(constants), rows, depth,
                       *wide++};
    words += rows * next.words_in(depth);
    constants += 3 * rows * next.spans();
    return next;
  }
  Norm norm(int64_t width) {
    constants += 2 * width;
    return {constants - 2 * width, constants - width};
  }
};

// In the order of STEPS in mlic_fast/kernels/transformer.py.
enum Step { kEmbedding, kNorms, kQkv, kAttention, kProjection, kExpanding, kContracting, kSteps };

// Adds the time since its last lap to a step's, if the caller asked for the times.
class Stopwatch {
  using Clock = std::chrono::steady_clock;

 public:
  explicit Stopwatch(double* seconds) : seconds_(seconds) {
    if (seconds_) last_ = Clock::now();
  }
  void lap(Step step) {
    if (!seconds_) return;
    const Clock::time_point now = Clock::now();
    seconds_[step] += std::chrono::duration<double>(now - last_).count();
    last_ = now;
  }

 private:
  double* seconds_;
  Clock::time_point last_;
};

// The memory for one image at a time, on which a team of `threads` works.
class Team {
 public:
  Team() = default;
  Team(const Transformer& call, Memory& memory, int threads)
      : call_(&call),
        threads_(threads),
        padded_(round_up(call.tokens, greater(kLanes, 8))),
        vectors_(padded_ / kLanes),
        strips_(lesser(round_up(ceil_div(vectors_, kMostVectors), threads), vectors_)),
        pixels_(round_up(call.channels * call.patch * call.patch, kGroup)),
        deepest_(greater(greater(call.width, call.hidden), pixels_)),
        // Floats, then words, then codings, for the input of a product and for that of the next.
        own_size_(kMostVectors * (2 * deepest_ + 4 * ceil_div(deepest_, kLongestSpan) + 128)) {
    const int64_t whole = call.width * vectors_;
    x_ = memory.scratch<Vec>(2 * whole + call.heads * head_size() + threads * own_size_);
    attended_ = x_ + whole, heads_ = attended_ + whole, own_ = heads_ + call.heads * head_size();
  }

  void run(const float* image, float* out) const {
    const Transformer& call = *call_;
    const int64_t width = call.width;
    Layers layers{call.words, call.constants, call.wide};
    Stopwatch watch(call.seconds);

    const Product embedding = layers.product(width, pixels_);
    each_strip([&](auto n, int64_t first, Own own) {
      gather<n()>(image, first, own.floats);
      encode_all<n()>(embedding, own.input, own.floats);
      start_tokens<n()>(first);
      multiply<n()>(embedding, own.input, 0, width, Ending::add, strip(x_, first));
    });
    watch.lap(kEmbedding);

    for (int64_t block = 0; block < call.blocks; ++block) {
      const Norm first_norm = layers.norm(width);
      const Product qkv = layers.product(3 * width, width),
                    projection = layers.product(width, width);
      const Norm second_norm = layers.norm(width);
      const Product expanding = layers.product(call.hidden, width);
      const Product contracting = layers.product(width, call.hidden);

      each_strip([&](auto n, int64_t first, Own own) {
        layer_norm<n()>(strip(x_, first), width, first_norm, call.epsilon, own.floats);
        encode_all<n()>(qkv, own.input, own.floats);
        watch.lap(kNorms);
        int64_t row = 0;
        for (const auto keep : {keep_queries<n()>, keep_keys<n()>, keep_values<n()>}) {
          for (int64_t h = 0; h < call.heads; ++h, row += head_width()) {
            multiply<n()>(qkv, own.input, row, head_width(), Ending::store, own.floats);
            keep(head(h), first, own.floats);
          }
        }
        watch.lap(kQkv);
      });

      parallel_for(threads_, call.heads * strips_, [&](int64_t task, int) {
        const int64_t h = task / strips_;
        with_strip(task % strips_, [&](auto n, int64_t first) {
          attend<n()>(head(h), first, strip(attended_, first) + h * head_width() * n());
        });
      });
      watch.lap(kAttention);

      each_strip([&](auto n, int64_t first, Own own) {
        Vec* const x = strip(x_, first);
        encode_all<n()>(projection, own.input, strip(attended_, first));
        multiply<n()>(projection, own.input, 0, width, Ending::add, x);
        watch.lap(kProjection);
        layer_norm<n()>(x, width, second_norm, call.epsilon, own.floats);
        encode_all<n()>(expanding, own.input, own.floats);
        watch.lap(kNorms);
        encode<n()>(contracting, own.hidden, [&](int64_t start, int64_t count) {
          multiply<n()>(expanding, own.input, start, count, Ending::gelu, own.floats);
          return own.floats;
        });
        watch.lap(kExpanding);
        multiply<n()>(contracting, own.hidden, 0, width, Ending::add, x);
        watch.lap(kContracting);
      });
    }

    const Norm last_norm = call.ends_in_norm ? layers.norm(width) : Norm{};
    each_strip([&](auto n, int64_t first, Own) {
      Vec* const x = strip(x_, first);
      if (call.ends_in_norm) layer_norm<n()>(x, width, last_norm, call.epsilon, x);
      write_tokens(x, n(), first, out);
    });
    watch.lap(kNorms);
  }

 private:
  // A thread's own memory.
  struct Own {
    Vec* floats;
    Coded input, hidden;
  };

  int64_t head_width() const { return call_->width / call_->heads; }
  int64_t head_size() const { return (3 * head_width() / 2 + 4) * vectors_; }
  Vec* strip(Vec* all, int64_t first) const { return all + first / kLanes * call_->width; }

  Head head(int64_t index) const {
    const int64_t part = head_width() / 2 * vectors_;
    Vec* const at = heads_ + index * head_size();
    float* const steps = reinterpret_cast<float*>(at + 3 * part);
    return {call_->tokens,
            padded_,
            head_width(),
            reinterpret_cast<Ints*>(at),
            reinterpret_cast<int32_t*>(at + part),
            reinterpret_cast<int16_t*>(at + 2 * part),
            steps,
            steps + padded_,
            steps + 2 * padded_,
            steps + 3 * padded_};
  }

  // Calls `body(vectors, first token)`, with the first as a compile-time constant.
  template <class Body>
  void with_strip(int64_t index, Body&& body) const {
    const int64_t first = index * vectors_ / strips_, end = (index + 1) * vectors_ / strips_;
    with_constant<kMostVectors>(end - first, [&](auto n) { body(n, first * kLanes); });
  }

  template <class Body>
  void each_strip(Body&& body) const {
    parallel_for(threads_, strips_, [&](int64_t index, int thread) {
      Vec* const floats = own_ + thread * own_size_;
      const int64_t words = kMostVectors * deepest_ / 2;
      Ints* const input = reinterpret_cast<Ints*>(floats + kMostVectors * deepest_);
      Coding* const codings = reinterpret_cast<Coding*>(input + 2 * words);
      const int64_t spans = kMostVectors * ceil_div(deepest_, kLongestSpan);
      const Own own{floats, {input, codings}, {input + words, codings + spans}};
      with_strip(index, [&](auto n, int64_t first) { body(n, first, own); });
    });
  }

  // The pixels of each token's patch. A token that has none, and a pixel past the edge, get 0.
  template <int kVectors>
  void gather(const float* image, int64_t first, Vec* out) const {
    const Transformer& call = *call_;
    const int64_t side = call.patch, lanes = kVectors * kLanes;
    const int64_t prefix = call.tokens - call.down * call.across;
    std::memset(static_cast<void*>(out), 0, sizeof(Vec) * pixels_ * kVectors);
    for (int64_t token = greater(first, prefix); token < lesser(first + lanes, call.tokens);
         ++token) {
      const int64_t top = (token - prefix) / call.across * side;
      const int64_t left = (token - prefix) % call.across * side;
      for (int64_t c = 0; c < call.channels; ++c) {
        for (int64_t y = 0; y < lesser(side, call.image_height - top); ++y) {
          const float* from = image + (c * call.image_height + top + y) * call.image_width + left;
          float* to = reinterpret_cast<float*>(out) + (c * side + y) * side * lanes + token - first;
          for (int64_t x = 0; x < lesser(side, call.image_width - left); ++x)
            to[x * lanes] = from[x];
        }
      }
    }
  }

  template <int kVectors>
  void start_tokens(int64_t first) const {
    Vec* x = strip(x_, first);
    for (int64_t c = 0; c < call_->width; ++c) {
      for (int64_t at = first; at < first + kVectors * kLanes; at += kLanes) {
        const float* row = call_->start + c * call_->tokens;
        *x++ = at < call_->tokens ? load(row + at, call_->tokens - at) : Vec{};
      }
    }
  }

  void write_tokens(const Vec* x, int64_t vectors, int64_t first, float* out) const {
    const int64_t width = call_->width;
    for (int64_t v = 0; v < vectors; ++v, first += kLanes) {
      for (int64_t c = 0; c < width; c += kLanes) {
        Vec square[kLanes];
        for (int i = 0; i < kLanes; ++i)
          square[i] = c + i < width ? x[(c + i) * vectors + v] : Vec{};
        transpose(square);
        for (int64_t i = 0; i < lesser<int64_t>(kLanes, call_->tokens - first); ++i) {
          store(out + (first + i) * width + c, square[i], width - c);
        }
      }
    }
  }

  const Transformer* call_;
  int threads_;
  int64_t padded_, vectors_, strips_, pixels_, deepest_, own_size_;
  Vec *x_, *attended_, *heads_, *own_;
};

}  // namespace

// While there are images enough, each stays on one thread. All threads share each of the rest.
template <>
void Kernels<kVariant>::run(const Transformer& call, const Context& context) {
  const int threads = call.seconds ? 1 : context.threads;
  const int64_t apart = call.batch / threads * threads;
  const auto pass = [&](const Team& team, int64_t image) {
    team.run(call.images + image * call.channels * call.image_height * call.image_width,
             call.out + image * call.tokens * call.width);
  };
  if (apart) {
    Team* const teams = context.memory.scratch<Team>(threads);
    for (int i = 0; i < threads; ++i) teams[i] = Team(call, context.memory, 1);
    parallel_for(threads, apart, [&](int64_t image, int thread) { pass(teams[thread], image); });
  }
  if (apart < call.batch) {
    const Team all(call, context.memory, threads);
    for (int64_t image = apart; image < call.batch; ++image) pass(all, image);
  }
}

}  // namespace mlic::cpu
