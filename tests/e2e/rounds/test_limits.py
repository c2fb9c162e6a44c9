"""What is over a limit is refused in words, and everyone else carries on."""

import contextlib
import resource
import signal
import socket
import subprocess

import pytest

from processes import wait_for
from puppets import Puppet, same_error, same_value, shard

pytest_plugins = ["puppet_fixtures"]

TOO_LARGE = {
    "values": ({"call": "all_reduce", "values": [0.0] * 4097}, "ArgumentError", "limit is 4096"),
    "tag": ({"call": "barrier", "tag": "t" * 257}, "ArgumentError", "256"),
    "name": ({"call": "declare", "shards": [shard("n" * 1025, [])]}, "LayoutError", "1024"),
    "dimensions": ({"call": "declare", "shards": [shard("w", [1] * 17)]}, "LayoutError", "16"),
    "message": (
        {"call": "declare", "shards": [shard(f"{i:01024}", []) for i in range(4096)]},
        "LayoutError",
        "limit is 4194304",
    ),
}


@pytest.mark.parametrize("name", TOO_LARGE)
def test_call_over_a_limit_fails_one_round_on_every_rank(cluster, name):
    call, kind, phrase = TOO_LARGE[name]
    ranks = cluster.job(2)

    same_error(ranks.call("barrier", [{}, call]), kind, [1], phrase)

    ranks.check_working()


def test_call_at_the_limits_works(cluster):
    values = [float(i) for i in range(4096)]

    replies = cluster.job(2).call("all_gather", values=values, tag="t" * 256)

    assert same_value(replies) == [values, values]


@pytest.mark.parametrize(
    ("flags", "flag"), [({"max_jobs": 1}, "jobs"), ({"max_ranks": 3}, "ranks")]
)
def test_connect_to_a_full_coordinator_is_refused_until_a_job_ends(start_cluster, flags, flag):
    cluster = start_cluster(**flags)
    ranks = cluster.job(2)

    same_error([cluster.claim("late", 0, 2).receive()], "JoinError", [0], f"--max-{flag}")

    ranks.check_working()
    same_value(ranks.call("close"))
    cluster.job(2).check_working()


def test_job_over_its_memory_is_refused_more_and_another_job_is_not(start_cluster):
    cluster = start_cluster(max_job_bytes="100kB")
    greedy, other = cluster.job(2), cluster.job(1)
    same_value([greedy[0].call("set_key", key="first", value="x" * 60_000)])

    refused = greedy[0].call("set_key", key="second", value="x" * 60_000)

    same_error([refused], "ArgumentError", [0], "--max-job-bytes")
    same_value(other.call("set_key", key="second", value="x" * 60_000))
    greedy.check_working()


def test_connect_to_a_job_that_never_fills_says_which_ranks_are_missing(cluster):
    alone = cluster.claim("short", 1, 4, timeout_ms=1000)

    same_error([alone.receive()], "Unavailable", [], "still waits for ranks 0, 2")


def dial(address):
    host, port = address.split(":")
    return socket.create_connection((host, int(port)), timeout=60)


def test_coordinator_that_ran_out_of_descriptors_accepts_workers_again(start_cluster):
    limit = 64
    cluster = start_cluster(
        prepare=lambda: resource.setrlimit(resource.RLIMIT_NOFILE, (limit, limit))
    )
    ranks = cluster.job(2)
    ranks.check_working()
    with contextlib.ExitStack() as stack:
        crowd = [stack.enter_context(dial(cluster.address)) for _ in range(limit)]
        assert crowd[-1].recv(1) == b""
        cluster.coordinator.wait_for_output("ulimit -n")  # Another thread writes the log.
        ranks.check_working()

    cluster.job(2).check_working()


def test_connection_that_never_speaks_is_closed(start_cluster):
    cluster = start_cluster(silence_timeout="200ms")

    with dial(cluster.address) as mute:
        wait_for(lambda: mute.recv(1 << 16) == b"", "the coordinator to hang up")


@pytest.mark.parametrize("read_at_last", [False, True])
def test_log_that_nobody_reads_holds_up_neither_jobs_nor_the_stop(
    processes, bin_dir, helper_bin_dir, read_at_last
):
    command = (bin_dir / "gradcoord", "serve", "--listen", "127.0.0.1:0")
    server = processes.start(*command, stderr=subprocess.PIPE)
    address = server.wait_for_output(r"listening on (\S+)\n").group(1)
    puppet = Puppet(processes, helper_bin_dir / "puppet")
    assert puppet.call("connect", address=address, job="j", rank=0, world_size=1).error is None
    for _ in range(4500):  # More than the pipe and the coordinator's queue hold.
        assert puppet.call("abort", reason="x" * 600).error.kind == "ArgumentError"
    assert puppet.call("barrier").error is None
    with server.popen.stderr as log:
        if read_at_last:
            assert any(line.startswith(b"gradcoord: dropped ") for line in log)
        server.send_signal(signal.SIGTERM)
        assert server.wait() == 0
