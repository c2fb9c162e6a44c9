"""A run that stops, however it stops, goes on from its checkpoint as if it had not."""

import itertools
import random
import re
import shutil
import signal
import time
import zlib
from pathlib import Path

import pytest

from training import (  # noqa: F401
    NO_RESTART,
    QUICK,
    assert_same_training,
    column,
    limit_files_to,
    read_log,
    sample_text,
    the_error,
    workers_fixture,
)

# Made by `gradcoord run -n 3 -- gradcoord-worker --steps 12 --batch 4 --checkpoint DIR` on the
# sample text, at a learning rate of 0.01. It is never made again: later releases must load it.
VERSION_1 = Path(__file__).parents[2] / "data" / "checkpoint-v1"
SMALL = ("--batch", 4, *QUICK)
ENDLESS = ("--steps", 10**9)


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "saved" / "run"


@pytest.fixture
def at_step_12(folder):
    shutil.copytree(VERSION_1, folder)


@pytest.fixture
def start_ranks(workers, serve, folder):
    """Starts a new job that saves to `folder`. `last` has more flags for its last rank."""
    address = serve("--grace", "50ms").address
    numbers = itertools.count()

    def start(world_size, *flags, last=(), prepare_last=None):
        env = {"GRADCOORD_JOB": f"job{next(numbers)}"} | NO_RESTART
        flags = (*SMALL, "--checkpoint", folder, *flags)
        extras = [((), None)] * (world_size - 1) + [(last, prepare_last)]
        return [
            workers.start_rank(address, rank, world_size, *flags, *more, env=env, prepare=prepare)
            for rank, (more, prepare) in enumerate(extras)
        ]

    return start


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def shards(folder):
    return sorted(folder.glob("shard-*"))


def saved_steps(folder):
    return [int(path.name.split("-")[1]) for path in shards(folder)]


def test_run_resumed_at_other_world_sizes_matches_an_unbroken_run(workers, folder):
    flags = (*SMALL, "--checkpoint", folder, "--checkpoint-every", 5)
    log = workers.train(3, *flags, "--steps", 12)
    assert saved_steps(folder) == [12] * 3
    log += workers.train(2, *flags, "--steps", 20, "--microbatches", 3)
    log += workers.train(4, *flags, "--steps", 26, "--replicas", 2)
    assert saved_steps(folder) == [26] * 2
    log += workers.train(1, *flags, "--steps", 30)
    assert column(log, "step") == list(range(1, 31))
    assert_same_training(log, workers.train(3, *SMALL, "--steps", 30))


def test_run_resumed_at_the_same_world_size_matches_bit_for_bit(workers, folder):
    flags = (*SMALL, "--checkpoint", folder)
    log = workers.train(3, *flags, "--steps", 7) + workers.train(3, *flags, "--steps", 15)
    assert log == workers.train(3, *SMALL, "--steps", 15)


def test_checkpoint_of_version_1_continues_and_other_files_stay(workers, folder, at_step_12):
    (folder / "shard-notes.txt").write_text("mine")
    run = workers.launch(2, *SMALL, "--checkpoint", folder, "--steps", 20)
    assert run.wait() == 0, run
    assert f'resuming after step 12, from the checkpoint in "{folder}"\n' in run.stdout
    assert (folder / "shard-notes.txt").read_text() == "mine"
    log = read_log(workers.log)
    assert_same_training(log, workers.train(1, *SMALL, "--steps", 20)[12:])


@pytest.mark.parametrize("steps", [12, 5])
def test_run_that_is_already_there_says_so(workers, folder, at_step_12, steps):
    run = workers.launch(2, *SMALL, "--checkpoint", folder, "--steps", steps)
    assert run.wait() == 0, run
    assert re.fullmatch(f"nothing to train: .* at step 12, and --steps is {steps}\n", run.stdout)
    assert contents(folder) == contents(VERSION_1) and not workers.log.exists()


def test_run_killed_at_random_moments_always_resumes_and_ends_equal(workers, folder, start_ranks):
    draw = random.Random(4)
    for _ in range(12):
        lines = workers.logged_lines()
        ranks = start_ranks(draw.randint(1, 3), *ENDLESS, "--checkpoint-every", 1)
        workers.wait_for_lines(lines + 2)
        time.sleep(draw.random() * 0.02)  # The moment, which is not a wait for anything.
        draw.shuffle(ranks)
        victims = ranks[: draw.choice((1, len(ranks)))]
        for victim in victims:
            victim.kill()
        for survivor in ranks[len(victims) :]:
            assert "MembershipChanged" in the_error(survivor)

    steps = read_log(workers.log)[-1]["step"] + 3
    assert [rank.wait() for rank in start_ranks(2, "--steps", steps)] == [0, 0]
    assert saved_steps(folder) == [steps] * 2 and len(contents(folder)) == 3
    log = read_log(workers.log)
    # At most the step in flight is repeated.
    assert all(b - a in (0, 1) for a, b in itertools.pairwise(column(log, "step")))
    unbroken = workers.train(1, *SMALL, "--steps", steps)
    assert_same_training(log, [unbroken[step - 1] for step in column(log, "step")])


@pytest.mark.parametrize(("name", "rank"), [("SIGTERM", 3), ("SIGINT", 0), ("SIGHUP", 1)])
def test_signal_to_one_rank_saves_and_stops_all(workers, folder, start_ranks, name, rank):
    ranks = start_ranks(4, *ENDLESS, "--replicas", 2, "--checkpoint-every", 10**9)
    workers.wait_for_lines(3)
    ranks[rank].send_signal(getattr(signal, name))
    codes = [128 + (getattr(signal, name) if r == rank else signal.SIGTERM) for r in range(4)]
    assert [process.wait() for process in ranks] == codes, ranks
    assert all(process.stderr == "" for process in ranks)
    log = read_log(workers.log)
    assert f"stopped by a signal after step {len(log)}, which is saved" in ranks[0].stdout
    flags = (*SMALL, "--steps", len(log) + 2)
    log += workers.train(1, *flags, "--checkpoint", folder)
    assert_same_training(log, workers.train(1, *flags))


def test_hangup_that_was_ignored_does_not_stop_the_run(workers, start_ranks):
    (rank,) = start_ranks(
        1, *ENDLESS, prepare_last=lambda: signal.signal(signal.SIGHUP, signal.SIG_IGN)
    )
    workers.wait_for_lines(1)
    rank.send_signal(signal.SIGHUP)
    workers.wait_for_lines(workers.logged_lines() + 5)
    assert rank.returncode is None


@pytest.mark.parametrize(("steps", "every"), [(6, 100), (6, 1), (2, 1), (1, 100)])
def test_run_that_diverges_saves_nothing(folder, start_ranks, steps, every):
    flags = ("--learning-rate", "1e30", "--steps", steps, "--checkpoint-every", every)
    for rank in start_ranks(2, *flags):
        assert "the run diverged at step 2," in the_error(rank) and rank.returncode == 1
    assert list(contents(folder)) == ["manifest.gcd"]


def test_run_that_diverges_later_keeps_its_last_usable_checkpoint(workers, folder, start_ranks):
    flags = ("--learning-rate", "1e6", "--checkpoint-every", 1)
    errors = [the_error(rank) for rank in start_ranks(2, *flags)]
    step = int(re.search(r"diverged at step (\d+)", errors[0]).group(1))
    # The step before made the broken state.
    assert step > 2 and saved_steps(folder) == [step - 2] * 2
    before = contents(folder)
    assert [the_error(rank) for rank in start_ranks(2, *flags)] == errors
    assert contents(folder) == before


def test_signal_without_a_checkpoint_ends_the_process(workers, serve):
    worker = workers.start_rank(serve().address, 0, 1, *SMALL, *ENDLESS)
    workers.wait_for_lines(1)
    worker.send_signal(signal.SIGTERM)
    assert worker.wait() == -signal.SIGTERM


def with_version_2(content):
    body = content[:24] + (2).to_bytes(4, "little") + content[28:-4]
    return body + zlib.crc32(body).to_bytes(4, "little")


DAMAGE = {
    "it is truncated": lambda content: content[:-10],
    "it is corrupt": lambda content: content[:100] + bytes([content[100] ^ 1]) + content[101:],
    "it is not a gradcoord file": lambda content: b"PK" + content[2:],
    "its format version is 2": with_version_2,
}


@pytest.fixture
def assert_refused(workers, folder, start_ranks):
    def check(path, words, *flags, **options):
        workers.log.write_text('{"step":12}\n')
        before = contents(folder)
        for rank in start_ranks(2, *flags, **options):
            error = the_error(rank)
            assert str(path) in error and words in error
        assert contents(folder) == before and workers.log.read_text() == '{"step":12}\n'

    return check


@pytest.mark.parametrize("target", ["manifest.gcd", "shard-*-2.gcd"])
def test_damaged_or_missing_file_is_refused_by_name(folder, at_step_12, assert_refused, target):
    (path,) = folder.glob(target)
    content = path.read_bytes()
    for words, damage in DAMAGE.items():
        path.write_bytes(damage(content))
        assert_refused(path, words)
    path.unlink()
    assert_refused(path, "it is missing" if target == "manifest.gcd" else "No such file")


def test_file_in_the_place_of_another_is_refused(workers, folder, at_step_12, assert_refused):
    twin = folder.with_name("twin")  # The same step of the same training, from another attempt.
    workers.train(3, *SMALL, "--steps", 12, "--checkpoint", twin)
    first, second, _ = shards(folder)
    for source, words in (
        (shards(twin)[1], "it is from another checkpoint"),
        (first, "it is another shard"),
        (folder / "manifest.gcd", 'it holds a "checkpoint", not a "checkpoint shard"'),
    ):
        shutil.copyfile(source, second)
        assert_refused(second, words)


def test_checkpoint_of_other_training_is_refused(workers, folder, at_step_12, assert_refused):
    manifest = folder / "manifest.gcd"
    for flag, saved, now in (
        ("--seed", 1, 2),
        ("--batch", 4, 5),
        ("--learning-rate", 0.01, 0.02),
        ("--max-norm", 1, "none"),
    ):
        assert_refused(manifest, f"made with {flag} {saved}, and this run has {now}", flag, now)
    workers.data.write_text(sample_text(299), encoding="utf-8")
    assert_refused(manifest, "made with --data")


def test_ranks_with_separate_directories_are_refused(workers, folder, at_step_12, assert_refused):
    other = folder.with_name("other")
    last = ("--checkpoint", other)
    assert_refused(other, "must be one shared directory", last=last)
    workers.train(1, *SMALL, "--steps", 2, *last)
    assert_refused("--checkpoint", "has step 12 where rank 1 has step 2", last=last)


def test_directory_of_a_running_job_is_refused(workers, folder, start_ranks):
    (running,) = start_ranks(1, *ENDLESS)
    workers.wait_for_lines(1)
    for rank in start_ranks(2):
        assert f'"{folder}" is in use by another run' in the_error(rank)
    assert running.returncode is None


def test_rank_that_cannot_write_stops_all_before_a_step(workers, folder, at_step_12, start_ranks):
    first, last = start_ranks(2, prepare_last=limit_files_to(0))
    assert re.search(f'rank 1 .*cannot save "{folder}/.*File too large', the_error(first))
    assert last.wait() == 1
    assert contents(folder) == contents(VERSION_1) and not workers.log.exists()


@pytest.mark.parametrize("world_size", [1, 3])
def test_full_disk_leaves_the_last_checkpoint(workers, folder, at_step_12, start_ranks, world_size):
    for rank in start_ranks(world_size, "--steps", 14, prepare_last=limit_files_to(50_000)):
        assert re.search(f'cannot save "{folder}/shard-14-.*File too large', the_error(rank))
    assert contents(VERSION_1).items() <= contents(folder).items()
    log = workers.train(1, *SMALL, "--steps", 14, "--checkpoint", folder)
    assert column(log, "step") == [13, 14] and saved_steps(folder) == [14]
