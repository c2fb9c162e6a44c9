"""Arguments that are far too large, and names that are not only text."""

import itertools
import tracemalloc

import numpy as np
import pytest

import gradcoord
from gradcoord import Accumulator, LossTotals, ScopeRecord, Shard

SIZE = 4_000_000
ARRAY = np.ones(SIZE, np.int8)
BYTES = bytearray(SIZE)
TEXT = "é" * SIZE
NUMBER = 1 << SIZE
NAME = "w\x1b[2J\r\x07\x9b"

OVERSIZED = {
    "all_reduce": lambda job: job.all_reduce(ARRAY),
    "rows": lambda job: job.all_reduce(ARRAY.reshape(2, -1)),
    "in a list": lambda job: job.all_reduce([BYTES]),
    "buffer": lambda job: job.all_reduce(memoryview(BYTES)),
    "endless": lambda job: job.all_gather(itertools.count()),
    "tag": lambda job: job.barrier(TEXT),
    "records": lambda job: job.agree_scope(itertools.repeat(ScopeRecord("a", "b"))),
    "inputs": lambda job: job.agree_scope([ScopeRecord("a", "b", inputs=ARRAY)]),
    "shards": lambda job: job.declare(ARRAY),
    "shape": lambda job: job.declare([Shard("w", ARRAY)]),
    "name": lambda job: job.declare([Shard(TEXT)]),
    "gradient's name": lambda job: job.declare([]).measure({TEXT: None}),
    "ranks": lambda job: job.group("all", range(10**30)),
    "value": lambda job: job.set_key("k", BYTES),
    "text value": lambda job: job.set_key("k", TEXT),
    "path": lambda job: job.restore_layout(TEXT),
    "number": lambda job: job.rejoin(NUMBER),
    "totals": lambda job: LossTotals.from_bytes(BYTES),
    "job": lambda job: gradcoord.connect(job=TEXT),
    "token": lambda job: gradcoord.connect(token=TEXT),
    "addresses": lambda job: gradcoord.connect(ARRAY),
}


@pytest.fixture(scope="module")
def job():
    with gradcoord.connect() as connected:
        yield connected


@pytest.mark.parametrize("call", OVERSIZED.values(), ids=OVERSIZED)
def test_oversized_argument_is_refused_before_it_is_copied(job, call):
    tracemalloc.start()
    try:
        with pytest.raises(gradcoord.Error, match=r"4000000|400000\d bits|the limit is"):
            call(job)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < SIZE / 8
    job.barrier()


def test_arguments_at_their_limits_are_taken(job):
    assert job.all_reduce(iter(ARRAY[:4096])) == job.all_reduce(ARRAY[:4096]) == [1] * 4096
    job.set_key("full", memoryview(BYTES)[: 2**20])
    assert len(job.get_key("full")) == 2**20
    assert job.declare([Shard("w", [1] * 16)]).shards[0].shape == (1,) * 16


@pytest.mark.parametrize(
    "call",
    [
        lambda: Accumulator({NAME: "many"}),
        lambda: Accumulator({NAME: -1}),
        lambda: Accumulator({"w": 1}).restore(NAME),
        lambda: gradcoord.clip({NAME: "text"}),
        lambda: gradcoord.clip({NAME: np.ma.ones(1)}),
    ],
)
def test_name_in_a_local_error_is_only_text(call):
    with pytest.raises(gradcoord.ArgumentError) as caught:
        call()
    assert str(caught.value).isprintable() and r"w\x1b[2J" in str(caught.value)
