"""TLS and mutual TLS, against `gradcoord serve`."""

import json
import socket

import pytest

from callers import PATIENT, Volume
from certificates import EXPIRED, NOT_YET, Authority, Pair, openssl
from processes import wait_for
from tls_server import TlsServer


def by_name(address):
    return address.replace("127.0.0.1", "localhost")


def test_job_runs_over_tls_by_address_or_name(serve, callers, ca):
    address = serve(*ca.server(rsa=True).flags).address
    callers.job(address, ca.env).step()
    callers.admitted(by_name(address), ca.env)


def test_ipv6_address_is_found_in_the_certificate(serve, callers, ca):
    try:
        socket.create_server(("::1", 0), family=socket.AF_INET6).close()
    except OSError:
        pytest.skip("this machine has no IPv6 loopback")
    callers.admitted(serve(*ca.server("IP:::1").flags, listen="[::1]:0").address, ca.env)


def test_chains_through_an_intermediate_work_on_both_sides(serve, callers, ca, tmp_path):
    middle = Authority(tmp_path, "middle", parent=ca)
    address = serve(*middle.server().flags, "--tls-client-ca", ca.cert).address
    callers.admitted(address, ca.env | middle.client().env)
    lapsed = Authority(tmp_path, "lapsed", parent=ca, valid_s=EXPIRED)
    fact = 'is signed by "CN=lapsed", which expired on'
    callers.refused(address, ca.env | lapsed.client().env, fact)


def test_pem_from_windows_or_yaml_and_in_one_file_works(serve, callers, ca, tmp_path):
    def untidy(name, *paths):
        lines = "".join(path.read_text() for path in paths).splitlines()
        text = "\ufeff" + "".join(f"    {line} \r\n" for line in lines)
        (tmp_path / name).write_bytes(text.encode())
        return tmp_path / name

    server, client = ca.server(), ca.client()
    server, client = untidy("s", server.key, server.cert), untidy("c", client.cert, client.key)
    authority = untidy("ca", ca.cert)
    address = serve(*Pair(server, server).flags, "--tls-client-ca", authority).address
    callers.admitted(address, {"GRADCOORD_TLS_CA": authority} | Pair(client, client).env)


def test_untrusted_or_misnamed_coordinator_is_refused(serve, callers, ca, other_ca, tmp_path):
    address = serve(*ca.server("DNS:a.test,IP:127.0.0.9").flags).address
    named = {"GRADCOORD_TLS_SERVER_NAME": "a.test"}
    callers.admitted(address, ca.env | named)
    callers.refused(address, other_ca.env | named, "is not trusted", 'its issuer "CN=our CA"')
    callers.refused(address, Authority(tmp_path, "our CA").env | named, "is not trusted")
    callers.refused(address, ca.env, 'DNS:a.test, IP Address:127.0.0.9, not for "127.0.0.1"')
    callers.refused(by_name(address), ca.env, 'not for "localhost"', "GRADCOORD_TLS_SERVER_NAME")


def test_coordinator_whose_certificate_is_out_of_date_or_a_clients_is_refused(callers, ca):
    # `gradcoord serve` does not start with the first two.
    for pair, fact in (
        (ca.server(valid_s=EXPIRED), '"CN=coordinator" expired on 2'),
        (ca.server(valid_s=NOT_YET), "is not valid until 2"),
        (ca.client(), "is not for servers"),
    ):
        with TlsServer(pair) as server:
            callers.refused(server.address, ca.env, fact)


def test_certificate_that_expires_while_served_stops_only_new_callers(serve, callers, ca, tmp_path):
    files = Volume(tmp_path / "tls", **vars(ca.server()))
    server = serve(*Pair(files.cert, files.key).flags, *PATIENT)
    job = callers.job(server.address, ca.env)
    # On a busy machine a brief one may expire before it is loaded.
    for tries, life_s in enumerate((2, 8, 32)):
        files.update(**vars(ca.server(valid_s=(-60, life_s))))
        server.wait_for_output(rf"(?s)((reloaded|keeping the old).*){{{tries + 1}}}")
        if "reloaded" in server.stderr:
            break
    server.wait_for_output("the TLS certificate expired on")
    callers.refused(server.address, ca.env, '"CN=coordinator" expired on')
    job.step()


def test_tls_on_one_side_only_is_named(serve, callers, ca):
    callers.refused(serve(*ca.server().flags).address, {}, "it wants TLS", "GRADCOORD_TLS_CA")
    callers.refused(serve().address, ca.env, "it does not use TLS")


def test_missing_untrusted_and_expired_client_certificates_are_refused(
    serve, callers, ca, other_ca, tmp_path
):
    own = ca.server()
    server = serve(*own.flags, "--tls-client-ca", ca.cert)
    job = callers.job(server.address, ca.env | ca.client().env)
    for env, fact in (
        ({}, "it has no client certificate"),
        (other_ca.client().env, 'is not trusted: its issuer "CN=other CA"'),
        (Authority(tmp_path, "our CA").client().env, "is not trusted"),
        (Authority(tmp_path, "self").pair.env, "is not trusted"),
        (ca.client(valid_s=EXPIRED).env, '"CN=worker" expired on 2'),
        (ca.client(valid_s=NOT_YET).env, "is not valid until 2"),
        (own.env, "is not for clients"),
    ):
        callers.refused(server.address, ca.env | env, fact, "GRADCOORD_TLS_CERT")
    job.step()
    server.wait_for_output("it has no client certificate")


def test_trusted_certificate_in_a_strangers_chain_admits_nobody(serve, callers, ca, other_ca):
    address = serve(*ca.server().flags, "--tls-client-ca", ca.cert).address
    stranger, trusted = other_ca.client(), ca.client()
    callers.admitted(address, ca.env | trusted.env)
    parts = (stranger.cert, trusted.cert, other_ca.cert, ca.cert)
    stranger.cert.write_text("".join(part.read_text() for part in parts))
    callers.refused(address, ca.env | stranger.env, "is not trusted")


def test_with_tokens_and_a_client_ca_a_caller_needs_both(serve, callers, ca, tmp_path):
    (tmp_path / "token").write_text("s3cret-9f2c61d07")
    flags = ("--tls-client-ca", ca.cert, "--token-file", tmp_path / "token")
    address = serve(*ca.server().flags, *flags).address
    token, certificate = {"GRADCOORD_TOKEN": "s3cret-9f2c61d07"}, ca.client().env
    callers.refused(address, ca.env | token, "it has no client certificate")
    callers.refused(address, ca.env | certificate, "it has no token")
    callers.admitted(address, ca.env | token | certificate)


def test_unusable_files_stop_the_start(refusal_to_start, ca, tmp_path):
    good, other = ca.server(), ca.server()
    junk, short, locked = tmp_path / "junk", tmp_path / "short", tmp_path / "locked"
    junk.write_text("not PEM\n")
    short.write_text(good.cert.read_text() + ca.cert.read_text()[:200])
    openssl(tmp_path, "pkey", "-in", good.key, "-aes128", "-passout", "pass:word", "-out", locked)
    lapsed = Authority(tmp_path, "lapsed", valid_s=EXPIRED)
    for flags, fact in (
        (Pair(tmp_path / "none", good.key).flags, 'none" cannot be read: No such file'),
        (Pair(junk, good.key).flags, 'junk" is not a PEM certificate'),
        (Pair(good.key, good.cert).flags, "is not a PEM certificate"),
        (Pair(short, good.key).flags, "damaged or cut short"),
        (Pair(good.cert, junk).flags, 'junk" is not a PEM private key'),
        (Pair(good.cert, locked).flags, "has a password"),
        (Pair(good.cert, other.key).flags, "does not match the TLS certificate"),
        (ca.server(valid_s=EXPIRED).flags, "expired on"),
        (ca.server(valid_s=NOT_YET).flags, "is not valid until"),
        ([*good.flags, "--tls-client-ca", junk], "the client CA"),
        ([*good.flags, "--tls-client-ca", lapsed.cert], "expired on"),
        (["--tls-cert", good.cert], "key"),
        (["--tls-client-ca", ca.cert], "cert"),
    ):
        assert fact in refusal_to_start(*flags)


def test_workers_unusable_files_are_refused_before_any_call(callers, closed_address, ca, tmp_path):
    good, other = ca.client(), ca.client()
    for env, fact in (
        ({"GRADCOORD_TLS_CA": tmp_path / "none"}, "cannot be read"),
        ({"GRADCOORD_TLS_CA": good.key}, "is not a PEM certificate"),
        ({"GRADCOORD_TLS_CA": "/dev/null"}, "must be a regular file"),
        (good.env, "needs the coordinator's CA"),
        (ca.env | {"GRADCOORD_TLS_CERT": good.cert}, "go together"),
        (ca.env | Pair(good.cert, other.key).env, "does not match"),
        (ca.env | {"GRADCOORD_TLS_SERVER_NAME": "a.test:7411"}, "with no port"),
    ):
        callers.refused(closed_address, env, fact)


@pytest.mark.parametrize("tls", [True, False])
def test_resets_are_not_taken_for_a_refusal(serve, callers, ca, tls):
    with TlsServer(None) as resetting:
        worker = callers.worker(resetting.address, ca.env if tls else {}, "run")
        wait_for(lambda: resetting.connections >= 6 or worker.returncode, "a few tries")
    serve(*(ca.server().flags if tls else ()), listen=resetting.address)
    assert worker.wait() == 0, worker


@pytest.mark.parametrize(
    "flatten",
    [
        lambda pem: pem.replace("\n", r"\n"),
        lambda pem: pem.replace("\n", " "),
        lambda pem: pem.replace("\n", ""),
        lambda pem: json.dumps(pem.replace("\n", "\r\n")).replace("/", r"\/"),
    ],
    ids=["escapes", "spaces", "nothing", "json"],
)
def test_pem_whose_line_ends_were_lost_is_read(serve, callers, ca, other_ca, tmp_path, flatten):
    def flat(name, *paths):
        (tmp_path / name).write_text(flatten("".join(path.read_text() for path in paths)))
        return tmp_path / name

    pair = ca.server()
    address = serve(*Pair(flat("cert", pair.cert), flat("key", pair.key)).flags).address
    callers.admitted(address, {"GRADCOORD_TLS_CA": flat("ca", other_ca.cert, ca.cert)})


def test_pem_inside_other_text_is_refused_with_that_cause(refusal_to_start, ca, tmp_path):
    pair, path = ca.server(), tmp_path / "secret.json"
    for source, given in ((pair.cert, Pair(path, pair.key)), (pair.key, Pair(pair.cert, path))):
        path.write_text(json.dumps({"pem": source.read_text()}))
        assert "line ends were lost" in refusal_to_start(*given.flags)
