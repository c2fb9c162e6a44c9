"""Turns the mean that a trainer backpropagates into the sum and the weight of a Stepper."""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Mapping, Sequence
from typing import Literal, TypeAlias

import torch
from torch import Tensor
from torch.autograd.graph import Node

from gradcoord import ArgumentError
from gradcoord.torch._huggingface.audit import REMEDY, SEVERAL, WHOLE, Audit
from gradcoord.torch._huggingface.labels import Inputs, Weights, count_rows
from gradcoord.torch._huggingface.objectives import Objective, Taken
from gradcoord.torch._huggingface.terms import Kind, Reader, Term, origin_of
from gradcoord.torch._internals.autograd import leaf_of
from gradcoord.torch._internals.reductions import Edge, Number, cross_entropy_again, operation

# The weights are a forecast that the loss may correct; or that too, but the caller has accepted
# whatever cannot be verified; or the caller's own.
Source: TypeAlias = Literal["forecast", "accepted", "declared"]


class Microbatch:
    """Nothing here waits for a device, unless the loss itself has read a count from it."""

    def __init__(
        self, objective: Objective, inputs: Inputs, weights: Weights, source: Source, counts: bool
    ) -> None:
        """It is a filler unless it `counts`. Several weights are read now, to be announced."""
        if isinstance(weights, Mapping):
            weights = {name: float(weight) * counts for name, weight in weights.items()}
        self.inputs, self.weights = inputs, weights
        self._objective, self._source, self._counts = objective, source, counts
        self._is_strict = source == "forecast" and counts
        self.count: Tensor | None = None  # The loss's `num_items_in_batch`.
        self._named: dict[str, Taken] = {}  # If `compute_loss` gave a dictionary.
        is_tapped = isinstance(weights, Mapping) and source != "declared"
        self.taken: list[Taken] | None = [] if is_tapped else None
        self._auxiliary: list[Edge] = []
        self._models_own: list[Node] = []

    def give_count(self, device: torch.device, *, is_expected: bool) -> Tensor | None:
        """With its own count, a loss that divides by it and one that ignores it agree."""
        weight = self.weights
        if isinstance(weight, Mapping) or not (is_expected or self._source == "declared"):
            return None
        if isinstance(weight, Tensor):
            self.count = torch.where(weight == 0, 1, weight).to(device)
        else:
            self.count = torch.full((), weight or 1, device=device)
        return self.count

    def note_outputs(self, _model: object, _inputs: object, outputs: object) -> None:
        """A forward hook, which finds the model's own loss and its routers'."""
        if torch.compiler.is_compiling():
            return
        for name, value in outputs.items() if isinstance(outputs, Mapping) else ():
            if not isinstance(value, Tensor) or value.grad_fn is None:
                continue
            if name == "loss":
                self._models_own.append(origin_of(value)[0])
            elif str(name).endswith(("aux_loss", "z_loss")):
                self._auxiliary.append(origin_of(value))

    def name_means(self, means: Mapping[str, Tensor]) -> list[Tensor]:
        """Keeps those that `compute_loss` returned, and gives stand-ins of the same values."""
        self._named = {
            name: Taken(mean.detach().requires_grad_(), mean) for name, mean in means.items()
        }
        return [taken.stand_in for taken in self._named.values()]

    def weigh(self, loss: Tensor, audit: Audit) -> tuple[Tensor | dict[str, Tensor], Weights]:
        """Returns the arguments of `Stepper.backward`."""
        reader = Reader(self._auxiliary, self.count, count_rows(self.inputs), self._is_count)
        if not (self._is_strict or (self._source == "declared" and self._counts)):
            audit = Audit()  # Nobody will settle this one.
        if isinstance(weights := self.weights, Mapping):
            means = self._split(loss, weights, reader, audit)
            return {name: _wide(means[name]) * weights[name] for name in weights}, weights
        if self._named:
            raise ArgumentError(f"compute_loss returned a dictionary of means. {SEVERAL}")
        if not self._counts:
            return loss, 0
        if self._source == "declared":
            return _wide(loss) * weights, weights
        terms = reader.terms(loss)
        targets = _targets(terms, reader)
        if len(terms) == len(targets) == 1 and self._is_models(terms[0]):
            # The model may predict other labels than were counted, as one with a soft prompt does.
            assert self.count is not None
            audit.note_sizes(WHOLE, targets)
            return _wide(loss) * self.count, targets[0]
        if targets:
            audit.note_count(weights, targets)
        sizes = self._sizes(loss, terms, weights, reader)
        self._note_divisor(terms, reader, audit)
        if not sizes:  # As where a loss is `0 * logits.sum()` for a batch with no labels.
            sizes = [(loss.detach() != 0).reshape(()) * weights]
        audit.note_sizes(WHOLE, sizes)
        return _wide(loss) * sizes[0], sizes[0]

    def _split(
        self, loss: Tensor, weights: Mapping[str, Number], reader: Reader, audit: Audit
    ) -> Mapping[str, Tensor]:
        """Each term's mean. Unless `compute_loss` has named them, their weights are audited."""
        terms = reader.terms(loss)
        if self._named:
            return self._named_means(terms, weights)
        means = [loss, _put_back(self.taken, terms)] if self.taken else _cross_entropies(terms)
        if len(means) != len(weights):
            if self._source == "declared":
                raise ArgumentError(
                    f"loss_weight returned the weights of {list(weights)}, but the loss is not a "
                    f"sum of {len(weights)} plain cross-entropies. Override compute_loss to return "
                    "a dictionary of the means, under the same names"
                )
            means = [loss]
        for (name, weight), mean in zip(weights.items(), means, strict=False):
            own = reader.terms(mean)
            sizes = self._sizes(mean, own, weight, reader)
            if len(means) == 1 and any(term.kind is Kind.HIDDEN for term in own):
                sizes += weights.values()
            audit.note_sizes(name, [weight, *sizes])
        means += [loss.nan_to_num() * 0 for _ in range(len(weights) - len(means))]
        return dict(zip(weights, means, strict=True))

    def _named_means(self, terms: list[Term], weights: Mapping[str, Number]) -> dict[str, Tensor]:
        if self._named.keys() != weights.keys():
            raise ArgumentError(
                f"compute_loss returned the means {sorted(self._named)}, but loss_weight "
                f"returned the weights of {sorted(weights)}"
            )
        stand_ins = {id(taken.stand_in) for taken in self._named.values()}
        if any(id(leaf_of(term.node)) not in stand_ins for term in terms):
            raise ArgumentError(
                "training_step has added something to the loss, which belongs to none of the "
                "means that compute_loss named. Add it to one of them there"
            )
        return {name: _put_back([taken], terms) for name, taken in self._named.items()}

    def _sizes(
        self, loss: Tensor, terms: list[Term], forecast: Number, reader: Reader
    ) -> list[Number]:
        """The denominator of each mean in `loss`."""
        sizes: list[Number] = []
        uses_count = any(reader.is_given(term.size) for term in terms)
        divided: set[tuple[object, ...]] = set()
        for term in terms:
            if term.kind is Kind.AUXILIARY:
                continue
            size = term.size
            if term.sums and not isinstance(term.factor, Tensor):
                # Sums with one divisor are one mean, such as a sequence's chunks, however many.
                key = (size.device, size.data_ptr()) if isinstance(size, Tensor) else (size,)
                if key in divided:
                    continue
                divided.add(key)
            if term.kind is not Kind.MEAN or size is None:
                self._refuse_unless_certain(term)
                size = forecast
            elif reader.is_given(size):
                size = forecast
            elif term.sums and uses_count:  # It may be a multiple of the count, which is never 0.
                size = size * (forecast != 0)
            elif term.sums and (isinstance(size, Tensor) or not self._is_extent(size, term.sums)):
                size = _unclamped(size, loss.detach().reshape(()), forecast)
            sizes.append(size)
            if isinstance(term.factor, Tensor):  # It might depend on the batch.
                sizes.append(size * term.factor)
            if term.divisor != 1:  # So might this, as in `total / rows / length`.
                sizes.append(size * term.divisor)
        return sizes

    def _note_divisor(self, terms: list[Term], reader: Reader, audit: Audit) -> None:
        """A divisor that may have been counted outside this microbatch is left to the audit."""
        term = next((each for each in terms if each.sums and not reader.is_given(each.size)), None)
        if term is None or term.size is None:
            return
        sees_windows = self._objective.sees_windows
        numbers = [each for each in self.inputs.values() if _is_number(each)]

        def is_foreign(divisor: float) -> bool:
            is_passed = sees_windows or divisor in map(float, numbers)
            return is_passed and not self._is_count(divisor, term.sums, least=1 + sees_windows)

        if sees_windows or (numbers and not self._objective.is_stock):
            audit.note_divisor(term.size, is_foreign)

    def _is_models(self, term: Term) -> bool:
        return self._objective.is_stock or term.node in self._models_own

    def _refuse_unless_certain(self, term: Term) -> None:
        name = operation(term.node)
        if not self._is_strict:
            return
        if term.kind is Kind.SUM:
            raise ArgumentError(
                "the loss is a sum, or holds one, that is not divided by the microbatch's count. "
                f"Return the mean, or divide by num_items_in_batch. Or else: {REMEDY}"
            )
        if term.kind is Kind.OTHER:
            raise ArgumentError(f"the loss is not a sum of means: it ends in {name}. {REMEDY}")
        if not self._objective.is_certain(self.inputs, is_models=self._is_models(term)):
            place = "is compiled" if name == "CompiledFunction" else f"is hidden in {name}"
            raise ArgumentError(
                f"the loss of {self._objective.labels.name} {place}, so nothing shows what it is "
                f"a mean of. {REMEDY}"
            )

    def _is_extent(self, number: float, sums: Sequence[Term]) -> bool:
        """Whether it is the rows, or the items, of the batch or of what was summed."""
        extents = {count_rows(self.inputs)}
        for shape in (term.shape for term in sums):
            extents.update(itertools.accumulate(shape, operator.mul))
            extents.add(math.prod(shape[:1] + shape[2:]))  # Classes come second.
        return number in extents

    def _is_count(self, number: float, sums: Sequence[Term], least: int = 1) -> bool:
        """Whether a number that divides `sums` grows with the batch, as no constant does.

        It may count or total an input that has at `least` so many items.
        """
        if self._is_extent(number, sums):
            return True
        weights = self.weights
        tensors = [each for each in self.inputs.values() if isinstance(each, Tensor) and each.dim()]
        counts = itertools.chain(
            weights.values() if isinstance(weights, Mapping) else [weights],
            (term.size for term in sums if term.size is not None),
            (
                count
                for whole in tensors
                if whole.numel() >= least
                for part in (whole, whole[..., 1:])
                for count in (part.sum(), (part != -100).sum())
            ),
        )
        # A count of 0 is raised to 1, or to a tiny number.
        return any(
            math.isclose(number, count, rel_tol=1e-6) if count else number <= 1
            for count in map(float, counts)
        )


def _is_number(value: object) -> bool:
    return value.dim() == 0 if isinstance(value, Tensor) else isinstance(value, int | float)


def _wide(loss: Tensor) -> Tensor:
    return loss.to(torch.promote_types(loss.dtype, torch.float32))


def _targets(terms: list[Term], reader: Reader) -> list[Number]:
    """Of each cross-entropy whose sum is divided by `num_items_in_batch`."""
    sums = [each for term in terms if reader.is_given(term.size) for each in term.sums]
    return [term.size for term in sums if term.size is not None]


def _unclamped(size: Number, loss: Tensor, forecast: Number) -> Tensor:
    """A count of 0 is usually raised to 1, so that the mean of nothing is 0."""
    is_empty = ((loss == 0) & (forecast != 1)) | (forecast == 0)
    return torch.where(is_empty & (size <= 1), 0, size)


def _put_back(taken: list[Taken], terms: list[Term]) -> Tensor:
    """The total of the means, each times whatever the loss has multiplied its stand-in by."""
    parts = [
        mean * sum(term.factor for term in terms if leaf_of(term.node) is stand_in)
        for stand_in, mean in taken
    ]
    return sum(parts[1:], parts[0])


def _cross_entropies(terms: list[Term]) -> list[Tensor]:
    """All of a loss's terms, each as a tensor of its own, or none."""
    means = []
    for term in terms if len(terms) > 1 else ():
        mean = cross_entropy_again(term.node) if term.kind is Kind.MEAN else None
        if mean is None or (not isinstance(term.factor, Tensor) and math.isnan(term.factor)):
            return []
        means.append(mean * term.factor)
    return means
