"""What a new user does: install, test, and run each example to its end."""

import re

import pytest

from pods import image, watch
from training import column


def test_release_passes_its_test_and_trains_under_tls(site):
    assert re.search(r"Phase:\s+Succeeded", site.helm_test())
    assert site.secret("gradcoord").keys() == {"token", "ca.crt"}
    for pod in site.coordinators():
        assert "--allow-plaintext-token" not in pod["spec"]["containers"][0]["args"]


@pytest.mark.parametrize("example", ["fixed", "elastic-pool"])
def test_example_trains_once_and_frees_its_pods(site, install, undisturbed, short, example):
    steps = 40 if short else 200
    job = install(site, example, f"--steps={steps}", wait=True, keepFinishedPods="0s")
    assert len(job.log.records()) == steps
    job.wait_until_finished()
    if not short:  # The volume outlives the release, and the next goes on from it.
        steps += 20
        job.reinstall(f"--steps={steps}")
        job.wait_until_finished()
    records = job.log.assert_like(undisturbed)
    assert column(records, "step") == list(range(1, steps + 1))
    assert records[-1]["loss"] < 0.8 * records[0]["loss"]


def test_replicas_avoid_one_node_where_nodes_have_no_zone(node, new_site):
    """These nodes have no kubelet. By free room alone, both pods would take the large one."""
    site = new_site()
    for name, room in (
        ("large", {"cpu": 256, "memory": "1Ti"}),
        ("small", {"cpu": 1, "memory": "1Gi"}),
    ):
        labels = {"kubernetes.io/hostname": name, "empty": "true"}
        status = {"capacity": room | {"pods": 10}}
        node.call(
            "POST",
            "/api/v1/nodes",
            {"metadata": {"name": name, "labels": labels}, "status": status},
        )
    values = {"nodeSelector": {"empty": "true"}, "tolerations": [{"operator": "Exists"}]}
    site.helm("install", image("coordinator") | values)

    def places():
        names = [pod["spec"].get("nodeName") for pod in site.coordinators()]
        return len(names) == 2 and all(names) and sorted(names)

    try:
        assert watch(places, "two scheduled pods") == ["large", "small"]
    finally:
        for name in ("large", "small"):
            node.call("DELETE", f"/api/v1/nodes/{name}")
