"""Ranks on several hosts, with nothing set that tells them where to listen."""

import importlib.util
import json
from pathlib import Path

import pytest

# Each rank listens where the job says, and dials every other.
DIAL = """
    import socket, gradcoord
    with gradcoord.connect() as job:
        ip = job.local_address
        listener = socket.create_server((ip, 0), family=socket.getaddrinfo(ip, None)[0][0])
        job.set_key(f"at/{job.rank}", f"{ip} {listener.getsockname()[1]}")
        for rank in job.ranks:
            socket.create_connection(tuple(job.get_key(f"at/{rank}").decode().split()), 10).close()
        job.barrier()
    print(ip)
"""

# Passes 127.0.0.1:7000 on to the coordinator, as a service mesh's sidecar does.
SIDECAR = """
    import socket, sys, threading
    def copy(source, sink):
        while data := source.recv(65536):
            sink.sendall(data)
    listener = socket.create_server(("127.0.0.1", 7000))
    print("ready")
    while True:
        ends = listener.accept()[0], socket.create_connection((sys.argv[1], 7411))
        for pair in (ends, ends[::-1]):
            threading.Thread(target=copy, args=pair).start()
"""


@pytest.fixture
def serve_on(bin_dir):
    def start(host):
        flags = ("--listen", "[::]:7411", "--allow-unauthenticated", "--gather", "50ms")
        host.start(bin_dir / "gradcoord", "serve", *flags).wait_for_output("listening on")

    return start


@pytest.fixture
def start_ranks(python):
    """Takes each rank's host and its address of the coordinator."""

    def start(*places, source=DIAL, env=None):
        env = {"WORLD_SIZE": len(places)} | (env or {})
        return [
            python(source, env=env | {"RANK": rank, "GRADCOORD_ADDRESS": address}, host=host)
            for rank, (host, address) in enumerate(places)
        ]

    return start


def said(processes):
    assert [process.wait() for process in processes] == [0] * len(processes), processes
    return [process.stdout.strip() for process in processes]


def cluttered(hosts, *addresses):
    """Hosts whose eth0 comes after Docker's bridge, and after an interface that leads nowhere."""
    made = [hosts.add(f"node{number}") for number in range(len(addresses))]
    for number, (host, address) in enumerate(zip(made, addresses, strict=True)):
        hosts.plug(host, "docker0", "172.17.0.1/16", switch=None)
        if ":" not in address:
            hosts.plug(host, "eno1", f"192.168.{number}.1/24", switch=None)
        hosts.plug(host, "eth0", address)
    return made


@pytest.mark.parametrize("name", ["node0", "localhost", "127.0.0.1", "[::1]", "172.17.0.1"])
def test_rank_beside_the_coordinator_is_reached(hosts, serve_on, start_ranks, name):
    first, second = cluttered(hosts, "10.0.0.1/24", "10.0.0.2/24")
    first.ip("route add default via 192.168.0.254")
    serve_on(first)
    ranks = start_ranks((first, f"{name}:7411"), (second, "node0:7411"))
    assert said(ranks) == ["10.0.0.1", "10.0.0.2"]


def test_network_that_reaches_the_coordinator_wins_over_a_lookalike(hosts, serve_on, start_ranks):
    made = [hosts.add(f"node{number}") for number in range(6)]  # More than the coordinator shows.
    for number, host in enumerate(made, start=1):
        hosts.plug(host, "eno1", f"192.168.0.{number}/24", switch=None)
        hosts.plug(host, "eth0", f"10.0.0.{number}/24")
    serve_on(made[-1])
    ranks = start_ranks(*((host, "node5:7411") for host in made))
    assert said(ranks) == [host.address for host in made]


def test_interface_with_a_containers_name_is_used_if_it_leads_out(hosts, serve_on, start_ranks):
    made = [hosts.add(f"node{number}") for number in range(2)]
    for number, host in enumerate(made):
        hosts.plug(host, "eno1", f"192.168.{number}.1/24", switch=None)
        hosts.plug(host, "br-lan", f"10.0.0.{number + 1}/24")
        host.ip(f"route add default via 192.168.{number}.254")
    serve_on(made[0])
    assert said(start_ranks(*((host, "node0:7411") for host in made))) == ["10.0.0.1", "10.0.0.2"]


def test_hosts_on_either_side_of_a_router(hosts, serve_on, start_ranks):
    first, second = cluttered(hosts, "10.0.0.1/24", "10.1.0.1/24")
    router = hosts.add("router")
    hosts.plug(router, "eth0", "10.0.0.254/24", "10.1.0.254/24")
    router.run("sh", "-c", "echo 1 >/proc/sys/net/ipv4/ip_forward")
    first.ip("route add 10.1.0.0/24 via 10.0.0.254")
    second.ip("route add 10.0.0.0/24 via 10.1.0.254")
    serve_on(first)
    ranks = start_ranks((first, "node0:7411"), (second, "node0:7411"))
    assert said(ranks) == ["10.0.0.1", "10.1.0.1"]


@pytest.mark.parametrize("also", [(), ("10.0.0.1/24",)])
def test_ipv6_is_used_by_all_if_one_has_nothing_else(hosts, serve_on, start_ranks, also):
    first, second = cluttered(hosts, "fd00::1/64", "fd00::2/64")
    first.ip(*(f"address add {address} dev eth0" for address in also))
    serve_on(first)
    ranks = start_ranks((first, "node0:7411"), (second, "node0:7411"))
    assert said(ranks) == ["fd00::1", "fd00::2"]


def test_coordinator_behind_a_sidecar_on_every_host(hosts, serve_on, python, start_ranks):
    *workers, hub = cluttered(hosts, "10.0.0.1/24", "10.0.0.2/24", "10.0.0.3/24")
    serve_on(hub)
    for number, host in enumerate(workers):
        host.ip(f"route add default via 192.168.{number}.254")
        python(SIDECAR, hub.address, host=host).wait_for_output("ready")
    ranks = start_ranks(*((host, "127.0.0.1:7000") for host in workers))
    assert said(ranks) == ["10.0.0.1", "10.0.0.2"]


def test_ranks_of_one_host_listen_on_loopback(hosts, serve_on, start_ranks):
    first, second = hosts.cluster(2)
    alone = hosts.add("alone")
    serve_on(first), serve_on(alone)
    for host, names in ((alone, ("alone", "[::1]")), (second, ("node0", "10.0.0.1"))):
        assert said(start_ranks(*((host, f"{name}:7411") for name in names))) == ["127.0.0.1"] * 2


@pytest.mark.parametrize(("interface", "network"), [("ib0,eth0", "10.9.0"), ("lo", "10.0.0")])
def test_users_interface_wins_unless_it_is_loopback(
    hosts, serve_on, start_ranks, interface, network
):
    made = hosts.cluster(2)
    for number, host in enumerate(made, start=1):
        hosts.plug(host, "ib0", f"10.9.0.{number}/24", switch="fast")
    serve_on(made[0])
    places = [(host, "node0:7411") for host in made]
    ranks = start_ranks(*places, env={"GLOO_SOCKET_IFNAME": interface})
    assert said(ranks) == [f"{network}.1", f"{network}.2"]


def test_hosts_that_share_an_address_but_no_network_say_so(hosts, serve_on, start_ranks):
    hub, first, second = (hosts.add(name) for name in ("hub", "node0", "node1"))
    for number, host in enumerate((first, second)):
        hosts.plug(hub, f"eth{number}", f"10.{number}.0.1/24", switch=host.name)
        hosts.plug(host, "eth0", f"10.{number}.0.2/24", switch=host.name)
        hosts.plug(host, "eth1", "172.17.0.2/16", switch=None)
    serve_on(hub)
    source = """
        import gradcoord, pytest
        with gradcoord.connect() as job:
            print(pytest.raises(gradcoord.Unavailable, lambda: job.local_address).value)
            job.barrier()
    """
    ranks = start_ranks((first, "10.0.0.1:7411"), (second, "10.1.0.1:7411"), source=source)
    for line, (own, other) in zip(said(ranks), ("01", "10"), strict=True):
        assert f"cannot reach this one, node{own} (" in line and f"route to node{other} (" in line


def test_rank_0_hosts_the_coordinator_where_the_others_can_reach_it(hosts, python):
    source = """
        import os, torch.distributed as dist, gradcoord
        os.environ["GLOO_SOCKET_IFNAME"] = "eth0"  # For torch alone, which has no other way.
        dist.init_process_group("gloo")
        del os.environ["GLOO_SOCKET_IFNAME"]
        for os.environ["MASTER_ADDR"] in ("node0", "10.9.0.1", ""):
            with gradcoord.connect() as job:
                print(job.address.partition(":")[0], job.all_reduce([1]))
        dist.destroy_process_group()
    """
    made = cluttered(hosts, "10.0.0.1/24", "10.0.0.2/24")
    for number, host in enumerate(made, start=1):
        hosts.plug(host, "eth1", f"10.9.0.{number}/24", switch="other")
    env = {"MASTER_ADDR": "node0", "MASTER_PORT": 29500, "WORLD_SIZE": 2}
    ranks = [python(source, env=env | {"RANK": rank}, host=host) for rank, host in enumerate(made)]
    assert said(ranks) == ["10.0.0.1 [2.0]\n10.9.0.1 [2.0]\n10.0.0.1 [2.0]"] * 2


def test_hosted_coordinator_speaks_tls_and_its_certificate_lets_the_command_in(
    hosts, python, bin_dir, tmp_path
):
    # An exchange through files, in place of torch's store.
    source = """
        import pathlib, sys, time, gradcoord
        from gradcoord._connect.joining import join
        class Files:
            def exchange(self, question, answer):
                if options.rank:
                    put("question", question)
                else:
                    put("answer", answer([question, get("question")]))
                return get("answer")
        folder = pathlib.Path(sys.argv[1])
        def put(name, text):
            (folder / f"{name}.tmp").write_text(text)
            (folder / f"{name}.tmp").rename(folder / name)
        def get(name):
            while not (folder / name).exists():
                time.sleep(0.01)
            return (folder / name).read_text()
        options = gradcoord._native.Options()
        options.rank, options.world_size = int(sys.argv[2]), 2
        with join(options, Files) as job:
            print(job.address, job.all_reduce([1]))
            get("done")
    """
    made, token = hosts.cluster(2), {"GRADCOORD_TOKEN": "s3cret", "GRADCOORD_JOB": "hosted"}
    ranks = [python(source, tmp_path, rank, env=token, host=host) for rank, host in enumerate(made)]
    address = ranks[1].wait_for_output(r"(10.0.0.1:\d+) \[2.0\]").group(1)
    exchanged = (tmp_path / "question").read_text() + (tmp_path / "answer").read_text()
    assert "s3cret" not in exchanged and "PRIVATE" not in exchanged

    status = (bin_dir / "gradcoord", "status", "--address", address)
    assert "it wants TLS" in made[1].run(*status, env=token).stderr
    fetch = f"openssl s_client -connect {address} </dev/null | openssl x509 >{tmp_path}/ca.crt"
    assert made[0].run("sh", "-c", fetch).returncode == 0
    tls = {"GRADCOORD_TLS_CA": tmp_path / "ca.crt", "GRADCOORD_TLS_SERVER_NAME": "gradcoord"}
    assert "hosted" in made[1].run(*status, env=token | tls).stdout
    (tmp_path / "done").touch()
    said(ranks)


def test_python_sends_a_token_in_the_clear_only_if_told_to(hosts, python, bin_dir, tmp_path):
    source = """
        import gradcoord, pytest
        place = {"address": "node0:7411", "token": "a-token-of-some-length"}
        for allow in (None, False, "no"):
            with pytest.raises(gradcoord.AuthError, match="unencrypted"):
                gradcoord.connect(**place, allow_plaintext_token=allow)
        print(gradcoord.connect(**place, allow_plaintext_token=True).all_reduce([1]))
    """
    first, second = hosts.cluster(2)
    (tmp_path / "tokens").write_text("a-token-of-some-length")
    flags = ("--listen=0.0.0.0:7411", f"--token-file={tmp_path}/tokens", "--allow-plaintext-token")
    first.start(bin_dir / "gradcoord", "serve", *flags).wait_for_output("listening on")
    assert said([python(source, host=second)]) == ["[1.0]"]


def test_elastic_pool_that_starts_beside_its_coordinator_gains_a_host(hosts, serve_on, python):
    source = """
        import os, time, torch, torch.distributed as dist, gradcoord.torch
        def train(epoch):
            print(dist.get_world_size(), os.environ["GLOO_SOCKET_IFNAME"])
            if dist.get_world_size() == 2:
                dist.all_reduce(total := torch.ones(1), group=dist.new_group([0, 1]))
                return int(total)
            for _ in epoch.steps(10**6):
                time.sleep(0.01)
        total = gradcoord.torch.run_elastic(train, min_workers=1, max_workers=2)
        print(total, os.environ.get("GLOO_SOCKET_IFNAME"))
    """
    first, second = cluttered(hosts, "10.0.0.1/24", "10.0.0.2/24")
    serve_on(first)
    env = {"GRADCOORD_ADDRESS": "node0:7411"}
    member = python(source, env=env, host=first)
    member.wait_for_output("1 lo")
    workers = [member, python(source, env=env, host=second)]
    assert said(workers) == ["1 lo\n2 eth0\n2 None", "2 eth0\n2 None"]


def test_elastic_pool_uses_an_interfaces_second_address(hosts, serve_on, python):
    source = """
        import torch, torch.distributed as dist, gradcoord.torch
        def train(epoch):
            dist.all_reduce(total := torch.ones(1), group=dist.new_group([0, 1]))
            return int(total)
        print(gradcoord.torch.run_elastic(train, min_workers=2, max_workers=2))
    """
    made = [hosts.add(f"node{number}") for number in range(2)]
    for number, host in enumerate(made, start=1):
        hosts.plug(host, "eth0", f"192.168.{number}.1/24", f"10.0.0.{number}/24")
    serve_on(made[0])
    env = {"GRADCOORD_ADDRESS": "10.0.0.1:7411"}
    assert said([python(source, env=env, host=host) for host in made]) == ["2", "2"]


def test_torchruns_workers_meet_and_use_gloo(hosts, serve_on, python):
    source = """
        import os, torch, torch.distributed as dist
        dist.init_process_group("gloo")
        dist.all_reduce(total := torch.ones(1))
        dist.destroy_process_group()
        print(os.environ["MASTER_ADDR"], int(total))
    """
    first, second = cluttered(hosts, "fd00::1/64", "fd00::2/64")
    serve_on(first)
    torchrun = ("-m", "torch.distributed.run", "--rdzv-backend=gradcoord", "--nnodes=2")
    torchrun += ("--rdzv-endpoint=node0:7411",)
    agents = [python(source, before=torchrun, host=first)]
    agents[0].wait_for_output("waits for")  # So it is node 0.
    agents.append(python(source, before=torchrun, host=second))
    assert said(agents) == ["fd00::1 2"] * 2


def test_nccl_listens_on_the_shared_networks_unless_the_user_has_chosen(
    hosts, serve_on, start_ranks, tmp_path
):
    nvidia = importlib.util.find_spec("nvidia")
    folders = map(Path, nvidia.submodule_search_locations if nvidia else [])
    library = next(
        (path for folder in folders for path in folder.glob("nccl/lib/libnccl.so*")), None
    )
    if library is None:
        pytest.skip("this torch came without NCCL")
    # NCCL makes its unique id with no GPU, and the id holds the address that it listens on.
    source = f"""
        import ctypes, json, os, socket, gradcoord
        from gradcoord.torch._ranks.network import reachable
        with gradcoord.connect() as job:
            if job.rank == 1:
                os.environ["NCCL_CONF_FILE"] = "{tmp_path}/nccl.conf"
            with reachable(job):
                unique = ctypes.create_string_buffer(128)
                assert ctypes.CDLL("{library}").ncclGetUniqueId(unique) == 0
                ips = [f"10.{{net}}.0.{{job.rank + 1}}" for net in (0, 9)]
                found = [ip for ip in ips if socket.inet_aton(ip) in unique.raw]
                print(json.dumps([os.environ.get("NCCL_SOCKET_IFNAME"), found]))
            job.barrier()
    """
    (tmp_path / "nccl.conf").write_text("NCCL_SOCKET_IFNAME=eth1\n")
    made = cluttered(hosts, "10.0.0.1/24", "10.0.0.2/24")
    for number, host in enumerate(made, start=1):
        hosts.plug(host, "eth1", f"10.9.0.{number}/24", switch="fast")
    serve_on(made[0])
    ranks = start_ranks(*((host, "node0:7411") for host in made), source=source)
    assert list(map(json.loads, said(ranks))) == [
        ["=eth0,eth1", ["10.0.0.1"]],
        [None, ["10.9.0.2"]],
    ]
