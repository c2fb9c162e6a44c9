"""Lightning's Trainer, with the loss, norm and clipping of the whole global batch.

    from gradcoord.torch.lightning import StepperCallback

    exact = StepperCallback(weight=lambda batch: (batch["labels"] != -100).sum())
    trainer = lightning.Trainer(accumulate_grad_batches=4, gradient_clip_val=1.0, callbacks=[exact])

It serves the Trainers of both `lightning` and `pytorch_lightning`.
"""

from __future__ import annotations

import contextlib
import functools
import importlib
import importlib.util
import inspect
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, TypeAlias
from unittest.mock import patch

import torch
from torch import Tensor
from torch.optim import Optimizer

from gradcoord import ArgumentError, Error, StepResult
from gradcoord.torch._trainers.padding import Padding
from gradcoord.torch._trainers.steps import (
    Means,
    Steps,
    Weights,
    checked_options,
    stepped_by,
)

__all__ = ["StepperCallback"]

_Theirs: TypeAlias = Any  # What is only passed to or from Lightning.

_OTHER_ENGINES = {
    "DeepSpeedStrategy": "DeepSpeed",
    "FSDPStrategy": "FSDP1 (ModelParallelStrategy has FSDP2)",
    "SingleDeviceXLAStrategy": "XLA",
    "XLAStrategy": "XLA",
}
_LEFT_OUT = None, 0, False  # A microbatch's loss, its weight, and whether it counts.
_NO_WEIGHT = (
    "the weight of the loss is not known. Give StepperCallback `weight`, a function of a batch "
    "that returns what the loss is a mean over, such as its labels that are not -100 or its rows. "
    'Or return {"loss": loss, "weight": weight} from training_step'
)

if TYPE_CHECKING:
    _Callback = object
else:
    # Each package's Trainer takes only its own Callback, so this is both.
    _BASES = tuple(
        importlib.import_module(name).Callback
        for name in ("lightning.pytorch", "pytorch_lightning")
        if importlib.util.find_spec(name.partition(".")[0])
    )
    if not _BASES:
        raise ImportError(
            "gradcoord.torch.lightning needs Lightning 2.6 (pip install lightning)",
            name="lightning",
        )
    _Callback = type("_Callback", _BASES, {})


class StepperCallback(_Callback):
    """Makes each step of `Trainer.fit` that of one process on all ranks' batches together.

    Lightning averages its microbatches' means, however many tokens each has, and divides an epoch's
    short last window by `accumulate_grad_batches`. With this callback `training_step` still returns
    a mean, and a `Stepper` weighs it. It runs on one device, under DDP, and under
    `ModelParallelStrategy`, in any precision.

    - `gradient_clip_val` limits the exact norm. Each step logs `global_loss` and `global_norm`,
      which is the norm before clipping. A step with no weight repeats those of the one before.
    - If a step is not `ok` or has no weight, no rank updates.
    - `training_step` may return None on any rank under DDP, and that batch is left out. Under FSDP2
      the other ranks need its backward, so return the loss with the weight 0.
    - The rows that a `DistributedSampler` repeats are left out, so some ranks' last batch is one
      row shorter. With the loader's `drop_last`, batches keep their size, and a last global batch
      that only those rows fill has the weight 0.
    - On a GPU with no loss scale the step is queued. An optimizer that was made with `fused=True`
      is then always called, and skips by itself, so the host goes on to the next batch. An error is
      raised by the next step, a full checkpoint or the fit's end. For any other optimizer the host
      waits, and calls it only for an update.
    - `on_before_optimizer_step` and `configure_gradient_clipping` find the whole batch's gradients,
      not yet clipped. If either is overridden, the clip takes a pass of its own.
    - A checkpoint has the history that `skip` judges by. As in Lightning it has no gradients, so if
      it is saved within a window, the resumed step has only the microbatches that were left.
    - For a loss of several terms, return `{"loss": {name: mean}}`, and make the weight a dict with
      the same names. `accumulate_grad_batches` must then be 1.

    These are refused as the fit begins: manual optimization, DeepSpeed, FSDP1, XLA, LBFGS, an
    overridden `backward`, and a `training_step` that takes `dataloader_iter`.

    Args:
        weight: A function of a batch, which returns what the loss is a mean over: for a language
            model its labels that count, after any shift, and for a classifier its rows. It is not
            needed if `training_step` returns `{"loss": loss, "weight": weight}`, which comes first.
        **options: For the `Stepper`, such as `norms`, `skip`, `fused` or `job`. Its `max_norm` may
            stand in place of `gradient_clip_val`, for limits by group. Patterns match the
            LightningModule's names.
    """

    def __init__(self, weight: Callable[[Any], Weights] | None = None, **options: _Theirs) -> None:
        if weight is not None and not callable(weight):
            raise ArgumentError(f"`weight` is {weight!r}; it must be a function of a batch")
        self._result: StepResult | None = None  # Once the fit has ended.
        self._logged: object = None  # The last step that was.
        self._weight = weight
        self._options = checked_options(options)
        self._paddings: dict[int, Padding] = {}  # By the loader's identity.
        self._epoch = 0  # In which those were loaded.
        self._fit: _Fit | None = None
        self._history: dict[str, Any] = {}  # The Stepper's state, while there is none.
        self._undo = contextlib.ExitStack()

    @property
    def result(self) -> StepResult | None:
        """The last step's, with the global `loss` and `norm`. None before the first."""
        return self._result if self._fit is None else self._fit.steps.result

    def setup(self, trainer: _Theirs, pl_module: _Theirs, stage: str) -> None:
        if stage != "fit":
            return
        if (feature := _unsupported(trainer, pl_module)) is not None:
            raise ArgumentError(
                f"StepperCallback does not support {feature}. Use gradcoord.torch.Stepper in a "
                "loop of your own"
            )
        if trainer.global_step == 0:  # A checkpoint is loaded later.
            self._history = {}
        # Before `on_train_start`, by when a loader's workers have been given their rows.
        process = functools.partial(self._process, trainer, trainer.strategy.process_dataloader)
        self._undo.enter_context(patch.object(trainer.strategy, "process_dataloader", process))

    def on_train_start(self, trainer: _Theirs, pl_module: _Theirs) -> None:
        self._fit = _Fit(trainer, self._weight, self._paddings, self._options)
        if self._history:
            self._fit.steps.stepper.load_state_dict(self._history)

    def state_dict(self) -> dict[str, Any]:
        _ = self.result  # No checkpoint may follow a step that failed.
        if self._fit is not None and self._options.get("skip") is not None:
            self._history = self._fit.steps.history()
        return self._history

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._history = state_dict

    def on_train_batch_end(self, trainer: _Theirs, pl_module: _Theirs, *_: _Theirs) -> None:
        if self._fit is None or (step := self._fit.steps.last) is self._logged:
            return
        self._logged = step
        for name, value in self._fit.steps.numbers(pl_module.device).items():
            pl_module.log(f"global_{name}", value)

    def on_train_end(self, trainer: _Theirs, pl_module: _Theirs) -> None:
        self._result = self.result
        if (fit := self._end_fit()) is not None:
            fit.steps.stepper.close()

    def on_exception(self, trainer: _Theirs, pl_module: _Theirs, exception: BaseException) -> None:
        with contextlib.suppress(Error):  # That of a queued step must not hide this one.
            self._result = self.result
        self._end_fit()  # Closing the Stepper may need the other ranks, so it is only dropped.
        self.teardown(trainer, pl_module, "fit")

    def teardown(self, trainer: _Theirs, pl_module: _Theirs, stage: str) -> None:
        self._undo.close()
        self._close_paddings()

    def _close_paddings(self) -> None:
        while self._paddings:
            self._paddings.popitem()[1].close()

    def _end_fit(self) -> _Fit | None:
        self.state_dict()
        fit, self._fit, self._logged = self._fit, None, None
        if fit is not None:
            fit.undo.close()
        return fit

    def _process(self, trainer: _Theirs, process: _Theirs, loader: object) -> object:
        if trainer.training and self._epoch != trainer.current_epoch:
            self._epoch = trainer.current_epoch
            self._close_paddings()  # Loaders that are replaced would keep their data and workers.
        is_new = trainer.training and id(loader) not in self._paddings
        if is_new and (padding := Padding.of(loader)) is not None:
            self._paddings[id(loader)] = padding
        return process(loader)


class _Fit:
    """Stands between the Trainer's loop and its strategy and precision plugin, until `undo`."""

    def __init__(
        self,
        trainer: _Theirs,
        weight: Callable[[Any], Weights] | None,
        paddings: Mapping[int, Padding],
        options: Mapping[str, Any],
    ) -> None:
        self._trainer, self._weight, self._paddings = trainer, weight, paddings
        strategy, precision = trainer.strategy, trainer.precision_plugin
        scaler = getattr(precision, "scaler", None)
        self.steps = Steps(strategy.model, trainer.optimizers, scaler, trainer.world_size, options)
        self._hook = _gradient_hook(trainer)
        self._microbatch: tuple[Means | None, Weights, bool] = _LEFT_OUT
        self._first: int | None = None  # The index of the present epoch's first batch.
        self._is_clipped = False
        self.undo = contextlib.ExitStack()
        for owner, name, method in (
            (strategy, "training_step", functools.partial(self._forward, strategy.training_step)),
            (precision, "backward", self._backward),
            (precision, "optimizer_step", functools.partial(self._step, precision.optimizer_step)),
            (precision, "clip_gradients", self._clip),
        ):
            self.undo.enter_context(patch.object(owner, name, method))
        if scaler is not None:  # The step unscales.
            self.undo.enter_context(patch.object(scaler, "unscale_", lambda optimizer: None))

    def _forward(self, training_step: _Theirs, batch: object, *more: object) -> object:
        trainer = self._trainer
        index = trainer.fit_loop.epoch_loop.batch_idx
        if self._first is None or index == 0:
            self._first = index
        if index % trainer.accumulate_grad_batches == 0 and self.steps.is_open:
            self.steps.reset()  # Its epoch was cut short, and Lightning now clears its gradients.
        with self.steps.guarded():
            is_repeat = self._is_repeat(index, self._first)
            output = training_step(batch, *more)
            if output is None:
                self._microbatch = _LEFT_OUT
                # With None, Lightning would skip its backward, or raise.
                return torch.zeros((), device=trainer.strategy.root_device)
            named = output if isinstance(output, Mapping) else {"loss": output}
            if (loss := named.get("loss")) is None:
                return output  # Lightning says what is wrong.
            if (weight := named.get("weight")) is None:
                if self._weight is None:
                    raise ArgumentError(_NO_WEIGHT)
                weight = self._weight(batch)
            self._microbatch = loss, weight, not is_repeat
            if isinstance(loss, Mapping):
                return {**named, "loss": sum(loss.values())}
        return output

    def _is_repeat(self, index: int, first: int) -> bool:
        loaders = self._trainer.train_dataloader
        if (padding := self._paddings.get(id(loaders))) is not None:
            return padding.is_repeat(index, first)
        is_combined = isinstance(loaders, Mapping | list | tuple)
        if is_combined and any(each.fills_a_batch for each in self._paddings.values()):
            raise ArgumentError(
                "the last batch of one of the combined loaders is filled by a row that its "
                "DistributedSampler repeats. Give it a DistributedSampler with drop_last=True"
            )
        return False

    def _backward(self, *_: object, **__: object) -> None:
        """Lightning's own loss has been divided by the number of microbatches."""
        (mean, weight, counts), self._microbatch = self._microbatch, _LEFT_OUT
        accumulates = self._trainer.accumulate_grad_batches > 1
        with self.steps.guarded():
            self.steps.backward(mean, weight, accumulates=accumulates, counts=counts)

    def _step(
        self,
        optimizer_step: _Theirs,
        optimizer: Optimizer,
        model: _Theirs,
        closure: Callable[[], Tensor | None],
        **keywords: object,
    ) -> object:
        loss, steps, trainer = closure(), self.steps, self._trainer
        limit = trainer.gradient_clip_val or 0
        self._is_clipped = (
            limit > 0 and not self._hook and trainer.gradient_clip_algorithm != "value"
        )
        if not steps.is_open:  # Stochastic weight averaging runs an epoch with no backward.
            return loss
        if self._is_clipped:
            steps.clip(stepped_by([optimizer]), limit)
        elif self._hook or limit > 0:
            steps.show(self._hook or "clipping by value")
        else:
            steps.finish()
        losses = [loss]

        def once() -> Tensor | None:
            if not losses:
                raise ArgumentError(
                    f"{type(optimizer).__name__} is not supported, since it repeats its closure"
                )
            return losses.pop()

        with steps.updating(optimizer) as should_update:
            if should_update:
                return optimizer_step(optimizer, model=model, closure=once, **keywords)
        return loss

    def _clip(
        self, optimizer: Optimizer, clip_val: float = 0.0, gradient_clip_algorithm: str = "norm"
    ) -> None:
        if self._is_clipped or clip_val <= 0:
            return
        if gradient_clip_algorithm == "value":
            self._trainer.precision_plugin.clip_grad_by_value(optimizer, clip_val)
        else:
            self.steps.clip(stepped_by([optimizer]), clip_val)


def _unsupported(trainer: _Theirs, module: _Theirs) -> str | None:
    for base in type(trainer.strategy).__mro__:
        if base.__name__ in _OTHER_ENGINES:
            return _OTHER_ENGINES[base.__name__]
    if trainer.strategy.handles_gradient_accumulation:
        return f"{type(trainer.strategy).__name__}, which accumulates gradients itself"
    if not module.automatic_optimization:
        return "manual optimization"
    if _is_overridden(module, "backward"):
        return "an overridden LightningModule.backward"
    if "dataloader_iter" in inspect.signature(module.training_step).parameters:
        return "a training_step that takes `dataloader_iter`"
    if sum(isinstance(each, StepperCallback) for each in trainer.callbacks) > 1:
        return "a second StepperCallback"
    return None


def _gradient_hook(trainer: _Theirs) -> str | None:
    """One that expects to run between the gradients' sum and their clip."""
    hooks = [(each, "on_before_optimizer_step") for each in trainer.callbacks]
    for name in ("on_before_optimizer_step", "configure_gradient_clipping", "clip_gradients"):
        hooks.append((trainer.lightning_module, name))
    return next(
        (f"{type(o).__name__}.{name}" for o, name in hooks if _is_overridden(o, name)), None
    )


def _is_overridden(owner: object, name: str) -> bool:
    method = getattr(owner, name)
    package = (getattr(method, "__module__", None) or "").partition(".")[0]
    holder = getattr(method, "__qualname__", "").partition(".")[0]
    is_lightnings = package in ("lightning", "pytorch_lightning")
    return not (is_lightnings and holder in ("Callback", "LightningModule", "ModelHooks"))
