"""A real Prometheus scrapes a training run, with the chart's rules and dashboard."""

import json
import math
import re
import runpy
import urllib.parse
import urllib.request
from pathlib import Path

import pytest

from platform_tools import ROOT, find_tool
from processes import TIMEOUT_S, Processes, wait_for
from watched import AWKWARD_NAME, Watched, drift

FILES = ROOT / "deploy/helm/gradcoord/files"
GUIDE = (ROOT / "docs/guides/monitoring.md").read_text()
TOKEN = "token-of-prometheus"
PANELS = json.loads((FILES / "dashboard.json").read_text())["panels"]


class Prometheus:
    def __init__(self, processes, folder, target):
        scrape = {
            "job_name": "gradcoord",
            "authorization": {"credentials": TOKEN},
            "static_configs": [{"targets": [target]}],
        }
        config = {
            "global": {"scrape_interval": "1s", "evaluation_interval": "1s"},
            "rule_files": [str(FILES / "alerts.yaml")],
            "scrape_configs": [scrape],
        }
        (folder / "prometheus.yml").write_text(json.dumps(config))
        process = processes.start(
            find_tool("prometheus"),
            f"--config.file={folder}/prometheus.yml",
            f"--storage.tsdb.path={folder}/tsdb",
            "--web.listen-address=127.0.0.1:0",
        )
        self._address = process.wait_for_output(r'"Listening on" address=(\S+)').group(1)
        process.wait_for_output("Server is ready")

    def api(self, path, **parameters):
        url = f"http://{self._address}/api/v1/{path}?{urllib.parse.urlencode(parameters)}"
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with direct.open(url, timeout=TIMEOUT_S) as response:
            return json.load(response)["data"]

    def wait_for(self, query):
        """The labels and value of each series that is not NaN, once there is one."""

        def ask():
            result = self.api("query", query=query)["result"]
            found = [(series["metric"], float(series["value"][1])) for series in result]
            return [(labels, value) for labels, value in found if not math.isnan(value)]

        return wait_for(ask, f"data from {query}")


@pytest.fixture(scope="module")
def run(tmp_path_factory, clean_env, build_dir):
    folder = tmp_path_factory.mktemp("run")
    (folder / "tokens").write_text(TOKEN)
    processes = Processes(folder, clean_env)
    try:
        cluster = Watched(
            processes, build_dir, token_file=folder / "tokens", state_dir=folder / "state"
        )
        cluster.prometheus = Prometheus(processes, folder, cluster.http)
        # Before the job, so that its write to the store is an increase.
        cluster.prometheus.wait_for("up == 1")
        # For two series that a healthy run lacks: a rank that is usually last, and an end time.
        cluster.job(2, token=TOKEN).call("barrier")
        cluster.job(1, token=TOKEN).call("close")
        cluster.workers = cluster.train(folder, AWKWARD_NAME, 2, token=TOKEN)
        cluster.prometheus.wait_for("rate(gradcoord_job_steps_total[1m]) > 0")
        yield cluster
    finally:
        processes.close()


def test_promtool_passes_the_rules_and_each_has_a_test(processes):
    promtool, tests = find_tool("promtool"), Path(__file__).with_name("alerts_test.yaml")

    checked = processes.run(promtool, "check", "rules", "--lint-fatal", FILES / "alerts.yaml")
    tested = processes.run(promtool, "test", "rules", tests)

    assert (checked.returncode, tested.returncode) == (0, 0), (checked, tested)
    alerts = set(re.findall(r"alert: (\w+)", (FILES / "alerts.yaml").read_text()))
    assert alerts == set(re.findall(r"alertname: (\w+)", tests.read_text()))
    assert alerts == set(re.findall(r"`(Gradcoord\w+)`", GUIDE))


def test_promtool_passes_the_metrics(run, processes, tmp_path):
    (tmp_path / "metrics").write_text(run.get("/metrics", TOKEN).text, encoding="utf-8")

    with (tmp_path / "metrics").open() as metrics:
        checked = processes.run(find_tool("promtool"), "check", "metrics", stdin=metrics)

    assert (checked.returncode, checked.stdout + checked.stderr) == (0, ""), checked


def test_a_scrape_has_the_jobs_name_and_the_figures_that_it_logged(run):
    found = run.prometheus.wait_for('{__name__=~"gradcoord_job_(step|loss|weight|gradient_norm)"}')

    assert {(labels["job"], labels["training_job"]) for labels, _ in found} == {
        ("gradcoord", AWKWARD_NAME)
    }
    scraped = {labels["__name__"].removeprefix("gradcoord_job_"): value for labels, value in found}
    scraped["grad_norm"] = scraped.pop("gradient_norm")
    run.workers.wait_for_lines(scraped["step"])
    logged = json.loads(run.workers.log.read_text().splitlines()[int(scraped["step"]) - 1])
    assert scraped == pytest.approx({name: logged[name] for name in scraped}, rel=1e-15)


def test_every_dashboard_query_returns_data(run):
    queries = [target["expr"] for panel in PANELS for target in panel.get("targets", [])]
    variables = json.loads((FILES / "dashboard.json").read_text())["templating"]["list"]
    assert len(queries) >= 20

    def fill(query):
        return re.sub(r"\$(training_)?job", ".*", query).replace("$__rate_interval", "1m")

    for query in queries:
        run.prometheus.wait_for(fill(query))
    for variable in (v for v in variables if v["type"] == "query"):
        selector, label = re.fullmatch(r"label_values\((.*), (\w+)\)", variable["query"]).groups()
        assert all(label in labels for labels, _ in run.prometheus.wait_for(fill(selector)))


def test_the_docs_list_every_metric_and_the_rules_use_no_other(run):
    served = set(re.findall(r"# TYPE (\w+)", run.get("/metrics", TOKEN).text))
    expand = runpy.run_path(str(ROOT / "scripts/lib/docs/reference.py"))["expand"]
    reference = expand((ROOT / "docs/reference/metrics.md").read_text())

    assert set(re.findall(r"^\| `(gradcoord_\w+)", reference, re.MULTILINE)) == served
    assert set(re.findall(r"gradcoord_\w+", GUIDE)) <= served
    assert set(re.findall(r"gradcoord_\w+", (FILES / "alerts.yaml").read_text())) <= served
    drawn = set(re.findall(r"gradcoord_\w+", (FILES / "dashboard.json").read_text()))
    assert {re.sub("_(bucket|sum)$", "", name) for name in drawn} <= served


def test_drift_in_a_job_that_ends_at_once_fires_its_alert_and_no_other(run):
    ranks = run.replicated_job(2, token=TOKEN)
    drift(ranks)
    ranks.call("close")

    firing = run.prometheus.wait_for('ALERTS{alertstate="firing"}')

    assert {labels["alertname"] for labels, _ in firing} == {"GradcoordReplicaDrift"}
    rules = [rule for group in run.prometheus.api("rules")["groups"] for rule in group["rules"]]
    assert not [rule for rule in rules if rule["health"] == "err"]
