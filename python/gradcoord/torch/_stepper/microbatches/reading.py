"""A microbatch's loss sum, weight and count, and their way to the host."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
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


def terms_of(loss: Loss, usual_weights: Mapping[str, float] | None) -> dict[str, Loss]:
    """A loss that is a dict, by term. `usual_weights` serve if it was given no weights."""
    assert isinstance(loss.loss_sum, Mapping)
    weights = usual_weights if loss.weight is None else loss.weight
    terms = {}
    count: object = None if type(loss.count_) is int and loss.count_ == 0 else loss.count_
    for name, loss_sum in loss.loss_sum.items():
        weight = weights.get(name, 0.0) if isinstance(weights, Mapping) else None
        if isinstance(count, Mapping):
            own_count = count.get(name)
        else:
            own_count, count = count, None  # One number counts once.
        is_whole = isinstance(loss_sum, Terms) and loss.weight is None
        terms[name] = loss_of(loss_sum, None if is_whole else weight, own_count)
    return terms


class Reading:
    """The three numbers. Those in tensors travel together, without blocking the host."""

    def __init__(
        self, loss: Loss, check_weight: Callable[[float], None] | None, term: str = ""
    ) -> None:
        self.term = term
        self._check_weight = check_weight
        self._values = {name: _check(name, value) for name, value in zip(_TYPES, loss, strict=True)}
        self._tensors = {name: v for name, v in self._values.items() if isinstance(v, Tensor)}
        self._arrival: torch.Event | None = None
        self.words: Tensor | None = None  # Those in tensors, if they are packed to travel.
        if not _must_travel(self._tensors.values()):
            # The sum makes a number of a bool.
            self._values |= {name: each.item() + 0 for name, each in self._tensors.items()}
            self._tensors = {}
            return
        device = next((t.device for t in self._tensors.values() if not t.is_cpu), "cpu")
        words = [t.to(device, _TYPES[name], non_blocking=True) for name, t in self._tensors.items()]
        self.words = torch.stack([word.view(torch.int64) for word in words])
        self._packed, self._arrival = _send_to_host(self.words)

    @property
    def in_transit(self) -> bool:
        """Whether the numbers come from a device, so that reading them may have to wait."""
        return self._arrival is not None

    def ready(self) -> bool:
        return self._arrival is None or self._arrival.query()

    def has_weight(self) -> bool | Tensor:
        """Answers without waiting, so perhaps on the device."""
        return self._values["weight"] > 0

    def known(self) -> tuple[float, float, int]:
        """The numbers, with zero for each that is in `words`."""
        loss_sum, weight, count = (0 if isinstance(v, Tensor) else v for v in self._values.values())
        return float(loss_sum), float(weight), int(count)

    def addresses(self) -> list[int]:
        """Of each number in `words`, and zero for the others."""
        assert self.words is not None
        start, names = self.words.data_ptr(), list(self._tensors)
        return [start + 8 * names.index(name) if name in names else 0 for name in _TYPES]

    def check_early(self) -> bool:
        """Makes the check that only the host can, and returns False if that must wait."""
        if self._check_weight is not None:
            if "weight" in self._tensors:
                return False
            self._check_weight(self.known()[1])
        return True

    def read(self) -> LossTotals:
        """Waits for the numbers and checks them. At weight 0 the loss sum is left out."""
        if self._arrival is not None:
            self._arrival.synchronize()
        values = dict(self._values)
        for place, name in enumerate(self._tensors):
            values[name] = self._packed.view(_TYPES[name]).tolist()[place]
        loss_sum, weight, count = values.values()
        totals = LossTotals()
        totals.add(loss_sum if weight != 0 else 0.0, weight, count, term=self.term or None)
        if self._check_weight is not None:
            self._check_weight(totals.weight)
        return totals


# They travel as the bits of these types, since a float64 would round a count above 2^53.
_TYPES = {"loss_sum": torch.float64, "weight": torch.float64, "count": torch.int64}


def _must_travel(tensors: Iterable[Tensor]) -> bool:
    return not all(each.is_cpu for each in tensors)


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
        return value.detach() if value.dim() == 0 else value.detach().reshape(())
    if isinstance(value, Terms):
        raise ArgumentError("Terms carry their own weight and count; give neither beside them")
    return (_checks.whole if integer else _checks.number)(f"`{name}`", value)
