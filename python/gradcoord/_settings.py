"""A step's settings. The worker library checks their ranges."""

from typing import Literal

from gradcoord import _native
from gradcoord._checks import Number, choice, number, whole

ReplicaCheck = Literal["error", "warn", "off"]


def settings(
    max_norm: Number | None,
    epsilon: Number,
    loss_scale: Number = 1.0,
    loss_replicas: int = 1,
    step: int | None = None,
    replica_check: ReplicaCheck = "error",
    replica_tolerance: Number = 1e-2,
    divisor: int | None = None,
) -> _native.Settings:
    return _native.Settings(
        None if max_norm is None else number("max_norm", max_norm),
        number("epsilon", epsilon),
        number("loss_scale", loss_scale),
        whole("loss_replicas", loss_replicas, 32),
        None if step is None else whole("step", step),
        choice("replica_check", replica_check, _native.ReplicaCheck),
        number("replica_tolerance", replica_tolerance),
        None if divisor is None else whole("divisor", divisor),
    )
