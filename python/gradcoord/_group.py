"""Rounds of a group of ranks."""

import weakref
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Literal, NoReturn, TypeVar, TypeVarTuple

from gradcoord import _checks, _native
from gradcoord._arrays import Array
from gradcoord._checks import Number, Path
from gradcoord._errors import Error, describe
from gradcoord._layout import Layout
from gradcoord._totals import LossTotals
from gradcoord._values import CompletedLoss, ScopeRecord, Shard

if TYPE_CHECKING:
    from gradcoord._job import Job

_Result = TypeVar("_Result")
_Arguments = TypeVarTuple("_Arguments")


class Group:
    """Ranks that make the same calls in the same order.

    Each call is one round, and gives every member the same answer or the same error; one rank's
    bad argument fails it for all. A `tag` is any label that must match too.
    """

    def __init__(
        self, job: "Job | None", native: _native.Group, ranks: range | list[int], rank: int
    ) -> None:
        self._job = job
        self._native = native
        self._ranks = ranks
        self._rank = rank
        self._steps = 0  # The calls of finish_step that have succeeded.
        self._last_failure: Callable[[], Error | None] = lambda: None

    @property
    def job(self) -> "Job":
        assert self._job is not None
        return self._job

    @property
    def rank(self) -> int:
        """This process's place among the members."""
        return self._rank

    @property
    def world_size(self) -> int:
        return len(self._ranks)

    @property
    def ranks(self) -> list[int]:
        """The members' ranks in the job, ascending."""
        return list(self._ranks)

    def all_reduce(
        self,
        values: Iterable[Number],
        reduction: Literal["sum", "max", "min"] = "sum",
        tag: str = "",
    ) -> list[float]:
        """Reduces each value over the members. A sum is exact and rounded once; NaN propagates."""
        try:
            floats = _checks.numbers_of("values", values)
            how = _checks.choice("the reduction", reduction, _native.Reduction)
            _checks.text("the tag", tag)
        except Exception as error:
            self._refuse(error)
        return self._round(self._native.all_reduce, floats, how, tag)

    def all_gather(self, values: Iterable[Number], tag: str = "") -> list[list[float]]:
        """One list for each member, in the order of their ranks. All give equally many values."""
        try:
            floats = _checks.numbers_of("values", values)
            _checks.text("the tag", tag)
        except Exception as error:
            self._refuse(error)
        return self._round(self._native.all_gather, floats, tag)

    def barrier(self, tag: str = "") -> None:
        try:
            _checks.text("the tag", tag)
        except Exception as error:
            self._refuse(error)
        self._round(self._native.barrier, tag)

    def declare(self, shards: Iterable[Shard]) -> Layout:
        """Declares every floating parameter that this rank holds, and checks the whole."""
        try:
            fields = [_shard_fields(shard) for shard in _checks.items("`shards`", shards)]
        except Exception as error:
            self.refuse_layout(describe(error))
        return Layout(self, self._round(self._native.declare, fields))

    def restore_layout(self, path: Path) -> Layout:
        """Declares the shards that `Layout.save` wrote on this rank."""
        try:
            name = _checks.path(path)
        except Exception as error:
            self._refuse(error)
        return Layout(self, self._round(self._native.restore_layout, name))

    def complete_loss(
        self,
        values: Array | LossTotals,
        normalizers: Array | None = None,
        valid: Array | None = None,
        *,
        tag: str = "",
    ) -> CompletedLoss:
        """Totals loss terms, or this rank's LossTotals, exactly over the members."""
        try:
            _checks.text("the tag", tag)
            if isinstance(values, LossTotals) and normalizers is None and valid is None:
                totals = values
            elif isinstance(values, LossTotals):
                raise _checks.wrong("`values`", values, "an array, to go with the other arrays")
            else:
                totals = LossTotals()
                totals.add_terms(values, normalizers, valid)
        except Exception as error:
            self._refuse(error)
        return CompletedLoss(*self._round(self._native.complete, totals._native, tag))

    def agree_scope(self, records: Iterable[ScopeRecord], tag: str = "") -> list[bool]:
        """For each collective of a forward pass, whether any member's loss depends on it."""
        try:
            fields = [_record_fields(record) for record in _checks.items("`records`", records)]
            _checks.text("the tag", tag)
        except Exception as error:
            self._refuse(error)
        return self._round(self._native.agree_scope, fields, tag)

    def abort(self, reason: object = "") -> NoReturn:
        """Takes the place of this rank's next call, and fails that round for every member.

        Raises the round's error: an ArgumentError, unless another came first.
        """
        self._round(self._native.abort, _checks.printable(reason))
        raise AssertionError("an aborted round succeeded")

    def refuse_layout(self, reason: object = "") -> NoReturn:
        """As `abort` but with a LayoutError, for a rank that cannot work out what to declare."""
        self._round(self._native.refuse_layout, _checks.printable(reason))
        raise AssertionError("an aborted round succeeded")

    def __repr__(self) -> str:
        return f"<gradcoord.Group: rank {self.rank} of {self.world_size}>"

    @property
    def _failure(self) -> Error | None:
        """What this group's last failed round raised, while anything else still holds it."""
        return self._last_failure()

    def _refuse(self, error: BaseException) -> NoReturn:
        self.abort(describe(error))

    def _round(self, call: Callable[[*_Arguments], _Result], *arguments: *_Arguments) -> _Result:
        try:
            return call(*arguments)
        except Error as error:
            self._last_failure = weakref.ref(error)  # Its traceback could hold much memory.
            self.job._notices.round_failed(error)
            raise


def _shard_fields(shard: Shard) -> "_native.ShardFields":
    if not isinstance(shard, Shard):
        raise _checks.wrong("a shard", shard, "a gradcoord.Shard")
    name = _checks.text("a partition's name", shard.name)
    of = f' of partition "{name}"'
    if shard.frozen not in (False, True):
        raise _checks.wrong("frozen" + of, shard.frozen, "True or False")
    return (
        name,
        [_checks.whole("a length" + of, n) for n in _checks.items("the shape" + of, shard.shape)],
        _checks.whole("shard_rank" + of, shard.shard_rank, 32),
        _checks.whole("shard_world" + of, shard.shard_world, 32),
        _checks.whole("replicas" + of, shard.replicas, 32),
        None if shard.elements is None else _checks.whole("elements" + of, shard.elements),
        bool(shard.frozen),
    )


def _record_fields(record: ScopeRecord) -> tuple[str, str, bool, list[int]]:
    if not isinstance(record, ScopeRecord):
        raise _checks.wrong("a record", record, "a gradcoord.ScopeRecord")
    return (
        _checks.text("a record's kind", record.kind),
        _checks.text("a record's group", record.group),
        bool(record.needed),
        _checks.wholes_of("a record's inputs", record.inputs, 32),
    )
