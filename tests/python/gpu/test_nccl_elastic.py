"""run_elastic on an engine that behaves as NCCL does: what survives is what one process has."""

import json
import pickle
import signal
import threading
import time

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import gradcoord.torch
from gradcoord.torch._elastic.engine import _choose_card
from gradcoord.torch._internals import groups

import queued_engine
from elastic_support import spring
from processes import wait_for
from stepper_support import whole

STEPS, FATAL_STEP, ROWS, RATE = 6, 3, 6, 0.05
GATHER = ("--gather", "200ms")


def make_model():
    torch.manual_seed(0)
    return nn.Linear(4, 3).double()  # A row for each rank, so that any death loses a shard.


def rows_of(step):
    return torch.randn(ROWS, 4, generator=torch.Generator().manual_seed(step)).double()


def loss_sum(model, rows):
    return (model(rows) - rows.sum(1, keepdim=True)).square().sum()


def reference(updates):
    model = make_model()
    optimizer = torch.optim.SGD(model.parameters(), RATE)
    for step in range(STEPS):
        for _ in range(updates):
            (loss_sum(model, rows_of(step)) / ROWS).backward()
            optimizer.step()
            optimizer.zero_grad()
    return model.weight.flatten().tolist()


def work(folder, loop, options):
    def train(epoch):
        inner = make_model()
        if loop == "fsdp":
            model = fully_shard(inner, mesh=dist.init_device_mesh("cpu", (epoch.world_size,)))
        else:
            model = DistributedDataParallel(inner, gradient_as_bucket_view=True)
        optimizer = torch.optim.SGD(model.parameters(), RATE)
        stepper = (
            gradcoord.torch.Stepper(model, None) if loop in ("stepper", "logging", "fsdp") else None
        )
        state = {"model": model} | ({} if loop.startswith("by hand") else {"optimizer": optimizer})
        for step in epoch.steps(STEPS, **state):
            print("step", step, "of", epoch.world_size)
            rows = epoch.share(rows_of(step))
            if loop == "two updates":
                (loss_sum(model, rows) * epoch.world_size / ROWS).backward()
                optimizer.step()
                optimizer.zero_grad()
            if step == FATAL_STEP:
                engine.wait()  # So that its earlier sums are over.
                if "checkpoint" in options:  # It is written behind the steps.
                    wait_for(lambda: any(options["checkpoint"].glob("step-*")))
                spring(folder, "sum")
                if loop == "logging" and epoch.world_size == 3:  # Loading data, in no collective.
                    wait_for(lambda: epoch.job._notices.alarm)
            if stepper is not None:
                stepper.backward(loss_sum(model, rows), len(rows))
                stepper.finish()
            else:
                (loss_sum(model, rows) * epoch.world_size / ROWS).backward()
            if loop == "clip":
                gradcoord.torch.clip_grad_norm_(model.parameters(), 1e6)
            if loop == "by hand, unseen":
                for parameter in inner.parameters():
                    parameter.data -= RATE * parameter.grad
            else:
                optimizer.step()
            optimizer.zero_grad()
            if loop == "logging" and step == FATAL_STEP - 1:  # Just after the recorder's poll.
                time.sleep(queued_engine.POLL_S - time.monotonic() % queued_engine.POLL_S)
            if loop in ("logging", "by hand, unseen"):
                dist.all_reduce(torch.ones(1))
        return whole(inner.weight).flatten().tolist()

    engine = queued_engine.install()
    weights = gradcoord.torch.run_elastic(train, backend="gloo", **options)
    (folder / "weights").write_text(json.dumps(weights))


def check_weights(workers, updates=1):
    for worker in workers:
        assert worker.wait() == 0, worker
        weights = json.loads((worker.folder / "weights").read_text())
        assert weights == pytest.approx(reference(updates), rel=1e-9), worker


def lose_one_of_three(pool, serve, loop, **options):
    # The first epoch waits for all three.
    options |= {"address": serve("--gather", "60s").address, "min_workers": 2, "max_workers": 3}
    victim = pool.add(work, loop, options, traps=[("sum", "SIGKILL")])
    survivors = [pool.add(work, loop, options) for _ in range(2)]
    assert victim.wait() == -signal.SIGKILL
    return survivors


@pytest.mark.parametrize("loop", ["stepper", "logging", "clip", "plain"])
def test_survivors_repeat_the_step_whose_sum_was_aborted(pool, serve, loop):
    survivors = lose_one_of_three(pool, serve, loop)
    check_weights(survivors)
    for worker in survivors:
        assert f"goes on at step {FATAL_STEP}, from rank" in worker.output


@pytest.mark.parametrize("loop", ["two updates", "by hand", "by hand, unseen", "fsdp"])
def test_state_that_an_aborted_sum_may_have_reached_is_given_up(pool, serve, loop, tmp_path):
    survivors = lose_one_of_three(pool, serve, loop, checkpoint=tmp_path / "a", checkpoint_every=2)
    check_weights(survivors, updates=2 if loop == "two updates" else 1)
    for worker in survivors:
        assert "goes on at step 2, from a checkpoint" in worker.output


def hand_on(folder, options):
    """Its state is a count of its steps, in a group that refuses tensors on the CPU."""

    def train(epoch):
        model = nn.Linear(1, 1, bias=False).requires_grad_(False)
        model.weight.zero_()
        for step in epoch.steps(10**9, model=model):
            assert model.weight.item() == step
            print("trains among", epoch.world_size)
            model.weight += 1

    def broadcast(tensor, *arguments, stock=dist.broadcast):
        spring(folder, "send")
        stock(tensor, *arguments)

    queued_engine.install(card_only=True)
    dist.broadcast = broadcast
    dist.all_gather_object = objects_through_the_store
    gradcoord.torch.run_elastic(train, backend="gloo", **options)


def objects_through_the_store(objects, own):
    """torch's own makes its tensors below the level at which the card is emulated."""
    job = gradcoord.torch.default_job()
    kind = "wanted" if isinstance(own, set) else "offered"
    job.set_key(f"{kind}/{job.rank}", pickle.dumps(own))
    objects[:] = [pickle.loads(job.get_key(f"{kind}/{rank}")) for rank in job.ranks]


def test_a_newcomer_does_not_keep_state_whose_transfer_was_aborted(pool, serve):
    options = {"address": serve(*GATHER).address, "min_workers": 1, "max_workers": 2}
    first = pool.add(hand_on, options)
    first.wait_for_output("trains among 1")
    second = pool.add(hand_on, options)
    second.wait_for_output("trains among 2")
    first.send_signal(signal.SIGTERM)
    second.wait_for_output("trains among 1")
    second.trap("send", "SIGKILL")
    third = pool.add(hand_on, options)
    third.wait_for_output("training starts at step 0")
    third.wait_for_output("trains among 1")


def form(folder, options):
    class Communicator:
        def __init__(self):
            print("forming")
            threading.Event().wait()  # For a peer that never comes.

    def train(epoch):
        if epoch.world_size == 2:
            torch._C._distributed_c10d.ProcessGroupNCCL()
        print("trains among", epoch.world_size)
        for _ in epoch.steps(10**9):
            pass

    torch._C._distributed_c10d.ProcessGroupNCCL = Communicator
    gradcoord.torch.run_elastic(train, backend="gloo", **options)


def test_a_survivor_leaves_a_communicator_that_is_still_forming(pool, serve):
    options = {"address": serve("--gather", "60s").address, "min_workers": 1, "max_workers": 2}
    victim, survivor = pool.add(form, options), pool.add(form, options)
    survivor.wait_for_output("forming")
    victim.send_signal(signal.SIGKILL)
    survivor.wait_for_output("trains among 1")


@pytest.mark.skipif(not dist.is_nccl_available(), reason="this torch has no NCCL")
def test_torchs_own_communicators_form_through_the_loop():
    nccl, calls = dist.ProcessGroupNCCL, []
    before = dict(vars(nccl))
    with groups.forming_through(None, lambda stock, *arguments: calls.append(arguments)):
        nccl.__init__("made")
        nccl.eager_connect_single_device("connected", 0)
    assert calls == [("made",), ("connected", 0)] and dict(vars(nccl)) == before


@pytest.mark.parametrize(
    ("backend", "device_id", "current", "local_rank", "card"),
    [
        ("nccl", None, 2, "1", 2),
        ("cpu:gloo,cuda:nccl", None, None, "1", 1),
        ("nccl", None, 0, "1", 1),
        (None, None, None, None, 0),
        ("nccl", torch.device("cuda", 3), 2, "1", 3),
        ("gloo", None, None, "1", None),
    ],
)
def test_the_group_is_bound_to_the_current_card_whatever_the_rank(
    monkeypatch, backend, device_id, current, local_rank, card
):
    now = [current]
    fakes = {
        "is_available": lambda: True,
        "device_count": lambda: 4,
        "is_initialized": lambda: now[-1] is not None,
        "current_device": lambda: now[-1],
        "set_device": lambda device: now.append(getattr(device, "index", device)),
    }
    for name, fake in fakes.items():
        monkeypatch.setattr(torch.cuda, name, fake)
    if local_rank is not None:
        monkeypatch.setenv(
            "OMPI_COMM_WORLD_LOCAL_RANK" if backend == "nccl" else "LOCAL_RANK", local_rank
        )
    bound = _choose_card(backend, device_id)
    assert now[-1] == card
    # Before 2.15 a group with no device_id follows its tensors.
    is_bound = card is not None and (device_id is not None or torch.__version__ >= "2.15")
    assert bound == (torch.device("cuda", card) if is_bound else None)


def test_a_malformed_local_rank_is_an_argument_error(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: False)
    monkeypatch.setenv("LOCAL_RANK", "first")
    with pytest.raises(gradcoord.ArgumentError, match='LOCAL_RANK is "first"'):
        _choose_card("nccl", None)
