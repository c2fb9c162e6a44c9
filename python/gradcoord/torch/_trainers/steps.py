"""A Stepper as another library's loop drives it: it gives means, and asks for its clip late."""

from __future__ import annotations

import contextlib
import inspect
import logging
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor, nn
from torch.amp.grad_scaler import GradScaler
from torch.optim import Optimizer

from gradcoord import ArgumentError, StepResult, _checks
from gradcoord._settings import MaxNorm
from gradcoord.torch._clip.clip import clip_grad_norm_
from gradcoord.torch._internals.tensors import is_dtensor
from gradcoord.torch._ranks.guards import checked_group, guarded_unless_alone
from gradcoord.torch._scalars import Scalars
from gradcoord.torch._stepper.gradients import failing_together
from gradcoord.torch._stepper.optimizers import can_skip, parameters_of, skipping
from gradcoord.torch._stepper.pending import PendingStep
from gradcoord.torch._stepper.stepper import Stepper

Means: TypeAlias = Tensor | Mapping[str, Tensor]
Weights: TypeAlias = Tensor | float | Mapping[str, Tensor | float]

# Those of the Stepper's arguments that are not the trainer's to decide.
OPTIONS = frozenset(inspect.signature(Stepper).parameters) - {
    "loss_scale",
    "model",
    "normalize",
    "optimizer",
    "sync_on_last",
}

_TERMS_NEED_WEIGHTS = (
    "a loss of several terms is not supported with gradient accumulation, because the weights of "
    "all of a step's microbatches must be known before the first backward. Give a step one "
    "microbatch, or use a Stepper's window(batches, weights=) in a loop of your own"
)

_logger = logging.getLogger("gradcoord")


def checked_options(options: Mapping[str, Any], known: frozenset[str] = OPTIONS) -> dict[str, Any]:
    for name in options.keys() - known:
        raise ArgumentError(
            f"`{name}` is not an option here. These are: {', '.join(sorted(known))}"
        )
    return dict(options)


def stepped_by(optimizers: Iterable[Optimizer]) -> list[Tensor]:
    return [parameter for each in optimizers for parameter in parameters_of(each)]


def stray_parameter(models: Iterable[nn.Module], optimizers: Iterable[Optimizer]) -> Tensor | None:
    """One that is trained, and whose gradient no step would sum or divide."""
    known = {id(p) for model in models for p in model.parameters()}
    return next((p for p in stepped_by(optimizers) if p.requires_grad and id(p) not in known), None)


def on_device(value: Tensor | float, device: torch.device) -> Tensor:
    """With no wait for the device, which a copy of a number would need."""
    if isinstance(value, Tensor):
        return value.to(device, torch.float32)
    return torch.full((), value, device=device)


def warn_of(result: StepResult, consequence: str) -> None:
    """Says why a step is not `ok`."""
    if result.skipped:
        _logger.warning("%s: its norm of %.6g is a spike", consequence, result.norm)
        return
    origin = result.origin
    name = (origin and origin.parameter) or result.nonfinite_partition
    what = f'the gradient of "{name}"' if name else "the loss"
    _logger.warning(
        "%s: %s is not finite, which began on ranks %s", consequence, what, result.origin_ranks
    )


class Steps:
    """An adapter makes one on every rank, and calls it from the thread of the training loop.

    On a GPU a step is queued, and the host waits for it as late as the optimizers allow.
    """

    def __init__(
        self,
        models: nn.Module | Mapping[str, nn.Module],
        optimizers: Sequence[Optimizer],
        scaler: GradScaler | None,
        world_size: int,
        options: Mapping[str, Any],
    ) -> None:
        self._options = options = {"max_norm": None, **options}
        self._group = checked_group(options.get("group") or options.get("job"))
        self._scaler = scaler if scaler is not None and scaler.is_enabled() else None
        roots = [models] if isinstance(models, nn.Module) else list(models.values())
        with failing_together(self._group):
            _check(roots, optimizers, self._group.world_size, world_size)
        loss_scale = self._scaler or 1.0
        self.stepper = Stepper(models, loss_scale=loss_scale, optimizer=optimizers, **options)
        self.parameters = [p for root in roots for p in root.parameters()]
        self._terms: list[str] | None = None  # None until some rank has had a loss.
        self._has_terms = False
        self.made_for = [*roots, *optimizers]
        self._optimizers = list(optimizers)  # Lightning's own list may be changed in place.
        self.is_fused = bool(options.get("fused"))
        self._numbers: dict[str, Tensor] = {}
        self.last: StepResult | PendingStep | None = None  # Its loss and norm need no wait.
        self._result: StepResult | None = None  # Once it is known.

    @property
    def result(self) -> StepResult | None:
        """The last step's. It waits for one that is queued, and raises its error once."""
        if self._result is None and isinstance(pending := self.last, PendingStep):
            self.last = None
            self._note(pending.result())
            self.last = pending
        return self._result

    @property
    def is_open(self) -> bool:
        return self.stepper.microbatches > 0

    @property
    def is_update(self) -> bool:
        """Whether the last step is one to apply. It waits, as `result` does."""
        return (result := self.result) is not None and result.ok and result.weight > 0

    @contextlib.contextmanager
    def updating(self, optimizer: Optimizer) -> Iterator[bool]:
        """Yields whether to step it in the block. A fused one skips by itself, so needs no wait."""
        if self.is_fused and optimizer not in self._optimizers:
            raise ArgumentError(
                "the optimizer was replaced, but `fused` hands the step's factor to the earlier "
                "one. Leave out `fused`"
            )
        if self._result is None and isinstance(self.last, PendingStep) and can_skip(optimizer):
            with skipping(optimizer, self.last._scalars.no_update):
                yield True
            return
        if not self.is_update and self._scaler is not None and self.result is not None:
            # In place of its step. Only an overflow lowers the loss scale.
            self._scaler.update(self._scaler.get_scale() if self.result.finite else None)
        yield self.is_update

    def numbers(self, device: torch.device) -> dict[str, Tensor]:
        """After each step: the loss and norm of the last one with weight. Only the first waits."""
        if isinstance(step := self.last, PendingStep) and self._numbers:
            is_empty = (step.ok & step._scalars.no_update.bool()).to(device)
            self._numbers = {
                name: earlier.where(is_empty, on_device(getattr(step, name), device))
                for name, earlier in self._numbers.items()
            }
        elif (result := self.result) is not None and result.weight > 0:
            self._numbers = {
                name: on_device(getattr(result, name), device) for name in ("loss", "norm")
            }
        return self._numbers

    def history(self) -> dict[str, Any]:
        """Of spikes, up to the last step."""
        _ = self.result
        return self.stepper.state_dict()

    @contextlib.contextmanager
    def guarded(self) -> Iterator[None]:
        """An exception reaches all ranks, and ends the window."""
        try:
            with guarded_unless_alone(self._group):
                yield
        except Exception:
            self.stepper.reset()
            raise

    def backward(
        self, mean: Means | None, weight: Weights, *, accumulates: bool, counts: bool = True
    ) -> None:
        """A `mean` of None is a microbatch that was left out. So is one that has not `counts`."""
        if self._terms is None:
            self._learn_terms(mean)
        if isinstance(mean, Mapping):
            self._terms = list(mean)
        elif mean is None and self._has_terms:
            mean = {name: torch.zeros(()) for name in self._terms or ()}
            weight = dict.fromkeys(mean, 0)
        else:
            weight = weight if counts else 0
            self.stepper.backward(0.0 if mean is None else _sum_of(mean, weight), weight)
            return
        if accumulates or self.is_open:
            raise ArgumentError(_TERMS_NEED_WEIGHTS)
        if not isinstance(weight, Mapping) or weight.keys() != mean.keys():
            raise ArgumentError(
                f"the loss has the terms {list(mean)}, so its weight must be a dict of the same"
            )
        weights = {name: _checks.number("a weight", weight[name]) * counts for name in mean}
        self.stepper.announce(weights)
        self.stepper.backward({name: _sum_of(mean[name], weights[name]) for name in mean}, weights)

    def _learn_terms(self, mean: Means | None) -> None:
        """Terms take a round before backward, also on a rank that has no loss to show it."""
        own = [float(mean is not None), float(isinstance(mean, Mapping))]
        has_loss, has_terms = self._group.all_reduce(own, "max", tag="loss terms")
        self._terms, self._has_terms = [] if has_loss else None, bool(has_terms)

    def reset(self) -> None:
        self.stepper.reset()

    def finish(self) -> None:
        """With no limit but that of the options."""
        self._finish(self._options["max_norm"])

    def clip(
        self, parameters: Iterable[Tensor], limit: float, order: float = 2.0
    ) -> Tensor | float:
        """Ends a window that is open, and returns the norm of `parameters` before clipping.

        A clip of the whole model is part of the step. Any other takes a pass of its own.
        """
        if self._options["max_norm"] is not None:
            raise ArgumentError(
                f"the gradients are clipped to {limit} by the trainer, and to "
                f"{self._options['max_norm']} by `max_norm`. Keep one of them"
            )
        parameters = list(parameters)
        if self.is_open and order == 2 and limit > 0 and self._is_whole(parameters):
            return self._finish(None if limit == math.inf else limit).norm
        self.show("a clip apart from the step")
        for name in ("distinct", "tied"):
            if self._options.get(name):
                raise ArgumentError(
                    f"a clip apart from the step cannot count `{name}` parameters. Give the limit "
                    "as `max_norm` instead"
                )
        if self.result is not None and not self.result.ok:
            return self.result.norm
        norm = clip_grad_norm_(parameters, limit, order)
        return norm.to_local() if is_dtensor(norm) else norm

    def show(self, reader: str) -> None:
        """Ends a window that is open, so that `reader` finds the step's gradients in `.grad`."""
        if self.is_fused:
            raise ArgumentError(
                f"`fused` leaves the gradients undivided until the optimizer's step, so {reader} "
                "would find sums. Leave out `fused`"
            )
        if self.is_open:
            self._finish(self._options["max_norm"], may_queue=False)  # That would clear a NaN.

    def _is_whole(self, parameters: list[Tensor]) -> bool:
        given = set(map(id, parameters))
        return not any(p.requires_grad for p in self.parameters if id(p) not in given)

    def _finish(self, limit: MaxNorm, *, may_queue: bool = True) -> StepResult | PendingStep:
        _ = self.result  # The Stepper would wait for the step before anyway.
        self.stepper.max_norm, self.last, self._result = limit, None, None
        on_gpu = Scalars.is_queued(self.parameters[0].device)
        queues = may_queue and self._scaler is None and (on_gpu or self.is_fused)  # A scaler waits.
        self.last = last = self.stepper.finish_async() if queues else self.stepper.finish()
        if isinstance(last, StepResult):
            self._note(last)
        return last

    def _note(self, result: StepResult) -> None:
        self._result = result
        is_overflow = not result.finite and self._scaler is not None  # Which is routine.
        if not (result.ok or is_overflow) and self._group.rank == 0:
            warn_of(result, "the step is skipped")


def _check(
    roots: list[nn.Module], optimizers: Sequence[Optimizer], ranks: int, world_size: int
) -> None:
    if ranks != world_size:
        raise ArgumentError(f"the job has {ranks} ranks, but the trainer runs on {world_size}")
    if (stray := stray_parameter(roots, optimizers)) is not None:
        raise ArgumentError(
            f"the optimizer has a parameter of shape {list(stray.shape)} that is in no model of "
            "the trainer's, so its gradient would not be that of the whole batch. Put it in one"
        )
    for optimizer in optimizers:
        if isinstance(optimizer, torch.optim.LBFGS):
            raise ArgumentError("LBFGS is not supported, since it repeats backward in its step")


def _sum_of(mean: object, weight: object) -> Tensor:
    if not isinstance(mean, Tensor):
        raise ArgumentError(f"the loss is a {type(mean).__name__}; it must be a tensor")
    if isinstance(weight, Tensor) and weight.numel() == 1:
        weight = weight.detach().reshape(())
    elif not isinstance(weight, int | float):
        weight = _checks.number("the weight", weight)
    # A mean of nothing stays NaN here, and the Stepper leaves it out.
    return mean.to(torch.promote_types(mean.dtype, torch.float32)) * weight
