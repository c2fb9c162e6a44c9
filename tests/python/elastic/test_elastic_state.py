"""What run_elastic carries, saves and refuses, and the store under its process groups."""

import datetime
import gc
import json
import os
import runpy
import shutil
import signal
import sys
import weakref
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn

import gradcoord.torch
from gradcoord.torch._elastic.objects import set_aside
from gradcoord.torch._elastic.store import EpochStore

from elastic_support import (
    MAX_NORM,
    ROWS,
    Cursor,
    Model,
    loss_sum,
    reference_losses,
    state_of,
    wrap,
)
from processes import wait_for

ROOT = Path(__file__).parents[3]
# The state of `trainer` after three steps. It is never made again: later releases must load it.
VERSION_1 = ROOT / "tests" / "data" / "torch-checkpoint-v1"


@pytest.fixture
def address(serve):
    return serve("--gather", "10ms").address


@pytest.fixture
def alone(address):
    """run_elastic in this process."""
    pool = {"address": address, "min_workers": 1, "max_workers": 1, "backend": "gloo"}
    return lambda train, **options: gradcoord.torch.run_elastic(train, **pool | options)


def trainer(total, losses, after_update=lambda epoch: None):
    def train(epoch):
        state = state_of(Model())
        model, optimizer, schedule, cursor = state.values()
        for step in epoch.steps(total, **state):
            loss = loss_sum(model, cursor.next()) / ROWS
            loss.backward()
            gradcoord.torch.clip_grad_norm_(model.parameters(), MAX_NORM)
            optimizer.step()
            optimizer.zero_grad()
            after_update(epoch)
            schedule.step()
            losses.append((step, loss.item()))
        return model

    return train


def check(losses, steps):
    assert [step for step, _ in losses] == steps
    expected = reference_losses(max(steps) + 1)
    assert [loss for _, loss in losses] == pytest.approx([expected[s] for s in steps], rel=1e-9)


def test_failure_inside_an_update_never_leaves_half_a_step(alone, tmp_path, caplog):
    def fail_once(epoch):
        if (epoch.number, epoch.step) == (1, 5):  # The optimizer has stepped; the schedule has not.
            wait_for((tmp_path / "step-000000003").exists, "the checkpoint")
            stale = epoch.job.declare([])
            epoch.job.rejoin()
            stale.measure({})

    losses = []
    alone(trainer(8, losses, fail_once), checkpoint=tmp_path, checkpoint_every=3)
    check(losses, [0, 1, 2, 3, 4, 3, 4, 5, 6, 7])
    assert "epoch.commit()" in caplog.text and not dist.is_initialized()


def test_model_that_outlives_an_epoch_drops_the_gradients_of_the_failed_step(alone):
    state, losses = state_of(Model()), []
    model, optimizer, schedule, cursor = state.values()

    def train(epoch):
        stepper = gradcoord.torch.Stepper(model, max_norm=MAX_NORM)
        for step in epoch.steps(5, **state):
            stepper.backward(loss_sum(model, cursor.next()), ROWS)
            if (epoch.number, step) == (1, 2):
                epoch.job.rejoin()
            losses.append((step, stepper.finish().loss))
            optimizer.step()
            optimizer.zero_grad()
            schedule.step()
        return epoch.number

    assert alone(train) > 1
    check(losses, list(range(5)))


def test_callers_keys_do_not_meet_the_loops(alone):
    def train(epoch):
        epoch.job.set_key("settings", "mine")
        return list(epoch.steps(2)), epoch.job.get_key("settings")

    assert alone(train) == ([0, 1], b"mine")


def test_sigterm_ends_a_loop_with_no_stepper_after_its_step(alone, tmp_path):
    def terminate(epoch):
        if epoch.step == 2:
            signal.raise_signal(signal.SIGTERM)

    losses = []
    assert alone(trainer(5, losses, terminate), checkpoint=tmp_path) is None
    check(losses, [0, 1, 2])
    assert alone(trainer(5, losses), checkpoint=tmp_path) is not None
    check(losses, [0, 1, 2, 3, 4])


def test_checkpoints_are_kept_resumed_and_readable_by_torch(alone, tmp_path):
    import torch.distributed.checkpoint as dcp

    losses, folder = [], tmp_path / "a b"
    handler = signal.getsignal(signal.SIGTERM)
    alone(trainer(5, losses), checkpoint=folder, checkpoint_every=2, keep=2)
    assert signal.getsignal(signal.SIGTERM) == handler
    (folder / ".partial-0123456789abcdef").mkdir()
    (folder / "notes.txt").touch()
    model = alone(trainer(7, losses), checkpoint=folder, checkpoint_every=2, keep=2)
    check(losses, list(range(7)))
    names = sorted(path.name for path in folder.iterdir())
    assert names == ["notes.txt", "step-000000006", "step-000000007"]
    read = Model()
    with pytest.warns(UserWarning, match="single process"):
        dcp.load({"model": read.state_dict()}, checkpoint_id=folder / names[-1])
    torch.testing.assert_close(read.state_dict(), model.state_dict(), rtol=0, atol=0)

    next((folder / names[-1]).glob("*.distcp")).write_bytes(b"cut short")
    with pytest.raises(gradcoord.ArgumentError, match=r"cannot read .*step-000000007.*Remove it"):
        alone(trainer(9, losses), checkpoint=folder)
    assert sorted(path.name for path in folder.iterdir()) == names


@pytest.mark.parametrize("stored", [VERSION_1, VERSION_1.with_name("torch-checkpoint-v2")])
def test_stored_checkpoint_continues(alone, tmp_path, stored):
    losses, folder = [], shutil.copytree(stored, tmp_path / "saved")
    alone(trainer(5, losses), checkpoint=folder)
    check(losses, [3, 4])
    assert sorted(path.name for path in folder.iterdir()) == ["step-000000003", "step-000000005"]


def test_mistakes_are_explained(alone, tmp_path):
    def steps(**state):
        return lambda epoch: epoch.steps(1, **{name: make() for name, make in state.items()})

    (tmp_path / "file").touch()
    alone(trainer(1, []), checkpoint=tmp_path / "saved")
    for train, options, words in [
        (steps(model=lambda: wrap(Model(), "fsdp")), {}, "`checkpoint` folder"),
        (steps(seed=lambda: 3), {}, "`seed` is 3"),
        (steps(model=Model), {"checkpoint": tmp_path / "saved"}, "'schedule'], as saved"),
        (lambda epoch: [epoch.steps(1), epoch.steps(1)], {}, "called twice"),
        (steps(), {"checkpoint": tmp_path / "file"}, "cannot use .*file"),
        (steps(), {"checkpoint": "s3://bucket/run"}, "shared file system"),
        (steps(), {"checkpoint": ""}, "shared file system"),
        (steps(), {"checkpoint_every": 0}, "checkpoint_every is 0"),
        (None, {}, "`train` is None"),
    ]:
        with pytest.raises(gradcoord.ArgumentError, match=words):
            alone(train, **options)
        assert not dist.is_initialized()


class RowScaled(torch.optim.SGD):
    """Its state has one number for each row, so not the parameter's shape."""

    @torch.no_grad()
    def step(self):
        for p in self.param_groups[0]["params"]:
            squares = p.grad.square().sum(1, keepdim=True) if p.ndim == 2 else p.grad.square()
            self.state[p]["rows"] = self.state[p].get("rows", 1) + squares
            p -= 0.1 * p.grad / self.state[p]["rows"].sqrt()


def _factored(folder, total, options):
    from torch.distributed.fsdp import fully_shard

    def train(epoch):
        mesh = dist.init_device_mesh("cpu", (1, epoch.world_size), mesh_dim_names=("copy", "shard"))
        model = fully_shard(Model(), mesh=mesh)
        optimizer = RowScaled(model.parameters())
        stepper, cursor = gradcoord.torch.Stepper(model), Cursor()
        for step in epoch.steps(total, model=model, optimizer=optimizer, cursor=cursor):
            rows = epoch.share(cursor.next())
            stepper.backward(loss_sum(model, rows), len(rows))
            print(json.dumps({"step": step, "loss": stepper.finish().loss}))
            optimizer.step()

    gradcoord.torch.run_elastic(train, backend="gloo", **options)


def printed(*workers):
    assert [worker.wait() for worker in workers] == [0] * len(workers), workers
    lines = (line for w in workers for line in w.output.splitlines() if line.startswith("{"))
    return {line["step"]: line["loss"] for line in map(json.loads, lines)}


def test_factored_optimizer_is_split_anew(pool, address, tmp_path):
    def run(size, total, name):
        options = {"address": address, "job": name, "min_workers": size, "max_workers": size}
        options["checkpoint"] = tmp_path / name
        return printed(*[pool.add(_factored, total, options) for _ in range(size)])

    resumed = run(2, 2, "resumed") | run(3, 5, "resumed")
    assert len(resumed) == 5 and resumed == pytest.approx(run(1, 5, "whole"), rel=1e-9)


def _example(folder, environment, arguments):
    commit = gradcoord.torch.Epoch.commit

    def commit_or_die(epoch):
        if (epoch.number, epoch.rank, epoch.step) == (1, 1, 7):
            signal.raise_signal(signal.SIGKILL)
        commit(epoch)

    gradcoord.torch.Epoch.commit = commit_or_die
    os.environ.update(environment)
    sys.argv = ["elastic.py", str(ROOT / "README.md"), *arguments]
    runpy.run_path(str(ROOT / "examples" / "elastic.py"), run_name="__main__")


def test_example_trains_as_one_process_through_a_kill(pool, address, tmp_path):
    def start(job, *arguments):
        environment = {"GRADCOORD_ADDRESS": address, "GRADCOORD_JOB": job}
        return pool.add(_example, environment, ["--steps=20", *arguments])

    flags = ("--parallel=fsdp", f"--checkpoint={tmp_path / 'run'}", "--checkpoint-every=5")
    workers = [start("run", *flags, "--min-workers=2", "--max-workers=2") for _ in range(3)]
    workers.remove(wait_for(lambda: next((w for w in workers if not w.process.is_alive()), None)))
    losses = printed(*workers)
    assert any('"epoch": 2' in worker.output for worker in workers)
    assert len(losses) == 20 and losses[19] < losses[0] - 1
    assert losses == pytest.approx(printed(start("alone")), rel=1e-4)


def test_store_has_torchs_operations_and_its_waits_end_with_the_epoch(cluster):
    def body(job):
        store = EpochStore(job)
        through_torch = dist.PrefixStore("p" * 300, store)
        tickets = [through_torch.add("counter", 1) for _ in range(5)]
        winner = through_torch.compare_set("winner", "", str(job.rank))
        assert through_torch.compare_set("winner", "nobody", "x") == winner
        through_torch.set(f"own/{job.rank}", "first")
        through_torch.set(f"own/{job.rank}", b"\0second")
        job.barrier()
        assert through_torch.get(f"own/{(job.rank + 1) % 3}") == b"\0second"
        assert through_torch.check(["winner"]) and not through_torch.check(["winner", "loser"])
        with pytest.raises(dist.DistStoreError, match="no rank set"):
            through_torch.wait(["loser"], datetime.timedelta(milliseconds=10))
        job.barrier()
        if job.rank != 0:
            with pytest.raises(gradcoord.MembershipChanged):
                through_torch.get("loser")
        store.close()
        job.rejoin()
        assert not EpochStore(job).check(["p" * 300 + "/winner"]) and not store.check(["x"])
        job.barrier()
        return tickets, winner

    tickets, winners = zip(*cluster(3, body), strict=True)
    assert sorted(ticket for own in tickets for ticket in own) == list(range(1, 16))
    assert len(set(winners)) == 1


def test_stepper_does_not_keep_a_ddp_model_alive(alone):
    def train(epoch):
        model = nn.parallel.DistributedDataParallel(Model())
        stepper = gradcoord.torch.Stepper(model)
        stepper.backward(loss_sum(model, Cursor().next()), ROWS)
        stepper.finish()
        return weakref.ref(model)

    model = alone(train)
    gc.collect()
    assert model() is None


@pytest.mark.parametrize("picklable", [True, False])
def test_state_that_is_set_aside_stays_as_it_was(picklable):
    batches, seen = [[0, 1], [2, 3]], torch.ones(2, requires_grad=True) * 2
    state = {"batches": batches, "seen": seen, "key": len if picklable else lambda _: 0}
    recall = set_aside(state)
    batches[1].pop()
    seen.zero_()
    kept = recall()
    assert kept["batches"] == [[0, 1], [2, 3]] and kept["key"] is state["key"]
    assert kept["seen"].tolist() == [2, 2] and not kept["seen"].requires_grad
