"""`clip_grad_norm_` for DTensors: a step over the ranks of their meshes."""

from __future__ import annotations

import contextlib
import functools
import math
from typing import TYPE_CHECKING

import torch
import torch.distributed as dist
from torch import Tensor

import gradcoord
from gradcoord.torch._clip.layouts import Facts, Layouts, Parameters, layouts_of, name_of
from gradcoord.torch._clip.scaling import Request, conclude, is_readable, readable
from gradcoord.torch._internals.tensors import is_dtensor, local_tensor
from gradcoord.torch._placements import settle_gradient
from gradcoord.torch._ranks.jobs import job_over
from gradcoord.torch._ranks.waits import refuse_cut_short

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh

# Errors after which the job's next round works.
_PASSING = (gradcoord.ArgumentError, gradcoord.LayoutError, gradcoord.ReplicaError)


def is_distributed(parameter: Tensor) -> bool:
    # Asks the parameter, since a rank must take part even if it has no gradient.
    return is_dtensor(parameter) and _counts(parameter)


def _counts(parameter: Tensor) -> bool:
    if is_dtensor(parameter) and parameter.device_mesh.get_coordinate() is None:
        return False
    return parameter.requires_grad or parameter.grad is not None


def clip_over_meshes(
    listed: list[Tensor], max_norm: float, norm_type: float, error_if_nonfinite: bool
) -> Tensor:
    from torch.distributed.tensor import DTensor, Replicate

    parameters = {index: each for index, each in enumerate(listed) if _counts(each)}
    # A mesh is slow to hash, and most parameters share one object.
    by_id = {id(p.device_mesh): p.device_mesh for p in parameters.values() if is_dtensor(p)}
    meshes = tuple(dict.fromkeys(by_id.values()))
    ranks = _connected_ranks(meshes, dist.get_rank())
    job = job_over(ranks)
    is_own_job = len(ranks) < dist.get_world_size()  # Now, as a failure may end torch's groups.
    try:
        request = _request(job, max_norm, norm_type, error_if_nonfinite)
        norm, distributed = _clip(layouts_of(job, ranks), parameters, request)
    except gradcoord.Error as error:
        _explain(error, ranks)
        if is_own_job and not isinstance(error, _PASSING):
            # The caller cannot reach this job to rejoin it, so the next call makes another.
            job.close()
        raise
    refuse_cut_short()  # A failure of another job than this one does not fail its round.
    if not distributed:
        return norm
    mesh = max(meshes, key=lambda each: each.size())
    return DTensor.from_local(norm, mesh, [Replicate()] * mesh.ndim, run_check=False)


def _request(
    job: gradcoord.Job, max_norm: float, norm_type: float, error_if_nonfinite: bool
) -> Request:
    try:
        return Request(float(max_norm), float(norm_type), error_if_nonfinite)
    except Exception as error:
        # This rank gets the error that torch would raise, and the others hear of it.
        with contextlib.suppress(gradcoord.ArgumentError):
            job.abort(f"max_norm is {max_norm!r} and norm_type is {norm_type!r}: {error}")
        raise


@functools.lru_cache(maxsize=64)
def _connected_ranks(meshes: tuple[DeviceMesh, ...], rank: int) -> tuple[int, ...]:
    """The ranks that `rank` reaches through these meshes and its peers' meshes like them."""
    members = [mesh.mesh.flatten().tolist() for mesh in meshes]
    ranks = set().union(*members)
    if len(ranks) == max(map(len, members)):
        return tuple(sorted(ranks))
    # A row and a column of a grid: only the peers know its other ranks.
    reached = torch.zeros(dist.get_world_size(), dtype=torch.int32, device=meshes[0].device_type)
    reached[rank] = 1
    for mesh in meshes:
        for group in mesh.get_all_groups():
            dist.all_reduce(reached, dist.ReduceOp.MAX, group)
    found = tuple(reached.nonzero().view(-1).tolist())
    refuse_cut_short()
    return found


def _explain(error: gradcoord.Error, ranks: tuple[int, ...]) -> None:
    if ranks[-1] != len(ranks) - 1:
        error.ranks = [ranks[rank] for rank in error.ranks]
        error.add_note(
            f"That message numbers the meshes' ranks from 0. The ranks at fault are {error.ranks} "
            "in the process group."
        )
    if isinstance(error, gradcoord.LayoutError | gradcoord.ReplicaError):
        error.add_note(
            "clip_grad_norm_ needs the same parameters on all ranks of their meshes, in the same "
            "order, and counts plain tensors as replicated. If ranks hold different parameters, "
            "use gradcoord.torch.Stepper."
        )


class _Gradients:
    """This rank's gradients, and the buffers through which the kernels read them."""

    def __init__(self, parameters: Parameters) -> None:
        whole = {i: grad for i, each in parameters.items() if (grad := each.grad) is not None}
        self.distributed = any(map(is_dtensor, whole.values()))
        self.unsettled = [i for i, each in whole.items() if _is_unsettled(i, parameters, each)]
        self.local = {i: local_tensor(each) for i, each in whole.items()}
        self.dtypes = {each.dtype for each in (self.local or parameters).values()}
        self.device = local_tensor(next(iter((self.local or parameters).values()))).device
        self.exact = all(map(is_readable, self.local.values()))
        self.buffers: dict[str, Tensor] = {}
        self.copied = False
        if self.exact and not self.unsettled:
            self._make_buffers()

    def _make_buffers(self) -> None:
        addresses = set()
        for index, local in self.local.items():
            buffer = readable(local if local.layout is torch.strided else local.to_dense())
            address = buffer.data_ptr()
            if address in addresses and buffer.numel() > 0:
                # A parameter that is listed twice counts twice, as in torch.
                buffer = buffer.clone()
            addresses.add(address)
            self.copied |= buffer is not local
            self.buffers[name_of(index)] = buffer

    def written_for(self, request: Request) -> bool:
        return self.exact and not self.copied and request.lets_kernels_write(self.dtypes)


def _is_unsettled(index: int, parameters: Parameters, gradient: Tensor) -> bool:
    parameter = parameters[index]
    if not is_dtensor(parameter):
        if not is_dtensor(gradient):
            return False
    elif is_dtensor(gradient) and gradient.device_mesh == parameter.device_mesh:
        return bool(gradient.placements != parameter.placements)
    raise gradcoord.ArgumentError(f"the gradient of {name_of(index)} is not on its mesh")


def _read(job: gradcoord.Job, parameters: Parameters, settle: bool = False) -> _Gradients:
    try:
        if settle:
            for index, parameter in parameters.items():
                settle_gradient(name_of(index), parameter)
        return _Gradients(parameters)
    except Exception as error:
        job.abort(f"clip_grad_norm_ cannot read its gradients: {type(error).__name__}: {error}")


def _clip(layouts: Layouts, parameters: Parameters, request: Request) -> tuple[Tensor, bool]:
    """Returns the norm, and whether any rank has a DTensor's gradient."""
    gradients = _read(layouts.job, parameters)
    ready = gradients.distributed and gradients.exact and not gradients.unsettled
    written = gradients.written_for(request)
    result = layouts.step_as_before(parameters, gradients.buffers, request.limit, written, ready)
    distributed = True
    if result is None:
        present = bool(gradients.local)
        agreed = layouts.agree(
            parameters, gradients.unsettled, Facts(present, gradients.distributed, gradients.exact)
        )
        if not agreed.present:
            return torch.tensor(0.0), False
        if gradients.unsettled:
            gradients = _read(layouts.job, parameters, settle=True)
        distributed = agreed.distributed
        written = agreed.exact and gradients.written_for(request)
        if agreed.exact:
            result = layouts.step(parameters, gradients.buffers, request.limit, written)

    # The step has checked the layout and the copies, whatever the norm's order.
    measured: gradcoord.StepResult | float
    if result is not None and request.order == 2:
        measured = result
    elif result is not None and request.order == math.inf:
        measured = result.maximum
    else:
        measured = _norm_of_order(layouts, parameters, gradients, request.order)
    local = list(gradients.local.values())
    norm = conclude(local, request, measured, written, gradients.dtypes, gradients.device)
    return norm, distributed


def _norm_of_order(
    layouts: Layouts, parameters: Parameters, gradients: _Gradients, order: float
) -> float:
    """Combines torch's norms of the shards, in float64."""
    job, tag = layouts.job, f"norm of order {order}"
    try:
        shards = {i: each for i, each in gradients.local.items() if each.numel() > 0}
        norms = [_shard_norm(each, order).to(gradients.device) for each in shards.values()]
        stacked = torch.stack(norms).cpu() if norms else torch.zeros(0, dtype=torch.float64)
    except Exception as error:
        job.abort(f"clip_grad_norm_ cannot find a {tag}: {type(error).__name__}: {error}")
    by_index = dict(zip(shards, stacked.tolist(), strict=True))

    if order == 0:
        # As in torch: how many gradients are not all zeros.
        return sum(layouts.largest([by_index.get(i, 0) != 0 for i in parameters], tag))
    # Powers are taken relative to the norm that dominates, so that none overflows.
    if order < 0:
        (scale,) = job.all_reduce([stacked.min().item() if norms else math.inf], "min", tag)
    else:
        (scale,) = job.all_reduce([stacked.max().item() if norms else 0.0], "max", tag)
    if math.isinf(order) or not 0 < scale < math.inf:
        return scale
    replicas = layouts.replicas()
    share = math.fsum(
        (norm / scale) ** order / replicas[name_of(i)] for i, norm in by_index.items()
    )
    (total,) = job.all_reduce([share], "sum", tag)
    return scale * (torch.tensor(total, dtype=torch.float64) ** (1 / order)).item()


def _shard_norm(shard: Tensor, order: float) -> Tensor:
    dtype = torch.complex128 if shard.is_complex() else torch.float64
    norm: Tensor = torch.linalg.vector_norm(shard.to_dense(), order, dtype=dtype)
    return norm
