"""When one rank goes wrong, every rank stops and says which and why."""

import signal

import pytest

from training import (  # noqa: F401
    NO_RESTART,
    limit_files_to,
    read_log,
    sample_text,
    the_error,
    workers_fixture,
)

ENDLESS = ("--steps", 10**9, "--batch", 4)


@pytest.mark.parametrize(("victim", "replicas"), [(2, 1), (0, 2)])
def test_killed_worker_is_named_by_every_survivor(workers, serve, victim, replicas):
    address = serve().address
    flags = (*ENDLESS, "--replicas", replicas)
    ranks = [workers.start_rank(address, r, 4, *flags, env=NO_RESTART) for r in range(4)]
    workers.wait_for_lines(3)
    ranks.pop(victim).send_signal(signal.SIGKILL)
    for survivor in ranks:
        error = the_error(survivor)
        assert "MembershipChanged" in error and f"rank {victim}" in error
    assert len(read_log(workers.log)) >= 3


def test_killed_coordinator_stops_every_worker(workers, serve):
    server = serve()
    ranks = [workers.start_rank(server.address, r, 2, *ENDLESS, "--timeout", 2) for r in range(2)]
    workers.wait_for_lines(3)
    server.kill()
    for rank in ranks:
        assert server.address in the_error(rank)


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (("--seed", 5), "--seed: rank 1 has 5, but ranks 0, 2 have 1"),
        (("--replicas", 3), "--replicas: rank 1 has 3, but ranks 0, 2 have 1"),
        (("--checkpoint", "saved"), "--checkpoint: rank 1 has one, but ranks 0, 2 have none"),
        (("--data", "other.txt"), "--data: rank 1 has text with the fingerprint"),
    ],
)
def test_rank_with_other_input_is_named_before_any_step(workers, serve, tmp_path, flags, words):
    (tmp_path / "other.txt").write_text(sample_text().replace("the", "teh", 1), encoding="utf-8")
    address, named = serve().address, {"GRADCOORD_JOB": "run"}
    ranks = [
        workers.start_rank(address, r, 3, *(flags if r == 1 else ()), cwd=tmp_path, env=named)
        for r in range(3)
    ]
    for rank in ranks:
        assert words in the_error(rank)
    assert not workers.log.exists()


@pytest.mark.parametrize("steps", [1, 5], ids=["last step", "earlier step"])
def test_full_disk_under_the_log_reaches_every_rank(workers, serve, steps):
    address = serve().address
    flags = ("--steps", steps, "--log", "/dev/full")
    errors = [the_error(p) for p in [workers.start_rank(address, r, 3, *flags) for r in range(3)]]
    for error in errors:
        assert '"/dev/full" cannot be written: No space left on device' in error
    assert all("rank 0" in error for error in errors[1:])


def test_log_that_reaches_a_size_limit_keeps_whole_lines(workers, serve):
    worker = workers.start_rank(serve().address, 0, 1, *ENDLESS, prepare=limit_files_to(1000))
    assert "File too large" in the_error(worker)
    assert 0 < len(read_log(workers.log)) < 10


def test_rank_that_never_starts_times_the_others_out(workers, serve):
    assert "Unavailable" in the_error(workers.start_rank(serve().address, 0, 2, "--timeout", 0.5))
