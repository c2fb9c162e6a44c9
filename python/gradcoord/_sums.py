"""An accumulator's memory as its caller sees it: in the caller's library, and on its streams."""

import contextlib
import functools
import math
import sys
from collections.abc import Callable, Iterator
from typing import Any

from gradcoord import _arrays
from gradcoord._arrays import Named

# Each GPU and stream on which an accumulator works.
Streams = Callable[[], list[tuple[int, int]]]


class Forms:
    """The shape and the type of array in which each gradient last came."""

    def __init__(self) -> None:
        self._shapes: dict[str, tuple[int, ...]] = {}
        self._kinds: dict[str, type] = {}
        self._usual: type = object  # For a name that has had no gradient.

    def note(self, gradients: Named) -> None:
        for name, gradient in gradients.items():
            if gradient is not None:
                self._shapes[name] = getattr(gradient, "shape", ())
                self._kinds[name] = self._usual = type(gradient)

    def flat(self, name: str, array: Any) -> Any:  # noqa: ANN401
        """One of the extension's arrays, with no copy."""
        return _converter(self._kinds.get(name, self._usual), type(array))(array)  # type: ignore[arg-type]

    def shaped(self, name: str, array: Any) -> Any:  # noqa: ANN401
        """As `flat`, in its gradient's shape if that has as many elements."""
        array, shape = self.flat(name, array), self._shapes.get(name)
        if shape is None or len(shape) == 1 or getattr(array, "shape", None) != (math.prod(shape),):
            return array
        return array.reshape(shape)


@functools.lru_cache(maxsize=64)
def _converter(kind: type, source: type) -> Callable[[Any], Any]:
    on_gpu = not hasattr(source, "__array_interface__")
    convert: Callable[[Any], Any] = lambda array: array  # noqa: E731
    library = sys.modules.get(kind.__module__.partition(".")[0])
    if _arrays.is_torch_type(kind):
        torch = sys.modules["torch"]
        convert = (
            (lambda array: torch.from_dlpack(array.__dlpack__())) if on_gpu else torch.from_numpy
        )
    elif on_gpu and library and library.__name__ != "numpy" and hasattr(library, "from_dlpack"):
        convert = library.from_dlpack
    return convert


@contextlib.contextmanager
def in_order(streams: Streams, *, calling_back: bool = False) -> Iterator[None]:
    """Orders an accumulator's work in the block as if it were on torch's current streams.

    With `calling_back` the block is the caller's work, in the middle of the accumulator's.
    """
    _wait(streams(), for_caller=not calling_back)
    try:
        yield
    finally:
        _wait(streams(), for_caller=calling_back)


def _wait(streams: list[tuple[int, int]], *, for_caller: bool) -> None:
    torch = sys.modules.get("torch")
    if not (streams and torch and torch.cuda.is_initialized()):
        return
    cuda = torch.cuda
    for device, handle in streams:
        current = cuda.current_stream(device)
        if current.cuda_stream != handle:
            own = cuda.ExternalStream(handle, device) if handle else cuda.default_stream(device)
            waiter, awaited = (own, current) if for_caller else (current, own)
            waiter.wait_stream(awaited)
