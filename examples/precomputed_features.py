"""Train a graph head on features from any network or modality, with no image and no backbone.

On the command line, the same is:

    mlic-fast train labels.csv --split train --features features.npy --out run
    mlic-fast evaluate run labels.csv --split test --features features.npy
"""

import tempfile
from pathlib import Path

import numpy as np

import mlic_fast as mf

NAMES = np.array(["dog", "sofa", "person"])

random = np.random.default_rng(0)
targets = random.random((400, 3)) < 0.4
features = targets @ random.normal(size=(3, 32)) + random.normal(size=(400, 32))
rows = [
    f"{index}.jpg,{'|'.join(NAMES[present])},{'test' if index % 4 == 0 else 'train'}"
    for index, present in enumerate(targets)
]

with tempfile.TemporaryDirectory() as name:
    labels, file = Path(name, "labels.csv"), Path(name, "features.npy")
    labels.write_text("\n".join(["image,labels,split", *rows]))
    np.save(file, features)  # row i belongs to row i of the whole label file, whatever its split

    train, test = (mf.read_labels(labels, split=part, locate=False) for part in ("train", "test"))
    recipe = mf.training.load_recipe(freeze_backbone=True, hidden=32, lr=0.01, epochs=5)
    run = mf.training.train(train, Path(name, "run"), recipe, features=file)

    logits = run.logits(features=features[test.feature_rows(len(features))])
    print("mAP", mf.metrics.evaluate(logits, test.aligned(run.labels).targets)["mAP"])
    print(run.predict(features=features[:2]))
