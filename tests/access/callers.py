"""Callers, and files that rotate."""

import itertools
import json
import subprocess
from pathlib import Path

# No timer runs out, however busy the machine is.
PATIENT = ("--grace", "10m", "--silence-timeout", "10m")


class Volume:
    """Files that change together, as Kubernetes changes a Secret's: by moving one link."""

    def __init__(self, folder, **files):
        self._folder = folder
        self._files = {}
        self._versions = itertools.count()
        folder.mkdir()
        self.update(**files)
        for name in files:
            (folder / name).symlink_to(f"..data/{name}")
            setattr(self, name, folder / name)

    def update(self, **files):
        """Each is text, or a path to copy."""
        self._files |= {k: v.read_text() if isinstance(v, Path) else v for k, v in files.items()}
        version = self._folder / f"..{next(self._versions)}"
        version.mkdir()
        for name, text in self._files.items():
            (version / name).write_text(text)
        (self._folder / "..next").symlink_to(version.name)
        (self._folder / "..next").replace(self._folder / "..data")


class Job:
    """Workers that have joined, and that step when told."""

    def __init__(self, workers):
        self.workers = workers
        self._steps = 0
        for worker in workers:
            worker.wait_for_output("joined\n")

    def start_step(self):
        self._steps += 1
        for worker in self.workers:
            worker.popen.stdin.write(b"step %d\n" % self._steps)
            worker.popen.stdin.flush()

    def finish_step(self):
        """Fails unless every worker took part, and the first epoch still runs."""
        for worker in self.workers:
            worker.wait_for_output(f"step {self._steps}: {len(self.workers)} in epoch 1\n")

    def step(self):
        self.start_step()
        self.finish_step()


class Callers:
    """Workers and `gradcoord status`. `env` holds their credentials."""

    def __init__(self, processes, bin_dir, helper_bin_dir):
        self._processes = processes
        self._status = (bin_dir / "gradcoord", "status", "--timeout", "50s", "--json")
        self._worker = helper_bin_dir / "access_worker"
        self._jobs = itertools.count()

    def worker(self, address, env, job, rank=0, size=1, prefix=(), **options):
        place = {"ADDRESS": address, "JOB": job, "RANK": rank, "WORLD_SIZE": size}
        env = {f"GRADCOORD_{name}": value for name, value in place.items()} | env
        return self._processes.start(*prefix, self._worker, env=env, **options)

    def job(self, address, env, job="run", size=2, prefix=()):
        options = {"prefix": prefix, "stdin": subprocess.PIPE}
        return Job([self.worker(address, env, job, r, size, **options) for r in range(size)])

    def ask(self, address, env, job=None, prefix=()):
        flags = ("--address", address, *(("--job", job) if job else ()))
        return self._processes.start(*prefix, *self._status, *flags, env=env)

    def jobs(self, address, env, **options):
        """The names of the jobs that the status shows."""
        status = self.ask(address, env, **options)
        assert status.wait() == 0, status
        return [job["name"] for job in json.loads(status.stdout)["jobs"]]

    def admitted(self, address, env, job=None):
        job = job or f"visit{next(self._jobs)}"
        for caller in (self.worker(address, env, job), self.ask(address, env)):
            assert caller.wait() == 0, caller

    def refused(self, address, env, *facts, job="run"):
        """Both calls fail at once, and say the `facts`. Returns all that they printed."""
        callers = (self.worker(address, env, job), self.ask(address, env, job))
        for caller in callers:
            assert caller.wait() == 1, caller
            assert all(fact in caller.stderr for fact in facts), caller
        assert callers[0].stderr.startswith("AuthError: "), callers[0]
        return "".join(caller.stdout + caller.stderr for caller in callers)
