"""`clip_grad_norm_` for DTensors: a step over the ranks of their meshes."""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING

import torch
import torch.distributed as dist
from torch import Tensor

import gradcoord
from gradcoord._errors import kind_and_text
from gradcoord.torch._clip import norms
from gradcoord.torch._clip.gradients import Gradients
from gradcoord.torch._clip.layouts import Layouts, layouts_of
from gradcoord.torch._clip.peers import Peers
from gradcoord.torch._clip.scaling import Request, as_tensor, conclude, fixed_dtype
from gradcoord.torch._clip.stages import Meshes, Stages
from gradcoord.torch._clip.surveys import Survey
from gradcoord.torch._internals.tensors import replicated
from gradcoord.torch._placements import settle_gradient
from gradcoord.torch._ranks.waits import refuse_cut_short

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh


def clip_over_meshes(
    listed: list[Tensor],
    survey: Survey,
    max_norm: float,
    norm_type: float,
    error_if_nonfinite: bool,
    stages: Stages | None,
    wait: bool,
) -> Tensor:
    mesh = max(survey.meshes, key=lambda each: each.size())
    ranks = _connected_ranks(survey.meshes, dist.get_rank())
    peers = Peers(ranks)
    with _explaining(), peers as group:
        layouts = layouts_of(group.job, ranks)
        layouts.take_queued()
        request = _request(group.job, max_norm, norm_type, error_if_nonfinite)
        read = functools.partial(_read, group.job, listed, survey, request, stages is None)
        gradients = read()
        # An elastic loop must know that a step stands before it keeps the update.
        must_wait = wait or stages is not None or error_if_nonfinite or group.job._close.is_elastic
        may_queue = not must_wait and request.lets_kernels_write(())
        if may_queue and (scalars := layouts.queue_as_before(gradients)) is not None:
            torch.autograd.graph.increment_version(gradients.wholes + gradients.locals)
            return replicated(scalars.norm.to(fixed_dtype(gradients.dtypes)), mesh)
        gradients, measured, distributed = _measure(
            layouts, gradients, read, request, is_whole=stages is None
        )
    dtypes = set() if measured is None else gradients.dtypes
    if stages is not None:
        refuse_cut_short()
        assert not isinstance(measured, gradcoord.StepResult)
        own = measured or norms.combine([], request.order)
        measured, dtypes = stages.total(request, own, dtypes, Meshes(peers, layouts.identity))
    if measured is None:
        refuse_cut_short()
        return torch.tensor(0.0)
    value = conclude(gradients.locals, request, measured, gradients.write)
    if request.coefficient(value) != 1:
        # Autograd keeps one version for a DTensor, and another for its local tensor.
        torch.autograd.graph.increment_version(gradients.wholes)
    norm = as_tensor(value, dtypes, gradients.device)
    refuse_cut_short()  # A failure of another job than this one does not fail its round.
    if not distributed and stages is None:
        return norm
    return replicated(norm, mesh)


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


@contextlib.contextmanager
def _explaining() -> Iterator[None]:
    try:
        yield
    except (gradcoord.LayoutError, gradcoord.ReplicaError) as error:
        error.add_note(
            "clip_grad_norm_ needs the same parameters on all ranks of their meshes, in the same "
            "order, and counts plain tensors as replicated. If those ranks hold different "
            "parameters, use gradcoord.torch.Stepper."
        )
        raise


def _read(
    job: gradcoord.Job,
    listed: list[Tensor],
    survey: Survey,
    request: Request,
    may_write: bool,
    settle: Iterable[tuple[str, Tensor]] = (),
) -> Gradients:
    try:
        for name, parameter in settle:
            settle_gradient(name, parameter)
        return Gradients(listed, survey, request, may_write)
    except Exception as error:
        job.abort(f"clip_grad_norm_ cannot read its gradients: {kind_and_text(error)}")


def _measure(
    layouts: Layouts,
    gradients: Gradients,
    read: Callable[[Iterable[tuple[str, Tensor]]], Gradients],
    request: Request,
    *,
    is_whole: bool,
) -> tuple[Gradients, gradcoord.StepResult | norms.Norm | None, bool]:
    """Returns the gradients, their norm, and whether any rank has a DTensor's gradient.

    The norm is None if no rank has a gradient. It is a step's result only if it `is_whole`, and
    then that step may have clipped.
    """
    result = layouts.step_as_before(gradients)
    distributed = True
    if result is None:
        present, distributed, exact = layouts.agree(gradients)
        if not present:
            return gradients, None, False
        if gradients.unsettled:
            gradients = read([(name, gradients.parameters[name]) for name in gradients.unsettled])
        if exact:
            result = layouts.step(gradients)
        else:
            layouts.compare_copies(gradients)

    # A step has checked the layout and the copies, whatever the norm's order.
    if result is not None and request.order == 2 and is_whole:
        return gradients, result, distributed
    is_complex = any(each.is_complex() for each in gradients.parameters.values())
    norm = norms.from_step(result, request.order, is_complex)
    return gradients, norm or _norm_by_torch(layouts, gradients, request), distributed


def _norm_by_torch(layouts: Layouts, gradients: Gradients, request: Request) -> norms.Norm:
    job, order, tag = layouts.job, request.order, request.tag
    try:
        by_name = norms.by_torch(gradients.local, order)
    except Exception as error:
        job.abort(f"clip_grad_norm_ cannot find a norm of order {order}: {kind_and_text(error)}")
    if order == 0:
        counts = [by_name[name].value if name in by_name else 0 for name in gradients.parameters]
        return norms.Norm(order, 1.0, sum(layouts.largest(counts, tag)))
    own = norms.combine(by_name.values(), order)
    (scale,) = job.all_reduce([own.scale], "min" if order < 0 else "max", tag)
    if math.isinf(order):
        return norms.Norm(order, scale)
    replicas = {shard.name: shard.replicas for shard in layouts.last.layout.shards}
    share = math.fsum(norm.powers_at(scale) / replicas[name] for name, norm in by_name.items())
    return norms.Norm(order, scale, *job.all_reduce([share], "sum", tag))
