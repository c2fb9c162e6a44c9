"""The folder that `scripts/gpu-check --pack` fills, and how to run from it without installing."""

import hashlib
import os
import shlex
import sys
import tarfile
import zipfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
FOLDER = ROOT / "dist" / "gpu-check"
# What the wheels and the worker are made from. The tests run from the checkout.
SOURCES = "cli client cmake core credentials kernels proto python server trainer worker"


def fingerprint():
    digest = hashlib.sha256()
    files = sorted(file for name in SOURCES.split() for file in (ROOT / name).rglob("*"))
    for file in (ROOT / "CMakeLists.txt", ROOT / "pyproject.toml", *files):
        if file.is_file() and "__pycache__" not in file.parts:
            digest.update(file.read_bytes())
    return digest.hexdigest()


def exists():
    return (FOLDER / "sources").is_file()


def is_current():
    return exists() and (FOLDER / "sources").read_text().strip() == fingerprint()


def suits_this_python(wheel):
    python, abi = wheel.name.split("-")[-3:-1]
    minor = int(python.removeprefix("cp3"))
    return minor == sys.version_info.minor or (abi == "abi3" and minor < sys.version_info.minor)


def unzip(wheel, folder):
    with zipfile.ZipFile(wheel) as archive:
        for member in archive.infolist():
            file = Path(archive.extract(member, folder))
            if member.external_attr >> 16 & 0o100:
                file.chmod(0o755)


def unpack(folder):
    """Lays the pack out as the tests expect a build, and returns the wheel that it took."""
    if not exists():
        raise OSError(
            f"there is no {FOLDER.relative_to(ROOT)}. Run `scripts/gpu-check --pack` on a machine "
            "with a network and micromamba, and copy that folder here"
        )
    wheel = next(filter(suits_this_python, sorted(FOLDER.glob("gradcoord-*.whl"))), None)
    if wheel is None:
        raise OSError(f"{FOLDER} has no wheel for Python 3.{sys.version_info.minor}. Pack one")
    compiled = filter(suits_this_python, FOLDER.glob("greenlet-*.whl"))
    for each in (wheel, *compiled, *FOLDER.glob("*-none-any.whl")):
        unzip(each, folder / "python")
    with tarfile.open(FOLDER / "worker.tar.xz") as archive:
        archive.extraction_filter = getattr(tarfile, "data_filter", None)  # From Python 3.11.4.
        archive.extractall(folder)

    (folder / "bin").mkdir()
    (folder / "bin" / "gradcoord").symlink_to(folder / "python" / "gradcoord" / "bin" / "gradcoord")
    # The worker also looks for cuBLAS, which torch brings to a host that has no toolkit.
    cublas = (
        each.parent for path in sys.path for each in Path(path).glob("nvidia/*/lib/libcublas.*")
    )
    libraries = shlex.quote(os.pathsep.join(map(str, [folder / "worker", *cublas])))
    launcher = folder / "bin" / "gradcoord-worker"
    launcher.write_text(
        "#!/bin/sh\n"
        f'export LD_LIBRARY_PATH={libraries}"${{LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}}"\n'
        f'exec {shlex.quote(str(folder / "worker" / "gradcoord-worker"))} "$@"\n'
    )
    launcher.chmod(0o755)
    return wheel
