"""A pool of reference workers, and the undisturbed runs that it must agree with."""

import json
import random

import verdict
from deployment import MAX_WORKERS, MIN_WORKERS, WORKER_TIMEOUT_S, Deployment, Violation

TOLERANCE = 1e-4


def write_text(path):
    """Too much to learn by heart, so that every update matters to the end."""
    draw = random.Random(1).random  # The one method whose sequence Python keeps stable.

    def pick(choices):
        return choices[int(draw() ** 2 * len(choices))]

    syllables = [c + v for c in "tnsrldmkpbgvfzh" for v in ("e", "a", "o", "i", "u", "an", "er")]
    words = ["".join(pick(syllables) for _ in range(1 + int(draw() * 3))) for _ in range(3000)]
    lines = (" ".join(pick(words) for _ in range(2 + int(draw() * 6))) for _ in range(20000))
    path.write_text(".\n".join(lines))


class ReferencePool(Deployment):
    def __init__(self, *place, seed):
        super().__init__(*place)
        write_text(text := self._folder / "data.txt")
        flags = ("--data", text, "--batch", 8, "--seed", seed % 2**64)
        self._worker = (self._bin_dir / "gradcoord-worker", *flags)

    def describe_job(self):
        return f"--replicas {1 + self._number % 2}"

    def check(self, logs):
        steps = max(record["step"] for log in logs.values() for record in log)
        alone, several = (self._train_undisturbed(n, steps) for n in (1, MAX_WORKERS - 1))
        rounding, _ = verdict.worst_error(several, alone)
        tolerance = max(TOLERANCE, rounding)
        error = max(verdict.check(name, log, alone, tolerance) for name, log in logs.items())
        return (
            f"worst relative error of a loss: {error:.1e}; allowed: {tolerance:.1e}\n"
            f"between undisturbed runs of 1 and {MAX_WORKERS - 1} workers: {rounding:.1e}"
        )

    def _start_worker(self, host, address, steps):
        return self._processes.start(
            *(*self.network.enter(host), *self._worker, *self.describe_job().split()),
            *("--min-workers", MIN_WORKERS, "--max-workers", MAX_WORKERS),
            *("--checkpoint", self.disk.path / self._job, "--checkpoint-every", 10),
            *("--log", self._log, "--steps", steps),
            *("--address", address, "--timeout", WORKER_TIMEOUT_S),
            env={"GRADCOORD_JOB": self._job},
        )

    def _train_undisturbed(self, world_size, steps):
        log = self._folder / f"calm{world_size}.jsonl"
        launcher = (self._bin_dir / "gradcoord", "run", "-n", world_size, "--")
        run = self._processes.run(
            *launcher, *self._worker, "--steps", steps, "--log", log, timeout=60 + steps / 10
        )
        if run.returncode != 0:
            raise Violation(f"an undisturbed run failed: {run}")
        return [json.loads(line) for line in log.read_text().splitlines()]
