"""A step's settings. The worker library checks their ranges."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

from gradcoord import _native
from gradcoord._checks import Number, choice, items, number, text, whole, wrong
from gradcoord._errors import ArgumentError

ReplicaCheck = Literal["error", "warn", "off"]
MaxNorm: TypeAlias = Number | Mapping[str, Number | None] | None
Norms: TypeAlias = Mapping[str, str | Sequence[str]] | Literal["parameters"] | None


@dataclass(frozen=True)
class SkipSpikes:
    """Skips a step whose gradient is far larger than those before it, on all ranks alike.

    A step is a spike if its norm, before clipping, is more than `sigmas` standard deviations above
    the mean of the last `window` steps' norms. The deviation counts as at least a hundredth of that
    mean. A skipped step is not `ok`, and leaves zero gradients. Its norm stays out of the mean and
    the deviation, so that one spike does not hide the next.

    A step that is not finite, or whose norm is 0, is neither judged nor remembered. Nothing is
    skipped until there are 16 norms, or half the window if that is less.

    This is only the rule. Each Stepper, layout or accumulator keeps a history of its own.
    """

    window: int = 128
    """From 4 to 1,024 steps."""
    sigmas: float = 6.0
    patience: int = 8
    """If so many of the window's steps were skipped, or half the window, a further spike shows a
    new level. It is applied, and the skipped norms join the others."""

    def __post_init__(self) -> None:
        if (problem := self._to_native().check()) is not None:
            raise ArgumentError(problem)

    def _to_native(self) -> _native.SkipSpikes:
        return _native.SkipSpikes(
            whole("window", self.window, 32),
            number("sigmas", self.sigmas),
            whole("patience", self.patience, 32),
        )


def settings(
    max_norm: MaxNorm,
    epsilon: Number,
    loss_scale: Number = 1.0,
    loss_replicas: int = 1,
    step: int | None = None,
    replica_check: ReplicaCheck = "error",
    replica_tolerance: Number = 1e-2,
    divisor: int | None = None,
    norms: Norms = None,
    skip: SkipSpikes | None = None,
) -> _native.Settings:
    limits = None
    if max_norm is not None and type(max_norm) is not float and isinstance(max_norm, Mapping):
        limits, max_norm = _limits_of(max_norm), max_norm.get("*")
    given = _native.Settings(
        None if max_norm is None else number("max_norm", max_norm),
        number("epsilon", epsilon),
        number("loss_scale", loss_scale),
        whole("loss_replicas", loss_replicas, 32),
        None if step is None else whole("step", step),
        choice("replica_check", replica_check, _native.ReplicaCheck),
        number("replica_tolerance", replica_tolerance),
        None if divisor is None else whole("divisor", divisor),
    )
    if limits:
        given.limits = limits
    if isinstance(norms, str) and norms == "parameters":
        given.norms_by_partition = True
    elif norms is not None:
        given.norms = _groups_of(norms)
    if skip is not None:
        if not isinstance(skip, SkipSpikes):
            raise wrong("`skip`", skip, "a gradcoord.SkipSpikes, or None")
        given.skip = skip._to_native()
    return given


def _sorted_items(what: str, key: str, given: Mapping[str, Any]) -> list[tuple[str, Any]]:
    """Ranks number their groups by this order. A dict made from a set has another in each."""
    listed = items(what, given.items(), _native.most_patterns)
    return sorted((text(f"{key} in {what}", name), value) for name, value in listed)


def _limits_of(limits: Mapping[str, Number | None]) -> list[_native.GroupLimit]:
    if not limits:
        raise wrong("max_norm", limits, "a number, None, or a dict with at least one pattern")
    return [
        _native.GroupLimit(
            pattern, None if limit is None else number(f'max_norm of "{pattern}"', limit)
        )
        for pattern, limit in _sorted_items("`max_norm`", "a pattern", limits)
        if pattern != "*"
    ]


def _groups_of(norms: object) -> list[_native.NormGroup]:
    if not isinstance(norms, Mapping):
        raise wrong("`norms`", norms, '"parameters", or a dict of patterns by name')
    groups = []
    for name, given in _sorted_items("`norms`", "a name", norms):
        what = f'`norms["{name}"]`'
        patterns = [given] if isinstance(given, str) else items(what, given, _native.most_patterns)
        checked = sorted(text(f"a pattern in {what}", pattern) for pattern in patterns)
        groups.append(_native.NormGroup(name, checked))
    return groups
