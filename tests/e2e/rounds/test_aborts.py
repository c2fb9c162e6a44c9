"""One rank's own error, or its abort, fails the round everywhere."""

import math
import signal

import pytest

from puppets import same_error, same_value, shard

pytest_plugins = ["puppet_fixtures"]

STEP = {"call": "finish_step", "gradients": {"w": [30.0, 40.0]}, "weight": 1.0}

LOCAL_ERRORS = {
    "abort": ({"call": "abort", "reason": "out of memory in layer 3"}, "out of memory in layer 3"),
    "infinite weight": ({"weight": math.inf}, "weight is inf"),
    "weight that is NaN": ({"weight": math.nan}, "weight is nan"),
    "negative count": ({"count": -2}, "count is -2"),
    "zero max_norm": ({"max_norm": 0.0}, "max_norm is 0"),
    "negative epsilon": ({"epsilon": -1.0}, "epsilon is -1"),
    "zero loss_scale": ({"loss_scale": 0.0}, "loss_scale is 0"),
}


def declare(ranks):
    same_value(ranks.declare(*[[shard("w", [2], replicas=len(ranks))]] * len(ranks)))
    return ranks


@pytest.mark.parametrize("name", LOCAL_ERRORS)
def test_local_error_fails_the_step_on_every_rank_and_the_next_one_works(cluster, name):
    change, phrase = LOCAL_ERRORS[name]
    ranks = declare(cluster.job(3))

    replies = ranks.call(None, [STEP, STEP, STEP | change])

    same_error(replies, "ArgumentError", [2], ranks[2].label, phrase)
    result = same_value(ranks.call(**STEP, loss_sum=2.0, count=2**61 + 1))
    assert (result.loss, result.weight, result.count) == (2, 3, 3 * (2**61 + 1))
    assert [puppet.failures for puppet in ranks] == [[], [], []]


@pytest.mark.parametrize("name", ["abort", "infinite weight"])
def test_local_error_reaches_busy_ranks_by_callback_and_then_by_their_call(start_cluster, name):
    change, phrase = LOCAL_ERRORS[name]
    ranks = declare(start_cluster(settle="100ms").job(3))

    failed = ranks[0].call(**STEP | change)

    error = same_error([failed], "ArgumentError", [0], phrase)
    assert [puppet.wait_for_failure() for puppet in ranks[1:]] == [error, error]
    assert same_error(ranks[1:].call(**STEP), "ArgumentError", [0]) == error
    ranks.check_working()
    assert [puppet.failures for puppet in ranks] == [[], [error], [error]]


def test_abort_that_follows_the_callback_returns_the_first_ranks_error(start_cluster):
    ranks = start_cluster(settle="100ms").job(2)
    first = ranks[0].call("abort", reason="bad batch")
    ranks[1].wait_for_failure()

    second = ranks[1].call("abort", reason="the engine was interrupted")

    assert "interrupted" not in same_error([first, second], "ArgumentError", [0], "batch").message
    ranks.check_working()


def test_aborts_on_two_ranks_name_both_with_their_reasons(cluster):
    ranks = cluster.job(3)
    each = [{"reason": "disk full"}, {"call": "barrier"}, {"reason": "bad batch"}]

    same_error(ranks.call("abort", each), "ArgumentError", [0, 2], "disk full", "bad batch")


def test_abort_with_a_long_and_unprintable_reason_still_fits_a_screen(cluster):
    ranks = cluster.job(2)
    each = [{"reason": "\x1b[2J\n" + "é" * 100_000}, {"call": "barrier"}]

    error = same_error(ranks.call("abort", each), "ArgumentError", [0], "ééé")

    assert error.message.isprintable()
    assert len(error.message) <= 20 * 80


def test_abort_reaches_a_rank_that_waits_for_a_key_by_callback(start_cluster):
    ranks = start_cluster(settle="100ms").job(2)
    ranks[1].send("get_key", key="address", timeout_ms=600_000)

    error = ranks[0].call("abort", reason="no port").error

    assert ranks[1].wait_for_failure() == error


def test_death_ends_a_wait_for_a_key(start_cluster):
    ranks = start_cluster(grace="0s").job(2)
    ranks[1].send("get_key", key="address", timeout_ms=600_000)

    ranks[0].process.send_signal(signal.SIGKILL)

    same_error([ranks[1].receive()], "MembershipChanged", [0])
