"""What the alerts rely on in a healthy job of real torchrun agents. It needs torch."""

import re
import sys

from platform_tools import ROOT
from processes import wait_for
from watched import Watched

WORKER = """
import os, sys, time
import gradcoord

with gradcoord.connect() as job:
    while not job.all_reduce([os.path.exists(sys.argv[1])])[0]:
        time.sleep(0.05)
"""


def test_agents_are_never_idle_and_their_restart_is_told_from_a_failure(
    processes, build_dir, tmp_path
):
    cluster = Watched(processes, build_dir, gather="100ms", grace="100ms")
    (tmp_path / "worker.py").write_text(WORKER)
    command = (sys.executable, "-m", "torch.distributed.run", "--rdzv-backend=gradcoord")
    command += (f"--rdzv-endpoint={cluster.address}", "--rdzv-id=run", "--nnodes=1:2")
    command += (tmp_path / "worker.py", tmp_path / "stop")
    env = {"PYTHONPATH": build_dir / "python"}

    def rounds(name, label=""):
        pattern = rf'gradcoord_job_{name}{{training_job="(run\.round[^"]*)"{label}'
        return re.findall(pattern, cluster.get("/metrics").text)

    agents = [processes.start(*command, env=env)]
    [first] = wait_for(lambda: rounds("rounds_total"), "the first workers")
    agents.append(processes.start(*command, env=env))
    wait_for(lambda: set(rounds("rounds_total")) - {first}, "the next workers")
    wait_for(lambda: rounds("end_time_seconds") == [first], "the end of the first")

    # The agents' last round is before their workers' first, and still they are not idle.
    metrics = cluster.metrics()
    assert metrics['gradcoord_job_idle_seconds{training_job="run.nodes"}'] == 0
    assert metrics['gradcoord_job_state{training_job="run.nodes",state="running"}'] == 1
    rules = (ROOT / "deploy/helm/gradcoord/files/alerts.yaml").read_text()
    agents_name, pattern = re.search(r'"agents", "(\S+)", "training_job", "(\S+)"', rules).groups()
    run = re.fullmatch(pattern.replace("\\\\", "\\"), first).group(1)
    assert agents_name.replace("$1", run) == "run.nodes"

    (tmp_path / "stop").touch()
    assert [agent.wait() for agent in agents] == [0, 0]
    finished = 'gradcoord_job_end_time_seconds{training_job="run.nodes",outcome="finished"}'
    cluster.wait_for_metrics(lambda m: finished in m)
