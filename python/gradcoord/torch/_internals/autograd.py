"""The nodes of an autograd graph."""

import inspect
import sys
import traceback
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction
from torch.autograd.graph import Node

from gradcoord.torch._internals.names import require

_MEAN = 1  # ATen's number for a loss's reduction.


def check() -> None:
    require(torch, "_C._current_autograd_node _C._current_graph_task_id Tensor._backward_hooks")
    require(torch, "_C._are_functorch_transforms_active autograd.forward_ad._current_level")
    require(torch, "_C._will_engine_execute_node autograd._is_checkpoint_valid")
    require(torch, "autograd.Variable._execution_engine.queue_callback")


def is_ordinary() -> bool:
    """Whether operations run one by one, and only a backward that allows NaN will derive them."""
    return not (
        torch.compiler.is_compiling()
        or torch.is_anomaly_enabled()
        or torch._C._are_functorch_transforms_active()
        or torch.autograd.forward_ad._current_level >= 0
    )


def current_node() -> Node | None:
    """The one whose hooks are running. Compiled autograd has none."""
    node: Node | None = torch._C._current_autograd_node()
    return node


def adds_to_all(node: Node) -> bool:
    """In a hook of a leaf: whether this backward adds to the `.grad` of all that it reaches."""
    try:
        # The second holds only while a node runs. It is false if the backward was given inputs.
        runs = torch._C._will_engine_execute_node(node)
        return runs and bool(torch.autograd._is_checkpoint_valid())  # type: ignore[no-untyped-call]
    except RuntimeError:  # The answer for a leaf whose gradient `autograd.grad` will return.
        return False


def has_prehooks(node: Node) -> bool:
    with node.register_prehook(lambda _: None) as handle:
        return len(handle.hooks_dict_ref() or ()) > 1


def current_backward() -> int:
    """A number for the backward whose hooks are running."""
    return torch._C._current_graph_task_id()


def in_backward() -> bool:
    return current_backward() >= 0


def after_backward(call: Callable[[], Any]) -> None:
    """In a hook: runs it at the backward's end, after all that other hooks put there."""
    queue = torch.autograd.Variable._execution_engine.queue_callback
    queue(lambda: queue(call))


def is_seed(gradient: Tensor) -> bool:
    """In a hook: whether it is the very tensor with which `backward` began, on any thread.

    Sums pass that on as it is. A product makes another, even if its value is the same.
    """
    code = inspect.unwrap(torch.autograd.backward).__code__
    frames = (f for top in sys._current_frames().values() for f, _ in traceback.walk_stack(top))
    held = [value for frame in frames if frame.f_code is code for value in frame.f_locals.values()]
    return any(each is gradient for value in held if type(value) is tuple for each in value)


def renew_hooks(leaves: Iterable[Tensor]) -> None:
    """After `swap_tensors`, a tensor still lists its hooks, but autograd no longer calls them."""
    for leaf in leaves:
        leaf._backward_hooks = leaf._backward_hooks


def is_custom(node: Node) -> bool:
    """Such a node may hold a collective, or a backward of its own."""
    if isinstance(node, BackwardCFunction):
        return "is_like_torchs" not in vars(node)
    return "CppNode" in node.name()


def promise_like_torchs(ctx: Any) -> None:  # noqa: ANN401
    """In a Function's forward: its backward is local, and gives None when it is given None."""
    ctx.set_materialize_grads(False)
    ctx.is_like_torchs = True


def leaf_of(node: Node) -> Tensor | None:
    """The tensor into whose `.grad` the node adds."""
    if node.name() != "torch::autograd::AccumulateGrad":
        return None
    leaf: Tensor = node.variable  # type: ignore[attr-defined]
    return leaf


def made_scalar(node: Node, output: int) -> bool:
    """Whether that output of the node's forward had one element."""
    require(type(node), "_input_metadata")
    return torch.Size(node._input_metadata[output].shape).numel() == 1


def is_mean_loss(node: Any) -> bool:  # noqa: ANN401
    """Whether it is one of torch's losses, with reduction="mean"."""
    return hasattr(type(node), "_saved_reduction") and node._saved_reduction == _MEAN


def mean_input(node: Any) -> tuple[int, ...] | None:  # noqa: ANN401
    """If it is a `mean`, the shape that it was given, unless that is already a sum over rows."""
    if node.name() not in ("MeanBackward0", "MeanBackward1"):
        return None
    require(type(node), "_saved_self_sym_sizes")
    source = node.next_functions[0][0]
    if source.name() == "SumBackward1":
        require(type(source), "_saved_dim")
        if 0 in source._saved_dim:
            return None
    return tuple(node._saved_self_sym_sizes)


def operand_of(node: Any) -> Tensor | float | None:  # noqa: ANN401
    """The real constant by which a product multiplies, or a quotient divides."""
    if node.name() in ("MulBackward1", "DivBackward1"):  # Made inside torch's own losses.
        require(type(node), "_saved_other")
        return None if isinstance(node._saved_other, complex) else float(node._saved_other)
    if node.name() not in ("MulBackward0", "DivBackward0") or node.next_functions[1][0] is not None:
        return None
    require(type(node), "_saved_other _raw_saved_other")
    require(type(node._raw_saved_other), "unpack_hook")
    # Under checkpointing, unpacking would run the forward again.
    other = None if node._raw_saved_other.unpack_hook else node._saved_other
    if isinstance(other, int | float):
        return float(other)
    if type(other) is not Tensor or other.numel() != 1 or other.is_complex():
        return None
    return float(other) if other.is_cpu else other
