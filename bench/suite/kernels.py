"""gradcoord-bench-kernels, with the machine's fastest instruction set."""

import json

from .figures import Case, Cases, Figure, Spread
from .programs import Setup, Sizes, output_of

# Patterns over pass/instruction set/type/input.
QUICK = (
    "^(read/{set}/.*/(normal|small)|(read|write)/{set}/float32/|checksum/{set}/(float32|bfloat16))"
)
FILTERS = Sizes(full="/{set}/", quick=QUICK, smoke="/{set}/.*/small")
LIMITS = {
    "read float32, normal": 1.15,
    "checksum float32, normal": 1.25,
    "checksum bfloat16, normal": 1.25,
}


def run(setup: Setup) -> Cases:
    program = setup.program("gradcoord-bench-kernels")
    fastest = output_of([program, "--benchmark_list_tests"]).split("/")[1]
    chosen = setup.pick(FILTERS).format(set=fastest)
    output = output_of([program, f"--benchmark_filter={chosen}", "--benchmark_format=json"])
    case = Case(f"The CPU passes with {fastest}: our time / a plain pass's")
    for row in json.loads(output)["benchmarks"]:
        work, _, dtype, values, *_ = row["name"].split("/")
        name = f"{work} {dtype}, {values.replace('_', ' ')}"
        spread = Spread(row["ratio"], row["ratio_q1"], row["ratio_q3"])
        case.figures.append(Figure(name, "x", spread, LIMITS.get(name)))
    yield case
