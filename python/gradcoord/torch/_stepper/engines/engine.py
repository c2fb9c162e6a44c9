"""The wrappers that move a model's gradients between ranks, and the settings that make them sum."""

from __future__ import annotations

import contextlib
import sys
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from gradcoord import LayoutError
from gradcoord.torch._internals.ddp import REPLICATED
from gradcoord.torch._internals.engines import unsupported_engine
from gradcoord.torch._internals.fsdp import Fsdp
from gradcoord.torch._ranks import reporting
from gradcoord.torch._stepper.clearing import Watch
from gradcoord.torch._stepper.held import Held
from gradcoord.torch._stepper.parameters import Tree

if TYPE_CHECKING:
    from gradcoord.torch._stepper.engines.ddp import Ddp


# By package, the classes that wrap a model.
_FOREIGN = {
    "deepspeed": ("DeepSpeed", {"DeepSpeedEngine"}),
    "megatron": (
        "Megatron",
        {"DistributedDataParallel", "FullyShardedDataParallel", "MegatronFSDP"},
    ),
    "fairscale": ("FairScale", {"FullyShardedDataParallel", "ShardedDataParallel"}),
    "colossalai": ("Colossal-AI", {"GeminiDDP", "LowLevelZeroModel"}),
}


def _foreign_engine(kind: type) -> str | None:
    for base in kind.__mro__:
        engine, wrappers = _FOREIGN.get(base.__module__.partition(".")[0], ("", ()))
        if base.__name__ in wrappers:
            return f"{engine}'s {base.__name__}"
    return None


def _is_instance(value: object, module: str, name: str) -> bool:
    # A class has no instances before its module is imported, and importing these is slow.
    loaded = sys.modules.get(module)
    return loaded is not None and isinstance(value, getattr(loaded, name))


class Engine:
    """Every DDP and FSDP2 module of a model. With none, its methods do nothing."""

    def __init__(
        self, roots: list[tuple[str, nn.Module]], watch: Watch, undo: contextlib.ExitStack
    ) -> None:
        """`undo` gets what gives the wrappers back to torch. That holds no collective."""
        self._ddp: list[Ddp] = []
        self._sharded: list[nn.Module] = []
        self._sync = True
        # Whether every forward or backward holds a collective, also with sync off.
        self.is_rigid = False
        for prefix, root in roots:
            for path, module in root.named_modules():
                self._add(module, f"{prefix}{path}." if path else prefix)
            if engine := unsupported_engine(list(root.parameters())):
                raise LayoutError(
                    f"the model's parameters belong to {engine}, whose shards a Stepper cannot "
                    "place. Use DistributedDataParallel or fully_shard"
                )
        for ddp in self._ddp:
            ddp.watch = watch
            ddp.users += 1
            undo.callback(ddp.release)
            self.is_rigid |= ddp.rigid
        # FSDP keeps parameters gathered from a forward until its backward, even on one rank.
        self.has_fsdp = bool(self._sharded)
        self.fsdp = Fsdp(self._sharded, reporting.waiting)
        for module in self._sharded[:1]:
            hook = module.register_forward_pre_hook(reporting.before_forward, prepend=True)
            undo.callback(hook.remove)
        undo.callback(self.fsdp.close)
        self.is_rigid |= any(len(ranks) > 1 for ranks in self.fsdp.ranks().values())
        if self.fsdp.has_unsummed:  # What an earlier backward left with sync off must not count.
            self.fsdp.reset()

    def _add(self, module: nn.Module, prefix: str) -> None:
        def first_name() -> str:
            return next(iter(Tree([(prefix, module)], {}).named), prefix)

        self.is_rigid |= isinstance(module, nn.SyncBatchNorm)
        if isinstance(module, DistributedDataParallel):
            from gradcoord.torch._stepper.engines.ddp import Ddp

            self._ddp.append(Ddp.of(module, first_name()))
        elif _is_instance(module, "torch.distributed.fsdp", "FSDPModule"):
            self._sharded.append(module)
        elif _is_instance(module, "torch.distributed.fsdp", "FullyShardedDataParallel"):
            raise LayoutError(
                f'parameter "{first_name()}" is under FullyShardedDataParallel (FSDP1), which '
                "has no setting that sums, and no placements. Use fully_shard"
            )
        elif _is_instance(module, *REPLICATED):
            raise LayoutError(
                f'parameter "{first_name()}" is under replicate(), which averages. Use '
                "DistributedDataParallel or fully_shard"
            )
        elif engine := _foreign_engine(type(module)):
            raise LayoutError(
                f'parameter "{first_name()}" is under {engine}, which keeps gradients where a '
                "Stepper cannot reach them. Use DistributedDataParallel or fully_shard"
            )

    def sent_as(self) -> dict[Tensor, set[torch.dtype]]:
        """The types in which each parameter's gradient may travel, besides its own."""
        compressed = {p: {ddp.sent_as} for ddp in self._ddp if ddp.sent_as for p in ddp.managed}
        return compressed | self.fsdp.sent_as()

    @property
    def has_sparse(self) -> bool:
        return any(ddp.has_sparse for ddp in self._ddp)

    def refuse_join(self) -> None:
        for ddp in self._ddp:
            ddp.refuse_join()

    def begin(self) -> dict[Tensor, int]:
        """Returns the parameters whose `.grad` is a sum already, and of how many."""
        return {p: len(ddp.ranks) for ddp in self._ddp if ddp.begin() for p in ddp.parameters}

    def summed_with(self, parameter: Tensor) -> list[Tensor]:
        """The parameters whose `.grad` an engine may write in a backward that reaches this one."""
        for ddp in self._ddp:
            if ddp.will_write(parameter):
                return ddp.parameters
        return self.fsdp.summed_with(parameter)

    def before_own_backward(self) -> None:
        for ddp in self._ddp:
            ddp.share_sum()

    def end(self) -> None:
        for ddp in self._ddp:
            ddp.end()

    def ddp_ranks(self) -> dict[Tensor, list[int]]:
        """For each parameter that DDP broadcasts and sums, the ranks over which it does."""
        return {parameter: ddp.ranks for ddp in self._ddp for parameter in ddp.managed}

    def set_sync(self, sync: bool) -> None:
        """Whether the next forward and backward sum across ranks."""
        for ddp in self._ddp:
            ddp.set_sync(sync)
        if sync != self._sync:
            self._sync = sync
            self.fsdp.set_sync(sync)

    def enter_window(self) -> None:
        """Makes another sum due, on this rank too if it has no further microbatch."""
        for ddp in self._ddp:
            ddp.enter_window()

    def leave_window(self) -> None:
        self.set_sync(True)
        for ddp in self._ddp:
            ddp.in_window = False

    def backward(self, loss: Tensor | None) -> None:
        """Runs backward. With no loss, this rank still takes part in DDP's sum."""
        for ddp in self._ddp:
            ddp.prepare_backward()
        if loss is not None:
            loss.backward()  # type: ignore[no-untyped-call]
        for ddp in self._ddp:
            ddp.align()
        # In the order in which backward reaches them, if they run in the order of the model.
        for ddp in reversed(self._ddp):
            ddp.complete_backward()

    def sync(self) -> None:
        """Sums whatever backward has not."""
        for ddp in self._ddp:
            ddp.align()
        for ddp in reversed(self._ddp):
            ddp.sync()
        if self.fsdp.has_unsummed:
            self.fsdp.sum()
            self.fsdp.set_sync(self._sync)

    def hand_over(self, held: Held) -> None:
        """Completes the sums, and gives up those that were kept apart from `.grad`."""
        self.sync()
        for ddp in self._ddp:
            held.absorb(ddp.summed)
            ddp.end_window()

    def reset(self) -> None:
        """Forgets the window, and any forward or backward that an exception cut short."""
        self.set_sync(True)
        self.reset_ddp()
        self.fsdp.reset()

    def reset_ddp(self) -> None:
        """Leaves `.grad` alone. New reducers agree on their buckets, so all ranks call it."""
        for ddp in self._ddp:
            ddp.reset()
