"""The step on a declared layout."""

import functools
import logging
from typing import TYPE_CHECKING

from gradcoord import _arrays, _checks, _native
from gradcoord._arrays import Named
from gradcoord._checks import Number, Path
from gradcoord._settings import ReplicaCheck, settings
from gradcoord._totals import LossTotals, given_loss
from gradcoord._values import Shard, StepResult

if TYPE_CHECKING:
    from gradcoord._group import Group

_log = logging.getLogger("gradcoord")


class Layout:
    """The shards that a group has declared.

    Each step is one round of that group, on `{name: array}`. After an error, or if any value is
    not finite, no rank has written anything. It takes one call at a time.
    """

    def __init__(self, group: "Group", native: _native.Layout) -> None:
        self.group = group
        self._native = native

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
    ) -> StepResult:
        """The global norm. Writes nothing."""
        try:
            given = settings(None, 0.0, loss_scale, 1, step, replica_check, replica_tolerance)
            bound = self._bind(gradients, None, write=False)
        except Exception as error:
            self.group._refuse(error)
        return self._result(self.group._round(self._native.measure, bound, given))

    def clip(
        self,
        gradients: Named,
        max_norm: Number | None = 1.0,
        epsilon: Number = 1e-6,
        *,
        loss_scale: Number = 1.0,
        out: Named | None = None,
        write: bool = True,
        step: int | None = None,
        replica_check: ReplicaCheck = "error",
        replica_tolerance: Number = 1e-2,
    ) -> StepResult:
        """Measures, then multiplies by `coefficient / loss_scale`, in place or into `out`.

        With `write=False` the caller applies the result's `factor`.
        """
        try:
            given = settings(
                max_norm, epsilon, loss_scale, 1, step, replica_check, replica_tolerance
            )
            bound = self._bind(gradients, out, write)
        except Exception as error:
            self.group._refuse(error)
        return self._result(self.group._round(self._native.clip, bound, given))

    def finish_step(
        self,
        gradients: Named,
        loss_sum: Number | None = None,
        weight: Number | None = None,
        count: Number = 0,
        *,
        totals: LossTotals | None = None,
        max_norm: Number | None = 1.0,
        epsilon: Number = 1e-6,
        loss_scale: Number = 1.0,
        loss_replicas: int = 1,
        divisor: int | None = None,
        out: Named | None = None,
        write: bool = True,
        step: int | None = None,
        replica_check: ReplicaCheck = "error",
        replica_tolerance: Number = 1e-2,
    ) -> StepResult:
        """Totals the loss and measures, then multiplies by `coefficient / (weight * loss_scale)`.

        The gradients are sums over all ranks' losses. `loss_sum`, `weight` and `count`, or
        `totals` in their place, are this rank's own.
        """
        try:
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
            )
            bound = self._bind(gradients, out, write)
        except Exception as error:
            self.group._refuse(error)
        fields = self.group._round(self._native.finish, bound, loss, given)
        self.group._steps += 1
        return self._result(fields)

    def save(self, path: Path) -> None:
        """Writes this rank's shards, for `restore_layout`. It is not a round."""
        self._native.save(_checks.path(path))

    def _bind(self, gradients: Named, out: Named | None, write: bool) -> _native.Gradients:
        use = _native.Use.write if write else _native.Use.read
        return _arrays.bind_named(gradients, use, out, self._native)

    def _result(self, fields: "_native.ResultFields") -> StepResult:
        result = StepResult(*fields)
        self._report(result)
        return result

    def _report(self, result: StepResult) -> None:
        if result.warning and self.group.rank == 0:
            _log.warning("%s", result.warning)
