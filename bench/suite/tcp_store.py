"""torch's TCPStore as a join barrier. Both roles answer as gradcoord-bench-load does.

Its calls block, so the clients take turns on one thread, and the time is an upper bound.

tcp_store.py serve                 prints its port
tcp_store.py join PORT RANKS       prints the seconds until all were through the barrier
"""

import ctypes
import socket
import sys
import time

from torch.distributed import TCPStore  # type: ignore[attr-defined]

HOST = "127.0.0.1"


def serve() -> None:
    # Left to itself, it would listen on every interface.
    listener = socket.create_server((HOST, 0), backlog=socket.SOMAXCONN)
    port = listener.getsockname()[1]
    store = TCPStore(HOST, port, is_master=True, master_listen_fd=listener.detach())
    print(store.port, flush=True)
    sys.stdin.read()


def join(port: int, ranks: int) -> None:
    start = time.perf_counter()
    stores = [TCPStore(HOST, port) for _ in range(ranks)]
    for store in stores:
        if store.add("arrived", 1) == ranks:
            store.set("all", "")
    for store in stores:
        store.wait(["all"])
    print(time.perf_counter() - start, flush=True)


if __name__ == "__main__":
    # It looks up a name for each connection. That must not leave this machine, or be timed.
    if ctypes.CDLL(None)["__nss_configure_lookup"](b"hosts", b"files"):
        sys.exit("cannot keep name lookups from DNS")
    serve() if sys.argv[1] == "serve" else join(int(sys.argv[2]), int(sys.argv[3]))
