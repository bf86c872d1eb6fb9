"""The guarantees that all differentiable ops share."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import mlic_fast as mf
from tests.ops.common import OPS, assert_matches, example, results, wide

pytestmark = pytest.mark.parametrize("op", OPS)
LAYOUTS = {
    "transposed": lambda x: x.transpose(0, -1).contiguous().transpose(0, -1),
    "strided": lambda x: torch.stack([x, x], -1)[..., 1],
    "misaligned": lambda x: torch.cat([x.new_zeros(1), x.flatten()])[1:].view(x.shape),
    "expanded": lambda x: x[:1].expand(x.shape) if x.dim() else x,
    "negated": lambda x: torch._neg_view(-x),
}


class Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func.namespace == "mlic_fast":
            self.calls.append((func, args))
        return func(*args, **kwargs or {})


def ours(call):
    return lambda *inputs: call(mf.ops, *inputs)


def assert_same_bits(first, second):
    torch.testing.assert_close(first, second, rtol=0, atol=0)


@pytest.mark.parametrize(
    "layout", [pytest.param(name, marks=[] if name == "misaligned" else [wide]) for name in LAYOUTS]
)
@pytest.mark.parametrize("dtype", [torch.float32, pytest.param(torch.bfloat16, marks=wide)])
def test_layouts_of_inputs_and_gradients(backend, op, layout, dtype):
    call, inputs = example(op, backend.device, dtype)
    upstream = torch.randn_like(call(mf.reference, *inputs))
    assert_matches(call, [LAYOUTS[layout](x) for x in inputs], LAYOUTS[layout](upstream))


@wide
def test_a_zero_gradient_without_storage(backend, op):
    call, inputs = example(op, backend.device)
    inputs[0].requires_grad_()
    call(mf.ops, *inputs).sgn().sum().backward()
    assert (inputs[0].grad == 0).all()


def test_backward_twice_gives_the_same_bits_and_writes_to_no_input(backend, op):
    call, inputs = example(op, backend.device)
    out = call(mf.ops, *(x.requires_grad_() for x in inputs))
    upstream = torch.randn_like(out)
    watched = [*inputs, upstream, out]
    before = [x.detach().clone() for x in watched]
    first = torch.autograd.grad(out, inputs, upstream, retain_graph=True)
    assert_same_bits(first, torch.autograd.grad(out, inputs, upstream))
    assert_same_bits(watched, before)
    assert_same_bits([out, *first], results(ours(call), inputs, upstream))


@wide
def test_without_gradients(backend, op):
    call, inputs = example(op, backend.device)
    with torch.inference_mode():
        out = call(mf.ops, *inputs)
    torch.testing.assert_close(out, results(ours(call), inputs)[0])


@wide
def test_under_activation_checkpointing(backend, op):
    call, inputs = example(op, backend.device)
    again = results(lambda *xs: checkpoint(ours(call), *xs, use_reentrant=False), inputs)
    assert_same_bits(again, results(ours(call), inputs))


@wide
def test_second_derivative_names_the_reference(backend, op):
    call, inputs = example(op, backend.device)
    x = inputs[0].requires_grad_()
    (grad,) = torch.autograd.grad(call(mf.ops, *inputs).square().sum(), x, create_graph=True)
    with pytest.raises(RuntimeError, match="reference"):
        grad.square().sum().backward()


def test_backward_uses_the_back_end_of_forward(backend, op):
    call, inputs = example(op, backend.device, torch.float16)  # the loss then has a backward op
    with Recorder() as recorder:
        out = call(mf.ops, *(x.requires_grad_() for x in inputs))
        with mf.use_backend("reference"):
            out.sum().backward()
    assert [args[-1] for _, args in recorder.calls] == [backend.name] * 2


def recorded_calls(op, device, dtype):
    call, inputs = example(op, device, dtype)
    with Recorder() as recorder:
        results(ours(call), inputs)
    assert recorder.calls
    return recorder.calls


@wide
@pytest.mark.parametrize(
    "dtype", [torch.float16, pytest.param(torch.float32, marks=pytest.mark.slow)]
)
@pytest.mark.traced
def test_opcheck(backend, op, dtype):
    for function, args in recorded_calls(op, backend.device, dtype):
        if "backward" in function.name():
            args = [a.detach() if isinstance(a, torch.Tensor) else a for a in args]
        torch.library.opcheck(function, tuple(args))


def test_registered_ops_check_every_tensor(op):
    for function, args in recorded_calls(op, "cpu", torch.float16):
        for i, value in enumerate(args):
            for j, part in enumerate(value if isinstance(value, list) else []):
                for bad in (part.float(), part.new_zeros(1, 1, 1)):
                    with pytest.raises((TypeError, ValueError)):
                        function(*args[:i], [*value[:j], bad, *value[j + 1 :]], *args[i + 1 :])
            if isinstance(value, torch.Tensor):
                with pytest.raises((TypeError, ValueError)):
                    function(*args[:i], value.detach().to(torch.complex64), *args[i + 1 :])
            if isinstance(value, torch.Tensor) and i > 0:
                with pytest.raises(ValueError):
                    function(*args[:i], value.new_zeros(1, 1, 1, 1, 1), *args[i + 1 :])
        with pytest.raises(ValueError, match="backend"):
            function(*args[:-1], "tpu")


@wide
@pytest.mark.parametrize(
    "compiler", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)]
)
@pytest.mark.traced
def test_compiles_whole_with_changing_sizes(backend, op, compiler):
    torch.compiler.reset()
    for rows in (5, 8):
        call, inputs = example(op, backend.device, rows=rows)
        compiled = torch.compile(ours(call), fullgraph=True, backend=compiler)
        torch.testing.assert_close(results(compiled, inputs), results(ours(call), inputs))


def test_float64_and_other_devices_go_to_the_reference(op):
    call, inputs = example(op, "cpu", torch.float64, rows=3)
    inputs = [x.requires_grad_() for x in inputs]
    assert torch.autograd.gradgradcheck(ours(call), inputs, fast_mode=True)
    call, inputs = example(op, "meta")
    assert call(mf.ops, *inputs).is_meta


def test_function_transforms(op):
    call, (x, *rest) = example(op, "cpu")
    total = torch.func.grad(lambda x: call(mf.ops, x, *rest).sum())
    (expected,) = torch.autograd.grad(call(mf.ops, x.requires_grad_(), *rest).sum(), x)
    torch.testing.assert_close(total(x), expected)


@pytest.mark.parametrize("threads", [1, 3])
def test_thread_counts(op, threads):
    call, inputs = example(op, "cpu", rows=700 if op in ("aggregate", "graph_attention") else 4000)
    before = torch.get_num_threads()
    torch.set_num_threads(threads)
    try:
        assert_matches(call, inputs)
        assert_same_bits(results(ours(call), inputs), results(ours(call), inputs))
    finally:
        torch.set_num_threads(before)
