"""The term of a class label, for whole logits and for a chunked head alike."""

from typing import Unpack

import torch
from torch import Tensor
from torch.nn import functional

from gradcoord._checks import number, whole, wrong
from gradcoord.torch.losses._checks import (
    INTEGER,
    REAL,
    Kind,
    check_tensor,
    refuse_any,
    working_dtype,
)
from gradcoord.torch.losses._terms import Terms
from gradcoord.torch.losses._weights import Positions, Weighting, checked_weights, masked

_LABELS = Kind("integer. For probabilities, use `soft_cross_entropy`", INTEGER.admits)


class ClassOptions(Weighting, total=False):
    """The keywords of both cross-entropies with labels."""

    class_weights: Tensor | None
    smoothing: float
    ignore_index: int


class ClassLoss(Positions):
    """A batch's labels and the options of its cross-entropy, checked.

    `inputs` has a row for each label. `head` has the other tensors that the logits come from.
    A label where `predicted` is false is not valid. Those that are not valid become class 0.
    """

    def __init__(
        self,
        inputs: Tensor,
        labels: Tensor,
        classes: int,
        head: tuple[Tensor | None, ...] = (),
        predicted: Tensor | bool = True,
        /,
        *,
        class_weights: Tensor | None = None,
        smoothing: float = 0.0,
        ignore_index: int = -100,
        **weighting: Unpack[Weighting],
    ) -> None:
        labels = check_tensor("labels", labels, _LABELS, inputs.device, inputs.shape[:-1]).long()
        ignore_index = whole("`ignore_index`", ignore_index)
        super().__init__((labels != ignore_index) & predicted, **weighting)
        self.labels = masked(labels, self.valid)
        rule = f"from 0 to {classes - 1}, or {ignore_index} to be ignored"
        refuse_any("labels", self.labels, (self.labels < 0) | (self.labels >= classes), rule)
        self.dtype = working_dtype(inputs, *head, class_weights, self.weights)
        self._smoothing = number("`smoothing`", smoothing)
        if not 0 <= self._smoothing <= 1:
            raise wrong("`smoothing`", smoothing, "from 0 to 1")
        if class_weights is not None:
            check_tensor("class_weights", class_weights, REAL, inputs.device, (classes,))
            class_weights = checked_weights("class_weights", class_weights.detach().to(self.dtype))
        self._class_weights = class_weights

    def shift(self) -> None:
        """Moves each label to the position before it. A row's first wraps round to its end."""
        self.labels, self.valid = self.labels.roll(-1, -1), self.valid.roll(-1, -1)
        if self.weights is not None:
            self.weights = self.weights.roll(-1, -1)

    def values(self, logits: Tensor, labels: Tensor) -> Tensor:
        """One value for each row of a matrix of logits."""
        log_p = functional.log_softmax(logits, -1, dtype=self.dtype)
        # A class with no share is left out, so that a logit of minus infinity can rule it out.
        if self._class_weights is not None:
            log_p = torch.where(self._class_weights == 0, 0, log_p) * self._class_weights
        if self._smoothing == 1:
            return -log_p.mean(-1)
        values = functional.nll_loss(log_p, labels, reduction="none")
        if self._smoothing == 0:
            return values
        return (1 - self._smoothing) * values - self._smoothing * log_p.mean(-1)

    def label_terms(self, values: Tensor) -> Terms:
        """From one value for each label, in order."""
        normalizers = None if self._class_weights is None else self._class_weights[self.labels]
        return self.terms(values.view(self.labels.shape), normalizers)
