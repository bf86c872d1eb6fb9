import dataclasses
import json

import numpy as np
import pytest
import torch
from PIL import Image

from mlic_fast import load_image
from mlic_fast.data import (
    AUGMENTATIONS,
    ImageDataset,
    Preprocessing,
    check_images,
    eval_transform,
    find_images,
    train_transform,
)
from tests.data.common import make_images

PIXELS = np.random.default_rng(0).integers(0, 256, (48, 64, 3), dtype=np.uint8)
STORED = {  # EXIF orientation: how a camera stores the upright picture
    1: PIXELS,
    2: PIXELS[:, ::-1],
    3: PIXELS[::-1, ::-1],
    4: PIXELS[::-1],
    5: PIXELS.swapaxes(0, 1),
    6: np.rot90(PIXELS),
    7: PIXELS[::-1, ::-1].swapaxes(0, 1),
    8: np.rot90(PIXELS, -1),
}


@pytest.mark.parametrize("suffix", [".png", ".tif"])
@pytest.mark.parametrize("orientation", STORED)
def test_every_orientation_comes_out_upright(tmp_path, orientation, suffix):
    exif = Image.Exif()
    exif[0x0112] = orientation
    path = tmp_path / f"a{suffix}"
    Image.fromarray(STORED[orientation]).save(path, exif=exif)
    assert np.array_equal(load_image(path), PIXELS)


@pytest.mark.parametrize(
    ("mode", "name"),
    [
        *[("L", "a.jpg"), ("LA", "a.png"), ("P", "a.gif"), ("RGBA", "a.png")],
        *[("CMYK", "a.jpg"), ("RGB", "a.webp"), ("RGB", "A.JPG")],
    ],
)
def test_every_mode_comes_out_rgb(tmp_path, mode, name):
    Image.new("RGB", (8, 8), (204, 102, 51)).convert(mode).save(tmp_path / name, progressive=True)
    image = load_image(tmp_path / name)
    assert image.mode == "RGB"
    assert image.getpixel((4, 4)) == pytest.approx(
        [127] * 3 if "L" in mode else (204, 102, 51), abs=3
    )


def test_transparent_parts_are_white(tmp_path):
    Image.new("RGBA", (2, 2)).save(tmp_path / "a.png")
    assert load_image(tmp_path / "a.png").getpixel((0, 0)) == (255, 255, 255)


@pytest.mark.parametrize("suffix", [".png", ".tif", ".pgm"])
def test_16_bits_are_scaled(tmp_path, suffix):
    Image.fromarray(np.array([[0, 257 * 64, 257 * 200]], np.uint16)).save(tmp_path / f"a{suffix}")
    assert np.asarray(load_image(tmp_path / f"a{suffix}"))[0, :, 1].tolist() == [0, 64, 200]


def test_every_fault_is_named(tmp_path, monkeypatch):
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 2000)
    paths = [
        tmp_path / n for n in ("ok.jpg", "cut.jpg", "cut.png", "no.jpg", "text.jpg", "big.png")
    ]
    for path in paths[:3]:
        Image.fromarray(PIXELS).save(path)
    for path in paths[1:3]:
        path.write_bytes(path.read_bytes()[:-400])
    paths[4].write_text("<html>")
    Image.new("1", (100, 100)).save(paths[5])

    problems = check_images(paths)
    assert list(problems) == [1, 2, 3, 4, 5]
    reasons = ["truncated", "truncated", "not found", "not an image", "limit of 4,000 pixels"]
    for index, reason in enumerate(reasons, 1):
        assert reason in problems[index]
        with pytest.raises(ValueError, match=f"{paths[index].name}: .*{reason}"):
            load_image(paths[index])


def test_find_images_walks_folders_and_keeps_files(tmp_path):
    images = make_images(tmp_path, "a/B.JPG", "a/deep/c.png", "a/._B.JPG", "a/.cache/d.jpg")
    (tmp_path / "a/notes.txt").touch()
    assert find_images([tmp_path / "gone", tmp_path / "a"]) == [tmp_path / "gone", *images[:2]]
    (tmp_path / "empty").mkdir()
    with pytest.raises(ValueError, match="empty: no images"):
        find_images(tmp_path / "empty")


def test_evaluation_can_be_repeated_with_pillow_and_numpy():
    setting = Preprocessing(16, (0.1, 0.2, 0.3), (0.5, 0.6, 0.7))
    assert Preprocessing(**json.loads(json.dumps(dataclasses.asdict(setting)))) == setting
    image = Image.fromarray(PIXELS)
    expected = (
        np.asarray(image.resize((16, 16), Image.BICUBIC)) / 255 - setting.mean
    ) / setting.std
    np.testing.assert_allclose(eval_transform(setting)(image).permute(1, 2, 0), expected, atol=1e-6)


@pytest.mark.parametrize("augment", AUGMENTATIONS)
def test_augmentations_follow_torchs_seed(augment):
    transform = train_transform(Preprocessing(16), augment)

    def draws():
        torch.manual_seed(0)
        return torch.stack([transform(Image.fromarray(PIXELS)) for _ in range(8)])

    first = draws()
    assert first.shape == (8, 3, 16, 16)
    assert torch.equal(first, draws())
    assert bool((first == first[0]).all()) == (augment == "none")


@pytest.mark.parametrize("field", [{"size": 0}, {"mean": [0]}, {"std": [0, 1, 1]}])
def test_bad_preprocessing_is_named(field):
    with pytest.raises(ValueError, match=next(iter(field))):
        Preprocessing(**field)


def test_the_dataset_feeds_a_data_loader(read, tmp_path):
    make_images(tmp_path, "a.jpg", "b.jpg")
    dataset = ImageDataset(read("image,labels / a.jpg,cat|dog / b.jpg,dog"))
    ((images, targets),) = torch.utils.data.DataLoader(dataset, batch_size=2)
    assert (images.shape, targets.tolist()) == ((2, 3, 224, 224), [[1, 1], [0, 1]])


@pytest.mark.parametrize(
    ("min_side", "size"), [(None, (64, 48)), (25, (64, 48)), (24, (32, 24)), (1, (8, 6))]
)
def test_a_jpeg_is_decoded_no_smaller_than_asked_and_upright(tmp_path, min_side, size):
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(STORED[6]).save(tmp_path / "a.jpg", exif=exif)
    assert load_image(tmp_path / "a.jpg", min_side=min_side).size == size
