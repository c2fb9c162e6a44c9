"""What a queued step leaves on its gradients' device."""

import struct

import torch
from torch import Tensor


class Scalars:
    """C++'s StepScalars. Each part is a view, and is right for all later work on the stream."""

    def __init__(self, device: torch.device) -> None:
        self.words = torch.empty(4, dtype=torch.float64, device=device)

    @staticmethod
    def is_queued(device: torch.device) -> bool:
        """Whether the kernels' work on that device runs behind the host."""
        return device.type == "cuda"

    def set(self, norm: float, loss: float, *, ok: bool, has_weight: bool = False) -> None:
        """For a step that was never queued."""
        packed = bytearray(
            struct.pack("ddff?3xf", norm, loss, 1, not ok, ok, not (ok and has_weight))
        )
        self.words.copy_(torch.frombuffer(packed, dtype=torch.float64))

    @property
    def norm(self) -> Tensor:
        return self.words[0]

    @property
    def loss(self) -> Tensor:
        return self.words[1]

    @property
    def divisor(self) -> Tensor:
        return self.words.view(torch.float32)[4]

    @property
    def found_inf(self) -> Tensor:
        return self.words.view(torch.float32)[5]

    @property
    def no_update(self) -> Tensor:
        return self.words.view(torch.float32)[7]

    @property
    def ok(self) -> Tensor:
        return self.words.view(torch.bool)[24]
