"""Trains a small byte-level language model while workers come and go.

    gradcoord serve --listen 127.0.0.1:7411 &
    export GRADCOORD_ADDRESS=127.0.0.1:7411
    python examples/elastic.py README.md --checkpoint run1 &    # As often as you like.

Start more workers, and stop or kill any of them: the loss of each step stays the same.
Rank 0 prints a JSON line for each step.
"""

import argparse
import json
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh

import gradcoord.torch

CONTEXT = 8
BATCH = 256


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__.splitlines()[0], formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    parser.add_argument("text", type=Path, help="a UTF-8 text file")
    parser.add_argument("--parallel", choices=["ddp", "fsdp"], default="ddp", help="the engine")
    parser.add_argument("--steps", type=int, default=2000, help="optimizer steps")
    parser.add_argument("--min-workers", type=int, default=1, help="with fewer, the job waits")
    parser.add_argument("--max-workers", type=int, default=4, help="further ones are spares")
    parser.add_argument("--checkpoint", type=Path, help="a shared folder, which fsdp needs")
    parser.add_argument("--checkpoint-every", type=int, default=100, help="steps")
    return parser.parse_args()


def read_text(path: Path) -> Tensor:
    try:
        data = bytearray(path.read_bytes())
        is_text = "\0" not in data.decode()[:4096]
    except OSError as error:
        sys.exit(f"cannot read {path}: {error.strerror}")
    except UnicodeDecodeError:
        is_text = False
    if not is_text:
        sys.exit(f"{path} is not UTF-8 text: unpack it, or save it as UTF-8")
    if len(data) <= CONTEXT:
        sys.exit(f"{path} has {len(data)} bytes, but the model needs more than {CONTEXT}")
    return torch.frombuffer(data, dtype=torch.uint8)


def batch_of(text: Tensor, step: int) -> Tensor:
    """It depends on the step alone, so the number of workers does not change what is learnt."""
    generator = torch.Generator().manual_seed(step)
    starts = torch.randint(len(text) - CONTEXT, (BATCH, 1), generator=generator)
    return text[starts + torch.arange(CONTEXT + 1)].long()


def make_model(parallel: str) -> nn.Module:
    torch.manual_seed(0)
    model = nn.Sequential(
        nn.Embedding(256, 16),
        nn.Flatten(),
        nn.Linear(16 * CONTEXT, 256),
        nn.GELU(),
        nn.Linear(256, 256),
    )
    if parallel == "ddp":
        return nn.parallel.DistributedDataParallel(model)
    from torch.distributed.fsdp import fully_shard

    fully_shard(model, mesh=init_device_mesh("cpu", (dist.get_world_size(),)))
    return model


def main() -> None:
    args = parse_arguments()
    text = read_text(args.text)
    torch.set_num_threads(1)

    def train(epoch: gradcoord.torch.Epoch) -> None:
        """Called again, with a new process group, whenever the workers change."""
        model = make_model(args.parallel)
        optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
        schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, args.steps)
        stepper = gradcoord.torch.Stepper(model, max_norm=1.0)

        for step in epoch.steps(args.steps, model=model, optimizer=optimizer, schedule=schedule):
            rows = epoch.share(batch_of(text, step))
            loss_sum = F.cross_entropy(model(rows[:, :-1]), rows[:, -1], reduction="sum")
            stepper.backward(loss_sum, len(rows))
            result = stepper.finish()
            if result.ok:
                optimizer.step()
            optimizer.zero_grad()
            schedule.step()
            if epoch.rank == 0:
                line = {"step": step, "loss": result.loss, "grad_norm": result.norm}
                line |= {"world_size": epoch.world_size, "epoch": epoch.number, "time": time.time()}
                print(json.dumps(line), flush=True)

    try:
        gradcoord.torch.run_elastic(
            train,
            min_workers=args.min_workers,
            max_workers=args.max_workers,
            checkpoint=args.checkpoint,
            checkpoint_every=args.checkpoint_every,
            backend="gloo",
        )
    except gradcoord.Error as error:
        sys.exit(f"{type(error).__name__}: {error}")


if __name__ == "__main__":
    main()
