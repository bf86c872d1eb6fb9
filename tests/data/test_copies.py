import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image, ImageEnhance, ImageFilter, PngImagePlugin

from mlic_fast.data.copies import group_numbers, near_pairs, source_names
from mlic_fast.data.images import UnreadableImage, read_image
from mlic_fast.data.looks import look_at, row_marks
from tests.fixtures import make_squares


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape).astype(np.float32)


def patterns(count):
    cells = np.random.default_rng(0).integers(0, 230, (count, 4, 4, 3), dtype=np.uint8)
    return [Image.fromarray(c).resize((96, 64), Image.Resampling.BICUBIC) for c in cells]


def saved(folder, images, suffix=".png", **options):
    paths = [folder / f"{number}{suffix}" for number in range(len(images))]
    for image, path in zip(images, paths, strict=True):
        image.save(path, **options)
    return paths


def grouped_share(vectors, **options):
    return len(np.unique(near_pairs(vectors, **options))) / len(vectors)


@pytest.mark.parametrize("suffix", [".jpg", ".png"])
def test_a_mark_outlasts_a_move_and_an_edit_of_metadata(tmp_path, suffix):
    first, other = patterns(2)
    paths = saved(tmp_path, [first, other], suffix)
    text, exif = PngImagePlugin.PngInfo(), Image.Exif()
    text.add_text("Keywords", "cat")
    exif[270] = "cat"
    edited = tmp_path / f"edited{suffix}"
    first.save(edited, pnginfo=text, exif=exif, comment=b"\xff\xda cat \xff\xd9")
    edited.write_bytes(edited.read_bytes() + b"a trailer")
    marks = look_at([*paths, edited, shutil.copy(paths[0], tmp_path / "moved")]).marks
    assert marks.dtype == np.int64
    assert group_numbers(4, [marks], []).tolist() == [0, 1, 0, 0]


def test_stored_marks_keep_their_values(tmp_path):
    paths = saved(tmp_path, [Image.new("RGB", size, (1, 2, 3)) for size in [(3, 2), (2, 3)]])
    assert look_at(paths).marks.tolist() == [6659093609281873239, -331525886698228151]
    assert row_marks([torch.tensor([[1.0, 2.0]])]).tolist() == [-5059781696437992185]


def test_jpegs_that_differ_only_in_fine_detail_have_their_own_marks(tmp_path):
    stripes = np.tile(np.uint8([100, 156]), (256, 128))
    paths = saved(tmp_path, [Image.fromarray(stripes), Image.fromarray(stripes.T)], ".jpg")
    assert len({read_image(path, 32, "file").tobytes() for path in paths}) == 1
    assert len(set(look_at(paths).marks)) == 2


@pytest.mark.parametrize("offset", [0, 29_000])
def test_deep_pictures_of_a_narrow_range_stay_apart(tmp_path, offset):
    greys = [np.asarray(image.convert("L"), np.uint16) // 2 + offset for image in patterns(20)]
    greys += [greys[0] + 1, np.full((8, 8), 5, np.uint16), np.full((8, 8), 6, np.uint16)]
    marks, vectors, _ = look_at(saved(tmp_path, list(map(Image.fromarray, greys))))
    assert len(set(marks)) == 23
    assert near_pairs(vectors[:21], thumbnails=True).tolist() == [[0, 20]]


def test_looking_is_tracked_and_names_a_broken_file(tmp_path):
    paths, titles = saved(tmp_path, patterns(2)), []
    look_at(paths, lambda items, title, total: titles.append((title, total)) or items)
    assert titles == [("Looking for copies", 1)]
    assert look_at([]).marks.shape == (0,)
    paths[1].write_bytes(paths[1].read_bytes()[:200])
    with pytest.raises(UnreadableImage, match=r"1\.png: broken"):
        look_at(paths)


def test_a_row_is_known_by_its_numbers():
    rows = torch.tensor([[0.0, 1.5], [1.5, 0.0], [-0.0, 1.5]])
    marks = row_marks([rows[:1], rows[1:].half(), rows.T.contiguous().T])
    assert group_numbers(6, [marks], []).tolist() == [0, 1, 0, 0, 1, 0]
    assert row_marks([]).shape == (0,)


EDITS = {
    "none": lambda image: image,
    "resized": lambda image: image.resize((50, 50)),
    "blurred": lambda image: image.filter(ImageFilter.GaussianBlur(1)),
    "brighter": lambda image: ImageEnhance.Brightness(image).enhance(1.05),
    **{turn.name: lambda image, turn=turn: image.transpose(turn) for turn in Image.Transpose},
}


@pytest.mark.parametrize("edit", EDITS)
def test_thumbnails_find_edited_copies(tmp_path, edit):
    images = patterns(30)
    paths = saved(tmp_path, images) + saved(tmp_path, list(map(EDITS[edit], images)), ".jpg")
    pairs = near_pairs(look_at(paths).vectors, thumbnails=True)
    assert pairs.tolist() == [[row, row + 30] for row in range(30)]


def test_distinct_pictures_that_look_alike_are_left_apart(tmp_path):
    scene, random = np.asarray(patterns(1)[0], float), np.random.default_rng(0)
    frames = []
    for _ in range(150):
        frame = scene * random.uniform(0.8, 1.05) + random.normal(0, 2, scene.shape)
        top, left = random.integers(60, size=2)
        frame[top : top + 3, left : left + 3] *= random.random() < 0.6
        frames.append(Image.fromarray(frame.clip(0, 255).astype(np.uint8)))
    squares = sorted(make_squares(tmp_path / "squares", 150).parent.glob("*.png"))
    for paths in squares, saved(tmp_path, frames), saved(tmp_path, patterns(150), ".jpg"):
        vectors = look_at(paths).vectors
        assert grouped_share(vectors, thumbnails=True) < 0.03
        assert grouped_share(vectors[:48], thumbnails=True) == 0


@pytest.mark.parametrize(("sources", "width"), [(14, 64), (300, 32), (300, 2048), (2000, 384)])
def test_every_row_may_have_copies(sources, width):
    source = np.repeat(np.arange(sources), 2 + np.arange(sources) % 5)
    vectors = normal(sources, width)[source] + 0.05 * normal(len(source), width, seed=1)
    pairs = near_pairs(vectors)
    assert np.array_equal(source[pairs[:, 0]], source[pairs[:, 1]])
    assert group_numbers(len(source), [], [pairs]).max() < 1.01 * sources
    assert np.array_equal(near_pairs(torch.from_numpy(vectors)), pairs)


@pytest.mark.parametrize(
    "form",
    [
        lambda x: x * 1e-20,
        lambda x: x * 1e20,
        lambda x: x + 1e4,
        lambda x: x.astype(np.float16),
        lambda x: x > 0,
        lambda x: torch.from_numpy(x).bfloat16(),
        lambda x: np.pad(x, [(0, 0), (0, 1)], constant_values=np.nan),
    ],
)
def test_the_scale_and_type_of_features_do_not_matter(form):
    vectors = normal(100, 600)
    vectors[70] = vectors[3] + 0.02 * vectors[70]
    assert near_pairs(form(vectors)).tolist() == [[3, 70]]


@pytest.mark.parametrize("width", [1, 2, 4, 8, 32, 512])
def test_noise_has_next_to_no_copies(width):
    assert grouped_share(normal(1000, width)) < 0.02
    assert grouped_share(normal(1000, width) @ normal(width, 64, seed=1)) < 0.02
    assert np.mean([grouped_share(normal(n, width, seed=n)) for n in range(1, 21)]) < 0.02


def test_rows_that_are_all_equal_are_left_to_their_marks():
    assert near_pairs(np.ones((50, 8))).shape == near_pairs(np.ones((0, 8))).shape == (0, 2)


@pytest.mark.parametrize("rows", [20, 60, 300, 6000])
@pytest.mark.parametrize("positives", [2, 3, 8])
def test_the_rows_of_a_rare_label_are_not_copies(rows, positives):
    vectors = normal(rows, 32)
    vectors[:positives, 0] += 20
    vectors[positives:, 1:4] += 20 * (normal(rows - positives, 3, seed=1) > 0)
    pairs = near_pairs(vectors)
    assert not (pairs < positives).any()
    assert len(pairs) <= rows / 100


def test_keys_and_pairs_join_rows_and_groups_are_numbered_by_their_first_row():
    marks, names = np.array([9, 0, 9, 0, 5, 4, 3, 2]), np.array(["", "", "a", "", "a", "", "", ""])
    assert group_numbers(8, [marks, names], []).tolist() == [0, 1, 0, 1, 0, 2, 3, 4]
    groups = group_numbers(8, iter([marks, names.astype(object)]), iter([np.array([[7, 3]])]))
    assert groups.tolist() == [0, 1, 0, 1, 0, 2, 3, 1]
    assert group_numbers(0, [marks[:0]], [np.empty((0, 2))]).shape == (0,)


@pytest.mark.parametrize(("count", "length"), [(200, 40), (20, 15)])
def test_a_long_chain_of_likenesses_joins_nothing_and_undoes_nothing(count, length):
    chain = np.array([[row, row + 1] for row in range(length)] + [[count - 2, count - 1]])
    key = np.array(["a", "a"] + [""] * (count - 2))
    groups = group_numbers(count, [key], [np.array([[2, 3]]), chain])
    assert groups.tolist() == [0, 0, 1, 1, *range(2, count - 3), count - 4]


def test_a_copy_joins_two_large_groups():
    groups = group_numbers(400, [np.arange(400) // 100], [np.array([[0, 399]])])
    assert groups[::100].tolist() == [0, 1, 2, 0]


def test_roboflow_copies_have_the_name_of_their_source():
    tail = f".rf.{'0a' * 16}.jpg"
    names = [f"train/a_1_jpg{tail}", f"valid/a_1_jpg{tail}", f"b.c_PNG{tail}", "a_jpg.rf.0a.jpg"]
    assert source_names(list(map(Path, names))).tolist() == ["a_1", "a_1", "b.c", ""]
