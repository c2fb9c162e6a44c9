"""Which labels of a causal batch have a token before them to predict them."""

import torch
from torch import Tensor

from gradcoord import ArgumentError


def predicted(places: Tensor, labels: Tensor, labelled: Tensor, valid: Tensor) -> Tensor:
    """Those after their document's first valid position. What comes before that is padding.

    `places` are the positions in each document, and `labelled` is false for an ignored label.
    """
    follows = _any_before(valid, places)
    # A prompt that `valid` masks would lose its answer's first label. Unlike padding, it is text.
    differs = labelled & labelled.roll(1, -1) & (labels != labels.roll(1, -1)) & (places != 0)
    in_doubt = valid & labelled & ~follows & _any_before(differs, places)
    if in_doubt.any():
        raise ArgumentError(
            f"`labels{in_doubt.nonzero()[0].tolist()}` follows differing labels that are not "
            "valid, which may be padding or a prompt. Set those labels to `ignore_index`, and make "
            "`valid` false only for padding"
        )
    return follows


def _any_before(mask: Tensor, places: Tensor) -> Tensor:
    """Whether `mask` is true at an earlier position of the same document."""
    earlier = mask.cumsum(-1) - mask.long()
    starts = torch.arange(mask.shape[-1], device=mask.device) - places
    return earlier > earlier.gather(-1, starts)
