"""The wrappers that move a model's gradients between ranks, and the settings that make them sum."""

from __future__ import annotations

import sys
from typing import TYPE_CHECKING, Any

from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from gradcoord import LayoutError
from gradcoord.torch._held import Held
from gradcoord.torch._parameters import Tree
from gradcoord.torch._watch import Watch

if TYPE_CHECKING:
    from gradcoord.torch._ddp import Ddp


def _is_instance(value: object, module: str, name: str) -> bool:
    # A class has no instances before its module is imported, and importing these is slow.
    loaded = sys.modules.get(module)
    return loaded is not None and isinstance(value, getattr(loaded, name))


def is_schedule(value: object) -> bool:
    return _is_instance(value, "torch.distributed.pipelining.schedules", "_PipelineSchedule")


class Engine:
    """Every DDP and FSDP2 module of a model. With none, its methods do nothing."""

    def __init__(self, roots: list[tuple[str, nn.Module]], watch: Watch) -> None:
        self._ddp: list[Ddp] = []
        self._fsdp: list[Any] = []
        self._sync = True
        self._syncs_batch_norm = False
        for prefix, root in roots:
            for path, module in root.named_modules():
                self._add(module, f"{prefix}{path}." if path else prefix)
        for ddp in self._ddp:
            ddp.watch = watch
        self._groups = [g for m in self._fsdp for g in m._get_fsdp_state()._fsdp_param_groups]
        for module in self._fsdp:
            # Each of these reaches only the module's own parameters.
            module.set_gradient_divide_factor(1.0)
            module.set_force_sum_reduction_for_comms(True)
            module.set_reduce_scatter_unused_params(True, recurse=False)
            module.set_requires_gradient_sync(True, recurse=False)
        # What an earlier backward left with sync off must not count.
        for root in self._roots() if self._fsdp_has_unsummed() else ():
            root.reset_iter_state()

    def _add(self, module: nn.Module, prefix: str) -> None:
        def first_name() -> str:
            return next(iter(Tree([(prefix, module)], {}).named), prefix)

        self._syncs_batch_norm |= isinstance(module, nn.SyncBatchNorm)
        if isinstance(module, DistributedDataParallel):
            from gradcoord.torch._ddp import Ddp

            self._ddp.append(Ddp.of(module, first_name()))
        elif _is_instance(module, "torch.distributed.fsdp", "FSDPModule"):
            self._fsdp.append(module)
        elif _is_instance(module, "torch.distributed.fsdp", "FullyShardedDataParallel"):
            raise LayoutError(
                f'parameter "{first_name()}" is under FullyShardedDataParallel (FSDP1), which '
                "has no setting that sums, and no placements. Use fully_shard"
            )
        elif _is_instance(module, "torch.distributed._composable.replicate", "DDP"):
            raise LayoutError(
                f'parameter "{first_name()}" is under replicate(), which averages. Use '
                "DistributedDataParallel or fully_shard"
            )

    @property
    def is_rigid(self) -> bool:
        """Whether every forward or backward holds a collective, also with sync off."""
        sharded = any(group.mesh_info.mesh.size() > 1 for group in self._groups)
        return sharded or self._syncs_batch_norm or any(ddp.rigid for ddp in self._ddp)

    @property
    def has_fsdp(self) -> bool:
        """FSDP keeps parameters gathered from a forward until its backward, even on one rank."""
        return bool(self._fsdp)

    @property
    def holds_gradients(self) -> bool:
        return any(ddp.holds_gradients for ddp in self._ddp)

    def stand_ins(self) -> dict[Tensor, nn.Parameter]:
        """The gathered tensors that FSDP shows in a module, each with its sharded parameter."""
        return {
            stand_in: each.sharded_param
            for group in self._groups
            for each in group.fsdp_params
            for name in ("_unsharded_param", "_sharded_post_forward_param")
            if (stand_in := getattr(each, name, None)) is not None
        }

    def ddp_ranks(self) -> dict[Tensor, list[int]]:
        """For each parameter that DDP broadcasts and sums, the ranks over which it does."""
        return {parameter: ddp.ranks for ddp in self._ddp for parameter in ddp.managed}

    def fsdp_ranks(self) -> dict[Tensor, list[int]]:
        """For each parameter that FSDP sums, the ranks over which it does."""
        ranks = {}
        for group in self._groups:
            mesh = group.mesh_info.mesh.mesh.flatten().tolist()
            ranks.update({each.sharded_param: mesh for each in group.fsdp_params})
        return ranks

    def set_sync(self, sync: bool) -> None:
        """Whether the next forward and backward sum across ranks."""
        for ddp in self._ddp:
            ddp.set_sync(sync)
        if sync != self._sync:
            self._sync = sync
            for module in self._fsdp:
                module.set_requires_gradient_sync(sync, recurse=False)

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
        if not self._fsdp_has_unsummed():
            return
        sync, reshards = self._sync, [group.reshard_after_backward for group in self._groups]
        for module in self._fsdp:
            module.set_requires_gradient_sync(True, recurse=False)
            module.set_reshard_after_backward(True, recurse=False)
        for root in self._roots():
            root.set_manual_backward_finalization(True)
            root.finalize_backward()
            root.set_manual_backward_finalization(False)
        for module in self._fsdp:
            module.set_requires_gradient_sync(sync, recurse=False)
        for group, reshard in zip(self._groups, reshards, strict=True):
            group.reshard_after_backward = reshard

    def hand_over(self, held: Held) -> None:
        """After `sync`: gives up the sums that were kept apart from `.grad`."""
        for ddp in self._ddp:
            held.absorb(ddp.summed)
            ddp.end_window()

    def reset(self) -> None:
        """Forgets the window, and any forward or backward that an exception cut short."""
        self.set_sync(True)
        self.reset_ddp()
        for root in self._roots():
            root.reset_iter_state()

    def reset_ddp(self) -> None:
        """Leaves `.grad` alone. New reducers agree on their buckets, so all ranks call it."""
        for ddp in self._ddp:
            ddp.reset()

    def _fsdp_has_unsummed(self) -> bool:
        return any(getattr(group, "_post_backward_pending", False) for group in self._groups)

    def _roots(self) -> list[Any]:
        return [module for module in self._fsdp if module._get_fsdp_state()._is_root]


def stages_of(schedule: object) -> list[Any]:
    if hasattr(schedule, "_stage"):
        return [schedule._stage]
    return list(getattr(schedule, "_stages", ()))
