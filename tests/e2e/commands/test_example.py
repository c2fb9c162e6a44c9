import pytest


@pytest.mark.parametrize("workers", [1, 2, 4])
def test_the_step_example_gives_one_answer_at_any_world_size(processes, bin_dir, workers):
    run = processes.run(bin_dir / "gradcoord", "run", "-n", workers, "--", "gradcoord-example-step")
    assert run.returncode == 0, run
    assert sorted(run.stdout.splitlines()) == [
        f"rank {rank}: loss 2.5, norm 5, bias gradient 0.8" for rank in range(workers)
    ]
