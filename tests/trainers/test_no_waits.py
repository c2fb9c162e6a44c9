"""The adapters as they run on a GPU, on two ranks with the emulated one of tests/cuda.

That extension must be loaded in the package's place, so queued_runs.py has processes of its own.
"""

import os
import pickle
from pathlib import Path

import pytest

import gradcoord

from adapter_cases import check, in_steps, reference, rows
from launcher import torchrun

HERE = Path(__file__).parent
BUILT = Path(gradcoord.__file__).parents[2] / "tests" / "cuda" / "libextension_emulated.so"
DATA = rows(84, empty=range(48, 60))
TAKEN = [each for place, each in enumerate(in_steps(84, 12)) if place not in (4, 5)]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    made = tmp_path_factory.mktemp("queued")
    folders = (
        HERE.parents[1] / ".cache" / "torchtitan",
        HERE.parent / "python",
        HERE.parent / "cuda",
    )
    path = os.pathsep.join([*map(str, folders), *filter(None, [os.environ.get("PYTHONPATH")])])
    env = {"PYTHONPATH": path, "GRADCOORD_EMULATED_EXTENSION": str(BUILT)}
    torchrun(HERE / "queued_runs.py", made, env=env, timeout=180)
    return made


@pytest.fixture(scope="module")
def runs(folder):
    ranks = [pickle.loads((folder / f"{rank}.pickle").read_bytes()) for rank in (0, 1)]
    return {name: [each[name] for each in ranks] for name in ranks[0]}


@pytest.mark.parametrize(
    ("name", "last_step"),
    [
        ("accelerate", "forward forward queue wait update"),
        ("accelerate, fused optimizer", "forward forward queue update wait"),
        ("accelerate, fused", "update forward forward wait queue update wait"),
        ("accelerate, wrapped fused optimizer", "forward forward queue wait update update"),
        ("lightning", "forward forward queue wait update"),
        ("lightning, fused optimizer", "update forward forward wait queue update wait"),
        ("lightning, replaced by fused", "update forward forward wait queue update wait"),
        ("lightning, replaced by another", "forward forward queue wait update"),
        ("lightning, fused optimizer, FSDP2", "update forward forward wait queue update wait"),
    ],
)
def test_the_host_waits_as_late_as_it_can_and_a_nan_or_no_weight_is_no_update(
    runs, name, last_step
):
    check(runs[name], reference(DATA, TAKEN, adam=True))
    for run in runs[name]:
        assert " ".join(run.more[0]).endswith(last_step)


@pytest.mark.parametrize("name", ["accelerate", "accelerate, fused optimizer"])
def test_accelerate_still_says_which_steps_were_skipped(runs, name):
    for run in runs[name]:
        assert run.more[1] == [False] * 4 + [True, True, False]


def test_a_step_with_no_weight_logs_no_loss_of_zero_which_a_monitor_would_take_for_the_best(runs):
    for run in runs["lightning"] + runs["lightning, fused optimizer"]:
        assert run.more[1] == pytest.approx([run.losses[3]] * 2)


def test_ranks_run_a_whole_window_while_the_step_before_it_is_queued(runs):
    expected = reference(DATA, TAKEN, rates=[0] * len(TAKEN))
    for run in runs["lightning, held"]:
        assert run.norms == pytest.approx(expected.norms, rel=1e-5)


@pytest.mark.parametrize(
    "name", ["accelerate, edited", "lightning, edited", "lightning, edited last"]
)
def test_no_error_of_a_queued_step_is_lost(runs, name):
    assert all(text.startswith("BalanceError") and "head.weight" in text for text in runs[name])


def test_no_checkpoint_follows_a_queued_step_that_failed(runs, folder):
    assert all(text.startswith("BalanceError") for text in runs["lightning, edited and saved"])
    saved = sorted(each.name for each in (folder / "saved").iterdir())
    assert saved == [f"step={step}.ckpt" for step in (1, 2, 3)]


def test_torchtitan_does_not_wait(runs):
    for norm, expected in runs["torchtitan"]:
        assert norm == pytest.approx(expected, rel=1e-5)
