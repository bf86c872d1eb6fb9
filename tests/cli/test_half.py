import pytest
import torch

from mlic_fast.inference import hardware


@pytest.mark.parametrize("command", ["evaluate", "predict", "similar"])
def test_half_changes_the_scores_or_says_why_not(cli, trained_run, squares, monkeypatch, command):
    monkeypatch.setenv("MLIC_FAST_ENGINE", "torch")
    arguments = {
        "evaluate": [squares],
        "predict": [squares.with_name("000.png"), "--threshold", 0],
        "similar": [squares.with_name("000.png"), squares],
    }[command]
    types = set()

    def scored(*flags):
        types.clear()
        outcome = cli(command, trained_run, *arguments, "--json", *flags)
        assert outcome.code == 0
        return outcome

    def watch(module, inputs, output):
        if isinstance(module, torch.nn.Conv2d):
            types.add(output.dtype)

    with torch.nn.modules.module.register_module_forward_hook(watch):
        monkeypatch.setattr(hardware, "half_precision", lambda device: torch.bfloat16)
        full = scored()
        assert types == {torch.float32}
        assert scored("--half").err == full.err and torch.bfloat16 in types

        monkeypatch.setattr(hardware, "half_precision", lambda device: None)
        lacking = scored("--half")
        assert lacking.out == full.out and lacking.err.count("stays in float32") == 1
