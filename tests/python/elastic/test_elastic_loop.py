"""run_elastic on real processes: each run has many faults, and must match an undisturbed one."""

import itertools
import signal

from elastic_support import another_model
from processes import process_state, wait_for

SILENCE = ("--silence-timeout", "4s")
TIMERS = (*SILENCE, "--gather", "200ms")


def repeats(worker):
    """The steps that it went back to, each with its epoch."""
    pairs = itertools.pairwise(worker.steps)
    return [(now["step"], now["epoch"]) for last, now in pairs if now["step"] != last["step"] + 1]


def held_in(worker, epoch):
    """Its fewest descriptors and threads in the epoch."""
    counts = [line["held"] for line in worker.steps if line["epoch"] == epoch]
    return [min(kind) for kind in zip(*counts, strict=True)]


def check_no_leak(worker, first, last):
    before, after = held_in(worker, first), held_in(worker, last)
    # gRPC's own pool varies a little. One leaked process group has more than this.
    assert after[0] <= before[0] + 2 and after[1] <= before[1] + 2, (before, after)


def test_ddp_loses_no_step_while_one_worker_has_the_state(pool, serve, tmp_path):
    flags = (*TIMERS, "--state-dir", tmp_path / "state")
    server = serve(*flags)
    pool.options = {"address": server.address, "min_workers": 2, "max_workers": 3}
    a = pool.start("ddp")
    a.wait_for_output("waits for 1 more worker")
    b = pool.start("ddp")
    first = pool.trains_with(a, b)
    c = pool.start("ddp")
    pool.trains_with(a, b, c)

    # A spare leaves on SIGTERM and disturbs nobody; another takes the place of one that is killed.
    idle, d = pool.start("ddp"), pool.start("ddp")
    for spare in (idle, d):
        spare.wait_for_output("the rest are spares")
    idle.send_signal(signal.SIGTERM)
    assert (idle.wait(), idle.steps) == (0, []) and "returned None" in idle.output
    assert pool.trains_with(a, b, c) == first + 1
    c.trap("backward", "SIGKILL")
    epoch = pool.trains_with(a, b, d)

    server.send_signal(signal.SIGKILL)
    server.wait()
    server = serve(*flags, listen=server.address)
    assert pool.trains_with(a, b, d) == epoch
    server.send_signal(signal.SIGKILL)
    server.wait()
    # This one knows nothing of the job. It waits for all three, however slow one is.
    serve(*SILENCE, "--gather", "60s", listen=server.address)
    wait_for(lambda: a.steps[-1]["epoch"] > epoch, lambda: repr(a))
    pool.trains_with(a, b, d)

    # The others are blocked in Gloo, whose connections stay open.
    d.trap("backward", "SIGSTOP")
    pool.trains_with(a, b)
    d.send_signal(signal.SIGCONT)
    pool.trains_with(a, b, d)

    b.send_signal(signal.SIGTERM)
    assert b.wait() == 0 and "returned None" in b.output
    pool.trains_with(a, d)
    assert any(
        line["step"] == b.steps[-1]["step"] + 1 and line["world_size"] == 2 for line in a.steps
    )

    # Below the minimum, with the only copy of the state in the memory of one process.
    said = a.output.count("waits for 1 more worker")
    d.trap("evaluate", "SIGKILL")
    wait_for(lambda: a.output.count("waits for 1 more worker") > said, lambda: repr(a))
    e = pool.start("ddp")
    check_no_leak(a, first, pool.trains_with(a, e))

    # Newcomers that die before they make a step.
    for point in ("meet", "restore", "dial"):
        assert pool.start("ddp", traps=[(point, "SIGKILL")]).wait() == -signal.SIGKILL
        pool.trains_with(a, e)

    # One that raises goes alone.
    f = pool.start("ddp")
    pool.trains_with(a, e, f)
    f.trap("backward", "raise")
    assert f.wait() == 1 and "a fault of this worker's own" in f.output
    g = pool.start("ddp")
    pool.trains_with(a, e, g)

    assert a.steps[-1]["rank"] == 0 and not repeats(a)
    a.trap("update", "SIGKILL")
    h = pool.start("ddp")
    pool.trains_with(e, g, h)
    spare = pool.start("ddp")
    spare.wait_for_output("the rest are spares")
    pool.stop()
    for worker in (e, g, h):
        assert worker.wait() == 0 and f"returned {e.steps[-1]['step'] + 1}" in worker.output
        assert not repeats(worker)
    assert spare.wait() == 0 and "returned None" in spare.output
    pool.check_losses()


def test_state_outlives_a_misfit_newcomer_and_sigterm_below_the_minimum(pool, serve, tmp_path):
    pool.options = {"address": serve(*TIMERS).address, "min_workers": 2, "max_workers": 3}
    pool.options |= {"checkpoint": tmp_path / "checkpoints", "checkpoint_every": 10**6}
    a, b = pool.start("ddp"), pool.start("ddp")
    pool.trains_with(a, b)
    misfit = pool.start("ddp", total=12345)
    assert misfit.wait() == 1 and "has 12345 steps" in misfit.output
    pool.trains_with(a, b)
    for layers, words in [(1, "same model across all ranks"), (2, "not to match sizes")]:
        misfit = pool.add(another_model, layers, pool.options)
        assert misfit.wait() == 1 and words in misfit.output, misfit
        pool.trains_with(a, b)

    said = a.output.count("waits for 1 more worker")
    b.trap("backward", "SIGKILL")
    wait_for(lambda: a.output.count("waits for 1 more worker") > said, lambda: repr(a))
    a.send_signal(signal.SIGTERM)
    assert a.wait() == 0 and not repeats(a)
    done = len(a.steps)
    c, d = (pool.start("ddp", total=done + 2) for _ in range(2))
    assert (c.wait(), d.wait()) == (0, 0)
    assert [line["step"] for line in c.steps] == [done, done + 1]
    pool.check_losses()


def test_fsdp_goes_back_to_its_checkpoint_only_when_a_shard_is_lost(pool, serve, tmp_path):
    flags = (*TIMERS, "--state-dir", tmp_path / "state")
    server = serve(*flags)
    folder = tmp_path / "checkpoints"
    pool.options = {"address": server.address, "min_workers": 1, "max_workers": 3}
    pool.options |= {"checkpoint": folder, "checkpoint_every": 10}
    a = pool.start("fsdp")
    pool.trains_with(a)
    b = pool.start("fsdp")
    first = pool.trains_with(a, b)
    c = pool.start("fsdp")
    pool.trains_with(a, b, c)
    b.send_signal(signal.SIGTERM)
    assert b.wait() == 0
    epoch = pool.trains_with(a, c)
    server.send_signal(signal.SIGKILL)
    server.wait()
    serve(*flags, listen=server.address)
    assert pool.trains_with(a, c) == epoch
    assert not repeats(a) and not repeats(c)

    d = pool.start("fsdp")
    pool.trains_with(a, c, d)
    d.trap("backward", "SIGKILL")
    pool.trains_with(a, c)
    assert pool.start("fsdp", traps=[("write", "SIGKILL")]).wait() == -signal.SIGKILL
    check_no_leak(a, first, pool.trains_with(a, c))

    # Rank 0 freezes just before it publishes, and wakes when there are newer checkpoints.
    a.trap("publish", "SIGSTOP")
    wait_for(lambda: process_state(a.process.pid) == "T")
    stale = int((a.folder / "publishing").read_text())
    wait_for(lambda: c.steps[-1]["step"] > stale + 20, lambda: repr(c))
    assert repeats(c)[-1][0] < stale
    a.send_signal(signal.SIGCONT)
    pool.trains_with(a, c)  # Two again, with each other's ranks.
    assert (c.steps[-1]["rank"], a.steps[-1]["rank"]) == (0, 1)
    assert not (folder / f"step-{stale:09}").exists()

    # All are told to leave, and other processes finish the job, with another engine.
    for worker in (a, c):
        worker.send_signal(signal.SIGTERM)
    assert (a.wait(), c.wait()) == (0, 0)
    done = max(worker.steps[-1]["step"] for worker in (a, c)) + 1
    e = pool.start("ddp", total=done + 3)
    assert e.wait() == 0 and [line["step"] for line in e.steps] == [done, done + 1, done + 2]
    f = pool.start("fsdp", total=done + 5)
    assert f.wait() == 0 and [line["step"] for line in f.steps] == [done + 3, done + 4]
    names = sorted(path.name for path in folder.iterdir())
    assert len(names) == 2 and names[1] == f"step-{done + 5:09}"
    pool.check_losses()
