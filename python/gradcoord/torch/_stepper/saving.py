"""Saves and restores a window on all ranks together."""

from __future__ import annotations

import os
from typing import Any

import torch
from torch import Tensor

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
        group._round(
            window.files.save, group._native, file, form, window.scale, window.totals, sums
        )
    finally:
        window.left_gradients()


def load(
    window: Window, normalize: str, path: str | os.PathLike[str]
) -> tuple[_native.WindowTotals, float, Held]:
    """The newest save that every rank has, or an error on all. It changes nothing."""
    group, held = window.group, Held()
    with failing_together(group):
        window.gradients.follow_model()
        file, form = _checks.file_name(path), _form_of(window, normalize)
    scale, totals, sums = group._round(window.files.load, group._native, file, form)
    with failing_together(group):
        if scale not in (0, own_scale := window.scaling.scale()):
            raise ArgumentError(
                f'cannot load "{path}": the loss scale is {scale} in the file, but {own_scale} '
                "here. A GradScaler's state must be loaded first"
            )
        for (parameter, name), saved in zip(window.gradients.names.items(), sums, strict=True):
            if saved is None:
                continue
            if saved[1] not in range(parameter.dim() + 1):
                raise ArgumentError(f'cannot load "{path}": the gradient of "{name}" is malformed')
            held[parameter] = _placed(parameter, *saved)
    group.barrier(tag="restored")
    return totals, scale, held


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
    elements = row_major(total.detach().to_dense().cpu(), None)
    return elements, total.sparse_dim() if total.is_sparse else 0


def _placed(parameter: Tensor, elements: bytearray, sparse_dimensions: int) -> Tensor:
    total = torch.empty_like(local_tensor(parameter), dtype=wide_dtype(parameter))
    if elements:
        total.copy_(torch.frombuffer(elements, dtype=total.dtype).view(total.shape))
    return total.to_sparse(sparse_dimensions) if sparse_dimensions else total
