"""The results file, which is rewritten after every case."""

import json
import platform
import re
from datetime import date
from pathlib import Path
from typing import Any

import torch

from mlic_fast.kernels import backend_report


def write(path: Path, machine: dict[str, Any], rows: list[dict[str, Any]]) -> None:
    """One row to a line, so that a diff shows which cases changed."""
    facts = json.dumps(machine, ensure_ascii=False)
    lines = ",\n".join(json.dumps(row, ensure_ascii=False) for row in rows)
    path.write_text(f'{{"machine": {facts},\n"rows": [\n{lines}\n]}}\n', "utf-8")


def machine(device: torch.device) -> dict[str, Any]:
    if device.type == "cuda":
        name = torch.cuda.get_device_name(device)
    else:
        info = Path("/proc/cpuinfo")
        found = re.search(r"model name\s*: (.*)", info.read_text() if info.exists() else "")
        name = found[1] if found else platform.machine()
        # A virtual machine gives one name to several generations of processor.
        if torch.backends.cpu.get_cpu_capability() == "AVX2":
            name += " without AVX-512"
    return {
        "device": name,
        "threads": torch.get_num_threads(),
        "cpu_kernels": backend_report()["cpu"]["detail"],
        "torch": torch.__version__,
        "date": date.today().isoformat(),
    }


class Results:
    def __init__(self, path: Path | None, device: torch.device, command: str) -> None:
        self.path, self.device, self.command = path, device, command
        self.rows: list[dict[str, Any]] = []

    def add(self, row: dict[str, Any]) -> None:
        self.rows.append(row)
        if self.path:
            write(self.path, machine(self.device) | {"command": self.command}, self.rows)

    def summary(self) -> list[str]:
        lines = []
        for row in (row for row in self.rows if "ms" in row):
            line = f"{row['op']}, {row['shape']}:"
            for name, ms in row.get("ms", {}).items():
                line += f" {name} {ms:.3g} ms;"
            if "speedup" in row:
                line += f" {row['speedup']:.2f}× the fastest peer"
            for name, megabytes in row.get("peak_mb", {}).items():
                line += f" {name} {megabytes:.3g} MB;"
            lines.append(line)
        return lines
