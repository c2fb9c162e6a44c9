"""A scope in the autograd graph: its nodes, the chain that orders them, and who depends on whom.

Each record's node gives a token, an empty tensor, which the next record's node takes. Autograd runs
a node only after all that take its outputs, so backward visits the records last to first on every
rank, whatever else their graphs hold. The loss takes the token of the last record that is needed.
"""

import dataclasses
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.autograd.graph import Node

from gradcoord import ScopeRecord
from gradcoord.torch._internals.autograd import is_custom

# Takes the output's gradient, or None if this rank has none, and gives the input's.
Backward = Callable[[Tensor | None], Tensor | None]


class _Collective(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,  # noqa: ANN401
        source: Tensor,
        token: Tensor,
        run: Callable[[Tensor], Tensor],
        back: Backward,
    ) -> tuple[Tensor, Tensor]:
        ctx.set_materialize_grads(False)
        ctx.back = back
        return run(source), token.new_empty(0)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor | None, _: None) -> tuple[Tensor | None, ...]:  # noqa: ANN401
        result = ctx.back(gradient)
        return result if ctx.needs_input_grad[0] else None, None, None, None


class _Attach(torch.autograd.Function):
    """Gives the loss an edge to a token, along which no number flows."""

    @staticmethod
    def forward(ctx: Any, loss: Tensor, token: Tensor) -> Tensor:  # noqa: ANN401
        ctx.set_materialize_grads(False)
        return loss.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> tuple[Tensor | None, None]:  # noqa: ANN401
        return gradient, None


@dataclasses.dataclass
class _Record:
    kind: str
    role: str
    token: Tensor | None = None  # None if no rank's input has a derivative.

    @property
    def node(self) -> Node | None:
        return None if self.token is None else self.token.grad_fn

    @property
    def source(self) -> Node | None:
        """The node that made the record's input on this rank."""
        return None if self.node is None else self.node.next_functions[0][0]


class Graph:
    """The records of one forward pass."""

    def __init__(self) -> None:
        self._records: list[_Record] = []
        self._token: Tensor | None = None
        self._upstream: dict[Node, int] = {}  # The nearest records behind a node, as bits.

    def __len__(self) -> int:
        return len(self._records)

    def add_constant(self, kind: str, role: str) -> None:
        self._records.append(_Record(kind, role))

    def add(
        self, kind: str, role: str, source: Tensor, run: Callable[[Tensor], Tensor], back: Backward
    ) -> Tensor:
        """Returns `run(source)`, which has a derivative even if this rank's `source` has none."""
        if self._token is None:
            self._token = torch.empty(0, device=source.device, requires_grad=True)
        outputs: tuple[Tensor, Tensor] = _Collective.apply(source, self._token, run, back)
        output, self._token = outputs
        self._records.append(_Record(kind, role, self._token))
        return output

    def claims(self, loss: Tensor) -> list[ScopeRecord]:
        """What `loss` and each record depend on, on this rank. Tokens do not count."""
        self._upstream = {
            record.node: 1 << index
            for index, record in enumerate(self._records)
            if record.node is not None
        }
        used = self._behind(loss.grad_fn)
        return [
            ScopeRecord(
                record.kind,
                record.role,
                bool(used >> index & 1),
                _bits(self._behind(record.source)),
            )
            for index, record in enumerate(self._records)
        ]

    def attach(self, loss: Tensor, needed: Sequence[bool]) -> Tensor:
        """Returns `loss`, with a backward that reaches every record that is needed."""
        if any(needed):
            last = max(index for index, flag in enumerate(needed) if flag)
            self._silence(self._records[i].source for i in range(last) if not needed[i])
            token = self._records[last].token
        else:  # A rank whose loss is a constant can still call backward, as the others do.
            token = torch.empty(0, device=loss.device, requires_grad=True)
        attached: Tensor = _Attach.apply(loss, token)
        return attached

    def release(self) -> None:
        """Lets go of the autograd graph, which then lives only as long as the caller's tensors."""
        self._records, self._token, self._upstream = [], None, {}

    def _behind(self, root: Node | None) -> int:
        if root is None:
            return 0
        upstream = self._upstream
        # Not recursive: a graph is deeper than Python's stack.
        stack: list[tuple[Node, list[Node] | None]] = [(root, None)]
        while stack:
            node, sources = stack.pop()
            if sources is not None:
                bits = 0
                for source in sources:
                    bits |= upstream[source]
                upstream[node] = bits
            elif node not in upstream:
                sources = _sources(node)
                stack.append((node, sources))
                stack.extend((source, None) for source in sources if source not in upstream)
        return upstream[root]

    def _silence(self, roots: Iterable[Node | None]) -> None:
        # The chain also passes records that nobody needs, so backward visits what is behind them,
        # with no gradient. torch's own nodes pass on none. A custom Function or a compiled region
        # is given zeros instead, from which unused parameters would get a gradient, or a NaN.
        seen = {record.node for record in self._records}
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


def _bits(bits: int) -> list[int]:
    indices = []
    while bits:
        indices.append((bits & -bits).bit_length() - 1)
        bits &= bits - 1
    return indices
