"""What the autograd graph of a loss reaches, and its backward at weight 0."""

from __future__ import annotations

import collections
from collections.abc import Callable, Container, Iterable, Iterator

import torch
import torch.distributed as dist
from torch import Tensor
from torch.autograd.graph import Node

from gradcoord.torch._internals.autograd import is_custom, leaf_of, made_scalar
from gradcoord.torch._internals.groups import collectives_entered, registered
from gradcoord.torch._internals.modules import never_traced
from gradcoord.torch._internals.tensors import is_dtensor, local_tensor, placed_like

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


def keep_zeros(
    loss: Tensor, loss_ranks: list[int], *, only_scalars: bool, beside: Iterable[Tensor] = ()
) -> None:
    """Stops backward from turning a zero into NaN, as it does where the loss divides by zero.

    Every node and hook still runs, so each collective does, and what it delivers is passed on.
    `loss_ranks` work on this batch too. `only_scalars` is for a loss that most likely has weight:
    it keeps to the last operations, which cost nothing to watch. It also stops where the graph
    joins that of the terms `beside` it, which have weight.
    """
    others = [g for g in registered() if not {*dist.get_process_group_ranks(g)} <= {*loss_ranks}]
    weighted = set() if only_scalars else {node for each in beside for node in _nodes(each)}
    for node in _nodes(loss, _takes_scalars if only_scalars else lambda n: n not in weighted):
        if node.next_functions:
            zeros = _Zeros(node, others)
            node.register_prehook(zeros.before)
            node.register_hook(zeros.after)


class _Zeros:
    """A node is linear in what it is given, unless another batch's ranks give it more."""

    def __init__(self, node: Node, groups: list[dist.ProcessGroup]) -> None:
        self._is_custom, self._groups = is_custom(node), groups

    @never_traced
    def before(self, _: _Gradients) -> None:
        self._collectives = collectives_entered(self._groups)

    @never_traced
    def after(self, results: _Gradients, given: _Gradients) -> _Gradients | None:
        present = [local_tensor(each) for each in given if each is not None]
        if not present or not all(map(_is_plain, present)):
            return None
        entered = collectives_entered(self._groups)
        if entered != self._collectives or (entered is None and self._is_custom):
            return None
        if not self._is_custom and _are_alike_scalars([*present, *results]) and len(present) == 1:
            # The usual case, in a quarter of the launches. torch's own nodes make 0 or NaN of a 0.
            is_zero = (seed := present[0]) == 0
            return tuple(None if each is None else seed.where(is_zero, each) for each in results)
        is_zero = ~torch.stack([each.any().to(present[0].device) for each in present]).any()
        return tuple(None if each is None else _without_nan(each, is_zero) for each in results)


def _without_nan(gradient: Tensor, wanted: Tensor) -> Tensor:
    if is_dtensor(gradient):
        return placed_like(gradient, _without_nan(local_tensor(gradient), wanted))
    if not _is_plain(gradient):
        return gradient
    return torch.where(gradient.isnan() & wanted.to(gradient.device), 0, gradient)


def _are_alike_scalars(gradients: list[Tensor | None]) -> bool:
    kinds = {(type(g), g.shape, g.dtype, g.device) for g in gradients if g is not None}
    return len(kinds) == 1 and kinds.pop()[:2] == (Tensor, ())


def _takes_scalars(node: Node) -> bool:
    return all(source is None or made_scalar(source, i) for source, i in node.next_functions)


def _is_plain(tensor: Tensor) -> bool:
    return type(tensor) is Tensor and tensor.layout is torch.strided and not tensor.is_nested


def _nodes(loss: Tensor, wanted: Callable[[Node], bool] = lambda _: True) -> Iterator[Node]:
    """The nearest first, and none that lies behind one that is not `wanted`."""
    queue = collections.deque([] if loss.grad_fn is None else [loss.grad_fn])
    seen = set(queue)
    while queue:
        if not wanted(node := queue.popleft()):
            continue
        yield node
        for source, _ in node.next_functions:
            if source is not None and source not in seen:
                seen.add(source)
                queue.append(source)
