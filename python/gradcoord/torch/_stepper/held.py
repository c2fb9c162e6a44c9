"""Gradients that are kept apart from `.grad` during a window, in float32 or wider."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from gradcoord.torch._internals.groups import device_for
from gradcoord.torch._internals.tensors import is_dtensor, local_tensor, placed_like
from gradcoord.torch._placements import settle_gradient


def gradient_dtype(parameter: Tensor) -> torch.dtype:
    dtype: torch.dtype = parameter.grad_dtype or parameter.dtype
    return dtype


def wide_dtype(parameter: Tensor) -> torch.dtype:
    return torch.promote_types(gradient_dtype(parameter), torch.float32)


def set_gradient(parameter: Tensor, local: Tensor) -> Tensor:
    """Makes this rank's elements the parameter's gradient, and returns them in its type."""
    local = local.to(gradient_dtype(parameter))
    parameter.grad = placed_like(parameter, local) if is_dtensor(parameter) else local
    return local


class Held(dict[Tensor, Tensor]):
    """For each parameter, local elements that count as added to its `.grad`."""

    def add(self, parameter: Tensor, local: Tensor) -> None:
        total = self.get(parameter)
        if total is None:
            # A copy, since DDP's gradients can be views of its buckets.
            self[parameter] = local.to(wide_dtype(parameter), copy=True)
        elif total.is_sparse and not local.is_sparse:
            self[parameter] = local.to(total.dtype) + total
        else:
            total.add_(local.to(total.dtype) if local.is_sparse else local)

    def take(self, parameters: Iterable[Tensor]) -> None:
        """Moves gradients here from `.grad`. A Partial one is reduced, which is a collective."""
        for parameter in parameters:
            if (gradient := settle_gradient("a parameter", parameter)) is not None:
                self.add(parameter, local_tensor(gradient))
                parameter.grad = None

    def absorb(self, other: Held) -> None:
        while other:
            self.add(*other.popitem())

    def release(self, parameters: Iterable[Tensor], *, keep_rest: bool = False) -> None:
        """Moves gradients back to `.grad`, which rounds them once.

        With `keep_rest`, what the rounding took away stays here.
        """
        for parameter in [each for each in parameters if each in self]:
            self.take([parameter])
            rounded = set_gradient(parameter, total := self.pop(parameter))
            if keep_rest and rounded.dtype != total.dtype:
                self[parameter] = total - rounded.to(total.dtype)

    def sum_over(self, group: dist.ProcessGroup, parameters: Sequence[Tensor]) -> None:
        """Sums the members' gradients. One that no member has stays missing."""
        self.take(parameters)
        device = device_for(group, local_tensor(parameters[0]).device)
        # The most and the fewest sparse dimensions that any member has, and the most rows.
        forms = torch.tensor([self._form_of(p) for p in parameters], dtype=torch.int64).to(device)
        dist.all_reduce(forms, dist.ReduceOp.MAX, group=group)
        by_dtype: dict[torch.dtype, list[Tensor]] = {}
        for parameter, (most, fewest, rows) in zip(parameters, forms.tolist(), strict=True):
            if most < 0:
                continue
            if most == -fewest > 0:
                self[parameter] = self._sparse_sum(group, device, parameter, most, rows)
                continue
            if parameter not in self:
                zeros = torch.zeros_like(local_tensor(parameter), dtype=wide_dtype(parameter))
                self[parameter] = zeros
            total = self[parameter] = self[parameter].to_dense()
            by_dtype.setdefault(total.dtype, []).append(total)
        for totals in by_dtype.values():
            flat = torch.cat([total.reshape(-1).to(device) for total in totals])
            dist.all_reduce(flat, group=group)
            for total, piece in zip(
                totals, torch.split(flat, [t.numel() for t in totals]), strict=True
            ):
                total.copy_(piece.view(total.shape))

    def _form_of(self, parameter: Tensor) -> tuple[int, int, int]:
        if (total := self.get(parameter)) is None:
            return -1, -parameter.dim(), 0
        if not total.is_sparse:
            return 0, 0, 0
        total = self[parameter] = total.coalesce()
        return total.sparse_dim(), -total.sparse_dim(), len(total.values())

    def _sparse_sum(
        self,
        group: dist.ProcessGroup,
        device: torch.device,
        parameter: Tensor,
        dimensions: int,
        rows: int,
    ) -> Tensor:
        """Gathers the members' rows, since not every engine can sum a sparse tensor."""
        indices = torch.full((rows, dimensions), -1, device=device)
        shape = (rows, *parameter.shape[dimensions:])
        values = torch.zeros(shape, dtype=wide_dtype(parameter), device=device)
        if (own := self.get(parameter)) is not None:
            count = len(own.values())
            indices[:count], values[:count] = own.indices().T, own.values()
        wholes = [
            each.new_empty((rows * group.size(), *each.shape[1:])) for each in (indices, values)
        ]
        for whole, part in zip(wholes, (indices, values), strict=True):
            if part.numel() > 0:
                dist.all_gather_into_tensor(whole, part, group=group)
        indices, values = (whole[wholes[0][:, 0] >= 0] for whole in wholes)
        total = torch.sparse_coo_tensor(indices.T, values, parameter.shape, check_invariants=False)
        return total.to(parameter.device).coalesce()
