"""Ranks that make different calls, or the same call with different settings."""

import math

import pytest

from puppets import same_error, same_value, shard

pytest_plugins = ["puppet_fixtures"]

SUM = {"call": "all_reduce", "values": [1.0]}
STEP = {"call": "finish_step", "gradients": {"w": [30.0]}, "weight": 1.0, "step": 8}

# What most ranks call, how the odd one differs, and how the message shows each.
MISMATCHES = {
    "operation": (SUM, {"call": "all_gather"}, "all_reduce()", "all_gather()"),
    "reduction": (SUM, {"reduction": "max"}, "reduction=sum", "reduction=max"),
    "tag": (SUM | {"tag": "loss"}, {"tag": "tokens"}, 'tag="loss"', 'tag="tokens"'),
    "length": (SUM, {"values": [1.0, 2.0]}, "length=1", "length=2"),
    "skipped step": (STEP, {"call": "barrier"}, "finish_step()", "barrier()"),
    "kind of step": (STEP, {"call": "clip"}, "finish_step()", "clip()"),
    "layout": (STEP, {"layout": "other"}, "layout=1", "layout=2"),
    "step": (STEP, {"step": 9}, "step=8", "step=9"),
    "max_norm": (STEP, {"max_norm": 0.5}, "max_norm=1", "max_norm=0.5"),
    "epsilon": (STEP | {"epsilon": 0.25}, {"epsilon": 0.5}, "epsilon=0.25", "epsilon=0.5"),
    "loss_scale": (STEP, {"loss_scale": 2.0}, "loss_scale=1", "loss_scale=2"),
    "loss_replicas": (STEP, {"loss_replicas": 3}, "loss_replicas=1", "loss_replicas=3"),
    "replica_check": (STEP, {"replica_check": "off"}, "replica_check=error", "replica_check=off"),
}


def test_calls_that_match_give_every_rank_the_exact_answer(cluster):
    ranks = cluster.job(3)
    rows = [[1e300, math.inf, math.nan], [1.0, 2.0, 1.0], [-1e300, -0.5, 2.0]]
    each = [{"values": row} for row in rows]

    answers = [
        same_value(ranks.call("all_reduce", each, reduction=r)) for r in ("sum", "max", "min")
    ]

    assert str(answers) == "[[1.0, inf, nan], [1e+300, inf, nan], [-1e+300, -0.5, nan]]"
    assert str(same_value(ranks.call("all_gather", each))) == str(rows)


@pytest.mark.parametrize("name", MISMATCHES)
def test_call_that_differs_on_one_rank_names_it_and_stands_until_rejoin(cluster, name):
    usual, change, shown_usual, shown_odd = MISMATCHES[name]
    ranks = cluster.job(3)
    for layout in ("", "other"):
        same_value(ranks.declare(*[[shard("w", [1], replicas=3)]] * 3, layout=layout))

    replies = ranks.call(None, [usual, usual | change, usual])

    error = same_error(replies, "OrderError", [1], "round 3", ranks[1].label)
    assert error.message.index(shown_odd) < error.message.index("rank 0")
    assert error.message.index(shown_usual) > error.message.index("rank 0")
    assert same_error(ranks.call("barrier"), "OrderError", [1]) == error
    assert [puppet.failures for puppet in ranks] == [[error]] * 3
    ranks.check_rejoins()


def test_call_that_differs_on_the_first_rank_to_arrive_still_names_the_minority(cluster):
    ranks = cluster.job(3)
    ranks[0].send("barrier")
    cluster.wait_for_state(ranks.job, "waiting", [0])

    ranks[1:].send(**SUM)

    same_error(ranks.receive(), "OrderError", [0])


def test_calls_that_differ_in_a_tie_name_every_rank(cluster):
    ranks = cluster.job(4)

    replies = ranks.call("barrier", [{"tag": tag} for tag in ("train", "eval") * 2])

    same_error(replies, "OrderError", [0, 1, 2, 3], 'tag="train"', 'tag="eval"')


def test_mismatch_at_default_settings_does_not_wait_for_a_rank_that_never_comes(start_cluster):
    ranks = start_cluster(base={}).job(3)

    # The wait for a reply gives up long before the default stall timeout.
    replies = ranks[:2].call(None, [SUM, SUM | {"reduction": "max"}])

    error = same_error(replies, "OrderError", [0, 1], "reduction=max")
    assert ranks[2].wait_for_failure() == error
    assert ranks[2].call(**SUM).error == error
    ranks.check_rejoins()


@pytest.mark.parametrize("when", ["before the round", "during the round"])
def test_rank_that_leaves_early_is_named_to_those_that_wait_on_it(cluster, when):
    ranks = cluster.job(3)
    ranks.check_working()
    if when == "during the round":
        ranks[:2].send("barrier", tag="batch")
        cluster.wait_for_state(ranks.job, "waiting", [0, 1])

    ranks[2].call("close")

    replies = ranks[:2].receive() if ranks[0].busy else ranks[:2].call("barrier", tag="batch")
    phrases = (f"rank 2 ({ranks[2].label}) left", '"batch"', "last entered round 1")
    same_error(replies, "OrderError", [2], *phrases)


def test_rank_that_leaves_after_its_last_round_alarms_nobody(cluster):
    ranks = cluster.job(2)
    ranks.check_working()

    ranks[0].call("close")

    same_value([ranks[1].call("set_key", key="still", value="here")])
    assert ranks[1].failures == []
    same_error([ranks[0].call("barrier")], "Unavailable", [], "is closed")


def test_rejoin_of_one_rank_tells_those_in_a_round_to_rejoin_too(cluster):
    ranks = cluster.job(3)
    ranks[:2].send("barrier")

    ranks[2].send("rejoin")

    same_error(ranks[:2].receive(), "MembershipChanged", [2], "called rejoin")
    ranks[:2].send("rejoin")
    assert same_value(ranks.receive()) == 2
    ranks.check_working()
