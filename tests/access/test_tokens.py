"""Bearer tokens, against `gradcoord serve`."""

import os
import re

import pytest

from callers import PATIENT, Volume
from processes import wait_for

TOKENS = """# Who may do what.
s3cret-9f2c61d07-admin
s3cret-9f2c61d07-a "équipe a/"* "solo"
s3cret-9f2c61d07-b "run b"
"""


def token(name):
    return {"GRADCOORD_TOKEN": f"s3cret-9f2c61d07-{name}"}


@pytest.fixture
def secret(tmp_path):
    return Volume(tmp_path / "secret", tokens=TOKENS)


@pytest.fixture
def server(serve, secret):
    started = serve("--token-file", secret.tokens, *PATIENT)
    yield started
    assert "s3cret" not in started.stdout + started.stderr


def rotate(server, secret, tokens):
    before = server.stderr.count("reloaded the token file")
    secret.update(tokens=tokens)
    wait_for(lambda: server.stderr.count("reloaded the token file") > before, "the reload")


def test_missing_wrong_and_other_job_tokens_are_refused_with_the_reason(server, callers):
    said = callers.refused(server.address, {}, "it has no token", "GRADCOORD_TOKEN")
    said += callers.refused(server.address, token("admi"), "its token is wrong")
    for job in ("run b", "solo2", "équipe a"):
        said += callers.refused(server.address, token("a"), f'is not for job "{job}"', job=job)
    assert "s3cret" not in said
    server.wait_for_output("it has no token")
    for job in ("équipe a/1", "solo"):
        callers.admitted(server.address, token("a"), job)
    callers.admitted(server.address, token("admin"))


def test_one_jobs_token_cannot_join_read_or_disturb_anothers(server, callers):
    own = callers.job(server.address, token("a"), "solo", size=1)
    other = callers.job(server.address, token("b"), "run b")
    for rank, size in ((0, 2), (2, 3)):
        intruder = callers.worker(server.address, token("a"), "run b", rank, size)
        assert intruder.wait() == 1 and "is not for job" in intruder.stderr, intruder
    other.step()
    own.step()
    assert callers.jobs(server.address, token("a")) == ["solo"]
    assert callers.jobs(server.address, token("b")) == ["run b"]
    assert sorted(callers.jobs(server.address, token("admin"))) == ["run b", "solo"]
    # Nor can it tell a job that runs from one that does not.
    running, absent = (
        callers.refused(server.address, token("a"), job=job) for job in ("run b", "run c")
    )
    assert running == absent.replace("run c", "run b")


def test_file_from_windows_serves_the_coordinator_and_its_workers(serve, callers, tmp_path):
    path = tmp_path / "token.txt"
    path.write_bytes(b"\xef\xbb\xbf s3cret-9f2c61d07-1 \r\n\r\n")
    address = serve("--token-file", path).address
    callers.admitted(address, token(1))
    callers.admitted(address, {"GRADCOORD_TOKEN_FILE": path})
    callers.refused(address, {"GRADCOORD_TOKEN_FILE": path} | token(2), "its token is wrong")
    callers.refused(address, {"GRADCOORD_TOKEN_FILE": tmp_path / "none"}, "none", "cannot be read")


def test_token_from_a_pipe_is_read_once(processes, bin_dir, callers):
    reading, writing = os.pipe()
    os.write(writing, b"s3cret-9f2c61d07-1\n")
    os.close(writing)
    flags = ("--listen", "127.0.0.1:0", "--token-file", "/dev/stdin")
    server = processes.start(bin_dir / "gradcoord", "serve", *flags, stdin=reading)
    os.close(reading)
    callers.admitted(server.wait_for_output(r"listening on (\S+)\n").group(1), token(1))


def test_unusable_token_file_stops_the_start(refusal_to_start, tmp_path, ca):
    path = tmp_path / "tokens"
    assert "No such file" in refusal_to_start("--token-file", path)
    assert "Is a directory" in refusal_to_start("--token-file", tmp_path)
    for content, fact in (
        (b"\n", "has no token"),
        (b"s3cret\ns3cret2 run1\n", "line 2"),
        ("s3cret".encode("utf-16"), "UTF-16"),
        (b"s3cret\n" + b"#" * 2**20, "1 MiB"),
        (ca.cert.read_bytes(), "PEM"),
        (b"token\ns3cret-9f2c61d07-a\n", "line 1: a token has at least 16 characters"),
    ):
        path.write_bytes(content)
        said = refusal_to_start("--token-file", path)
        assert fact in said and str(path) in said and "s3cret" not in said


def test_bad_empty_or_missing_new_file_keeps_the_old_tokens(server, secret, callers):
    job = callers.job(server.address, token("b"), "run b")
    for change, fact in (
        (lambda: secret.update(tokens=""), "has no token"),
        (
            lambda: secret.update(tokens="s3cret-9f2c61d07-new\ns3cret-9f2c61d07-b run b\n"),
            "is wrong on line 2",
        ),
        (lambda: secret.tokens.resolve().unlink(), "cannot be read"),
    ):
        change()
        server.wait_for_output(f"keeping the old tokens: .*{fact}")
        job.step()
        callers.admitted(server.address, token("admin"))
        callers.refused(server.address, token("new"), "its token is wrong")
    assert len(re.findall("keeping the old tokens", server.stderr)) == 3
    rotate(server, secret, "s3cret-9f2c61d07-new")
    callers.admitted(server.address, token("new"))


def test_revoked_or_narrowed_token_ends_its_open_streams_and_no_others(server, secret, callers):
    kept = callers.job(server.address, token("a"), "équipe a/1")
    narrowed = callers.job(server.address, token("a"), "solo")
    revoked = callers.job(server.address, token("b"), "run b")
    rotate(server, secret, 's3cret-9f2c61d07-a "équipe a/"*')
    for job, fact in ((narrowed, 'is not for job "solo"'), (revoked, "has been revoked")):
        job.workers.pop()  # It stays away, so the step cannot end before the stream does.
        job.start_step()
        job.workers[0].wait_for_output(f"AuthError: .*{fact}")
    kept.step()
    callers.refused(server.address, token("admin"), "its token is wrong")


def test_job_that_reads_a_token_file_outlives_the_tokens_rotation(
    server, secret, callers, tmp_path
):
    own = Volume(tmp_path / "own", token="s3cret-9f2c61d07-b\n")
    job = callers.job(server.address, {"GRADCOORD_TOKEN_FILE": own.token}, "run b")
    job.step()
    rotate(server, secret, "s3cret-9f2c61d07-b\ns3cret-9f2c61d07-new")
    own.update(token="s3cret-9f2c61d07-new\n")
    job.step()
    rotate(server, secret, "s3cret-9f2c61d07-new")
    server.wait_for_output("has been revoked")
    job.step()
