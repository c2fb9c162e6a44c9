"""Modules, optimizers and the GradScaler."""

from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.amp.grad_scaler import GradScaler, OptState
from torch.optim import Optimizer

from gradcoord.torch._internals.names import require

_Function = TypeVar("_Function", bound=Callable[..., Any])

# Where torch.compile, activation checkpointing and FSDP1 keep the module that they wrap.
WRAPPED = frozenset({"_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module"})


def check() -> None:
    require(
        nn.Module(),
        "_parameters _modules _buffers _non_persistent_buffers_set _forward_hooks "
        "_forward_pre_hooks",
    )
    require(torch, "_disable_dynamo")


def own_members(
    module: nn.Module,
) -> tuple[Mapping[str, nn.Parameter | None], Mapping[str, nn.Module | None]]:
    """Its parameters and its children, as live views, with each name of one that is shared."""
    return module._parameters, module._modules


def saved_buffers(module: nn.Module) -> list[tuple[dict[str, Any], str]]:
    """Where each of its own persistent buffers is kept."""
    names = module._buffers.keys() - module._non_persistent_buffers_set
    return [(module._buffers, name) for name in names]


def has_forward_hooks(module: nn.Module) -> bool:
    return bool(module._forward_hooks or module._forward_pre_hooks)


def not_compiled(function: _Function) -> _Function:
    """As `torch.compiler.disable`, but the compiler is imported only by the first call."""
    private: Any = torch
    wrapped: _Function = private._disable_dynamo(function)
    return wrapped


class Scaler:
    """What a GradScaler remembers of an optimizer between its `unscale_` and its `update`."""

    def __init__(self, scaler: GradScaler) -> None:
        require(scaler, "_per_optimizer_states")
        self.scaler = scaler

    def has_seen(self, optimizer: Optimizer) -> bool:
        return id(optimizer) in self.scaler._per_optimizer_states

    def set_unscaled(self, optimizer: Optimizer, found_inf: Tensor) -> None:
        self.scaler.scale(found_inf)  # The scaler makes its state on first use.
        self.scaler._per_optimizer_states[id(optimizer)] = {
            "stage": OptState.UNSCALED,
            "found_inf_per_device": {found_inf.device: found_inf},
        }
