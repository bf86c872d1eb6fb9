"""The table that takes a review's answers."""

import csv
import random

import numpy as np
import pytest

import mlic_fast as mf
from mlic_fast.data.tags import answers as module
from mlic_fast.data.tags.answers import Answer, Answers

AWKWARD = ["train", "yes", "1", "a|b", 'say "x", y', "=1+1", "image", "split", "labels", "猫", "x"]


def opened(file, names, sets=(), images=()):
    return Answers(file, names, sets, images, lambda _: None)


def pictures(folder, count=6):
    names = ["a.png", "=b.png", "# c.png", "d, e.png", "sub/a.png", "猫.png"][:count]
    for name in names:
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).touch()
    return [folder / name for name in names]


@pytest.mark.parametrize("seed", range(40))
def test_after_any_answers_the_file_reads_back_as_just_those(tmp_path, seed):
    draw, file, images = random.Random(seed), tmp_path / "table.csv", pictures(tmp_path)
    names = draw.sample(AWKWARD, draw.choice([1, 1, 2, 5]))
    table = opened(file, names, images=images)
    for _ in range(6):
        table.save(
            [Answer(draw.randrange(6), draw.randrange(len(names)), draw.choice([0, 1, -100]))]
        )
        again = opened(file, names, images=images)
        assert (again.targets == table.targets).all() and (again.reviewed == table.reviewed).all()
        data, rows = mf.read_labels(file), np.flatnonzero(table.reviewed.any(1))
        assert data.names == names and list(data.paths) == [images[row] for row in rows]
        assert (data.targets.numpy() == table.targets[rows]).all() and not any(data.splits)
    with file.open(encoding="utf-8-sig") as text:
        assert not any(cell.startswith(("=", "+", "@")) for row in csv.reader(text) for cell in row)


@pytest.fixture
def source(tmp_path):
    pictures(tmp_path)
    rows = ["image,split,patient id,dog,cat", "a.png,train,007,1,-100", "=b.png,test,8,0,1"]
    (file := tmp_path / "labels.csv").write_text("\n".join([*rows, "sub/a.png,val,9,1,1"]))
    return file


def test_it_keeps_unknowns_splits_groups_and_other_labels(source, tmp_path):
    data, file = mf.read_labels(source), tmp_path / "sub/table.csv"
    table = opened(file, ["Dog", "bird"], [data], [tmp_path / "猫.png", tmp_path / "# c.png"])
    table.save([Answer(1, 0, 1), Answer(3, 1, 0)])
    read = mf.read_labels(file)
    assert read.names == ["Dog", "bird", "cat"]
    assert list(read.paths) == [*data.paths, tmp_path / "猫.png"]
    assert read.targets.tolist() == [[1, -100, -100], [1, -100, 1], [1, -100, 1], [-100, 0, -100]]
    assert list(read.splits) == [*data.splits, "train"] and list(read.groups) == [*data.groups, ""]


def test_the_next_review_keeps_the_rows_that_it_does_not_show(source, tmp_path):
    data, file = mf.read_labels(source), tmp_path / "table.csv"
    opened(file, ["dog"], [data]).save([Answer(0, 0, 0)])
    assert opened(file, ["dog"], [data]).targets[0, 0] == 0
    table = opened(file, ["bird"], images=[tmp_path / "猫.png"])
    table.save([Answer(0, 0, 1)])
    assert table.given == 1 and mf.read_labels(file).counts.tolist() == [1, 1, 2]
    assert opened(file, ["dog"], [data]).reviewed[:3, 0].tolist() == [True, False, False]


def test_a_table_that_a_spreadsheet_saved_goes_on(source, tmp_path):
    data, file = mf.read_labels(source), tmp_path / "table.csv"
    (table := opened(file, ["dog"], [data])).save([Answer(1, 0, 1)])
    header, *rows = file.read_text("utf-8-sig").replace(",", ";").splitlines()
    file.write_text("\n".join([header, *reversed(rows)]), "utf-8")
    again = opened(file, ["dog"], [data])
    assert (again.targets == table.targets).all() and (again.reviewed == table.reviewed).all()


def test_cannot_tell_withdraws_a_label_for_good(source, tmp_path):
    data, file = mf.read_labels(source), tmp_path / "table.csv"
    opened(file, ["dog"], [data]).save([Answer(0, 0, -100)])
    assert opened(file, ["dog"], [data]).targets[:, 0].tolist() == [-100, 0, 1]


def test_a_picture_behind_a_linked_folder_has_one_row(source, tmp_path):
    (tmp_path / "link").symlink_to(tmp_path / "sub")
    table = opened(tmp_path / "t.csv", ["dog"], [mf.read_labels(source)], [tmp_path / "link/a.png"])
    assert len(table.paths) == 3


def test_a_column_that_was_added_is_kept_in_a_copy(source, tmp_path):
    data, file = mf.read_labels(source), tmp_path / "table.csv"
    for row in range(2):
        opened(file, ["dog"], [data]).save([Answer(row, 0, 1)])
    assert not list(tmp_path.glob("*.bak"))
    file.write_text("".join(f"{line},remark\n" for line in file.read_text().splitlines()))
    opened(file, ["dog"], [data]).save([Answer(2, 0, 0)])
    assert "remark" in (tmp_path / "table.csv.1.bak").read_text()


def test_a_table_of_the_users_own_is_kept_as_a_copy(source):
    before = source.read_bytes()
    table = opened(source, ["dog"], [mf.read_labels(source)])
    assert source.read_bytes() == before
    table.save([Answer(0, 0, 0)])
    table.save([Answer(1, 0, 1)])
    assert [file.read_bytes() for file in source.parent.glob("*.bak")] == [before]


def test_another_programs_change_is_never_overwritten(tmp_path):
    file, images = tmp_path / "table.csv", pictures(tmp_path)
    first, second = (opened(file, ["dog"], images=images) for _ in range(2))
    first.save([Answer(0, 0, 1)])
    with pytest.raises(ValueError, match="another program"):
        second.save([Answer(1, 0, 1)])
    assert list(mf.read_labels(file).paths) == images[:1]


def test_what_could_not_be_written_is_not_kept(tmp_path, monkeypatch):
    table = opened(tmp_path / "table.csv", ["dog"], images=pictures(tmp_path))
    table.save([Answer(0, 0, 1)])
    with monkeypatch.context() as patch, pytest.raises(OSError):
        patch.setattr("os.fsync", lambda _: (_ for _ in ()).throw(OSError("disk full")))
        table.save([Answer(0, 0, 0), Answer(1, 0, 1)])
    table.save([Answer(2, 0, 0)])
    assert mf.read_labels(table.file).targets.tolist() == [[1], [0]]


def test_undoing_everything_leaves_no_table(tmp_path):
    table = opened(tmp_path / "table.csv", ["dog"], images=pictures(tmp_path))
    table.save(table.save([Answer(0, 0, 1), Answer(0, 0, 0)]))
    assert not table.file.exists() and not table.reviewed.any()


def test_too_large_a_table_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(module, "MOST_CELLS", 11)
    with pytest.raises(ValueError, match="limit of 11"):
        opened(tmp_path / "table.csv", ["dog", "cat"], images=pictures(tmp_path))
