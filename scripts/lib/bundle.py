"""Gives a wheel private copies of its libraries. scripts/wheel runs it.

auditwheel would leave out libstdc++, though the oldest systems have one that is too old for ours.
A second copy beside the system's is safe only if neither can bind to the other, and torch puts the
system's where every later library looks first. So each copy gets a new file name, and so does every
symbol that it defines. That also keeps our gRPC, Protobuf and OpenSSL apart from anyone else's.
"""

import argparse
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

from auditwheel.wheeltools import InWheel  # type: ignore[import-untyped]

GLIBC = re.compile(r"(.*/)?(ld-linux.*|lib(c|m|anl|dl|pthread|rt|resolv|util))\.so\.\d+")
LIBGCC = "libgcc_s.so.1"


def run(*command: str | Path, **environment: str) -> str:
    return subprocess.check_output(command, text=True, env=os.environ | environment)


def find_libraries(programs: list[Path], prefix: Path | None) -> dict[str, Path]:
    """Returns the file of each library that the programs need, apart from glibc's."""
    listing = run("ldd", *programs, LD_LIBRARY_PATH=f"{prefix}/lib" if prefix else "")
    found = re.findall(r"^\s*(\S+) => (.+?)(?: \(0x\w+\))?$", listing, re.MULTILINE)
    libraries = {name: Path(path) for name, path in found if not GLIBC.fullmatch(name)}
    for name, path in libraries.items():
        if not path.is_relative_to(prefix or "/"):
            sys.exit(f"the wheel needs {name}, which is not under {prefix or '/'}: {path}")
    return libraries


def symbols(file: Path) -> list[tuple[str, str, str]]:
    """Returns the name, the version and nm's letter for the kind of each dynamic symbol."""
    listing = run("nm", "--dynamic", "--with-symbol-versions", "--format=posix", file)
    return re.findall(r"^([^@ ]+)@*(\S*) (\w)", listing, re.MULTILINE)


def private_symbols(libraries: list[Path], users: list[Path]) -> dict[Path, set[str]]:
    """Returns the symbols of each file that belong to one of the libraries."""
    tables = {file: symbols(file) for file in libraries + users}
    own = {name for file in libraries for name, _, kind in tables[file] if kind not in "AUvw"}
    # libstdc++ has old copies of a few of libm's functions, which their callers take from libm.
    own -= {name for table in tables.values() for name, at, _ in table if at.startswith("GLIBC_")}
    return {file: own & {name for name, _, _ in table} for file, table in tables.items()}


def overwrite(file: Path, old: bytes, new: bytes) -> None:
    assert len(old) == len(new)
    file.write_bytes(file.read_bytes().replace(old, new))


def relink(file: Path, folder: Path, copies: dict[str, Path], names: set[str]) -> None:
    options = ["--force-rpath", "--set-rpath", f"$ORIGIN/{os.path.relpath(folder, file.parent)}"]
    for name in run("patchelf", "--print-needed", file).split():
        if name in copies:
            options += ["--replace-needed", name, copies[name].name]
    if file.parent == folder:
        options += ["--set-soname", file.name]
    run("patchelf", *options, file)
    with tempfile.NamedTemporaryFile("w") as renames:
        renames.writelines(f"{name} gradcoord.{name}\n" for name in names)
        renames.flush()
        run("patchelf", "--rename-dynamic-symbols", renames.name, file)


def adopt(libraries: dict[str, Path], users: list[Path], folder: Path, *versions: bytes) -> None:
    """Copies libraries into the folder, and ties them and their users to the copies."""
    copies = {name: folder / name.replace(".so", "-gradcoord.so", 1) for name in libraries}
    for name, path in libraries.items():
        run("strip", "-o", copies[name], path)
    for file, names in private_symbols([*copies.values()], users).items():
        # auditwheel takes these versions for demands on the system, whichever file provides them.
        # The loader only compares them between files.
        for version in versions:
            overwrite(file, b"\0" + version, b"\0" + version.lower())
        relink(file, folder, copies, names)


def needs_only_new_arithmetic(file: Path) -> bool:
    """Whether it takes float16's conversions or the like from libgcc_s, and not its unwinder."""
    taken = [(name, version) for name, version, _ in symbols(file) if version.startswith("GCC_")]
    is_new = any(re.match(r"GCC_\d\d", version) for _, version in taken)
    return is_new and not any(name.startswith("_Unwind_") for name, _ in taken)


def bundle(tree: Path, prefix: Path | None) -> None:
    programs = [*tree.glob("gradcoord/*.so"), *tree.glob("gradcoord/bin/*")]
    run("strip", *programs)
    libraries = find_libraries(programs, prefix)
    folder = tree / "gradcoord.libs"
    folder.mkdir()
    # A process must have one unwinder, so that stays the system's.
    libgcc = {LIBGCC: libraries.pop(LIBGCC)}
    adopt(libraries, programs, folder, b"GLIBCXX_", b"CXXABI_", b"ZLIB_")
    if users := [*filter(needs_only_new_arithmetic, folder.iterdir())]:
        adopt(libgcc, users, folder, b"GCC_")
    if prefix:
        # OpenSSL would load settings from there, and on a user's system anyone may own that path.
        for file in folder.iterdir():
            overwrite(file, bytes(prefix), b"/dev/null".ljust(len(bytes(prefix)), b"/"))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("wheel", type=Path, help="the wheel, which is rewritten")
    parser.add_argument("--prefix", type=Path, help="the conda environment that has the libraries")
    args = parser.parse_args()
    with InWheel(args.wheel, args.wheel) as tree:
        bundle(tree, args.prefix)


if __name__ == "__main__":
    main()
