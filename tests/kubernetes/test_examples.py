"""The manifests' commands do their work as plain processes."""

import http.client
import os
import re
import signal
import ssl
from pathlib import Path

import pytest

from cluster import encode, make_certificate
from pods import Training
from processes import TIMEOUT_S, wait_for
from training import column, read_log


def test_indexed_job_trains_under_mutual_tls(release, processes, tmp_path):
    host = f"gradcoord.{release.name}.svc"
    tls = make_certificate(processes, tmp_path, f"DNS:{host}")
    data = {name: encode((tls / name).read_text()) for name in ("tls.crt", "tls.key", "ca.crt")}
    release.create("secrets", "certificate", type="kubernetes.io/tls", data=data)
    release.install({"tls": {"existingSecret": "certificate", "requireClientCertificates": True}})
    assert all(release.probe(pod, "livenessProbe") for pod in release.coordinators)

    env = {"GRADCOORD_TLS_CA": tls / "ca.crt", "GRADCOORD_TLS_SERVER_NAME": host}
    own = {"GRADCOORD_TLS_CERT": tls / "tls.crt", "GRADCOORD_TLS_KEY": tls / "tls.key"}
    training = Training(release, "--steps=40", env=env | own)
    training.wait()
    records = read_log(training.log)
    assert column(records, "step") == list(range(1, 41))
    assert set(column(records, "world_size")) == {3}
    assert records[-1]["loss"] < 0.8 * records[0]["loss"]

    # As the PodMonitor asks: with the token, and with no certificate of its own.
    context = ssl.create_default_context(cafile=tls / "ca.crt")
    context.check_hostname = False
    port = release.coordinators[0].ports["http"]
    for token, status in ((release.secret("gradcoord")["token"], 200), (b"wrong", 401)):
        scraper = http.client.HTTPSConnection("127.0.0.1", port, timeout=TIMEOUT_S, context=context)
        scraper.request("GET", "/metrics", headers={"Authorization": b"Bearer " + token})
        assert scraper.getresponse().status == status
        scraper.close()


def test_page_answers_to_the_services_names(release):
    port = release.install({"replicas": 1}).coordinators[0].ports["http"]
    headers = {"Authorization": b"Bearer " + release.secret("gradcoord")["token"]}
    labels = ("gradcoord", release.name, "svc", "cluster.local", "example")
    for count, status in enumerate((200, 200, 200, 200, 421), start=1):
        browser = http.client.HTTPConnection("127.0.0.1", port, timeout=TIMEOUT_S)
        browser.request("GET", "/", headers=headers | {"Host": ".".join(labels[:count])})
        assert browser.getresponse().status == status
        browser.close()


def test_elastic_pool_goes_on_when_a_pod_is_evicted(release):
    job = release.install().create_example("elastic-pool")
    log = release.claim("pool") / "steps.jsonl"
    pods = [release.start_worker(job["template"]) for _ in range(job["parallelism"])]

    def wait_for_size(size, after=0):
        def logged():
            text = log.read_text()[after:] if log.exists() else ""
            return f'"world_size":{size},' in text and len(text)

        return wait_for(logged, lambda: f"a step of {size} workers from {pods}")

    position = wait_for_size(len(pods))
    evicted = pods.pop()
    evicted.send_signal(signal.SIGTERM)
    # With 0, the Job would count as done and replace no more pods.
    assert evicted.wait() == 128 + signal.SIGTERM, evicted
    assert "its state is handed over" in evicted.stdout
    wait_for_size(len(pods), after=position)
    for pod in pods:
        pod.send_signal(signal.SIGTERM)
    assert [pod.wait() for pod in pods] == [128 + signal.SIGTERM] * len(pods), pods
    steps = column(read_log(log), "step")
    assert steps == list(range(1, len(steps) + 1))


def test_torchrun_agents_meet_through_the_coordinator(release, build_dir):
    python = os.environ.get("GRADCOORD_PYTHON")
    if not python:
        pytest.skip("GRADCOORD_PYTHON does not name the Python that has PyTorch")
    job = release.install().create_example("torchrun")
    env = {
        "PATH": Path(python).parent,
        "PYTHONPATH": build_dir / "python",
        "GLOO_SOCKET_IFNAME": "lo",
        "OMP_NUM_THREADS": 1,
    }
    agents = [release.start_worker(job["template"], env=env) for _ in range(job["parallelism"])]
    assert [agent.wait(3 * TIMEOUT_S) for agent in agents] == [0, 0], agents
    assert agents[0].stdout == agents[1].stdout
    steps = re.findall(r"loss (\S+) weight 32.0\n", agents[0].stdout)
    assert len(steps) == 50 and float(steps[-1]) < 0.01 * float(steps[0]), agents[0]

    def stored():
        return [record["metadata"]["annotations"]["gradcoord/job"] for record in release.records()]

    # The agents' job is remembered as finished.
    wait_for(lambda: stored() == ["torchrun.nodes"], "the removal of the workers' record")
