"""Runs made without training, and a reader of the page."""

from html.parser import HTMLParser

import torch

from mlic_fast import create_model
from mlic_fast.data import Preprocessing
from mlic_fast.inference.engines.engine import Engine
from mlic_fast.training import Evaluation, Run, load_recipe


def untrained_run(folder, names, paths, *, model="linear", **options):
    """A run whose stored scores are noisy copies of random targets."""
    torch.manual_seed(0)
    targets = (torch.rand(len(paths), len(names)) < min(0.5, 20 / len(names))).to(torch.int8)
    network = create_model(model, names, backbone="test_resnet", pretrained=False, **options)
    run = Run(
        folder=folder,
        engine=Engine.of(network.eval()),
        preprocessing=Preprocessing(32),
        thresholds=torch.full([len(names)], 0.5),
        thresholds_tuned=False,
        recipe=load_recipe(model=model).as_dict(),
        summary={"finished": True, "epoch": 1, "train_images": 9, "notes": []}
        | {"weights": "raw", "validation_images": 0},
    )
    logits = torch.randn(targets.shape) + 2 * targets - 1
    run.evaluation = Evaluation(logits, targets, list(paths), True)
    return run


def scored_run(folder, logits, targets, *, names=None, counts=None, **summary):
    """A run that holds these scores from five folds, unless ``summary`` says otherwise."""
    names = names or [f"tag {i}" for i in range(targets.shape[1])]
    paths = [folder / f"{i}.png" for i in range(len(targets))]
    run = untrained_run(folder, names, paths[:1])
    run.evaluation = Evaluation(logits, targets, paths, True)
    run.label_counts = (targets == 1).sum(0) if counts is None else torch.tensor(counts)
    run.summary |= {"folds": 5, "train_images": len(paths), "weights": "raw"}
    run.summary |= {"metrics": None, "test_metrics": None, **summary}
    return run


def with_positives(*counts, images=100):
    """Logits that make no mistake, and targets in which each label's first images have it."""
    targets = (torch.arange(images)[:, None] < torch.tensor(counts)).to(torch.int8)
    return 4.0 * targets - 2, targets


class Page(HTMLParser):
    """``tags`` as (name, attributes), the visible ``text``, and the table's body as ``rows``."""

    def __init__(self, path):
        super().__init__()
        self.tags, self.text, self.rows, self._in_body = [], "", [], False
        self.feed(path.read_text("utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))
        self._in_body |= tag == "tbody"
        if self._in_body and tag == "tr":
            self.rows.append([])

    def handle_endtag(self, tag):
        self._in_body &= tag != "tbody"

    def handle_data(self, data):
        if self.lasttag not in ("script", "style"):
            self.text += data
        if self._in_body and data.strip():
            self.rows[-1].append(data.strip())

    def find(self, name):
        return [attributes for tag, attributes in self.tags if tag == name]

    @property
    def photographs(self):
        return [image for image in self.find("img") if image["src"].startswith("data:image/jpeg")]
