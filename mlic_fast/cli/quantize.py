"""``mlic-fast quantize``."""

import dataclasses
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from mlic_fast.cli import console
from mlic_fast.cli.labelled import Judging
from mlic_fast.cli.options import AsJson, RunFolder

if TYPE_CHECKING:
    from mlic_fast.data import LabelSet

_IN_USE = (
    "On a CPU, commands now use it, and export writes it as ONNX. --engine torch or "
    "--engine onnx uses the float weights, and so does export --no-int8."
)
_BESIDE_FUSED = "export --int8 writes it as ONNX. Commands go on with the faster fused engine."


def quantize(
    folder: RunFolder,
    data: Annotated[Path, Argument(help="Labelled images, best ones that the run never saw.")],
    max_drop: Annotated[
        float, Option(metavar="POINTS", min=0, help="The most mAP to lose, out of 100.")
    ] = 0.5,
    sample: Annotated[int, Option(metavar="N", min=2, help="The most images to score.")] = 1000,
    as_json: AsJson = False,
    *,
    source: Judging,
) -> None:
    """Give a run a faster backbone in int8, if it loses little accuracy. The float weights stay."""
    from mlic_fast import inference
    from mlic_fast.analysis.thresholds import overlap_warnings
    from mlic_fast.data.names import counted
    from mlic_fast.runs.folder import read_description

    run = inference.load(folder, device="cpu", engine="torch")
    labelled = source.read(data, run).aligned(run.labels)

    def job(kept: "LabelSet") -> Any:
        console.note(*overlap_warnings(run, run.trained_on(kept.paths)))
        return inference.quantize(run, kept, max_drop=max_drop, sample=sample, **console.PROGRESS)

    result = source.do_unseen(job, labelled, run)
    if any("recall" in goal or "precision" in goal for goal in run.threshold_goals.values()):
        console.note("int8 moves the scores a little, so run thresholds again for the run's goals.")
    if result.speed_up < 1.1:
        console.note("int8 is hardly faster here. --engine onnx uses the float weights.")
    if as_json:
        console.print_json(dataclasses.asdict(result))
        return
    layers = result.int8_layers + result.float_layers
    console.result(
        f"Saved {console.literal(result.file)}: {result.int8_layers} of "
        f"{counted(layers, 'layer')} in int8, with {result.int8_share:.0%} of the work.\n"
        f"mAP {result.float_mAP:.2f} in float32 and {result.int8_mAP:.2f} in int8, a drop of "
        f"{result.drop:.2f} points, on {counted(result.scored_images, 'image')}.\n"
        f"Speed-up over float32 on ONNX Runtime: {result.speed_up:.2f} times.\n"
        + (_BESIDE_FUSED if "fused" in read_description(folder) else _IN_USE)
    )
