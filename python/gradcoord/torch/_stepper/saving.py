"""Saves and restores a window on all ranks together."""

from __future__ import annotations

import os
from typing import Any

import torch
from torch import Tensor
from torch.utils.dlpack import from_dlpack

from gradcoord import ArgumentError, _checks, _native
from gradcoord.torch._internals.tensors import local_tensor
from gradcoord.torch._placements import row_major
from gradcoord.torch._ranks.guards import complete_collectives
from gradcoord.torch._stepper.gradients import failing_together
from gradcoord.torch._stepper.held import Held, wide_dtype
from gradcoord.torch._stepper.window import Window


def save(window: Window, normalize: str, path: str | os.PathLike[str]) -> None:
    group, gradients = window.group, window.gradients
    if window.is_open:
        # Before any round: a rank with a shorter window is already in the engine's sum.
        with window.guarded():
            window.check_cleared()
            gradients.gather()
            complete_collectives()
    try:
        with failing_together(group):
            window.refuse_pending()
            window.settle()
            sums = [_on_host(gradients.held.get(parameter)) for parameter in gradients.names]
            file, form = _checks.file_name(path), _form_of(window, normalize)
            spikes = gradients.layout._native.spike_history()
        group._round(
            window.files.save, group._native, file, form, window.scale, window.totals, spikes, sums
        )
    finally:
        window.left_gradients()


def load(
    window: Window, normalize: str, path: str | os.PathLike[str]
) -> tuple[_native.WindowTotals, float, _native.SpikeHistory, Held]:
    """The newest save that every rank has, or an error on all. It changes nothing."""
    group, held = window.group, Held()
    with failing_together(group):
        window.gradients.follow_model()
        file, form = _checks.file_name(path), _form_of(window, normalize)
    scale, totals, spikes, sums = group._round(window.files.load, group._native, file, form)
    with failing_together(group):
        if scale not in (0, own_scale := window.scaling.scale()):
            raise ArgumentError(
                f'cannot load "{path}": the loss scale is {scale} in the file, but {own_scale} '
                "here. A GradScaler's state must be loaded first"
            )
        for (parameter, name), saved in zip(window.gradients.names.items(), sums, strict=True):
            if saved is None:
                continue
            try:
                held[parameter] = _placed(parameter, *saved)
            except (ValueError, RuntimeError) as error:
                if isinstance(error, torch.OutOfMemoryError):
                    raise
                raise ArgumentError(
                    f'cannot load "{path}": the gradient of "{name}" is malformed'
                ) from error
    group.barrier(tag="restored")
    return totals, scale, spikes, held


def _form_of(window: Window, normalize: str) -> _native.WindowForm:
    group, gradients = window.group, window.gradients
    tensors = [
        (
            name,
            local_tensor(parameter).numel() * (1 + parameter.is_complex()),
            str(wide_dtype(parameter).to_real()).removeprefix("torch."),
        )
        for parameter, name in gradients.names.items()
    ]
    layout = gradients.layout._native
    return _native.WindowForm(layout, group.rank, group.world_size, normalize, tensors)


def _on_host(total: Tensor | None) -> tuple[Any, int] | None:
    if total is None:
        return None
    if not total.is_sparse:
        return row_major(total.detach().cpu(), None), 0
    total = total.detach().coalesce()
    parts = [row_major(each.cpu(), None).flatten() for each in (total.indices(), total.values())]
    return torch.cat([each.view(torch.uint8) for each in parts]), total.sparse_dim()


def _placed(parameter: Tensor, array: object, sparse_dimensions: int, has_indices: bool) -> Tensor:
    """On the memory that the file was read into, if the parameter's device and strides allow."""
    local, dtype = local_tensor(parameter), wide_dtype(parameter)
    if sparse_dimensions not in range(local.dim() + 1):
        raise ValueError(f"it has {sparse_dimensions} sparse dimensions")
    data = torch.empty(0, dtype=torch.uint8, device="cpu") if array is None else from_dlpack(array)
    if has_indices:
        row = local.shape[sparse_dimensions:]
        rows = len(data) // (8 * sparse_dimensions + row.numel() * dtype.itemsize)
        indices, values = data.tensor_split([8 * sparse_dimensions * rows])
        return torch.sparse_coo_tensor(
            indices.view(torch.int64).view(sparse_dimensions, rows),
            values.clone().view(dtype).view(rows, *row),
            local.shape,
            check_invariants=True,
        ).to(local.device)
    total = data.view(dtype).view(local.shape)
    if not (local.is_cpu and local.is_contiguous()):
        total = torch.empty_like(local, dtype=dtype).copy_(total)
    return total.to_sparse(sparse_dimensions) if sparse_dimensions else total
