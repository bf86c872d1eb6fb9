import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.cases import Setting
from benchmarks.timing import Case, with_gradients
from mlic_fast import ops
from mlic_fast.reference.interaction import expanded_width


def expansions(features: int, device: torch.device) -> dict:
    first, second = (part.clone() for part in torch.triu_indices(features, features, device=device))
    upper = first * features + second

    def gathered(x: Tensor) -> Tensor:
        return torch.cat([x, x.index_select(1, first) * x.index_select(1, second)], 1)

    def outer(x: Tensor) -> Tensor:
        return torch.cat([x, (x[:, :, None] * x[:, None]).flatten(1).index_select(1, upper)], 1)

    return {"gather": gathered, "outer product": outer}


def features_case(setting: Setting, rows: int, features: int) -> Case:
    x, peers = setting.leaf(rows, features), {}
    for name, expand in expansions(features, setting.device).items():
        peers |= setting.forms(name, expand, x)
    return Case(
        "interaction features",
        f"{rows:,} × {features:,}",
        with_gradients(ops.interaction_features, x),
        peers,
        floors=setting.floors(2 * rows * expanded_width(features) * x.itemsize),
        tolerance=setting.tolerance,
    )


def linear_case(setting: Setting, rows: int, features: int, outputs: int) -> Case:
    width = expanded_width(features)
    x, bias = setting.leaf(rows, features), setting.leaf(outputs)
    weight = setting.leaf(outputs, width, scale=width**-0.5)
    expand = expansions(features, setting.device)["outer product"]

    # einsum gets its weights in its own layout, [outputs, D, D], at no charge.
    first, second = torch.triu_indices(features, features, device=setting.device)
    square = weight.new_zeros(outputs, features, features)
    square[:, first, second] = weight.detach()[:, features:]
    halves = weight.detach()[:, :features].clone().requires_grad_(), square.requires_grad_()

    def einsum(x: Tensor, bias: Tensor, linear: Tensor, square: Tensor) -> Tensor:
        half = F.linear(x, square.flatten(0, 1)).unflatten(1, (outputs, features))  # boi
        return F.linear(x, linear, bias) + (half * x[:, None]).sum(-1)

    return Case(
        "interaction linear",
        f"{rows:,} × {features:,} → {outputs:,}",
        with_gradients(lambda x, b, w: ops.interaction_linear(x, w, b), x, bias, weight),
        setting.forms("einsum", einsum, x, bias, *halves)
        | setting.forms("expand first", lambda x, b, w: F.linear(expand(x), w, b), x, bias, weight),
        answer=lambda r: [*r[:3], r[3][:, :features], _products(r, features, first, second)],
        floors=setting.floors(3 * weight.nbytes, 3 * rows * weight.numel()),
        tolerance=setting.tolerance,
    )


def _products(result: list[Tensor], features: int, first: Tensor, second: Tensor) -> Tensor:
    """The gradient of the products' weights, from either layout."""
    return result[4][:, first, second] if len(result) == 5 else result[3][:, features:]
