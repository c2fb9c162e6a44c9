"""torchtitan's Trainer on two ranks, against one float64 process on the whole batch.

torch must find torchtitan's libraries when it first imports FSDP, so the ranks are new processes.
They run titan_runs.py, and each launch has several cases.
"""

import json
import os
from pathlib import Path

import pytest

from launcher import torchrun

HERE = Path(__file__).parent
TRAINED = ["fsdp2", "pipeline", "reused gradients", "a spike and limits by group"]
SHORT = [*TRAINED, "nan", "copies that differ", "refusals"]
WIDE = ["hsdp", "tensor", "experts", "fused"]


def launch(folder, names, ranks=2):
    folders = HERE.parents[1] / ".cache" / "torchtitan", HERE.parent / "python"
    path = os.pathsep.join([*map(str, folders), *filter(None, [os.environ.get("PYTHONPATH")])])
    torchrun(HERE / "titan_runs.py", folder, *names, ranks=ranks, env={"PYTHONPATH": path})
    return [json.loads((folder / f"{rank}.json").read_text()) for rank in range(ranks)]


@pytest.fixture(scope="module")
def short(tmp_path_factory):
    return launch(tmp_path_factory.mktemp("short"), SHORT)


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    return launch(tmp_path_factory.mktemp("wide"), WIDE)


def check(by_rank, name):
    for run in (each[name] for each in by_rank):
        assert min(run["expected norms"]) > 1  # The limit.
        assert run["norms"] == pytest.approx(run["expected norms"], rel=1e-5)
        assert run["norms"] == by_rank[0][name]["norms"]
        assert run["error of the updates"] < 1e-5


@pytest.mark.parametrize("name", TRAINED)
def test_uneven_batches_train_as_one_batch(short, name):
    check(short, name)


@pytest.mark.wide
@pytest.mark.parametrize("name", WIDE)
def test_other_meshes(wide, name):
    check(wide, name)


@pytest.mark.wide
def test_stages_that_are_sharded(tmp_path):
    check(launch(tmp_path, ["sharded pipeline"], ranks=4), "sharded pipeline")


@pytest.mark.wide
def test_a_checkpoint_has_the_spikes_and_torchtitans_own_are_still_read(tmp_path):
    assert all(each["resumed"] == [True, False] for each in launch(tmp_path, ["resumed"]))


def test_a_nan_on_one_rank_stops_all_before_the_update(short):
    for run in (each["nan"] for each in short):
        assert "not finite" in run["failure"] and not run["has updated"]


def test_copies_that_differ_stop_all_before_the_update(short):
    for run in (each["copies that differ"] for each in short):
        assert run["failure"].startswith("ReplicaError") and not run["has updated"]
        assert "stage0.0" in run["failure"]


def test_what_is_not_supported_is_refused_by_name(short):
    for words, text in short[0]["refusals"].items():
        assert text.startswith("ArgumentError") and words in text
