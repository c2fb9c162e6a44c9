"""A real kube-apiserver on etcd, on loopback. It has no controllers and runs no pods."""

import base64
import contextlib
import http.client
import json
import secrets
import shutil
import signal
import socket
import ssl
from pathlib import Path

import yaml

from platform_tools import ROOT, find_tool
from processes import TIMEOUT_S, wait_for

HERE = Path(__file__).parent
CHART = ROOT / "deploy" / "helm" / "gradcoord"

_APIS = {
    "leases": "/apis/coordination.k8s.io/v1",
    "deployments": "/apis/apps/v1",
    "networkpolicies": "/apis/networking.k8s.io/v1",
    "rolebindings": "/apis/rbac.authorization.k8s.io/v1",
    "podmonitors": "/apis/monitoring.coreos.com/v1",
    "prometheusrules": "/apis/monitoring.coreos.com/v1",
}
_AUDIT_POLICY = {
    "apiVersion": "audit.k8s.io/v1",
    "kind": "Policy",
    "omitStages": ["ResponseStarted", "ResponseComplete"],
    "rules": [{"level": "Metadata", "userGroups": ["system:serviceaccounts"]}],
}


def encode(data):
    return base64.b64encode(data.encode() if isinstance(data, str) else data).decode()


def make_certificate(processes, folder, names):
    """Writes a self-signed tls.crt, which is also ca.crt, and tls.key."""
    folder.mkdir(exist_ok=True)
    made = processes.run(
        *("openssl", "req", "-x509", "-nodes", "-days", 2, "-subj", "/CN=test"),
        *("-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256"),
        *("-addext", f"subjectAltName={names}"),
        *("-keyout", folder / "tls.key", "-out", folder / "tls.crt"),
    )
    assert made.returncode == 0, made
    shutil.copy(folder / "tls.crt", folder / "ca.crt")
    return folder


def replace_file(path, text):
    """In one step, as the kubelet does."""
    path.with_suffix(".new").write_text(text)
    path.with_suffix(".new").replace(path)


class Cluster:
    def __init__(self, processes, folder):
        self._processes = processes
        self._folder = folder
        self._reserved = []
        self._names = 0
        self.admin_token = secrets.token_hex(16)
        self.tls = make_certificate(processes, folder / "tls", "IP:127.0.0.1,IP:::1")
        self._context = ssl.create_default_context(cafile=self.tls / "ca.crt")
        self.port = self.reserve_port()
        # What a pod is told.
        self.env = {"KUBERNETES_SERVICE_HOST": "127.0.0.1", "KUBERNETES_SERVICE_PORT": self.port}

        self._write_kubeconfig()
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

    def _write_kubeconfig(self):
        server = {
            "server": f"https://127.0.0.1:{self.port}",
            "certificate-authority": str(self.tls / "ca.crt"),
        }
        config = {
            "apiVersion": "v1",
            "kind": "Config",
            "clusters": [{"name": "test", "cluster": server}],
            "users": [{"name": "test", "user": {"token": self.admin_token}}],
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
            "current-context": "test",
        }
        (self._folder / "kubeconfig").write_text(json.dumps(config))
        (self._folder / "kubeconfig").chmod(0o600)

    @contextlib.contextmanager
    def outage(self):
        """The API server takes connections, and answers nothing."""
        self._server.send_signal(signal.SIGSTOP)
        try:
            yield
        finally:
            self._server.send_signal(signal.SIGCONT)
            wait_for(self._is_ready, "the API server's return")

    def request(self, method, path, body=None, token=None):
        """Returns the HTTP status and the body's text."""
        kind = "merge-patch+json" if method == "PATCH" else "json"
        headers = {
            "Authorization": f"Bearer {token or self.admin_token}",
            "Content-Type": f"application/{kind}",
        }
        connection = http.client.HTTPSConnection(
            "127.0.0.1", self.port, timeout=TIMEOUT_S, context=self._context
        )
        with contextlib.closing(connection):
            connection.request(method, path, None if body is None else json.dumps(body), headers)
            reply = connection.getresponse()
            return reply.status, reply.read().decode()

    def call(self, method, path, body=None, token=None):
        """A request that must succeed."""
        status, text = self.request(method, path, body, token)
        assert status < 300, text
        return json.loads(text)

    def run(self, name, *arguments, check=True):
        """Runs kubectl or helm against this cluster alone."""
        env = {"HOME": self._folder, "KUBECONFIG": self._folder / "kubeconfig"}
        process = self._processes.run(find_tool(name), *arguments, env=env)
        assert process.returncode == 0 or not check, process
        return process

    def new_folder(self):
        self._names += 1
        folder = self._folder / f"test-{self._names}"
        folder.mkdir()
        return folder

    def audited_calls(self, user):
        events = map(json.loads, (self._folder / "audit.log").read_text().splitlines())
        return [event for event in events if event["user"]["username"] == user]


class Namespace:
    """A new one, which enforces the `restricted` Pod Security level."""

    def __init__(self, cluster):
        self.cluster = cluster
        self.folder = cluster.new_folder()
        self.name = self.folder.name
        labels = {f"pod-security.kubernetes.io/{m}": "restricted" for m in ("enforce", "warn")}
        metadata = {"name": self.name, "labels": labels}
        cluster.call("POST", "/api/v1/namespaces", {"metadata": metadata})
        self.create("serviceaccounts", "default")

    def path(self, resource):
        """Of "leases", "leases/NAME" or "leases?QUERY"."""
        api = _APIS.get(resource.replace("?", "/").partition("/")[0], "/api/v1")
        return f"{api}/namespaces/{self.name}/{resource}"

    def get(self, resource):
        return self.cluster.call("GET", self.path(resource))

    def create(self, resource, name, **fields):
        return self.cluster.call("POST", self.path(resource), {"metadata": {"name": name}} | fields)

    def patch(self, resource, **fields):
        return self.cluster.call("PATCH", self.path(resource), fields)

    def delete(self, resource):
        self.cluster.call("DELETE", self.path(resource))

    def records(self):
        return self.get("configmaps?labelSelector=gradcoord/store")["items"]

    def token(self, account):
        path = self.path(f"serviceaccounts/{account}/token")
        return self.cluster.call("POST", path, {"spec": {}})["status"]["token"]

    def credentials(self, token):
        """A folder like the one that the kubelet mounts in a pod."""
        folder = self.cluster.new_folder()
        shutil.copy(self.cluster.tls / "ca.crt", folder)
        (folder / "token").write_text(token)
        (folder / "namespace").write_text(self.name)
        return folder

    def kubectl(self, *arguments, **options):
        return self.cluster.run("kubectl", "-n", self.name, *arguments, **options)

    def helm(self, verb, values=None, release="gradcoord", **options):
        """Installs, upgrades or renders the chart."""
        file = self.folder / "values.yaml"
        needed = {"image": {"repository": "coordinator"}, "tls": {"allowPlaintextToken": True}}
        file.write_text(yaml.safe_dump(needed | (values or {})))
        arguments = (verb, release, CHART, "-n", self.name, "-f", file)
        return self.cluster.run("helm", *arguments, **options)

    def admit_pod(self, template):
        """Asks, as a controller would, for a pod from `template`. Returns the status and body."""
        metadata = template.get("metadata", {}) | {"name": "pod"}
        path = self.path("pods?dryRun=All&fieldValidation=Strict")
        return self.cluster.request("POST", path, template | {"metadata": metadata})

    def wait_for_access(self, token, resource, allowed=True):
        """RBAC takes a moment to see a change."""
        wait_for(
            lambda: (
                (self.cluster.request("GET", self.path(resource), token=token)[0] != 403) == allowed
            ),
            f"a change of access to {resource}",
        )
