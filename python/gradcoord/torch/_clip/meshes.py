"""`clip_grad_norm_` for DTensors: a step over the ranks of their meshes."""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Iterable
from typing import TYPE_CHECKING

import torch
import torch.distributed as dist
from torch import Tensor

import gradcoord
from gradcoord._errors import kind_and_text
from gradcoord.torch._clip.layouts import Gradients, Layouts, layouts_of
from gradcoord.torch._clip.scaling import Request, as_tensor, conclude
from gradcoord.torch._internals.tensors import is_dtensor
from gradcoord.torch._placements import settle_gradient
from gradcoord.torch._ranks.jobs import job_over
from gradcoord.torch._ranks.waits import refuse_cut_short

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh

# Errors after which the job's next round works.
_PASSING = (gradcoord.ArgumentError, gradcoord.LayoutError, gradcoord.ReplicaError)


def counts(parameter: Tensor) -> bool:
    """Asks the parameter, since a rank must take part even if it has no gradient."""
    if is_dtensor(parameter) and parameter.device_mesh.get_coordinate() is None:
        return False
    return parameter.requires_grad or parameter.grad is not None


@functools.cache
def _name(index: int) -> str:
    return f"parameters[{index}]"


def clip_over_meshes(
    listed: list[Tensor], max_norm: float, norm_type: float, error_if_nonfinite: bool
) -> Tensor:
    from torch.distributed.tensor import DTensor, Replicate

    parameters = {_name(index): each for index, each in enumerate(listed) if counts(each)}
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


def _read(
    job: gradcoord.Job, parameters: dict[str, Tensor], request: Request, settle: Iterable[str] = ()
) -> Gradients:
    try:
        for name in settle:
            settle_gradient(name, parameters[name])
        return Gradients(parameters, request)
    except Exception as error:
        job.abort(f"clip_grad_norm_ cannot read its gradients: {kind_and_text(error)}")


def _clip(layouts: Layouts, parameters: dict[str, Tensor], request: Request) -> tuple[Tensor, bool]:
    """Returns the norm, and whether any rank has a DTensor's gradient."""
    gradients = _read(layouts.job, parameters, request)
    result = layouts.step_as_before(gradients)
    distributed = True
    if result is None:
        present, distributed, exact = layouts.agree(gradients)
        if not present:
            return torch.tensor(0.0), False
        if gradients.unsettled:
            gradients = _read(layouts.job, parameters, request, settle=gradients.unsettled)
        if exact:
            result = layouts.step(gradients)

    # The step has checked the layout and the copies, whatever the norm's order.
    measured: gradcoord.StepResult | float
    if result is not None and request.order == 2:
        measured = result
    elif result is not None and request.order == math.inf:
        measured = result.maximum
    else:
        measured = _norm_of_order(layouts, gradients, request.order)
    norm = conclude(list(gradients.local.values()), request, measured, gradients.write)
    return as_tensor(norm, gradients.dtypes, gradients.device), distributed


def _norm_of_order(layouts: Layouts, gradients: Gradients, order: float) -> float:
    """Combines torch's norms of the shards, in float64."""
    job, tag = layouts.job, f"norm of order {order}"
    try:
        shards = {name: each for name, each in gradients.local.items() if each.numel() > 0}
        norms = [_shard_norm(each, order).to(gradients.device) for each in shards.values()]
        stacked = torch.stack(norms).cpu() if norms else torch.zeros(0, dtype=torch.float64)
    except Exception as error:
        job.abort(f"clip_grad_norm_ cannot find a {tag}: {kind_and_text(error)}")
    by_name = dict(zip(shards, stacked.tolist(), strict=True))

    if order == 0:
        # As in torch: how many gradients are not all zeros.
        return sum(layouts.largest([by_name.get(n, 0) != 0 for n in gradients.parameters], tag))
    # Powers are taken relative to the norm that dominates, so that none overflows.
    if order < 0:
        (scale,) = job.all_reduce([stacked.min().item() if norms else math.inf], "min", tag)
    else:
        (scale,) = job.all_reduce([stacked.max().item() if norms else 0.0], "max", tag)
    if math.isinf(order) or not 0 < scale < math.inf:
        return scale
    replicas = {shard.name: shard.replicas for shard in layouts.last.layout.shards}
    share = math.fsum((norm / scale) ** order / replicas[name] for name, norm in by_name.items())
    (total,) = job.all_reduce([share], "sum", tag)
    return scale * (torch.tensor(total, dtype=torch.float64) ** (1 / order)).item()


def _shard_norm(shard: Tensor, order: float) -> Tensor:
    dtype = torch.complex128 if shard.is_complex() else torch.float64
    norm: Tensor = torch.linalg.vector_norm(shard.to_dense(), order, dtype=dtype)
    return norm
