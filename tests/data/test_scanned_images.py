"""What cameras and scanners write: deep values, extra bands, odd tags and very large pictures."""

import dataclasses
import json
import struct
import subprocess
import sys

import numpy as np
import pytest
import torch
from PIL import Image, PngImagePlugin

import mlic_fast as mf
from mlic_fast.data import Preprocessing, check_images, find_images
from mlic_fast.data.images import fitting_levels
from tests.data.common import make_images
from tests.data.test_images import PIXELS, STORED
from tests.inference.common import small_run

RAMP = np.tile(np.arange(256), (4, 1))


def tiff(path, content, shape, bits, *, photometric=1, order="<", extra=()):
    """An uncompressed TIFF, with tags that Pillow cannot write."""
    height, width, *bands = shape
    tags = {256: width, 257: height, 258: bits, 259: 1, 262: photometric, 273: 8}
    tags |= {277: bands[0] if bands else 1, 278: height, 279: len(content), **dict(extra)}
    entries = (struct.pack(f"{order}HHIH2x", tag, 3, 1, tags[tag]) for tag in sorted(tags))
    head = (b"II" if order == "<" else b"MM") + struct.pack(f"{order}HI", 42, 8 + len(content))
    path.write_bytes(
        head + content + struct.pack(f"{order}H", len(tags)) + b"".join(entries) + bytes(4)
    )
    return path


def grey(path, **options):
    return np.asarray(mf.load_image(path, **options))[..., 1].astype(int)


@pytest.mark.parametrize("suffix", [".png", ".tif"])
@pytest.mark.parametrize("bits", [10, 12, 14, 16])
def test_the_fitted_levels_give_the_same_picture_at_any_depth(tmp_path, bits, suffix):
    paths = [tmp_path / f"{name}{suffix}" for name in ("dim", "bright")]
    for path, share in zip(paths, (0.25, 1), strict=True):
        Image.fromarray(np.rint(RAMP * share * (2**bits - 1) / 255).astype(np.uint16)).save(path)
    levels = fitting_levels(paths)
    assert levels == (0, 2**bits - 1) and np.array_equal(grey(paths[1], levels=levels), RAMP)
    assert grey(paths[0], levels=levels).max() == 64


def test_a_tiff_is_scaled_by_the_bits_that_it_declares(tmp_path):
    values = np.rint(RAMP * 4095 / 255).astype(int)
    content = bytes.fromhex("".join(f"{value:03x}" for value in values.ravel()))
    path = tiff(tmp_path / "a.tif", content, RAMP.shape, 12)
    assert np.array_equal(grey(path), RAMP) and grey(path, levels="full").max() == 16


def test_white_may_be_zero(tmp_path):
    path = tiff(
        tmp_path / "a.tif", (257 * RAMP).astype("<u2").tobytes(), RAMP.shape, 16, photometric=0
    )
    assert np.array_equal(grey(path), 255 - RAMP) and np.array_equal(
        grey(path, levels="full"), RAMP
    )


@pytest.mark.parametrize(
    ("absent", "tags"), [(-9999, {}), (-3.4e38, {}), (np.nan, {}), (-1, {42113: "-1"})]
)
def test_a_value_for_no_data_does_not_squeeze_the_others(tmp_path, absent, tags):
    values = (RAMP / 255).astype(np.float32)
    values[0] = absent
    Image.fromarray(values).save(path := tmp_path / "a.tif", tiffinfo=tags)
    assert np.array_equal(grey(path)[1:], RAMP[1:]) and not grey(path)[0].any()
    assert fitting_levels([path]) == (0, 1)


@pytest.mark.parametrize(("bits", "order"), [(8, "<"), (16, "<"), (16, ">")])
def test_a_fourth_band_is_transparency_only_if_the_file_says_so(tmp_path, bits, order):
    top, bands = 255 if bits == 8 else 4095, np.dstack([PIXELS, np.zeros(PIXELS.shape[:2])])
    content = np.rint(bands * top / 255).astype(f"{order}u{bits // 8}").tobytes()
    plain, alpha = (
        tiff(tmp_path / name, content, bands.shape, bits, photometric=2, order=order, extra=extra)
        for name, extra in [("a.tif", {}), ("b.tif", {338: 2})]
    )
    levels = fitting_levels([plain])
    assert np.array_equal(mf.load_image(plain, levels=levels), PIXELS)
    assert (np.asarray(mf.load_image(alpha, levels=levels)) == 255).all()


@pytest.mark.parametrize("orientation", STORED)
@pytest.mark.parametrize(("dtype", "factor"), [(np.uint8, 1), (np.uint16, 257)])
def test_a_grey_tiff_comes_out_upright(tmp_path, orientation, dtype, factor):
    stored = Image.fromarray(STORED[orientation][..., 0].astype(dtype) * factor)
    stored.save(tmp_path / "a.tif", tiffinfo={274: orientation})
    assert np.array_equal(grey(tmp_path / "a.tif"), PIXELS[..., 0])


def test_odd_metadata_does_not_lose_the_picture(tmp_path):
    picture, text = Image.fromarray(PIXELS), PngImagePlugin.PngInfo()
    text.add_itxt("XML:com.adobe.xmp", "<history/>" * 300_000, zip=True)
    picture.save(tmp_path / "history.png", pnginfo=text)
    assert np.array_equal(mf.load_image(tmp_path / "history.png"), PIXELS)

    picture.save(tmp_path / "garbage.png", exif=b"no tags in here")
    with pytest.warns(UserWarning, match=r"garbage\.png: its EXIF data is malformed"):
        assert np.array_equal(mf.load_image(tmp_path / "garbage.png"), PIXELS)

    # The orientation, and then a resolution that is text where a fraction belongs.
    tags = struct.pack("<HHHIIHHI4sI", 2, 274, 3, 1, 6, 282, 2, 3, b"72", 0)
    Image.fromarray(STORED[6]).save(tmp_path / "a.png", exif=b"II*\0\x08\0\0\0" + tags)
    assert np.array_equal(mf.load_image(tmp_path / "a.png"), PIXELS)
    assert not check_images([tmp_path / "a.png"])


def test_a_run_stores_its_levels_and_an_older_one_keeps_the_full_range(squares, tmp_path):
    def deep_copy(bits):
        (folder := tmp_path / str(bits)).mkdir()
        for path in find_images(squares.parent):
            values = np.asarray(Image.open(path))[..., 0] / 255 * (2**bits - 1)
            Image.fromarray(np.rint(values).astype(np.uint16)).save(folder / path.name)
        (folder / "labels.csv").write_text(squares.read_text())
        run = small_run(folder / "labels.csv", folder / ".run", val_fraction=0.0, folds=0)
        return mf.load(run, engine="torch"), folder

    (ten, images), (sixteen, reference) = deep_copy(10), deep_copy(16)
    assert ten.preprocessing.levels == (0, 1023)
    assert torch.equal(ten.logits(images), sixteen.logits(reference))
    path = images / "000.png"
    for form in (path.read_bytes(), Image.open(path)):
        assert torch.equal(ten.logits(form), ten.logits(path))

    description = json.loads((ten.folder / "run.json").read_text())
    description["format_version"] = 2
    del description["preprocessing"]["levels"]
    (ten.folder / "run.json").write_text(json.dumps(description))
    older = mf.load(ten.folder, engine="torch")
    dark = Image.fromarray(np.rint(np.asarray(Image.open(path)) / 257).astype(np.uint8))
    assert torch.equal(older.logits(path), older.logits(dark))


@pytest.mark.parametrize("levels", ["auto", (1, 1), (0, float("inf")), 4095])
def test_bad_levels_are_named(levels):
    with pytest.raises(ValueError, match="levels must be"):
        dataclasses.replace(Preprocessing(), levels=levels)


@pytest.mark.slow
def test_a_very_large_picture_is_held_no_more_than_twice(tmp_path):
    Image.new("RGBA", (6000, 6000), (0, 0, 0, 128)).save(tmp_path / "a.png", compress_level=1)
    script = """
import re, sys
from mlic_fast import load_image
peak = lambda: 1024 * int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
before = peak()
assert load_image(sys.argv[1]).getpixel((5999, 5999)) == (127, 127, 127)
assert peak() - before < 2.2 * 4 * 6000**2, peak() - before
"""
    subprocess.run([sys.executable, "-c", script, tmp_path / "a.png"], check=True)


def test_links_are_followed_once_and_other_files_are_counted(tmp_path):
    own, _ = make_images(tmp_path, "photos/z/a.jpg", "elsewhere/b.jpg")
    for name, target in {"linked": "elsewhere", "loop": "photos", "again": "photos/z"}.items():
        (tmp_path / "photos" / name).symlink_to(tmp_path / target)
    for name in ("c.CR2", "d.CR2", "e.mov"):
        (tmp_path / "photos" / name).touch()
    notes = []
    assert find_images(tmp_path / "photos", note=notes.append) == [
        tmp_path / "photos/linked/b.jpg",
        own,
    ]
    assert notes == [f"Passed over 3 files of other types ('.CR2', '.mov') in {tmp_path}/photos."]


def deep_grey(path, top):
    Image.fromarray(np.rint(RAMP * top / 255).astype(np.uint16)).save(path)
    return path


def test_a_blank_frame_does_not_set_the_levels(tmp_path):
    Image.fromarray(np.full((4, 4), 65535, np.uint16)).save(tmp_path / "blank.png")
    assert fitting_levels([tmp_path / "blank.png", deep_grey(tmp_path / "a.png", 4095)]) == (
        0,
        4095,
    )


def test_an_image_far_above_the_levels_is_named(tmp_path):
    with pytest.warns(UserWarning, match=r"a\.png: its values reach 65535"):
        mf.load_image(deep_grey(tmp_path / "a.png", 65535), levels=(0, 4095))


def test_a_dataset_opens_files_by_its_transforms_levels(tmp_path):
    data = mf.LabelSet.from_lists([deep_grey(tmp_path / "a.png", 1023)], [["cat"]])
    steps = Preprocessing(8, (0, 0, 0), (1, 1, 1), levels=(0, 1023))
    assert mf.data.ImageDataset(data, mf.data.eval_transform(steps))[0][0].max() > 0.9
