"""Certificates made by the openssl program."""

import itertools
import subprocess
import time
from dataclasses import dataclass
from pathlib import Path

DAY_S = 86400
LOOPBACK = "DNS:localhost,IP:127.0.0.1"

_CONFIG = """
[ca]
default_ca = own
[own]
database = index
serial = serial
new_certs_dir = .
default_md = sha256
unique_subject = no
policy = policy
[policy]
commonName = supplied
"""
_numbers = itertools.count()


@dataclass
class Pair:
    cert: Path
    key: Path

    @property
    def flags(self):
        """For a coordinator."""
        return ["--tls-cert", self.cert, "--tls-key", self.key]

    @property
    def env(self):
        """For a worker."""
        return {"GRADCOORD_TLS_CERT": self.cert, "GRADCOORD_TLS_KEY": self.key}


def openssl(folder, *words):
    done = subprocess.run(["openssl", *map(str, words)], cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def _make(folder, name, issuer, extensions, valid_s, rsa=False):
    folder = folder / f"pair{next(_numbers)}"
    folder.mkdir()
    for file, text in (("config", _CONFIG), ("index", ""), ("serial", "01\n"), ("ext", extensions)):
        (folder / file).write_text(text)
    kind = ["rsa:2048"] if rsa else ["ec", "-pkeyopt", "ec_paramgen_curve:P-256"]
    request = ["-nodes", "-subj", f"/CN={name}", "-keyout", "key", "-out", "request"]
    openssl(folder, "req", "-newkey", *kind, *request)
    start, end = (time.strftime("%Y%m%d%H%M%SZ", time.gmtime(time.time() + s)) for s in valid_s)
    signer = ["-cert", issuer.cert] if issuer else ["-selfsign"]
    openssl(
        folder,
        *("ca", "-batch", "-notext", "-config", "config", "-in", "request", "-out", "cert"),
        *("-extfile", "ext", "-startdate", start, "-enddate", end),
        *(*signer, "-keyfile", issuer.key if issuer else "key"),
    )
    return Pair(folder / "cert", folder / "key")


class Authority:
    """A root, or with a `parent` an intermediate. `valid_s` is two times, counted from now."""

    def __init__(self, folder, name, parent=None, valid_s=(-DAY_S, DAY_S)):
        self._folder = folder
        self._parent = parent
        extensions = "basicConstraints=critical,CA:true\nkeyUsage=keyCertSign"
        self.pair = _make(folder, name, parent and parent.pair, extensions, valid_s)
        self.cert = self.pair.cert
        self.env = {"GRADCOORD_TLS_CA": self.cert}

    def server(self, hosts=LOOPBACK, **options):
        extensions = f"extendedKeyUsage=serverAuth\nsubjectAltName={hosts}"
        return self._issue("coordinator", extensions, **options)

    def client(self, **options):
        return self._issue("worker", "extendedKeyUsage=clientAuth", **options)

    def _issue(self, name, extensions, valid_s=(-DAY_S, DAY_S), rsa=False):
        pair = _make(self._folder, name, self.pair, extensions, valid_s, rsa)
        if self._parent:
            pair.cert.write_text(pair.cert.read_text() + self.cert.read_text())
        return pair


EXPIRED = (-2 * DAY_S, -DAY_S)
NOT_YET = (DAY_S, 2 * DAY_S)
