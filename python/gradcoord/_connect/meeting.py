"""How the ranks of a torch job come to share a coordinator that rank 0 hosts."""

import contextlib
import ipaddress
import json
import os
import socket

from gradcoord import _native
from gradcoord._connect.host import Host
from gradcoord._connect.mailbox import Mailbox
from gradcoord._errors import Error, Unavailable


def meet(mailbox: Mailbox, token: str) -> tuple[Host | None, str, str]:
    """Returns rank 0's host, and on every rank its address and token."""
    host: Host | None = None
    master_ip = _master_ip()

    def make_offer(networks: list[str]) -> str:
        nonlocal host
        try:
            name = os.environ.get("GRADCOORD_HOST", "").strip()
            name = name or _native.hosting_address(list(map(bytes.fromhex, networks)), master_ip)
            host, address = _start(name, token)
        except Error as error:
            return json.dumps({"error": str(error)})
        return json.dumps({"address": address, "token": token})

    offer = json.loads(mailbox.exchange(_native.describe_host(master_ip).hex(), make_offer))
    if "error" in offer:
        raise Unavailable(f"rank 0 could not host the coordinator: {offer['error']}", [0])
    return host, offer["address"], offer["token"]


def _start(name: str, token: str) -> tuple[Host, str]:
    if _is_address(name):
        host = Host(_bracketed(name), token)
    else:
        # A name can mean loopback here and another address elsewhere, so it listens on all.
        host = Host("[::]" if socket.has_dualstack_ipv6() else "0.0.0.0", token)
    return host, f"{_bracketed(name)}:{host.port}"


def _master_ip() -> str:
    """Where this rank reaches torch's store. Empty if that is not known."""
    if master := os.environ.get("MASTER_ADDR", "").strip().strip("[]"):
        with contextlib.suppress(OSError, UnicodeError):
            return str(socket.getaddrinfo(master, None)[0][4][0])
    return ""


def _is_address(name: str) -> bool:
    try:
        ipaddress.ip_address(name.strip("[]"))
    except ValueError:
        return False
    return True


def _bracketed(host: str) -> str:
    return f"[{host}]" if ":" in host and not host.startswith("[") else host
