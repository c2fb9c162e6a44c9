"""Workers of an elastic loop as real processes, and the one process that they must agree with."""

import faulthandler
import gc
import json
import logging
import os
import signal
import sys
import time
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn

import gradcoord.torch

import ranks
from processes import TIMEOUT_S, wait_for

ranks.preload("torch.distributed.checkpoint", "torch.distributed.run", "gradcoord.torch", "pytest")

ROWS = 11
MAX_NORM = 0.5


class Model(nn.Module):
    """Its buffer changes in forward, so a step that is half done shows in every later loss."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layers = nn.Sequential(nn.Linear(5, 7), nn.Tanh(), nn.Linear(7, 2)).double()
        self.register_buffer("calls", torch.zeros((), dtype=torch.float64))

    def forward(self, x):
        self.calls += 1
        return self.layers(x + 0.1 * self.calls.cos())


class Cursor:
    """Stands for a data loader, which also moves before the update."""

    def __init__(self):
        self.position = 0

    def next(self):
        self.position += 1
        generator = torch.Generator().manual_seed(self.position)
        return torch.randn(ROWS, 7, generator=generator, dtype=torch.float64)

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.position = state["position"]


def state_of(model):
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    schedule = torch.optim.lr_scheduler.StepLR(optimizer, 3, 0.99)
    return {"model": model, "optimizer": optimizer, "schedule": schedule, "cursor": Cursor()}


def loss_sum(model, rows):
    return (model(rows[:, :5]) - rows[:, 5:]).square().sum()


def reference_losses(steps):
    model, optimizer, schedule, cursor = state_of(Model()).values()
    losses = []
    for _ in range(steps):
        loss = loss_sum(model, cursor.next()) / ROWS
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), MAX_NORM)
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
        losses.append(loss.item())
    return losses


def wrap(model, parallel):
    if parallel == "ddp":
        return nn.parallel.DistributedDataParallel(model)
    from torch.distributed.fsdp import fully_shard

    mesh = dist.init_device_mesh("cpu", (dist.get_world_size(),))
    fully_shard(model.layers[0], mesh=mesh)
    return fully_shard(model, mesh=mesh)


def spring(folder, point):
    """Does what `Worker.trap` asked for at this point, once."""
    trap = folder / f"trap-{point}"
    if trap.exists():
        action = trap.read_text()
        trap.unlink()
        if action == "raise":
            raise ValueError("a fault of this worker's own")
        if action == "hang":
            time.sleep(10**6)
        os.kill(os.getpid(), getattr(signal, action))


def _set_traps(folder):
    from gradcoord.torch._elastic import files, restoring, store

    def before(owner, name, point, applies=lambda *_: True):
        stock = getattr(owner, name)

        def trapped(*arguments, **keywords):
            if applies(*arguments):
                spring(folder, point)
            return stock(*arguments, **keywords)

        setattr(owner, name, trapped)

    def note_step(draft, *_):
        return (folder / "publishing").write_text(str(draft.step))

    before(restoring.Survivors, "read", "restore")
    before(files, "write_part", "write")
    before(gradcoord._native.Draft, "publish", "publish", note_step)
    before(store.EpochStore, "set", "meet")
    # Gloo has told its address, and now asks for a peer's.
    before(store.EpochStore, "get", "dial", lambda _, key: "cpu/" in key)


def _work(folder, parallel, total, options):
    def train(epoch):
        state = state_of(wrap(Model(), parallel))
        model, optimizer, schedule, cursor = state.values()
        stepper = gradcoord.torch.Stepper(model, max_norm=MAX_NORM)
        for step in epoch.steps(total, **state):
            time.sleep(0.03)  # It runs until it is stopped, so this only saves the processor.
            rows = epoch.share(cursor.next())
            loss = loss_sum(model, rows)
            spring(folder, "backward")
            stepper.backward(loss, len(rows), count=int((folder.parent / "stop").exists()))
            result = stepper.finish()
            spring(folder, "update")
            optimizer.step()
            optimizer.zero_grad()
            schedule.step()
            epoch.commit()
            held = [len(os.listdir(f"/proc/self/{kind}")) for kind in ("fd", "task")]
            place = {"epoch": epoch.number, "rank": epoch.rank, "world_size": epoch.world_size}
            with (folder / "steps").open("a") as log:
                log.write(
                    json.dumps({"step": step, "loss": result.loss, "held": held} | place) + "\n"
                )
            spring(folder, "evaluate")
            dist.barrier()
            if result.count:
                break
        return epoch.step

    _set_traps(folder)
    print("returned", gradcoord.torch.run_elastic(train, backend="gloo", **options))


def another_model(folder, layers, options):
    def train(epoch):
        wrap(nn.Sequential(*(nn.Linear(3, 3) for _ in range(layers))).double(), "ddp")

    gradcoord.torch.run_elastic(train, backend="gloo", **options)


def in_child(folder, function, *arguments):
    """Prepares a forked process, whose output goes to the folder."""
    output = os.open(folder / "output", os.O_WRONLY | os.O_APPEND)
    os.dup2(output, 1)
    os.dup2(output, 2)
    sys.stdout = sys.stderr = open(output, "w", buffering=1)  # noqa: SIM115
    gc.freeze()  # Or each collection would copy every page of the imports.
    faulthandler.register(signal.SIGUSR2)
    logging.getLogger("gradcoord").setLevel(logging.INFO)
    logging.getLogger("gradcoord").addHandler(logging.StreamHandler())
    os.environ.update(GRADCOORD_THREADS="1")
    torch.set_num_threads(1)
    function(folder, *arguments)


class Worker:
    def __init__(self, folder, function, *arguments, traps=()):
        self.folder = folder
        folder.mkdir()
        for name in ("steps", "output"):
            (folder / name).touch()
        for trap in traps:
            self.trap(*trap)
        self.process = ranks.context.Process(target=in_child, args=(folder, function, *arguments))
        self.process.start()

    @property
    def steps(self):
        return [json.loads(line) for line in (self.folder / "steps").read_text().split("\n")[:-1]]

    @property
    def output(self):
        return (self.folder / "output").read_text()

    def trap(self, point, action):
        """Has the worker raise, hang or send itself the named signal, when next at `point`."""
        (self.folder / "trap").write_text(action)
        (self.folder / "trap").rename(self.folder / f"trap-{point}")

    def send_signal(self, number):
        os.kill(self.process.pid, number)

    def wait_for_output(self, text):
        wait_for(lambda: text in self.output, lambda: f"{text!r} from {self}")

    def wait(self):
        self.process.join(TIMEOUT_S)
        assert self.process.exitcode is not None, self
        return self.process.exitcode

    def __repr__(self):
        if self.process.is_alive():
            self.send_signal(signal.SIGUSR2)  # Shows where it is.
            time.sleep(0.3)
        return f"\n--- {self.folder.name}: {self.steps[-1:]}\n{self.output[-5000:]}"


class Pool:
    """Starts workers of one job, and ends what is left of them."""

    def __init__(self, folder: Path):
        self.folder = folder
        self.workers = []
        self.options = {}

    def add(self, function, *arguments, traps=()):
        folder = self.folder / f"worker{len(self.workers)}"
        self.workers.append(Worker(folder, function, *arguments, traps=traps))
        return self.workers[-1]

    def start(self, parallel, total=10**6, traps=(), **options):
        return self.add(_work, parallel, total, self.options | options, traps=traps)

    def trains_with(self, *members):
        """Waits until just these have made two more steps together. Returns the epoch."""
        marks = [len(member.steps) for member in members]

        def together():
            assert all(member.process.is_alive() for member in members), self.workers
            tails = [m.steps[mark:][-2:] for m, mark in zip(members, marks, strict=True)]
            places = {(line["epoch"], line["world_size"]) for tail in tails for line in tail}
            if all(len(tail) == 2 for tail in tails) and len(places) == 1:
                epoch, world_size = places.pop()
                return world_size == len(members) and epoch

        return wait_for(together, lambda: f"steps of {len(members)} of {self.workers}")

    def stop(self):
        (self.folder / "stop").touch()

    def check_losses(self):
        """Every step that any worker made has the loss of one undisturbed process."""
        lines = [line for worker in self.workers for line in worker.steps]
        steps = {line["step"] for line in lines}
        assert steps == set(range(len(steps)))
        expected = reference_losses(len(steps))
        for line in lines:
            assert line["loss"] == pytest.approx(expected[line["step"]], rel=1e-9), line

    def close(self):
        for worker in self.workers:
            worker.process.kill()
        for worker in self.workers:
            worker.process.join()
