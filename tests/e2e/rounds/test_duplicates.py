"""Processes that claim what another has. Retries and stale messages are in tests/wire."""

from puppets import Ranks, same_error, same_value, shard

pytest_plugins = ["puppet_fixtures"]


def test_second_claim_on_a_rank_names_both_processes_and_leaves_the_holder_be(cluster):
    ranks = cluster.job(2)
    ranks[1].send("all_reduce", values=[1.0])
    cluster.wait_for_state(ranks.job, "waiting", [1])

    second = cluster.claim(ranks.job, 1, 2)

    same_error([second.receive()], "JoinError", [1], ranks[1].label, second.label)
    assert same_value([ranks[0].call("all_reduce", values=[2.0]), ranks[1].receive()]) == [3]
    assert [puppet.failures for puppet in ranks] == [[], []]
    assert cluster.status(ranks.job)["epoch"] == 1


def test_second_claim_while_the_job_forms_is_refused_and_the_job_still_forms(cluster):
    first = cluster.claim("forming", 0, 2)
    cluster.wait_for_state("forming", "joining", [0])

    second = cluster.claim("forming", 0, 2)

    same_error([second.receive()], "JoinError", [0], first.label, second.label)
    ranks = Ranks([first, cluster.claim("forming", 1, 2)])
    assert same_value(ranks.receive()) == 1
    ranks.check_working()


def test_connect_with_another_world_size_is_refused_and_the_job_still_forms(cluster):
    first = cluster.claim("sizes", 0, 2)
    cluster.wait_for_state("sizes", "joining", [0])

    odd = cluster.claim("sizes", 1, 3)

    phrases = (f"({odd.label}) gave world_size=3", "has world_size=2", first.label)
    same_error([odd.receive()], "JoinError", [1], *phrases)
    ranks = Ranks([first, cluster.claim("sizes", 1, 2)])
    assert same_value(ranks.receive()) == 1
    ranks.check_working()


def test_same_ranks_in_two_jobs_do_not_meet(cluster):
    one, other = cluster.job(2), cluster.job(2)
    one[0].send("all_reduce", values=[5.0])

    other.check_working()

    assert same_value([one[1].call("all_reduce", values=[7.0]), one[0].receive()]) == [12]


def test_name_of_a_job_that_has_ended_is_free_for_another_size(cluster):
    ranks = cluster.job(2)
    same_value(ranks.call("close"))

    assert same_value([cluster.claim(ranks.job, 0, 1).receive()]) == 1


def test_layout_and_group_of_an_old_epoch_are_refused_and_harm_nobody(cluster):
    ranks = cluster.job(2)
    same_value(ranks.declare([shard("w", [1])], []))
    ranks.call("group", name="both", ranks=[0, 1])
    ranks.check_rejoins()

    stale = [ranks[0].call("clip", gradients={"w": [9.0]}), ranks[0].call("barrier", group="both")]

    same_error(stale, "MembershipChanged", [0], "ended with epoch 1")
    ranks.check_working()


def test_key_set_again_keeps_its_first_value_and_names_its_setter(cluster):
    ranks = cluster.job(2)
    ranks[1].send("get_key", key="port", timeout_ms=60_000)
    same_value([ranks[0].call("set_key", key="port", value="4000") for _ in range(2)])
    assert ranks[1].receive().value == "4000"

    changed = ranks[1].call("set_key", key="port", value="5000")

    same_error([changed], "ArgumentError", [1], '"port"', ranks[0].label)
    assert same_value(ranks.call("get_key", key="port", timeout_ms=60_000)) == "4000"
