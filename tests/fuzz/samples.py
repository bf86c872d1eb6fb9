"""Small good files, from which the fuzzer starts."""

import io
import json
import struct
import tempfile
from dataclasses import asdict
from pathlib import Path

import numpy as np
import torch
from PIL import Image

TABLES = [
    b"image,labels\na.jpg,cat|dog\n48,dog\nc.jpg,\n",
    b"image,labels,split\na.jpg,cat dog,train\nb.jpg,dog,test\n",
    b'file;tags\r\na.jpg;"""Cucumber, gourd"", leek"\r\nb.jpg;leek, cat\r\n',
    b'id,labels\na,"[\'cat\', \'d\\xf6g\']"\nb,"[""d\\u00f6g""]"\nc,[np.int64(3)]\nd,[1 2]\n',
    b"My set\n\nimage,age,cat,dog,\na.jpg,31,1,0,x\nb.jpg,2,-1,,\n# note\nTotal,33,1,0,\n",
    b"image\tlabels\tcat\tdog\na.jpg\tcat\tTRUE\t0,0\nb.jpg\tdog;cat\t1\t1.0\n",
    b"ImageID,LabelName,Confidence\na,Hot dog,1\na,Cat,0\nb,Cat,75%\nb,Dog,-1\n",
    b"image,tag 1,tag 2\nimages\\000048.png,3,12\nC:/x/a.jpg,12,,7\n",
    b"cat,dog\na.jpg,1,-1\nb.jpg,-1,1\n",
    b"a.jpg,cat\nb.jpg,dog,cat\n",
    b"TRAIN,x/a.jpg,red wine\nTEST,y/a.jpg,white wine\n",
    b'choice,image\n"{""choices"": [""cat"", ""dog""]}",a.jpg\ncat,b.jpg\n',
    b'image,tags\na.jpg,"Al" Y|dog\nb.jpg,"[1, 0]"\nc.jpg,#REF!\nd.jpg,";d, a, b"\n',
]
COCO = json.dumps(
    {
        "images": [{"id": 1, "file_name": "a.jpg"}, {"id": "2", "file_name": "b.jpg"}],
        "categories": [{"id": 1, "name": "cat"}, {"id": 7.0, "name": "dog"}],
        "annotations": [{"image_id": 1, "category_id": 7}, {"image_id": 3, "category_id": 1}],
    }
).encode()
VOC_LISTS = {
    "ImageSets/Main/train.txt": b"a\nb\n",
    "ImageSets/Main/cat_train.txt": b"a  1\nb -1\n",
    "ImageSets/Main/dog_train.txt": b"a  0\nb  1\n",
}
VOC_XML = {
    "Annotations/a.xml": b'<?xml version="1.0" encoding="utf-8"?><annotation><source><annotation>'
    b"PASCAL VOC2007</annotation></source><object><name>cat</name><difficult>1</difficult>"
    b"</object></annotation>",
    "Annotations/0.xml": b"<annotation><object><name>dog</name></object></annotation>",
}
HVECS = {
    "esp_dictionary.txt": b"cat\ndog\n",
    "esp_train_list.txt": b"a\nb\n",
    "esp_train_annot.hvecs": struct.pack("<6H", 2, 1, 0, 2, 1, 1),
}


def workbook():
    import openpyxl

    book = openpyxl.Workbook()
    for row in (["image", "cat", "dog", "sum"], [48, 1, True, "=B2+C2"], ["b.jpg", 0.0, None]):
        book.active.append(row)
    book.active["A2"].number_format = "000000"
    book.active.merge_cells("C2:C3")
    book.create_sheet("notes")
    book.save(buffer := io.BytesIO())
    return buffer.getvalue()


def pictures():
    """One file of each kind that has a path of its own through the loader."""
    deep, exif = np.arange(12, dtype=np.uint16).reshape(3, 4) * 300, Image.Exif()
    exif[274] = 6
    for suffix, image, options in (
        ("jpg", Image.new("RGB", (4, 3)), {"exif": exif}),
        ("png", Image.new("RGBA", (4, 3)), {"exif": exif}),
        ("png", Image.fromarray(deep), {}),
        ("tif", Image.fromarray(deep), {"tiffinfo": {274: 6, 42113: "0"}}),
        ("tif", Image.fromarray(deep.astype(np.float32)), {"tiffinfo": {42113: "-9999"}}),
        ("tif", Image.new("RGBA", (4, 3)), {}),
    ):
        image.save(buffer := io.BytesIO(), Image.registered_extensions()[f".{suffix}"], **options)
        yield f"a.{suffix}", buffer.getvalue()


def run_folder(name):
    """The files of a run of this model, untrained, by their names."""
    from mlic_fast.data import LabelSet, Preprocessing
    from mlic_fast.runs.evaluation import lazy_evaluation
    from mlic_fast.runs.writer import RunWriter
    from mlic_fast.training import Recipe
    from tests.models.common import LABELS, TARGETS, image_size, small_model
    from tests.promises.store import STORED

    graph = {"embeddings": torch.eye(len(LABELS))} if name in ("ml_gcn", "ml_m_gat") else {}
    model = small_model(name, **graph)
    description = {
        "model": model.config,
        "preprocessing": asdict(Preprocessing(image_size(name))),
        "thresholds": [0.5] * len(LABELS),
        "thresholds_tuned": False,
        "recipe": Recipe().as_dict(),
        "summary": json.loads((STORED / "format1/linear/run.json").read_text())["summary"],
    }
    paths = [Path("a.jpg"), Path("b.jpg")]
    targets = LabelSet.from_targets(paths, TARGETS[:2], LABELS).lazy_targets
    scored = lazy_evaluation(TARGETS[:2].float(), targets, paths, True)
    with tempfile.TemporaryDirectory() as folder, RunWriter(Path(folder)) as writer:
        writer.save_model(description, model.state_dict(), scored)
        writer.log({"epoch": 1, "loss": 0.5})
        return {path.name: path.read_bytes() for path in Path(folder).iterdir()}
