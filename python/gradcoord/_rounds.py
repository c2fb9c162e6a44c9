"""The rounds of a group of ranks that need no layout, and how any round fails."""

import weakref
from collections.abc import Callable, Iterable
from typing import Literal, NoReturn, TypeVar, TypeVarTuple

from gradcoord import _checks, _native
from gradcoord._arrays import Array
from gradcoord._checks import Number
from gradcoord._errors import Error, describe
from gradcoord._notices import Notices
from gradcoord._totals import LossTotals
from gradcoord._values import CompletedLoss, ScopeRecord

_Result = TypeVar("_Result")
_Arguments = TypeVarTuple("_Arguments")


class Rounds:
    """The part of a Group that its layouts build on. It knows neither them nor the Job."""

    def __init__(self, native: _native.Group, notices: Notices) -> None:
        self._native = native
        self._notices = notices
        self._steps = 0  # The calls of finish_step that have succeeded.
        self._was_finite = True  # The last of them.
        self._failures = 0  # Of rounds.
        self._last_failure: Callable[[], Error | None] = lambda: None
        """What this group's last failed round raised, while anything else still holds it."""

    @property
    def rank(self) -> int:
        """This process's place among the members."""
        return self._native.rank()

    @property
    def world_size(self) -> int:
        """The number of members."""
        return self._native.world_size()

    def all_reduce(
        self,
        values: Iterable[Number],
        reduction: Literal["sum", "max", "min"] = "sum",
        tag: str = "",
    ) -> list[float]:
        """Reduces each value over the members. A sum is exact and rounded once; NaN propagates."""
        with Refusing(self.abort):
            floats = _checks.numbers_of("values", values)
            how = _checks.choice("the reduction", reduction, _native.Reduction)
            _checks.text("the tag", tag)
        return self._round(self._native.all_reduce, floats, how, tag)

    def all_gather(self, values: Iterable[Number], tag: str = "") -> list[list[float]]:
        """One list for each member, in the order of their ranks. All give equally many values."""
        with Refusing(self.abort):
            floats = _checks.numbers_of("values", values)
            _checks.text("the tag", tag)
        return self._round(self._native.all_gather, floats, tag)

    def barrier(self, tag: str = "") -> None:
        """Waits for every member."""
        with Refusing(self.abort):
            _checks.text("the tag", tag)
        self._round(self._native.barrier, tag)

    def complete_loss(
        self,
        values: Array | LossTotals,
        normalizers: Array | None = None,
        valid: Array | None = None,
        *,
        tag: str = "",
    ) -> CompletedLoss:
        """Totals loss terms, or this rank's LossTotals, exactly over the members."""
        with Refusing(self.abort):
            _checks.text("the tag", tag)
            if isinstance(values, LossTotals) and normalizers is None and valid is None:
                totals = values
            elif isinstance(values, LossTotals):
                raise _checks.wrong("`values`", values, "an array, to go with the other arrays")
            else:
                totals = LossTotals()
                totals.add_terms(values, normalizers, valid)
        return CompletedLoss(*self._round(self._native.complete, totals._native, tag))

    def agree_scope(self, records: Iterable[ScopeRecord], tag: str = "") -> list[bool]:
        """For each collective of a forward pass, whether any member's loss depends on it."""
        with Refusing(self.abort):
            listed = _checks.items("`records`", records, _native.most_records)
            fields = [_native_record(record) for record in listed]
            _checks.text("the tag", tag)
        return self._round(self._native.agree_scope, fields, tag)

    def abort(self, reason: object = "") -> NoReturn:
        """Takes the place of this rank's next call, and fails that round for every member.

        Raises the round's error: an ArgumentError, unless another came first.
        """
        self._abort(reason, _native.FailureSource.own)

    def _abort(self, reason: object, source: _native.FailureSource) -> NoReturn:
        self._round(self._native.abort, _checks.printable(reason), source)
        raise AssertionError("an aborted round succeeded")

    def refuse_layout(self, reason: object = "") -> NoReturn:
        """As `abort` but with a LayoutError, for a rank that cannot work out what to declare."""
        self._round(self._native.refuse_layout, _checks.printable(reason))
        raise AssertionError("an aborted round succeeded")

    def _round(self, call: Callable[[*_Arguments], _Result], *arguments: *_Arguments) -> _Result:
        try:
            return call(*arguments)
        except Error as error:
            self._failures += 1
            self._last_failure = weakref.ref(error)  # Its traceback could hold much memory.
            self._notices.round_failed(error)
            raise


class Refusing:
    """A block that converts a round's arguments. If it raises, `refuse` tells the other ranks."""

    def __init__(self, refuse: Callable[[str], object]) -> None:
        self._refuse = refuse

    def __enter__(self) -> None:
        pass

    def __exit__(self, _kind: object, error: BaseException | None, _traceback: object) -> None:
        if isinstance(error, Exception):
            self._refuse(describe(error))


def _native_record(record: ScopeRecord) -> _native.ScopeRecord:
    if not isinstance(record, ScopeRecord):
        raise _checks.wrong("a record", record, "a gradcoord.ScopeRecord")
    return _native.ScopeRecord(
        _checks.text("a record's kind", record.kind),
        _checks.text("a record's group", record.group),
        bool(record.needed),
        _checks.wholes_of("a record's inputs", record.inputs, 32, _native.most_records),
    )
