"""Every run of this benchmark, by table."""

from typing import Any, NamedTuple


class Data(NamedTuple):
    """The splits to train on and to score, and how many of their images to take (0 is all)."""

    train: str = "train"
    scored: str = "val"
    images: int = 0
    scored_images: int = 0
    altered: bool = False


class Variant(NamedTuple):
    """``settings`` are those that differ from the default recipe for a frozen backbone."""

    model: str
    settings: dict[str, Any]
    data: Data = Data()
    seeds: int = 1

    @property
    def name(self) -> str:
        return " ".join([self.model, *(f"{k}={v}" for k, v in self.settings.items())])


LOGISTIC = "logistic regression"
TEST = Data("trainval", "test")
SMALL_SETS = (100, 300, 1000)
TUNING_SETS = (Data(images=500, scored_images=500), Data("train", "val", 500, 500, altered=True))
TUNED = {"freeze_backbone": False, "image_size": 112, "epochs": 3}
POOLINGS_AND_LOSSES = (
    {},
    {"peak_share": 0.2},
    {"grid": 8},
    {"grid": 4},
    {"pooling": "avg"},
    {"gamma_neg": 4.0, "clip": 0.05},
)
GRAPHS = ({}, {"p": 0.0}, {"embeddings": "GloVe"}, {"residual": False})

TABLES = {
    "models": [
        *(Variant(name, {}, TEST, 3) for name in ("linear", "ml_gcn", "ml_m_gat")),
        *(Variant(name, {}, TEST) for name in ("csra", "dfa", "sk_fusion", "ml_decoder")),
    ],
    "options": [
        *(Variant("linear", settings) for settings in POOLINGS_AND_LOSSES),
        *(Variant("ml_gcn", settings) for settings in GRAPHS),
    ],
    "small": [
        Variant(model, {}, Data(images=images), 3)
        for model in ("linear", "ml_gcn", LOGISTIC)
        for images in SMALL_SETS
    ],
    "tuning": [
        Variant("linear", settings, data)
        for settings in ({"image_size": 112}, TUNED | {"tune_stages": 2}, TUNED)
        for data in TUNING_SETS
    ],
}
