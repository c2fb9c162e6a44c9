"""Times each adapter's training step beside its library's own, in turns, and prints the ratio.

    python tests/trainers/time_adapters.py cuda
    torchrun --nproc-per-node 2 tests/trainers/time_adapters.py cpu lightning

A step is two microbatches, a clip and AdamW. Lightning and accelerate train a model of GPT-2's
shape: on a GPU in bfloat16 with its 124M parameters, and on CPUs with two layers and 4,096
words. torchtitan trains a model of its own. A library that cannot be imported is left out.

On a GPU, a line that says "fused" has an AdamW with `fused=True` on both sides.
"""

import argparse
import functools
import itertools
import logging
import os
import sys
import tempfile
import warnings
from pathlib import Path

# Before torch, which looks for one of torchtitan's libraries only once.
sys.path.append(str(Path(__file__).parents[2] / ".cache" / "torchtitan"))

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.functional import cross_entropy, scaled_dot_product_attention
from torch.utils.data import DataLoader

import turns

MICROBATCHES, WIDTH, HEADS = 2, 768, 12


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.attend = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 3 * WIDTH))
        self.mix = nn.Linear(WIDTH, WIDTH)
        up, down = nn.Linear(WIDTH, 4 * WIDTH), nn.Linear(4 * WIDTH, WIDTH)
        self.feed = nn.Sequential(nn.LayerNorm(WIDTH), up, nn.GELU(), down)

    def forward(self, x):
        heads = self.attend(x).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        found = scaled_dot_product_attention(*heads, is_causal=True)
        x = x + self.mix(found.transpose(1, 2).flatten(2))
        return x + self.feed(x)


class Gpt(nn.Module):
    def __init__(self, size):
        super().__init__()
        torch.manual_seed(0)
        with torch.device(size.device, int(os.environ.get("LOCAL_RANK", "0")) * size.on_gpu):
            self.embed = nn.Embedding(size.words, WIDTH)
            nn.init.normal_(self.embed.weight, std=0.02)
            self.blocks = nn.Sequential(*(Block() for _ in range(size.layers)), nn.LayerNorm(WIDTH))

    def forward(self, batch):
        logits = self.blocks(self.embed(batch["tokens"])) @ self.embed.weight.T
        return cross_entropy(logits.flatten(0, 1), batch["labels"].flatten())


def labels_in(batch):
    return (batch["labels"] != -100).sum()


def loader_of(size):
    tokens = torch.randint(size.words, (256, 2, size.length), generator=torch.Generator())
    rows = [{"tokens": each[0], "labels": each[1]} for each in tokens]
    # Enough for every step to be in one epoch.
    ranks = int(os.environ.get("WORLD_SIZE", "1"))
    count = turns.steps_needed(size) * MICROBATCHES * size.rows * ranks
    rows = list(itertools.islice(itertools.cycle(rows), count))
    return DataLoader(rows, size.rows, pin_memory=size.on_gpu)


def accelerate_step(size, adapted, fused=None):
    import accelerate

    import gradcoord.torch.accelerate

    accelerator = (gradcoord.torch.accelerate if adapted else accelerate).Accelerator(
        cpu=not size.on_gpu,
        mixed_precision="bf16" if size.on_gpu else "no",
        gradient_accumulation_steps=MICROBATCHES,
    )
    model = Gpt(size)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4, fused=fused)
    model, optimizer, loader = accelerator.prepare(model, optimizer, loader_of(size))
    batches = iter(loader)

    def step():
        for batch in itertools.islice(batches, MICROBATCHES):
            with accelerator.accumulate(model):
                accelerator.backward(model(batch), *[labels_in(batch)] if adapted else ())
                if accelerator.sync_gradients:
                    accelerator.clip_grad_norm_(model.parameters(), 1.0)
                optimizer.step()
                optimizer.zero_grad()

    return step


def lightning_step(size, adapted, fused=None):
    import lightning.pytorch as pl
    from lightning.pytorch.plugins.environments import LightningEnvironment

    from gradcoord.torch.lightning import StepperCallback

    class Module(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = Gpt(size)

        def training_step(self, batch):
            return self.model(batch)

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters(), 1e-4, fused=fused)

        def on_train_batch_start(self, batch, batch_idx):
            if batch_idx % MICROBATCHES == 0 and not self.pause():
                return -1  # It ends the epoch.

    # In mixed precision, Lightning's own clip refuses a fused optimizer.
    if fused and not adapted:
        Module.configure_gradient_clipping = lambda self, *_, **__: nn.utils.clip_grad_norm_(
            self.parameters(), 1.0
        )

    trainer = pl.Trainer(
        accelerator=size.device,
        devices=int(os.environ.get("LOCAL_WORLD_SIZE", "1")),
        precision="bf16-mixed" if size.on_gpu else "32-true",
        accumulate_grad_batches=MICROBATCHES,
        gradient_clip_val=1.0,
        max_epochs=1,
        callbacks=[StepperCallback(labels_in)] if adapted else [],
        # Or it starts MPI, to see whether that launched it.
        plugins=[] if "RANK" in os.environ else [LightningEnvironment()],
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )

    def fit(pause):
        (module := Module()).pause = pause
        trainer.fit(module, loader_of(size))

    return turns.Paused(fit)


def torchtitan_step(size, adapted):
    import titan_cases  # First, since it prepares torchtitan.

    # isort: split
    from gradcoord.torch.torchtitan import GradientClipper

    os.environ.setdefault("LOCAL_RANK", "0")
    if not dist.is_initialized():
        alone = (
            {} if "RANK" in os.environ else {"store": dist.HashStore(), "rank": 0, "world_size": 1}
        )
        dist.init_process_group("nccl" if size.on_gpu else "gloo", **alone)
    config = titan_cases.trainer_config(
        size.folder,
        {},
        MICROBATCHES * dist.get_world_size(),
        flavor="0.6B" if size.on_gpu else "debugmodel",
        layers=None,
        length=min(size.rows * size.length, 2048) * (1 if size.on_gpu else 2),
    )
    config.precision.param_dtype = "bfloat16" if size.on_gpu else "float32"
    config.metrics.log_freq = 10
    config.optim.optimizer.optimizers = [titan_cases.AdamW.Config(pattern=".*", lr=1e-4)]
    if adapted:
        config.optim.gradient_clipper = GradientClipper.Config()
    trainer, batches = titan_cases.start(config)
    return lambda: trainer.train_step(batches)


ADAPTERS = {
    "accelerate": accelerate_step,
    "lightning": lightning_step,
    "torchtitan": torchtitan_step,
}


def compare(name, size, **options):
    label = " ".join([name, *options])
    try:
        turns.compare(label, functools.partial(ADAPTERS[name], size, **options), size)
    except ImportError as error:
        turns.report(label, f"left out: {error}")


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("device", choices=["cpu", "cuda"])
    parser.add_argument("adapters", nargs="*", help=f"of {', '.join(ADAPTERS)}; by default all")
    usual = {  # On CPUs, and on a GPU.
        "rows": (2, 16, "in a microbatch"),
        "length": (256, 1024, "of a row"),
        "layers": (2, 12, "of the model"),
        "words": (4096, 50304, "in its vocabulary"),
    }
    size = turns.parse(parser, **usual)
    if not ADAPTERS.keys() >= set(size.adapters):
        parser.error(f"the adapters are {', '.join(ADAPTERS)}")
    if not size.on_gpu:
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    with tempfile.TemporaryDirectory() as size.folder:
        for name in size.adapters or ADAPTERS:
            for options in ({}, {"fused": True})[: 1 + (size.on_gpu and name != "torchtitan")]:
                compare(name, size, **options)


if __name__ == "__main__":
    main()
