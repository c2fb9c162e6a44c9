"""What the autograd graph of a loss reaches, and its backward at weight 0."""

from __future__ import annotations

import collections
from collections.abc import Callable, Container, Iterator

import torch
from torch import Tensor
from torch.autograd.graph import Node

from gradcoord.torch._internals.autograd import is_custom, leaf_of

_Gradients = tuple[Tensor | None, ...]


def may_reach(
    loss: Tensor, parameters: Container[Tensor], others: Callable[[], Container[Tensor]]
) -> bool:
    """False only if backward is certain to reach neither `parameters` nor `others()`."""
    leaves = [loss] if loss.grad_fn is None else []
    for node in _nodes(loss):
        leaf = leaf_of(node)
        if is_custom(node) or leaf in parameters:
            return True
        if leaf is not None:
            leaves.append(leaf)
    more = others()
    return any(leaf in parameters or leaf in more for leaf in leaves)


def keep_zeros(loss: Tensor) -> None:
    """Stops backward from turning a zero into NaN, as it does where the loss divides by zero.

    Every node and hook still runs, so each collective does, and what it delivers is passed on.
    """
    for node in _nodes(loss):
        if node.next_functions and not is_custom(node):
            node.register_hook(_zero_from_zero)


def _zero_from_zero(results: _Gradients, given: _Gradients) -> _Gradients | None:
    # torch's own nodes are linear in what they are given. Those on DTensors hold collectives.
    present = [each for each in given if each is not None]
    if not present or not all(map(_is_plain, present)):
        return None
    is_zero = ~torch.stack([each.any().to(present[0].device) for each in present]).any()
    return tuple(
        torch.where(each.isnan() & is_zero.to(each.device), 0, each)
        if each is not None and _is_plain(each)
        else each
        for each in results
    )


def _is_plain(tensor: Tensor) -> bool:
    return type(tensor) is Tensor and tensor.layout is torch.strided and not tensor.is_nested


def _nodes(loss: Tensor) -> Iterator[Node]:
    """The nearest first."""
    queue = collections.deque([] if loss.grad_fn is None else [loss.grad_fn])
    seen = set(queue)
    while queue:
        yield (node := queue.popleft())
        for source, _ in node.next_functions:
            if source is not None and source not in seen:
                seen.add(source)
                queue.append(source)
