"""One of two ranks of a step on an installed package. scripts/check-install runs it."""

import math
import re
import subprocess
import sys
from pathlib import Path

import numpy as np

import gradcoord

# What every manylinux system has.
SYSTEM = {"libc", "libm", "libdl", "libpthread", "librt", "libgcc_s", "libstdc++", "libz"}


def check_self_contained(program):
    listing = subprocess.run(["ldd", program], capture_output=True, text=True, check=True).stdout
    found = dict(re.findall(r"(\S+) => (\S+)", listing))
    assert any(name.startswith("libgrpc") for name in found), listing
    for name, path in found.items():
        assert name.partition(".")[0] in SYSTEM or "/gradcoord.libs/" in path, listing


def numpy_step():
    with gradcoord.connect() as job:
        assert job.world_size == 2
        layout = job.declare([gradcoord.Shard("w", [2], shard_rank=job.rank, shard_world=2)])
        gradient = np.array([[12.0, 16.0][job.rank]], np.float32)
        loss_sum, weight = [(4.0, 1.0), (6.0, 3.0)][job.rank]
        result = layout.finish_step({"w": gradient}, loss_sum, weight, epsilon=0)
    assert (result.loss, result.norm) == (2.5, 5.0)
    assert math.isclose(gradient[0], [0.6, 0.8][job.rank], rel_tol=1e-6)
    return result


def torch_step():
    import grpc
    import torch

    grpc.insecure_channel("127.0.0.1:1").close()
    torch.distributed.init_process_group("gloo")
    rank = torch.distributed.get_rank()
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 1, bias=False))
    stepper = gradcoord.torch.Stepper(model, max_norm=1.0)
    for batch in stepper.window([torch.tensor([[12.0, 0.0], [0.0, 16.0]][rank])]):
        stepper.backward(model(batch).sum(), [1.0, 3.0][rank])
    result = stepper.finish()
    assert (result.weight, result.norm) == (4.0, 5.0)
    torch.distributed.destroy_process_group()
    return result


def main():
    assert Path(gradcoord.__file__).is_relative_to(sys.prefix), gradcoord.__file__
    result = torch_step() if "--torch" in sys.argv else numpy_step()
    if "--self-contained" in sys.argv:
        check_self_contained(gradcoord._native.__file__)
        check_self_contained(Path(gradcoord.__file__).with_name("bin") / "gradcoord")
    print(f"norm {result.norm}, weight {result.weight}")


if __name__ == "__main__":
    main()
