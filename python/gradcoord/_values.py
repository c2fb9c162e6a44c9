"""Plain data: what is declared, and what rounds return."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal


@dataclass(frozen=True)
class Shard:
    """One rank's piece of a partition, which is one logical tensor. `declare` checks it."""

    name: str
    """The partition's identity across the job."""
    shape: Sequence[int] = ()
    """The whole partition's shape."""
    shard_rank: int = 0
    """Which piece this is, of the `shard_world` that make one copy."""
    shard_world: int = 1
    replicas: int = 1
    """Complete copies across the group."""
    elements: int | None = None
    """Elements owned; by default, an even split of the flat tensor."""
    frozen: bool = False
    """If so, a gradient for it is an error."""


@dataclass(frozen=True)
class ScopeRecord:
    """One differentiable collective of a forward pass, as this rank saw it."""

    kind: str
    group: str
    """The role of the group that ran it, such as "data": the same on every rank."""
    needed: bool = False
    """Whether this rank's loss depends on it."""
    inputs: Sequence[int] = ()
    """The earlier records on which its input depends."""


@dataclass(frozen=True)
class Origin:
    """Where a step's NaN or infinity first appeared, before any sum spread it."""

    ranks: list[int]
    """The job's, ascending. The other fields are of the one that met it earliest."""
    microbatch: int | None
    """From 0, in that rank's window."""
    parameter: str | None
    """The first to whose gradient backward brought it."""
    place: Literal["activations", "loss", "gradient", "after_sum"]
    """With "after_sum" no rank saw it sooner, so `ranks` hold it and need not have made it."""


@dataclass(frozen=True)
class StepResult:
    """A step's outcome, the same on every rank."""

    norm: float
    """Of the unscaled, normalised gradient, before clipping."""
    maximum: float
    """The largest absolute value, as stored."""
    coefficient: float
    """min(1, max_norm / (norm + epsilon)). With limits by group, the least of `coefficients`."""
    clipped: bool
    """Whether the coefficient is below 1."""
    finite: bool
    """If false, no gradient was written."""
    nonfinite_ranks: list[int]
    """The ranks that hold NaN or infinity. `origin` says where it began."""
    nonfinite_partition: str
    loss: float
    """`loss_sum` over `weight`, or 0 if the weight is. With terms, the sum of `losses`."""
    loss_sum: float
    weight: float
    count: int
    microbatches: int
    """In an accumulator's window, over all ranks."""
    factor: float
    """What the gradients are multiplied by: coefficient / (weight * loss_scale). Announced weights
    have divided them already. With limits by group, it is that of the remaining parameters."""
    warning: str
    """Of copies that differ, under replica_check="warn", or of a shared loss."""
    vetoed_by: list[int] = field(default_factory=list)
    """The ranks that vetoed the step. If there are any, `finite` is false."""
    origin: Origin | None = None
    """None unless the loss or a gradient is not finite."""
    skipped: bool = False
    """Whether `SkipSpikes` found it a spike. It has then left zero gradients."""
    losses: dict[str, float] = field(default_factory=dict)
    """Each loss term over its own global weight, or 0 if it has none. Empty without terms."""
    weights: dict[str, float] = field(default_factory=dict)
    """Each term's global weight. `loss_sum` and `weight` are plain totals over the terms."""
    norms: dict[str, float] = field(default_factory=dict)
    """As `norm`, for each group or parameter that `norms` asked for, whichever ranks hold it. Only
    one that holds NaN or infinity has such a norm."""
    coefficients: dict[str, float] = field(default_factory=dict)
    """With limits by group, that of each pattern, and under "*" that of the rest."""

    @property
    def ok(self) -> bool:
        """Whether to update the parameters: the step is finite, and was not skipped."""
        return self.finite and not self.skipped

    @property
    def origin_ranks(self) -> list[int]:
        """The origin's ranks, or none."""
        return [] if self.origin is None else self.origin.ranks


@dataclass(frozen=True)
class WindowResult(StepResult):
    """A full window's step."""

    gradients: dict[str, Any] = field(repr=False, compare=False, kw_only=True)
    """The accumulator's own arrays, until its next microbatch. None where there is no gradient."""


@dataclass(frozen=True)
class BackwardResult:
    """What `backward_sum` did with one microbatch."""

    loss_sum: float
    weight: float
    ran: bool
    """Whether backward was called."""
    mean: float | None
    """The microbatch's own; None at weight 0."""
    window: WindowResult | None
    """The result, if this microbatch filled the window."""


@dataclass(frozen=True)
class AccumulatorStats:
    """Counts since an accumulator was made. The norms are the finite ones, before clipping."""

    updates: int
    microbatches: int
    clips: int
    mean_norm: float
    max_norm: float


@dataclass(frozen=True)
class CompletedLoss:
    """A loss totalled over a group. A zero denominator gives zero."""

    local_sum: float
    local_weight: float
    global_sum: float
    global_weight: float
    global_count: int
    global_mean: float

    def mean(self) -> float:
        """This rank's share of the global mean."""
        return self.normalized(self.global_weight)

    def normalized(self, weight: float) -> float:
        """The same, for a weight that was agreed for a whole window."""
        return self.local_sum / weight if weight != 0 else 0.0
