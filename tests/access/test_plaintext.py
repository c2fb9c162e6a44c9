"""No token crosses a network unencrypted unless that is asked for. The hosts are namespaces."""

import sys

import pytest

TOKEN = {"GRADCOORD_TOKEN": "s3cret-9f2c61d07"}
ALLOWED = {"GRADCOORD_ALLOW_PLAINTEXT_TOKEN": 1}

# Passes port 7000 on to the coordinator, and prints what callers send.
TAP = """
import socket, sys, threading
def copy(source, sink, log):
    while data := source.recv(65536):
        log and print(data, flush=True)
        sink.sendall(data)
    sink.shutdown(socket.SHUT_WR)
listener = socket.create_server(("0.0.0.0", 7000))
print("ready", flush=True)
while True:
    ends = listener.accept()[0], socket.create_connection(("127.0.0.1", 7411))
    threading.Thread(target=copy, args=(*ends, True)).start()
    threading.Thread(target=copy, args=(*ends[::-1], False)).start()
"""


@pytest.fixture
def tokens(tmp_path):
    (tmp_path / "tokens").write_text(TOKEN["GRADCOORD_TOKEN"])
    return ("--token-file", tmp_path / "tokens")


@pytest.fixture
def serve_on(bin_dir):
    def start(host, listen, *flags):
        server = host.start(bin_dir / "gradcoord", "serve", "--listen", listen, *flags)
        server.wait_for_output("listening on")
        return server

    return start


@pytest.fixture
def outcomes(callers):
    """What a worker and `gradcoord status` on a host end with."""

    def run(host, address, env):
        started = (
            callers.worker(address, env, "run", prefix=host.enter),
            callers.ask(address, env, prefix=host.enter),
        )
        return [(caller.wait(), caller.stderr) for caller in started]

    return run


def test_token_stays_on_its_host_unless_allowed(hosts, serve_on, outcomes, tokens):
    first, second = hosts.cluster(2)
    serve_on(first, "127.0.0.1:7411", *tokens)
    tap = first.start(sys.executable, "-c", TAP)
    tap.wait_for_output("ready")

    for env in (TOKEN, TOKEN | dict.fromkeys(ALLOWED, 0), {"GRADCOORD_TOKEN_FILE": tokens[1]}):
        for code, said in outcomes(second, "node0:7000", env):
            assert code == 1 and "GRADCOORD_ALLOW_PLAINTEXT_TOKEN=1" in said, said
    assert "Coordinator/Attach" in tap.stdout and "s3cret" not in tap.stdout

    assert outcomes(second, "node0:7000", TOKEN | ALLOWED) == [(0, "")] * 2
    assert "s3cret" in tap.stdout
    for name in ("localhost", "node0", "0.0.0.0"):
        assert outcomes(first, f"{name}:7000", TOKEN) == [(0, "")] * 2


def test_standby_on_loopback_does_not_lead_a_token_onto_the_network(
    hosts, serve_on, outcomes, tokens, tmp_path
):
    first, second = hosts.cluster(2)
    flags = (*tokens, "--state-dir", tmp_path / "state")
    serve_on(first, "10.0.0.1:7411", *flags, "--allow-plaintext-token")
    serve_on(second, "127.0.0.1:7411", *flags)
    for code, said in outcomes(second, "127.0.0.1:7411", TOKEN):
        assert code == 1 and "10.0.0.1:7411 wants a token, which was not sent" in said, said


def test_tls_or_a_coordinator_that_wants_no_token_needs_no_option(
    hosts, serve_on, outcomes, tokens, ca
):
    first, second = hosts.cluster(2)
    serve_on(first, "0.0.0.0:7411", *tokens, *ca.server("DNS:node0").flags)
    serve_on(first, "0.0.0.0:7412", "--allow-unauthenticated")
    assert outcomes(second, "node0:7411", TOKEN | ca.env) == [(0, "")] * 2
    assert outcomes(second, "node0:7412", TOKEN) == [(0, "")] * 2


def test_coordinator_asks_for_no_token_in_the_clear(hosts, serve_on, bin_dir, tokens):
    (host,) = hosts.cluster(1)
    for flag in ("--listen", "--http"):
        server = host.run(bin_dir / "gradcoord", "serve", *tokens, flag, "0.0.0.0:7412")
        assert server.returncode == 1 and "--allow-plaintext-token" in server.stderr, server
    server = serve_on(host, "node0:7411", *tokens)
    assert "listening on node0:7411" in server.stdout and "With TLS" in server.stderr
