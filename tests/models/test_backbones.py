"""timm's families differ in layout, in tokens and in the layers that follow their pooling."""

import pytest
import torch

from tests.models.common import small_model

QUICK = ["test_vit", "test_convnext", "mobilenetv3_small_050"]
SLOW = [
    "vgg11",
    "efficientnet_b0",
    "swin_tiny_patch4_window7_224",
    "deit_tiny_distilled_patch16_224",
]


@pytest.mark.parametrize("name", ["linear", "sk_fusion"])
@pytest.mark.parametrize(
    "backbone", QUICK + [pytest.param(b, marks=pytest.mark.slow) for b in SLOW]
)
def test_a_family_takes_any_size_and_has_no_idle_parameter(name, backbone):
    model = small_model(name, backbone=backbone)
    logits = model(torch.randn(2, 3, 130, 170))
    assert logits.shape == (2, 5)
    logits.sum().backward()
    assert [key for key, parameter in model.named_parameters() if parameter.grad is None] == []


def test_a_network_of_one_image_size_says_so():
    model = small_model("linear", backbone="mixer_s32_224")
    model.check_image_size(224)
    with pytest.raises(ValueError, match=r"cannot take image size 96 \(224 works\)"):
        model.check_image_size(96)


def test_probing_the_backbone_leaves_its_statistics_alone():
    model = small_model("sk_fusion")
    model.check_image_size(128)
    assert all(layer.training for layer in model.modules())
    assert model.backbone.bn1.num_batches_tracked == 0
