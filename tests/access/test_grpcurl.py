"""Health and reflection, through a real grpcurl."""

import json
import signal
import subprocess

import pytest

from callers import PATIENT
from platform_tools import find_tool

COORDINATOR = "gradcoord.v1.Coordinator"
HEALTH = "grpc.health.v1.Health"


@pytest.fixture
def grpcurl(processes):
    program = find_tool("grpcurl")
    return lambda *words, **options: processes.start(program, *words, **options)


@pytest.fixture
def probe(grpcurl, build_dir):
    """Checks health as a probe does, with no reflection."""
    descriptors = build_dir / "server" / "access" / "descriptors.bin"

    def call(*words, service="", method="Check"):
        request = json.dumps({"service": service})
        return grpcurl("-protoset", descriptors, "-d", request, *words, f"{HEALTH}/{method}")

    return call


def output(process):
    assert process.wait() == 0, process
    return process.stdout


def failure(process):
    assert process.wait() != 0, process
    return process.stderr


def test_grpcurl_lists_describes_and_calls(serve, callers, grpcurl):
    address = serve(*PATIENT).address
    callers.job(address, {}, size=1)
    assert output(grpcurl("-plaintext", address, "list")).split() == [COORDINATOR, HEALTH]
    described = output(grpcurl("-plaintext", address, "describe"))
    assert "rpc GetStatus ( .gradcoord.v1.StatusRequest )" in described and "rpc Watch" in described
    for symbol, fact in (
        ("gradcoord.v1.StatusRequest", "// Empty for all jobs."),
        (f"{COORDINATOR}.Attach", "stream .gradcoord.v1.WorkerMessage"),
    ):
        assert fact in output(grpcurl("-plaintext", address, "describe", symbol))
    assert "not found" in failure(grpcurl("-plaintext", address, "describe", "no.Such"))
    status = json.loads(output(grpcurl("-plaintext", address, f"{COORDINATOR}/GetStatus")))
    assert [job["name"] for job in status["jobs"]] == ["run"]
    assert '"SERVING"' in output(grpcurl("-plaintext", address, f"{HEALTH}/Check"))


def test_health_is_open_to_all_and_reflection_is_not(serve, grpcurl, probe, ca, tmp_path):
    (tmp_path / "token").write_text("s3cret-9f2c61d07")
    flags = ("--tls-client-ca", ca.cert, "--token-file", tmp_path / "token")
    target = ("-cacert", ca.cert, serve(*ca.server().flags, *flags).address)
    assert '"SERVING"' in output(probe(*target))
    assert "NotFound" in failure(probe(*target, service="no.Such"))
    assert "over 4,096 bytes" in failure(probe(*target, service="x" * 5000))
    client = ca.client()
    certificate = ("-cert", client.cert, "-key", client.key)
    token = ("-H", "authorization: Bearer s3cret-9f2c61d07")
    assert "it has no client certificate" in failure(grpcurl(*token, *target, "list"))
    assert "it has no token" in failure(grpcurl(*certificate, *target, "list"))
    assert "version" in output(grpcurl(*certificate, *token, *target, f"{COORDINATOR}/GetStatus"))


def test_standby_is_healthy_and_a_watch_sees_it_take_over(serve, probe, tmp_path):
    def watch(server):
        return probe("-plaintext", server.address, service=COORDINATOR, method="Watch")

    leader = serve("--state-dir", tmp_path)
    watch(leader).wait_for_output('"SERVING"')
    standby = serve("--state-dir", tmp_path)
    assert '"SERVING"' in output(probe("-plaintext", standby.address))
    watcher = watch(standby)
    watcher.wait_for_output('"NOT_SERVING"')
    leader.send_signal(signal.SIGTERM)
    assert leader.wait() == 0
    watcher.wait_for_output('"SERVING"')


def test_stream_that_joined_its_own_job_cannot_go_on_to_anothers(serve, callers, grpcurl, tmp_path):
    (tmp_path / "tokens").write_text('token-of-the-first "own"\ntoken-of-the-second "other"')
    address = serve("--token-file", tmp_path / "tokens", *PATIENT).address
    other = callers.job(address, {"GRADCOORD_TOKEN": "token-of-the-second"}, "other")
    flags = ("-plaintext", "-H", "authorization: Bearer token-of-the-first", "-d", "@")
    stream = grpcurl(*flags, address, f"{COORDINATOR}/Attach", stdin=subprocess.PIPE)
    for job, size, reply in (("own", 1, '"joined"'), ("other", 2, "its token is not for job")):
        join = {"job": job, "world_size": size, "incarnation": 1, "attempt": 1, "host": "h"}
        stream.popen.stdin.write(json.dumps({"join": join}).encode())
        stream.popen.stdin.flush()
        stream.wait_for_output(reply)
    other.step()
