"""One of two ranks of a step on an installed package. See scripts/lib/installed.sh."""

import importlib
import math
import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np

# Each of these brings its own C++ libraries. One rank loads them before ours, and one after.
if "--torch" in sys.argv and os.environ["RANK"] == "0":
    for module in ("torch", "grpc", "google.protobuf.descriptor_pb2"):
        importlib.import_module(module)

import gradcoord

PACKAGE = Path(gradcoord.__file__).parent
# What every manylinux system has, less the C++ runtime, which is too old on some.
SYSTEM = re.compile(
    r"/(ld-linux.*|lib(c|m|anl|dl|pthread|rt|resolv|gcc_s)\.so\.\d|(lib)?python[^/]*)$"
)


def check_self_contained(*command):
    """No symbol passes between the package and another library, though one is loaded first."""
    env = os.environ | {"LD_DEBUG": "bindings", "LD_BIND_NOW": "1", "LD_PRELOAD": "libstdc++.so.6"}
    log = subprocess.run(command, env=env, capture_output=True, text=True, check=True).stderr
    # glibc's symbols are left out. A program holds some of its variables, such as stderr.
    bindings = re.findall(r"file (.+) \[0\] to (.+) \[0\]: \w+ symbol `(.+)'(?! \[GLIBC_)", log)
    assert any("libgrpc" in provider for _, provider, _ in bindings), log[-2000:]
    for *files, symbol in bindings:
        # The prefix also matches gradcoord.libs.
        others = [file for file in files if not file.startswith(str(PACKAGE))]
        assert len(others) != 1 or SYSTEM.search(others[0]), (files, symbol)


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
    from google.protobuf import descriptor_pb2

    message = descriptor_pb2.FileDescriptorProto(name="a")
    assert message.FromString(message.SerializeToString()).name == "a"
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
    assert PACKAGE.is_relative_to(sys.prefix), PACKAGE
    result = torch_step() if "--torch" in sys.argv else numpy_step()
    if "--self-contained" in sys.argv:
        check_self_contained(sys.executable, "-c", "import gradcoord")
        check_self_contained(PACKAGE / "bin" / "gradcoord", "--version")
    print(f"norm {result.norm}, weight {result.weight}")


if __name__ == "__main__":
    main()
