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
    """How many pieces make one copy."""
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
    """A label for the collective, such as "gather": the same on every rank."""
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
    """The 2-norm of the whole batch's mean gradient, without the loss scale and before clipping."""
    maximum: float
    """The largest absolute value, as stored."""
    coefficient: float
    """min(1, max_norm / (norm + epsilon)). With limits by group, the least of `coefficients`."""
    clipped: bool
    """Whether the coefficient is below 1."""
    finite: bool
    """False if a gradient holds NaN or infinity. The gradients are then not divided or clipped."""
    nonfinite_ranks: list[int]
    """The ranks that hold NaN or infinity. `origin` says where it began."""
    nonfinite_partition: str
    """The name of a partition that holds one, or empty."""
    loss: float
    """`loss_sum` over `weight`, or 0 if the weight is. With terms, the sum of `losses`."""
    loss_sum: float
    """The total of all ranks' loss sums, without the loss scale."""
    weight: float
    """The total of all ranks' weights, such as the step's tokens."""
    count: int
    """The total of the counts that ranks gave beside their weights. Nothing is divided by it."""
    microbatches: int
    """How many the window of a Stepper or an accumulator had, over all ranks."""
    factor: float
    """What the gradients are multiplied by: coefficient / (weight * loss_scale). Announced weights
    have divided them already. With limits by group, it is that of the remaining parameters."""
    warning: str
    """A finding that did not fail the step, as under a check that is set to "warn". Or empty."""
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
    """The microbatch's own, as it was given."""
    weight: float
    """The same for its weight."""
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
    """Windows that were finished."""
    microbatches: int
    """Microbatches that this rank added."""
    clips: int
    """Steps that were clipped."""
    mean_norm: float
    """The mean of the steps' norms."""
    max_norm: float
    """The largest of them."""


@dataclass(frozen=True)
class CompletedLoss:
    """A loss totalled over a group. A zero denominator gives zero."""

    local_sum: float
    """This rank's sum of losses."""
    local_weight: float
    """This rank's weight."""
    global_sum: float
    """The total of all members' sums."""
    global_weight: float
    """The total of their weights."""
    global_count: int
    """The total of their valid terms."""
    global_mean: float
    """`global_sum / global_weight`, which is the metric."""

    def mean(self) -> float:
        """This rank's share of the global mean."""
        return self.normalized(self.global_weight)

    def normalized(self, weight: float) -> float:
        """The same, for a weight that was agreed for a whole window."""
        return self.local_sum / weight if weight != 0 else 0.0
