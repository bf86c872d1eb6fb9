"""How the commands that score begin: they meet any other processes, and open the run."""

from pathlib import Path

from mlic_fast.cli import console
from mlic_fast.data.names import listing
from mlic_fast.inference import Run
from mlic_fast.inference.loading import read_run, restore_run
from mlic_fast.inference.processes import ALONE, Processes, join


def joined() -> Processes:
    """The processes that run this command, of which only the first prints from now on."""
    processes = join()
    if not processes.is_main:
        console.mute()
    return processes


def open_run(
    folder: Path,
    *,
    half: bool = False,
    engine: str = "auto",
    on_features: bool = False,
    processes: Processes = ALONE,
) -> Run:
    """The first process reads ``folder`` for all, since other machines may not have it."""
    stored = processes.on_main(lambda: read_run(folder, engine, console.note))
    with processes.together():
        run = restore_run(stored, half_precision=half, engine=engine, note=console.note)
    if run.uses_int8 and not on_features:
        console.note(f"Using the int8 backbone of {folder}; --engine onnx uses float32.")
    if half and on_features:
        console.note("--half applies to images, so these features are scored in float32.")
    elif half and run.autocast is None:
        console.note(
            f"This {run.device.type.upper()} has no native 16-bit type, "
            f"so scoring stays in {'int8' if run.uses_int8 else 'float32'} in spite of --half."
        )
    return run


def note_names(run: Run) -> None:
    if named := run.by_name:
        whose = "These scores" if named == run.labels else f"The scores of {listing(named)}"
        console.note(
            f"{whose} come from names alone, and are not measured probabilities. "
            "If a tag comes too seldom or too often, "
            "mlic-fast thresholds --set moves its threshold."
        )
