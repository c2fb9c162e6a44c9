"""The term of a class label, for whole logits and for a chunked head alike."""

from collections.abc import Callable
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
from gradcoord.torch.losses._masks import cleared, masked
from gradcoord.torch.losses._shifting import predicted
from gradcoord.torch.losses._terms import Terms
from gradcoord.torch.losses._weights import Positions, Weighting, checked_valid, checked_weights

_LABELS = Kind("integer. For probabilities, use `soft_cross_entropy`", INTEGER.admits)


class ClassOptions(Weighting, total=False):
    """The keywords of both cross-entropies with labels."""

    class_weights: Tensor | None
    smoothing: float
    ignore_index: int


class ClassLoss(Positions):
    """A batch's labels and the options of its cross-entropy, checked.

    `inputs` has a row for each label. `head` has the other tensors that the logits come from.
    With `places`, the positions in their documents, each label moves to the row before it.
    Labels that are not read become class 0.
    """

    valid: Tensor

    def __init__(
        self,
        inputs: Tensor,
        labels: Tensor,
        classes: int,
        head: tuple[Tensor | None, ...] = (),
        places: Tensor | None = None,
        /,
        *,
        class_weights: Tensor | None = None,
        smoothing: float = 0.0,
        ignore_index: int = -100,
        **weighting: Unpack[Weighting],
    ) -> None:
        labels = check_tensor("labels", labels, _LABELS, inputs.device, inputs.shape[:-1]).long()
        ignore_index = whole("`ignore_index`", ignore_index)
        counted = labels != ignore_index
        if places is not None:
            valid = weighting.get("valid")
            if valid is None:
                counted = counted & (places != 0)
            else:
                valid = checked_valid(valid, labels.shape, labels.device).expand(labels.shape)
                counted = counted & predicted(places, labels, counted, valid)
        super().__init__(labels.shape, labels.device, counted, **weighting)
        is_class = (labels >= 0) & (labels < classes)
        weighs = self.valid if self.weights is None else self.weights != 0
        rule = f"from 0 to {classes - 1}, or {ignore_index} to be ignored"
        refuse_any("labels", labels, weighs & ~is_class, rule)
        self._is_class = self.valid & is_class
        self.labels = masked(labels, self._is_class)
        self.dtype = working_dtype(inputs, *head, class_weights, self.weights)
        self._smoothing = number("`smoothing`", smoothing)
        if not 0 <= self._smoothing <= 1:
            raise wrong("`smoothing`", smoothing, "from 0 to 1")
        if class_weights is not None:
            check_tensor("class_weights", class_weights, REAL, inputs.device, (classes,))
            class_weights = checked_weights("class_weights", class_weights.detach().to(self.dtype))
        self._class_weights = class_weights
        if places is not None:
            self._shift()

    def _shift(self) -> None:
        """A row's first label wraps round to its end."""
        self._is_class = self._is_class.roll(-1, -1)
        self.labels, self.valid = self.labels.roll(-1, -1), self.valid.roll(-1, -1)
        if self.weights is not None:
            self.weights = self.weights.roll(-1, -1)

    def log_p(self, logits: Tensor) -> Tensor:
        return functional.log_softmax(logits, -1, dtype=self.dtype)

    def values(self, log_p: Tensor, labels: Tensor) -> Tensor:
        """One value for each row of a matrix. A row whose label has no share may give NaN."""
        weights = self._class_weights
        if self._smoothing == 0:
            return functional.nll_loss(log_p, labels, weights, reduction="none")
        # A class with no share is left out, so that a logit of minus infinity can rule it out.
        if weights is not None:
            log_p = cleared(log_p * weights, weights.bool().unsqueeze(0))
        if self._smoothing == 1:
            return -log_p.mean(-1)
        values = functional.nll_loss(log_p, labels, reduction="none")
        return (1 - self._smoothing) * values - self._smoothing * log_p.mean(-1)

    def shares(self, labels: Tensor, classes: int) -> tuple[Tensor, Tensor | None]:
        """A value is the sum of shares times `-log_p`: one for its label, and one for each class.

        The second are the same for all labels, and None without smoothing.
        """
        weights = self._class_weights
        if weights is None:
            weights = torch.ones(classes, dtype=self.dtype, device=labels.device)
        spread = weights * (self._smoothing / classes) if self._smoothing else None
        return weights[labels] * (1 - self._smoothing), spread

    def label_terms(self, values_at: Callable[[Tensor], Tensor]) -> Terms:
        """As `terms`, from one value for each label, in order."""
        normalizers, has_share = None, self._is_class
        if self._class_weights is not None:
            normalizers = self._class_weights[self.labels]
            # Smoothing gives every label a share of all the classes.
            shares = self._class_weights.any() if self._smoothing else normalizers != 0
            has_share = has_share & shares

        def zero_unless(read: Tensor | None) -> Tensor:
            assert read is not None
            return masked(values_at(read).view(read.shape), read)

        return self.terms(zero_unless, normalizers, has_share)
