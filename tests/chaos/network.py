"""A switch with a network namespace for each host, and the ways to break it.

The caller must itself be in a new namespace, which holds the switch. Each other one is kept by a
child process alone, so none can outlast the run, however it ends.
"""

import os
import shutil
import subprocess

PATH = os.environ.get("PATH", "") + ":/usr/sbin:/sbin"


def find_unshare():
    """Returns the command that gives a new network namespace, and None or why it cannot."""
    for tool in ("unshare", "nsenter", "ip"):
        if not shutil.which(tool, path=PATH):
            return None, f"there is no `{tool}` command"
    command = ["unshare", "--net", *(["--map-root-user"] if os.geteuid() else [])]
    devices = "ip link add name s type bridge; ip link add name near type veth peer name far"
    trial = subprocess.run(
        [*command, "sh", "-ec", devices],
        env=os.environ | {"PATH": PATH},
        capture_output=True,
        text=True,
    )
    return command, trial.stderr.strip() if trial.returncode else None


def ip(*commands, enter=()):
    subprocess.run([*enter, "ip", "-batch", "-"], input="\n".join(commands), text=True, check=True)


class Loopback:
    """For a run with no partitions."""

    def address(self, host):
        return "127.0.0.1"

    def enter(self, host):
        return ()


class Switch:
    def __init__(self, processes, hosts):
        self._numbers = {host: number for number, host in enumerate(hosts, start=1)}
        self._keepers = {}
        ip(*(f"link add name {bridge} up type bridge" for bridge in ("main", "side")))
        ip("link set dev lo up")
        for host in hosts:
            keeper = processes.start("unshare", "--net", "sh", "-c", "echo ready; exec sleep inf")
            keeper.wait_for_output("ready")
            self._keepers[host] = keeper
            ip(
                f"link add name {host} type veth peer name eth0 netns {keeper.pid}",
                f"link set dev {host} master main up",
            )
            ip(
                f"address add {self.address(host)}/24 dev eth0",
                "link set dev eth0 up",
                "link set dev lo up",
                enter=self.enter(host),
            )

    def address(self, host):
        return f"10.0.0.{self._numbers[host]}"

    def enter(self, host):
        """The words that run a command on that host."""
        return ("nsenter", f"--net=/proc/{self._keepers[host].pid}/ns/net")

    def split(self, hosts):
        """They reach only each other. Packets to the rest vanish."""
        ip(*(f"link set dev {host} master side" for host in hosts))

    def estrange(self, hosts):
        """They reach everyone but each other."""
        ip(*(f"link set dev {host} type bridge_slave isolated on" for host in hosts))

    def heal(self, hosts):
        ip(
            *(f"link set dev {host} master main" for host in hosts),
            *(f"link set dev {host} type bridge_slave isolated off" for host in hosts),
        )
