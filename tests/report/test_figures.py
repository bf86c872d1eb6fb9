"""The parts of the page: curves, the choice of examples, heat maps, the graph and the t-SNE."""

import re

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from mlic_fast import UNKNOWN, Graph, create_model, metrics
from mlic_fast.metrics.ranking import rank
from mlic_fast.metrics.tallying import tally
from mlic_fast.report import classifier_tsne, curves, examples, heat_map, label_graph, tsne


def test_the_area_under_a_drawn_curve_is_the_average_precision():
    torch.manual_seed(0)
    targets = (torch.rand(900, 1) < 0.3).long()
    logits = torch.randn(900, 1) + targets
    path = curves.precision_recall_path(*metrics.precision_recall_curve(logits, targets)[0], 100)
    numbers = np.array(re.findall(r"\d+", path), float)  # x, y, x, y, ..., x
    area = np.diff(numbers[::2]) @ (100 - numbers[1::2]) / 100**2
    assert area == pytest.approx(metrics.average_precision(logits, targets).item(), abs=0.005)


def test_worst_mistakes_come_surest_first_and_skip_unknown_targets():
    logits = torch.tensor([[1.0, -4], [9, 2], [3, 5], [-1, -2]])
    targets = torch.tensor([[0, 1], [UNKNOWN, 1], [0, 0], [1, 0]])
    counted = tally(logits, targets, 0.5)
    assert examples.surest_mistakes(counted, truth=0, count=9) == [((2, 1), 5), ((0, 0), 1)]
    assert examples.surest_mistakes(counted, truth=1, count=9) == [((0, 1), -4), ((3, 0), -1)]


def test_one_label_does_not_fill_the_gallery():
    logits = torch.tensor([[9.0, -1]] * 5 + [[-1, 1]])
    found = examples.surest_mistakes(tally(logits, torch.zeros(6, 2), 0.5), truth=0, count=4)
    assert [example.label for example, _ in found] == [0, 0, 0, 1]


def test_a_labels_surest_positive_is_shown_if_it_has_one():
    logits = torch.tensor([[1.0, 7, 2], [9, 8, 3], [4, 9, 1]])
    ranking = rank("logits", logits, torch.tensor([[1, 0, 1], [0, 0, 1], [1, 0, 0]]))
    assert examples.surest_positives(ranking, [1, 0, 2], count=2) == [((2, 0), 4), ((1, 2), 3)]


def test_a_linear_heads_heat_map_is_its_class_activation_map():
    torch.manual_seed(0)
    model = create_model("linear", 3, backbone="test_resnet", pretrained=False).eval()
    image = torch.randn(3, 96, 128)
    with torch.inference_mode():
        model.head.wrapped.weight[1].abs_()
        activation = F.conv2d(
            model.forward_features(image[None]), model.head.wrapped.weight[..., None, None]
        )
        heat = heat_map(model, image, 1)
    expected = F.interpolate(activation, (96, 128), mode="bicubic")[0, 1].clamp(min=0)
    torch.testing.assert_close(heat, expected / expected.max())
    assert all(parameter.grad is None for parameter in model.parameters())
    with pytest.raises(ValueError, match="label must be an index below 3"):
        heat_map(model, image, 3)


@pytest.mark.parametrize("offset", [-5.0, 5.0])
def test_a_head_that_centres_its_patches_shows_the_object_at_any_offset(offset):
    options = {"pooling": "peaks", "standardize": True}
    model = create_model("linear", 1, backbone="test_resnet", pretrained=False, **options)
    features = torch.zeros(1, model.head.wrapped.weight.shape[1], 7, 7)
    features[0, 0, 2:4, :3] = 1
    model.forward_features = lambda images: features + offset
    model.head.wrapped.weight.data[0, 0] = 1
    model.head.standardizer.centre.fill_(offset)
    torch.testing.assert_close(heat_map(model.eval(), torch.zeros(3, 7, 7), 0), features[0, 0])


def test_a_patch_shows_where_it_lies_in_an_image_that_was_padded():
    model = create_model("linear", 1, backbone="test_vit", pretrained=False).eval()
    features = torch.zeros(
        1, model.head.wrapped.weight.shape[1], 3, 3
    )  # 33 px make three patches of 16
    features[0, 0, 1, 1] = 1
    model.forward_features = lambda images: features
    model.head.wrapped.weight.data[0, 0] = 1
    heat = heat_map(model, torch.zeros(3, 33, 33), 0)
    assert heat.shape == (33, 33) and heat[23:25, 23:25].min() > 0.999


@pytest.mark.parametrize("side", [2, 4])
def test_pooling_by_regions_shows_the_object(side):
    model = create_model("linear", 1, backbone="test_resnet", pretrained=False, pooling="regions")
    features = torch.zeros(1, model.head.wrapped.weight.shape[1], 7, 7)
    features[0, 0, :side, :side] = 1
    model.forward_features = lambda images: features
    model.head.wrapped.weight.data[0, 0] = 1
    heat = heat_map(model.eval(), torch.zeros(3, 7, 7), 0)
    torch.testing.assert_close(heat, features[0, 0])


def test_an_unlikely_label_shows_its_lead_over_the_others():
    torch.manual_seed(0)
    model = create_model("linear", 2, backbone="test_resnet", pretrained=False).eval()
    image, weight = torch.randn(3, 96, 96), model.head.wrapped.weight.data
    model.head.wrapped.bias.data.zero_()
    weight.abs_()[1] = 0
    expected = heat_map(model, image, 0)
    weight -= 1
    assert (model(image[None]) < 0).all() and expected.any()
    torch.testing.assert_close(heat_map(model, image, 0), expected, atol=1e-4, rtol=0)
    assert not heat_map(model, image, 1).any()


def test_both_graphs_point_from_a_label_to_its_usual_company():
    targets = torch.tensor([[1, 1]] * 2 + [[0, 1]] * 18)  # surfboard, person
    positives = targets.sum(0).numpy()
    graph = Graph.from_dense(torch.tensor([[1, 0], [0.2, 0.8]]))
    for ring in label_graph.of_model(graph, positives), label_graph.of_targets(targets, positives):
        assert [link[:2] for link in ring.links] == [(0, 1)]


def test_a_large_graph_is_cut_down_to_its_frequent_labels():
    torch.manual_seed(0)
    ring = label_graph.of_model(Graph.from_dense(torch.rand(200, 200) + 1), np.arange(200))
    assert ring.total_links == 200 * 199 and len(ring.links) == label_graph.MAX_LINKS
    assert min(label for label, _ in ring.nodes) >= 200 - label_graph.MAX_LABELS


def test_a_hub_with_only_weak_links_stays_in_the_picture():
    weights = torch.ones(20, 20)
    weights[0], weights[:, 0] = 0.01, 0
    ring = label_graph.of_model(Graph.from_dense(weights), np.ones(20, int))
    assert [target for _, target, *_ in ring.links].count(0) == 1


def test_tsne_keeps_like_classifiers_together():
    torch.manual_seed(0)
    groups = torch.arange(12) % 3
    points = classifier_tsne((torch.eye(8)[groups] + 0.05 * torch.randn(12, 8)) * torch.rand(12, 1))
    nearest = torch.cdist(points, points).fill_diagonal_(torch.inf).argmin(1)
    assert torch.equal(groups[nearest], groups)


def test_names_that_would_overlap_are_left_out():
    dots = tsne.scatter(classifier_tsne(torch.ones(3, 4)), ["a", "b", "c"])
    assert dots[0].anchor and not dots[2].anchor
