"""The reference worker learns, and learns the same on any number of workers."""

import itertools
import math

import pytest

from training import (  # noqa: F401
    QUICK,
    assert_same_training,
    column,
    read_log,
    sample_text,
    the_error,
    workers_fixture,
)


def test_one_to_four_workers_and_replicas_learn_the_same(workers):
    alone = workers.train(1, *QUICK, "--steps", 50)
    assert column(alone, "step") == list(range(1, 51))
    assert alone[0]["loss"] == pytest.approx(math.log(257), abs=0.2)
    assert alone[-1]["loss"] < alone[0]["loss"] / 3
    assert len(set(column(alone, "weight"))) > 25
    assert column(alone, "clipped") == [norm > 1 for norm in column(alone, "grad_norm")]
    assert any(column(alone, "clipped"))

    for world_size, replicas in ((2, 1), (3, 1), (4, 1), (4, 2), (3, 3)):
        log = workers.train(world_size, *QUICK, "--steps", 50, "--replicas", replicas)
        assert_same_training(log, alone)
        assert column(log, "grad_norm") == pytest.approx(column(alone, "grad_norm"), rel=1e-4)
        assert {(r["world_size"], r["epoch"]) for r in log} == {(world_size, 1)}


def test_default_flags_halve_the_loss_in_50_steps(workers):
    log = workers.train(2, "--steps", 50)
    assert log[-1]["loss"] < log[0]["loss"] / 2


@pytest.mark.parametrize(
    ("content", "seed", "steps"),
    [(b"yes\nno\n", 1, 60), (b"a\nb\n", 2, 60), (b"ab\nba\n", 1, 300)],
)
def test_tiny_text_at_default_flags_learns_the_same(workers, content, seed, steps):
    workers.data.write_bytes(content)
    flags = ("--steps", steps, "--seed", seed)
    alone = workers.train(1, *flags)
    for world_size, microbatches in ((2, 1), (3, 2), (4, 1)):
        log = workers.train(world_size, *flags, "--microbatches", microbatches)
        assert_same_training(log, alone)


def test_any_number_of_workers_and_microbatches_learns_the_same(workers):
    flags = ("--steps", 20, "--batch", 16)
    splits = itertools.product((1, 2, 3, 4), (1, 2, 5))
    whole, *others = [workers.train(size, *flags, "--microbatches", n) for size, n in splits]
    for log in others:
        assert_same_training(log, whole)
        assert column(log, "grad_norm") == pytest.approx(column(whole, "grad_norm"), rel=1e-4)
    # Other rounding shows that the sums really were made in parts.
    assert others[0] != whole
    assert workers.train(1, *flags, "--accumulate", 2) == others[0]


def test_more_workers_than_documents_learn_the_same(workers):
    flags = ("--steps", 10, "--batch", 1)
    assert_same_training(workers.train(4, *flags), workers.train(1, *flags))


def test_one_byte_learned_by_heart_gives_the_same_small_loss(workers):
    workers.data.write_bytes(b"a")
    alone = workers.train(1, "--steps", 80)
    assert alone[-1]["loss"] < 0.2
    assert_same_training(workers.train(3, "--steps", 80), alone)


def test_each_setting_changes_the_run_and_a_repeat_does_not(workers):
    usual = workers.train(1, "--steps", 3)
    assert workers.train(1, "--steps", "+04")[:3] == usual
    for flags in (("--seed", 2), ("--learning-rate", 0.1), ("--max-norm", 0.01)):
        assert workers.train(1, "--steps", 3, *flags)[-1]["loss"] != usual[-1]["loss"], flags


def test_max_norm_none_clips_nothing(workers):
    workers.data.write_bytes(b"a")
    record = workers.train(1, "--steps", 1, "--max-norm", "none")[0]
    assert record["grad_norm"] > 1 and not record["clipped"]


def test_line_ends_and_marks_train_exactly_as_the_clean_file(workers):
    clean = workers.train(1, "--steps", 3)
    text = sample_text()
    for variant in (
        text.encode("utf-8-sig"),
        text.replace("\n", "\r\n").encode(),
        text.replace("\n", "\r").encode(),
        text.rstrip("\n").encode(),
        text.replace("\n", "\r\n").encode("utf-16"),
    ):
        workers.data.write_bytes(variant)
        assert workers.train(1, "--steps", 3) == clean, variant[:40]


@pytest.mark.parametrize(
    "content", [b"word " * 400_000, bytes(range(26, 256)) * 4], ids=["one huge line", "not UTF-8"]
)
def test_unusual_text_is_learned(workers, content):
    workers.data.write_bytes(content)
    log = workers.train(2, *QUICK, "--steps", 10, "--batch", 4)
    assert log[-1]["loss"] < log[0]["loss"] - 1


def test_second_run_appends_to_the_log(workers):
    first = workers.train(2, "--steps", 2)
    assert workers.launch(2, "--steps", 2).wait() == 0
    assert read_log(workers.log) == first + first


@pytest.mark.parametrize(("steps", "skips"), [(2, 1), (100, 3)])
def test_gradient_that_overflows_is_skipped_until_the_run_fails(workers, serve, steps, skips):
    address = serve().address
    flags = ("--steps", steps, "--learning-rate", "1e300")
    ranks = [workers.start_rank(address, rank, 2, *flags) for rank in range(2)]
    for rank in ranks:
        assert "the run diverged at step 2," in the_error(rank) and rank.returncode == 1
    log = read_log(workers.log)
    assert column(log, "skipped") == [False] + [True] * skips
    assert log[1]["grad_norm"] is None
    assert "step 2 skipped: the gradient of" in ranks[0].stdout
