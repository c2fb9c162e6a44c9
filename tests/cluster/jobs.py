"""The examples as releases of the training chart, and the run that they are compared with."""

import itertools
import json

import yaml

from kube_api import EXAMPLES, TRAINING_CHART
from pods import SLOW_S, SMALL_REQUESTS, image, watch
from processes import TIMEOUT_S, wait_for
from training import assert_same_training, column

ENDLESS = "--steps=1000000000"
DATA = "--data=/usr/share/common-licenses/GPL-3"


class StepLog:
    """The steps.jsonl of a volume."""

    def __init__(self, folder):
        self._path = folder / "steps.jsonl"

    def _lines(self):
        return self._path.read_text().split("\n")[:-1] if self._path.exists() else []

    def records(self):
        return list(map(json.loads, self._lines()))

    def advance(self, world_size, timeout=TIMEOUT_S):
        """Waits for more steps of that many workers than can have been in flight."""
        start = len(self._lines())

        def has_advanced():
            sizes = column(map(json.loads, self._lines()[start:]), "world_size")
            return sizes.count(world_size) >= 3

        wait_for(has_advanced, f"steps of {world_size} workers", timeout)

    def assert_like(self, run):
        """Every step is here, each time as in `run(steps)`. Returns the records."""
        records = self.records()
        steps = column(records, "step")
        assert set(steps) == set(range(1, max(steps) + 1))
        reference = run(max(steps))
        assert_same_training(records, [reference[step - 1] for step in steps])
        return records


class Job:
    """One release. `flags` are added to the example's command, and override its own."""

    _numbers = itertools.count(1)

    def __init__(self, site, example, *flags, volume=None, wait=False, **values):
        self._waits = wait
        self.site = site
        self.name = f"{example}-{next(self._numbers)}"
        self.volume = volume or site.cluster.add_volume(site.name, self.name)
        self.log = StepLog(self.volume)
        self._file = EXAMPLES / f"{example}.yaml"
        given = yaml.safe_load(self._file.read_text())
        # torchrun imports PyTorch anew, twice, in each pod.
        self._patience = SLOW_S if given["kind"] == "torchrun" else TIMEOUT_S
        self._values = (
            image("torch" if given["kind"] == "torchrun" else "worker")
            | SMALL_REQUESTS
            | {"command": [*given["command"], *flags], "workers": given["workers"]}
            | values
        )

    def __enter__(self):
        self._helm("install", self._values, "-f", self._file, *["--wait"] * self._waits)
        return self

    def __exit__(self, *error):
        self.site.cluster.run("helm", "uninstall", self.name, "-n", self.site.name)
        watch(lambda: not self.pods(), "the end of the workers")

    def _helm(self, *arguments):
        self.site.helm(*arguments, release=self.name, chart=TRAINING_CHART, timeout=SLOW_S)

    @property
    def size(self):
        return self._values["workers"]

    def upgrade(self, **values):
        self._values |= values
        self._helm("upgrade", values | {"image": self._values["image"]}, "--reuse-values")

    def reinstall(self, *flags):
        self.__exit__()
        self._values["command"] += flags
        self.__enter__()

    def pods(self):
        """The oldest first."""
        pods = self.site.pods(f"app.kubernetes.io/instance={self.name}")
        return sorted(pods, key=lambda pod: pod["metadata"]["creationTimestamp"])

    def processes(self):
        """The container in which each pod's worker runs, once all do, by the pod's uid."""

        def find():
            found = {}
            for pod in self.pods():
                (worker,) = pod["status"].get("initContainerStatuses", [{"state": {}}])
                restarts = self.site.cluster.restarts(pod, "worker")
                if "running" not in worker["state"] or worker["restartCount"] != restarts:
                    return None
                found[pod["metadata"]["uid"]] = worker["containerID"]
            return len(found) == self.size and found

        return watch(find, f"{self.size} running workers")

    def wait_until_training(self):
        self.log.advance(self.size, SLOW_S)
        return self

    def advance(self):
        self.log.advance(self.size, self._patience)

    def wait_until_finished(self):
        """Until it has taken steps, and its pods have gone by themselves."""
        watch(lambda: self.log.records() and not self.pods(), "the end of the job")


class Undisturbed:
    """The reference worker in one pod that nothing happens to."""

    def __init__(self, site):
        self._site = site
        self._records = []

    def __call__(self, steps):
        """The records of at least that many steps."""
        if len(self._records) < steps:
            self._records = list(map(json.loads, self.lines(steps + 500)))
        return self._records

    def lines(self, steps, ranks=1):
        command = ["gradcoord", "run", "-n", str(ranks), "--", "gradcoord-worker", DATA]
        command += [f"--steps={steps}", "--log=/dev/stdout"]
        container = {"name": "run", "image": "localhost/worker:test", "command": command}
        spec = {"restartPolicy": "Never", "containers": [container]}
        name = f"undisturbed-{ranks}-{steps}"
        pod = self._site.create("pods", name, spec=spec)

        def phase():
            return self._site.get(f"pods/{name}")["status"]["phase"]

        watch(lambda: phase() in ("Succeeded", "Failed"), "the undisturbed run")
        assert phase() == "Succeeded", self._site.logs(pod)
        lines = [line for line in self._site.logs(pod).splitlines(True) if line.startswith("{")]
        self._site.delete(f"pods/{name}")
        return lines
