import gzip
import sys
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from mlic_fast.data import label_vectors

WORDS = {"cat": [1, 2], "traffic": [0, 4], "light": [2, 0], "猫": [3, 3], "plant": [5, 1]}
GLOVE = "".join(f"{word} {x} {y}\n" for word, (x, y) in WORDS.items()).encode()
BINARY = b"5 2\n" + b"".join(
    word.encode() + b" " + np.array(vector, "<f4").tobytes() + b"\n"
    for word, vector in WORDS.items()
)
FILES = {
    "glove.txt": GLOVE + b"cat name@example.org 9 9\n",
    "windows.txt": b"\xef\xbb\xbf" + GLOVE.replace(b"\n", b" \r\n"),
    "word2vec.vec": b"5 2\n" + GLOVE,
    "word2vec.bin": BINARY,
    "word2vec.bin.gz": gzip.compress(BINARY),
}


@pytest.mark.parametrize("name", FILES)
def test_word_files_average_phrases(tmp_path, name):
    (tmp_path / name).write_bytes(FILES[name])
    vectors, notes = label_vectors(tmp_path / name, ["Cat", "traffic light", "traffic_light", "猫"])
    assert (vectors.dtype, notes) == (torch.float32, [])
    assert vectors.tolist() == [[1, 2], [1, 2], [1, 2], [3, 3]]


def test_missing_names_are_reported_and_get_distinct_vectors(tmp_path):
    (path := tmp_path / "glove.txt").write_bytes(GLOVE)
    names = ["plant", "potted plant", "pottedplant", "tvmonitor"]
    vectors, (note,) = label_vectors(path, names)
    assert note.endswith("'potted plant', 'pottedplant', 'tvmonitor'.")
    assert len(vectors.unique(dim=0)) == 4
    assert torch.equal(vectors, label_vectors(path, names)[0])


def test_an_array_has_a_row_per_label(tmp_path):
    np.save(path := tmp_path / "vectors.npy", np.eye(2))
    assert label_vectors(path, ["a", "b"])[0].tolist() == [[1, 0], [0, 1]]
    with pytest.raises(ValueError, match=r"shape \[3, D\]"):
        label_vectors(path, ["a", "b", "c"])


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", None, "file not found"),
        ("a.txt", b"dog 1 2\n", "no vector for any label"),
        ("a.txt", b"dog 1 2\ncat 1\n", "line 2 has 1 numbers"),
        ("a.txt", b"cat one two\n", "line 1 is not a word followed by numbers"),
        ("a.txt", b"cat nan 1\n", "NaN"),
        ("a.bin", BINARY[:-6], "ends before its 5 words"),
        ("a.bin", GLOVE, "not binary word2vec"),
    ],
)
def test_a_bad_file_is_named(tmp_path, name, content, message):
    if content is not None:
        (tmp_path / name).write_bytes(content)
    with pytest.raises(ValueError, match=f"{name}: .*{message}"):
        label_vectors(tmp_path / name, ["cat"])


def test_any_other_name_is_a_sentence_encoder(monkeypatch):
    def encoder(name, device):
        assert name == "some/encoder-v1.5"
        return SimpleNamespace(encode=lambda texts, **_: np.array([[t.count(" ")] for t in texts]))

    module = SimpleNamespace(SentenceTransformer=encoder)
    monkeypatch.setitem(sys.modules, "sentence_transformers", module)
    assert label_vectors("some/encoder-v1.5", ["cat", "hot_dog"])[0].tolist() == [[0], [1]]
    monkeypatch.setitem(sys.modules, "sentence_transformers", None)
    with pytest.raises(ValueError, match=r'pip install "mlic-fast\[text\]"'):
        label_vectors("some/encoder-v1.5", ["cat"])
