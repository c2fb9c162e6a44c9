"""How the ranks of a torch job come to share a coordinator that rank 0 hosts."""

import contextlib
import hashlib
import ipaddress
import json
import os
import socket
from pathlib import Path
from typing import Protocol

from gradcoord._errors import Error, Unavailable
from gradcoord._host import Host


class Messenger(Protocol):
    """What the ranks have before they have a coordinator. Each method is a collective."""

    def all_equal(self, value: int) -> bool:
        """The answer counts on rank 0."""

    def broadcast(self, data: bytes) -> bytes:
        """Rank 0's data."""


def meet(messenger: Messenger, rank: int, token: str) -> tuple[Host | None, str, str]:
    """Returns rank 0's host, and on every rank its address and token."""
    one_machine = messenger.all_equal(_machine())
    host = None
    offer = {}
    if rank == 0:
        try:
            host, address = _start(one_machine, token)
            offer = {"address": address, "token": token}
        except Error as error:
            offer = {"error": str(error)}
    try:
        offer = json.loads(messenger.broadcast(json.dumps(offer).encode()))
    except BaseException:
        if host is not None:
            host.stop()
        raise
    if "error" in offer:
        raise Unavailable(f"rank 0 could not host the coordinator: {offer['error']}", [0])
    return host, offer["address"], offer["token"]


def _machine() -> int:
    """Equal on ranks that share a loopback interface. If unsure, it is different on each."""
    try:
        boot = Path("/proc/sys/kernel/random/boot_id").read_text()
        identity = f"{socket.gethostname()} {boot} {os.readlink('/proc/self/ns/net')}".encode()
    except OSError:
        identity = os.urandom(16)
    return int.from_bytes(hashlib.sha256(identity).digest()[:7])


def _start(one_machine: bool, token: str) -> tuple[Host, str]:
    name = os.environ.get("GRADCOORD_HOST", "").strip()
    if not name:
        name = "127.0.0.1" if one_machine else _address_toward_master() or socket.gethostname()
    if _is_address(name):
        host = Host(_bracketed(name), token)
    else:
        # A name can mean loopback here and another address elsewhere, so it listens on all.
        host = Host("[::]" if socket.has_dualstack_ipv6() else "0.0.0.0", token)
    return host, f"{_bracketed(name)}:{host.port}"


def _address_toward_master() -> str | None:
    """This machine's address on the network that the launcher uses."""
    master = os.environ.get("MASTER_ADDR", "").strip().strip("[]")
    if not master:
        return None
    with contextlib.suppress(OSError, UnicodeError):
        for family, kind, _, _, target in socket.getaddrinfo(master, 9, type=socket.SOCK_DGRAM):
            with contextlib.suppress(OSError), socket.socket(family, kind) as probe:
                probe.connect(target)  # It picks a route, and sends nothing.
                own = ipaddress.ip_address(probe.getsockname()[0])
                if not (own.is_loopback or own.is_link_local):
                    return str(own)
    return None


def _is_address(name: str) -> bool:
    try:
        ipaddress.ip_address(name.strip("[]"))
    except ValueError:
        return False
    return True


def _bracketed(host: str) -> str:
    return f"[{host}]" if ":" in host and not host.startswith("[") else host
