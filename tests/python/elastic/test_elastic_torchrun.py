"""torchrun's own agents, as real processes, with gradcoord as their rendezvous."""

import contextlib
import os
import re
import signal
import textwrap
import tomllib
from importlib.metadata import entry_points
from pathlib import Path

import pytest

from elastic_support import spring
from processes import is_alive, wait_for

# It imports torch only when asked, since that takes seconds.
WORKER = """
    import json, os, pathlib, sys, time
    import gradcoord

    folder = pathlib.Path(sys.argv[1])
    agent = os.getppid()
    (folder / f"pid-{os.getpid()}").touch()
    with gradcoord.connect() as job:  # With no setting but those that the agent made.
        while os.getppid() == agent:
            if (folder / "fail").exists():
                (folder / "fail").unlink()
                os._exit(3)
            ranks, stop = job.all_reduce([job.rank, (folder.parent / "stop").exists()])
            line = {"epoch": job.name, "world_size": job.world_size, "ranks": ranks}
            line["restarts"] = int(os.environ["TORCHELASTIC_RESTART_COUNT"])
            with (folder / "steps").open("a") as log:
                log.write(json.dumps(line) + "\\n")
            if stop:
                break
            time.sleep(0.05)
    if (folder.parent / "torch").exists():
        import torch
        torch.distributed.init_process_group("gloo")
        torch.distributed.all_reduce(total := torch.ones(1))
        torch.distributed.destroy_process_group()
        print("torch counted", int(total))
    while (folder / "linger").exists():
        time.sleep(0.05)
"""


def _agent(folder, script, flags):
    from torch.distributed.run import main

    from gradcoord.torch._elastic.agent_store import AgentStore

    os.environ.pop("GLOO_SOCKET_IFNAME", None)  # The agent must find one itself.
    stock = AgentStore.set
    AgentStore.set = lambda *arguments: spring(folder, "numbering") or stock(*arguments)
    main(["--rdzv-backend=gradcoord", *flags, str(script), str(folder)])


@pytest.fixture
def agent(pool, tmp_path):
    script = tmp_path / "worker.py"
    script.write_text(textwrap.dedent(WORKER))
    yield lambda *flags, traps=(): pool.add(_agent, script, flags, traps=traps)
    for node in pool.workers:
        if node.process.is_alive():
            node.process.terminate()  # Unlike a kill, this lets it end its workers.
            node.process.join(10)


def kill_node(node):
    workers = [int(path.name[4:]) for path in node.folder.glob("pid-*")]
    children = [pid for pid in workers if is_alive(pid) and _parent(pid) == node.process.pid]
    for pid in (node.process.pid, *children):
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, signal.SIGKILL)


def _parent(pid):
    with open(f"/proc/{pid}/stat") as stat:
        return int(stat.read().rpartition(")")[2].split()[1])


def test_nodes_come_and_go(pool, agent, serve, tmp_path):
    flags = ("--gather", "200ms", "--state-dir", tmp_path / "state")
    server = serve(*flags)
    common = (f"--rdzv-endpoint={server.address}", "--rdzv-id=run1", "--max-restarts=3")
    common += ("--nnodes=1:2",)
    a = agent(*common)
    rounds = [pool.trains_with(a)]
    assert agent(*common, traps=[("numbering", "SIGKILL")]).wait() == -signal.SIGKILL
    wait_for(lambda: a.steps[-1]["epoch"] != rounds[-1], lambda: repr(a))
    b = agent(*common)
    rounds.append(pool.trains_with(a, b))
    assert a.steps[-1]["restarts"] == 0 and a.steps[-1]["ranks"] == 1

    server.send_signal(signal.SIGKILL)
    server.wait()
    serve(*flags, listen=server.address)
    assert pool.trains_with(a, b) == rounds[-1]

    c = agent(*common)
    c.wait_for_output("the rest are spares")
    kill_node(a)  # Node 0, whose worker hosts torch's store.
    rounds.append(pool.trains_with(b, c))

    (c.folder / "fail").touch()
    wait_for(lambda: b.steps[-1]["epoch"] != rounds[-1], lambda: repr(pool.workers))
    rounds.append(pool.trains_with(b, c))
    assert len(set(rounds)) == 4 and all(name.startswith("run1.round-") for name in rounds)

    spare = agent(*common)
    spare.wait_for_output("the rest are spares")
    (tmp_path / "torch").touch()
    pool.stop()
    for node in (b, c):
        assert node.wait() == 0 and "torch counted 2" in node.output, node
    assert (spare.wait(), spare.steps) == (0, []), spare
    assert "Traceback" not in spare.output


def test_newcomer_does_not_restart_a_job_that_a_node_has_finished(pool, agent, serve):
    address = serve("--gather", "200ms").address
    common = (f"--rdzv-endpoint={address}", "--rdzv-id=run1", "--nnodes=2:3")
    a, b = agent(*common), agent(*common)
    name = pool.trains_with(a, b)
    (b.folder / "linger").touch()
    pool.stop()
    a.wait_for_output("this node has finished")
    late = agent(*common)
    b.wait_for_output("are not admitted")
    (b.folder / "linger").unlink()
    assert [node.wait() for node in (a, b, late)] == [0, 0, 0], pool.workers
    assert {line["epoch"] for node in (a, b, late) for line in node.steps} == {name}


def test_spare_replaces_a_node_that_has_no_restarts_left(pool, agent, serve):
    server = serve()
    common = (
        f"--rdzv-endpoint={server.address}",
        "--rdzv-id=run1",
        "--nnodes=1",
        "--max-restarts=1",
    )
    a = agent(*common)
    first = pool.trains_with(a)
    server.send_signal(signal.SIGKILL)  # It has no store, so there is a new round.
    server.wait()
    serve(listen=server.address)
    wait_for(lambda: a.steps[-1]["epoch"] != first, lambda: repr(a))
    spare = agent(*common)
    spare.wait_for_output("the rest are spares")
    wait_for(lambda: (a.folder / "fail").touch() or not a.process.is_alive(), lambda: repr(a))
    assert a.wait() == 1
    pool.trains_with(spare)
    pool.stop()
    assert spare.wait() == 0


def _shell(folder, flags, *command):
    from torch.distributed.run import main

    main(["--rdzv-backend=gradcoord", *flags, "--no-python", "sh", "-c", *map(str, command)])


def test_node_that_fails_after_its_peer_has_finished_fails_and_the_id_can_be_used_again(
    pool, serve, tmp_path
):
    flags = (f"--rdzv-endpoint={serve('--gather', '10ms').address}", "--rdzv-id=run1")
    flags += ("--nnodes=1:3", "--rdzv-conf=multiple_of=2", "--max-restarts=3")
    go = tmp_path / "go"
    good = pool.add(_shell, flags, "true")
    bad = pool.add(_shell, flags, 'until [ -e "$0" ]; do sleep 0.05; done; exit 3', go)
    good.wait_for_output("this node has finished")
    spare = pool.add(_shell, flags, "echo the spare ran")
    spare.wait_for_output("the rest are spares")
    go.touch()
    assert [node.wait() for node in (good, bad, spare)] == [0, 1, 0], pool.workers
    assert "after another node of job 'run1' had finished" in bad.output
    assert "the spare ran" not in spare.output
    for node in [pool.add(_shell, flags, "echo size $WORLD_SIZE") for _ in range(2)]:
        assert node.wait() == 0 and "size 2" in node.output, node


def test_nodes_with_no_id_meet_only_those_that_run_the_same_script(pool, serve):
    flags = (f"--rdzv-endpoint={serve().address}", "--nnodes=2")
    scripts = [f"echo {word} in $GRADCOORD_JOB." for word in "abab"]
    nodes = [
        pool.add(_shell, (*flags, f"--max-restarts={i}"), script)
        for i, script in enumerate(scripts)
    ]
    assert [node.wait() for node in nodes] == [0] * 4, nodes
    a, b, also_a, also_b = (re.search(r"[ab] in (\S+)\n", node.output)[1] for node in nodes)
    assert a == also_a != b == also_b


def test_missing_address_and_missing_nodes_are_explained(agent, serve):
    lost = agent("--nnodes=1:2")
    lone = agent("--nnodes=2", f"--rdzv-endpoint={serve().address}", "--rdzv-conf=join_timeout=2")
    assert lost.wait() == 1 and "--rdzv-endpoint=HOST:PORT" in lost.output, lost
    assert lone.wait() == 1 and "waits for 1 more worker" in lone.output, lone
    assert "RendezvousTimeoutError" in lone.output


def test_wheel_has_the_entry_point_of_the_build_tree():
    project = tomllib.loads((Path(__file__).parents[3] / "pyproject.toml").read_text())["project"]
    found = entry_points(group="torchrun.handlers")["gradcoord"]
    assert project["entry-points"]["torchrun.handlers"] == {"gradcoord": found.value}
