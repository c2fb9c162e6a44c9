"""Keeps a rank's share of a mean from being divided again, by an engine that averages."""

import gc

from torch import Tensor
from torch.autograd.graph import Node

from gradcoord import ArgumentError
from gradcoord.torch._internals import wrappers
from gradcoord.torch._internals.autograd import is_seed, leaf_of


def refuse_averaging(root: Node | None, gradient: Tensor | None) -> None:
    """A hook on a share that was computed from `root`.

    Any factor of the caller's may hold the engine's divisor, even one that comes to 1 with a loss
    scale or a number of microbatches. So only a share that has no factor at all is refused.
    """
    if gradient is None or not wrappers.backward_reaches_engines() or not _find(root, gradient):
        return
    gc.collect()  # The engine may be one that nothing uses any more.
    if found := _find(root, gradient):
        engine, divisor = found
        raise ArgumentError(
            f"a completed loss is already divided by the weight of all ranks, and {engine} would "
            f"divide its gradients by {divisor:g} again. Pass `averaged_over={divisor:g}` to "
            "`mean` or `normalized`, or give the terms to a Stepper"
        )


def _find(root: Node | None, gradient: Tensor) -> tuple[str, float] | None:
    divisors = wrappers.divisors()
    if not divisors or not is_seed(gradient) or gradient.item() != 1:
        return None
    stack, seen = [root], {root}
    while stack:
        if (node := stack.pop()) is None:
            continue
        leaf = leaf_of(node)
        if leaf in divisors:
            return divisors[leaf]
        sources = {source for source, _ in node.next_functions} - seen
        seen |= sources
        stack.extend(sources)
    return None
