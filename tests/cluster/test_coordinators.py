"""Coordinators' pods go, and a job that trains notices nothing but a pause."""

import contextlib
import time

import pytest

from jobs import ENDLESS
from pods import is_ready, name_of, watch
from training import column


@pytest.fixture
def job(site, install, undisturbed):
    """Afterwards it must have the same workers and epoch, and the undisturbed run's losses."""
    site.wait_until_whole()
    job = install(site, "elastic-pool", ENDLESS).wait_until_training()
    before, epoch = job.processes(), job.log.records()[-1]["epoch"]
    yield job
    assert job.processes() == before
    assert max(column(job.log.assert_like(undisturbed), "epoch")) == epoch


def test_drain_takes_the_leader_but_not_both(node, site, job):
    leader = site.leader()
    (standby,) = [pod for pod in site.coordinators() if name_of(pod) != name_of(leader)]
    with node.cordoned():
        assert site.evict(leader) == 201
        assert site.evict(standby) == 429
        site.wait_until_gone(leader)
        job.advance()
        assert name_of(site.leader()) == name_of(standby)
        assert site.evict(standby) == 429
    site.wait_until_whole()
    job.advance()


@contextlib.contextmanager
def stale_name(site):
    """The headless Service keeps the addresses that it has, as a DNS cache would."""
    selector = site.get("services/gradcoord")["spec"]["selector"]

    def addresses():
        slices = site.get("endpointslices?labelSelector=kubernetes.io/service-name=gradcoord")
        return {e["addresses"][0] for s in slices["items"] for e in s["endpoints"] or ()}

    old = {pod["status"]["podIP"] for pod in site.coordinators()}
    watch(lambda: addresses() == old, "the Service's addresses")
    site.patch("services/gradcoord", spec={"selector": None})
    try:
        yield
        assert addresses() <= old
    finally:
        site.patch("services/gradcoord", spec={"selector": selector})


@pytest.mark.parametrize("how", ["deleted", "killed"])
def test_both_coordinators_are_lost(node, site, job, measured, short, how):
    for _ in range(1 if short else 3):
        site.wait_until_whole()
        old = site.coordinators()
        with stale_name(site):
            with node.cordoned():  # So that no new one takes over from an old one.
                for pod in old if how == "killed" else ():
                    node.signal(pod["status"]["containerStatuses"][0], "SIGSTOP")
                for pod in old:
                    site.delete(f"pods/{name_of(pod)}?gracePeriodSeconds=2")
                site.wait_until_gone(*old)
                if how == "killed":
                    assert site.leader_address(), "the Lease was given up"
            watch(lambda: any(map(is_ready, site.coordinators())), "a new coordinator")
            ready = time.monotonic()
            job.advance()
            measured(f"From a ready pod to further steps, both {how}", time.monotonic() - ready)
