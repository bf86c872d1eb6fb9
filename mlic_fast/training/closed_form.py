"""A head's start in closed form. It serves a label with few examples better than gradient steps."""

from collections.abc import Iterable

import torch
from torch import Tensor

from mlic_fast._labels import UNKNOWN

_SPREAD = 0.6  # of each label's first logits; chosen on images held out of Flickr8k's training set
_RIDGES = [2.0**power for power in range(-6, 7)]  # times the mean variance of a feature
_WIDEST = 4096  # wider features are taken to be uncorrelated, as their covariance is too large
_AT_ONCE = 1024  # labels


def ridge_classifiers(batches: Iterable[tuple[Tensor, Tensor]], labels: int) -> Tensor:
    """Each label's ridge regression [C, D], scaled so that its scores have one spread.

    All labels share one factorisation of the features' covariance, and each adds only the sum of
    its positives' features. A label with no positives or no negatives gets zeros.

    Args:
        batches: Features [B, D] whose mean is near 0, each with its targets [B, C].
    """
    sums = None
    for x, targets in batches:
        sums = sums or _Sums(labels, x)
        sums.add(x, targets)
    assert sums is not None  # a training set has an image
    covariance, differences, shares = sums.covariance(), sums.differences(), sums.shares()
    if covariance.ndim == 1:
        variances, axes = covariance, None
    else:  # on the CPU, as not every device has float64
        variances, axes = (part.to(differences) for part in torch.linalg.eigh(covariance))
    variances, energies = variances.to(differences).clamp(min=0), differences.new_zeros(())
    for block, share in zip(differences.split(_AT_ONCE), shares.split(_AT_ONCE), strict=True):
        if axes is not None:
            block.copy_(block @ axes)
        energies = energies + (share * block).square().sum(0)
    ridge = _best_ridge(variances, energies, (shares * (1 - shares)).sum(), sums.images)
    for block in differences.split(_AT_ONCE):
        along = block / (variances + ridge)
        along *= _SPREAD * (along.square() @ variances).rsqrt()[:, None]
        along.nan_to_num_(0, 0, 0)
        block.copy_(along if axes is None else along @ axes.T)
    return differences


def _best_ridge(variances: Tensor, energies: Tensor, total: Tensor, images: int) -> Tensor:
    """By generalised cross-validation, which estimates the error on unseen images without a fit.

    Args:
        variances: [D], of the features along their principal axes.
        energies: [D], each axis's squared covariances with the targets, summed over the labels.
        total: The targets' variances, summed likewise.
    """
    ridges = variances.new_tensor(_RIDGES)[:, None] * variances.mean()
    explained = (energies * (variances + 2 * ridges) / (variances + ridges).square()).sum(1)
    freedom = 1 + (variances / (variances + ridges)).sum(1)
    errors = (total - explained) / (1 - freedom / images).square()
    # A fit that has a number for nearly every image says nothing about unseen ones.
    errors[:-1].masked_fill_(((freedom > 0.9 * images) | (errors < 0))[:-1], torch.inf)
    return ridges[errors.argmin(), 0]


class _Sums:
    """Over all images, and for each label over its positive and its unknown ones."""

    def __init__(self, labels: int, like: Tensor) -> None:
        width = like.shape[1]
        self.images, self._all = 0, like.new_zeros(width)
        self._squares = like.new_zeros((width,) * (1 if width > _WIDEST else 2))
        self._positive, self._positives = like.new_zeros(labels, width), like.new_zeros(labels, 1)
        self._unknown, self._unknowns = like.new_zeros(()), like.new_zeros(())

    def add(self, x: Tensor, targets: Tensor) -> None:
        self.images += len(x)
        self._all += x.sum(0)
        self._squares += x.square().sum(0) if self._squares.ndim == 1 else x.T @ x
        images, labels = (targets == 1).nonzero().T.to(x.device)
        for part in torch.arange(len(images), device=x.device).split(8 * _AT_ONCE):
            self._positive.index_add_(0, labels[part], x[images[part]])
        self._positives[:, 0] += torch.bincount(labels, minlength=targets.shape[1])
        if targets.min() == UNKNOWN:
            unknown = (targets == UNKNOWN).to(x)
            self._unknown = self._unknown + unknown.T @ x
            self._unknowns = self._unknowns + unknown.sum(0)[:, None]

    def covariance(self) -> Tensor:
        """[D, D], or only its diagonal, in float64 on the CPU."""
        mean, squares = (part.cpu().double() / self.images for part in (self._all, self._squares))
        return squares - (mean.square() if squares.ndim == 1 else mean.outer(mean))

    def shares(self) -> Tensor:
        """[C, 1]: each label's positives, as a share of its known images."""
        return self._positives / (self.images - self._unknowns).clamp(min=1)

    def differences(self) -> Tensor:
        """[C, D]: the mean of each label's positives less that of its known images."""
        known = self.images - self._unknowns
        differences = self._positive / self._positives - (self._all - self._unknown) / known
        return differences.masked_fill_((self._positives == 0) | (self._positives == known), 0)


def bias_shifts(logits: Tensor, wanted: Tensor) -> Tensor:
    """[C]: what to add to ``logits`` [n, C] for each label's mean probability to be as ``wanted``.

    ``wanted`` holds log-odds.
    """
    shifts = wanted - logits.mean(0)
    for _ in range(4):
        shifts += wanted - (logits + shifts).sigmoid_().mean(0).logit(1e-7)
    return shifts
