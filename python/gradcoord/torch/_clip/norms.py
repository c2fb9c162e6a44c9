"""Norms of any order, in a form in which they are added up without overflow."""

import math
from collections.abc import Collection, Mapping
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor

import gradcoord

_Key = TypeVar("_Key")


class Norm(NamedTuple):
    """`scale * powers ** (1 / order)`. Of order 0, as in torch, a count of nonzero gradients.

    `scale` is the size that dominates. If it is zero, infinite or NaN, it is the norm.
    """

    order: float
    scale: float
    powers: float = 1.0

    @property
    def value(self) -> float:
        return self.scale * self.ratio

    @property
    def ratio(self) -> float:
        """The value over `scale`."""
        if self.order == 0:
            return self.powers
        try:
            return math.pow(self.powers, 1 / self.order) if 0 < self.scale < math.inf else 1.0
        except OverflowError:
            return math.inf

    def powers_at(self, scale: float) -> float:
        """`powers`, for a scale that dominates this one."""
        if not (0 < self.scale < math.inf and 0 < scale < math.inf):
            return 0.0
        return self.powers * math.pow(self.scale / scale, self.order)


def combine(norms: Collection[Norm], order: float) -> Norm:
    scales = [each.scale for each in norms]
    if any(map(math.isnan, scales)):
        return Norm(order, math.nan)
    scale = min(scales, default=math.inf) if order < 0 else max(scales, default=0.0)
    return Norm(order, scale, math.fsum(each.powers_at(scale) for each in norms))


def from_step(result: gradcoord.StepResult | None, order: float, is_complex: bool) -> Norm | None:
    """The norm that the kernels found, if it is of this order and float64 holds it."""
    if result is None:
        return None
    if order == 2 and not (result.finite and result.norm == math.inf):
        return Norm(order, result.norm)
    # The largest real or imaginary part is not the largest modulus.
    return Norm(order, result.maximum) if order == math.inf and not is_complex else None


def by_torch(gradients: Mapping[_Key, Tensor], order: float) -> dict[_Key, Norm]:
    """In float64, of each gradient that has elements."""
    pairs = {key: _measure(each, order) for key, each in gradients.items() if each.numel() > 0}
    if not pairs:
        return {}
    device = next(iter(pairs.values())).device
    rows = torch.stack([pair.to(device) for pair in pairs.values()]).tolist()  # One wait.
    return {key: Norm(order, *row) for key, row in zip(pairs, rows, strict=True)}


def _measure(gradient: Tensor, order: float) -> Tensor:
    values = (gradient if gradient.is_cuda else gradient.cpu()).to_dense()  # Some lack float64.
    if values.is_complex():
        sizes = values.to(torch.complex128).abs()
    else:
        sizes = values.to(torch.float64, copy=True).abs_()
    if order == 0:
        return torch.stack([sizes.new_ones(()), sizes.any().double()])
    scale = sizes.amin() if order < 0 else sizes.amax()
    return torch.stack([scale, sizes.div_(scale).pow_(order).sum()])
