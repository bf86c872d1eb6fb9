"""Tags that are written beside images and into a table, and what is never lost on the way."""

import json
import shutil
import subprocess

import pytest
from lxml import etree

from mlic_fast import read_labels
from mlic_fast.data.tags import xmp
from mlic_fast.data.tags.packet import Packet
from mlic_fast.data.tags.sidecars import Sidecars
from mlic_fast.data.tags.table import table_writer
from tests.data.common import labels_of, make_images

TAGS = ["R&D <1>", "Cucumber, gourd", "猫", "猫、狗", '"Al" Y', "a|b", "=1+1", "007", "no", "[x]"]
EDITED = """<?xpacket begin="\ufeff" id="W5M0MpCehiHzreSzNTczkc9d"?>
<x:xmpmeta xmlns:x="adobe:ns:meta/"><!-- mine -->
 <rdf:RDF xmlns:rdf="http://www.w3.org/1999/02/22-rdf-syntax-ns#">
  <rdf:Description rdf:about="" xmlns:dc="http://purl.org/dc/elements/1.1/"
    xmlns:xmp="http://ns.adobe.com/xap/1.0/" xmp:Rating="4" xmp:Label="one&#xA;two">
   <dc:subject>
    <rdf:Bag>
     <rdf:li>Grandma</rdf:li>
     <rdf:li>CAT</rdf:li>
    </rdf:Bag>
   </dc:subject>
  </rdf:Description>
 </rdf:RDF>
</x:xmpmeta>
<?xpacket end="w"?>""".encode()


@pytest.fixture
def photo(tmp_path):
    return make_images(tmp_path, "photo.jpg")[0]


def exiftool(*arguments):
    if not shutil.which("exiftool"):
        pytest.skip("make test could not install exiftool")
    return subprocess.check_output(["exiftool", "-quiet", *map(str, arguments)])


def actions(sidecars, photo, *tags):
    return [(change.file.name, change.action) for change in sidecars.write(photo, tags)]


@pytest.mark.parametrize("kind", ["xmp", "txt"])
@pytest.mark.parametrize("tags", [TAGS, [], *([tag] for tag in TAGS)])
def test_any_tag_survives_a_sidecar(tmp_path, kind, tags):
    photo, other = make_images(tmp_path, "photo.jpg", "other.jpg")
    before = photo.read_bytes()
    Sidecars(kind).write(photo, tags)
    Sidecars(kind).write(other, ["cat"])
    data = read_labels(tmp_path, predicted=True)
    assert labels_of(data) == {"photo.jpg": set(tags), "other.jpg": {"cat"}}
    assert photo.read_bytes() == before and len(list(tmp_path.glob("[!.]*"))) == 4


def test_all_else_in_an_xmp_sidecar_stays(photo):
    (file := photo.with_suffix(".xmp")).write_bytes(EDITED)
    file.chmod(0o640)
    assert actions(Sidecars("xmp"), photo, "cat", "dog") == [("photo.xmp", "updated")]
    expected = EDITED.replace(b"CAT</rdf:li>", b"CAT</rdf:li>\n     <rdf:li>dog</rdf:li>")
    ours, theirs = (etree.fromstring(c).getroottree() for c in (file.read_bytes(), expected))
    for added in ours.getroot()[1][1:]:  # the second list, and the record
        added.getparent().remove(added)
    assert etree.tostring(ours) == etree.tostring(theirs) and file.stat().st_mode & 0o777 == 0o640
    assert actions(Sidecars("xmp"), photo, "dog") == [("photo.xmp", "unchanged")]


@pytest.mark.parametrize(
    ("inside", "own"),
    [('dc:subject="mine">', ["mine"]), ("><dc:subject>mine</dc:subject>", ["mine"]), (">", [])],
)
def test_keywords_that_are_no_list_yet(photo, inside, own):
    start, end = EDITED.split(b"xmp:Rating")[0], b"</rdf:Description></rdf:RDF></x:xmpmeta>"
    content, _ = xmp.with_tags(start + inside.encode() + end, ["dog"], photo)
    assert Packet(content).words(xmp.FLAT) == [*own, "dog"]


def test_exiftool_reads_what_is_written(photo):
    Sidecars("xmp").write(photo, TAGS)
    assert json.loads(exiftool("-json", f"{photo}.xmp"))[0]["Subject"] == TAGS


def test_what_exiftool_wrote_is_read_and_kept(photo):
    file = photo.with_suffix(".xmp")
    exiftool(*(f"-XMP-dc:Subject={tag}" for tag in TAGS), "-XMP:Rating=3", "-XMP:Title=Á\nb", file)
    assert labels_of(read_labels(photo.parent)) == {"photo.jpg": set(TAGS)}
    before = json.loads(exiftool("-json", "-XMP:all", file))[0]
    Sidecars("xmp").write(photo, ["dog"])
    after = json.loads(exiftool("-json", "-XMP:all", file))[0]
    assert after.items() >= (before | {"Subject": [*TAGS, "dog"]}).items()


@pytest.mark.parametrize(
    ("kind", "content"),
    [
        ("xmp", EDITED[:200]),
        ("xmp", b"<notes/>"),
        ("txt", b"caf\xe9"),
        ("txt", "a".encode("utf-16")),
    ],
)
def test_a_sidecar_that_cannot_be_parsed_is_left_alone(photo, kind, content):
    (file := photo.with_suffix(f".{kind}")).write_bytes(content)
    assert actions(Sidecars(kind, "merge"), photo, "dog") == [(file.name, "failed")]
    assert file.read_bytes() == content


@pytest.mark.parametrize(
    ("existing", "old", "new"),
    [
        (None, "Mine, cat\r\n", "Mine, cat\r\n"),
        ("merge", "Mine, CAT\r\n", "Mine, CAT, dog\r\n"),
        ("merge", "Mine\ncat", "Mine\ncat\ndog"),
        ("merge", "猫，cat\n", "猫，cat\ndog\n"),
        ("replace", "Mine, cat\n", "cat, dog\n"),
    ],
)
def test_a_text_sidecar_that_is_there(photo, existing, old, new):
    (file := photo.with_suffix(".txt")).write_bytes(old.encode())
    Sidecars("txt", existing).write(photo, ["cat", "dog"])
    assert file.read_bytes().decode() == new


def test_the_names_of_sidecars(photo):
    assert actions(Sidecars("xmp", dry_run=True), photo, "a") == [("photo.jpg.xmp", "created")]
    assert actions(Sidecars("xmp", adobe=True), photo, "a") == [("photo.xmp", "created")]
    text = Sidecars("txt", "replace")
    assert actions(text, photo, "a") == [("photo.txt", "created")]


def test_a_linked_sidecar_stays_a_link(photo, tmp_path):
    (target := tmp_path / "elsewhere").write_bytes(EDITED)
    photo.with_suffix(".xmp").symlink_to(target)
    Sidecars("xmp").write(photo, ["dog"])
    assert Packet(target.read_bytes()).words(xmp.FLAT) == ["Grandma", "CAT", "dog"]


@pytest.mark.parametrize(
    "cells", [[TAGS, []], [["red wine"], ["white wine"], ["wine"]], [[tag] for tag in TAGS]]
)
def test_a_table_reads_back_exactly(tmp_path, cells):
    images = make_images(tmp_path, *(f"={at}, a.jpg" for at in range(len(cells))))
    with table_writer(tmp_path / "t.csv") as add:
        for image, tags in zip(images, cells, strict=True):
            add(image, tags)
    data = read_labels(tmp_path / "t.csv")
    assert data.paths == images and list(labels_of(data).values()) == list(map(set, cells))


def test_a_comma_typed_into_the_table_is_no_new_label(read):
    with pytest.raises(ValueError, match=r"row 3.*needs \| between"):
        read('image,labels (separated by |) / a.jpg,cat / b.jpg,"cat, dog"')


def test_a_table_that_is_there_is_never_lost(photo, tmp_path):
    (table := tmp_path / "t.csv").write_text("corrected")
    with pytest.raises(KeyboardInterrupt), table_writer(table):
        raise KeyboardInterrupt
    assert table.read_text() == "corrected"
    for _ in range(2):
        with table_writer(table) as add:
            add(photo, ["cat"])
    assert [file.read_text() for file in tmp_path.glob("*.bak")] == ["corrected"]


@pytest.mark.parametrize("options", [("txt", "replace"), ("xmp", "merge", True)])
def test_a_sidecar_that_two_pictures_would_share_is_left_alone(photo, options):
    photo.with_suffix(".png").touch()
    (file := photo.with_suffix(f".{options[0]}")).write_bytes(b"mine")
    (change,) = Sidecars(*options).write(photo, ["cat"])
    assert "would share" in change.reason and file.read_bytes() == b"mine"
    assert actions(Sidecars("xmp"), photo, "cat") == [("photo.jpg.xmp", "created")]
