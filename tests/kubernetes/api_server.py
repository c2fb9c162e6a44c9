"""A real kube-apiserver on etcd, on loopback. It has no controllers and runs no pods."""

import contextlib
import json
import secrets
import signal
import socket

from kube_api import Api, make_certificate
from platform_tools import find_tool
from processes import TIMEOUT_S, wait_for

_AUDIT_POLICY = {
    "apiVersion": "audit.k8s.io/v1",
    "kind": "Policy",
    "omitStages": ["ResponseStarted", "ResponseComplete"],
    "rules": [{"level": "Metadata", "userGroups": ["system:serviceaccounts"]}],
}


def replace_file(path, text):
    """In one step, as the kubelet does."""
    path.with_suffix(".new").write_text(text)
    path.with_suffix(".new").replace(path)


class ApiServer(Api):
    def __init__(self, processes, folder):
        self._reserved = []
        self.tls = make_certificate(processes, folder / "tls", "IP:127.0.0.1,IP:::1")
        token = secrets.token_hex(16)
        super().__init__(processes, folder, self.reserve_port(), self.tls / "ca.crt", token)
        # What a pod is told.
        self.env = {"KUBERNETES_SERVICE_HOST": "127.0.0.1", "KUBERNETES_SERVICE_PORT": self.port}

        self._server = self._start_server(self._start_etcd())
        wait_for(self._is_ready, lambda: f"the start of {self._server}", 3 * TIMEOUT_S)

    def close(self):
        for reserved in self._reserved:
            reserved.close()

    def reserve_port(self):
        """A port that no other test is given, but on which a server can listen."""
        reserved = socket.socket()
        reserved.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        reserved.bind(("127.0.0.1", 0))
        self._reserved.append(reserved)
        return reserved.getsockname()[1]

    def _start_etcd(self):
        clients, peers = (f"http://127.0.0.1:{self.reserve_port()}" for _ in range(2))
        self._processes.start(
            find_tool("etcd"),
            f"--data-dir={self._folder}/etcd",
            f"--listen-client-urls={clients}",
            f"--advertise-client-urls={clients}",
            f"--listen-peer-urls={peers}",
            f"--initial-advertise-peer-urls={peers}",
            f"--initial-cluster=default={peers}",
        )
        return clients

    def _start_server(self, etcd):
        (self._folder / "tokens.csv").write_text(f"{self.admin_token},admin,1,system:masters\n")
        (self._folder / "audit.json").write_text(json.dumps(_AUDIT_POLICY))
        return self._processes.start(
            find_tool("kube-apiserver"),
            f"--etcd-servers={etcd}",
            "--bind-address=127.0.0.1",
            "--advertise-address=127.0.0.1",
            f"--secure-port={self.port}",
            "--endpoint-reconciler-type=none",
            "--service-cluster-ip-range=10.0.0.0/24",
            "--authorization-mode=RBAC",
            f"--token-auth-file={self._folder}/tokens.csv",
            f"--tls-cert-file={self.tls}/tls.crt",
            f"--tls-private-key-file={self.tls}/tls.key",
            f"--service-account-key-file={self.tls}/tls.crt",
            f"--service-account-signing-key-file={self.tls}/tls.key",
            f"--service-account-issuer=https://127.0.0.1:{self.port}",
            f"--audit-policy-file={self._folder}/audit.json",
            f"--audit-log-path={self._folder}/audit.log",
        )

    def _is_ready(self):
        assert self._server.returncode is None, self._server
        with contextlib.suppress(OSError):
            return self.request("GET", "/readyz")[0] == 200

    @contextlib.contextmanager
    def outage(self):
        """The API server takes connections, and answers nothing."""
        self._server.send_signal(signal.SIGSTOP)
        try:
            yield
        finally:
            self._server.send_signal(signal.SIGCONT)
            wait_for(self._is_ready, "the API server's return")

    def audited_calls(self, user):
        events = map(json.loads, (self._folder / "audit.log").read_text().splitlines())
        return [event for event in events if event["user"]["username"] == user]
