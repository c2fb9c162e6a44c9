"""When the Kubernetes store cannot work, it says what an operator must change."""

import contextlib
import http.server
import json
import shutil
import socket
import ssl
import threading

import pytest

from cluster import make_certificate, replace_file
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
def answering(cluster, host, status, body):
    """A server with one answer, for those that a real one cannot be made to give."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(status)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body.encode())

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
            yield {"KUBERNETES_SERVICE_HOST": host, "KUBERNETES_SERVICE_PORT": port}
        finally:
            server.shutdown()


def failure(message, **fields):
    return json.dumps({"kind": "Status", "message": message} | fields)


@pytest.mark.parametrize(
    ("status", "body", "code", "words"),
    [
        (404, "<html>", "UNAVAILABLE", "HTTP status 404 and a body that is not Kubernetes's"),
        (200, "[", "UNAVAILABLE", "not Kubernetes's"),
        (200, "{}", "UNAVAILABLE", "not Kubernetes's"),
        (429, failure("slow\ndown"), "UNAVAILABLE", "overloaded or unwell (slow\\ndown)"),
        (409, failure("race", details={"kind": "resourcequotas"}), "UNAVAILABLE", "race"),
        (500, failure("mvcc: database space exceeded"), "RESOURCE_EXHAUSTED", "etcd is full"),
    ],
)
def test_odd_answer_is_never_taken_for_an_empty_store(
    open_store, cluster, status, body, code, words
):
    with answering(cluster, "127.0.0.1", status, body) as env:
        store = open_store(env=env)
        for verb in ("read_lease", "list_jobs"):
            assert words in store.refusal(code, verb)


def test_server_may_have_an_ipv6_address(open_store, cluster, ipv6):
    with answering(cluster, ipv6, 404, failure("none", reason="NotFound")) as env:
        assert open_store(env=env).call("read_lease")["version"] == ""
