"""Measures gradcoord beside its peers. scripts/bench builds what this runs."""

import argparse
import datetime
import importlib
import json
import os
import platform
import signal
import sys
import time
from pathlib import Path

from .programs import Failed, Setup

NAMES = ["rounds", "scale", "cores", "soak", "python", "training", "kernels", "sweep"]


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="scripts/bench", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(NAMES))
    parser.add_argument("--build", type=Path, required=True)
    parser.add_argument("--json", type=Path, required=True)
    parser.set_defaults(effort="full")
    parser.add_argument("--quick", dest="effort", action="store_const", const="quick")
    parser.add_argument(
        "--smoke", dest="effort", action="store_const", const="smoke", help="only check answers"
    )
    arguments = parser.parse_intermixed_args()
    for name in arguments.names:
        if name not in NAMES:
            parser.error(f'there is no benchmark "{name}"; choose from {", ".join(NAMES)}')
    return arguments


def describe_machine() -> dict[str, object]:
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    models = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    return {
        "processor": next(models, platform.machine()),
        "cores": len(os.sched_getaffinity(0)),
        "system": platform.platform(),
        "load_average": round(os.getloadavg()[0], 2),
    }


def main() -> int:
    arguments = parse_arguments()
    # So that the programs that it started are killed on the way out.
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda received, _: sys.exit(128 + received))
    # A user's address or token must not lead a benchmark to a real coordinator.
    for variable in [name for name in os.environ if name.startswith("GRADCOORD_")]:
        del os.environ[variable]
    setup = Setup(arguments.build.resolve(), arguments.effort)
    machine = describe_machine()
    print(", ".join(f"{key.replace('_', ' ')} {value}" for key, value in machine.items()))
    print("Each figure is a median, with its quartiles.", flush=True)

    results: dict[str, object] = {}
    report = {
        "started": datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds"),
        "effort": setup.effort,
        "machine": machine,
        "benchmarks": results,
    }
    failed = False
    for name in dict.fromkeys(arguments.names or NAMES):
        start, cases, failure = time.monotonic(), [], None
        try:
            # Late, because only some of them need torch.
            for case in importlib.import_module(f".{name}", __package__).run(setup):
                print(f"\n{case}", flush=True)
                cases.append(case.to_json())
        except (Failed, OSError, ImportError) as error:
            failed, failure = True, str(error)
            print(f"\n{name} FAILED: {failure}", file=sys.stderr)
        results[name] = {"seconds": time.monotonic() - start, "failure": failure, "cases": cases}
        arguments.json.write_text(json.dumps(report, indent=1) + "\n")
    print(f"\nThe figures are in {arguments.json}")
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
