"""Damaged and outsized files, of the kinds that fuzzing looks for. Each is refused by name."""

import gzip
import io
import json
import zipfile

import numpy as np
import openpyxl
import pytest

from mlic_fast.data import label_vectors, read_labels
from tests.data.common import labels_of
from tests.fuzz import samples

SHEET = "xl/worksheets/sheet1.xml"
LONG_NUMBER = "9" * 5000  # int() refuses it


def npy(array, old=b"", new=b""):
    np.save(buffer := io.BytesIO(), array)
    assert old in buffer.getvalue()
    return buffer.getvalue().replace(old, new, 1)


def workbook(part, old, new):
    source = zipfile.ZipFile(io.BytesIO(samples.workbook()))
    assert old in source.read(part)
    with zipfile.ZipFile(buffer := io.BytesIO(), "w", zipfile.ZIP_DEFLATED, compresslevel=3) as out:
        for name in source.namelist():
            content = source.read(name)
            out.writestr(name, content.replace(old, new, 1) if name == part else content)
    return buffer.getvalue()


def coco(name):
    return samples.COCO.replace(b'"dog"', json.dumps(name).encode())


VECTORS = {
    "corrupt.txt.gz": (gzip.compress(b"cat 1 2\n")[:10] + b"\xff" * 20, "not a whole gzip"),
    "cut.txt.gz": (gzip.compress(b"cat 1 2\n")[:-9], "not a whole gzip"),
    "endless.txt.gz": (gzip.compress(b"x" * 2**21), "line 1 is past the limit"),
    "endless.bin.gz": (gzip.compress(b"1 2\n" + b"x" * 2**22), "word is past the limit"),
    "no_width.bin": (b"1 0\ncat ", "not binary word2vec"),
    "no_width.npy": (npy(np.zeros((1, 0))), "no numbers"),
    "large.npy": (npy(np.full((1, 2), 1e300)), "too large for float32"),
    "text.npy": (b"cat 1 2 3 4 5\n", "not a whole .npy"),
    "header.npy": (npy(np.ones((1, 2)), b"}", b"("), "not a whole .npy"),
    "shape.npy": (npy(np.ones((1, 2)), b"2), }" + b" " * 12, b"9" * 13 + b"), }"), "not a whole"),
    "pickle.npy": (npy(np.array([[{}]])), "plain numbers"),
}


@pytest.mark.parametrize("name", VECTORS)
def test_vectors(tmp_path, name):
    content, message = VECTORS[name]
    (tmp_path / name).write_bytes(content)
    with pytest.raises(ValueError, match=f"{name}: .*{message}"):
        label_vectors(tmp_path / name, ["cat"])


@pytest.mark.parametrize(
    ("part", "old", "new"),
    [
        (SHEET, b"<v>48</v>", b"<v>x</v>"),
        (SHEET, b'r="A2" s="1"', b'r="A2" s="99"'),
        (SHEET, b'r="B2"', b'r="2"'),
        (SHEET, b'<row r="3"', b'<row r="999999999"'),
        ("xl/workbook.xml", b"sheetId", b"sheet"),
        ("xl/styles.xml", b"<font>", b'<font x="1">'),
        ("[Content_Types].xml", b"sheet.main", b"sheet.other"),
    ],
)
def test_a_workbook_with_a_damaged_part(read, monkeypatch, part, old, new):
    monkeypatch.setattr("mlic_fast.data.readers.table.workbook._SHEET_ROWS", 1000)
    with pytest.raises(
        ValueError, match=r"l\.xlsx: not an \.xlsx workbook, or one that is damaged"
    ):
        read(workbook(part, old, new), "l.xlsx")


def test_a_workbook_that_unpacks_to_far_more(read, monkeypatch):
    monkeypatch.setattr("mlic_fast.data.readers.table.workbook._FREE_BYTES", 2**20)
    with pytest.raises(ValueError, match=r"unpacks to .* times its size"):
        read(workbook(SHEET, b"<sheetData>", b"<sheetData>" + b" " * 2**24), "l.xlsx")


def test_a_formatted_cell_far_from_the_table_is_nothing(read):
    book = openpyxl.Workbook()
    for row in (["image", "labels"], ["a.jpg", "cat"], [], ["b.jpg", "dog"]):
        book.active.append(row)
    book.active["XFD100000"].number_format = "0.0"
    book.save(buffer := io.BytesIO())
    assert labels_of(read(buffer.getvalue(), "l.xlsx")) == {"a.jpg": {"cat"}, "b.jpg": {"dog"}}


def test_one_row_cannot_widen_all_the_others(read):
    with pytest.raises(ValueError, match=r"a row has 90,002 cells.*stray cell"):
        read("image,labels / " + "a.jpg,cat / " * 50_000 + "b.jpg,dog" + "," * 90_000)


def test_rows_keep_their_numbers_after_many_empty_ones(read):
    with pytest.raises(ValueError, match="row 603, column 'cat'"):
        read("image,cat / a.jpg,1" + " / " * 601 + "b.jpg,yse / c.jpg,0")


def test_a_cell_of_many_line_breaks_takes_no_quadratic_time(read):
    assert read('image,labels / a.jpg,"cat' + "\r" * 130_000 + '|dog"').names == ["cat", "dog"]


def test_a_cell_past_the_limit_of_csv_is_read_as_typed(read):
    cell = b'<c r="E3" t="str"><v>"' + b"x" * 140_000 + b"</v></c></row></sheetData>"
    content = workbook(SHEET, b"</row></sheetData>", cell)
    assert '"' + "x" * 140_000 in read(content, "l.xlsx", label_column="5", delimiter="|").names


def test_very_long_numbers(read):
    data = read(f"image,labels / a.jpg,{LONG_NUMBER}|10 / b.jpg,9")
    assert data.names == ["9", "10", LONG_NUMBER]
    with pytest.raises(ValueError, match="not valid JSON"):
        read(samples.COCO.replace(b"7.0", LONG_NUMBER.encode()), "l.json")


@pytest.mark.parametrize(
    ("name", "content"), [("l.json", coco("\ud800")), ("l.csv", rb"id,labels|a,['\ud800']")]
)
def test_a_name_that_could_not_be_saved(read, name, content):
    with pytest.raises(ValueError, match="half a character"):
        read(content.replace(b"|", b"\n"), name)


@pytest.mark.parametrize(
    ("files", "path"),
    [
        ({"l.json": coco("\u200b")}, "l.json"),
        (samples.HVECS | {"esp_dictionary.txt": "cat\n\u200b\n".encode()}, ""),
        (samples.VOC_LISTS | {"ImageSets/Main/_train.txt": b"a 1\nb 1\n"}, ""),
    ],
)
def test_an_invisible_name_does_not_pass_its_images_to_another_label(tmp_path, files, path):
    for name, content in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_bytes(content)
    with pytest.raises(ValueError, match="no visible name"):
        read_labels(tmp_path / path)


def test_an_invisible_header_is_none(read):
    data = read("image,cat,\u200b / a.jpg,0,1 / b.jpg,1,0")
    assert labels_of(data) == {"a.jpg": set(), "b.jpg": {"cat"}}


def test_xml_entities_neither_multiply_nor_read_files(tmp_path):
    (tmp_path / "name").write_text("cat")
    doubling = "".join(f'<!ENTITY e{i} "&e{i + 1};&e{i + 1};">' for i in range(40))
    for entities in (
        doubling + '<!ENTITY e40 "xxxxxxxx">',
        f'<!ENTITY e0 SYSTEM "{tmp_path}/name">',
    ):
        body = "<annotation><object><name>&e0;</name></object></annotation>"
        (tmp_path / "a.xml").write_text(f"<!DOCTYPE annotation [{entities}]>{body}")
        with pytest.raises(ValueError, match=r"a\.xml is not valid XML"):
            read_labels(tmp_path)
