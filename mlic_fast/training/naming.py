"""From the labels' names to their classifiers, through SigLIP's text tower."""

import re
from collections.abc import Mapping, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from mlic_fast._progress import Track
from mlic_fast.models._siglip import text_vectors

# A text's vector says "a photo" far more than it says what of. So the mean of the labels' vectors
# is taken off. These words stand in for a few more labels, as one or two have no useful mean.
_COMMON_WORDS = """
    airport animal apple baby bag ball beach bed bench bird boat book box bread bridge building
    camera child city clock clothes cloud computer crowd cup door field fire fish flower food forest
    garden glass hand house insect kitchen lake lamp machine man mountain night office painting
    paper phone road rock room shoe sign sky snow sport street text tool toy tree vehicle wall woman
"""
_AS_MANY_LABELS = 5

# A logistic regression over all labels of some COCO pictures gave these. The cut suits one name as
# it does hundreds.
_SCALE, _CUT = 25.0, 0.28


def meanings(
    location: str, texts: Mapping[str, Sequence[str]], track: Track
) -> tuple[Tensor, Tensor]:
    """By the SigLIP at ``location``, the labels' vectors [C, D] and the common words' mean [D].

    A label's vector is the mean of those of its ``texts``.
    """
    groups = [*texts.values(), _COMMON_WORDS.split()]
    sentences = [_sentence(text) for group in groups for text in group]
    distinct = {sentence: row for row, sentence in enumerate(dict.fromkeys(sentences))}
    vectors = text_vectors(location, list(distinct), track)[[distinct[s] for s in sentences]]
    *own, common = vectors.split([len(group) for group in groups])
    return F.normalize(torch.stack([each.mean(0) for each in own])), common.mean(0)


def classifiers(labels: Tensor, common: Tensor) -> tuple[Tensor, Tensor]:
    """From `meanings` to the weights [C, D] and the biases [C] that score a picture's windows."""
    centre = (labels.sum(0) + _AS_MANY_LABELS * common) / (len(labels) + _AS_MANY_LABELS)
    return _SCALE * F.normalize(labels - centre), torch.full([len(labels)], -_SCALE * _CUT)


def _sentence(text: str) -> str:
    words = " ".join(re.sub(r"[_|/]", " ", text).lower().split())
    has_article = re.match(r"(a|an|the) ", words)
    return f"a photo of {'' if has_article else 'a '}{words.rstrip('.')}."
