"""Elastic jobs through connect() and Job, with no torch."""

import contextlib
import logging
import re
import signal
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import gradcoord

from processes import wait_for


@pytest.fixture
def address(serve):
    return serve("--gather", "10ms").address


@pytest.fixture
def threads():
    executor = ThreadPoolExecutor(4)
    yield executor
    executor.shutdown(wait=False)


def test_newcomer_is_admitted_at_a_boundary_and_a_leaver_loses_nothing(address, threads):
    pool = {"job": "run", "min_workers": 1, "max_workers": 2}
    with gradcoord.connect(address, **pool) as first:
        assert (first.rank, first.world_size, first.epoch, first.holders) == (0, 1, 1, [])
        coming = threads.submit(gradcoord.connect, address, **pool)
        wait_for(lambda: first.newcomers == 1)
        assert not first.ending
        assert first.all_reduce([1]) == [1] and first.ending
        first.rejoin(progress=7)
        with coming.result() as second:
            for rank, job in enumerate((first, second)):
                assert (job.rank, job.world_size, job.ranks, job.epoch) == (rank, 2, [0, 1], 2)
                assert (job.holders, job.progress, job.ending, job.newcomers) == ([0], 7, False, 0)

            first.request_leave()
            assert first.leave_requested and not second.leave_requested
            total = threads.submit(first.all_reduce, [1])
            assert second.all_reduce([2]) == total.result() == [3] and second.ending
            first.close()
            second.rejoin(8)
            assert (second.rank, second.world_size, second.holders) == (0, 1, [0])


def test_loop_that_only_catches_membership_changed_follows_the_pool(address, threads):
    sizes = []

    def work(until):
        with gradcoord.connect(address, min_workers=1, max_workers=3) as job:
            while True:
                try:
                    size, stop = job.all_reduce([1, until in sizes])
                    assert size == job.world_size
                    sizes.append(size)
                    if stop:
                        return job.rank
                except gradcoord.MembershipChanged:
                    job.rejoin()

    workers = []
    for size in (1, 2, 3):
        workers.append(threads.submit(work, 3))
        wait_for(lambda size=size: size in sizes)
    assert [worker.result(60) for worker in workers] == [0, 1, 2]


def test_job_below_its_minimum_says_so_and_waits_unless_given_a_timeout(address, threads, caplog):
    pool = {"min_workers": 2, "max_workers": 2}
    with pytest.raises(gradcoord.Unavailable, match="1 more worker"):
        gradcoord.connect(address, job="hasty", timeout=1.5, **pool)
    with caplog.at_level(logging.WARNING, "gradcoord"):
        waiting = threads.submit(gradcoord.connect, address, timeout=2, patient=True, **pool)
        wait_for(lambda: re.search(r'job "\S+-\w{12}" waits for 1 more worker', caplog.text))
        with pytest.raises(TimeoutError):
            waiting.result(0.5)
    with gradcoord.connect(address, **pool) as job, waiting.result():
        assert job.world_size == 2


def test_odd_worker_waits_as_a_spare(address, threads, caplog):
    pool = {"min_workers": 1, "max_workers": 4, "multiple_of": 2}
    coming = [threads.submit(gradcoord.connect, address, **pool) for _ in range(2)]
    with coming[0].result(60) as first, coming[1].result(60):
        spare = threads.submit(gradcoord.connect, address, **pool)
        wait_for(lambda: "a member to go, or 1 worker to come" in caplog.text)
        assert (first.world_size, first.newcomers) == (2, 0)
    with pytest.raises(gradcoord.JobFinished):
        spare.result(60)


def test_latecomer_may_not_start_afresh_even_after_a_restart(serve, tmp_path):
    server = serve("--state-dir", tmp_path)
    pool = {"address": server.address, "min_workers": 1, "max_workers": 1}
    for name in ("run", None, None):  # With no name, a process that comes again means to.
        with gradcoord.connect(job=name, **pool) as job:
            job._check_fresh_start()
    server.kill()
    serve("--state-dir", tmp_path, listen=server.address)
    refused = pytest.raises(gradcoord.JobFinished, match="another name")
    with refused, gradcoord.connect(job="run", **pool) as job:
        job._check_fresh_start()
    with pytest.raises(gradcoord.JobFinished, match="another name"):
        gradcoord.connect(job="run", resumable=False, **pool)


def test_workers_with_no_name_meet_only_those_of_their_own_command(address, python):
    source = (
        "import sys, gradcoord\n"
        "with gradcoord.connect(sys.argv[1], min_workers=2, max_workers=2) as job:\n"
        "    job._check_fresh_start()\n"
        "    print(job.all_reduce([int(sys.argv[2])]))\n"
    )
    for values in ([1, 10, 1, 10], [1, 1]):  # The second time is a new run.
        for value, worker in [(value, python(source, address, value)) for value in values]:
            assert (worker.wait(), worker.stdout) == (0, f"[{2.0 * value}]\n"), worker


ENDINGS = {
    "with job: pass": True,
    "pass": True,
    "with job: 1 / 0": False,
    "with job: sys.exit(0)": False,
    "1 / 0": False,
    "try: 1 / 0\nfinally: job.close()": False,
    "job.request_leave()": False,
    "sys.exit(1)": False,
    "job.close(); sys.exit(0)": True,
    "def main(job): sys.exit('no')\nmain(globals().pop('job'))": False,
    "def main(job): return 0\nsys.exit(main(globals().pop('job')))": True,
}


def test_spares_hear_that_the_job_has_finished_only_if_it_has(address, python, caplog):
    def spare_of(name):
        with contextlib.suppress(gradcoord.JobFinished):
            gradcoord.connect(address, job=name, min_workers=1, max_workers=1).close()
            return "admitted"
        return "finished"

    source = (
        "import signal, sys, gradcoord\n"
        "signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1])\n"
        "job = gradcoord.connect(sys.argv[1], job=sys.argv[2], min_workers=1, max_workers=1)\n"
        "print('joined')\n"
        "signal.sigwait([signal.SIGUSR1])\n"
    )
    names = [f"job{i}" for i in range(len(ENDINGS))]
    env = {"OPENBLAS_NUM_THREADS": "1"}  # Such a thread would take the signal.
    members = [
        python(source + end, address, n, env=env) for end, n in zip(ENDINGS, names, strict=True)
    ]
    for member in members:
        member.wait_for_output("joined")
    with ThreadPoolExecutor(len(names)) as threads:
        spares = [threads.submit(spare_of, name) for name in names]
        wait_for(lambda: all(f'job "{name}" waits for a member' in caplog.text for name in names))
        for member in members:
            member.send_signal(signal.SIGUSR1)
        finished = [spare.result(60) == "finished" for spare in spares]
    assert dict(zip(ENDINGS, finished, strict=True)) == ENDINGS


def test_any_of_several_addresses_will_do(address, closed_address):
    for given in ([closed_address, f" {address} "], f"{closed_address}, {address}"):
        with gradcoord.connect(given, world_size=1) as job:
            assert job.all_reduce([2]) == [2] and job.local_address == "127.0.0.1"


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"min_workers": 1}, "both min_workers and max_workers"),
        ({"min_workers": 0, "max_workers": 0}, "min_workers is 0"),
        ({"min_workers": 3, "max_workers": 2}, "max_workers"),
        ({"min_workers": "1", "max_workers": 2}, "a whole number"),
        ({"min_workers": 1, "max_workers": 2, "rank": 0}, "gives the ranks itself"),
        ({"min_workers": 1, "max_workers": 2, "address": None}, "outlives its workers"),
        ({"min_workers": 3, "max_workers": 3, "multiple_of": 2}, "multiple_of is 2"),
        ({"min_workers": 1, "max_workers": 2, "multiple_of": 0}, "multiple_of is 0"),
        ({"min_workers": 1, "max_workers": 2, "multiple_of": 1.5}, "a whole number"),
        ({"rank": 0, "world_size": 3, "multiple_of": 2}, "does not divide world_size=3"),
        ({"address": []}, "one HOST:PORT or more"),
        ({"address": [7411]}, "an address is 7411"),
        ({"address": None, "tls_ca": "ca.pem"}, "TLS needs the address"),
        ({"tls_ca": 3}, "a file's name"),
    ],
)
def test_bad_arguments_are_refused_at_once(closed_address, arguments, words):
    with pytest.raises(gradcoord.JoinError, match=words):
        gradcoord.connect(**{"address": closed_address} | arguments)


def test_bad_progress_leaves_the_epoch_as_it_was():
    with gradcoord.connect() as job:
        for progress in (-1, 1.5, "3"):
            with pytest.raises(gradcoord.ArgumentError, match="progress"):
                job.rejoin(progress)
        assert (job.epoch, job.all_reduce([1])) == (1, [1])


def test_tls_and_a_token_file_come_from_arguments_or_the_environment(
    serve, processes, tmp_path, monkeypatch
):
    cert, key, tokens = (tmp_path / name for name in ("cert.pem", "key.pem", "tokens"))
    request = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=coordinator"
    names = ("-addext", "subjectAltName=DNS:coordinator.test")
    made = processes.run("openssl", *request.split(), *names, "-keyout", key, "-out", cert)
    assert made.returncode == 0, made
    tokens.write_text("a-token-of-some-length\n")
    flags = ("--tls-cert", cert, "--tls-key", key, "--tls-client-ca", cert, "--token-file", tokens)
    address = serve(*flags).address
    tls = {"tls_ca": cert, "tls_cert": cert, "tls_key": key, "tls_server_name": "coordinator.test"}
    with gradcoord.connect(address, token="a-token-of-some-length", **tls) as job:
        assert job.all_reduce([1]) == [1]

    for name, value in (tls | {"token_file": tokens}).items():
        monkeypatch.setenv(f"GRADCOORD_{name.upper()}", str(value))
    for job in (gradcoord.connect(address), gradcoord.connect()):  # A hosted one ignores them.
        with job:
            assert job.all_reduce([1]) == [1]
    with pytest.raises(gradcoord.AuthError):
        gradcoord.connect(address, token="")
    with pytest.raises(gradcoord.AuthError, match=r"missing\.pem"):
        gradcoord.connect(address, tls_ca=tmp_path / "missing.pem")


def test_shell_that_becomes_the_second_run_is_no_latecomer(address, processes, tmp_path):
    (script := tmp_path / "train.py").write_text(
        "import sys, gradcoord\n"
        "with gradcoord.connect(sys.argv[1], min_workers=1, max_workers=1, resumable=False):\n"
        "    print('trained')\n"
    )
    env = {"PYTHONPATH": Path(gradcoord.__file__).parents[1]}
    shell = processes.run(
        "sh", "-c", '"$@"; exec "$@"', "sh", sys.executable, script, address, env=env
    )
    assert shell.stdout == "trained\n" * 2, shell
