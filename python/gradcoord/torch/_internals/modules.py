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
    require(GradScaler("cpu"), "_per_optimizer_states")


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


def never_traced(function: _Function) -> _Function:
    """For a hook that autograd calls, perhaps inside a compiled function. It adds no cost."""
    require(torch, "_C._dynamo.eval_frame")
    frames: Any = torch._C._dynamo.eval_frame
    require(frames, "set_code_exec_strategy _FrameExecStrategy _FrameAction.SKIP")
    skip = frames._FrameAction.SKIP  # Its own frame, and all that it calls.
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
    return function


def takes_grad_scale(optimizer: Optimizer) -> bool:
    """Whether its own step reads `grad_scale` and `found_inf`. Only a fused one says anything."""
    return bool(vars(optimizer).get("_step_supports_amp_scaling")) or hasattr(
        type(optimizer), "_step_supports_amp_scaling"
    )


def has_unscaled(scaler: GradScaler, optimizer: Optimizer) -> bool:
    """Whether the scaler has seen the optimizer since its last `update`."""
    return id(optimizer) in scaler._per_optimizer_states


def set_unscaled(scaler: GradScaler, optimizer: Optimizer, found_inf: Tensor, by: object) -> None:
    """Leaves the scaler as its `unscale_` would."""
    scaler.scale(found_inf)  # The scaler makes its state on first use.
    scaler._per_optimizer_states[id(optimizer)] = {
        "stage": OptState.UNSCALED,
        "found_inf_per_device": {found_inf.device: found_inf},
        "gradcoord": by,
    }


def replace_found_inf(
    scaler: GradScaler, found_inf: Callable[[torch.device], Tensor], by: object
) -> None:
    """In all that `set_unscaled` has left for `by`."""
    for state in scaler._per_optimizer_states.values():
        if state.get("gradcoord") is by:
            state["found_inf_per_device"] = {d: found_inf(d) for d in state["found_inf_per_device"]}


def unscalers(scaler: GradScaler) -> list[Any]:
    """Each `by` of `set_unscaled` since the scaler's last `update`, once."""
    states = scaler._per_optimizer_states.values()
    return list(dict.fromkeys(state["gradcoord"] for state in states if "gradcoord" in state))
