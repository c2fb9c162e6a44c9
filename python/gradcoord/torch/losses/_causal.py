"""Cross-entropy from hidden states, over a head that runs on a few rows at a time."""

from typing import Unpack

from torch import Tensor, nn

from gradcoord import ArgumentError
from gradcoord._checks import whole
from gradcoord.torch._internals.modules import has_forward_hooks
from gradcoord.torch._internals.tensors import is_dtensor
from gradcoord.torch.losses._checks import FLOAT, check_hidden, check_tensor
from gradcoord.torch.losses._classes import ClassLoss, ClassOptions
from gradcoord.torch.losses._head import ChunkedHead
from gradcoord.torch.losses._packing import Packing, documents_of
from gradcoord.torch.losses._terms import Terms


def causal_cross_entropy(
    hidden: Tensor,
    head: nn.Linear | Tensor,
    labels: Tensor,
    *,
    bias: Tensor | None = None,
    packing: Packing | None = None,
    shift: bool = True,
    chunk_rows: int = 256,
    **options: Unpack[ClassOptions],
) -> Terms:
    """The terms of `cross_entropy(head(hidden), labels)`, with no matrix of all the logits.

    `head` is a linear layer, or a weight of classes by width with its `bias`. With `shift`,
    position `t` predicts label `t + 1`, never across a row or a document of `packing`; `valid` and
    `sample_weights` go with the labels, and positions before the first valid one are padding that
    predicts nothing. There is a term for each position. Those with no target are not valid, and
    their hidden states are not read. The other options are `cross_entropy`'s.

    `hidden` is `[rows, tokens, width]` or `[tokens, width]`. Turn `shift` off for an
    encoder-decoder. Padding whose labels differ from each other looks like a masked prompt, and is
    an ArgumentError.

    The head runs on `chunk_rows` positions at a time, and multiplies in the type that a linear
    layer would. Working memory is a few chunks of logits, and a float32 gradient for the hidden
    states or the head, whichever has fewer rows. There is no second derivative.

    Under FSDP2, or DDP's `find_unused_parameters`, call it inside the model's `forward`. If tensor
    parallelism splits the head among ranks that hold the same tokens, pass the `full_tensor()` of
    its weight and bias.
    """
    weight, bias = _parameters(head, bias, check_hidden(hidden))
    documents = documents_of(packing, hidden.shape[:-1], hidden.device)
    if (rows := whole("`chunk_rows`", chunk_rows)) < 1:
        raise ArgumentError(f"`chunk_rows` is {chunk_rows}; it must be positive")
    places = documents.position_ids() if shift else None
    loss = ClassLoss(hidden, labels, len(weight), (weight, bias), places, **options)

    def values_at(read: Tensor) -> Tensor:
        # This waits for the device, and saves running the head on padding and prompts. Inside
        # ChunkedHead it would keep torch.compile from tracing the Function.
        positions, states = read.reshape(-1).nonzero().view(-1), hidden.flatten(0, -2)
        values: Tensor = ChunkedHead.apply(states, weight, bias, positions, loss, rows)
        return values

    return loss.label_terms(values_at)


def _parameters(
    head: nn.Linear | Tensor, bias: Tensor | None, hidden: Tensor
) -> tuple[Tensor, Tensor | None]:
    if is_dtensor(getattr(head, "weight", head)) or is_dtensor(bias):
        # Its placements do not say whether the other ranks have the same tokens or their own.
        raise ArgumentError(
            "`head` is held as a DTensor. Under FSDP2, compute the loss inside the forward of the "
            "module that `fully_shard` wrapped with the head, where its weight is whole. Under "
            "tensor parallelism, pass `head.weight.full_tensor()` and the same of its bias"
        )
    if isinstance(head, nn.Module):
        if bias is not None:
            raise ArgumentError("`bias` is given, but `head` is a module, which brings its own")
        plain = getattr(head.forward, "__func__", None) is nn.Linear.forward
        if not plain or has_forward_hooks(head):
            raise ArgumentError(
                f"`head` is a {type(head).__name__} with a forward or hooks of its own, which "
                "would not run. If its logits are just `hidden @ weight.T + bias`, pass "
                "`head.weight` and `bias=head.bias`; otherwise give its logits to `cross_entropy`"
            )
        weight, bias = head.weight, head.bias
    else:
        weight = head
    check_tensor("head", weight, FLOAT, hidden.device)
    if weight.ndim != 2 or len(weight) == 0 or weight.shape[1] != hidden.shape[-1]:
        raise ArgumentError(
            f"`head` has shape {list(weight.shape)}; expected [classes, {hidden.shape[-1]}]"
        )
    if bias is not None:
        check_tensor("bias", bias, FLOAT, hidden.device, (len(weight),))
    return weight, bias
