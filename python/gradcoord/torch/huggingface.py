"""Hugging Face's Trainer, with the loss, norm and clipping of the whole global batch.

    from gradcoord.torch.huggingface import Trainer

The Trainer keeps its loop. Each microbatch is shown to it as if it were a whole batch, so that
nothing divides by more than that microbatch's own count. Its mean becomes a sum again, and a
Stepper divides once, by the count of the whole window on all ranks.
"""

from __future__ import annotations

import contextlib
import functools
import logging
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias
from unittest.mock import patch

import torch
from torch import Tensor, nn

from gradcoord import ArgumentError, Job, StepResult
from gradcoord.torch._ranks.guards import checked_group, guarded
from gradcoord.torch._stepper.gradients import failing_together
from gradcoord.torch._stepper.parameters import PatternList
from gradcoord.torch._stepper.stepper import Stepper

try:
    import transformers
    from accelerate.utils import is_compiled_module  # type: ignore[import-untyped]

    from gradcoord.torch._huggingface.checks import check_hooks, check_setup
    from gradcoord.torch._huggingface.loss_weight import confirm_weight, count_items
except ImportError as error:
    raise ImportError(
        "gradcoord.torch.huggingface needs transformers 5 and accelerate "
        f"(pip install --upgrade transformers accelerate): {error}",
        name=error.name,
    ) from error

__all__ = ["Seq2SeqTrainer", "Trainer", "TrainerMixin"]

_Theirs: TypeAlias = Any  # What is only passed to or from the Trainer class that is mixed in.

_logger = logging.getLogger("gradcoord")

if TYPE_CHECKING:
    _Base = transformers.Trainer
else:
    _Base = object


class TrainerMixin(_Base):
    """Goes before any Trainer class: `class Mine(TrainerMixin, SomeTrainer)`.

    Args:
        distinct: Patterns of parameters that are different on each rank, as for `Stepper`.
        edited: Patterns of parameters whose `.grad` is changed before the step, likewise.
        job: The ranks that train the model. By default, `default_job()`.

    Other arguments are the Trainer's.
    """

    def __init_subclass__(cls, **kwargs: _Theirs) -> None:
        super().__init_subclass__(**kwargs)
        if transformers.Trainer in cls.__mro__[: cls.__mro__.index(TrainerMixin)]:
            raise TypeError(f"TrainerMixin must come before the Trainer in {cls.__name__}'s bases")

    def __init__(
        self,
        *args: _Theirs,
        distinct: PatternList = (),
        edited: Sequence[str] = (),
        job: Job | None = None,
        **kwargs: _Theirs,
    ) -> None:
        check_hooks(type(self))
        super().__init__(*args, **kwargs)
        check_setup(self, self.model)
        if self.args.max_grad_norm is None:
            self.args.max_grad_norm = 0.0  # The Trainer compares it with 0.
        self.__distinct, self.__edited = distinct, edited
        self.__job = job
        self.__stepper: Stepper | None = None
        self.__model: nn.Module | None = None
        self.__result: StepResult | None = None
        # Set on the instance, so that it also surrounds a subclass's own training_step.
        vars(self)["training_step"] = functools.partial(self.__step, self.training_step)

    def loss_weight(self, inputs: Mapping[str, Any]) -> float:
        """What a microbatch's loss is a mean over: its labels after any shift, or else its rows.

        This default is checked against the loss's own cross-entropy. An override is taken as given.
        """
        if type(self)._get_num_items_in_batch is not transformers.Trainer._get_num_items_in_batch:
            count = self._get_num_items_in_batch([inputs], self.args.device)
            if count is not None:
                return float(count)
        model = self.accelerator.unwrap_model(self.model, keep_torch_compile=False)
        is_default = self.compute_loss_func is None
        smoothed = is_default and self.label_smoother is not None
        compiled = is_default and any(map(is_compiled_module, (self.model, self.model_wrapped)))
        return count_items(model, inputs, smoothed=smoothed, compiled=compiled)

    def train(self, *args: _Theirs, **kwargs: _Theirs) -> _Theirs:
        """As the Trainer's. The layout is derived and checked anew for each call."""
        try:
            return super().train(*args, **kwargs)
        finally:
            stepper = self.__stepper
            self.__stepper = self.__model = self.__result = None
            if stepper is not None:
                stepper.close()

    def get_batch_samples(self, *args: _Theirs, **kwargs: _Theirs) -> _Theirs:
        """As the Trainer's, without its collective: the step's one round totals the counts."""
        stepper = self.__stepper_of(self.model_wrapped)
        stepper.layout.group.job.phase("data", step=self.state.global_step + 1)
        with self.__guarded(stepper):
            return super().get_batch_samples(*args, **kwargs)

    def _clip_grad_norm(self, model: nn.Module) -> float:
        return self._get_grad_norm(model)

    def _get_grad_norm(self, model: nn.Module, grad_norm: object = None) -> float:
        if self.__result is None:
            raise ArgumentError(
                "the step did not pass through gradcoord, because the trainer's `training_step` "
                "attribute was replaced. Override it in a subclass instead"
            )
        return self.__result.norm

    def __stepper_of(self, model: nn.Module) -> Stepper:
        if self.__stepper is not None and self.__model is model:
            return self.__stepper
        job = checked_group(self.__job)
        with failing_together(job):
            check_setup(self, self.model)  # `model_init` may have made another.
            if job.world_size != self.args.world_size:
                raise ArgumentError(
                    f"the job has {job.world_size} ranks, but the Trainer runs on "
                    f"{self.args.world_size}. On CPUs, it is distributed only with use_cpu=True"
                )
        scaler = self.accelerator.scaler
        self.__stepper = Stepper(
            model,
            self.__max_norm(),
            distinct=self.__distinct,
            edited=self.__edited,
            loss_scale=1.0 if scaler is None else scaler,
            optimizer=None if scaler is None else self.optimizer,
            group=job,
        )
        self.__model = model
        return self.__stepper

    @contextlib.contextmanager
    def __guarded(self, stepper: Stepper) -> Iterator[None]:
        """Here the Trainer counts this rank's tokens alone, and a failure reaches all ranks."""
        job = checked_group(self.__job)
        # A lone process keeps its own exception, which auto_find_batch_size looks at.
        guard = guarded(job) if job.world_size > 1 else contextlib.nullcontext()
        try:
            with guard, patch.multiple(self.args, average_tokens_across_devices=False):
                yield
        except Exception:
            stepper.reset()
            raise

    def __max_norm(self) -> float | None:
        limit = self.args.max_grad_norm
        return None if limit <= 0 or limit == math.inf else limit

    def __step(
        self,
        training_step: Callable[..., object],
        model: nn.Module,
        inputs: Mapping[str, Any],
        num_items_in_batch: object = None,
    ) -> Tensor:
        """Returns what the Trainer adds up and logs: the window's loss, at its last microbatch."""
        stepper = self.__stepper_of(model)
        self.__result = None
        stepper.layout.group.job.phase("forward")
        with (
            self.__guarded(stepper),
            patch.multiple(self, create=True, current_gradient_accumulation_steps=1),
            patch.multiple(self.args, gradient_accumulation_steps=1),
        ):
            self.__run_microbatch(stepper, training_step, model, inputs, num_items_in_batch)
        if not self.accelerator.sync_gradients:
            return torch.zeros((), device=self.args.device)

        stepper.max_norm = self.__max_norm()
        self.__result = result = stepper.finish()
        if not result.finite and self.accelerator.scaler is None:
            model.zero_grad()  # An optimizer passes over parameters that have no gradient.
            _logger.warning(
                'step %d is skipped: the gradient of "%s" is not finite, which began on ranks %s',
                self.state.global_step + 1,
                (result.origin and result.origin.parameter) or result.nonfinite_partition,
                result.origin_ranks,
            )
        return torch.tensor(result.loss, device=self.args.device)

    def __run_microbatch(
        self,
        stepper: Stepper,
        training_step: Callable[..., object],
        model: nn.Module,
        inputs: Mapping[str, Any],
        window_count: object,
    ) -> None:
        expected = float(self.loss_weight(inputs))
        is_declared = type(self).loss_weight is not TrainerMixin.loss_weight
        calls = 0

        def backward(loss: Tensor) -> None:
            nonlocal calls
            calls += 1
            if calls > 1:
                raise ArgumentError(_ONE_BACKWARD)
            weight = expected if is_declared else confirm_weight(loss, expected)
            loss = loss.to(torch.promote_types(loss.dtype, torch.float32))
            # A mean of nothing is NaN.
            stepper.backward(loss * weight if weight else loss.nan_to_num() * 0, weight)

        # With the microbatch's own count, a loss that divides by it and one that ignores it agree.
        has_count = is_declared or window_count is not None or torch.is_tensor(inputs.get("labels"))
        count = torch.tensor(expected or 1.0, device=self.args.device) if has_count else None
        with patch.multiple(self.accelerator, backward=backward):
            training_step(model, inputs, count)
        if calls == 0:
            raise ArgumentError(_ONE_BACKWARD)


class Trainer(TrainerMixin, transformers.Trainer):
    """`transformers.Trainer` with `TrainerMixin`."""


class Seq2SeqTrainer(TrainerMixin, transformers.Seq2SeqTrainer):
    """`transformers.Seq2SeqTrainer` with `TrainerMixin`."""


_ONE_BACKWARD = (
    "training_step must call self.accelerator.backward(loss) exactly once, on the sum of its losses"
)
