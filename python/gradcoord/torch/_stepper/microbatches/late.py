"""The numbers of a window that its step reads on the device, so that the host need not wait."""

from __future__ import annotations

import torch
from torch import Tensor

from gradcoord import _native
from gradcoord.torch._stepper.microbatches.reading import Reading


class LateLoss:
    """Each call returns False, and takes nothing, unless the number is on the step's device."""

    def __init__(self, device: torch.device) -> None:
        self.native = _native.QueuedLoss()
        self._device = device
        self._tensors: list[Tensor] = []  # Whose addresses `native` has.

    def take_reading(self, microbatch: int, reading: Reading) -> bool:
        if reading.words is None or reading.words.device != self._device:
            return False
        if not reading.check_early():
            return False
        self._tensors.append(reading.words)
        self.native.add_microbatch(microbatch, *reading.known(), reading.addresses(), reading.term)
        return True

    def take_activations(self, microbatch: int, stage: int, largest: Tensor) -> bool:
        if address := self._address(largest):
            self.native.add_activations(address, microbatch, stage)
        return address != 0

    def take_condition(self, value: Tensor, expected: float, problem: str) -> bool:
        """The step fails unless the value is `expected`. It takes the place of "{}"."""
        if address := self._address(value):
            self.native.add_condition(address, expected, problem)
        return address != 0

    def _address(self, value: Tensor) -> int:
        if type(value) is not Tensor or value.device != self._device or value.is_complex():
            return 0
        self._tensors.append(value.detach().to(torch.float64, copy=True))
        return self._tensors[-1].data_ptr()
