"""A model's gradients as the partitions of a declared layout."""

from __future__ import annotations

import contextlib
import gc
from collections.abc import Callable, Iterator

import torch
from torch import Tensor, nn

from gradcoord import ArgumentError, Group, LayoutError
from gradcoord._errors import describe
from gradcoord._settings import ReplicaCheck
from gradcoord.torch._internals.tensors import is_dtensor, local_tensor
from gradcoord.torch._internals.wrappers import divisors
from gradcoord.torch._placements import buffer_of, gradient_buffer, row_major
from gradcoord.torch._stepper.clearing import Leftovers, Watch
from gradcoord.torch._stepper.engines.engine import Engine
from gradcoord.torch._stepper.held import Held, gradient_dtype, set_gradient
from gradcoord.torch._stepper.layout import Derivation, Rules
from gradcoord.torch._stepper.parameters import Tree
from gradcoord.torch._stepper.production import Production
from gradcoord.torch._stepper.shared_sums import SharedSums

_READABLE = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


@contextlib.contextmanager
def failing_together(group: Group) -> Iterator[None]:
    """A local exception takes the place of the next round. The block must hold no round."""
    try:
        yield
    except Exception as error:
        try:
            if isinstance(error, LayoutError):
                group.refuse_layout(error)
            group.abort(describe(error))
        except Exception as failure:
            raise failure from (None if isinstance(error, ArgumentError | LayoutError) else error)


class Gradients:
    """Making one is a collective on the group: it derives the layout, and has it checked."""

    def __init__(
        self,
        group: Group,
        roots: list[tuple[str, nn.Module]],
        rules: Rules,
        loss_replicas: int | None,
        undo: contextlib.ExitStack,
    ) -> None:
        self._roots = roots
        with failing_together(group):
            self.watch = Watch()
            self.engine = Engine(roots, self.watch, undo)
            self._tree = Tree(roots, self.engine.fsdp.stand_ins())
            derivation = Derivation(group, self._tree, self.engine, rules, loss_replicas)
        derivation.exchange()
        with failing_together(group):
            shards = derivation.resolve()
        group.declare(shards)
        with failing_together(group):
            self._sums = derivation.connect()
            shared = derivation.shared_sums()
        self._shared_sums = None if shared is None else SharedSums(*shared)
        self.partitions = derivation.partitions
        derivation.note_holders()
        # The ranks agree on what is frozen now. Later, one pipeline stage may thaw a parameter
        # while the others have no way to know, so the layout in use freezes nothing.
        self.layout = group.declare([partition.shard() for partition in self.partitions])
        self.layout._native.set_aliases(
            {p.name: sorted({a for e in p.ends for a in e.aliases}) for p in self.partitions}
        )
        self.replicas = derivation.replicas()
        derivation.share_loss(self.layout, self.replicas.any_unsummed)
        replicas = self.replicas
        if not (replicas.any_unsummed or replicas.any_computed_apart or self.engine.has_sparse):
            self.layout._native.expect_identical_copies()
        self._unsummed = derivation.unsummed()
        self.loss_ranks = derivation.copies if loss_replicas is None else None
        self.is_rigid = derivation.is_rigid
        self.held = Held()
        self.leftovers = Leftovers(self.engine.fsdp)
        undo.callback(self.leftovers.close)
        self._may_be_averaged = True
        self._write_backs: list[Callable[[], object]] = []
        self._index()
        self._note_finished()  # What a warm-up or an earlier Stepper left.

    def watch_backward(
        self, check: ReplicaCheck, period: int | None, *, has_schedule: bool
    ) -> None:
        """Before the first window."""
        self.production = Production(
            self.layout,
            self.partitions,
            self.engine,
            self.leftovers,
            check,
            period,
            has_schedule=has_schedule,
        )

    def _index(self) -> None:
        self.names: dict[Tensor, str] = {n.parameter: n.name for n in self._tree.named.values()}
        self.leftovers.parameters = self.names
        self.leftovers.renormed = {n.parameter for n in self._tree.named.values() if n.is_renormed}
        self._measured = [(partition.parameter, partition) for partition in self.partitions]
        self._tied_here = [partition for partition in self.partitions if len(partition.ends) > 1]
        self._ddp = self.engine.ddp_ranks()
        engines = self._ddp.keys() | self.engine.fsdp.ranks().keys()
        self._filled = {each.name: each for each in self.partitions if each.parameter in engines}
        self._by_hand = [e.parameter for e in self._unsummed if e.parameter not in self._ddp]
        self._narrow = [
            p for p in self.names if gradient_dtype(p).itemsize < 4 and p not in self._ddp
        ]

    def follow_model(self) -> None:
        """Takes up parameters that were replaced by others of the same names and placements."""
        if self._tree.is_current():
            return
        tree = Tree(self._roots, self.engine.fsdp.stand_ins())
        old = self._tree.named
        for name in [*tree.named, *old]:
            if name not in old or name not in tree.named:
                change = "added" if name not in old else "removed"
            elif _form(old[name].parameter) != _form(tree.named[name].parameter):
                change = "given another shape or placement"
            elif old[name].parameter is not tree.named[name].parameter and (
                old[name].parameter in self._ddp or old[name].parameter in self.held
            ):
                change = "replaced"
            else:
                continue
            raise LayoutError(
                f'parameter "{name}" was {change} after the Stepper was made. Make a new one, on '
                "every rank"
            )
        for partition in self.partitions:
            partition.ends = [tree.named[end.name] for end in partition.ends]
        self._tree = tree
        self.engine.fsdp.index()
        self._index()
        self.production.attach()
        if self.production.has_begun:
            self.production.skip()

    def present_parameters(self) -> set[Tensor]:
        """Also those that have replaced others, and those that FSDP gathers."""
        present = (parameter for _, root in self._roots for parameter in root.parameters())
        return {*present, *self.engine.fsdp.stand_ins()}

    def widen(self) -> None:
        """Before a backward: lets bfloat16 and float16 gradients add up in float32."""
        self.held.take(self._narrow)

    def backward(self, loss: Tensor | None) -> None:
        """With no loss, this rank still takes part in DDP's sum."""
        with self.production.own_backward(self._filled):
            self.engine.backward(loss)

    def show(self) -> None:
        """Puts in `.grad` the whole of each gradient that the caller may sum across ranks."""
        self.held.release(self._by_hand, keep_rest=True)

    def gather(self) -> None:
        """Has the engine sum what it has not, and moves every gradient to `held`."""
        self.production.begin()
        self.engine.hand_over(self.held)
        self.held.take(self.names)

    def reduce(self, *, keep_wide: bool) -> dict[str, Tensor]:
        """Completes every sum across ranks, and returns the buffers for the step.

        With `keep_wide`, what was held in float32 is scaled there, and so rounded only once.
        """
        self.production.begin()
        held = self.held
        for parameter in self._by_hand:
            held.pop(parameter, None)  # Only what `show` rounded away, which differs by rank.
        self.engine.hand_over(held)
        for partition in self._tied_here:
            for end in partition.ends[1:]:
                held.take([end.parameter])
                if end.parameter in held:
                    held.add(partition.parameter, held.pop(end.parameter))
        for group, partitions in self._sums:
            held.sum_over(group, [partition.parameter for partition in partitions])
        if self._shared_sums is not None:
            self._shared_sums.sum(held)
        held.take(list(held))
        held.release(p for p, total in held.items() if total.is_sparse or not keep_wide)
        buffers = {}
        for parameter, partition in self._measured:
            gradient, order = parameter.grad, partition.order
            if gradient is None and not held:
                continue
            plain = type(gradient) is Tensor and gradient.layout is torch.strided and order is None
            if (
                gradient is not None
                and plain
                and gradient.is_contiguous()
                and not gradient.is_complex()
            ):
                buffers[partition.name] = gradient
                continue
            is_held = held and parameter in held
            buffer = (
                buffer_of(held[parameter], order)
                if is_held
                else gradient_buffer(partition.name, parameter, order)
            )
            if buffer is not None:
                buffers[partition.name] = buffer.values
                if buffer.write_back is not None:
                    self._write_backs.append(buffer.write_back)
                if buffer.rows is not None:
                    self.layout._sparse[partition.name] = buffer.values, *buffer.rows
        return buffers

    def unused(self) -> list[str]:
        """Those that an engine fills with zeros, to which this rank's backward gave nothing."""
        used = self.production.used
        return [name for name in self._filled if name not in used]

    def drop(self, names: list[str]) -> None:
        """After `deliver`. One process would have left these with no gradient."""
        for name in names:
            for end in self._filled[name].ends:
                end.parameter.grad = None

    def copied_parameters(self) -> dict[str, Tensor]:
        """Those that have copies, which forward leaves equal, and that the kernels can read."""
        values = {}
        for partition, shard in zip(self.partitions, self.layout.shards, strict=True):
            local = local_tensor(partition.parameter)
            is_plain = type(local) in (Tensor, nn.Parameter) and local.layout is torch.strided
            is_readable = local.dtype.to_real() in _READABLE and (local.is_cpu or local.is_cuda)
            is_kept = not any(end.is_renormed for end in partition.ends)
            if shard.replicas > 1 and is_plain and is_readable and is_kept:
                values[partition.name] = row_major(local, partition.order)
        return values

    def check(self, buffers: dict[str, Tensor], *, unscaling: bool) -> None:
        for parameter, partition in self._measured:
            # What backward produced counts, also if its parameter has been frozen since.
            if partition.name not in self.production.by_hand or parameter in self._ddp:
                continue
            if partition.name in buffers and not any(
                end.parameter.requires_grad for end in partition.ends
            ):
                raise ArgumentError(
                    f'parameter "{partition.name}" is frozen, but has a gradient. Set its .grad to '
                    "None"
                )
        for parameter, partition in self._measured if unscaling else ():
            if gradient_dtype(parameter) == torch.float16 and partition.name in buffers:
                raise ArgumentError(
                    f'the gradient of "{partition.name}" is float16, and unscaling it would lose '
                    "what the loss scale saved. Keep the parameter in float32 and use autocast, or "
                    "leave the factor to a fused optimizer, with one number for `max_norm`"
                )
        if self._may_be_averaged:
            self._refuse_unseen_ddp()
            self._may_be_averaged = False

    def _refuse_unseen_ddp(self) -> None:
        """The balance cannot show that one averages, if all ranks have the same gradient."""
        if self._by_hand and divisors().keys() & self._by_hand:
            gc.collect()  # It may be one that nothing uses any more.
            averaged = divisors()
            if name := next((self.names[p] for p in self._by_hand if p in averaged), None):
                raise ArgumentError(
                    f'parameter "{name}" is averaged by a DistributedDataParallel that the Stepper '
                    "was not given. Pass it the wrapper, not the module inside"
                )

    def deliver(self) -> None:
        """After the step, whatever came of it: leaves every gradient in `.grad`."""
        self.layout._sparse.clear()
        while self._write_backs:
            self._write_backs.pop()()
        self.held.release(self.held)
        for partition in self._tied_here:
            for end in partition.ends[1:]:
                if (gradient := partition.parameter.grad) is not None:
                    set_gradient(end.parameter, local_tensor(gradient).clone())
        self._note_finished()

    def _note_finished(self) -> None:
        self.watch.stop()
        self.leftovers.note_finished(self.names)

    def devices(self) -> list[torch.device]:
        """Those of the parameters, the first one's first. The CPU, if there are none."""
        found = dict.fromkeys([parameter.device for parameter in self.names])
        return list(found) or [torch.device("cpu")]

    def zero(self) -> None:
        """After `deliver`."""
        for parameter in self.names:
            if parameter.grad is not None:
                local_tensor(parameter.grad).zero_()
        self._note_finished()

    def clear(self) -> None:
        self.engine.reset()
        self.watch.stop()
        self.held.clear()
        self._write_backs.clear()
        self.layout._sparse.clear()
        for parameter in self.names:
            parameter.grad = None


def _form(parameter: Tensor) -> object:
    if is_dtensor(parameter):
        return parameter.shape, parameter.device_mesh, parameter.placements
    return parameter.shape
