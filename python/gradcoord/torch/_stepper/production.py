"""What backward produces in a window, for the balance check and to know what it did not use."""

from __future__ import annotations

import contextlib
import math
import threading
from collections.abc import Container, Iterable

import torch
from torch import Tensor
from torch.utils.dlpack import to_dlpack  # type: ignore[attr-defined]

from gradcoord import ArgumentError, Balance, Layout, _native
from gradcoord._settings import ReplicaCheck
from gradcoord.torch._internals.autograd import current_backward
from gradcoord.torch._internals.fsdp import Sharding
from gradcoord.torch._internals.tensors import is_dtensor, local_tensor, stored_values
from gradcoord.torch._placements import row_major
from gradcoord.torch._stepper.clearing import Leftovers
from gradcoord.torch._stepper.engines.engine import Engine
from gradcoord.torch._stepper.held import gradient_dtype
from gradcoord.torch._stepper.hooks import Hooks
from gradcoord.torch._stepper.layout import Partition

# A parameter's name, and whether the tensor is the whole that FSDP gathers.
_Key = tuple[str, bool]


def is_scanned(tensor: Tensor) -> bool:
    """For the origin of a NaN, which the balance looks for in whatever it is given on a CPU."""
    return tensor.is_cpu


class _Source:
    __slots__ = ("is_plain", "name", "parameter", "partition", "sharding", "share")

    def __init__(self, partition: Partition, parameter: Tensor, sharding: Sharding | None) -> None:
        self.partition, self.parameter, self.sharding = partition, parameter, sharding
        self.name, self.share = partition.name, 1 / partition.loose
        # Its gradient is the partition's elements, in their order.
        self.is_plain = sharding is None and partition.order is None and not parameter.is_complex()


class Production:
    """Counts from `begin` to `end`. What the gradients hold at `begin` counts as produced."""

    def __init__(
        self,
        layout: Layout,
        partitions: list[Partition],
        engine: Engine,
        leftovers: Leftovers,
        check: ReplicaCheck,
        period: int | None,
        *,
        has_schedule: bool,
    ) -> None:
        self._partitions, self._engine, self._leftovers = partitions, engine, leftovers
        shardings, sent_as = engine.fsdp.shardings(), engine.sent_as()
        paths = [
            _path(p, shardings.get(p.parameter), sent_as.get(p.parameter, ())) for p in partitions
        ]
        self._balance = Balance(layout._native, check, period, paths)._native
        self._hooks: Hooks[_Key] = Hooks(self._on_gradient, captured=has_schedule)
        self._lock = threading.RLock()  # Each device has an autograd thread of its own.
        self._due: set[str] = set()
        self.has_begun = False
        self.used: set[str] = set()  # Partitions, since the last `end`.
        self.by_hand: set[str] = set()  # Those that had a gradient at `begin`, from no backward.
        self.backwards: set[int] = set()  # That have added to a gradient since `begin`.
        self.attach()
        engine.fsdp.on_gather(self._on_gather)

    def attach(self) -> None:
        """To the partitions' parameters, also after some were replaced."""
        shardings = self._engine.fsdp.shardings()
        self._sources = {
            end.name: _Source(partition, end.parameter, shardings.get(end.parameter))
            for partition in self._partitions
            for end in partition.ends
        }
        self._names = {source.parameter: name for name, source in self._sources.items()}
        for parameter, name in self._names.items():
            self._hooks.add((name, False), parameter)
        self._on_gather(self._engine.fsdp.gathered())

    def renew_hooks(self) -> None:
        self._hooks.renew()

    def detach(self) -> None:
        self._names = {}
        self._hooks.remove()

    def begin(self) -> None:
        with self._lock:
            if self.has_begun:
                return
            self._leftovers.before_counting()
            summed_over = self._engine.begin()
            self._due = set(self._balance.due())
            if self._engine.fsdp.has_partial_sums:
                self.skip()
            names = self._names
            held = [((n, False), g) for p, n in names.items() if (g := p.grad) is not None]
            held += [((names[p], True), g) for p, g in self._engine.fsdp.unsummed() if p in names]
            present = set()
            for key, gradient in held:
                source = self._sources[key[0]]
                present.add(source.partition.name)
                self._add(key, gradient, summed_over.get(source.parameter, 1))
            self.used &= present  # The rest was cleared.
            self.by_hand = present - self.used
            self.has_begun = True

    def own_backward(self, filled: Container[str]) -> contextlib.AbstractContextManager[None]:
        """Surrounds the Stepper's, after `begin`. Hooks hold up a GPU, and most have nothing to do.

        Of the partitions that are not due, only those that an engine has `filled` need be `used`.
        """
        due, used, sources = self._due, self.used, self._sources

        def is_idle(key: _Key, leaf: Tensor) -> bool:
            name = sources[key[0]].name
            return not (is_scanned(leaf) or name in due or (name in filled and name not in used))

        return self._hooks.muted(is_idle)

    def skip(self) -> bool:
        """This window's gradients cannot all be accounted for. Returns False, for `_add`."""
        self._balance.skip()
        return False

    def end(self) -> None:
        self.has_begun = False
        self.used.clear()
        self.backwards.clear()
        self._balance.clear()
        self._engine.end()

    def _on_gather(self, pairs: Iterable[tuple[Tensor, Tensor]]) -> None:
        for parameter, whole in pairs:
            if (name := self._names.get(parameter)) is not None:
                self._hooks.add((name, True), whole)

    def _on_gradient(self, key: _Key, gradient: Tensor) -> None:
        source = self._sources[key[0]]
        if not self.has_begun:  # The caller's own backward is about to add to a gradient.
            with self._lock:
                parameter = source.parameter
                self._leftovers.before_backward(parameter, self._engine.summed_with(parameter))
                self._engine.before_own_backward()
                # No sooner, since a zero_grad() may come between record() and the backward.
                if self._leftovers.in_window:
                    self.begin()
        name, is_strided = source.name, gradient.layout is torch.strided
        # DDP is given empty sparse gradients for what was not used.
        if is_strided or not gradient.is_sparse or stored_values(gradient).numel() > 0:
            self.used.add(name)
        if not self.has_begun:
            return
        self.backwards.add(current_backward())
        # The usual gradient needs nothing done to it. On small layers the rest would show.
        is_plain = source.is_plain and is_strided and type(gradient) is Tensor
        if is_plain and gradient.is_contiguous() and not gradient.is_neg():
            try:
                if name in self._due or is_scanned(gradient):
                    self._balance.add(name, to_dlpack(gradient), 0, source.share)
                return
            except (ArgumentError, BufferError, RuntimeError):
                pass
        if not self._add(key, gradient):
            self._scan(name, gradient)

    def _scan(self, name: str, gradient: Tensor) -> None:
        values = local_tensor(gradient)
        if not is_scanned(values):
            return
        with contextlib.suppress(ArgumentError, RuntimeError):
            values = values if values.layout is torch.strided else stored_values(values)
            if values.dim() == 2 and not values.is_contiguous():  # As a Linear's weight's is.
                values = values.t()
            self._balance.add(name, to_dlpack(row_major(values, None)), 0, 1.0)

    def _add(self, key: _Key, gradient: Tensor, copies: int = 1) -> bool:
        """`copies` ranks hold this same gradient, besides those that its placements show.

        Returns True if the balance has taken it.
        """
        name, is_whole = key
        source = self._sources[name]
        partition, sharding, first = source.partition, source.sharding, 0
        if partition.name not in self._due:
            return False
        if type(gradient) is not Tensor and is_dtensor(gradient):
            placed = _placed(gradient.detach(), self._hooks.leaf(key))
            if placed is None:
                return self.skip()
            gradient, replicas = placed
            copies *= replicas
        elif sharding is not None and sharding.has_other_dimensions:
            return self.skip()  # Nothing says how the ranks along those share it.
        values = local_tensor(gradient)
        if values.layout is not torch.strided:
            # Its sum rounds once for each repeated index, and a dense copy costs the whole table.
            return self.skip()
        if sharding is not None and not is_whole:
            first = sharding.first
        elif sharding is not None and sharding.dim != 0:
            values = torch.unflatten(values, sharding.dim, (sharding.pieces, -1))
            values = values.movedim(sharding.dim, 0)
        try:
            array = to_dlpack(row_major(values, partition.order))
            self._balance.add(partition.name, array, first, 1 / (copies * partition.loose))
        except (ArgumentError, RuntimeError):
            return self.skip()  # If the step cannot read it either, it says why on every rank.
        return True


def _placed(gradient: Tensor, leaf: Tensor) -> tuple[Tensor, int] | None:
    """The gradient, split as the parameter is, and how many ranks of the mesh have that piece."""
    from torch.distributed.tensor import Partial

    assert is_dtensor(gradient)
    mesh = gradient.device_mesh
    if not is_dtensor(leaf) or leaf.device_mesh != mesh:
        return None
    wanted = tuple(
        own if own == Partial() and usual.is_replicate() else usual
        for own, usual in zip(gradient.placements, leaf.placements, strict=True)
    )
    if wanted != gradient.placements:  # Seldom. It is a collective, as backward's own are.
        gradient = gradient.redistribute(placements=wanted)
    return gradient, math.prod(mesh.size(i) for i, p in enumerate(wanted) if p.is_replicate())


def _path(
    partition: Partition, sharding: Sharding | None, sent_as: Iterable[torch.dtype]
) -> _native.GradientPath:
    dtypes = {gradient_dtype(partition.parameter), *sent_as}
    # A caller who sums may compress too.
    if torch.bfloat16 in dtypes or partition.by_hand > 1:
        narrowest = _native.DType.bfloat16
    else:
        narrowest = _native.DType.float16 if torch.float16 in dtypes else _native.DType.float32
    first = 0 if sharding is None else sharding.first
    return _native.GradientPath(
        partition.name, partition.edited, first, narrowest, partition.by_hand, partition.loose
    )
