"""python -m suite.training_rank ENGINE STORE_FILE ADDRESS RANK: one rank of training.py.

It holds a copy of a model for each recipe, and answers a line with a line of JSON:

    stock, gradcoord, unchecked   takes that copy's next step
    compare                       says how far the first two have moved, and how far apart they are
"""

import abc
import contextlib
import copy
import json
import os
import sys
import time
from collections.abc import Iterator
from typing import Literal

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FSDPModule, fully_shard
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel

import gradcoord
import gradcoord.torch

from .gpt2 import DISTILLED, Subject, loss_of
from .training import MAX_STEPS, MICROBATCHES, RANKS, TOKENS

MAX_NORM = 1.0

Check = Literal["error", "off"]


def wrap(model: nn.Module, engine: str) -> nn.Module:
    if engine == "DDP":
        return DistributedDataParallel(model, gradient_as_bucket_view=True)
    mesh = init_device_mesh("cpu", (RANKS,))
    for block in model.get_submodule("transformer.h").children():
        fully_shard(block, mesh=mesh)
    fully_shard(model, mesh=mesh)
    return model


def local(tensor: Tensor) -> Tensor:
    return (tensor.to_local() if isinstance(tensor, DTensor) else tensor).detach()


class Recipe(abc.ABC):
    def __init__(self, model: nn.Module, engine: str, windows: Tensor) -> None:
        self.model = wrap(copy.deepcopy(model), engine)
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=5e-5, fused=True)
        self.windows = iter(windows)

    def weights(self) -> list[Tensor]:
        return [local(parameter) for parameter in self.model.parameters()]

    @abc.abstractmethod
    def backward(self, batches: list[Tensor]) -> None: ...

    @abc.abstractmethod
    def clip(self) -> tuple[float, float]:
        """Returns this rank's figures for the loss and the norm."""

    def step(self) -> dict[str, float]:
        batches = list(next(self.windows))
        dist.barrier()
        start = time.perf_counter()
        self.backward(batches)
        clip_start = time.perf_counter()
        loss, norm = self.clip()
        clip_ms = 1e3 * (time.perf_counter() - clip_start)
        self.optimizer.step()
        self.optimizer.zero_grad()
        step_ms = 1e3 * (time.perf_counter() - start)
        return {"step_ms": step_ms, "clip_ms": clip_ms, "loss": loss, "norm": norm}


class Stock(Recipe):
    """It does not all-reduce its loss, which only logging would need."""

    def backward(self, batches: list[Tensor]) -> None:
        self.loss = 0.0
        for number, batch in enumerate(batches, start=1):
            with self.syncing(number == len(batches)):
                loss = loss_of(self.model, batch, "mean") / len(batches)
                torch.autograd.backward(loss)
            self.loss += loss.item()

    def clip(self) -> tuple[float, float]:
        norm = nn.utils.clip_grad_norm_(self.model.parameters(), MAX_NORM)
        return self.loss, norm.item()

    @contextlib.contextmanager
    def syncing(self, sync: bool) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            if isinstance(self.model, FSDPModule):
                self.model.set_requires_gradient_sync(sync)
            elif isinstance(self.model, DistributedDataParallel) and not sync:
                stack.enter_context(self.model.no_sync())
            yield


class Coordinated(Recipe):
    def __init__(
        self, model: nn.Module, engine: str, windows: Tensor, job: gradcoord.Job, check: Check
    ) -> None:
        super().__init__(model, engine, windows)
        self.stepper = gradcoord.torch.Stepper(
            self.model, MAX_NORM, job=job, balance_check=check, replica_check=check
        )

    def backward(self, batches: list[Tensor]) -> None:
        for batch in self.stepper.window(batches):
            self.stepper.backward(loss_of(self.model, batch, "sum"), TOKENS)

    def clip(self) -> tuple[float, float]:
        result = self.stepper.finish()
        return result.loss, result.norm


def distance(these: list[Tensor], those: list[Tensor]) -> float:
    pairs = zip(these, those, strict=True)
    return float(torch.stack([torch.dist(this, that) for this, that in pairs]).norm())


def main(engine: str, store: str, address: str, rank: int) -> None:
    os.environ |= {"GLOO_SOCKET_IFNAME": "lo", "GRADCOORD_THREADS": "1"}
    torch.set_num_threads(1)
    shape = torch.Size([MAX_STEPS, RANKS, MICROBATCHES, 1, TOKENS + 1])
    subject = Subject.load(DISTILLED, shape.numel())
    windows = subject.tokens.view(shape)[:, rank]
    dist.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=RANKS)
    with gradcoord.connect(address, job=engine) as job:
        stock = Stock(subject.model, engine, windows)
        ours = Coordinated(subject.model, engine, windows, job, "error")
        unchecked = Coordinated(subject.model, engine, windows, job, "off")
        first = [weight.clone() for weight in stock.weights()]

        def compare() -> dict[str, float]:
            last = stock.weights()
            return {"moved": distance(last, first), "apart": distance(last, ours.weights())}

        recipes = {"stock": stock, "gradcoord": ours, "unchecked": unchecked}
        commands = {name: each.step for name, each in recipes.items()} | {"compare": compare}
        for line in sys.stdin:
            print(json.dumps(commands[line.strip()]()), flush=True)


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2], sys.argv[3], int(sys.argv[4]))
