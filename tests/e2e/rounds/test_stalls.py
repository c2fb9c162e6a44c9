"""Ranks that die, freeze or never come."""

import signal

from puppets import same_error, same_value, shard

pytest_plugins = ["puppet_fixtures"]


def test_killed_rank_is_named_to_all_and_its_replacement_rejoins(start_cluster):
    cluster = start_cluster(grace="200ms")
    ranks = cluster.job(4)
    same_value(ranks.declare(*[[shard("w", [1], replicas=4)]] * 4))
    ranks[:2].send("clip", gradients={"w": [9.0]})

    ranks[3].process.send_signal(signal.SIGKILL)

    phrases = (f"rank 3 ({ranks[3].label}) died", "last entered round 1", "(declare)")
    error = same_error(ranks[:2].receive(), "MembershipChanged", [3], *phrases)
    assert ranks[2].wait_for_failure() == error
    assert ranks[2].call("barrier").error == error

    ranks[:3].send("rejoin")
    ranks[3] = cluster.claim(ranks.job, 3, 4)
    assert same_value(ranks.receive()) == 2
    ranks.check_working()


def test_replacement_that_comes_within_the_grace_waits_for_the_rank(start_cluster):
    cluster = start_cluster(grace="1s")
    ranks = cluster.job(2)
    replacement = cluster.job(1)[0]  # Started already, so that it comes at once.
    ranks[1].process.kill()
    cluster.wait_for_state(ranks.job, "working", [0])

    replacement.send("connect", address=cluster.address, job=ranks.job, rank=1, world_size=2)

    same_error([ranks[0].call("barrier")], "MembershipChanged", [1], ranks[1].label)
    assert same_value([ranks[0].call("rejoin"), replacement.receive()]) == 2


def test_frozen_rank_is_named_as_silent_and_is_fenced_when_it_wakes(start_cluster):
    cluster = start_cluster(silence_timeout="2s")
    ranks = cluster.job(3)
    ranks.check_working()
    frozen = ranks[1]
    frozen.freeze()

    replies = ranks[0, 2].call("barrier")

    phrases = (f"rank 1 ({frozen.label}) sent nothing for 2 s", "round 1", "(all_reduce)")
    same_error(replies, "MembershipChanged", [1], *phrases)
    ranks[0, 2].send("rejoin")
    ranks[1] = cluster.claim(ranks.job, 1, 3)
    assert same_value(ranks.receive()) == 2

    ranks[0, 2].send("all_reduce", values=[1.0])
    frozen.process.send_signal(signal.SIGCONT)
    same_error([frozen.call("all_reduce", values=[1000.0])], "MembershipChanged", [1])
    same_error([frozen.call("rejoin")], "JoinError", [1], ranks[1].label, frozen.label)
    ranks[1].send("all_reduce", values=[1.0])
    assert same_value(ranks.receive()) == [3]


def test_stuck_training_thread_brings_a_warning_and_then_a_stall_error(start_cluster):
    # Only its heartbeats keep the rank from being evicted as silent first.
    cluster = start_cluster(stall_warning="100ms", silence_timeout="2s", stall_timeout="2500ms")
    ranks = cluster.job(3)
    ranks.check_working()

    replies = ranks[:2].call("barrier", tag="eval")

    phrases = (f"for rank 2 ({ranks[2].label})", '"eval"', "last entered round 1", "(all_reduce)")
    error = same_error(replies, "StallError", [2], *phrases)
    # The rank that opened the round was there to be warned; the other may have come later.
    warnings = [text for puppet in ranks[:2] for text in puppet.warnings]
    assert 1 <= len(warnings) <= 2
    assert all(ranks[2].label in text for text in warnings)
    assert ranks[2].wait_for_failure() == error
    assert ranks[2].call("barrier", tag="eval").error == error
    ranks.check_rejoins()


def test_slow_rank_that_comes_after_the_warning_completes_the_round(start_cluster):
    ranks = start_cluster(stall_warning="100ms").job(2)
    ranks[0].send("all_reduce", values=[1.0])
    assert f"rank 1 ({ranks[1].label})" in ranks[0].wait_for_warning()

    ranks[1].send("all_reduce", values=[2.0])

    assert same_value(ranks.receive()) == [3]
    assert (ranks[0].failures, ranks[1].failures, ranks[1].warnings) == ([], [], [])
