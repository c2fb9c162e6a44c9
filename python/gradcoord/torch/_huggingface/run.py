"""One call of a trainer's `train`: its windows, on a Stepper."""

from __future__ import annotations

import collections
import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeAlias

from torch import Tensor, nn

from gradcoord import ArgumentError, StepResult
from gradcoord.torch._huggingface.audit import WHOLE, Audit
from gradcoord.torch._huggingface.microbatch import Microbatch, Source
from gradcoord.torch._huggingface.objectives import objective_of, replaced
from gradcoord.torch._huggingface.rebalance import mark_padding
from gradcoord.torch._ranks.guards import guarded_unless_alone
from gradcoord.torch._stepper.stepper import Stepper
from gradcoord.torch._trainers.repeats import Part, gather_uneven, real_part
from gradcoord.torch._trainers.steps import warn_of

_Theirs: TypeAlias = Any

_ONE_BACKWARD = (
    "training_step must call self.accelerator.backward(loss) exactly once, on the sum of its losses"
)


class Run:
    """The Trainer keeps its loop, and is shown each microbatch as if it were a whole batch.

    So nothing divides by more than that microbatch's own count. Its mean becomes a sum again, and
    the Stepper divides once, by the count of the whole window on all ranks.
    """

    def __init__(
        self, trainer: _Theirs, model: nn.Module, stepper: Stepper, *, is_declared: bool
    ) -> None:
        """`is_declared`: whether the trainer overrides `loss_weight`."""
        self.model, self.stepper = model, stepper
        self.objective = objective_of(trainer)
        self._trainer, self._job = trainer, stepper.layout.group.job
        self._source: Source = "forecast"
        if is_declared:
            self._source = "declared" if self.objective.follows_override else "accepted"
        self._parts: list[Part] = []  # The window's, until its first microbatch.
        self._waiting: collections.deque[tuple[Microbatch, bool]] = collections.deque()
        self._terms = [WHOLE]
        self._audit = Audit()
        self.microbatch: Microbatch | None = None  # The one that is running.
        # The Trainer counts the parameters after each microbatch. The Stepper refuses a change.
        count = getattr(trainer.model, "num_parameters", None)
        self.constant_methods = (
            {"num_parameters": functools.cache(count)} if callable(count) else {}
        )

    def read(
        self, loader: _Theirs, batches: Iterator[_Theirs], take: Callable[..., _Theirs]
    ) -> tuple[list[_Theirs], object]:
        """Runs `take`, the trainer's `get_batch_samples`, on `loader`'s batches less repeats."""
        parts, state = [], self._trainer.accelerator.gradient_state

        def real() -> Iterator[_Theirs]:
            for batch in batches:
                # A resumed epoch is read through a copy of the loader.
                active = state.active_dataloader
                is_ours = active is not None and active.dataset is getattr(loader, "dataset", None)
                parts.append(real_part(active if is_ours else None, batch))
                if is_ours and active.end_of_dataloader:
                    mark_padding(loader, parts)
                yield parts[-1].batch

        self._job.phase("data", step=self._trainer.state.global_step + 1)
        with self._guarded():
            window, count = take(real())
            if self._source == "forecast":
                self.objective.check_count(window, count)
        parts += [Part(None)] * (len(window) - len(parts))
        self._parts = [part._replace(batch=each) for part, each in zip(parts, window, strict=False)]
        self._waiting.clear()
        return window, count

    def run_microbatch(
        self, training_step: Callable[..., object], inputs: _Theirs, window_count: object
    ) -> None:
        trainer, accelerator = self._trainer, self._trainer.accelerator
        with self._guarded():
            if not self._waiting:
                self._open(self._parts or [Part(inputs)])
            microbatch, is_uneven = self._waiting.popleft()
            self._job.phase("forward")
            is_expected = self.objective.needs_count(microbatch.inputs, window_count)
            count = microbatch.give_count(trainer.args.device, is_expected=is_expected)
            calls = 0

            def backward(loss: Tensor) -> None:
                nonlocal calls
                if (calls := calls + 1) > 1:
                    raise ArgumentError(_ONE_BACKWARD)
                sums, weights = microbatch.weigh(loss, self._audit)
                # The step's count tells every rank whether any has something to be audited.
                self.stepper.backward(sums, weights, int(self._audit.has_doubts))

            methods: dict[str, object] = {"backward": backward}
            if is_uneven:  # Trainers gather a number for each row, to log.
                methods["gather"] = functools.partial(gather_uneven, accelerator.gather)
            with (
                replaced(self, microbatch=microbatch),
                replaced(
                    trainer, current_gradient_accumulation_steps=1, loss_is_scaled_for_ga=True
                ),
                replaced(trainer.args, gradient_accumulation_steps=1),
                replaced(accelerator, **methods),
                self.objective.running(microbatch.inputs, microbatch.taken),
                self.model.register_forward_hook(microbatch.note_outputs),
            ):
                training_step(self.model, inputs, count)
            if calls == 0:
                raise ArgumentError(_ONE_BACKWARD)

    def finish(self) -> StepResult:
        """Leaves no gradients if the step is not to be taken, as an optimizer then passes it by."""
        try:
            result = self.stepper.finish()
            if result.count:
                self._audit.settle(self._job, self._terms)
        except Exception:
            self.model.zero_grad()
            raise
        finally:
            self._audit = Audit(self._audit)
        if result.ok or self._trainer.accelerator.scaler is not None:
            return result
        self.model.zero_grad()
        warn_of(result, f"step {self._trainer.state.global_step + 1} is skipped")
        return result

    def _open(self, parts: list[Part]) -> None:
        """Finds a window's weights. Those of several terms are totalled now, in one round."""
        self._parts, objective = [], self.objective
        weigh = self._trainer.loss_weight if self._source == "declared" else objective.forecast
        prepared = objective.prepare([part.batch for part in parts])
        totals: collections.Counter[str] = collections.Counter()
        for part, inputs in zip(parts, prepared, strict=True):
            microbatch = Microbatch(objective, inputs, weigh(inputs), self._source, part.counts)
            self._waiting.append((microbatch, part.is_uneven))
            if isinstance(microbatch.weights, Mapping):
                totals.update(microbatch.weights)
        if totals:
            if self.stepper.microbatches:  # A callback ended the epoch inside a window.
                self._discard()
            self.stepper.announce(dict(totals))
        self._terms = sorted(totals) or [WHOLE]

    def _discard(self) -> None:
        self.stepper.reset()
        self._audit = Audit()

    @contextlib.contextmanager
    def _guarded(self) -> Iterator[None]:
        """Here the Trainer counts this rank's tokens alone, and a failure reaches all ranks."""
        guard = guarded_unless_alone(self._job)
        try:
            with guard, replaced(self._trainer.args, average_tokens_across_devices=False):
                yield
        except Exception:
            self._discard()
            raise


def summed(loss: _Theirs, run: Run | None) -> _Theirs:
    """What `compute_loss` returned, with a dictionary of means added up, as the Trainer needs."""
    means, *outputs = loss if isinstance(loss, tuple) else (loss,)
    if not isinstance(means, Mapping):
        return loss
    microbatch = None if run is None else run.microbatch
    total = sum(means.values() if microbatch is None else microbatch.name_means(means))
    return (total, *outputs) if outputs else total
