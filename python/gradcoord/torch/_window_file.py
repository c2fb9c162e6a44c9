"""One rank's window as a file, in the container that docs/saved-state.md describes.

The first section is JSON and the second the loss totals. Each later one is a gradient's elements.
"""

from __future__ import annotations

import ctypes
import dataclasses
import json
import math
import os
import struct
import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from gradcoord import ArgumentError, LossTotals
from gradcoord.torch._held import Held, wide_dtype
from gradcoord.torch._placements import local_tensor
from gradcoord.torch._window import Statistics, Window

_MAGIC = b"\x89GCD\r\n\x1a\n"
_KIND = b"torch-window"
_VERSION = 1
_HEADER = struct.Struct("<8s16sIIQ")


@dataclasses.dataclass
class Saved:
    moment: int  # The same on the ranks that saved together.
    window: Window | None
    statistics: Statistics
    held: Held


def save(path: Path, saved: Saved, owner: dict[str, Any], names: Mapping[Tensor, str]) -> None:
    """`owner` describes the Stepper, and must be the same when the file is loaded."""
    window = saved.window
    header = {
        "owner": owner,
        "moment": saved.moment,
        "window": window and {"scale": window.scale, "microbatches": window.microbatches},
        "statistics": dataclasses.asdict(saved.statistics),
        "gradients": [
            [names[parameter], str(total.dtype), total.sparse_dim() if total.is_sparse else 0]
            for parameter, total in saved.held.items()
        ],
    }
    totals = (window.totals if window else LossTotals()).to_bytes()
    try:
        _write(path, [json.dumps(header).encode(), totals, *saved.held.values()])
    except OSError as error:
        raise ArgumentError(f'cannot save "{path}": {error.strerror}') from error


def load(path: Path, owner: dict[str, Any], names: Mapping[Tensor, str]) -> Saved:
    """Reads and checks the whole file, and changes nothing."""
    try:
        return _decode(_read(path), owner, {name: p for p, name in names.items()})
    except OSError as error:
        problem = str(error.strerror)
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
    statistics = Statistics()
    for key, default in dataclasses.asdict(statistics).items():
        setattr(statistics, key, _number(key, header["statistics"][key], type(default)))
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


def _number(name: str, value: object, kind: type) -> Any:  # noqa: ANN401
    limit = 2**63 if kind is int else math.inf
    if not (isinstance(value, int | float) and type(value) is kind and 0 <= value < limit):
        raise ValueError(f"{name} is {value!r}")
    return value


def _write(path: Path, sections: Sequence[bytes | Tensor]) -> None:
    lengths = [len(s) if isinstance(s, bytes) else s.numel() * s.element_size() for s in sections]
    table = struct.pack(f"<{len(lengths)}Q", *lengths)
    length = _HEADER.size + len(table) + sum(lengths) + 4
    temporary = path.with_name(path.name + ".tmp")
    checksum = 0
    with temporary.open("wb") as file:
        for part in (_HEADER.pack(_MAGIC, _KIND, _VERSION, len(lengths), length), table, *sections):
            data = part if isinstance(part, bytes) else _bytes_of(part)
            checksum = zlib.crc32(data, checksum)
            file.write(data)
        file.write(struct.pack("<I", checksum))
        file.flush()
        os.fsync(file.fileno())
    temporary.replace(path)
    folder = os.open(path.parent, os.O_RDONLY)
    try:
        os.fsync(folder)
    finally:
        os.close(folder)


def _bytes_of(tensor: Tensor) -> bytes:
    host = tensor.to_dense().cpu().contiguous()
    return (
        bytes((ctypes.c_char * host.nbytes).from_address(host.data_ptr())) if host.numel() else b""
    )


def _read(path: Path) -> list[memoryview]:
    data = memoryview(path.read_bytes())
    if not _MAGIC.startswith(data[: len(_MAGIC)]):
        raise ArgumentError("it is not a file of gradcoord's")
    if len(data) < _HEADER.size + 4:
        raise ArgumentError(f"it is truncated: it has {len(data)} bytes")
    _, kind, version, count, length = _HEADER.unpack_from(data)
    if len(data) != length:
        fault = "truncated" if len(data) < length else "corrupt"
        raise ArgumentError(
            f"it is {fault}: it has {len(data)} bytes, and its header says {length}"
        )
    if zlib.crc32(data[:-4]) != int.from_bytes(data[-4:], "little"):
        raise ArgumentError("it is corrupt: its checksum does not match")
    if (kind := kind.rstrip(b"\0")) != _KIND:
        raise ArgumentError(f'it is of the kind "{kind.decode()}", not "{_KIND.decode()}"')
    if not 1 <= version <= _VERSION:
        raise ArgumentError(f"it has the version {version}, and this build reads up to {_VERSION}")
    offset = _HEADER.size + 8 * count
    lengths = struct.unpack_from(f"<{count}Q", data, _HEADER.size) if offset < length else ()
    if offset + sum(lengths) + 4 != length:
        raise ValueError("its sections do not fill it")
    sections = []
    for size in lengths:
        sections.append(data[offset : offset + size])
        offset += size
    return sections
