"""The graph of each label's nearest others, and the model over it."""

import pytest
import torch
from torch.testing import assert_close

import mlic_fast as mf
from mlic_fast.models import neighbours
from mlic_fast.models.neighbours import Neighbours, neighbour_graph
from tests.models.common import gradients, make_images, perturbed, small_model


def pair_counts(images=300, labels=30):
    generator = torch.Generator().manual_seed(0)
    targets = torch.rand(images, labels, generator=generator) < torch.linspace(0, 0.4, labels)
    return mf.ops.cooccurrence(targets)


def plain_graph(counts, vectors, k, p):
    def nearest(weights):
        weights = weights.nan_to_num().fill_diagonal_(0)
        best = weights.argsort(dim=1, descending=True, stable=True)[:, :k]
        kept = torch.zeros_like(weights).scatter(1, best, weights.gather(1, best))
        return torch.nn.functional.normalize(kept, p=1)

    pairs = counts.to_dense().double()
    own = pairs.diagonal()
    others = nearest((pairs / own.outer(own).sqrt() * own / (own + 10)).square())
    if vectors is not None:
        unit = torch.nn.functional.normalize((vectors - vectors.mean(0)).double())
        others = torch.nn.functional.normalize(others + nearest((unit @ unit.T).relu() ** 4), p=1)
    odds = p / (1 - p) * (750 / (own + 3)).sqrt()
    return torch.nn.functional.normalize(torch.eye(len(own)) + odds[:, None] * others, p=1).float()


@pytest.mark.parametrize("at_once", [7, 1 << 21])
@pytest.mark.parametrize("k", [1, 4, 50])
@pytest.mark.parametrize("with_vectors", [False, True])
def test_the_graph_equals_its_dense_definition(monkeypatch, at_once, k, with_vectors):
    monkeypatch.setattr(neighbours, "_AT_ONCE", at_once)
    counts = pair_counts()
    vectors = torch.randn(30, 6, generator=torch.Generator().manual_seed(1))
    vectors = vectors if with_vectors else None
    for given in (counts, counts.to_dense(), counts.to_sparse_coo()):
        found = neighbour_graph(given, vectors, k, 0.2).to_dense()
        assert_close(found, plain_graph(counts, vectors, k, 0.2))


def test_a_share_of_zero_or_labels_that_never_meet_give_no_edges():
    for counts, p in ((pair_counts(), 0.0), (torch.eye(30), 0.2), (torch.zeros(30, 30), 1.0)):
        graph = neighbour_graph(counts, None, 4, p)
        assert graph.num_edges == 30 and torch.equal(graph.to_dense(), torch.eye(30))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"neighbours": 0}, "neighbours"),
        ({"p": 1.5}, "p must"),
        ({"heads": 8}, "no option 'heads'"),
        ({"hidden": 8}, "no option 'hidden'"),
        ({"cooccurrence": -torch.ones(5, 5)}, "counts"),
        ({"cooccurrence": 1 - torch.eye(5)}, "diagonal"),
    ],
)
def test_bad_options_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        mf.create_head("neighbours", 5, 8, **{"cooccurrence": torch.eye(5)} | options)


@pytest.mark.parametrize(
    ("name", "option"), [("ml_gcn", "neighbours"), ("ml_m_gat", "neighbours"), ("ml_m_gat", "p")]
)
def test_the_papers_models_point_to_it(name, option):
    with pytest.raises(ValueError, match=f"{option} is an option of the model .*neighbours"):
        mf.create_head(name, 5, 8, **{option: 1})


def test_attention_starts_as_the_convolution():
    heads = [
        mf.create_head("neighbours", 30, 16, cooccurrence=pair_counts(), neighbours=4, _heads=count)
        for count in (0, 8)
    ]
    (graph,) = (part.adjacency.graph for part in heads[0].modules() if isinstance(part, Neighbours))
    weights, x = torch.randn(30, 16), torch.randn(3, 16)
    with torch.no_grad():
        for head in heads:
            head.start_classifiers(weights)
    assert_close(heads[0](x), x @ (graph @ weights).T)
    assert_close(heads[1](x), heads[0](x))


def test_attention_passes_the_limit_of_the_papers_form_with_nothing_of_its_size():
    counts = pair_counts(20, 5000)
    with pytest.raises(ValueError, match=r"at most 4,096 labels.*neighbours"):
        mf.create_head("ml_m_gat", 5000, 16, cooccurrence=counts)
    head = mf.create_head("neighbours", 5000, 16, cooccurrence=counts, neighbours=8, _heads=8)
    head(torch.randn(2, 16)).sum().backward()
    assert head.wrapped.weight.grad.any()
    assert max(tensor.numel() for tensor in head.state_dict().values()) <= 2 * 9 * 5000


@pytest.mark.slow
def test_attention_compiles_and_runs_under_autocast():
    torch.compiler.reset()
    model, images = perturbed(small_model("neighbours", _heads=8)).eval(), make_images("neighbours")
    expected = model(images)
    with torch.autocast("cpu", torch.bfloat16):
        logits, found = gradients(model, images)
    assert (logits - expected).abs().max() < 0.05 * expected.abs().max()
    assert all(gradient.isfinite().all() for gradient in found.values())
    model.compile(fullgraph=True, backend="aot_eager")
    assert_close(model(images), expected)


def test_the_class_token_is_added_to_every_patch():
    plain, added = (small_model("linear", backbone="test_vit", class_token=s) for s in (0, 0.5))
    images = make_images("linear")
    token = plain.backbone.forward_features(images)[:, 0, :, None, None]
    assert_close(added.forward_features(images), plain.forward_features(images) + 0.5 * token)
