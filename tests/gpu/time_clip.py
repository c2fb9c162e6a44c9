"""Usage: time_clip.py DEVICE [--small]

Times gradcoord's clip_grad_norm_ beside torch's, in turns, from the call until the device is done.
Then the same with a division by the weight, and the time for which a clip keeps the host.
"""

import functools
import math
import statistics
import sys
import tempfile
import time

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Shard

import gradcoord
import gradcoord.torch

WARM_UP, RUNS = 3, 21


def gpt2(width=768):
    linear = [(width, 3 * width), (width, width), (width, 4 * width), (4 * width, width)]
    layer = [n for inputs, outputs in linear for n in (inputs * outputs, outputs)] + [width] * 4
    return [50257 * width, 1024 * width, width, width, *layer * 12]


def llama_shard(layers, width, hidden, ranks):
    attention = [width * rows for rows in (width, 1024, 1024, width)]
    layer = [*attention, *[width * hidden] * 3, width, width]
    return [size // ranks for size in (128256 * width, 128256 * width, width, *layer * layers)]


MODELS = {
    "GPT-2": gpt2(),
    "8B/8": llama_shard(32, 4096, 14336, 8),
    "70B/512": llama_shard(80, 8192, 28672, 512),
    "2000-small": [256] * 2000,
}


def milliseconds(device, work, *arguments, on_host=False):
    torch.get_device_module(device).synchronize()
    start = time.perf_counter()
    work(*arguments)
    if not on_host:
        torch.get_device_module(device).synchronize()
    return 1000 * (time.perf_counter() - start)


def medians(device, calls, **how):
    turns = [[milliseconds(device, call, **how) for call in calls] for _ in range(WARM_UP + RUNS)]
    return map(statistics.median, zip(*turns[WARM_UP:], strict=True))


def time_normalising(parameters, device):
    """A weight of 1 keeps the values as they are, and costs torch the same."""
    gradients = [parameter.grad for parameter in parameters]
    named = {str(i): gradient for i, gradient in enumerate(gradients)}
    shards = [gradcoord.Shard(name, gradient.shape) for name, gradient in named.items()]
    step = functools.partial(gradcoord.torch.default_job().declare(shards).finish_step, named, 1, 1)

    def theirs():
        torch._foreach_div_(gradients, 1.0)
        torch.nn.utils.clip_grad_norm_(parameters, 1e30)

    fused = functools.partial(step, write=False)
    known_weights = functools.partial(step, max_norm=1e30, divisor=1)
    times = medians(device, [theirs, fused, known_weights])
    return "with the division: torch {:7.3f}  fused {:7.3f}  known weights {:7.3f}".format(*times)


def time_host(count, mesh, device):
    def made():
        tensor = torch.ones(256, device=device)
        return tensor if mesh is None else DTensor.from_local(tensor, mesh, [Shard(0)])

    parameters = [torch.nn.Parameter(made()) for _ in range(count)]
    for parameter in parameters:
        parameter.grad = made()
    theirs = functools.partial(torch.nn.utils.clip_grad_norm_, parameters, 1.0)
    ours = functools.partial(gradcoord.torch.clip_grad_norm_, parameters, 1.0, wait=False)
    return "torch {:7.3f}  ours {:7.3f}".format(*medians(device, [theirs, ours], on_host=True))


def time_model(sizes, dtype, device):
    parameters = [torch.empty(size, dtype=dtype, device=device) for size in sizes]
    for parameter in parameters:
        parameter.grad = torch.randn_like(parameter)
    gradients = [parameter.grad for parameter in parameters]
    norm = math.sqrt(math.fsum(each.double().square().sum().item() for each in gradients))
    error = abs(gradcoord.clip(gradients, write=False).norm / norm - 1)
    assert error < 1e-12, f"the norm is off by {error:.1e}"

    turns = []
    for turn in range(WARM_UP + RUNS):
        # Each limit is below the norm that the call before it left, so both calls clip.
        limit = norm * 0.9 ** (2 * turn + 1)
        calls = [
            (torch.nn.utils.clip_grad_norm_, limit),
            (gradcoord.torch.clip_grad_norm_, 0.9 * limit),
            (gradcoord.torch.clip_grad_norm_, 2 * limit),
        ]
        turns.append([milliseconds(device, clip, parameters, given) for clip, given in calls])
    times = map(statistics.median, zip(*turns[WARM_UP:], strict=True))
    clips = "torch {:7.3f}  clipping {:7.3f}  not clipping {:7.3f}".format(*times)
    return f"{clips}; {time_normalising(parameters, device)}"


def time_all(device, flags):
    print(f"clip_grad_norm_ with torch {torch.__version__} on {device}, median milliseconds:")
    for name, sizes in MODELS.items():
        if "--small" in flags:
            sizes = [min(size, 8192) for size in sizes[:8]]
        for dtype in ("float32", "bfloat16"):
            try:
                times = time_model(sizes, getattr(torch, dtype), device)
            except torch.OutOfMemoryError:
                times = "skipped: out of memory"
            print(f"{name:11} {dtype:9} {times}")
    print("The host's milliseconds in the call:")
    for kind, mesh in (("plain", None), ("DTensor", init_device_mesh(device, (1,)))):
        for count in (3, 20) if "--small" in flags else (300, 2000):
            print(f"{count:4} {kind:7} {time_host(count, mesh, device)}")


def main(device, *flags):
    with tempfile.TemporaryDirectory() as folder:
        backend = "gloo" if device == "cpu" else "nccl"
        dist.init_process_group(backend, f"file://{folder}/store", rank=0, world_size=1)
        time_all(device, flags)
        dist.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
