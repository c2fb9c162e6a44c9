"""Documents as a padded or a packed batch. A rank may have none."""

import dataclasses
from collections.abc import Sequence

import torch
from torch import Tensor

from gradcoord.torch.losses import Packing

IGNORED = -100


@dataclasses.dataclass(frozen=True)
class Batch:
    """Each tensor but `mask` has the shape (rows, length)."""

    tokens: Tensor
    labels: Tensor
    positions: Tensor
    predicts: Tensor  # Whether the token has a successor in its document.
    mask: Tensor  # Which keys a query may see.
    packing: Packing | None


def padded(documents: Sequence[Sequence[int]]) -> Batch:
    """A row for each document, filled up on the right."""
    length = max([1, *map(len, documents)])
    rows = [[*document, *[IGNORED] * (length - len(document))] for document in documents]
    labels = torch.tensor(rows, dtype=torch.int64).view(len(rows), length)
    lengths = torch.tensor([len(document) for document in documents], dtype=torch.int64)
    positions = torch.arange(length).expand_as(labels)
    predicts = positions + 1 < lengths.unsqueeze(1)
    mask = torch.ones(length, length, dtype=torch.bool).tril()
    return Batch(labels.clamp(min=0), labels, positions, predicts, mask, None)


def packed(documents: Sequence[Sequence[int]]) -> Batch:
    """One row that holds the documents end to end."""
    tokens = torch.tensor([[token for each in documents for token in each]], dtype=torch.int64)
    packing = Packing([len(document) for document in documents], shape=tokens.shape)
    positions = packing.position_ids()
    predicts = torch.zeros_like(tokens, dtype=torch.bool)
    predicts[:, :-1] = positions[:, 1:] > 0
    return Batch(tokens, tokens, positions, predicts, packing.attention_mask(), packing)
