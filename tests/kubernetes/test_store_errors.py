"""When the Kubernetes store cannot work, it says what an operator must change."""

import contextlib
import http.server
import json
import shutil
import socket
import ssl
import threading
import time

import pytest

from api_server import replace_file
from kube_api import make_certificate
from processes import wait_for
from stores import open_store_fixture  # noqa: F401


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"name": "Not_a_label"}, 'the store\'s name "Not_a_label" must be 1 to 63 lower-case'),
        ({"name": "a" * 64}, "must be 1 to 63"),
        ({"space": "a/b"}, 'the namespace "a/b" must be'),
        ({"env": {"KUBERNETES_SERVICE_HOST": None}}, "needs KUBERNETES_SERVICE_HOST"),
        ({"env": {"KUBERNETES_SERVICE_PORT": "https"}}, "which are not a host and a port"),
    ],
)
def test_bad_setting_is_refused_on_opening(open_store, options, words):
    assert words in open_store(**options).opening["message"]


@pytest.mark.parametrize("file", ["token", "ca.crt", "namespace"])
def test_missing_or_empty_credential_is_named(open_store, namespace, file):
    folder = namespace.credentials("token")
    (folder / file).write_text("\n")
    assert f'{folder}/{file}" is empty' in open_store(credentials=folder).opening["message"]
    (folder / file).unlink()
    message = open_store(credentials=folder).opening["message"]
    assert f'{folder}/{file}" cannot be read: No such file' in message


def test_token_is_read_for_every_call_and_never_shown(open_store, cluster, namespace):
    folder = namespace.credentials("stale-secret")
    store = open_store(credentials=folder)
    message = store.refusal("UNAUTHENTICATED", "read_lease")
    assert f'does not accept the token in "{folder}/token"' in message
    assert "stale-secret" not in message

    replace_file(folder / "token", "two\nsecrets")
    assert "secrets" not in store.refusal("FAILED_PRECONDITION", "read_lease")

    replace_file(folder / "token", namespace.token("default"))
    message = store.refusal("PERMISSION_DENIED", "list_jobs")
    assert "RBAC forbids it" in message
    assert f'{namespace.name}:default" cannot list resource "configmaps"' in message

    replace_file(folder / "token", f"\ufeff {cluster.admin_token}\r\n")
    assert store.call("list_jobs")["jobs"] == []


def test_server_is_verified_and_a_new_authority_is_picked_up(
    open_store, cluster, namespace, processes, tmp_path
):
    folder = namespace.credentials(cluster.admin_token)
    store = open_store(credentials=folder)
    (folder / "ca.crt").write_text("no certificate")
    assert "holds no certificate" in store.refusal("UNAVAILABLE", "list_jobs")
    shutil.copy(make_certificate(processes, tmp_path, "IP:127.0.0.1") / "ca.crt", folder)
    assert "does not vouch for (self-signed" in store.refusal("UNAVAILABLE", "list_jobs")
    shutil.copy(cluster.tls / "ca.crt", folder)
    assert store.call("list_jobs")["jobs"] == []


def test_certificate_for_another_name_is_refused(open_store):
    store = open_store(env={"KUBERNETES_SERVICE_HOST": "localhost"})
    assert "hostname mismatch" in store.refusal("UNAVAILABLE", "list_jobs")


def test_full_quota_is_named(open_store, cluster, namespace):
    limit = {"count/configmaps": "0"}
    namespace.create("resourcequotas", "small", spec={"hard": limit})
    namespace.patch("resourcequotas/small/status", status={"hard": limit, "used": limit})
    trial = ("POST", namespace.path("configmaps?dryRun=All"), {"metadata": {"name": "a"}})
    wait_for(lambda: "exceeded quota" in cluster.request(*trial)[1], "the quota")
    message = open_store().refusal("RESOURCE_EXHAUSTED", "swap_job", job="a")
    assert "ResourceQuota" in message and "exceeded quota: small" in message


def test_missing_namespace_is_named(open_store):
    message = open_store(space="absent").refusal("NOT_FOUND", "swap_job", job="a")
    assert 'namespaces "absent" not found' in message


def test_server_that_is_down_is_named(open_store, closed_address):
    store = open_store(env={"KUBERNETES_SERVICE_PORT": closed_address.partition(":")[2]})
    assert store.opening["code"] == "OK"
    message = store.refusal("UNAVAILABLE", "read_lease")
    assert f"the API server at {closed_address} is out of reach" in message


def test_call_to_a_frozen_server_ends_and_the_store_recovers(open_store, cluster):
    store = open_store()
    store.call("read_lease")
    with cluster.outage():
        assert "did not answer within 2 s" in store.refusal("UNAVAILABLE", "read_lease")
        assert "handshake within 2 s" in store.refusal("UNAVAILABLE", "read_lease")
    store.call("read_lease")


@contextlib.contextmanager
def answering(cluster, *answers, host="127.0.0.1"):
    """A server for answers that a real one cannot be made to give. It repeats the last.

    An answer is a status, a body and any headers. It then closes the connection unannounced, as a
    real one does when that has been idle. Yields its variables, and the times of the requests.
    """
    times = []

    class Handler(http.server.BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"

        def do_GET(self):
            self.rfile.read(int(self.headers.get("Content-Length", 0)))
            status, body, *headers = answers[min(len(times), len(answers) - 1)]
            times.append(time.monotonic())
            self.send_response(status)
            for header in (("Content-Length", str(len(body))), *headers):
                self.send_header(*header)
            self.end_headers()
            self.wfile.write(body.encode())
            self.close_connection = True
            with contextlib.suppress(OSError):
                self.connection.setblocking(False)
                self.connection.unwrap()  # TLS's farewell, which looks like data to a bare peek.

        do_POST = do_GET

    class Server(http.server.HTTPServer):
        address_family = socket.AF_INET6 if ":" in host else socket.AF_INET

        def server_bind(self):  # The inherited one looks the address up in DNS.
            self.socket.bind(self.server_address)

    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(cluster.tls / "tls.crt", cluster.tls / "tls.key")
    with Server((host, 0), Handler) as server:
        server.socket = context.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            port = server.socket.getsockname()[1]
            yield {"KUBERNETES_SERVICE_HOST": host, "KUBERNETES_SERVICE_PORT": port}, times
        finally:
            server.shutdown()


def failure(message, **fields):
    return json.dumps({"kind": "Status", "message": message} | fields)


NO_LEASE = (404, failure("none", reason="NotFound"))


@pytest.mark.parametrize(
    ("status", "body", "code", "words"),
    [
        (404, "<html>", "UNAVAILABLE", "HTTP status 404 and a body that is not Kubernetes's"),
        (200, "[", "UNAVAILABLE", "not Kubernetes's"),
        (200, "{}", "UNAVAILABLE", "not Kubernetes's"),
        (503, failure("slow\ndown"), "UNAVAILABLE", "overloaded or unwell (slow\\ndown)"),
        (409, failure("race", details={"kind": "resourcequotas"}), "UNAVAILABLE", "race"),
        (500, failure("mvcc: database space exceeded"), "RESOURCE_EXHAUSTED", "etcd is full"),
    ],
)
def test_odd_answer_is_never_taken_for_an_empty_store(
    open_store, cluster, status, body, code, words
):
    with answering(cluster, (status, body)) as (env, _):
        store = open_store(env=env)
        for verb in ("read_lease", "list_jobs"):
            assert words in store.refusal(code, verb)


def test_server_may_have_an_ipv6_address(open_store, cluster, ipv6):
    with answering(cluster, NO_LEASE, host=ipv6) as (env, _):
        assert open_store(env=env).call("read_lease")["version"] == ""


def test_connection_that_the_server_has_closed_costs_no_call(open_store, cluster):
    stored = {"apiVersion": "v1", "metadata": {"uid": "u", "resourceVersion": "1"}}
    with answering(cluster, (201, json.dumps(stored))) as (env, times):
        store = open_store(env=env)
        for job in "abc":
            assert store.call("swap_job", job=job) == "u/1"
    assert len(times) == 3


@pytest.mark.parametrize(
    ("refusal", "pause"),
    [
        ((429, "Too many requests, please try again later.", ("Retry-After", "2")), 2),
        ((429, failure("no header")), 1),
        ((503, failure("starting"), ("Retry-After", "1")), 1),
    ],
)
def test_call_is_made_again_after_the_pause_that_is_asked_for(open_store, cluster, refusal, pause):
    with answering(cluster, refusal, NO_LEASE) as (env, times):
        store = open_store(env=env)
        assert store.call("read_job", job="a")["version"] == ""
    assert len(times) == 2 and times[1] - times[0] >= pause


def test_long_pause_fails_calls_at_once_and_spares_the_server(open_store, cluster):
    with answering(cluster, (429, "Too many requests", ("Retry-After", "60"))) as (env, times):
        store = open_store(env=env)
        for _ in range(3):
            assert "too many requests" in store.refusal("UNAVAILABLE", "read_lease")
    assert len(times) == 1
