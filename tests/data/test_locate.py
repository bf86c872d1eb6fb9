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


def table_of(*names):
    return " / ".join(["image,labels", *(f"{name},cat" for name in names)])


@pytest.mark.parametrize("folder", [".", "data", "data/set"])
@pytest.mark.parametrize(
    "start", ["/home/ann/pets/", "D:/pets/", "Pets-v1/", "../../", "//server/share/", "s3://b/"]
)
@pytest.mark.parametrize("slash", ["/", "\\"])
def test_the_longest_tail_of_a_path_finds_its_file(read, tmp_path, folder, start, slash):
    names = ["cats/1.jpg", "dogs/1.jpg", "dogs/2.jpg"]
    make_images(tmp_path / "mine", "1.jpg", "2.jpg")
    images = make_images(tmp_path / "mine" / folder, *names)
    text = table_of(*((start + name).replace("/", slash) for name in names))
    assert read(text, "mine/labels.csv").paths == images


@pytest.mark.parametrize(
    ("names", "files", "found"),
    [
        (["/old/cats/1.jpg", "/old/dogs/1.jpg"], ["1.jpg"], []),
        (["/old/cats/1.jpg", "/old/dogs/2.jpg"], ["dogs/1.jpg", "dogs/2.jpg"], ["dogs/2.jpg"]),
        (["cats/1.jpg", "cats/2.jpg"], ["1.jpg", "cats/2.jpg"], ["cats/2.jpg"]),
        (["a.jpg", "A.jpg"], ["A.jpg"], ["A.jpg"]),
        (["48", "048"], ["048.jpg"], ["048.jpg"]),
        (["a", "b"], ["a.jpg/c.jpg", "b.jpg"], ["b.jpg"]),
    ],
)
def test_a_missing_image_never_gets_another_file(read, tmp_path, names, files, found):
    make_images(tmp_path / "mine", *files)
    paths = read(table_of(*names), "mine/labels.csv").paths
    assert [path for path in paths if path.exists()] == [tmp_path / "mine" / f for f in found]


@pytest.mark.parametrize("name", ["a\\b.jpg", "a\nb.jpg"])
def test_an_odd_sign_in_a_real_name(read, tmp_path, name):
    images = make_images(tmp_path, "0.jpg", name)
    assert read(table_of("0.jpg", f'"{name}"')).paths == images


@pytest.mark.parametrize("names", [["val/1.jpg", "val/2.jpg"], ["/old/test/1.jpg"]])
def test_another_splits_folder_is_no_renamed_one(read, tmp_path, names):
    make_images(tmp_path / "mine/train", "1.jpg", "2.jpg")
    assert not any(path.exists() for path in read(table_of(*names), "mine/labels.csv").paths)


def test_the_images_beside_a_file_win_over_a_neighbouring_data_set(read, tmp_path):
    make_images(tmp_path / "pets/img", "1.jpg")
    own = make_images(tmp_path / "pets_clean/img", "1.jpg")
    assert read(table_of("/home/ann/pets/img/1.jpg"), "pets_clean/labels.csv").paths == own


def test_full_paths_are_not_said_to_be_beside_the_table(read, tmp_path):
    (image,) = make_images(tmp_path / "far/away", "a.jpg")
    data = read(f"image,labels / {image},cat|dog", "meta/labels.csv")
    assert data.paths == [image] and "where their full paths say" in notes_of(data)
