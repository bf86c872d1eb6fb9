"""Cuts for a high F1 from few held-out scores, which no single image decides."""

import numpy as np
from scipy.special import expit

from mlic_fast.metrics.calibration import PLACES, Bins, Calibration

# These were chosen on VOC 2007 val and Flickr8k val, with 100 and 300 training images.
_TRUST = 0.75  # the weight of an image's calibrated probability; its label has the rest
_BLUR = 1.0  # in bins
_TIE = 1e-3

# [bin, cut]: how far an image in that bin counts as predicted.
_PREDICTED = expit((PLACES[:, None] - PLACES) / _BLUR)


def f1_cuts(bins: Bins, calibration: Calibration, unknown: np.ndarray | float = 0) -> np.ndarray:
    """[C] logits, before calibration, at which each label's smoothed F1 is highest.

    ``unknown`` [C, bins] counts further images, which go by their probabilities alone.
    """
    images, chances = bins.counts.sum(0), bins.probabilities(calibration)
    positives = (_TRUST * images + unknown) * chances + (1 - _TRUST) * bins.counts[1]
    sizes = (images + unknown) @ _PREDICTED + positives.sum(1, keepdims=True)
    merits = positives @ _PREDICTED / sizes.clip(min=1e-9)
    # Of cuts that nearly tie, as in a gap between negatives and positives, the middle one is taken.
    tied = (merits >= (1 - _TIE) * merits.max(1, keepdims=True)).cumsum(1)
    return bins.centres + bins.width * PLACES[(2 * tied >= tied[:, -1:]).argmax(1)]
