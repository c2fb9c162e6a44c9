"""Ranks under Slurm and MPICH, with the variables that each sets."""

import pytest

from training import the_error, workers_fixture  # noqa: F401

SALLOC = {"SLURM_JOB_ID": 7, "SLURM_NTASKS": 4}
SBATCH = SALLOC | {"SLURM_PROCID": 0, "SLURM_LOCALID": 0}
SRUN = SBATCH | {"SLURM_STEP_ID": 0, "SLURM_STEP_NUM_TASKS": 4}
MPICH = {"PMI_RANK": 5, "PMI_SIZE": 8}


@pytest.mark.parametrize(
    ("env", "said"),
    [
        (SALLOC, "rank 0 of 1"),
        (SBATCH, "rank 0 of 1"),
        (SRUN | {"SLURM_STEP_ID": 4294967290}, "rank 0 of 1"),  # salloc's shell, as a step.
        (SRUN, "rank 0 of 4"),
        (SRUN | {"SLURM_PROCID": 3}, "rank 3 of 4"),
        (SRUN | {"SLURM_STEP_NUM_TASKS": 2}, "rank 0 of 2"),  # srun --preserve-env -n 2
        (SRUN | {"SLURM_PROCID": 2, "PMI_RANK": 2}, "rank 2 of 4"),
        ({"SLURM_PROCID": 0, "SLURM_NTASKS": 2}, "rank 0 of 2"),  # By hand, with no Slurm.
        (MPICH, "rank 5 of 8"),
        (SBATCH | MPICH, "rank 5 of 8"),
        (SRUN | MPICH, "rank 5 of 8"),  # Its launcher starts a helper on each node with srun.
        (SBATCH | {"RANK": 1, "WORLD_SIZE": 2}, "rank 1 of 2"),
        (SRUN | MPICH | {"RANK": 1, "WORLD_SIZE": 2}, "rank 1 of 2"),
        (SBATCH | {"JOB_COMPLETION_INDEX": 1, "GRADCOORD_WORLD_SIZE": 2}, "rank 1 of 2"),
        ({"PMI_RANK": 1}, "PMI_RANK is set but PMI_SIZE is not"),
        (MPICH | {"PMI_RANK": 8}, "PMI_RANK and PMI_SIZE)"),
    ],
)
def test_rank_and_size(processes, helper_bin_dir, env, said):
    worker = processes.run(helper_bin_dir / "access_worker", "place", env=env)
    assert said in worker.stdout + worker.stderr
    assert worker.returncode == (0 if said.startswith("rank") else 1)


@pytest.mark.parametrize(
    ("env", "source"),
    [
        (SRUN | MPICH | {"MPI_LOCALRANKID": "x"}, "MPI_LOCALRANKID"),
        (MPICH | {"PMI_LOCAL_RANK": "x"}, "PMI_LOCAL_RANK"),
        (SRUN | MPICH, "SLURM_LOCALID"),
        (SBATCH | MPICH, None),  # The batch script's own would put every rank on one card.
    ],
)
def test_local_rank(workers, env, source):
    """A malformed value shows which variable was read."""
    error = the_error(workers.start("--device", "cuda", env=env | {"SLURM_LOCALID": "x"}))
    assert f'{source} is "x"' in error if source else '"x"' not in error
