"""Reference workers come and go, and the losses are those of an undisturbed run."""

import contextlib
import os
import re
import signal
import time
from pathlib import Path

import pytest

from processes import TIMEOUT_S, wait_for
from training import (  # noqa: F401
    column,
    epochs_of,
    limit_files_to,
    read_log,
    steps_repeated,
    the_error,
    workers_fixture,
)

SMALL = ("--batch", 8)
ENDLESS = ("--steps", 10**9)


@pytest.fixture
def saved(tmp_path):
    return ("--checkpoint", tmp_path / "saved")


@pytest.fixture
def pool(workers, serve):
    """`pool(least, most, *flags)` returns a function that starts one more worker of that job."""

    def make(least, most, *flags, timers=()):
        server = serve("--grace", "50ms", "--gather", "10ms", *timers)
        limits = ("--min-workers", least, "--max-workers", most)

        def start(*more, **options):
            address = ("--address", server.address)
            options.setdefault("env", {"GRADCOORD_JOB": "pool"})
            return workers.start(*address, *SMALL, *ENDLESS, *limits, *flags, *more, **options)

        start.server = server
        return start

    return make


def grow(workers, start, size):
    """Starts workers one by one, so that their order is that of their ranks."""
    members = []
    for world_size in range(1, size + 1):
        members.append(start())
        workers.wait_for_world(world_size)
    return members


def stop(*processes):
    for process in processes:
        process.send_signal(signal.SIGTERM)
    codes = [process.wait() for process in processes]
    assert all(process.stderr == "" for process in processes), processes
    assert set(codes) <= {0, 143}, processes
    return codes


def resources_of(process):
    """Its descriptors and threads, less the threads that gRPC names and adds when it is busy."""
    folder = Path(f"/proc/{process.pid}")
    names = []
    for thread in (folder / "task").iterdir():
        with contextlib.suppress(OSError):
            names.append((thread / "comm").read_text())
    return len(os.listdir(folder / "fd")), names.count((folder / "comm").read_text())


def assert_no_leak(process, before):
    wait_for(
        lambda: all(now <= then for now, then in zip(resources_of(process), before, strict=True)),
        lambda: f"descriptors and threads to fall from {resources_of(process)} to {before}",
    )


@pytest.mark.parametrize("checkpoint", [False, True])
def test_joining_and_leaving_lose_no_step(workers, pool, saved, checkpoint):
    start = pool(1, 4, "--replicas", 1 + checkpoint, *(saved if checkpoint else ()))
    first, second, third, fourth = grow(workers, start, 4)
    assert stop(first) == [0]
    assert "left on a signal after step" in first.stdout
    workers.wait_for_world(3)
    assert stop(second, third) == [0, 0]
    workers.wait_for_world(1)
    assert stop(fourth) == [143]
    fate = "saved in" if checkpoint else "lost: there is no --checkpoint"
    assert f"after step {workers.logged_lines()}, which is {fate}" in fourth.stdout
    log = workers.assert_unbroken(*SMALL)
    assert column(log, "step") == list(range(1, len(log) + 1))


def test_members_that_all_leave_with_no_checkpoint_hand_over_to_a_spare(workers, pool):
    start = pool(1, 2)
    members = grow(workers, start, 2)
    spare = start()
    spare.wait_for_output("waits for")
    for member in members:
        member.send_signal(signal.SIGSTOP)
    for number in (signal.SIGTERM, signal.SIGCONT):
        for member in members:
            member.send_signal(number)
    assert [member.wait() for member in members] == [0, 0]
    workers.wait_for_world(1)
    stop(spare)
    assert steps_repeated(workers.assert_unbroken(*SMALL)) == 0


def test_death_goes_back_to_the_checkpoint_and_the_log_repeats_steps(workers, pool, saved):
    first, second, third = grow(workers, pool(1, 3, *saved, "--checkpoint-every", 10**9), 3)
    before = workers.wait_for_world(3)
    first.kill()
    workers.wait_for_world(2, before["epoch"])
    stop(second, third)
    log = workers.assert_unbroken(*SMALL)
    # The last checkpoint is the one that was saved when the third joined.
    joined, again = [r["step"] for r in epochs_of(log) if r["epoch"] >= before["epoch"]][:2]
    assert again == joined and steps_repeated(log) > 0
    assert f"was lost; resuming after step {again - 1}, from the checkpoint" in second.stdout


def test_death_without_a_checkpoint_starts_again_and_says_so(workers, pool):
    first, second = grow(workers, pool(1, 2), 2)
    second.kill()
    epoch = workers.wait_for_world(1)["epoch"]
    stop(first)
    assert "was lost; starting from step 1, since there is no --checkpoint" in first.stdout
    firsts = epochs_of(workers.assert_unbroken(*SMALL))
    assert [record["step"] for record in firsts if record["epoch"] == epoch] == [1]


def test_deaths_among_replicas_repeat_no_step_and_leak_nothing(workers, pool):
    start = pool(1, 4, "--replicas", 2)
    keeper, *others = grow(workers, start, 4)

    before = resources_of(keeper)
    for _ in range(3):
        others.pop(0).kill()
        workers.wait_for_world(3)
        others.append(start())
        workers.wait_for_world(4)
    assert_no_leak(keeper, before)
    stop(keeper, *others)
    assert steps_repeated(workers.assert_unbroken(*SMALL)) == 0


def test_newcomers_that_die_while_they_are_admitted_cost_no_step(workers, pool):
    start = pool(1, 3, "--replicas", 3)
    members = grow(workers, start, 2)
    before = [resources_of(member) for member in members]
    # From the epoch's first round, through Gloo's connections and the handover, to its first steps.
    for delay_s in (0, 0.002, 0.005, 0.01, 0.02, 0.05, 0.1):
        formed = start.server.stderr.count("with world_size=3")
        newcomer = start()
        deadline = time.monotonic() + TIMEOUT_S
        while start.server.stderr.count("with world_size=3") == formed:
            assert time.monotonic() < deadline, newcomer
            time.sleep(0.0005)
        time.sleep(delay_s)
        newcomer.kill()
        workers.wait_for_world(2)
    for member, resources in zip(members, before, strict=True):
        assert_no_leak(member, resources)
    stop(*members)
    assert steps_repeated(workers.assert_unbroken(*SMALL)) == 0


def test_step_that_rank_0_could_not_log_is_logged_by_the_next(workers, pool):
    start = pool(2, 2, "--replicas", 2, "--steps", 30)
    first = start(prepare=limit_files_to(1500))
    first.wait_for_output("waits for")
    others = [start(), start()]
    assert "File too large" in the_error(first)
    assert [other.wait() for other in others] == [0, 0], others
    # The line that passes the first worker's limit is still of its epoch.
    text = workers.log.read_text()
    assert text.rindex('"epoch":1,') > text.rindex("\n", 0, 1500)
    assert column(workers.assert_unbroken(*SMALL), "step") == list(range(1, 31))


def test_spares_wait_and_take_a_place_or_exit_with_0(workers, pool, saved):
    start = pool(1, 1, *saved)
    (member,) = grow(workers, start, 1)
    spares = [start(), start()]
    for spare in spares:
        spare.wait_for_output("waits for")
    assert stop(spares[0]) == [0]
    assert workers.wait_for_step()["epoch"] == 1
    stop(member)
    workers.wait_for_world(1, after_epoch=1)
    stop(spares[1])
    assert steps_repeated(workers.assert_unbroken(*SMALL)) == 0


def test_spare_exits_with_0_when_the_job_finishes(workers, pool):
    start = pool(2, 2, "--steps", 20)
    members = [start()]
    members[0].wait_for_output("waits for")
    # So that the job cannot finish before the spare has come.
    members[0].send_signal(signal.SIGSTOP)
    members.append(start())
    start.server.wait_for_output("epoch 1")
    spare = start()
    spare.wait_for_output("waits for")
    members[0].send_signal(signal.SIGCONT)
    assert [process.wait() for process in (*members, spare)] == [0, 0, 0]
    assert "the job has finished without this worker" in spare.stdout
    assert column(read_log(workers.log), "step") == list(range(1, 21))


def test_workers_that_wait_or_come_late_exit_with_0_once_the_checkpoint_is_final(
    workers, pool, saved, closed_address
):
    flags = (*saved, "--steps", 4)
    start = pool(2, 2, *flags)
    workers.train(1, *SMALL, *saved, "--steps", 3)
    waiting = start()
    waiting.wait_for_output("waits for 1 more worker")
    log = workers.train(1, *SMALL, *flags)
    late = start("--address", closed_address)
    fixed = workers.start_rank(
        start.server.address, 1, 2, *SMALL, *flags, "--timeout", 1, env={"GRADCOORD_JOB": "fixed"}
    )
    for worker in (waiting, late, fixed):
        assert worker.wait() == 0 and worker.stderr == "", worker
        assert re.search("nothing to train: .* at step 4, and --steps is 4\n$", worker.stdout)
    assert read_log(workers.log) == log


def test_latecomer_trains_nothing_but_a_checkpoint_resumes_the_name(workers, pool, saved):
    start = pool(1, 1, "--steps", 3)
    assert start(*saved).wait() == 0
    for flags in (("--min-workers", 2, "--max-workers", 2), ("--checkpoint", f"{saved[1]}2")):
        late = start(*flags)
        assert late.wait() == 0 and "would train it again from the start" in late.stdout, late
    assert start(*saved, "--steps", 5).wait() == 0
    assert column(read_log(workers.log), "step") == [1, 2, 3, 4, 5]


def test_command_that_names_no_job_may_be_run_again(workers, pool):
    start = pool(1, 1, "--steps", 2)
    assert [start(env={}).wait() for _ in range(2)] == [0, 0]
    assert column(read_log(workers.log), "step") == [1, 2, 1, 2]


def test_spare_does_not_start_afresh_when_the_coordinator_restarts_with_no_store(
    workers, pool, serve
):
    start = pool(1, 1)
    (member,) = grow(workers, start, 1)
    spare = start()
    spare.wait_for_output("waits for")
    member.send_signal(signal.SIGSTOP)
    start.server.kill()
    serve(listen=start.server.address)
    spare.wait_for_output("1 member from before")
    member.send_signal(signal.SIGCONT)
    workers.wait_for_world(1, after_epoch=1)
    stop(spare)
    stop(member)
    assert steps_repeated(workers.assert_unbroken(*SMALL)) == 0


def test_whole_replica_goes_on_and_the_odd_worker_waits(workers, pool):
    start = pool(2, 4, "--replicas", 2, "--multiple-of", 2)
    members = [start(), start()]
    workers.wait_for_world(2)
    members += [start(), start()]
    epoch = workers.wait_for_world(4)["epoch"]
    members.pop(0).kill()
    workers.wait_for_world(2, epoch)
    stop(members.pop(0))
    stop(*members)
    log = workers.assert_unbroken(*SMALL)
    assert steps_repeated(log) == 0 and set(column(log, "world_size")) == {2, 4}


def test_final_checkpoint_that_is_damaged_or_of_other_training_is_refused(workers, pool, saved):
    flags = (*saved, "--steps", 2)
    workers.train(1, *SMALL, *flags)
    start = pool(1, 1, *flags)
    assert "it was made with --seed" in the_error(start("--seed", 5))
    (shard,) = saved[1].glob("*shard*")
    shard.write_bytes(shard.read_bytes()[:-1])
    assert "truncated" in the_error(start())


def test_job_below_its_minimum_waits_and_resumes_even_with_all_new_members(workers, pool, saved):
    start = pool(2, 2, *saved, "--checkpoint-every", 5, "--timeout", 2)
    members = [start(), start()]
    workers.wait_for_lines(20)
    members.pop().kill()
    members[0].wait_for_output(r"(?s)MembershipChanged.* waits for 1 more worker")
    time.sleep(1)  # With the wait before it spoke, longer than --timeout.
    members.append(start())
    epoch = workers.wait_for_world(2)["epoch"]
    for member in members:
        member.kill()
    members = [start(), start()]
    workers.wait_for_world(2, epoch)
    stop(*members)
    assert all(first["step"] > 10 for first in epochs_of(workers.assert_unbroken(*SMALL))[1:])


def test_frozen_rank_0_blocks_nobody_and_wakes_to_harm_nothing(workers, pool, saved):
    start = pool(1, 2, *saved, "--checkpoint-every", 1, timers=("--silence-timeout", "2s"))
    frozen, survivor = grow(workers, start, 2)
    frozen.send_signal(signal.SIGSTOP)
    workers.wait_for_world(1)
    workers.wait_for_lines(workers.logged_lines() + 5)
    frozen.send_signal(signal.SIGCONT)
    workers.wait_for_world(2)
    stop(frozen, survivor)
    last = read_log(workers.log)[-1]["step"]
    run = workers.launch(1, *SMALL, *saved, "--steps", last + 1)
    assert run.wait() == 0 and f"resuming after step {last}," in run.stdout, run
    # Frozen just before it publishes a step, it lets the other take the next one too.
    assert steps_repeated(workers.assert_unbroken(*SMALL)) <= 2


def test_newcomer_with_other_input_is_turned_away_and_the_job_goes_on(workers, pool, saved):
    start = pool(1, 3, *saved)
    (member,) = grow(workers, start, 1)
    other = saved[1].with_name("other")
    for flags, words in (
        (("--seed", 5), "the ranks differ in --seed"),
        (("--checkpoint", other), "must be one shared directory"),
    ):
        assert re.search(words, the_error(start(*flags)))
        workers.wait_for_world(1)
    stop(member)
    assert steps_repeated(workers.assert_unbroken(*SMALL)) == 0


def test_checkpoint_of_other_training_is_refused_by_every_worker(workers, pool, saved):
    workers.train(1, "--steps", 2, *saved)
    start = pool(2, 2, *saved)
    for worker in (start(), start()):
        assert "it was made with --batch 32, and this run has 8" in the_error(worker)


def test_full_disk_under_checkpoints_and_log_ends_nobody(hosts, workers, bin_dir, tmp_path):
    host, disk = hosts.add("node0"), tmp_path / "disk"
    disk.mkdir()
    mounted = host.run("mount", "-t", "tmpfs", "-o", "size=16m,nr_inodes=50", "none", disk)
    assert mounted.returncode == 0, mounted
    seen = Path(f"/proc/{host.pid}/root{disk}")
    serve = ("serve", "--listen", "127.0.0.1:7411", "--grace", "50ms", "--gather", "60s")
    host.start(bin_dir / "gradcoord", *serve).wait_for_output("listening on")
    flags = ("--data", workers.data, "--address", "127.0.0.1:7411", "--max-workers", 2)
    flags += ("--replicas", 2, "--checkpoint", disk / "saved", "--log", disk / "log")
    pair = [host.start(bin_dir / "gradcoord-worker", *flags, *SMALL, *ENDLESS) for _ in "ab"]
    wait_for(lambda: (seen / "log").exists() and read_log(seen / "log"))

    def fill():
        for name in range(50):
            with contextlib.suppress(OSError), (seen / f"filler{name}").open("ab", 0) as file:
                file.write(bytes(16 << 20))

    first = wait_for(lambda: fill() or next((p for p in pair if "lines wait" in p.stderr), None))
    (second,) = set(pair) - {first}
    second.kill()
    wait_for(lambda: fill() or "epoch 2" in first.stdout, lambda: f"the next epoch of {first}")
    for filler in seen.glob("filler*"):
        filler.unlink()
    first.send_signal(signal.SIGTERM)
    assert first.wait() == 143 and "saved" in first.stdout.splitlines()[-1], first
    steps = column(read_log(seen / "log"), "step")
    assert steps == list(range(1, len(steps) + 1)) and f"step {len(steps)}" in first.stdout
