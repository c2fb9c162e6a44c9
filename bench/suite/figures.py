"""Samples, their ratios and targets, and how they are printed."""

import statistics
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import Self, TypeVar

T = TypeVar("T")


@dataclass(frozen=True)
class Spread:
    median: float
    q1: float
    q3: float
    samples: list[float] = field(default_factory=list)

    @classmethod
    def of(cls, samples: Sequence[float]) -> Self:
        if len(samples) == 1:
            return cls(samples[0], samples[0], samples[0], list(samples))
        q1, median, q3 = statistics.quantiles(samples, method="inclusive")
        return cls(median, q1, q3, list(samples))


@dataclass(frozen=True)
class Figure:
    name: str
    unit: str
    spread: Spread
    at_most: float | None = None
    at_least: float | None = None

    @property
    def met(self) -> bool | None:
        if self.at_most is not None:
            return self.spread.median <= self.at_most
        return None if self.at_least is None else self.spread.median >= self.at_least

    def __str__(self) -> str:
        quartiles = f"[{_number(self.spread.q1)}, {_number(self.spread.q3)}]"
        line = f"  {self.name:<42}{_number(self.spread.median):>8} {self.unit:<4}{quartiles:<20}"
        if self.met is not None:
            bound = f"<= {self.at_most:g}" if self.at_least is None else f">= {self.at_least:g}"
            line += f" target {bound}: {'met' if self.met else 'MISSED'}"
        return line.rstrip()


def _number(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"


@dataclass
class Case:
    """One piece of work, and all that was measured of it."""

    title: str
    figures: list[Figure] = field(default_factory=list)
    skipped: list[str] = field(default_factory=list)

    def add(
        self, name: str, unit: str, samples: Sequence[float], at_most: float | None = None
    ) -> None:
        self.figures.append(Figure(name, unit, Spread.of(samples), at_most))

    def add_ratio(
        self,
        name: str,
        above: Sequence[float],
        below: Sequence[float],
        at_most: float | None = None,
        at_least: float | None = None,
    ) -> None:
        """Each sample is divided by that of the same turn, which met the same machine."""
        ratios = [a / b for a, b in zip(above, below, strict=True)]
        self.figures.append(Figure(name, "x", Spread.of(ratios), at_most, at_least))

    def to_json(self) -> dict[str, object]:
        figures = [asdict(figure) | {"met": figure.met} for figure in self.figures]
        return {"title": self.title, "figures": figures, "skipped": self.skipped}

    def __str__(self) -> str:
        skipped = [f"  skipped: {what}" for what in self.skipped]
        return "\n".join([self.title, *map(str, self.figures), *skipped])


Cases = Iterator[Case]


def take_turns(contenders: Mapping[str, Callable[[], T]], turns: int) -> dict[str, list[T]]:
    """Runs each once a turn. The order rotates, so that none always goes first."""
    names = list(contenders)
    samples: dict[str, list[T]] = {name: [] for name in names}
    for turn in range(turns):
        first = turn % len(names)
        for name in names[first:] + names[:first]:
            samples[name].append(contenders[name]())
    return samples
