"""From the best weights and their scores to the run that `load` opens."""

import dataclasses
import time
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from itertools import compress
from typing import Any

from mlic_fast.data import LabelSet
from mlic_fast.inference.engines.converted import Converted
from mlic_fast.inference.engines.fused import Fused
from mlic_fast.inference.processes import Processes
from mlic_fast.inference.scoring import image_logits
from mlic_fast.metrics.calibration import calibrated
from mlic_fast.metrics.intervals import map_interval
from mlic_fast.metrics.matrices import Rows
from mlic_fast.metrics.tallying import Tally
from mlic_fast.runs import folder as files
from mlic_fast.runs import training_images
from mlic_fast.runs.evaluation import Evaluation, lazy_evaluation
from mlic_fast.runs.writer import RunWriter
from mlic_fast.training.deciding import Decisions, decided
from mlic_fast.training.fit import Fit
from mlic_fast.training.job import Job
from mlic_fast.training.looks import familiar_pictures
from mlic_fast.training.phases import extractor_of
from mlic_fast.training.plan import Plan
from mlic_fast.training.rare_labels import rare_weight
from mlic_fast.training.scores import Scores, on_folds, on_test, on_training_sample, on_validation
from mlic_fast.training.selection import Candidate, measured
from mlic_fast.training.stand_ins import StandIn, engine_of, fused_backbone


@dataclass
class Publisher:
    """Every process calls its methods; the main one's ``writer`` is open.

    Attributes:
        identity: The settings and data that a resumed run must share with this one.
        facts: These go into the run's summary as they are.
        stand_in: What takes the place of the backbone on a CPU. A tuned one gets it at the end.
        started: ``time.monotonic()`` at the run's start.
        published: The weights that the folder holds.
    """

    plan: Plan
    writer: RunWriter
    processes: Processes
    identity: Mapping[str, Any]
    facts: dict[str, Any]
    stand_in: StandIn
    started: float
    published: Candidate | None = None

    def __post_init__(self) -> None:
        self._marks = self.plan.known().marks
        self._inputs = self.plan.inputs_digest()
        self._fixed_files = self.processes.on_main(self._files_that_never_change)

    def publish(self, fit: Fit) -> None:
        """Store the best weights so far, as an unfinished run."""
        if (best := fit.best) is not None and best is not self.published:
            self.processes.on_main(lambda: self._write(best, [on_validation(self.plan, best)]))
            self.published = best

    def finish(self, fit: Fit, job: Job) -> None:
        plan, best, score = self.plan, fit.keep_best(), lambda data: fit.judge.scorer(data)()
        if not plan.recipe.freeze_backbone:
            self.stand_in = fused_backbone(plan, job)
            if engine_of(plan, plan.model, job, self.stand_in).fused:  # predict will use it
                score = partial(_image_logits, plan, job, self.stand_in)
                if (held := plan.splits.validation) is not None:
                    best = dataclasses.replace(best, logits=score(held), ranking=None)
        folds = self.processes.on_main(lambda: on_folds(plan, fit, job.track, job.remark))
        scores = [on_validation(plan, best), folds]
        scores = scores if any(scores) else [on_training_sample(plan, fit)]
        test = on_test(plan, score)
        self.processes.on_main(lambda: self._describe_pictures(fit, job))
        self.processes.on_main(lambda: self._write(best, scores, test, finished=True))

    def _describe_pictures(self, fit: Fit, job: Job) -> None:
        if familiar := familiar_pictures(self.plan, fit.phase, job, self.stand_in):
            self._fixed_files[files.FAMILIAR] = familiar.serialised()

    def _write(
        self,
        best: Candidate,
        candidates: list[Scores | None],
        test: Scores | None = None,
        *,
        finished: bool = False,
    ) -> None:
        """All held-out ``candidates`` set the decisions, and the first is the one that is shown."""
        plan, scores = self.plan, next(filter(None, candidates), None)
        held_out = [each for each in candidates if each and each.held_out]
        decisions, carried = self._decisions(held_out)
        if finished and held_out and decisions.calibration is not None:
            largest, counts = (
                max(held_out, key=lambda each: len(each.data)),
                carried["label_counts"],
            )
            logits = calibrated(largest.logits, decisions.calibration)
            weight = rare_weight(logits, largest.data.lazy_targets, counts)
            decisions = dataclasses.replace(decisions, rare_weight=weight, label_counts=counts)
        summary = self._summary(best, held_out, finished=finished)
        evaluation = None
        if scores is not None:
            counted = decisions.tally(scores.logits, scores.data, scores.ranking)
            evaluation = self._evaluation(scores, decisions, counted)
            if scores.held_out:
                summary["metrics"], summary["intervals"] = self._figures(scores, counted)
                summary["metrics"] = (best.metrics or {}) | summary["metrics"]
        if test is not None:
            counted = decisions.tally(test.logits, test.data)
            summary["test_metrics"], summary["test_intervals"] = self._figures(test, counted)
        description = {
            "model": plan.model.config,
            "preprocessing": dataclasses.asdict(plan.preprocessing),
            **({} if plan.feature_shape is None else {"feature_shape": plan.feature_shape}),
            **({"fused": self.stand_in.record} if isinstance(self.stand_in, Fused) else {}),
            **decisions.described(),
            **carried,
            **self.identity,
            "summary": summary | {"seconds": round(time.monotonic() - self.started, 1)},
        }
        state, features = plan.model.state_dict() | best.state, scores and scores.features
        self.writer.save_model(description, state, evaluation, features, self._fixed_files)
        self._fixed_files = {}

    def _decisions(self, held_out: list[Scores]) -> tuple[Decisions, dict[str, Any]]:
        plan, train, earlier = self.plan, self.plan.splits.train, self.plan.own.earlier
        scored = [(each.logits, each.data, each.ranking) for each in held_out]
        calibrates = "is not calibrated" not in plan.habits
        decisions = decided(scored, train, plan.recipe, calibrates=calibrates)
        carried = {"label_counts": train.counts}
        if earlier is None:
            return decisions, carried
        return earlier.decisions(decisions, train), carried | earlier.carried(train, plan.recipe)

    def _figures(self, scores: Scores, counted: Tally) -> tuple[dict[str, float], dict[str, Any]]:
        interval = map_interval(counted.ranking, self.plan.splitter.groups[scores.rows])
        return measured(counted, self.plan.splits.train), {"mAP": interval}

    def _evaluation(self, scores: Scores, decisions: Decisions, counted: Tally) -> Evaluation:
        data, marks = scores.data, self._marks[scores.rows]
        paths = [path.absolute() for path in data.paths]
        # The run's own head could not compute the logits of folds again.
        tallied = None if scores.folds else (decisions.thresholds, counted, decisions.rare_weight)
        return lazy_evaluation(
            scores.logits, data.lazy_targets, paths, scores.held_out, tallied, marks
        )

    def _summary(
        self, best: Candidate, held_out: list[Scores], *, finished: bool
    ) -> dict[str, Any]:
        splits, earlier = self.plan.splits, self.plan.own.earlier
        named = list(compress(splits.train.names, earlier.by_name(splits.train) if earlier else ()))
        unknown = splits.train.unknown_counts.double().mean()
        return {
            "finished": finished,
            "epoch": best.epoch,
            "weights": best.kind,
            "train_images": len(splits.train),
            "validation_images": len(splits.validation or ()),
            "validation_given": self.plan.splitter.given.validation is not None,
            "test_images": len(splits.test or ()),
            "inputs": self._inputs,
            "folds": held_out[0].folds if held_out else 0,
            "decided_on": sum(len(each.data) for each in held_out),
            **dict.fromkeys(("metrics", "intervals", "test_metrics", "test_intervals")),
            **({"mostly_unknown": True} if unknown > len(splits.train) / 2 else {}),
            **({"by_name": named} if named else {}),
            **self.facts,
        }

    def _files_that_never_change(self) -> dict[str, bytes]:
        plan, found, train = self.plan, {}, self.plan.splits.train
        if isinstance(self.stand_in, Converted):
            found[files.INT8] = self.stand_in.serialised()
        paths, marks = (
            None if plan.precomputed else train.paths,
            self._marks[plan.splits.rows[train]],
        )
        if record := training_images.record(paths, marks, plan.own.earlier_folder):
            found[files.TRAINING_IMAGES] = record
        return found


def _image_logits(plan: Plan, job: Job, stand_in: StandIn, data: LabelSet) -> Rows:
    uncached = dataclasses.replace(job, feature_cache=None)
    extractor = extractor_of(plan, plan.model, len(data), uncached, stand_in)
    return image_logits(extractor, data.paths, len(data.names), job.processes)
