// Walking the rows of a graph, and the two products that are taken over a row's neighbours.
#pragma once

#include "cpu/attention_scores.h"
#include "cpu/parallel.h"
#include "cpu/simd.h"

namespace mlic::cpu {
namespace {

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

// `count` vectors of `features`, as floats that are padded to whole vectors of the processor. That
// is the tensor itself if it has this form, or else a copy.
inline const float* padded_vectors(Array from, int64_t count, int64_t features, int threads,
                                   const Context& context) {
  const int64_t width = round_up(features, kLanes);
  if (from.dtype == DType::float32 && width == features) return from.as<float>();
  float* copy = context.memory.scratch<float>(count * width);
  parallel_items(threads, count,
                 [&](int64_t i, int) { widen(from, i * features, features, copy + i * width); });
  return copy;
}

constexpr int kMostTogether = 10;

// A sum of `width` floats for every row. `compute(pieces, count, sums, thread)` writes the sums of
// up to `together` pieces, one after the other, and `emit(sample, row, sum)` receives each row's. A
// long row's pieces go to different threads, and their sums are then added in order.
template <class Compute, class Emit>
void sum_by_row(const Csr& csr, int64_t batch, int64_t nodes, int64_t width, int64_t together,
                int threads, const Context& context, Compute&& compute, Emit&& emit) {
  const int64_t segments = batch * csr.num_segments, groups = ceil_div(nodes, together);
  const Buffers sums(context, segments, width), own(context, threads, together * width);
  parallel_items(threads, segments, [&](int64_t item, int thread) {
    const int64_t* entry = csr.segments + 2 * (item % csr.num_segments);
    const int64_t count = lesser(kSegment, csr.ptr[entry[0] + 1] - entry[1]);
    const Piece piece{item / csr.num_segments, entry[0], entry[1], count, false};
    compute(&piece, 1, sums[item], thread);
  });
  parallel_items(threads, batch * groups, [&](int64_t item, int thread) {
    const int64_t sample = item / groups, first = item % groups * together;
    Piece pieces[kMostTogether];
    int found = 0;
    for (int64_t row = first; row < lesser(nodes, first + together); ++row) {
      const int64_t begin = csr.ptr[row], count = csr.ptr[row + 1] - begin;
      if (count <= kSegment) pieces[found++] = {sample, row, begin, count, true};
    }
    if (found) compute(pieces, found, own[thread], thread);
    for (int i = 0; i < found; ++i) emit(sample, pieces[i].row, own[thread] + i * width);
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

// Calls `body(block, feature)` for even shares of `width` floats: `block` vectors, a constant.
template <class Body>
MLIC_INLINE void for_each_block(int64_t width, Body&& body) {
  constexpr int kMost = 5;
  const int64_t vectors = width / kLanes, step = ceil_div(vectors, ceil_div(vectors, kMost));
  for (int64_t done = 0; done < vectors; done += step) {
    with_constant<kMost>(lesser(step, vectors - done),
                         [&](auto block) { body(block, done * kLanes); });
  }
}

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
  constexpr int kGroup = kRegisters / 8;
  for (int64_t h = 0; h < heads; h += h + kGroup <= heads ? kGroup : 1) {
    for_each_block(from.width, [&](auto block, int64_t feature) {
      const auto run = h + kGroup > heads ? weighted_block<1, block(), false>
                       : from.head_stride ? weighted_block<kGroup, block(), false>
                                          : weighted_block<kGroup, block(), true>;
      run(from, share, share_stride, h, feature, merge_heads, out);
    });
  }
}

// What `weighted_sums` with `merge_heads` gives, for rows that have many neighbours in common.
// They take turns over a few nodes at a time, whose vectors then stay in the L1 cache.
template <int kBlock>
void shared_window_block(const Neighbours* rows, int count, int64_t nodes,
                         const float* const* shares, int64_t share_stride, int64_t heads,
                         int64_t feature, float* out) {
  constexpr int64_t kWindowFloats = 4096;
  const int64_t width = rows[0].width, head_stride = rows[0].head_stride;
  const int64_t window = greater<int64_t>(kWindowFloats / (heads * kBlock * kLanes), 1);
  int64_t done[kMostTogether] = {};
  for (int64_t start = 0; start < nodes; start += window) {
    const int64_t end = start + window;
    for (int r = 0; r < count; ++r) {
      const Neighbours& from = rows[r];
      float* to = out + r * width + feature;
      Vec even[kBlock] = {}, odd[kBlock] = {};
      int64_t k = done[r];
      for (; k < from.count && from.index[k] < end; ++k) {
        const float *vector = from.at(k, 0) + feature, *weight = shares[r] + k * share_stride;
        int64_t h = 0;
        for (; h + 2 <= heads; h += 2, vector += 2 * head_stride) {
#pragma GCC unroll 16
          for (int v = 0; v < kBlock; ++v) {
            even[v] += weight[h] * load(vector + v * kLanes);
            odd[v] += weight[h + 1] * load(vector + head_stride + v * kLanes);
          }
        }
        if (h == heads) continue;
#pragma GCC unroll 16
        for (int v = 0; v < kBlock; ++v) even[v] += weight[h] * load(vector + v * kLanes);
      }
      done[r] = k;
#pragma GCC unroll 16
      for (int v = 0; v < kBlock; ++v) {
        store(to + v * kLanes, (start ? load(to + v * kLanes) : Vec{}) + (even[v] + odd[v]));
      }
    }
  }
}

// dot[k][h] = own[h] · vector(k, h), for `own` of [heads, width]. It writes whole groups of four
// edges, so `dot` needs that many rows.
inline void dot_products(const Neighbours& from, const float* own, int64_t heads, float* dot,
                         int64_t dot_stride) {
  const int64_t width = from.width, last = from.count - 1;
  constexpr int kEdges = kRegisters / 8;
  const auto four_heads = [&](int64_t h, int64_t head_stride) __attribute__((always_inline)) {
    const float* mine = own + h * width;
    for (int64_t k = 0; k <= last; k += kEdges) {
      const float* other[kEdges];
      for (int e = 0; e < kEdges; ++e) other[e] = from.at(lesser(k + e, last), h);
      Vec total[kEdges][4] = {};
      for (int64_t f = 0; f < width; f += kLanes) {
#pragma GCC unroll 4
        for (int i = 0; i < 4; ++i) {
          const Vec value = load(mine + i * width + f);
#pragma GCC unroll 4
          for (int e = 0; e < kEdges; ++e)
            total[e][i] += value * load(other[e] + i * head_stride + f);
        }
      }
#pragma GCC unroll 4
      for (int e = 0; e < kEdges; ++e) {
        write(dot + (k + e) * dot_stride + h,
              sums(total[e][0], total[e][1], total[e][2], total[e][3]));
      }
    }
  };
  int64_t h = 0;
  for (; h + 4 <= heads; h += 4) {
    from.head_stride ? four_heads(h, from.head_stride) : four_heads(h, 0);  // 0 saves most loads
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
