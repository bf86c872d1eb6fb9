"""What each paper claims, and the runs that test it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from benchmarks.papers.arms import (
    CNN,
    DFA,
    GAT,
    GCN,
    PLAIN_DFA,
    SHORT_GCN,
    SHORTEST_DFA,
    SK,
    STAGED_GAT,
    TUNED_GCN,
    Arm,
)
from benchmarks.papers.sets import COCO, VOC
from benchmarks.papers.verdicts import LEAST_GAIN

_COLLAPSE, _HARDLY = 10.0, 1.0  # points that a model which fails loses, and that hardly matter


@dataclass(frozen=True)
class Claim:
    """In ``metric``, each of the arms ``better`` lies more than ``by`` points above each ``worse``.

    Attributes:
        published: The paper's own figure.
        level: For a claim about one arm, the score that it reaches. Only a full run can test it.
        only_in_full: Why two cores cannot test it, if its arms are too long for them.
        rival: For a claim about speed, the network whose step is timed beside that of the arm.
        repeats: Whether a CPU tests it on another set, so that only the full page lists it.
    """

    text: str
    published: str
    better: Sequence[Arm]
    worse: Sequence[Arm] = ()
    metric: str = "mAP"
    by: float = LEAST_GAIN
    level: float = 0.0
    only_in_full: str = ""
    rival: str = ""
    repeats: bool = False

    @property
    def arms(self) -> list[Arm]:
        return [*self.better, *(arm for arm in self.worse if arm not in self.better)]


@dataclass(frozen=True)
class Curve:
    """``arm`` with each of the ``values`` of an option. ``own`` is the paper's."""

    arm: Arm
    option: str
    own: Any
    values: Sequence[Any]
    metric: str = "mAP"

    def at(self, *values: Any) -> list[Arm]:
        return [self.arm if v == self.own else self.arm.but(**{self.option: v}) for v in values]

    def others(self, *left_out: Any) -> list[Arm]:
        return self.at(*(v for v in self.values if v not in (self.own, *left_out)))


def _reaches(arm: Arm, level: float, metric: str = "mAP", where: str = "") -> Claim:
    return Claim(f"{metric} on {where or arm.data}", f"{level}", [arm], metric=metric, level=level)


_DEEPER = [[1024], [1024, 1024], [1024, 1024, 1024]]
TAU = {data: Curve(arm, "tau", 0.4, (0.0, 0.2, 0.4, 0.6, 0.8)) for data, arm in SHORT_GCN.items()}
P = {data: Curve(arm, "p", 0.2, (0.0, 0.2, 0.5, 0.8, 1.0)) for data, arm in SHORT_GCN.items()}
DEPTH = {data: Curve(arm, "hidden", [1024], _DEEPER) for data, arm in SHORT_GCN.items()}
LAYERS = [Curve(SHORTEST_DFA, f"{part}_layers", 3, (1, 2, 3, 4)) for part in ("image", "joint")]
BLOCKS = Curve(CNN, "blocks", 5, (1, 3, 5), "OF1")
REDUCTION = Curve(SK, "reduction_dim", 32, (32, 64, 128), "F1@5")

CURVES = {
    "ml_gcn": [*TAU.values(), *P.values(), *DEPTH.values()],
    "ml_m_gat": [],
    "dfa": LAYERS,
    "mlcnn_if": [BLOCKS],
    "sk_fusion": [REDUCTION],
}


def _ml_gcn(data: str, level: float) -> list[Claim]:
    own, arm, on = GCN[data], SHORT_GCN[data], f", on {data}"
    vectors = [arm, arm.but(one_hot=True), arm.but(vectors="random")]
    ablations = [
        Claim(f"Reweighting beats a binary graph{on}", "a gain", [own], [own.but(scheme="binary")]),
        Claim(f"τ is best at 0.4{on}", "a curve", [arm], TAU[data].others(0.0)),
        Claim(f"p is best at 0.2{on}", "a curve", [arm], P[data].others(1.0)),
        Claim(f"τ = 0 fails{on}", "no convergence", [arm], TAU[data].at(0.0), by=_COLLAPSE),
        Claim(f"p = 1 fails{on}", "no convergence", [arm], P[data].at(1.0), by=_COLLAPSE),
        Claim(f"Two layers beat three and four{on}", "a gain", [arm], DEPTH[data].others()),
        Claim(
            f"The kind of label vector hardly matters{on}", "level", vectors, vectors, by=-_HARDLY
        ),
    ]
    return [
        _reaches(own, level),
        Claim(f"It beats the plain network{on}", "a gain", [own], [own.but("linear")]),
        *(replace(claim, repeats=data == VOC) for claim in ablations),
    ]


def _ml_m_gat(arm: Arm, on: str, published: str) -> Claim:
    return Claim(f"It beats the plain network, {on}", published, [arm], [arm.but("linear")])


_PLAIN_VGG, _PLAIN_LOSS = SK.but(fusion=False), SK.but(loss="bce")
_STARTED_CNN = CNN.but(normalize=True, closed_form=True)
_TUNED_PAIR = [TUNED_GCN], [TUNED_GCN.but("linear")]
CLAIMS = {
    "ml_gcn": [
        *_ml_gcn(VOC, 94.0),
        *_ml_gcn(COCO, 83.0),
        Claim("It beats the plain network when both are tuned", "a gain", *_TUNED_PAIR),
        Claim("Retrieval improves", "pictures", *_TUNED_PAIR, metric="retrieval"),
    ],
    "ml_m_gat": [
        _reaches(GAT[VOC], 94.0),
        _reaches(GAT[COCO], 82.2),
        _reaches(GAT[VOC], 90.0, "mAP at epoch 30"),
        _ml_m_gat(GAT[VOC], "on VOC", "+4.1"),
        _ml_m_gat(GAT[COCO], "on COCO", "+3.9"),
        _ml_m_gat(STAGED_GAT, "on VOC after the first stage", "+4.1"),
        Claim(
            "The edge weights help, on VOC after the first stage",
            "not tried",
            [STAGED_GAT],
            [STAGED_GAT.but(edge_prior=False)],
        ),
        Claim(
            "I + Z in place of Z helps, on COCO",
            "not tried",
            [GAT[COCO].but(residual=True)],
            [GAT[COCO]],
        ),
    ],
    "dfa": [
        _reaches(DFA[VOC], 94.6),
        _reaches(DFA[COCO], 86.7),
        *(
            Claim(
                f"It beats the plain network, on {data}",
                "a gain",
                [arm],
                [PLAIN_DFA[data]],
            )
            for data, arm in DFA.items()
        ),
        Claim("Three image layers are best", "a curve", [SHORTEST_DFA], LAYERS[0].others()),
        Claim("Three joint layers are best", "a curve", [SHORTEST_DFA], LAYERS[1].others()),
    ],
    "mlcnn_if": [
        Claim(
            "F1 on clothes", "95.5", [CNN], metric="OF1", only_in_full="its set could not be had"
        ),
        Claim("Interactions help", "+3", [CNN], [CNN.but(interactions=False)], "OF1"),
        Claim("Five blocks beat three and one", "a gain", [CNN], BLOCKS.others(), "OF1"),
        Claim("It beats AlexNet", "+7.8", [CNN], [CNN.but("alexnet")], "OF1"),
        Claim("Our start helps", "not tried", [_STARTED_CNN], [CNN], "OF1"),
        Claim(
            "With it, it beats AlexNet", "not tried", [_STARTED_CNN], [CNN.but("alexnet")], "OF1"
        ),
        Claim("It trains faster than AlexNet", "4 times", [CNN], rival="alexnet"),
        Claim("It trains faster than VGG16", "11 times", [CNN], rival="vgg16"),
        Claim(
            "It beats VGG16",
            "+12.1",
            [CNN],
            [CNN.but("vgg16")],
            "OF1",
            only_in_full="it needs a GPU",
        ),
    ],
    "sk_fusion": [
        Claim("It beats plain VGG16", "a gain", [SK], [_PLAIN_VGG], "F1@5"),
        Claim("It beats a linear classifier", "not tried", [SK], [SK.but("linear")], "F1@5"),
        Claim(
            "The cost-sensitive loss raises recall", "a gain", [SK], [_PLAIN_LOSS], "R@5 by label"
        ),
        Claim("The cost-sensitive loss raises N+", "a gain", [SK], [_PLAIN_LOSS], "N+"),
        Claim(
            "d = 128 is worse than 32 and 64",
            "a loss",
            REDUCTION.at(32, 64),
            REDUCTION.at(128),
            "F1@5",
        ),
    ],
}


def claims_of(paper: str, *, full: bool) -> list[Claim]:
    return [claim for claim in CLAIMS[paper] if full or not claim.repeats]


def arms_of(paper: str, *, full: bool) -> list[Arm]:
    """Each run once, in the order of the claims."""
    found: dict[str, Arm] = {}
    for claim in claims_of(paper, full=full):
        for arm in claim.better if claim.only_in_full and not full else claim.arms:
            found.setdefault(str(arm.key(full)), arm)
    return [*found.values()]
