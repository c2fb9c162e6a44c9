"""How a worker finds its rank, and the coordinator that leads."""

import shutil
import signal
import subprocess

import pytest

from callers import PATIENT

TORCHRUN = {"RANK": 1, "WORLD_SIZE": 2}
OPEN_MPI = {"OMPI_COMM_WORLD_RANK": 2, "OMPI_COMM_WORLD_SIZE": 3}
SLURM = {"SLURM_PROCID": 3, "SLURM_NTASKS": 4}
INDEXED = {"JOB_COMPLETION_INDEX": 4, "GRADCOORD_WORLD_SIZE": 5}


@pytest.mark.parametrize(
    ("env", "said"),
    [
        (TORCHRUN, "rank 1 of 2"),
        (OPEN_MPI, "rank 2 of 3"),
        (SLURM, "rank 3 of 4"),
        (INDEXED, "rank 4 of 5"),
        (INDEXED | SLURM, "rank 3 of 4"),
        (INDEXED | SLURM | OPEN_MPI, "rank 2 of 3"),
        (INDEXED | SLURM | OPEN_MPI | TORCHRUN, "rank 1 of 2"),
        (INDEXED | TORCHRUN | {"GRADCOORD_RANK": 0}, "rank 0 of 5"),
        ({"JOB_COMPLETION_INDEX": 4}, "rank 0 of 1"),
        ({"JOB_COMPLETION_INDEX": 4} | TORCHRUN, "rank 1 of 2"),
        ({"GRADCOORD_WORLD_SIZE": 5}, "GRADCOORD_WORLD_SIZE is set but GRADCOORD_RANK is not"),
        (INDEXED | {"GRADCOORD_WORLD_SIZE": 4}, "JOB_COMPLETION_INDEX and GRADCOORD_WORLD_SIZE)"),
        (INDEXED | {"JOB_COMPLETION_INDEX": "x"}, 'JOB_COMPLETION_INDEX is "x"'),
    ],
)
def test_rank_and_size_come_from_the_innermost_launcher(processes, helper_bin_dir, env, said):
    worker = processes.run(helper_bin_dir / "access_worker", "place", env=env)
    assert said in worker.stdout + worker.stderr
    assert worker.returncode == (0 if said.startswith("rank") else 1)


def freeze(server):
    server.send_signal(signal.SIGSTOP)


def test_leader_behind_a_standby_is_checked_against_the_name_that_was_given(
    serve, callers, ca, tmp_path
):
    flags = (*ca.server("DNS:localhost").flags, "--state-dir", tmp_path, *PATIENT)
    leader = serve(*flags, listen="127.0.0.2:0")
    callers.job(leader.address, ca.env | {"GRADCOORD_TLS_SERVER_NAME": "localhost"}, "first", 1)
    standby = serve(*flags).address.replace("127.0.0.1", "localhost")
    callers.job(standby, ca.env, "second").step()
    assert sorted(callers.jobs(standby, ca.env)) == ["first", "second"]


def test_status_gets_past_dead_and_frozen_addresses(serve, callers, closed_address):
    frozen, sound = serve(), serve()
    freeze(frozen)
    callers.job(sound.address, {}, size=1)
    assert callers.jobs(f"{closed_address},{frozen.address}, {sound.address}", {}) == ["run"]


@pytest.fixture
def hosts(tmp_path):
    """A hosts file, and a command prefix under which it is the only source of names."""
    path, switch = tmp_path / "hosts", tmp_path / "nsswitch.conf"
    path.touch()
    switch.write_text("hosts: files\n")
    script = (
        'mount --bind "$0" /etc/hosts && mount --bind "$1" /etc/nsswitch.conf && shift && exec "$@"'
    )
    prefix = ("unshare", "--map-root-user", "--mount", "sh", "-c", script, path, switch)
    if not shutil.which("unshare") or subprocess.run([*prefix, "true"]).returncode != 0:
        pytest.skip("this machine does not allow a mount namespace")

    def point(*ips):
        path.write_text("".join(f"{ip} pods.test\n" for ip in ips))

    return point, {"prefix": prefix, "env": {"RESOLV_MULTI": "on"}}


@pytest.mark.parametrize("tls", [False, True])
def test_name_with_dead_and_frozen_addresses_reaches_the_sound_one(serve, callers, hosts, ca, tls):
    point, inside = hosts
    flags = (*(ca.server("DNS:pods.test").flags if tls else ()), *PATIENT)
    inside["env"] |= ca.env if tls else {}
    port = serve(*flags, listen="127.0.0.4:0").address.split(":")[1]
    freeze(serve(*flags, listen=f"127.0.0.2:{port}"))
    point("127.0.0.2", "127.0.0.3", "127.0.0.4")
    callers.job(f"pods.test:{port}", **inside).step()
    assert callers.jobs(f"pods.test:{port}", **inside) == ["run"]
    # Nor does the frozen one hide what is wrong with the other.
    inside["env"] |= {"GRADCOORD_TLS_CA": None} if tls else ca.env
    worker = callers.worker(f"pods.test:{port}", job="other", **inside)
    worker.wait_for_output("AuthError: .*it (wants|does not use) TLS")


def test_job_follows_a_name_to_its_new_address(serve, callers, hosts, tmp_path):
    point, inside = hosts
    flags = ("--state-dir", tmp_path / "state", *PATIENT)
    first = serve(*flags, listen="127.0.0.2:0")
    port = first.address.split(":")[1]
    point("127.0.0.2")
    job = callers.job(f"pods.test:{port}", **inside)
    point()
    first.kill()
    job.start_step()
    status = callers.ask(f"pods.test:{port}", **inside)
    assert status.wait() == 1 and "the host is unknown" in status.stderr, status
    serve(*flags, listen=f"127.0.0.3:{port}")
    point("127.0.0.3")
    job.finish_step()
