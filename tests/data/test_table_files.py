"""The ways in which people and spreadsheets save a table."""

import re
import zipfile

import openpyxl
import pytest

from mlic_fast import read_labels
from mlic_fast.data import names
from mlic_fast.data.readers import common
from tests.data.common import PETS, labels_of, make_images, notes_of

SHAPES = {
    "lists": "image,labels\na.jpg,cat|dog\nb.jpg,dog\nc.jpg,\nd.jpg,bird|cat\n",
    "flags": "image,bird,cat,dog\na.jpg,0,1,1\nb.jpg,0,0,1\nc.jpg,0,0,0\nd.jpg,1,1,0\n",
    "long": "image,label\na.jpg,cat\na.jpg,dog\nb.jpg,dog\nc.jpg,\nd.jpg,bird\nd.jpg,cat\n",
}


def each_row(change):
    return lambda text: "".join(",".join(change(row.split(","))) + "\n" for row in text.split())


SAVED = {
    "semicolons": lambda text: text.replace(",", ";").replace("|", ","),
    "tabs": lambda text: text.replace(",", "\t").replace("|", ";"),
    "bars": lambda text: text.replace("|", ";").replace(",", "|"),
    "bom": lambda text: "\ufeff" + text,
    "crlf": lambda text: text.replace("\n", "\r\n"),
    "cr": lambda text: text.replace("\n", "\r"),
    "no last line end": str.strip,
    "empty rows": lambda text: text.replace("\n", "\n\n,\n  \n"),
    "title": lambda text: "Pets, March\n\n" + text,
    "export details": lambda text: "# Exported today\nImages:,4\n" + text,
    "sep line": lambda text: "sep=;\n" + text.replace(",", ";"),
    "group names": lambda text: "File,Animals\n" + text,
    "header case": lambda text: text.replace("image", "IMAGE Name").replace("label", "LABEL"),
    "two files joined": lambda text: text.replace("c.jpg", text.split()[0] + "\nc.jpg"),
    "totals": lambda text: text + "Total,4\n",
    "code fence": lambda text: f"```csv\n{text}```\n",
    "quoted": each_row(lambda cells: [f' "{cell}" ' for cell in cells]),
    "reversed": each_row(reversed),
    "offset": each_row(lambda cells: ["", *cells, ""]),
}


@pytest.mark.parametrize("suffix", [".jpg", ""])
@pytest.mark.parametrize("shape", SHAPES)
def test_saved_files_give_the_clean_result(read, shape, suffix):
    expected = {name.replace(".jpg", suffix): labels for name, labels in PETS.items()}
    for way, save in SAVED.items():
        assert labels_of(read(save(SHAPES[shape]).replace(".jpg", suffix))) == expected, way


def test_a_table_without_a_header_keeps_its_first_row(read):
    assert labels_of(read(SHAPES["lists"].partition("\n")[2])) == PETS
    assert len(read("train_9,haze primary / train_10,primary")) == 2


def test_a_remark_under_the_table_is_no_image(read):
    data = read(SHAPES["flags"] + "\nLast checked in March\n")
    assert labels_of(data) == PETS
    assert "Left out 1 row of totals, comments or headers: 7." in data.notes


def test_a_label_named_picture_does_not_make_a_header(read):
    data = read("image,labels / 00/26,car|picture|road / 00/35,picture")
    assert data.counts.tolist() == [1, 2, 1]


def test_text_files_separated_by_spaces(read):
    assert labels_of(read("a.jpg cat dog / b.jpg dog / c.jpg / d.jpg bird cat", "x.txt")) == PETS
    celeb = read("2 / Bald Young  / a.jpg -1  1 / b.jpg  1 -1", "attributes.txt")
    assert labels_of(celeb) == {"a.jpg": {"Young"}, "b.jpg": {"Bald"}}


@pytest.mark.parametrize(
    ("encoding", "label"), [("cp1252", "café"), ("gbk", "狗"), ("utf-16", "猫"), ("utf-16-le", "a")]
)
def test_other_encodings_name_the_flag(read, encoding, label):
    text = f"image,labels\na.jpg,{label}\n".encode(encoding)
    with pytest.raises(ValueError, match=r"labels.csv.*--encoding"):
        read(text)
    assert read(text, encoding=encoding).names == [label]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "it is empty"),
        ("image,labels", "lists no images"),
        ("image / a.jpg", "no row has two cells"),
        ("image,source,labels / a.jpg,web,", "column 'labels' is empty"),
        ("a.jpg,1 / b.jpg,-1", "need a header row"),
        ("image,width,height / a.jpg,640,480", "no column holds labels"),
        ("image,labels / a.jpg,cat /  / ,dog", "row 4, column 'image': the empty cell"),
        ('image,labels / a.jpg,cat / b.jpg,"dog / c.jpg,cat / ', "row 3 has a quote"),
        ('image,labels / a.jpg,"cat / b.jpg,"dog" / c.jpg,cat', "row 2 has a quote"),
        ("front,back,labels / a.jpg,b.jpg,cat", "--image-column"),
    ],
)
def test_a_bad_table_gets_a_message(read, text, message):
    with pytest.raises(ValueError, match=f"labels.csv: .*{message}"):
        read(text)


def test_the_image_column_is_found_or_named(read):
    text = "id,url,mask,file_name,labels / 7,http://example.org/x.jpg,m.png,a.jpg,cat"
    assert read(text).paths[0].name == "a.jpg"
    assert read(text, image_column="MASK").paths[0].name == "m.png"
    assert read(",cat,dog / x,1,0 / y,0,1").paths[1].name == "y"


def test_many_rows_and_texts_are_stored_exactly(read):
    rows = [f"{i}.jpg,l{i % 300}" + ",extra" * (i == 700) for i in range(800)]
    data = read("\n".join(["image,labels", *rows]))
    assert labels_of(data) == {
        f"{i}.jpg": {f"l{i % 300}", *["extra"] * (i == 700)} for i in range(800)
    }


def test_splits_of_a_table_share_their_labels(read):
    text = "image,labels,Split / a.jpg,cat dog,train / b.jpg,dog,Val / c.jpg,fox,val"
    assert labels_of(read(text, split="train")) == {"a.jpg": {"cat", "dog"}}
    assert labels_of(read(text, split="val")) == {"b.jpg": {"dog"}, "c.jpg": {"fox"}}
    assert read(text, split="val").names == ["cat", "dog", "fox"]
    assert "It has the splits 'train', 'val'." in notes_of(read(text))
    with pytest.raises(ValueError, match=r"no split 'test'; --split can be .*'train'"):
        read(text, split="test")
    with pytest.raises(ValueError, match="has no splits"):
        read(SHAPES["lists"], split="test")


def test_a_folder_stands_for_its_table(read, tmp_path):
    read(SHAPES["lists"], "train.csv")
    assert labels_of(read_labels(tmp_path)) == PETS
    read("image,labels / e.jpg,fox", "test.csv")
    assert read_labels(tmp_path, split="test").names == ["fox"]
    with pytest.raises(ValueError, match=r"several label sets .'test.csv', 'train.csv'"):
        read_labels(tmp_path)


@pytest.mark.parametrize(
    ("module", "limit", "shape", "noun"),
    [
        (common, "MAX_ROWS", "lists", "rows"),
        (names, "MAX_LABELS", "lists", "different labels"),
        (common, "MAX_COLUMNS", "flags", "columns"),
    ],
)
def test_limits_are_refused(read, monkeypatch, module, limit, shape, noun):
    monkeypatch.setattr(module, limit, 2)
    with pytest.raises(ValueError, match=f"more than 2 {noun}, which is the limit"):
        read(SHAPES[shape])


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("absent.csv", {}, "absent.csv: no such file"),
        ("labels.xls", {}, "expected a table"),
        ("labels.xlsx", {}, "not an .xlsx workbook"),
        ("labels.json", {"delimiter": "|"}, "no use for --delimiter"),
        ("labels.csv", {"encoding": "klingon"}, "--encoding: 'klingon'"),
        ("labels.csv", {"images": "absent"}, "--images: absent is not a folder"),
    ],
)
def test_wrong_files_and_options_are_named(tmp_path, name, options, message):
    if name != "absent.csv":
        (tmp_path / name).write_text(SHAPES["lists"])
    with pytest.raises(ValueError, match=message):
        read_labels(tmp_path / name, **options)


def workbook(path, **sheets):
    book = openpyxl.Workbook()
    book.remove(book.active)
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        for row in rows:
            sheet.append(row)
    book.save(path / "labels.xlsx")
    return path / "labels.xlsx"


@pytest.mark.parametrize("shape", SHAPES)
def test_a_workbook_gives_the_clean_result(tmp_path, shape):
    typed = {"": None, "0": 0.0, "1": True}
    rows = [[None, *(typed.get(c, c) for c in row.split(","))] for row in SHAPES[shape].split()]
    path = workbook(tmp_path, About=[["Made by", "us"]], Data=[["Pets"], [], *rows])
    assert labels_of(read_labels(path)) == PETS


def test_sheets_are_splits(tmp_path):
    header = ["image", "labels"]
    path = workbook(tmp_path, Train=[header, ["a.jpg", "cat"]], Test=[header, ["b.jpg", "=1+1"]])
    assert read_labels(path, split="test").names == ["=1+1"]
    with pytest.raises(ValueError, match="--split can be 'Test', 'Train'"):
        read_labels(path)


def test_ids_that_a_workbook_stores_as_numbers_are_found(tmp_path):
    images = make_images(tmp_path, "000048.jpg")
    assert read_labels(workbook(tmp_path, Data=[["id", "labels"], [48, "cat"]])).paths == images


def test_a_formula_gives_its_stored_result(tmp_path):
    rows = [["image", "cat", "dog"], ["a.jpg", 0, 1], ["b.jpg", "=2-1", 0], ["c.jpg", 1, 1]]
    path = workbook(tmp_path, Data=rows)
    with pytest.raises(ValueError, match="row 3, column 'cat': '=2-1'"):
        read_labels(path)
    with zipfile.ZipFile(path) as old, zipfile.ZipFile(tmp_path / "saved.xlsx", "w") as new:
        for name in old.namelist():
            new.writestr(name, re.sub(rb"</f><v ?/>|</f><v></v>", b"</f><v>1</v>", old.read(name)))
    assert read_labels(tmp_path / "saved.xlsx").targets.tolist() == [[0, 1], [1, 0], [1, 1]]
