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


def f1_cuts(bins: Bins, calibration: Calibration) -> np.ndarray:
    """[C] logits, before calibration, at which each label's smoothed F1 is highest."""
    images = bins.counts.sum(0)
    positives = _TRUST * images * bins.probabilities(calibration) + (1 - _TRUST) * bins.counts[1]
    sizes = images @ _PREDICTED + positives.sum(1, keepdims=True)
    return _best(bins, positives @ _PREDICTED / sizes.clip(min=1e-9))


def cuts_by_positives(bins: Bins) -> np.ndarray:
    """The same where a negative may be an untagged positive, so that precision is not known.

    Recall squared over the share of predicted images is proportional to precision times recall,
    whatever share of the true labels has a tag (Lee and Liu, 2003).
    """
    found, predicted = (counts @ _PREDICTED for counts in (bins.counts[1], bins.counts.sum(0)))
    return _best(bins, found**2 / predicted.clip(min=1e-9))


def _best(bins: Bins, merits: np.ndarray) -> np.ndarray:
    """Of cuts that nearly tie, as in a gap between negatives and positives, the middle one."""
    tied = (merits >= (1 - _TIE) * merits.max(1, keepdims=True)).cumsum(1)
    return bins.centres + bins.width * PLACES[(2 * tied >= tied[:, -1:]).argmax(1)]
