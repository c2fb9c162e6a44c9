"""docs/guides/kubernetes.md#upgrade, from the last release's chart, images and example."""

import tarfile
from pathlib import Path

import pytest
import yaml

from jobs import ENDLESS, StepLog
from platform_tools import ROOT
from pods import SLOW_S, SMALL_REQUESTS, image, watch
from training import column, steps_repeated

pytestmark = pytest.mark.full


@pytest.fixture
def released(processes, tmp_path):
    """That release's deploy/."""
    commit = (Path(__file__).parent / "release").read_text().strip()
    archive = tmp_path / "deploy.tar"
    git = ("git", "-C", ROOT, "-c", f"safe.directory={ROOT}")
    made = processes.run(*git, "archive", "-o", archive, commit, "deploy")
    assert made.returncode == 0, made
    with tarfile.open(archive) as files:
        files.extractall(tmp_path)
    return tmp_path / "deploy"


def start_released_pool(site, released):
    file = released / "examples" / "elastic-pool.yaml"
    claim, job = yaml.safe_load_all(file.read_text())
    (container,) = job["spec"]["template"]["spec"]["containers"]
    container |= {"image": "localhost/released-worker:test"} | SMALL_REQUESTS
    container["args"].append(ENDLESS)
    file.write_text(yaml.safe_dump_all([claim, job]))
    volume = site.cluster.add_volume(site.name, "pool", mode=0o777)
    site.kubectl("apply", "-f", file)
    return volume


def test_upgrade_from_the_last_release_while_a_job_trains(new_site, released, install, undisturbed):
    site = new_site()
    site.install(image("released-coordinator"), chart=released / "helm" / "gradcoord")
    volume = start_released_pool(site, released)
    log = StepLog(volume)
    log.advance(3, SLOW_S)
    epoch, token, old = log.records()[-1]["epoch"], site.secret("gradcoord"), site.coordinators()

    def upgrade(*flags, **options):
        return site.install({}, "--reset-then-reuse-values", *flags, verb="upgrade", **options)

    assert "Set tls.enabled=false" in upgrade(check=False).stderr
    upgrade("--set", "tls.enabled=false")
    site.wait_until_gone(*old)
    log.advance(3)
    assert max(column(log.records(), "epoch")) == epoch and site.secret("gradcoord") == token
    assert site.leader()["spec"]["containers"][0]["image"] == "localhost/coordinator:test"

    site.kubectl("delete", "job", "pool")
    watch(lambda: not site.pods("job-name=pool"), "the end of the old workers")
    old = site.coordinators()
    upgrade("--set", "tls.enabled=true", "--set", "minReadySeconds=0")
    site.wait_until_gone(*old)
    site.helm_test()
    checkpoint = {"existingClaim": "pool"}
    install(
        site, "elastic-pool", ENDLESS, volume=volume, checkpoint=checkpoint
    ).wait_until_training()
    assert steps_repeated(log.assert_like(undisturbed)) == 0
