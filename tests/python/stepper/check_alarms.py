"""Fine-tunes distilgpt2 with both checks on, to show that neither stops a healthy run.

scripts/check-alarms runs it. Its name keeps it out of a plain pytest run.
"""

import random
import statistics
from pathlib import Path

import pytest
import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn import functional
from torch.nn.parallel import DistributedDataParallel
from torch.overrides import TorchFunctionMode
from transformers import AutoTokenizer, GPT2LMHeadModel

from gradcoord import BalanceError
from gradcoord.torch import Stepper

from ranks import run_ranks

MODEL = "distilbert/distilgpt2"
MANUAL = Path(__file__).parents[3] / "docs"
STEPS, RANKS = 500, 2


class WideProducts(TorchFunctionMode):
    """Multiplies as a GPU does, in float32. Most CPUs take ten times as long in bfloat16."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function not in (torch.addmm, functional.linear):
            return function(*args, **kwargs or {})
        return function(*(each.float() for each in args if each is not None)).to(args[0].dtype)


def wrap(model, engine):
    if engine == "ddp":
        return DistributedDataParallel(model, gradient_as_bucket_view=True)
    mesh = init_device_mesh("cpu", (RANKS,))
    for module in (*model.transformer.h, model):
        fully_shard(module, mesh=mesh)
    return model


def train(rank, engine, dtype, tokens):
    torch.set_num_threads(1)
    model = GPT2LMHeadModel.from_pretrained(MODEL, dtype=dtype, local_files_only=True).train()
    wrapped = wrap(model, engine)
    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-5, fused=True)
    stepper = Stepper(wrapped, balance_period=1)  # Every parameter, in every step.
    generator = random.Random(rank)

    def backward(step):
        starts = generator.sample(range(len(tokens) - 16), 2 if step % 4 == 0 else 1)
        for start in stepper.window(starts):
            row = torch.tensor(tokens[start : start + generator.randint(4, 16)])
            with WideProducts():
                logits = wrapped(input_ids=row[None, :-1], use_cache=False).logits[0].float()
            stepper.backward(
                functional.cross_entropy(logits, row[1:], reduction="sum"), len(row) - 1
            )

    losses = []
    for step in range(STEPS):
        backward(step)
        result = stepper.finish()
        assert result.finite and result.warning == "", (step, result)
        losses.append(result.loss)
        optimizer.step()
        optimizer.zero_grad()

    backward(STEPS)  # The check must still be awake.
    model.transformer.h[3].mlp.c_fc.weight.grad /= 2
    with pytest.raises(BalanceError, match=r"h\.3\.mlp\.c_fc\.weight"):
        stepper.finish()
    return losses


@pytest.mark.parametrize("engine", ["ddp", "fsdp"])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_real_steps_raise_no_alarm(engine, dtype):
    tokenizer = AutoTokenizer.from_pretrained(MODEL, local_files_only=True)
    text = "".join(page.read_text(encoding="utf-8") for page in sorted(MANUAL.rglob("*.md")))
    tokens = tokenizer.encode(text, verbose=False)
    losses, _ = run_ranks(train, RANKS, engine, getattr(torch, dtype), tokens, timeout=20 * STEPS)
    first, last = (statistics.fmean(part) for part in (losses[: STEPS // 5], losses[-STEPS // 5 :]))
    print(f"\n{engine}, {dtype}: {STEPS} steps, with the loss from {first:.2f} to {last:.2f}")
    assert last < first
