"""One rank's window as a file, in the container that docs/saved-state.md describes.

The first section is JSON and the second the loss totals. Each later one is a gradient's elements.
"""

from __future__ import annotations

import dataclasses
import json
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from gradcoord import ArgumentError, LossTotals, _checks, _native
from gradcoord.torch._internals.tensors import local_tensor
from gradcoord.torch._stepper.held import Held, wide_dtype
from gradcoord.torch._stepper.window import Window

_KIND = "torch-window"
_VERSION = 1
_COUNTS = ("updates", "microbatches", "clips", "finite")


@dataclasses.dataclass
class Saved:
    moment: int  # The same on the ranks that saved together.
    window: Window | None
    statistics: _native.Tally
    held: Held


def save(path: Path, saved: Saved, owner: dict[str, Any], names: Mapping[Tensor, str]) -> None:
    """`owner` describes the Stepper, and must be the same when the file is loaded."""
    window = saved.window
    header = {
        "owner": owner,
        "moment": saved.moment,
        "window": window and {"scale": window.scale, "microbatches": window.microbatches},
        "statistics": _encode_tally(saved.statistics),
        "gradients": [
            [names[parameter], str(total.dtype), total.sparse_dim() if total.is_sparse else 0]
            for parameter, total in saved.held.items()
        ],
    }
    totals = (window.totals if window else LossTotals()).to_bytes()
    sections: list[object] = [json.dumps(header).encode(), totals]
    sections += map(_on_host, saved.held.values())
    _native.write_saved(_checks.path(path), _KIND, _VERSION, sections)


def load(path: Path, owner: dict[str, Any], names: Mapping[Tensor, str]) -> Saved:
    """Reads and checks the whole file, and changes nothing."""
    sections = _native.read_saved(_checks.path(path), _KIND, _VERSION)
    try:
        return _decode(sections, owner, {name: p for p, name in names.items()})
    except ArgumentError as error:
        problem = str(error)
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        problem = f"it is malformed: {type(error).__name__}: {error}"
    raise ArgumentError(f'cannot load "{path}": {problem}')


def _decode(
    sections: list[memoryview], owner: dict[str, Any], parameters: Mapping[str, Tensor]
) -> Saved:
    header = json.loads(bytes(sections[0]))
    theirs = header["owner"]
    for key in [*owner, *theirs]:
        if theirs.get(key) != owner.get(key):
            was, now = (each.get(key, "absent") for each in (theirs, owner))
            raise ArgumentError(f"{key} is {was} in the file, but {now} here")
    window = None
    if header["window"] is not None:
        scale = _number("the loss scale", header["window"]["scale"], float)
        microbatches = _number("microbatches", header["window"]["microbatches"], int)
        window = Window(scale, microbatches, LossTotals.from_bytes(bytes(sections[1])))
    statistics = _decode_tally(header["statistics"])
    held = Held()
    for (name, dtype, sparse_dim), data in zip(header["gradients"], sections[2:], strict=True):
        parameter = parameters[name]
        local, wide = local_tensor(parameter), wide_dtype(parameter)
        if dtype != str(wide) or len(data) != local.numel() * wide.itemsize:
            raise ArgumentError(
                f'the gradient of "{name}" is {len(data)} bytes of {dtype} in the file, but has '
                f"{local.numel()} elements of {wide} here"
            )
        if sparse_dim not in range(local.dim() + 1):
            raise ValueError(f"{name} has {sparse_dim!r} sparse dimensions")
        total = torch.empty_like(local, dtype=wide)
        if data:
            total.copy_(torch.frombuffer(bytearray(data), dtype=wide).view(local.shape))
        held[parameter] = total.to_sparse(sparse_dim) if sparse_dim else total
    return Saved(_number("the moment", header["moment"], int), window, statistics, held)


def _encode_tally(tally: _native.Tally) -> dict[str, object]:
    *_, mean_norm, max_norm = tally.stats()
    norms = {"mean_norm": mean_norm, "max_norm": max_norm, "norm_sum": tally.norm_sum().hex()}
    return {name: getattr(tally, name) for name in _COUNTS} | norms


def _decode_tally(fields: dict[str, Any]) -> _native.Tally:
    tally = _native.Tally()
    for name in _COUNTS:
        setattr(tally, name, _number(name, fields[name], int))
    tally.max_norm = _number("max_norm", fields["max_norm"], float)
    mean_norm = _number("mean_norm", fields["mean_norm"], float)
    if not tally.restore_norms(mean_norm, bytes.fromhex(fields.get("norm_sum", ""))):
        raise ValueError("its statistics contradict each other")
    return tally


def _number(name: str, value: object, kind: type) -> Any:  # noqa: ANN401
    limit = 2**63 if kind is int else math.inf
    if not (isinstance(value, int | float) and type(value) is kind and 0 <= value < limit):
        raise ValueError(f"{name} is {value!r}")
    return value


def _on_host(total: Tensor) -> Tensor:
    return total.detach().to_dense().cpu().contiguous().resolve_neg()
