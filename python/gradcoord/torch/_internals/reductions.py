"""What the last nodes of a loss's graph have added, multiplied and reduced.

Nothing here waits for a device. Nor does it unpack what saved-tensor hooks hold, which would run a
checkpointed forward again, or take an offloaded tensor from its backward.
"""

import math
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor
from torch.autograd.graph import Node

from gradcoord.torch._internals.names import require

Edge: TypeAlias = tuple[Node, int]  # A node, and which output of its forward.
Number: TypeAlias = Tensor | float
_Node: TypeAlias = Any

_NONE, _MEAN = 0, 1  # ATen's numbers for a loss's reduction.
_CROSS_ENTROPIES = ("NllLoss", "NllLoss2D")
_UNCHANGED = {"Alias", "Clone", "NanToNum", "Squeeze", "ToCopy", "Unsqueeze", "View", "Where"}
_ROW_DEPTH = 12  # Operations between a row of logits and its loss.
_NARROW = {torch.float64: torch.float16, torch.int64: torch.int8}


class Reduction(NamedTuple):
    is_mean: bool
    size: Number | None  # A mean's denominator, or the targets of a cross-entropy's sum, if known.
    shape: tuple[int, ...]  # Of what was reduced.


def operation(node: Node) -> str:
    """Such as "Mul" or "NllLoss"."""
    return node.name().partition("Backward")[0]


def sources_of(node: Node) -> list[Edge]:
    return [(source, output) for source, output in node.next_functions if source is not None]


def shape_of(edge: Edge) -> tuple[int, ...]:
    node, output = edge
    require(type(node), "_input_metadata")
    return tuple(node._input_metadata[output].shape)


def linear_parts(edge: Edge) -> list[tuple[Edge, Number]] | None:
    """The scalars that this one adds up, each with its factor, if that is all it does."""
    node: _Node = edge[0]
    name, inputs = operation(node), node.next_functions
    factors: list[Number | None]
    if name == "_DDPSink":  # It returns its arguments but the first, tensors or not.
        place = sum(node.needs_input_grad[1 : 1 + edge[1]])
        inputs, factors = [sources_of(node)[place]], [1.0]
    elif name in _UNCHANGED:
        factors = [1.0, 1.0]
    elif name == "Neg":
        factors = [-1.0]
    elif name in ("Add", "Sub", "Rsub"):
        alpha = float(node._saved_alpha) if hasattr(type(node), "_saved_alpha") else 1.0
        factors = [-alpha, 1.0] if name == "Rsub" else [1.0, alpha if name == "Add" else -alpha]
    elif name == "Mul" and len(sources_of(node)) == 1:
        factors = [_constant(node, "self" if inputs[0][0] is None else "other")] * 2
    else:
        return None
    parts = [(each, f) for each, f in zip(inputs, factors, strict=False) if each[0] is not None]
    known = [(each, factor) for each, factor in parts if factor is not None]
    return known if len(known) == len(parts) else None


def is_quotient(node: Node) -> bool:
    """Whether it divides by something that has no graph."""
    return operation(node) == "Div" and sources_of(node) == list(node.next_functions[:1])


def divisor_of(node: Node) -> Number | None:
    """A quotient's. It is a float only if the caller's was a Python number."""
    return _constant(node, "other")


def divides_alike(node: Node) -> bool:
    """Whether it divides all rows by one number, and not a lone row by that row's own."""
    if not is_quotient(node) or divisor_of(node) is None:
        return False
    shape, divisor = shape_of(sources_of(node)[0]), _saved(node, "other")
    return not (shape[:1] == (1,) and isinstance(divisor, Tensor) and divisor.dim() == len(shape))


def reduction_of(node: _Node) -> Reduction | None:
    """If the node sums or averages, what it has reduced to a scalar."""
    name, sources = operation(node), sources_of(node)
    if hasattr(type(node), "_saved_reduction"):
        if node._saved_reduction == _NONE:
            return None
        is_mean, shape = node._saved_reduction == _MEAN, shape_of(sources[0])
        if name in _CROSS_ENTROPIES:
            return Reduction(is_mean, _targets(node, is_mean), shape)
        return Reduction(is_mean, math.prod(shape) if is_mean else None, shape)
    if name not in ("Mean", "Sum", "Nansum", "Dot"):
        return None
    source: _Node = sources[0][0]
    shape = shape_of(sources[0])
    # Rows come first, so a reduction over the first dimension is the one over the batch.
    if source.name() in ("MeanBackward1", "SumBackward1"):
        require(type(source), "_saved_dim")
        if 0 in (source._saved_dim or (0,)):
            name, shape = operation(source), shape_of(sources_of(source)[0])
    return Reduction(name == "Mean", math.prod(shape) if name == "Mean" else None, shape)


def is_of_one_row(node: _Node, rows: int) -> bool:
    """Whether it comes from `tensor[row]`, as the losses of a loop over a batch's rows do."""
    for _ in range(_ROW_DEPTH):
        if not (sources := sources_of(node)):
            break
        name = operation(node)
        is_one = name == "Slice" and _saved(node, "end") == (_saved(node, "start") or 0) + 1
        if (is_one or name in ("Select", "Unbind")) and _saved(node, "dim") == 0:
            shape = shape_of(sources[0])
            if len(shape) <= 3 and shape[0] == rows:  # With more, it selects a head or a layer.
                return True
        node = sources[0][0]
    return False


def cross_entropy_again(node: _Node) -> Tensor | None:
    """If the node is a mean cross-entropy's, a new one on the same log-probabilities."""
    if operation(node) not in _CROSS_ENTROPIES or node._saved_reduction != _MEAN:
        return None
    if (target := _saved(node, "target")) is None:
        return None
    require(type(node), "_saved_self _saved_weight")
    return torch.nn.functional.nll_loss(
        node._saved_self, target, node._saved_weight, ignore_index=_ignored(node)
    )


def _targets(node: _Node, is_mean: bool) -> Tensor | None:
    if (target := _saved(node, "target")) is None:
        return None
    require(type(node), "_saved_weight _saved_total_weight")
    # The saved total has the logits' type, and bfloat16 cannot count past 256. But it is also what
    # the mean was divided by, so with class weights it undoes that division exactly.
    is_weighted = is_mean and node._saved_weight is not None
    size: Tensor = node._saved_total_weight if is_weighted else (target != _ignored(node)).sum()
    return size.detach()


def _ignored(node: _Node) -> int:
    require(type(node), "_saved_ignore_index")
    index: int = node._saved_ignore_index
    return index - ((index >= 2**63) << 64)  # Autograd hands a negative index back as unsigned.


def _saved(node: _Node, name: str) -> Any:  # noqa: ANN401
    require(type(node), f"_saved_{name}")
    if hasattr(node, raw_name := f"_raw_saved_{name}"):
        require(type(raw := getattr(node, raw_name)), "unpack_hook")
        if raw.unpack_hook:
            return None
    if isinstance(value := getattr(node, f"_saved_{name}"), Tensor):
        require(type(node), raw_name)  # Only a plain number may have none.
    return value


def _constant(node: Node, name: str) -> Number | None:
    value = _saved(node, name)
    if not isinstance(value, Tensor):
        return None if value is None else float(value)
    # Torch saves a Python number as a tensor, which unlike any other gives way to a narrow type.
    if value.is_cpu and (narrow := _NARROW.get(value.dtype)) is not None:
        is_number = torch.result_type(value, torch.empty((), dtype=narrow)) == narrow
        if is_number:
            return float(value)
    if value.numel() != 1:
        return None
    return value.reshape(()) if value.dim() else value
