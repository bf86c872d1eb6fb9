"""``train(init=...)``, several sources, and a split that stays put."""

import shutil

import pytest
import torch
from PIL.PngImagePlugin import PngInfo

import mlic_fast as mf
from mlic_fast.data import split_labels
from mlic_fast.training import load_recipe, train
from tests.fixtures import make_squares
from tests.inference.common import SMALL
from tests.training.common import HOLD_OUT, stop_before_epoch_2, uncalibrated

SETTINGS = {
    "linear": {},
    "ml_gcn": {"hidden": [16]},
    "ml_gcn regions": {"hidden": [16], "pooling": "regions", "residual": False},
    "neighbours": {"neighbours": 2, "closed_form": True},
    "ml_m_gat": {},
    "csra": {},
    "ml_decoder": {},
    "dfa": {"image_size": 64},
    "sk_fusion": {"image_size": 128},
}
QUICK = ("ml_gcn", "ml_decoder")


@pytest.fixture(scope="module")
def more(tmp_path_factory):
    return mf.read_labels(make_squares(tmp_path_factory.mktemp("more") / "new", 30, seed=1))


def first_run(squares, folder, name="linear", **changes):
    settings = {"model": name.split()[0], "freeze_backbone": True, **SMALL, **SETTINGS[name]}
    data = mf.read_labels(squares).aligned(["red", "green"])
    return train(data, folder, load_recipe(**settings | changes))


def frozen(**settings):
    return load_recipe(**{"freeze_backbone": True, "epochs": 3, **settings})


def contents(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir()}


@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=[] if n in QUICK else [pytest.mark.slow]) for n in SETTINGS]
)
def test_a_label_that_the_data_lacks_stays_as_it_was(squares, more, tmp_path, name):
    old = first_run(squares, tmp_path / "one", name)
    before, expected = contents(old.folder), old.logits(more.paths)
    train(more.aligned(["blue", "GREEN"]), tmp_path / "two", frozen(), init=old.folder)
    two = mf.load(tmp_path / "two")
    logits = two.logits(more.paths)
    assert two.labels == ["red", "green", "blue"] and contents(old.folder) == before
    torch.testing.assert_close(logits[:, 0], expected[:, 0])
    assert not torch.allclose(logits[:, 1], expected[:, 1], atol=1e-3)
    assert two.thresholds[0] == old.thresholds[0] and two.label_counts[0] == old.label_counts[0]

    third = mf.LabelSet.from_targets(more.paths, more.targets[:, :1], ["other"])
    three = train(third, tmp_path / "three", frozen(), init=two)
    torch.testing.assert_close(three.logits(more.paths)[:, :3], logits)
    if name in ("linear", "dfa"):
        converted = mf.load(three.folder, engine="onnx").logits(more.paths)
        torch.testing.assert_close(converted[:, :3], logits, atol=1e-3, rtol=0)


@pytest.mark.parametrize("name", ["ml_gcn", "csra"])
def test_known_labels_start_with_their_classifiers(squares, more, tmp_path, name):
    old = first_run(squares, tmp_path / "one", name)
    new = train(more, tmp_path / "two", frozen(lr=1e-12, epochs=1), init=old.folder)
    after, before = (uncalibrated(run).logits(more.paths) for run in (new, old))
    torch.testing.assert_close(after[:, :2], before, atol=1e-4, rtol=0)
    assert name != "ml_gcn" or new.model.label_graph.num_nodes == 3


@pytest.mark.slow
@pytest.mark.parametrize("name", ["ml_gcn", "dfa"])
def test_such_a_run_fine_tunes_reports_and_exports(cli, squares, more, tmp_path, name):
    old = first_run(squares, tmp_path / "one", name)
    new = train(
        more.aligned(["blue"]),
        tmp_path / "two",
        frozen(freeze_backbone=False, epochs=1),
        init=old.folder,
    )
    assert "may harm" in " ".join(new.summary["notes"]) and not new.recipe["freeze_backbone"]
    assert (
        cli("report", new.folder).code == cli("export", new.folder, tmp_path / "m.onnx").code == 0
    )


def test_the_backbone_stays_frozen_unless_tuning_is_chosen(squares, more, tmp_path):
    old = first_run(squares, tmp_path / "one")
    for name, chosen in {"frozen": {}, "tuned": {"tune_stages": 1, "head_first": False}}.items():
        new = train(more, tmp_path / name, load_recipe(epochs=1, **chosen), init=old)
        assert new.recipe["freeze_backbone"] == (name == "frozen")


def test_on_precomputed_features(tmp_path):
    features = torch.randn(60, 8, generator=torch.Generator().manual_seed(0))
    paths, targets = [f"{i}.jpg" for i in range(60)], (features[:, :2] > 0).long()
    sets = [mf.LabelSet.from_targets(paths, targets[:, i, None], [n]) for i, n in enumerate("ab")]
    old = train(sets[0], tmp_path / "one", features=features)
    new = train(sets[1], tmp_path / "two", features=features, init=old.folder)
    logits = new.logits(features=features)
    torch.testing.assert_close(logits[:, :1], old.logits(features=features))
    assert mf.metrics.evaluate(logits, targets)["mAP"] > 0.9
    with pytest.raises(ValueError, match="precomputed features, so --init"):
        train(sets[1], tmp_path / "three", init=old.folder)


def test_no_image_that_was_trained_on_validates(cli, squares, more, tmp_path):
    old = first_run(squares, tmp_path / "one", **HOLD_OUT)
    moved = shutil.copytree(squares.parent, tmp_path / "moved" / squares.parent.name)
    sources, flags = [moved, more.paths[0].parent], ["--epochs", 1, "--no-report", "--seed", 5]
    flags += ["--val-fraction", 0.2]
    assert cli("train", *sources, "--init", old.folder, "--out", tmp_path / "two", *flags).code == 0
    two = mf.load(tmp_path / "two")
    assert two.recipe["freeze_backbone"] and old.trained_on(two.evaluation.paths) == 0
    assert len(two.evaluation.paths) == len(old.evaluation.paths) + 6

    three = train(more, tmp_path / "three", frozen(epochs=1), init=two)
    assert three.trained_on(mf.read_labels(squares).paths) == old.summary["train_images"]
    named = train(more, tmp_path / "four", frozen(), init=old, validation=mf.read_labels(squares))
    assert named.evaluation.paths == old.evaluation.paths


def test_a_run_that_records_no_images_offers_only_its_validation_set(squares, more, tmp_path):
    old = first_run(squares, tmp_path / "one", **HOLD_OUT)
    (old.folder / "images.npy").unlink()
    data = mf.read_labels(squares) + more
    new = train(data, tmp_path / "two", frozen(**HOLD_OUT), init=old.folder)
    assert new.evaluation.paths == old.evaluation.paths and new.trained_on(more.paths) is None


def test_the_folds_of_a_run_that_records_no_images_are_not_taken_for_unseen(squares, tmp_path):
    old = first_run(squares, tmp_path / "one")
    (old.folder / "images.npy").unlink()
    new = train(mf.read_labels(squares), tmp_path / "two", frozen(**HOLD_OUT), init=old.folder)
    assert old.summary["folds"] and not new.evaluation.held_out


def test_what_the_run_fixes_cannot_be_chosen(cli, trained_run, squares, tmp_path):
    for flags in (["--model", "linear"], ["--backbone", "resnet18"], ["--image-size", 64]):
        outcome = cli("train", squares, "--init", trained_run, "--out", tmp_path / "run", *flags)
        assert outcome.code == 2 and "--init takes" in outcome.err
    outcome = cli("train", squares, "--init", trained_run, "--out", trained_run, "--resume")
    assert outcome.code == 2 and "name a new folder" in outcome.err


def test_a_stopped_warm_start_resumes_exactly(squares, more, tmp_path):
    old, data = first_run(squares, tmp_path / "one", "ml_gcn"), more.aligned(["blue", "red"])
    whole = train(data, tmp_path / "whole", frozen(), init=old.folder)
    with pytest.raises(KeyboardInterrupt):
        train(data, tmp_path / "two", frozen(), init=old.folder, track=stop_before_epoch_2)
    with pytest.raises(ValueError, match="run to start from"):
        other = first_run(squares, tmp_path / "other", "ml_gcn", lr=0.1)
        train(data, tmp_path / "two", frozen(), init=other, resume=True)
    resumed = train(data, tmp_path / "two", frozen(), init=old.folder, resume=True)
    assert torch.equal(resumed.logits(more.paths), whole.logits(more.paths))


def test_added_rows_hardly_move_the_split():
    def validated(rows):
        paths, labels = [f"{i}.jpg" for i in rows], [[f"a{i % 5}", f"b{i % 3}"] for i in rows]
        data = mf.LabelSet.from_lists(paths, labels)
        return {int(path.stem) for path in split_labels(data, 0.2, stable=True)[1].paths}

    before, after = validated(range(280)), validated(range(380))
    assert len(after) == 76 and len({row for row in after - before if row < 280}) <= 8
    assert validated(range(279, -1, -1)) == before


def test_a_split_is_taken_from_the_sources_that_have_one(cli, squares, more, tmp_path):
    header, *rows = squares.read_text().splitlines()
    rows = [
        f"{squares.parent}/{row},{'train' if at < 20 else 'test'}" for at, row in enumerate(rows)
    ]
    (table := tmp_path / "parts.csv").write_text("\n".join([f"{header},split", *rows]))
    flags = [
        "--split",
        "train",
        "--val-split",
        "test",
        "--backbone",
        "test_resnet",
        "--no-pretrained",
    ]
    flags += ["--image-size", 32, "--epochs", 1, "--freeze-backbone", "--no-report"]
    assert cli("train", table, more.paths[0].parent, "--out", tmp_path / "run", *flags).code == 0
    summary = mf.load(tmp_path / "run").summary
    assert (summary["train_images"], summary["validation_images"]) == (50, 28)


def test_an_image_is_known_after_its_metadata_was_edited(more, tmp_path):
    labels = make_squares(tmp_path / "images")
    old = first_run(labels, tmp_path / "one")
    paths, note = mf.read_labels(labels).paths, PngInfo()
    note.add_text("Rating", "3")
    for path in paths:
        mf.load_image(path).save(path, pnginfo=note)
    assert old.trained_on(paths) == old.summary["train_images"]
    for path in paths:  # other pictures under the same names
        mf.load_image(path).rotate(90).save(path)
    assert old.trained_on(paths) == 0


def test_a_namesake_of_a_validation_image_is_not_taken_for_it(tmp_path):
    data, val = (
        mf.read_labels(make_squares(tmp_path / part / "images", 20, seed=seed))
        for seed, part in enumerate(("train", "valid"))
    )
    recipe = load_recipe(**{"model": "linear", "freeze_backbone": True, **SMALL})
    old = train(data, tmp_path / "one", recipe, validation=val)
    (old.folder / "images.npy").unlink()
    recipe = frozen(**HOLD_OUT)
    assert train(data + val, tmp_path / "two", recipe, init=old).evaluation.paths == val.paths
    assert not train(data, tmp_path / "three", recipe, init=old).evaluation.held_out


def test_two_rows_of_one_image_fall_on_one_side(squares):
    data = mf.read_labels(squares)
    joined = data.aligned(["red", "green"]) + data.aligned(["blue"])
    for seed in range(8):
        first, second = split_labels(joined, 0.2, seed, stable=True)
        assert len(second) > 12 and set(first.paths).isdisjoint(second.paths)
