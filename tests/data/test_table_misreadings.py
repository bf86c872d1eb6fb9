"""Tables that invite a wrong reading. Each gets the right one, or a message with the flag."""

import itertools

import openpyxl
import pytest

from mlic_fast import read_labels
from tests.data.common import PETS, labels_of, notes_of, shown_flags
from tests.data.test_table_files import workbook
from tests.data.test_table_lists import table


def rows_of(cells):
    return "\n".join(["image,labels", *(f'{i}.jpg,"{cell}"' for i, cell in enumerate(cells))])


@pytest.mark.parametrize(
    ("text", "flags"),
    [
        ("id,My tags / a.jpg,x|y", ("id", "My tags", "|")),
        ("a.jpg,x,y / b.jpg,y", ("1", "2..3", "none")),
        ('file,a,b,age,"c, d" / a.jpg,1,0,31,1', ("file", "a..b,5")),
    ],
)
def test_the_schema_is_shown_as_flags(read, text, flags):
    assert tuple(shown_flags(read(text)).values()) == flags


@pytest.mark.parametrize("column", ["choice", "animals"])
@pytest.mark.parametrize(
    "several", ['"{""choices"": [""%s"", ""%s""]}"', "\"{'choices':['%s','%s']}\""]
)
def test_label_studios_export(read, column, several):
    rows = [
        f"annotation_id,annotator,{column},created_at,id,image,lead_time",
        f"1,1,{several % ('cat', 'dog')},today,11,/data/upload/1/a.jpg,3.5",
        '2,1,"cat, wild",today,12,/data/upload/1/b.jpg,4.5',
    ]
    assert labels_of(read("\n".join(rows))) == {"a.jpg": {"cat", "dog"}, "b.jpg": {"cat, wild"}}


@pytest.mark.parametrize("cell", ['{"cat": 1, "dog": 0}', "{'tags': ['cat']}", '[{"choices": []}]'])
def test_other_json_among_plain_cells_is_refused(read, cell):
    with pytest.raises(ValueError, match=r"row 5.*not a plain list"):
        read(table("cat", "dog", "bird", cell))


@pytest.mark.parametrize(("tag", "separator"), [(";d", ", "), (":|", ", "), ("|_|", ";")])
def test_a_sign_in_one_tag_does_not_become_the_separator(read, tag, separator):
    tags = ["red hat", "blue sky", "long hair", "open shirt", "short scarf", "green eyes"]
    lists = [*itertools.combinations(tags, 3), (tags[0], tags[1], tag, tags[4], tags[5])]
    text = rows_of(map(separator.join, lists))
    with pytest.raises(ValueError, match="--delimiter"):
        read(text)
    assert set(read(text, delimiter=separator.strip()).names) == {*tags, tag}


def test_names_with_commas_are_kept_beside_a_rare_bar(read):
    data = read(table("Portrait, male", "Portrait, female", "Portrait, male|Portrait, female"))
    assert data.names == ["Portrait, female", "Portrait, male"]


@pytest.mark.parametrize(
    "cell", ['"Weird Al" Yankovic|dog', 'dog|"Weird Al" Yankovic', '12" vinyl|dog']
)
@pytest.mark.parametrize("separator", ",\t;")
def test_quotes_in_a_name_stay_as_typed(read, cell, separator):
    expected = {"a.jpg": set(cell.split("|"))}
    assert labels_of(read(table(cell))) == expected
    assert labels_of(read(f"image{separator}labels / a.jpg{separator}{cell}")) == expected


def test_a_quote_that_is_never_closed_swallows_no_label(read):
    assert labels_of(read(table('"q|dog|cat'))) == {"a.jpg": {'"q', "dog", "cat"}}


def test_quotes_stay_as_typed_below_a_cell_of_several_lines(read):
    data = read('image,labels,note / a.jpg,cat,"one / two" / b.jpg,"Al" Y|dog,"x, y"')
    assert labels_of(data) == {"a.jpg": {"cat"}, "b.jpg": {'"Al" Y', "dog"}}


@pytest.mark.parametrize(
    "text",
    [
        "TRAIN,a.jpg,daisy / TEST,b.jpg,tulip,rose / UNASSIGNED,c.jpg,rose",
        "a.jpg,train,daisy / b.jpg,test,tulip,rose",
        "ml_use,image,flowers / Train,a.jpg,daisy / Test,b.jpg,tulip|rose",
    ],
)
def test_a_column_of_train_and_test_is_the_split(read, text):
    assert read(text).names == ["daisy", "rose", "tulip"]
    assert labels_of(read(text, split="test")) == {"b.jpg": {"tulip", "rose"}}


def test_a_train_can_be_a_label(read):
    assert read("a.jpg,bus,train / b.jpg,car,train").names == ["bus", "car", "train"]


def test_text_on_both_sides_of_the_images_needs_a_header_or_a_flag(read):
    text = "ann,a.jpg,daisy / bo,b.jpg,tulip"
    with pytest.raises(ValueError, match=r"both sides.*--label-column"):
        read(text)
    assert read(text, label_column="3").names == ["daisy", "tulip"]


@pytest.mark.parametrize(
    "cells",
    [
        ("[0, 1, 1]", "[1, 0, 0]"),
        ("[1, 0]", "[0, 1]", "[1, 1]"),
        ("[True, False]", "[False, True]"),
        ("[ True False]", "[False  True]"),
        ("[1. 0. 0.]", "[0. 1. 1.]"),
        ("tensor([1., 0.])", "tensor([0., 1.])"),
        ("1 -1", "-1 1"),
        ("0.9;0.1", "0.2;0.7"),
        ("0101", "1000"),
    ],
)
def test_a_vector_in_a_cell_is_refused(read, cells):
    with pytest.raises(ValueError, match=r"row 2.*0/1 vector"):
        read(table(*cells))


def test_two_numbered_labels_are_no_vector(read):
    assert read(table("0 1", "1", "0")).targets.tolist() == [[1, 1], [0, 1], [1, 0]]


@pytest.mark.parametrize("sign", "#/+&:")
def test_an_unusual_separator_gets_a_note_with_the_flag(read, sign):
    text = table(f"cat{sign}dog", "dog", "", f"bird{sign}cat")
    assert f"'cat{sign}dog', 'bird{sign}cat'; --delimiter" in notes_of(read(text))
    assert labels_of(read(text, delimiter=sign)) == PETS


def test_label_numbers_without_a_header_name_the_flag_that_reads_them(read):
    text = "a.jpg 4 0 / b.jpg 0 / c.jpg 3 5 2"
    with pytest.raises(ValueError, match=r"use --label-column 2\.\.4$"):
        read(text, "list.txt")
    assert labels_of(read(text, "list.txt", label_column="2..4"))["c.jpg"] == {"2", "3", "5"}


@pytest.mark.parametrize(
    ("cells", "doubt"),
    [
        ([f"caption{i}" for i in range(40)], "nearly every label is on one image"),
        (["-->|cat", "::|cat", "cat"], "mostly punctuation"),
    ],
)
def test_a_result_that_looks_misread_must_be_confirmed(read, cells, doubt):
    with pytest.raises(ValueError, match=f"{doubt}.*--delimiter"):
        read(rows_of(cells))
    assert doubt in notes_of(read(rows_of(cells), delimiter="|"))


@pytest.mark.parametrize("error", ["#REF!", "#N/A", "#DIV/0!", "#NAME?"])
def test_a_formulas_error_is_no_label(read, tmp_path, error):
    message = r"row 3, column 'labels'.*formula's error"
    path = workbook(tmp_path, Data=[["image", "labels"], ["a.jpg", "cat|dog"], ["b.jpg", error]])
    with pytest.raises(ValueError, match=message):
        read_labels(path)
    with pytest.raises(ValueError, match=message):
        read(table("cat|dog", error))


def test_excels_escape_of_a_carriage_return(tmp_path):
    rows = [["image", "labels_x000D_"], ["t_x0012_.jpg", "cat_x000D_\ndog_x000D_"]]
    assert labels_of(read_labels(workbook(tmp_path, Data=rows))) == {"t_x0012_.jpg": {"cat", "dog"}}


@pytest.mark.parametrize(
    ("rows", "merged", "expected"),
    [
        ([["a.jpg", "cat"], ["b.jpg"], ["c.jpg"]], "B3:B4", [{"cat"}, {"cat"}, set()]),
        ([["a.jpg", "cat"], [None, "dog"], ["c.jpg", "dog"]], "A3:A4", [{"cat", "dog"}, {"dog"}]),
    ],
)
def test_a_merged_cell_serves_each_of_its_rows(tmp_path, rows, merged, expected):
    book = openpyxl.Workbook()
    for row in [["My labels"], ["image", "labels"], *rows]:
        book.active.append(row)
    book.active.merge_cells("A1:B1")
    book.active.merge_cells(merged)
    book.save(tmp_path / "labels.xlsx")
    assert list(labels_of(read_labels(tmp_path / "labels.xlsx")).values()) == expected


def test_a_rare_bar_in_lists_of_words_is_refused(read):
    lists = [" ".join(words) for words in itertools.combinations("abcdefg", 3)]
    with pytest.raises(ValueError, match="--delimiter"):
        read(rows_of([*lists, "a b :|"]))


@pytest.mark.parametrize(
    "cells",
    [("[0, 1, 1]", "nan", "[1, 0, 0]"), ("array([1, 0], dtype=int8)", "array([0, 1], dtype=int8)")],
)
def test_a_vector_is_known_beside_blanks_and_with_its_type(read, cells):
    with pytest.raises(ValueError, match="0/1 vector"):
        read(table(*cells))


def test_a_sign_between_spaces_is_no_label(read):
    text = table("cat # dog", "dog", "", "bird # cat", "cat", "bird")
    with pytest.raises(ValueError, match="--delimiter"):
        read(text)
    assert read(text, delimiter="#").names == ["bird", "cat", "dog"]


def test_pairs_of_a_name_and_a_score_are_refused(read):
    with pytest.raises(ValueError, match=r"row 2.*not a plain list"):
        read(table("[('cat', 0.9)]", "[('dog', 0.8), ('cat', 0.7)]"))


def test_a_bad_choice_is_named_by_its_row(read):
    with pytest.raises(ValueError, match=r"row 3.*not a plain list"):
        read(table("cat", '{"choices": [["cat", "wild"]]}'))


def test_addresses_without_a_header_are_the_images(read):
    data = read("TRAIN,gs://b/a.jpg,daisy / TEST,gs://b/b.jpg,rose")
    assert labels_of(data) == {"a.jpg": {"daisy"}, "b.jpg": {"rose"}}


def test_a_shown_number_is_never_another_columns_header(read):
    data = read('image,"a, b",2 / a.jpg,1,0 / b.jpg,0,1')
    assert shown_flags(data)["label_column"] == "02..2"
