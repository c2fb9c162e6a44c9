"""A linear head and its cross-entropy, which hold only a tile of the logits at a time."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from gradcoord import ArgumentError
from gradcoord.torch.losses._classes import ClassLoss
from gradcoord.torch.losses._masks import masked

# Backward cuts the classes in at least so many, so that its float32 tile is small beside the
# half-precision slopes of a head that is not chunked, also when all the rows make one chunk.
_FEWEST_BLOCKS = 8


class ChunkedHead(torch.autograd.Function):
    """Keeps three numbers for each row, from which backward makes any tile of the softmax again."""

    @staticmethod
    def forward(
        ctx: Any,  # noqa: ANN401
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        positions: Tensor,
        loss: ClassLoss,
        chunk_rows: int,
    ) -> Tensor:
        dtype, labels = _product_dtype(hidden, weight), loss.labels.reshape(-1)[positions]
        values = hidden.new_zeros(len(hidden), dtype=loss.dtype)
        # The largest logit, and the logarithms of the largest probability and of the label's.
        kept = hidden.new_empty((3, len(positions)), dtype=loss.dtype)
        head = weight.to(dtype), None if bias is None else bias.to(dtype)
        rows = min(chunk_rows, max(-(-len(positions) // 2), 1))  # Half is less than torch holds.
        with torch.autocast(hidden.device.type, enabled=False):
            for start in range(0, len(positions), rows):
                chunk = slice(start, start + rows)
                logits = functional.linear(hidden[positions[chunk]].to(dtype), *head)
                log_p = loss.log_p(logits)
                values[positions[chunk]] = loss.values(log_p, labels[chunk])
                kept[0, chunk], kept[1, chunk] = logits.amax(1), log_p.amax(1)
                kept[2, chunk] = log_p.gather(1, labels[chunk, None])[:, 0]
                del logits, log_p
        ctx.save_for_backward(hidden, weight, bias, positions, labels, kept)
        ctx.settings = loss, chunk_rows, dtype
        return values

    @staticmethod
    def backward(ctx: Any, *seeds: Tensor) -> tuple[Tensor | None, ...]:  # noqa: ANN401
        if torch.is_grad_enabled():
            raise ArgumentError(
                "`causal_cross_entropy` has no second derivative, which `create_graph=True` asks "
                "for; give the head's logits to `cross_entropy`"
            )
        hidden, weight, bias, positions, labels, kept = ctx.saved_tensors
        loss, chunk_rows, dtype = ctx.settings
        count, classes = len(positions), len(weight)
        seed = seeds[0][positions]
        slopes_of = _Slopes(seed, labels, kept, *loss.shares(labels, classes))
        # Tiles span all of the shorter side. Only that side's gradient is a sum over tiles, which
        # is kept in at least float32; the other is written once, in its own type.
        by_rows = count > classes
        rows = chunk_rows if by_rows else max(count, 1)
        columns = max(min(chunk_rows * classes // rows, classes // _FEWEST_BLOCKS), 1)
        columns = classes if by_rows else columns
        wide = torch.promote_types(dtype, torch.float32)
        for_hidden, for_weight, for_bias = ctx.needs_input_grad[:3]
        hidden_gradient = torch.zeros_like(hidden) if for_hidden else None
        bias_gradient = torch.zeros_like(bias, dtype=wide) if for_bias else None
        weight_gradient = None
        if for_weight:
            weight_gradient = weight.new_empty(weight.shape, dtype=wide if by_rows else None)

        with torch.autocast(hidden.device.type, enabled=False):
            head = weight.to(dtype) if by_rows else weight
            for start in range(0, max(count, 1), rows):
                chunk = slice(start, start + rows)
                # A zero seed adds nothing, not even the NaN of a row that holds one.
                states = masked(hidden[positions[chunk]], seed[chunk] != 0).to(dtype)
                pulled = torch.empty_like(states, dtype=wide) if for_hidden else None
                for first in range(0, classes, columns):
                    block = slice(first, first + columns)
                    part = head[block].to(dtype)
                    offset = None if bias is None else bias[block].to(dtype)
                    slopes = slopes_of(functional.linear(states, part, offset), chunk, block)
                    if bias_gradient is not None:
                        bias_gradient[block] += slopes.sum(0, dtype=wide)
                    slopes = slopes.to(dtype)
                    if pulled is not None:
                        _add_product(pulled, slopes, part, is_first=first == 0)
                    if weight_gradient is not None:
                        _add_product(weight_gradient[block], slopes.T, states, is_first=start == 0)
                    del slopes
                if hidden_gradient is not None and pulled is not None:
                    hidden_gradient[positions[chunk]] = pulled.to(hidden.dtype)
        return hidden_gradient, weight_gradient, bias_gradient, None, None, None


class _Slopes:
    """The derivatives by the logits: `seed * (p * the total of the shares - the class's share)`."""

    def __init__(
        self, seed: Tensor, labels: Tensor, kept: Tensor, own: Tensor, spread: Tensor | None
    ) -> None:
        top, log_p_top, log_p_label = masked(kept, (seed != 0).unsqueeze(0))
        total = own if spread is None else own + spread.sum()
        self._seed, self._labels, self._spread = seed[:, None], labels[:, None], spread
        self._top = torch.where(seed != 0, top, torch.inf)[:, None]
        self._factor = (seed * total * log_p_top.exp())[:, None]
        # A label's slope is a small difference, so it comes from forward's own logits. Those of
        # another tiling may round differently.
        share = own if spread is None else own + spread[labels]
        self._of_label = (seed * (total * log_p_label.exp() - share))[:, None]

    def __call__(self, logits: Tensor, chunk: slice, block: slice) -> Tensor:
        """It may overwrite `logits`, which are those rows and columns."""
        slopes = logits.to(self._top.dtype).sub_(self._top[chunk]).exp_().mul_(self._factor[chunk])
        if self._spread is not None:
            slopes.addcmul_(self._seed[chunk], self._spread[block], value=-1)
        wanted = self._labels[chunk] - block.start
        columns = wanted.clamp(0, slopes.shape[1] - 1)
        chosen = torch.where(columns == wanted, self._of_label[chunk], slopes.gather(1, columns))
        return slopes.scatter_(1, columns, chosen)


def _add_product(total: Tensor, left: Tensor, right: Tensor, *, is_first: bool) -> None:
    """The first overwrites."""
    if total.dtype == left.dtype:
        total.addmm_(left, right, beta=0 if is_first else 1)
    elif is_first:
        total.copy_(left @ right)
    else:
        total.add_(left @ right)


def _product_dtype(hidden: Tensor, weight: Tensor) -> torch.dtype:
    """The type in which a linear layer would multiply them."""
    dtype = torch.promote_types(hidden.dtype, weight.dtype)
    if dtype != torch.float64 and torch.is_autocast_enabled(hidden.device.type):
        return torch.get_autocast_dtype(hidden.device.type)
    return dtype
