"""Where the documents of a packed batch lie."""

import dataclasses
import itertools
import math
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from gradcoord import ArgumentError
from gradcoord._checks import items, whole
from gradcoord.torch.losses._checks import INTEGER, check_tensor


@dataclasses.dataclass(frozen=True, init=False)
class Packing:
    """Documents laid end to end. They may be empty.

    `shape` is that of the batch's tokens: by default one dimension that holds them all, or
    `(rows, row_length)` if no document crosses from one row to the next. The tensors that a packing
    makes are on `device`: by default that of the tensor it was made from, or torch's default.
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
        for document, (first, last) in self._rows().items():
            if first != last:
                raise ArgumentError(
                    f"document {document} crosses from row {first} to row {last} of a batch of "
                    f"shape {list(self.shape)}; split it where the row ends"
                )

    @classmethod
    def from_offsets(
        cls,
        offsets: Iterable[int] | Tensor,
        *,
        shape: Sequence[int] | None = None,
        device: torch.device | str | None = None,
    ) -> "Packing":
        """From cumulative lengths that start at 0, such as `cu_seqlens`."""
        ends = _counts("offsets", offsets)
        if ends[:1] != (0,):
            raise ArgumentError(f"`offsets` starts with {list(ends[:1])}; it must start with 0")
        lengths = [end - start for start, end in itertools.pairwise(ends)]
        for index, length in enumerate(lengths, 1):
            if length < 0:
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
        starts[..., 1:] = position_ids.long().diff() != 1
        offsets = [*starts.reshape(-1).nonzero().view(-1).tolist(), starts.numel()]
        return cls.from_offsets(offsets, shape=starts.shape, device=starts.device)

    def to(self, device: torch.device | str) -> "Packing":
        return Packing(self.lengths, shape=self.shape, device=device)

    def offsets(self) -> Tensor:
        """0 and then each document's end, as the int32 that variable-length attention takes."""
        ends = [0, *itertools.accumulate(self.lengths)]
        return torch.tensor(ends, dtype=torch.int32, device=self.device)

    def document_ids(self) -> Tensor:
        """Each token's document."""
        lengths = torch.tensor(self.lengths, dtype=torch.int64, device=self.device)
        # Given the size, torch need not wait for the device.
        return torch.repeat_interleave(lengths, output_size=sum(self.lengths)).view(self.shape)

    def position_ids(self) -> Tensor:
        """Each token's place in its document, from 0."""
        places = torch.arange(sum(self.lengths), device=self.device).view(self.shape)
        return places - self.offsets()[self.document_ids()]

    def attention_mask(self, *, causal: bool = True) -> Tensor:
        """True where a query may see a key: in its own document and, if `causal`, not ahead of it.

        The shape is `(queries, keys)`, or `(rows, 1, queries, keys)` for a batch with rows.
        """
        mask = self.cross_attention_mask(self)
        return mask.tril() if causal else mask

    def cross_attention_mask(self, source: "Packing") -> Tensor:
        """True where a query of this packing's document `i` meets a key of `source`'s `i`."""
        _check_type("source", source)
        if len(source.lengths) != len(self.lengths) or source.shape[:-1] != self.shape[:-1]:
            raise ArgumentError(
                f"`source` has {len(source.lengths)} documents in shape {list(source.shape)}, and "
                f"this packing {len(self.lengths)} in {list(self.shape)}; they must have the same "
                "documents and rows"
            )
        source_rows = source._rows()
        for document, rows in self._rows().items():
            if source_rows.get(document, rows) != rows:
                raise ArgumentError(
                    f"document {document} is in row {rows[0]}, and its source in row "
                    f"{source_rows[document][0]}; they must share a row"
                )
        keys = source.to(self.device).document_ids()
        mask = self.document_ids().unsqueeze(-1) == keys.unsqueeze(-2)
        return mask if len(self.shape) == 1 else mask.unsqueeze(-3)

    def _rows(self) -> dict[int, tuple[int, int]]:
        """The rows of the first and last token of each document that has any."""
        spans = itertools.pairwise([0, *itertools.accumulate(self.lengths)])
        return {
            document: (start // self.shape[-1], (end - 1) // self.shape[-1])
            for document, (start, end) in enumerate(spans)
            if end > start
        }


def documents_of(packing: Packing | None, shape: torch.Size, device: torch.device) -> Packing:
    """The packing of a batch of tokens. If it has none, each row is a document."""
    if packing is None:
        return Packing([shape[-1]] * math.prod(shape[:-1]), shape=shape, device=device)
    _check_type("packing", packing)
    return Packing(packing.lengths, shape=shape, device=device)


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
    listed = enumerate(items(f"`{name}`", values))
    counts = tuple(whole(f"`{name}[{index}]`", value) for index, value in listed)
    for index, count in enumerate(counts):
        if count < 0:
            raise ArgumentError(f"`{name}[{index}]` is {count}; it must not be negative")
    return counts
