"""Reads from a loss's graph which means it adds up, and what each was really divided by."""

from __future__ import annotations

import enum
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from torch import Tensor
from torch.autograd.graph import Node

from gradcoord.torch._internals import reductions
from gradcoord.torch._internals.autograd import is_custom, leaf_of
from gradcoord.torch._internals.reductions import Edge, Number, operation, shape_of, sources_of

_PENALTY_DEPTH = 8  # Operations between a parameter and the reduction of a penalty on it.
# Through these nothing of a batch can enter, if all their operands are in the graph.
_REARRANGING = frozenset(
    ("Bmm", "Cat", "LinalgVectorNorm", "Mean", "Mm", "Permute", "ReshapeAlias", "Select", "Slice")
) | {"Squeeze", "Stack", "Sum", "T", "Transpose", "UnsafeView", "Unsqueeze", "View"}
_LOOKUPS = ("Addmm", "Convolution", "Embedding", "Gather", "Index", "IndexSelect")


class Kind(enum.Enum):
    MEAN = enum.auto()
    SUM = enum.auto()
    AUXILIARY = enum.auto()  # A router's loss, or a function of the parameters alone.
    HIDDEN = enum.auto()  # Behind a compiled graph, a fused kernel or saved-tensor hooks.
    OTHER = enum.auto()


class Term(NamedTuple):
    kind: Kind
    node: Node
    factor: Number = 1.0  # NaN if it is learnt.
    size: Number | None = None  # A mean's denominator, or the targets of a cross-entropy's sum.
    shape: tuple[int, ...] = ()  # Of what was reduced.
    sums: tuple[Term, ...] = ()  # If the mean is these, divided by `size`.
    divisor: float = 1.0  # The Python numbers that `factor` has been divided by.


class Reader:
    """For one microbatch. It looks only at scalars, so its work does not grow with the model."""

    def __init__(
        self,
        auxiliary: Sequence[Edge],
        count: Tensor | None,
        rows: int,
        is_count: Callable[[float, Sequence[Term]], bool],
    ) -> None:
        """`count` is the `num_items_in_batch` that the loss was given.

        A sum over a tensor is a mean. Over a Python number it is one only if `is_count` says so.
        """
        self._auxiliary = set(auxiliary)
        self._count, self._rows = count, rows
        self._is_count = is_count

    def terms(self, loss: Tensor) -> list[Term]:
        """From left to right. Those that are multiplied by the number 0 are left out."""
        return [] if loss.grad_fn is None else self._terms(_edge_of(loss))

    def is_given(self, size: Number | None) -> bool:
        """Whether it is the very `count`, and not one that happens to be equal."""
        given = self._count
        return isinstance(size, Tensor) and given is not None and size.is_set_to(given)

    def _terms(self, start: Edge) -> list[Term]:
        found: list[Term] = []
        pending: list[tuple[Edge, Number]] = [(start, 1.0)]  # A long sum is too deep to recurse.
        while pending:
            edge, factor = pending.pop()
            if not isinstance(factor, Tensor) and factor == 0:
                continue
            if edge in self._auxiliary or leaf_of(edge[0]) is not None:
                found.append(Term(Kind.AUXILIARY, edge[0], factor))
            elif (parts := reductions.linear_parts(edge)) is not None:
                pending += [(part, factor * each) for part, each in reversed(parts)]
            else:
                found += _scaled(self._read(edge[0]), factor)
        return found

    def _read(self, node: Node) -> list[Term]:
        if is_custom(node):
            return [Term(Kind.HIDDEN, node)]
        if reductions.is_quotient(node):
            return self._quotient(node, self._terms(sources_of(node)[0]))
        sources = sources_of(node)
        reduction = reductions.reduction_of(node)
        if reduction is not None and (losses := self._of_losses(node)) is not None:
            return losses
        sides = [self._side(source) for source in sources]
        main = [side for side in sides if not _are_auxiliary(side)]
        if not main:
            return [Term(Kind.AUXILIARY, node)]
        if reduction is not None:
            is_mean, size, shape = reduction
            kind = Kind.SUM if not is_mean else Kind.HIDDEN if size is None else Kind.MEAN
            terms, inner = [Term(kind, node, 1.0, size, shape)], sources[0][0]
            is_linear = operation(node) in ("Sum", "Nansum", "Mean")
            is_divided = is_linear and reductions.divides_alike(inner)
            if is_divided and (not is_mean or isinstance(reductions.divisor_of(inner), Tensor)):
                return self._quotient(inner, terms)  # As in `(losses / count).sum()`.
            return terms
        is_product = operation(node) == "Mul" or (operation(node) == "Div" and main[0] is sides[0])
        if is_product and len(sides) == 2 and len(main) == 1:
            return _scaled(main[0], math.nan)
        if operation(node) == "Mul" and len(sides) == 1:  # Hooks hold its constant.
            return [Term(Kind.HIDDEN, node)]
        return [Term(Kind.OTHER, node)]

    def _side(self, source: Edge) -> list[Term]:
        if shape_of(source) == ():
            return self._terms(source)
        is_penalty = _is_of_parameters(source, _PENALTY_DEPTH)
        return [Term(Kind.AUXILIARY if is_penalty else Kind.OTHER, source[0])]

    def _quotient(self, node: Node, terms: list[Term]) -> list[Term]:
        divisor = reductions.divisor_of(node)
        if divisor is None:
            return [Term(Kind.AUXILIARY if _are_auxiliary(terms) else Kind.HIDDEN, node)]
        kinds = {Kind.SUM, Kind.HIDDEN} if self.is_given(divisor) else {Kind.SUM}
        are_sums = bool(terms) and all(term.kind in kinds for term in terms)
        is_tensor = isinstance(divisor, Tensor)
        is_mean = are_sums and (is_tensor or self._is_count(float(divisor), terms))
        if not is_mean and operation(sources_of(node)[0][0]) in ("Add", "Sum"):  # A loop's total?
            is_mean = (is_tensor or divisor in (self._rows, len(terms))) and self._are_rows(terms)
        if is_mean:
            earlier = terms[0].divisor if are_sums else 1.0
            return [Term(Kind.MEAN, node, 1.0, divisor, (), tuple(terms), earlier)]
        if isinstance(divisor, Tensor):
            return _scaled(terms, 1 / divisor)
        terms = [term._replace(divisor=term.divisor * divisor) for term in terms]
        return _scaled(terms, 1 / divisor if divisor else math.nan)

    def _of_losses(self, node: Node) -> list[Term] | None:
        """If it only sums or averages whole losses, as `torch.stack(losses).mean()` does, those."""
        if operation(node) not in ("Mean", "Sum"):
            return None
        (source,) = edges = sources_of(node)
        if operation(source[0]) in ("Stack", "Expand", "Squeeze", "Unsqueeze", "View"):
            edges = sources_of(source[0])
        if any(map(shape_of, edges)):
            return None
        terms = [term for edge in edges for term in self._terms(edge)]
        is_loop = operation(source[0]) == "Stack" and self._are_rows(terms)
        if is_loop or any(term.kind in (Kind.SUM, Kind.OTHER) for term in terms):
            return None  # They are the losses of rows.
        size = math.prod(shape_of(source))
        copies = size if operation(source[0]) == "Expand" else 1
        return _scaled(terms, copies / max(size, 1) if operation(node) == "Mean" else copies)

    def _are_rows(self, terms: list[Term]) -> bool:
        return not _are_auxiliary(terms) and all(
            reductions.is_of_one_row(term.node, self._rows) for term in terms
        )


def _edge_of(tensor: Tensor) -> Edge:
    assert tensor.grad_fn is not None
    return tensor.grad_fn, tensor.output_nr


def origin_of(output: Tensor) -> Edge:
    """Where a model's output was made, before autocast and DDP passed it on."""
    edge = _edge_of(output)
    while operation(edge[0]) in ("_DDPSink", "ToCopy") and (parts := reductions.linear_parts(edge)):
        edge = parts[0][0]
    return edge


def _scaled(terms: list[Term], factor: Number) -> list[Term]:
    return [term._replace(factor=term.factor * factor) for term in terms]


def _are_auxiliary(terms: list[Term]) -> bool:
    return all(term.kind is Kind.AUXILIARY for term in terms)


def _is_of_parameters(edge: Edge, depth: int) -> bool:
    """Whether no batch has entered it: what met a tensor from outside the graph kept its shape."""
    if leaf_of(edge[0]) is not None:
        return True
    node, name, sources = edge[0], operation(edge[0]), sources_of(edge[0])
    if depth == 0 or is_custom(node) or name in _LOOKUPS:
        return False
    if name in _REARRANGING:
        is_closed = len(sources) == len(node.next_functions)
    else:
        is_closed = all(shape_of(each) == shape_of(edge) for each in sources)
    return is_closed and all(_is_of_parameters(each, depth - 1) for each in sources)
