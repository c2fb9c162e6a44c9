"""DistributedDataParallel's reducer."""

import weakref
from collections.abc import Callable
from typing import Any

import torch.distributed as dist
from torch import Tensor
from torch._C._distributed_c10d import GradBucket as GradBucket
from torch.nn.parallel import DistributedDataParallel

from gradcoord.torch._internals.names import has, require

# The module and the name of the class that the composable `replicate` gives a module.
REPLICATED = ("torch.distributed._composable.replicate", "DDP")


class HookState:
    """That of gradcoord's communication hook, which sums while it has users, and else averages."""

    users = 0


def is_built(module: DistributedDataParallel) -> bool:
    """A wrapper whose constructor raised may live on in the traceback."""
    return "reducer" in vars(module) and "_comm_hooks" in vars(module)


def hooks(module: DistributedDataParallel) -> list[tuple[Any, object]]:
    """Its communication hooks, each with its state."""
    require(module, "_comm_hooks")
    return module._comm_hooks


def parameters(module: DistributedDataParallel) -> list[Any]:
    """Those that it was not told to ignore."""
    require(module, "_module_parameters")
    return module._module_parameters


class Reducer:
    """A wrapper's reducer, which may be replaced, and the switches through which it is driven."""

    def __init__(self, module: DistributedDataParallel) -> None:
        require(
            module,
            "_build_params_for_reducer _ddp_init_helper _delay_all_reduce_params "
            "_has_rebuilt_buckets _join_config.enable _set_static_graph _sync_buffers "
            "_use_python_reducer mixed_precision parameters_to_ignore require_backward_grad_sync "
            "require_forward_param_sync skip_all_reduce_unused_params static_graph "
            "will_sync_module_buffers reducer._check_reducer_finalized reducer._rebuild_buckets "
            "reducer._remove_autograd_hooks reducer.prepare_for_backward "
            "reducer.prepare_for_forward",
        )
        self._module: Any = module
        self._is_spent = False

    def unsupported_feature(self) -> str | None:
        """One under which a hook cannot make it sum."""
        module, managed = self._module, parameters(self._module)
        is_manual = has(module, "require_manual_backward_finalization", since="2.15")
        features = {
            "mixed_precision": module.mixed_precision is not None,
            "delay_all_reduce_named_params": module._delay_all_reduce_params,
            "the Python reducer": module._use_python_reducer,
            "manual finalization": is_manual and module.require_manual_backward_finalization,
            # torch marks the parameters of these two.
            "an optimizer in backward": any("_in_backward_optimizers" in vars(p) for p in managed),
            "tensor parallelism": any("_st_info" in vars(p) for p in managed),
        }
        return next((feature for feature, used in features.items() if used), None)

    @property
    def has_joined(self) -> bool:
        """Whether `join()` has been used on the wrapper, which never forgets that."""
        return bool(self._module._join_config.enable)

    def trained(self) -> dict[Tensor, bool]:
        """The parameters that a new reducer would sum, and whether each gradient is sparse."""
        return dict(zip(*self._module._build_params_for_reducer(), strict=True))

    def replace(
        self, is_sparse: dict[Tensor, bool], hook: Callable[..., Any], state: object
    ) -> None:
        """A reducer takes one hook, and keeps the parameters that it was built with."""
        module = self._module
        module.reducer._remove_autograd_hooks()
        self._is_spent = not dist.is_initialized()  # An abort has dropped torch's groups.
        if self._is_spent:
            return
        module._ddp_init_helper(list(is_sparse), list(is_sparse.values()), {}, module.static_graph)
        module._has_rebuilt_buckets = False
        if module.static_graph:
            module.static_graph = False
            module._set_static_graph()
        hooks(module).clear()
        # The collector cannot see into the reducer, so a cycle through it would keep the model.
        module.register_comm_hook(weakref.proxy(state), hook)
        hooks(module)[:] = [(hook, state)]

    @property
    def has_final_buckets(self) -> bool:
        return bool(self._module._has_rebuilt_buckets)

    def begin_forward(self) -> None:
        """The collectives of DDP's forward: the order of the buckets, and the buffers."""
        if self._is_spent:
            raise dist.DistBackendError(
                "DDP's process group was aborted. Make the process groups again, and then the "
                "wrapper and the Stepper"
            )
        module = self._module
        module._has_rebuilt_buckets |= module.reducer._rebuild_buckets()
        if module.will_sync_module_buffers():
            module._sync_buffers()

    def expect_backward(self, output: Tensor) -> None:
        """Makes the backward of `output` sum, as if the wrapper had returned it."""
        self._module.reducer.prepare_for_forward()
        self._module.reducer.prepare_for_backward([output])

    @property
    def is_summing(self) -> bool:
        """Whether backward has begun a sum, and left it incomplete."""
        try:
            self._module.reducer._check_reducer_finalized()
        except RuntimeError:
            return True
        return False
