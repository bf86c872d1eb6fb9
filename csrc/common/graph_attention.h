// Attention's dropout mask, as keep_mask in mlic_fast/reference/graph_attention.py defines it.
// Word is uint32_t, or on the CPU a vector of them.
#pragma once

#include "common/types.h"

namespace mlic {

template <class Word>
MLIC_INLINE Word mix(Word x) {
  x = (x ^ (x >> 16)) * 0x21F0AAADu;
  x = (x ^ (x >> 15)) * 0x735A2D97u;
  return x ^ (x >> 15);
}

template <class Word>
MLIC_INLINE Word dropout_key(int64_t seed, int64_t sample, Word head) {
  return mix<Word>(mix(mix(static_cast<uint32_t>(seed)) + static_cast<uint32_t>(sample)) + head);
}

// The edge is kept when this is at least the drop threshold.
template <class Word>
MLIC_INLINE Word dropout_draw(Word key, int64_t edge) {
  return mix<Word>(key ^ mix(static_cast<uint32_t>(edge))) >> 8;
}

}  // namespace mlic
