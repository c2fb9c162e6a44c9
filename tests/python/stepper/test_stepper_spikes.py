"""Skipping spikes: one decision, whose history outlasts a restore, an epoch and a coordinator."""

import json
import math
import signal
import time

import pytest
import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel as Ddp

import gradcoord
from gradcoord.torch import Stepper
from gradcoord.torch._elastic.epoch import EpochEnded
from gradcoord.torch._scalars import Scalars
from gradcoord.torch._stepper.scaling import Scaling

from processes import wait_for
from ranks import run_ranks

RULE = gradcoord.SkipSpikes(window=16, sigmas=6.0)
USUAL = [1.0, 1.1, 0.9, 1.05] * 2


def push(stepper, model, gradient, finish=Stepper.finish):
    stepper.backward(model(torch.ones(1)).sum() * gradient, 1)
    return finish(stepper)


def line():
    model = nn.Linear(1, 1, bias=False)
    nn.init.zeros_(model.weight)
    return model


def decide(rank, folder):
    def made():
        return Stepper(model := Ddp(line()), None, skip=RULE), model

    first = made()
    assert all(push(*first, gradient).ok for gradient in USUAL)
    first[0].save(folder / str(rank))
    # Only one rank's batch has the spike.
    spike = push(*first, 100.0 if rank == 0 else 1.0)
    assert spike.finite and spike.skipped and not spike.ok and spike.norm == 50.5
    assert not first[1].module.weight.grad.any() and push(*first, 1.0).ok

    fresh, restored, half_told = made(), made(), made()
    restored[0].restore(folder / str(rank))
    if rank == 1:
        half_told[0].load_state_dict(first[0].state_dict())
    verdicts = [push(*each, 50.0).ok for each in (fresh, restored, half_told)]
    return verdicts, half_told[0].state_dict()


def test_ranks_decide_alike_by_the_history_that_was_saved_or_that_any_has(tmp_path):
    first, second = run_ranks(decide, 2, tmp_path)
    assert first == second and first[0] == [True, False, False] and first[1]["steps"] == 11


@pytest.mark.parametrize("finish", [Stepper.finish, Stepper.finish_async])
def test_fused_optimizer_skips_a_spike(finish):
    model = line()
    optimizer = torch.optim.SGD(model.parameters(), 1.0, weight_decay=0.5, fused=True)
    with gradcoord.connect(world_size=1) as job:
        stepper = Stepper(model, skip=RULE, optimizer=optimizer, fused=True, job=job)
        for gradient in [*USUAL, 50.0, 0.5]:
            before, result = model.weight.item(), push(stepper, model, gradient, finish)
            assert bool(result.ok) == bool(model.weight.grad.any()) == (gradient != 50)
            optimizer.step()
            assert (model.weight.item() == before) == (gradient == 50)


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("finish", [Stepper.finish, Stepper.finish_async])
def test_grad_scaler_skips_a_spike_and_backs_off_only_after_an_overflow(finish, fused):
    model, scaler = line(), torch.amp.GradScaler("cpu", init_scale=64.0)
    optimizer = torch.optim.SGD(model.parameters(), 1.0, weight_decay=0.5, fused=fused)
    with gradcoord.connect(world_size=1) as job:
        options = {"optimizer": optimizer, "loss_scale": scaler, "fused": fused}
        stepper = Stepper(model, skip=RULE, job=job, **options)
        for gradient in [*USUAL, 50.0, 0.5, math.inf]:
            before = model.weight.item()
            push(stepper, model, gradient, finish)
            scaler.step(optimizer)
            scaler.update()
            assert (model.weight.item() == before) == (gradient >= 50)
            assert scaler.get_scale() == (32 if gradient == math.inf else 64)


@pytest.mark.parametrize(("norm", "scale"), [(50.0, 64), (math.inf, 32), (math.nan, 32)])
def test_grad_scaler_tells_a_spike_by_what_a_queued_step_leaves_on_the_device(norm, scale):
    model, scaler = line(), torch.amp.GradScaler("cpu", init_scale=64.0)
    model.weight.grad, optimizer = torch.ones(1, 1), torch.optim.SGD(model.parameters(), 1.0)
    (scalars := Scalars(torch.device("cpu"))).set(norm, 1, ok=False)
    Scaling(scaler, optimizer, False).deliver_queued(scalars, skips_spikes=True)
    scaler.step(optimizer)
    scaler.update()
    assert (model.weight.item(), scaler.get_scale()) == (0, scale)


@pytest.mark.parametrize(
    "options", [{"window": 3}, {"window": 1025}, {"sigmas": 0}, {"patience": 0}, {"window": "8"}]
)
def test_rule_that_cannot_work_is_refused(options):
    with pytest.raises(gradcoord.ArgumentError, match=next(iter(options))):
        gradcoord.SkipSpikes(**options)


def work(folder, options, is_state):
    """The first step of each later epoch is a spike, as is any for which the test asks."""

    def train(epoch):
        model = Ddp(line())
        stepper = Stepper(model, skip=gradcoord.SkipSpikes(window=128))
        is_spike = epoch.world_size > 1
        for step in epoch.steps(10**6, model=model, **({"stepper": stepper} if is_state else {})):
            time.sleep(0.01)  # It runs until it is stopped, so this only saves the processor.
            is_asked = (folder / "spike").exists()
            result = push(stepper, model, 100.0 if is_spike or is_asked else USUAL[step % 4])
            if is_asked:
                (folder / "spike").unlink()
            is_spike = False
            place = {"epoch": epoch.number, "world_size": epoch.world_size, "step": step}
            with (folder / "steps").open("a") as log:
                log.write(json.dumps(place | {"ok": result.ok, "norm": result.norm}) + "\n")

    gradcoord.torch.run_elastic(train, backend="gloo", **options)


@pytest.mark.parametrize("is_state", [False, True])
def test_history_outlasts_an_epoch_and_a_coordinator(pool, serve, tmp_path, is_state):
    flags = ("--gather", "200ms", "--state-dir", tmp_path / "state")
    server = serve(*flags)
    options = {"address": server.address, "job": "spikes", "min_workers": 1, "max_workers": 2}
    old = pool.add(work, options, is_state)
    wait_for(lambda: len(old.steps) >= 16, lambda: repr(old))
    new = pool.add(work, options, is_state)
    epoch = pool.trains_with(old, new)
    assert not new.steps[0]["ok"]

    server.send_signal(signal.SIGKILL)
    server.wait()
    serve(*flags, listen=server.address)
    (new.folder / "spike").touch()
    wait_for(lambda: not (new.folder / "spike").exists(), lambda: repr(new))
    assert pool.trains_with(old, new) == epoch
    for worker in (old, new):
        steps = worker.steps
        assert [line["norm"] > 10 for line in steps] == [not line["ok"] for line in steps]
        assert sum(not line["ok"] for line in steps) == 2


def roll_back(folder, *, skip=RULE, has_checkpoint=True, total=40):
    """Norms fall tenfold in 20 steps. Returns each epoch's first step, history and skips."""
    epochs = []

    def train(epoch):
        model = line()
        stepper = Stepper(model, skip=skip)
        steps = epoch.steps(total, model=model)
        epochs.append((epoch.step, stepper.state_dict()["steps"], skipped := []))
        for step in steps:
            skipped += [] if push(stepper, model, 0.1 ** (step / 20)).ok else [step]
            if step == 38 and len(epochs) == 1:
                model.weight.detach().add_(1)  # In a step that fails, so the state is lost.
                raise EpochEnded

    options = {"checkpoint": folder, "checkpoint_every": 1000} if has_checkpoint else {}
    gradcoord.torch.run_elastic(train, min_workers=1, max_workers=1, backend="gloo", **options)
    return epochs


def test_history_goes_back_with_the_state(serve, tmp_path, monkeypatch):
    monkeypatch.setenv("GRADCOORD_ADDRESS", serve().address)

    def run(name, **options):
        monkeypatch.setenv("GRADCOORD_JOB", f"{name}-{len(list(tmp_path.rglob('*')))}")
        return roll_back(tmp_path / name, **options)

    assert run("none", has_checkpoint=False) == [(0, 0, [])] * 2
    assert run("kept", total=10) == [(0, 0, [])]
    assert run("kept") == [(10, 10, [])] * 2
    assert run("kept", skip=None, total=41) == [(40, 0, [])]
    assert run("begun", skip=None, total=10) == [(0, 0, [])]
    assert run("begun") == [(10, 0, [])] * 2
