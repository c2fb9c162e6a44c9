"""Usage: time_step.py DEVICE [--small]

Times whole training steps of a model of GPT-2's size under one-rank DDP, beside the stock recipe.
Steps follow each other with no wait, as in training, and all of the Stepper's checks are on.
"""

import copy
import statistics
import sys
import tempfile
import time

import torch
import torch.distributed as dist
from torch import nn
from torch.nn import functional

import gradcoord.torch

MAX_NORM = 0.1
STEPS, TURNS = 8, 4  # Each parameter's balance is checked once in so many steps.
RECIPES = ("stock", "drop-in", "finish", "finish_async", "finish_async, fused")


class Model(nn.Module):
    def __init__(self, vocabulary, width, layers):
        super().__init__()
        self.embed = nn.Embedding(vocabulary, width)
        settings = {"dropout": 0, "activation": "gelu", "batch_first": True, "norm_first": True}
        self.blocks = nn.Sequential(
            *(nn.TransformerEncoderLayer(width, 12, 4 * width, **settings) for _ in range(layers))
        )
        self.norm = nn.LayerNorm(width)
        nn.init.normal_(self.embed.weight, std=0.02)

    def forward(self, tokens):
        return functional.linear(self.norm(self.blocks(self.embed(tokens))), self.embed.weight)


def recipe(kind, model, tokens):
    """Returns a function that takes one step, and gives its norm."""
    model = nn.parallel.DistributedDataParallel(copy.deepcopy(model), gradient_as_bucket_view=True)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-5, fused=True)

    def loss(reduction):
        with torch.autocast("cuda", torch.bfloat16, enabled=tokens.is_cuda):
            logits = model(tokens).flatten(0, 1).float()
        return functional.cross_entropy(logits, tokens.flatten(), reduction=reduction)

    def clipped():
        loss("mean").backward()
        clips = nn.utils if kind == "stock" else gradcoord.torch
        return clips.clip_grad_norm_(model.parameters(), MAX_NORM)

    def stepped():
        for _ in stepper.window([tokens]):
            stepper.backward(loss("sum"), (tokens != -100).sum())
        return (stepper.finish() if kind == "finish" else stepper.finish_async()).norm

    stepper = None
    if kind.startswith("finish"):
        fused = kind.endswith("fused")
        stepper = gradcoord.torch.Stepper(model, MAX_NORM, optimizer=optimizer, fused=fused)

    def step():
        norm = clipped() if stepper is None else stepped()
        optimizer.step()
        optimizer.zero_grad()
        return norm

    return step


def milliseconds(device, step):
    torch.get_device_module(device).synchronize()
    start = time.perf_counter()
    for _ in range(STEPS):
        step()
    torch.get_device_module(device).synchronize()
    return 1000 * (time.perf_counter() - start) / STEPS


def time_recipes(model, tokens, device):
    steps = {kind: recipe(kind, model, tokens) for kind in RECIPES}
    norms = [float(step()) for step in steps.values()]
    assert max(norms) < 1.02 * min(norms), f"the recipes' first norms are {norms}"
    turns = [[milliseconds(device, step) for step in steps.values()] for _ in range(1 + TURNS)][1:]
    ratios = [statistics.median(t[i] / t[0] for t in turns) for i in range(len(RECIPES))]
    others = "; ".join(f"{k} {r:.3f}" for k, r in zip(RECIPES[1:], ratios[1:], strict=True))
    return f"stock {statistics.median(t[0] for t in turns):.1f} ms; {others}"


def main(device, *flags):
    is_small = "--small" in flags or device == "cpu"
    vocabulary, width, layers, length = (64, 24, 1, 8) if is_small else (50304, 768, 12, 1024)
    with tempfile.TemporaryDirectory() as folder:
        backend = "gloo" if device == "cpu" else "nccl"
        dist.init_process_group(backend, f"file://{folder}/store", rank=0, world_size=1)
        print(f"A whole step on {device}, and each other recipe's as a multiple of it:")
        model = Model(vocabulary, width, layers).to(device)
        for rows in (4, 16):
            tokens = torch.randint(vocabulary, (rows, length), device=device)
            try:
                times = time_recipes(model, tokens, device)
            except torch.OutOfMemoryError:
                times = "skipped: out of memory"
            print(f"{rows:2} rows of {length} tokens: {times}")
        dist.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
