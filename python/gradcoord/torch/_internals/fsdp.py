"""FSDP2: making it sum, and completing or discarding a sum.

From 2.15 torch does all of this itself. The functions at the end do the same for earlier releases.
"""

import dataclasses
import functools
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from gradcoord.torch._internals import autograd
from gradcoord.torch._internals.names import has, require

_Pairs = Iterable[tuple[Tensor, Tensor]]
_Announce = Callable[[str, bool], None]


class Sharding(NamedTuple):
    """How FSDP splits the tensor that it gathers, which may itself be a tensor-parallel slice."""

    dim: int
    pieces: int
    first: int  # The real elements of the pieces before this rank's, if each were full.
    has_other_dimensions: bool  # Whether the parameter's mesh is wider than FSDP's.


class Fsdp:
    """The modules of a model that `fully_shard` has wrapped. They sum until all who ask `close`."""

    def __init__(self, modules: list[Any], waiting: Callable[[Any], Any]) -> None:
        """`waiting` wraps each call in which a GPU's stream waits for other ranks."""
        self._modules = modules
        self._waiting = waiting
        self._groups = [group for module in modules for group in _checked_groups(module)]
        self._is_native = all(has(m, "finalize_backward", since="2.15") for m in modules)
        self._listener: Callable[[], Callable[[_Pairs], None] | None] = lambda: None
        self._announced: dict[Any, str] = {}
        self._announce: Callable[[], _Announce | None] = lambda: None
        self.index()
        for module in modules if self._is_native else ():
            require(module, _NATIVE)
        for group in self._groups:
            self._adopt(group)
        self.set_sync(True)

    def index(self) -> None:
        """Again after parameters were replaced."""
        self._owners = {e.sharded_param: (g, e) for g in self._groups for e in g.fsdp_params}
        self._parameters = list(self._owners)

    def _adopt(self, group: Any) -> None:  # noqa: ANN401
        summing: dict[str, object] = {
            "gradient_divide_factor": 1.0,
            "force_sum_reduction_for_comms": True,
        }
        if self._is_native:
            require(group, "_post_backward_pending")
            summing["reduce_scatter_unused_params"] = True
        else:
            _note_pending(group)
        post_backward = type(group).post_backward if self._is_native else _post_backward
        summing["post_backward"] = functools.partial(_reduce, post_backward, group)
        summing["unshard"] = functools.partial(_unshard, group)
        require(group, " ".join(summing))
        summing["wait_for_unshard"] = functools.partial(_wait_for_unshard, group)
        for name in _WAITING if group.device.type != "cpu" else ():
            call = summing.get(name) or functools.partial(getattr(type(group), name), group)
            summing[name] = self._waiting(call)
        own = {name: getattr(group, name) for name in summing}
        adoption = vars(group).setdefault("_gradcoord", _Adoption(own))
        adoption.users.add(self)
        adoption.latest = weakref.ref(self)
        vars(group).update(summing)

    def close(self) -> None:
        for group in self._groups:
            # The collector empties the set first, if it takes several users at once.
            if (adoption := vars(group).get("_gradcoord")) is None:
                continue
            adoption.users.discard(self)
            if not adoption.users:
                vars(group).update(vars(group).pop("_gradcoord").own_settings)
                group.reduce_grads = group.all_reduce_grads = True

    def on_gather(self, listener: Callable[[_Pairs], None]) -> None:
        """Calls a method, which it does not keep alive, as `gathered` would after each gather."""
        self._listener = weakref.WeakMethod(listener)

    def on_collective(self, listener: _Announce, names: dict[Tensor, str], ranks: int) -> None:
        """Calls `listener(name, is_syncing)`, a method that it does not keep alive, before each
        gather and sum of training. Only units that span so many `ranks` count."""
        self._announce = weakref.WeakMethod(listener)
        for group in self._groups:
            parameters = (each.sharded_param for each in group.fsdp_params)
            spanning = (p for p in parameters if p in names and p.device_mesh.size() == ranks)
            if (parameter := next(spanning, None)) is not None:
                self._announced[group] = names[parameter]

    def gathered(self) -> _Pairs:
        """Each sharded parameter that has ever been gathered, with the whole that autograd sees."""
        return [(each.sharded_param, whole) for g in self._groups for each, whole in _gathered(g)]

    def unsummed(self) -> _Pairs:
        """Each sharded parameter with a whole gradient that a backward with sync off has left."""
        for group in self._groups:
            for each, whole in _gathered(group) if group._post_backward_pending else ():
                kept = None if self._is_native else each.unsharded_accumulated_grad
                yield from ((each.sharded_param, g) for g in (whole.grad, kept) if g is not None)

    def summed_with(self, parameter: Tensor) -> list[Tensor]:
        """A backward ends with the sums of all groups, also of those that it did not reach."""
        return self._parameters if parameter in self._owners else []

    def puts_off(self, parameter: Tensor) -> bool:
        """Whether a backward would now leave its gradient apart from `.grad`."""
        if parameter not in self._owners:
            return False
        group, _ = self._owners[parameter]
        return not (group.reduce_grads and group.all_reduce_grads)

    def discard(self, parameter: Tensor) -> None:
        """What such a backward has left. HSDP keeps a group's partial sums as one."""
        group, each = self._owners[parameter]
        group._partial_reduce_output = None
        if not self._is_native:
            each.unsharded_accumulated_grad = None
        if (whole := vars(each).get("_unsharded_param")) is not None:
            whole.grad = None

    def shardings(self) -> dict[Tensor, Sharding]:
        shardings = {}
        for group in self._groups:
            info = group.mesh_info
            is_split = info.shard_mesh_dim is not None
            pieces, piece = (info.shard_mesh_size, info.shard_mesh_rank) if is_split else (1, 0)
            for each in group.fsdp_params:
                parameter = each.sharded_param
                size = each.padded_sharded_param_size.numel() * (1 + parameter.is_complex())
                is_wider = parameter.device_mesh.size() > info.mesh.size()
                shardings[parameter] = Sharding(
                    each.fsdp_placement.dim, pieces, piece * size, is_wider
                )
        return shardings

    def sent_as(self) -> dict[Tensor, set[torch.dtype]]:
        """The types in which each parameter's gradient may be added and sent, besides its own."""
        return {
            each.sharded_param: {each.mp_policy.param_dtype, each.mp_policy.reduce_dtype} - {None}
            for group in self._groups
            for each in group.fsdp_params
        }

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
        return self.has_partial_sums or any(group._post_backward_pending for group in self._groups)

    @property
    def has_partial_sums(self) -> bool:
        """Whether HSDP has summed within each replica, and put off the sum across them."""
        return any(group._partial_reduce_output is not None for group in self._groups)

    def sum(self) -> None:
        """Sums those. It leaves sync on."""
        self.set_sync(True)
        reshards = [group.reshard_after_backward for group in self._groups]
        for group in self._groups:
            group.reshard_after_backward = True
        for root in self._roots():
            state = root._get_fsdp_state()
            if self._is_native and not self.has_partial_sums:
                root.set_manual_backward_finalization(True)
                root.finalize_backward()
                root.set_manual_backward_finalization(False)
                continue
            if self._is_native:  # torch's own way refuses partial sums.
                require(state, "_state_ctx.manual_backward_finalization_active")
                state._state_ctx.manual_backward_finalization_active = False
            _finalize(state)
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


_WAITING = ("wait_for_unshard", "post_backward", "finalize_backward")
_NATIVE = "reset_iter_state set_manual_backward_finalization"


@dataclasses.dataclass
class _Adoption:
    own_settings: dict[str, object]
    users: weakref.WeakSet[Fsdp] = dataclasses.field(default_factory=weakref.WeakSet)
    latest: Callable[[], Fsdp | None] = lambda: None


def _announce(group: Any, deed: str, *, is_syncing: bool) -> None:  # noqa: ANN401
    user = group._gradcoord.latest()
    is_wanted = user in group._gradcoord.users and group in user._announced
    if is_wanted and (listener := user._announce()) is not None:
        listener(f"FSDP2 {deed} the unit of {user._announced[group]}", is_syncing)


def _unshard(group: Any, *arguments: object, **keywords: object) -> None:  # noqa: ANN401
    in_backward = autograd.in_backward()
    is_due = group._all_gather_result is None and not group.is_unsharded
    # Under HSDP one replica may gather a frozen unit that another has no use for.
    info = group.mesh_info
    is_due = is_due and info.shard_mesh_dim is not None and info.shard_mesh_size == info.mesh.size()
    if is_due and (group.unshard_in_backward if in_backward else torch.is_grad_enabled()):
        _announce(group, "gathers", is_syncing=group.reduce_grads or not in_backward)
    type(group).unshard(group, *arguments, **keywords)


def _reduce(post_backward: Callable[[Any], None], group: Any, *_: object) -> None:  # noqa: ANN401
    if group.reduce_grads and any(each.sharded_param.requires_grad for each, _ in _gathered(group)):
        _announce(group, "sums", is_syncing=True)
    post_backward(group)


def _wait_for_unshard(group: Any) -> None:  # noqa: ANN401
    type(group).wait_for_unshard(group)
    for user in list(group._gradcoord.users):
        if (listener := user._listener()) is not None:
            listener((each.sharded_param, whole) for each, whole in _gathered(group))


def _checked_groups(module: Any) -> list[Any]:  # noqa: ANN401
    require(module, "_get_fsdp_state")
    state = module._get_fsdp_state()
    require(
        state,
        "_is_root _modules_to_run_forward _root_post_backward_final_callback _training_state "
        "_state_ctx.all_states _state_ctx.is_last_backward _state_ctx.iter_forward_root "
        "_state_ctx.post_backward_final_callback_queued",
    )
    found = _groups_of(state)
    for group in found:
        require(
            group,
            "_partial_reduce_output _training_state all_reduce_grads device finalize_backward "
            "fsdp_params mesh_info.mesh mesh_info.shard_mesh_dim post_backward reduce_grads "
            "reshard reshard_after_backward wait_for_unshard _all_gather_result is_unsharded "
            "unshard unshard_in_backward",
        )
        for parameter in group.fsdp_params[:1]:
            require(parameter, "fsdp_placement mp_policy padded_sharded_param_size sharded_param")
    return found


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


def _note_pending(group: Any) -> None:  # noqa: ANN401
    for parameter in group.fsdp_params[:1]:
        require(parameter, "to_accumulated_grad_if_needed unsharded_accumulated_grad")
    group._post_backward_pending = any(
        whole.grad is not None or each.unsharded_accumulated_grad is not None
        for each, whole in _gathered(group)
    )


def _post_backward(group: Any) -> None:  # noqa: ANN401
    """Notes a sum that it puts off, and sums zeros for what this rank did not use."""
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
