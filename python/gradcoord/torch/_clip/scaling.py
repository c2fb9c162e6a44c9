"""What `clip_grad_norm_` does with a norm, and with gradients that the kernels cannot write."""

import functools
import math
import warnings
from collections.abc import Collection
from typing import NamedTuple, SupportsFloat

import torch
from torch import Tensor

import gradcoord
from gradcoord import _arrays, _native
from gradcoord._settings import settings
from gradcoord.torch._clip.norms import Norm
from gradcoord.torch._internals.tensors import stored_values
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
        """`max_norm`, if the kernels take it."""
        return self.max_norm if 0 < self.max_norm < math.inf else None

    @property
    def tag(self) -> str:
        """For a round whose members must have made the same request."""
        return f"clip_grad_norm_(max_norm={self.max_norm}, norm_type={self.order})"

    def may_refuse_finite(self, dtypes: Collection[torch.dtype]) -> bool:
        """The norm of finite float64 values can be infinite, and that error must come first."""
        return self.error_if_nonfinite and any(t.to_real() is torch.float64 for t in dtypes)

    def lets_kernels_write(self, dtypes: Collection[torch.dtype]) -> bool:
        return self.order == 2 and self.limit is not None and not self.may_refuse_finite(dtypes)

    def check(self, norm: SupportsFloat) -> None:
        if self.error_if_nonfinite and not math.isfinite(norm):
            raise RuntimeError(
                f"The total norm of order {self.order} for gradients from `parameters` is "
                "non-finite, so it cannot be clipped. To disable this error and scale the "
                "gradients by the non-finite norm anyway, set `error_if_nonfinite=False`"
            )

    def coefficient(self, norm: float) -> float:
        ratio = self.max_norm / (norm + _EPSILON)
        return 1.0 if ratio > 1 else ratio


@functools.lru_cache(maxsize=4)
def settings_for(limit: float | None) -> _native.Settings:
    return settings(limit, _EPSILON)


def refuse_freed(name: str, gradient: Tensor) -> None:
    """Before torch reads it, which could crash."""
    if problem := _arrays.missing_memory(stored_values(gradient)):
        raise gradcoord.ArgumentError(f'the gradient of "{name}" cannot be read: {problem}')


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


def as_real(gradient: Tensor) -> Tensor:
    """A complex gradient's real and imaginary parts, if a view can show them. Others as given."""
    has_view = gradient.is_complex() and gradient.layout is torch.strided
    if has_view and not (gradient.is_conj() or gradient.is_neg()):
        return torch.view_as_real(gradient)
    return gradient


def readable(gradient: Tensor) -> Tensor:
    """Its values as real numbers without gaps: on the gradient's own memory, if that will do."""
    if gradient.layout is not torch.strided:
        gradient = (gradient.coalesce() if gradient.is_sparse else gradient).values()
    elif not is_dense(gradient):
        if 0 in gradient.stride():
            # Raises torch's error for an expanded tensor before any other gradient has changed.
            gradient.mul_(1)
        gradient = gradient.contiguous()
    if gradient.is_complex():
        return as_real(gradient.resolve_conj().resolve_neg())
    return gradient.resolve_neg() if gradient.is_neg() else gradient


def copy_to_cpu(gradient: Tensor) -> Tensor:
    """For a strided gradient that is not readable, one with the same values that is."""
    dtype = gradient.dtype if gradient.dtype.to_real() in _FLOATS else torch.float32
    return torch.empty(gradient.shape, dtype=dtype, device="cpu").copy_(gradient)


def conclude(
    gradients: list[Tensor],
    request: Request,
    measured: gradcoord.StepResult | Norm,
    written: bool = False,
) -> float:
    """Scales the gradients, unless the kernels were told to and did, and returns the norm."""
    norm = measured.value if isinstance(measured, Norm) else measured.norm
    request.check(norm)
    if isinstance(measured, Norm) and norm == math.inf != measured.scale:  # Beyond float64.
        _scale(gradients, min(request.max_norm / measured.scale / measured.ratio, 1.0))
    elif isinstance(measured, Norm) or not measured.finite:
        _scale(gradients, request.coefficient(norm))
    elif request.limit is None:
        if request.max_norm != math.inf:
            _scale(gradients, request.coefficient(norm))
    elif not written:
        _scale(gradients, measured.coefficient)
    return norm


def _scale(gradients: list[Tensor], factor: float) -> None:
    while 0 < abs(factor) < _SMALLEST_FACTOR:
        _scale(gradients, _SMALLEST_FACTOR)
        factor /= _SMALLEST_FACTOR
    if factor != 1:
        for gradient in gradients:
            gradient.mul_(factor)


def _usual_dtype(dtypes: Collection[torch.dtype]) -> torch.dtype:
    real = [dtype.to_real() for dtype in dtypes] or [torch.get_default_dtype()]
    return functools.reduce(torch.promote_types, real)


def fixed_dtype(dtypes: Collection[torch.dtype]) -> torch.dtype:
    """For a norm that is not known yet: torch's type, unless that overflows as soon as float16."""
    usual = _usual_dtype(dtypes)
    return torch.float32 if usual is torch.float16 else usual


def as_tensor(norm: float, dtypes: Collection[torch.dtype], device: torch.device | None) -> Tensor:
    """In the type that torch would return, or if the norm overflows it, the next that holds it."""
    usual = _usual_dtype(dtypes)
    fitting = (t for t in (usual, torch.float32, torch.float64) if norm <= torch.finfo(t).max)
    # torch.tensor would copy from the host, and so wait for the write pass.
    return torch.full((), norm, dtype=next(fitting, usual), device=device)
