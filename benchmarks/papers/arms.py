"""The runs: each paper's recipe, what a claim varies in it, and what two cores must leave out."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Self

from benchmarks.papers.sets import COCO, CROPS, VOC, WORDS

SEEDS = (0, 1, 2)


@dataclass(frozen=True)
class Budget:
    """The ``settings`` that make a run fit a CPU, and those ``options`` of them that a model has.

    Attributes:
        features: Those of `features.KINDS` that take the place of the images, if any.
    """

    name: str
    settings: Mapping[str, Any] = field(default_factory=dict)
    options: Mapping[str, Any] = field(default_factory=dict)
    features: str = ""


_FROZEN = {"freeze_backbone": True, "augment": "none"}
MAXIMA = Budget("frozen", _FROZEN, features="max")
AVERAGES = Budget("frozen", _FROZEN, features="avg")
SHORT_MAXIMA = Budget("frozen, short", _FROZEN | {"epochs": 50}, features="max")
MAPS = Budget("frozen, short", _FROZEN | {"lr": 3e-4, "epochs": 10}, {"dim": 128}, "map")
_QUICK = _FROZEN | {"lr": 1e-3, "batch_size": 32, "accumulate": 1}
FEW_MAPS = replace(MAPS, settings=_QUICK | {"epochs": 16})
FEWEST_MAPS = replace(MAPS, name="frozen, shortest", settings=_QUICK | {"epochs": 6})
TUNED = Budget(
    "tuned", {"backbone": "resnet18.tv_in1k", "image_size": 128, "epochs": 4, "step_epochs": 3}
)
SECOND_STAGE = Budget("second stage", _FROZEN, features="tuned")
TAPS = Budget(
    "frozen",
    _FROZEN | {"image_size": 112, "epochs": 10, "lr": 1e-3},
    {"width": 128, "hidden": [1024, 1024]},
)
WHOLE = Budget("whole", {"balance": False})


@dataclass(frozen=True)
class Arm:
    """``model`` under the recipe of ``paper``, with ``changes``.

    Besides settings, those may name the ``vectors``. The model may be ``alexnet`` or ``vgg16``.
    """

    paper: str
    data: str
    budget: Budget
    model: str
    changes: Mapping[str, Any] = field(default_factory=dict)

    def but(self, model: str = "", **changes: Any) -> Self:
        return replace(self, model=model or self.model, changes={**self.changes, **changes})

    @property
    def name(self) -> str:
        return " ".join([self.model, *(f"{key}={value}" for key, value in self.changes.items())])

    def key(self, full: bool) -> dict[str, str]:
        """What its rows of results are known by. In full, two budgets give the same run."""
        budget = "full" if full else self.budget.name
        return {"paper": self.paper, "data": self.data, "budget": budget, "run": self.name}

    def title(self, full: bool) -> str:
        return " ".join(self.key(full).values())


def _own(paper: str, data: str, budget: Budget) -> Arm:
    return Arm(paper, data, budget, paper)


GCN = {data: _own("ml_gcn", data, MAXIMA) for data in (VOC, COCO)}
SHORT_GCN = {data: _own("ml_gcn", data, SHORT_MAXIMA) for data in GCN}
TUNED_GCN = _own("ml_gcn", VOC, TUNED)
FIRST_STAGE = TUNED_GCN.but("linear")
GAT = {data: _own("ml_m_gat", data, AVERAGES) for data in (VOC, COCO)}
STAGED_GAT = _own("ml_m_gat", VOC, SECOND_STAGE)
DFA = {VOC: _own("dfa", VOC, MAPS), COCO: _own("dfa", COCO, FEW_MAPS)}
SHORTEST_DFA = _own("dfa", COCO, FEWEST_MAPS)
PLAIN_DFA = {
    data: Arm("dfa", data, replace(AVERAGES, settings=_FROZEN | {"lr": 3e-4}), "linear")
    for data in DFA
}
CNN = _own("mlcnn_if", CROPS, WHOLE)
SK = _own("sk_fusion", WORDS, TAPS)
