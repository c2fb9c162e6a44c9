"""What a list of parameters with DTensors says of a clip's ranks and layout."""

from __future__ import annotations

import collections
import functools
import operator

from torch import Tensor

from gradcoord.torch._internals.tensors import (
    distribution,
    is_dtensor,
    locals_of,
    settled_locals,
    specs_of,
)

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
        self._settled: list[object] = []  # The specs of the last gradients, if all were DTensors.

    def counted(self, listed: list[Tensor]) -> list[Tensor]:
        return listed if len(listed) == len(self.places) else [listed[i] for i in self.places]

    def settled_locals(self, holders: list[Tensor], gradients: list[Tensor]) -> list[Tensor] | None:
        """Each gradient's local tensor, if each is plainly placed as its parameter is."""
        specs = specs_of(gradients)
        is_whole = len(specs) == len(self.places)
        if is_whole and self._settled and all(map(operator.is_, specs, self._settled)):
            return locals_of(gradients)
        found = settled_locals(holders, gradients)
        if is_whole and found is not None:
            self._settled = specs
        return found


_kept: collections.deque[tuple[object, list[object], Survey]] = collections.deque(maxlen=_KEPT)
_REQUIRES_GRAD = operator.attrgetter("requires_grad")


def survey_of(listed: list[Tensor]) -> Survey:
    """That of an earlier call, while the parameters stay the same."""
    specs = specs_of(listed)
    others = [] if len(specs) == len(listed) else [p for p in listed if not is_dtensor(p)]
    marks = (
        list(map(id, listed)),
        all(map(_REQUIRES_GRAD, listed)) or list(map(_is_live, listed)),
        [(id(each), each.shape, each.dtype) for each in others],
    )
    for noted, noted_specs, survey in _kept:
        if noted == marks and all(map(operator.is_, specs, noted_specs)):
            return survey
    survey = Survey(listed)
    _kept.appendleft((marks, specs, survey))
    return survey
