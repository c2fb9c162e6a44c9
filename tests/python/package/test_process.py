"""The package as part of a process: signals, threads, forks, imports, exit and the command."""

import ast
import graphlib
import signal
import subprocess
import sys
from pathlib import Path

import pytest

import gradcoord

from processes import wait_for


def wait_until_waiting(processes, bin_dir, address, tag):
    status = (bin_dir / "gradcoord", "status", "--address", address)
    wait_for(lambda: tag in processes.run(*status).stdout, f"the round {tag}")


def test_ctrl_c_ends_a_round_and_the_rank_can_rejoin(serve, python, processes, bin_dir):
    address = serve().address
    rank = python(
        """
        import sys, gradcoord
        job = gradcoord.connect(sys.argv[1], job="pair", rank=1, world_size=2)
        try:
            job.barrier("never")
        except KeyboardInterrupt:
            print("interrupted")
        job.rejoin()
        print(job.all_reduce([1]))
        """,
        address,
    )
    with gradcoord.connect(address, job="pair", rank=0, world_size=2) as job:
        wait_until_waiting(processes, bin_dir, address, "never")
        rank.send_signal(signal.SIGINT)
        rank.wait_for_output("interrupted")
        job.rejoin()
        assert job.all_reduce([2]) == [3]
    assert (rank.wait(), rank.stdout) == (0, "interrupted\n[3.0]\n")


def test_ctrl_c_ends_a_connect(serve, python, processes, bin_dir):
    address = serve().address
    source = "import sys, gradcoord; gradcoord.connect(sys.argv[1], job='lonely', rank=0, "
    rank = python(source + "world_size=2, timeout=float('inf'))", address)
    wait_until_waiting(processes, bin_dir, address, "lonely")
    rank.send_signal(signal.SIGINT)
    assert rank.wait() == -signal.SIGINT
    assert rank.stderr.endswith("KeyboardInterrupt\n")


def test_slow_signal_handler_runs_inside_a_round_that_still_completes(
    serve, python, processes, bin_dir, tmp_path
):
    address = serve("--silence-timeout", "1s").address
    rank = python(
        """
        import signal, sys, time, gradcoord
        job = gradcoord.connect(sys.argv[1], job="pair", rank=1, world_size=2)

        def handle(*_):
            time.sleep(1.5)  # Longer than the coordinator waits for a heartbeat.
            print("handled")

        signal.signal(signal.SIGUSR1, handle)
        print(job.all_reduce([1], tag="later"))
        """,
        address,
    )
    with gradcoord.connect(address, job="pair", rank=0, world_size=2) as job:
        wait_until_waiting(processes, bin_dir, address, "later")
        rank.send_signal(signal.SIGUSR1)
        rank.wait_for_output("handled")
        assert job.all_reduce([2], tag="later") == [3]
    assert (rank.wait(), rank.stdout) == (0, "handled\n[3.0]\n")


def test_exit_without_close_is_a_leave_and_daemon_threads_do_not_spoil_it(serve, python):
    address = serve().address
    rank = python(
        """
        import sys, threading, numpy, gradcoord
        job = gradcoord.connect(sys.argv[1], job="pair", rank=1, world_size=2)
        started = threading.Semaphore(0)

        def forever(call):
            while True:
                started.release()
                try:
                    call()
                except gradcoord.Error:
                    pass

        for call in (lambda: job.get_key("never"), lambda: gradcoord.clip([numpy.ones(1 << 16)])):
            threading.Thread(target=forever, args=[call], daemon=True).start()
        for _ in range(20):
            started.acquire()
        """,
        address,
    )
    with gradcoord.connect(address, job="pair", rank=0, world_size=2) as job:
        assert (rank.wait(), rank.stderr) == (0, "")
        with pytest.raises(gradcoord.OrderError, match="rank 1"):
            job.barrier()


# A process group whose other rank never comes. `polled` is set once a rank waits for it.
LONELY_GROUP = """
        import sys, threading, time, gradcoord
        polled = threading.Event()

        class Lonely:
            def rank(self): return 0
            def size(self): return 2
            def get_group_store(self): return self
            def check(self, keys): polled.set()
"""


def test_ctrl_c_ends_the_wait_to_share_a_coordinator(python):
    rank = python(
        LONELY_GROUP
        + """
        threading.Thread(target=lambda: polled.wait() and print("waiting")).start()
        gradcoord.connect(process_group=Lonely(), timeout=3600)
        """
    )
    rank.wait_for_output("waiting")
    rank.send_signal(signal.SIGINT)
    assert rank.wait() == -signal.SIGINT
    assert rank.stderr.endswith("KeyboardInterrupt\n")


@pytest.mark.parametrize(
    "call",
    [
        "gradcoord.connect(process_group=Lonely())",
        "gradcoord.Accumulator({}).backward_sum(1, 1, backward)",
    ],
)
def test_daemon_thread_that_is_called_back_does_not_spoil_the_exit(python, call):
    script = python(
        LONELY_GROUP
        + f"""
        def backward(seed):
            while True:
                polled.set()
                time.sleep(0.001)

        class SlowExit:
            def __del__(self, sleep=time.sleep):
                sleep(0.5)  # The thread asks for the GIL while the interpreter shuts down.

        sys.modules["slow"] = SlowExit()
        threading.Thread(target=lambda: {call}, daemon=True).start()
        polled.wait()
        """
    )
    assert (script.wait(), script.stderr) == (0, "")


def test_forked_children_cannot_use_the_job_and_do_not_disturb_it(python):
    script = python(
        """
        import os, sys, numpy, torch, gradcoord
        job = gradcoord.connect()
        layout = job.declare([gradcoord.Shard("w", [1 << 22])])
        big = numpy.ones(1 << 22, numpy.float32)
        gradcoord.clip([big], write=False)  # Starts the passes' threads.

        class Calls(torch.utils.data.Dataset):
            def __len__(self):
                return 2

            def __getitem__(self, index):
                try:
                    (job.barrier, gradcoord.connect)[index]()
                except gradcoord.Unavailable as error:
                    return "fork" in str(error), gradcoord.clip([big], write=False).norm

        for epoch in range(2):
            loader = torch.utils.data.DataLoader(
                Calls(), batch_size=None, num_workers=2, multiprocessing_context="fork"
            )
            for item in loader:
                print(*item, layout.measure({"w": big}).norm)
        if (child := os.fork()) == 0:
            job.close()
            sys.exit()
        print(os.waitpid(child, 0)[1], job.all_reduce([1]))
        """
    )
    assert script.wait() == 0, script
    assert script.stdout == "True 2048.0 2048.0\n" * 4 + "0 [1.0]\n"


def test_passes_borrow_torchs_threads_except_where_that_would_hang_or_add_some(python):
    script = python(
        """
        import os, torch
        os.environ["GRADCOORD_THREADS"] = "2"
        torch.set_num_threads(2)
        big = torch.ones(1 << 22)  # Starts torch's threads.

        def count_new_threads():
            import gradcoord
            before = set(os.listdir("/proc/self/task"))
            norm = gradcoord.clip([big], None).norm
            print(norm, len(set(os.listdir("/proc/self/task")) - before), flush=True)

        def in_child():
            if os.fork() == 0:
                count_new_threads()
                os._exit(0)
            os.wait()

        in_child()  # Before the package is loaded.
        count_new_threads()
        in_child()
        torch.set_num_threads(8)  # More than the passes' share.
        count_new_threads()
        """
    )
    assert (script.wait(), script.stderr) == (0, "")
    assert script.stdout.splitlines() == ["2048.0 1", "2048.0 0", "2048.0 1", "2048.0 1"]


def test_child_forked_after_every_job_is_closed_can_connect(python):
    script = python(
        """
        import multiprocessing, gradcoord
        with gradcoord.connect() as job:
            job.barrier()
        work = lambda: print(gradcoord.connect().all_reduce([1]))
        child = multiprocessing.get_context("fork").Process(target=work)
        child.start()
        child.join()
        """
    )
    assert (script.wait(), script.stdout, script.stderr) == (0, "[1.0]\n", "")


# Between them, these put each library before and after each other one.
@pytest.mark.parametrize("order", ["gradcoord, grpc, torch", "torch, grpc, gradcoord"])
def test_imports_in_any_order_with_torch_and_grpcio(python, order):
    script = python(
        f"""
        import {order}
        with gradcoord.connect(token="t") as job, grpc.insecure_channel(job.address) as channel:
            call = channel.unary_unary("/gradcoord.v1.Coordinator/GetStatus")
            assert b"default" in call(b"", metadata=[("authorization", "Bearer t")])
            print(job.declare([gradcoord.Shard("w", [4])]).measure({{"w": torch.ones(4)}}).norm)
        """
    )
    assert (script.wait(), script.stdout) == (0, "2.0\n"), script


def test_import_leaves_torch_alone_until_it_is_asked_for(python):
    script = python(
        """
        import sys, gradcoord
        gradcoord.connect().barrier()
        print("torch" in sys.modules, gradcoord.torch.Stepper.__name__)
        """
    )
    assert (script.wait(), script.stdout) == (0, "False Stepper\n"), script


def test_extension_exports_only_its_entry_point_and_does_not_link_torch():
    path = gradcoord._native.__file__
    symbols = subprocess.check_output(["nm", "-D", "--defined-only", path], text=True)
    assert [line.split()[-1] for line in symbols.splitlines()] == ["PyInit__native"]
    needed = subprocess.check_output(["readelf", "-d", path], text=True)
    assert "libgrpc++" in needed and "torch" not in needed and "blas" not in needed


def test_built_stub_lists_what_the_extension_has():
    stub = ast.parse(Path(gradcoord._native.__file__).with_name("_native.pyi").read_text())
    defined = {node.name for node in stub.body if hasattr(node, "name")}
    defined |= {node.target.id for node in stub.body if isinstance(node, ast.AnnAssign)}
    assert defined == {n for n in vars(gradcoord._native) if not n.startswith("_")}


def test_modules_import_each_other_in_one_direction_even_for_typing():
    package = Path(gradcoord.__file__).parent
    imports = {}
    for file in [*package.glob("_[a-z]*.py"), *package.glob("_connect/[a-z]*.py")]:
        name = ".".join(("gradcoord", *file.relative_to(package).with_suffix("").parts))
        imports[name] = {
            imported
            for node in ast.walk(ast.parse(file.read_text()))
            if isinstance(node, ast.ImportFrom)
            for imported in (node.module, *(f"{node.module}.{each.name}" for each in node.names))
        }
    order = list(graphlib.TopologicalSorter(imports).static_order())  # It raises on a cycle.
    assert order.index("gradcoord._layout") < order.index("gradcoord._job")


def test_package_brings_the_command(python, processes, build_dir):
    command = [sys.executable, "-m", "gradcoord"]
    source = "import gradcoord; print(gradcoord.connect().all_reduce([1]))"
    run = python(source, launcher=[*command, "run", "-n", "2", "--"])
    assert (run.wait(), run.stdout.count("[2.0]")) == (0, 2), run
    version = processes.run(*command, "--version", env={"PYTHONPATH": build_dir / "python"})
    assert gradcoord.__version__ in version.stdout
