"""Workers' pods come and go, and the losses are those of a run that nothing happened to."""

import time

import pytest

from jobs import ENDLESS
from pods import watch
from training import column, steps_repeated


def evict_in_turn(job, count, measured):
    """The other pods' workers must stay, in the same containers."""
    for _ in range(count):
        before = job.processes()
        victim = job.pods()[0]
        start = time.monotonic()
        assert job.site.evict(victim) == 201
        job.site.wait_until_gone(victim)
        job.advance()
        measured(
            f"From an eviction to the replacement's steps, {job.name}", time.monotonic() - start
        )
        del before[victim["metadata"]["uid"]]
        assert before.items() < job.processes().items()


def test_pool_is_scaled_up_and_down(site, install, undisturbed):
    job = install(site, "elastic-pool", ENDLESS).wait_until_training()
    before = job.processes()
    site.kubectl("logs", f"deploy/{job.name}")  # It fails unless it picks the worker's container.
    job.upgrade(workers=5)
    job.advance()
    assert before.items() < job.processes().items()
    job.upgrade(workers=2)
    job.advance()
    assert steps_repeated(job.log.assert_like(undisturbed)) == 0


@pytest.mark.parametrize("example", ["elastic-pool", "fixed"])
def test_evictions_in_a_row_cost_no_step(site, install, undisturbed, measured, short, example):
    job = install(site, example, ENDLESS).wait_until_training()
    evict_in_turn(job, 3 if short else 20, measured)
    assert steps_repeated(job.log.assert_like(undisturbed)) == 0


@pytest.mark.full
@pytest.mark.parametrize(
    ("example", "signal"),
    [("elastic-pool", "SIGKILL"), ("elastic-pool", "SIGTERM"), ("fixed", "SIGKILL")],
)
def test_worker_whose_pod_stays_is_started_again(node, site, install, undisturbed, example, signal):
    job = install(site, example, ENDLESS, "--checkpoint-every=10").wait_until_training()
    before = job.processes()
    victim = job.pods()[0]
    node.signal(victim["status"]["initContainerStatuses"][0], signal)
    watch(lambda: job.processes() != before, "a new container")
    job.advance()
    del before[victim["metadata"]["uid"]]
    assert before.items() < job.processes().items()
    job.log.assert_like(undisturbed)


@pytest.mark.full
def test_fixed_job_goes_on_at_another_size(site, install, undisturbed):
    job = install(site, "fixed", ENDLESS).wait_until_training()
    job.upgrade(workers=2)
    job.wait_until_training()
    job.log.assert_like(undisturbed)


@pytest.mark.full
def test_torchrun_example_outlives_evictions(site, install, measured):
    def undisturbed(steps):
        """The example as it is, unless the other run has gone further."""
        steps = max(steps, 200)
        calm = install(site, "torchrun", f"--steps={steps}", keepFinishedPods="0s")
        calm.wait_until_finished()
        records = calm.log.records()
        assert column(records, "step") == list(range(1, steps + 1))
        assert records[-1]["loss"] < records[0]["loss"]
        return records

    job = install(site, "torchrun", ENDLESS).wait_until_training()
    watch(lambda: len(job.log.records()) > 20, "a checkpoint")
    evict_in_turn(job, 3, measured)
    job.upgrade(workers=0)
    watch(lambda: not job.pods(), "the end of the agents")
    records = job.log.assert_like(undisturbed)
    assert column(records, "step").count(1) == 1
