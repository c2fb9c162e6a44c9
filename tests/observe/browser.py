"""Drives headless Chromium through its DevTools pipe."""

import base64
import itertools
import json
import socket

from platform_tools import find_tool
from processes import TIMEOUT_S, wait_for

_FLAGS = (
    "--headless",
    "--no-sandbox",  # It has none as root, which CI is.
    "--disable-gpu",
    "--disable-dev-shm-usage",
    "--hide-scrollbars",
    "--no-first-run",
    "--remote-debugging-pipe",
    # It reaches nothing but the loopback address: every other host fails to resolve.
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
    "--no-proxy-server",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
)


class Browser:
    """One tab. `events` holds what it has reported: requests, and the console's complaints."""

    def __init__(self, processes, folder):
        self._socket, theirs = socket.socketpair()
        self._socket.settimeout(TIMEOUT_S)
        self._unread = b""
        self._ids = itertools.count(1)
        self._session = {}
        self.events = []
        with theirs:
            self._process = processes.start(
                *("sh", "-c", 'exec "$@" 3<&0 4<&0 </dev/null', "sh", find_tool("chromium")),
                *(*_FLAGS, f"--user-data-dir={folder}/profile", "about:blank"),
                stdin=theirs,
                env={"HOME": folder},
            )
        target = self.call("Target.createTarget", url="about:blank")
        self._session = self.call("Target.attachToTarget", **target, flatten=True)
        for domain in ("Network", "Log", "Runtime"):
            self.call(f"{domain}.enable")
        self.resize(1100, 800)

    def call(self, method, **params):
        message = {"id": next(self._ids), "method": method, "params": params} | self._session
        self._socket.sendall(json.dumps(message).encode() + b"\0")
        while (reply := self._receive()).get("id") != message["id"]:
            self.events.append(reply)
        assert "error" not in reply, reply
        return reply["result"]

    def open(self, url):
        assert "errorText" not in (result := self.call("Page.navigate", url=url)), result
        self.wait_for("document.readyState == 'complete' && !!document.getElementById('page')")

    def evaluate(self, script):
        result = self.call("Runtime.evaluate", expression=script, returnByValue=True)
        assert "exceptionDetails" not in result, result
        return result["result"].get("value")

    def wait_for(self, script):
        return wait_for(lambda: self.evaluate(script), lambda: f"{script} in {self.text('body')}")

    def text(self, selector):
        return self.evaluate(f"document.querySelector({json.dumps(selector)})?.innerText")

    def resize(self, width, height, scheme="light"):
        size = {"width": width, "height": height, "deviceScaleFactor": 1, "mobile": False}
        self.call("Emulation.setDeviceMetricsOverride", **size)
        feature = {"name": "prefers-color-scheme", "value": scheme}
        self.call("Emulation.setEmulatedMedia", features=[feature])

    def screenshot(self):
        """A PNG of the window."""
        return base64.b64decode(self.call("Page.captureScreenshot")["data"])

    def reported(self, method):
        return [event["params"] for event in self.events if event.get("method") == method]

    def close(self):
        self._socket.close()
        self._process.wait()

    def _receive(self):
        while b"\0" not in self._unread:
            data = self._socket.recv(1 << 20)
            assert data, f"Chromium ended: {self._process}"
            self._unread += data
        message, _, self._unread = self._unread.partition(b"\0")
        return json.loads(message)
