"""Trains a byte-level mixture of experts on a text file, with the experts spread over the ranks.

torchrun --nproc-per-node 2 examples/moe/train.py README.md
"""

import argparse
import random
from pathlib import Path

import torch
import torch.distributed as dist
from moe_data import packed, padded
from moe_model import DISTINCT, Config, LanguageModel

from gradcoord.torch import Scope, Stepper, default_job


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description="Trains a small mixture of experts.")
    parser.add_argument("text", type=Path, help="a UTF-8 file; each line is a document")
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--batch", type=int, default=16, help="documents a step, over all ranks")
    parser.add_argument("--packed", action="store_true", help="pack documents instead of padding")
    parser.add_argument("--balance", type=float, default=0.01, help="the auxiliary coefficient")
    parser.add_argument("--seed", type=int, default=0)
    return parser.parse_args()


def read_documents(path: Path, context: int) -> list[bytes]:
    try:
        data = path.read_bytes()
        is_text = "\0" not in data.decode()[:4096]
    except OSError as error:
        raise SystemExit(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        is_text = False
    if not is_text:
        raise SystemExit(f"{path} is not UTF-8 text: unpack it, or save it as UTF-8")
    documents = [line[:context] for line in data.splitlines() if len(line) > 1]
    if not documents:
        raise SystemExit(f"{path} has no line of two bytes or more")
    return documents


def main() -> None:
    arguments = parse_arguments()
    config = Config()
    documents = read_documents(arguments.text, config.context)
    make_batch = packed if arguments.packed else padded

    dist.init_process_group("gloo")
    job = default_job()
    torch.manual_seed(arguments.seed)
    sampler = random.Random(arguments.seed)

    model = LanguageModel(config)
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    # The scope's backward brings the distinct parameters their gradients. The rest are copies.
    stepper = Stepper(model, max_norm=1.0, distinct=DISTINCT, summed=["*"])

    for step in range(1, arguments.steps + 1):
        everyones = sampler.choices(documents, k=arguments.batch)
        batch = make_batch(everyones[job.rank :: job.world_size])
        with Scope() as scope:
            terms = model(batch, scope, arguments.balance)
            stepper.backward(scope.complete(terms.sum()), terms.weight())
        result = stepper.finish()
        if result.ok:
            optimizer.step()
        optimizer.zero_grad()
        if job.rank == 0:
            print(f"step {step}  loss {result.loss:.4f}  norm {result.norm:.4f}", flush=True)

    job.close()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
