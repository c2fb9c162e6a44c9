"""Fine-tunes a causal language model on the lines of a text file.

    torchrun --standalone --nproc-per-node 2 examples/finetune.py notes.txt
    python examples/finetune.py notes.txt

Each step prints gradcoord's loss and gradient norm beside those of the stock recipe (a mean of
means, then torch's clip_grad_norm_), which a second copy of the model runs on the same weights
and batches. To train without the comparison, remove `stock` and `stock_step`.
"""

import argparse
import copy
import itertools
import os
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModelForCausalLM, AutoTokenizer

import gradcoord.torch

IGNORED = -100
RANK = int(os.environ.get("RANK", 0))
WORLD_SIZE = int(os.environ.get("WORLD_SIZE", 1))


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__.splitlines()[0], formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    parser.add_argument("text", type=Path, help="a UTF-8 file with one example on each line")
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a name or a folder")
    parser.add_argument("--parallel", choices=["ddp", "fsdp"], default="ddp", help="the engine")
    parser.add_argument("--steps", type=int, default=10, help="optimizer steps")
    parser.add_argument("--microbatches", type=int, default=2, help="in each rank's window")
    parser.add_argument("--batch-size", type=int, default=2, help="lines in a microbatch")
    parser.add_argument("--max-tokens", type=int, default=128, help="where a long line is cut")
    parser.add_argument("--learning-rate", type=float, default=5e-5, help="for AdamW")
    parser.add_argument("--output", type=Path, help="a folder for the tuned model")
    args = parser.parse_args()
    for name in ("steps", "microbatches", "batch_size", "max_tokens", "learning_rate"):
        if not getattr(args, name) > 0:
            parser.error(f"--{name.replace('_', '-')} must be positive, not {getattr(args, name)}")
    if args.output and args.output.is_file():
        parser.error(f"--output must be a folder, but {args.output} is a file")
    return args


def read_lines(path: Path, needed: int) -> list[str]:
    try:
        text = path.read_text(encoding="utf-8-sig")
    except OSError as error:
        sys.exit(f"cannot read {path}: {error.strerror}")
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        sys.exit(f"{path}, line {line}, is not UTF-8: unpack the file, or save it as UTF-8 text")
    if "\0" in text[:4096]:
        sys.exit(f"{path} is not text: unpack it, or save it as UTF-8 text")
    lines = [line.strip() for line in text.split("\n") if line.strip()]
    if len(lines) < needed:
        sys.exit(
            f"{path} has {len(lines)} lines of text, but one step takes {needed} "
            "(processes x --microbatches x --batch-size)"
        )
    return lines


def parallelize(model: nn.Module, engine: str) -> nn.Module:
    if not dist.is_initialized():
        return model
    if engine == "ddp":
        return nn.parallel.DistributedDataParallel(model)
    mesh = init_device_mesh(next(model.parameters()).device.type, (WORLD_SIZE,))
    blocks = getattr(model, "_no_split_modules", None) or ()
    for module in list(model.modules()):
        if type(module).__name__ in blocks:
            fully_shard(module, mesh=mesh)
    fully_shard(model, mesh=mesh)
    return model


def token_loss(model: nn.Module, batch: list[Tensor]) -> tuple[Tensor, int]:
    """Returns the sum of the batch's next-token losses, and how many there are."""
    # Padding comes last, where causal attention hides it from every real token.
    inputs = pad_sequence([tokens[:-1] for tokens in batch], batch_first=True)
    targets = pad_sequence([tokens[1:] for tokens in batch], True, padding_value=IGNORED)
    logits = model(input_ids=inputs, use_cache=False).logits
    loss_sum = nn.functional.cross_entropy(logits.flatten(0, 1), targets.flatten(), reduction="sum")
    return loss_sum, sum(len(tokens) - 1 for tokens in batch)


def stock_step(stock: nn.Module, batches: list[list[Tensor]]) -> tuple[float, float]:
    """Returns the loss and norm when microbatches count equally, however many tokens they hold."""
    loss = torch.zeros(())
    for batch in batches:
        loss_sum, tokens = token_loss(stock, batch)
        share = loss_sum / tokens / len(batches)
        torch.autograd.backward(share)
        loss += share.detach()
    norm = nn.utils.clip_grad_norm_(stock.parameters(), max_norm=1.0)
    stock.zero_grad()
    if dist.is_initialized():
        dist.all_reduce(loss)
    return loss.item() / WORLD_SIZE, norm.item()


def main() -> None:
    args = parse_arguments()
    lines = read_lines(args.text, WORLD_SIZE * args.microbatches * args.batch_size)
    try:
        tokenizer = AutoTokenizer.from_pretrained(args.model)
        # It loads with dropout off. It stays so, or the two copies would not be comparable.
        pretrained = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
    except (OSError, ValueError) as error:
        sys.exit(f"cannot load --model {args.model}: {error}")
    max_tokens = min(args.max_tokens, tokenizer.model_max_length)

    def encode(line: str) -> Tensor:
        tokens = [*tokenizer.encode(line, verbose=False), tokenizer.eos_token_id]
        return torch.tensor(tokens[: max_tokens + 1])

    # The ranks take the lines in turn, and start again at the end of the file.
    examples = map(encode, itertools.islice(itertools.cycle(lines), RANK, None, WORLD_SIZE))

    if "RANK" in os.environ:
        dist.init_process_group("gloo")
    stock = parallelize(copy.deepcopy(pretrained), args.parallel)
    model = parallelize(pretrained, args.parallel)
    optimizer = torch.optim.AdamW(model.parameters(), lr=args.learning_rate, fused=True)
    stepper = gradcoord.torch.Stepper(model, max_norm=1.0)

    if RANK == 0:
        print("step  tokens        loss  stock loss        norm  stock norm")
    for step in range(1, args.steps + 1):
        batches = [
            list(itertools.islice(examples, args.batch_size)) for _ in range(args.microbatches)
        ]
        stock.load_state_dict(model.state_dict())
        stock_loss, stock_norm = stock_step(stock, batches)

        for batch in stepper.window(batches):
            loss_sum, tokens = token_loss(model, batch)
            stepper.backward(loss_sum, tokens)
        result = stepper.finish()  # Divides by the tokens of all ranks, and clips.
        if result.finite:
            optimizer.step()
        optimizer.zero_grad()

        if RANK == 0:
            figures = (result.loss, stock_loss, result.norm, stock_norm)
            print(f"{step:4}{result.weight:8.0f}", *(f"{x:11.6f}" for x in figures), flush=True)

    if args.output:
        whole = StateDictOptions(full_state_dict=True, cpu_offload=True)
        weights = get_model_state_dict(model, options=whole)
        if RANK == 0:
            pretrained.save_pretrained(args.output, state_dict=weights)
            tokenizer.save_pretrained(args.output)
    if dist.is_initialized():
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
