"""What `gradcoord serve --http` says of real workers."""

import math
import signal
import ssl
import urllib.parse

import pytest

from access.certificates import EXPIRED, Authority
from watched import Watched, drift


@pytest.fixture
def start(processes, build_dir):
    started = []

    def start_one(**flags):
        started.append(Watched(processes, build_dir, **flags))
        return started[-1]

    yield start_one
    for cluster in started:
        cluster.close()


def key(ranks, name, label=""):
    return f'gradcoord_job_{name}{{training_job="{ranks.job}"{label and ","}{label}}}'


def test_metrics_follow_a_job_through_steps_errors_a_stall_and_its_end(start):
    cluster = start()
    ranks = cluster.replicated_job(2)
    step = {"loss_sum": 3.0, "weight": 2.0, "max_norm": 1.0}
    ranks.step("finish_step", *[{"w": [math.nan, 0.0]}] * 2, step=6, **step)
    ranks.step("finish_step", *[{"w": [12.0, 16.0]}] * 2, step=7, **step)
    ranks.step("clip", {"w": [0.0, 0.0]}, {"w": [0.0, 1.0]})
    ranks[0].send("barrier")

    stalled = key(ranks, "open_round_age_seconds")
    metrics = cluster.wait_for_metrics(lambda m: m.get(stalled, 0) >= 1)
    expected = {
        key(ranks, "step"): 7,
        key(ranks, "loss"): 1.5,
        key(ranks, "weight"): 4,
        key(ranks, "gradient_norm"): 5,
        key(ranks, "steps_total"): 2,
        key(ranks, "clipped_steps_total"): 1,
        key(ranks, "nonfinite_steps_total"): 1,
        key(ranks, "replica_drifts_total"): 1,
        key(ranks, "refusals_total", 'reason="replica"'): 1,
        key(ranks, "rounds_total", 'call="finish_step"'): 2,
        key(ranks, "epochs_total"): 1,
        key(ranks, "awaited_ranks"): 1,
        key(ranks, "hang_seconds"): 0,
        key(ranks, "members", 'state="waiting"'): 1,
        "gradcoord_lease_held": 1,
    }
    assert {name: metrics.get(name) for name in expected} == expected
    assert "for rank 1 (" in cluster.get("/").text

    ranks[1].call("barrier")
    ranks[0].receive()
    metrics = cluster.wait_for_metrics(lambda m: m[stalled] == 0)
    assert metrics[key(ranks, "round_wait_seconds_sum")] >= 1

    ranks.call("close")
    metrics = cluster.wait_for_metrics(lambda m: m["gradcoord_jobs"] == 0)
    ended = key(ranks, "end_time_seconds", 'outcome="finished"')
    assert [name for name in metrics if "training_job" in name] == [ended]
    assert metrics['gradcoord_refusals_total{reason="replica"}'] == 1
    assert "ReplicaError" in cluster.get("/").text


def test_a_hang_is_named_and_its_post_mortem_outlives_the_coordinator(start, tmp_path):
    cluster = start(state_dir=tmp_path, stall_warning="200ms", grace="10ms", settle="10ms")
    ranks = cluster.replicated_job(2)
    each = [{"gradients": {"w": [1.0, 2.0]}, "loss_sum": loss} for loss in (1.0, math.nan)]
    ranks.call("finish_step", each, weight=1.0, step=41)
    ranks[1].send("barrier")

    metrics = cluster.wait_for_metrics(lambda m: m.get(key(ranks, "hang_seconds"), 0) > 0)
    culprits = {"hang": 0, "straggler": -1, "nonfinite": 1}
    assert {f: metrics[key(ranks, "culprit_rank", f'fault="{f}"')] for f in culprits} == culprits
    assert f"Rank 0 ({ranks[0].label}) has not come" in cluster.get("/").text

    ranks[0].process.kill()
    ranks[1].receive()
    ranks[1].call("close")
    failed = key(ranks, "end_time_seconds", 'outcome="failed"')
    before = cluster.wait_for_metrics(lambda m: failed in m)[failed]
    cluster.coordinator.send_signal(signal.SIGTERM)
    cluster.coordinator.wait()
    cluster = start(state_dir=tmp_path)

    assert cluster.wait_for_metrics(lambda m: failed in m)[failed] == pytest.approx(before, abs=5)
    page = cluster.get(f"/?job={ranks.job}").text
    assert f"after step 41, on rank 0 ({ranks[0].label})" in page
    assert "Step 41 was not finite: NaN or infinity first appeared on rank 1" in page


def test_drift_that_is_only_warned_of_is_counted(start):
    cluster = start()
    ranks = cluster.replicated_job(2)

    ranks.step("clip", {"w": [3.0, 4.0]}, {"w": [3.0, 5.0]}, replica_check="warn")

    metrics = cluster.wait_for_metrics(lambda m: m.get(key(ranks, "steps_total")) == 1)
    assert metrics[key(ranks, "replica_drifts_total")] == 1
    assert metrics[key(ranks, "refusals_total", 'reason="replica"')] == 0


def test_a_jobs_token_sees_only_its_job(start, tmp_path):
    tokens = tmp_path / "tokens"
    tokens.write_text('token-of-the-operator\ntoken-of-the-first-job "run1"\n')
    cluster = start(token_file=tokens)
    cluster.replicated_job(2, token="token-of-the-first-job")
    drift(cluster.replicated_job(2, token="token-of-the-operator"))
    cluster.wait_for_metrics(lambda m: m["gradcoord_jobs"] == 2, "token-of-the-operator")

    for path in ("/", "/metrics"):
        assert "run2" in cluster.get(path, "token-of-the-operator").text
        own = cluster.get(path, "token-of-the-first-job").text
        assert "run1" in own and "run2" not in own
        assert [cluster.get(path, token).status for token in (None, "wrong")] == [401, 401]
    other = cluster.get("/?job=run2", "token-of-the-first-job")
    assert other.status == 404 and "ReplicaError" not in other.text


def test_a_standby_is_ready_names_the_leader_and_takes_over(start, tmp_path):
    leader = start(state_dir=tmp_path)
    ranks = leader.job(1)
    standby = start(state_dir=tmp_path)
    leader.wait_for_metrics(lambda m: m['gradcoord_store_writes_total{result="ok"}'] > 0)

    standby.wait_for_metrics(lambda _: leader.address in standby.get("/").text)
    assert "is a standby" in standby.get("/").text
    assert standby.get("/readyz").status == 200
    assert standby.metrics()["gradcoord_leader"] == 0

    leader.coordinator.send_signal(signal.SIGKILL)
    metrics = standby.wait_for_metrics(lambda m: key(ranks, "epoch") in m)
    assert (metrics["gradcoord_lease_held"], metrics["gradcoord_term"]) == (1, 2)
    assert ">recovering<" in standby.get("/?" + urllib.parse.urlencode({"job": ranks.job})).text
    ranks[0].process.kill()  # Or it would look for its leader before it exits.


def test_with_mutual_tls_only_probes_get_in_without_a_certificate(start, tmp_path):
    authority = Authority(tmp_path, "ours")
    served, shown = authority.server(), authority.client()
    cluster = start(tls_cert=served.cert, tls_key=served.key, tls_client_ca=authority.cert)
    member, stranger, expired = (
        ssl.create_default_context(cafile=authority.cert) for _ in range(3)
    )
    member.load_cert_chain(shown.cert, shown.key)
    old = authority.client(valid_s=EXPIRED)
    expired.load_cert_chain(old.cert, old.key)

    for path in ("/", "/metrics"):
        assert cluster.get(path, tls=member).status == 200
        for tls, reason in ((stranger, "certificate"), (expired, "expired"), (None, "https://")):
            refused = cluster.get(path, tls=tls)
            assert refused.status == 403 and reason in refused.text, refused
    assert [cluster.get("/healthz", tls=tls).status for tls in (None, stranger)] == [200, 200]


def test_page_answers_to_the_names_of_its_flags_and_its_certificate(start, tmp_path):
    authority = Authority(tmp_path, "ours")
    served = authority.server("IP:127.0.0.1,DNS:*.pods.test")
    names = {"http_name": "a.test,b.test", "advertise": "leader.test:0"}
    cluster = start(tls_cert=served.cert, tls_key=served.key, state_dir=tmp_path / "state", **names)
    tls = ssl.create_default_context(cafile=authority.cert)

    hosts = ("a.test", "b.test:443", "leader.test", "one.pods.test", "c.test")
    assert [cluster.get("/", tls=tls, host=host).status for host in hosts] == [200] * 4 + [421]


def test_serve_with_its_http_port_in_use_fails_and_says_so(start, processes, bin_dir):
    taken = start().http

    second = processes.run(
        bin_dir / "gradcoord", "serve", "--listen", "127.0.0.1:0", "--http", taken
    )

    assert second.returncode != 0 and f"{taken}: the port is already in use" in second.stderr
