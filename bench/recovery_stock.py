"""The model of examples/elastic.py as a plain torchrun script, for recovery.py to compare with.

Its arguments are a text file and a checkpoint file. Rank 0 prints a JSON line for each step.
"""

import itertools
import json
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

CONTEXT = 8
BATCH = 256
CHECKPOINT_EVERY = 100


def main() -> None:
    text = torch.frombuffer(bytearray(Path(sys.argv[1]).read_bytes()), dtype=torch.uint8)
    checkpoint = Path(sys.argv[2])
    torch.set_num_threads(1)
    dist.init_process_group("gloo")
    rank, world_size = dist.get_rank(), dist.get_world_size()
    layers = (nn.Embedding(256, 16), nn.Flatten(), nn.Linear(16 * CONTEXT, 256), nn.GELU())
    model = nn.parallel.DistributedDataParallel(nn.Sequential(*layers, nn.Linear(256, 256)))
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    last = 0
    if checkpoint.exists():
        last, values, moments = torch.load(checkpoint)
        model.load_state_dict(values)
        optimizer.load_state_dict(moments)

    epoch = time.time_ns()  # torchrun has no number for it that all nodes share.
    for step in itertools.count(last + 1):
        generator = torch.Generator().manual_seed(step)
        starts = torch.randint(len(text) - CONTEXT, (BATCH, 1), generator=generator)
        rows = text[starts + torch.arange(CONTEXT + 1)].long()[rank::world_size]
        torch.autograd.backward(F.cross_entropy(model(rows[:, :-1]), rows[:, -1]))
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        if rank != 0:
            continue
        print(json.dumps({"step": step, "world_size": world_size, "epoch": epoch}), flush=True)
        if step % CHECKPOINT_EVERY == 0:
            draft = checkpoint.with_suffix(".tmp")
            torch.save((step, model.state_dict(), optimizer.state_dict()), draft)
            draft.replace(checkpoint)


if __name__ == "__main__":
    main()
