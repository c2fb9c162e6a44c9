"""Mutual TLS as cert-manager and trust-manager would run it, across two restricted namespaces."""

import pytest

from jobs import ENDLESS
from kube_api import encode, make_certificate
from pods import image, name_of, watch

pytestmark = pytest.mark.full


def test_authority_is_replaced_while_a_job_trains(
    node, new_site, install, undisturbed, processes, tmp_path
):
    site, team = new_site("restricted"), new_site("restricted")
    names = f"DNS:gradcoord.{site.name}.svc"
    first, second = (make_certificate(processes, tmp_path / name, names) for name in ("1", "2"))

    def pair(folder):
        """With no ca.crt, so only the bundle can vouch for anything."""
        return {name: encode((folder / name).read_text()) for name in ("tls.crt", "tls.key")}

    def bundle(*folders):
        return {"roots.pem": "".join((folder / "ca.crt").read_text() for folder in folders)}

    for each in (site, team):
        each.create("secrets", "certificate", type="kubernetes.io/tls", data=pair(first))
        each.create("configmaps", "roots", data=bundle(first))
    trust = {"trustBundle": "roots", "trustBundleKey": "roots.pem"}
    tls = trust | {"existingSecret": "certificate", "requireClientCertificates": True}
    site.install(image("worker") | {"tls": tls, "minReadySeconds": 0})  # That image serves too.
    site.helm_test()

    team.create("secrets", "gradcoord", data=site.get("secrets/gradcoord")["data"])
    job = install(
        *(team, "elastic-pool", ENDLESS),
        volume=team.open_claim("shared"),
        checkpoint={"existingClaim": "shared"},
        coordinator=trust | {"namespace": site.name, "clientCertificate": "certificate"},
    ).wait_until_training()
    before = job.processes()

    def deliver(resource, data, path, text):
        """Changes the object in both namespaces, and waits until the workers' file has `text`."""
        for each in (site, team):
            each.patch(resource, data=data)
        for pod in job.pods():
            watch(lambda pod=pod: node.mounted(team, pod, "coordinator", path) == text, path)

    def replace_coordinators():
        old = site.coordinators()
        for pod in old:
            site.delete(f"pods/{name_of(pod)}")
        site.wait_until_gone(*old)
        job.advance()

    both = bundle(first, second)
    deliver("configmaps/roots", both, "ca.crt", both["roots.pem"])
    replace_coordinators()
    deliver("secrets/certificate", pair(second), "tls.crt", (second / "tls.crt").read_text())
    deliver("configmaps/roots", bundle(second), "ca.crt", bundle(second)["roots.pem"])
    replace_coordinators()
    assert job.processes() == before
    job.log.assert_like(undisturbed)
