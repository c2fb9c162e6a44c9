"""Certificates that change while a job runs."""

import contextlib

from callers import PATIENT, Volume
from certificates import EXPIRED, Pair
from e2e.proxy import Proxy
from processes import wait_for
from tls_server import TlsServer


def test_job_outlives_a_change_of_every_certificate_and_of_the_ca(
    serve, callers, ca, other_ca, tmp_path
):
    old, new = ca.client(), other_ca.client()
    own = Volume(tmp_path / "own", ca=ca.cert, **vars(ca.server()))
    theirs = Volume(tmp_path / "theirs", ca=ca.cert, **vars(old))
    server = serve(*Pair(own.cert, own.key).flags, "--tls-client-ca", own.ca, *PATIENT)
    env = {"GRADCOORD_TLS_CA": theirs.ca} | Pair(theirs.cert, theirs.key).env
    with contextlib.closing(Proxy(server.address)) as proxy:
        job = callers.job(proxy.address, env)
        own.update(ca=other_ca.cert, **vars(other_ca.server()))
        server.wait_for_output("reloaded the TLS certificate")
        server.wait_for_output("reloaded the client CA")
        job.step()
        callers.refused(server.address, ca.env | new.env, 'its issuer "CN=other CA"')
        callers.refused(server.address, other_ca.env | old.env, 'its issuer "CN=our CA"')

        theirs.update(ca=other_ca.cert, **vars(new))
        proxy.cut()
        job.step()
        # A worker whose own pair is caught half rotated connects with its last good one.
        theirs.update(key=old.key)
        proxy.cut()
        job.step()
        assert proxy.connections == 6


def test_half_rotated_or_expired_pair_is_never_served(serve, callers, ca, other_ca):
    served, new = ca.server(), other_ca.server()
    lapsed = other_ca.server(valid_s=EXPIRED)
    server = serve(*served.flags)

    def write(cert, key):
        served.cert.write_text(cert)
        served.key.write_text(key)

    for cert, key, fact in (
        (new.cert.read_text(), served.key.read_text(), "does not match"),
        (new.cert.read_text(), new.key.read_text()[:100], "is cut short"),
        (lapsed.cert.read_text(), lapsed.key.read_text(), "expired on"),
    ):
        write(cert, key)
        server.wait_for_output(f"keeping the old certificate and key: .*{fact}")
        callers.admitted(server.address, ca.env)
    write(new.cert.read_text(), new.key.read_text())
    server.wait_for_output("reloaded the TLS certificate")
    callers.admitted(server.address, other_ca.env)


def test_member_waits_out_a_restart_and_a_certificate_that_it_cannot_trust_yet(
    serve, callers, ca, other_ca, tmp_path
):
    flags = ("--state-dir", tmp_path / "state", "--tls-client-ca", ca.cert, *PATIENT)
    first = serve(*ca.server().flags, *flags)
    trusted = Volume(tmp_path / "trusted", ca=ca.cert)
    job = callers.job(first.address, {"GRADCOORD_TLS_CA": trusted.ca} | ca.client().env)
    job.step()
    first.kill()
    job.start_step()
    new = other_ca.server()
    with TlsServer(new, first.address) as stranger:
        wait_for(lambda: stranger.connections >= 12, "a few tries")
    serve(*new.flags, *flags, listen=first.address)
    trusted.update(ca=other_ca.cert)
    job.finish_step()
