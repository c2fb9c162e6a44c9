"""A stand-in for a coordinator, with a certificate that a real one would not start with."""

import contextlib
import socket
import ssl
import threading


class TlsServer:
    """Ends each connection after its handshake, or with no `pair` at once."""

    def __init__(self, pair, address="127.0.0.1:0"):
        host, port = address.split(":")
        self._listener = socket.create_server((host, int(port)))
        self.address = f"{host}:{self._listener.getsockname()[1]}"
        self.connections = 0
        self._context = None
        if pair:
            self._context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            self._context.set_alpn_protocols(["h2"])
            self._context.load_cert_chain(pair.cert, pair.key)
        self._thread = threading.Thread(target=self._run)

    def __enter__(self):
        self._thread.start()
        return self

    def __exit__(self, *_):
        self._listener.shutdown(socket.SHUT_RDWR)
        self._thread.join()
        self._listener.close()

    def _run(self):
        while True:
            try:
                connection = self._listener.accept()[0]
            except OSError:
                return
            self.connections += 1
            with connection, contextlib.suppress(OSError):
                connection.settimeout(10)
                if self._context:
                    self._context.wrap_socket(connection, server_side=True).close()
