"""A coordinator that is killed, and started again on its store."""

import signal

from processes import wait_for
from proxy import Proxy
from puppets import Ranks, same_error, same_value, shard

pytest_plugins = ["puppet_fixtures"]


def records(state_dir):
    return list((state_dir / "jobs").iterdir())


def check_undisturbed(ranks):
    ranks.check_working()
    assert [reply.value.epoch for reply in ranks.call("about")] == [1] * len(ranks)
    assert [puppet.failures for puppet in ranks] == [[]] * len(ranks)


def test_round_layouts_groups_and_keys_go_on(stored):
    cluster = stored()
    ranks = cluster.job(3)
    same_value(ranks.declare(*([shard("w", [3], shard_rank=i, shard_world=3)] for i in range(3))))
    ranks[0, 2].call("group", name="ends", ranks=[0, 2])
    ranks[0, 2].check_working(group="ends")
    assert ranks[1].call("set_key", key="port", value="29500").error is None

    for _ in range(2):
        ranks[:2].send(
            "clip", [{"gradients": {"w": [g]}} for g in (2.0, 3.0)], max_norm=3.5, epsilon=0.0
        )
        cluster.wait_for_state(ranks.job, "waiting", [0, 1])
        cluster.restart_coordinator()
        ranks[2].send("clip", gradients={"w": [6.0]}, max_norm=3.5, epsilon=0.0)
        replies = ranks.receive()
        assert same_value(replies).norm == 7
        assert [reply.buffers for reply in replies] == [[[1]], [[1.5]], [[3]]]

    ranks[0, 2].check_working(group="ends")
    assert ranks[2].call("get_key", key="port", timeout_ms=60000).value == "29500"
    check_undisturbed(ranks)


def test_result_that_reached_only_some_ranks_reaches_the_rest(stored):
    cluster = stored()
    proxy = Proxy(cluster.address)
    try:
        ranks = cluster.job(3, [{"address": proxy.address}, {}, {}])
        proxy.lose("replies")
        ranks.send("all_reduce", [{"values": [v]} for v in (1.0, 10.0, 100.0)])
        assert same_value(ranks[1:].receive()) == [111]
        proxy.refusing = True
        cluster.restart_coordinator()
        proxy.refusing = False

        assert ranks[0].receive().value == [111]
        check_undisturbed(ranks)
        ranks.call("close")
    finally:
        proxy.close()


def test_time_without_a_coordinator_counts_against_no_worker(stored):
    cluster = stored(grace="1ms")
    ranks = cluster.job(2)
    ranks[1].freeze()  # It comes back far later than the grace allows.
    cluster.restart_coordinator()
    wait_for(lambda: cluster.status(ranks.job)["waiting_for"].endswith("reconnect (rank 1)"))
    assert cluster.status(ranks.job)["state"] == "recovering"
    ranks[1].process.send_signal(signal.SIGCONT)
    check_undisturbed(ranks)


def test_worker_that_died_with_the_coordinator_is_named_and_the_pool_goes_on(stored):
    cluster = stored(silence_timeout="3s", gather="10m")
    pool = cluster.job(3, min_workers=2, max_workers=3)
    pool.check_working()
    rank = pool[2].call("about").value.rank
    cluster.coordinator.kill()
    pool[2].process.kill()
    cluster.start_coordinator()

    same_error(pool[:2].call("barrier"), "MembershipChanged", [rank])
    assert same_value(pool[:2].call("rejoin", progress=1)) == 2
    assert pool[0].call("about").value.holders == [0, 1]
    pool[:2].check_working()


def test_last_rank_finishes_across_a_restart_and_the_record_goes(stored, state_dir):
    cluster = stored(keep_ended="0")
    ranks = cluster.job(3)
    same_value([ranks[2].call("set_key", key="mine", value="kept")])
    ranks.check_working()
    ranks[:2].call("close")
    cluster.restart_coordinator()

    cluster.wait_for_state(ranks.job, "working", [2])
    assert ranks[2].call("get_key", key="mine", timeout_ms=60000).value == "kept"
    assert ranks[2].failures == []
    assert len(records(state_dir)) == 1
    assert ranks[2].call("close").error is None
    wait_for(lambda: not records(state_dir) and not cluster.status(ranks.job), "the job to go")
    cluster.restart_coordinator()
    cluster.coordinator.wait_for_output("with 0 jobs taken over")


def test_jobs_that_nobody_comes_back_to_are_removed(stored, state_dir):
    cluster = stored(abandon_timeout="500ms", keep_ended="0")
    workers = cluster.job(1) + cluster.job(1, min_workers=1, max_workers=1)
    cluster.coordinator.kill()
    for worker in workers:
        worker.process.kill()
    assert len(records(state_dir)) == 2
    cluster.start_coordinator()
    wait_for(lambda: not records(state_dir), "the records to go")
    cluster.coordinator.wait_for_output("is abandoned")


def test_workers_may_start_before_the_coordinator(stored):
    cluster = stored()
    proxy = Proxy(cluster.address)
    try:
        cluster.coordinator.kill()
        proxy.refusing = True
        ranks = Ranks(cluster.claim("early", rank, 2, address=proxy.address) for rank in range(2))
        wait_for(lambda: proxy.refused >= 6, "the workers to keep trying")
        cluster.start_coordinator()
        proxy.refusing = False
        assert same_value(ranks.receive()) == 1
        check_undisturbed(ranks)
        ranks.call("close")
    finally:
        proxy.close()


def test_coordinator_may_come_back_at_another_address_under_the_same_name(
    stored, unshare, tmp_path
):
    cluster = stored()
    port = cluster.address.split(":")[1]
    hosts = tmp_path / "hosts"
    hosts.write_text("127.0.0.1 coordinator.test\n")
    lookups = tmp_path / "nsswitch.conf"
    lookups.write_text("hosts: files\n")
    script = 'mount --bind "$0" /etc/hosts && mount --bind "$1" /etc/nsswitch.conf && exec "$2"'
    wrapper = [*unshare("--mount"), "sh", "-c", script, hosts, lookups]
    ranks = Ranks(cluster.puppet(*wrapper) for _ in range(2))
    each = [{"rank": 0}, {"rank": 1}]
    same_value(
        ranks.call("connect", each, address=f"coordinator.test:{port}", job="run", world_size=2)
    )

    cluster.coordinator.kill()
    ranks.send("all_reduce", values=[1.0])
    cluster.address = f"127.0.0.2:{port}"
    cluster.start_coordinator()
    with hosts.open("r+") as file:
        file.write("127.0.0.2")
    assert same_value(ranks.receive()) == [2]
    check_undisturbed(ranks)


def test_workers_clocks_may_be_days_apart(stored, unshare):
    cluster = stored()
    skews = [unshare("--time", f"--monotonic={s}", f"--boottime={s}") for s in (0, 400000)]
    ranks = Ranks(cluster.puppet(*skew) for skew in skews)
    each = [{"rank": 0}, {"rank": 1}]
    replies = ranks.call("connect", each, address=cluster.address, job="run", world_size=2)
    assert replies[1].at_s - replies[0].at_s > 399000
    ranks.check_working()
    cluster.restart_coordinator()
    check_undisturbed(ranks)


def test_old_process_that_talks_after_its_replacement_joined_harms_nobody(stored):
    cluster = stored(silence_timeout="3s")
    first, old = cluster.job(2)
    old.freeze()
    same_error([first.call("barrier")], "MembershipChanged", [1])
    ranks = Ranks([first.send("rejoin"), cluster.claim("run1", 1, 2)])
    assert same_value(ranks.receive()) == 2
    cluster.restart_coordinator()  # Only the record can tell the two apart now.
    first.failures.clear()

    old.process.send_signal(signal.SIGCONT)
    assert old.call("all_reduce", values=[1000.0]).error.kind == "MembershipChanged"
    assert old.call("rejoin").error.kind == "JoinError"
    ranks.check_working()
    assert [puppet.failures for puppet in ranks] == [[], []]
