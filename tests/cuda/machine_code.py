"""Reads the PTX and the machine code of every kernel in built files. See scripts/check-kernels.

The emulation runs the kernels' source, so only this can see what ptxas makes of it. The PTX counts
too, because the driver compiles it for later cards with a ptxas that we have never seen.
"""

import os
import re
import shutil
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
PASS = re.compile(r"(Read|Terms|Scale|Add|Project)Pass")  # These must lose no bits, and be fast.
WRITING_PASS = re.compile(r"(Scale|Add)Pass")
# How ptxas divides integers. It is the only conversion between floats and integers in a pass.
DIVISION = re.compile(r"I2F(\.[US](32|64))?\.RP|F2I\.FTZ\.U32\.TRUNC\.NTZ|F2I\.U64\.TRUNC")


def find_tools():
    """Folders that hold cuobjdump and the nvdisasm that it runs, or None."""
    installed = ROOT.glob(".cache/venv/lib/python*/site-packages/nvidia/cu*/bin")
    path = os.pathsep.join([os.environ.get("PATH", ""), *map(str, installed)])
    return path if all(shutil.which(n, path=path) for n in ("cuobjdump", "nvdisasm")) else None


def dump(option, file):
    environment = os.environ | {"PATH": find_tools()}
    command = ["cuobjdump", option, file]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    if done.returncode != 0 and "does not contain device code" not in done.stderr:
        remedy = "Put the cuobjdump and nvdisasm of the toolkit that built it on PATH"
        sys.exit(f"cannot read {file}: {done.stderr.strip()}. {remedy}")
    return done.stdout


def sections(text, heading):
    """Yields the heading's group, and the text up to the next heading."""
    _, *parts = re.split(heading, text)
    return zip(parts[::2], parts[1::2], strict=True)


def machine_faults(name, code):
    operations = re.findall(r"/\*[0-9a-f]{4,}\*/\s+(?:@\S+\s+)?([A-Z][\w.]*)", code)

    def having(pattern):
        found = {each for each in operations if re.match(pattern, each)}
        return sorted(each for each in found if not DIVISION.fullmatch(each))

    if "EXIT" not in operations:
        yield "has no instructions that this check can read"
    # No kernel has a use for a narrow integer's value, and a pass has none for any integer's.
    wanted = "" if PASS.search(name) else r".*\.([US](8|16)|B?F16)"
    for operation in having(f"(F2I|I2F|I2I){wanted}"):
        yield f"converts a value where it should move bits: {operation}"
    if not PASS.search(name):
        return
    for operation in having(r".*\.FTZ"):
        yield f"flushes subnormals: {operation}"
    for operation in having(r"(LDL|STL)\b"):
        yield f"does not fit in its registers: {operation}"
    if not having(r"LDG?\..*128"):
        yield "has no 16-byte load"
    if WRITING_PASS.search(name):
        for operation in having(r"[FD]FMA"):
            yield f"contracts a product and a sum: {operation}"
        if not having(r"STG?\..*128"):
            yield "has no 16-byte store"


def ptx_faults(name, code):
    if not PASS.search(name):
        return
    # The assembler may fuse any of these three that names no rounding, unless it is atomic.
    if found := re.search(r"\.ftz|(?<![.\w])(add|sub|mul)\.f(32|64)", code):
        yield f"may flush subnormals or contract: {found[0]}"
    masked = set(re.findall(r"\band\.b32\s+(%\w+),\s*%\w+,\s*255;", code))
    stored = set(re.findall(r"\bst[.\w]*\.[bsu]8\s+\[[^]]*\],\s*(%\w+);", code))
    if stored - masked:
        yield "leaves ptxas to cut a register down to a byte. Store it with StoreBytes"


def inspect(file):
    """Returns the kernels' names for each architecture, and a line for each fault."""
    kernels, faults = {}, []
    for option, prefix, heading, find in (
        ("-sass", "sm_", r"Function : (\w+)", machine_faults),
        ("-ptx", "compute_", r"\.entry (\w+)", ptx_faults),
    ):
        for number, text in sections(dump(option, file), r"\narch = sm_(\w+)"):
            for name, code in sections(text, heading):
                kernels.setdefault(prefix + number, []).append(name)
                faults += [f"{prefix}{number}: {name} {fault}" for fault in find(name, code)]
    return kernels, faults


def binaries(file, folder):
    if file.suffix != ".whl":
        return [file]
    with zipfile.ZipFile(file) as wheel:
        return [wheel.extract(n, folder) for n in wheel.namelist() if wheel.read(n)[1:4] == b"ELF"]


def check(file):
    counts, faults = [], []
    with tempfile.TemporaryDirectory() as folder:
        for kernels, found in map(inspect, binaries(file, folder)):
            counts += [f"{len(names)} for {target}" for target, names in sorted(kernels.items())]
            faults += found
    if not any("sm_" in count for count in counts):
        faults.append("it holds no machine code for a GPU")
    for fault in faults:
        print(f"{file}: {fault}")
    print(f"{file}: {len(faults)} faults. Kernels: {', '.join(counts) or 'none'}")
    return not faults


def main(arguments):
    if arguments == ["--has-tools"]:
        return 0 if find_tools() else 1
    if not find_tools():
        return "cuobjdump or nvdisasm is missing; scripts/check-kernels installs them"
    if missing := [name for name in arguments if not Path(name).is_file()]:
        return f"there is no file {missing[0]}"
    passed = [check(Path(name)) for name in arguments]
    return 0 if all(passed) else 1


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
