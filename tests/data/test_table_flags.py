"""Tables with a 0/1 column per label."""

import pytest

from mlic_fast import UNKNOWN
from tests.data.common import PETS, labels_of, notes_of

CLEAN = "image,dog,cat,bird / a.jpg,1,1,0 / b.jpg,1,0,0 / c.jpg,0,0,0 / d.jpg,0,1,1"


def spelled(one, zero, separator=","):
    return CLEAN.translate({ord("1"): one, ord("0"): zero, ord(","): separator})


@pytest.mark.parametrize(
    "spelling",
    [
        ("1", "0"),
        ("1.0", "0.0"),
        ("TRUE", "FALSE"),
        ("Yes", "no"),
        ("WAHR", "FALSCH", ";"),
        ("1", "0", ", "),
        ("1,0", "0,0", ";"),
        ("1.0E+00", "0", "\t"),
        ("１．０", "０"),
        ("1", "-1"),
        ("1", "−1"),
        ("1", ""),
        ("x", ""),
    ],
)
def test_every_spelling_gives_the_same_labels(read, spelling):
    data = read(spelled(*spelling))
    assert data.names == ["dog", "cat", "bird"]
    assert labels_of(data) == PETS


def test_other_columns_are_listed_as_left_out(read):
    data = read(
        ",Path,Age,View,Stage,cat,dog,,num_animals,is_valid,Notes"
        " / 0,a.jpg,61,PA,II,1,1,1,2,0, / 1,b.jpg,1,AP,I,0,1,0,1,1,"
    )
    assert labels_of(data) == {"a.jpg": {"cat", "dog"}, "b.jpg": {"dog"}}
    assert (
        "Left out 8 columns: 'column 1 (no header)', 'Age', 'View', 'Stage', "
        "'column 8 (no header)', 'num_animals', 'is_valid', 'Notes'."
    ) in data.notes


def test_headers_that_hold_keywords_are_labels_too(read):
    names = ["class_1", "price tag", "picture", "train"]
    assert read(f"id,{','.join(names)} / x1,1,0,1,0 / x2,0,1,0,1").names == names


def test_a_label_that_never_occurs_is_kept_with_a_note(read):
    data = read("image,cat,fox,dog / a.jpg,1,, / b.jpg,,,1")
    assert data.targets.tolist() == [[1, 0, 0], [0, 0, 1]]
    assert "Never positive: 'fox'." in data.notes


def test_two_columns_of_one_label_are_merged(read):
    data = read("image,Cat,dog,cat / a.jpg,1,0,0 / b.jpg,0,0,1 / c.jpg,0,1,0")
    assert (data.names, data.counts.tolist()) == (["Cat", "dog"], [2, 1])


MEDICAL = "Path,No Finding,Edema,Fracture / a.jpg,1,0, / b.jpg,,-1.0,1.0 / c.jpg,,,0 / d.jpg,,1,-1"


def test_blanks_and_minus_one_are_unknown_beside_zeros(read):
    data = read(MEDICAL)
    assert labels_of(data) == {
        "a.jpg": {"No Finding", "Fracture?"},
        "b.jpg": {"Edema?", "Fracture"},
        "c.jpg": {"Edema?"},
        "d.jpg": {"Edema", "Fracture?"},
    }
    assert "Blank cells are unknown (2 in 'Edema', 'Fracture'); --blank" in notes_of(data)
    assert "Blank cells are negative (3 in 'No Finding')" in notes_of(data)
    assert "Cells of -1 are unknown (2 in 'Edema', 'Fracture'); --minus-one" in notes_of(data)


@pytest.mark.parametrize(("blank", "minus_one"), [("negative", "Positive"), (0, 1), ("0", "1")])
def test_options_remap_them(read, blank, minus_one):
    data = read(MEDICAL, blank=blank, minus_one=minus_one)
    assert data.targets.tolist() == [[1, 0, 0], [0, 1, 1], [0, 0, 0], [0, 1, 1]]


def test_options_also_make_them_unknown(read):
    assert read(spelled("1", ""), blank=UNKNOWN).unknown_counts.tolist() == [2, 2, 3]
    assert read(spelled("1", "-1"), minus_one="unknown").unknown_counts.tolist() == [2, 2, 3]
    with pytest.raises(ValueError, match="--blank must be negative, positive or unknown"):
        read(CLEAN, blank="skip")


def test_without_zeros_minus_one_is_negative_and_blank_unknown(read):
    data = read("image,cat,dog / a.jpg,1, / b.jpg,-1,1 / c.jpg,NaN,-1")
    assert data.targets.tolist() == [[1, UNKNOWN], [0, 1], [UNKNOWN, 0]]


@pytest.mark.parametrize("cell", ["maybe", "2", "0.5", "#DIV/0!", "x"])
def test_a_bad_cell_is_named_by_row_and_column(read, cell):
    with pytest.raises(ValueError, match=f"row 5, column 'cat': '{cell}' is not 0, 1"):
        read("Pets / " + CLEAN.replace("c.jpg,0,0", f"c.jpg,0,{cell}"))


@pytest.mark.parametrize("choice", ["dog,cat", "DOG..cat", "2..3"])
def test_label_column_picks_some(read, choice):
    assert read(CLEAN, label_column=choice).names == ["dog", "cat"]


BOTH = "Id,Genre,N/A,Film Noir,War,verified / t1,\"['N/A']\",1,0,0,1 / t2,\"['Film Noir']\",0,1,0,1"


def test_both_shapes_give_one_reading(read):
    data = read(BOTH)
    assert data.names == ["N/A", "Film Noir", "War"]
    assert data.targets.tolist() == [[1, 0, 0], [0, 1, 0]]


def test_both_shapes_must_agree(read):
    text = BOTH.replace("0,1,0,1", "1,1,0,1")
    with pytest.raises(ValueError, match=r"row 3, column 'N/A'.*contradicts.*--label-column"):
        read(text)
    assert read(text, label_column="Genre").counts.tolist() == [1, 1]


def test_unrelated_flags_beside_lists_are_left_out(read):
    data = read("image,tags,cat,checked / a.jpg,cat|dog,1,1 / b.jpg,dog,0,0")
    assert data.names == ["cat", "dog"]


@pytest.mark.parametrize(
    "text",
    [
        "image,class,cat,dog / a.jpg,indoor,1,0 / b.jpg,outdoor,0,1",
        "image,animals,checked / a.jpg,cat|dog,1 / b.jpg,dog,0",
    ],
)
def test_two_possible_readings_name_the_flag(read, text):
    with pytest.raises(ValueError, match=r"may be in column.*--label-column"):
        read(text)


def test_columns_of_numbers_need_a_header(read):
    with pytest.raises(ValueError, match="need a header row"):
        read(CLEAN.partition(" / ")[2])
