"""Exact running totals of a loss."""

from typing import Self

from gradcoord import _arrays, _checks, _native
from gradcoord._arrays import Array
from gradcoord._checks import Number
from gradcoord._errors import ArgumentError


class LossTotals:
    """A loss sum, a weight and a count, added without rounding. What is refused adds nothing."""

    def __init__(self) -> None:
        self._native = _native.Totals()

    def add(self, loss_sum: Number, weight: Number, count: Number = 0) -> None:
        self._native.add(
            _checks.number("loss_sum", loss_sum),
            _checks.number("weight", weight),
            _checks.whole("count", count),
        )

    def add_terms(
        self, values: Array, normalizers: Array | None = None, valid: Array | None = None
    ) -> None:
        """Adds the valid positions of float32 or float64 arrays of one shape."""
        self._native.add_terms(
            _arrays.export("`values`", values),
            _arrays.export("`normalizers`", normalizers),
            _arrays.export("`valid`", valid),
        )

    def merge(self, other: "LossTotals") -> None:
        self._native.merge(other._native)

    @property
    def loss_sum(self) -> float:
        return self._native.loss_sum

    @property
    def weight(self) -> float:
        return self._native.weight

    @property
    def count(self) -> int:
        return self._native.count

    def to_bytes(self) -> bytes:
        """The wire contract's `Loss` message."""
        return self._native.to_bytes()

    @classmethod
    def from_bytes(cls, data: bytes) -> Self:
        totals = cls()
        totals._native.add_bytes(_checks.octets("`data`", data))
        return totals

    def __reduce__(self) -> tuple[object, tuple[bytes]]:
        return self.from_bytes, (self.to_bytes(),)

    def __repr__(self) -> str:
        return f"LossTotals(loss_sum={self.loss_sum}, weight={self.weight}, count={self.count})"


def given_loss(
    loss_sum: Number | None, weight: Number | None, count: Number, totals: LossTotals | None
) -> _native.Totals:
    """A step's loss, which comes as numbers or as `totals`."""
    if totals is None:
        if loss_sum is None or weight is None:
            raise ArgumentError("give both loss_sum and weight, or totals")
        totals = LossTotals()
        totals.add(loss_sum, weight, count)
    elif not isinstance(totals, LossTotals):
        raise _checks.wrong("totals", totals, "a gradcoord.LossTotals")
    elif loss_sum is not None or weight is not None or count != 0:
        raise ArgumentError("give loss_sum, weight and count, or totals, but not both")
    return totals._native
