"""Calls a Kubernetes API server on loopback, for tests/kubernetes and tests/cluster."""

import base64
import contextlib
import http.client
import json
import shutil
import ssl

import yaml

from platform_tools import ROOT, find_tool
from processes import TIMEOUT_S, wait_for

CHART = ROOT / "deploy" / "helm" / "gradcoord"
TRAINING_CHART = ROOT / "deploy" / "helm" / "training"
EXAMPLES = ROOT / "deploy" / "examples"

_APIS = {
    "leases": "/apis/coordination.k8s.io/v1",
    "deployments": "/apis/apps/v1",
    "statefulsets": "/apis/apps/v1",
    "endpointslices": "/apis/discovery.k8s.io/v1",
    "poddisruptionbudgets": "/apis/policy/v1",
    "networkpolicies": "/apis/networking.k8s.io/v1",
    "rolebindings": "/apis/rbac.authorization.k8s.io/v1",
    "podmonitors": "/apis/monitoring.coreos.com/v1",
    "prometheusrules": "/apis/monitoring.coreos.com/v1",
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


class Api:
    """The administrator's client. `authority` is the file of the server's CA."""

    def __init__(self, processes, folder, port, authority, admin_token):
        self._processes = processes
        self._folder = folder
        self._context = ssl.create_default_context(cafile=authority)
        self._names = 0
        self.port = port
        self.authority = authority
        self.admin_token = admin_token
        self.kubeconfig = folder / "kubeconfig"
        server = {"server": f"https://127.0.0.1:{port}", "certificate-authority": str(authority)}
        config = {
            "apiVersion": "v1",
            "kind": "Config",
            "clusters": [{"name": "test", "cluster": server}],
            "users": [{"name": "test", "user": {"token": admin_token}}],
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
            "current-context": "test",
        }
        self.kubeconfig.touch(0o600)
        self.kubeconfig.write_text(json.dumps(config))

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

    def run(self, name, *arguments, check=True, timeout=TIMEOUT_S):
        """Runs kubectl or helm against this cluster alone."""
        env = {"HOME": self._folder, "KUBECONFIG": self.kubeconfig}
        process = self._processes.run(find_tool(name), *arguments, env=env, timeout=timeout)
        assert process.returncode == 0 or not check, process
        return process

    def new_folder(self):
        self._names += 1
        folder = self._folder / f"test-{self._names}"
        folder.mkdir()
        return folder


class Namespace:
    """A new one, which enforces a Pod Security level."""

    def __init__(self, cluster, level="restricted"):
        self.cluster = cluster
        self.folder = cluster.new_folder()
        self.name = self.folder.name
        labels = {f"pod-security.kubernetes.io/{m}": level for m in ("enforce", "warn")}
        metadata = {"name": self.name, "labels": labels}
        cluster.call("POST", "/api/v1/namespaces", {"metadata": metadata})
        # If a controller has not made it already.
        cluster.request("POST", self.path("serviceaccounts"), {"metadata": {"name": "default"}})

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

    def secret(self, name):
        return {k: base64.b64decode(v) for k, v in self.get(f"secrets/{name}")["data"].items()}

    def lease(self):
        return next(iter(self.get("leases")["items"]), None)

    def leader_address(self):
        lease = self.lease()
        held = lease and lease["spec"].get("holderIdentity")
        return lease["metadata"]["annotations"]["gradcoord/address"] if held else None

    def token(self, account):
        path = self.path(f"serviceaccounts/{account}/token")
        return self.cluster.call("POST", path, {"spec": {}})["status"]["token"]

    def credentials(self, token):
        """A folder like the one that the kubelet mounts in a pod."""
        folder = self.cluster.new_folder()
        shutil.copy(self.cluster.authority, folder / "ca.crt")
        (folder / "token").write_text(token)
        (folder / "namespace").write_text(self.name)
        return folder

    def kubectl(self, *arguments, **options):
        return self.cluster.run("kubectl", "-n", self.name, *arguments, **options)

    def helm(self, verb, values=None, *flags, release="gradcoord", chart=CHART, **options):
        """Installs, upgrades or renders a chart. `values` come after the files that flags name."""
        file = self.folder / "values.yaml"
        file.write_text(yaml.safe_dump({"image": {"repository": "image"}} | (values or {})))
        arguments = (verb, release, chart, "-n", self.name, *flags, "-f", file)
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
