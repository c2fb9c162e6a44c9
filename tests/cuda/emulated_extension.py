"""Importing this loads the extension that was linked to the emulation, in the package's own place.

CTest names it in GRADCOORD_EMULATED_EXTENSION.
"""

import importlib.util
import os
import sys

import pytest

EXTENSION = os.environ.get("GRADCOORD_EMULATED_EXTENSION")
if not EXTENSION:
    pytest.skip("run it with `scripts/test -R python.emulated`", allow_module_level=True)


def load(name):
    spec = importlib.util.spec_from_file_location(name, EXTENSION)
    sys.modules[name] = module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


emulation = load("emulation")
load("gradcoord._native")  # Before the package would find its own.
gradcoord = importlib.import_module("gradcoord")
