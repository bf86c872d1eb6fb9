"""The order of a review, and its server."""

import shutil

import numpy as np
import pytest
import torch
from fastapi.testclient import TestClient
from PIL import Image

import mlic_fast as mf
from mlic_fast.analysis.ordering import SCREEN, new_pictures
from mlic_fast.analysis.reviewing import Review
from mlic_fast.cli.options import LabelReader
from mlic_fast.cli.review import _given
from mlic_fast.data.tags.answers import Answer, Answers
from mlic_fast.web.review import page_of
from tests.fixtures import make_squares
from tests.web.common import NAMES


def scored(run, table, *sources, notes=None):
    run, note = mf.load(run), ([] if notes is None else notes).append
    answers = Answers(table, run.labels, *_given(list(sources), LabelReader(), None, False), note)
    (review := Review(run, answers, None, note)).score()
    assert not review.failure
    return review


@pytest.fixture
def pool(tmp_path):
    return make_squares(tmp_path / "pool", 50, names=NAMES, seed=1)


@pytest.fixture
def review(learned, pool, tmp_path):
    return scored(learned[0], tmp_path / "table.csv", pool.parent)


@pytest.fixture
def client(review):
    client = TestClient(page_of(review), "http://127.0.0.1:8000")
    client.api = client.get("/start").json()["api"]
    return client


def saving(row=0, label=0):
    return {"label": 0, "rows": [0], "answers": [{"row": row, "label": label, "answer": "yes"}]}


@pytest.mark.parametrize("count", [0, 3, 1000])
def test_a_screen_has_the_likeliest_the_closest_and_some_by_lot(count):
    margins, lots = np.arange(count) - 900.2, np.arange(count, dtype=float)
    expected = [*range(992, 1000), *range(897, 905), *range(4)] if count > SCREEN else range(count)
    assert sorted(new_pictures(margins, lots, SCREEN)) == sorted(expected)


def test_each_pair_comes_once_and_the_labels_take_turns(review, learned, pool, tmp_path):
    truth, order = mf.read_labels(pool).aligned(review.run.labels), []
    while (screen := review.screen()).rows:
        assert not review.answers.reviewed[screen.rows, screen.label].any()
        label, _ = screen
        review.save(screen, [Answer(r, label, int(truth.targets[r, label])) for r in screen.rows])
        order.append(label)
        review = scored(learned[0], tmp_path / "table.csv", pool.parent)
    assert len(order) == 9 and sorted(order[:3]) == [0, 1, 2]
    assert mf.read_labels(tmp_path / "table.csv").targets.equal(truth.targets)


def test_the_next_review_scores_nothing_again(review, learned, pool, tmp_path, monkeypatch):
    monkeypatch.setattr("mlic_fast.inference.score_cache.judged", None)
    again = scored(learned[0], tmp_path / "table.csv", pool.parent)
    expected = review.run.logits(review.answers.paths)
    torch.testing.assert_close(torch.tensor(again.logits.T), expected, atol=1e-4, rtol=0)


def test_a_wrong_label_comes_first_as_it_was_given(learned, tmp_path):
    data = mf.read_labels(learned[1])
    row = int(mf.load(learned[0]).evaluation.logits[:, 1].argmax())
    (targets := data.targets.clone())[row, 1] = 0
    wrong = mf.LabelSet.from_targets(data.paths, targets, data.names)
    mf.analysis.write_audit_table(tmp_path / "wrong.csv", wrong, {"suspects": [], "duplicates": []})
    review = scored(learned[0], tmp_path / "table.csv", tmp_path / "wrong.csv")
    torch.testing.assert_close(torch.tensor(review.logits.T), review.run.evaluation.logits)
    client = TestClient(page_of(review), "http://localhost")
    first = client.get(client.get("/start").json()["api"] + "/screen?label=1").json()["cards"][0]
    assert (first["row"], first["answer"], first["doubted"]) == (row, "no", True)
    doubts = review.open_doubts
    review.answers.save([Answer(row, 1, 1)])
    assert review.open_doubts == doubts - 1 == review.doubted.sum() - 1


def test_what_predict_wrote_is_no_answer(cli, learned, pool, tmp_path):
    file = tmp_path / "a.csv"
    assert cli("predict", learned[0], pool.parent, "--table", file).code == 0
    for table in (tmp_path / "b.csv", file):
        answers = scored(learned[0], table, file).answers
        assert answers.given == 50 and (answers.targets == mf.UNKNOWN).all()
    answers.save([Answer(0, 0, 1)])
    assert (mf.read_labels(file).targets != mf.UNKNOWN).sum(1).tolist() == [1] + [0] * 49


def test_held_out_scores_are_kept_and_can_be_stopped(learned, tmp_path, monkeypatch):
    run = mf.load(learned[0])
    answers = Answers(tmp_path / "table.csv", run.labels, [mf.read_labels(learned[1])], [], print)

    def stop(items, *_):
        stopped.is_stopped = True
        return items

    (stopped := Review(run, answers, None, track=stop)).score()
    assert not stopped.scored and not stopped.failure
    first = scored(learned[0], answers.file, learned[1])
    monkeypatch.setattr("mlic_fast.analysis.reviewing.audited_scores", None)
    assert (scored(learned[0], answers.file, learned[1]).logits == first.logits).all()


def test_a_replaced_picture_does_not_keep_its_held_out_score(learned, tmp_path):
    own = shutil.copytree(learned[1].parent, tmp_path / "own")
    before = scored(learned[0], tmp_path / "table.csv", own / "labels.csv").logits
    other = np.abs(before - before[:, :1]).sum(0).argmax()
    shutil.copyfile(own / f"{other:03}.png", own / "000.png")
    after = scored(learned[0], tmp_path / "table.csv", own / "labels.csv").logits
    assert np.abs(after[:, 0] - before[:, other]).sum() < np.abs(after[:, 0] - before[:, 0]).sum()


def test_a_file_that_is_corrected_in_place_is_read_with_its_flags(cli, learned, pool, monkeypatch):
    def answer(_, listeners):
        reviews[-1].save(None, [Answer(len(reviews), 0, 0)])

    reviews, file = [], pool.with_name("mine.csv")
    monkeypatch.setattr("mlic_fast.web.review.page_of", reviews.append)
    monkeypatch.setattr("uvicorn.Server.run", answer)
    file.write_text("image,train\n000.png,-1\n001.png,1\n002.png,1\n003.png,0\n")
    for _ in range(2):
        flags = "--minus-one", "unknown", "--label-column", "train"
        assert "mlic-fast train" in cli("review", learned[0], file, "--table", file, *flags).out
    assert mf.read_labels(file).aligned(["train"]).targets[:, 0].tolist() == [-100, 1, 1, 0]


def test_accepting_replaces_no_answer_from_another_tab(client, review):
    review.answers.save([Answer(0, 0, 0)])
    assert client.post(f"{client.api}/answers", json=saving() | {"accepts": True}).is_success
    assert review.answers.targets[0, 0] == 0


def test_a_broken_picture_is_named_and_never_shown(learned, pool, tmp_path):
    pool.with_name("000.png").write_bytes(b"junk")
    notes = []
    review = scored(learned[0], tmp_path / "table.csv", pool.parent, notes=notes)
    assert review.scored == 50 and "000.png" in notes[0] and np.isnan(review.logits[:, 0]).all()


def test_one_sided_answers_leave_a_label_as_it_was(review, pool, tmp_path):
    truth = mf.read_labels(pool).aligned(review.run.labels).targets
    cells = [(r, c, int(truth[r, c])) for r in range(30) for c in range(3)]
    review.answers.save([Answer(r, c, y) for r, c, y in cells if c == 2 or y == c])
    data, recipe = mf.read_labels(review.answers.file), mf.training.load_recipe(min_steps=20)
    run = mf.training.train(data, tmp_path / "next", recipe, init=review.run.folder)
    moved = (run.logits(data.paths) - review.run.logits(data.paths)).abs().amax(0)
    assert moved[:2].max() < 1e-3 < moved[2]


@pytest.mark.parametrize("answer", [0, 1])
def test_so_do_those_of_a_label_that_every_row_has_an_answer_for(review, pool, tmp_path, answer):
    truth = mf.read_labels(pool).aligned(review.run.labels).targets
    rows = (truth[:, 0] == answer).nonzero()[:, 0].tolist()
    review.answers.save([Answer(r, c, int(truth[r, c])) for r in rows for c in (0, 1)])
    data, recipe = mf.read_labels(review.answers.file), mf.training.load_recipe(min_steps=20)
    run = mf.training.train(data, tmp_path / "next", recipe, init=review.run.folder)
    assert (run.logits(data.paths) - review.run.logits(data.paths))[:, 0].abs().max() < 1e-3


def test_a_table_trains_alone_and_gives_no_unanswered_label(review, pool, tmp_path):
    truth = mf.read_labels(pool).aligned(review.run.labels).targets
    review.answers.save([Answer(row, 1, int(truth[row, 1])) for row in range(30)])
    data = mf.read_labels(review.answers.file)
    assert not any("reviewed" in note for note in data.notes)
    recipe = mf.training.Recipe(**review.run.recipe | {"epochs": 3})
    run = mf.training.train(data, tmp_path / "alone", recipe)
    assert run.probabilities(data.paths)[:, ::2].max() < 0.1


def test_a_blank_frame_is_guessed_to_show_nothing(learned, pool, tmp_path):
    Image.new("RGB", (32, 32), "red").save(pool.with_name("000.png"))
    review = scored(learned[0], tmp_path / "table.csv", pool.parent)
    assert review.run.logits(pool.with_name("000.png")).max() > 0 > review.logits[:, 0].max()


def test_an_answer_is_on_disk_when_it_is_confirmed_and_can_be_undone(client, review):
    assert client.post(f"{client.api}/answers", json=saving()).json()["answers"] == 1
    assert mf.read_labels(review.answers.file).targets.tolist() == [[1, -100, -100]]
    listed = client.get(f"{client.api}/screen?label=0&answered=0").json()["cards"]
    assert [(card["row"], card["source"]) for card in listed] == [(0, "saved")]
    assert client.post(f"{client.api}/undo").json()["cards"][0]["source"] == "guess"
    assert client.post(f"{client.api}/undo").status_code == 409


def test_the_large_view_has_every_label_and_its_place(client, review):
    (seen,) = review.run.predict(review.answers.paths[3], threshold=0, where=True)
    cards = client.get(f"{client.api}/labels/3?label=2").json()
    assert cards[0]["label"] == 2
    assert {review.run.labels[c["label"]]: tuple(c["where"]) for c in cards} == {
        name: sighting[1:] for name, sighting in seen.items()
    }


@pytest.mark.parametrize(
    "headers",
    [
        {"origin": "http://example.invalid"},
        {"origin": "http://127.0.0.1:8001"},
        {"origin": "null"},
        {"host": "example.invalid:8000", "origin": "http://example.invalid:8000"},
        {"host": "127.0.0.1.example.invalid"},
    ],
)
def test_another_origin_or_host_name_is_refused(client, review, headers):
    assert client.post(f"{client.api}/answers", json=saving(), headers=headers).status_code == 403
    assert client.get("/start", headers=headers).status_code == 403
    assert not review.answers.file.exists()


def test_it_serves_only_the_pictures_that_it_was_given(client, review, learned, pool):
    assert client.get(f"{client.api}/pictures/small/49").content.startswith(b"\xff\xd8")
    paths = [f"{client.api}/pictures/large/{row}" for row in (50, -1, "..%2Flabels.csv")]
    for path in [*paths, f"/{pool}", "/review.py", "/..%2Fcli%2Freview.py", "/x/pictures/small/0"]:
        assert client.get(path).status_code in (404, 422), path
    for body in (saving(row=50), saving(row=-1), saving(label=3)):
        assert client.post(f"{client.api}/answers", json=body).status_code == 404

    review.answers.save([Answer(7, 0, 1)])
    later = TestClient(page_of(scored(learned[0], review.answers.file, pool.with_name("000.png"))))
    later.base_url = "http://localhost"
    assert later.get(f"{later.get('/start').json()['api']}/pictures/small/1").status_code == 404
    assert later.post(f"{client.api}/answers", json=saving()).status_code in (404, 405)
