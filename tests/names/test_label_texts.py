import pytest

from mlic_fast.data.label_texts import label_texts

WANTED = {"dog": ["dog"], "mouse": ["computer mouse", "trackball"], "café": ["café"]}


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("names.txt", "dog\nmouse: computer mouse | trackball\ncafé\n"),
        ("names.txt", "\ufeff dog \r\n\r\nmouse:\tcomputer mouse|trackball|\r\ncafé:"),
        ("names.txt", "dog\nmouse: computer mouse\ncafé\nMouse: trackball\ndog"),
        ("names.txt", "# my tags\n- dog\n* mouse: computer mouse | trackball\n• café"),
        ("names.csv", "name,description\ndog,\nmouse,computer mouse | trackball\ncafé,\n,\n"),
        (
            "names.csv",
            'sep=;\nMine\nid;Synonyms;Class;text\n1;;dog\n2;"computer\nmouse";mouse;trackball\n3;;café',
        ),
        ("names.tsv", "Label\tText 1\tText 2\ndog\nmouse\tcomputer mouse\ttrackball\ncafé\n"),
    ],
)
def test_a_file_gives_each_label_its_texts(tmp_path, name, text):
    (tmp_path / name).write_bytes(text.encode())
    assert label_texts(tmp_path / name) == WANTED


def test_so_does_a_dict():
    assert label_texts({"dog": "", "mouse": WANTED["mouse"], "café": None}) == WANTED


def test_a_name_may_hold_a_colon_or_a_comma(tmp_path):
    (file := tmp_path / "names.txt").write_text("16:9 screen\nsalt, coarse: grains, white\n")
    assert label_texts(file) == {"16:9 screen": ["16:9 screen"], "salt, coarse": ["grains, white"]}


def test_a_line_that_may_be_two_names_is_refused(tmp_path):
    (file := tmp_path / "names.txt").write_text("dog, cat\n")
    with pytest.raises(ValueError, match="has a comma"):
        label_texts(file)


def test_only_one_column_needs_no_header(tmp_path):
    (file := tmp_path / "names.csv").write_text('dog\n"salt, coarse"\n')
    assert list(label_texts(file)) == ["dog", "salt, coarse"]
    file.write_text("1,dog\n2,cat\n")
    with pytest.raises(ValueError, match="needs the header"):
        label_texts(file)


def test_a_yolo_file_gives_its_classes(tmp_path):
    (file := tmp_path / "data.yaml").write_text("names:\n  0: dog\n  1: cat\n")
    assert list(label_texts(file)) == ["dog", "cat"]


@pytest.mark.parametrize("encoding", ["utf-16", "cp1252"])
def test_another_encoding_must_be_named(tmp_path, encoding):
    (file := tmp_path / "names.txt").write_text("café\n", encoding)
    with pytest.raises(ValueError, match="--encoding"):
        label_texts(file)
    assert list(label_texts(file, encoding)) == ["café"]


@pytest.mark.parametrize(
    ("names", "said"),
    [([], "at least one"), ([" "], "name"), ("dog", "in a list"), (["x" * 1001], "over 1,000")],
)
def test_what_is_no_list_of_names_is_refused(names, said):
    with pytest.raises(ValueError, match=said):
        label_texts(names)
