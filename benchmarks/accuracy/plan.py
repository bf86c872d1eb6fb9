"""Every run of docs/accuracy.md: by table, the settings that differ from the default recipe."""

from typing import Any, NamedTuple

SEEDS = 3


class Variant(NamedTuple):
    model: str
    settings: dict[str, Any]

    @property
    def name(self) -> str:
        return " ".join([self.model, *(f"{k}={v}" for k, v in self.settings.items())])


def varied(model: str, base: dict[str, Any] | None = None, **choices: list[Any]) -> list[Variant]:
    """``base``, and then each choice in turn on top of it."""
    changes = [{}, *({key: value} for key, values in choices.items() for value in values)]
    return [Variant(model, (base or {}) | change) for change in changes]


SMALL_CNN = {"image_size": 64, "epochs": 8}
LOSSES = ["bce", "cost_sensitive"]

TABLES = {
    "models": [
        *(Variant(name, {}) for name in ("linear", "ml_gcn", "ml_m_gat", "dfa", "sk_fusion")),
        Variant("mlcnn_if", SMALL_CNN),
    ],
    "pooling": [
        *varied("linear", pooling=["avg", "max"]),
        *varied("ml_gcn", pooling=["avg", "max"]),
    ],
    "ml_gcn": varied(
        "ml_gcn",
        tau=[0.1, 0.2, 0.8],
        p=[0.0, 0.5, 1.0],
        scheme=["paper", "binary"],
        embeddings=["GloVe"],
        one_hot=[True],
        hidden=[[1024] * 2, [1024] * 3],
    ),
    "ml_m_gat": [
        Variant("ml_m_gat", {}),
        *varied("ml_m_gat", {"residual": False}, edge_prior=[True]),
    ],
    "dfa": varied("dfa", {"shortcut": False}, image_layers=[1, 2, 4], joint_layers=[1, 2, 4]),
    "mlcnn_if": varied(
        "mlcnn_if", SMALL_CNN, normalize=[False], interactions=[False], blocks=[3, 1]
    ),
    "sk_fusion": [
        Variant("sk_fusion", {"shortcut": False, "loss": "bce"}),
        *varied(
            "sk_fusion", {"shortcut": False, "loss": "cost_sensitive"}, reduction_dim=[64, 128]
        ),
        *(Variant("linear", {"loss": loss}) for loss in LOSSES),
    ],
}
