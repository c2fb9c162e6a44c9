"""Copies named in `summed` on ranks that work on one batch."""

from __future__ import annotations

import torch
import torch.distributed as dist
from torch import Tensor

from gradcoord.torch._internals.groups import device_for
from gradcoord.torch._internals.tensors import is_dtensor
from gradcoord.torch._stepper.held import Held
from gradcoord.torch._stepper.layout import Partition

_TOLERANCE = 1e-2  # As for copies that ranks compute apart.


class SharedSums:
    """Under tensor parallelism, each rank has the whole gradient of a plain parameter or a part.

    Only the model knows which, so the first gradient decides: copies that differ are parts, and are
    summed from then on. Should the others come to differ, the check of copies says so.
    """

    def __init__(self, group: dist.ProcessGroup, partitions: list[Partition]) -> None:
        self._group = group
        self._undecided = partitions
        self._parts: list[Partition] = []

    def sum(self, held: Held) -> None:
        """After the sums over ranks with other batches, so that all of those decide alike."""
        if self._parts:
            held.sum_over(self._group, [each.parameter for each in self._parts])
        if not self._undecided:
            return
        parameters = [each.parameter for each in self._undecided]
        held.take(parameters)
        totals = Held({p: held[p].clone() for p in parameters if p in held})
        totals.sum_over(self._group, parameters)
        for partition in list(self._undecided):
            parameter = partition.parameter
            gap, norm = self._compare(parameter, held.get(parameter), totals.get(parameter))
            if not 0 < gap + norm < torch.inf:
                continue
            self._undecided.remove(partition)
            if gap > _TOLERANCE * norm:
                self._parts.append(partition)
                partition.loose /= self._group.size()
                if parameter in totals:
                    held[parameter] = totals[parameter]

    def _compare(
        self, parameter: Tensor, own: Tensor | None, total: Tensor | None
    ) -> tuple[float, float]:
        """How far the copies lie from their mean, and its norm, over all their shards."""
        norms = torch.zeros(2, dtype=torch.float64, device=parameter.device)
        if total is not None:
            mean = total / self._group.size()
            pair = mean if own is None else mean - own, mean
            values = [each.coalesce().values() if each.is_sparse else each for each in pair]
            norms = torch.stack([each.abs().double().square().sum() for each in values])
        mesh_groups = parameter.device_mesh.get_all_groups() if is_dtensor(parameter) else []
        for group in [self._group, *mesh_groups]:
            dist.all_reduce(norms := norms.to(device_for(group, norms.device)), group=group)
        gap, norm = norms.sqrt().tolist()
        return gap, norm
