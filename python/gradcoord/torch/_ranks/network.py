"""Tells torch's process groups where to listen.

Left alone, Gloo takes the address of the host's name, which on Debian is loopback, and NCCL takes
the first interface whose name it does not dislike. Each reads a variable instead, if it is set.
"""

import contextlib
import logging
import os
import re
import socket
from collections.abc import Iterator
from pathlib import Path

from gradcoord import Job, _native

_log = logging.getLogger("gradcoord")
_GLOO = "GLOO_SOCKET_IFNAME"
_NCCL = "NCCL_SOCKET_IFNAME"


@contextlib.contextmanager
def reachable(job: Job, preferred: str = "", *, binds_gloo: bool = False) -> Iterator[str]:
    """Groups that are made inside listen where the other ranks of the job's epoch can reach them.

    It gives this rank's IP address, waits for no other rank, and leaves the user's own settings
    alone. `preferred` is an address that the user gave. Unavailable if other hosts cannot reach
    this one. Child processes inherit the choice. With `binds_gloo`, the caller will tell Gloo the
    address itself.
    """
    ip, interface, outward = job._membership.find_endpoint(preferred)
    chosen = {}
    if not is_gloo_configured() and (binds_gloo or _gloo_needs(interface, ip)):
        chosen[_GLOO] = interface
    # NCCL reads it once in a process, so it must also suit a later epoch that has more hosts.
    if outward and not _is_nccl_configured():
        chosen[_NCCL] = "=" + ",".join(outward)  # Without the sign, eth1 would match eth10 too.
    os.environ.update(chosen)
    try:
        yield ip
    finally:
        for name, value in chosen.items():
            if os.environ.get(name) == value:
                del os.environ[name]


def _gloo_needs(interface: str, ip: str) -> bool:
    """Gloo can be given only an interface, of which it takes the first address."""
    first = next(
        (own.ip for own in _native.interface_addresses() if own.interface == interface), ip
    )
    if first == ip:
        return True
    with contextlib.suppress(OSError, UnicodeError):
        if socket.getaddrinfo(socket.gethostname(), None)[0][4][0] == ip:
            return False
    _log.warning(
        "other hosts reach this one at %s, but torch's Gloo will listen on %s, the first address "
        "of %s. If it cannot connect, have this host's name resolve to %s",
        *(ip, first, interface, ip),
    )
    return True


def is_gloo_configured() -> bool:
    return bool(os.environ.get(_GLOO))


def _is_nccl_configured() -> bool:
    """The variable would overrule NCCL's files."""
    own = os.environ.get("NCCL_CONF_FILE") or os.path.expanduser("~/.nccl.conf")
    for path in (own, "/etc/nccl.conf"):
        with contextlib.suppress(OSError):
            if re.search(rf"(?m)^{_NCCL}=.", Path(path).read_text(errors="replace")):
                return True
    return bool(os.environ.get(_NCCL))
