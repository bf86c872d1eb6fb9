import json
import shutil

from mlic_fast.data import read_labels
from tests.fixtures import make_squares


def test_neighbours_share_the_querys_labels_and_leave_it_out(cli, trained_run, squares):
    data = read_labels(squares)
    row = int((data.targets.sum(1) == 1).nonzero()[0])
    query, label = data.paths[row], data.names[data.targets[row].argmax()]
    found = json.loads(cli("similar", trained_run, query, squares, "--json", "--top-k", 3).out)
    assert len(found) == 3 and str(query) not in [each["image"] for each in found]
    assert found[0]["labels"] == [label]
    table = cli("similar", trained_run, query, squares).out.splitlines()
    assert table[2].split() == [f"{found[0]['similarity']:.3f}", found[0]["image"], label]


def test_a_plain_folder_with_a_copy_and_a_broken_file(cli, trained_run, tmp_path):
    make_squares(tmp_path, 4).unlink()
    shutil.copy(tmp_path / "000.png", tmp_path / "copy.png")
    (tmp_path / "001.png").write_text("no picture")
    outcome = cli("similar", trained_run, tmp_path / "000.png", tmp_path, "--json")
    found = json.loads(outcome.out)
    assert len(found) == 3 and "001.png" in outcome.err
    assert found[0]["image"].endswith("copy.png") and found[0]["similarity"] > 0.9999
    assert found[0]["labels"] is None


def test_a_missing_query_or_collection_is_named(cli, trained_run, squares):
    outcome = cli("similar", trained_run, "absent.png", squares)
    assert outcome.code == 2 and "absent.png: file not found" in outcome.err
    outcome = cli("similar", trained_run, squares.parent / "000.png", "absent.csv")
    assert outcome.code == 2 and "absent.csv" in outcome.err
