"""In a fixed-size job the survivors wait for a rank to be restarted."""

import signal

import pytest

from training import epochs_of, steps_repeated, the_error, workers_fixture  # noqa: F401

SMALL = ("--batch", 8)


@pytest.fixture
def job(workers, serve):
    """`job(world_size, *flags)` starts every rank. Returns them, and what starts one again."""

    def make(world_size, *flags, **options):
        server = serve("--grace", "50ms")

        def start(rank):
            all_flags = (*SMALL, "--steps", 10**9, *flags)
            return workers.start_rank(server.address, rank, world_size, *all_flags, **options)

        ranks = [start(rank) for rank in range(world_size)]
        workers.wait_for_lines(12)
        start.server = server
        return ranks, start

    return make


def test_restarted_ranks_rejoin_from_the_checkpoint(workers, job, tmp_path):
    ranks, start = job(3, "--checkpoint", tmp_path / "saved", "--checkpoint-every", 5)
    for epoch, rank in enumerate((2, 0), start=1):
        ranks[rank].kill()
        ranks[rank] = start(rank)
        workers.wait_for_world(3, after_epoch=epoch)
    ranks[1].send_signal(signal.SIGTERM)
    assert [rank.wait() for rank in ranks] == [143] * 3
    assert "rejoining after MembershipChanged" in ranks[1].stdout and ranks[1].stderr == ""
    _, *later = epochs_of(workers.assert_unbroken(*SMALL))
    assert len(later) == 2 and all(first["step"] % 5 == 1 and first["step"] > 5 for first in later)


def test_ranks_stay_for_one_that_a_signal_stopped_if_it_will_be_replaced(workers, job, tmp_path):
    ranks, start = job(3, "--checkpoint", tmp_path / "saved", env={"GRADCOORD_REPLACES_RANKS": 1})
    for epoch, rank in enumerate((2, 0), start=1):
        ranks[rank].send_signal(signal.SIGTERM)
        assert ranks[rank].wait() == 143
        ranks[rank] = start(rank)
        workers.wait_for_world(3, after_epoch=epoch)
    for rank in ranks:
        rank.send_signal(signal.SIGTERM)
    assert [rank.wait() for rank in ranks] == [143] * 3, ranks
    assert steps_repeated(workers.assert_unbroken(*SMALL)) == 0


def test_restarted_rank_0_takes_the_state_from_its_replica(workers, job):
    (first, second), start = job(2, "--replicas", 2)
    first.kill()
    first = start(0)
    workers.wait_for_world(2, after_epoch=1)
    second.send_signal(signal.SIGTERM)  # With no checkpoint it still ends the process.
    assert second.wait() == -signal.SIGTERM
    first.kill()
    assert steps_repeated(workers.assert_unbroken(*SMALL)) == 0


def test_coordinator_that_comes_back_with_no_store_costs_no_step(workers, job, serve):
    ranks, start = job(3)
    start.server.kill()
    serve(listen=start.server.address)
    workers.wait_for_world(3, after_epoch=1)
    for rank in ranks:
        rank.kill()
    assert steps_repeated(workers.assert_unbroken(*SMALL)) == 0


@pytest.mark.parametrize("launcher_gives_up", [False, True])
def test_rank_that_never_returns_is_named_by_the_survivors(job, launcher_gives_up):
    (*survivors, victim), _ = job(3, "--timeout", 86400 if launcher_gives_up else 3)
    victim.kill()
    for survivor in survivors if launcher_gives_up else ():
        survivor.wait_for_output("waits for")
        survivor.send_signal(signal.SIGTERM)
    for survivor in survivors:
        error = the_error(survivor)
        assert "MembershipChanged" in error and "rank 2" in error
