"""What a Stepper reports besides its steps: its phases and collectives, and where a NaN began."""

from __future__ import annotations

import math
import weakref
import zlib

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from gradcoord import Layout, _native
from gradcoord._native import Phase
from gradcoord.torch._internals.pipelines import Schedule
from gradcoord.torch._internals.tensors import local_tensor
from gradcoord.torch._ranks import reporting
from gradcoord.torch._stepper.microbatches.late import LateLoss


class Progress:
    """A Window has one, and tells it of each microbatch."""

    def __init__(self, layout: Layout, roots: list[nn.Module]) -> None:
        job = layout.group.job
        self._reporter, self._lookout = job._reporter, reporting.attach(job)
        self._origin = layout._native.origin_search()
        inner = [each.module for each in roots if isinstance(each, DistributedDataParallel)]
        self._modules = [weakref.ref(each) for each in (*roots, *inner)]
        self.microbatch = 0  # In the window.
        self._first = 0  # That of a schedule's first.
        self._stages = 0
        # Of stages' outputs, on their devices: the microbatch, the stage and the largest magnitude.
        self._outputs: list[tuple[int, int, Tensor]] = []
        devices = (parameter.device for root in roots for parameter in root.parameters())
        card = next((each for each in devices if each.type == "cuda"), None)
        if card is not None and job.world_size > 1:
            reporting.time_on(card)
        self._reporter.set_role(0)
        self._group, self._failures = layout.group, layout.group._failures
        self._epoch = job.epoch
        self._order = _native.CollectiveOrder(layout.group._native)

    def before_collective(self, name: str, is_syncing: bool) -> None:
        """Fails on every rank if they are about to enter different ones."""
        if self._failures != self._group._failures:
            self.forget_order()
        if self._order.try_enter(name, is_syncing):
            return
        job = self._group.job  # The model may outlive it, or the epoch.
        if not job.closed and job.epoch == self._epoch:
            self._group._round(self._order.enter, name, is_syncing)

    def forget_order(self) -> None:
        self._failures = self._group._failures
        self._order.forget()

    def follow_pipeline(self, schedule: Schedule) -> None:
        self._stages = schedule.stages
        self._reporter.set_role(zlib.crc32(repr(sorted(schedule.modules)).encode()))
        schedule.follow_stages(self._before_chunk, self._after_forward)

    def enter_schedule(self, microbatches: int) -> None:
        self._first = microbatches
        reporting.phase(Phase.forward)

    def enter_backward(self, microbatch: int) -> None:
        self.microbatch = microbatch
        self._origin.enter(microbatch, 0, 0)
        reporting.phase(Phase.backward)

    def leave_backward(self) -> None:
        reporting.phase(Phase.other)

    def note_loss(self, microbatch: int, loss_sum: float) -> None:
        if not math.isfinite(loss_sum):
            self._origin.note_loss(microbatch)

    def settle(self, late: LateLoss | None) -> None:
        """Reads what was left on a device, or leaves it to `late`."""
        if late is not None:
            self._outputs = [each for each in self._outputs if not late.take_activations(*each)]
        if self._outputs:
            home = self._outputs[0][2].device
            largest = torch.stack([each.to(home, torch.float32) for *_, each in self._outputs])
            for (microbatch, stage, _), value in zip(self._outputs, largest.tolist(), strict=True):
                if not math.isfinite(value):
                    self._origin.note_activations(microbatch, stage)

    def end_step(self) -> None:
        """Before its round."""
        reporting.end_step(self._reporter)

    def after_step(self) -> None:
        reporting.phase(Phase.other)
        self._order.end_step()
        self._lookout.note_step(self._modules)

    def close(self) -> None:
        self._outputs.clear()

    def _before_chunk(self, is_forward: bool, chunk: int, stage: int) -> None:
        self.microbatch = self._first + chunk
        self._origin.enter(self.microbatch, stage, self._stages)
        if is_forward:
            reporting.before_forward()
        elif torch.is_grad_enabled():
            reporting.phase(Phase.backward)

    def _after_forward(self, chunk: int, stage: int, output: object) -> None:
        # A mask may be infinite on purpose, and has no gradient.
        for each in output if isinstance(output, tuple | list) else (output,):
            is_activation = isinstance(each, Tensor) and each.requires_grad
            if is_activation and (values := local_tensor(each).detach()).numel() > 0:
                largest = torch.linalg.vector_norm(values, math.inf)
                self._outputs.append((self._first + chunk, stage, largest))
