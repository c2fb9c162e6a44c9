"""The layouts that `clip_grad_norm_` has declared, and how ranks agree on which one to use.

While the parameters stay the same a call is one step, on the last call's layout. A rank that cannot
take that step sends a NaN in a shard kept for the purpose. No rank then writes anything, and all go
on to compare what they hold. Everything kept here changes alike on all ranks.
"""

import collections
import functools
import math
import zlib
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

import gradcoord
from gradcoord.torch._internals.tensors import distribution, is_dtensor
from gradcoord.torch._placements import shard_of

# Parameters by their place in the caller's list.
Parameters = dict[int, Tensor]

_VETO = "veto"
_TAG = "clip_grad_norm_"
_LAYOUTS_KEPT = 16
_VALUES_A_ROUND = 4096


@functools.cache
def name_of(index: int) -> str:
    return f"parameters[{index}]"


class Facts(NamedTuple):
    """About one rank's gradients, or about all ranks'."""

    present: bool  # There is one.
    distributed: bool  # One is a DTensor.
    exact: bool  # The kernels can read them all.


class _Declared(NamedTuple):
    number: int
    description: list[object]
    layout: gradcoord.Layout


class Layouts:
    def __init__(self, job: gradcoord.Job, ranks: tuple[int, ...]) -> None:
        self.job = job
        self.epoch = job.epoch
        self._ranks = ranks
        self._declarations = 0
        self._kept: collections.deque[_Declared] = collections.deque(maxlen=_LAYOUTS_KEPT)
        self._last: _Declared | None = None
        self._steady = False

    def step_as_before(
        self,
        parameters: Parameters,
        buffers: dict[str, Tensor],
        limit: float | None,
        write: bool,
        ready: bool,
    ) -> gradcoord.StepResult | None:
        """Returns None on all ranks, with nothing written, if they must `agree` first."""
        if self._last is None or not self._steady:
            return None
        if not ready or _describe(parameters) != self._last.description:
            buffers = {_VETO: torch.full((1,), math.nan, dtype=torch.float32, device="cpu")}
        try:
            result = self._step(buffers, limit, write)
        except gradcoord.LayoutError:
            # The coordinator has dropped it for newer ones.
            self._kept.clear()
            return None
        # A veto looks like a gradient's own NaN, so that is measured again too.
        return result if result.finite else None

    def agree(self, parameters: Parameters, unsettled: list[int], facts: Facts) -> Facts:
        """Chooses or declares the layout, and checks that all will reduce the same gradients."""
        description = _describe(parameters)
        found = next((each for each in self._kept if each.description == description), None)
        reductions = {index: _digest(parameters[index]) for index in unsettled}
        row = [
            -1 if found is None else found.number,
            zlib.crc32(repr(reductions).encode()) + 1 if reductions else 0,
            *facts,
        ]
        rows = self.job.all_gather([float(value) for value in row], _TAG)
        numbers, digests, present, distributed, exact = zip(*rows, strict=True)
        before, self._steady = self._last, False
        self._last = found if found and len(set(numbers)) == 1 else self._declare(parameters)
        if len(set(digests)) > 1:
            self._refuse_reductions(parameters, reductions)
        # A step that is bound to be vetoed would only add a round.
        alternating = self._last is found and found is not before
        self._steady = all(exact) and all(distributed) and not any(digests) and not alternating
        return Facts(any(present), any(distributed), all(exact))

    def step(
        self, parameters: Parameters, buffers: dict[str, Tensor], limit: float | None, write: bool
    ) -> gradcoord.StepResult:
        """A step on the agreed layout."""
        try:
            return self._step(buffers, limit, write)
        except gradcoord.LayoutError:
            self._kept.clear()
        self._last = self._declare(parameters)
        return self._step(buffers, limit, write)

    def replicas(self) -> dict[str, int]:
        assert self._last is not None
        return {shard.name: shard.replicas for shard in self._last.layout.shards}

    def largest(self, values: Sequence[float], tag: str) -> list[float]:
        """The ranks' maximum of each value, however many there are."""
        starts = range(0, len(values), _VALUES_A_ROUND)
        parts = ([float(each) for each in values[i : i + _VALUES_A_ROUND]] for i in starts)
        return [value for part in parts for value in self.job.all_reduce(part, "max", tag)]

    def _step(
        self, buffers: dict[str, Tensor], limit: float | None, write: bool
    ) -> gradcoord.StepResult:
        assert self._last is not None
        if limit is None:
            return self._last.layout.measure(buffers)
        return self._last.layout.clip(buffers, limit, write=write)

    def _declare(self, parameters: Parameters) -> _Declared:
        size = len(self._ranks)
        try:
            shards = [shard_of(name_of(i), each, self._ranks) for i, each in parameters.items()]
        except Exception as error:
            self.job.refuse_layout(str(error))
        veto = gradcoord.Shard(_VETO, (size,), shard_rank=self.job.rank, shard_world=size)
        layout = self.job.declare([*shards, veto])
        self._declarations += 1
        self._kept.appendleft(_Declared(self._declarations, _describe(parameters), layout))
        return self._kept[0]

    def _refuse_reductions(self, parameters: Parameters, reductions: dict[int, int]) -> None:
        # Reducing is a collective on the engine, which would hang or mix up gradients.
        own = [reductions.get(index, 0) for index in parameters]
        highest = self.largest(own, _TAG)
        for (index, parameter), mine, other in zip(parameters.items(), own, highest, strict=True):
            if mine != other:
                gradient = parameter.grad
                held = gradient.placements if is_dtensor(gradient) else "missing"
                self.job.abort(
                    f"the gradient of {name_of(index)} is {held} on this rank, but on another it "
                    "has placements that need a reduction. Every rank must run its backward"
                )
        self.job.barrier(_TAG)


def _describe(parameters: Parameters) -> list[object]:
    """Everything on which the shards depend."""
    return [
        (index, distribution(each) if is_dtensor(each) else each.shape)
        for index, each in parameters.items()
    ]


def _digest(parameter: Tensor) -> int:
    gradient = parameter.grad
    assert is_dtensor(gradient)
    return zlib.crc32(repr(gradient.placements).encode()) + 1


_by_ranks: dict[tuple[int, ...], Layouts] = {}


def layouts_of(job: gradcoord.Job, ranks: tuple[int, ...]) -> Layouts:
    layouts = _by_ranks.get(ranks)
    if layouts is None or layouts.job is not job or layouts.epoch != job.epoch:
        layouts = _by_ranks[ranks] = Layouts(job, ranks)
    return layouts
