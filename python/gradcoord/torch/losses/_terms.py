"""A loss before it is reduced, and its completion over a group."""

import copy
import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import TYPE_CHECKING

import torch
from torch import Tensor
from torch.utils.hooks import unserializable_hook

from gradcoord import ArgumentError, Group
from gradcoord._checks import number
from gradcoord._errors import kind_and_text
from gradcoord.torch._internals.tensors import show_tensors
from gradcoord.torch._ranks.guards import checked_group
from gradcoord.torch.losses._averaging import refuse_averaging
from gradcoord.torch.losses._checks import MASK, Kind, check_tensor, working_dtype

_WIDE = Kind(
    "float32 or float64. Convert it with `.float()`",
    lambda dtype: dtype in (torch.float32, torch.float64),
)


@dataclasses.dataclass(frozen=True, eq=False)
class CompletedLoss:
    """A loss totalled over a group. Only `local_sum` is a tensor, and it keeps its graph.

    Backpropagate `mean()` or `normalized()` and then clip, or backpropagate `local_sum` and then
    finish the step; never divide twice. Both methods take `averaged_over`, the number of ranks
    over which the engine averages gradients, and multiply by it. Without it, their backward is an
    error under DDP or FSDP2 that averages, unless the caller has given it a factor.
    """

    local_sum: Tensor
    """This rank's sum of losses."""
    local_weight: float
    """This rank's weight."""
    global_sum: float
    """The total of all members' sums."""
    global_weight: float
    """The total of their weights."""
    global_count: int
    """The total of their valid terms."""
    # Rounded once from the exact totals, so it is not quite global_sum / global_weight.
    _global_mean: float = dataclasses.field(repr=False)
    _ranks: int = dataclasses.field(repr=False)

    def mean(self, *, averaged_over: float | None = None) -> Tensor:
        """This rank's share of the global mean: `local_sum / global_weight`."""
        return self._share(self.global_weight, averaged_over)

    def normalized(self, weight: float | Tensor, *, averaged_over: float | None = None) -> Tensor:
        """`local_sum / weight`, for a weight that the ranks agreed for a whole window."""
        divisor = number("`weight`", weight)
        if not 0 <= divisor < math.inf:
            raise ArgumentError(f"`weight` is {divisor}; it must be finite and not negative")
        return self._share(divisor, averaged_over)

    def global_mean(self) -> float:
        """The metric: the same on every rank, and 0 if there is no weight."""
        return self._global_mean

    def _share(self, weight: float, averaged_over: float | None) -> Tensor:
        if averaged_over is not None:
            ranks = number("`averaged_over`", averaged_over)
            if not 0 < ranks < math.inf:
                raise ArgumentError(f"`averaged_over` is {ranks}; it must be finite and positive")
            return self._divided_by(weight / ranks)
        share = self._divided_by(weight)
        if share.requires_grad and self._ranks > 1:
            check = functools.partial(refuse_averaging, self.local_sum.grad_fn)
            share.register_hook(unserializable_hook(check))  # type: ignore[no-untyped-call]
        return share

    def _divided_by(self, weight: float) -> Tensor:
        if weight == 0:
            # A product with 0 would keep a NaN.
            never = torch.zeros_like(self.local_sum, dtype=torch.bool)
            return torch.where(never, self.local_sum, 0)
        # The weight need not fit a float32.
        return (self.local_sum.double() / weight).to(self.local_sum.dtype)


@dataclasses.dataclass(frozen=True, eq=False, init=False)
class Terms:
    """A loss before it is reduced: three tensors of one shape on one device.

    The mean is the sum of the valid `values` over the sum of the valid `normalizers`. Both are
    float32 or float64. By default each normalizer is 1 and each position is valid. A position that
    is not valid adds nothing, whatever it holds.
    """

    values: Tensor
    normalizers: Tensor
    valid: Tensor

    def __init__(
        self, values: Tensor, normalizers: Tensor | None = None, valid: Tensor | None = None
    ) -> None:
        check_tensor("values", values, _WIDE)
        if normalizers is not None:
            check_tensor("normalizers", normalizers, _WIDE, values.device, values.shape)
        if valid is not None:
            check_tensor("valid", valid, MASK, values.device, values.shape)
        object.__setattr__(self, "values", values)
        object.__setattr__(self, "_shape", values.shape)
        for name, given in (("normalizers", normalizers), ("valid", valid)):
            if given is None:
                object.__setattr__(self, f"_{name}", None)
            else:
                object.__setattr__(self, name, given.bool() if name == "valid" else given.detach())

    if not TYPE_CHECKING:

        def __getattr__(self, name: str) -> Tensor:
            """`normalizers` and `valid` can be as large as the logits, so they are made on demand.

            Until then `_normalizers` and `_valid` stand for them: None for ones, or else a tensor
            that broadcasts. Normalizers that are 1 just where a term is valid are that mask.
            """
            if name not in ("normalizers", "valid"):
                raise AttributeError(f"'Terms' object has no attribute {name!r}")
            brief, values = self._brief(name), self.values
            if brief is None:
                brief = values.new_ones((), dtype=torch.bool)
            is_flags = name == "normalizers" and brief.dtype == torch.bool
            whole = values.new_empty(values.shape, dtype=values.dtype if is_flags else brief.dtype)
            object.__setattr__(self, name, whole.copy_(brief))
            return whole

    def sum(self) -> Tensor:
        """The sum of the valid values. It is connected to the graph even if there are none."""
        return self._total(self.values)

    def weight(self) -> Tensor:
        """The sum of the valid normalizers, with no derivative."""
        if (normalizers := self._unusual_normalizers()) is None:
            return self.count().to(self.values.dtype)
        return self._total(normalizers)

    def count(self) -> Tensor:
        """The number of valid positions, as an int64."""
        if (valid := self._brief("valid")) is None:
            return self.values.new_full((), self.values.numel(), dtype=torch.int64)
        return self._repeated(valid.count_nonzero(), valid)

    def complete(self, group: Group | None = None, tag: str = "") -> CompletedLoss:
        """Totals the terms over `group`, by default the whole job, exactly and in one round.

        Every member calls it. If any rank's terms are wrong, all raise `ArgumentError`.

        Ranks that compute the same loss, as tensor-parallel ranks do, must complete it in separate
        groups.
        """
        group = checked_group(group)
        try:
            if (shape := vars(self).get("_shape", self.values.shape)) != self.values.shape:
                raise ArgumentError(f"`values` had the shape {list(shape)}, and was resized")
            local_sum = self.sum()
            values = _flat(self.values)
            normalizers, valid = (
                None if each is None else _flat(each.expand(self.values.shape))
                for each in (self._unusual_normalizers(), self._brief("valid"))
            )
        except Exception as error:
            group.abort(f"the loss terms cannot be summed: {kind_and_text(error)}")
        totals = group.complete_loss(values, normalizers, valid, tag=tag)
        return CompletedLoss(
            local_sum,
            totals.local_weight,
            totals.global_sum,
            totals.global_weight,
            totals.global_count,
            totals.global_mean,
            group.world_size,
        )

    def _with_values(self, values: Tensor) -> "Terms":
        terms = copy.copy(self)
        object.__setattr__(terms, "values", values)
        return terms

    def _brief(self, name: str) -> Tensor | None:
        brief: Tensor | None = getattr(self, name if name in self.__dict__ else f"_{name}")
        return brief

    def _unusual_normalizers(self) -> Tensor | None:
        """None if each valid term's is 1."""
        brief = self._brief("normalizers")
        if brief is None or brief.dtype != torch.bool:
            return brief
        return self.normalizers if "valid" in self.__dict__ else None  # The caller may change that.

    def _total(self, array: Tensor) -> Tensor:
        dtype = working_dtype(self.values, self._brief("normalizers"))
        if (valid := self._brief("valid")) is None:
            return self._repeated(array.sum(dtype=dtype), array)
        # A row that one flag covers is summed first, which leaves little to mask.
        if along := [i for i in range(array.ndim) if valid.shape[i] == 1 != array.shape[i]]:
            array = array.sum(along, keepdim=True, dtype=dtype)
        kept = torch.where(valid, array, 0)
        return self._repeated(kept.sum(dtype=dtype), kept, along)

    def _repeated(self, total: Tensor, brief: Tensor, summed: Sequence[int] = ()) -> Tensor:
        """The `total` of `brief`, had it been spread along the dimensions not `summed`."""
        times = 1
        for i, size in enumerate(self.values.shape):
            times *= size if brief.shape[i] == 1 and i not in summed else 1
        return total if times == 1 else total * times


def brief_terms(values: Tensor, normalizers: Tensor | None, valid: Tensor | None) -> Terms:
    """The last two may have size 1 in any dimension. Normalizers default to `valid`."""
    terms = Terms(values)
    normalizers = valid if normalizers is None else normalizers.detach()
    object.__setattr__(terms, "_normalizers", normalizers)
    object.__setattr__(terms, "_valid", valid)
    return terms


def _flat(array: Tensor) -> Tensor:
    return array.detach().resolve_neg().contiguous().view(-1)


show_tensors(Terms)
show_tensors(CompletedLoss)
