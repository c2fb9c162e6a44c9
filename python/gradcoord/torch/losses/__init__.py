"""Losses that stay a sum and a weight until both are totalled over all ranks."""

from gradcoord.torch.losses._terms import CompletedLoss, Terms

__all__ = [
    "CompletedLoss",
    "Terms",
]
