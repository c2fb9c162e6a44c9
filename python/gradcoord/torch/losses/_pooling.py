"""One vector for each sequence, from those of its tokens."""

import math
from typing import Literal

import torch
from torch import Tensor
from torch.nn import functional

from gradcoord import ArgumentError
from gradcoord.torch.losses._checks import MASK, check_hidden, check_tensor, working_dtype
from gradcoord.torch.losses._masks import masked
from gradcoord.torch.losses._packing import Packing, documents_of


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
    if visible is not None:
        visible = check_tensor("visible", visible, MASK, hidden.device, shape).bool()
    documents = documents_of(packing, shape, hidden.device)
    # For each offset, the visible tokens before it.
    before = documents.offsets().long()
    if visible is not None:
        running = functional.pad(visible.reshape(-1).cumsum(0), (1, 0))
        before = running[before]
    counts, tokens = before.diff(), hidden.reshape(shape.numel(), width)

    if len(tokens) == 0:
        pooled = tokens.sum(0).expand(len(counts), width)
    elif mode in ("first", "last"):
        places = before[:-1] if mode == "first" else before[1:] - 1
        if visible is not None:
            places = torch.searchsorted(running[1:], places, right=True)
        pooled = tokens.index_select(0, places.clamp(0, len(tokens) - 1))
    elif mode == "mean":
        sums = _sums(hidden, visible, None if packing is None else documents)
        pooled = (sums.reshape(len(counts), width) / counts.clamp(min=1)[:, None]).to(hidden.dtype)
    else:
        if visible is not None:
            hidden = torch.where(visible.unsqueeze(-1), hidden, -math.inf)
        if packing is None:
            pooled = hidden.amax(-2).reshape(len(counts), width)
        else:
            ids = documents.document_ids().view(-1, 1).expand_as(tokens)
            lowest = tokens.new_full((len(counts), width), -math.inf)
            pooled = lowest.scatter_reduce(0, ids, hidden.reshape(tokens.shape), "amax")

    valid = counts > 0
    sequences = shape[:-1] if packing is None else valid.shape
    return masked(pooled, valid).view(*sequences, width), valid.view(sequences)


def _sums(hidden: Tensor, visible: Tensor | None, packing: Packing | None) -> Tensor:
    dtype = working_dtype(hidden)
    if packing is None:
        return (hidden if visible is None else masked(hidden, visible)).sum(-2, dtype=dtype)
    ids, spare = packing.document_ids().view(-1), len(packing.lengths)
    if visible is not None:  # The others go to a document that is dropped.
        ids = torch.where(visible.reshape(-1), ids, spare)
    tokens = hidden.flatten(0, -2).to(dtype)
    return tokens.new_zeros((spare + 1, tokens.shape[1])).index_add_(0, ids, tokens)[:spare]
