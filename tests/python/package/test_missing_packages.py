"""A build that lacks libraries or tools says which packages to install, all at once."""

import re
import shutil
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[3]
ROWS = [
    [cell.strip() for cell in line.split("|")]
    for line in (ROOT / "cmake" / "packages.txt").read_text().splitlines()
    if not line.startswith("#")
]


@pytest.fixture
def advice(processes, tmp_path):
    """Configures, and returns the packages that the one error names, for apt and for conda."""

    def configure(*options, **env):
        folders = ("-S", ROOT, "-B", tmp_path / "build", "-G", "Ninja")
        done = processes.run(shutil.which("cmake"), *folders, *options, env=env)
        assert done.returncode == 1 and done.stderr.count("CMake Error") == 1, done
        commands = ("apt-get install", "conda install -c conda-forge")
        return [re.search(f"{command} (.*)", done.stderr)[1].split() for command in commands]

    return configure


def packages(rows):
    return [[name for row in rows for name in row[column].split()] for column in (2, 3)]


def test_only_what_is_missing_is_named(advice):
    hidden = (f"-DCMAKE_DISABLE_FIND_PACKAGE_{name}=ON" for name in ("hwy", "nlohmann_json"))
    assert advice(*hidden) == [["libhwy-dev", "nlohmann-json3-dev"], ["libhwy", "nlohmann_json"]]


def test_system_with_no_libraries_is_told_of_each(advice, tmp_path):
    hidden = [f"-DCMAKE_FIND_ROOT_PATH_MODE_{k}=ONLY" for k in ("INCLUDE", "LIBRARY", "PACKAGE")]
    options = (f"-DCMAKE_FIND_ROOT_PATH={tmp_path}", f"-DGRADCOORD_PYTHON={sys.executable}")
    found = advice(*hidden, *options, f"-DPKG_CONFIG_EXECUTABLE={tmp_path}/absent")
    assert found == packages([row for row in ROWS if row[0] != "C++ compiler"])


def test_system_with_no_compiler_is_told_of_all_that_the_build_uses(advice, tmp_path):
    options = (f"-DCMAKE_MAKE_PROGRAM={shutil.which('ninja')}", "-DGRADCOORD_BENCHMARKS=OFF")
    found = advice(*options, "-DCMAKE_FIND_USE_CMAKE_SYSTEM_PATH=OFF", PATH=tmp_path)
    assert found == packages([row for row in ROWS if row[1] not in ("BENCHMARKS", "PYTHON")])
