import json
import subprocess
import sys

import pytest
import torch

from mlic_fast.cli import COMMANDS, console

AWKWARD = "[bold]:cat:<b>[/x]\x1b[2J\r猫"
SHOWN = r"[bold]:cat:<b>[/x]\x1b[2J\r猫"


def test_users_text_is_printed_as_it_is(capsys):
    console.result(AWKWARD)
    console.table([AWKWARD], [[AWKWARD]], title=AWKWARD)
    console.note(AWKWARD)
    console.error(AWKWARD)
    out, err = capsys.readouterr()
    assert (out.count(SHOWN), err.count(SHOWN)) == (4, 2)


def test_a_file_name_that_is_not_utf8_can_be_printed():
    assert console.literal("caf\udce9.jpg").encode() == rb"caf\udce9.jpg"


def test_json_is_strict(capsys, tmp_path):
    console.print_json({"AP": torch.tensor([0.5, torch.nan]), "path": tmp_path})
    assert json.loads(capsys.readouterr().out) == {"AP": [0.5, None], "path": str(tmp_path)}


@pytest.mark.parametrize("text", ["=1+1", "+1", "-1", "@x", " =1"])
def test_csv_cells_are_no_formulas(text):
    assert console.csv_cell(text) == f"'{text}"
    assert console.csv_cell(f"a{text}") == f"a{text}"


@pytest.mark.parametrize("command", [name.replace("_", "-") for name in COMMANDS])
def test_every_command_has_help(cli, command):
    assert command in cli("--help").out
    outcome = cli(command, "--help")
    assert (outcome.code, outcome.err) == (0, "")


@pytest.mark.slow
def test_help_imports_no_heavy_library():
    code = "import sys, mlic_fast.cli; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"timm", "accelerate", "sklearn", "matplotlib", "torchvision"} & set(loaded)


def test_a_padded_table_aligns_wide_characters_and_numbers(capsys):
    console.table(["label", "n"], [["猫猫猫", 1000], ["a", None]])
    assert capsys.readouterr().out.splitlines()[2:] == ["猫猫猫   1,000", "a            -"]
