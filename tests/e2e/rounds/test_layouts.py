"""Declarations that do not hold, and gradients that do not fit their layout."""

import pytest

from puppets import Tensor, View, same_error, same_value, shard

pytest_plugins = ["puppet_fixtures"]


def pieces(*indices, world, shape=(8,), **fields):
    return [[shard("w", list(shape), shard_rank=i, shard_world=world, **fields)] for i in indices]


def copies(count, **fields):
    return [[shard("w", [8], **fields)]] * count


WRONG_LAYOUTS = {
    "a rank leaves out its shard": ([*pieces(0, 1, 2, world=4), []], [3], "nobody holds shard 3"),
    "two ranks take one shard": (pieces(0, 1, 1, 3, world=4), [1, 2], "more than once"),
    "one copy lacks a shard": (
        [*pieces(0, 1, 0, world=2, replicas=2), []],
        [3],
        "fewer than 2 ranks hold shard 1",
    ),
    "more copies than declared": (copies(4, replicas=2), [0, 1, 2, 3], "declare replicas=4"),
    "fewer copies than declared": ([*copies(3, replicas=4), []], [3], "3 complete copies"),
    "shapes differ": (
        [*pieces(0, 1, world=4), *pieces(2, world=4, shape=(2, 4)), *pieces(3, world=4)],
        [2],
        "shape=[2, 4]",
    ),
    "replicas differ": (copies(1, replicas=2) + copies(3, replicas=4), [0], "gave replicas=2"),
    "frozen differs": (
        copies(3, replicas=4) + copies(1, replicas=4, frozen=True),
        [3],
        "gave frozen=true",
    ),
    "opinions are tied": (
        copies(2, replicas=4) + copies(2, replicas=4, frozen=True),
        [0, 1, 2, 3],
        "is declared in different ways",
    ),
    "holders of a shard own different elements": (
        copies(3, replicas=4) + copies(1, replicas=4, elements=7),
        [3],
        "gave elements=7",
    ),
    "shards do not total the shape": (pieces(0, 1, 2, 3, world=4, elements=3), [0, 1, 2, 3], "12"),
    "a negative extent": ([[], pieces(0, world=1, shape=(-1,))[0], [], []], [1], "negative"),
    "no replicas": ([[], [], *copies(1, replicas=0), []], [2], "replicas=0"),
    "a tied parameter is declared twice": ([[], [], [], [shard("w", [8])] * 2], [3], "twice"),
}


@pytest.mark.parametrize("name", WRONG_LAYOUTS)
def test_declare_that_does_not_hold_names_the_ranks_and_can_be_put_right(cluster, name):
    layouts, at_fault, phrase = WRONG_LAYOUTS[name]
    ranks = cluster.job(4)

    same_error(ranks.declare(*layouts), "LayoutError", at_fault, '"w"', phrase)

    same_value(ranks.declare(*pieces(0, 1, 2, 3, world=4)))
    assert same_value(ranks.step("measure", *[{"w": [3.0, 4.0]}] * 4)).norm == 10


def test_declare_of_copies_that_are_sharded_differently_counts_them_once(cluster):
    ranks = cluster.job(3)
    uneven = [pieces(i, world=2, shape=[3], replicas=2, elements=i + 1)[0] for i in (0, 1)]
    same_value(ranks.declare(*uneven, [shard("w", [3], replicas=2)]))

    replies = ranks.step("measure", {"w": [2.0]}, {"w": [3.0, 6.0]}, {"w": [2.0, 3.0, 6.0]})

    assert same_value(replies).norm == 7
    assert all(reply.unchanged for reply in replies)


SHARED = Tensor([10.0, 20.0, 30.0, 40.0])

WRONG_GRADIENTS = {
    "frozen": ({"gradients": {"a": [30.0, 40.0], "ice": [1.0]}}, '"ice", which is declared frozen'),
    "undeclared": ({"gradients": {"a": [30.0, 40.0], "new": [1.0]}}, '"new", which this rank did'),
    "another rank's": ({"gradients": {"first": [1.0, 1.0]}}, '"first", which this rank did'),
    "short": ({"gradients": {"a": [30.0]}}, '"a" has 1 element'),
    "long": ({"gradients": {"a": [1.0, 2.0, 3.0]}}, '"a" has 3 elements; expected 2'),
    "aliased": ({"gradients": {"a": View(SHARED, 0, 2), "b": View(SHARED, 0, 2)}}, "overlap"),
    "overlapping": ({"gradients": {"a": View(SHARED, 1, 2), "b": View(SHARED, 0, 2)}}, "overlap"),
    "written over another": (
        {"gradients": {"a": [1.0, 2.0], "b": View(SHARED, 0, 2)}, "out": {"a": View(SHARED, 1, 2)}},
        "overlap",
    ),
    "written to float16": (
        {"gradients": {"a": [1.0, 2.0]}, "out": {"a": Tensor([0.0, 0.0], "float16")}},
        "must be float32 or float64",
    ),
}


@pytest.fixture
def declared(cluster):
    ranks = cluster.job(3)
    middle = [shard("a", [2]), shard("b", [2]), shard("ice", [1], frozen=True)]
    same_value(ranks.declare([shard("first", [2])], middle, [shard("last", [1])]))
    return ranks


def clip_around(ranks, middle, **settings):
    each = [{"gradients": {"first": [3.0, 4.0]}}, middle, {"gradients": {"last": [12.0]}}]
    return ranks.call("clip", each, **settings)


@pytest.mark.parametrize("name", WRONG_GRADIENTS)
def test_clip_with_a_wrong_gradient_on_one_rank_writes_nothing_anywhere(declared, name):
    middle, phrase = WRONG_GRADIENTS[name]

    same_error(clip_around(declared, middle), "ArgumentError", [1], declared[1].label, phrase)

    replies = clip_around(declared, {"gradients": {}}, max_norm=6.5, epsilon=0.0)
    assert same_value(replies).norm == 13
    assert [reply.buffers for reply in replies] == [[[1.5, 2.0]], [], [[6.0]]]


def test_clip_of_neighbours_in_one_allocation_is_no_overlap(declared):
    flat = Tensor([0.0, 0.0, 0.0, 84.0])
    middle = {"gradients": {"a": View(flat, 2, 2), "b": View(flat, 0, 2)}}

    replies = clip_around(declared, middle, max_norm=42.5, epsilon=0.0)

    assert same_value(replies).norm == 85
    assert replies[1].buffers == [[0, 0, 0, 42]]


def test_clip_that_unscales_float16_needs_an_out_buffer_and_leaves_the_source(declared):
    middle = {"gradients": {"a": Tensor([2.0**-24, 0.0], "float16")}}
    settings = {"max_norm": 100.0, "loss_scale": 1024.0}
    same_error(clip_around(declared, middle, **settings), "ArgumentError", [1], "`out`")

    replies = clip_around(declared, middle | {"out": {"a": [9.0, 9.0]}}, **settings)

    assert replies[1].buffers == [[2.0**-24, 0], [2.0**-34, 0]]
