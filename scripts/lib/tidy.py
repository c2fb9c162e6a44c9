"""Runs clang-tidy on the given files, skipping those that have passed with the same inputs.

A pass is remembered by a hash of the source, every file that it includes, its flags, the
configuration and the tool. Paths are hashed relative to the checkout, so clones share the cache.
"""

import argparse
import contextlib
import functools
import hashlib
import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
KEPT_DAYS = 30


@dataclass
class Unit:
    """One source file, as the build compiles it."""

    source: Path
    directory: str
    arguments: list[str]
    inputs: list[Path] = field(default_factory=list)


def sources_in(file: str) -> list[str]:
    """Takes a file of a unity build apart, so that each source must stand on its own includes."""
    if Path(file).parent.name != "Unity":
        return [file]
    return re.findall(r'^#include "(.*)"$', Path(file).read_text(), re.MULTILINE)


def read_units(build: Path) -> dict[Path, Unit]:
    units: dict[Path, Unit] = {}
    for entry in json.loads((build / "compile_commands.json").read_text()):
        # Warnings are the compiler's job, and Clang does not know all of GCC's.
        words = [word for word in shlex.split(entry["command"]) if not re.match("-W(?!p,)", word)]
        # Without the name of the object, a pass counts with or without a unity build.
        output = words.index("-o")
        del words[output : output + 2]
        for name in sources_in(entry["file"]):
            source = Path(name).resolve()
            arguments = [name if word == entry["file"] else word for word in words]
            units.setdefault(source, Unit(source, entry["directory"], [*arguments, "-w"]))
    return units


def write_database(units: list[Unit], folder: Path) -> Path:
    database = folder / "compile_commands.json"
    entries = [
        {"file": str(unit.source), "directory": unit.directory, "arguments": unit.arguments}
        for unit in units
    ]
    database.write_text(json.dumps(entries))
    return database


@functools.cache
def real_path(name: str) -> Path:
    return Path(name).resolve()


def find_inputs(tidy: Path, database: Path, units: dict[Path, Unit], jobs: int) -> None:
    """Asks the same Clang what each unit includes. One that does not preprocess gets no inputs."""
    scanner = tidy.with_name("clang-scan-deps")
    command = [str(scanner), f"-compilation-database={database}", "-j", str(jobs)]
    rules = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=False).stdout
    for rule in rules.replace("\\\n", " ").splitlines():
        names = re.findall(r"(?:\\.|[^\s\\])+", rule.partition(": ")[2])
        paths = [real_path(re.sub(r"[\\$]([ #$])", r"\1", name)) for name in names]
        if paths and paths[0] in units:
            units[paths[0]].inputs = paths


@functools.cache
def digest(path: Path) -> str:
    return hashlib.sha256(path.read_bytes()).hexdigest()


@functools.cache
def configs(folder: Path) -> tuple[Path, ...]:
    own = (folder / ".clang-tidy",) if (folder / ".clang-tidy").exists() else ()
    return own if folder in (ROOT, folder.parent) else own + configs(folder.parent)


def portable(text: str) -> str:
    return text.replace(str(ROOT), "<root>")


def cache_key(unit: Unit, tool: str) -> str:
    files = {Path(__file__).resolve(), *unit.inputs}
    files.update(*(configs(path.parent) for path in unit.inputs if path.is_relative_to(ROOT)))
    contents = sorted(f"{portable(str(path))} {digest(path)}" for path in files)
    lines = [tool, *map(portable, unit.arguments), *contents]
    return hashlib.sha256("\n".join(lines).encode()).hexdigest()


def open_cache() -> Path:
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "gradcoord" / "tidy"
    cache.mkdir(parents=True, exist_ok=True)
    for entry in cache.iterdir():
        with contextlib.suppress(FileNotFoundError):
            if entry.stat().st_mtime < time.time() - KEPT_DAYS * 24 * 3600:
                entry.unlink()
    return cache


def check(tidy: Path, folder: Path, unit: Unit, stamp: Path) -> bool:
    start = time.monotonic()
    command = [str(tidy), "--quiet", "-p", str(folder), str(unit.source)]
    result = subprocess.run(command, capture_output=True, text=True, errors="replace", check=False)
    # With a configuration that it cannot read, clang-tidy runs its defaults and succeeds.
    passed = result.returncode == 0 and "Error parsing" not in result.stderr
    verdict = "ok" if passed else f"FAILED\n{result.stdout}{result.stderr}"
    seconds = time.monotonic() - start
    print(f"{seconds:5.1f} s  {unit.source.relative_to(ROOT)}: {verdict}", flush=True)
    if passed and unit.inputs and is_unedited(unit):
        stamp.touch()
    return passed


def is_unedited(unit: Unit) -> bool:
    """Whether what passed is what was hashed."""
    own = [path for path in unit.inputs if path.is_relative_to(ROOT)]
    return all(path.exists() and digest.__wrapped__(path) == digest(path) for path in own)


def report_unchecked(files: list[Path], units: list[Unit]) -> bool:
    """Names each file that no unit reaches, and says whether there is any."""
    reached = {path for unit in units for path in (unit.source, *unit.inputs)}
    unchecked = [path for path in files if path not in reached]
    for path in unchecked:
        why = "no source includes it" if path.suffix == ".h" else "not in compile_commands.json"
        print(f"{path.relative_to(ROOT)} cannot be checked: {why}")
    return bool(unchecked)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="+", type=Path, help="sources, and headers they must reach")
    parser.add_argument("--build", type=Path, default=ROOT / "build")
    parser.add_argument("--jobs", type=int, default=2)
    options = parser.parse_args()

    found = shutil.which("clang-tidy-22") or shutil.which("clang-tidy-14")
    if found is None:
        parser.error("neither clang-tidy-22 nor clang-tidy-14 is on PATH")
    tidy = Path(found).resolve()
    files = [path.resolve() for path in options.files]
    known = read_units(options.build)
    units = [known[path] for path in files if path in known]
    cache = open_cache()

    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        find_inputs(tidy, write_database(units, folder), known, options.jobs)
        unchecked = report_unchecked(files, units)
        stamps = {unit.source: cache / cache_key(unit, digest(tidy)) for unit in units}
        stale = []
        for unit in units:
            if stamps[unit.source].exists():
                stamps[unit.source].touch()
            else:
                stale.append(unit)
        # The largest go first, so that no core is left waiting on one at the end.
        stale.sort(key=lambda unit: len(unit.inputs), reverse=True)
        with ThreadPoolExecutor(options.jobs) as pool:
            passed = list(pool.map(lambda u: check(tidy, folder, u, stamps[u.source]), stale))

    print(f"{len(stale)} checked, {passed.count(False)} failed, {len(units) - len(stale)} cached")
    return 1 if unchecked or not all(passed) else 0


if __name__ == "__main__":
    sys.exit(main())
