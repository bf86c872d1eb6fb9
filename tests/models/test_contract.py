"""What every model must do."""

import json

import pytest
import safetensors.torch
import torch
from torch.testing import assert_close

import mlic_fast as mf
from mlic_fast.models import restore_model
from tests.marks import slow_except
from tests.models.common import (
    LABELS,
    MODELS,
    TARGETS,
    assert_same_gradients,
    gradients,
    make_images,
    perturbed,
    small_model,
)

ABLATIONS = [
    ("linear", {"pooling": "max"}),
    ("linear", {"pooling": "regions"}),
    ("ml_gcn", {"pooling": "regions"}),
    ("ml_m_gat", {"pooling": "regions"}),
    ("linear", {"pooling": "peaks", "standardize": True, "grid": 2}),
    ("ml_gcn", {"pooling": "peaks"}),
    ("ml_gcn", {"standardize": True}),
    ("ml_gcn", {"pooling": "peaks", "standardize": True, "residual": True}),
    ("ml_gcn", {"pooling": "regions", "standardize": True, "residual": True}),
    ("ml_m_gat", {"pooling": "peaks", "standardize": True}),
    ("dfa", {"shortcut": True, "pooling": "peaks"}),
    ("sk_fusion", {"shortcut": True, "pooling": "peaks"}),
    ("ml_gcn", {"pooling": "max", "scheme": "paper", "tau": 0.3, "p": 0.5}),
    ("ml_gcn", {"hidden": [], "one_hot": True}),
    ("ml_gcn", {"hidden": [24, 8, 16], "scheme": "binary"}),
    ("ml_gcn", {"embeddings": torch.linspace(-1, 1, 35).view(5, 7)}),
    ("ml_m_gat", {"residual": False}),
    ("ml_m_gat", {"edge_prior": True, "pooling": "max", "hidden": None, "one_hot": True}),
    ("dfa", {"dim": None, "stage": -2, "image_layers": 0, "joint_layers": 1}),
    ("dfa", {"dim": 18, "heads": 3}),
    ("mlcnn_if", {"interactions": False, "blocks": 1}),
    ("mlcnn_if", {"blocks": 5, "normalize": True}),
    ("dfa", {"shortcut": True}),
    ("csra", {"heads": 4, "lam": 0.5, "affine": True}),
    ("ml_decoder", {"queries": 100, "heads": 8}),
    ("ml_decoder", {"standardize": True}),
    ("neighbours", {"neighbours": 1, "embeddings": torch.eye(5)[[0, 0, 1, 1, 2]], "p": 0.01}),
    ("neighbours", {"neighbours": 9, "pooling": "peaks", "standardize": True}),
    ("neighbours", {"_heads": 8}),
    ("neighbours", {"neighbours": 3, "_heads": 7, "pooling": "peaks", "standardize": True}),
    ("linear", {"backbone": "test_vit", "pooling": "peaks", "class_token": 0.5}),
    ("sk_fusion", {"hidden": []}),
    ("sk_fusion", {"shortcut": True}),
]
every_model = pytest.mark.parametrize("name", MODELS)
every_form = pytest.mark.parametrize(
    ("name", "options"),
    [(name, {}) for name in MODELS] + ABLATIONS,
    ids=lambda value: value if isinstance(value, str) else "+".join(value),
)


def test_the_sweep_covers_every_model():
    assert mf.list_models() == MODELS


@every_form
def test_logits_and_gradients_equal_the_twins(name, options):
    model = perturbed(small_model(name, **options)).eval()
    twin, images = mf.reference.twin(model).double(), make_images(name)
    logits, found = gradients(model, images)
    expected_logits, expected = gradients(twin, images.double())
    assert logits.shape == (2, len(LABELS))
    assert_close(logits.double(), expected_logits, rtol=1e-4, atol=1e-5)
    assert_same_gradients(found, expected, 1e-3)


@every_model
def test_float64_equals_the_twin_to_its_precision(name):
    model = perturbed(small_model(name)).eval().double()
    images = make_images(name, 1).double()
    assert_close(model(images), mf.reference.twin(model)(images), rtol=1e-11, atol=1e-12)


@every_form
def test_every_parameter_gets_a_gradient_from_a_batch_of_one(name, options):
    model = perturbed(small_model(name, **options))
    mf.AsymmetricLoss(clip=0.0)(model(make_images(name, 1)), TARGETS[:1]).backward()
    assert [key for key, p in model.named_parameters() if p.grad is None or not p.grad.any()] == []


@every_model
def test_the_twin_has_its_own_weights_and_calls_no_op(name):
    model = small_model(name).eval()
    twin = mf.reference.twin(model)
    assert not twin.training
    assert list(twin.state_dict()) == list(model.state_dict())
    assert {p.data_ptr() for p in twin.parameters()}.isdisjoint(
        p.data_ptr() for p in model.parameters()
    )
    called = []
    for layer in twin.modules():
        layer.register_forward_hook(lambda layer, *_: called.append(type(layer).__module__))
    twin(make_images(name))
    assert not [home for home in called if home.startswith(("mlic_fast.nn", "mlic_fast.models"))]


@every_model
@pytest.mark.parametrize(
    "dtype", [torch.bfloat16, pytest.param(torch.float16, marks=pytest.mark.slow)]
)
def test_autocast(name, dtype):
    model, images = perturbed(small_model(name)).eval(), make_images(name)
    expected = model(images)
    with torch.autocast("cpu", dtype):
        logits, found = gradients(model, images)
    assert (logits - expected).abs().max() < 0.05 * expected.abs().max()
    assert all(g.dtype == torch.float32 and g.isfinite().all() for g in found.values())


@pytest.mark.parametrize("name", slow_except(MODELS, "ml_m_gat", "mlcnn_if"))
@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_compiles_as_one_graph(name, backend):
    torch.compiler.reset()
    model, images = perturbed(small_model(name)).eval(), make_images(name)
    expected_logits, expected = gradients(model, images)
    model.compile(fullgraph=True, backend=backend)
    logits, found = gradients(model, images)
    assert_close(logits, expected_logits, rtol=1e-4, atol=1e-5)
    assert_same_gradients(found, expected, 1e-3)


def test_pooling_by_regions_compiles_as_one_graph():
    torch.compiler.reset()
    head, features = small_model("linear", pooling="regions").head, torch.randn(2, 96, 7, 5)
    assert_close(torch.compile(head, fullgraph=True, backend="aot_eager")(features), head(features))


@pytest.mark.slow
@every_model
def test_compiles_in_training_and_for_a_second_shape(name):
    torch.compiler.reset()
    model = small_model(name)
    model.compile(fullgraph=True, backend="aot_eager")
    for images in (make_images(name, 2), make_images(name, 7).mT):
        logits, found = gradients(model, images)
        assert logits.shape == (len(images), len(LABELS))
        assert all(gradient.isfinite().all() for gradient in found.values())


@every_form
def test_config_and_weights_restore_the_model(name, options):
    model, images = perturbed(small_model(name, **options)).eval(), make_images(name, 1)
    config = json.loads(json.dumps(model.config))
    state = safetensors.torch.load(safetensors.torch.save(model.state_dict()))
    seed = torch.get_rng_state()
    restored = restore_model(config, state)
    assert torch.equal(seed, torch.get_rng_state())
    assert (restored.config, restored.labels) == (model.config, LABELS)
    assert torch.equal(restored(images), model(images))


@every_model
def test_a_state_dict_brings_its_graph_and_vectors(name):
    model = small_model(name, embeddings=torch.randn(5, 6)).eval()
    other = small_model(name, targets=TARGETS.flip(1), embeddings=torch.ones(5, 6), seed=1).eval()
    twin, images = mf.reference.twin(other), make_images(name, 1)
    for receiver in (other, twin):
        receiver.load_state_dict(model.state_dict())
        assert_close(receiver(images), model(images))


@every_form
def test_the_shortcuts_give_the_models_logits(name, options):
    model, images = perturbed(small_model(name, **options)).eval(), make_images(name)
    expected, cached = model(images), model.frozen_features(images)
    assert_close(model.forward_head(model.forward_features(images)), expected)
    assert_close(model.for_inference()(images), expected)
    assert_close(model.forward_head(cached), expected)
    assert_close(model.head.fold()(cached[1:]), expected[1:])


def test_sk_fusion_looks_up_the_sides_of_its_cached_features():
    model, wide = small_model("sk_fusion").eval(), make_images("sk_fusion")
    cached = [model.frozen_features(images) for images in (wide, wide.mT)]
    for images, features in zip((wide, wide.mT), cached, strict=True):
        assert_close(model.forward_head(features), model(images))
        assert_close(small_model("sk_fusion").eval().forward_head(features), model(images))
    # A meta tensor has no values, so any attempt to read one raises.
    assert model.to("meta").forward_head(cached[0].to("meta")).shape == (2, len(LABELS))


@every_model
def test_a_folded_head_follows_further_training(name):
    model, images = small_model(name), make_images(name)
    early = model.for_inference()
    before = early(images)
    assert model.training and all(p.requires_grad for p in model.parameters())

    optimizer = torch.optim.Adam(model.head.parameters(), lr=0.01)
    mf.AsymmetricLoss()(model(images), TARGETS[:2]).backward()
    optimizer.step()
    with torch.autocast("cpu", torch.bfloat16):  # must not round the folded weights
        late = model.for_inference()
    assert_close(late(images), mf.reference.twin(model).eval()(images), rtol=1e-4, atol=1e-5)
    assert not torch.allclose(late(images), before, atol=1e-3)
    assert torch.equal(early(images), before)


@pytest.mark.parametrize("name", ["linear", "ml_gcn", "ml_m_gat", "neighbours"])
def test_these_heads_fold_into_their_classifiers(name):
    model = perturbed(small_model(name))
    head = model.for_inference().head
    assert {key for key, _ in head.named_parameters()} <= {"wrapped.weight", "wrapped.bias"}
    assert_close(head.wrapped.weight, model.classifiers())
    assert model.head.signature == "avg" != small_model(name, pooling="max").head.signature


@every_model
def test_only_they_are_a_matrix_and_no_head_has_a_forward_hook(name):
    head = small_model(name).head
    assert head.is_matrix == (name in ("linear", "ml_gcn", "ml_m_gat", "neighbours"))
    assert not any(part._forward_hooks or part._forward_pre_hooks for part in head.modules())


@every_model
def test_what_the_report_reads(name):
    model = small_model(name).eval()
    vectors = model.embed(make_images(name, 3))
    assert vectors.ndim == 2 and len(vectors) == 3
    assert len(model.classifiers()) == len(LABELS) and not model.classifiers().requires_grad
    assert (model.label_graph is not None) == model.uses_graph
    assert model.data_config.keys() == {"mean", "std", "interpolation", "image_size"}
    model.check_image_size(model.data_config["image_size"])


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
@every_model
def test_a_gpu_gives_the_cpus_logits(name):
    model, images = perturbed(small_model(name)).eval(), make_images(name)
    expected = model(images)
    assert_close(model.cuda()(images.cuda()).cpu(), expected, rtol=1e-2, atol=1e-2)  # TF32
