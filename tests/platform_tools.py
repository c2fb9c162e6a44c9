"""Finds the outside programs of the tests labelled `platform`."""

import os
import shutil
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[1]


def find_tool(name):
    """Its path. Without it the test is skipped, or fails under GRADCOORD_REQUIRE_TOOLS=1."""
    path = shutil.which(name, path=f"{ROOT}/.cache/tools/bin{os.pathsep}{os.environ['PATH']}")
    if not path:
        missing = pytest.fail if os.environ.get("GRADCOORD_REQUIRE_TOOLS") == "1" else pytest.skip
        missing(f"{name} is missing; scripts/platform-tools installs it")
    return path
