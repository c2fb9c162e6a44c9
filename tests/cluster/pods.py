"""The node that tests/cluster/node has started, and a namespace on it."""

import contextlib
import os
import time

from kube_api import CHART, Api, Namespace
from processes import wait_for

# For what Kubernetes does in several steps, on a busy machine.
SLOW_S = 240
# The node has only this machine's cores to promise.
SMALL_REQUESTS = {"resources": {"requests": {"cpu": "10m", "memory": "64Mi"}}}


def image(name):
    return {"image": {"repository": f"localhost/{name}", "tag": "test"}}


def watch(condition, what, timeout=SLOW_S):
    """As wait_for, for a condition that calls the API server."""
    return wait_for(lambda: condition() or time.sleep(0.1), what, timeout)


def name_of(pod):
    return pod["metadata"]["name"]


def is_ready(pod):
    conditions = pod["status"].get("conditions", ())
    return any(c["type"] == "Ready" and c["status"] == "True" for c in conditions)


class Node(Api):
    def __init__(self, processes, folder, home):
        token = (home / "token").read_text().strip()
        super().__init__(processes, folder, 6443, home / "ca.crt", token)
        self._home = home

    def add_volume(self, namespace, claim, mode=0o755):
        """Returns the folder of a volume for that claim. Like a new NFS share, it belongs to root,
        and fsGroup does not reach it."""
        name = f"{namespace}-{claim}"
        folder = self._home / "volumes" / name
        folder.mkdir(parents=True)
        folder.parent.chmod(0o755)
        folder.chmod(mode)
        os.chown(folder, self._home.stat().st_uid, self._home.stat().st_gid)
        spec = {
            "capacity": {"storage": "1Gi"},
            "accessModes": ["ReadWriteMany"],
            "hostPath": {"path": str(folder)},
            "claimRef": {"namespace": namespace, "name": claim},
        }
        self.call("POST", "/api/v1/persistentvolumes", {"metadata": {"name": name}, "spec": spec})
        return folder

    def signal(self, container, name):
        """`container` is one of a pod's container statuses."""
        task = container["containerID"].removeprefix("containerd://")
        socket = self._home / "containerd.sock"
        self.run("ctr", "-a", socket, "-n", "k8s.io", "tasks", "kill", "--signal", name, task)

    def mounted(self, site, pod, volume, file):
        """A file of a projected volume. Any change to a pod has the kubelet bring those up to date,
        which otherwise takes a minute."""
        site.patch(f"pods/{name_of(pod)}", metadata={"annotations": {"now": str(int(time.time()))}})
        volumes = self._home / "root/var/lib/kubelet/pods" / pod["metadata"]["uid"] / "volumes"
        with contextlib.suppress(FileNotFoundError):  # In the middle of a change.
            return (volumes / "kubernetes.io~projected" / volume / file).read_text()

    def restarts(self, pod, container):
        """As of now. The pod's status lags."""
        folder = "{namespace}_{name}_{uid}".format_map(pod["metadata"])
        logs = (self._home / "log" / "pods" / folder / container).glob("*.log")
        return max((int(log.stem) for log in logs), default=0)

    @contextlib.contextmanager
    def cordoned(self):
        """No new pod starts."""
        self.call("PATCH", "/api/v1/nodes/node", {"spec": {"unschedulable": True}})
        try:
            yield
        finally:
            self.call("PATCH", "/api/v1/nodes/node", {"spec": {"unschedulable": False}})

    def describe(self):
        parts = [self.run("kubectl", "get", "pods", "-A", "-o", "wide").stdout]
        events = self.run("kubectl", "events", "-A", "--types=Warning").stdout
        parts.append("\n".join(events.splitlines()[-20:]))
        for log in sorted((self._home / "log" / "pods").glob("*/*/*.log")):
            lines = log.read_text(errors="replace").splitlines()[-15:]
            parts.append("\n".join([f"--- {'/'.join(log.parts[-3:])}", *lines]))
        return "\n".join(parts)


class Site(Namespace):
    """A namespace with real pods, in which the coordinators' release is named gradcoord."""

    def __init__(self, node, level="baseline"):
        super().__init__(node, level)

    def install(self, values=None, *flags, verb="install", chart=CHART, **options):
        values = image("coordinator") | SMALL_REQUESTS | (values or {})
        return self.helm(verb, values, "--wait", *flags, chart=chart, timeout=SLOW_S, **options)

    def open_claim(self, name):
        """Makes a claim, and returns the folder of its volume, which anybody may write."""
        spec = {"accessModes": ["ReadWriteMany"], "resources": {"requests": {"storage": "1Gi"}}}
        volume = self.cluster.add_volume(self.name, name, mode=0o777)
        self.create("persistentvolumeclaims", name, spec=spec)
        return volume

    def helm_test(self):
        """What the test's pod printed."""
        arguments = ("test", "gradcoord", "-n", self.name, "--logs")
        return self.cluster.run("helm", *arguments, timeout=SLOW_S).stdout

    def pods(self, selector):
        """Those that are being deleted too."""
        return self.get(f"pods?labelSelector={selector}")["items"]

    def coordinators(self):
        return self.pods("app.kubernetes.io/name=gradcoord")

    def leader(self):
        """The pod that holds the Lease, if any."""
        host = (self.leader_address() or "").rpartition(":")[0].strip("[]")
        return next((p for p in self.coordinators() if p["status"].get("podIP") == host), None)

    def wait_until_whole(self):
        """Until two coordinators are ready, and the budget would let one go."""

        def is_whole():
            budget = self.get("poddisruptionbudgets/gradcoord")["status"]
            ready = list(map(is_ready, self.coordinators()))
            return ready == [True, True] and budget["disruptionsAllowed"] == 1 and self.leader()

        watch(is_whole, "two coordinators")

    def evict(self, pod):
        """Returns the HTTP status."""
        body = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": name_of(pod)}}
        return self.cluster.request("POST", self.path(f"pods/{name_of(pod)}/eviction"), body)[0]

    def wait_until_gone(self, *pods):
        old = {pod["metadata"]["uid"] for pod in pods}
        watch(
            lambda: old.isdisjoint(pod["metadata"]["uid"] for pod in self.pods("")),
            f"the end of {list(map(name_of, pods))}",
        )

    def logs(self, pod):
        status, text = self.cluster.request("GET", self.path(f"pods/{name_of(pod)}/log"))
        assert status == 200, text
        return text
