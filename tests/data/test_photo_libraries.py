"""XMP sidecars as photo managers keep them, checked against exiftool and exiv2."""

import json
import os
import random
import shutil
import subprocess

import pytest
from PIL import Image

from mlic_fast import read_labels
from mlic_fast.data import find_images
from mlic_fast.data.tags.sidecars import Sidecars
from tests.data.common import labels_of, make_images

FLAT, PATHS, DIGIKAM = "dc:subject", "lr:hierarchicalSubject", "digiKam:TagsList"
SPACES = {
    "rdf": "http://www.w3.org/1999/02/22-rdf-syntax-ns#",
    "dc": "http://purl.org/dc/elements/1.1/",
    "lr": "http://ns.adobe.com/lightroom/1.0/",
    "digiKam": "http://www.digikam.org/ns/1.0/",
    "MicrosoftPhoto": "http://ns.microsoft.com/photo/1.0/",
    "xmp": "http://ns.adobe.com/xap/1.0/",
    "darktable": "http://darktable.sf.net/",
}
EDITS = (
    '<darktable:history><rdf:Seq><rdf:li darktable:operation="exposure" darktable:params="00c0"/>'
    "</rdf:Seq></darktable:history>"
)


def packet(lists):
    body = ""
    for name, words in lists.items():
        kind, items = "Seq" if name == DIGIKAM else "Bag", map("<rdf:li>{}</rdf:li>".format, words)
        body += f"<{name}><rdf:{kind}>{''.join(items)}</rdf:{kind}></{name}>"
    spaces = " ".join(f'xmlns:{prefix}="{space}"' for prefix, space in SPACES.items())
    return (
        f'<?xml version="1.0" encoding="UTF-8"?><x:xmpmeta xmlns:x="adobe:ns:meta/"><rdf:RDF '
        f'{spaces}><rdf:Description rdf:about="" xmp:Rating="4">{EDITS}{body}</rdf:Description>'
        "</rdf:RDF></x:xmpmeta>"
    )


def library(root, photos):
    images = make_images(root, *photos)
    for name, lists in photos.items():
        if lists is not None:
            (root / f"{name}.xmp").write_text(packet(lists))
    return images


def tool(name, *arguments):
    if not shutil.which(name):
        pytest.skip(f"make test could not install {name}")
    return subprocess.check_output([name, "-q", *map(str, arguments)], text=True)


def by_exiftool(file):
    return json.loads(tool("exiftool", "-json", "-struct", "-XMP:all", file))[0]


def by_exiv2(file):
    return dict(
        [*line.split(None, 1), ""][:2] for line in tool("exiv2", "-PXkv", file).splitlines()
    )


@pytest.mark.parametrize("name", [FLAT, PATHS, DIGIKAM])
def test_each_list_is_read_and_the_years_are_no_labels(tmp_path, name):
    heron = {FLAT: "heron", PATHS: "Birds|heron", DIGIKAM: "Birds/heron"}[name]
    library(tmp_path, {"2023/a.jpg": {name: [heron]}, "2024/b.jpg": {name: ["otter"]}})
    assert labels_of(read_labels(tmp_path)) == {"a.jpg": {"heron"}, "b.jpg": {"otter"}}


def test_darktables_own_tags_are_no_labels(tmp_path):
    flat, paths = ["darktable", "format", "jpg"], ["darktable|format|jpg"]
    photos = {
        "a.jpg": {FLAT: [*flat, "Birds", "heron"], PATHS: [*paths, "Birds|heron"]},
        "b.jpg": {FLAT: flat, PATHS: [*paths, "format"]},
        "c.jpg": {FLAT: flat, PATHS: paths},
        "d.jpg": {FLAT: paths},
    }
    library(tmp_path, photos)
    assert labels_of(read_labels(tmp_path)) == {"a.jpg": {"Birds", "heron"}, "b.jpg": {"format"}}


def test_leaves_of_one_name_stay_apart(tmp_path):
    photos = {"a.jpg": ["Birds|Other"], "b.jpg": ["Boats|Other"], "c.jpg": ["Birds"]}
    library(tmp_path, {name: {PATHS: paths} for name, paths in photos.items()})
    expected = {"a.jpg": {"Birds", "Birds > Other"}, "b.jpg": {"Boats > Other"}, "c.jpg": {"Birds"}}
    assert labels_of(read_labels(tmp_path)) == expected


@pytest.mark.parametrize(
    ("lists", "expected"),
    [
        ({}, {"Subject": [], "HierarchicalSubject": []}),
        ({FLAT: ["heron"]}, {"Subject": ["heron"], "HierarchicalSubject": ["heron"]}),
        ({PATHS: ["Birds|heron"]}, {"Subject": [], "HierarchicalSubject": ["Birds|heron"]}),
        (
            {FLAT: ["heron", "Oma"], DIGIKAM: ["Birds/heron"]},
            {
                "Subject": ["heron", "Oma"],
                "HierarchicalSubject": ["Birds|heron", "Oma"],
                "TagsList": ["Birds/heron"],
            },
        ),
    ],
)
def test_real_readers_see_new_tags_in_every_list_and_all_that_was_there(tmp_path, lists, expected):
    (photo,) = library(tmp_path, {"a.jpg": lists})
    before = by_exiftool(file := tmp_path / "a.jpg.xmp"), by_exiv2(file)
    Sidecars("xmp").write(photo, ["boat"])
    expected = {name: [*words, "boat"] for name, words in expected.items()}
    after = by_exiftool(file)
    assert after.items() >= (before[0] | expected).items() and after["Rating"] == 4
    keys = {"Subject": FLAT, "HierarchicalSubject": PATHS, "TagsList": DIGIKAM}
    seen = {f"Xmp.{keys[k].replace(':', '.')}": ", ".join(v) for k, v in expected.items()}
    assert by_exiv2(file).items() >= (before[1] | seen).items()
    assert any(key.endswith("darktable:operation") for key in before[1])


@pytest.mark.parametrize("program", ["exiftool", "exiv2"])
def test_a_tag_that_was_deleted_in_another_program_stays_deleted(tmp_path, program):
    (photo,) = library(tmp_path, {"a.jpg": {DIGIKAM: ["Oma"]}})
    Sidecars("xmp").write(photo, ["cat", "dog"])
    file = tmp_path / "a.jpg.xmp"
    if program == "exiftool":  # Immich edits this list alone
        tool(program, "-overwrite_original", "-TagsList-=cat", file)
    else:
        steps = ["del {}", "set {} Oma", "set {} dog"]
        keys = ["Xmp.digiKam.TagsList", "Xmp.dc.subject", "Xmp.lr.hierarchicalSubject"]
        tool(program, *(f"-M{step.format(key)}" for key in keys for step in steps), file)
    (change,) = Sidecars("xmp").write(photo, ["cat", "dog", "sofa"])
    assert change.added == ["sofa"] and by_exiftool(file)["TagsList"] == ["Oma", "dog", "sofa"]
    assert labels_of(read_labels(tmp_path)) == {"a.jpg": {"Oma"}}
    assert labels_of(read_labels(tmp_path, predicted=True)) == {"a.jpg": {"Oma", "dog", "sofa"}}


@pytest.mark.parametrize("flag", ["-XMP:HierarchicalSubject=Oma", "-IPTC:Keywords=Oma"])
def test_a_new_sidecar_does_not_hide_the_keywords_inside_the_picture(tmp_path, flag):
    photo, _ = library(tmp_path, {"a.jpg": None, "b.jpg": {FLAT: ["dog"]}})
    tool("exiftool", "-overwrite_original", flag, photo)
    Sidecars("xmp").write(photo, ["cat"])
    assert by_exiftool(f"{photo}.xmp")["HierarchicalSubject"] == ["Oma", "cat"]
    assert labels_of(read_labels(tmp_path)) == {"b.jpg": {"dog"}}
    assert labels_of(read_labels(tmp_path, predicted=True))["a.jpg"] == {"Oma", "cat"}
    tool("exiftool", "-overwrite_original", "-XMP:Subject+=Garden", f"{photo}.xmp")
    assert labels_of(read_labels(tmp_path))["a.jpg"] == {"Oma", "Garden"}


@pytest.mark.parametrize("seed", range(20))
def test_tagging_any_library_changes_none_of_its_labels(tmp_path, seed):
    draw, words = random.Random(seed), ["cat", "Dog", "AC/DC", "Birds", "heron", "a|b", "Other"]
    paths = ["cat", "Birds|heron", "Birds|Other", "Boats|Other", "darktable|format|jpg"]
    pools = {FLAT: words, PATHS: paths, DIGIKAM: [p.replace("|", "/") for p in paths]}
    photos = {"first.jpg": {FLAT: ["cat"]}, "bare.jpg": None}
    for at in range(12):
        names = draw.sample(list(pools), draw.randrange(4))
        photos[f"{at}.jpg"] = {name: draw.sample(pools[name], draw.randrange(3)) for name in names}
    images, before = library(tmp_path, photos), read_labels(tmp_path)
    for _ in range(2):
        for image in images:
            (change,) = Sidecars("xmp").write(
                image, draw.sample([*words, "new"], draw.randrange(4))
            )
            assert change.action != "failed"
    after = read_labels(tmp_path)
    assert (labels_of(after), after.names, after.notes) == (
        labels_of(before),
        before.names,
        before.notes,
    )


@pytest.mark.parametrize(
    ("own", "edits", "expected"),
    [
        (None, ["-Subject=Birds", "-Subject=heron", "-Subject=dog"], None),
        (None, ["-HierarchicalSubject=Pets|dog"], None),
        (["cat", "typo"], ["-Subject-=typo"], {"cat"}),
        ([], ["-Rating=3"], set()),
    ],
)
def test_another_programs_saving_makes_no_prediction_a_label(tmp_path, own, edits, expected):
    lists = None if own is None else {FLAT: own}
    photo, _ = library(tmp_path, {"a.jpg": lists, "b.jpg": {FLAT: ["otter"]}})
    Sidecars("xmp").write(photo, ["Birds|heron", "dog"])
    tool("exiftool", "-overwrite_original", *edits, f"{photo}.xmp")
    assert labels_of(read_labels(tmp_path)).get("a.jpg") == expected


def test_the_list_of_windows_is_read_and_added_to(tmp_path):
    (photo,) = library(tmp_path, {"a.jpg": {"MicrosoftPhoto:LastKeywordXMP": ["Birds/heron"]}})
    Sidecars("xmp").write(photo, ["boat"])
    assert by_exiftool(f"{photo}.xmp")["LastKeywordXMP"] == ["Birds/heron", "boat"]
    assert labels_of(read_labels(tmp_path)) == {"a.jpg": {"heron"}}


def test_a_lone_keyword_after_a_comment_is_read_and_kept(tmp_path):
    (photo,) = make_images(tmp_path, "a.jpg")
    text = packet({}).replace(EDITS, "<dc:subject><!-- mine -->Oma</dc:subject>")
    (tmp_path / "a.xmp").write_text(text)
    Sidecars("xmp").write(photo, ["cat"])
    assert labels_of(read_labels(tmp_path)) == {"a.jpg": {"Oma"}}
    assert by_exiftool(tmp_path / "a.xmp")["Subject"] == ["Oma", "cat"]


@pytest.mark.parametrize("linked", [False, True])
def test_a_sidecar_keeps_its_owner_attributes_and_other_names(tmp_path, linked):
    (photo,) = library(tmp_path, {"a.jpg": {FLAT: ["Oma"]}})
    os.setxattr(file := tmp_path / "a.jpg.xmp", "user.note", b"mine")
    os.chown(file, *(owner := (1234, 1234) if os.getuid() == 0 else (os.getuid(), os.getgid())))
    os.utime(file, (0, 0))
    if linked:
        os.link(file, tmp_path / "backup")
    Sidecars("xmp").write(photo, ["cat"])
    facts = file.stat()
    assert (facts.st_uid, facts.st_gid, facts.st_nlink) == (*owner, 1 + linked) and facts.st_mtime
    assert os.getxattr(file, "user.note") == b"mine" and b">cat<" in file.read_bytes()


def test_the_next_run_clears_what_a_kill_left_and_nothing_else(tmp_path):
    (photo,) = make_images(tmp_path, "a.jpg")
    for name in (".killed.partial/a.jpg.xmp", ".other.partial/model.safetensors"):
        (tmp_path / name).parent.mkdir()
        (tmp_path / name).touch()
    Sidecars("xmp").write(photo, ["cat"])
    assert [path.name for path in tmp_path.glob(".*.partial")] == [".other.partial"]


@pytest.mark.parametrize(
    "name", ["#recycle", "#snapshot", "@Recycle", "@Recently-Snapshot", "$RECYCLE.BIN"]
)
def test_a_file_servers_own_folders_are_passed_over(tmp_path, name):
    images = make_images(tmp_path, "heron/a.jpg", "otter/b.jpg", f"{name}/heron/old.jpg")
    Image.new("RGB", (4, 4)).save(images[0])
    assert find_images(tmp_path) == images[:2] and read_labels(tmp_path).names == ["heron", "otter"]
