"""Tables with a column of label names, long tables among them."""

import pytest

from mlic_fast import read_labels
from tests.data.common import PETS, labels_of, notes_of


def table(*cells, header="image,labels"):
    rows = (
        f'{name}.jpg,"{c.replace(chr(34), 2 * chr(34))}"'
        for name, c in zip("abcdef", cells, strict=False)
    )
    return "\n".join([header, *rows])


@pytest.mark.parametrize(
    "separator", [" ", "  ", "|", " | ", "||", ",", ", ", ";", "; ", "，", "、", "；", "\n", "\r\n"]
)
def test_every_separator_gives_the_same_labels(read, separator):
    data = read(table(f"cat{separator}dog", "dog", "", f"bird{separator}cat{separator}"))
    assert data.names == ["bird", "cat", "dog"]
    assert labels_of(data) == PETS
    assert "Kept 1 image with no positive label" in notes_of(data)
    assert "unknown" not in notes_of(data)


def test_an_image_with_unknown_labels_is_not_said_to_lack_them(read):
    data = read("image,cat,dog\na.jpg,1,0\nb.jpg,0,1\nc.jpg,0,-100\n")
    assert "no positive label. An unknown label does not count as absent." in notes_of(data)


@pytest.mark.parametrize(
    "cells",
    [
        ("['cat', 'dog']", "['dog']", "[]", "['bird', 'cat']"),
        ('["cat","dog"]', '["dog"]', "", '["bird","cat"]'),
        ("['cat' 'dog']", "['dog']", "[]", "['bird'\n 'cat']"),
        ("[cat, dog]", "dog", "[ ]", "[bird, cat]"),
        ("('cat', 'dog')", "('dog',)", "()", "('bird', 'cat')"),
        ("{'cat', 'dog'}", "{'dog'}", "set()", "{'bird', 'cat'}"),
        ("[np.str_('cat'), np.str_('dog')]", "['dog']", "[]", "['bird', 'cat']"),
    ],
)
def test_lists_in_brackets(read, cells):
    assert labels_of(read(table(*cells))) == PETS


def test_names_in_lists_keep_their_quotes_commas_and_escapes(read):
    data = read(table("""["Pig's organ soup", 'Cucumber, gourd']""", r'["\u732b", "\ud83d\udc08"]'))
    assert data.names == ["Cucumber, gourd", "Pig's organ soup", "猫", "🐈"]


@pytest.mark.parametrize("cells", [("10 2", "2"), ("[10, 2]", "[2]"), ("[10  2]", "[2]")])
def test_numbers_are_names_and_sort_by_value(read, cells):
    data = read(table(*cells, header="Id,Target"))
    assert (data.names, data.targets.tolist()) == (["2", "10"], [[1, 1], [1, 0]])


def test_class_numbers_that_start_at_0_are_names(read):
    assert read(table("0", "1", "1", "0", "2", header="image,class")).names == ["0", "1", "2"]


@pytest.mark.parametrize(
    ("cells", "names"),
    [
        (("traffic light|car", "light"), ["car", "light", "traffic light"]),
        (("traffic light", "car", "Traffic  light "), ["car", "traffic light"]),
        (("cat dog", "cat dog bird"), ["bird", "cat", "dog"]),
        (("a b c", "a b d", "a c d", "b c d", "a d e", "b c e"), ["a", "b", "c", "d", "e"]),
        (("10 2", "3 4"), ["2", "3", "4", "10"]),
        (("cat dog", "dog cat"), ["cat", "dog"]),
        (('"traffic light" car', "car"), ["car", "traffic light"]),
        (('"Cucumber, gourd", car', "car"), ["car", "Cucumber, gourd"]),
    ],
)
def test_spaces_split_only_on_evidence(read, cells, names):
    assert read(table(*cells)).names == names


@pytest.mark.parametrize(
    ("cells", "row"),
    [
        (("car", "traffic light car", "traffic light", "bus traffic light"), 3),
        (("beer", "red wine", "white wine"), 3),
        (("cat dog", "cat bird"), 2),
        (("red hat", "blue hat", "red shirt", "blue shirt", "red sky", "blue sky"), 2),
        (("rice", "fried rice", "fish soup", "fish curry", "beef soup", "ice cream"), 3),
        (("cat|dog", "dog", "cat;bird"), 4),
        (("cat|dog", "bird, cat"), 3),
        (("cat|dog", "bird\ncat"), 3),
        (("Tomato", "Cucumber, gourd", "Leek", "Pea"), 3),
    ],
)
def test_an_ambiguous_split_names_the_flag(read, cells, row):
    with pytest.raises(ValueError, match=f"row {row}, column 'labels'.*--delimiter"):
        read(table(*cells))


@pytest.mark.parametrize(
    ("cells", "delimiter", "names"),
    [
        (("hot dog", "dog"), "none", ["dog", "hot dog"]),
        (("cat dog",), "space", ["cat", "dog"]),
        (("cat dog",), " ", ["cat", "dog"]),
        (("cat+dog", "a|b"), "+", ["a|b", "cat", "dog"]),
        (("cat|dog", "cat, wild"), "|", ["cat", "cat, wild", "dog"]),
        (("cat|dog",), ",", ["cat", "dog"]),  # meant for the columns
    ],
)
def test_delimiter_settles_it(read, cells, delimiter, names):
    assert read(table(*cells), delimiter=delimiter).names == names


ODD_NAMES = ["N/A", "None", "null", "猫", "Pig's organ soup", "Cucumber, gourd", "=1+1", "<b>"]


def test_odd_names_are_kept_in_every_shape(read):
    quoted = [f'"{name}"' for name in ODD_NAMES]
    for text in (
        table("|".join(ODD_NAMES)),
        table(str(ODD_NAMES)),
        " / ".join(["image,label", *(f"a.jpg,{name}" for name in quoted)]),
        f"image,{','.join(quoted)} / a.jpg{',1' * len(quoted)}",
    ):
        assert labels_of(read(text)) == {"a.jpg": set(ODD_NAMES)}


def test_a_column_of_names_that_look_missing_is_kept(read):
    assert read(table("N/A", "None", "null", header="image,label")).names == ["N/A", "None", "null"]


def test_spellings_of_one_label_are_merged_with_a_note(read):
    data = read(table("Cat|caf\u00e9", "cat |CAT|cafe\u0301"))
    assert labels_of(data) == {"a.jpg": {"Cat", "café"}, "b.jpg": {"Cat", "café"}}
    assert "'cat', 'CAT' into 'Cat'" in notes_of(data)


@pytest.mark.parametrize(
    ("cell", "problem"),
    [
        ("['cat', 'dog'", "does not close"),
        ("[{'name': 'cat'}]", "not a plain list"),
        (r"['\x']", "backslash"),
    ],
)
def test_a_bad_list_is_named_by_row_and_column(read, cell, problem):
    with pytest.raises(ValueError, match=f"row 3, column 'labels'.*{problem}"):
        read(table("['cat']", cell, "['dog']"))


def test_a_list_without_quotes_is_not_read_in_pieces(read):
    with pytest.raises(ValueError, match=r"row 2, column 'labels'.*needs quotes"):
        read("image,labels / a.jpg,['cat', 'dog'] / b.jpg,['dog']")


def test_a_name_in_parentheses_is_no_list(read):
    assert read(table("(other)", "cat|dog")).names == ["(other)", "cat", "dog"]


@pytest.mark.parametrize("header", ["labels", "Finding Labels", "TAGS", "className", "hashtags"])
def test_of_several_text_columns_the_header_decides(read, header):
    data = read(f"image,author,{header},num_labels / a.jpg,Ann,cat|dog,2 / b.jpg,Bo,dog,1")
    assert data.names == ["cat", "dog"]
    assert "Left out 2 columns: 'author', 'num_labels'" in notes_of(data)


@pytest.mark.parametrize("header", ["image,place,animals", "image,class,tags"])
def test_else_the_flag_does(read, header):
    text = f"{header} / a.jpg,park,cat|dog"
    with pytest.raises(ValueError, match="--label-column"):
        read(text)
    assert read(text, label_column=header.split(",")[2].upper()).names == ["cat", "dog"]
    assert read(text, label_column="2,3").names == ["cat", "dog", "park"]
    with pytest.raises(ValueError, match="--label-column: there is no column 'pets', only 'image'"):
        read(text, label_column="pets")


def test_the_only_text_column_needs_no_keyword(read):
    assert read("Bild,Jahr,Tiere / a.jpg,2019,cat|dog / b.jpg,2020,dog").names == ["cat", "dog"]


@pytest.mark.parametrize("header", ["image,labels", "image,labels,", "image,tag 1,tag 2", ""])
def test_labels_in_neighbouring_cells(read, header):
    text = f"{header} / a.jpg,cat,dog / b.jpg,dog / c.jpg / d.jpg,bird,cat"
    assert labels_of(read(text)) == PETS


def test_an_unquoted_comma_that_shifts_cells_is_refused(read):
    with pytest.raises(ValueError, match=r"row 3, column 4.*needs quotes"):
        read("image,labels,author / a.jpg,cat,Ann / b.jpg,cat,dog,Bo")


def test_a_long_table_is_merged_per_image(read):
    rows = "a.jpg,cat / b.jpg,dog / a.jpg,dog / c.jpg, / d.jpg,bird / d.jpg,cat / a.jpg,cat"
    data = read(f"image,label / {rows}")
    assert labels_of(data) == PETS
    assert "Merged 7 rows into 4 images" in notes_of(data)


def test_a_long_table_keeps_spaces_in_names(read):
    assert read("image,label / a.jpg,hot dog / a.jpg,dog").names == ["dog", "hot dog"]


OPEN_IMAGES = (
    "ImageID,Source,LabelName,Confidence / 00a1,verification,/m/01,1 / 00a1,verification,/m/02,0"
    " / 00b2,machine,/m/02,0.8 / 00b2,machine,/m/03,0.2"
)


def test_with_confidences_an_absent_pair_is_unknown(read):
    data = read(OPEN_IMAGES)
    assert labels_of(data) == {"00a1": {"/m/01", "/m/03?"}, "00b2": {"/m/01?", "/m/02"}}
    assert data.unknown_counts.tolist() == [1, 0, 1]
    assert labels_of(read(OPEN_IMAGES, blank="negative")) == {"00a1": {"/m/01"}, "00b2": {"/m/02"}}


def test_a_long_table_may_call_its_confidence_present(read):
    data = read("image,label,present / a.jpg,cat,yes / a.jpg,dog,no")
    assert labels_of(data) == {"a.jpg": {"cat"}}


@pytest.mark.parametrize("cell", ["high", "80"])
def test_a_bad_confidence_is_named(read, cell):
    with pytest.raises(ValueError, match=f"row 5, column 'Confidence': '{cell}'"):
        read(OPEN_IMAGES.replace("0.2", cell))


@pytest.mark.parametrize("header", [[], ["image,labels"], ["# image,labels"]])
@pytest.mark.parametrize("place", [0, 1, 4])
@pytest.mark.parametrize(
    "comment", ["# checked by Ann, March", "## by Ann, March", "# e.jpg,fish", "## e.jpg,fish"]
)
def test_a_comment_with_the_separator_in_it_is_left_out(read, header, place, comment):
    rows = [*header, "a.jpg,cat|dog", "b.jpg,dog", "c.jpg,", "d.jpg,bird|cat"]
    rows.insert(place, comment)
    assert labels_of(read("\n".join(rows))) == PETS


def test_a_flag_for_other_tables_gets_a_note(read):
    assert "--blank" in notes_of(read(table("cat|dog", "dog", ""), blank="unknown"))


def test_a_files_name_does_not_stand_in_for_a_split_that_its_rows_lack(tmp_path):
    (file := tmp_path / "train_val.csv").write_text(
        "image,labels,split\na.jpg,cat,train\nb.jpg,dog,extra"
    )
    with pytest.raises(ValueError, match="extra"):
        read_labels(file, split="val")


@pytest.mark.parametrize(
    ("rare", "count", "noted"),
    [("dgo", 1, True), ("Dogs", 2, True), ("dgo", 3, False), ("fog", 1, False)],
)
def test_a_rare_label_beside_a_common_one_may_be_a_slip(read, rare, count, noted):
    labels = ["dog|cat"] * 20 + [rare] * count
    data = read(" / ".join(["image,labels", *(f"{i}.jpg,{cell}" for i, cell in enumerate(labels))]))
    assert rare in data.names
    assert (f"slips: {rare!r} for 'dog'." in " ".join(data.notes)) == noted
