"""Shows that what an elastic loop keeps one copy of is the same on every rank."""

from __future__ import annotations

import collections
import pickle
import sys
import zlib
from collections.abc import Iterator, Mapping
from typing import NoReturn

import torch
from torch import Tensor

from gradcoord import Job, Layout, ReplicaError, Shard, _native
from gradcoord._errors import what_differs
from gradcoord.torch._elastic.refusals import Refused
from gradcoord.torch._elastic.snapshot import leaves
from gradcoord.torch._elastic.state import View
from gradcoord.torch._internals.tensors import is_dtensor, local_tensor
from gradcoord.torch._placements import row_major, shard_of

# Workers with different processors round their updates differently.
_TOLERANCES = {torch.float16: 2e-2, torch.bfloat16: 2e-2, torch.float32: 1e-3, torch.float64: 1e-3}
_SHARDS_PER_ROUND = 8192
_NAMED_LEAVES = 64


class Comparison:
    """Floating tensors go through a layout, as copies of a gradient do. The rest is hashed."""

    def __init__(self, job: Job) -> None:
        self._job = job
        self._layouts: dict[object, Layout] = {}

    def check(self, views: Mapping[str, View]) -> None:
        """Every rank calls it. It takes a few rounds, and reads the state once."""
        if self._job.world_size == 1:
            return
        digests: dict[str, dict[str, int]] = {name: {} for name in views}
        measured: dict[tuple[str, float], dict[str, Tensor]] = collections.defaultdict(dict)
        for name, view in views.items():
            apart = {id(each.tensor) for each in view.tensors.values()}
            for path, value in () if view.is_own else leaves(name, view.state):
                if id(value) not in apart:
                    digests[name] |= _digests(path, value)
            for path, (tensor, kind, _) in view.tensors.items():
                if kind != "common":
                    continue
                digest = zlib.crc32(f"{tensor.shape} {tensor.dtype} {tensor.device.type}".encode())
                if tolerance := _TOLERANCES.get(tensor.dtype.to_real()):
                    measured[tensor.device.type, tolerance][path] = tensor
                elif not is_dtensor(tensor):
                    digest = zlib.crc32(_bytes(tensor), digest)
                digests[name][path] = digest
        self._compare_digests(digests)
        for (_, tolerance), tensors in sorted(measured.items()):
            names = sorted(tensors)
            for start in range(0, len(names), _SHARDS_PER_ROUND):
                some = names[start : start + _SHARDS_PER_ROUND]
                self._compare_floats({name: tensors[name] for name in some}, tolerance)

    def _compare_digests(self, digests: Mapping[str, Mapping[str, int]]) -> None:
        ordered = {name: sorted(each.items()) for name, each in digests.items()}
        found = self._first_difference([_digest(each) for each in ordered.values()])
        if found is None:
            return
        name, rank = list(ordered)[found[0]], found[1]
        some = ordered[name][:_NAMED_LEAVES]
        found = self._first_difference([*map(_digest, some), *[0] * (_NAMED_LEAVES - len(some))])
        leaf = f' in "{some[found[0]][0]}"' if found and found[0] < len(some) else ""
        _refuse(name, f"rank {found[1] if found else rank} differs from rank 0{leaf}")

    def _first_difference(self, numbers: list[int]) -> tuple[int, int] | None:
        """The first index at which some rank differs from rank 0, and that rank."""
        return self._job._round(_native.first_difference, self._job._native, numbers, "state")

    def _compare_floats(self, tensors: Mapping[str, Tensor], tolerance: float) -> None:
        key = tuple((name, tensor.shape) for name, tensor in tensors.items())
        if key not in self._layouts:
            everyone = self._job.ranks
            shards: list[Shard] = [shard_of(name, each, everyone) for name, each in tensors.items()]
            # In a group of its own, whose rounds are no boundaries of the epoch.
            self._layouts[key] = self._job.group("elastic/state", everyone).declare(shards)
        values = {name: row_major(local_tensor(each), None) for name, each in tensors.items()}
        _separate(values)
        try:
            self._layouts[key].measure(values, replica_tolerance=tolerance)
        except ReplicaError as error:
            found = what_differs(error)
            _refuse(found.partition('"')[2].partition('"')[0].partition(".")[0], found)


def _separate(values: dict[str, Tensor]) -> None:
    """Copies those that share memory, as tied weights do, which a layout would refuse."""
    end = 0
    for name, each in sorted(values.items(), key=lambda item: item[1].data_ptr()):
        if each.data_ptr() < end:
            values[name] = each.clone()
        end = max(end, each.data_ptr() + each.nbytes)


def _refuse(name: str, detail: str) -> NoReturn:
    raise Refused(
        f"`{name}` is not the same on every rank ({detail}), so a checkpoint or a newcomer would "
        f"get one rank's for all. If each has its own, give steps() {name}=gradcoord.torch."
        f"PerRank({name}). For experts and pipeline stages, make their Stepper before steps()"
    )


def _bytes(tensor: Tensor) -> bytes:
    """Through a bytearray, as NumPy may not be installed."""
    data = bytearray(tensor.nbytes)
    if data:
        torch.frombuffer(data, dtype=tensor.dtype).copy_(tensor.detach().flatten())
    return bytes(data)


def _digest(value: object) -> int:
    return zlib.crc32(ascii(value).encode())


def _digests(path: str, value: object) -> Iterator[tuple[str, int]]:
    """Equal for equal values, which pickles need not be."""
    numpy = sys.modules.get("numpy")
    if numpy is not None and isinstance(value, numpy.generic):
        value = value.item()
    if isinstance(value, set | frozenset):
        value = sorted(map(repr, value))
    if isinstance(value, Tensor):
        yield path, zlib.crc32(_bytes(local_tensor(value).to_dense()))
    elif numpy is not None and isinstance(value, numpy.ndarray) and not value.dtype.hasobject:
        yield path, zlib.crc32(value.tobytes())
    elif isinstance(value, float):
        yield path, _digest(value if value.is_integer() else f"{value:.6g}")
    elif isinstance(value, Mapping | list | tuple | collections.deque):
        for inner, item in leaves(path, value if isinstance(value, Mapping) else list(value)):
            yield from [(path, _digest(item))] if inner == path else _digests(inner, item)
    elif isinstance(value, int | str | bytes | None):
        yield path, _digest(value)
    elif hasattr(value, "__dict__") and not callable(value):
        yield from _digests(path, {k: v for k, v in vars(value).items() if k[:2] != "__"})
    else:
        yield path, zlib.crc32(pickle.dumps(value))
