"""The parameters of models that differ between ranks, as with experts or pipeline stages.

A Stepper finds them, and an elastic loop must save them for each rank.
"""

from typing import Any

from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

_names: Any = WeakIdKeyDictionary()


def note(parameter: Tensor, common_name: str | None, *, is_even: bool) -> None:
    """`is_even` says that all ranks have the same model."""
    if is_even:
        _names.pop(parameter, None)
    else:
        _names[parameter] = common_name


def is_of_uneven_model(parameter: Tensor) -> bool:
    return parameter in _names


def common_name(parameter: Tensor) -> str | None:
    """In such a model, the name by which every rank holds it, if they all do."""
    name: str | None = _names.get(parameter)
    return name
