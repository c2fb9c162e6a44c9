"""What a person sees while the reference worker trains."""

import contextlib
import json
import os
import re
import signal
import termios

import pytest

from processes import wait_for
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


@pytest.mark.parametrize(
    ("late", "speakers"), [([1], [0]), ([0], [1]), ([0, 1], [2]), ([1, 2], [0])], ids=str
)
def test_stall_warning_comes_from_the_lowest_waiting_rank(
    workers, serve, processes, bin_dir, late, speakers
):
    address = serve("--stall-warning", "1s", "--silence-timeout", "1m").address
    ranks = {rank: workers.start_rank(address, rank, 3, "--steps", 1) for rank in late}
    status = (bin_dir / "gradcoord", "status", "--address", address, "--json")
    for process in ranks.values():
        joined = re.compile(rf'"pid": ?"?{process.pid}\b')
        wait_for(lambda joined=joined: joined.search(processes.run(*status).stdout), "a join")
        process.send_signal(signal.SIGSTOP)
    ranks |= {r: workers.start_rank(address, r, 3, "--steps", 1) for r in range(3) if r not in late}
    ranks[speakers[0]].wait_for_output(f"gradcoord-worker: warning: .* waited .* rank {late[0]} ")
    for rank in late:
        ranks[rank].send_signal(signal.SIGCONT)
    assert [process.wait() for process in ranks.values()] == [0, 0, 0]
    assert [rank for rank, process in ranks.items() if '"settings"' in process.stderr] == speakers


def test_log_on_standard_output_in_a_file_loses_no_line(workers, serve):
    worker = workers.start("--address", serve().address, "--steps", 3, "--log", "/dev/stdout")
    assert worker.wait() == 0, worker
    headline, *lines, summary = worker.stdout.splitlines()
    assert headline.startswith("training ") and summary.startswith("trained 3 steps")
    assert [line[:8] for line in lines[::2]] == ["step 1/3", "step 2/3", "step 3/3"]
    assert [json.loads(line)["step"] for line in lines[1::2]] == [1, 2, 3]


def test_closed_pipe_does_not_stop_the_training(workers, serve):
    read_end, write_end = os.pipe()
    os.close(read_end)
    with open(write_end, "wb") as pipe:
        worker = workers.start("--address", serve().address, "--steps", 3, stdout=pipe)
    assert worker.wait() == 0, worker
    assert len(read_log(workers.log)) == 3
