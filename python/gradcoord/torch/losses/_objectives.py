"""The terms of the usual objectives.

Each takes the keywords `valid` and `sample_weights`, which have the terms' shape or its leading
dimensions. A position that is not valid, or has weight 0, reaches neither the loss nor a gradient,
even if it holds NaN. Work is in float32, or in float64 if any argument is.
"""

import functools
import math
from collections.abc import Callable
from typing import Unpack

import torch
from torch import Tensor
from torch.nn import functional

from gradcoord import ArgumentError
from gradcoord._checks import number
from gradcoord.torch._internals.autograd import is_ordinary
from gradcoord.torch.losses._checks import FLOAT, REAL, check_tensor, working_dtype
from gradcoord.torch.losses._classes import ClassLoss, ClassOptions
from gradcoord.torch.losses._masks import cleared, masked, shielded
from gradcoord.torch.losses._terms import Terms
from gradcoord.torch.losses._weights import Positions, Weighting


def cross_entropy(logits: Tensor, labels: Tensor, **options: Unpack[ClassOptions]) -> Terms:
    """One term for each label, whose normalizer is its class's weight.

    The classes are the last dimension of `logits`. The options are `class_weights=None`,
    `smoothing=0.0`, `ignore_index=-100`, `sample_weights=None` and `valid=None`.

    With the softmax `p` over `C` classes, label `y`, class weights `w` and smoothing `a`, it is

        (1 - a) * w[y] * -log p[y] + a / C * (sum over c of w[c] * -log p[c])
    """
    count = math.prod(_row_shape(logits))
    loss = ClassLoss(logits, labels, logits.shape[-1], **options)
    shape, flat = (count, logits.shape[-1]), loss.labels.reshape(-1)
    return loss.label_terms(
        lambda read: loss.values(loss.log_p(shielded(logits, read).reshape(shape)), flat)
    )


def soft_cross_entropy(logits: Tensor, targets: Tensor, **weighting: Unpack[Weighting]) -> Terms:
    """One term for each row of probabilities in `targets`, summed over the last dimension.

    It is `-(targets * log_softmax(logits)).sum(-1)`.
    """

    def loss(logits: Tensor, targets: Tensor) -> Tensor:
        present = targets.bool()
        log_p = _log_softmax(logits, targets, 0)
        if _may_be_learned(targets):  # One that is 0 has a derivative too, if that is finite.
            return -(targets * masked(log_p, present | log_p.isfinite())).sum(-1)
        return -cleared(targets * log_p, present).sum(-1)

    return _terms(loss, "logits", logits, targets, _row_shape(logits), **weighting)


def kl_divergence(
    logits: Tensor, targets: Tensor, *, log_targets: bool = False, **weighting: Unpack[Weighting]
) -> Terms:
    """KL(targets || softmax(logits)) for each row, summed over the last dimension.

    `targets` holds probabilities, or with `log_targets` their logarithms.
    """

    def loss(logits: Tensor, targets: Tensor) -> Tensor:
        present = ~targets.isneginf() if log_targets else targets.bool()
        log_p = _log_softmax(logits, targets, -math.inf if log_targets else 0)
        parts = functools.partial(functional.kl_div, reduction="none", log_target=log_targets)
        if not _may_be_learned(targets):
            return cleared(parts(log_p, targets), present).sum(-1)
        # Where a target is 0, both sides become certain: that adds 0 and has no NaN derivative.
        certain = 0 if log_targets else 1
        return parts(masked(log_p, present), torch.where(present, targets, certain)).sum(-1)

    return _terms(loss, "logits", logits, targets, _row_shape(logits), **weighting)


def binary_cross_entropy_with_logits(
    logits: Tensor, targets: Tensor, **weighting: Unpack[Weighting]
) -> Terms:
    """One term for each element. `targets` holds probabilities, integers or booleans."""
    loss = functools.partial(functional.binary_cross_entropy_with_logits, reduction="none")
    return _terms(loss, "logits", logits, targets, **weighting)


def squared_error(predictions: Tensor, targets: Tensor, **weighting: Unpack[Weighting]) -> Terms:
    """The square of each element's error."""
    loss = functools.partial(functional.mse_loss, reduction="none")
    return _terms(loss, "predictions", predictions, targets, **weighting)


def absolute_error(predictions: Tensor, targets: Tensor, **weighting: Unpack[Weighting]) -> Terms:
    """The absolute value of each element's error."""
    loss = functools.partial(functional.l1_loss, reduction="none")
    return _terms(loss, "predictions", predictions, targets, **weighting)


def huber_error(
    predictions: Tensor, targets: Tensor, *, delta: float = 1.0, **weighting: Unpack[Weighting]
) -> Terms:
    """Half the square of each element's error up to `delta`, and a straight line beyond it."""
    delta = number("`delta`", delta)
    if not 0 < delta < math.inf:
        raise ArgumentError(f"`delta` is {delta}; it must be finite and positive")
    loss = functools.partial(functional.huber_loss, reduction="none", delta=delta)
    return _terms(loss, "predictions", predictions, targets, **weighting)


def _may_be_learned(targets: Tensor) -> bool:
    return targets.requires_grad or not is_ordinary()


def _log_softmax(logits: Tensor, targets: Tensor, absent: float) -> Tensor:
    """A row in which every target is `absent` need not have a softmax."""
    targets = targets.detach()
    has_share = (targets.amax(-1) != absent) | (targets.amin(-1) != absent)
    read = has_share | logits.detach().amax(-1).isfinite()
    return functional.log_softmax(shielded(logits, read), -1)


def _row_shape(logits: Tensor) -> torch.Size:
    """That of one term for each row of classes."""
    if check_tensor("logits", logits, FLOAT).ndim == 0 or logits.shape[-1] == 0:
        raise ArgumentError(
            f"`logits` has shape {list(logits.shape)}; its last dimension must hold the classes"
        )
    return logits.shape[:-1]


def _terms(
    loss: Callable[[Tensor, Tensor], Tensor],
    name: str,
    inputs: Tensor,
    targets: Tensor,
    shape: torch.Size | None = None,
    /,
    **weighting: Unpack[Weighting],
) -> Terms:
    """`shape` is that of what `loss` returns, if it is not that of `inputs`."""
    check_tensor(name, inputs, FLOAT)
    check_tensor("targets", targets, REAL, inputs.device, inputs.shape)
    positions = Positions(inputs.shape if shape is None else shape, inputs.device, **weighting)
    dtype = working_dtype(inputs, targets, positions.weights)

    def values_at(read: Tensor | None) -> Tensor:
        return cleared(loss(*(shielded(each, read).to(dtype) for each in (inputs, targets))), read)

    return positions.terms(values_at)
