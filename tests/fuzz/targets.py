"""What is fuzzed, and what counts as a fault.

A target is a list of slots. A slot is one file among good ones, whose content the fuzzer supplies.
An input is a byte for the slot, a byte for the options, and that content.
"""

import gzip
import io
import json
import shutil
import struct
import tempfile
import traceback
import zipfile
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from unittest import mock

import numpy as np
import safetensors.torch
import torch
from PIL import Image

import mlic_fast as mf
from benchmarks.jobs.forms import FORMS
from mlic_fast.data import label_vectors
from mlic_fast.data.names import name_key
from tests.data.common import shown_flags
from tests.fuzz import samples

PACKAGE = Path(mf.__file__).parent


@dataclass
class Slot:
    """`open(folder, option)` reads a folder of `files`, in which `name` is `pack(content)`."""

    open: Callable
    name: str
    seeds: list[bytes]
    files: dict[str, bytes] = field(default_factory=dict)
    pack: Callable = bytes

    def run(self, folder, content, option=0):
        shutil.rmtree(folder, ignore_errors=True)
        for name, data in (self.files | {self.name: self.pack(content)}).items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(data)
        return self.open(folder, option)


def each_file(open, files, names=None):
    return [Slot(open, name, [files[name]], files) for name in names or files]


def run_input(slots, folder, data):
    """Returns if the input gives a sound result or a clear error, and else raises."""
    slot, option = (data + b"\0\0")[:2]
    try:
        slots[slot % len(slots)].run(folder, data[2:], option)
    except ValueError as error:
        if not is_clear(error, folder):
            raise


def is_clear(error, folder):
    """Whether it names the file, and says more than a library's message with a path before it."""
    message, cause = str(error), error.__cause__
    if str(folder) not in message:
        return False
    start, _, rest = message.partition(": ")
    if isinstance(cause, ValueError) and rest == str(cause) and Path(start).exists():
        frame = traceback.extract_tb(cause.__traceback__)[-1]
        return PACKAGE in Path(frame.filename).parents and frame.line.startswith("raise")
    return True


OPTIONS = [
    *[{}] * 8,
    *({"delimiter": delimiter} for delimiter in ("space", "none", ",", "ab", "\r", '"')),
    *({"label_column": column} for column in ("labels", "cat..dog", "2,3")),
    *({"encoding": encoding} for encoding in ("utf-16", "cp1252")),
    {"split": "train"},
    {"image_column": "2"},
    {"blank": "positive", "minus_one": "unknown"},
]


def labels_at(name):
    def open(folder, option):
        data = mf.read_labels(folder / name, **(options := OPTIONS[option % len(OPTIONS)]))
        if flags := shown_flags(data):
            forced = mf.read_labels(folder / name, **options | flags)
            assert forced.names == data.names and torch.equal(forced.targets, data.targets)
        assert len(set(map(name_key, data.names))) == len(data.names) and all(
            map(name_key, data.names)
        )
        assert data.targets.shape == (len(data), len(data.names))
        assert set(data.targets.unique().tolist()) <= {0, 1, mf.UNKNOWN}
        assert torch.equal(data.counts, (data.targets == 1).sum(0))
        assert torch.equal(data.unknown_counts, (data.targets == mf.UNKNOWN).sum(0))
        "".join([*data.names, *data.notes]).encode()  # they can be saved
        assert data.paths[-1].is_absolute()
        return data

    return open


def workbook_part(parts, name):
    def pack(content):
        with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
            for part, data in (parts | {name: content}).items():
                archive.writestr(part, data)
        return buffer.getvalue()

    return Slot(labels_at("l.xlsx"), "l.xlsx", [parts[name]], pack=pack)


def label_slots():
    images = {"a.jpg": b"", "images/000048.png": b""}
    return [
        Slot(labels_at("l.csv"), "l.csv", samples.TABLES, images),
        Slot(labels_at("l.txt"), "l.txt", [b"a.jpg cat dog\nb.jpg dog\n"], images),
        Slot(labels_at("l.json"), "l.json", [samples.COCO], images),
        *each_file(labels_at(""), samples.VOC_LISTS),
        *each_file(labels_at(""), samples.VOC_XML, ["Annotations/a.xml"]),
        *each_file(labels_at(""), samples.HVECS),
    ]


def form_slots():
    slots = []
    for write in FORMS.values():
        with tempfile.TemporaryDirectory() as name:
            labels = {"a.jpg": ["cat", "dog"], "b.jpg": ["dog"], "c.jpg": ["cat"]}
            source = write(root := Path(name), labels, lambda image, path: path.write_text(image))
            found = sorted(filter(Path.is_file, root.rglob("*")))
            files = {str(file.relative_to(root)): file.read_bytes() for file in found}
        texts = [file for file in files if not file.endswith(".jpg")]
        slots += each_file(labels_at(source.relative_to(root)), files, texts[:2])
    return slots


def workbook_slots():
    book = samples.workbook()
    with zipfile.ZipFile(io.BytesIO(book)) as archive:
        parts = {name: archive.read(name) for name in archive.namelist() if "theme" not in name}
    whole = Slot(labels_at("l.xlsx"), "l.xlsx", [book])
    return [whole, *(workbook_part(parts, name) for name in parts if "docProps" not in name)]


def image_slots():
    def slot(name, seed):
        def open(folder, option):
            with mock.patch.object(Image, "MAX_IMAGE_PIXELS", 10**6):  # a huge one is only slow
                image = mf.load_image(folder / name, levels=["file", "full", (0, 4095)][option % 3])
            assert image.mode == "RGB"
            return image

        return Slot(open, name, [seed])

    return [slot(name, seed) for name, seed in samples.pictures()]


def vector_slots():
    def slot(name, seed):
        def open(folder, option):
            vectors, _ = label_vectors(folder / name, ["cat", "hot dog", "猫"])
            assert vectors.dtype == torch.float32 and vectors.isfinite().all()
            assert len(vectors) == 3 and vectors.shape[1] > 0
            return vectors

        return Slot(open, name, [seed])

    text = b"3 2\ncat 0.5 -1e3\nhot 1 2\ndog 3 4\n"
    binary = b"2 2\ncat " + struct.pack("<2f", 1, 2) + b"\ndog " + struct.pack("<2f", 3, 4)
    np.save(array := io.BytesIO(), np.eye(3))
    return [
        slot("v.txt", text),
        slot("v.txt.gz", gzip.compress(text, mtime=0)),
        slot("v.bin", binary),
        slot("v.bin.gz", gzip.compress(binary, mtime=0)),
        slot("v.npy", array.getvalue()),
    ]


def open_run(folder, option):
    run = mf.load(folder, "cpu")
    assert all(isinstance(record, dict) for record in run.history)
    if (scored := run.evaluation) is not None:
        assert scored.logits.shape == scored.targets.shape == (len(scored.paths), len(run.labels))
    if run.preprocessing.size <= 256:  # a larger one is slow, and no fault
        assert set(run.predict(Image.new("RGB", (9, 7)))[0]) <= set(run.labels)
    return run


def edited_tensors(original):
    """Content is JSON of {name: [dtype, values] or null}, so that the file itself stays valid."""
    tensors = safetensors.torch.load(original)
    dtypes = [torch.float32, torch.int64, torch.uint8, torch.bool, torch.float8_e5m2, torch.uint32]

    def pack(content):
        try:
            edits = {
                name: edit and torch.tensor(edit[1]).to(dtypes[edit[0] % len(dtypes)])
                for name, edit in json.loads(content).items()
            }
            return safetensors.torch.save(
                {k: v for k, v in (tensors | edits).items() if v is not None}
            )
        except Exception:  # not of that form
            return content

    seed = {
        name: [dtypes.index(tensor.dtype), tensor.tolist()]
        for name, tensor in tensors.items()
        if tensor.numel() <= 40 and not name.startswith("backbone.") and tensor.dtype in dtypes
    }
    return [json.dumps(seed).encode(), original[:2000]], pack


def run_slots():
    from tests.models.common import MODELS

    slots = []
    for model in MODELS:
        files = samples.run_folder(model)
        slots += each_file(open_run, files, ["run.json"])
        if model in ("ml_gcn", "ml_m_gat"):
            seeds, pack = edited_tensors(files["model.safetensors"])
            slots.append(Slot(open_run, "model.safetensors", seeds, files, pack))
        if model == "linear":
            slots += each_file(
                open_run, files, ["metrics.jsonl", "evaluation.json", "evaluation.npy"]
            )
            seeds, pack = edited_tensors(files["evaluation.safetensors"])
            slots.append(Slot(open_run, "evaluation.safetensors", seeds, files, pack))
    return slots


TARGETS = {
    "labels": label_slots,
    "forms": form_slots,
    "workbooks": workbook_slots,
    "images": image_slots,
    "vectors": vector_slots,
    "runs": run_slots,
}
