"""The installed package, moved to another folder, serves a project outside the checkout."""

import re
import shutil
import subprocess
from pathlib import Path

import pytest

HERE = Path(__file__).resolve().parent
ROOT = HERE.parents[1]
# What the outside project must share with the build to find the same compiler and libraries.
SHARED = ["CMAKE_CXX_COMPILER", "CMAKE_MAKE_PROGRAM", "CMAKE_PREFIX_PATH", "CUDAToolkit_BIN_DIR"]


def nvcc_of(cache):
    nvcc = cache.get("CUDAToolkit_NVCC_EXECUTABLE", "")
    return nvcc if Path(nvcc).is_file() else None


@pytest.fixture(scope="module")
def cache(build_dir):
    return dict(re.findall(r"^(\w+):\w+=(.*)$", (build_dir / "CMakeCache.txt").read_text(), re.M))


@pytest.fixture(scope="module")
def cmake(cache):
    def run(*arguments, succeeds=True):
        command = [cache["CMAKE_COMMAND"], *arguments]
        done = subprocess.run(command, capture_output=True, text=True, check=False)
        assert (done.returncode == 0) == succeeds, done.stdout + done.stderr
        return " ".join(done.stderr.split())

    return run


@pytest.fixture(scope="module")
def prefix(cmake, build_dir, tmp_path_factory):
    folder = tmp_path_factory.mktemp("installed")
    # Naming the only component spares the manifest of a real installation from this build.
    cmake("--install", build_dir, "--prefix", folder / "first", "--component", "Unspecified")
    yield (folder / "first").rename(folder / "moved here")
    shutil.rmtree(folder)


@pytest.fixture(scope="module")
def project(prefix, tmp_path_factory):
    folder = tmp_path_factory.mktemp("outside")
    shutil.copytree(HERE / "outside", folder, dirs_exist_ok=True)
    shutil.copy(ROOT / "examples" / "step.cc", folder)
    # The service's stub is left out: it brings in all of gRPC's headers, and nothing includes it.
    headers = [h for h in prefix.glob("include/**/*.h") if not h.name.endswith(".grpc.pb.h")]
    lines = [f'#include "{header.relative_to(prefix / "include")}"\n' for header in headers]
    (folder / "headers.cc").write_text("".join(sorted(lines, reverse=True)))
    yield folder
    shutil.rmtree(folder)


@pytest.fixture(scope="module")
def configure(cmake, cache, prefix, project):
    def run(version="", component="", succeeds=True):
        options = {name: cache[name] for name in SHARED if name in cache}
        options |= {"gradcoord_ROOT": prefix, "VERSION": version, "COMPONENT": component}
        if nvcc := nvcc_of(cache):
            options["CMAKE_CUDA_COMPILER"] = nvcc
            options["CMAKE_CUDA_HOST_COMPILER"] = cache["CMAKE_CXX_COMPILER"]
        words = [f"-D{name}={value}" for name, value in options.items()]
        folders = ["-S", project, "-B", project / "build"]
        return cmake("-G", cache["CMAKE_GENERATOR"], *folders, *words, succeeds=succeeds)

    return run


@pytest.fixture(scope="module")
def built(cmake, cache, configure, project):
    configure(cache["CMAKE_PROJECT_VERSION"], "cross_entropy")
    cmake("--build", project / "build", "-j", "1")
    return project / "build"


def test_step_runs_under_the_installed_command(processes, prefix, built):
    run = processes.run(prefix / "bin" / "gradcoord", "run", "-n", 3, "--", built / "step")
    assert run.returncode == 0, run
    assert sorted(run.stdout.splitlines()) == [
        f"rank {rank}: loss 2.5, norm 5, bias gradient 0.8" for rank in range(3)
    ]


def test_program_hosts_its_own_coordinator(processes, built, tmp_path):
    run = processes.run(built / "host", tmp_path / "state")
    assert (run.returncode, run.stdout) == (0, "loss 0.693147\n"), run


def test_lone_program_needs_no_address(processes, built):
    run = processes.run(built / "alone")
    assert (run.returncode, run.stdout) == (0, "OK\n"), run


def test_cu_file_includes_the_headers_and_clips(processes, cache, built):
    if not nvcc_of(cache):
        pytest.skip("the build found no nvcc")
    run = processes.run(built / "cuda" / "clip")
    assert run.returncode == 0, run
    assert re.fullmatch("norm 5 on the (C|G)PU\n", run.stdout), run


def test_installed_reference_worker_trains(processes, prefix, tmp_path):
    log = tmp_path / "log"
    worker = ["gradcoord-worker", "--data", ROOT / "README.md", "--steps", 1, "--log", log]
    run = processes.run(prefix / "bin" / "gradcoord", "run", "-n", 1, "--", *worker)
    assert run.returncode == 0 and len(log.read_text().splitlines()) == 1, run


def test_every_header_of_the_worker_library_was_compiled(project, built):
    names = [header.name for header in ROOT.glob("worker/**/include/gradcoord/worker/*.h")]
    included = re.findall(r"gradcoord/worker/(.*)\"", (project / "headers.cc").read_text())
    assert "job.h" in names and sorted(included) == sorted(names)


def test_package_names_no_folder_that_it_came_from(prefix, build_dir):
    files = list(prefix.rglob("*.cmake"))
    assert files
    for file in files:
        for folder in (ROOT, build_dir, prefix.parent):
            assert f"{folder}/" not in file.read_text(), file


def test_another_minor_version_is_refused(configure):
    assert 'compatible with requested version "0.0"' in configure(version="0.0", succeeds=False)


def test_missing_component_is_named(configure):
    assert "has no gradcoord::trainer" in configure(component="trainer", succeeds=False)
