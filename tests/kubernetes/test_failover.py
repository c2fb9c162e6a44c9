"""Real coordinators, with the chart's account, under a real training run."""

import signal

from api_server import replace_file
from coordinators import Training
from processes import wait_for
from training import column, read_log, the_error

SMALL = "--batch=4"
ENDLESS = (SMALL, "--steps=1000000000")


def term(release):
    return int(release.lease()["metadata"]["annotations"]["gradcoord/term"])


def assert_unbroken(training):
    """Every step was taken once, in the first epoch."""
    training.stop()
    records = read_log(training.log)
    assert column(records, "step") == list(range(1, len(records) + 1))
    assert set(column(records, "epoch")) == {1}
    return records


def test_killing_the_leader_loses_no_step(release, processes, bin_dir, tmp_path):
    training = Training(release.install(), *ENDLESS)
    training.advance()
    (record,) = release.records()
    assert record["metadata"]["annotations"]["gradcoord/job"] == "run"
    assert release.lease()["spec"]["leaseDurationSeconds"] == 5  # All that a standby waits.

    before = term(release)
    wait_for(release.leader).kill()
    training.advance()
    assert term(release) > before and release.running() == [release.leader()]
    records = assert_unbroken(training)

    log = tmp_path / "undisturbed.jsonl"
    data = next(word for word in training.ranks[0].command if word.startswith("--data="))
    undisturbed = processes.run(
        *(bin_dir / "gradcoord", "run", "-n", len(training.ranks), "--"),
        *(bin_dir / "gradcoord-worker", data, SMALL, "--steps", len(records), "--log", log),
    )
    assert undisturbed.returncode == 0, undisturbed
    assert records == read_log(log)


def test_rolling_upgrade_hands_over_without_waiting_for_the_lease(release):
    # No wait in a test is this long, so only a lease that was given up can be taken.
    training = Training(release.install("--lease-duration=10m"), *ENDLESS)
    training.advance()
    for expected in (2, 3):
        old = release.leader()
        old.send_signal(signal.SIGTERM)
        assert old.wait() == 0, old
        training.advance()
        assert term(release) == expected and release.running() == [release.leader()]
        release.start_coordinator(replacing=old)
    assert_unbroken(training)


def test_steps_go_on_through_an_outage_of_the_api_server(release, cluster):
    training = Training(release.install(), *ENDLESS)
    training.advance()
    leader = wait_for(release.leader)

    def has_lost_its_lease():
        log = leader.stderr
        return log.rfind("the lease has run out") > log.rfind("the lease is renewed")

    with cluster.outage():
        wait_for(has_lost_its_lease, lambda: f"the end of the lease of {leader}")
        training.advance()
        leader.wait_for_output(rf"the API server at 127\.0\.0\.1:{cluster.port} ")
        assert all(release.probe(pod, "/healthz") for pod in release.coordinators)
    for pod in release.coordinators:
        wait_for(lambda pod=pod: release.probe(pod, "/readyz"), "readiness")
    training.advance()
    assert_unbroken(training)


def test_rotated_token_is_picked_up(release):
    # The API server remembers a revoked token for a while, so the new one is another account's.
    release.install()
    old = (release.coordinators[0].credentials / "token").read_text()
    release.create("serviceaccounts", "next")
    new = release.token("next")
    accounts = [{"kind": "ServiceAccount", "name": name} for name in ("gradcoord", "next")]
    release.patch("rolebindings/gradcoord", subjects=accounts)
    release.wait_for_access(new, "configmaps")
    for pod in release.coordinators:
        replace_file(pod.credentials / "token", new)
    release.patch("rolebindings/gradcoord", subjects=accounts[1:])
    release.wait_for_access(old, "configmaps", allowed=False)

    renewed = release.lease()["spec"]["renewTime"]
    wait_for(lambda: release.lease()["spec"]["renewTime"] != renewed, "a renewal")
    Training(release, SMALL, "--steps=3").wait()  # An epoch forms only once it is stored.


def test_job_whose_record_would_not_fit_is_refused_at_once(release):
    error = the_error(release.install().start_rank(0, 32768))
    assert "JoinError" in error and "the limit is 1048576" in error
    assert not release.records()


def test_standby_sends_workers_to_a_leader_with_an_ipv6_address(release, ipv6):
    release.install(host=f"[{ipv6}]")
    standbys = [pod for pod in release.coordinators if pod is not release.leader()]
    Training(release, SMALL, "--steps=3", pods=standbys).wait()
