"""`gradcoord drain`, on pools of reference workers."""

import json

import pytest

from processes import wait_for
from training import steps_repeated, workers_fixture  # noqa: F401

SMALL = ("--batch", 8)


@pytest.fixture
def drain(processes, bin_dir):
    def run(server, *flags, **options):
        return processes.run(
            bin_dir / "gradcoord", "drain", "--address", server.address, *flags, **options
        )

    return run


def refusal(done, code=1):
    assert done.returncode == code and not done.stdout, done
    return done.stderr


def start(workers, server, *flags, env=None, **options):
    pool = "--address", server.address, "--steps", 10**9, "--min-workers", 2, "--max-workers", 4
    return workers.start(
        *pool, *SMALL, *flags, env={"GRADCOORD_JOB": "pool"} | (env or {}), **options
    )


def test_a_drained_rank_loses_no_step_and_stays_out_after_a_restart(
    workers, serve, drain, processes, bin_dir, tmp_path
):
    flags = "--state-dir", tmp_path / "state"
    server = serve(*flags)
    pool = [start(workers, server) for _ in range(3)]
    workers.wait_for_world(3)
    done = drain(server, "--job", "pool", "--rank", 0, "--wait", "60s")
    assert done.returncode == 0 and "goes on without rank 0" in done.stdout, done
    epoch = workers.wait_for_world(2)["epoch"]
    assert "min_workers=2. Start more workers first" in refusal(
        drain(server, "--job", "pool", "--rank", 1)
    )
    assert "no worker has that rank" in refusal(drain(server, "--job", "pool", "--rank", 2))
    assert "no worker there" in refusal(drain(server, "--job", "pool", "--host", "nowhere"))

    server.kill()
    server = serve(*flags, listen=server.address)
    status = bin_dir / "gradcoord", "status", "--address", server.address, "--job", "pool", "--json"
    (spare,) = wait_for(lambda: json.loads(processes.run(*status).stdout)["jobs"][0]["unranked"])
    assert spare["drained"]
    pool.append(start(workers, server))
    workers.wait_for_world(3, after_epoch=epoch)
    assert [
        each["pid"] for each in json.loads(processes.run(*status).stdout)["jobs"][0]["unranked"]
    ] == [spare["pid"]]
    for worker in pool:
        worker.kill()
    assert steps_repeated(workers.assert_unbroken(*SMALL)) == 0


def test_it_obeys_the_jobs_token(workers, serve, drain, tmp_path):
    (tmp_path / "tokens").write_text('s3cret-9f2c61d07-own "pool"\ns3cret-9f2c61d07-other "b"\n')
    server = serve("--token-file", tmp_path / "tokens")
    own, other = ({"GRADCOORD_TOKEN": f"s3cret-9f2c61d07-{name}"} for name in ("own", "other"))
    for _ in range(3):
        start(workers, server, env=own)
    epoch = workers.wait_for_world(3)["epoch"]
    flags = "--job", "pool", "--rank", 2
    assert "no token" in refusal(drain(server, *flags))
    assert 'not for job "pool"' in refusal(drain(server, *flags, env=other))
    assert workers.wait_for_step()["epoch"] == epoch
    assert drain(server, *flags, env=own).returncode == 0
    workers.wait_for_world(2)


def test_what_cannot_be_drained_is_refused_with_the_reason(workers, serve, drain):
    server = serve()
    workers.start_rank(
        server.address, 0, 1, *SMALL, "--steps", 10**9, env={"GRADCOORD_JOB": "fixed"}
    )
    workers.wait_for_step()
    assert "has a fixed size" in refusal(drain(server, "--job", "fixed", "--rank", 0))
    assert 'no job "gone" is running' in refusal(drain(server, "--job", "gone", "--rank", 0))
    assert "--job NAME" in refusal(drain(server, "--rank", 0), 2)
    assert "--rank N or --host NAME" in refusal(drain(server, "--job", "fixed"), 2)
    assert "excludes" in refusal(drain(server, "--job", "fixed", "--rank", 0, "--host", "a"), 2)
