"""The private names of transformers' and TRL's trainers. Neither library is imported here."""

import time
from collections.abc import Callable
from typing import Any, TypeAlias

from torch import Tensor

from gradcoord import ArgumentError

_Trainer: TypeAlias = Any
_GENERATING = "_step _current_train_step_time"


def _require(trainer: _Trainer, names: str) -> None:
    for name in names.split():
        if not hasattr(trainer, name):
            raise ArgumentError(
                f"{type(trainer).__name__} has no {name}, which gradcoord relies on. It is tested "
                "with transformers 5.17 to 5.27, and TRL 1.21"
            )


def count_items(trainer: _Trainer, batches: list[Any]) -> Tensor | None:
    """What the trainer would pass to the loss as `num_items_in_batch`."""
    _require(trainer, "_get_num_items_in_batch")
    count: Tensor | None = trainer._get_num_items_in_batch(batches, trainer.args.device)
    return count


def counts_items_its_own_way(trainer: _Trainer, base: _Trainer) -> bool:
    _require(trainer, "_get_num_items_in_batch")
    return type(trainer)._get_num_items_in_batch is not base._get_num_items_in_batch


def generates(trainer: _Trainer) -> bool:
    """Whether its batches are prompts, as GRPO's are."""
    return all(hasattr(trainer, name) for name in _GENERATING.split())


def generate_ahead(trainer: _Trainer, batches: list[Any]) -> list[Any]:
    """The scored completions that the trainer would make for each of a window's microbatches."""
    _require(trainer, f"{_GENERATING} _prepare_inputs")
    start, prepared = time.perf_counter(), []
    for batch in batches:
        prepared.append(trainer._prepare_inputs(batch))
        trainer._step += 1
    trainer._step -= len(batches)
    trainer._current_train_step_time += time.perf_counter() - start
    return prepared


def resume_step_time(trainer: _Trainer) -> None:
    """Takes back the time that the trainer has just logged as a whole step's."""
    _require(trainer, "_metrics")
    if times := trainer._metrics["train"]["step_time"]:
        trainer._current_train_step_time = times.pop()


def has_entropy_bonus(trainer: _Trainer) -> bool:
    _require(trainer, "_entropy_bonus_enabled")
    return bool(trainer._entropy_bonus_enabled)


class Dealing:
    """Stands in for the method that deals a window's rows, and keeps the last deal."""

    def __init__(self, assign: Callable[..., list[list[list[int]]]]) -> None:
        self._assign = assign

    def __call__(self, rows: list[int], lengths: list[int]) -> list[list[list[int]]]:
        self.rows, self.by_rank = rows, self._assign(rows, lengths)
        return self.by_rank


def dealing_of(sampler: _Trainer) -> Dealing:
    """Of a `batch_rebalance` sampler. It sees the deals after the first call."""
    if not hasattr(sampler, "_assign"):
        raise ArgumentError(
            "gradcoord cannot tell which rows this release of transformers repeats with "
            '"batch_rebalance". Set dataloader_drop_last=True'
        )
    if not isinstance(sampler._assign, Dealing):
        sampler._assign = Dealing(sampler._assign)
    dealing: Dealing = sampler._assign
    return dealing
