"""The parts of the report that ``audit`` and ``calibrate`` have left in the run folder."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from mlic_fast.inference import Evaluation, Run
from mlic_fast.metrics.calibration import counted_logits, reliability
from mlic_fast.report.pictures import thumbnail
from mlic_fast.runs import folder as files
from mlic_fast.runs.audits import fault_of, read_audit
from mlic_fast.runs.evaluation import has_logits_at_hand, matrices_of

_SUSPECTS, _PAIRS = 36, 9


def audit_section(run: Run, notices: list[str]) -> dict[str, Any] | None:
    try:
        return None if (found := read_audit(run.folder)) is None else _audit(run, found)
    except (KeyError, TypeError, ValueError, AttributeError):
        notices.append(f"{files.AUDIT} is damaged; mlic-fast audit writes a new one.")
        return None


def _audit(run: Run, found: Mapping[str, Any]) -> dict[str, Any]:
    def card(image: str, **more: Any) -> dict[str, Any]:
        return {"picture": thumbnail(run, Path(image)), "file": Path(image).name, **more}

    return {
        "basis": str(found["basis"]),
        "listed": len(found["suspects"]),
        "suspects": [
            card(s["image"], label=s["label"], given=s["given"], chance=float(s["probability"]))
            for s in found["suspects"][:_SUSPECTS]
        ],
        "pairs_found": int(found["duplicates_found"]),
        "pairs": [
            {"cards": list(map(card, pair["images"])), "fault": fault_of(pair)}
            for pair in found["duplicates"][:_PAIRS]
        ],
    }


def reliabilities(run: Run, scored: Evaluation | None, *, stored: bool) -> dict[str, Any]:
    """The curves to draw, by name. Logits that the run did not keep are not computed for this."""
    if stored and run.calibration is not None:
        kept = files.read_description(run.folder).get("calibration", {})
        if "before" in kept and "after" in kept:
            return {"before calibration": kept["before"], "after": kept["after"]}
    if scored is None or not has_logits_at_hand(scored):
        return {}
    return {"these images": reliability(counted_logits(matrices_of(scored)))}
