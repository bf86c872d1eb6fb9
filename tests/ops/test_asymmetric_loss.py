import math

import pytest
import torch
import torch.nn.functional as F

import mlic_fast as mf
from tests.ops.common import assert_matches, cases, results, wide

OPTIONS = {
    "default": {},
    "cross_entropy": {"gamma_neg": 0, "clip": 0},
    "fractional": {"gamma_pos": 0.5, "gamma_neg": 2.5, "clip": 0.2},
    "detached": {"gamma_pos": 1, "detach_focus": True},
    "focal": {"gamma_pos": 2, "gamma_neg": 2, "clip": 0},
    "roots": {"gamma_pos": 0.5, "gamma_neg": 0.5, "clip": 0},
    "clip_only": {"gamma_neg": 0, "clip": 0.1},
    "whole": {"gamma_pos": 6, "gamma_neg": 8},
    "steep": {"gamma_pos": 3, "gamma_neg": 20, "clip": 0.01},
}
EVERY_OPTION = [
    pytest.param(options, id=name, marks=[wide] if i > 2 else [])
    for i, (name, options) in enumerate(OPTIONS.items())
]


def make_targets(shape, soft=False):
    targets = (torch.rand(shape) < 0.3).float()
    if soft:
        targets = torch.where(torch.rand(shape) < 0.5, torch.rand(shape), targets)
    return torch.where(torch.rand(shape) < 0.1, mf.UNKNOWN, targets)


def check(logits, targets, **options):
    assert_matches(lambda ops, x: ops.asymmetric_loss(x, targets, **options), [logits])


@pytest.mark.parametrize(
    ("shape", "dtype"),
    cases((7, 83), (1,), (2, 3, 17), more=[(32, 80), (5, 1), (1, 1025), (33, 2051), (4099, 3)]),
)
@pytest.mark.parametrize("weighted", [False, pytest.param(True, marks=wide)])
def test_sizes(backend, shape, dtype, weighted):
    weight = backend(torch.rand(shape[-1]) + 0.1) if weighted else None
    check(backend(3 * torch.randn(shape).to(dtype)), backend(make_targets(shape)), weight=weight)


@pytest.mark.parametrize("options", EVERY_OPTION)
@pytest.mark.parametrize("soft", [False, True])
@pytest.mark.parametrize(
    "reduction", ["none", "mean", *(pytest.param(r, marks=wide) for r in ("sum", "batchmean"))]
)
def test_options(backend, options, soft, reduction):
    logits, targets = backend(4 * torch.randn(6, 45)), backend(make_targets((6, 45), soft))
    check(logits, targets, weight=backend(torch.rand(45)), reduction=reduction, **options)


@pytest.mark.parametrize("soft", [False, True])
@pytest.mark.parametrize("reduction", ["none", "mean"])
def test_pos_weight_is_that_of_torchs_cross_entropy(backend, soft, reduction):
    logits, targets = backend(4 * torch.randn(6, 45)), backend(make_targets((6, 45), soft).abs())
    weight, pos_weight = backend(torch.rand(45)), backend(9 * torch.rand(45))
    options = {"pos_weight": pos_weight, "reduction": reduction}
    targets = targets.clamp(max=1)
    check(logits, targets, **options)
    ours = mf.ops.asymmetric_loss(logits, targets, gamma_neg=0, clip=0, weight=weight, **options)
    theirs = F.binary_cross_entropy_with_logits(logits, targets, weight, **options)
    torch.testing.assert_close(ours, theirs)


def test_a_pos_weight_of_zero_silences_even_an_infinite_cost(backend):
    logits, targets = backend(torch.tensor([-math.inf, 0])), backend(torch.ones(2))
    loss = mf.ops.asymmetric_loss(logits, targets, pos_weight=backend(torch.tensor([0, 3])))
    assert loss.item() == pytest.approx(3 * math.log(2))
    with pytest.raises(ValueError, match="pos_weight must not be negative"):
        mf.AsymmetricLoss(pos_weight=-torch.ones(2))


@pytest.mark.parametrize("negatives", [5.0, 0.0])
def test_the_usual_pos_weight_of_a_label_without_positives_is_refused(negatives):
    factors = torch.tensor([3.0, negatives]) / torch.tensor([1.0, 0.0])
    with pytest.raises(ValueError, match="pos_weight must be finite"):
        mf.ops.asymmetric_loss(torch.zeros(2), torch.zeros(2), pos_weight=factors)


@wide
@pytest.mark.parametrize("options", EVERY_OPTION)
@pytest.mark.parametrize("reduction", ["none", "mean"])
def test_targets_that_are_nearly_all_negative(backend, options, reduction):
    logits, targets = 4 * torch.randn(3, 1501), torch.zeros(3, 1501)
    targets.view(-1)[[0, 300, 700, 1100, -1]] = torch.tensor([1, mf.UNKNOWN, 0.5, 1, 1])
    logits.view(-1)[[600, 1400]] = torch.tensor([200.0, -200.0])
    targets[2, :200] = 1
    weights = {name: backend(torch.rand(1501)) for name in ("weight", "pos_weight")}
    check(backend(logits), backend(targets), reduction=reduction, **weights, **options)


@wide
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("reduction", ["none", "mean", "sum"])
def test_half_precision_with_targets_of_the_same_dtype(backend, dtype, reduction):
    logits, targets = torch.randn(6, 45), make_targets((6, 45), soft=True)
    check(backend(logits.to(dtype)), backend(targets.to(dtype)), reduction=reduction)


@pytest.mark.parametrize(
    "dtype", ["int64", "int32", "int16", "int8", "uint8", "bool", "float64", "float16"]
)
def test_target_dtypes(backend, dtype):
    targets = make_targets((5, 37))
    if dtype in ("uint8", "bool"):
        targets = targets.clamp(min=0)
    check(backend(torch.randn(5, 37)), backend(targets.to(getattr(torch, dtype))), reduction="mean")


@pytest.mark.parametrize("options", EVERY_OPTION)
@pytest.mark.parametrize("target", [0.0, 1.0, 0.25])
def test_each_element_is_accurate_out_to_infinity(backend, options, target):
    size = torch.cat([torch.arange(0.01, 40, 0.37), torch.tensor([70, 90, 200, 1e4, 1e30, 3e38])])
    size = torch.cat([size, torch.tensor([0, math.inf])])
    logits = backend(torch.stack([size, -size]))
    targets, ones = torch.full_like(logits, target), torch.ones_like(logits)

    def run(ops, x):
        return results(
            lambda x: ops.asymmetric_loss(x, targets, reduction="none", **options), [x], ones
        )

    got, want = run(mf.ops, logits), run(mf.reference, logits.double())
    assert got[0][:, :-1].isfinite().all() and got[1].isfinite().all()
    torch.testing.assert_close(got[0], want[0].float(), rtol=3e-5, atol=1e-9)
    finite = logits.isfinite()  # the reference's gradient is not defined at infinity
    atol = 1e-7 if target == 0.25 else 1e-9  # a soft target's two terms cancel
    torch.testing.assert_close(got[1][finite], want[1][finite].float(), rtol=3e-5, atol=atol)
    torch.testing.assert_close(got[1][:, -1], got[1][:, -3])  # the limit: as at 3e38


@pytest.mark.parametrize(
    ("detach", "expected"), [(False, [-0.42329, 0.07312]), (True, [-0.25, 0.01864])]
)
def test_worked_example(backend, detach, expected):
    logits = backend(torch.zeros(1, 2)).requires_grad_()
    targets = backend(torch.tensor([[1, 0]]))
    loss = mf.ops.asymmetric_loss(logits, targets, gamma_pos=1, detach_focus=detach)
    loss.backward()
    assert loss.item() == pytest.approx(0.37109, abs=1e-5)
    assert logits.grad[0].tolist() == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize("reduction", ["none", "sum", "mean", "batchmean"])
def test_unknown_hides_any_logit(backend, reduction):
    logits = backend(torch.tensor([[math.nan, math.inf, -math.inf, 1.0]]))
    targets = backend(torch.full((1, 4), mf.UNKNOWN))
    loss, grad = results(
        lambda x: mf.ops.asymmetric_loss(x, targets, reduction=reduction), [logits]
    )
    assert (loss == 0).all() and (grad == 0).all()


@pytest.mark.parametrize("options", EVERY_OPTION)
def test_nan_logit_gives_nan_there_alone(backend, options):
    logits = backend(torch.tensor([math.nan, math.nan, 0.5]))
    targets = backend(torch.tensor([0, 1, 1]))
    loss = mf.ops.asymmetric_loss(logits, targets, reduction="none", **options)
    assert loss.isnan().tolist() == [True, True, False]


@pytest.mark.parametrize(
    "bad",
    [
        torch.tensor(-1),
        torch.tensor(1.5),
        torch.tensor(math.nan),
        torch.tensor(2**32),
        torch.tensor(156, dtype=torch.uint8),
        torch.tensor(1 + 1e-6, dtype=torch.float64),
    ],
    ids=str,
)
def test_invalid_target(backend, bad):
    targets = torch.zeros(3, 50, dtype=bad.dtype)
    targets[2, 49] = bad
    if backend.name == "cpu":
        with pytest.raises(ValueError, match="targets must be in"):
            mf.ops.asymmetric_loss(torch.zeros(3, 50), targets)
    else:
        assert mf.ops.asymmetric_loss(backend(torch.zeros(3, 50)), backend(targets)).isnan()


def test_float16_keeps_small_gradients_under_a_loss_scale(backend):
    logits, targets = backend(torch.full((64, 8), -2.0).half()), backend(torch.zeros(64, 8))
    assert_matches(
        lambda ops, x: ops.asymmetric_loss(x, targets, reduction="mean"),
        [logits],
        torch.tensor(2.0**24),
    )


@pytest.mark.parametrize("shape", [(0, 5), (5, 0)])
def test_empty(backend, shape):
    check(backend(torch.zeros(shape)), backend(torch.zeros(shape)), reduction="mean")


@pytest.mark.parametrize(
    ("change", "error", "name"),
    [
        ({"logits": torch.zeros(2, 3, dtype=torch.int64)}, TypeError, "logits"),
        ({"logits": torch.tensor(0.0)}, ValueError, "logits"),
        ({"targets": torch.zeros(3)}, ValueError, "targets"),
        ({"targets": [[0] * 3] * 2}, TypeError, "targets"),
        ({"targets": torch.zeros(2, 3, device="meta")}, ValueError, "targets"),
        ({"targets": torch.zeros(2, 3, requires_grad=True)}, ValueError, "targets"),
        ({"weight": torch.ones(2)}, ValueError, "weight"),
        ({"weight": torch.ones(3, requires_grad=True)}, ValueError, "weight"),
        ({"gamma_pos": -1}, ValueError, "gamma_pos"),
        ({"gamma_neg": math.nan}, ValueError, "gamma_neg"),
        ({"clip": 1.0}, ValueError, "clip"),
        ({"reduction": "average"}, ValueError, "reduction"),
    ],
)
def test_bad_arguments(change, error, name):
    with pytest.raises(error, match=name):
        mf.ops.asymmetric_loss(
            **{"logits": torch.zeros(2, 3), "targets": torch.zeros(2, 3)} | change
        )
