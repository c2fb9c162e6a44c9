"""The sum of one of DDP's buckets, which may travel in a narrower type."""

from __future__ import annotations

import torch
import torch.distributed as dist
from torch import Tensor

_FLOAT16_EXPONENT = 15  # 2^15 is half of what float16 holds.


def all_reduce(
    bucket: Tensor, group: dist.ProcessGroup, sent_as: torch.dtype | None, divisor: int
) -> torch.futures.Future[Tensor]:
    compresses = sent_as is not None and bucket.itemsize > 2 and not bucket.is_sparse
    scale = _float16_scale(bucket, group) if compresses and sent_as is torch.float16 else None
    sent = (bucket if scale is None else bucket.mul_(scale)).to(sent_as) if compresses else bucket

    def conclude(done: torch.futures.Future[list[Tensor]]) -> Tensor:
        total = bucket.copy_(done.value()[0]) if compresses else done.value()[0]
        if scale is not None:
            total.div_(scale)
        return total if divisor == 1 else total.div_(divisor)

    future: torch.futures.Future[list[Tensor]]
    future = dist.all_reduce(sent, group=group, async_op=True).get_future()
    return future.then(conclude)


def _float16_scale(bucket: Tensor, group: dist.ProcessGroup) -> Tensor:
    """The largest power of two by which no sum overflows. Sums of losses are far above means."""
    largest = torch.linalg.vector_norm(bucket, torch.inf).float().reshape(1)
    dist.all_reduce(largest, dist.ReduceOp.MAX, group=group)
    room = _FLOAT16_EXPONENT - (group.size() - 1).bit_length()
    exponent = (room - torch.frexp(largest).exponent).clamp(-120, 120)
    return torch.ldexp(torch.ones_like(largest), exponent)
