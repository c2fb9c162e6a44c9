"""Stores that are full, corrupt or old."""

import resource
import shutil
from pathlib import Path

import pytest

from puppets import Ranks, same_value

pytest_plugins = ["puppet_fixtures"]


@pytest.fixture
def try_to_serve(processes, bin_dir):
    command = [bin_dir / "gradcoord", "serve", "--listen", "127.0.0.1:0", "--state-dir"]
    return lambda folder, *wrapper: processes.run(*wrapper, *command, folder)


@pytest.mark.parametrize("lease", ["10m", "1s"])
def test_full_store_holds_up_new_epochs_but_not_steps(stored, state_dir, lease):
    cluster = stored(lease_duration=lease, log_level="off")  # The log's file is limited too.
    running = cluster.job(2)
    (record,) = (state_dir / "jobs").iterdir()
    before = record.read_bytes()
    pid = cluster.coordinator.pid
    limit = resource.prlimit(pid, resource.RLIMIT_FSIZE)
    resource.prlimit(pid, resource.RLIMIT_FSIZE, (100, limit[1]))

    late = Ranks(cluster.claim("late", rank, 2) for rank in range(2))
    late[0].wait_until_told("the store is full")
    running.check_working()
    assert [path.read_bytes() for path in (state_dir / "jobs").iterdir()] == [before]

    resource.prlimit(pid, resource.RLIMIT_FSIZE, limit)
    assert same_value(late.receive()) == 1
    cluster.restart_coordinator()
    late.check_working()
    running.check_working()


def test_start_on_a_full_disk_says_so(try_to_serve, unshare, tmp_path):
    script = 'mount -t tmpfs -o size=4k none "$0" && echo x > "$0/filler" && exec "$@"'
    process = try_to_serve(tmp_path / "state", *unshare("--mount"), "sh", "-c", script, tmp_path)
    assert process.returncode == 1
    assert f"cannot keep state in {tmp_path}/state: the store is full" in process.stderr
    assert "No space left on device" in process.stderr


def test_corrupt_lease_is_named_and_kept_and_the_job_goes_on_without_it(
    stored, state_dir, try_to_serve
):
    cluster = stored()
    ranks = cluster.job(2)
    cluster.coordinator.kill()
    path = state_dir / "lease"
    good = path.read_bytes()
    path.write_bytes(good[:-9])

    process = try_to_serve(state_dir)

    assert (process.returncode, process.stdout) == (1, "")
    assert process.stderr.count("\n") == 1
    assert f"{path} is corrupt" in process.stderr
    assert path.read_bytes() == good[:-9]
    path.unlink()  # As the message advises.
    cluster.start_coordinator()
    ranks.check_working()


def test_job_whose_record_is_given_up_rejoins(stored, state_dir):
    cluster = stored()
    ranks = cluster.job(2)
    cluster.coordinator.kill()
    next(state_dir.glob("jobs/*")).unlink()
    cluster.start_coordinator()
    assert {reply.error.kind for reply in ranks.call("barrier")} == {"MembershipChanged"}
    ranks.check_rejoins()


@pytest.mark.parametrize("pool", [{}, {"min_workers": 2, "max_workers": 2}])
def test_corrupt_record_is_kept_aside_and_costs_only_its_own_epoch(stored, state_dir, pool):
    cluster = stored()
    unlucky = cluster.job(2, **pool)
    (path,) = state_dir.glob("jobs/*")
    others = cluster.job(2)
    cluster.coordinator.kill()
    torn = path.read_bytes()[:-9]
    path.write_bytes(torn)
    cluster.start_coordinator()

    others.check_working()
    (kept,) = state_dir.glob("damaged/*")
    assert kept.read_bytes() == torn
    words = f"{path} is corrupt: its checksum does not match. It is kept as {kept}"
    assert words in cluster.coordinator.stderr
    for reply in unlucky.call("barrier"):
        assert reply.error.kind == "MembershipChanged" and words in reply.error.message
    assert same_value(unlucky.call("rejoin", progress=3)) == 2
    assert unlucky[0].call("about").value.holders == [0, 1]


def test_record_that_is_damaged_under_its_leader_is_replaced(stored, state_dir):
    cluster = stored()
    ranks = cluster.job(2)
    next(state_dir.glob("jobs/*")).write_bytes(b"")
    ranks.check_rejoins()
    cluster.coordinator.wait_for_output("is corrupt: it is empty. It is kept as")
    cluster.restart_coordinator()
    ranks.check_working()


def test_version_1_store_is_taken_over(stored, state_dir):
    shutil.copytree(Path(__file__).parents[2] / "data" / "store-v1", state_dir)
    cluster = stored()
    fixed, pool = cluster.status("fixed"), cluster.status("team/pool")
    assert (fixed["state"], fixed["epoch"], fixed["world_size"]) == ("recovering", 2, 2)
    assert [(m["host"], m["state"]) for m in fixed["members"]] == [
        ("node-a", "left"),
        ("node-a", "disconnected"),
    ]
    assert (pool["min_workers"], pool["max_workers"], pool["world_size"]) == (1, 2, 2)
