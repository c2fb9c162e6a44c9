"""--device cuda trains as the CPU does. Skipped without a card.

CTest runs it a second time, with GRADCOORD_EMULATED_WORKER naming the worker that was built on the
CUDA emulation, and then it takes fewer and smaller steps.
"""

import os
import re
import signal

import pytest

from training import (
    assert_same_training,
    column,
    read_log,
    steps_repeated,
    the_error,
    workers_fixture,  # noqa: F401
)

EMULATED = os.environ.get("GRADCOORD_EMULATED_WORKER")
STEPS, BATCH = (4, 6) if EMULATED else (60, 32)
# The limit is low enough to clip.
RUN = ("--steps", STEPS, "--batch", BATCH, "--max-norm", 0.25)
CUDA = ("--device", "cuda")
NO_CARD = "no NVIDIA driver|no card|built without CUDA"


@pytest.fixture(autouse=True)
def card(workers, processes):
    """Any refusal but for the lack of a card, such as a missing cuBLAS, fails the test."""
    if EMULATED:
        workers.command = (EMULATED, *workers.command[1:])
        return
    processes.env |= {name: value for name, value in os.environ.items() if name.startswith("CUDA_")}
    refusal = the_error(workers.start(*CUDA))
    if re.search(NO_CARD, refusal):
        pytest.skip(refusal)
    assert "no coordinator address" in refusal


def assert_as_on_the_cpu(records, workers):
    reference = workers.train(1, *RUN)
    assert_same_training(records, reference)
    assert column(records, "grad_norm") == pytest.approx(column(reference, "grad_norm"), rel=1e-4)
    assert any(column(records, "clipped"))


@pytest.mark.parametrize(
    ("world_size", "flags"),
    [(1, ()), (2, ("--microbatches", 3)), (4, ("--replicas", 2))],
)
def test_gpu_gives_the_cpus_losses_and_norms(workers, world_size, flags):
    run = workers.launch(world_size, *RUN, *CUDA, *flags)
    assert run.wait() == 0, run
    assert "rank 0 computes on cuda:0" in run.stdout
    assert_as_on_the_cpu(read_log(workers.log), workers)


def test_checkpoint_resumes_on_either_device(workers, tmp_path):
    saved = (*RUN, "--checkpoint", tmp_path / "saved")
    records = workers.train(2, *saved, *CUDA, "--steps", STEPS // 4)
    records += workers.train(1, *saved, "--steps", STEPS // 2)
    records += workers.train(1, *saved, *CUDA)
    assert_as_on_the_cpu(records, workers)


def test_resumed_gpu_run_has_the_bits_of_an_unbroken_one(workers, tmp_path):
    saved = (*RUN, *CUDA, "--checkpoint", tmp_path / "saved")
    records = workers.train(1, *saved, "--steps", STEPS // 2) + workers.train(1, *saved)
    assert records == workers.train(1, *RUN, *CUDA)


def test_elastic_gpu_worker_hands_its_state_to_newcomers(workers, serve):
    flags = (*RUN, *CUDA, "--steps", 10**9, "--address", serve().address, "--max-workers", 2)
    first = workers.start(*flags)
    workers.wait_for_world(1)
    second = workers.start(*flags)
    workers.wait_for_world(2)
    first.send_signal(signal.SIGTERM)
    workers.wait_for_world(1)
    second.send_signal(signal.SIGTERM)
    assert (first.wait(), second.wait()) == (0, 143)
    assert steps_repeated(workers.assert_unbroken(*RUN)) == 0


def test_ranks_may_mix_devices_and_local_rank_may_exceed_the_cards(workers, serve):
    address = serve().address
    ranks = [
        workers.start_rank(address, 0, 2, *RUN, *CUDA, env={"LOCAL_RANK": 1001}),
        workers.start_rank(address, 1, 2, *RUN),
    ]
    assert [rank.wait() for rank in ranks] == [0, 0], ranks
    assert f"rank 0 computes on cuda:{1 if EMULATED else ''}" in ranks[0].stdout
    assert_as_on_the_cpu(read_log(workers.log), workers)
