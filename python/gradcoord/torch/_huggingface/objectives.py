"""What is known beforehand of each trainer's loss. TRL is never imported here."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, Self, TypeAlias

import torch
import transformers
from torch import Tensor

from gradcoord import ArgumentError
from gradcoord.torch._huggingface.audit import REMEDY
from gradcoord.torch._huggingface.labels import Inputs, Labels, Weights
from gradcoord.torch._internals import trainers

_Theirs: TypeAlias = Any

_TOKEN_MEANS = ("bnpo", "cispo", "dapo", "vespo")
_ACCEPT = (
    "Run it in one process with no accumulation or, to accept a loss that depends on how the batch "
    "is divided, override the trainer's loss_weight(inputs)"
)


@contextlib.contextmanager
def replaced(owner: object, **values: object) -> Iterator[None]:
    """Sets attributes for the block. One that the block sets itself keeps its new value."""
    own = vars(owner)
    earlier = {name: own[name] for name in values if name in own}
    own.update(values)
    try:
        yield
    finally:
        for name in [name for name in values if own.get(name) is values[name]]:
            if name in earlier:
                own[name] = earlier[name]
            else:
                del own[name]


class Taken(NamedTuple):
    """A mean that is kept out of a trainer's sum, to be given a weight of its own."""

    stand_in: Tensor  # A leaf in its place, which shows what it would have been multiplied by.
    mean: Tensor


class Tap(float):
    """A coefficient that takes out the mean that it multiplies, and leaves a zero."""

    taken: list[Taken]

    def __new__(cls, value: float, taken: list[Taken]) -> Self:
        tap = super().__new__(cls, value)
        tap.taken = taken
        return tap

    @classmethod
    def __torch_function__(
        cls,
        function: Callable[..., object],
        _types: object,
        args: Sequence[_Theirs] = (),
        kwargs: dict[str, object] | None = None,
    ) -> object:
        plain: list[_Theirs] = [float(each) if isinstance(each, Tap) else each for each in args]
        if function.__name__.strip("_") in ("mul", "rmul") and isinstance(args[1], Tap):
            mean = args[0]
            if mean.dim() == 0 and mean.requires_grad:
                plain[0] = torch.zeros_like(mean, requires_grad=True)
                args[1].taken.append(Taken(plain[0], mean))
        return function(*plain, **kwargs or {})


class Objective:
    """The plain Trainer's, for one model. Other trainers' differ from it where they must."""

    follows_override = True  # Whether an overridden `loss_weight` is what the loss divides by.

    def __init__(self, trainer: _Theirs) -> None:
        self.trainer = trainer
        has_function = callable(trainer.compute_loss_func)
        self.is_stock = not has_function and _is_stock(trainer, "compute_loss")
        self.sees_windows = not _is_stock(trainer, "get_batch_samples")
        model = trainer.accelerator.unwrap_model(trainer.model, keep_torch_compile=False)
        self.labels = Labels(
            model, smoothed=not has_function and trainer.label_smoother is not None
        )

    def check(self) -> None:
        """Raises if no weight can make the step that of one process."""

    def check_count(self, window: list[_Theirs], count: _Theirs) -> None:
        """Raises if `get_batch_samples` has counted items that a microbatch's count leaves out."""
        if count is None or not self.sees_windows:
            return
        usual = trainers.count_items(self.trainer, window)
        if usual is None or float(usual) != float(count):
            raise ArgumentError(
                "get_batch_samples has its own count of a window, but a microbatch's is needed. "
                "Override the trainer's loss_weight(inputs) to return that, which the loss then "
                "gets as num_items_in_batch"
            )

    def prepare(self, batches: list[_Theirs]) -> list[_Theirs]:
        """A window's microbatches as the loss will get them."""
        return batches

    def forecast(self, inputs: Inputs) -> Weights:
        """What the loss should turn out to be divided by."""
        is_own = trainers.counts_items_its_own_way(self.trainer, transformers.Trainer)
        count = trainers.count_items(self.trainer, [inputs]) if is_own else None
        return self.labels.count(inputs) if count is None else count

    def is_certain(self, inputs: Inputs, *, is_models: bool) -> bool:
        """Whether the forecast holds for a term whose graph shows nothing.

        `is_models`: it is the loss that the model returned.
        """
        return is_models and self.labels.are_certain(inputs)

    def needs_count(self, inputs: Inputs, window_count: object) -> bool:
        """Whether the loss may expect a `num_items_in_batch`, in place of the Trainer's."""
        return window_count is not None or isinstance(inputs.get("labels"), Tensor)

    def running(
        self, inputs: Inputs, taken: list[Taken] | None
    ) -> contextlib.AbstractContextManager[object]:
        """Surrounds a microbatch. If the forecast has two terms, the second is to be `taken`."""
        return contextlib.nullcontext()


class _Unknown(Objective):
    def check(self) -> None:
        name = _trl_classes(self.trainer)[0]
        raise ArgumentError(f"gradcoord does not know how TRL's {name} scales its loss. {REMEDY}")


class _Sft(Objective):
    def __init__(self, trainer: _Theirs) -> None:
        super().__init__(trainer)
        self.labels.shifts = True

    def is_certain(self, inputs: Inputs, *, is_models: bool) -> bool:
        return self.is_stock

    def needs_count(self, inputs: Inputs, window_count: object) -> bool:
        return not self.is_stock  # Given none, it counts the tokens that it has really scored.


class _Dpo(Objective):
    def check(self) -> None:
        trainer, args = self.trainer, self.trainer.args
        if args.world_size == 1 and args.gradient_accumulation_steps == 1:
            return
        for name in {"aot", "aot_unpaired"} & set(trainer.loss_types):
            raise ArgumentError(f'loss_type "{name}" sorts the pairs of a microbatch. {_ACCEPT}')
        if trainer.use_weighting and "sft" in trainer.loss_types:
            raise ArgumentError(
                f'use_weighting with loss_type "sft" multiplies two means of a batch. {_ACCEPT}'
            )

    def forecast(self, inputs: Inputs) -> Weights:
        pairs, types = len(inputs["completion_mask"]) // 2, set(self.trainer.loss_types)
        if "sft" not in types or self.trainer.use_weighting:
            return pairs
        tokens = inputs["completion_mask"][:pairs, 1:].sum()
        return tokens if types == {"sft"} else {"pairs": pairs, "tokens": tokens}

    def is_certain(self, inputs: Inputs, *, is_models: bool) -> bool:
        return self.is_stock and _is_stock(self.trainer, "_compute_loss")

    def running(
        self, inputs: Inputs, taken: list[Taken] | None
    ) -> contextlib.AbstractContextManager[object]:
        if taken is None:
            return contextlib.nullcontext()
        pairs = zip(self.trainer.loss_types, self.trainer.loss_weights, strict=True)
        weights = [Tap(weight, taken) if name == "sft" else weight for name, weight in pairs]
        return replaced(self.trainer, loss_weights=weights)


class _Generating(Objective):
    """Its batches are prompts, which `_prepare_inputs` turns into scored completions."""

    def prepare(self, batches: list[_Theirs]) -> list[_Theirs]:
        # The weights do not change inside a window, so all its completions can be made first.
        trainer = self.trainer
        trainer.model_wrapped.train()
        if callable(getattr(trainer.optimizer, "train", None)):
            trainer.optimizer.train()
        return trainers.generate_ahead(trainer, batches)

    def forecast(self, inputs: Inputs) -> Weights:
        return len(inputs["completion_mask"])

    @contextlib.contextmanager
    def running(self, inputs: Inputs, taken: list[Taken] | None) -> Iterator[None]:
        trainer = self.trainer
        with replaced(trainer, _prepare_inputs=lambda _: inputs):
            yield
        if not trainer.accelerator.sync_gradients:  # It has taken the microbatch for a whole step.
            trainers.resume_step_time(trainer)


class _Grpo(_Generating):
    def __init__(self, trainer: _Theirs) -> None:
        super().__init__(trainer)
        self.follows_override = not _is_stock(trainer, "_compute_loss")

    def check(self) -> None:
        args = self.trainer.args
        if args.top_entropy_quantile < 1 and args.gradient_accumulation_steps > 1:
            raise ArgumentError(
                "top_entropy_quantile takes a quantile of each microbatch. Set "
                "gradient_accumulation_steps=1 or, to accept a loss that depends on how the batch "
                "is divided, override the trainer's loss_weight(inputs)"
            )

    def forecast(self, inputs: Inputs) -> Weights:
        trainer, rows = self.trainer, len(inputs["completion_mask"])
        if trainer.loss_type in _TOKEN_MEANS:
            return _completion_tokens(inputs)
        if trainer.loss_type == "dr_grpo":
            rows *= trainer.max_completion_length
        if trainers.has_entropy_bonus(trainer):
            return {"sequences": rows, "tokens": _completion_tokens(inputs)}
        return rows

    @contextlib.contextmanager
    def running(self, inputs: Inputs, taken: list[Taken] | None) -> Iterator[None]:
        # DAPO divides by the generation batch's tokens, scaled down to one rank and one window.
        trainer = self.trainer
        count = _completion_tokens(inputs).clamp(min=1) * trainer.accelerator.num_processes
        taps = {} if taken is None else {"entropy_coef": Tap(trainer.entropy_coef, taken)}
        with (
            super().running({**inputs, "num_items_in_batch": count}, taken),
            replaced(trainer.args, steps_per_generation=1),
            replaced(trainer, **taps),
        ):
            yield


class _UnknownGenerating(_Unknown, _Generating):
    pass


_TRL = {
    "SFTTrainer": _Sft,
    "DPOTrainer": _Dpo,
    "GRPOTrainer": _Grpo,
    "RLOOTrainer": _Generating,
    "RewardTrainer": Objective,
}


def objective_of(trainer: _Theirs) -> Objective:
    names = _trl_classes(trainer)
    if not names:
        return Objective(trainer)
    unknown = _UnknownGenerating if trainers.generates(trainer) else _Unknown
    return next((_TRL[name] for name in names if name in _TRL), unknown)(trainer)


def _trl_classes(trainer: object) -> list[str]:
    return [each.__name__ for each in type(trainer).__mro__ if each.__module__.startswith("trl.")]


def _is_stock(trainer: object, method: str) -> bool:
    owner = next(each for each in type(trainer).__mro__ if method in vars(each))
    return owner.__module__.startswith(("transformers.", "trl.trainer."))


def _completion_tokens(inputs: Inputs) -> Tensor:
    mask: Tensor = inputs["completion_mask"]
    return (mask * inputs["tool_mask"] if "tool_mask" in inputs else mask).sum()
