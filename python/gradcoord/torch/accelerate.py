"""accelerate's loop, with the loss, norm and clipping of the whole global batch.

    from gradcoord.torch.accelerate import Accelerator

    accelerator.backward(loss, weight=(batch["labels"][:, 1:] != -100).sum())

The rest of the loop stays as it is.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, NoReturn, TypeAlias

import torch
from torch import Tensor, nn

from gradcoord import ArgumentError, StepResult
from gradcoord.torch._trainers.steps import (
    OPTIONS,
    Means,
    Steps,
    Weights,
    on_device,
    stepped_by,
    stray_parameter,
)

try:
    import accelerate  # type: ignore[import-untyped]
    from accelerate.optimizer import AcceleratedOptimizer  # type: ignore[import-untyped]

    from gradcoord.torch._trainers.loaders import Followed, Loaders
    from gradcoord.torch._trainers.repeats import gather_uneven
except ImportError as error:
    raise ImportError(
        f"gradcoord.torch.accelerate needs accelerate 1.15 (pip install accelerate): {error}",
        name=error.name,
    ) from error

__all__ = ["Accelerator"]

_Theirs: TypeAlias = Any  # What is only passed to or from accelerate.

_OTHER_ENGINES = {"DEEPSPEED": "DeepSpeed", "MEGATRON_LM": "Megatron-LM", "XLA": "XLA"}
_OTHER_LAYOUTS = {"tp_size": "tensor", "cp_size": "context", "sp_size": "sequence"}
_HISTORY = "gradcoord.bin"
_NO_WEIGHT = (
    "the weight of the loss is not known. Call backward(loss, weight=...) with what the loss is a "
    "mean over, such as the batch's labels that are not -100 or its rows"
)


class Accelerator(accelerate.Accelerator):  # type: ignore[misc]
    """Makes each step that of one process on all ranks' batches together.

    accelerate averages its microbatches' means, however many tokens each has, and divides the short
    window at a loader's end by `gradient_accumulation_steps`. Here `backward` also takes each
    mean's weight, and a `Stepper` does the rest. It runs alone, under DDP and under FSDP2, in any
    precision.

    - The first of `clip_grad_norm_`, `unscale_gradients` and `optimizer.step` ends the window, on
      all ranks. Until then `.grad` holds sums, so call `unscale_gradients` before you read or
      change it, or clip with torch's own function.
    - If a step is not `ok` or has no weight, no rank updates. `optimizer_step_was_skipped` is then
      true, and a prepared scheduler waits.
    - In training, prepared loaders leave out the rows that `even_batches` would repeat. So the
      ranks' last batches may differ in size, which `gather` and `gather_for_metrics` allow for. A
      loader that you do not train on is accelerate's own, if its loop begins in `eval` mode or
      under `no_grad`.
    - A rank with no rows left gets a filler, whose weight `backward` sets to 0. If the loop reads
      ahead or leaves batches out, a filler is known by its place or by the tensors that go into
      the model. If neither tells, it counts as in accelerate, and a warning follows.
    - On a GPU with no loss scale the step is queued, and `optimizer.step` waits for it and raises
      its error. It first queues the update, if the optimizer was made with `fused=True`.
    - With the option `fused` too, only `result` waits. A scheduler then moves on after a step that
      was skipped, and an error is raised by the next step, `result` or `end_training`.
    - `save_state` saves the history that `skip` judges by. As in accelerate it saves no gradients,
      so if it is called within a window, the resumed step has only the microbatches that were left.

    These are refused: DeepSpeed, Megatron-LM, XLA, FSDP1, tensor, context and sequence parallelism,
    LOMO, an optimizer's closure, float16 with several optimizers, and `join_uneven_inputs`.

    Args:
        **options: accelerate's own, and those of the `Stepper`, such as `norms`, `skip`, `fused` or
            `job`. Its `max_norm` may stand in place of `clip_grad_norm_`, for limits by group. If
            the optimizers train several models, their names begin with `0.`, `1.` and so on.
    """

    def __init__(self, *args: _Theirs, **options: _Theirs) -> None:
        self.__options = {name: options.pop(name) for name in OPTIONS & options.keys()}
        self.__steps: Steps | None = None
        self.__prepared: list[object] = []  # What that was made for.
        self.__wrappers: dict[nn.Module, nn.Module] = {}  # accelerate keeps only what they wrap.
        self.__loaders = Loaders()
        self.__backwards: int | None = None  # In the present `accumulate` block.
        self.__is_unapplied = False  # The window has ended, and no optimizer has stepped.
        super().__init__(*args, **options)
        self.__refuse_unsupported()
        if self.__options.get("skip") is not None:
            # Not register_for_checkpointing, after which an earlier checkpoint would be refused.
            self.register_save_state_pre_hook(self.__save_history)
            self.register_load_state_pre_hook(self.__load_history)

    @property
    def result(self) -> StepResult | None:
        """The last step's, with the global `loss` and `norm`. None before the first."""
        return None if self.__steps is None else self.__steps.result

    def prepare(self, *args: _Theirs, **kwargs: _Theirs) -> _Theirs:
        """As accelerate's. Once there is an optimizer and its model, all ranks check the layout."""
        prepared = super().prepare(*args, **kwargs)
        self.__refuse_unsupported()
        # Before the first forward, which DDP already needs to know of.
        if self._optimizers and stray_parameter(self._models, self._optimizers) is None:
            self.__current_steps()
        return prepared

    def prepare_model(self, model: nn.Module, *args: _Theirs, **kwargs: _Theirs) -> _Theirs:
        """As accelerate's."""
        self.__wrappers[model] = super().prepare_model(model, *args, **kwargs)
        return self.__wrappers[model]

    def prepare_optimizer(self, *args: _Theirs, **kwargs: _Theirs) -> _Theirs:
        """As accelerate's. Its `step` ends the window, and skips the update if it must."""
        optimizer = super().prepare_optimizer(*args, **kwargs)
        if not isinstance(optimizer, _Optimizer):
            optimizer.optimizer.register_step_pre_hook(self.__refuse_sums)
        optimizer.__class__, optimizer.update = _Optimizer, self.__update
        return optimizer

    def prepare_data_loader(self, *args: _Theirs, **kwargs: _Theirs) -> _Theirs:
        """As accelerate's, with no repeated rows in training."""
        loader = super().prepare_data_loader(*args, **kwargs)
        return self.__loaders.follow(loader)

    def skip_first_batches(self, dataloader: _Theirs, num_batches: int = 0) -> _Theirs:
        """As accelerate's, with no repeated rows in training."""
        loader = super().skip_first_batches(dataloader, num_batches)
        return self.__loaders.follow(loader, dataloader)

    def gather(self, tensor: _Theirs) -> _Theirs:
        """As accelerate's, also at a loader's end, where the ranks' numbers of rows may differ."""
        loader = self.gradient_state.active_dataloader
        if isinstance(loader, Followed) and loader.source.is_uneven:
            return gather_uneven(super().gather, tensor)
        return super().gather(tensor)

    @contextlib.contextmanager
    def accumulate(self, *models: nn.Module) -> Iterator[None]:
        """As accelerate's. An exception inside it reaches all ranks, and discards the window."""
        if self.gradient_state.sync_with_dataloader and self.__loaders.is_overdue():
            self.step = self.gradient_accumulation_steps - 1  # Or that batch might get no step.
        with self.__current_steps().guarded(), super().accumulate(*models):
            self.__backwards = 0
            try:
                yield
            finally:
                self.__backwards = None

    def backward(self, loss: Means, weight: Weights | None = None, **others: object) -> None:
        """Backpropagates one microbatch.

        Args:
            loss: Its mean. Do not divide it by the number of microbatches. With no accumulation it
                may be a dict of several terms' means, and `weight` a dict with the same names.
            weight: What it is a mean over: for a language model the labels that count, after any
                shift, and for a classifier the rows. At 0 the loss is left out, even if it is NaN.
        """
        steps = self.__current_steps()
        with steps.guarded() if self.__backwards is None else contextlib.nullcontext():
            if weight is None:
                raise ArgumentError(_NO_WEIGHT)
            if others:
                raise ArgumentError(f"backward() does not support `{min(others)}`")
            if self.__backwards and steps.is_open:
                raise ArgumentError(
                    "backward() was called twice in one accumulate() block, and would count its "
                    "batch twice. Call it once, on the sum of the losses"
                )
            if self.__is_unapplied and any(
                p.grad is not None and p.grad.any() for p in steps.parameters
            ):
                raise ArgumentError(
                    "the gradients were clipped or unscaled, which ends their window, but no "
                    "optimizer.step() or zero_grad() came before this backward(). Clip only "
                    "before the step, and step the optimizer that prepare() returned"
                )
            self.__is_unapplied = False
            if self.__backwards is not None:
                self.__backwards += 1
            active = self.gradient_state.active_dataloader
            is_filler = self.__loaders.take(active, may_repeat=self.num_processes > 1)
            accumulates = self.gradient_accumulation_steps > 1
            steps.backward(loss, weight, accumulates=accumulates, counts=not is_filler)

    def clip_grad_norm_(
        self, parameters: Tensor | Iterable[Tensor], max_norm: float, norm_type: float = 2
    ) -> Tensor:
        """Clips by the exact norm of the whole batch's gradient, and returns it.

        The 2-norm of all trained parameters is part of the step, and any other takes a pass of its
        own. Before a window's last microbatch it does nothing, and returns the last step's norm.
        """
        steps = self.__current_steps()
        if self.sync_gradients:
            listed = [parameters] if isinstance(parameters, Tensor) else parameters
            norm = steps.clip(listed, max_norm, norm_type)
            self.__is_unapplied = True
        else:
            norm = 0.0 if steps.last is None else steps.last.norm
        return on_device(norm, self.device)

    def clip_grad_value_(self, parameters: Tensor | Iterable[Tensor], clip_value: float) -> None:
        """Clips the whole batch's gradient. Before a window's last microbatch it does nothing."""
        if self.sync_gradients:
            super().clip_grad_value_(parameters, clip_value)

    def unscale_gradients(self, optimizer: object = None) -> None:
        """After a window's last microbatch, leaves the whole batch's gradients in `.grad`."""
        if self.sync_gradients:
            self.__current_steps().show("unscale_gradients()")
            self.__is_unapplied = True

    def load_state(self, *args: _Theirs, **kwargs: _Theirs) -> None:
        """As accelerate's. It discards a window that is open."""
        if self.__steps is not None and self.__steps.is_open:
            self.__steps.reset()
        self.__is_unapplied = False
        super().load_state(*args, **kwargs)

    def free_memory(self, *objects: _Theirs) -> _Theirs:
        """As accelerate's. The models' wrappers average again."""
        self.__close()
        self.__wrappers.clear()
        self.__loaders = Loaders()
        return super().free_memory(*objects)

    def end_training(self) -> None:
        """As accelerate's. It raises the error of a last step that was queued."""
        _ = self.result
        super().end_training()

    def join_uneven_inputs(self, *_: object, **__: object) -> NoReturn:
        """Refused, since a rank that has joined would miss the step's round."""
        raise ArgumentError(
            "join_uneven_inputs is not supported. Leave `even_batches` on: the rows that it would "
            "repeat are left out"
        )

    def __current_steps(self) -> Steps:
        prepared = [*self._models, *self._optimizers]
        if self.__steps is not None and prepared == self.__prepared:
            return self.__steps
        self.__refuse_unsupported()
        stepped = set(map(id, stepped_by(self._optimizers)))
        wrapped = dict.fromkeys(self.__wrappers.get(m, m) for m in self._models)
        models = [m for m in wrapped if not stepped.isdisjoint(map(id, m.parameters()))]
        if not models:
            raise ArgumentError("give the model and its optimizer to prepare() before training")
        # As when a model is prepared for evaluation, perhaps within a window.
        optimizers = [each.optimizer for each in self._optimizers]
        if self.__steps is None or self.__steps.made_for != [*models, *optimizers]:
            self.__close()
            named = {str(place): model for place, model in enumerate(models)}
            self.__steps = Steps(
                named if len(models) > 1 else models[0],
                optimizers,
                self.scaler,
                self.num_processes,
                self.__options,
            )
        self.__prepared, self.__loaders.models = prepared, models
        return self.__steps

    def __save_history(self, _models: object, _weights: object, folder: str) -> None:
        if self.__steps is not None:
            self.save(self.__steps.history(), Path(folder, _HISTORY))

    def __load_history(self, _models: object, folder: str) -> None:
        if self.__steps is not None and (file := Path(folder, _HISTORY)).exists():
            self.__steps.stepper.load_state_dict(torch.load(file, weights_only=True))

    def __close(self) -> None:
        steps, self.__steps, self.__prepared = self.__steps, None, []
        if steps is not None:
            steps.stepper.close()

    def __update(self, optimizer: torch.optim.Optimizer, step: Callable[[], None]) -> bool:
        """Returns False if the update is known to have been skipped."""
        steps, self.__is_unapplied = self.__current_steps(), False
        if steps.is_open:
            steps.finish()
        with steps.updating(optimizer) as should_update:
            if not should_update:
                return False
            step()
        # The loop may end here, with nobody left to raise an error. The card has the update to do.
        return steps.is_fused or steps.is_update

    def __refuse_sums(self, *_: object) -> None:
        if self.__steps is not None and self.__steps.is_open:
            raise ArgumentError(
                "this optimizer would apply sums that are not divided yet. Step the one that "
                "prepare() returned"
            )

    def __refuse_unsupported(self) -> None:
        feature = _OTHER_ENGINES.get(self.distributed_type.value)
        if self.distributed_type.value == "FSDP" and not self.is_fsdp2:
            feature = "FSDP1 (set fsdp_version=2)"
        for size, kind in _OTHER_LAYOUTS.items():
            if (getattr(self.parallelism_config, size, None) or 1) > 1:
                feature = f"{kind} parallelism"
        if self.has_lomo_optimizer:
            feature = "LOMO, which updates during backward"
        if self.scaler is not None and len(self._optimizers) > 1:
            feature = "float16 with several optimizers, each of which would update the loss scale"
        if feature is not None:
            raise ArgumentError(
                f"gradcoord's Accelerator does not support {feature}. It runs alone, under DDP or "
                "under FSDP2; for other layouts, use gradcoord.torch.Stepper"
            )


class _Optimizer(AcceleratedOptimizer):  # type: ignore[misc]
    update: Callable[[torch.optim.Optimizer, Callable[[], None]], bool] | None

    def __getstate__(self) -> _Theirs:
        return super().__getstate__() | {"update": None}  # A copy has parameters of its own.

    def step(self, closure: object = None) -> None:
        if closure is not None:
            raise ArgumentError("an optimizer's closure is not supported. Call backward() before")
        if self.update is None:
            super().step()
        elif self.gradient_state.sync_gradients:
            self._is_overflow = False  # What `step_was_skipped` reports. A scaler may set it too.
            if not self.update(self.optimizer, super().step):
                self._is_overflow = True
