"""Bad input gets one message, before the worker waits for anybody."""

import bz2
import gzip
import io
import lzma
import re
import struct
import tarfile

import pytest

from training import the_error, workers_fixture  # noqa: F401


@pytest.fixture
def refusal(workers, closed_address):
    """The error of a worker that would wait all day for its coordinator if it got that far."""
    patient = ("--address", closed_address, "--timeout", 86400)
    return lambda *flags, **options: the_error(workers.start(*patient, *flags, **options))


@pytest.mark.parametrize(
    ("flag", "value"),
    [
        ("--steps", "0"),
        ("--steps", "1.5"),
        ("--steps", "99999999999999999999"),
        ("--seed", "-1"),
        ("--batch", "65537"),
        ("--replicas", "two"),
        ("--learning-rate", "nan"),
        ("--max-norm", "0"),
        ("--max-norm", "inf"),
        ("--timeout", "1e9"),
        ("--device", "gpu"),
        ("--log", ""),
        ("--microbatches", "0"),
        ("--microbatches", "4097"),
        ("--checkpoint", ""),
        ("--checkpoint-every", "0"),
        ("--min-workers", "0"),
        ("--max-workers", "65537"),
    ],
)
def test_bad_flag_value_is_quoted(refusal, flag, value):
    assert re.search(f'{flag} must be .+, not "{re.escape(value)}"', refusal(flag, value))


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (("--stepz", 3), 'unknown argument "--stepz"'),
        (("--steps",), "--steps"),
        (("--max-workers", 3, "--multiple-of", 4), "--multiple-of 4 divides no number"),
        (("--min-workers", 3, "--max-workers", 2), "--min-workers 3 is more than --max-workers 2"),
        (("--replicas", 2), "--replicas 2 does not divide the world size, 1"),
        (("--address", "127.0.0.1:port"), '"127.0.0.1:port"'),
        (("--data", "missing"), '"missing" cannot be read: No such file or directory'),
        (("--data", "empty"), '"empty" is empty'),
        (("--data", "blank"), '"blank" has only blank lines'),
        (("--data", "."), '"." is a directory'),
        (("--log", "missing/log"), '"missing/log" cannot be written: No such file or directory'),
        (("--log", "."), '"." cannot be written: Is a directory'),
        (("--checkpoint-every", 5), "--checkpoint-every needs --checkpoint DIR"),
        (("--checkpoint", "data.txt"), '"data.txt" cannot be written: Not a directory'),
        (("--checkpoint", "data.txt/in"), '"data.txt/in" cannot be written: Not a directory'),
        (("--log", "data.txt"), '"data.txt" is the data file'),
        (("--log", "notes"), '"notes" holds something else: its first line is not a JSON object'),
        (("--log", "link"), '"link" is a symbolic link to a file that does not exist'),
    ],
)
def test_bad_input_is_refused_with_its_cause(refusal, tmp_path, flags, words):
    (tmp_path / "empty").touch()
    (tmp_path / "blank").write_bytes(b"\xef\xbb\xbf \r\n\t\n")
    (tmp_path / "notes").write_text("mine\n")
    (tmp_path / "link").symlink_to("missing/log")
    assert words in refusal(*flags, cwd=tmp_path)


def tar(text):
    member, buffer = tarfile.TarInfo("book.txt"), io.BytesIO()
    member.size = len(text) * 50  # So that the archive's own bytes are few.
    with tarfile.open(fileobj=buffer, mode="w") as archive:
        archive.addfile(member, io.BytesIO(text * 50))
    return buffer.getvalue()


@pytest.mark.parametrize(
    "pack",
    [
        gzip.compress,
        bz2.compress,
        lzma.compress,
        tar,
        lambda text: text.decode().encode("utf-16-le"),
        lambda text: b"%PDF-1.4\n" + text,
        lambda text: text + struct.pack(f"{len(text)}H", *text),
    ],
)
def test_data_that_is_not_text_is_refused(refusal, tmp_path, pack):
    (tmp_path / "book").write_bytes(pack(b"".join(b"line %d\n" % n**3 for n in range(1000))))
    assert '"book" is not text' in refusal("--data", "book", cwd=tmp_path)


@pytest.mark.parametrize(
    "name", ["manifest.gcd", "manifest.gcd.tmp", "shard-1-0123456789abcdef-0.gcd"]
)
def test_log_with_a_name_of_the_checkpoint_is_refused(refusal, tmp_path, name):
    error = refusal("--checkpoint", "saved/", "--log", tmp_path / "saved" / name, cwd=tmp_path)
    assert f'{name}" has a name that the checkpoint uses' in error
    assert not (tmp_path / "saved").exists()


def test_bad_rank_in_the_environment_is_refused(refusal):
    assert "RANK" in refusal(env={"RANK": "first", "WORLD_SIZE": 2})


def test_no_data_flag_is_refused(processes, bin_dir):
    assert "--data FILE is required" in the_error(processes.start(bin_dir / "gradcoord-worker"))


def test_no_address_says_how_to_get_one_and_creates_nothing(workers, tmp_path):
    error = the_error(workers.start("--checkpoint", tmp_path / "saved"))
    assert not (tmp_path / "saved").exists()
    assert "gradcoord run" in error and "GRADCOORD_ADDRESS" in error


def test_no_coordinator_at_the_address_times_out_and_names_it(workers, closed_address):
    assert closed_address in the_error(workers.start("--address", closed_address, "--timeout", 0.2))


def test_help_and_version_need_no_other_flag(processes, bin_dir):
    usage = processes.run(bin_dir / "gradcoord-worker", "--help")
    assert usage.returncode == 0
    for words in ("--data FILE", "--steps N", "(default 100)", "gradcoord run -n"):
        assert words in usage.stdout
    version = processes.run(bin_dir / "gradcoord-worker", "--version")
    assert version.returncode == 0
    assert re.fullmatch(r"gradcoord-worker \d+\.\d+\.\d+\n", version.stdout)


def test_gpu_that_is_not_there_is_refused_and_nothing_is_written(refusal, workers, tmp_path):
    saved = tmp_path / "saved"
    message = refusal("--device", "cuda", "--checkpoint", saved, env={"CUDA_VISIBLE_DEVICES": ""})
    assert re.search("cannot use a GPU: .*(no NVIDIA driver|no card|built without CUDA)", message)
    assert not saved.exists() and not workers.log.exists()


@pytest.mark.parametrize("value", ["-1", "first"])
def test_bad_local_rank_is_refused_when_it_would_choose_a_card(refusal, value):
    assert f'LOCAL_RANK is "{value}"' in refusal("--device", "cuda", env={"LOCAL_RANK": value})
