// Walking the rows of a graph, and the two products that attention takes over a row's neighbours.
#pragma once

#include "cpu/parallel.h"
#include "cpu/simd.h"

namespace mlic::cpu {
namespace {

// At most kSegment consecutive edges of one row, in one sample of the batch.
struct Piece {
  int64_t sample, row, begin, count;
  bool whole;
};

// A Graph is validated when it is built, but its tensors can be written to afterwards.
inline void check_bounds(const Csr& csr, int64_t nodes, int64_t edges) {
  int64_t outside = csr.ptr[0] | (csr.ptr[nodes] ^ edges) ? -1 : 0, segment = 0;
  const auto beyond = [](uint64_t value, uint64_t end) { return value | (end - 1 - value); };
  for (int64_t k = 0; k < edges; ++k) {
    outside |= beyond(csr.index[k], nodes) | beyond(csr.edge[k], edges);
  }
  for (int64_t row = 0; row < nodes && outside >= 0; ++row) {
    const int64_t begin = csr.ptr[row], end = csr.ptr[row + 1];
    if (end < begin || end > edges) {
      outside = -1;
    } else if (end - begin > kSegment) {
      for (int64_t at = begin; at < end; at += kSegment, ++segment) {
        const int64_t* entry = csr.segments + 2 * lesser(segment, csr.num_segments);
        if (segment >= csr.num_segments || entry[0] != row || entry[1] != at) outside = -1;
      }
    }
  }
  if (outside < 0 || segment != csr.num_segments) {
    throw std::invalid_argument("graph was changed after it was built: its indices are not valid");
  }
}

inline bool starts_a_row(const Csr& csr, int64_t segment) {
  return csr.ptr[csr.segments[2 * segment]] == csr.segments[2 * segment + 1];
}

// A sum of `width` floats for every row. `compute(piece, sum, thread)` writes a piece's sum, and
// `emit(sample, row, sum)` receives each row's. A long row's pieces go to different threads, and
// their sums are then added in order.
template <class Compute, class Emit>
void sum_by_row(const Csr& csr, int64_t batch, int64_t nodes, int64_t width, int threads,
                const Context& context, Compute&& compute, Emit&& emit) {
  const int64_t segments = batch * csr.num_segments;
  const Buffers sums(context, segments + threads, width);
  parallel_items(threads, segments, [&](int64_t item, int thread) {
    const int64_t* entry = csr.segments + 2 * (item % csr.num_segments);
    const int64_t count = lesser(kSegment, csr.ptr[entry[0] + 1] - entry[1]);
    compute(Piece{item / csr.num_segments, entry[0], entry[1], count, false}, sums[item], thread);
  });
  parallel_items(threads, batch * nodes, [&](int64_t item, int thread) {
    const int64_t sample = item / nodes, row = item % nodes;
    const int64_t begin = csr.ptr[row], count = csr.ptr[row + 1] - begin;
    if (count > kSegment) return;
    compute(Piece{sample, row, begin, count, true}, sums[segments + thread], thread);
    emit(sample, row, sums[segments + thread]);
  });
  parallel_items(threads, segments, [&](int64_t item, int) {
    if (!starts_a_row(csr, item % csr.num_segments)) return;
    const int64_t row = csr.segments[2 * (item % csr.num_segments)];
    float* total = sums[item];
    for (int64_t k = 1; k < ceil_div(csr.ptr[row + 1] - csr.ptr[row], kSegment); ++k) {
      for (int64_t i = 0; i < width; i += kLanes) {
        store(total + i, load(total + i) + load(sums[item + k] + i));
      }
    }
    emit(item / csr.num_segments, row, total);
  });
}

// The vectors of a piece's neighbours: that of edge k and head h is at
// `base + index[k] * node_stride + h * head_stride`, and is `width` floats, in whole vectors.
struct Neighbours {
  const float* base;
  const int64_t* index;
  int64_t count, node_stride, head_stride, width;

  MLIC_INLINE const float* at(int64_t k, int64_t head) const {
    return base + index[k] * node_stride + head * head_stride;
  }
};

// For kHeads heads from `head` on and kBlock vectors from `feature` on: the sum over edges k of
// share[k][h] * vector(k, h). kShared says that all heads have the same vector.
template <int kHeads, int kBlock, bool kShared>
void weighted_block(const Neighbours& from, const float* share, int64_t share_stride, int64_t head,
                    int64_t feature, bool merge_heads, float* out) {
  Vec total[kHeads][kBlock] = {};
  const int64_t head_stride = kShared ? 0 : from.head_stride;
  for (int64_t k = 0; k < from.count; ++k) {
    const float *vector = from.at(k, head) + feature, *weight = share + k * share_stride + head;
#pragma GCC unroll 4
    for (int h = 0; h < kHeads; ++h) {
#pragma GCC unroll 16
      for (int v = 0; v < kBlock; ++v) {
        total[h][v] += weight[h] * load(vector + h * head_stride + v * kLanes);
      }
    }
  }
#pragma GCC unroll 16
  for (int v = 0; v < kBlock; ++v) {
    float* to = out + feature + v * kLanes;
    Vec merged = merge_heads && head > 0 ? load(to) : Vec{};
#pragma GCC unroll 4
    for (int h = 0; h < kHeads; ++h) {
      if (!merge_heads) store(to + (head + h) * from.width, total[h][v]);
      merged += total[h][v];
    }
    if (merge_heads) store(to, merged);
  }
}

// out[h] = the sum over edges k of share[k][h] * vector(k, h), or with `merge_heads` the sum of
// those. Several heads go at once, so that narrow features too keep the multipliers busy.
inline void weighted_sums(const Neighbours& from, const float* share, int64_t share_stride,
                          int64_t heads, bool merge_heads, float* out) {
  constexpr int kGroup = kRegisters / 8, kMost = 5;
  const int64_t vectors = from.width / kLanes, step = ceil_div(vectors, ceil_div(vectors, kMost));
  for (int64_t h = 0; h < heads; h += h + kGroup <= heads ? kGroup : 1) {
    for (int64_t done = 0; done < vectors; done += step) {
      with_constant<kMost>(lesser(step, vectors - done), [&](auto block) {
        const auto run = h + kGroup > heads ? weighted_block<1, block(), false>
                         : from.head_stride ? weighted_block<kGroup, block(), false>
                                            : weighted_block<kGroup, block(), true>;
        run(from, share, share_stride, h, done * kLanes, merge_heads, out);
      });
    }
  }
}

// dot[k][h] = own[h] · vector(k, h), for `own` of [heads, width]. It writes whole groups of four
// edges, so `dot` needs that many rows.
inline void dot_products(const Neighbours& from, const float* own, int64_t heads, float* dot,
                         int64_t dot_stride) {
  const int64_t width = from.width, last = from.count - 1;
  const auto four_heads = [&](int64_t h, int64_t head_stride) __attribute__((always_inline)) {
    for (int64_t k = 0; k <= last; k += 2) {
      const float *a = from.at(k, h), *b = from.at(lesser(k + 1, last), h), *mine = own + h * width;
      Vec with_a[4] = {}, with_b[4] = {};
      for (int64_t f = 0; f < width; f += kLanes) {
#pragma GCC unroll 4
        for (int i = 0; i < 4; ++i) {
          const Vec value = load(mine + i * width + f);
          with_a[i] += value * load(a + i * head_stride + f);
          with_b[i] += value * load(b + i * head_stride + f);
        }
      }
      float* to = dot + k * dot_stride + h;
      write(to, sums(with_a[0], with_a[1], with_a[2], with_a[3]));
      write(to + dot_stride, sums(with_b[0], with_b[1], with_b[2], with_b[3]));
    }
  };
  int64_t h = 0;
  for (; h + 4 <= heads; h += 4) {
    from.head_stride ? four_heads(h, from.head_stride) : four_heads(h, 0);  // 0 saves six loads
  }
  for (; h < heads; ++h) {
    for (int64_t k = 0; k <= last; k += 4) {
      const float* other[4];
      for (int i = 0; i < 4; ++i) other[i] = from.at(lesser(k + i, last), h);
      Vec total[4] = {};
      for (int64_t f = 0; f < width; f += kLanes) {
        const Vec value = load(own + h * width + f);
#pragma GCC unroll 4
        for (int i = 0; i < 4; ++i) total[i] += value * load(other[i] + f);
      }
      const Quad four = sums(total[0], total[1], total[2], total[3]);
      for (int i = 0; i < 4; ++i) dot[(k + i) * dot_stride + h] = four[i];
    }
  }
}

}  // namespace
}  // namespace mlic::cpu
