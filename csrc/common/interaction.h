// Where each product sits among the interaction features.
#pragma once

#include "common/types.h"

namespace mlic {

MLIC_INLINE int64_t expanded_width(int64_t features) {
  return features + features * (features + 1) / 2;
}

// The products x[i] * x[j], for j from i on, start at this column.
MLIC_INLINE int64_t run_start(int64_t i, int64_t features) {
  return features + i * features - i * (i - 1) / 2;
}

}  // namespace mlic
