"""No image is scored by a model that has seen it, a copy of it, or another of its group."""

import shutil

import numpy as np
import pytest
import torch
from PIL import Image, ImageEnhance, ImageOps, PngImagePlugin

import mlic_fast as mf
from mlic_fast.training import load_recipe, train
from tests.fixtures import TINY, make_squares
from tests.training.common import assert_same_run, tiny_recipe
from tests.training.sets import NAMES, labelled, learnable, noise, on_features, stop_at

FROZEN = ["--freeze-backbone", "--epochs", 1, "--no-report", *TINY]
CHANCE = 0.45  # labels are on 30% of the images, and a leak scores over 0.8


def picture(seed):
    pixels = np.random.default_rng(seed).integers(0, 256, (6, 6, 3), np.uint8)
    return Image.fromarray(pixels).resize((64, 64), Image.Resampling.BICUBIC)


COPIES = {
    "the same bytes": lambda image, path: image.save(path.with_suffix(".png")),
    "re-encoded": lambda image, path: image.save(path.with_suffix(".jpg"), quality=85),
    "resized": lambda image, path: image.resize((90, 48)).save(path.with_suffix(".png")),
    "flipped": lambda image, path: ImageOps.mirror(image).save(path.with_suffix(".png")),
    "darker": lambda image, path: (
        ImageEnhance.Brightness(image).enhance(0.95).save(path.with_suffix(".png"))
    ),
}


def with_copies(folder, make, count=40):
    """Pictures with random labels, and then a copy of each."""
    folder.mkdir()
    for number in range(count):
        picture(number).save(folder / f"a{number:02}.png")
        make(picture(number), folder / f"b{number:02}")
    return mf.LabelSet.from_targets(
        sorted(folder.iterdir()), noise(count)[0].targets.repeat(2, 1), NAMES
    )


def sides(run):
    """The numbers of the validation pictures, among the originals and among the copies."""
    stems = [path.stem for path in run.evaluation.paths]
    return ({stem[1:] for stem in stems if stem[0] == kind} for kind in "ab")


@pytest.mark.parametrize("kind", COPIES)
def test_a_copy_is_on_the_side_of_its_original(tmp_path, kind):
    run = train(with_copies(tmp_path / "d", COPIES[kind]), tmp_path / "run", tiny_recipe(epochs=1))
    originals, copies = sides(run)
    assert originals == copies and len(copies) == 8


def test_roboflows_copies_are_known_by_their_names(tmp_path):
    for number in range(60):
        picture(number).save(tmp_path / f"{number // 3}_jpg.rf.{number:032x}.png")
    data = mf.LabelSet.from_targets(sorted(tmp_path.iterdir()), noise(60)[0].targets, NAMES)
    run = train(data, tmp_path / "run", tiny_recipe(epochs=1))
    sources = [path.name.partition("_")[0] for path in run.evaluation.paths]
    assert len(sources) == 3 * len(set(sources)) == 12
    named = f"60 images form 20 groups of copies or of one subject, such as '{data.paths[0].name}'"
    assert any(note.startswith(named) for note in run.summary["notes"])


def test_a_tuned_run_resumes_with_the_groups_that_it_began_with(tmp_path):
    data = with_copies(tmp_path / "d", COPIES["resized"], 20)
    recipe = tiny_recipe(model="ml_gcn", hidden=8, head_first=True, batch_size=8)
    with pytest.raises(KeyboardInterrupt):
        train(data, tmp_path / "a", recipe, track=stop_at("Epoch 2"))
    run = train(data, tmp_path / "a", recipe, resume=True)
    assert_same_run(run, train(data, tmp_path / "b", recipe))
    originals, copies = sides(run)
    trained = data.subset([path.stem[1:] not in copies for path in data.paths])
    like = mf.create_model(
        "ml_gcn",
        NAMES,
        cooccurrence=mf.ops.cooccurrence(trained.positives),
        backbone="test_resnet",
        pretrained=False,
    )
    assert originals == copies
    torch.testing.assert_close(run.model.label_graph.to_dense(), like.label_graph.to_dense())


@pytest.mark.parametrize("settings", [{}, {"val_fraction": 0.4}])
@pytest.mark.parametrize("kind", ["the same rows", "augmented", "patients"])
def test_random_labels_are_shown_chance(tmp_path, kind, settings):
    data, x = noise(150)
    spread = {"the same rows": 0, "augmented": 0.2, "patients": 1}[kind]
    x = x.repeat(3, 1) + spread * noise(450, seed=1)[1]
    groups = [f"p{row % 150}" for row in range(450)] if kind == "patients" else None
    data = labelled(data.targets.repeat(3, 1), groups=groups)
    assert on_features(data, x, tmp_path / "a", **settings).summary["metrics"]["mAP"] < CHANCE
    if groups:  # so it is the names that stop the leak
        leaking = on_features(labelled(data.targets), x, tmp_path / "b", **settings)
        assert leaking.summary["metrics"]["mAP"] > 0.6


@pytest.mark.parametrize(
    ("header", "flags"), [("Patient ID", []), ("who", ["--group-column", "who"])]
)
def test_a_column_of_the_table_groups_its_images(cli, tmp_path, header, flags):
    rows = make_squares(tmp_path, 40).read_text().splitlines()[1:]
    lines = [f"image,labels,{header}", *(f"{row},p{at // 4}" for at, row in enumerate(rows))]
    (tmp_path / "l.csv").write_text("\n".join(lines))
    outcome = cli(
        "train",
        tmp_path / "l.csv",
        "--out",
        tmp_path / "run",
        "--val-fraction",
        0.2,
        *flags,
        *FROZEN,
    )
    patients = [int(path.stem) // 4 for path in mf.load(tmp_path / "run").evaluation.paths]
    assert len(patients) == 4 * len(set(patients)) == 8, outcome.err


@pytest.fixture
def split_table(tmp_path):
    rows = make_squares(tmp_path, 48).read_text().splitlines()[1:]
    names = ["train"] * 12 + ["training"] * 12 + ["valid"] * 10 + ["test"] * 8 + ["spare"] * 6
    lines = ["image,labels,split", *map(",".join, zip(rows, names, strict=True))]
    (tmp_path / "l.csv").write_text("\n".join(lines))
    return tmp_path / "l.csv"


@pytest.mark.parametrize(
    ("flags", "trained", "validation", "test"),
    [
        ([], range(24), 10, 8),
        (["--val-split", "val"], range(24), 10, 8),
        (["--val-split", "spare"], range(24), 6, 8),
        (["--split", "train"], range(24), 0, 0),
        (["--split", "val,test"], range(24, 42), 0, 0),
    ],
)
def test_named_splits_do_what_they_say(
    cli, split_table, tmp_path, flags, trained, validation, test
):
    outcome = cli("train", split_table, "--out", tmp_path / "run", *flags, *FROZEN)
    run, paths = mf.load(tmp_path / "run"), mf.read_labels(split_table).paths
    assert [row for row in range(48) if run.trained_on([paths[row]])] == list(trained)
    assert (run.summary["validation_images"], run.summary["test_images"]) == (validation, test)
    assert ("Test set (8)" in outcome.out) == bool(test)


def test_the_test_split_is_scored_at_the_thresholds_that_ship(split_table, tmp_path):
    run = train(mf.read_labels(split_table), tmp_path / "run", tiny_recipe(val_fraction=0.25))
    test = mf.read_labels(split_table, split="test")
    figures = mf.metrics.evaluate(run.logits(test.paths), test.targets, **run.decision_rule())
    assert (run.summary["train_images"], run.summary["validation_images"]) == (18, 6)
    for key in ("mAP", "CF1", "OF1"):
        assert run.summary["test_metrics"][key] == pytest.approx(figures[key])


def test_a_source_with_only_a_test_split_is_refused(cli, split_table, tmp_path):
    header, *rows = split_table.read_text().splitlines()
    split_table.write_text("\n".join([header, *rows[34:42]]))
    outcome = cli("train", split_table, "--out", tmp_path / "run", *FROZEN)
    assert outcome.code == 2 and "--split test trains on that one" in outcome.err


def test_a_validation_set_loses_what_is_trained_on(tmp_path):
    data, notes = with_copies(tmp_path / "d", COPIES["re-encoded"]), []
    given = {"validation": data.subset(range(60, 80)), "note": notes.append}
    run = train(data.subset(range(30)), tmp_path / "a", tiny_recipe(epochs=1), **given)
    assert [path.stem for path in run.evaluation.paths] == [f"b{n}" for n in range(30, 40)]
    assert any(note.startswith("Left out 10 validation images") for note in notes)
    with pytest.raises(ValueError, match="every validation image is a training image"):
        train(data.subset(range(40)), tmp_path / "b", tiny_recipe(epochs=1), **given)
    run = train(data.subset(range(40)), tmp_path / "c", tiny_recipe(freeze_backbone=True), **given)
    assert (run.summary["validation_images"], run.summary["folds"]) == (0, 5)


def test_a_picture_is_known_after_it_was_tagged_and_moved(tmp_path):
    data = mf.read_labels(make_squares(tmp_path / "old", 30))
    first = train(data, tmp_path / "a", tiny_recipe(epochs=1))
    unseen, keyword = {path.name for path in first.evaluation.paths}, PngImagePlugin.PngInfo()
    keyword.add_text("keyword", "holiday")
    for path in (moved := shutil.move(tmp_path / "old", tmp_path / "new")).glob("*.png"):
        Image.open(path).copy().save(path, pnginfo=keyword, compress_level=1)
    data = mf.read_labels(moved / "labels.csv")
    assert first.trained_on(data.paths) == 24
    second = train(data, tmp_path / "b", load_recipe(epochs=1), init=first)
    assert {path.name for path in second.evaluation.paths} <= unseen


def test_going_on_from_a_run_on_features_leaks_nothing(tmp_path):
    (data, x), notes = noise(400), []
    first = on_features(data.subset(range(200)), x[:200], tmp_path / "a")
    assert first.trained_on(features=x[150:250]) == 50

    again = train(data.subset(range(220)), tmp_path / "b", features=x[:220], init=first)
    assert again.summary["folds"] == 5 and again.summary["metrics"]["mAP"] < CHANCE

    given = {"validation": data.subset(range(100, 300)), "validation_features": x[100:300]}
    third = train(
        data.subset(range(300, 400)),
        tmp_path / "c",
        features=x[300:],
        init=first,
        note=notes.append,
        **given,
    )
    assert third.summary["validation_images"] == 100 and third.summary["metrics"]["mAP"] < CHANCE
    assert f"Left out 100 validation images that {first.folder} trained on." in notes


def test_the_folds_of_new_images_start_from_the_earlier_run(tmp_path):
    data, x = learnable(330)
    first = on_features(data.subset(range(300)), x[:300], tmp_path / "a")
    new, recipe = data.subset(range(300, 330)), load_recipe(epochs=1, lr=1e-6)
    run = train(new, tmp_path / "b", recipe, features=x[300:], init=first)
    expected = mf.metrics.evaluate(first.logits(features=x[300:]), new.targets)["mAP"]
    assert run.summary["metrics"]["mAP"] == pytest.approx(expected, abs=0.01)


def test_a_backbone_that_was_tuned_on_the_images_gets_no_folds(squares, trained_run, tmp_path):
    data, recipe = mf.read_labels(squares), load_recipe(freeze_backbone=True, epochs=1)
    second = train(data, tmp_path / "a", recipe, init=trained_run)
    third = train(data, tmp_path / "b", recipe, init=second)
    for run in (second, third):
        assert (
            not run.summary["folds"]
            and run.evaluation.paths == mf.load(trained_run).evaluation.paths
        )


@pytest.mark.parametrize("settings", [{}, {"val_fraction": 0.2}])
def test_rows_that_were_trained_on_are_known_in_a_table_that_has_grown(tmp_path, settings):
    data, x = noise(300)
    run = on_features(data.subset(range(200)), x[:200], tmp_path, **settings)
    order = torch.randperm(300, generator=torch.Generator().manual_seed(0))
    grown = labelled(data.targets[order], first=1000)
    scores = mf.analysis.held_out_scores(run, grown, features=x[order])
    assert len(scores.paths) == 300
    assert mf.metrics.evaluate(scores.logits, scores.targets)["mAP"] < CHANCE
    if not settings:
        torch.testing.assert_close(scores.logits[order.argsort()[:200]], run.evaluation.logits)
    (tmp_path / "images.npy").unlink()
    with pytest.raises(ValueError, match=r"does not record .* Leave DATA out"):
        mf.analysis.held_out_scores(run, grown, features=x[order])


def test_a_test_image_with_a_copy_among_the_validation_images_is_left_out(cli, tmp_path):
    paths = with_copies(tmp_path / "d", COPIES["the same bytes"]).paths
    splits = ["train"] * 25 + ["val"] * 10 + ["test"] * 5
    rows = [*zip(paths, splits, strict=False), *((path, "test") for path in paths[65:75])]
    lines = (f"{path},{NAMES[at % 4]},{split}" for at, (path, split) in enumerate(rows))
    (table := tmp_path / "labels.csv").write_text("\n".join(["image,labels,split", *lines]))
    outcome = cli("train", table, "--out", tmp_path / "run", *FROZEN)
    assert "Left out 10 test images" in outcome.err and "in the validation set" in outcome.err
    assert mf.load(tmp_path / "run").summary["test_images"] == 5


def test_a_test_split_with_no_labels_is_not_scored(cli, squares, tmp_path):
    rows = [f"{squares.parent}/{line}" for line in squares.read_text().splitlines()[1:]]
    lines = [f"{row},train" for row in rows[:36]] + [
        f"{row.split(',')[0]},,test" for row in rows[36:]
    ]
    (table := tmp_path / "labels.csv").write_text("\n".join(["image,labels,split", *lines]))
    outcome = cli("train", table, "--out", tmp_path / "run", *FROZEN)
    assert "test is not scored" in outcome.err and "Test set" not in outcome.out


def test_tuning_is_refused_where_the_earlier_run_leaves_nothing_to_score(cli, squares, tmp_path):
    assert cli("train", squares, "--out", tmp_path / "a", *FROZEN).code == 0
    going_on = "train", squares, "--init", tmp_path / "a", "--out", tmp_path / "b", "--epochs", 1
    outcome = cli(*going_on, "--no-freeze-backbone")
    assert outcome.code == 2 and "Leave --init out" in outcome.err
    assert "the folds start without it" in cli(*going_on, "--no-report").err
