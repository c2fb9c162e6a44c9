"""A TCP proxy on loopback, between a test's worker and its coordinator, that can misbehave."""

import contextlib
import select
import socket
import threading


class Proxy:
    """Passes bytes on until it is told otherwise. While `refusing`, it closes new connections."""

    def __init__(self, target):
        host, port = target.split(":")
        self._target = (host, int(port))
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.address = f"127.0.0.1:{self._listener.getsockname()[1]}"
        self.refusing = False
        self.connections = 0  # That it has passed on.
        self.refused = 0
        self.lost = b""

        self._lock = threading.Lock()
        self._peers = {}  # Where each socket's bytes go.
        self._directions = {}
        self._lossy = set()
        self._stopping = False
        self._thread = threading.Thread(target=self._run)
        self._thread.start()

    def lose(self, direction):
        """Drops all further "requests" or "replies" of the open connections."""
        with self._lock:
            self._lossy |= {end for end in self._peers if self._directions[end] == direction}

    def cut(self):
        with self._lock:
            for end in self._peers:
                with contextlib.suppress(OSError):
                    end.shutdown(socket.SHUT_RDWR)

    def close(self):
        self._stopping = True
        self._thread.join()
        for end in (self._listener, *self._peers):
            end.close()

    def _run(self):
        while not self._stopping:
            ready = select.select([self._listener, *self._peers], [], [], 0.02)[0]
            with self._lock:
                for end in ready:
                    if end is self._listener:
                        self._accept()
                    elif end in self._peers:
                        self._forward(end)

    def _accept(self):
        worker = self._listener.accept()[0]
        if self.refusing:
            worker.close()
            self.refused += 1
            return
        coordinator = socket.create_connection(self._target)
        for end in (worker, coordinator):
            end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._peers |= {worker: coordinator, coordinator: worker}
        self._directions |= {worker: "requests", coordinator: "replies"}
        self.connections += 1

    def _forward(self, end):
        try:
            data = end.recv(1 << 16)
            if end in self._lossy:
                self.lost += data
            else:
                self._peers[end].sendall(data)
        except OSError:
            data = b""
        if not data:
            peer = self._peers.pop(end)
            del self._peers[peer]
            end.close()
            peer.close()
