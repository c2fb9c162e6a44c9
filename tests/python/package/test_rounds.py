"""Connecting, scalar rounds, groups and errors."""

import logging
import math
import pickle
import threading

import numpy as np
import pytest

import gradcoord

from processes import wait_for


def test_scalar_rounds_are_exact_and_return_lists_of_floats(cluster):
    def body(job):
        return (
            job.all_reduce([[1e308, 1, -1e308][job.rank], job.rank], "sum", tag="eval"),
            job.all_reduce(np.array([job.rank], np.float32), "max"),
            job.all_reduce((v for v in [job.rank]), "min"),
            job.all_gather([job.rank, 7]),
            job.barrier(),
            (job.world_size, job.epoch),
        )

    wanted = ([1.0, 3.0], [2.0], [0.0], [[0.0, 7.0], [1.0, 7.0], [2.0, 7.0]], None, (3, 1))
    assert cluster(3, body) == [wanted] * 3


def test_group_has_its_own_ranks_and_order(cluster):
    def body(job):
        group = job.group(f"data{job.rank % 2}", ranks=[job.rank % 2 + 2, job.rank % 2])
        assert job.group(f"data{job.rank % 2}", group.ranks) is group
        for _ in range(job.rank % 2):
            group.barrier()
        result = group.rank, group.world_size, group.all_reduce([job.rank])
        job.barrier()
        return result

    assert cluster(4, body) == [(0, 2, [2]), (0, 2, [4]), (1, 2, [2]), (1, 2, [4])]


@pytest.mark.parametrize(
    ("arguments", "fact"),
    [
        ((["1"], "sum"), r"values\[0\] is '1'"),
        (([[1.0, 2.0]], "sum"), "one real number"),
        ((1.0, "sum"), "values is 1.0; it must be a list"),
        (([10**400], "sum"), "range of float64"),
        (([1j], "sum"), "one real number"),
        (([1.0], "mean"), 'it must be "sum", "max" or "min"'),
        (([1.0], "sum", 5), "the tag is 5"),
        (([1.0], "sum", "\ud800"), "valid Unicode"),
        (([0.0] * 5000, "sum"), "4096"),
    ],
)
def test_one_ranks_bad_argument_fails_the_round_for_all_and_the_next_works(
    cluster, arguments, fact
):
    def body(job):
        with pytest.raises(gradcoord.ArgumentError, match=fact) as caught:
            job.all_reduce(*(arguments if job.rank == 1 else ([1.0], "sum")))
        assert caught.value.ranks == [1]
        return job.all_reduce([1.0])

    assert cluster(2, body) == [[2.0]] * 2


def test_calls_that_differ_name_the_minority_until_all_rejoin(cluster):
    def body(job):
        layout = job.declare([])
        with pytest.raises(gradcoord.OrderError, match="reduction=max") as caught:
            job.all_reduce([1.0], "max" if job.rank == 2 else "sum")
        assert caught.value.ranks == [2]
        job.rejoin()
        with pytest.raises(gradcoord.MembershipChanged, match="Make it again"):
            layout.measure({})
        return job.epoch, job.all_reduce([1.0])

    assert cluster(3, body) == [(2, [3.0])] * 3


def test_watch_tells_a_busy_rank_of_an_abort_before_its_call_does(cluster):
    def body(job):
        told = []
        with job.watch(told.append):
            job.barrier()
            if job.rank == 1:
                wait_for(lambda: told)
            with pytest.raises(gradcoord.ArgumentError, match="out of data"):
                job.abort("out of data") if job.rank == 0 else job.barrier()
        job.barrier()
        return [(type(error), error.ranks) for error in told]

    assert cluster(2, body) == [[], [(gradcoord.ArgumentError, [0])]]


def test_stall_is_logged_once(serve, caplog):
    address = serve("--stall-warning", "100ms").address

    def rank(number):
        with gradcoord.connect(address, rank=number, world_size=3) as job:
            if number == 2:
                wait_for(lambda: caplog.records)
            job.barrier("eval")

    threads = [threading.Thread(target=rank, args=[number]) for number in range(3)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    (record,) = caplog.records
    assert (record.name, record.levelno) == ("gradcoord", logging.WARNING)
    assert "rank 2" in record.getMessage()


def test_keys_loss_and_scope(cluster):
    def body(job):
        job.set_key(f"k{job.rank}", b"\0\xff" if job.rank else "é")
        values = np.array([[4.0, math.nan], [2.5, 3.5]][job.rank], np.float32)
        loss = job.complete_loss(values, np.array([1.0, 2.0]), ~np.isnan(values))
        records = [gradcoord.ScopeRecord("gather", "data") for _ in range(2)]
        records.append(gradcoord.ScopeRecord("all_to_all", "experts", job.rank == 1, [0]))
        return job.get_key(f"k{1 - job.rank}"), loss.mean(), loss, job.agree_scope(records)

    first, second = cluster(2, body)
    assert (first[:2], second[:2]) == ((b"\0\xff", 1.0), ("é".encode(), 1.5))
    assert first[2] == gradcoord.CompletedLoss(4, 1, 10, 4, 3, 2.5)
    assert first[3] == second[3] == [True, False, True]


def test_totals_are_exact_survive_pickling_and_keep_nothing_that_is_refused():
    totals = gradcoord.LossTotals()
    for value in (1e308, 1.0, -1e308):
        totals.add(value, 0.5, 2**61)
    with pytest.raises(gradcoord.ArgumentError, match="weight is -1"):
        totals.add(1.0, -1.0)
    with pytest.raises(gradcoord.ArgumentError, match="count"):
        totals.add(1.0, 1.0, 2**61)
    with pytest.raises(gradcoord.ArgumentError, match=r"shape \[3\], and `values` has \[1, 3\]"):
        totals.add_terms(np.ones((1, 3)), np.ones(3))
    with pytest.raises(gradcoord.ArgumentError, match="not loss totals"):
        gradcoord.LossTotals.from_bytes(b"\xff\xff")
    copy = pickle.loads(pickle.dumps(totals))
    assert (copy.loss_sum, copy.weight, copy.count) == (1.0, 1.5, 3 * 2**61)


def test_environment_gives_the_address_job_and_place(serve, monkeypatch):
    address = serve().address
    variables = {"ADDRESS": f" {address}\r\n", "JOB": "run1 ", "RANK": "0", "WORLD_SIZE": "1"}
    for name, value in variables.items():
        monkeypatch.setenv(f"GRADCOORD_{name}", value)
    with gradcoord.connect() as job:
        assert (job.address, job.name, job.rank, job.world_size) == (address, "run1", 0, 1)
        with pytest.raises(gradcoord.JoinError, match="already held") as caught:
            gradcoord.connect()
        assert caught.value.ranks == [0]
    assert job.closed
    with pytest.raises(gradcoord.Unavailable, match="closed"):
        job.barrier()


@pytest.mark.parametrize(
    ("options", "fact"),
    [
        ({"address": "nowhere"}, "HOST:PORT"),
        ({"address": 7411}, "the address is 7411"),
        ({"rank": 2, "world_size": 2}, "rank 2 is not from 0 to 1"),
        ({"rank": 0.5, "world_size": 2}, "rank is 0.5"),
        ({"rank": 0, "world_size": 2**40}, "32-bit"),
        ({"world_size": 2}, "no rank is given"),
        ({"rank": 0, "world_size": 2}, "there is no address.*init_process_group"),
        ({"job": ""}, "job name"),
        ({"timeout": 0}, "timeout must be positive"),
        ({"timeout": math.nan}, "timeout is nan"),
    ],
)
def test_malformed_options_are_refused_at_once(options, fact):
    with pytest.raises(gradcoord.JoinError, match=fact):
        gradcoord.connect(**options)


def test_no_coordinator_is_unavailable_after_the_timeout(closed_address):
    with pytest.raises(gradcoord.Unavailable, match=closed_address):
        gradcoord.connect(closed_address, timeout=0.2)


def test_error_keeps_its_ranks_through_pickling():
    error = pickle.loads(pickle.dumps(gradcoord.StallError("slow", [2, 5])))
    assert (type(error), str(error), error.ranks) == (gradcoord.StallError, "slow", [2, 5])
