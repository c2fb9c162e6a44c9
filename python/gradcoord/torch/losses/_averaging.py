"""Keeps a rank's share of a mean from being divided again, by an engine that averages."""

import gc
import math
import warnings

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
    if gradient is None or not wrappers.backward_reaches_engines():
        return
    if not (found := _find(root, gradient)):
        return
    is_bare = gradient.item() == 1 and is_seed(gradient)
    if is_bare:
        gc.collect()  # The engine may be one that nothing uses any more.
        if not (found := _find(root, gradient)):
            return
    engine, divisor = found
    message = (
        f"a completed loss is already divided by the weight of all ranks, and {engine} would "
        f"divide its gradients by {divisor:g} again. Pass `averaged_over={divisor:g}` to "
        "`mean` or `normalized`, or give the terms to a Stepper"
    )
    if is_bare:
        raise ArgumentError(message)
    warnings.warn(f"unless the factor that you gave it makes up for this, {message}", stacklevel=1)


def _find(root: Node | None, gradient: Tensor) -> tuple[str, float] | None:
    divisors = wrappers.divisors()
    if not divisors or (factor := gradient.item()) == 0:
        return None
    stack, seen = [root], {root}
    while stack:
        if (node := stack.pop()) is None:
            continue
        leaf = leaf_of(node)
        if leaf in divisors:
            return None if math.isclose(factor, divisors[leaf][1], rel_tol=1e-6) else divisors[leaf]
        sources = {source for source, _ in node.next_functions} - seen
        seen |= sources
        stack.extend(sources)
    return None
