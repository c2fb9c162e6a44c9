"""The rows of gradcoord.torch.losses. A loss is timed with its backward and its weight."""

import functools
import itertools
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, Literal

import torch
from torch import Tensor
from torch.nn import functional as F

from gradcoord.torch import losses
from gradcoord.torch.losses import Packing, Terms

from .table import Pair, Place, row

CLASSES = 32000
Batch = SimpleNamespace


@functools.lru_cache(maxsize=3)
def batch_of(rows: int) -> Batch:
    targets, labels = torch.randn(rows, CLASSES).softmax(-1), torch.randint(CLASSES, (rows,))
    kept = torch.arange(rows) % 4 < 3
    return Batch(
        x=torch.randn(rows, CLASSES, requires_grad=True),
        t=targets,
        log_t=targets.log(),
        y=labels.where(kept, -100),
        w=torch.rand(CLASSES),
        rows=kept,
        samples=torch.rand(rows),
        elements=torch.rand(rows, CLASSES) < 0.8,
    )


def derived(loss: Terms | Tensor, *leaves: Tensor) -> Tensor:
    if isinstance(loss, Terms):
        loss.weight(), loss.count()
        loss = loss.sum()
    torch.autograd.grad(loss, leaves)
    return loss.detach()


def objective(calls: str, ours: Callable[[Batch], Terms], plain: Callable[[Batch], Tensor]) -> None:
    @row(calls, "torch's sum", f"rows of {CLASSES:,}", 1, 28)
    def _(rows: int, _: Place) -> Pair:
        b = batch_of(rows)
        return lambda: derived(ours(b), b.x), lambda: derived(plain(b), b.x)


SUM: dict[str, Any] = {"reduction": "sum"}
squares = functools.partial(F.mse_loss, reduction="none")

objective(
    "cross_entropy",
    lambda b: losses.cross_entropy(b.x, b.y),
    lambda b: F.cross_entropy(b.x, b.y, **SUM),
)
objective(
    "cross_entropy with class weights",
    lambda b: losses.cross_entropy(b.x, b.y, class_weights=b.w),
    lambda b: F.cross_entropy(b.x, b.y, b.w, **SUM),
)
objective(
    "cross_entropy with class weights and smoothing",
    lambda b: losses.cross_entropy(b.x, b.y, class_weights=b.w, smoothing=0.1),
    lambda b: F.cross_entropy(b.x, b.y, b.w, label_smoothing=0.1, **SUM),
)
objective(
    "soft_cross_entropy",
    lambda b: losses.soft_cross_entropy(b.x, b.t),
    lambda b: F.cross_entropy(b.x, b.t, **SUM),
)
objective(
    "soft_cross_entropy with a mask",
    lambda b: losses.soft_cross_entropy(b.x, b.t, valid=b.rows),
    lambda b: F.cross_entropy(b.x, b.t, reduction="none")[b.rows].sum(),
)
objective(
    "kl_divergence",
    lambda b: losses.kl_divergence(b.x, b.t),
    lambda b: F.kl_div(b.x.log_softmax(-1), b.t, **SUM),
)
objective(
    "kl_divergence from logarithms",
    lambda b: losses.kl_divergence(b.x, b.log_t, log_targets=True),
    lambda b: F.kl_div(b.x.log_softmax(-1), b.log_t, log_target=True, **SUM),
)
objective(
    "binary_cross_entropy_with_logits",
    lambda b: losses.binary_cross_entropy_with_logits(b.x, b.t),
    lambda b: F.binary_cross_entropy_with_logits(b.x, b.t, **SUM),
)
objective(
    "squared_error", lambda b: losses.squared_error(b.x, b.t), lambda b: F.mse_loss(b.x, b.t, **SUM)
)
objective(
    "absolute_error",
    lambda b: losses.absolute_error(b.x, b.t),
    lambda b: F.l1_loss(b.x, b.t, **SUM),
)
objective(
    "huber_error", lambda b: losses.huber_error(b.x, b.t), lambda b: F.huber_loss(b.x, b.t, **SUM)
)
objective(
    "squared_error with a mask of rows",
    lambda b: losses.squared_error(b.x, b.t, valid=b.rows),
    lambda b: (squares(b.x, b.t) * b.rows[:, None]).sum(),
)
objective(
    "squared_error with a mask of elements",
    lambda b: losses.squared_error(b.x, b.t, valid=b.elements),
    lambda b: (squares(b.x, b.t) * b.elements).sum(),
)
objective(
    "squared_error with sample weights",
    lambda b: losses.squared_error(b.x, b.t, sample_weights=b.samples),
    lambda b: (squares(b.x, b.t) * b.samples[:, None]).sum(),
)
objective(
    "Terms, its sum, weight and count",
    lambda b: Terms(b.x, b.t, b.elements),
    lambda b: ((b.t * b.elements).sum(), (b.x * b.elements).sum())[1],
)


@row(
    "Terms.complete, CompletedLoss.mean, normalized and global_mean",
    "sums in float64",
    "terms",
    8,
    400_000,
)
def _(count: int, place: Place) -> Pair:
    values, valid = torch.rand(count, requires_grad=True), torch.arange(count) % 256 < 200

    def ours() -> Tensor:
        loss = Terms(values, valid=valid).complete(place.job)
        loss.normalized(2.0), loss.global_mean()
        return derived(loss.mean(), values)

    return ours, lambda: derived((values * valid).sum(dtype=torch.float64) / valid.sum(), values)


def head(dtype: torch.dtype) -> None:
    @row(f"causal_cross_entropy in {dtype}", "all the logits", "tokens", 8, 128)
    def _(tokens: int, _: Place) -> Pair:
        weight = (0.05 * torch.randn(8000, 256, dtype=dtype)).requires_grad_()
        hidden = torch.randn(tokens, 256, dtype=dtype, requires_grad=True)
        labels, leaves = torch.randint(8000, (tokens,)), (hidden, weight)
        return (
            lambda: derived(losses.causal_cross_entropy(hidden, weight, labels), *leaves),
            lambda: derived(
                F.cross_entropy((hidden[:-1] @ weight.T).float(), labels[1:], **SUM), *leaves
            ),
        )


head(torch.float32)
head(torch.bfloat16)


def pooling(
    mode: Literal["mean", "max", "first", "last"], plain: Callable[[Tensor, Tensor], Tensor]
) -> None:
    @row(f"pool, {mode}", "torch on padded rows", "rows of 256 by 512", 1, 7)
    def _(rows: int, _: Place) -> Pair:
        hidden = torch.randn(rows, 256, 512, requires_grad=True)
        visible = torch.arange(256) < torch.randint(128, 256, (rows, 1))
        return (
            lambda: derived(losses.pool(hidden, mode, visible=visible)[0].sum(), hidden),
            lambda: derived(plain(hidden, visible[..., None]).sum(), hidden),
        )


pooling("mean", lambda h, seen: (h * seen).sum(1) / seen.sum(1))
pooling("max", lambda h, seen: h.masked_fill(~seen, -torch.inf).amax(1))
pooling("first", lambda h, _: h[:, 0])
pooling("last", lambda h, seen: h[torch.arange(len(h)), seen.sum((1, 2)) - 1])


@row("pool of packed documents", "index_add", "documents of 16 by 512", 4, 112)
def _(count: int, _: Place) -> Pair:
    hidden, packing = torch.randn(16 * count, 512, requires_grad=True), Packing([16] * count)
    ids = packing.document_ids()
    return (
        lambda: derived(losses.pool(hidden, packing=packing)[0].sum(), hidden),
        lambda: derived((torch.zeros(count, 512).index_add(0, ids, hidden) / 16).sum(), hidden),
    )


def packing(
    calls: str, ours: Callable[[Batch], object], plain: Callable[[Batch], object], usual: int = 4800
) -> None:
    """The plain way has the lengths as a list too, or makes that list.

    The usual ids take over 1 MiB, so that they come fresh from the kernel as the largest do.
    """

    @row(calls, "a few lines of torch", "documents, in rows of 512 tokens", 16, usual)
    def _(count: int, _: Place) -> Pair:
        lengths = [16, 48] * (count // 2)
        made = Packing(lengths, shape=(count // 16, 512))
        b = Batch(lengths=lengths, made=made, offsets=made.offsets(), ids=made.position_ids())
        return lambda: ours(b), lambda: plain(b)


def documents(b: Batch) -> Tensor:
    return torch.repeat_interleave(torch.tensor(b.lengths)).view(-1, 512)


def same_document(b: Batch, other: Tensor) -> Tensor:
    return (documents(b)[:, :, None] == other[:, None, :])[:, None]


def lengths_at(starts: Tensor) -> list[int]:
    return starts.view(-1).nonzero().view(-1).diff(append=torch.tensor([starts.numel()])).tolist()


packing(
    "Packing, its to and offsets",
    lambda b: Packing(b.lengths, shape=b.made.shape).to("cpu").offsets(),
    lambda b: torch.tensor([0, *itertools.accumulate(b.lengths)]),
)
packing(
    "Packing.from_offsets",
    lambda b: Packing.from_offsets(b.offsets, shape=b.made.shape).lengths,
    lambda b: tuple(b.offsets.diff().tolist()),
)
packing(
    "Packing.from_position_ids",
    lambda b: Packing.from_position_ids(b.ids).lengths,
    lambda b: lengths_at(b.ids.diff(prepend=b.ids[:, :1]) != 1),
)
packing("Packing.document_ids", lambda b: b.made.document_ids(), documents)
packing(
    "Packing.position_ids",
    lambda b: b.made.position_ids().view(-1),
    lambda b: (
        torch.arange(b.ids.numel())
        - (n := torch.tensor(b.lengths)).cumsum(0).sub(n).repeat_interleave(n)
    ),
)
packing(
    "Packing.attention_mask",
    lambda b: b.made.attention_mask(),
    lambda b: same_document(b, documents(b)).tril(),
    64,
)
packing(
    "Packing.cross_attention_mask",
    lambda b: b.made.cross_attention_mask(b.made),
    lambda b: same_document(b, documents(b)),
    64,
)
