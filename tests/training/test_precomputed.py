"""Training, scoring and exporting on precomputed features. No image of these labels exists."""

import json
import pickle

import numpy as np
import pytest
import torch

import mlic_fast as mf
from mlic_fast.inference.features import open_features
from mlic_fast.training import train
from tests.training.common import assert_same_run, stop_in_epoch_2, tiny_recipe

NAMES = np.array(["a", "b", "c"])
TARGETS = np.random.default_rng(0).random((60, 3)) < 0.5
NOISE = np.random.default_rng(2).uniform(-0.2, 0.2, (60, 12))  # without it, rows are near-copies
FEATURES = (np.pad(2 * TARGETS - 1, ((0, 0), (0, 9))) + NOISE).astype(np.float32)
QUICK = ["--model", "linear", "--epochs", 4, "--lr", 0.3, "--no-report"]


@pytest.fixture
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    splits = ["train", "val", "test"] * 20
    rows = [f"{i}.jpg,{'|'.join(NAMES[y])},{splits[i]}" for i, y in enumerate(TARGETS)]
    (tmp_path / "labels.csv").write_text("\n".join(["image,labels,split", *rows]))
    np.save("x.npy", FEATURES)


def test_the_commands_take_each_splits_rows_of_the_whole_file(cli, files):
    flags = ["--split", "train", "--val-split", "val", "--features", "x.npy"]
    outcome = cli("train", "labels.csv", "--out", "run", *flags, *QUICK[:-1])
    assert outcome.code == 0 and "report.html" in outcome.out, outcome.err
    run = mf.load("run")
    torch.testing.assert_close(run.logits(features=FEATURES[1::3]), run.evaluation.logits)
    scores = cli(
        "evaluate", "run", "labels.csv", "--split", "test", "--features", "x.npy", "--json"
    )
    assert json.loads(scores.out)["images"] == 20 and json.loads(scores.out)["mAP"] > 0.98
    rows = json.loads(cli("predict", "run", "--features", "x.npy", "--json").out)
    assert [row["image"] for row in rows] == list(range(60))
    assert [list(row["labels"]) for row in rows] == list(map(list, run.predict(features=FEATURES)))

    np.save("narrow.npy", FEATURES[:, :3])
    for words, message in [
        (["evaluate", "run", "labels.csv"], "trained on precomputed features"),
        (["predict", "run", "0.jpg", "--json"], "trained on precomputed features"),
        (["predict", "run"], "either images or --features"),
        (["predict", "run", "--features", "narrow.npy"], "rows of shape [3], cannot go into"),
    ]:
        outcome = cli(*words)
        assert (outcome.code, outcome.out) == (2, "") and message in outcome.err


def test_predict_names_a_row_that_is_not_finite_and_goes_on(cli, files):
    data = mf.read_labels("labels.csv", locate=False)
    run = train(data, "run", tiny_recipe(epochs=1), features="x.npy")
    broken, bad = FEATURES.copy(), [0, 1, 40, 59]
    broken[bad, 2] = np.nan
    np.save("broken.npy", broken)
    outcome = cli("predict", "run", "--features", "broken.npy", "--json", "--batch-size", 2)
    assert [row["image"] for row in json.loads(outcome.out)] == np.delete(range(60), bad).tolist()
    assert outcome.code == 2 and all(f"row {row} " in outcome.err for row in bad)
    with pytest.raises(ValueError, match="row 0 "):
        run.predict(features=broken)


def test_a_validation_set_from_another_file_needs_its_own_features(cli, files, tmp_path):
    header, *rows = (tmp_path / "labels.csv").read_text().splitlines()
    (tmp_path / "val.csv").write_text("\n".join([header, *rows[1::3][::-1]]))
    np.save("val.npy", FEATURES[1::3][::-1])
    words = ["train", "labels.csv", "--out", "run", "--val", "val.csv", "--features", "x.npy"]
    assert "--val-features" in cli(*words, *QUICK).err
    assert cli(*words, "--val-features", "val.npy", *QUICK).code == 0
    summary = mf.load("run").summary
    assert summary["validation_images"] == 20 and summary["metrics"]["mAP"] > 0.98


def test_an_array_may_have_a_row_for_each_image_of_a_subset(files):
    order = np.random.default_rng(1).permutation(60)
    data = mf.read_labels("labels.csv", locate=False).subset(order)
    recipe = tiny_recipe(lr=0.3, epochs=4)
    by_file = train(data, "a", recipe, features="x.npy")
    assert_same_run(train(data, "b", recipe, features=torch.from_numpy(FEATURES[order])), by_file)


def test_a_run_on_regions_resumes_and_exports(files, tmp_path):
    data = mf.read_labels("labels.csv", locate=False)
    regions = np.stack([FEATURES, FEATURES / 2], axis=1)
    recipe = tiny_recipe(model="ml_gcn", hidden=4, ema=0.5, batch_size=8)
    with pytest.raises(KeyboardInterrupt):
        train(data, "run", recipe, features=regions, track=stop_in_epoch_2)
    with pytest.raises(ValueError, match="other data in the training features"):
        train(data, "run", recipe, features=regions + 1, resume=True)
    run = train(data, "run", recipe, features=regions, resume=True)
    assert_same_run(run, train(data, "unbroken", recipe, features=regions))
    assert run.embed(features=regions).shape == (60, 12)
    with pytest.raises(ValueError, match=r"rows of shape \[12\].*rows of \[2, 12\]"):
        run.logits(features=FEATURES)

    mf.training.export(run, "model.pt2")
    found = torch.export.load("model.pt2").module()(torch.from_numpy(regions))
    torch.testing.assert_close(found, run.probabilities(features=regions))
    description = json.loads((tmp_path / "model.pt2.json").read_text())
    assert (description["input"], description["feature_shape"]) == ("features", [2, 12])


def test_a_run_on_images_scores_its_backbones_features(trained_run, squares):
    run, paths = mf.load(trained_run, "cpu"), mf.read_labels(squares).paths[:3]
    features = run.extractor(3).features(paths).float()
    torch.testing.assert_close(run.logits(features=features), run.logits(paths))
    with pytest.raises(ValueError, match="cannot go into ml_gcn: it was built for images"):
        run.logits(features=features[:, :5])


@pytest.mark.parametrize("dtype", ["<f2", ">f4", "<f8", "u1", "?"])
def test_a_file_of_any_real_type_and_order_is_mapped(tmp_path, dtype):
    np.save(tmp_path / "x.npy", np.asfortranarray(TARGETS.astype(dtype)))
    features = open_features(tmp_path / "x.npy")
    np.load(tmp_path / "x.npy", mmap_mode="r+")[7] = 1  # seen only if nothing was read yet
    assert features[[7, 2]].tolist() == [[1, 1, 1], TARGETS[2].tolist()]


@pytest.mark.parametrize(
    ("write", "message"),
    [
        (lambda file: np.save(file, FEATURES[:20]), "20.*60|60.*20"),
        (lambda file: np.save(file, FEATURES[:, 0]), r"must be \[images, width\]"),
        (lambda file: np.save(file, FEATURES.astype(str)), "must hold real numbers"),
        (lambda file: np.save(file, FEATURES.astype(object)), "not a whole .npy file"),
        (lambda file: np.save(file, np.where(FEATURES[9, 3] == FEATURES, np.nan, 0)), "row 9 "),
        (lambda file: np.savez(file, FEATURES), "a .npz"),
        (lambda file: [np.save(file, FEATURES) for _ in "ab"], "several arrays"),
        (lambda file: pickle.dump(FEATURES, file), "not a whole .npy file"),
        (lambda file: (np.save(file, FEATURES), file.truncate(300)), "not a whole .npy file"),
        (lambda file: None, "not a whole .npy file"),
    ],
)
def test_a_wrong_file_is_refused_before_training(files, tmp_path, write, message):
    with (tmp_path / "x.npy").open("wb") as file:
        write(file)
    data = mf.read_labels("labels.csv", split="train", locate=False)
    with pytest.raises((ValueError, TypeError), match=rf"x\.npy.*({message})"):
        train(data, "run", tiny_recipe(), features="x.npy")
    assert not (tmp_path / "run").exists()
