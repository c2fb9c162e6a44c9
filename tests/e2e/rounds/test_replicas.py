"""Copies of a partition are compared at every step."""

import pytest

from puppets import same_error, same_value, shard

pytest_plugins = ["puppet_fixtures"]

EQUAL = {"bias": [12.0], "norm": [3.0, 4.0]}
DRIFTED = EQUAL | {"norm": [3.0, 5.0]}


@pytest.fixture
def ranks(cluster):
    four = cluster.job(4)
    layout = [shard("bias", [1], replicas=4), shard("norm", [2], replicas=4)]
    same_value(four.declare(*[layout] * 4))
    return four


@pytest.mark.parametrize("call", ["measure", "clip", "finish_step"])
def test_step_with_one_drifted_copy_names_the_partition_and_the_odd_rank(ranks, call):
    assert same_value(ranks.step("clip", *[EQUAL] * 4)).norm == 13

    replies = ranks.step(call, EQUAL, EQUAL, DRIFTED, EQUAL, weight=1.0, step=7)

    error = same_error(replies, "ReplicaError", [2], "step 7", '"norm"', ranks[2].label)
    assert "bias" not in error.message
    assert same_value(ranks.step("clip", *[EQUAL] * 4)).norm == 13


def test_step_with_a_copy_that_has_no_gradient_names_its_rank(ranks):
    replies = ranks.step("clip", {"bias": [12.0]}, EQUAL, EQUAL, EQUAL)

    same_error(replies, "ReplicaError", [0], '"norm"', "has no gradient")


def test_step_with_no_gradient_on_any_copy_is_no_error(ranks):
    assert same_value(ranks.step("clip", *[{"bias": [12.0]}] * 4)).norm == 12


def test_step_with_slices_declared_as_copies_names_them_all(ranks):
    slices = [EQUAL | {"norm": [1.0 + rank, 0.0]} for rank in range(4)]

    same_error(ranks.step("clip", *slices), "ReplicaError", [0, 1, 2, 3], "different names")


def test_step_with_drifts_that_cancel_in_the_total_is_still_caught(ranks):
    swapped = {"bias": [5.0], "norm": [12.0, 0.0]}

    replies = ranks.step("clip", EQUAL, swapped, EQUAL, EQUAL)

    same_error(replies, "ReplicaError", [1], "2 partitions differ")


def test_step_with_a_drift_inside_the_tolerance_passes(ranks):
    gradients = (EQUAL, EQUAL, EQUAL, EQUAL | {"norm": [3.75, 5.0]})  # A fifth apart.
    same_error(ranks.step("measure", *gradients, replica_tolerance=0.195), "ReplicaError", [3])

    assert same_value(ranks.step("measure", *gradients, replica_tolerance=0.205)).warning == ""


@pytest.mark.parametrize("check", ["warn", "off"])
def test_step_with_a_drifted_copy_and_a_lenient_check_clips_with_their_mean(ranks, check):
    odd = {"bias": [12.0], "norm": [14.0, 13.0]}  # (3 * 25 + 365) / 4 + 144 = 254

    replies = ranks.step("clip", EQUAL, odd, EQUAL, EQUAL, replica_check=check)

    result = same_value(replies)
    assert result.norm == pytest.approx(254**0.5, rel=1e-15)
    assert not any(reply.unchanged for reply in replies)
    if check == "warn":
        assert '"norm"' in result.warning
        assert f"rank 1 ({ranks[1].label})" in result.warning
    else:
        assert result.warning == ""


def test_step_with_a_drifted_shard_of_hybrid_sharding_names_only_its_holders(cluster):
    ranks = cluster.job(4)
    layouts = [[shard("w", [2], shard_rank=r % 2, shard_world=2, replicas=2)] for r in range(4)]
    same_value(ranks.declare(*layouts))

    replies = ranks.step("clip", {"w": [3.0]}, {"w": [4.0]}, {"w": [3.0]}, {"w": [8.0]})

    same_error(replies, "ReplicaError", [1, 3], 'shard 1 of partition "w"')


def test_step_with_copies_sharded_differently_compares_their_totals(cluster):
    ranks = cluster.job(4)
    halves = [[shard("w", [2], shard_rank=r, shard_world=2, replicas=3)] for r in range(2)]
    same_value(ranks.declare(*halves, *[[shard("w", [2], replicas=3)]] * 2))
    whole = {"w": [3.0, 4.0]}
    assert same_value(ranks.step("clip", {"w": [3.0]}, {"w": [4.0]}, whole, whole)).norm == 5

    replies = ranks.step("clip", {"w": [3.0]}, {"w": [8.0]}, whole, whole)

    same_error(replies, "ReplicaError", [0, 1], '"w"')
