"""One microbatch: its numbers on their way to the host, and its loss scaled for backward."""

from __future__ import annotations

import functools
from collections.abc import Callable, Container, Iterable

import torch
from torch import Tensor

from gradcoord import ArgumentError, BackwardResult, LossTotals
from gradcoord._errors import describe
from gradcoord.torch._internals.autograd import current_backward
from gradcoord.torch._internals.modules import never_traced, not_compiled
from gradcoord.torch._internals.tensors import is_dtensor
from gradcoord.torch._internals.wrappers import backward_reaches_engines
from gradcoord.torch._placements import mesh_ranks
from gradcoord.torch._stepper.microbatches.late import LateLoss
from gradcoord.torch._stepper.microbatches.loss_graph import keep_zeros
from gradcoord.torch._stepper.microbatches.means import MeanCheck
from gradcoord.torch._stepper.microbatches.reading import Loss, Reading

_SMALLEST_HALF_FACTOR = 2.0**-17  # Below it, float16 has fewer digits than bfloat16.


class Term:
    """One term of a microbatch's loss. A loss that has no terms is one, with the name "".

    Making one starts the transfer of its numbers, and raises nothing.
    """

    def __init__(
        self, name: str, loss: Loss, loss_ranks: list[int] | None, means: MeanCheck | None
    ) -> None:
        """`loss_ranks` report one loss, if the Stepper has derived that."""
        self.name = name
        self.loss_sum = loss.loss_sum
        self._loss_ranks = loss_ranks or []
        self.reading: Reading | None = None
        self.problem: str | None = None
        self.has_weight: bool | Tensor = False  # Once its window has taken it.
        try:
            # A DTensor stands for its whole value, of which a rank may hold only a part.
            whole = Loss(*(v.full_tensor() if is_dtensor(v) else v for v in loss))
            self.loss_sum = whole.loss_sum
            if loss_ranks is not None and is_dtensor(loss.loss_sum):
                _check_mesh(sorted(mesh_ranks(loss.loss_sum)), loss_ranks)
            self.reading = Reading(whole, None if means is None else means.of(loss.loss_sum), name)
        except Exception as error:
            self.refuse(describe(error))
        self.has_graph = isinstance(self.loss_sum, Tensor) and self.loss_sum.requires_grad

    def refuse(self, problem: str) -> None:
        self.reading = None
        self.problem = self.problem or (f'in term "{self.name}", ' if self.name else "") + problem

    def check_factor(self, factor: float) -> None:
        """Backward rounds the factor to the loss's type, and the step cannot undo that."""
        is_half = isinstance(self.loss_sum, Tensor) and self.loss_sum.dtype is torch.float16
        if is_half and self.has_graph and factor < _SMALLEST_HALF_FACTOR:
            self.refuse(
                f"`loss_sum` is float16, which cannot hold the factor {factor:.3g} that divides it "
                "by the window's `weights`. Give the Stepper a larger `loss_scale`, or compute the "
                "loss in float32"
            )

    def scaled(self, scale: float, beside: Iterable[Tensor] = ()) -> Tensor:
        """What to backpropagate. With no weight it is a zero on the same graph."""
        loss, has_weight = self.loss_sum, self.has_weight
        if not isinstance(loss, Tensor):
            return torch.zeros(())
        if loss.numel() != 1:
            loss = loss.sum()
        if has_weight is True and scale == 1:
            return loss
        if has_weight is not True:
            keep_zeros(loss, self._loss_ranks, only_scalars=has_weight is not False, beside=beside)
        if loss.dtype not in (torch.float32, torch.float64):
            loss = loss.to(torch.promote_types(loss.dtype, torch.float32))
        if has_weight is True:
            return loss * scale
        if isinstance(has_weight, Tensor):
            # A blocking copy to a GPU would wait for the forward pass.
            counts = has_weight.to(loss.device, non_blocking=has_weight.is_cpu)
        else:
            counts = torch.full((), has_weight, dtype=torch.bool, device=loss.device)
        return torch.where(counts, loss, 0) * scale


class Microbatch:
    """The terms that one backward takes together."""

    def __init__(self, terms: list[Term], problem: str | None = None) -> None:
        self.terms = terms
        self.problem = problem
        self.has_graph = False
        for term in terms:
            self.has_graph |= term.has_graph
        self.may_count = False  # Whether a term has weight, or has it on a device.
        self.totals: LossTotals | None = None  # Of the terms that have been read.

    def read(self, term: Term, *, needs_graph: bool) -> None:
        """Waits for a term's numbers, and adds them to `totals`, or notes its problem."""
        try:
            if term.reading is not None:
                totals = term.reading.read()
                term.has_weight = totals.weight > 0
                if needs_graph and term.has_weight and not term.has_graph:
                    raise ArgumentError(
                        "`loss_sum` has no graph to backpropagate. Pass the tensor itself, not "
                        "detached and not made under no_grad"
                    )
                if self.totals is None:
                    self.totals = totals
                else:
                    self.totals.merge(totals)
        except Exception as error:
            term.refuse(describe(error))
        self.problem = self.problem or term.problem

    def drop_weight(self) -> None:
        """After a problem. Its backward still runs, so that no rank is left in the engine."""
        self.totals, self.may_count = None, False
        for term in self.terms:
            term.has_weight = False

    def scaled(self, factor: Callable[[str], float]) -> Tensor:
        """What to backpropagate: the sum of the terms, each times its factor."""
        if len(self.terms) == 1:
            return self.terms[0].scaled(factor(self.terms[0].name))
        sums = [term.loss_sum for term in self.terms if term.has_weight is True]
        weighted = [each for each in sums if isinstance(each, Tensor)]
        parts = [term.scaled(factor(term.name), weighted) for term in self.terms]
        scalars = (part.reshape(()) if part.dim() else part for part in parts)
        return sum(scalars, torch.zeros((), device="cpu"))

    def result(self, *, ran: bool) -> BackwardResult:
        totals = self.totals
        loss_sum, weight = (0.0, 0.0) if totals is None else (totals.loss_sum, totals.weight)
        return BackwardResult(loss_sum, weight, ran, loss_sum / weight if weight else None, None)


# Each gradient of a loss, and the backward's number if that was to reach only certain tensors.
_Seeds = list[tuple[Tensor | None, int | None]]
_MULTIPLIED = (
    "what record() returned was multiplied by {} before its backward, as accelerate and Lightning "
    "do when they accumulate. finish() divides by the window's weight: call backward() on it as it "
    "is, and put any factor inside"
)


@never_traced
def _note(seeds: _Seeds, seed: Tensor | None) -> None:
    seeds.append((seed, None if backward_reaches_engines() else current_backward()))


class Recorded:
    """Checks that the caller backpropagates what `record` returned, and no multiple of it."""

    def __init__(self, scaled: Tensor, unscaled: Iterable[object]) -> None:
        self._seeds: _Seeds = []
        self._unscaled_seeds: _Seeds = []
        for loss, seeds in ((scaled, self._seeds), *((u, self._unscaled_seeds) for u in unscaled)):
            if isinstance(loss, Tensor) and loss.grad_fn is not None:
                loss.register_hook(functools.partial(_note, seeds))  # type: ignore[no-untyped-call]

    def problem(self, backwards: Container[int], late: LateLoss | None) -> str | None:
        """`backwards` have added to a gradient, which `autograd.grad` does not."""
        seeds, unscaled_seeds = (
            [seed for seed, backward in each if backward is None or backward in backwards]
            for each in (self._seeds, self._unscaled_seeds)
        )
        if unscaled_seeds and not seeds:
            return (
                "backward ran on a loss that lacks the loss scale. Backpropagate what record() "
                "returns, not what it was given"
            )
        for seed in (each for each in seeds if each is not None):
            is_late = late is not None and late.take_condition(seed, 1, _MULTIPLIED)
            if not is_late and seed.item() != 1:
                return _MULTIPLIED.format(f"{seed.item():.6g}")
        return None


class PendingBackward:
    """A microbatch whose numbers are on their way. Dropping it leaves the window unchanged."""

    def __init__(self, microbatch: Microbatch, run: Callable[[Microbatch], BackwardResult]) -> None:
        self._microbatch: Microbatch | None = microbatch
        self._run = run

    def ready(self) -> bool:
        """Whether `finish` would start backward without waiting. It does not block."""
        terms = [] if self._microbatch is None else self._microbatch.terms
        return all(term.reading is None or term.reading.ready() for term in terms)

    @not_compiled
    def finish(self) -> BackwardResult:
        """Waits for the numbers, and runs backward on the calling thread."""
        microbatch, self._microbatch = self._microbatch, None
        if microbatch is None:
            raise ArgumentError("this microbatch is already finished, or its window was discarded")
        return self._run(microbatch)


def _check_mesh(ranks: list[int], loss_ranks: list[int]) -> None:
    if ranks != loss_ranks:
        raise ArgumentError(
            f"`loss_sum` is one DTensor on the ranks {ranks}, but the parameters show that the "
            f"ranks {loss_ranks} share a batch. Pass a plain tensor, or give `loss_replicas`"
        )
