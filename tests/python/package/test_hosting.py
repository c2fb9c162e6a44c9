"""Jobs with no address, whose coordinator is in one of their own processes."""

import os
import socket
import threading
import time

import pytest

import gradcoord

from processes import wait_for
from ranks import run_ranks


def is_listening(address):
    host, _, port = address.rpartition(":")
    with socket.socket() as probe:
        return probe.connect_ex((host, int(port))) == 0


def test_lone_jobs_are_independent_on_loopback_and_leave_nothing_behind():
    def held():
        return len(os.listdir("/proc/self/fd")), threading.active_count()

    with gradcoord.connect() as first:
        before = held()
        for _ in range(20):
            with gradcoord.connect() as second:
                assert first.all_reduce([1]) == second.all_reduce([1]) == [1]
                assert second.address.startswith("127.0.0.1:")
            assert not is_listening(second.address)
        del second
        wait_for(lambda: held() <= before, lambda: f"{held()} to return to {before}")


def test_job_that_nothing_refers_to_closes_but_a_layout_keeps_it():
    layout = gradcoord.connect().declare([])
    address = layout.group.job.address
    assert layout.measure({}).norm == 0
    del layout
    assert not is_listening(address)


@pytest.mark.parametrize(("token", "fact"), [(None, "no token"), ("guess", "token is wrong")])
def test_hosted_coordinator_refuses_whoever_lacks_its_token(token, fact):
    with gradcoord.connect() as job:
        with pytest.raises(gradcoord.AuthError, match=fact):
            gradcoord.connect(job.address, job="other", token=token)
        job.barrier()


@pytest.mark.parametrize("token", [b"bytes", "two words", "é", "\ud800", "x" * 5000])
def test_malformed_token_is_refused_and_not_quoted(token):
    with pytest.raises(gradcoord.AuthError, match="the token") as caught:
        gradcoord.connect(token=token)
    assert "words" not in str(caught.value)


def test_chosen_token_lets_the_command_see_the_job(processes, bin_dir):
    with gradcoord.connect(job="mine", token="\ufeffchosen\r\n") as job:
        status = (bin_dir / "gradcoord", "status", "--address", job.address)
        assert "mine" in processes.run(*status, env={"GRADCOORD_TOKEN": "chosen"}).stdout
        refused = processes.run(*status)
        assert refused.returncode == 1 and "no token" in refused.stderr


def test_tls_that_is_asked_for_is_never_dropped_for_want_of_an_address(monkeypatch):
    monkeypatch.setenv("GRADCOORD_TLS_CA", "ca.pem")
    with gradcoord.connect() as job:
        job.barrier()
    for name in ("ca.pem", "other.pem"):
        with pytest.raises(gradcoord.JoinError, match="TLS needs the address"):
            gradcoord.connect(tls_ca=name)


def share(rank):
    import torch.distributed as dist

    from gradcoord.torch._ranks.jobs import job_over

    odd = dist.new_group([1, 2])
    with gradcoord.connect() as job:
        seen = [job.address, job.rank, job.all_reduce([rank])]
        with pytest.raises(gradcoord.AuthError):
            gradcoord.connect(job.address, job="other", world_size=1)
        with pytest.raises(gradcoord.JoinError, match=f"this process is rank {rank} of 3"):
            gradcoord.connect(rank=0, world_size=2)
        job.barrier()
    if rank == 0:
        with pytest.raises(gradcoord.JoinError, match="includes this rank"):
            gradcoord.connect(process_group=odd)
    else:
        with gradcoord.connect(process_group=odd) as job:
            seen += [job.rank, job.all_reduce([rank]), job_over((1, 2)).all_gather([rank])]
    return seen


def test_rank_0_of_a_process_group_hosts_and_shares():
    first, second, third = run_ranks(share, 3)
    address = first[0]
    assert address.startswith("127.0.0.1:")
    assert first == [address, 0, [3]]
    assert second == [address, 1, [3], 0, [3], [[1], [2]]]
    assert third == [address, 2, [3], 1, [3], [[1], [2]]]


def outlast_the_host(rank):
    import torch.distributed as dist

    job = gradcoord.connect()
    if rank == 0:
        job.close()
    dist.barrier()
    result = job.group("rest", [1, 2]).all_reduce([rank]) if rank else None
    job.close()
    wait_for(lambda: not is_listening(job.address))
    return result


def test_coordinator_serves_the_others_after_rank_0_closes_and_then_stops():
    assert run_ranks(outlast_the_host, 3) == [None, [3], [3]]


def connect_alone(rank):
    import torch

    for lonely in (0, 1, 1):
        if rank == lonely:
            with pytest.raises(gradcoord.Unavailable, match="did not come within") as caught:
                gradcoord.connect(timeout=0.1)
            assert caught.value.ranks == [[1], []][rank]
        total = torch.tensor([10 + rank, 20 + rank])
        torch.distributed.all_reduce(total)
        assert total.tolist() == [21, 41]
    return gradcoord.connect().all_reduce([1])


def test_rank_that_connects_alone_gives_up_and_spoils_neither_the_engine_nor_a_retry():
    assert run_ranks(connect_alone, 2) == [[2], [2]]


def lose_the_host(rank):
    job = gradcoord.connect(timeout=3600)
    job.barrier()
    if rank == 0:
        job.get_key("ready")
        os._exit(1)
    with pytest.raises(gradcoord.MembershipChanged, match="rank 0 died") as caught:
        job.set_key("ready", "yes")
        job.barrier()
    return caught.value.ranks


def test_death_of_the_hosting_rank_is_traced_to_it_without_waiting_for_the_timeout():
    assert run_ranks(lose_the_host, 2, may_die=[0]) == [None, [0]]


def come_late(rank, address):
    import torch.distributed as dist

    os.environ["GRADCOORD_ADDRESS"] = address
    defaults = gradcoord._native.Options

    def impatient():
        options = defaults()
        options.timeout_ms = 2000
        return options

    gradcoord._native.Options = impatient
    dist.barrier()
    if rank == 0:
        time.sleep(2.5)  # The delay is the input.
    return gradcoord.torch.default_job().all_reduce([1])


@pytest.mark.parametrize("hosted", [True, False])
def test_default_job_waits_for_a_late_rank_longer_than_for_a_coordinator(serve, hosted):
    assert run_ranks(come_late, 2, "" if hosted else serve().address) == [[2], [2]]


def interrupt_a_guard(rank):
    job = gradcoord.torch.default_job()
    expected = KeyboardInterrupt if rank else gradcoord.ArgumentError
    with pytest.raises(expected) as caught, gradcoord.torch.guard(), gradcoord.torch.guard():
        if rank:
            raise KeyboardInterrupt
        job.barrier()
    return getattr(caught.value, "ranks", None), job.all_reduce([1])


def test_interrupt_under_a_guard_reaches_the_other_ranks_once():
    assert run_ranks(interrupt_a_guard, 2) == [([1], [2]), (None, [2])]


def host_elsewhere(rank):
    os.environ["GRADCOORD_HOST"] = "192.0.2.1"  # Reserved, so never this machine's.
    with pytest.raises(gradcoord.Unavailable, match="not an address of this machine") as caught:
        gradcoord.connect()
    return caught.value.ranks


def test_rank_0s_failure_to_host_reaches_every_rank():
    assert run_ranks(host_elsewhere, 2) == [[0], [0]]


def replace_the_process_group(rank, store):
    import torch.distributed as dist

    first = gradcoord.torch.default_job()
    assert gradcoord.torch.default_job() is first
    first.barrier()
    dist.destroy_process_group()
    alone = gradcoord.torch.default_job()
    dist.init_process_group("gloo", f"file://{store}", rank=1 - rank, world_size=2)
    second = gradcoord.torch.default_job()
    return first.closed, alone.world_size, second.all_gather([rank])


def test_default_job_follows_the_process_group(tmp_path):
    results = run_ranks(replace_the_process_group, 2, tmp_path / "store")
    assert results == [(True, 1, [[1], [0]])] * 2


def share_the_callers_job(rank, address):
    import torch.distributed as dist

    os.environ["GRADCOORD_ADDRESS"] = address
    job = gradcoord.connect()
    same = gradcoord.torch.default_job() is job
    job.barrier()
    dist.destroy_process_group()
    os.environ.update(RANK=str(rank), WORLD_SIZE="2")
    return job.address, same and gradcoord.torch.default_job() is job, job.all_reduce([1])


def test_default_job_is_the_callers_own_on_a_shared_coordinator(serve):
    address = serve().address
    assert run_ranks(share_the_callers_job, 2, address) == [(address, True, [2])] * 2


def forget_the_process_group(rank):
    os.environ.update(RANK="1", WORLD_SIZE="2")
    with pytest.raises(gradcoord.JoinError) as caught:
        gradcoord.torch.default_job()
    return str(caught.value)


def test_default_job_is_never_silently_alone_under_a_launcher():
    (message,) = run_ranks(forget_the_process_group, 1, process_group=False)
    assert "init_process_group first" in message
