"""The process's own random generators, which are state though the caller does not name them."""

from __future__ import annotations

import pickle
import random
import sys
import zlib
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch

from gradcoord import Job
from gradcoord.torch._elastic import plain
from gradcoord.torch._internals.groups import uses_cuda

_NAMES = ("torch", "cuda", "python", "numpy")


class _Generator(NamedTuple):
    get: Callable[[], Any]
    put: Callable[[Any], object]
    seed: Callable[[int], object]


def _in_use() -> dict[str, _Generator]:
    cpu = torch.default_generator
    found = {
        "torch": _Generator(cpu.get_state, cpu.set_state, cpu.manual_seed),
        "python": _Generator(random.getstate, random.setstate, random.seed),
    }
    if uses_cuda():
        cuda = torch.cuda
        found["cuda"] = _Generator(cuda.get_rng_state, cuda.set_rng_state, cuda.manual_seed)
    if (numpy := sys.modules.get("numpy.random")) is not None:
        found["numpy"] = _Generator(
            lambda: numpy.get_state(legacy=False), numpy.set_state, numpy.seed
        )
    return found


def current() -> dict[str, Any]:
    return {name: each.get() for name, each in _in_use().items()}


def put(states: Mapping[str, Any]) -> None:
    for name, each in _in_use().items():
        if name in states:
            each.put(states[name])


def encode(states: Mapping[str, Any]) -> dict[str, bytes]:
    """Equal states give equal bytes."""
    return {
        name: pickle.dumps(state.tolist() if isinstance(state, torch.Tensor) else state, 5)
        for name, state in states.items()
    }


def restore(job: Job, saved: Mapping[int, Mapping[str, bytes]], world_size: int, step: int) -> None:
    """One round. `saved` has those of the `world_size` former ranks that are still to be had.

    If some are gone, or the size has changed, ranks that the program has seeded alike go on alike.
    Where none of them has a state, they begin a stream that no earlier step has used.
    """
    fresh = encode(current())
    seeds = job.all_gather([zlib.crc32(fresh.get(name, b"")) for name in _NAMES], tag="generators")
    for name, generator in _in_use().items():
        states = {rank: each[name] for rank, each in saved.items() if name in each}
        column = [int(row[_NAMES.index(name)]) for row in seeds]
        if len(states) == world_size == job.world_size:
            donors = [job.rank]
        elif len(states) > 1 and len(set(states.values())) == 1:
            donors = list(states)
        else:
            donors = [
                r for r, seed in enumerate(column) if seed == column[job.rank] and r in states
            ]
            if len(set(column)) == 1:  # Then any will do, and the last may be all that is left.
                donors += list(states)
        if donors:
            state = plain.loads(states[donors[0]])
            is_torchs = name in ("torch", "cuda")
            generator.put(
                torch.tensor(state, dtype=torch.uint8, device="cpu") if is_torchs else state
            )
        elif step > 0:
            generator.seed(zlib.crc32(b"%d" % step, column[job.rank]))
