"""The nodes of an autograd graph."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction
from torch.autograd.graph import Node

from gradcoord.torch._internals.names import require

_NONE, _MEAN = 0, 1  # ATen's numbers for a loss's reduction.


def is_custom(node: Node) -> bool:
    """Such a node may hold a collective, or a backward of its own."""
    return isinstance(node, BackwardCFunction) or "CppNode" in node.name()


def leaf_of(node: Node) -> Tensor | None:
    """The tensor into whose `.grad` the node adds."""
    if node.name() != "torch::autograd::AccumulateGrad":
        return None
    leaf: Tensor = node.variable  # type: ignore[attr-defined]
    return leaf


def made_scalar(node: Node, output: int) -> bool:
    """Whether that output of the node's forward had one element."""
    require(type(node), "_input_metadata")
    return torch.Size(node._input_metadata[output].shape).numel() == 1


class CrossEntropy(NamedTuple):
    is_mean: bool
    size: float  # A mean's denominator, or the number of targets in a sum.


def cross_entropy_of(node: Any) -> CrossEntropy | None:  # noqa: ANN401
    """What the node has reduced, if it is a cross-entropy's."""
    if node.name() not in ("NllLossBackward0", "NllLoss2DBackward0"):
        return None
    require(
        type(node),
        "_saved_reduction _saved_weight _saved_total_weight _saved_ignore_index _saved_target",
    )
    # An unreduced one, which is a scalar only in a batch of one, says nothing of a denominator.
    if node._saved_reduction == _NONE:
        return None
    is_mean = node._saved_reduction == _MEAN
    if is_mean and node._saved_weight is not None:
        return CrossEntropy(is_mean, float(node._saved_total_weight))
    # The saved total has the logits' type, and bfloat16 cannot count past 256.
    ignored = node._saved_ignore_index
    ignored -= (ignored >= 2**63) << 64  # Autograd hands a negative index back as unsigned.
    return CrossEntropy(is_mean, int((node._saved_target != ignored).sum()))
