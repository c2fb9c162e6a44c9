"""A scope in the autograd graph: its nodes, the chain that orders them, and who depends on whom.

Each record's node gives a token, an empty tensor, which the next record's node takes. Autograd runs
a node only after all that take its outputs, so backward visits the records last to first on every
rank, whatever else their graphs hold. The loss takes the token of the last record that is needed.
"""

import dataclasses
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.autograd.graph import Node

from gradcoord import ArgumentError, Group, _native
from gradcoord.torch._internals.autograd import is_custom
from gradcoord.torch._scope.collectives import AllToAll, Gather
from gradcoord.torch._scope.stages import guarding_stages, in_stage


@dataclasses.dataclass
class Record:
    """One collective. Its node holds it, so it holds nothing that would keep the graph alive."""

    group: Group
    index: int
    kind: str
    role: str
    needed: bool | None = None  # By any rank's loss. Known once that is completed.

    def __str__(self) -> str:
        return f"record {self.index} ({self.kind} in '{self.role}')"


class _Collective(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,  # noqa: ANN401
        source: Tensor,
        token: Tensor,
        record: Record,
        traffic: Gather | AllToAll,
    ) -> tuple[Tensor, Tensor]:
        ctx.set_materialize_grads(False)
        output = traffic.forward(source)
        ctx.record, ctx.traffic = record, traffic
        ctx.zero = output.new_zeros(()).expand(output.shape)  # For a rank with no gradient.
        return output, token.new_empty(0)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor | None, _: None) -> tuple[Tensor | None, ...]:  # noqa: ANN401
        record, result = ctx.record, None
        # Guarded here too, since backward may run after the scope's block.
        with guarding_stages(record.group):
            _check_completed(record, gradient)
            if record.needed:
                with in_stage("collective"):
                    record.group.barrier(tag=f"scope: backward of {record}")
                    result = ctx.traffic.backward(ctx.zero if gradient is None else gradient)
        return result if ctx.needs_input_grad[0] else None, None, None, None


@in_stage("objective")
def _check_completed(record: Record, gradient: Tensor | None) -> None:
    if record.needed is None:
        raise ArgumentError(
            f"backward reached {record}, but the scope's loss was not completed. "
            "Backpropagate what `scope.complete` returns"
        )
    if gradient is not None and not record.needed:
        raise ArgumentError(
            f"backward reached {record}, on which no rank's completed loss depends. "
            "Add every auxiliary term before `scope.complete`"
        )


class _Attach(torch.autograd.Function):
    """Gives the loss an edge to a token, along which no number flows."""

    @staticmethod
    def forward(ctx: Any, loss: Tensor, token: Tensor) -> Tensor:  # noqa: ANN401
        ctx.set_materialize_grads(False)
        return loss.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> tuple[Tensor | None, None]:  # noqa: ANN401
        return gradient, None


class Graph:
    """The records of one forward pass. It keeps the autograd graph alive."""

    def __init__(self) -> None:
        self.records: list[Record] = []
        self._tokens: dict[int, Tensor] = {}  # Of the records that have a derivative.

    def run(
        self, record: Record, source: Tensor, traffic: Gather | AllToAll, differentiable: bool
    ) -> Tensor:
        """The output may have a derivative even if this rank's `source` has none."""
        if differentiable and (source.is_floating_point() or source.is_complex()):
            token = next(reversed(self._tokens.values())) if self._tokens else _new_token(source)
            output: Tensor
            output, self._tokens[record.index] = _Collective.apply(source, token, record, traffic)
        else:
            output = traffic.forward(source.detach())
        self.records.append(record)
        return output

    def complete(self, loss: Tensor, group: Group, tag: str) -> Tensor:
        """One round. Returns `loss`, whose backward reaches each record that any rank needs."""
        nodes = {index: node for index, token in self._tokens.items() if (node := token.grad_fn)}
        # What made each record's input on this rank. Tokens do not count.
        sources = {index: node.next_functions[0][0] for index, node in nodes.items()}
        known = {node: 1 << index for index, node in nodes.items()}
        inputs = [_bytes(_behind(sources.get(i), known)) for i in range(len(self.records))]
        labels = [_native.ScopeRecord(each.kind, each.role, False, []) for each in self.records]
        used = _bytes(_behind(loss.grad_fn, known))
        needed = group._round(_native.agree_needs, group._native, labels, inputs, used, tag)
        for record in self.records:
            record.needed = needed[record.index]

        last = max((index for index in nodes if needed[index]), default=-1)
        _silence((sources[i] for i in nodes if i < last and not needed[i]), set(nodes.values()))
        # A rank whose loss is a constant can still call backward, as the others do.
        attached: Tensor = _Attach.apply(loss, _new_token(loss) if last < 0 else self._tokens[last])
        return attached


def _new_token(like: Tensor) -> Tensor:
    return torch.empty(0, device=like.device, requires_grad=True)


def _behind(root: Node | None, known: dict[Node, int]) -> int:
    """The nearest records behind a node, as bits. It adds each node that it passes to `known`."""
    if root is None:
        return 0
    # Not recursive: a graph is deeper than Python's stack.
    stack: list[tuple[Node, list[Node] | None]] = [(root, None)]
    while stack:
        node, sources = stack.pop()
        if sources is not None:
            known[node] = 0
            for source in sources:
                known[node] |= known[source]
        elif node not in known:
            sources = _sources(node)
            stack.append((node, sources))
            stack.extend((source, None) for source in sources if source not in known)
    return known[root]


def _bytes(bits: int) -> bytes:
    return bits.to_bytes((bits.bit_length() + 7) // 8, "little")


def _silence(roots: Iterable[Node | None], seen: set[Node]) -> None:
    # The chain also passes records that nobody needs, so backward visits what is behind them,
    # with no gradient. torch's own nodes pass on none. A custom Function or a compiled region
    # is given zeros instead, from which unused parameters would get a gradient, or a NaN.
    stack = [root for root in roots if root is not None]
    while stack:
        node = stack.pop()
        if node not in seen:
            seen.add(node)
            stack.extend(_sources(node))
            if is_custom(node):
                node.register_hook(_nothing_from_nothing)


def _nothing_from_nothing(
    results: tuple[Tensor | None, ...], given: tuple[Tensor | None, ...]
) -> tuple[None, ...] | None:
    return (None,) * len(results) if all(each is None for each in given) else None


def _sources(node: Node) -> list[Node]:
    return [source for source, _ in node.next_functions if source is not None]
