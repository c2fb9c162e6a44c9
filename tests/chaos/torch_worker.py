"""A PyTorch loop with dropout, a scheduler and a stateful loader, whose losses no split changes."""

import gc
import json
import logging
import os
import time

import torch
import torch._dynamo
import torch.distributed as dist
import torch.distributed.checkpoint
import torch.distributed.tensor.debug
from torch import nn
from torch.distributed.fsdp import fully_shard

import gradcoord.torch

ROWS, MAX_NORM = 11, 0.5
gc.freeze()  # Or each collection in a forked worker would copy every page of the imports.


class Loader:
    def __init__(self):
        self._generator = torch.Generator().manual_seed(1)

    def next(self):
        """Each row's last number identifies it. Dropout is drawn for the whole batch."""
        rows = torch.randn(ROWS, 8, generator=self._generator, dtype=torch.float64)
        rows[:, 5:7] = rows[:, :2].sin()
        rows[:, 7] = (rows[:, 7].abs() * 1000).floor()
        rows[:, :5] = nn.functional.dropout(rows[:, :5], 0.2)
        return rows

    def state_dict(self):
        return {"generator": self._generator.get_state()}

    def load_state_dict(self, state):
        self._generator.set_state(state["generator"])


def make(wrap=lambda model: model):
    torch.manual_seed(0)
    model = wrap(nn.Sequential(nn.Linear(5, 7), nn.Tanh(), nn.Linear(7, 2)).double())
    optimizer = torch.optim.AdamW(model.parameters(), 0.003)
    schedule = torch.optim.lr_scheduler.StepLR(optimizer, 3, 0.999)
    return {"model": model, "optimizer": optimizer, "schedule": schedule, "loader": Loader()}


def loss_sum(model, rows):
    return (model(rows[:, :5]) - rows[:, 5:7]).square().sum()


def undisturbed(steps):
    """By torch alone."""
    model, optimizer, schedule, loader = make().values()
    records, samples = [], 0
    for _ in range(steps):
        rows = loader.next()
        loss = loss_sum(model, rows) / ROWS
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), MAX_NORM)
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
        samples += int(rows[:, 7].sum())
        records.append({"loss": loss.item(), "weight": ROWS, "samples": samples})
    return records


def work(engine, steps, log, options):
    def wrap(model):
        size = dist.get_world_size()
        if engine == "ddp":
            return nn.parallel.DistributedDataParallel(model)
        shape, names = ((size // 2, 2), ("a", "b")) if engine == "hsdp" else ((size,), None)
        return fully_shard(model, mesh=dist.init_device_mesh("cpu", shape, mesh_dim_names=names))

    def merge(states, rank, _):
        return {"samples": sum(each["samples"] for each in states) * (rank == 0)}

    def train(epoch):
        state, seen = make(wrap), {"samples": 0}
        model, optimizer, schedule, loader = state.values()
        stepper = gradcoord.torch.Stepper(model, MAX_NORM)
        # Own state takes every loss of a worker back to a checkpoint, as FSDP2 does anyway.
        is_own = engine == "fsdp"
        for step in epoch.steps(
            steps, **state, seen=gradcoord.torch.PerRank(seen, merge) if is_own else seen
        ):
            time.sleep(0.02)  # It runs until it is stopped, so this only saves the processor.
            rows = epoch.share(loader.next())
            own = int(rows[:, 7].sum())
            stepper.backward(loss_sum(model, rows), len(rows), count=own + seen["samples"] * is_own)
            result = stepper.finish()
            seen["samples"] += own if is_own else result.count
            record = {"step": step + 1, "epoch": epoch.number, "world_size": epoch.world_size}
            record |= {"loss": result.loss, "weight": result.weight, "skipped": not result.finite}
            record["samples"] = result.count if is_own else seen["samples"]
            os.write(lines, json.dumps(record).encode() + b"\n")
            optimizer.step()
            optimizer.zero_grad()
            schedule.step()

    logging.basicConfig(format="%(asctime)s %(message)s")
    logging.getLogger("gradcoord").setLevel(logging.INFO)
    lines = os.open(log, os.O_WRONLY | os.O_APPEND)
    multiple_of = 2 if engine == "hsdp" else 1
    gradcoord.torch.run_elastic(train, backend="gloo", multiple_of=multiple_of, **options)
