"""Usage: time_clip.py DEVICE [--small]

Times gradcoord's clip_grad_norm_ beside torch's, in turns, from the call until the device is done.
"""

import math
import statistics
import sys
import time

import torch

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


def milliseconds(device, work, *arguments):
    torch.get_device_module(device).synchronize()
    start = time.perf_counter()
    work(*arguments)
    torch.get_device_module(device).synchronize()
    return 1000 * (time.perf_counter() - start)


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
    medians = map(statistics.median, zip(*turns[WARM_UP:], strict=True))
    return "torch {:7.3f}  clipping {:7.3f}  not clipping {:7.3f}".format(*medians)


def main(device, *flags):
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


if __name__ == "__main__":
    main(*sys.argv[1:])
