"""What is particular to each paper, against figures and layers from outside this package."""

import math

import pytest
import timm
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close
from torch.utils.flop_counter import FlopCounterMode

import mlic_fast as mf
from mlic_fast.models._dropout import dropped
from mlic_fast.models.dfa import EncoderLayer, sine_positions
from mlic_fast.models.sk_fusion import grid_max_pool
from tests.models.common import (
    TARGETS,
    assert_same_gradients,
    gradients,
    make_images,
    perturbed,
    small_model,
)


def millions(module):
    return round(sum(parameter.numel() for parameter in module.parameters()) / 1e6, 1)


def flops(function, *arguments):
    with FlopCounterMode(display=False) as counter:
        function(*arguments)
    return counter.get_total_flops()


@pytest.mark.parametrize("batch", [1, 64])
@pytest.mark.parametrize("hidden", [[], [24], [24, 8]])
def test_ml_gcn_gives_the_twins_result_in_either_order(batch, hidden):
    model, features = small_model("ml_gcn", hidden=hidden), torch.randn(batch, 96)
    assert model.head.wrapped.images_first(batch) == (batch == 1)
    assert_close(model.forward_head(features), mf.reference.twin(model).forward_head(features))


def test_ml_gcn_needs_far_fewer_products_than_the_paper_at_many_labels():
    targets = torch.rand(50, 1000) < 0.01
    model, features = small_model("ml_gcn", 1000, targets, hidden=[64]), torch.randn(4, 96)
    paper = flops(mf.reference.twin(model).forward_head, features)
    assert flops(model.forward_head, features) < paper / 8
    assert flops(model.for_inference().forward_head, features) == 2 * 4 * 96 * 1000


def test_ml_gcn_holds_the_reweighted_graph():
    expected = mf.reference.reweight_adjacency(mf.ops.cooccurrence(TARGETS), tau=0.5, p=0.3)
    graph = small_model("ml_gcn", tau=0.5, p=0.3).label_graph
    assert_close(graph.to_dense(), expected.to_dense())


@pytest.mark.parametrize("count", [1, 20, 400])
def test_default_label_vectors_are_distinct_and_do_not_depend_on_the_seed(count):
    first, second = (
        small_model("ml_gcn", count, torch.ones(1, count), seed=seed).head.wrapped.embeddings
        for seed in (0, 1)
    )
    assert first.shape == (count, 300) and torch.equal(first, second)
    directions = F.normalize(first)
    assert (directions @ directions.T - torch.eye(count)).abs().max() < 0.35


def test_ml_m_gat_has_conditional_probabilities_on_its_edges():
    expected = [
        [1, 0, 1, 1 / 2, 0],
        [0, 1, 0, 2 / 3, 0],
        [2 / 3, 0, 1, 2 / 3, 0],
        [1 / 5, 2 / 5, 2 / 5, 1, 0],
        [0, 0, 0, 0, 1],
    ]
    assert_close(small_model("ml_m_gat").label_graph.to_dense(), torch.tensor(expected))


def test_ml_m_gats_own_form_starts_by_mixing_the_scores_with_its_attention():
    gat = small_model("ml_m_gat", residual=False, edge_prior=True).head.wrapped
    graph, x = gat.adjacency.graph, torch.randn(3, 96)
    nodes, (source, target) = gat.projection(gat.embeddings), graph.edge_index
    _, shares = gat.attention(nodes, graph, graph.weight.log(), return_attention=True)
    z = torch.zeros(5, 5).index_put((target, source), shares.mean(1))
    assert_close(gat(x), gat.scores(gat.hidden(x)) @ z.T, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("dfa", {"joint_layers": 0}),
        ("dfa", {"joint_layers": 0, "image_layers": 0}),
        ("mlcnn_if", {"first_pool": 3, "batch_norm": True, "blocks": 5}),
        ("sk_fusion", {"fusion": False}),
    ],
)
def test_an_ablation_is_its_twin_and_has_no_unused_weight(name, options):
    model, images = perturbed(small_model(name, **options)).eval(), torch.randn(2, 3, 200, 230)
    (logits, found), (expected, wanted) = (
        gradients(each, images) for each in (model, mf.reference.twin(model))
    )
    assert_close(logits, expected, atol=1e-4, rtol=1e-4)
    assert_same_gradients(found, wanted, 1e-3)
    assert not torch.equal(logits[0], logits[1])


def test_dfa_layer_equals_torchs_encoder_layer():
    ours = perturbed(EncoderLayer(16, 4, 0.1)).eval()
    theirs = nn.TransformerEncoderLayer(16, 4, 16, batch_first=True).eval()
    theirs.self_attn.in_proj_weight.data = torch.cat([ours.query.weight, ours.key_value.weight])
    theirs.self_attn.in_proj_bias.data = torch.cat([ours.query.bias, ours.key_value.bias])
    theirs.self_attn.out_proj = ours.output
    theirs.linear1, theirs.linear2 = ours.feed_forward[0], ours.feed_forward[3]
    theirs.norm1, theirs.norm2 = ours.attention_norm, ours.feed_forward_norm
    tokens = torch.randn(2, 9, 16)
    assert_close(ours(tokens), theirs(tokens))
    assert_close(ours(tokens, 6), theirs(tokens)[:, 6:])


@pytest.mark.parametrize("share", [0.1, 0.5, 0.9])
def test_dfas_dropout_drops_its_share_of_every_place_and_keeps_the_mean(share):
    torch.manual_seed(0)
    out = dropped(torch.ones(40_001, 4), share)
    assert_close((out == 0).float().mean(0), torch.full([4], share), atol=0.01, rtol=0)
    assert out.unique().tolist() == pytest.approx([0, 1 / (1 - share)], rel=1e-3)
    assert torch.corrcoef(out.T).fill_diagonal_(0).abs().max() < 0.02


def test_dfa_positions():
    positions = sine_positions(4, 2, 8, torch.empty(0))
    row, column = math.pi / 2, 2 * math.pi  # of the first row's second cell
    expected = [f(a / p) for a in (row, column) for f in (math.sin, math.cos) for p in (1, 100)]
    assert_close(positions[1], torch.tensor(expected))
    assert len(positions.unique(dim=0)) == 8


def test_dfa_stage_picks_the_map():
    images = torch.randn(1, 3, 64, 64)
    assert small_model("dfa").forward_features(images).shape[2:] == (2, 2)
    assert small_model("dfa", stage=-2).forward_features(images).shape[2:] == (4, 4)


def test_mlcnn_if_has_the_papers_size():
    model = mf.create_model("mlcnn_if", 20)
    assert millions(model) == 8.9
    assert model.forward_features(torch.zeros(1, 3, 96, 96)).shape == (1, 128, 24, 24)
    assert model.data_config["image_size"] == 96 and not model.can_freeze
    paper = mf.create_model(
        "mlcnn_if", 20, **mf.training.load_recipe("paper", model="mlcnn_if").options
    )
    assert paper.forward_features(torch.zeros(1, 3, 96, 96)).shape == (1, 128, 16, 16)
    assert millions(paper) == 8.9 and isinstance(paper.head.wrapped.norm, nn.BatchNorm1d)


@pytest.mark.parametrize(("blocks", "channels"), [(1, [32]), (3, [32, 64, 64])])
def test_mlcnn_if_blocks(blocks, channels):
    layers = small_model("mlcnn_if", blocks=blocks).backbone
    assert [layer.out_channels for layer in layers if isinstance(layer, nn.Conv2d)] == channels


def test_sk_fusion_has_the_papers_size_and_taps():
    model = mf.create_model("sk_fusion", 291, pretrained=False)
    assert millions(model) == 77.6
    taps = model.forward_features(torch.zeros(1, 3, 64, 64))
    assert [tap.shape[1:] for tap in taps] == [(256, 16, 16), (512, 8, 8), (512, 4, 4)]
    with pytest.raises(ValueError, match="smallest image size that works is 64"):
        model(torch.zeros(1, 3, 63, 200))


def test_sk_fusion_without_its_fusion_is_vgg16():
    with torch.device("meta"):
        vgg = timm.create_model("vgg16", num_classes=291)
    assert millions(mf.create_model("sk_fusion", 291, pretrained=False, fusion=False)) == millions(
        vgg
    )


def test_sk_fusion_states_the_smallest_size_of_another_backbone():
    model = small_model("sk_fusion").eval()
    assert model(torch.randn(1, 3, 97, 97)).isfinite().all()
    assert model.run_backbone(model.backbone, torch.zeros(1, 3, 96, 96))[-1].shape[2] == 3
    with pytest.raises(ValueError, match="smallest image size that works is 97"):
        model.check_image_size(96)


def test_sk_fusion_pools_with_the_papers_windows():
    ramp = torch.arange(7.0).expand(1, 1, 4, 7)  # 7 to 4: stride 1, kernel 4
    assert grid_max_pool(ramp, 4)[0, 0, 0].tolist() == [3, 4, 5, 6]
    assert F.adaptive_max_pool2d(ramp, 4)[0, 0, 0].tolist() == [1, 3, 5, 6]


def test_sk_fusion_scales_undo_the_normalisation():
    model = small_model("sk_fusion", width=256, hidden=[])
    assert 0.3 < model.embed(make_images("sk_fusion")).square().mean().sqrt() < 3
