"""The right rank is named for any fault, and none in a healthy job.

scripts/check-culprits runs many more seeds.
"""

import contextlib
import json
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from culprit_trials import Trial, train

from elastic_support import Pool
from processes import wait_for

AT_ONCE = 4  # They mostly wait, and are each other's load.
STARTING = threading.Lock()
REFERENCE_FAULTS = {"hang": "hang", "slow": "slow", "nan": "nan", "crash": "raise"}


class Trials:
    def __init__(self, server, processes, build_dir, folder):
        self.server, self.processes, self.build_dir, self.folder = (
            server,
            processes,
            build_dir,
            folder,
        )
        (folder / "text").write_text("".join(f"line {n * n} of the text\n" for n in range(200)))

    def status(self, trial):
        command = self.build_dir / "bin" / "gradcoord", "status", "--address", self.server.address
        output = subprocess.run(
            [*command, "--job", f"trial{trial.seed}", "--json"], capture_output=True, check=True
        ).stdout
        return json.loads(output)["jobs"][0]

    def run(self, trial):
        """Returns the job's history once it has ended, and what its other ranks wrote."""
        folder = self.folder / str(trial.seed)
        folder.mkdir()
        start = self._reference if trial.engine == "reference" else self._torch
        with start(trial, folder) as has_ended:
            awaited = [
                r for r in range(trial.world_size) if (trial.fault, r) != ("hang", trial.rank)
            ]
            wait_for(lambda: all(map(has_ended, awaited)), lambda: str(self.status(trial)), 120)
        wait_for(lambda: time.sleep(0.2) or self.status(trial)["state"] == "ended", "the job's end")
        told = [json.loads(path.read_text()) for path in folder.glob("*/[eo]r[ri]*")]
        return self.status(trial)["history"], told

    @contextlib.contextmanager
    def _torch(self, trial, folder):
        with contextlib.closing(Pool(folder)) as pool:
            with STARTING:
                for rank in range(trial.world_size):
                    pool.add(train, trial, rank, self.server.address)
            yield lambda rank: not pool.workers[rank].process.is_alive()

    @contextlib.contextmanager
    def _reference(self, trial, folder):
        command = self.build_dir / "bin" / "gradcoord-worker", "--data", self.folder / "text"
        job = {"GRADCOORD_ADDRESS": self.server.address, "GRADCOORD_JOB": f"trial{trial.seed}"}
        job |= {"WORLD_SIZE": trial.world_size, "GRADCOORD_NO_RESTART": 1}
        fault = (
            "kill"
            if trial.fault == "crash" and trial.is_harsh
            else REFERENCE_FAULTS.get(trial.fault)
        )
        faulty = {"LD_PRELOAD": self.build_dir / "tests" / "bin" / "libfaulty_blas.so"}
        faulty |= {"FAULT": fault, "FAULT_AT": trial.step * 5 + trial.seed % 7}
        steps = trial.steps if trial.fault in ("slow", None) else 30
        with STARTING:
            workers = [
                self.processes.start(
                    *command, "--steps", steps, "--seed", trial.seed,
                    env=job | {"RANK": rank} | (faulty if fault and rank == trial.rank else {}),
                )
                for rank in range(trial.world_size)
            ]  # fmt: skip
        try:
            yield lambda rank: workers[rank].returncode is not None
        finally:
            for worker in workers:
                worker.kill()


def judge(trial, history, told):
    cause, straggler, is_torch = history["cause"], history["straggler"], trial.engine != "reference"
    if trial.fault in (None, "slow"):
        assert (history["outcome"], history["nonfinite"], told) == ("finished", [], [])
        assert history["steps"][-1]["number"] == trial.steps
        named = straggler and (straggler["rank"], straggler["others"])
        assert named == (trial.fault and (trial.rank, 0))
        assert not named or not is_torch or straggler["phase"] == trial.phase
        return
    assert straggler is None
    if trial.fault == "nan":
        origin = history["nonfinite"][0]["origin"]
        assert origin["ranks"] == [trial.rank] and origin["parameter"]
        if is_torch:
            is_late = trial.phase == "optimizer"
            assert history["nonfinite"][0]["number"] == trial.step + is_late
            assert origin["microbatch"] == (0 if is_late else trial.microbatch)
            assert ("first" in origin["parameter"]) == (trial.phase == "backward")
            assert told == [{key: origin[key] for key in told[0]}] * trial.world_size
        return
    assert (history["outcome"], cause["ranks"]) == ("failed", [trial.rank])
    if trial.fault == "crash":
        words = (
            "died" if trial.is_harsh else "MemoryError: the trial's" if is_torch else "exception"
        )
        assert words in cause["message"]
        return
    assert cause["kind"] == "StallError"
    if is_torch:
        assert (
            f'in step {trial.step + (trial.phase == "optimizer")}, in phase "{trial.phase}"'
            in cause["message"]
        )
        assert "culprit_trials.py" in cause["message"]
        assert told == [["StallError", [trial.rank]]] * (trial.world_size - 1)


@pytest.mark.parametrize("healthy", [False, True])
def test_the_rank_at_fault_is_named_and_no_other(
    healthy, serve, processes, build_dir, tmp_path, request
):
    server = serve("--stall-warning", "2s", "--stall-timeout", "5s", "--keep-ended", "1000")
    trials = Trials(server, processes, build_dir, tmp_path)
    seeds = request.config.getoption("--culprit-seeds")
    first, _, count = seeds.rpartition("+")
    seeds = range(int(first or 0), int(first or 0) + int(count) // (4 if healthy else 1))
    for _ in range(2 * healthy):
        processes.start("sh", "-c", "while :; do :; done")

    def failure(seed):
        trial, seen = Trial.of(seed, healthy=healthy), None
        try:
            judge(trial, *(seen := trials.run(trial)))
        except (AssertionError, IndexError, TypeError) as error:
            brief = seen and ({**seen[0], "steps": seen[0]["steps"][-1:]}, seen[1])
            return f"{trial}: {error}\n{brief}"

    with ThreadPoolExecutor(AT_ONCE) as threads:
        failures = list(filter(None, threads.map(failure, seeds)))
    assert not failures, "\n\n".join([f"{len(failures)} of {len(seeds)} failed", *failures])
    assert not healthy or " warn" not in server.stderr.lower()
