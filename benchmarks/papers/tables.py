"""The tables of docs/papers.md, from the recorded runs."""

import statistics
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from benchmarks.papers.arms import SEEDS, Arm
from benchmarks.papers.claims import CLAIMS, CURVES, Claim, Curve, arms_of, claims_of
from benchmarks.papers.verdicts import FAILS, HOLDS, UNTOLD, above, all_of, difference
from benchmarks.publish import ROOT, described, figure, table
from benchmarks.recording import read_rows

RESULTS = Path(__file__).with_name("results.jsonl")
PAGE = ROOT / "docs/papers.md"
NOT_RUN = "not run"
_COLUMNS = {
    "mlcnn_if": ("mAP", "OF1", "accuracy"),
    "sk_fusion": ("mAP", "P@5 by label", "R@5 by label", "F1@5", "N+"),
}
_CLEARLY = 1.1  # the ratio of two times that is more than noise
_NEAR = 0.5  # points below a published score that still count as reaching it


@dataclass(frozen=True)
class Results:
    """The rows of the runs that were made in ``full``, or of those that were not."""

    full: bool = False
    rows: list[dict[str, Any]] = field(default_factory=lambda: read_rows(RESULTS))

    def of(self, arm: Arm) -> list[dict[str, Any]]:
        return [row for row in self.rows if row.items() >= arm.key(self.full).items()]

    def scores(self, arm: Arm, metric: str) -> list[float]:
        """In points, for each seed. There are none until all the seeds have been run."""
        rows, scale = self.of(arm), 1 if metric == "N+" else 100
        name, _, epoch = metric.partition(" at epoch ")
        values = (row[f"{name} by epoch"][int(epoch) - 1] if epoch else row[name] for row in rows)
        return [scale * value for value in values] if len(rows) >= len(SEEDS) else []

    def shown(self, arm: Arm, metric: str) -> str:
        scores = self.scores(arm, metric)
        return f"{statistics.mean(scores):.1f} ± {statistics.stdev(scores):.1f}" if scores else ""

    def judged(self, claim: Claim) -> tuple[str, str]:
        """Our figure, and the verdict. Of several pairs of arms, the one that decides is shown."""
        first, metric = claim.better[0], claim.metric
        if claim.rival:
            return self.raced(first.paper, claim.rival)
        if claim.only_in_full and not (self.full and claim.worse):
            return "", f"{UNTOLD}: {claim.only_in_full}"
        if not all(self.scores(arm, metric) for arm in claim.arms):
            return "", NOT_RUN
        if not claim.worse:
            reached = statistics.mean(self.scores(first, metric)) >= claim.level - _NEAR
            verdict = (HOLDS if reached else FAILS) if self.full else f"{UNTOLD}: another backbone"
            return self.shown(first, metric), verdict
        pairs = {
            f"`{one.name}` − `{other.name}`": (self.scores(one, metric), self.scores(other, metric))
            for one in claim.better
            for other in claim.worse
            if one != other
        }
        verdict = all_of([above(*pair, claim.by) for pair in pairs.values()])
        side = 1 if verdict == FAILS else -1
        gaps = ((*difference(*pair), name) for name, pair in pairs.items())
        gap, doubt, name = min(gaps, key=lambda each: each[0] + side * each[1])
        return f"{gap:+.2f} ± {doubt:.2f} {metric}, as {name}", verdict

    def raced(self, paper: str, rival: str) -> tuple[str, str]:
        """By the steps, which were timed in turns. Whole runs share the machine with others."""
        if (row := self.timed(paper)) is None:
            return "", NOT_RUN
        ratio = row["ms"][rival] / row["ms"]["ours"]
        verdict = HOLDS if ratio > _CLEARLY else FAILS if ratio < 1 / _CLEARLY else UNTOLD
        return f"{ratio:.2g} times as fast", verdict

    def timed(self, paper: str) -> dict[str, Any] | None:
        return next((row for row in reversed(self.rows) if row.get("step") == paper), None)

    def claims(self, paper: str) -> str:
        claims = claims_of(paper, full=self.full)
        rows = [[claim.text, claim.published, *self.judged(claim)] for claim in claims]
        return table(["Claim", "The paper", "Here", "Verdict"], rows)

    def runs(self, paper: str) -> str:
        columns, rows = _COLUMNS.get(paper, ("mAP", "CF1", "OF1")), []
        for arm in arms_of(paper, full=self.full):
            if self.scores(arm, "mAP"):
                stalled = ", stalled" * all(row["stalled"] for row in self.of(arm))
                about = f"`{arm.name}`{stalled}", arm.data, arm.key(self.full)["budget"]
                rows.append([*about, *(self.shown(arm, column) for column in columns)])
        return table(["Run", "Set", "Budget", *columns], rows) if rows else "No run is recorded."

    def curves(self, paper: str) -> list[Curve]:
        """Those that have all their runs."""
        return [c for c in CURVES[paper] if all(self.scores(a, c.metric) for a in c.at(*c.values))]

    def by_epoch(self, paper: str) -> dict[str, list[Arm]]:
        """The arms that were scored after each epoch, by their set and budget."""
        found: dict[str, list[Arm]] = {}
        for arm in arms_of(paper, full=self.full):
            if self.scores(arm, "mAP") and all("mAP by epoch" in row for row in self.of(arm)):
                found.setdefault(f"{arm.data}, {arm.key(self.full)['budget']}", []).append(arm)
        return found

    def picture(self, paper: str) -> str:
        drawn = self.curves(paper) or self.by_epoch(paper)
        return f"![Its curves]({paper}.png)" if drawn else "No curve has all its runs."

    def step(self, paper: str) -> str:
        if (row := self.timed(paper)) is None:
            return "Its step has not been timed."
        names = {"twin": "its twin", "alexnet": "AlexNet", "vgg16": "VGG16"}
        others = ", ".join(
            f"{figure(ms)} for {names[n]}" for n, ms in row["ms"].items() if n in names
        )
        ours, where = figure(row["ms"]["ours"]), described(row["machine"])
        return f"A step takes {ours} ms, against {others}, on {where}."


def verdicts(results: Results) -> str:
    """How many of each paper's claims got each verdict."""
    kinds = [HOLDS, FAILS, UNTOLD, NOT_RUN]
    found = {
        paper: [results.judged(claim)[1] for claim in claims_of(paper, full=results.full)]
        for paper in CLAIMS
    }
    kinds = [k for k in kinds if any(v.startswith(k) for own in found.values() for v in own)]
    rows = [
        [f"`{paper}`", *(str(sum(each.startswith(kind) for each in own)) for kind in kinds)]
        for paper, own in found.items()
    ]
    return table(["Model", *(kind.capitalize() for kind in kinds)], rows)


def blocks(results: Results | None = None) -> dict[str, str]:
    results = results or Results()
    parts = {"claims": results.claims, "runs": results.runs, "step": results.step}
    parts["plot"] = results.picture
    own = {f"{paper}_{name}": part(paper) for paper in CLAIMS for name, part in parts.items()}
    return own | {"verdicts": verdicts(results)}
