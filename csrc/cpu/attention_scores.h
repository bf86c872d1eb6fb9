// The steps of attention that touch no features. Their vectors hold an edge's heads, so a few heads
// go to a variant with narrower vectors than the products use.
#pragma once

#include "cpu/kernels.h"

namespace mlic::cpu {

// At most kSegment consecutive edges of one row, in one sample of the batch.
struct Piece {
  int64_t sample, row, begin, count;
  bool whole;
};

MLIC_INLINE bool starts_a_row(const Csr& csr, int64_t segment) {
  return csr.ptr[csr.segments[2 * segment]] == csr.segments[2 * segment + 1];
}

// `shares` and `dots` are [edges of the piece, stride], with the heads padded to whole vectors.
// `pulls` is [batch, edges, heads].
template <Variant>
struct AttentionScores {
  // The pieces of a long row need its statistics before they start.
  static void long_row_statistics(const AttentionForward& call, int threads);

  // The shares of a piece of a row, after dropout. A whole row also records its statistics.
  static void row_shares(const AttentionForward& call, const Piece& piece, float* shares,
                         int64_t stride);

  // The same for a piece of a column, and its pulls: share * dot, where dot is d loss / d share.
  static void column_shares(const AttentionBackward& call, const Piece& piece, const float* dots,
                            float* shares, int64_t stride, float* pulls);

  // The gradients of both scores and of the bias. It overwrites `pulls`.
  static void gradients(const AttentionBackward& call, float* pulls, int threads);
};

}  // namespace mlic::cpu
