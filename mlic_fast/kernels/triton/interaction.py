"""The interaction features.

With z = (1, x), the features are the products z[a]·z[b] for a <= b in order, less the first. The
products that share an ``a`` are a *run*; run 0 is x itself.
"""

import triton
import triton.language as tl

from mlic_fast.kernels.contracts import ExpandBackward, ExpandForward
from mlic_fast.kernels.triton.launch import cdiv, kernel
from mlic_fast.kernels.triton.primitives import count_inside, flatten, narrow, peel, widen
from mlic_fast.reference.interaction import expanded_width

ROWS = tl.constexpr(16)  # which share the cost of finding a column's pair
COLUMNS = tl.constexpr(128)
OWN = tl.constexpr(32)  # features whose gradients a program sums
PARTNERS = tl.constexpr(32)


@triton.jit
def run_origin(a: tl.tensor, features: tl.tensor) -> tl.tensor:
    """z[a]·x[j] is in column ``run_origin(a) + j``, for j >= a - 1. Takes int64."""
    return a * features - a * (a - 1) // 2


@triton.jit
def triangle(position: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """(row, place) of an int64 position in a triangle whose row k has k + 1 places."""
    # The square root is within 1 of the truth for rows up to 2²⁰, and a row of the expansion would
    # take a terabyte there.
    row = ((tl.sqrt(8 * position.to(tl.float32) + 1) - 1) / 2).to(tl.int32).to(tl.int64)
    place = position - row * (row + 1) // 2
    under = place < 0
    over = place > row
    place = tl.where(under, place + row, tl.where(over, place - row - 1, place))
    return tl.where(under, row - 1, tl.where(over, row + 1, row)), place


@triton.jit
def pair_of(column: tl.tensor, features: tl.tensor, width: tl.tensor) -> tuple[tl.tensor, ...]:
    """(i, j) such that the column holds x[i]·x[j], with x[-1] = 1. Runs grow from the end."""
    row, place = triangle(tl.maximum(width - 1 - column, 0))
    return (features - 1 - row).to(tl.int32), (features - 1 - place).to(tl.int32)


@triton.jit
def load_factor(x_row: tl.tensor, i: tl.tensor, live: tl.tensor) -> tl.tensor:
    """x[i], with x[-1] = 1."""
    return tl.where(i < 0, 1.0, widen(tl.load(x_row + i, live & (i >= 0), 0)))


@triton.jit
def load_pairs(
    x_row: tl.tensor, offset: tl.tensor, i: tl.tensor, j: tl.tensor, live: tl.tensor
) -> tl.tensor:
    """[rows, columns] of x[i]·x[j], in the rows that start at each int32 ``offset``."""
    # Loaded flat: neither axis is known to be contiguous, and Triton 3.6 would run down the rows.
    wanted = flatten(tl.broadcast_to(live, (offset.shape[0], j.shape[1])))
    left = widen(tl.load(x_row + flatten(offset + tl.maximum(i, 0)), wanted, 0))
    right = widen(tl.load(x_row + flatten(offset + j), wanted, 0))
    left = tl.where(i < 0, 1.0, tl.reshape(left, (offset.shape[0], j.shape[1])))
    return left * tl.reshape(right, left.shape)


@kernel()
def _expand(
    x: tl.tensor, out: tl.tensor, rows: tl.int64, features: tl.int64, width: tl.int64
) -> None:
    row_block, column_block = peel(tl.program_id(0), tl.cdiv(width, COLUMNS))
    first = row_block * ROWS
    row = tl.arange(0, ROWS)[:, None]
    column = column_block * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    i, j = pair_of(column, features, width)
    live = row < tl.where(column < width, count_inside(first, rows, ROWS), 0)
    product = load_pairs(x + first * features, row * features.to(tl.int32), i, j, live)
    tl.store(out + first * width + column + row * width, narrow(product, out), live)


@kernel()
def _expand_backward(
    x: tl.tensor, grad_out: tl.tensor, grad_x: tl.tensor, features: tl.int64, width: tl.int64
) -> None:
    """A feature's gradient gathers down a column of the triangle and along its own run.

    Each element is thus read twice, by programs of one row that run together: once from memory.
    The square is in both, which is its factor of 2.
    """
    size = features.to(tl.int32)
    row, block = peel(tl.program_id(0), tl.cdiv(size, OWN))
    first = block.to(tl.int32) * OWN
    own = first + tl.arange(0, OWN)
    x += row * features
    grad_out += row * width

    # Run a + k starts k·(features - a) - k·(k - 1) / 2 after run a, which fits int32.
    down = tl.zeros((PARTNERS, OWN), tl.float32)
    k = tl.arange(0, PARTNERS)[:, None]
    last = tl.where(own < size, own + 1, -1)
    for a in range(0, tl.max(last) + 1, PARTNERS):
        live = a + k <= last
        place = grad_out + run_origin(tl.cast(a, tl.int64), features)
        grad = widen(tl.load(place + (k * (size - a) - k * (k - 1) // 2 + own), live, 0))
        down += grad * load_factor(x, a + k - 1, a + k <= size)

    along = tl.zeros((OWN, PARTNERS), tl.float32)
    run = grad_out + run_origin(own.to(tl.int64) + 1, features)[:, None]
    for start in range(first, size, PARTNERS):
        j = start + tl.arange(0, PARTNERS)
        run_grad = widen(tl.load(run + j, own[:, None] <= tl.where(j < size, j, -1), 0))
        along += run_grad * widen(tl.load(x + j, j < size, 0))

    total = tl.sum(down, 0) + tl.sum(along, 1)
    tl.store(grad_x + row * features + own, narrow(total, grad_x), own < size)


def expand(call: ExpandForward) -> None:
    width = expanded_width(call.features)
    programs = cdiv(call.rows, ROWS.value) * cdiv(width, COLUMNS.value)
    _expand.launch(programs, call.x, call.out, call.rows, call.features, width)


def expand_backward(call: ExpandBackward) -> None:
    _expand_backward.launch(
        call.rows * cdiv(call.features, OWN.value),
        *(call.x, call.grad_out, call.grad_x, call.features, expanded_width(call.features)),
    )


LAUNCHERS = {ExpandForward: expand, ExpandBackward: expand_backward}
