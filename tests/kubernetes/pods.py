"""Does a kubelet's work with plain processes. Only paths and addresses are rewritten."""

import base64
import contextlib
import http.client
import re
import signal

import yaml

from cluster import Namespace
from platform_tools import ROOT
from processes import TIMEOUT_S, wait_for


class Release(Namespace):
    """The chart, installed by Helm as "gradcoord" in a new namespace."""

    def __init__(self, cluster, processes, bin_dir):
        super().__init__(cluster)
        self._processes = processes
        self._path = f"{bin_dir}:{processes.env['PATH']}"
        self._pod_ip = None
        self.coordinators = []

    def install(self, values=None, pod_ip="127.0.0.1"):
        """Returns when all replicas are ready, and one leads."""
        self._pod_ip = pod_ip
        self.helm("install", values)
        self.wait_for_access(self.token("gradcoord"), "configmaps")
        for _ in range(self.get("deployments/gradcoord")["spec"]["replicas"]):
            self.start_coordinator()
        wait_for(self.leader, "a leader")
        return self

    def start_coordinator(self, replacing=None):
        """A replacement gets the same address, as workers here have no DNS to tell them another."""
        spec = self.get("deployments/gradcoord")["spec"]["template"]["spec"]
        (container,) = spec["containers"]
        ports = {port["name"]: self.cluster.reserve_port() for port in container["ports"]}
        ports = replacing.ports if replacing else ports
        rewrites = dict.fromkeys(("[::]", "[0.0.0.0]"), f"[{self._pod_ip}]")
        rewrites |= {f":{p['containerPort']}": f":{ports[p['name']]}" for p in container["ports"]}
        credentials = self.credentials(self.token(spec["serviceAccountName"]))
        pod = self._start(
            spec, rewrites, self.cluster.env, f"--kubernetes-credentials={credentials}"
        )
        pod.container, pod.ports, pod.credentials = container, ports, credentials
        host = f"[{self._pod_ip}]" if ":" in self._pod_ip else self._pod_ip
        pod.address = f"{host}:{ports['grpc']}"
        self.coordinators.append(pod)
        wait_for(lambda: self.probe(pod, "readinessProbe"), lambda: f"the readiness of {pod}")
        return pod

    def probe(self, pod, name):
        assert pod.returncode is None, pod
        probe = pod.container[name]["httpGet"]
        assert probe["scheme"] == "HTTP"
        connection = http.client.HTTPConnection(self._pod_ip, pod.ports[probe["port"]], TIMEOUT_S)
        with contextlib.closing(connection), contextlib.suppress(ConnectionError):
            connection.request("GET", probe["path"])
            return connection.getresponse().status == 200

    def lease(self):
        return next(iter(self.get("leases")["items"]), None)

    def leader(self):
        """The live pod that holds the Lease, if any."""
        lease = self.lease()
        if not lease or not lease["spec"].get("holderIdentity"):
            return None
        address = lease["metadata"]["annotations"]["gradcoord/address"]
        return next((p for p in self.running() if p.address == address), None)

    def running(self):
        return [pod for pod in self.coordinators if pod.returncode is None]

    def start_worker(self, template, *flags, env=None, pods=None):
        """The Service's name becomes the addresses of `pods`, by default all that run."""
        service = self.get("services/gradcoord")
        port = next(port["port"] for port in service["spec"]["ports"] if port["name"] == "grpc")
        addresses = ",".join(pod.address for pod in pods or self.running())
        return self._start(template["spec"], {f"gradcoord:{port}": addresses}, env or {}, *flags)

    def create_example(self, name):
        """Returns its Job's spec."""
        file = ROOT / "deploy" / "examples" / f"{name}.yaml"
        *others, job = yaml.safe_load_all(file.read_text())
        for other in others:
            self.cluster.call("POST", self.path(other["kind"].lower() + "s"), other)
        return job["spec"]

    def stop(self):
        for pod in self.running():
            pod.send_signal(signal.SIGTERM)
            assert pod.wait() == 0, pod

    def claim(self, name):
        """The folder of a PersistentVolumeClaim."""
        self.get(f"persistentvolumeclaims/{name}")
        (self.folder / name).mkdir(exist_ok=True)
        return self.folder / name

    def secret(self, name):
        return {k: base64.b64decode(v) for k, v in self.get(f"secrets/{name}")["data"].items()}

    def _start(self, spec, rewrites, env, *flags):
        (container,) = spec["containers"]
        volumes = {volume["name"]: self._volume(volume) for volume in spec["volumes"]}
        rewrites |= {m["mountPath"]: str(volumes[m["name"]]) for m in container["volumeMounts"]}
        own = {variable["name"]: self._value(variable) for variable in container["env"]}
        rewrites |= {f"$({name})": value for name, value in own.items()}
        pattern = re.compile("|".join(map(re.escape, rewrites)))

        def rewrite(text):
            return pattern.sub(lambda match: rewrites[match.group()], text)

        command = map(rewrite, container["command"] + container["args"])
        env = {name: rewrite(value) for name, value in own.items()} | {"PATH": self._path} | env
        return self._processes.start(*command, *flags, env=env)

    def _value(self, variable):
        match variable:
            case {"value": value}:
                return value
            case {"valueFrom": {"fieldRef": {"fieldPath": "status.podIP"}}}:
                return self._pod_ip
            case {"valueFrom": {"secretKeyRef": {"name": name, "key": key}}}:
                return self.secret(name)[key].decode()
        raise NotImplementedError(variable)

    def _volume(self, volume):
        match volume:
            case {"persistentVolumeClaim": {"claimName": name}}:
                return self.claim(name)
            case {"secret": {"secretName": name, "items": items}}:
                files = {item["path"]: self.secret(name)[item["key"]] for item in items}
            case {"secret": {"secretName": name}}:
                files = self.secret(name)
            case {"configMap": {"name": name}}:
                files = {k: v.encode() for k, v in self.get(f"configmaps/{name}")["data"].items()}
            case {"emptyDir": _}:
                files = {}
            case _:
                raise NotImplementedError(volume)
        folder = self.cluster.new_folder()
        for name, content in files.items():
            (folder / name).write_bytes(content)
        return folder


class Training:
    """The ranks of the example Indexed Job."""

    def __init__(self, release, *flags, **options):
        job = release.create_example("indexed-job")
        self.log = release.claim("indexed") / "steps.jsonl"
        env = options.pop("env", {})
        self.ranks = [
            release.start_worker(
                job["template"], *flags, env=env | {"JOB_COMPLETION_INDEX": index}, **options
            )
            for index in range(job["completions"])
        ]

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
