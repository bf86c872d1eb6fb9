"""Run folders to tamper with."""

import functools
import json

from tests.fuzz import samples

run_files = functools.cache(samples.run_folder)


def write_run(folder, model):
    for name, content in run_files(model).items():
        (folder / name).write_bytes(content)
    return folder


def edit(folder, section, **changes):
    description = json.loads((folder / "run.json").read_text())
    description[section] |= changes
    (folder / "run.json").write_text(json.dumps(description))
