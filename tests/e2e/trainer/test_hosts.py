"""The programs on several hosts, with nothing set that tells them where to listen."""

import pytest

from training import epochs_of, the_error, workers_fixture  # noqa: F401

POOL = ("--min-workers", 1, "--max-workers", 2, "--steps", 10**9, "--batch", 4)


@pytest.fixture
def serve_on(bin_dir):
    def start(host, *flags, listen="0.0.0.0:7411"):
        server = host.start(bin_dir / "gradcoord", "serve", "--listen", listen, *flags)
        server.address = server.wait_for_output(r"listening on (\S+)\n").group(1)
        return server

    return start


def add_docker_host(hosts, number):
    """It lists Docker's bridge first, and has no default route."""
    host = hosts.add(f"node{number}")
    hosts.plug(host, "docker0", "172.17.0.1/16", switch=None)
    hosts.plug(host, "eth0", f"10.0.0.{number + 1}/24")
    return host


def test_pool_that_starts_beside_its_coordinator_gains_a_second_host(hosts, serve_on, workers):
    first, second = (add_docker_host(hosts, number) for number in range(2))
    serve_on(first, "--allow-unauthenticated", "--gather", "50ms")
    running = [first.start(*workers.command, *POOL, "--address", "node0:7411")]
    workers.wait_for_world(1)
    running.append(second.start(*workers.command, *POOL, "--address", "node0:7411"))
    workers.wait_for_world(2)
    for worker in running:
        worker.kill()
    log = workers.assert_unbroken("--batch", 4)
    assert [record["world_size"] for record in epochs_of(log)][:2] == [1, 2]


def test_newcomer_that_cannot_be_reached_says_so_and_the_pool_goes_on(hosts, serve_on, workers):
    hub, member, newcomer = (hosts.add(name) for name in ("hub", "member", "newcomer"))
    for number, host in enumerate((member, newcomer), start=1):
        hosts.plug(hub, f"eth{number}", f"10.{number}.0.1/24", switch=host.name)
        hosts.plug(host, "eth0", f"10.{number}.0.2/24", switch=host.name)
    serve_on(hub, "--allow-unauthenticated", "--gather", "50ms")
    survivor = member.start(*workers.command, *POOL, "--address", "10.1.0.1:7411")
    workers.wait_for_world(1)
    error = the_error(newcomer.start(*workers.command, *POOL, "--address", "10.2.0.1:7411"))
    assert "cannot reach this one, newcomer (10.2.0.2)" in error and "member (10.1.0.2)" in error
    workers.wait_for_world(1, after_epoch=2)
    assert survivor.returncode is None


def test_interface_that_the_host_lacks_is_refused(workers, closed_address):
    worker = workers.start("--address", closed_address, env={"GLOO_SOCKET_IFNAME": "none0"})
    assert 'GLOO_SOCKET_IFNAME names "none0"' in the_error(worker)


@pytest.mark.parametrize("default_route", [False, True])
def test_leader_is_advertised_where_other_hosts_are(hosts, serve_on, tmp_path, default_route):
    host = add_docker_host(hosts, 0)
    hosts.plug(host, "eth1", "10.1.0.1/24", switch="other")
    if default_route:
        host.ip("route add default via 10.1.0.254")
    server = serve_on(host, "--allow-unauthenticated", "--state-dir", tmp_path / "state")
    advertised = server.wait_for_output(r" as (\S+):7411,").group(1)
    assert advertised == ("10.1.0.1" if default_route else "10.0.0.1")


def test_coordinator_on_its_hosts_name_is_reached_by_it(hosts, serve_on, bin_dir, tmp_path):
    first, second = hosts.cluster(2)
    flags = ("--allow-unauthenticated", "--state-dir", tmp_path / "state")
    serve_on(first, *flags, listen="node0:7411").wait_for_output(" as node0:7411,")
    for host in (first, second):
        assert host.run(bin_dir / "gradcoord", "status", "--address", "node0:7411").returncode == 0


@pytest.mark.parametrize(("listen", "is_open"), [("node0", True), ("10.0.0.1", False)])
def test_page_on_its_hosts_name_is_no_wider_than_the_service(hosts, serve_on, listen, is_open):
    first, second = hosts.cluster(2)
    flags = ("--allow-unauthenticated", "--http", "node0:7412")
    serve_on(first, *flags, listen=f"{listen}:7411").wait_for_output(":7412\n")
    dial = ("bash", "-c", "exec 3<>/dev/tcp/node0/7412")
    assert [host.run(*dial).returncode == 0 for host in (first, second)] == [True, is_open]


def test_coordinator_on_its_hosts_name_lets_no_stranger_in_unasked(hosts, serve_on, bin_dir):
    first, second = hosts.cluster(2)
    serve_on(first, listen="node0:7411").wait_for_output("no other host can reach it")
    status = (bin_dir / "gradcoord", "status", "--address", "node0:7411")
    assert [host.run(*status).returncode for host in (first, second)] == [0, 1]
