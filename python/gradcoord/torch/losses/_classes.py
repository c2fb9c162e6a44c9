"""The term of a class label, for whole logits and for a chunked head alike."""

import dataclasses

import torch
from torch import Tensor
from torch.nn import functional

from gradcoord import ArgumentError
from gradcoord.torch.losses._checks import (
    check_number,
    check_real,
    check_shape,
    check_tensor,
    is_integer,
    refuse_any,
)
from gradcoord.torch.losses._weights import masked, refuse_bad_weights


def check_labels(labels: Tensor, shape: torch.Size, device: torch.device) -> Tensor:
    if not is_integer(check_tensor("labels", labels, device)):
        raise ArgumentError(
            f"`labels` is {labels.dtype}; it must be integer. For probabilities, use "
            "`soft_cross_entropy`"
        )
    return check_shape("labels", labels, shape).long()


def valid_labels(labels: Tensor, valid: Tensor, classes: int, ignore_index: int) -> Tensor:
    """The labels, with class 0 where they are not valid."""
    labels = masked(labels, valid)
    rule = f"from 0 to {classes - 1}, or {ignore_index} to be ignored"
    refuse_any("labels", labels, (labels < 0) | (labels >= classes), rule)
    return labels


@dataclasses.dataclass(frozen=True)
class ClassLoss:
    weights: Tensor | None
    smoothing: float
    dtype: torch.dtype

    @classmethod
    def checked(
        cls,
        weights: Tensor | None,
        smoothing: float,
        classes: int,
        dtype: torch.dtype,
        device: torch.device,
    ) -> "ClassLoss":
        smoothing = check_number("smoothing", smoothing)
        if not 0 <= smoothing <= 1:
            raise ArgumentError(f"`smoothing` is {smoothing}; it must be from 0 to 1")
        if weights is not None:
            check_real("class_weights", weights, device)
            weights = check_shape("class_weights", weights, (classes,)).detach().to(dtype)
            refuse_bad_weights("class_weights", weights)
        return cls(weights, smoothing, dtype)

    def values(self, logits: Tensor, labels: Tensor) -> Tensor:
        """One value for each row of a matrix of logits."""
        log_p = functional.log_softmax(logits, -1, dtype=self.dtype)
        # A class with no share is left out, so that a logit of minus infinity can rule it out.
        if self.weights is not None:
            log_p = torch.where(self.weights == 0, 0, log_p) * self.weights
        if self.smoothing == 1:
            return -log_p.mean(-1)
        values = functional.nll_loss(log_p, labels, reduction="none")
        if self.smoothing == 0:
            return values
        return (1 - self.smoothing) * values - self.smoothing * log_p.mean(-1)

    def normalizers(self, labels: Tensor) -> Tensor | None:
        return None if self.weights is None else self.weights[labels]
