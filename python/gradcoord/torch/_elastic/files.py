"""The files of a checkpoint: torch.distributed.checkpoint's, and an index of plain data."""

from __future__ import annotations

import contextlib
import io
import math
import os
import pickle
import textwrap
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.distributed.checkpoint import metadata as dcp

from gradcoord import ArgumentError, Job, _native
from gradcoord._errors import describe
from gradcoord.torch._elastic import plain
from gradcoord.torch._elastic.refusals import refuse_together
from gradcoord.torch._elastic.restoring import Key
from gradcoord.torch._elastic.snapshot import Part, Piece, is_complete, skeleton_of
from gradcoord.torch._internals.saving import storage_info

_INDEX, _METADATA = "state.pickle", ".metadata"
_VERSION = 2
SEALED_PARTS = "part-*.sum"
Place = tuple[str, int, int]  # A file, an offset and a length.


def write_part(
    draft: Path, part: Part, blocks: Sequence[Tensor], go_on: Callable[[], object]
) -> None:
    """`go_on` is called between blocks, and may raise."""
    draft.mkdir(exist_ok=True)
    data, places = draft / f"__{part.rank}_0.distcp", []
    try:
        with data.open("wb") as file:
            for block in blocks:
                go_on()
                start = file.tell()
                torch.save(block, file)
                places.append((data.name, start, file.tell() - start))
    except Exception as error:
        data.unlink(missing_ok=True)
        # torch wraps the reason in an error of its own.
        raise (error.__context__ if isinstance(error.__context__, OSError) else error) from None
    _native.seal_file(os.fsencode(data))
    largest = list(zip(part.pieces, map(_largest, blocks), strict=True))
    is_finite = all(math.isfinite(value) for piece, value in largest if piece.is_parameter)
    health = is_finite, any(math.isnan(value) for _, value in largest)  # Masks hold infinities.
    fields = part._replace(pieces=[])[:-1], list(map(tuple, part.pieces)), places, *health
    _write(draft / f"part-{part.rank}", fields)


def write_index(draft: Path, ranks: Sequence[int], world_size: int) -> tuple[bool, bool]:
    """Joins the parts. Returns whether all parameters are finite, and whether anything is NaN."""
    paths = [draft / f"part-{rank}" for rank in ranks]
    parts = [plain.loads(_verified(path)) for path in paths]
    index = {"version": _VERSION, "world_size": world_size, "parts": [each[:3] for each in parts]}
    held, places = _parts_of(index)
    if not is_complete(held.values(), world_size):
        raise ArgumentError("the ranks' parts do not make a whole state")
    _write(draft / _INDEX, index)
    _write(draft / _METADATA, _metadata(held, places))
    for path in paths:
        path.unlink()
        path.with_suffix(".sum").unlink()
    return all(each[3] for each in parts), any(each[4] for each in parts)


class Checkpoint:
    """A published one, as a source of state. Every rank makes one, and checks some of its files."""

    keeps_blocks = False

    def __init__(self, job: Job, path: Path, step: int) -> None:
        self._job, self._path, self.step = job, path, step
        self._problem: str | None = None
        with self._noting_failure():
            is_sealed = any(path.glob("*.sum"))
            index = plain.loads(
                _verified(path / _INDEX) if is_sealed else (path / _INDEX).read_bytes()
            )
            if index["version"] == 1:
                self.world_size, (self.parts, self._places) = 0, _version_1(path, index)
            elif index["version"] == _VERSION:
                self.world_size, (self.parts, self._places) = index["world_size"], _parts_of(index)
                names = sorted({_INDEX, _METADATA, *(place[0] for place in self._places.values())})
                for name in names[job.rank :: job.world_size]:
                    _native.verify_file(os.fsencode(path / Path(name).name))
            else:
                raise ValueError(f"its version is {index['version']}, and not {_VERSION}")
            for part in self.parts.values() if job.rank == 0 else ():
                for skeleton in part.skeletons.values():
                    plain.loads(skeleton, str)
        refuse_together(job, "verified", self._problem)

    def unpickle(self, skeleton: bytes, tensor: Callable[[str], object]) -> Any:  # noqa: ANN401
        return plain.loads(skeleton, tensor)

    def read(self, keys: Collection[Key]) -> Iterator[tuple[Key, Tensor]]:
        with self._noting_failure():
            for key in sorted(keys, key=self._places.__getitem__):
                name, offset, length = self._places[key]
                with (self._path / Path(name).name).open("rb") as file:
                    stretch: Any = _Stretch(file, offset, length)
                    block = torch.load(stretch, map_location="cpu", weights_only=True, mmap=False)
                yield key, block
        refuse_together(self._job, "read", self._problem)

    @contextlib.contextmanager
    def _noting_failure(self) -> Iterator[None]:
        try:
            yield
        except plain.NotPlain as error:
            self._problem = f'cannot read "{self._path}": {error}'
        except Exception as error:
            cause = textwrap.shorten(describe(error), 400)
            self._problem = (
                f'cannot read "{self._path}" ({cause}). Remove it to go on from an earlier one'
            )


class _Stretch(io.RawIOBase):
    """A part of a file as a file, from which torch reads straight into a tensor's memory."""

    def __init__(self, file: io.BufferedReader, start: int, length: int) -> None:
        self._file, self._start, self._length, self._position = file, start, length, 0

    def tell(self) -> int:
        return self._position

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._length)[whence]
        return self._position

    def readinto(self, buffer: Any) -> int:  # noqa: ANN401
        self._file.seek(self._start + self._position)
        count = self._file.readinto(memoryview(buffer)[: max(self._length - self._position, 0)])
        self._position += count
        return count


def check_loadable(part: Part) -> None:
    """Before a run depends on checkpoints that could not be read."""
    for name, skeleton in part.skeletons.items():
        try:
            plain.loads(skeleton, str)
        except plain.NotPlain as error:
            raise ArgumentError(f"`{name}` could not be read from a checkpoint: {error}") from None


def _largest(block: Tensor) -> float:
    values = torch.view_as_real(block) if block.is_complex() else block
    if not values.is_floating_point() or values.itemsize == 1 or values.numel() == 0:
        return 0.0
    return torch.stack(torch.aminmax(values)).abs().max().item()


def _write(path: Path, value: object) -> None:
    path.write_bytes(pickle.dumps(value))
    _native.seal_file(os.fsencode(path))


def _verified(path: Path) -> bytes:
    _native.verify_file(os.fsencode(path))
    return path.read_bytes()


def _parts_of(index: Mapping[str, Any]) -> tuple[dict[int, Part], dict[Key, Place]]:
    parts, places = dict[int, Part](), dict[Key, Place]()
    for (rank, skeletons, own, generators), pieces, where in index["parts"]:
        parts[rank] = Part(rank, skeletons, own, generators, [Piece(*each) for each in pieces])
        places |= {(rank, number): place for number, place in enumerate(where)}
    return parts, places


def _metadata(parts: Mapping[int, Part], places: Mapping[Key, Place]) -> dcp.Metadata:
    """For `dcp.load`. gradcoord reads the index instead."""
    tensors: dict[str, Any] = {}
    storage = {}
    for (rank, number), place in places.items():
        piece = parts[rank].pieces[number]
        is_general = piece.kind == "common" or (piece.kind == "local" and rank == min(parts))
        name = piece.name if is_general else f"rank{rank}.{piece.name}"
        whole = dcp.TensorStorageMetadata(
            dcp.TensorProperties(piece.dtype), torch.Size(piece.shape), []
        )
        offsets = torch.Size(piece.offsets)
        chunk = dcp.ChunkStorageMetadata(offsets, torch.Size(piece.sizes))
        tensors.setdefault(name, whole).chunks.append(chunk)
        if piece.nbytes or dcp.MetadataIndex(name, offsets) not in storage:
            storage[dcp.MetadataIndex(name, offsets)] = storage_info(*place)
    return dcp.Metadata(tensors, storage_data=storage, version="1.0.0")


def _version_1(path: Path, index: Mapping[str, Any]) -> tuple[dict[int, Part], dict[Key, Place]]:
    """It has one skeleton for all objects and ranks, and only torch's metadata has the places."""
    entries = {entry[0]: entry for entry in index["entries"]}
    stand_ins = {name: object() for name in entries}
    names = {id(each): name for name, each in stand_ins.items()}
    states = plain.loads(index["skeleton"], stand_ins.__getitem__)
    metadata = plain.load_records((path / _METADATA).read_bytes()).fields
    stored = {
        (chunk.fields["fqn"], tuple(chunk.fields["offset"])): place.fields
        for chunk, place in metadata["storage_data"].items()
    }
    pieces, places = list[Piece](), dict[Key, Place]()
    for name, shape, dtype, placements in entries.values():
        for chunk in metadata["state_dict_metadata"][name].fields["chunks"]:
            offsets, sizes = tuple(chunk.fields["offsets"]), tuple(chunk.fields["sizes"])
            place = stored[name, offsets]
            places[0, len(pieces)] = place["relative_path"], place["offset"], place["length"]
            pieces.append(Piece(name, "common", shape, dtype, offsets, sizes, placements))
    skeletons = {name: skeleton_of(state, names) for name, state in states.items()}
    return {0: Part(0, skeletons, [], {}, pieces)}, places
