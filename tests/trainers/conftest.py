"""Tests of the adapters for other trainers. scripts/check-trainers installs what they need.

They can import the helpers of tests/python, such as `ranks`, and have its fixtures.
"""

import importlib.util
import os
import sys
from pathlib import Path

import pytest

_HERE = Path(__file__).parent
_SHARED = _HERE.parent / "python"

# Before any of these libraries is imported, and inherited by every rank.
os.environ.update(
    HF_HUB_OFFLINE="1",
    HF_DATASETS_OFFLINE="1",
    HF_HUB_DISABLE_TELEMETRY="1",
    WANDB_MODE="disabled",
)

sys.path += [str(_SHARED), str(_SHARED / "huggingface"), str(_SHARED / "gpu")]
pytest.register_assert_rewrite("adapter_cases")

_spec = importlib.util.spec_from_file_location("python_conftest", _SHARED / "conftest.py")
_shared = importlib.util.module_from_spec(_spec)
_spec.loader.exec_module(_shared)
globals().update({name: value for name, value in vars(_shared).items() if name[0] != "_"})
