"""What a list of parameters with DTensors says of a clip's ranks and layout."""

from __future__ import annotations

import collections
import functools

from torch import Tensor

from gradcoord.torch._clip.scaling import PLAIN
from gradcoord.torch._internals.tensors import distribution, is_dtensor, specs_of

_KEPT = 4


def once_each(listed: list[Tensor]) -> dict[int, Tensor]:
    """Each parameter by its first place."""
    if len(set(map(id, listed))) == len(listed):
        return dict(enumerate(listed))
    first: dict[int, int] = {}
    return {i: each for i, each in enumerate(listed) if first.setdefault(id(each), i) == i}


def _is_live(parameter: Tensor) -> bool:
    return parameter.requires_grad or parameter.grad is not None


def _counts(parameter: Tensor) -> bool:
    """Asks the parameter, since a rank must take part even if it has no gradient."""
    is_elsewhere = is_dtensor(parameter) and parameter.device_mesh.get_coordinate() is None
    return _is_live(parameter) and not is_elsewhere


@functools.cache
def _name(index: int) -> str:
    return f"parameters[{index}]"


class Survey:
    """It holds no parameter. With no `meshes`, any DTensors are frozen or on others' meshes."""

    def __init__(self, listed: list[Tensor]) -> None:
        counted = {place: each for place, each in once_each(listed).items() if _counts(each)}
        self.places = list(counted)
        self.names = list(map(_name, counted))
        # Everything on which the shards depend.
        self.description = [
            (_name(place), distribution(p) if is_dtensor(p) else (p.shape, p.is_complex()))
            for place, p in counted.items()
        ]
        # A mesh is slow to hash, and most parameters share one object.
        by_id = {id(p.device_mesh): p.device_mesh for p in counted.values() if is_dtensor(p)}
        self.meshes = tuple(dict.fromkeys(by_id.values()))


# Each survey after its marks, and the specs that keep the identities in those from being reused.
_kept: collections.deque[tuple[object, object, Survey]] = collections.deque(maxlen=_KEPT)


def survey_of(listed: list[Tensor]) -> Survey:
    """That of an earlier call, while the parameters stay the same."""
    specs = specs_of(listed)
    marks = (
        list(map(id, listed)),
        list(map(id, specs)),
        [each.requires_grad or each.grad is not None for each in listed],
        [(each.shape, each.dtype) for each in listed if type(each) in PLAIN],
    )
    for noted, _, survey in _kept:
        if noted == marks:
            return survey
    survey = Survey(listed)
    if all(is_dtensor(each) or type(each) in PLAIN for each in listed):
        _kept.appendleft((marks, specs, survey))
    return survey
