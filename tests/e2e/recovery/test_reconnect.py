"""Connections that break, and coordinators that die or freeze."""

import signal
import struct
import time

import pytest

from processes import wait_for
from proxy import Proxy
from puppets import same_error, same_value, shard

pytest_plugins = ["puppet_fixtures"]


@pytest.fixture
def behind_proxy():
    """`behind_proxy(cluster)` gives a job of three ranks, and the proxy that rank 0 uses."""
    proxies = []

    def start(cluster):
        proxies.append(Proxy(cluster.address))
        return cluster.job(3, [{"address": proxies[-1].address}, {}, {}]), proxies[-1]

    yield start
    for proxy in proxies:
        proxy.close()


@pytest.fixture
def proxied(cluster, behind_proxy):
    ranks, proxy = behind_proxy(cluster)
    yield ranks, proxy
    ranks.call("close")  # While the proxy is still there.


def check_unharmed(ranks, proxy):
    ranks.check_working()
    assert proxy.connections > 1
    assert [puppet.failures for puppet in ranks] == [[], [], []]


def wait_for_loss_of(proxy, value):
    wait_for(lambda: struct.pack("<d", value) in proxy.lost, f"the proxy to drop {value}")


def test_cut_while_idle_is_mended_without_a_call(proxied):
    ranks, proxy = proxied

    for count in (2, 3, 4):
        proxy.cut()
        wait_for(lambda count=count: proxy.connections >= count, "a new connection")

    check_unharmed(ranks, proxy)


def test_cut_after_a_contribution_arrived_does_not_count_it_twice(cluster, proxied):
    ranks, proxy = proxied
    ranks[0].send("all_reduce", values=[100.0])
    cluster.wait_for_state(ranks.job, "waiting", [0])

    proxy.cut()

    wait_for(lambda: proxy.connections > 1, "a new connection")
    cluster.wait_for_state(ranks.job, "waiting", [0])
    ranks[1:].send("all_reduce", values=[1.0])
    assert same_value(ranks.receive()) == [102]
    check_unharmed(ranks, proxy)


def test_cut_that_loses_a_contribution_sends_it_again(proxied):
    ranks, proxy = proxied
    proxy.lose("requests")
    ranks.send("all_reduce", values=[100.0])
    wait_for_loss_of(proxy, 100.0)

    proxy.cut()

    assert same_value(ranks.receive()) == [300]
    check_unharmed(ranks, proxy)


def test_cut_that_loses_a_result_fetches_it_after_the_others_have_moved_on(cluster, proxied):
    ranks, proxy = proxied
    same_value(ranks.declare(*[[shard("w", [1], replicas=3)]] * 3))
    proxy.lose("replies")
    ranks.send("finish_step", gradients={"w": [48.0]}, weight=2.0, count=1, max_norm=100.0)
    others = ranks[1:].receive()
    ranks[1:].send("barrier")
    cluster.wait_for_state(ranks.job, "waiting", [1, 2])

    proxy.cut()

    replies = [ranks[0].receive(), *others]
    result = same_value(replies)
    assert (result.norm, result.weight, result.count) == (8, 6, 3)
    assert [reply.buffers for reply in replies] == [[[8]]] * 3
    same_value([ranks[0].call("barrier"), *ranks[1:].receive()])
    check_unharmed(ranks, proxy)


def test_cut_that_loses_the_request_for_shard_sums_still_finds_the_odd_copy(cluster, proxied):
    ranks, proxy = proxied
    same_value(ranks.declare(*[[shard("w", [1], replicas=3)]] * 3))
    proxy.lose("replies")
    ranks.send("clip", [{"gradients": {"w": [value]}} for value in (9.0, 4.0, 4.0)])
    cluster.wait_for_state(ranks.job, "waiting", [0, 1, 2])

    proxy.cut()

    same_error(ranks.receive(), "ReplicaError", [0])
    check_unharmed(ranks, proxy)


def test_cut_that_loses_an_alarm_delivers_it_once_afterwards(start_cluster, behind_proxy):
    ranks, proxy = behind_proxy(start_cluster(settle="100ms"))
    proxy.lose("replies")
    error = ranks[1].call("abort", reason="bad batch").error
    wait_for(lambda: b"bad batch" in proxy.lost, "the proxy to drop the alarm")

    proxy.cut()

    assert ranks[0].wait_for_failure() == error
    proxy.cut()
    assert same_error(ranks[0, 2].call("barrier"), "ArgumentError", [1]) == error
    assert ranks[0].failures == [error]
    ranks.call("close")


def test_connection_that_goes_quiet_without_closing_is_replaced(start_cluster, behind_proxy):
    ranks, proxy = behind_proxy(start_cluster(silence_timeout="2s"))

    proxy.lose("replies")

    ranks.check_working()
    check_unharmed(ranks, proxy)
    ranks.call("close")


def test_cut_longer_than_the_grace_ends_the_epoch_and_all_can_rejoin(start_cluster, behind_proxy):
    ranks, proxy = behind_proxy(start_cluster(grace="100ms"))
    proxy.refusing = True
    proxy.cut()
    same_error(ranks[1:].call("barrier"), "MembershipChanged", [0], "lost the connection")

    proxy.refusing = False

    error = ranks[0].wait_for_failure()
    assert same_error([ranks[0].call("barrier")], "MembershipChanged", [0], "rejoin") == error
    ranks.check_rejoins()
    ranks.call("close")


def test_connect_with_no_coordinator_is_unavailable(cluster, closed_address):
    puppet = cluster.claim("nowhere", 0, 1, address=closed_address, timeout_ms=300)

    same_error([puppet.receive()], "Unavailable", [], closed_address)


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGSTOP], ids=lambda how: how.name)
def test_coordinator_that_goes_away_is_unavailable_to_waiting_and_busy_ranks(start_cluster, how):
    cluster = start_cluster(silence_timeout="2s")
    ranks = cluster.job(1) + cluster.job(1)  # Both are running before the short timeout starts.
    for rank, puppet in enumerate(ranks):
        options = {"address": cluster.address, "job": "brief", "timeout_ms": 2000}
        puppet.send("connect", rank=rank, world_size=2, **options)
    same_value([puppet.receive() for puppet in ranks])
    ranks[0].send("barrier")
    cluster.wait_for_state("brief", "waiting", [0])

    cluster.coordinator.send_signal(how)

    same_error([ranks[0].receive()], "Unavailable", [], cluster.address, "outcome is unknown")
    error = ranks[1].wait_for_failure()
    assert same_error([ranks[1].call("barrier")], "Unavailable", [], cluster.address) == error


def test_coordinator_that_is_restarted_tells_ranks_to_rejoin(start_cluster):
    cluster = start_cluster()
    ranks = cluster.job(2)
    cluster.coordinator.kill()

    cluster.start_coordinator()

    for rank, reply in enumerate(ranks.call("barrier")):
        same_error([reply], "MembershipChanged", [rank], "restarted")
    ranks.check_rejoins()


def test_coordinator_paused_for_longer_than_its_timers_evicts_nobody(start_cluster):
    cluster = start_cluster(silence_timeout="2s", grace="2s")
    ranks = cluster.job(3)
    ranks[0].send("all_reduce", values=[100.0])
    cluster.wait_for_state(ranks.job, "waiting", [0])
    cluster.coordinator.send_signal(signal.SIGSTOP)
    ranks[1].send("all_reduce", values=[10.0])

    time.sleep(2.5)  # The pause is what is tested.
    cluster.coordinator.send_signal(signal.SIGCONT)

    ranks[2].send("all_reduce", values=[1.0])
    assert same_value(ranks.receive()) == [111]
    assert [puppet.failures for puppet in ranks] == [[], [], []]
