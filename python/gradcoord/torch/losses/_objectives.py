"""The terms of the usual objectives.

In each, `valid` and `sample_weights` have the terms' shape or its leading dimensions. A position
that is not valid reaches neither the loss nor a gradient, even if it holds NaN. Work is in float32,
or in float64 if any argument is.
"""

import functools
import math
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

from gradcoord import ArgumentError
from gradcoord.torch.losses._checks import (
    check_floats,
    check_integer,
    check_number,
    check_real,
    check_shape,
    working_dtype,
)
from gradcoord.torch.losses._classes import ClassLoss, check_labels, valid_labels
from gradcoord.torch.losses._terms import Terms
from gradcoord.torch.losses._weights import (
    masked,
    valid_positions,
    valid_sample_weights,
    weighted_terms,
)


def cross_entropy(
    logits: Tensor,
    labels: Tensor,
    *,
    class_weights: Tensor | None = None,
    smoothing: float = 0.0,
    ignore_index: int = -100,
    sample_weights: Tensor | None = None,
    valid: Tensor | None = None,
) -> Terms:
    """One term for each label, whose normalizer is its class's weight.

    The classes are the last dimension of `logits`.
    """
    classes = _count_classes(logits)
    labels = check_labels(labels, logits.shape[:-1], logits.device)
    ignore_index = check_integer("ignore_index", ignore_index)
    valid = valid_positions(valid, labels.shape, logits.device) & (labels != ignore_index)
    labels = valid_labels(labels, valid, classes, ignore_index)
    weights = valid_sample_weights(sample_weights, valid)
    dtype = working_dtype(logits, class_weights, weights)
    loss = ClassLoss.checked(class_weights, smoothing, classes, dtype, logits.device)
    values = loss.values(masked(logits, valid).reshape(-1, classes), labels.reshape(-1))
    return weighted_terms(values.view(labels.shape), loss.normalizers(labels), valid, weights)


def soft_cross_entropy(
    logits: Tensor,
    targets: Tensor,
    *,
    sample_weights: Tensor | None = None,
    valid: Tensor | None = None,
) -> Terms:
    """One term for each row of probabilities in `targets`, summed over the last dimension."""

    def loss(logits: Tensor, targets: Tensor) -> Tensor:
        log_p = functional.log_softmax(logits, -1)
        return -(targets * torch.where((targets == 0) & log_p.isneginf(), 0, log_p)).sum(-1)

    return _terms(loss, "logits", logits, targets, sample_weights, valid, rows=True)


def kl_divergence(
    logits: Tensor,
    targets: Tensor,
    *,
    log_targets: bool = False,
    sample_weights: Tensor | None = None,
    valid: Tensor | None = None,
) -> Terms:
    """KL(targets || softmax(logits)) for each row, summed over the last dimension.

    `targets` holds probabilities, or with `log_targets` their logarithms.
    """

    def loss(logits: Tensor, targets: Tensor) -> Tensor:
        # Where a target is 0, both sides become certain: that adds 0 and has no NaN derivative.
        absent = targets.isneginf() if log_targets else targets == 0
        log_p = torch.where(absent, 0, functional.log_softmax(logits, -1))
        targets = torch.where(absent, 0 if log_targets else 1, targets)
        return functional.kl_div(log_p, targets, reduction="none", log_target=log_targets).sum(-1)

    return _terms(loss, "logits", logits, targets, sample_weights, valid, rows=True)


def binary_cross_entropy_with_logits(
    logits: Tensor,
    targets: Tensor,
    *,
    sample_weights: Tensor | None = None,
    valid: Tensor | None = None,
) -> Terms:
    """One term for each element. `targets` holds probabilities, integers or booleans."""
    loss = functools.partial(functional.binary_cross_entropy_with_logits, reduction="none")
    return _terms(loss, "logits", logits, targets, sample_weights, valid)


def squared_error(
    predictions: Tensor,
    targets: Tensor,
    *,
    sample_weights: Tensor | None = None,
    valid: Tensor | None = None,
) -> Terms:
    """The square of each element's error."""
    loss = functools.partial(functional.mse_loss, reduction="none")
    return _terms(loss, "predictions", predictions, targets, sample_weights, valid)


def absolute_error(
    predictions: Tensor,
    targets: Tensor,
    *,
    sample_weights: Tensor | None = None,
    valid: Tensor | None = None,
) -> Terms:
    """The absolute value of each element's error."""
    loss = functools.partial(functional.l1_loss, reduction="none")
    return _terms(loss, "predictions", predictions, targets, sample_weights, valid)


def huber_error(
    predictions: Tensor,
    targets: Tensor,
    *,
    delta: float = 1.0,
    sample_weights: Tensor | None = None,
    valid: Tensor | None = None,
) -> Terms:
    """Half the square of each element's error up to `delta`, and a straight line beyond it."""
    delta = check_number("delta", delta)
    if not 0 < delta < math.inf:
        raise ArgumentError(f"`delta` is {delta}; it must be finite and positive")
    loss = functools.partial(functional.huber_loss, reduction="none", delta=delta)
    return _terms(loss, "predictions", predictions, targets, sample_weights, valid)


def _count_classes(logits: Tensor) -> int:
    if check_floats("logits", logits).ndim == 0 or logits.shape[-1] == 0:
        raise ArgumentError(
            f"`logits` has shape {list(logits.shape)}; its last dimension must hold the classes"
        )
    return logits.shape[-1]


def _terms(
    loss: Callable[[Tensor, Tensor], Tensor],
    name: str,
    inputs: Tensor,
    targets: Tensor,
    sample_weights: Tensor | None,
    valid: Tensor | None,
    rows: bool = False,
) -> Terms:
    check_floats(name, inputs)
    if rows:
        _count_classes(inputs)
    check_shape("targets", check_real("targets", targets, inputs.device), inputs.shape)
    positions = valid_positions(valid, inputs.shape[:-1] if rows else inputs.shape, inputs.device)
    weights = valid_sample_weights(sample_weights, positions)
    if valid is not None:
        inputs, targets = masked(inputs, positions), masked(targets, positions)
    dtype = working_dtype(inputs, targets, weights)
    return weighted_terms(loss(inputs.to(dtype), targets.to(dtype)), None, positions, weights)
