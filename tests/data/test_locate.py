import pickle

import pytest
from PIL import Image

from tests.data.common import make_images, notes_of

TABLE = "image,labels / a.jpg,cat / b.jpg,dog"


@pytest.mark.parametrize("folder", ["meta", "meta/photos", "meta/x/y", ".", "images", "images/all"])
def test_images_are_found_beside_the_file_or_near_it(read, tmp_path, folder):
    images = make_images(tmp_path / folder, "a.jpg", "b.jpg")
    assert read(TABLE, "meta/labels.csv").paths == images


@pytest.mark.parametrize(
    ("name", "file"),
    [
        ("000048", "000048.jpg"),
        ("48", "000048.jpg"),
        ("scan.v2", "scan.v2.png"),
        (r"sub\a.jpg", "sub/a.jpg"),
        (r".\sub\a", "sub/a.jpg"),
        (r"C:\Users\me\a.jpg", "a.jpg"),
        ("/elsewhere/a.jpg", "a.jpg"),
        ("a.jpg", "A.JPG"),
        ("caf\u00e9.jpg", "cafe\u0301.jpg"),
    ],
)
def test_ids_lead_to_their_files(read, tmp_path, name, file):
    images = make_images(tmp_path / "images", file)
    assert read(f"id,labels / {name},cat").paths == images


def test_zeros_tell_ids_apart(read, tmp_path):
    images = make_images(tmp_path, "048.jpg", "48.jpg")
    assert read("id,labels / 048,cat / 48,dog").paths == images


def test_a_missing_image_does_not_borrow_another_ids_file(read, tmp_path):
    make_images(tmp_path, "48.jpg")
    assert read("id,labels / 048,cat / 48,dog").paths[0] == tmp_path / "048"


def test_images_may_be_spread_over_folders(read, tmp_path):
    images = make_images(tmp_path, "part1/a.jpg", "part2/b.jpg")
    assert read(TABLE).paths == images


def test_doubt_names_the_flag(read, tmp_path):
    make_images(tmp_path / "large", "a.jpg", "b.jpg")
    small = make_images(tmp_path / "small", "a.jpg", "b.jpg")
    with pytest.raises(ValueError, match=r"'large', 'small'.*--images"):
        read(TABLE)
    assert read(TABLE, images=tmp_path / "small").paths == small
    assert read(TABLE, "small.csv").paths == small


def test_another_projects_images_are_not_taken(read, tmp_path):
    make_images(tmp_path / "other", "a.jpg", "b.jpg")
    data = read(TABLE, "mine/labels.csv")
    assert data.paths[0] == tmp_path / "mine/a.jpg"
    assert "Found none of the images" in notes_of(data)


def test_reading_opens_no_image_and_the_result_can_go_to_a_worker(read, tmp_path, monkeypatch):
    images = make_images(tmp_path, "a.jpg", "b.jpg")
    monkeypatch.delattr(Image, "open")
    assert pickle.loads(pickle.dumps(read(TABLE))).paths == images
