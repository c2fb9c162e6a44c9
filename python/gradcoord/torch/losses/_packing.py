"""Where the documents of a packed batch lie."""

import bisect
import dataclasses
import itertools
import math
import operator
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor
from torch.nn import functional

from gradcoord import ArgumentError
from gradcoord._checks import wholes_of
from gradcoord.torch.losses._checks import INTEGER, check_tensor


@dataclasses.dataclass(frozen=True, init=False)
class Packing:
    """Documents laid end to end. They may be empty.

    `shape` is that of the batch's tokens: by default one dimension that holds them all, or
    `(rows, row_length)` if no document crosses from one row to the next. The tensors that a packing
    makes are on `device`: by default that of the tensor it was made from, or torch's default.

    For one weight a document, pass `sample_weights=weights[packing.document_ids()]` to an
    objective.
    """

    lengths: tuple[int, ...]
    shape: tuple[int, ...]
    device: torch.device

    def __init__(
        self,
        lengths: Iterable[int] | Tensor,
        *,
        shape: Sequence[int] | None = None,
        device: torch.device | str | None = None,
    ) -> None:
        object.__setattr__(self, "device", _device_of(lengths, device))
        object.__setattr__(self, "lengths", _counts("lengths", lengths))
        total = sum(self.lengths)
        object.__setattr__(self, "shape", (total,) if shape is None else _counts("shape", shape))
        if not self.shape or math.prod(self.shape) != total:
            raise ArgumentError(
                f"the documents' lengths total {total}, and the batch has shape {list(self.shape)}"
            )
        if total == 0 or self.shape[-1] == total:
            return
        row_ends = set(range(self.shape[-1], total, self.shape[-1]))
        row_ends.difference_update(itertools.accumulate(self.lengths))
        if row_ends:
            ends = [0, *itertools.accumulate(self.lengths)]
            document = bisect.bisect(ends, min(row_ends)) - 1
            first, last = (at // self.shape[-1] for at in (ends[document], ends[document + 1] - 1))
            raise ArgumentError(
                f"document {document} crosses from row {first} to row {last} of a batch of "
                f"shape {list(self.shape)}; split it where the row ends"
            )

    @classmethod
    def _unchecked(
        cls, lengths: Iterable[int], shape: Sequence[int], device: torch.device
    ) -> "Packing":
        packing = object.__new__(cls)
        for name, value in (
            ("lengths", tuple(lengths)),
            ("shape", tuple(shape)),
            ("device", device),
        ):
            object.__setattr__(packing, name, value)
        return packing

    @classmethod
    def from_offsets(
        cls,
        offsets: Iterable[int] | Tensor,
        *,
        shape: Sequence[int] | None = None,
        device: torch.device | str | None = None,
    ) -> "Packing":
        """From cumulative lengths that start at 0, such as `cu_seqlens`."""
        if isinstance(offsets, Tensor) and (sound := _sound(offsets, shape)) is not None:
            return cls._unchecked(*sound, _device_of(offsets, device))
        ends = _counts("offsets", offsets)
        if ends[:1] != (0,):
            raise ArgumentError(f"`offsets` starts with {list(ends[:1])}; it must start with 0")
        lengths = tuple(map(operator.sub, ends[1:], ends))
        if min(lengths, default=0) < 0:
            index = next(index for index, length in enumerate(lengths, 1) if length < 0)
            raise ArgumentError(
                f"`offsets[{index}]` is {ends[index]}, after {ends[index - 1]}; "
                "offsets must not decrease"
            )
        return cls(lengths, shape=shape, device=_device_of(offsets, device))

    @classmethod
    def from_position_ids(cls, position_ids: Tensor) -> "Packing":
        """A document starts with each row, and wherever an id is not one more than the last."""
        if check_tensor("position_ids", position_ids, INTEGER).ndim == 0:
            raise ArgumentError("`position_ids` is a scalar; it must hold an id for each token")
        starts = torch.ones_like(position_ids, dtype=torch.bool)
        starts[..., 1:] = position_ids.long().diff().sub_(1)  # Faster than a comparison.
        offsets = functional.pad(starts.reshape(-1), (0, 1), value=True).nonzero().view(-1)
        return cls._unchecked(offsets.diff().tolist(), starts.shape, starts.device)

    def to(self, device: torch.device | str) -> "Packing":
        """The same packing, which makes its tensors on `device`."""
        return Packing._unchecked(self.lengths, self.shape, torch.device(device))

    def offsets(self) -> Tensor:
        """0 and then each document's end, as the int32 that variable-length attention takes."""
        if (total := math.prod(self.shape)) >= 2**31:
            raise ArgumentError(f"the batch has {total} tokens, too many for int32 offsets")
        return functional.pad(self._lengths().cumsum(0, dtype=torch.int32), (1, 0))

    def document_ids(self) -> Tensor:
        """Each token's document."""
        # Given the size, torch need not wait for the device.
        ids = torch.repeat_interleave(self._lengths(), output_size=math.prod(self.shape))
        return ids.view(self.shape)

    def position_ids(self) -> Tensor:
        """Each token's place in its document, from 0."""
        lengths, total = self._lengths(), math.prod(self.shape)
        starts = (lengths.cumsum(0) - lengths).repeat_interleave(lengths, output_size=total)
        return torch.arange(total, device=self.device).sub_(starts).view(self.shape)

    def attention_mask(self, *, causal: bool = True) -> Tensor:
        """True where a query may see a key: in its own document and, if `causal`, not ahead of it.

        The shape is `(queries, keys)`, or `(rows, 1, queries, keys)` for a batch with rows.
        """
        ids = self.document_ids()
        mask = _meeting(ids, ids)
        return mask.tril_() if causal else mask

    def cross_attention_mask(self, source: "Packing") -> Tensor:
        """True where a query of this packing's document `i` meets a key of `source`'s `i`."""
        _check_type("source", source)
        if len(source.lengths) != len(self.lengths) or source.shape[:-1] != self.shape[:-1]:
            raise ArgumentError(
                f"`source` has {len(source.lengths)} documents in shape {list(source.shape)}, and "
                f"this packing {len(self.lengths)} in {list(self.shape)}; they must have the same "
                "documents and rows"
            )
        rows, source_rows = self._rows(), source._rows()
        if len(apart := ((rows != source_rows) & (rows >= 0) & (source_rows >= 0)).nonzero()):
            document = int(apart[0])
            raise ArgumentError(
                f"document {document} is in row {rows[document]}, and its source in row "
                f"{source_rows[document]}; they must share a row"
            )
        return _meeting(self.document_ids(), source.to(self.device).document_ids())

    def _lengths(self) -> Tensor:
        return torch.tensor(self.lengths, dtype=torch.int64, device=self.device)

    def _rows(self) -> Tensor:
        """On the CPU, each document's row, or -1 if it is empty."""
        lengths = self.to("cpu")._lengths()
        return torch.where(lengths > 0, (lengths.cumsum(0) - 1) // max(self.shape[-1], 1), -1)


def documents_of(packing: Packing | None, shape: torch.Size, device: torch.device) -> Packing:
    """The packing of a batch of tokens. If it has none, each row is a document."""
    if packing is None:
        return Packing._unchecked([shape[-1]] * math.prod(shape[:-1]), shape, device)
    _check_type("packing", packing)
    if packing.shape == shape:
        return packing.to(device)
    return Packing(packing.lengths, shape=shape, device=device)


def _sound(offsets: Tensor, shape: Sequence[int] | None) -> tuple[list[int], Sequence[int]] | None:
    """The lengths and the shape, if torch shows at once that nothing is wrong with them."""
    if offsets.ndim != 1 or len(offsets) < 2 or offsets.dtype not in (torch.int32, torch.int64):
        return None
    ends = offsets.to("cpu", torch.int64).contiguous()
    lengths, total = ends.diff(), int(ends[-1])
    shape = (total,) if shape is None else _counts("shape", shape)
    if ends[0] != 0 or lengths.min() < 0 or not shape or not 0 < total == math.prod(shape):
        return None
    # Each row must end with a document. The quotient is whole only then, and quicker than `%`.
    ends_row = ends[1:].double().div_(shape[-1]).frac_().bool().logical_not_()
    is_sound = total < 2**52 and (ends_row & lengths.bool()).count_nonzero() == total // shape[-1]
    return (lengths.tolist(), shape) if is_sound else None


def _meeting(queries: Tensor, keys: Tensor) -> Tensor:
    mask = queries.unsqueeze(-1) == keys.unsqueeze(-2)
    return mask if queries.ndim == 1 else mask.unsqueeze(-3)


def _check_type(name: str, value: object) -> None:
    if not isinstance(value, Packing):
        raise ArgumentError(
            f"`{name}` is a {type(value).__name__}; make one with `Packing(lengths)`, "
            "`Packing.from_offsets` or `Packing.from_position_ids`"
        )


def _device_of(source: object, device: torch.device | str | None) -> torch.device:
    if device is not None:
        return torch.device(device)
    return source.device if isinstance(source, Tensor) else torch.get_default_device()


def _counts(name: str, values: Iterable[int] | Tensor) -> tuple[int, ...]:
    counts = tuple(wholes_of(name, values, quote="`"))
    if min(counts, default=0) < 0:
        index = next(index for index, count in enumerate(counts) if count < 0)
        raise ArgumentError(f"`{name}[{index}]` is {counts[index]}; it must not be negative")
    return counts
