"""Two coordinators on one directory."""

import json
import signal

import pytest

from processes import wait_for
from puppets import same_value

pytest_plugins = ["puppet_fixtures"]


@pytest.fixture
def status(processes, bin_dir):
    return lambda address, *flags: processes.run(
        bin_dir / "gradcoord", "status", "--address", address, *flags
    )


def with_standby(cluster):
    leader, standby = cluster.coordinator, cluster.serve()
    standby.wait_for_output(f"standing by: {leader.address} leads term 1")
    cluster.address = f"{leader.address},{standby.address}"
    return leader, standby


def start_round(cluster, ranks):
    ranks[0].send("all_reduce", values=[1.0])
    cluster.wait_for_state(ranks.job, "waiting", [0])


def check_round_ends(ranks):
    ranks[1].send("all_reduce", values=[10.0])
    assert same_value(ranks.receive()) == [11]
    ranks.check_working()
    assert [puppet.failures for puppet in ranks] == [[], []]


# The lease is ten minutes long, so neither takeover can have waited for it.
@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM])
def test_standby_takes_over_mid_round_without_waiting_for_the_lease(stored, number):
    cluster = stored()
    leader, standby = with_standby(cluster)
    ranks = cluster.job(2)
    start_round(cluster, ranks)

    leader.send_signal(number)
    assert leader.wait() in (0, -signal.SIGKILL)

    check_round_ends(ranks)
    standby.wait_for_output("leading term 2 .* with 1 job taken over")


def test_frozen_leader_is_replaced_and_does_no_harm_when_it_wakes(stored, state_dir):
    cluster = stored(lease_duration="2s", silence_timeout="5s")
    leader, standby = with_standby(cluster)
    ranks = cluster.job(2)
    start_round(cluster, ranks)

    leader.send_signal(signal.SIGSTOP)
    check_round_ends(ranks)
    (record,) = (state_dir / "jobs").iterdir()
    before = record.read_bytes()
    leader.send_signal(signal.SIGCONT)

    leader.wait_for_output(
        f"deposed: term 1 is over\n.*standing by: {standby.address} leads term 2"
    )
    ranks.check_working()
    assert record.read_bytes() == before
    start_round(cluster, ranks)
    standby.kill()
    check_round_ends(ranks)
    leader.wait_for_output("leading term 3")


def test_workers_and_status_that_know_only_a_standby_find_the_leader(stored, status):
    cluster = stored()
    leader, standby = with_standby(cluster)
    cluster.job(2, address=standby.address).check_working()

    assert f"1 job; {leader.address} leads term 1\n" in status(standby.address).stdout
    reply = json.loads(status(standby.address, "--json").stdout)
    assert (reply["standby"], reply["leader"], reply["term"]) == (False, leader.address, 1)


def test_status_fails_and_says_so_if_only_a_standby_answers(stored, status):
    leader, standby = with_standby(stored())
    leader.send_signal(signal.SIGSTOP)
    process = status(standby.address, "--timeout", "2s")
    assert process.returncode == 1
    assert f"a standby; {leader.address} leads term 1\n" in process.stdout


def test_coordinator_that_is_stopped_and_started_again_keeps_its_jobs(stored):
    cluster = stored()
    ranks = cluster.job(2)
    start_round(cluster, ranks)
    cluster.coordinator.send_signal(signal.SIGTERM)
    assert cluster.coordinator.wait() == 0
    cluster.start_coordinator()
    check_round_ends(ranks)


def test_of_coordinators_that_start_together_one_leads(processes, bin_dir, state_dir):
    command = [bin_dir / "gradcoord", "serve", "--listen", "127.0.0.1:0", "--state-dir", state_dir]
    servers = [processes.start(*command, "--lease-duration", "10m") for _ in range(4)]
    roles = [server.wait_for_output(r"(leading|leads) term (\d+)").groups() for server in servers]
    assert sorted(roles) == [("leading", "1")] + [("leads", "1")] * 3


def test_advertised_address_is_the_one_that_standbys_name(serve, state_dir):
    leader = serve("--state-dir", state_dir, "--advertise", " [127.0.0.3]:0 ")
    port = leader.address.split(":")[1]
    serve("--state-dir", state_dir).wait_for_output(f"standing by: 127.0.0.3:{port} leads")


def test_wildcard_is_advertised_as_a_real_interface(processes, bin_dir, unshare, state_dir):
    script = """ip link add one type veth peer name two && ip address add 192.0.2.7/24 dev one &&
        ip link set one up && ip link set two up && ip link set lo up &&
        until ip link show one | grep -q 'state UP'; do sleep 0.05; done && exec "$@" """
    server = processes.start(
        *(*unshare("--net"), "sh", "-c", script, "sh", bin_dir / "gradcoord", "serve"),
        *("--listen", "0.0.0.0:7411", "--allow-unauthenticated", "--state-dir", state_dir),
        env={"PATH": processes.env["PATH"] + ":/usr/sbin"},
    )
    server.wait_for_output("as 192.0.2.7:7411,")
    wait_for(lambda: "warning: --listen 0.0.0.0:7411 is not a loopback" in server.stderr)
