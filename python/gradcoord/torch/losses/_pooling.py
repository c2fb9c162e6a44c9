"""One vector for each sequence, from those of its tokens."""

import math
from typing import Literal

import torch
from torch import Tensor

from gradcoord import ArgumentError
from gradcoord.torch.losses._checks import MASK, check_hidden, check_tensor, working_dtype
from gradcoord.torch.losses._packing import Packing, documents_of
from gradcoord.torch.losses._weights import masked


def pool(
    hidden: Tensor,
    mode: Literal["mean", "max", "first", "last"] = "mean",
    *,
    visible: Tensor | None = None,
    packing: Packing | None = None,
) -> tuple[Tensor, Tensor]:
    """Pools the visible tokens of each row of `hidden`, or of each document of `packing`.

    Returns the vectors, in the type of `hidden`, and the `valid` mask to give an objective. A
    sequence with no visible token is zeros, and is not valid. A token that is not visible reaches
    neither the result nor a gradient, even if it holds NaN.
    """
    if mode not in ("mean", "max", "first", "last"):
        raise ArgumentError(f'`mode` is {mode!r}; it must be "mean", "max", "first" or "last"')
    shape, width = check_hidden(hidden).shape[:-1], hidden.shape[-1]
    documents = documents_of(packing, shape, hidden.device)
    ids = documents.document_ids().view(-1)
    if visible is None:
        visible = torch.ones_like(ids, dtype=torch.bool)
    else:
        visible = check_tensor("visible", visible, MASK, hidden.device, shape).bool().reshape(-1)
    counts = ids.new_zeros(len(documents.lengths)).index_add(0, ids, visible.long())
    tokens = hidden.reshape(len(ids), width)

    if mode == "mean":
        sums = _sums(masked(tokens, visible).to(working_dtype(hidden)), ids, len(counts))
        pooled = (sums / counts.clamp(min=1).unsqueeze(1)).to(hidden.dtype)
    elif mode == "max":
        tokens = torch.where(visible.unsqueeze(1), tokens, -math.inf)
        lowest = tokens.new_full((len(counts), width), -math.inf)
        pooled = lowest.scatter_reduce(0, ids.unsqueeze(1).expand_as(tokens), tokens, "amax")
    else:
        # Visible tokens are numbered from 1 across the batch.
        last = counts.cumsum(0)
        wanted = last if mode == "last" else last - counts + 1
        chosen = visible & (visible.cumsum(0) == wanted[ids])
        pooled = _sums(masked(tokens, chosen), ids, len(counts))

    valid = counts > 0
    sequences = shape[:-1] if packing is None else valid.shape
    return masked(pooled, valid).view(*sequences, width), valid.view(sequences)


def _sums(tokens: Tensor, ids: Tensor, documents: int) -> Tensor:
    return tokens.new_zeros((documents, tokens.shape[1])).index_add(0, ids, tokens)
