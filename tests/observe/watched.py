"""A coordinator with --http, and the workers that give it something to show."""

import http.client
import os
import re
from types import SimpleNamespace

from e2e.puppets import PATIENT, Cluster, same_error, same_value, shard
from e2e.training import Workers
from processes import TIMEOUT_S, wait_for

# Markup for the page, and the end of a label for the metrics.
AWKWARD_NAME = """<img src=x onerror="window.ran=1">'&amp;"} 1 \\ 勾配"""


class Watched(Cluster):
    def __init__(self, processes, build_dir, **flags):
        super().__init__(processes, build_dir, **PATIENT | {"http": "127.0.0.1:0"} | flags)
        self._bin_dir = build_dir / "bin"
        self.http = self.coordinator.wait_for_output(r"http on (\S+)\n").group(1)

    def get(self, path, token=None, tls=None, host=None):
        """`tls` is an SSLContext."""
        if tls:
            connection = http.client.HTTPSConnection(self.http, timeout=TIMEOUT_S, context=tls)
        else:
            connection = http.client.HTTPConnection(self.http, timeout=TIMEOUT_S)
        try:
            headers = {"Authorization": f"Bearer {token}"} if token else {}
            headers |= {"Host": host} if host else {}
            connection.request("GET", path, headers=headers)
            response = connection.getresponse()
            return SimpleNamespace(status=response.status, text=response.read().decode())
        finally:
            connection.close()

    def metrics(self, token=None):
        """Each sample, under its name and labels as they are written."""
        response = self.get("/metrics", token)
        assert response.status == 200, response
        samples = re.findall(r"^([^#].*) (\S+)$", response.text, re.MULTILINE)
        return {name: float(value) for name, value in samples}

    def wait_for_metrics(self, condition, token=None):
        """Returns the first scrape that meets the condition."""

        def scrape():
            metrics = self.metrics(token)
            return metrics if condition(metrics) else None

        return wait_for(scrape, lambda: f"other metrics than {self.metrics(token)}")

    def train(self, folder, job, size, *flags, token=None):
        """Starts a run that lasts until the test ends, and gives way to the test's other work."""
        workers = Workers(self._processes, self._bin_dir, folder)
        env = {"GRADCOORD_JOB": job, "GRADCOORD_TOKEN": token}
        flags = ("--steps", 10**9, "--timeout", TIMEOUT_S, *flags)
        options = {"env": env, "prepare": lambda: os.nice(5)}
        workers.ranks = [
            workers.start_rank(self.address, rank, size, *flags, **options) for rank in range(size)
        ]
        return workers

    def replicated_job(self, size, **options):
        """Puppets that each hold a copy of the partition "w"."""
        ranks = self.job(size, **options)
        same_value(ranks.declare(*[[shard("w", [2], replicas=size)]] * size))
        return ranks


def drift(ranks):
    """Fails a step of a replicated job of two, and returns the error."""
    replies = ranks.step("clip", {"w": [3.0, 4.0]}, {"w": [3.0, 5.0]})
    return same_error(replies, "ReplicaError", [0, 1])
