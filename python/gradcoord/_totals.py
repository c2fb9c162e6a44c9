"""Exact running totals of a loss."""

from collections.abc import Mapping
from typing import Self, TypeAlias

from gradcoord import _arrays, _checks, _native
from gradcoord._arrays import Array
from gradcoord._checks import Number
from gradcoord._errors import ArgumentError

ByTerm: TypeAlias = Number | Mapping[str, Number]
"""One number, or one for each term of a loss."""


class LossTotals:
    """A loss sum, a weight and a count, added without rounding. What is refused adds nothing."""

    def __init__(self) -> None:
        self._native = _native.Totals()

    def add(
        self, loss_sum: Number, weight: Number, count: Number = 0, *, term: str | None = None
    ) -> None:
        """With `term`, they count for that term of the loss, and at weight 0 the sum does not."""
        numbers = (
            _checks.number("loss_sum", loss_sum),
            _checks.number("weight", weight),
            _checks.whole("count", count),
        )
        if term is None:
            self._native.add(*numbers)
        else:
            self._native.add_term(_term_name(term), *numbers)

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
        """Adds the totals of `other`."""
        self._native.merge(other._native)

    @property
    def loss_sum(self) -> float:
        """The total of the loss sums, rounded once."""
        return self._native.loss_sum

    @property
    def weight(self) -> float:
        """The total of the weights, rounded once."""
        return self._native.weight

    @property
    def count(self) -> int:
        """The total of the counts."""
        return self._native.count

    def to_bytes(self) -> bytes:
        """The wire contract's `Loss` message."""
        return self._native.to_bytes()

    @classmethod
    def from_bytes(cls, data: bytes) -> Self:
        """Reads what `to_bytes` made."""
        totals = cls()
        totals._native.add_bytes(_checks.octets("`data`", data))
        return totals

    def __reduce__(self) -> tuple[object, tuple[bytes]]:
        return self.from_bytes, (self.to_bytes(),)

    def __repr__(self) -> str:
        return f"LossTotals(loss_sum={self.loss_sum}, weight={self.weight}, count={self.count})"


def _term_name(name: object) -> str:
    if name == "":
        raise ArgumentError("a loss term's name is empty")
    return _checks.text("a loss term's name", name)


def term_weights(what: str, weights: object) -> dict[str, float]:
    """As the extension takes them, for which a loss that has no terms has the name ""."""
    if not isinstance(weights, Mapping):
        return {"": _checks.number(what, weights)}
    return {
        _term_name(term): _checks.number(f'"{term}" in {what}', weight)
        for term, weight in _checks.items(what, weights.items(), _native.most_values)
    }


def as_given(weights: dict[str, float]) -> float | dict[str, float]:
    """The reverse of `term_weights`."""
    return weights.get("", weights)


def given_loss(
    loss_sum: ByTerm | None, weight: ByTerm | None, count: Number, totals: LossTotals | None
) -> _native.Totals:
    """A step's loss, which comes as numbers or as `totals`."""
    if totals is None:
        if loss_sum is None or weight is None:
            raise ArgumentError("give both loss_sum and weight, or totals")
        totals = LossTotals()
        if type(loss_sum) is not float and isinstance(loss_sum, Mapping):
            _add_terms(totals, loss_sum, weight)
            loss_sum = weight = 0.0
        totals.add(loss_sum, weight, count)  # type: ignore[arg-type]
    elif not isinstance(totals, LossTotals):
        raise _checks.wrong("totals", totals, "a gradcoord.LossTotals")
    elif loss_sum is not None or weight is not None or count != 0:
        raise ArgumentError("give loss_sum, weight and count, or totals, but not both")
    return totals._native


def _add_terms(totals: LossTotals, loss_sums: Mapping[str, Number], weights: object) -> None:
    if not isinstance(weights, Mapping):
        raise _checks.wrong("weight", weights, "a dict by term, as loss_sum is")
    for term, loss_sum in loss_sums.items():
        totals.add(loss_sum, weights.get(term, 0.0), term=term)
