"""What a rank brings to a `clip_grad_norm_` of DTensors, and how ranks agree on its layout.

While the parameters stay the same a call is one step, on the last call's layout. A rank that cannot
take that step vetoes it, and all go on to compare what they hold. All that `Layouts` keeps changes
alike on all ranks.
"""

import collections
import secrets
import zlib
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

import gradcoord
from gradcoord import _arrays, _native
from gradcoord._rounds import Refusing
from gradcoord.torch._clip.scaling import Request, copy_to_cpu, is_readable, readable, refuse_freed
from gradcoord.torch._clip.surveys import Survey
from gradcoord.torch._internals.tensors import is_dtensor, local_tensor, settled_locals
from gradcoord.torch._placements import is_unsettled, shard_of

_TAG = "clip_grad_norm_"
_LAYOUTS_KEPT = 16
_VALUES_A_ROUND = 4096


class Gradients:
    """This rank's gradients in one call, and the buffers through which the kernels read them."""

    def __init__(
        self, parameters: dict[str, Tensor], survey: Survey, request: Request, may_write: bool
    ) -> None:
        self.parameters = parameters
        self.description = survey.description
        self.limit = request.limit
        self.unsettled: list[str] = []
        self.buffers: dict[str, Tensor] = {}
        whole = {name: grad for name, each in parameters.items() if (grad := each.grad) is not None}
        self.wholes = list(whole.values())
        self.distributed = any(map(is_dtensor, self.wholes))
        # One of each type and device, if all are their own buffers.
        samples = self._take_as_they_are(list(whole)) if len(whole) > 0 else None
        if samples is None:
            self.unsettled = [name for name in whole if is_unsettled(name, parameters[name])]
            self.local = {name: local_tensor(each) for name, each in whole.items()}
            if not _arrays.all_fit(list(self.local.values())):
                for name, local in self.local.items():
                    refuse_freed(name, local)
        self.dtypes = {each.dtype for each in samples or (self.local or parameters).values()}
        self.device = local_tensor(next(iter((self.local or parameters).values()))).device
        # Whether the kernels can read them all.
        self.exact = all(map(is_readable, samples or self.local.values()))
        self.write = may_write and request.lets_kernels_write(self.dtypes)
        if self.exact and samples:
            self.buffers = self.local
        elif self.exact and not self.unsettled:
            self.read(self.local)

    def _take_as_they_are(self, names: list[str]) -> list[Tensor] | None:
        """The usual case, in a fraction of the time."""
        local = settled_locals(map(self.parameters.__getitem__, names), self.wholes)
        bound = None if local is None else _native.torch_gradients(names, local, False)
        # Copies are compared by their bits, which a negated view does not show.
        if local is None or bound is None or bound.overlap() or any(map(Tensor.is_neg, local)):
            return None
        self.local = dict(zip(names, local, strict=True))
        return [local[place] for place in bound.samples()]

    def read(self, names: Iterable[str]) -> None:
        """Makes the buffers of these gradients, in place of any others."""
        self.buffers = {}
        addresses = set()
        for name in names:
            local = self.local[name]
            dense = local if local.layout is torch.strided else local.to_dense()
            values = dense if self.exact or is_readable(dense) else copy_to_cpu(dense)
            # Copies are compared by position in memory, so all ranks need one order.
            buffer = readable(values).contiguous()
            address = buffer.data_ptr()
            if address in addresses and buffer.numel() > 0:  # Two parameters share a gradient.
                buffer = buffer.clone()
            addresses.add(address)
            self.write &= buffer is local or (
                dense is local and buffer.data_ptr() == local.data_ptr()
            )
            self.buffers[name] = buffer

    def placements(self, name: str) -> str:
        gradient = self.parameters[name].grad
        return str(gradient.placements) if is_dtensor(gradient) else "missing"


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
        # Tells these ranks from any others, even of another process group. `agree` shares it.
        self.identity = secrets.randbits(48) + 1

    def step_as_before(self, gradients: Gradients) -> gradcoord.StepResult | None:
        """Returns None on all ranks, with nothing written, if they must `agree` first."""
        if not self._steady:
            return None
        is_ready = gradients.distributed and gradients.exact and not gradients.unsettled
        vetoes = not is_ready or gradients.description != self.last.description
        if vetoes:
            self.last.layout.veto_next_step()
        try:
            buffers = {} if vetoes else gradients.buffers
            result = self.last.layout.clip(buffers, gradients.limit, write=gradients.write)
        except gradcoord.LayoutError:  # The coordinator has dropped it for newer ones.
            self._kept.clear()
            return None
        return None if result.vetoed_by else result

    def agree(self, gradients: Gradients) -> tuple[bool, bool, bool]:
        """Chooses or declares the layout, and checks that all will reduce the same gradients.

        Returns whether any rank has a gradient, whether any has a DTensor's, and whether the
        kernels can read those of all.
        """
        kept = [each.description for each in self._kept]
        place = kept.index(gradients.description) if gradients.description in kept else -1
        reductions = {name: _digest(gradients.placements(name)) for name in gradients.unsettled}
        row = [place, _digest(repr(reductions)) if reductions else 0]
        row += [len(gradients.local), gradients.distributed, gradients.exact, self.identity]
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
            return self.last.layout.clip(gradients.buffers, gradients.limit, write=gradients.write)
        except gradcoord.LayoutError:
            self._kept.clear()
        self._declare(gradients)
        return self.last.layout.clip(gradients.buffers, gradients.limit, write=gradients.write)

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
