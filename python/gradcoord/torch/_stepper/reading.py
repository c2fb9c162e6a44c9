"""A microbatch's loss sum, weight and count, and their way to the host."""

from __future__ import annotations

import struct
from typing import NamedTuple

import torch
from torch import Tensor

from gradcoord import ArgumentError, LossTotals, _checks
from gradcoord.torch.losses import Terms


class Loss(NamedTuple):
    """As the caller gave it: nothing is checked yet."""

    loss_sum: object
    weight: object
    count_: object


def loss_of(loss_sum: object, weight: object = None, count: object = None) -> Loss:
    if isinstance(loss_sum, Terms) and weight is None and count is None:
        return Loss(loss_sum.sum(), loss_sum.weight(), loss_sum.count())
    return Loss(loss_sum, weight, 0 if count is None else count)


class Reading:
    """The three numbers. Those in tensors travel together, without blocking the host."""

    def __init__(self, loss: Loss) -> None:
        self._values = [_check(name, value) for name, value in zip(_NAMES, loss, strict=True)]
        self._places = [i for i, value in enumerate(self._values) if isinstance(value, Tensor)]
        self._packed: Tensor | None = None
        self._arrival: torch.Event | None = None
        tensors = [value for value in self._values if isinstance(value, Tensor)]
        if not tensors:
            return
        device = next((tensor.device for tensor in tensors if not tensor.is_cpu), tensors[0].device)
        words = [tensor.to(device, torch.float64, non_blocking=True) for tensor in tensors]
        if self._places[-1] == _COUNT:
            # Its bits, since a float64 would round a count above 2^53.
            words[-1] = tensors[-1].to(device, torch.int64, non_blocking=True).view(torch.float64)
        self._packed, self._arrival = _send_to_host(torch.stack(words))

    @property
    def in_transit(self) -> bool:
        """Whether the numbers come from a device, so that reading them may have to wait."""
        return self._arrival is not None

    def ready(self) -> bool:
        return self._arrival is None or self._arrival.query()

    def has_weight(self) -> bool | Tensor:
        """Answers without waiting, so perhaps on the device."""
        return self._values[_WEIGHT] > 0

    def read(self) -> LossTotals:
        """Waits for the numbers and checks them. At weight 0 the loss sum is left out."""
        values: list[float] = [0 if isinstance(v, Tensor) else v for v in self._values]
        if self._arrival is not None:
            self._arrival.synchronize()
        if self._packed is not None:
            for place, word in zip(
                self._places, self._packed.view(torch.int64).tolist(), strict=True
            ):
                is_count = place == _COUNT
                values[place] = word if is_count else struct.unpack("d", struct.pack("q", word))[0]
        loss_sum, weight, count = values
        totals = LossTotals()
        totals.add(loss_sum if weight != 0 else 0.0, weight, int(count))
        return totals


_NAMES = ("loss_sum", "weight", "count")
_WEIGHT, _COUNT = 1, 2


def _send_to_host(packed: Tensor) -> tuple[Tensor, torch.Event | None]:
    if packed.is_cpu:
        return packed, None
    copy = packed.to("cpu", non_blocking=True)
    return copy, torch.accelerator.current_stream(packed.device).record_event()


def _check(name: str, value: object) -> Tensor | float:
    integer = name == "count"
    if isinstance(value, Tensor):
        if value.numel() != 1:
            raise ArgumentError(
                f"`{name}` has the shape {list(value.shape)}; it must have one element. Sum it"
            )
        if value.is_meta or value.layout is not torch.strided:
            raise ArgumentError(f"`{name}` cannot be read: it is a meta or sparse tensor")
        if value.is_complex() or (integer and value.is_floating_point()):
            kind = "an integer" if integer else "real"
            raise ArgumentError(f"`{name}` is {value.dtype}; it must be {kind}")
        return value.detach().reshape(())
    if isinstance(value, Terms):
        raise ArgumentError("Terms carry their own weight and count; give neither beside them")
    return (_checks.whole if integer else _checks.number)(f"`{name}`", value)
