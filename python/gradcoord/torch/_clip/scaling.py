"""What `clip_grad_norm_` does with a norm, and with gradients that the kernels cannot write."""

import functools
import math
import warnings
from collections.abc import Collection
from typing import NamedTuple

import torch
from torch import Tensor

import gradcoord
from gradcoord.torch._placements import is_dense

PLAIN = frozenset({Tensor, torch.nn.Parameter})

_EPSILON = 1e-6
_FLOATS = frozenset({torch.float16, torch.bfloat16, torch.float32, torch.float64})
# torch multiplies in float32, where smaller factors would lose digits or vanish.
_SMALLEST_FACTOR = 2.0**-100

_runs_on: dict[torch.device, bool] = {}


class Request(NamedTuple):
    max_norm: float
    order: float
    error_if_nonfinite: bool

    @property
    def limit(self) -> float | None:
        """The limit for the kernels, or None if they are only to measure."""
        return self.max_norm if self.order == 2 and 0 < self.max_norm < math.inf else None

    def lets_kernels_write(self, dtypes: Collection[torch.dtype]) -> bool:
        # The norm of finite float64 values can be infinite, and that error must come first.
        return self.limit is not None and not (self.error_if_nonfinite and torch.float64 in dtypes)


def is_readable(gradient: Tensor) -> bool:
    """Whether the kernels can read `readable(gradient)`."""
    return (
        type(gradient) in PLAIN
        and (gradient.is_cpu or (gradient.is_cuda and _kernels_run_on(gradient.device)))
        and gradient.dtype.to_real() in _FLOATS
        and not (gradient.is_mkldnn or gradient.is_nested)
    )


def _kernels_run_on(gpu: torch.device) -> bool:
    """They do not in a build without CUDA, on an old card, or under ROCm."""
    try:
        if gpu not in _runs_on:
            gradcoord.clip([torch.ones(1, dtype=torch.float32, device=gpu)], None, write=False)
        return _runs_on.setdefault(gpu, True)
    except gradcoord.ArgumentError as error:
        message = f"clip_grad_norm_ leaves the gradients on {gpu} to torch, whose norm is not exact"
        warnings.warn(f"{message}: {error}", stacklevel=1)
        if "out of memory" not in str(error):  # That may pass.
            _runs_on[gpu] = False
        return False


def readable(gradient: Tensor) -> Tensor:
    """Real values without gaps that have the same norm: the gradient itself, if it will do."""
    if gradient.layout is not torch.strided:
        gradient = (gradient.coalesce() if gradient.is_sparse else gradient).values()
    elif not is_dense(gradient):
        if 0 in gradient.stride():
            # Raises torch's error for an expanded tensor before any other gradient has changed.
            gradient.mul_(1)
        gradient = gradient.contiguous()
    if gradient.is_complex():
        return gradient.to(torch.complex128).abs()
    return gradient.resolve_neg() if gradient.is_neg() else gradient


def conclude(
    gradients: list[Tensor], request: Request, measured: gradcoord.StepResult | float, written: bool
) -> float:
    """Scales the gradients, unless the kernels were told to and did, and returns the norm."""
    norm = measured if isinstance(measured, float) else measured.norm
    if request.error_if_nonfinite and not math.isfinite(norm):
        raise RuntimeError(
            f"The total norm of order {request.order} for gradients from `parameters` is "
            "non-finite, so it cannot be clipped. To disable this error and scale the gradients "
            "by the non-finite norm anyway, set `error_if_nonfinite=False`"
        )
    if isinstance(measured, float) or not measured.finite:
        _scale(gradients, _coefficient(request.max_norm, norm))
    elif request.limit is None:
        if request.max_norm != math.inf:
            _scale(gradients, _coefficient(request.max_norm, norm))
    elif not written:
        _scale(gradients, measured.coefficient)
    elif measured.clipped:
        # Autograd must learn of the write, in case it has saved one of these.
        torch.autograd.graph.increment_version(gradients)
    return norm


def _coefficient(max_norm: float, norm: float) -> float:
    ratio = max_norm / (norm + _EPSILON)
    return 1.0 if ratio > 1 else ratio


def _scale(gradients: list[Tensor], factor: float) -> None:
    while 0 < abs(factor) < _SMALLEST_FACTOR:
        _scale(gradients, _SMALLEST_FACTOR)
        factor /= _SMALLEST_FACTOR
    if factor != 1:
        for gradient in gradients:
            gradient.mul_(factor)


def as_tensor(norm: float, dtypes: Collection[torch.dtype], device: torch.device) -> Tensor:
    """In the type that torch would return, or if the norm overflows it, the next that holds it."""
    usual = functools.reduce(torch.promote_types, (dtype.to_real() for dtype in dtypes))
    fitting = (t for t in (usual, torch.float32, torch.float64) if norm <= torch.finfo(t).max)
    # torch.tensor would copy from the host, and so wait for the write pass.
    return torch.full((), norm, dtype=next(fitting, usual), device=device)
