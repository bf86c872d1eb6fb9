"""Models that carry an earlier one."""

import pickle

import pytest
import torch
from torch.testing import assert_close

import mlic_fast as mf
from mlic_fast.models import Summary, create_feature_model, restore_model
from mlic_fast.models._growing import grown
from tests.models.common import LABELS, MODELS, SMALL, TARGETS, perturbed


def feature_model(name, **options):
    torch.manual_seed(0)
    widths, counts = [12] * 3 if name == "sk_fusion" else 12, mf.ops.cooccurrence(TARGETS)
    return create_feature_model(name, LABELS, widths, cooccurrence=counts, **SMALL[name] | options)


def features(name):
    maps = list(torch.randn(3, 2, 12, 4, 4, generator=torch.Generator().manual_seed(1)))
    return maps if name == "sk_fusion" else maps[0]


def with_a_label_more(model):
    """Only the new label learns."""
    count = len(model.labels)
    labels, learns = [*model.labels, f"label {count}"], torch.arange(count + 1) == count
    return grown(model, labels, learns, 32, torch.ones(count + 1, count + 1), None)


@pytest.mark.parametrize("name", MODELS)
def test_labels_stay_through_two_generations_and_a_restore(name):
    models, x = [perturbed(feature_model(name)).eval()], features(name)
    for _ in range(2):
        model = with_a_label_more(models[-1]).train()
        learned = [p for p in model.parameters() if p.requires_grad]
        model(x).sum().backward()
        torch.optim.SGD(learned, 1e-3).step()
        assert_close(model(x)[:, :-1], models[-1](x))
        models.append(model.eval())
    assert_close(model.for_inference()(x), model(x))
    assert torch.equal(pickle.loads(pickle.dumps(model))(x), model(x))
    restored = restore_model(model.config, model.state_dict())
    assert torch.equal(restored(x), model(x)) and restored.config == model.config
    assert model.head.signature == models[0].head.signature
    assert model.head.is_matrix == models[0].head.is_matrix
    with pytest.raises(ValueError, match="features must"):
        model.head(torch.ones(2, 13, 4, 4))
    with pytest.raises(ValueError, match="has no twin"):
        mf.reference.twin(model)


@pytest.mark.parametrize("name", ["ml_gcn", "csra"])
def test_a_head_that_carries_another_compiles_as_one_graph(name):
    torch.compiler.reset()
    head, x = with_a_label_more(feature_model(name)).head.eval(), features(name)
    assert_close(torch.compile(head, fullgraph=True, backend="aot_eager")(x), head(x))


def test_a_head_that_keeps_another_still_shows_its_own_attributes():
    head = with_a_label_more(feature_model("csra", lam=0.3)).head
    assert head.lam == 0.3 and not hasattr(head, "absent")


@pytest.mark.parametrize("pooling", ["avg", "regions", "peaks"])
def test_mixed_precision_does_not_round_an_anchored_heads_uncentred_features(pooling):
    old = perturbed(feature_model("linear", pooling=pooling, standardize=True))
    x = torch.randn(8, 9, 12) + 100 * torch.randn(12)
    with torch.no_grad():
        old.head.start_from(Summary.of([x], torch.ones(5), torch.full((5,), 8)))
    model = with_a_label_more(old)
    with torch.autocast("cpu", torch.bfloat16):
        rounded = model(x)
    assert_close(rounded.float(), model(x), rtol=0, atol=1e-3)
