"""What `predict` writes is never read back as the user's labels, unless that is asked for."""

import pytest

from benchmarks.jobs.forms import FORMS
from mlic_fast import read_labels
from mlic_fast.data import find_images
from mlic_fast.data.tags.sidecars import Sidecars
from mlic_fast.data.tags.table import table_writer
from mlic_fast.training.sources import read_sets
from tests.data.common import PETS, labels_of, make_images
from tests.data.test_forms import BOX, LISTS, files, put


def tag(root, way, tags):
    if way == "table":
        with table_writer(root / "tags.csv") as add:
            for image in find_images(root):
                add(image, tags)
    else:
        writer = Sidecars(way, "merge")
        assert all(c.action != "failed" for i in find_images(root) for c in writer.write(i, tags))


@pytest.mark.parametrize("way", ["xmp", "txt", "table"])
@pytest.mark.parametrize("form", FORMS)
def test_tagging_a_labelled_folder_twice_changes_nothing(tmp_path, form, way):
    FORMS[form](tmp_path, LISTS, put)
    before = read_labels(tmp_path)
    for tags in (["cat", "sofa"], ["dog", "lamp"]):
        tag(tmp_path, way, tags)
        after = read_labels(tmp_path)
        assert (labels_of(after), after.notes) == (labels_of(before), before.notes)


@pytest.mark.parametrize("way", ["xmp", "txt", "table"])
def test_predictions_alone_are_read_only_when_asked_for(tmp_path, way):
    make_images(tmp_path, *PETS)
    tag(tmp_path, way, ["cat"])
    with pytest.raises(ValueError, match="--predicted"):
        read_labels(tmp_path)
    assert labels_of(read_labels(tmp_path, predicted=True)) == {name: {"cat"} for name in PETS}


def test_a_table_counts_once_it_is_corrected_and_not_when_it_is_only_saved(tmp_path):
    files(tmp_path, {"a.jpg": None, "a.txt": "dog", "b.jpg": None})
    tag(tmp_path, "table", ["cat"])
    text = (table := tmp_path / "tags.csv").read_text("utf-8-sig")
    assert read_labels(table).names == ["cat"]
    header, *rows = text.replace(",", ";").splitlines()
    table.write_text("\n".join([header, *reversed(rows)]))
    assert read_labels(tmp_path).names == ["dog"]
    table.write_text(text.replace("cat", "bird"))
    assert read_labels(tmp_path).names == ["bird"]


@pytest.mark.parametrize("existing", ["merge", "replace"])
def test_a_tag_that_was_deleted_from_a_text_stays_deleted(tmp_path, existing):
    (photo,) = make_images(tmp_path, "a.jpg")
    Sidecars("txt").write(photo, ["cat", "dog"])
    (tmp_path / "a.txt").write_text("dog\n")
    Sidecars("txt", existing).write(photo, ["cat", "dog", "sofa"])
    assert (tmp_path / "a.txt").read_text() == "dog, sofa\n"


def test_a_prediction_that_stands_beside_a_later_label_is_unknown(tmp_path):
    files(tmp_path, {"a.jpg": None, "b.jpg": None, "b.txt": "cat, sofa"})
    Sidecars("txt").write(tmp_path / "a.jpg", ["cat", "sofa"])
    (tmp_path / "a.txt").write_text("cat, dog")
    assert labels_of(read_labels(tmp_path))["a.jpg"] == {"cat?", "dog"}


@pytest.mark.parametrize("existing", ["merge", "replace"])
def test_tags_stay_out_of_yolos_boxes(tmp_path, existing):
    files(tmp_path, {"a.jpg": None, "a.txt": f"0{BOX}", "b.jpg": None, "classes.txt": "dog"})
    writer = Sidecars("txt", existing)
    actions = [writer.write(tmp_path / name, ["cat"])[0].action for name in ("a.jpg", "b.jpg")]
    assert actions == ["failed", "created"]
    assert labels_of(read_labels(tmp_path)) == {"a.jpg": {"dog"}, "b.jpg": set()}
    assert labels_of(read_labels(files(tmp_path, {"b.txt": f"0{BOX}"})))["b.jpg"] == {"dog"}


def test_stray_notes_do_not_outrank_a_folder_for_each_label(tmp_path):
    files(tmp_path, dict.fromkeys(f"{name}/{at}.jpg" for name in ("cat", "dog") for at in range(5)))
    files(tmp_path, {"cat/0.txt": "at the lake", "dog/1.txt": "his first day"})
    assert read_labels(tmp_path).names == ["cat", "dog"]
    assert read_labels(files(tmp_path, {"dog/1.txt": "at the lake"})).names == ["at the lake"]


def test_a_text_sidecar_with_the_whole_name_is_the_one_that_is_written(tmp_path):
    files(tmp_path, {"a.png": None, "a.png.txt": "hat\nscarf\n"})
    assert [change.action for change in Sidecars("txt").write(tmp_path / "a.png", ["x"])] == [
        "kept"
    ]
    Sidecars("txt", "merge").write(tmp_path / "a.png", ["boat"])
    assert [file.read_text() for file in tmp_path.glob("*.txt")] == ["hat\nscarf\nboat\n"]


@pytest.mark.parametrize(
    ("text", "tags"),
    [
        *((text, {"cat", "dog"}) for text in ("cat; dog", "cat|dog", "cat;dog;", "cat\tdog")),
        ("cat, dog; bird", {"cat", "dog", "bird"}),
        ('"a;b"|dog', {"a;b", "dog"}),
        ("steins;gate, ;), :|", {"steins;gate", ";)", ":|"}),
        (";)\n|_|", {";)", "|_|"}),
    ],
)
def test_the_signs_between_tags(tmp_path, text, tags):
    files(tmp_path, {"a.jpg": None, "a.txt": text})
    assert labels_of(read_labels(tmp_path)) == {"a.jpg": tags}
    Sidecars("txt", "merge").write(tmp_path / "a.jpg", ["new", "x|y"])
    assert labels_of(read_labels(tmp_path, predicted=True)) == {"a.jpg": {*tags, "new", "x|y"}}


@pytest.mark.parametrize("given", ["cat", "."])
def test_the_folder_of_one_label_says_what_it_lacks(tmp_path, given):
    make_images(tmp_path, "cat/a.jpg", "cat/b.jpg")
    with pytest.raises(ValueError, match=r"examples of 'cat'.*pictures without it"):
        read_labels(tmp_path / given)


def test_the_folder_of_one_label_joins_other_data_as_its_negatives(tmp_path):
    files(tmp_path, dict.fromkeys(["pets/cat/a.jpg", "pets/dog/b.jpg", "rex/c.jpg", "rex/d.jpg"]))
    sources = [tmp_path / "pets", tmp_path / "rex"]
    data, _ = read_sets(read_labels, sources, None, None, None, "negative")
    assert list(labels_of(data).values()) == [{"cat"}, {"dog"}, {"rex"}, {"rex"}]
    assert "Never negative" not in " ".join(data.notes)
    with pytest.raises(ValueError, match="--absent negative"):
        read_sets(read_labels, sources, None, None, None)
