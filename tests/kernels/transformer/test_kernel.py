"""The fused transformer's kernel against its reference, in every variant that runs here."""

import random

import pytest
import torch
import torch.nn.functional as F

from mlic_fast.kernels import BACKENDS
from mlic_fast.kernels import transformer as kernel
from mlic_fast.reference import transformer as reference
from tests.kernels.transformer.common import case, errors

VARIANTS = BACKENDS["cpu"].module.transformer_variants()


@pytest.fixture(params=VARIANTS)
def variant(request, monkeypatch):
    monkeypatch.setattr(kernel, "variant", lambda: request.param)


@pytest.mark.parametrize(
    "shape",
    [
        {},
        {"sides": (1, 1), "prefix": 0},
        {"sides": (29, 31), "patch": 14, "prefix": 5, "width": 24, "heads": 1},
        {"sides": (16, 68), "ends_in_norm": False},
    ],
)
def test_the_embedding(variant, shape):
    given = case(blocks=0, **shape)
    assert errors(given.fused(), given.expected()).max() < 4e-4


@pytest.mark.parametrize("wide", [False, True])
@pytest.mark.parametrize(("width", "hidden"), [(8, 8), (40, 72), (64, 1048), (528, 40)])
def test_the_mlp(variant, width, hidden, wide):
    """The kernel's GELU differs a little, so a few of its values round the other way."""
    given = case(width, width // 8, hidden, wide=wide, silent=[1])
    found = errors(given.fused(), given.expected())
    assert found.median() < 1e-3 and found.max() < 6e-3


@pytest.mark.parametrize("sharpness", [0.0, 1.0, 8.0])
@pytest.mark.parametrize(
    ("sides", "head"), [((4, 4), 8), ((4, 28), 24), ((32, 48), 64), ((68, 68), 128)]
)
def test_attention(variant, sides, head, sharpness):
    given = case(2 * head, sides=sides, wide=True, silent=[3], sharpness=sharpness, batch=1)
    assert errors(given.fused(), given.expected()).max() < 1e-3 * (1 + sharpness)


def test_attention_that_overflows_an_exponential_picks_the_best_key(variant):
    given = case(sides=(48, 48), wide=True, silent=[3], sharpness=1e4)
    found = errors(given.fused(), given.expected())
    assert found.isfinite().all() and found.median() < 1e-3


@pytest.mark.parametrize("wide", [False, True])
def test_the_largest_integers_do_not_saturate_or_overflow(variant, wide):
    """Every input of the first MLP product is at its top, and so is every weight."""
    given = case(512, 4, 8, sides=(4, 8), silent=[1], ends_in_norm=False)
    signs = torch.tensor([1.0, -1.0]).repeat(4)[:, None]
    given.layers[4] = reference.Norm(torch.zeros(512), torch.ones(512))
    given.layers[5] = reference.rounded(signs.expand(8, 512) / 256, torch.zeros(8), wide=wide)
    assert errors(given.fused(), given.expected()).max() < 2e-3


def test_neighbouring_bytes_fit_a_short_and_lose_under_half_a_bit():
    weight = torch.randn(500, 384, generator=torch.Generator().manual_seed(0))
    layer = reference.rounded(weight, weight[:, 0], wide=False)
    (whole,) = layer.whole
    assert (whole[:, ::2].int() + whole[:, 1::2]).abs().max() <= 128
    assert (layer.steps[0] / (weight.abs().amax(1) / 127)).mean() < 2**0.5


@pytest.mark.parametrize(("wide", "limit"), [(False, 0.02), (True, 0.002)])
def test_the_reference_is_a_linear_layer(wide, limit):
    x, weight, bias = torch.randn(1, 9, 600) + 1, torch.randn(16, 600), torch.randn(16)
    found = reference.product(x, reference.rounded(weight, bias, wide=wide))
    assert errors(found, F.linear(x, weight, bias)).max() < limit


@pytest.mark.parametrize("seed", range(12))
def test_any_network_at_any_batch_and_thread_count(variant, seed):
    draw = random.Random(seed)
    heads, wide = draw.randint(1, 3), seed % 3 == 0
    given = case(
        width=8 * heads * draw.randint(2, 5),
        heads=heads,
        hidden=8 * draw.randint(1, 80),
        blocks=draw.randint(1, 3),
        sides=(draw.randint(1, 50), draw.randint(1, 50)),
        patch=draw.randint(3, 9),
        prefix=draw.randint(0, 5),
        batch=draw.randint(1, 5),
        wide=wide,
        seed=seed,
    )
    found = given.fused()
    assert errors(found, given.expected()).max() < (0.005 if wide else 0.04)
    for threads in (2, 3, 7):
        assert given.fused(threads).equal(found)
    assert given.fused(2, given.images[-1:]).equal(found[-1:])


def test_every_variant_with_fused_multiply_adds_gives_the_same_bits(monkeypatch):
    given, found = case(48, 2, 600, blocks=3, sides=(44, 44)), []
    for name in set(VARIANTS) - {"baseline"}:
        monkeypatch.setattr(kernel, "variant", lambda name=name: name)
        found.append(given.fused())
    if len(found) < 2:
        pytest.skip("needs a processor with two such variants")
    assert all(each.equal(found[0]) for each in found)


def test_a_blank_image_through_blank_weights_is_finite(variant):
    given = case(silent=[0, 1, 2, 3])
    given = given._replace(images=0 * given.images, start=0 * given.start)
    assert errors(given.fused(), given.expected()).max() < 1e-4


def test_the_steps_are_timed():
    given, seconds = case(), torch.zeros(len(kernel.STEPS), dtype=torch.float64)
    layers = kernel.packed(given.layers)
    found = kernel.transformer(given.images, given.start.T, layers, given.sizes, 2, seconds)
    assert found.equal(given.fused()) and (seconds > 0).all()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda c: c._replace(layers=c.layers[:-1]), "constants"),
        (lambda c: c._replace(sizes=c.sizes._replace(hidden=56)), "words"),
        (lambda c: c._replace(sizes=c.sizes._replace(blocks=2)), "wide"),
        (lambda c: c._replace(sizes=c.sizes._replace(heads=3)), "multiple of 8"),
        (lambda c: c._replace(start=c.start[:30]), "start"),
        (lambda c: c._replace(images=c.images[:, :2]), "images"),
    ],
)
def test_sizes_that_do_not_fit_never_reach_the_kernel(change, message):
    with pytest.raises(ValueError, match=message):
        change(case()).fused()
