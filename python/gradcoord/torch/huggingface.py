"""Hugging Face's and TRL's trainers, with the loss, norm and clipping of the whole global batch.

    from gradcoord.torch.huggingface import Trainer

`Seq2SeqTrainer` is here too and, if TRL is installed, `SFTTrainer`, `DPOTrainer` and `GRPOTrainer`.
Each is the library's class with `TrainerMixin`, which describes them all.
"""

from __future__ import annotations

import functools
import importlib
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal, TypeAlias

import torch
from torch import Tensor, nn

from gradcoord import ArgumentError, Job, SkipSpikes, StepResult
from gradcoord.torch._ranks.guards import checked_group
from gradcoord.torch._stepper.gradients import failing_together
from gradcoord.torch._stepper.parameters import PatternList
from gradcoord.torch._stepper.stepper import Stepper

try:
    import transformers

    from gradcoord.torch._huggingface.checks import check_hooks, check_setup
    from gradcoord.torch._huggingface.labels import Weights
    from gradcoord.torch._huggingface.objectives import objective_of, replaced
    from gradcoord.torch._huggingface.rebalance import watch_padding
    from gradcoord.torch._huggingface.run import Run, summed
    from gradcoord.torch._trainers.repeats import drop_repeats
except ImportError as error:
    raise ImportError(
        "gradcoord.torch.huggingface needs transformers 5 and accelerate "
        f"(pip install --upgrade transformers accelerate): {error}",
        name=error.name,
    ) from error

__all__ = ["Seq2SeqTrainer", "Trainer", "TrainerMixin"]

_Theirs: TypeAlias = Any  # What is only passed to or from the Trainer class that is mixed in.

_TRL_TRAINERS = ("SFTTrainer", "DPOTrainer", "GRPOTrainer")
_STATE = "gradcoord"  # Its key among the callbacks' states in trainer_state.json.

if TYPE_CHECKING:
    _Base = transformers.Trainer
else:
    _Base = object


class TrainerMixin(_Base):
    """Makes each step the one that a single process would take on the whole batch.

        class Mine(TrainerMixin, SomeTrainer):
            pass

    The logged `loss` and `grad_norm` are those of all ranks' microbatches together. Rows that
    accelerate or `batch_rebalance` repeats to fill an epoch's last batch are left out, so that
    there the ranks' batches may differ in size: `self.accelerator.gather` allows for that, and a
    loss that gathers rows by other means needs `dataloader_drop_last=True`. Evaluation is the
    Trainer's own.

    The model, `compute_loss_func`, `compute_loss` or `training_step` gives a mean over one
    microbatch, or a sum over `num_items_in_batch`, which is that microbatch's own count.
    `loss_weight` says how its denominator is found. While `training_step` runs,
    `gradient_accumulation_steps` reads 1 and `average_tokens_across_devices` false. Do not multiply
    the loss by the number of processes, and call `self.accelerator.backward` exactly once.

    A `max_grad_norm` of 0, None or infinity measures the norm and clips nothing. A step that is not
    finite is skipped on all ranks, with a warning that names a parameter and the ranks; under
    `fp16` the GradScaler skips it. An exception on one rank is an `ArgumentError` on all, which
    names that one. After `train` the wrapped model averages again.

    It runs alone, under DDP and under FSDP2, whether accelerate shards the model or
    `from_pretrained(distributed_config=...)` does. On CPUs the Trainer is distributed only with
    `use_cpu=True`. These are refused with an `ArgumentError` when the trainer is made:

    - DeepSpeed, Megatron-LM, XLA, SageMaker's model parallelism, FSDP1 and `DataParallel`;
    - tensor, context, sequence, pipeline or expert parallelism, as these libraries set it up;
    - trainable parameters that were added to a model that was sharded as it loaded;
    - LOMO and the layer-wise optimizers, which update during backward;
    - unless `loss_weight` is overridden, TRL's losses that are no sum over a batch's parts: DPO's
      "aot" and "aot_unpaired", its "sft" with `use_weighting`, and GRPO's `top_entropy_quantile`
      with accumulation; and TRL's trainers other than SFT, DPO, GRPO, RLOO and Reward.

    Args:
        max_norm: Takes the place of `max_grad_norm`. As for `Stepper`, it may be limits by group.
        norms: Groups of parameters, as for `Stepper`. Each is logged as `grad_norm/NAME`.
        skip: Skips spikes, as for `Stepper`. Its history is saved in the Trainer's checkpoints.
        distinct: Patterns of parameters that are different on each rank, as for `Stepper`.
        edited: Patterns of parameters whose `.grad` is changed before the step, likewise.
        job: The ranks that train the model. By default, `default_job()`.

    Other arguments are the Trainer's.

    Attributes:
        step_result: The last step's `StepResult`, or None before it and inside a window.
    """

    def __init_subclass__(cls, **kwargs: _Theirs) -> None:
        super().__init_subclass__(**kwargs)
        if transformers.Trainer in cls.__mro__[: cls.__mro__.index(TrainerMixin)]:
            raise TypeError(f"TrainerMixin must come before the Trainer in {cls.__name__}'s bases")

    def __init__(
        self,
        *args: _Theirs,
        max_norm: float | Mapping[str, float | None] | None = None,
        norms: Mapping[str, str | Sequence[str]] | Literal["parameters"] | None = None,
        skip: SkipSpikes | None = None,
        distinct: PatternList = (),
        edited: Sequence[str] = (),
        job: Job | None = None,
        **kwargs: _Theirs,
    ) -> None:
        check_hooks(type(self))
        self.step_result: StepResult | None = None
        self.__run: Run | None = None
        super().__init__(*args, **kwargs)
        self.__is_declared = type(self).loss_weight is not TrainerMixin.loss_weight
        check_setup(self, self.model)
        if not self.__is_declared:
            objective_of(self).check()
        if self.args.max_grad_norm is None:
            self.args.max_grad_norm = 0.0  # The Trainer compares it with 0.
        self.__max_norm, self.__job, self.__skip = max_norm, job, skip
        self.__options: dict[str, Any] = {"norms": norms, "distinct": distinct, "edited": edited}
        self.__loader: object = None
        self.__filters_loss = False
        # Set on the instance, so that they also surround a subclass's own methods.
        vars(self).update(
            get_batch_samples=functools.partial(self.__read, self.get_batch_samples),
            training_step=functools.partial(self.__step, self.training_step),
            compute_loss=functools.partial(self.__compute_loss, self.compute_loss),
        )
        if type(self).floating_point_ops is transformers.Trainer.floating_point_ops:
            vars(self)["floating_point_ops"] = functools.partial(
                self.__ops, self.floating_point_ops
            )

    def loss_weight(self, inputs: Mapping[str, Any]) -> Weights:
        """What a microbatch's loss is divided by. Override it where an error asks you to.

        By default this is only a forecast, from the labels or the rows. The weight that is used is
        read from the loss's autograd graph: the targets of a cross-entropy or the total of their
        class weights, the items of a `mean`, or the count that divides a sum. These are errors:

        - a sum that is not divided, or is divided by a constant or by a count of the whole window;
        - a loss that is not a sum of means, such as the root of a mean;
        - means whose denominators do not keep one proportion, such as tokens and rows. Question
          answering, BERT's pretraining, DPO's "sft" term and GRPO's entropy bonus are known, and
          each of their means gets its own weight;
        - a loss inside a compiled graph or a fused kernel, unless it is divided by
          `num_items_in_batch` outside, or is one of transformers' own losses on labels.

        A router's loss is a statistic of one microbatch, and gets that microbatch's weight. So does
        a penalty on the parameters. A loss that compares rows, as a contrastive one does, sees only
        its own microbatch, and nothing can notice that. A tensor that divides a sum is otherwise
        taken as the microbatch's count, and a Python number that multiplies a mean as meant.

        An override returns a number or a tensor, which is taken as given. For several means it
        returns a dictionary, and `compute_loss` returns the means under the same names. That is
        not needed if they are all plain cross-entropies, added in the dictionary's order.

        In GRPO, `inputs` holds the completions. While TRL's `_compute_loss` makes the loss, its
        denominators are known, and an override only accepts what would otherwise be refused.
        """
        return (objective_of(self) if self.__run is None else self.__run.objective).forecast(inputs)

    def train(self, *args: _Theirs, **kwargs: _Theirs) -> _Theirs:
        """As the Trainer's. The layout is derived and checked anew for each call."""
        self.step_result = None
        try:
            return super().train(*args, **kwargs)
        finally:
            run, self.__run, self.__loader = self.__run, None, None
            if run is not None:
                run.stepper.close()

    def log(self, logs: dict[str, float], *args: _Theirs, **kwargs: _Theirs) -> None:
        """As the Trainer's, with each of `norms` beside `grad_norm`."""
        if "grad_norm" in logs and self.step_result is not None:
            logs.update({f"grad_norm/{name}": n for name, n in self.step_result.norms.items()})
        super().log(logs, *args, **kwargs)

    def _run_epoch(self, *args: _Theirs, **kwargs: _Theirs) -> None:
        self.__loader = kwargs["train_dataloader"]
        drop_repeats(self.__loader)
        watch_padding(self.__loader)
        # The Trainer's filter waits for the device after each microbatch. `__step` needs no wait.
        self.__filters_loss = self.args.logging_nan_inf_filter
        with replaced(self.args, logging_nan_inf_filter=False):
            super()._run_epoch(*args, **kwargs)  # type: ignore[no-untyped-call]

    def _save_checkpoint(self, *args: _Theirs, **kwargs: _Theirs) -> None:
        if self.__run is not None and self.__skip is not None:
            states: _Theirs = self.state.stateful_callbacks
            states[_STATE] = self.__run.stepper.state_dict()
        filters = self.args.logging_nan_inf_filter or self.__filters_loss
        with replaced(self.args, logging_nan_inf_filter=filters):  # It saves the arguments.
            super()._save_checkpoint(*args, **kwargs)

    def _clip_grad_norm(self, model: nn.Module) -> float:
        return self._get_grad_norm(model)

    def _get_grad_norm(self, model: nn.Module, grad_norm: object = None) -> float:
        if self.step_result is None:
            raise ArgumentError(
                "the step did not pass through gradcoord, because the trainer's `training_step` "
                "attribute was replaced. Override it in a subclass instead"
            )
        return self.step_result.norm

    def __run_of(self, model: nn.Module) -> Run:
        if self.__run is not None and self.__run.model is model:
            return self.__run
        job = checked_group(self.__job)
        with failing_together(job):
            check_setup(self, self.model)  # `model_init` may have made another.
            if job.world_size != self.args.world_size:
                raise ArgumentError(
                    f"the job has {job.world_size} ranks, but the Trainer runs on "
                    f"{self.args.world_size}. On CPUs, it is distributed only with use_cpu=True"
                )
        scaler = self.accelerator.scaler
        stepper = Stepper(
            model,
            self.__limit(),
            skip=self.__skip,
            loss_scale=1.0 if scaler is None else scaler,
            optimizer=None if scaler is None else self.optimizer,
            group=job,
            **self.__options,
        )
        self.__run = Run(self, model, stepper, is_declared=self.__is_declared)
        states: _Theirs = self.state.stateful_callbacks
        if self.__skip is not None and _STATE in (states or ()):
            stepper.load_state_dict(states[_STATE])
        return self.__run

    def __limit(self) -> float | Mapping[str, float | None] | None:
        limit = self.args.max_grad_norm if self.__max_norm is None else self.__max_norm
        return (
            limit if isinstance(limit, Mapping) or not (limit <= 0 or limit == math.inf) else None
        )

    def __read(
        self,
        method: Callable[..., _Theirs],
        epoch_iterator: Iterator[_Theirs],
        *args: _Theirs,
        **kwargs: _Theirs,
    ) -> _Theirs:
        run = self.__run_of(self.model_wrapped)
        return run.read(self.__loader, epoch_iterator, lambda real: method(real, *args, **kwargs))

    def __compute_loss(
        self, method: Callable[..., _Theirs], *args: _Theirs, **kwargs: _Theirs
    ) -> _Theirs:
        return summed(method(*args, **kwargs), self.__run)

    def __ops(self, method: Callable[..., int], inputs: _Theirs) -> int:
        with replaced(self.model, **({} if self.__run is None else self.__run.constant_methods)):
            return method(inputs)

    def __step(
        self,
        method: Callable[..., object],
        model: nn.Module,
        inputs: _Theirs,
        num_items_in_batch: object = None,
    ) -> Tensor:
        """Returns what the Trainer adds up and logs: the window's loss, at its last microbatch."""
        run, loss = self.__run_of(model), 0.0
        self.step_result = None
        run.run_microbatch(method, inputs, num_items_in_batch)
        if self.accelerator.sync_gradients:
            run.stepper.max_norm = self.__limit()
            self.step_result = run.finish()
            loss = self.step_result.loss
        if self.__filters_loss and not math.isfinite(loss):  # As the Trainer: the mean so far.
            return self._tr_loss / (1 + self.state.global_step - self._globalstep_last_logged)
        return torch.full((), loss, device=self.args.device)


class Trainer(TrainerMixin, transformers.Trainer):
    """`transformers.Trainer` with `TrainerMixin`."""


class Seq2SeqTrainer(TrainerMixin, transformers.Seq2SeqTrainer):
    """`transformers.Seq2SeqTrainer` with `TrainerMixin`."""


def __getattr__(name: str) -> type:
    """TRL is slow to import, and need not be installed."""
    if name not in _TRL_TRAINERS:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    base = getattr(importlib.import_module("trl"), name)
    members = {"__module__": __name__, "__doc__": f"`trl.{name}` with `TrainerMixin`."}
    made = globals()[name] = type(name, (TrainerMixin, base), members)
    return made
