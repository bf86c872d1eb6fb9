"""Past a stated limit, the refusal is quick and takes little memory."""

import json
import subprocess
import sys
import time

import pytest

from mlic_fast import read_labels

MILLION = range(1_000_000)
FILES = {
    "deep.jsonl": lambda: '{"image": "a.jpg", "labels": ' + "[" * 700 + "]" * 700 + "}",
    "deeper.json": lambda: "[" * 100_000,
    "deep.yaml": lambda: "names: " + "[" * 500 + "]" * 500,
    "deep.xml": lambda: "<annotations>" + "<meta>" * 40_000 + "</meta>" * 40_000 + "</annotations>",
    "list.yaml": lambda: f"names: [{', '.join(f'n{at}' for at in MILLION)}]",
    "numbered.yaml": lambda: "names:\n" + "".join(f"  {at}: n{at}\n" for at in MILLION),
    "wide.jsonl": lambda: json.dumps({f"k{at}": 1 for at in MILLION}),
    "long.jsonl": lambda: "".join(f'{{"image": "{at}.jpg", "k{at}": 1}}\n' for at in MILLION),
    "wide.csv": lambda: f"image,{','.join(map(str, MILLION))}\na.jpg{',0' * len(MILLION)}",
    "wide.txt": lambda: f"image {' '.join(map(str, MILLION))}\na.jpg{' 0' * len(MILLION)}",
}
CAPPED = """
import resource, sys, time, psutil, yaml
from mlic_fast import read_labels
resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + 2**29,) * 2)
for file in sys.argv[1:]:
    started = time.process_time()
    try:
        read_labels(file)
    except ValueError as error:
        print(time.process_time() - started, error)
"""


def test_each_refusal_comes_within_two_seconds_and_half_a_gigabyte(tmp_path):
    for name, text in FILES.items():
        (tmp_path / name).write_text(text())
    out = subprocess.check_output([sys.executable, "-c", CAPPED, *FILES], cwd=tmp_path, text=True)
    assert len(out.splitlines()) == len(FILES)
    for line in out.splitlines():
        assert float(line.split()[0]) < 2 and "the limit" in line, line


@pytest.mark.slow
def test_a_key_for_each_label_takes_time_in_proportion(tmp_path):
    def seconds(count):
        lines = (json.dumps({"image": f"{at}.jpg", f"l{at // 2}": 1}) for at in range(count))
        (tmp_path / "l.jsonl").write_text("\n".join(lines))
        started = time.process_time()
        assert len(read_labels(tmp_path / "l.jsonl", locate=False).names) == count // 2
        return time.process_time() - started

    assert min(seconds(3000) for _ in range(3)) < 25 * min(seconds(300) for _ in range(3))
