"""FSDP2: making it sum, and completing or discarding a sum.

From 2.15 torch does all of this itself. The functions at the end do the same for earlier releases.
"""

import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from gradcoord.torch._internals.names import has, require


class Fsdp:
    """The modules of a model that `fully_shard` has wrapped. Making one sets them to sum."""

    def __init__(self, modules: list[Any]) -> None:
        self._modules = modules
        self._groups = [group for module in modules for group in _checked_groups(module)]
        self._is_native = all(has(m, "finalize_backward", since="2.15") for m in modules)
        for module in modules:
            # Each of these reaches only the module's own parameters.
            module.set_gradient_divide_factor(1.0)
            module.set_force_sum_reduction_for_comms(True)
            if self._is_native:
                require(module, _NATIVE)
                module.set_reduce_scatter_unused_params(True, recurse=False)
        for group in self._groups:
            if self._is_native:
                require(group, "_post_backward_pending")
            else:
                _adopt(group)
        self.set_sync(True)

    def ranks(self) -> dict[Tensor, list[int]]:
        """For each parameter, the ranks over which it is summed."""
        ranks = {}
        for group in self._groups:
            mesh = group.mesh_info.mesh.mesh.flatten().tolist()
            ranks.update({each.sharded_param: mesh for each in group.fsdp_params})
        return ranks

    def stand_ins(self) -> dict[Tensor, nn.Parameter]:
        """The gathered tensors that FSDP shows in a module, each with its sharded parameter."""
        return {
            stand_in: each.sharded_param
            for group in self._groups
            for each in group.fsdp_params
            for name in ("_unsharded_param", "_sharded_post_forward_param")  # Made on first use.
            if (stand_in := vars(each).get(name)) is not None
        }

    def set_sync(self, sync: bool) -> None:
        for module in self._modules:
            module.set_requires_gradient_sync(sync, recurse=False)

    @property
    def has_unsummed(self) -> bool:
        """Whether a backward with sync off has left gradients. It is the same on all ranks."""
        return any(group._post_backward_pending for group in self._groups)

    def sum(self) -> None:
        """Sums those. It leaves sync on."""
        self.set_sync(True)
        reshards = [group.reshard_after_backward for group in self._groups]
        for group in self._groups:
            group.reshard_after_backward = True
        for root in self._roots():
            if self._is_native:
                root.set_manual_backward_finalization(True)
                root.finalize_backward()
                root.set_manual_backward_finalization(False)
            else:
                _finalize(root._get_fsdp_state())
        for group, reshard in zip(self._groups, reshards, strict=True):
            group.reshard_after_backward = reshard

    def reset(self) -> None:
        """Discards them, and any forward or backward that an exception cut short."""
        for root in self._roots():
            if self._is_native:
                root.reset_iter_state()
            else:
                _reset(root._get_fsdp_state())

    def _roots(self) -> list[Any]:
        """Known only once they have run."""
        return [module for module in self._modules if module._get_fsdp_state()._is_root]


_NATIVE = "reset_iter_state set_manual_backward_finalization set_reduce_scatter_unused_params"


def _checked_groups(module: Any) -> list[Any]:  # noqa: ANN401
    require(module, "_get_fsdp_state set_force_sum_reduction_for_comms set_gradient_divide_factor")
    state = module._get_fsdp_state()
    require(
        state,
        "_is_root _modules_to_run_forward _root_post_backward_final_callback _training_state "
        "_state_ctx.all_states _state_ctx.is_last_backward _state_ctx.iter_forward_root "
        "_state_ctx.post_backward_final_callback_queued",
    )
    groups = _groups_of(state)
    for group in groups:
        require(
            group,
            "_partial_reduce_output _training_state finalize_backward "
            "fsdp_params mesh_info.mesh post_backward reduce_grads reshard reshard_after_backward",
        )
        for parameter in group.fsdp_params[:1]:
            require(parameter, "sharded_param")
    return groups


def _groups_of(state: Any) -> list[Any]:  # noqa: ANN401
    if has(state, "_fsdp_param_groups", since="2.12"):
        return list(state._fsdp_param_groups)
    require(state, "_fsdp_param_group")
    return [] if state._fsdp_param_group is None else [state._fsdp_param_group]


def _gathered(group: Any) -> Iterator[tuple[Any, Tensor]]:  # noqa: ANN401
    """Each parameter that has ever been gathered, with the whole tensor that autograd sees."""
    for each in group.fsdp_params:
        if (whole := vars(each).get("_unsharded_param")) is not None:
            yield each, whole


def _adopt(group: Any) -> None:  # noqa: ANN401
    """Has the group note a sum that it puts off, and sum zeros for what this rank did not use."""
    for parameter in group.fsdp_params[:1]:
        require(parameter, "to_accumulated_grad_if_needed unsharded_accumulated_grad")
    group.post_backward = functools.partial(_post_backward, group)
    group._post_backward_pending = any(
        whole.grad is not None or each.unsharded_accumulated_grad is not None
        for each, whole in _gathered(group)
    )


def _post_backward(group: Any, *_: object) -> None:  # noqa: ANN401
    group._post_backward_pending = not group.reduce_grads
    if group.reduce_grads:
        # One sum takes gradients of one type, and those that were kept are in `reduce_dtype`.
        any_kept = any(each.unsharded_accumulated_grad is not None for each in group.fsdp_params)
        for each, whole in _gathered(group):
            if each.sharded_param.requires_grad and each.unsharded_accumulated_grad is None:
                if whole.grad is None:
                    whole.grad = torch.zeros_like(whole)
                if any_kept:
                    each.to_accumulated_grad_if_needed()
    type(group).post_backward(group)


def _finalize(root: Any) -> None:  # noqa: ANN401
    """What ends each backward also sums every group that backward has not."""
    context = root._state_ctx
    was_last, context.is_last_backward = context.is_last_backward, True
    root._root_post_backward_final_callback()
    context.is_last_backward = was_last


def _reset(root: Any) -> None:  # noqa: ANN401
    context = root._state_ctx
    for state in context.all_states:
        state._training_state = idle = type(state._training_state).IDLE
        state._modules_to_run_forward.clear()
        for group in _groups_of(state):
            group._training_state = idle
            group._partial_reduce_output, group._post_backward_pending = None, False
            group.finalize_backward()  # Orders the stream behind what is in flight.
            group.reshard()
            for each, whole in _gathered(group):
                whole.grad = each.unsharded_accumulated_grad = None
    context.iter_forward_root, context.post_backward_final_callback_queued = None, False
