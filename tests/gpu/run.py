"""The parts of scripts/gpu-check, and their summary. It needs only the standard library."""

import argparse
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pack
import parts
from pack import ROOT
from parts import Outcome, Part

BUILD = ROOT / "build-gpu-check"
LOGS = BUILD / "logs"
EMULATED = ROOT / "build" / "tests" / "bin"
CORES_PER_PART = 2
# The limit of the parts that run together. With the others' it comes to less than ten minutes.
TOGETHER_S = 180
NEEDS_NO_PACK = ("kernels", "time-passes")
FIND_CARD = """
import sys, torch
if not torch.cuda.is_available():
    sys.exit(f"torch {torch.__version__} sees no GPU")
print(f"{torch.cuda.get_device_name(0)}, torch {torch.__version__}")
"""


def kernel_parts(options):
    source = ROOT / "tests" / "gpu"
    configure = ["cmake", "-S", source, "-B", BUILD, "--log-level=WARNING"]
    configure += ["-DCMAKE_BUILD_TYPE=Release", "-DCMAKE_CXX_FLAGS_RELEASE=-O2 -DNDEBUG"]
    configure += [f"-DGRADCOORD_WERROR={os.environ.get('GRADCOORD_WERROR', 'OFF')}"]
    build = [configure, ["cmake", "--build", BUILD, "--target", "gpu_check"]]
    # As in the presets, so that ccache serves both.
    env = {"CMAKE_GENERATOR": "Ninja"} if shutil.which("ninja") else {}
    program = EMULATED / "gpu_check_emulated" if options.rehearse else BUILD / "bin/gpu_check"
    command = [program, *(["--small"] if options.small else [])]
    return [
        Part("kernels", TOGETHER_S, [*build, [*command, "--checks"]], env),
        Part("time-passes", 25, [*build, [*command, "--times"]], env, alone=True),
    ]


def packed_parts(options, folder):
    env = {
        "GRADCOORD_BUILD_DIR": str(folder),
        "PYTHONPATH": os.pathsep.join(filter(None, [f"{folder}/python", os.getenv("PYTHONPATH")])),
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",  # The host's plugins may not suit our pytest.
        "PYTHONUNBUFFERED": "1",
        "OMP_NUM_THREADS": "1",
    }
    settings = {}
    if options.rehearse:
        env["REHEARSE_GPU_TESTS"] = "1"
        env["GRADCOORD_EMULATED_WORKER"] = str(EMULATED / "worker_emulated")
        settings["may_skip"] = "it needs a GPU"

    def tests(name, *files, seconds=TOGETHER_S, pattern="", alone=False, **more):
        report = folder / f"{name}.xml"
        command = [sys.executable, "-m", "pytest", "-vv", "--tb=short", "-k", pattern]
        command += [f"--junit-xml={report}", "-o", "junit_family=legacy"]
        command += [f"--basetemp={folder}/{name}.tmp", *(f"{ROOT}/tests/{file}" for file in files)]
        return Part(name, seconds, [command], env, alone, report=report, **more | settings)

    def ranks(name, **more):
        pattern = f"test_{name}_ and {'cpu' if options.rehearse else 'cuda'}"
        return tests(f"nccl-{name}", "python/gpu/test_gpu_ranks.py", pattern=pattern, **more)

    # The second trains on the CPU. It tells a worker that cannot start from one that has no card.
    worker = [
        "e2e/trainer/test_gpu_worker.py",
        "e2e/trainer/test_training.py::test_max_norm_none_clips_nothing",
    ]

    def timing(name, seconds):
        command = [sys.executable, ROOT / f"tests/gpu/time_{name}.py"]
        command += ["cpu" if options.rehearse else "cuda", *["--small"] * options.small]
        return Part(f"time-{name}", seconds, [command], env, alone=True)

    def timing_trainers():
        device, scripts = "cpu" if options.rehearse else "cuda", ROOT / "tests/trainers"
        adapters = [sys.executable, scripts / "time_adapters.py", device, "accelerate", "lightning"]
        hugging_face = [sys.executable, scripts / "time_huggingface.py", device]
        if options.small:
            adapters += [
                "--pairs=1",
                "--turns=1",
                "--layers=1",
                "--rows=1",
                "--length=8",
                "--words=64",
            ]
            hugging_face += ["--pairs=1", "--turns=1", "--size=tiny"]
        return Part("time-trainers", 170, [adapters, hugging_face], env, alone=True)

    return [
        tests("python", "python/gpu/test_gpu.py"),
        tests("training", "python/gpu/test_gpu_training.py"),
        tests("queued", "python/gpu/test_gpu_queued.py"),
        tests("worker", *worker),
        tests("trainers", "trainers/test_on_device.py", may_skip="could not import"),
        ranks("ddp"),
        ranks("fsdp"),
        ranks("elastic"),
        ranks("raising", seconds=55, alone=True),
        timing("clip", 60),
        timing("step", 90),
        timing_trainers(),
    ]


def find_card():
    try:
        command = [sys.executable, "-c", FIND_CARD]
        done = subprocess.run(command, capture_output=True, text=True, timeout=45, check=False)
    except subprocess.TimeoutExpired:
        return Outcome("card", False, "torch did not find a GPU within 45 s")
    lines = (done.stdout if done.returncode == 0 else done.stderr).splitlines()
    return Outcome("card", done.returncode == 0, lines[-1] if lines else "torch crashed")


def open_pack(folder):
    try:
        wheel = pack.unpack(folder)
    except Exception as error:  # A damaged pack must not hide the kernels' results.
        return Outcome("pack", False, str(error))
    return Outcome("pack", True, wheel.name)


def prepare(options, needy, folder):
    """Finds the card and opens the pack, for the parts that need both."""
    outcomes = [] if options.rehearse else [find_card()]
    if all(outcome.passed for outcome in outcomes):
        if not options.rehearse and not pack.is_current() and shutil.which("micromamba"):
            subprocess.run([ROOT / "scripts/gpu-check", "--pack"], check=False)
        outcomes.append(open_pack(folder))
    if not outcomes[-1].passed:
        for part in needy:
            part.obstacle = f"no {outcomes[-1].name}"
    elif not pack.is_current():
        # Its results are worth having, but they do not vouch for this checkout.
        outcomes[-1] = Outcome("pack", False, "it was made from other sources. Pack again")
    return outcomes


def run_all(chosen, at_once):
    stopping = threading.Event()
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda *_: stopping.set())

    def run(part):
        outcome = parts.run(part, LOGS, stopping)
        lines = outcome.output.splitlines()
        if not outcome.passed:
            lines = lines[-30:]
        elif part.report:
            lines = []
        else:
            lines = [line for line in lines if not line.startswith(("[", "-- ", "ninja: "))]
        print("\n".join([f"==> {describe(outcome)}", *lines]), flush=True)
        return outcome

    with ThreadPoolExecutor(at_once) as pool:
        outcomes = list(pool.map(run, [part for part in chosen if not part.alone]))
    return outcomes + [run(part) for part in chosen if part.alone]


def describe(outcome):
    verdict = "ok" if outcome.passed else "FAILED"
    return f"{outcome.name:13} {verdict:6} {outcome.seconds:4.0f} s  {outcome.remark}".rstrip()


def check(options, folder):
    known = kernel_parts(options) + packed_parts(options, folder)
    names = [part.name for part in known]
    if options.list:
        return print(*names, sep="\n")
    if unknown := set(options.parts) - set(names):
        return f"there is no part {min(unknown)!r}. The parts are: {' '.join(names)}"
    chosen = [part for part in known if part.name in (options.parts or names)]

    # The limits suit a host that can run them all at once. A small one takes longer.
    at_once = max(1, len(os.sched_getaffinity(0)) // CORES_PER_PART)
    for part in chosen:
        if at_once < 4:
            part.seconds *= 4
        if part.name == "time-passes" and "kernels" not in (options.parts or names):
            part.seconds += TOGETHER_S  # It has the building to do.

    start = time.monotonic()
    shutil.rmtree(LOGS, ignore_errors=True)
    LOGS.mkdir(parents=True)
    needy = [part for part in chosen if part.name not in NEEDS_NO_PACK]
    outcomes = prepare(options, needy, folder) if needy else []
    outcomes += run_all(chosen, at_once)

    kind = "A rehearsal, which says nothing of a GPU" if options.rehearse else "Summary"
    print(f"\n{kind}, after {time.monotonic() - start:.0f} s. The whole output is in {LOGS}.")
    print(*map(describe, outcomes), sep="\n")
    return 0 if all(outcome.passed for outcome in outcomes) else 1


def main():
    parser = argparse.ArgumentParser("scripts/gpu-check", add_help=False)
    for flag in ("--small", "--rehearse", "--list"):
        parser.add_argument(flag, action="store_true")
    parser.add_argument("--fingerprint", action="store_true", help=argparse.SUPPRESS)
    parser.add_argument("parts", nargs="*", metavar="PART")
    options = parser.parse_args()
    if options.fingerprint:
        return print(pack.fingerprint())
    options.small |= options.rehearse
    # Not in /tmp, which may forbid running programs.
    BUILD.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory(prefix="run-", dir=BUILD) as folder:
        return check(options, Path(folder))


if __name__ == "__main__":
    sys.exit(main())
