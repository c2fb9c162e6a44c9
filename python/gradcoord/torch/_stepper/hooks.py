"""Sees each gradient as backward hands it to a parameter, before any engine does."""

from __future__ import annotations

import contextlib
import functools
import weakref
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import Generic, TypeVar

from torch import Tensor
from torch.utils.hooks import RemovableHandle

from gradcoord.torch._internals.autograd import current_node, renew_hooks
from gradcoord.torch._internals.modules import never_traced

Key = TypeVar("Key", bound=Hashable)


@contextlib.contextmanager
def thawed(parameters: Iterable[Tensor]) -> Iterator[None]:
    frozen = [each for each in parameters if not each.requires_grad]
    try:
        for each in frozen:
            each.requires_grad = True
        yield
    finally:
        for each in frozen:
            each.requires_grad = False


class Hooks(Generic[Key]):
    """Calls `listener(key, gradient)`, a method, on autograd's threads. They keep nothing alive.

    A tensor's hook also runs for `autograd.grad`, which adds to no `.grad`, and before any that the
    caller registers later. So it only hooks the node that adds, which torch makes anew whenever
    nothing holds it. With `captured` it listens itself, for code that adds what `autograd.grad`
    returned, as a pipeline schedule does.
    """

    def __init__(self, listener: Callable[[Key, Tensor], None], *, captured: bool) -> None:
        self._listener = weakref.WeakMethod(listener)
        self._captured = captured
        self._hooked: dict[Key, tuple[Tensor, RemovableHandle]] = {}

    def add(self, key: Key, leaf: Tensor) -> None:
        """In place of any other leaf that had this key."""
        if key in self._hooked:
            if self._hooked[key][0] is leaf:
                return
            self._hooked.pop(key)[1].remove()
        if leaf.is_inference():
            return
        hook = functools.partial(_on_tensor, weakref.ref(self), key)
        with thawed([leaf]):
            self._hooked[key] = leaf, leaf.register_hook(hook)  # type: ignore[no-untyped-call]

    def renew(self) -> None:
        """`Module.to` and `load_state_dict` may swap a leaf, which silences its hooks."""
        renew_hooks([leaf for leaf, _ in self._hooked.values()])

    def leaf(self, key: Key) -> Tensor:
        return self._hooked[key][0]

    def remove(self) -> None:
        while self._hooked:
            self._hooked.popitem()[1][1].remove()

    def _tell(self, key: Key, gradient: Tensor | None) -> None:
        # torch adds nothing to a leaf that was frozen after the forward.
        adds = (hooked := self._hooked.get(key)) is not None and hooked[0].requires_grad
        if gradient is not None and adds and (listener := self._listener()):
            listener(key, gradient)


@never_traced
def _on_tensor(owner: weakref.ref[Hooks[Key]], key: Key, gradient: Tensor | None) -> None:
    if (hooks := owner()) is None:
        return
    node = None if hooks._captured else current_node()
    if node is None:
        hooks._tell(key, gradient)
    elif owner not in node.metadata:  # type: ignore[operator]
        hook = functools.partial(_on_node, owner, key)
        node.metadata[owner] = node.register_prehook(hook)  # type: ignore[index]


@never_traced
def _on_node(owner: weakref.ref[Hooks[Key]], key: Key, given: tuple[Tensor | None, ...]) -> None:
    if (hooks := owner()) is not None:
        hooks._tell(key, given[0])
