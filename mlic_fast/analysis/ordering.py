"""Which pictures are most worth a person's look, for one label."""

import numpy as np

SCREEN = 20

# Of a screen of new pictures, these are the likeliest positives and the closest calls, as chosen on
# VOC 2007 val. The rest are drawn by lot, as a head that learns only hard cases forgets easy ones.
_LIKELY, _CLOSE = 0.4, 0.4


def new_pictures(margins: np.ndarray, lots: np.ndarray, count: int) -> np.ndarray:
    """``count`` indices. ``margins`` are the logits less the threshold, and ``lots`` are random."""
    likely, close = round(_LIKELY * count), round(_CLOSE * count)
    chosen = np.empty(0, np.int64)
    for costs, more in (-margins, likely), (abs(margins), close), (lots, count - likely - close):
        first = lowest(costs, len(chosen) + more)
        chosen = np.append(chosen, first[~np.isin(first, chosen)][:more])
    return chosen


def lowest(costs: np.ndarray, count: int) -> np.ndarray:
    """The indices of so many of the lowest, in order, without sorting the others."""
    some = np.argpartition(costs, count)[:count] if count < len(costs) else np.arange(len(costs))
    return some[np.argsort(costs[some], kind="stable")]
