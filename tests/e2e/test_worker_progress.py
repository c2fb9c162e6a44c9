"""What a person sees while the reference worker trains."""

import contextlib
import os
import re
import termios

from training import read_log, workers_fixture  # noqa: F401

ERASE = "\r\x1b[K"


def output_on_a_terminal(workers, address, term):
    """What three steps write to a terminal of 40 columns. It all fits in the terminal's buffer."""
    screen, terminal = os.openpty()
    with open(screen, "rb", buffering=0) as reader:
        with open(terminal, "wb") as writer:
            termios.tcsetwinsize(writer, (24, 40))
            flags = ("--address", address, "--steps", 3)
            worker = workers.start(*flags, stdout=writer, env={"TERM": term})
        assert worker.wait() == 0, worker
        output = b""
        with contextlib.suppress(OSError):  # A terminal's end of file is an error.
            while chunk := reader.read(4096):
                output += chunk
    return output.decode()


def test_pipe_gets_plain_lines_from_rank_0_and_a_summary(workers):
    run = workers.launch(2, "--steps", 20)
    assert run.wait() == 0, run
    assert "\r" not in run.stdout and "\x1b" not in run.stdout
    headline, *steps, summary = run.stdout.splitlines()
    assert re.fullmatch(r"training \d+ parameters on 300 documents .* with 2 workers", headline)

    log = read_log(workers.log)
    shown = [re.match(r"step +(\d+)/20  loss (\S+)", line).groups() for line in steps]
    assert shown == [(str(n), f"{log[n - 1]['loss']:.4f}") for n in (1, *range(2, 21, 2))]
    assert summary.startswith("trained 20 steps in ")
    tokens = sum(record["weight"] for record in log)
    assert f"loss {log[0]['loss']:.4f} -> {log[-1]['loss']:.4f}, {tokens} tokens" in summary


def test_terminal_gets_one_line_that_is_redrawn_and_never_wraps(workers, serve):
    output = output_on_a_terminal(workers, serve().address, "xterm")
    _, headline, *live, summary = output.split(ERASE)
    assert headline.startswith("training ") and headline.endswith("\n")
    assert live[0].startswith("step 1/3") and live[-1].startswith("step 3/3")
    assert all(len(line) < 40 and "\n" not in line for line in live)
    assert summary.startswith("trained 3 steps") and summary.endswith("\n")


def test_dumb_terminal_gets_plain_lines(workers, serve):
    output = output_on_a_terminal(workers, serve().address, "dumb")
    assert "\x1b" not in output and len(output.splitlines()) == 5


def test_closed_pipe_does_not_stop_the_training(workers, serve):
    read_end, write_end = os.pipe()
    os.close(read_end)
    with open(write_end, "wb") as pipe:
        worker = workers.start("--address", serve().address, "--steps", 3, stdout=pipe)
    assert worker.wait() == 0, worker
    assert len(read_log(workers.log)) == 3
