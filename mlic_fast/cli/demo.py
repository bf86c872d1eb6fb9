"""``mlic-fast demo``."""

import tempfile
from pathlib import Path
from typing import Annotated

from typer import Option

from mlic_fast.cli import console
from mlic_fast.cli.evaluate import print_scores
from mlic_fast.cli.predict import labels_text

_SHOWN = 5


def demo(
    scenes: Annotated[int, Option(min=10, help="How many scenes to train on.")] = 2000,
    epochs: Annotated[int, Option(min=1, help="Passes over them.")] = 6,
) -> None:
    """Train a graph model on generated pictures, and time the kernels. Needs no network."""
    from mlic_fast import metrics
    from mlic_fast.cli import demo_scenes, demo_speed
    from mlic_fast.data import read_labels
    from mlic_fast.training import load_recipe, train

    recipe = load_recipe(
        model="ml_gcn",
        backbone="test_resnet",
        pretrained=False,
        image_size=2 * demo_scenes.SIZE,
        augment="none",  # a mirrored or cropped digit is another thing
        hidden=128,
        lr=0.01,
        epochs=epochs,
        val_fraction=0.1,
    )
    console.note("Composing scenes of handwritten digits, in which certain digits go together.")
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as name:
        folder = Path(name)
        data = read_labels(demo_scenes.write_scenes(folder / "train", scenes, held_out=False))
        test = read_labels(demo_scenes.write_scenes(folder / "test", scenes // 4, held_out=True))
        run = train(data, folder / "run", recipe, track=console.track, note=console.note)
        test = test.aligned(run.labels)
        logits, predictions = run.logits(test.paths), run.predict(test.paths[:_SHOWN])

    console.result()
    scores = metrics.evaluate(logits, test.targets, **run.decision_rule(), probabilities=False)
    chance = test.targets.float().mean()
    title = (
        f"{len(test)} held-out scenes, of digits never seen in training (chance: mAP {chance:.3f})"
    )
    print_scores(scores, title)

    console.result()
    truths = [
        ", ".join(name for name, target in zip(run.labels, row, strict=True) if target)
        for row in test.targets[:_SHOWN].tolist()
    ]
    rows = zip(truths, map(labels_text, predictions), strict=True)
    console.table(["in the scene", "predicted"], rows, title="The first of them")

    console.result()
    timings = console.track(demo_speed.measure(run.device), "Timing", 4)
    console.table(
        ["op", "shape", "fused, ms", "PyTorch, ms", "times faster"],
        ([*timing, timing.plain_ms / timing.fused_ms] for timing in timings),
        title=f"Each op beside its untuned PyTorch form, timed just now on the {run.device.type}",
    )
