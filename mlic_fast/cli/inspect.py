"""``mlic-fast inspect``."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from mlic_fast.cli import console
from mlic_fast.cli.options import AsJson, LabelReader, Split

if TYPE_CHECKING:
    from mlic_fast.data import LabelSet

_RARE = 10
_PAIRS = 10
_CUTS = (1, 3, 10, 30, 100)
_SHOWN_LABELS = 30
_SHOWN_IMAGES = 10


def inspect(
    data: Annotated[Path, Argument(help="A label file or a data set's folder.")],
    split: Split = None,
    check_images: Annotated[bool, Option(help="Open every image, to find broken ones.")] = True,
    show_all: Annotated[
        bool, Option("--all", help="List every label, and every missing or broken image.")
    ] = False,
    as_json: AsJson = False,
    min_count: Annotated[
        int, Option(metavar="N", min=0, help="Leave out the labels that fewer than N images have.")
    ] = 0,
    *,
    read: LabelReader,
) -> None:
    """Show how a label file is read, and what is wrong with it."""
    from mlic_fast.data.readers.split_names import split_counts
    from mlic_fast.data.summary import strongest_pairs

    labelled = read(data, split=split).without_rare(min_count)
    counts = dict(zip(labelled.names, labelled.counts.tolist(), strict=True))
    unknown = zip(labelled.names, labelled.unknown_counts.tolist(), strict=True)
    summary = {
        "images": len(labelled),
        "labels": len(counts),
        "labels_per_image": sum(counts.values()) / len(labelled),
        "splits": split_counts(labelled.splits),
        "groups": len(set(labelled.groups) - {""}),
        "ungrouped_images": int((labelled.groups == "").sum()),
        "notes": labelled.notes,
        "counts": counts,
        "unknown_counts": {name: count for name, count in unknown if count},
        "rare_labels": [
            name for name in sorted(counts, key=counts.__getitem__) if counts[name] < _RARE
        ],
        "pairs": [pair._asdict() for pair in strongest_pairs(labelled, _PAIRS)],
        **(_faults(labelled) if check_images else {"missing_images": None, "broken_images": None}),
    }
    if as_json:
        console.print_json(summary)
        return
    _print_labels(summary, None if show_all else _SHOWN_LABELS)
    if check_images:
        _print_faults(summary, None if show_all else _SHOWN_IMAGES)


def _faults(data: "LabelSet") -> dict[str, Any]:
    from mlic_fast.data.images import NOT_FOUND, check_images

    missing, broken = [], {}
    for index, reason in check_images(data.paths, track=console.track).items():
        if reason == NOT_FOUND:
            missing.append(str(data.paths[index]))
        else:
            broken[str(data.paths[index])] = reason
    return {"missing_images": missing, "broken_images": broken}


def _print_labels(summary: dict[str, Any], limit: int | None) -> None:
    from mlic_fast.data.names import counted, listing

    images, counts, unknown = summary["images"], summary["counts"], summary["unknown_counts"]
    console.result(
        f"{counted(images, 'image')}, {counted(len(counts), 'label')}, "
        f"{summary['labels_per_image']:.1f} labels per image",
        style="bold",
    )
    _print_membership(summary, limit)
    for text in summary["notes"]:
        console.result(console.literal(text))

    console.result()
    shown = sorted(counts, key=lambda name: -counts[name])[:limit]
    headers = ["label", "images", "share", "unknown"][: 4 if unknown else 3]
    rows = ([name, counts[name], counts[name] / images, unknown.get(name, 0)] for name in shown)
    console.table(headers, (row[: len(headers)] for row in rows))
    if len(shown) < len(counts):
        console.result(f"and {len(counts) - len(shown):,} more; --all lists them.")
    if len(counts) > _SHOWN_LABELS:
        console.result()
        _print_cuts(list(counts.values()))
    if rare := summary["rare_labels"]:
        console.result(
            f"\nRare, with under {_RARE} images to learn from and score on "
            f"({counted(len(rare), 'label')}): {listing(rare, len(rare) if limit is None else 8)}."
        )
    if pairs := summary["pairs"]:
        console.result()
        console.table(
            ["label", "with", "images", "overlap"],
            (list(pair.values()) for pair in pairs),
            title="Strongest pairs",
        )


def _print_membership(summary: dict[str, Any], limit: int | None) -> None:
    from mlic_fast.data.names import counted

    if splits := summary["splits"]:
        parts = [f"{name} {count:,}" for name, count in splits.items()][:limit]
        if len(parts) < len(splits):
            parts.append(f"and {len(splits) - len(parts):,} more")
        if bare := summary["images"] - sum(splits.values()):
            parts.append(f"{bare:,} in none")
        console.result(console.literal(f"Images in each split: {', '.join(parts)}"))
    if summary["groups"]:
        bare = summary["ungrouped_images"]
        rest = f", and {counted(bare, 'image')} in none" if bare else ""
        console.result(counted(summary["groups"], "group") + rest)


def _print_cuts(counts: list[int]) -> None:
    """How long the tail is, and so what each --min-count would keep."""
    kept = {least: [count for count in counts if count >= least] for least in _CUTS}
    console.table(
        ["--min-count", "labels", "share of all positives"],
        ([least, len(own), sum(own) / sum(counts)] for least, own in kept.items() if own),
        title="What train would keep",
    )


def _print_faults(summary: dict[str, Any], limit: int | None) -> None:
    missing, broken = summary["missing_images"], summary["broken_images"]
    console.result()
    if not missing and not broken:
        console.result("Every image opens.")
        return
    console.result(f"Images: {len(missing):,} missing, {len(broken):,} broken", style="bold")
    for faults in ([f"{path}: missing" for path in missing], [*map(": ".join, broken.items())]):
        for line in faults[:limit]:
            console.result(console.literal(line))
        if limit is not None and len(faults) > limit:
            console.result(f"and {len(faults) - limit:,} more; --all lists them.")
    if len(missing) == summary["images"]:
        console.result("--images names the folder that holds them.")
    else:
        console.result("train and evaluate leave these out with --skip-broken.")
