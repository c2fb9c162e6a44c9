"""The DDP wrappers and FSDP2 modules of this process, for code that is given no model."""

import functools
import gc
import weakref
from collections.abc import Callable

import torch
import torch.distributed as dist
import torch.distributed._composable_state
from torch import Tensor, nn
from torch.nn.modules.module import register_module_module_registration_hook
from torch.nn.parallel import DistributedDataParallel

from gradcoord.torch._internals import ddp
from gradcoord.torch._internals.fsdp import _checked_groups, _gathered
from gradcoord.torch._internals.names import require


def is_used_by_ddp(process_group: dist.ProcessGroup | None) -> bool:
    return any(wrapper.process_group is process_group for wrapper in _ddp_wrappers())


def divisors() -> dict[Tensor, tuple[str, float]]:
    """Each leaf of autograd whose summed gradient an engine divides: the engine, and by what."""
    found: dict[Tensor, tuple[str, float]] = {}
    for wrapper in _ddp_wrappers():
        if all(_averages(*hook) for hook in ddp.hooks(wrapper)):
            found |= dict.fromkeys(ddp.parameters(wrapper), ("DDP", wrapper.process_group.size()))
    require(dist, "_composable_state._module_state_mapping")
    for module in list(dist._composable_state._module_state_mapping):
        for group in _checked_groups(module) if hasattr(module, "_get_fsdp_state") else ():
            require(group, "gradient_divide_factor")
            divisor = group.gradient_divide_factor or group.mesh_info.mesh.size()
            found |= {whole: ("FSDP2", divisor) for _, whole in _gathered(group)}
    return {leaf: engine for leaf, engine in found.items() if engine[1] != 1}


def backward_reaches_engines() -> bool:
    """Inside a backward: false under `autograd.grad`, whose gradients no engine sees."""
    require(torch, "autograd._is_checkpoint_valid")
    return bool(torch.autograd._is_checkpoint_valid())  # type: ignore[no-untyped-call]


def _averages(hook: Callable[..., object], state: object) -> bool:
    """torch's hooks do. Another may well sum, also inside one of torch's wrappers."""
    if isinstance(state, ddp.HookState):
        return state.users == 0
    return hook.__module__.startswith("torch.") and "<locals>" not in hook.__qualname__


def _ddp_wrappers() -> list[DistributedDataParallel]:
    return [wrapper for wrapper in _tracked() if ddp.is_built(wrapper)]


@functools.cache
def _tracked() -> "weakref.WeakSet[DistributedDataParallel]":
    """A search of the heap is too slow for each step, so later wrappers are noted as they come."""
    wrappers: weakref.WeakSet[DistributedDataParallel] = weakref.WeakSet()

    def note(parent: nn.Module, *_: object) -> None:
        if isinstance(parent, DistributedDataParallel):
            wrappers.add(parent)

    register_module_module_registration_hook(note)
    wrappers.update(o for o in gc.get_objects() if issubclass(type(o), DistributedDataParallel))
    return wrappers
