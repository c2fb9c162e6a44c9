"""The adapters' queued steps on the emulated GPU of tests/cuda, whose stream is held meanwhile.

That extension must be loaded in the package's place, so queued_runs.py is a process of its own.
"""

import json
import os
from pathlib import Path

import pytest

import gradcoord

from launcher import torchrun

HERE = Path(__file__).parent
BUILT = Path(gradcoord.__file__).parents[2] / "tests" / "cuda" / "libextension_emulated.so"


@pytest.mark.wide
def test_no_adapter_makes_the_host_wait_for_a_queued_step(tmp_path):
    folders = (
        HERE.parents[1] / ".cache" / "torchtitan",
        HERE.parent / "python",
        HERE.parent / "cuda",
    )
    path = os.pathsep.join([*map(str, folders), *filter(None, [os.environ.get("PYTHONPATH")])])
    env = {"PYTHONPATH": path, "GRADCOORD_EMULATED_EXTENSION": str(BUILT)}
    torchrun(HERE / "queued_runs.py", tmp_path, ranks=1, env=env, timeout=120)
    found = json.loads((tmp_path / "norms.json").read_text())
    assert found.keys() == {"accelerate", "lightning", "torchtitan"}
    for norm, expected in found.values():
        assert norm == pytest.approx(expected, rel=1e-5)
