"""Sees each gradient as backward hands it to a parameter, before any engine does."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import weakref
from collections.abc import Callable, Hashable, Iterable, Iterator, Sized
from types import MethodType
from typing import Any, Generic, TypeVar

from torch import Tensor
from torch.utils.hooks import RemovableHandle

from gradcoord.torch._internals.autograd import (
    adds_to_all,
    current_backward,
    current_node,
    has_prehooks,
    renew_hooks,
)
from gradcoord.torch._internals.modules import never_traced

Key = TypeVar("Key", bound=Hashable)
_adding: int | None = None  # The last backward that was found to add to all its leaves.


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
    caller registers later. Once a leaf meets either, its hook only hooks the node that adds. That
    costs twice as much, since torch makes the node anew whenever nothing holds it. With `captured`
    it always listens itself, for code that adds what `autograd.grad` returned, as a pipeline
    schedule does.
    """

    def __init__(self, listener: Callable[[Key, Tensor], None], *, captured: bool) -> None:
        # A WeakMethod would make the method anew for each gradient, in Python.
        assert isinstance(listener, MethodType)
        self._listener = listener.__func__, weakref.ref(listener.__self__)
        self._captured = captured
        self._hooked: dict[Key, _Hooked] = {}

    def add(self, key: Key, leaf: Tensor) -> None:
        """In place of any other leaf that had this key."""
        if key in self._hooked:
            if self._hooked[key].leaf is leaf:
                return
            self._hooked.pop(key).handle.remove()
        if leaf.is_inference():
            return
        hooked = self._hooked[key] = _Hooked(key, leaf, *self._listener, self._captured)
        hook = functools.partial(_on_tensor, weakref.ref(hooked))
        with thawed([leaf]):
            hooked.handle = leaf.register_hook(hook)  # type: ignore[no-untyped-call]
        hooked.all_hooks = hooked.handle.hooks_dict_ref() or ()

    def renew(self) -> None:
        """`Module.to` and `load_state_dict` may swap a leaf, which silences its hooks."""
        renew_hooks([each.leaf for each in self._hooked.values()])

    @contextlib.contextmanager
    def muted(self, is_muted: Callable[[Key, Tensor], bool]) -> Iterator[None]:
        """Within the block, the listener need not be called for those keys and leaves."""
        chosen = [each for key, each in self._hooked.items() if is_muted(key, each.leaf)]
        try:
            for each in chosen:
                each.is_muted = True
            yield
        finally:
            for each in chosen:
                each.is_muted = False

    def leaf(self, key: Key) -> Tensor:
        return self._hooked[key].leaf

    def remove(self) -> None:
        while self._hooked:
            self._hooked.popitem()[1].handle.remove()


@dataclasses.dataclass(slots=True, weakref_slot=True, eq=False)
class _Hooked:
    """All that a leaf's hooks read, in one place, since backward has pushed it out of the cache."""

    key: Hashable
    leaf: Tensor
    function: Callable[..., None]
    listener: weakref.ref[object]
    captured: bool
    is_muted: bool = False
    # None before its first gradient. It stays true, since a node that is held keeps its hook.
    by_node: bool | None = None
    handle: RemovableHandle = dataclasses.field(init=False)
    all_hooks: Sized = ()  # The leaf's, with this one.

    def tell(self, gradient: Tensor | None) -> None:
        # torch adds nothing to a leaf that was frozen after the forward.
        if gradient is not None and self.leaf.requires_grad and (listener := self.listener()):
            self.function(listener, self.key, gradient)


@never_traced
def _on_tensor(owner: weakref.ref[_Hooked], gradient: Tensor | None) -> None:
    global _adding
    if (hooked := owner()) is None or hooked.is_muted:
        return
    is_alone = len(hooked.all_hooks) == 1
    if is_alone and hooked.by_node is False and current_backward() == _adding:
        return hooked.tell(gradient)
    node: Any = None if hooked.captured else current_node()
    if node is not None and not hooked.by_node:
        if is_direct := is_alone and adds_to_all(node):
            _adding = current_backward()
        hooked.by_node = not is_direct or (hooked.by_node is None and has_prehooks(node))
    if node is None or not hooked.by_node:
        hooked.tell(gradient)
    elif owner not in node.metadata:
        node.metadata[owner] = node.register_prehook(functools.partial(_on_node, owner))


@never_traced
def _on_node(owner: weakref.ref[_Hooked], given: tuple[Tensor | None, ...]) -> None:
    if (hooked := owner()) is not None:
        hooked.tell(given[0])
