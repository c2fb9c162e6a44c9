"""A model's gradients as the partitions of a declared layout."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Callable, Iterator

import torch
from torch import Tensor, nn

from gradcoord import ArgumentError, Group, LayoutError
from gradcoord._errors import describe
from gradcoord.torch._internals.tensors import is_dtensor, local_tensor, version
from gradcoord.torch._placements import gradient_buffer
from gradcoord.torch._stepper.clearing import Watch
from gradcoord.torch._stepper.engines.engine import Engine
from gradcoord.torch._stepper.engines.not_given import refuse_unseen_averaging
from gradcoord.torch._stepper.held import Held, gradient_dtype, set_gradient
from gradcoord.torch._stepper.layout import Derivation, Rules
from gradcoord.torch._stepper.parameters import Tree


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
    ) -> None:
        self._roots = roots
        with failing_together(group):
            self.watch = Watch()
            self.engine = Engine(roots, self.watch)
            self._tree = Tree(roots, self.engine.fsdp.stand_ins())
            derivation = Derivation(group, self._tree, self.engine, rules, loss_replicas)
        derivation.exchange()
        with failing_together(group):
            shards = derivation.resolve()
        group.declare(shards)
        with failing_together(group):
            self._sums = derivation.connect()
        self.partitions = derivation.partitions
        # The ranks agree on what is frozen now. Later, one pipeline stage may thaw a parameter
        # while the others have no way to know, so the layout in use freezes nothing.
        self.layout = group.declare([partition.shard() for partition in self.partitions])
        self.replicas = derivation.replicas()
        derivation.share_loss(self.layout, self.replicas.any_unsummed)
        self._unsummed = derivation.unsummed()
        self.loss_ranks = derivation.copies if loss_replicas is None else None
        self.is_rigid = derivation.is_rigid
        self.held = Held()
        self._may_be_averaged = group.world_size > 1
        self._finished: list[tuple[Tensor, weakref.ref[Tensor], int]] = []
        self._write_backs: list[Callable[[], object]] = []
        self._index()
        self._note_finished()  # What a warm-up or an earlier Stepper left.

    def _index(self) -> None:
        self.names: dict[Tensor, str] = {n.parameter: n.name for n in self._tree.named.values()}
        self._measured = [(partition.parameter, partition) for partition in self.partitions]
        self._tied_here = [partition for partition in self.partitions if len(partition.ends) > 1]
        self._ddp = self.engine.ddp_ranks()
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
        self._index()

    def present_parameters(self) -> set[Tensor]:
        """Also those that have replaced others, and those that FSDP gathers."""
        present = (parameter for _, root in self._roots for parameter in root.parameters())
        return {*present, *self.engine.fsdp.stand_ins()}

    def widen(self) -> None:
        """Before a backward: lets bfloat16 and float16 gradients add up in float32."""
        self.held.take(self._narrow)

    def show(self) -> None:
        """Puts in `.grad` the whole of each gradient that the caller may sum across ranks."""
        self.held.release(self._by_hand, keep_rest=True)

    def gather(self) -> None:
        """Has the engine sum what it has not, and moves every gradient to `held`."""
        self.engine.hand_over(self.held)
        self.held.take(self.names)

    def reduce(self, *, keep_wide: bool) -> dict[str, Tensor]:
        """Completes every sum across ranks, and returns the buffers for the step.

        With `keep_wide`, what was held in float32 is scaled there, and so rounded only once.
        """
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
        held.take(list(held))
        held.release(p for p, total in held.items() if total.is_sparse or not keep_wide)
        buffers = {}
        for parameter, partition in self._measured:
            gradient = parameter.grad
            plain = type(gradient) is Tensor and gradient.layout is torch.strided
            if gradient is not None and plain and gradient.is_contiguous():
                buffers[partition.name] = gradient
            elif held and parameter in held:
                buffers[partition.name] = held[parameter]
            elif (buffer := gradient_buffer(partition.name, parameter)) is not None:
                buffers[partition.name] = buffer.values
                if buffer.write_back is not None:
                    self._write_backs.append(buffer.write_back)
        return buffers

    def check(self, buffers: dict[str, Tensor], *, unscaling: bool) -> None:
        for parameter, partition in self._measured:
            if parameter.requires_grad or partition.name not in buffers:
                continue
            if not any(end.parameter.requires_grad for end in partition.ends):
                raise ArgumentError(
                    f'parameter "{partition.name}" is frozen, but has a gradient. Set its .grad to '
                    "None"
                )
        for parameter, partition in self._measured if unscaling else ():
            if gradient_dtype(parameter) == torch.float16 and partition.name in buffers:
                raise ArgumentError(
                    f'the gradient of "{partition.name}" is float16, and unscaling it would lose '
                    "what the loss scale saved. Keep the parameter in float32 and use autocast, or "
                    "leave the factor to a fused optimizer"
                )
        if self._may_be_averaged:
            plain = (p for p in self.names if p not in self._ddp and not is_dtensor(p))
            refuse_unseen_averaging({p: self.names[p] for p in plain}, self.names)
            self._may_be_averaged = False

    def deliver(self) -> None:
        """After the step, whatever came of it: leaves every gradient in `.grad`."""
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
        self._finished = [
            (parameter, weakref.ref(gradient), version(gradient))
            for parameter in self.names
            if (gradient := parameter.grad) is not None
        ]

    def drop_finished(self, *, unless_changed: bool) -> None:
        """Drops the last step's gradients, which must never count in the next."""
        for parameter, finished, noted in self._finished:
            gradient = parameter.grad
            if gradient is None or gradient is not finished():
                continue
            if not (unless_changed and parameter.requires_grad and version(gradient) != noted):
                parameter.grad = None
        self._finished = []

    def clear(self) -> None:
        self.engine.reset()
        self.watch.stop()
        self.held.clear()
        self._write_backs.clear()
        self._finished = []
        for parameter in self.names:
            parameter.grad = None


def _form(parameter: Tensor) -> object:
    if is_dtensor(parameter):
        return parameter.shape, parameter.device_mesh, parameter.placements
    return parameter.shape
