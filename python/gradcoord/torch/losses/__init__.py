"""Losses that stay a sum and a weight until both are totalled over all ranks."""

from gradcoord.torch.losses._causal import causal_cross_entropy
from gradcoord.torch.losses._objectives import (
    absolute_error,
    binary_cross_entropy_with_logits,
    cross_entropy,
    huber_error,
    kl_divergence,
    soft_cross_entropy,
    squared_error,
)
from gradcoord.torch.losses._packing import Packing
from gradcoord.torch.losses._pooling import pool
from gradcoord.torch.losses._terms import CompletedLoss, Terms

__all__ = [
    "CompletedLoss",
    "Packing",
    "Terms",
    "absolute_error",
    "binary_cross_entropy_with_logits",
    "causal_cross_entropy",
    "cross_entropy",
    "huber_error",
    "kl_divergence",
    "pool",
    "soft_cross_entropy",
    "squared_error",
]
