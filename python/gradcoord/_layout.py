"""The step on a declared layout."""

import functools
import logging
from collections.abc import Iterable, Mapping
from typing import Any, Literal, NoReturn

from gradcoord import _arrays, _checks, _native
from gradcoord._arrays import Named
from gradcoord._balance import Balance
from gradcoord._checks import Number, Path
from gradcoord._rounds import Refusing, Rounds
from gradcoord._settings import MaxNorm, Norms, ReplicaCheck, SkipSpikes, settings
from gradcoord._totals import ByTerm, LossTotals, as_given, given_loss, term_weights
from gradcoord._values import Shard, StepResult

_log = logging.getLogger("gradcoord")


class LayoutSteps:
    """All of a Layout, but that it knows its group only as Rounds."""

    def __init__(self, group: Rounds, native: _native.Layout) -> None:
        self.group = group
        self._native = native
        self._balance: Balance | None = None
        # For the step at hand: the arrays that have only some rows, those rows, and their length.
        self._sparse: dict[str, tuple[Any, Any, int]] = {}

    @functools.cached_property
    def shards(self) -> tuple[Shard, ...]:
        """This rank's, in the declared order."""
        return tuple(Shard(*fields) for fields in self._native.shards())

    def measure(
        self,
        gradients: Named,
        *,
        loss_scale: Number = 1.0,
        step: int | None = None,
        replica_check: ReplicaCheck = "error",
        replica_tolerance: Number = 1e-2,
        norms: Norms = None,
    ) -> StepResult:
        """The global norm. Writes nothing.

        `norms` asks for the result's `norms`: `{name: pattern or list of patterns}`, which may
        overlap, or "parameters" for each partition of any rank. A pattern is in the shell's style,
        and must match a whole name on some rank. The first step with new patterns takes one more
        round, to match them. There may be 32,768 norms.
        """
        with Refusing(self.group.abort):
            given = settings(
                None, 0.0, loss_scale, 1, step, replica_check, replica_tolerance, norms=norms
            )
            bound = self._bind(gradients, None, write=False)
        return self._result(self.group._round(self._native.measure, bound, given))

    def clip(
        self,
        gradients: Named,
        max_norm: MaxNorm = 1.0,
        epsilon: Number = 1e-6,
        *,
        loss_scale: Number = 1.0,
        out: Named | None = None,
        write: bool = True,
        step: int | None = None,
        replica_check: ReplicaCheck = "error",
        replica_tolerance: Number = 1e-2,
        norms: Norms = None,
        skip: SkipSpikes | None = None,
    ) -> StepResult:
        """Measures, then multiplies by `coefficient / loss_scale`, in place or into `out`.

        With `write=False` the caller applies the result's `factor`. `norms` is as for `measure`,
        and `skip` leaves zeros after a spike.

        `max_norm` may be `{pattern: limit or None}`, with up to 4,096 patterns. Each one's
        partitions are then clipped together, by their own norm. None may match two patterns, but
        "*" takes the rest, which without it is not clipped. That needs `write`.
        """
        with Refusing(self.group.abort):
            given = settings(
                max_norm,
                epsilon,
                loss_scale,
                1,
                step,
                replica_check,
                replica_tolerance,
                None,
                norms,
                skip,
            )
            bound = self._bind(gradients, out, write)
        result = self._result(self.group._round(self._native.clip, bound, given))
        if write:
            _arrays.note_step(result, gradients, out)
        return result

    def finish_step(
        self,
        gradients: Named,
        loss_sum: ByTerm | None = None,
        weight: ByTerm | None = None,
        count: Number = 0,
        *,
        totals: LossTotals | None = None,
        max_norm: MaxNorm = 1.0,
        epsilon: Number = 1e-6,
        loss_scale: Number = 1.0,
        loss_replicas: int = 1,
        divisor: int | None = None,
        out: Named | None = None,
        write: bool = True,
        step: int | None = None,
        replica_check: ReplicaCheck = "error",
        replica_tolerance: Number = 1e-2,
        norms: Norms = None,
        skip: SkipSpikes | None = None,
    ) -> StepResult:
        """Totals the loss and measures, then multiplies by `coefficient / (weight * loss_scale)`.

        The gradients are sums over all ranks' losses. `loss_sum`, `weight` and `count`, or
        `totals` in their place, are this rank's own. After `announce_weights` with terms, the first
        two are dicts by term. `max_norm`, `norms` and `skip` are as for `clip`.

        The settings must be equal on all ranks:

        - A limit is finite and positive, or None for no clip. `epsilon` is added to the norm.
        - `loss_scale` is what the gradients were multiplied by. The loss is passed unscaled.
          float16 gradients with a scale need `out`, or they would lose what the scale saved.
        - `loss_replicas` is how many ranks report the same loss. `share_loss` also checks that they
          do.
        - `divisor` divides the gradients in place of the weight.
        - `step` is a step's number, to catch a rank that is ahead or behind.
        - `replica_tolerance` is how far copies may lie apart, as a share of the larger norm.

        `out` has float32 or float64 buffers to write instead of the gradients. With `write=False`
        the caller applies the result's `factor`. A number may be a one-element array.
        """
        with Refusing(self._refuse_step):
            loss = given_loss(loss_sum, weight, count, totals)
            given = settings(
                max_norm,
                epsilon,
                loss_scale,
                loss_replicas,
                step,
                replica_check,
                replica_tolerance,
                divisor,
                norms,
                skip,
            )
            bound = self._bind(gradients, out, write)
        result = self._finished(self.group._round(self._native.finish, bound, loss, given))
        if write:
            _arrays.note_step(result, gradients, out)
        return result

    def announce_weights(
        self, weights: ByTerm, *, loss_replicas: int = 1
    ) -> float | dict[str, float]:
        """One round before backward, which totals this rank's weight, or its weight of each term.

        Backpropagate the sum of the terms, each divided by its total, and leave out any whose total
        is 0. The next `finish_step` takes their undivided sums. It does not divide the gradients
        again, and fails unless this rank has the weights that it announced.

        A rank may leave out a term in which it has no weight, but some rank must name them all.
        There may be 64.
        """
        with Refusing(self.group.abort):
            own = term_weights("`weights`", weights)
            replicas = _checks.whole("loss_replicas", loss_replicas, 32)
        return as_given(self.group._round(self._native.announce_weights, own, replicas))

    def forget_weights(self) -> None:
        """Withdraws what was announced, for a step that is given up. It is not a round."""
        self._native.forget_weights()

    def state_dict(self) -> dict[str, Any]:
        """The history that `skip` judges by, in plain numbers that are equal on all ranks.

        A layout that is declared again in a later epoch of the job takes it over by itself.
        """
        history = self._native.spike_history()
        return {"steps": history.steps, "norms": history.norms, "skipped": history.skipped}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Not a round. If ranks differ, the next step takes the history with the most steps."""
        if not isinstance(state, Mapping) or set(state) != {"steps", "norms", "skipped"}:
            raise _checks.wrong("the state", state, "what state_dict() returned")
        skipped = _checks.items("skipped", state["skipped"], _native.most_values)
        history = _native.SpikeHistory(
            _checks.whole("steps", state["steps"]),
            _checks.numbers_of("norms", state["norms"]),
            list(map(bool, skipped)),
        )
        self._native.set_spike_history(history)

    def veto_next_step(self) -> None:
        """This rank's next step reads no gradient, and no rank writes any. See `vetoed_by`."""
        self._native.veto_next_step()

    def share_loss(
        self, first: int, *, advice: str = "Give them the same batch", warning_if_equal: str = ""
    ) -> None:
        """From now on a loss that several ranks report counts once, and is checked at first.

        `first` is the one of them whose loss counts, by its place in the group. Every member calls
        this, or none. `advice` ends the LayoutError if their losses differ.
        """
        self._native.share_loss(
            _checks.whole("first", first, 32),
            _checks.text("advice", advice),
            _checks.text("warning_if_equal", warning_if_equal),
        )

    def check_balance(
        self,
        check: ReplicaCheck = "error",
        *,
        period: int | None = None,
        edited: Iterable[str] = (),
        first: Mapping[str, int] | None = None,
        narrowest: Literal["float32", "bfloat16", "float16"] = "float32",
    ) -> Balance:
        """From now on `finish_step` checks its gradients against what the result was given.

        Every member calls this, or nothing is checked. `edited` names the shards that the caller
        changes on purpose, alike on all. `first` has the position of each shard that is declared
        with `elements`. `narrowest` is the type in which the engine adds or sends gradients.
        """
        dtype = _checks.choice("narrowest", narrowest, _native.DType)
        listed = _checks.items("`edited`", edited, _native.most_shards)
        names = set(_checks.texts("a name in `edited`", listed))
        firsts = {
            _checks.text("a name in `first`", name): _checks.whole("a position in `first`", at)
            for name, at in (first or {}).items()
        }
        paths = [
            _native.GradientPath(name, name in names, firsts.get(name), dtype)
            for name in names.union(firsts, (shard.name for shard in self.shards))
        ]
        self._balance = Balance(self._native, check, period, paths)
        return self._balance

    def _refuse_step(self, reason: str) -> NoReturn:
        if self._balance is not None:
            self._balance.clear()  # As the step does on the other ranks.
        self.forget_weights()
        self.group.abort(reason)

    def save(self, path: Path) -> None:
        """Writes this rank's shards, for `restore_layout`. It is not a round."""
        self._native.save(_checks.file_name(path))

    def _bind(self, gradients: Named, out: Named | None, write: bool) -> _native.Gradients:
        use = _native.Use.write if write else _native.Use.read
        bound = _arrays.bind(gradients, use, out, self._native)
        for name, (values, rows, length) in self._sparse.items():
            if gradients.get(name) is values:
                bound.set_rows(name, rows, length)
        return bound

    def _finished(self, fields: tuple[Any, ...]) -> StepResult:
        self.group._steps += 1
        result = self._result(fields)
        self.group._was_finite = result.finite
        return result

    def _result(self, fields: tuple[Any, ...]) -> StepResult:
        result = StepResult(*fields)
        self._report(result)
        return result

    def _report(self, result: StepResult) -> None:
        if result.warning and self.group.rank == 0:
            _log.warning("%s", result.warning)


def native_shard(shard: Shard) -> _native.Shard:
    if not isinstance(shard, Shard):
        raise _checks.wrong("a shard", shard, "a gradcoord.Shard")
    name = _checks.text("a partition's name", shard.name)
    of = f' of partition "{name}"'
    if shard.frozen not in (False, True):
        raise _checks.wrong("frozen" + of, shard.frozen, "True or False")
    shape = _checks.items("the shape" + of, shard.shape, _native.most_dimensions)
    return _native.Shard(
        name,
        [_checks.whole("a length" + of, n) for n in shape],
        _checks.whole("shard_rank" + of, shard.shard_rank, 32),
        _checks.whole("shard_world" + of, shard.shard_world, 32),
        _checks.whole("replicas" + of, shard.replicas, 32),
        None if shard.elements is None else _checks.whole("elements" + of, shard.elements),
        bool(shard.frozen),
    )
