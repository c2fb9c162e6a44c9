"""How ranks agree on the layout of a `clip_grad_norm_` of DTensors.

While the parameters stay the same a call is one step, on the last call's layout. A rank that cannot
take that step vetoes it, and all go on to compare what they hold. All that `Layouts` keeps changes
alike on all ranks.
"""

import collections
import secrets
import zlib
from collections.abc import Sequence
from typing import NamedTuple

import torch

import gradcoord
from gradcoord import _arrays, _native
from gradcoord._rounds import Refusing
from gradcoord.torch._clip.gradients import Gradients
from gradcoord.torch._clip.scaling import settings_for
from gradcoord.torch._placements import shard_of
from gradcoord.torch._ranks import waits
from gradcoord.torch._scalars import Scalars

_TAG = "clip_grad_norm_"
_LAYOUTS_KEPT = 16
_VALUES_A_ROUND = 4096


class _Declared(NamedTuple):
    description: Sequence[object]
    layout: gradcoord.Layout


class Layouts:
    last: _Declared  # From the first `agree` on.

    def __init__(self, job: gradcoord.Job, ranks: tuple[int, ...]) -> None:
        self.job = job
        self.epoch = job.epoch
        self._ranks = ranks
        self._kept: collections.deque[_Declared] = collections.deque(maxlen=_LAYOUTS_KEPT)
        self._steady = False
        self._queued: tuple[gradcoord.Layout, waits.Queued] | None = None  # The last call's step.
        # Tells these ranks from any others, even of another process group. `agree` shares it.
        self.identity = secrets.randbits(48) + 1

    def step_as_before(self, gradients: Gradients) -> gradcoord.StepResult | None:
        """Returns None on all ranks, with nothing written, if they must `agree` first."""
        if not self._steady:
            return None
        vetoes = not self._is_as_before(gradients)
        if vetoes:
            self.last.layout.veto_next_step()
        try:
            result = self.last.layout.clip({}, gradients.limit) if vetoes else self._clip(gradients)
        except gradcoord.LayoutError:  # The coordinator has dropped it for newer ones.
            self._kept.clear()
            return None
        return None if result.vetoed_by else result

    def queue_as_before(self, gradients: Gradients) -> Scalars | None:
        """The same with no wait. Nobody hears of a veto in time, so all ranks must make it."""
        if not self._steady:
            return None
        layout, scalars = self.last.layout, Scalars(gradients.device)
        vetoes = not (self._is_as_before(gradients) and gradients.write)
        if vetoes:
            layout.veto_next_step()
        bound = None if vetoes else gradients.bound
        bound = bound or _arrays.bind({} if vetoes else gradients.buffers, _native.Use.write)
        given = settings_for(gradients.limit)
        step = self.job._round(layout._native.clip_async, bound, given, scalars.words)
        self._queued = layout, waits.Queued(self.job, step)
        if vetoes and len(layout._result(self.job._round(step.wait)).vetoed_by) == len(self._ranks):
            self._queued[1].close()
            self._queued, self._steady = None, False
            return None
        if vetoes:
            for each in gradients.locals:
                each.zero_()
        return scalars

    def take_queued(self) -> None:
        """Raises the error of the last call, if that did not wait."""
        queued, self._queued = self._queued, None
        if queued is None:
            return
        layout, step = queued
        try:
            vetoed_by = layout._result(self.job._round(step.wait)).vetoed_by
        except gradcoord.LayoutError:
            self._kept.clear()
            self._steady = False
            raise
        if vetoed_by:
            self._steady = False
            raise gradcoord.ArgumentError(
                "the last clip_grad_norm_ left zero gradients: it had wait=False, but its "
                "parameters or the form of their gradients had changed on some ranks and not on "
                "others. Make such a call with wait=True on all",
                vetoed_by,
            )

    def _is_as_before(self, gradients: Gradients) -> bool:
        is_ready = gradients.distributed and gradients.exact and not gradients.unsettled
        usual = self.last.description
        return is_ready and (gradients.description is usual or gradients.description == usual)

    def _clip(self, gradients: Gradients) -> gradcoord.StepResult:
        layout = self.last.layout
        if gradients.bound is None:
            return layout.clip(gradients.buffers, gradients.limit, write=gradients.write)
        given = settings_for(gradients.limit)
        result = layout._result(self.job._round(layout._native.clip, gradients.bound, given))
        if gradients.write and result.finite and result.factor != 1:
            torch.autograd.graph.increment_version(gradients.locals)
        return result

    def agree(self, gradients: Gradients) -> tuple[bool, bool, bool]:
        """Chooses or declares the layout, and checks that all will reduce the same gradients.

        Returns whether any rank has a gradient, whether any has a DTensor's, and whether the
        kernels can read those of all.
        """
        kept = [each.description for each in self._kept]
        place = kept.index(gradients.description) if gradients.description in kept else -1
        reductions = {name: _digest(gradients.placements(name)) for name in gradients.unsettled}
        row = [place, _digest(repr(reductions)) if reductions else 0]
        row += [len(gradients.locals), gradients.distributed, gradients.exact, self.identity]
        rows = self.job.all_gather(row, _TAG)
        places, digests, present, distributed, exact, identities = zip(*rows, strict=True)
        self.identity = int(identities[0])
        self._steady = alternating = False
        if place >= 0 and len(set(places)) == 1:
            alternating, self.last = self.last is not self._kept[place], self._kept[place]
        else:
            self._declare(gradients)
        if len(set(digests)) > 1:
            self._refuse_reductions(gradients, reductions)
        # A step that is bound to be vetoed would only add a round.
        self._steady = all(exact) and all(distributed) and not any(digests) and not alternating
        return any(present), any(distributed), all(exact)

    def step(self, gradients: Gradients) -> gradcoord.StepResult:
        """A step on the agreed layout."""
        try:
            return self._clip(gradients)
        except gradcoord.LayoutError:
            self._kept.clear()
        self._declare(gradients)
        return self._clip(gradients)

    def compare_copies(self, gradients: Gradients) -> None:
        """In place of `step`, where some rank must copy to the CPU all that the kernels read."""
        copied = [shard.name for shard in self.last.layout.shards if shard.replicas > 1]
        gradients.write = False
        with Refusing(self.job.abort):
            gradients.read(name for name in copied if name in gradients.local)
        self.step(gradients)

    def largest(self, values: Sequence[float], tag: str) -> list[float]:
        """The ranks' maximum of each value, however many there are."""
        parts = (values[i : i + _VALUES_A_ROUND] for i in range(0, len(values), _VALUES_A_ROUND))
        return [value for part in parts for value in self.job.all_reduce(part, "max", tag)]

    def _declare(self, gradients: Gradients) -> None:
        try:
            shards = [shard_of(name, p, self._ranks) for name, p in gradients.parameters.items()]
        except Exception as error:
            self.job.refuse_layout(str(error))
        self.last = _Declared(gradients.description, self.job.declare(shards))
        self._kept.appendleft(self.last)

    def _refuse_reductions(self, gradients: Gradients, reductions: dict[str, int]) -> None:
        # Reducing is a collective on the engine, which would hang or mix up gradients.
        highest = self.largest([reductions.get(name, 0) for name in gradients.parameters], _TAG)
        for name, other in zip(gradients.parameters, highest, strict=True):
            if reductions.get(name, 0) != other:
                self.job.abort(
                    f"the gradient of {name} is {gradients.placements(name)} on this rank, but on "
                    "another it has placements that need a reduction. Every rank must run its "
                    "backward"
                )
        self.job.barrier(_TAG)


def _digest(text: str) -> int:
    return zlib.crc32(text.encode()) + 1


_by_ranks: dict[tuple[int, ...], Layouts] = {}


def layouts_of(job: gradcoord.Job, ranks: tuple[int, ...]) -> Layouts:
    layouts = _by_ranks.get(ranks)
    if layouts is None or layouts.job is not job or layouts.epoch != job.epoch:
        layouts = _by_ranks[ranks] = Layouts(job, ranks)
    return layouts
