"""`gradcoord run`, mostly with shell scripts as its workers."""

import fcntl
import json
import os
import pty
import signal
import sys
import termios
from pathlib import Path

import pytest

from processes import freeze, is_alive, process_state, wait_for

# Long enough that a test fails if it has to wait for them.
PATIENT = ("--stop-after", "10m", "--kill-after", "10m")

# Each worker leaves a child, a child in another session, and an orphan, and prints all four ids.
FAMILY = """
sleep 300 & child=$!
setsid sleep 300 & detached=$!
orphan=$(setsid sleep 300 >/dev/null & echo $!)
echo "pids $RANK $$ $child $detached $orphan"
"""

# Prints each signal that it gets. SIGUSR2 ends it.
LISTENER = """
import os, signal
numbers = {signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT, signal.SIGUSR1}
signal.pthread_sigmask(signal.SIG_BLOCK, numbers | {signal.SIGUSR2})
os.write(1, f"pids {os.environ['RANK']} {os.getpid()}\\n".encode())
while (number := signal.sigwait(numbers | {signal.SIGUSR2})) in numbers:
    os.write(1, f"got {os.environ['RANK']} {number.name}\\n".encode())
"""


@pytest.fixture
def launch(processes, bin_dir):
    def start(workers, command, *flags, **options):
        words = ["sh", "-c", command] if isinstance(command, str) else command
        return processes.start(
            bin_dir / "gradcoord", "run", "-n", workers, *flags, "--", *words, **options
        )

    return start


@pytest.fixture
def terminal():
    """The user's end of a terminal, and the programs' end."""
    ends = pty.openpty()
    yield ends
    for end in ends:
        os.close(end)


def lines(process, prefix):
    whole = process.stdout.split("\n")[:-1]
    return sorted(line.split()[1:] for line in whole if line.startswith(prefix + " "))


def wait_for_lines(process, prefix, count):
    wait_for(lambda: len(lines(process, prefix)) >= count, lambda: f"{prefix} lines of {process}")
    return lines(process, prefix)


def printed_pids(process, workers):
    """By rank: the worker's id, then those of its descendants."""
    return [[int(pid) for pid in row[1:]] for row in wait_for_lines(process, "pids", workers)]


def survivors(pids):
    return [pid for family in pids for pid in family if is_alive(pid)]


def parent_of(pid):
    return int(Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[1])


def test_run_gives_each_worker_its_rank_and_a_live_coordinator(launch, bin_dir):
    script = """echo "env $GRADCOORD_RANK $RANK $LOCAL_RANK $GRADCOORD_WORLD_SIZE $WORLD_SIZE" \
        "$LOCAL_WORLD_SIZE $GRADCOORD_JOB $KEPT"; echo "address $GRADCOORD_ADDRESS"
        "$0" status --address "$GRADCOORD_ADDRESS" >/dev/null"""
    stale = {"RANK": 9, "GRADCOORD_WORLD_SIZE": 99, "KEPT": "kept"}
    run = launch(3, ["sh", "-c", script, bin_dir / "gradcoord"], "--job", "run1", env=stale)
    assert run.wait() == 0, run
    assert lines(run, "env") == [[str(r)] * 3 + ["3"] * 3 + ["run1", "kept"] for r in range(3)]
    (address,) = {row[0] for row in lines(run, "address")}
    assert address.startswith("127.0.0.1:")
    assert run.stderr == ""


def test_run_gives_each_worker_torchruns_variables_and_not_an_outer_launchers(launch):
    own = ("RANK", "LOCAL_RANK", "ROLE_RANK")
    shared = dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE", "ROLE_WORLD_SIZE"), "2") | {
        "GROUP_RANK": "0",
        "GROUP_WORLD_SIZE": "1",
        "ROLE_NAME": "default",
        "MASTER_ADDR": "127.0.0.1",
        "TORCHELASTIC_RUN_ID": "run1",
        "TORCHELASTIC_RESTART_COUNT": "0",
        "TORCHELASTIC_MAX_RESTARTS": "0",
        "TORCHELASTIC_USE_AGENT_STORE": "False",
        "TORCHELASTIC_ERROR_FILE": "unset",
    }
    script = "echo env " + " ".join(f"${{{name}-unset}}" for name in (*own, *shared))
    run = launch(2, ["sh", "-c", script], "--job", "run1", env=dict.fromkeys((*own, *shared), 7))
    assert run.wait() == 0, run
    assert lines(run, "env") == [[str(rank)] * 3 + list(shared.values()) for rank in range(2)]


def test_master_port_is_free_and_no_other_runs(hosts, bin_dir):
    host = hosts.add("node0")
    # All but two of the ports that it chooses from are taken.
    hog = """import resource, socket, time
resource.setrlimit(resource.RLIMIT_NOFILE, (9100, 9100))
held = [socket.create_server(("127.0.0.1", port)) for port in range(20002, 29000)]
print("ready", flush=True), time.sleep(600)"""
    host.start(sys.executable, "-c", hog).wait_for_output("ready")
    worker = """import os, socket, time
with socket.socket() as plain:
    plain.bind(("", int(os.environ["MASTER_PORT"])))
print("port", os.environ["MASTER_PORT"], flush=True), time.sleep(600)"""
    command = (bin_dir / "gradcoord", "run", "-n", 1, "--", sys.executable, "-c", worker)
    runs = (host.start(*command, env={"MASTER_PORT": 20002}) for _ in range(2))
    ports = [run.wait_for_output(r"port (\d+)\n").group(1) for run in runs]
    assert sorted(ports) == ["20000", "20001"]
    assert "cannot find a port for MASTER_PORT" in host.run(*command).stderr


@pytest.mark.parametrize(
    ("cores", "workers", "env", "expected"),
    [
        (2, 1, {}, "2,2"),
        (1, 1, {}, "1,1"),
        (2, 2, {}, "1,1"),
        (2, 3, {}, "1,1"),
        (1, 1, {"OMP_NUM_THREADS": 7}, "7,"),
        (1, 1, {"OPENBLAS_NUM_THREADS": 5}, "1,5"),
    ],
)
def test_run_shares_out_the_cores_unless_the_user_chose(launch, cores, workers, env, expected):
    mask = sorted(os.sched_getaffinity(0))[:cores]
    if len(mask) < cores:
        pytest.skip("needs two cores")
    script = 'echo "threads $OMP_NUM_THREADS,$OPENBLAS_NUM_THREADS"'
    run = launch(workers, script, env=env, prepare=lambda: os.sched_setaffinity(0, mask))
    assert run.wait() == 0
    assert lines(run, "threads") == [[expected]] * workers


@pytest.mark.parametrize("separator", [["--"], []])
def test_run_passes_the_command_on_untouched(processes, bin_dir, separator):
    words = ["-n", "5", "--help", "[1,2]", "", "a b", "status", "--", "--job=x"]
    command = [sys.executable, "-c", "import json, sys; print(json.dumps(sys.argv[1:]))", *words]
    run = processes.run(bin_dir / "gradcoord", "run", "-n", 1, *separator, *command)
    assert json.loads(run.stdout) == words


def test_run_looks_on_the_path_and_then_beside_itself(launch, tmp_path):
    beside = launch(1, ["gradcoord", "--version"], env={"PATH": tmp_path})
    assert beside.wait() == 0
    assert beside.stdout.startswith("gradcoord ")
    (tmp_path / "gradcoord").write_text("#!/bin/sh\necho from the path\n")
    (tmp_path / "gradcoord").chmod(0o755)
    first = launch(1, ["gradcoord", "--version"], env={"PATH": tmp_path})
    assert (first.wait(), first.stdout) == (0, "from the path\n")


def test_run_gives_its_input_to_rank_0_alone(launch, tmp_path):
    (tmp_path / "input").write_text("hello")
    with (tmp_path / "input").open() as source:
        run = launch(2, 'echo "read $RANK $(cat /dev/stdin)"', stdin=source)
    assert run.wait() == 0
    assert lines(run, "read") == [["0", "hello"], ["1"]]


def test_run_leaks_no_descriptor_or_signal_setting_to_a_worker(launch):
    def background_job():
        for number in (signal.SIGINT, signal.SIGCHLD):
            signal.signal(number, signal.SIG_IGN)

    masks = launch(1, ["grep", "^Sig[BI]", "/proc/self/status"], prepare=background_job)
    assert masks.wait() == 0
    # The C library keeps two signals above the 31 ordinary ones for itself.
    assert [int(mask, 16) % 2**31 for mask in masks.stdout.split()[1::2]] == [0, 0]
    listing = launch(1, "ls /proc/$$/fd")
    assert (listing.wait(), listing.stdout.split()) == (0, ["0", "1", "2"])


def test_run_names_the_first_failure_after_the_others_have_had_their_say(launch):
    script = """trap 'echo "report $RANK"; exit 1' USR1; echo "pids $RANK $$"
        [ $RANK != 2 ] || trap 'exit 7' USR2
        while :; do sleep 0.02; done"""
    run = launch(4, script, *PATIENT)
    culprit = printed_pids(run, 4)[2][0]
    os.kill(culprit, signal.SIGUSR2)
    wait_for(lambda: process_state(culprit) is None, "rank 2 to be reaped")
    run.send_signal(signal.SIGUSR1)
    assert run.wait() == 7
    assert lines(run, "report") == [["0"], ["1"], ["3"]]
    assert run.stderr == (
        f"gradcoord: rank 2 (pid {culprit}) failed first, with exit code 7; "
        "ranks 0, 1, 3 followed with exit code 1\n"
    )


def test_run_of_real_workers_lets_them_report_a_death_and_only_mentions_it(launch, bin_dir):
    script = 'echo "pids $RANK $$"; exec "$0" --data "$1" --steps 1000000'
    run = launch(3, ["sh", "-c", script, bin_dir / "gradcoord-worker", __file__], *PATIENT)
    victim = printed_pids(run, 3)[1][0]
    run.wait_for_output(r"step +1/")
    os.kill(victim, signal.SIGKILL)
    assert run.wait() == 128 + signal.SIGKILL
    *said, summary = run.stderr.splitlines()
    assert summary.startswith(f"gradcoord: rank 1 (pid {victim}) failed first, with signal 9")
    assert sum(line.startswith("gradcoord-worker: MembershipChanged") for line in said) == 2, run
    (logged,) = [line for line in said if line.startswith("coordinator: ")]
    assert "rank 1" in logged
    assert len(logged) < 180


def test_run_names_a_frozen_worker_though_others_exit_first(launch, bin_dir):
    script = 'echo "pids $RANK $$"; exec "$0" --data "$1" --steps 1000000'
    command = ["sh", "-c", script, bin_dir / "gradcoord-worker", __file__]
    run = launch(
        2, command, "--silence-timeout", "3s", "--stop-after", "1ms", "--kill-after", "1ms"
    )
    victim = printed_pids(run, 2)[1][0]
    run.wait_for_output(r"step +1/")
    freeze(victim)
    assert run.wait() == 1
    assert run.stderr.splitlines()[-1].startswith(
        "gradcoord: the coordinator's last error, MembershipChanged, named rank 1; rank 0 "
    )


def test_run_names_the_first_failure_when_it_learns_of_several_at_once(launch):
    run = launch(3, 'echo "pids $RANK $$"; exec sleep 300', *PATIENT)
    pids = [family[0] for family in printed_pids(run, 3)]
    keeper = parent_of(pids[0])
    freeze(keeper)
    try:
        for pid in reversed(pids):
            os.kill(pid, signal.SIGKILL)
            wait_for(lambda pid=pid: process_state(pid) == "Z", "a worker to die")
    finally:
        os.kill(keeper, signal.SIGCONT)
    assert run.wait() == 128 + signal.SIGKILL
    assert f"rank 2 (pid {pids[2]}) failed first, with signal 9 (SIGKILL)" in run.stderr


def test_run_after_a_failure_stops_the_rest_and_kills_those_that_refuse(launch):
    script = '[ $RANK != 2 ] || trap "" TERM' + FAMILY + "wait"
    run = launch(3, script, "--stop-after", "0", "--kill-after", "1s")
    pids = printed_pids(run, 3)
    freeze(pids[0][0])
    os.kill(pids[1][0], signal.SIGKILL)
    assert run.wait() == 128 + signal.SIGKILL
    assert run.stderr == (
        f"gradcoord: rank 1 (pid {pids[1][0]}) failed with signal 9 (SIGKILL); "
        "ranks 0, 2 were told to stop; rank 2 was slow to stop, and killed\n"
    )
    assert survivors(pids) == []


@pytest.mark.parametrize("ending", ["exit 2", "exit $((RANK + 1))"])
def test_run_sums_up_many_failures_in_one_short_line(launch, ending):
    run = launch(40, ending, *PATIENT)
    assert run.wait() != 0
    assert run.stderr.count("\n") == 1
    assert len(run.stderr) < 300


def test_run_lets_the_rest_carry_on_when_one_worker_succeeds(launch):
    script = '[ $RANK = 0 ] || { sleep 0.5; echo "done $RANK"; }'
    run = launch(2, script, "--stop-after", "0")
    assert (run.wait(), run.stdout, run.stderr) == (0, "done 1\n", "")


def test_run_that_succeeds_leaves_no_descendant(launch):
    run = launch(2, FAMILY, *PATIENT)
    assert run.wait() == 0
    assert survivors(printed_pids(run, 2)) == []


@pytest.mark.parametrize("victim", ["launcher", "launcher's group", "keeper"])
def test_run_that_is_killed_leaves_no_descendant(launch, victim):
    run = launch(2, "trap '' TERM HUP" + FAMILY + "wait", *PATIENT)
    pids = printed_pids(run, 2)
    keeper = parent_of(pids[0][0])
    target = {"launcher": run.pid, "launcher's group": -run.pid, "keeper": keeper}[victim]
    os.kill(target, signal.SIGKILL)
    assert run.wait() != 0
    wait_for(lambda: not survivors([*pids, [keeper]]), "every descendant to die")


def test_run_spares_a_child_that_it_inherited_from_the_shell(processes, bin_dir):
    script = 'sleep 300 & echo "inherited $!"; exec "$0" run -n 1 -- sh -c \'kill -9 $PPID\''
    run = processes.run("sh", "-c", script, bin_dir / "gradcoord")
    inherited = int(lines(run, "inherited")[0][0])
    assert is_alive(inherited)
    os.kill(inherited, signal.SIGKILL)


@pytest.mark.parametrize(
    ("name", "code"),
    [("SIGINT", -2), ("SIGTERM", 143), ("SIGHUP", 129), ("SIGQUIT", 131), ("SIGUSR1", 0)],
)
def test_run_passes_a_signal_to_each_worker_once(launch, name, code):
    run = launch(2, [sys.executable, "-c", LISTENER], *PATIENT)
    printed_pids(run, 2)
    os.killpg(run.pid, getattr(signal, name))
    wait_for_lines(run, "got", 2)
    run.send_signal(signal.SIGUSR2)
    assert run.wait() == code
    assert lines(run, "got") == [["0", name], ["1", name]]
    assert run.stderr == (f"gradcoord: stopped by {name}\n" if code else "")


def test_run_kills_workers_that_outstay_a_signal(launch):
    run = launch(2, "trap '' TERM" + FAMILY + "wait", "--kill-after", "100ms")
    pids = printed_pids(run, 2)
    run.send_signal(signal.SIGTERM)
    assert run.wait() == 143
    assert "ranks 0, 1 were slow to stop, and killed" in run.stderr
    assert survivors(pids) == []


def test_run_under_nohup_ignores_a_hangup(launch):
    def nohup():
        signal.signal(signal.SIGHUP, signal.SIG_IGN)

    run = launch(1, [sys.executable, "-c", LISTENER], prepare=nohup)
    printed_pids(run, 1)
    run.send_signal(signal.SIGHUP)
    run.send_signal(signal.SIGUSR2)
    assert (run.wait(), lines(run, "got")) == (0, [])


def on_terminal(terminal):
    def take_control():
        fcntl.ioctl(0, termios.TIOCSCTTY, 0)

    return {"stdin": terminal[1], "start_new_session": True, "prepare": take_control}


def test_run_on_a_terminal_lets_workers_write_to_it_and_rank_0_read(launch, terminal):
    script = """[ -t 2 ] && echo "terminal $RANK"; read -r word; echo "read $RANK $word" """
    run = launch(2, script, stderr=terminal[1], **on_terminal(terminal))
    os.write(terminal[0], b"hello\n")
    assert run.wait() == 0
    assert lines(run, "terminal") == [["0"], ["1"]]
    assert lines(run, "read") == [["0", "hello"], ["1"]]


def test_ctrl_c_reaches_each_worker_once_and_a_second_kills_them(launch, terminal):
    run = launch(2, [sys.executable, "-c", LISTENER], *PATIENT, **on_terminal(terminal))
    pids = printed_pids(run, 2)
    os.write(terminal[0], b"\x03")
    wait_for_lines(run, "got", 2)
    os.write(terminal[0], b"\x03")
    assert run.wait() == -signal.SIGINT
    assert lines(run, "got") == [["0", "SIGINT"], ["1", "SIGINT"]]
    assert survivors(pids) == []


def test_ctrl_z_suspends_every_descendant_until_the_launcher_continues(launch):
    run = launch(2, FAMILY + "wait")
    everyone = [run.pid, *(pid for family in printed_pids(run, 2) for pid in family)]
    for _ in range(2):
        os.killpg(run.pid, signal.SIGTSTP)
        wait_for(lambda: all(process_state(pid) == "T" for pid in everyone), "all to stop")
        os.killpg(run.pid, signal.SIGCONT)
        wait_for(lambda: all(process_state(pid) == "S" for pid in everyone), "all to continue")


@pytest.mark.parametrize(
    ("name", "text", "mode", "code", "cause"),
    [
        ("absent", None, 0, 127, "neither on PATH nor beside gradcoord"),
        ("./absent", None, 0, 127, "No such file"),
        ("./", None, 0, 126, "it is a directory"),
        ("local", "#!/bin/sh\n", 0o755, 127, 'write "./local"'),
        ("./plain", "#!/bin/sh\n", 0o644, 126, "Permission denied"),
        ("./bare", "true\n", 0o755, 126, "a script with a #! line"),
        ("./crlf", "#!/bin/sh\r\n", 0o755, 127, "its interpreter does not exist"),
    ],
)
def test_run_of_what_cannot_start_says_why_once(launch, tmp_path, name, text, mode, code, cause):
    if text:
        (tmp_path / name).write_bytes(text.encode())
        (tmp_path / name).chmod(mode)
    run = launch(4, [name], cwd=tmp_path, env={"PATH": "/usr/bin"})
    assert run.wait() == code
    assert run.stderr.startswith(f'gradcoord: cannot start "{name}": ')
    assert cause in run.stderr
    assert run.stderr.count("\n") == 1


@pytest.mark.parametrize(
    ("words", "message"),
    [
        *((["-n", n, "--", "true"], f'-n is "{n}"') for n in ("0", "-1", "two", "1.5", "1025")),
        (["--", "true"], "say how many workers"),
        (["-n", "2"], "say what each worker runs"),
        (["-n", "2", "--"], "say what each worker runs"),
        (["-n", "2", "--steps", "5", "--", "true"], 'unknown option "--steps"'),
        (["-n", "2", "--job", "", "--", "true"], '--job is ""'),
        (["-n", "3", "--max-ranks", "2", "--", "true"], "more than the 2 of --max-ranks"),
    ],
)
def test_run_with_a_bad_command_line_says_why_once(processes, bin_dir, words, message):
    run = processes.run(bin_dir / "gradcoord", "run", *words)
    assert run.returncode == 2
    assert message in run.stderr
    assert run.stderr.count("\n") == 1


def test_run_on_a_port_in_use_starts_no_worker(launch, serve):
    run = launch(2, "echo started", "--listen", serve().address)
    assert (run.wait(), run.stdout) == (1, "")
    assert "in use" in run.stderr


def test_run_outlives_as_many_failures_as_it_is_allowed(launch, tmp_path):
    script = (
        f'[ $RANK = 1 ] && exit 7; until [ -e "{tmp_path}/go" ]; do sleep 0.02; done; echo done'
    )
    process = launch(3, script, "--max-failures", 1, "--stop-after", 0)
    process.wait_for_output(r"worker 1 \(pid \d+\) failed with exit code 7; the rest go on")
    (tmp_path / "go").touch()
    assert (process.wait(), process.stdout) == (0, "done\ndone\n")

    script = "[ $RANK = 0 ] && exec sleep 300; exit 7"
    assert launch(3, script, "--max-failures", 1, "--stop-after", 0).wait() == 7


def test_run_keeps_another_coordinators_credentials_from_its_workers(launch):
    script = "echo $GRADCOORD_TLS_CA $GRADCOORD_TOKEN_FILE $GRADCOORD_NO_RESTART"
    process = launch(1, script, env={"GRADCOORD_TLS_CA": "ca", "GRADCOORD_TOKEN_FILE": "token"})
    assert (process.wait(), process.stdout) == (0, "1\n")
