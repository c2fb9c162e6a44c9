"""The balance check, for a trainer that calls a layout itself."""

from gradcoord import _arrays, _checks, _native
from gradcoord._arrays import Array
from gradcoord._checks import Number
from gradcoord._settings import ReplicaCheck


class Balance:
    """The gradients that this rank's backward passes have produced since the last step.

    That step raises a BalanceError unless, over all ranks, they are the gradients that it is given.
    """

    def __init__(
        self,
        layout: _native.Layout,
        check: ReplicaCheck,
        period: int | None,
        paths: list[_native.GradientPath],
    ) -> None:
        self._native = layout.check_balance(
            _checks.choice("balance_check", check, _native.ReplicaCheck),
            None if period is None else _checks.whole("the balance's period", period, 32),
            paths,
        )

    @property
    def due(self) -> list[str]:
        """The shards that the coming step checks. `add` does nothing for the others."""
        return self._native.due()

    def add(self, name: str, gradient: Array, first: int = 0, share: Number = 1.0) -> None:
        """Notes a gradient before any engine has seen it: row-major elements from `first` on.

        `share` is 1/2 if two ranks produce the same gradient and nothing sums them, and so on.
        """
        self._native.add(
            _checks.text("a gradient's name", name),
            _arrays.export(f'the gradient of "{name}"', gradient),
            _checks.whole("first", first),
            _checks.number("share", share),
        )

    def clear(self) -> None:
        """Forgets what was added, for a window that is discarded. A step does this itself."""
        self._native.clear()
