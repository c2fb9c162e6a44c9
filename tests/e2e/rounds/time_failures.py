"""Times how soon a failure reaches the other ranks, at default settings. CTest does not run it:

GRADCOORD_BUILD_DIR=build /usr/bin/python3 -m pytest -s tests/e2e/rounds/time_failures.py
"""

import signal
import statistics
import time

import pytest

from puppets import same_error

pytest_plugins = ["puppet_fixtures"]

WORLD_SIZE = 8
TRIALS = 10


def mismatch(cluster, ranks):
    """The last of `ranks` makes the wrong call once the others wait."""
    ranks[:-1].send("all_reduce", values=[1.0])
    cluster.wait_for_state(ranks.job, "waiting", list(range(len(ranks) - 1)))
    start = time.monotonic()
    ranks[-1].send("all_reduce", values=[1.0], reduction="max")
    replies = ranks.receive()
    same_error(replies, "OrderError", [len(ranks) - 1])
    return max(reply.at_s for reply in replies) - start


def mismatch_with_all_present(cluster):
    return mismatch(cluster, cluster.job(WORLD_SIZE))


def mismatch_with_one_absent(cluster):
    ranks = cluster.job(WORLD_SIZE)
    ranks.pop()
    return mismatch(cluster, ranks)


def sigkill(cluster):
    ranks = cluster.job(WORLD_SIZE)
    victim = ranks.pop()
    ranks.send("barrier")
    cluster.wait_for_state(ranks.job, "waiting", list(range(len(ranks))))
    start = time.monotonic()
    victim.process.send_signal(signal.SIGKILL)
    replies = ranks.receive()
    same_error(replies, "MembershipChanged", [len(ranks)])
    return max(reply.at_s for reply in replies) - start


def abort_while_the_others_are_busy(cluster):
    ranks = cluster.job(WORLD_SIZE)
    start = time.monotonic()
    error = same_error([ranks[0].call("abort", reason="timing")], "ArgumentError", [0])
    assert all(puppet.wait_for_failure() == error for puppet in ranks[1:])
    return time.monotonic() - start


@pytest.mark.parametrize(
    "trial",
    [mismatch_with_all_present, mismatch_with_one_absent, sigkill, abort_while_the_others_are_busy],
)
def test_time_until_the_last_rank_has_the_error(start_cluster, trial):
    cluster = start_cluster(base={})
    times_ms = []
    for _ in range(TRIALS):
        cluster.recycle()
        times_ms.append(1000 * trial(cluster))
    median, longest = statistics.median(times_ms), max(times_ms)
    print(f"\n{trial.__name__}: median {median:.1f} ms, longest {longest:.1f} ms")
