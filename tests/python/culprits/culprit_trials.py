"""Seeded jobs of real processes, in which one rank has one fault, or none has any."""

import ctypes
import dataclasses
import json
import os
import random
import signal
import time

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.pipelining import PipelineStage, ScheduleGPipe

import gradcoord.torch

ENGINES = ("ddp", "fsdp2", "pipeline", "reference")
FAULTS = ("hang", "slow", "nan", "crash")
PHASES = ("data", "forward", "backward", "optimizer")
MICROBATCHES = 2
WORK_S = 0.04  # Of a step, where one rank is to be slower.
NAMED_WITHIN = 50


@dataclasses.dataclass
class Trial:
    seed: int
    engine: str
    fault: str | None
    world_size: int
    rank: int
    phase: str
    step: int  # From 1.
    microbatch: int
    is_harsh: bool  # A hang holds the GIL, and a crash is a kill.

    @classmethod
    def of(cls, seed, *, healthy=False):
        """Any 16 seeds in a row have each fault on each engine."""
        draw = random.Random(seed)
        engine, fault = ENGINES[seed % 4], None if healthy else FAULTS[seed // 4 % 4]
        world_size = draw.randint(2, 4)
        # A stage has no equal, so it is compared with its own first steps.
        first = 14 if (engine, fault) == ("pipeline", "slow") else 2
        step = first + draw.randrange(4)
        place = draw.randrange(world_size), draw.choice(PHASES), step, draw.randrange(MICROBATCHES)
        trial = cls(seed, engine, fault, world_size, *place, draw.random() < 0.3)
        # A NaN in a shard reaches all ranks with the next gather, and only a first stage has data.
        if fault == "nan" and trial.phase == "optimizer" and engine == "fsdp2":
            trial.phase = "backward"
        if fault == "nan" and trial.phase == "data" and engine == "pipeline":
            trial.phase = "forward"
        return trial

    @property
    def steps(self):
        if self.fault not in ("slow", None):
            return self.step + 2
        # The reference worker's shares are very uneven, and often empty.
        return self.step + NAMED_WITHIN * (4 if self.engine == "reference" else 1) - 1


class Fault:
    """Called at a point in each phase. It returns what to multiply by there."""

    def __init__(self, trial, rank):
        self.trial, self.is_mine = trial, rank == trial.rank
        self.step = 0
        self.calls = dict.fromkeys(PHASES, 0)  # In this step.
        self.cpu = self.last_cpu = time.thread_time()

    def begin_step(self):
        self.step += 1
        self.calls = dict.fromkeys(PHASES, 0)
        self.cpu, self.last_cpu = time.thread_time() - self.last_cpu, time.thread_time()

    def __call__(self, phase):
        trial, call = self.trial, self.calls[phase]
        self.calls[phase] += 1
        is_here = self.is_mine and phase == trial.phase
        if trial.fault == "slow" and call == 0:
            is_slow = is_here and self.step >= trial.step
            time.sleep(WORK_S / len(PHASES) + is_slow * 0.2 * (WORK_S + self.cpu))
        is_last = phase == "optimizer" or (phase, trial.engine) == ("data", "pipeline")
        if not (
            is_here and self.step == trial.step and call == (0 if is_last else trial.microbatch)
        ):
            return 1.0
        if trial.fault == "hang":
            (ctypes.PyDLL if trial.is_harsh else ctypes.CDLL)(None).pause()
        if trial.fault == "crash" and trial.is_harsh:
            os.kill(os.getpid(), signal.SIGKILL)
        if trial.fault == "crash":
            raise MemoryError("the trial's")
        return float("nan") if trial.fault == "nan" else 1.0


class Point(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, fault):
        ctx.fault = fault
        return x * fault("forward")

    @staticmethod
    def backward(ctx, gradient):
        return gradient * ctx.fault("backward"), None


class Block(nn.Module):
    def __init__(self, fault, width):
        super().__init__()
        torch.manual_seed(0)
        self.fault, self.first, self.second = (
            fault,
            nn.Linear(width, width),
            nn.Linear(width, width),
        )

    def forward(self, x):
        return self.second(Point.apply(self.first(x).tanh(), self.fault))


def train(folder, trial, rank, address):
    os.environ.update(GRADCOORD_ADDRESS=address, GRADCOORD_JOB=f"trial{trial.seed}")
    os.environ.update(GLOO_SOCKET_IFNAME="lo")
    dist.init_process_group(
        "gloo", f"file://{folder.parent}/store", rank=rank, world_size=trial.world_size
    )
    try:
        _train(folder, trial, rank)
    except gradcoord.Error as error:
        (folder / "error").write_text(json.dumps([type(error).__name__, error.ranks]))
        raise


def _train(folder, trial, rank):
    # A healthy job's time is all real work, on batches of any length.
    width, draw = (8 if trial.fault else 128), random.Random(f"{trial.seed} {rank}")
    fault = Fault(trial, rank)
    model = block = Block(fault, width)
    if trial.engine == "ddp":
        model = nn.parallel.DistributedDataParallel(block)
    elif trial.engine == "fsdp2":
        mesh = dist.init_device_mesh("cpu", (trial.world_size,))
        fully_shard([block.first], mesh=mesh)
        fully_shard(block, mesh=mesh)
    else:
        stage = PipelineStage(block, rank, trial.world_size, torch.device("cpu"))
        model = ScheduleGPipe(stage, MICROBATCHES, lambda y, _: (y.square().sum(), len(y)))
    optimizer = torch.optim.SGD(block.parameters(), 1e-3)

    def before_update(*_):
        block.first.bias.data.mul_(fault("optimizer"))

    optimizer.register_step_pre_hook(before_update)
    stepper = gradcoord.torch.Stepper(model)

    def batches():
        for _ in range(1 if trial.engine == "pipeline" else MICROBATCHES):
            rows = 64 if trial.engine == "pipeline" else draw.randint(32, 96)
            yield torch.randn(rows, width) * fault("data")

    for _ in range(trial.steps):
        fault.begin_step()
        for x in stepper.window(batches()):
            if trial.engine == "pipeline":
                model.step(*[x][: rank == 0], target=x if stage.is_last else None)
            else:
                stepper.backward(model(x).square().sum(), len(x))
        result = stepper.finish()
        if result.origin is not None:
            (folder / "origin").write_text(json.dumps(dataclasses.asdict(result.origin)))
            return
        optimizer.step()
        optimizer.zero_grad()
