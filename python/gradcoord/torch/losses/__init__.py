"""Losses that stay a sum and a weight until both are totalled over all ranks.

Every objective takes `sample_weights`, which multiply both a term's value and its normalizer, and a
`valid` mask. Both have the terms' shape or its leading dimensions, so for terms of `[rows, tokens]`
a tensor of `[rows]` has one entry for each row. Targets are never broadcast. A term of weight 0
adds nothing even if it holds NaN, but it is still counted.

Work is in float32, also under autocast, or in float64 if an argument is. 0 log 0 is 0, so a class
with no share of the target may have a logit of minus infinity.
"""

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
