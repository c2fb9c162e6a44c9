"""Coordinators on the Kubernetes store, as plain processes. tests/cluster runs real pods."""

import contextlib
import http.client
import signal

from kube_api import Namespace
from processes import TIMEOUT_S, wait_for
from training import sample_text


class Coordinators(Namespace):
    """Two, in a new namespace, with the account that the chart makes."""

    def __init__(self, cluster, processes, bin_dir):
        super().__init__(cluster)
        self._processes = processes
        self._bin_dir = bin_dir
        self._flags = self._host = None
        self.coordinators = []
        (self.folder / "data.txt").write_text(sample_text(), encoding="utf-8")

    def install(self, *flags, host="127.0.0.1"):
        """Returns when both are ready, and one leads."""
        self._flags, self._host = flags, host
        self.helm("install", {"tls": {"enabled": False}})
        self.wait_for_access(self.token("gradcoord"), "configmaps")
        for _ in range(2):
            self.start_coordinator()
        wait_for(self.leader, "a leader")
        return self

    def start_coordinator(self, replacing=None):
        """A replacement gets the same address, as workers here have no DNS to tell them another."""
        address, page = (f"{self._host}:{self.cluster.reserve_port()}" for _ in range(2))
        address = replacing.address if replacing else address
        credentials = self.credentials(self.token("gradcoord"))
        server = self._processes.start(
            *(self._bin_dir / "gradcoord", "serve", "--listen", address, "--http", page),
            *("--kubernetes-store=gradcoord", "--kubernetes-credentials", credentials),
            *self._flags,
            env=self.cluster.env,
        )
        server.address, server.page, server.credentials = address, page, credentials
        self.coordinators.append(server)
        wait_for(lambda: self.probe(server, "/readyz"), lambda: f"the readiness of {server}")
        return server

    def probe(self, server, path):
        assert server.returncode is None, server
        connection = http.client.HTTPConnection(server.page, timeout=TIMEOUT_S)
        with contextlib.closing(connection), contextlib.suppress(ConnectionError):
            connection.request("GET", path)
            return connection.getresponse().status == 200

    def leader(self):
        """The live one that holds the Lease, if any."""
        address = self.leader_address()
        return next((server for server in self.running() if server.address == address), None)

    def running(self):
        return [server for server in self.coordinators if server.returncode is None]

    def start_rank(self, rank, world_size, *flags, pods=None):
        """It is given the addresses of `pods`, by default all that run."""
        addresses = ",".join(server.address for server in pods or self.running())
        return self._processes.start(
            *(self._bin_dir / "gradcoord-worker", f"--data={self.folder}/data.txt"),
            *("--address", addresses, "--timeout=600", *flags),
            env={"GRADCOORD_JOB": "run", "RANK": rank, "WORLD_SIZE": world_size},
        )

    def stop(self):
        for server in self.running():
            server.send_signal(signal.SIGTERM)
            assert server.wait() == 0, server


class Training:
    """Three ranks of the reference worker."""

    def __init__(self, release, *flags, **options):
        self.log = release.folder / "steps.jsonl"
        flags = ("--log", self.log, "--checkpoint", release.folder / "checkpoint", *flags)
        self.ranks = [release.start_rank(rank, 3, *flags, **options) for rank in range(3)]

    def steps(self):
        return self.log.read_bytes().count(b"\n") if self.log.exists() else 0

    def advance(self):
        """Waits for more steps than can have been in flight."""
        goal = self.steps() + 3

        def has_advanced():
            assert all(rank.returncode is None for rank in self.ranks), self.ranks
            return self.steps() >= goal

        wait_for(has_advanced, lambda: f"step {goal} from {self.ranks}")

    def wait(self, code=0):
        assert [rank.wait() for rank in self.ranks] == [code] * len(self.ranks), self.ranks

    def stop(self):
        self.ranks[0].send_signal(signal.SIGTERM)
        self.wait(128 + signal.SIGTERM)
