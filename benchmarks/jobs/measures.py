"""``predict`` on ONNX Runtime, beside the peer. A measure gives rows for the results file."""

import shutil
import statistics
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from PIL import Image

import mlic_fast as mf
from benchmarks.accuracy.sets import shuffled
from benchmarks.jobs.commands import Commands, points

RESNET, DINO = "resnet50.a1_in1k", "vit_small_patch14_dinov2.lvd142m"
CONVNEXT, DINO_BASE = "convnext_tiny.in12k_ft_in1k", "vit_base_patch14_dinov2.lvd142m"
CONVOLUTIONAL = {"resnet18.a1_in1k": "ResNet-18", RESNET: "ResNet-50", CONVNEXT: "ConvNeXt-T"}
NAMES = CONVOLUTIONAL | {DINO: "DINOv2-S", DINO_BASE: "DINOv2-B"}
Rows = Iterator[dict[str, Any]]


@dataclass(frozen=True)
class Jobs:
    """``data`` has the splits train, val and test. A timed ``predict`` gets ``images`` of test."""

    data: Path
    commands: Commands
    images: int = 1000
    rounds: int = 2
    our_flags: Sequence[object] = ()

    @property
    def test(self) -> mf.LabelSet:
        return shuffled(mf.read_labels(self.data, split="test"), self.rounds * self.images)

    def _train(self, backbone: str) -> None:
        arguments = [self.data, "--split", "train", "--out", self.commands.work / "runs" / backbone]
        self.commands.ours(
            "train",
            *arguments,
            "--no-report",
            "--backbone",
            backbone,
            *self.our_flags,
            cache="empty",
        )

    def _quantized(self, backbone: str) -> Path:
        """A copy of the float32 run after ``quantize`` on val."""
        runs = self.commands.work / "runs"
        run = runs / f"{backbone}-quantized"
        if not (run / "int8.safetensors").exists():
            if not (runs / backbone).exists():
                self._train(backbone)
            shutil.copytree(runs / backbone, run, dirs_exist_ok=True)
            self.commands.ours("quantize", run, self.data, "--split", "val")
            # Training leaves the float32 graph in the cache, but this training had its own cache.
            self.commands.our_predictions(run, self.test.subset([0]), "--engine", "onnx")
        return run

    def predict(self, backbone: str) -> Rows:
        """The sides take turns, on ``images`` at a time. The peer's scores are the float32 ones."""
        run, data, engines = self._quantized(backbone), self.test, ("int8", "onnx")
        flags = self.commands.fastest_peer(backbone, data)
        head, peers = self.commands.head_of(run), {"peer": flags}
        if torch.cpu.get_capabilities().get("avx512_bf16"):  # the peer then computes in bfloat16
            peers["float32 peer"] = [*flags, "--float32"]
        results: dict[str, list[Any]] = {name: [] for name in (*peers, *engines)}
        for start in range(0, len(data), self.images):
            part = data.subset(range(start, start + self.images))
            for name, own in peers.items():
                results[name].append(
                    self.commands.peer("predict", backbone, part, "--head", head, *own)
                )
            for engine in engines:
                results[engine].append(self.commands.our_predictions(run, part, "--engine", engine))
        seconds = {name: statistics.mean(r[0] for r in rows) for name, rows in results.items()}
        scores = {n: points(torch.cat([r[1] for r in rows]), data) for n, rows in results.items()}
        exact = list(peers)[-1]
        for engine in engines:
            row = {"job": f"`predict`, {_name(backbone)}, {_kind(engine)}"}
            row |= {"images": self.images, "seconds": round(seconds[engine], 2), "peer": flags}
            row |= {"peer_seconds": round(seconds[exact if engine == "onnx" else "peer"], 2)}
            yield row | {"mAP": scores[engine], "float_mAP": scores[exact]}


def _name(backbone: str) -> str:
    return NAMES.get(backbone, backbone)


def _kind(engine: str) -> str:
    return {"int8": "int8", "onnx": "float32"}[engine]


def write_table(data: mf.LabelSet, path: Path) -> None:
    """An unknown target is written as a negative."""
    pairs = zip(data.paths, data.targets.clamp(min=0).tolist(), strict=True)
    rows = [[image, *row] for image, row in pairs]
    path.write_text(
        "".join(",".join(map(str, row)) + "\n" for row in [["image", *data.names], *rows])
    )


def enlarged(data: mf.LabelSet, folder: Path, size: tuple[int, int]) -> mf.LabelSet:
    """The images at ``size``, with grain that makes the files as large as a camera's."""
    folder.mkdir(exist_ok=True)
    grain = Image.effect_noise(size, 100).convert("RGB")

    def write(path: Path) -> None:
        if not (folder / path.name).exists():
            image = mf.load_image(path).resize(size, Image.Resampling.BILINEAR)
            Image.blend(image, grain, 0.05).save(folder / path.name, "JPEG", quality=90)

    with ThreadPoolExecutor(torch.get_num_threads()) as pool:
        list(pool.map(write, data.paths))
    paths = [folder / path.name for path in data.paths]
    return mf.LabelSet.from_targets(paths, data.targets, data.names)
