"""A switch with a host for each process, and the ways to break it."""


class Loopback:
    """For a run with no partitions."""

    def address(self, host):
        return "127.0.0.1"

    def enter(self, host):
        return ()

    def pid(self, host):
        return None


class Switch:
    def __init__(self, hosts, names):
        self._network = hosts
        self._hosts = {name: hosts.add(name) for name in names}
        self._ports = {
            name: hosts.plug(host, "eth0", f"10.0.0.{number}/24")
            for number, (name, host) in enumerate(self._hosts.items(), start=1)
        }

    def address(self, host):
        return self._hosts[host].address

    def enter(self, host):
        """The words that run a command on that host."""
        return self._hosts[host].enter

    def pid(self, host):
        """Of a process in that host's namespaces."""
        return self._hosts[host].pid

    def split(self, hosts):
        """They reach only each other. Packets to the rest vanish."""
        for host in hosts:
            self._network.move(self._ports[host], "side")

    def estrange(self, hosts):
        """They reach everyone but each other."""
        self._isolate(hosts, "on")

    def heal(self, hosts):
        for host in hosts:
            self._network.move(self._ports[host], "main")
        self._isolate(hosts, "off")

    def _isolate(self, hosts, state):
        ports = (self._ports[host] for host in hosts)
        self._network.ip(*(f"link set dev {p} type bridge_slave isolated {state}" for p in ports))
