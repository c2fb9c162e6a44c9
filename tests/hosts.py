"""Several hosts on one machine, set up as Debian and Ubuntu do.

    with Hosts() as hosts:
        first, second = hosts.cluster(2)  # node0 and node1, with eth0 on one switch.
        server = first.start("gradcoord", "serve", "--listen", "0.0.0.0:7411", ...)
        second.run("gradcoord", "status", "--address", "node0:7411")

A host has its own network, mounts and name, and shares the machine's files. Its name means
127.0.1.1 to itself, and its first switched address to the others. Names come from files alone, and
no route leads out. Each namespace is kept by a child process, so none outlasts the caller.

Tests get a `Hosts` from the `hosts` fixture.
"""

import contextlib
import ipaddress
import os
import shutil
import subprocess
import tempfile
from pathlib import Path

from processes import Processes, wait_for

_PATH = os.environ.get("PATH", "") + ":/usr/sbin:/sbin"
# Each would tell a program where to listen, and so hide that it cannot find out.
_HINTS = ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME", "TP_SOCKET_IFNAME", "GRADCOORD_HOST")
_KEEP = "echo ready; exec sleep infinity"
_NEW_USER = ("--map-root-user",) if os.geteuid() else ()
_SAME_USER = ("--user", "--preserve-credentials") if os.geteuid() else ()


def obstacle():
    """Why this machine cannot make hosts, or None."""
    for tool in ("unshare", "nsenter", "ip"):
        if not shutil.which(tool, path=_PATH):
            return f"there is no `{tool}` command"
    devices = "ip link add name s type bridge; ip link add name near type veth peer name far"
    trial = subprocess.run(
        ["unshare", *_NEW_USER, "--net", "--mount", "--uts", "sh", "-ec", devices],
        env={"PATH": _PATH},
        capture_output=True,
        text=True,
    )
    return trial.stderr.strip() if trial.returncode else None


def _ip(enter, *commands):
    text = "\n".join(commands)
    subprocess.run(
        [*enter, "ip", "-batch", "-"], input=text, text=True, check=True, env={"PATH": _PATH}
    )


class Host:
    def __init__(self, name, pid, processes):
        self.name = name
        self.pid = pid
        self.address = None
        """What its name means to the others."""
        self.enter = (
            "nsenter",
            f"--target={pid}",
            *_SAME_USER,
            "--net",
            "--mount",
            "--uts",
            "--wd=.",
        )
        """The words that run a command here."""
        self._processes = processes

    def start(self, *command, env=None, **options):
        """As `Processes.start`."""
        env = dict.fromkeys(_HINTS) | (env or {})
        return self._processes.start(*self.enter, *command, env=env, **options)

    def run(self, *command, env=None, **options):
        """As `Processes.run`."""
        env = dict.fromkeys(_HINTS) | (env or {})
        return self._processes.run(*self.enter, *command, env=env, **options)

    def ip(self, *commands):
        """Runs commands of `ip`, such as "route add default via 10.0.0.254"."""
        _ip(self.enter, *commands)


class Hosts:
    """With no `processes` it has its own, which inherit the caller's variables and end with it."""

    def __init__(self, processes=None):
        with contextlib.ExitStack() as undo:
            self._folder = Path(undo.enter_context(tempfile.TemporaryDirectory(prefix="hosts-")))
            if processes is None:
                processes = Processes(self._folder, os.environ)
                undo.callback(processes.close)
            self._processes = processes
            self._hosts = []
            self._switches = set()
            self._cables = 0
            (self._folder / "nsswitch.conf").write_text("hosts: files\n")
            pid = self._keep("unshare", *_NEW_USER, "--net", "sh", "-c", _KEEP)
            self._enter = ("nsenter", f"--target={pid}", *_SAME_USER, "--net")
            self._undo = undo.pop_all()

    def cluster(self, count):
        """node0, node1 and so on, with 10.0.0.1, 10.0.0.2 and so on as their eth0."""
        made = [self.add(f"node{index}") for index in range(count)]
        for number, host in enumerate(made, start=1):
            self.plug(host, "eth0", f"10.0.0.{number}/24")
        return made

    def add(self, name):
        """A host that has only loopback."""
        names = self._folder / f"{name}.hosts"
        names.touch()
        script = f"""hostname "$0"; ip link set dev lo up; mount --bind "$1" /etc/hosts
            mount --bind "$2" /etc/nsswitch.conf; {_KEEP}"""
        pid = self._keep(
            *(*self._enter, "unshare", "--net", "--mount", "--uts", "sh", "-ec", script),
            *(name, names, self._folder / "nsswitch.conf"),
        )
        self._hosts.append(Host(name, pid, self._processes))
        self._write_names()
        return self._hosts[-1]

    def plug(self, host, interface, *addresses, switch="main"):
        """Gives a host an interface, and returns the name of the switch's port for it.

        A host lists its interfaces in the order that they were made. With `switch=None` the cable
        leads nowhere, as with a bridge for containers.
        """
        self._cables += 1
        port = f"port{self._cables}"
        self.ip(f"link add name {port} up type veth peer name {interface} netns {host.pid}")
        if switch is not None:
            self.move(port, switch)
            host.address = host.address or str(ipaddress.ip_interface(addresses[0]).ip)
            self._write_names()
        # An IPv6 address cannot be used until the search for its duplicates ends.
        adds = (f"address add {a} dev {interface}{' nodad' * (':' in a)}" for a in addresses)
        host.ip(*adds, f"link set dev {interface} up")
        for enter, device in ((host.enter, interface), (self._enter, port)):
            show = [*enter, "ip", "link", "show", "dev", device]
            wait_for(
                lambda show=show: b"state UP" in subprocess.check_output(show, env={"PATH": _PATH}),
                f"{device}'s carrier",
            )
        return port

    def move(self, port, switch):
        """Puts a port on a switch, which is made if it is new."""
        if switch not in self._switches:
            self._switches.add(switch)
            self.ip(f"link add name {switch} up type bridge mcast_snooping 0")
        self.ip(f"link set dev {port} master {switch}")

    def ip(self, *commands):
        """Runs commands of `ip` where the switches and their ports are."""
        _ip(self._enter, *commands)

    def close(self):
        self._undo.close()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()

    def _keep(self, *command):
        keeper = self._processes.start(*command, env={"PATH": _PATH})
        keeper.wait_for_output("ready")
        return keeper.pid

    def _write_names(self):
        for host in self._hosts:
            lines = ["127.0.0.1 localhost", "::1 localhost", f"127.0.1.1 {host.name}"]
            lines += [f"{o.address} {o.name}" for o in self._hosts if o is not host and o.address]
            (self._folder / f"{host.name}.hosts").write_text("\n".join(lines) + "\n")
