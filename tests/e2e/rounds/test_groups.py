"""Named subsets of a job's ranks, each with its own order of rounds."""

from puppets import same_error, same_value, shard

pytest_plugins = ["puppet_fixtures"]


def open_group(ranks, name, *members):
    """Returns the members, each of which has been told its place."""
    replies = ranks[members].call("group", name=name, ranks=list(members))
    places = [reply.error or (reply.value.rank, reply.value.world_size) for reply in replies]
    assert places == [(place, len(members)) for place in range(len(members))]
    return ranks[members]


def test_rounds_of_one_group_go_on_while_another_waits(cluster):
    ranks = cluster.job(4)
    even, odd = open_group(ranks, "even", 0, 2), open_group(ranks, "odd", 1, 3)
    odd[1].send("all_gather", group="odd", values=[3.0])

    for _ in range(3):
        even.check_working(group="even")

    odd[0].send("all_gather", group="odd", values=[1.0])
    assert same_value(odd.receive()) == [[1], [3]]
    ranks.check_working()


def test_step_of_a_group_names_the_jobs_ranks_rather_than_places(cluster):
    data = open_group(cluster.job(4), "data", 1, 2, 3)
    same_value(data.declare(*[[shard("w", [1], replicas=3)]] * 3, group="data"))
    four = {"w": [4.0]}

    same_error(data.step("clip", four, four, {"w": [9.0]}), "ReplicaError", [3], 'group "data"')

    result = same_value(data.step("clip", {"w": [float("nan")]}, four, four))
    assert (result.nonfinite_ranks, result.nonfinite_partition) == ([1], "w")


def test_mismatch_in_a_group_fails_only_that_group(cluster):
    ranks = cluster.job(4)
    three = open_group(ranks, "three", 1, 2, 3)

    replies = three.call("barrier", [{}, {}, {"tag": "odd"}], group="three")

    error = same_error(replies, "OrderError", [3], 'group "three"')
    ranks.check_working()
    assert ranks[0].failures == []
    assert same_error(three.call("barrier", group="three"), "OrderError", [3]) == error
    ranks.check_rejoins()
    open_group(ranks, "three", 1, 2, 3).check_working(group="three")


def test_group_opened_with_different_lists_fails_for_all_who_open_it(cluster):
    ranks = cluster.job(3)
    lists = [[0, 1, 2], [0, 1, 2], [1, 2]]

    replies = ranks.call("group", [{"ranks": listed} for listed in lists], name="data")

    same_error(replies, "OrderError", [2], 'group "data"', "ranks=[1")
    ranks.check_working()


def test_group_opened_by_an_outsider_is_refused_to_it_alone(cluster):
    ranks = cluster.job(3)
    pair = open_group(ranks, "pair", 0, 1)

    same_error([ranks[2].call("group", name="pair", ranks=[0, 1])], "ArgumentError", [2], "members")
    same_error([ranks[2].call("group", name="pair", ranks=[2])], "OrderError", [2], "that name")

    pair.check_working(group="pair")
    ranks.check_working()


def test_ranks_that_wait_on_each_other_in_a_ring_of_groups_are_told_the_cycle(cluster):
    ranks = cluster.job(4)
    for name, members in {"a": (0, 1), "b": (1, 2), "c": (0, 2)}.items():
        open_group(ranks, name, *members)

    # No timer of this coordinator runs out while the test waits.
    replies = ranks[:3].call("barrier", [{"group": name} for name in "abc"])

    names = [f'group "{name}"' for name in "abc"] + [puppet.label for puppet in ranks[:3]]
    error = same_error(replies, "OrderError", [0, 1, 2], "deadlocked", *names)
    assert ranks[3].wait_for_failure() == error
    ranks.check_rejoins()


def test_ranks_that_wait_on_each_other_in_a_group_and_the_job_are_deadlocked(cluster):
    ranks = open_group(cluster.job(2), "data", 0, 1)

    replies = ranks.call("barrier", [{"group": "data"}, {}])

    same_error(replies, "OrderError", [0, 1], "deadlocked", 'group "data"')


def test_chain_of_waits_without_a_cycle_is_no_deadlock(cluster):
    ranks = cluster.job(3)
    open_group(ranks, "a", 0, 1)
    open_group(ranks, "b", 1, 2)
    ranks[:2].send("barrier", [{"group": "a"}, {"group": "b"}])
    cluster.wait_for_round_age(ranks.job, "b", ms=200)  # Several looks for a deadlock.

    same_value([ranks[2].call("barrier", group="b"), ranks[1].receive()])

    same_value([ranks[1].call("barrier", group="a"), ranks[0].receive()])
