"""`gradcoord status`, against a real coordinator and real workers."""

import json
import re
import signal
import socket

import pytest

from processes import wait_for


@pytest.fixture
def coordinator(serve):
    """One that lets a stopped rank be looked at for as long as a test needs."""
    return serve("--silence-timeout", "10m")


@pytest.fixture
def status(processes, bin_dir):
    def ask(address, *flags, **options):
        return processes.run(
            bin_dir / "gradcoord", "status", "--address", address, *flags, **options
        )

    return ask


@pytest.fixture
def start_worker(processes, bin_dir, tmp_path, coordinator):
    data = tmp_path / "data.txt"
    data.write_text("".join(f"Document number {i} is short.\n\n" for i in range(50)))

    def start(job, rank, world_size):
        env = {
            "GRADCOORD_ADDRESS": coordinator.address,
            "GRADCOORD_JOB": job,
            "GRADCOORD_RANK": rank,
            "GRADCOORD_WORLD_SIZE": world_size,
            "OMP_NUM_THREADS": 1,
        }
        worker = bin_dir / "gradcoord-worker"
        return processes.start(worker, "--data", data, "--steps", 1_000_000, env=env)

    return start


@pytest.fixture
def wait_for_job(status, coordinator):
    """Returns a job's JSON once `condition` holds of it."""

    def wait(name, condition):
        seen = []

        def look():
            process = status(coordinator.address, "--json")
            assert process.returncode == 0, process
            seen[:] = [job for job in json.loads(process.stdout)["jobs"] if job["name"] == name]
            return seen[0] if seen and condition(seen[0]) else None

        return wait_for(look, lambda: f"a change in {seen}")

    return wait


def whole_job(job):
    return next((group for group in job["groups"] if group["name"] == ""), None)


def is_training(job):
    group = whole_job(job)
    return (
        group is not None and sum(r["call"] == "finish_step" for r in group["recent_rounds"]) >= 3
    )


def test_status_of_an_idle_coordinator_shows_no_jobs(status, coordinator):
    assert status(coordinator.address).stdout.endswith(f" at {coordinator.address}: no jobs\n")
    reply = json.loads(status(coordinator.address, "--json").stdout)
    assert re.fullmatch(r"\d+\.\d+\.\d+", reply.pop("version"))
    no_store = {"standby": False, "leader": None, "term": None, "store_error": None}
    assert reply == {"address": coordinator.address, "jobs": [], "ended": []} | no_store


def test_status_of_a_forming_job_names_the_ranks_that_have_not_started(
    status, coordinator, start_worker, wait_for_job
):
    workers = {rank: start_worker("run1", rank, 4096) for rank in (0, 2)}
    job = wait_for_job("run1", lambda job: len(job["members"]) == 2)
    assert [type(member.pop("silent_ms")) for member in job["members"]] == [int, int]
    assert job == {
        "min_workers": None,
        "max_workers": None,
        "unranked": [],
        "waiting_for": "ranks 1, 3-4095",
        "name": "run1",
        "state": "forming",
        "epoch": 0,
        "world_size": 4096,
        "failure": None,
        "truncated": False,
        "absent_ranks": [1, *range(3, 4096)],
        "members": [
            {
                "rank": rank,
                "state": "joining",
                "host": socket.gethostname(),
                "pid": worker.pid,
                "last_round": None,
                "drained": False,
                "progress": None,
                "work_us": None,
            }
            for rank, worker in workers.items()
        ],
        "groups": [],
        "hold_up": None,
        "straggler": None,
        "stacks": [],
        "drained_hosts": [],
        "ended_ms_ago": None,
        "history": {"outcome": None, "cause": None, "straggler": None, "nonfinite_steps": 0}
        | {"steps": [], "epochs": [], "nonfinite": []},
    }
    table = status(coordinator.address).stdout
    assert 'job "run1": forming, epoch 0, 4096 ranks\n' in table
    assert re.search(rf"\n  2 +joining +\S+ +{workers[2].pid} ", table)
    assert "  not joined: ranks 1, 3-4095\n" in table


def test_status_of_a_training_job_shows_its_recent_rounds_and_its_ranks_progress(
    status, coordinator, start_worker, wait_for_job
):
    for rank in range(2):
        start_worker("run1", rank, 2)
    job = wait_for_job(
        "run1", lambda job: is_training(job) and all(m["progress"] for m in job["members"])
    )
    assert (job["state"], job["epoch"], job["absent_ranks"]) == ("running", 1, [])
    group = whole_job(job)
    assert (group["ranks"], group["failure"]) == ([0, 1], None)
    for member in job["members"]:
        assert 1 <= member["progress"]["step"] <= job["history"]["steps"][-1]["number"] + 1
        assert member["progress"]["collectives"] > 0 and member["work_us"]["backward"] > 0
    last = group["recent_rounds"][-1]
    assert last.pop("duration_us") >= 0
    assert last.pop("last_rank") in (0, 1)
    assert (last.pop("error"), last.pop("finite")) == (None, True)
    assert last == {"sequence": group["rounds"], "call": "finish_step", "tag": ""}

    table = status(coordinator.address).stdout
    assert re.search(r"whole job \(ranks 0, 1\): \d+ rounds", table)
    assert re.search(
        r"STEP +PHASE +WORK A STEP\n  0 .* \d+ +[a-z]+, [\d.]+ m?s +[\d.]+ [um]?s\n", table
    )
    assert re.search(r"\n    \d+ +finish_step +- +[\d.]+ (us|ms|s) +[01] +ok\n", table)


def test_status_with_a_rank_stopped_shows_who_waits_on_it(
    status, coordinator, start_worker, wait_for_job
):
    # Stopped while it joins, rank 1 holds up the first round and not the tensor engine.
    stopped = start_worker("run1", 1, 2)
    wait_for_job("run1", lambda job: job["members"])
    stopped.send_signal(signal.SIGSTOP)
    start_worker("run1", 0, 2)
    job = wait_for_job("run1", lambda job: whole_job(job) and whole_job(job)["open_round"])
    round_ = whole_job(job)["open_round"]
    assert (round_["waiting_ranks"], round_["missing_ranks"]) == ([0], [1])
    assert [member["state"] for member in job["members"]] == ["waiting", "working"]
    last_round = {"group": "", "sequence": round_["sequence"], "call": round_["call"]}
    assert job["members"][0]["last_round"] == last_round
    assert ": rank 0 waits on rank 1\n" in status(coordinator.address).stdout


def test_status_after_a_rank_dies_shows_the_failure(
    status, coordinator, start_worker, wait_for_job
):
    workers = [start_worker("run1", rank, 2) for rank in range(2)]
    wait_for_job("run1", is_training)
    workers[0].send_signal(signal.SIGSTOP)  # So that the job still has a member.
    workers[1].kill()
    job = wait_for_job("run1", lambda job: job["failure"])
    assert (job["state"], job["members"][1]["state"]) == ("failed", "lost")
    assert (job["failure"]["kind"], job["failure"]["ranks"]) == ("MembershipChanged", [1])
    table = status(coordinator.address).stdout
    assert table.count(f"MembershipChanged: {job['failure']['message']}\n") == 1


def test_status_of_one_job_leaves_out_the_others_and_keeps_its_name_as_text(
    status, coordinator, start_worker, wait_for_job
):
    odd = 'é\x1b[2J\n"42\u009b'
    for name in (odd, "42"):
        start_worker(name, 0, 2)
        wait_for_job(name, lambda job: job["members"])
    for name in (odd, "42"):
        text = status(coordinator.address, "--job", name, "--json").stdout
        assert text.isascii()
        assert [job["name"] for job in json.loads(text)["jobs"]] == [name]
    assert r'job "é\x1b[2J\n\"42\xc2\x9b": forming' in status(coordinator.address).stdout

    unknown = status(coordinator.address, "--job", "run9")
    assert (unknown.returncode, unknown.stdout) == (1, "")
    assert '"run9"' in unknown.stderr


def test_status_takes_its_address_from_the_flag_and_then_the_environment(
    processes, bin_dir, status, coordinator, closed_address
):
    assert status(coordinator.address, env={"GRADCOORD_ADDRESS": closed_address}).returncode == 0
    env = {"GRADCOORD_ADDRESS": f" {coordinator.address}\n"}
    assert coordinator.address in processes.run(bin_dir / "gradcoord", "status", env=env).stdout
    bad = processes.run(bin_dir / "gradcoord", "status", env={"GRADCOORD_ADDRESS": "no port"})
    assert bad.returncode == 2
    assert 'GRADCOORD_ADDRESS: the address "no port"' in bad.stderr


def test_status_with_no_coordinator_fails_without_waiting_for_its_timeout(status, closed_address):
    process = status(closed_address, "--json", "--timeout", "10m")
    assert (process.returncode, process.stdout) == (1, "")
    assert closed_address in process.stderr
    assert process.stderr.count("\n") == 1


def test_status_of_a_frozen_coordinator_gives_up_after_its_timeout(status, coordinator):
    coordinator.send_signal(signal.SIGSTOP)
    process = status(coordinator.address, "--timeout", "200ms")
    assert process.returncode == 1
    assert coordinator.address in process.stderr


def test_status_that_cannot_be_written_fails(status, coordinator):
    with open("/dev/full", "w") as full:
        process = status(coordinator.address, stdout=full)
    assert process.returncode == 1
    assert "cannot write the status: No space left on device" in process.stderr
