"""How the ranks of a torch job come to share a coordinator that rank 0 hosts."""

import contextlib
import hashlib
import ipaddress
import json
import os
import socket
from pathlib import Path

from gradcoord._errors import Error, Unavailable
from gradcoord._host import Host
from gradcoord._mailbox import Mailbox


def meet(mailbox: Mailbox, token: str) -> tuple[Host | None, str, str]:
    """Returns rank 0's host, and on every rank its address and token."""
    host: Host | None = None

    def make_offer(machines: list[str]) -> str:
        nonlocal host
        try:
            host, address = _start(len(set(machines)) == 1, token)
        except Error as error:
            return json.dumps({"error": str(error)})
        return json.dumps({"address": address, "token": token})

    offer = json.loads(mailbox.exchange(_machine(), make_offer))
    if "error" in offer:
        raise Unavailable(f"rank 0 could not host the coordinator: {offer['error']}", [0])
    return host, offer["address"], offer["token"]


def _machine() -> str:
    """Equal on ranks that share a loopback interface. If unsure, it is different on each."""
    try:
        boot = Path("/proc/sys/kernel/random/boot_id").read_text()
        identity = f"{socket.gethostname()} {boot} {os.readlink('/proc/self/ns/net')}".encode()
    except OSError:
        identity = os.urandom(16)
    return hashlib.sha256(identity).hexdigest()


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
