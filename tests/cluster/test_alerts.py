"""A real Prometheus finds the pods, and fires the stall alert as the chart ships it."""

import contextlib
import fcntl
import http.client
import json
import os
import urllib.parse

import pytest
import yaml

from jobs import DATA
from platform_tools import find_tool
from pods import watch

pytestmark = pytest.mark.full

ADDRESS = "127.0.0.1:9090"  # On the node's own network.
STEPS = 20
PAGE = os.sysconf("SC_PAGESIZE")


def start_prometheus(node, site, processes, folder):
    """Configured as the Prometheus Operator would from the chart's PodMonitor and rules."""
    on = {"enabled": True}
    rendered = site.helm("template", {"podMonitor": on, "prometheusRule": on}).stdout
    specs = {o["kind"]: o.get("spec") for o in yaml.safe_load_all(rendered) if o}
    (endpoint,) = specs["PodMonitor"]["podMetricsEndpoints"]
    labels = specs["PodMonitor"]["selector"]["matchLabels"]

    def file_of(reference):
        path = folder / reference["key"]
        path.write_bytes(site.secret(reference["name"])[reference["key"]])
        return str(path)

    pods = {
        "role": "pod",
        "kubeconfig_file": str(node.kubeconfig),
        "namespaces": {"names": [site.name]},
        "selectors": [{"role": "pod", "label": ",".join(map("=".join, labels.items()))}],
    }
    port = ["__meta_kubernetes_pod_container_port_name"]
    scrape = {
        "job_name": "gradcoord",
        "kubernetes_sd_configs": [pods],
        "relabel_configs": [
            {"source_labels": port, "regex": endpoint["port"], "action": "keep"},
            {"source_labels": ["__meta_kubernetes_namespace"], "target_label": "namespace"},
        ],
        "scheme": endpoint["scheme"],
        "metrics_path": endpoint["path"],
        "authorization": {"credentials_file": file_of(endpoint["authorization"]["credentials"])},
        "tls_config": {
            "server_name": endpoint["tlsConfig"]["serverName"],
            "ca_file": file_of(endpoint["tlsConfig"]["ca"]["secret"]),
        },
    }
    config = {
        "global": {"scrape_interval": "2s", "evaluation_interval": "2s"},
        "rule_files": ["rules.yaml"],
        "scrape_configs": [scrape],
    }
    (folder / "rules.yaml").write_text(yaml.safe_dump(specs["PrometheusRule"]))
    (folder / "config.yaml").write_text(yaml.safe_dump(config))
    server = processes.start(
        find_tool("prometheus-for-pods"),
        f"--config.file={folder}/config.yaml",
        f"--storage.tsdb.path={folder}/data",
        f"--web.listen-address={ADDRESS}",
    )
    server.wait_for_output("Server is ready")


def query(expression):
    """The labels of each series."""
    connection = http.client.HTTPConnection(ADDRESS, timeout=60)
    with contextlib.closing(connection):
        connection.request("GET", "/api/v1/query?" + urllib.parse.urlencode({"query": expression}))
        return [
            series["metric"] for series in json.load(connection.getresponse())["data"]["result"]
        ]


def test_stall_fires_the_alert_and_the_quiet_store_still_writes(
    node, site, install, undisturbed, processes, tmp_path
):
    site.wait_until_whole()
    start_prometheus(node, site, processes, tmp_path)
    watch(lambda: len(query("up == 1")) == 2, "both pods as targets")

    # Rank 0's log is a pipe with no room for its last line, so rank 1 waits in the last round.
    expected = undisturbed.lines(STEPS, ranks=2)
    volume = site.open_claim("piped")
    os.mkfifo(volume / "pipe")
    (volume / "pipe").chmod(0o666)
    with open(volume / "pipe", "r+b", buffering=0) as pipe:
        fcntl.fcntl(pipe, fcntl.F_SETPIPE_SZ, PAGE)
        pipe.write(b" " * (PAGE - len("".join(expected[:-1])) - 1))
        command = ["gradcoord-worker", DATA, f"--steps={STEPS}", "--log=/mnt/run/pipe"]
        job = install(
            *(site, "fixed"),
            volume=volume,
            checkpoint={"existingClaim": "piped"},
            command=[*command, "--timeout=600"],
            workers=2,
            keepFinishedPods="0s",
        )
        firing = 'ALERTS{alertname="GradcoordJobStalled", alertstate="firing"}'
        (alert,) = watch(lambda: query(firing), "the alert")
        assert (alert["namespace"], alert["training_job"]) == (site.name, f"{site.name}/{job.name}")

        logged = pipe.read(PAGE)
        watch(lambda: not job.pods(), "the end of the job")
        assert (logged + pipe.read(PAGE)).decode().lstrip().splitlines(True) == expected
    watch(lambda: query(firing) == [], "the end of the alert")

    # Those two minutes were longer than the API server keeps an idle connection.
    assert query('gradcoord_store_writes_total{result="ok"} > 0')
    assert query('increase(gradcoord_store_writes_total{result="error"}[10m]) > 0') == []
    assert "the API server" not in site.logs(site.leader())
