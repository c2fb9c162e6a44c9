"""An elastic job goes on without a rank that hangs or is drained, and its history says so."""

import json

import pytest

from processes import wait_for


@pytest.fixture
def operate(processes, bin_dir):
    def run(server, command, *flags):
        done = processes.run(
            bin_dir / "gradcoord", command, "--address", server.address, "--job", "pool", *flags
        )
        assert done.returncode == 0, done
        return json.loads(done.stdout)["jobs"][0] if "--json" in flags else done.stdout

    return run


def start(pool, server, parallel, **options):
    pool.options = {"address": server.address, "job": "pool", "min_workers": 2, "max_workers": 3}
    workers = [pool.start(parallel, **options) for _ in range(3)]
    pool.trains_with(*workers)
    return workers


def test_the_others_go_on_without_a_rank_that_hangs(pool, serve, operate):
    server = serve("--stall-warning", "1500ms", "--stall-timeout", "3s")
    first, hung, last = start(pool, server, "ddp")
    rank = hung.steps[-1]["rank"]
    hung.trap("backward", "hang")
    server.wait_for_output(rf"StallError.* for rank {rank} .* in spring")
    pool.trains_with(first, last)
    pool.stop()
    assert [first.wait(), last.wait()] == [0, 0]
    pool.check_losses()

    history = wait_for(
        lambda: (h := operate(server, "status", "--json")["history"])["outcome"] and h
    )
    assert (history["outcome"], history["cause"]) == ("finished", None)
    *_, before, after = history["epochs"]
    assert (before["failure"]["kind"], before["failure"]["ranks"]) == ("StallError", [rank])
    # The new epoch's Stepper has counted no steps, and setting it up is none.
    assert after["first_step"] == before["last_step"] + 1
    assert history["steps"][-1]["number"] == first.steps[-1]["step"] + 1


@pytest.mark.parametrize("parallel", ["ddp", "fsdp"])
def test_a_drained_rank_hands_over_stays_out_and_can_come_back(
    pool, serve, operate, tmp_path, parallel
):
    server = serve()
    workers = start(pool, server, parallel, checkpoint=tmp_path / "saved", checkpoint_every=10**6)
    drained = next(each for each in workers if each.steps[-1]["rank"] == 0)
    assert "can be stopped" in operate(server, "drain", "--rank", 0, "--wait", "60s")
    others = [each for each in workers if each is not drained]
    pool.trains_with(*others)
    (spare,) = operate(server, "status", "--json")["unranked"]
    assert (spare["pid"], spare["drained"]) == (drained.process.pid, True)
    drained.wait_for_output("has been drained")

    operate(server, "drain", "--host", spare["host"], "--undo")
    pool.trains_with(*workers)
    pool.stop()
    assert [each.wait() for each in workers] == [0, 0, 0]
    pool.check_losses()
    made = [line["step"] for each in workers for line in each.steps if line["rank"] == 0]
    assert len(made) == len(set(made))
