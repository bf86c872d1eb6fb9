import copy
import pickle

import pytest
import timm
import torch
from torch import nn

import mlic_fast as mf
from mlic_fast.nn import FusedViT
from mlic_fast.nn.fused_vit import ALWAYS_WIDE, MOST_ERROR, relative_error

TINY = {"img_size": 56, "patch_size": 14, "embed_dim": 48, "depth": 3, "num_heads": 2}
FAMILIES = [
    "vit_small_patch14_dinov2",
    "vit_small_patch14_reg4_dinov2",
    "deit_tiny_patch16_224",
    "deit_tiny_distilled_patch16_224",
    "deit3_small_patch16_224",
    "vit_base_patch16_siglip_224",
]


def network(name=FAMILIES[0], **options):
    """With no tensor left at its first value, so that each must be read rightly."""
    torch.manual_seed(0)
    model = timm.create_model(name, **TINY | options).eval().requires_grad_(False)
    for key, tensor in model.state_dict().items():
        spread = tensor[0].numel() ** -0.5 if key.endswith("weight") and tensor.ndim > 1 else 0.3
        tensor.add_(spread * torch.randn_like(tensor))
    return model


def images(height=56, width=56):
    return torch.randn(3, 3, height, width, generator=torch.Generator().manual_seed(1))


@pytest.mark.parametrize("name", FAMILIES)
@pytest.mark.parametrize("sides", [(56, 56), (30, 75)])
def test_it_gives_what_forward_features_gives(name, sides):
    model, x = network(name, dynamic_img_size=True, dynamic_img_pad=True), images(*sides)
    fused, expected = FusedViT(model), model.forward_features(x)
    assert fused.wide == [*ALWAYS_WIDE] and fused(x).shape == expected.shape
    assert 1e-3 < relative_error(fused(x), expected) < 0.04
    fused._pack(model.state_dict(), [key.removesuffix(".weight") for key in model.state_dict()])
    assert relative_error(fused.forward_features(x), expected) < 0.004


@pytest.mark.parametrize(
    "options", [{"qkv_bias": False}, {"global_pool": "avg"}, {"act_layer": "gelu_tanh"}]
)
def test_options_that_it_follows(options):
    model = network("deit_tiny_patch16_224", **options)
    assert relative_error(FusedViT(model)(images()), model.forward_features(images())) < 0.04


def with_an_outlier(model, block=1):
    """One hidden unit is always huge, and the next layer makes no use of it."""
    mlp = model.blocks[block].mlp
    mlp.fc1.bias[0], mlp.fc2.weight[:, 0] = 400.0, 0.0
    model.blocks[block].ls2.gamma.fill_(1.0)
    return model


def test_it_takes_more_bits_where_it_must():
    model = with_an_outlier(network())
    fused = FusedViT(model, images())
    assert "blocks.1.mlp.fc2" in fused.wide and len(fused.wide) == 4
    assert fused.error == relative_error(fused(images()), model.forward_features(images()))
    assert fused.error <= MOST_ERROR


def test_a_network_that_even_those_do_not_suit_is_refused():
    model = with_an_outlier(network())
    model.blocks[1].mlp.fc1.bias[0] = 1e6
    with pytest.raises(ValueError, match=r"moves its tokens by \d+%"):
        FusedViT(model)


def hooked():
    (model := network()).blocks[0].register_forward_hook(lambda *_: None)
    return model


def patched():
    (model := network()).blocks[2].attn.forward = lambda x, **_: x
    return model


def broken():
    (model := network()).blocks[0].attn.proj.weight[0, 0] = torch.nan
    return model


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: timm.create_model("test_resnet"), "it is a ResNet"),
        (lambda: nn.Linear(3, 3), "it is a Linear"),
        (lambda: network(qk_norm=True), "q_norm is a LayerNorm"),
        (lambda: network(pre_norm=True), "norm_pre is a LayerNorm"),
        (lambda: network(act_layer="relu"), "act is a ReLU"),
        (lambda: network(num_heads=4), "multiple of 8"),
        (hooked, "blocks.0 has a hook"),
        (patched, "blocks.2.attn has a hook, or a method"),
        (broken, "NaN"),
    ],
)
def test_any_other_network_is_refused_by_name(build, message):
    with pytest.raises(ValueError, match=message):
        FusedViT(build())


def test_the_model_is_left_as_it_was_and_is_not_shared():
    model = network(drop_path_rate=0.5).train().bfloat16()
    before, state = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    fused = FusedViT(model)
    assert model.training and torch.get_rng_state().equal(state)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    found = fused(images())
    for tensor in model.state_dict().values():
        tensor.zero_()
    assert fused(images()).equal(found)


def test_it_fits_in_a_users_own_code():
    fused, x = FusedViT(network()), images()
    expected = fused(x)
    whole = nn.Sequential(fused, nn.Linear(48, 2))
    whole(x.clone().requires_grad_()).sum().backward()
    assert whole[1].weight.grad.any() and list(fused.parameters()) == []
    with torch.autocast("cpu"):
        assert FusedViT(network())(x).equal(expected)
    for same in (pickle.loads(pickle.dumps(fused)), copy.deepcopy(whole).half()[0]):
        assert same(x).equal(expected)
    assert fused(x.double().to(memory_format=torch.channels_last)).equal(expected)
    assert torch.compile(whole, backend="eager")(x).equal(whole(x))
    assert fused(x[:0]).shape == (0, 17, 48)


def test_the_default_dtype_changes_nothing():
    model, x = network(), images()
    expected = FusedViT(model)(x)
    torch.set_default_dtype(torch.float64)
    try:
        assert FusedViT(model)(x).equal(expected)
    finally:
        torch.set_default_dtype(torch.float32)


def test_nan_stays_in_its_own_image():
    fused, x = mf.nn.FusedViT(network()), images()
    expected, x[1, 2, 3, 4] = fused(x), torch.nan
    assert fused(x)[1].isnan().all() and fused(x)[::2].equal(expected[::2])


@pytest.mark.parametrize(
    ("options", "x", "message"),
    [
        ({}, images(70, 70), "takes images of 56 × 56, not 70 × 70"),
        ({"dynamic_img_size": True}, images(50, 56), "whole number of patches"),
        ({}, images()[0], r"must be \[B, 3, H, W\]"),
        ({}, images().byte(), "dtype"),
        ({}, images().to("meta"), "runs on the CPU"),
    ],
)
def test_wrong_images_are_refused(options, x, message):
    with pytest.raises((ValueError, TypeError), match=message):
        FusedViT(network(**options))(x)
