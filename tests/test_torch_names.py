"""torch's private names are kept in one module, and each still does what the package needs."""

import re
from pathlib import Path

import pytest
import torch
from torch.autograd import forward_ad
from torch.utils.flop_counter import FlopCounterMode

import mlic_fast
from mlic_fast import _torch


def test_no_other_module_uses_a_private_name_of_torch_or_the_standard_library():
    private = re.compile(
        r"\b(torch|os|sys|dist|nn|forward_ad)(\.\w+)*\._(?!_|exit)\w+"
    )  # os._exit is public
    files = set(Path(mlic_fast.__file__).parent.rglob("*.py")) - {Path(_torch.__file__)}
    assert {str(f): found[0] for f in files if (found := private.search(f.read_text()))} == {}


def test_watchers_are_seen():
    def state():
        watchers = _torch.dispatch_modes, _torch.in_function_transform
        return [bool(watcher()) for watcher in (*watchers, _torch.in_trace_or_forward_mode)]

    seen = [state()]
    with FlopCounterMode(display=False):
        seen.append(state())
    torch.vmap(lambda x: seen.append(state()) or x)(torch.ones(1))
    with forward_ad.dual_level():
        seen.append(state())
    assert seen == [[i == j for j in range(3)] for i in range(-1, 3)]


def test_hooks_are_listed_and_a_copy_takes_another_child():
    module = torch.nn.Sequential(torch.nn.ReLU(), torch.nn.Tanh())
    hooks = module.register_forward_pre_hook(print), module.register_forward_hook(print)
    assert _torch.forward_hooks(module) == [hook.id for hook in hooks]


@pytest.mark.parametrize("keep", [False, True])
def test_backward_keeps_graph(keep):
    x, seen = torch.ones((), requires_grad=True), []
    x.register_hook(lambda _: seen.append(_torch.backward_keeps_graph()))
    (2 * x).backward(retain_graph=keep)
    assert seen == [keep]


def test_check_csr():
    ptr, values = torch.tensor([0, 2]), torch.ones(2)
    _torch.check_csr(ptr, torch.tensor([0, 1]), values, (1, 2))
    with pytest.raises(RuntimeError):
        _torch.check_csr(ptr, torch.tensor([1, 0]), values, (1, 2))


def test_a_constant_function_is_not_traced():
    untraceable = _torch.constant_when_compiled(lambda: Path().is_dir())
    assert torch.compile(lambda x: x + untraceable(), fullgraph=True, backend="eager")(1) == 2


@pytest.mark.gpu
def test_raw_stream():
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        assert _torch.raw_stream(stream.device_index) == stream.cuda_stream
