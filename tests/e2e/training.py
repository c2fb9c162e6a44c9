"""Runs gradcoord-worker for the tests, and reads what it logs."""

import itertools
import json
import random
import resource

import pytest

from processes import wait_for

WORDS = "the a one rank holds sums clips every shard step gradient café 勾配 norm of"

# Learns faster than the default, at the price of agreement on tiny texts.
QUICK = ("--learning-rate", 0.01)

# As under `gradcoord run`: the survivors of a death report it, and do not wait.
NO_RESTART = {"GRADCOORD_NO_RESTART": 1}


def sample_text(lines=300):
    """Short lines of made-up sentences, with a few characters outside ASCII."""
    words = WORDS.split()
    draw = random.Random(1).random  # The one method whose sequence Python keeps stable.
    return "".join(
        " ".join(words[int(draw() * len(words))] for _ in range(1 + int(draw() * 8))) + ".\n"
        for _ in range(lines)
    )


def read_log(path):
    """The records of a log that must be strict JSON, in whole lines."""

    def refuse(constant):
        raise AssertionError(f"{constant} is not JSON")

    text = path.read_text()
    assert text.endswith("\n") or not text
    return [json.loads(line, parse_constant=refuse) for line in text.splitlines()]


def column(records, name):
    return [record[name] for record in records]


def assert_same_training(records, reference):
    assert column(records, "weight") == column(reference, "weight")
    assert column(records, "loss") == pytest.approx(column(reference, "loss"), rel=1e-4)


def steps_repeated(records):
    return len(records) - len(set(column(records, "step")))


def epochs_of(records):
    """The first record of each epoch."""
    return [next(group) for _, group in itertools.groupby(records, lambda r: r["epoch"])]


def limit_files_to(size):
    """For `prepare`: the disk is full, for that process, once a file has `size` bytes."""
    return lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (size, size))


def the_error(process):
    """The single line with which a worker failed."""
    assert process.wait() in (1, 2), process
    lines = process.stderr.splitlines()
    assert len(lines) == 1 and lines[0].startswith("gradcoord-worker: "), process
    return lines[0]


class Workers:
    """Starts workers on `data`, which holds the sample text, with `log` as their log.

    Later flags override earlier ones, so a test can give its own --data or --log.
    """

    def __init__(self, processes, bin_dir, folder):
        self._processes = processes
        self._launcher = bin_dir / "gradcoord"
        self.data = folder / "data.txt"
        self.log = folder / "log.jsonl"
        self.data.write_text(sample_text(), encoding="utf-8")
        self.command = (bin_dir / "gradcoord-worker", "--data", self.data, "--log", self.log)

    def launch(self, world_size, *flags, **options):
        """Starts `gradcoord run`."""
        launcher = (self._launcher, "run", "-n", world_size, "--")
        return self._processes.start(*launcher, *self.command, *flags, **options)

    def train(self, world_size, *flags):
        """Returns the log of a run that must succeed."""
        self.log.unlink(missing_ok=True)
        run = self.launch(world_size, *flags)
        assert run.wait() == 0, run
        return read_log(self.log)

    def logged_lines(self):
        return self.log.read_text().count("\n") if self.log.exists() else 0

    def wait_for_lines(self, count):
        wait_for(lambda: self.logged_lines() >= count, f"{count} lines in the log")

    def wait_for_step(self, condition=lambda record: True):
        """Returns a record that is logged from now on, and meets the condition."""
        start = self.logged_lines()

        def find():
            lines = self.log.read_text().split("\n")[start:-1] if self.log.exists() else []
            return next(filter(condition, map(json.loads, lines)), None)

        return wait_for(find, "a step")

    def wait_for_world(self, world_size, after_epoch=0):
        return self.wait_for_step(
            lambda record: record["world_size"] == world_size and record["epoch"] > after_epoch
        )

    def assert_unbroken(self, *flags):
        """Every step is in the log, each time as in an undisturbed run. Returns the log."""
        log = read_log(self.log)
        steps = column(log, "step")
        assert set(steps) == set(range(1, max(steps) + 1))
        unbroken = self.train(1, *flags, "--steps", max(steps))
        assert_same_training(log, [unbroken[step - 1] for step in steps])
        return log

    def start(self, *flags, **options):
        """Starts one worker, with no launcher to stop it when another fails."""
        return self._processes.start(*self.command, *flags, **options)

    def start_rank(self, address, rank, world_size, *flags, **options):
        env = {"GRADCOORD_ADDRESS": address, "RANK": rank, "WORLD_SIZE": world_size}
        env |= options.pop("env", {})
        return self.start(*flags, env=env, **options)


@pytest.fixture(name="workers")
def workers_fixture(processes, bin_dir, tmp_path):
    return Workers(processes, bin_dir, tmp_path)
