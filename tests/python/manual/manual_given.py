"""What the manual's fragments take for granted. Each function returns names for one rank."""

import itertools
import os
from collections import OrderedDict

import numpy as np
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.pipelining import PipelineStage
from torch.nn.parallel import DistributedDataParallel

import gradcoord
import gradcoord.torch

CLASSES = 12


def run_fragment(rank, code, place, given, folder, address):
    os.chdir(folder)
    if address is not None:
        os.environ.update(GRADCOORD_ADDRESS=address, GRADCOORD_JOB="run1")
    torch.manual_seed(0)
    usual = {"torch": torch, "dist": dist, "nn": nn, "F": F, "gradcoord": gradcoord, "rank": rank}
    exec(compile(code, place, "exec"), usual | globals()[given](rank))


def windows(rank):
    """Three steps of two microbatches, whose sizes differ between the ranks."""
    generator = torch.Generator().manual_seed(rank)
    pairs = torch.randint(CLASSES, (3, 2, 2, 4 + rank), generator=generator)
    return [[(x, y) for x, y in window] for window in pairs]


def unwrapped(rank):
    layers = {"embed": nn.Embedding(CLASSES, 8), "block": nn.Linear(8, 8)}
    model = nn.Sequential()
    for name, layer in (layers | {"head": nn.Linear(8, CLASSES)}).items():
        model.add_module(name, layer)
    loader = windows(rank)
    x, y = loader[0][0]
    return {"model": model, "loader": loader, "batches": loader[0], "x": x, "y": y}


def ddp(rank):
    """`model` under DDP, its `optimizer`, a `loader` of windows, one window and one batch."""
    names = unwrapped(rank)
    model = DistributedDataParallel(names["model"])
    return names | {"model": model, "optimizer": torch.optim.AdamW(model.parameters())}


def stepper(rank):
    names = ddp(rank)
    return names | {"stepper": gradcoord.torch.Stepper(names["model"])}


def flat_loader(rank):
    names = stepper(rank)
    return names | {"itertools": itertools, "loader": list(itertools.chain(*names["loader"]))}


def failing_loader(rank):
    def load_batch():
        if rank == 1:
            raise OSError("a bad file")
        return names["x"], names["y"]

    names = stepper(rank)
    return names | {"load_batch": load_batch, "rebuild": lambda: None}


def experts(rank):
    names = unwrapped(rank)
    model = names["model"]
    torch.manual_seed(rank)
    parts = OrderedDict(embed=model.embed, experts=nn.Linear(8, 8), head=model.head)
    return names | {"model": nn.Sequential(parts)}


def pipeline(rank):
    model = unwrapped(rank)["model"]
    model.head.weight = nn.Parameter(model.embed.weight.detach().clone())
    stage = PipelineStage(model[2:] if rank else model[:2], rank, 2, torch.device("cpu"))
    return {"stage": stage, "tokens": torch.arange(8), "labels": torch.arange(8)}


def stages(rank):
    stage = nn.Linear(8, 4 + rank)
    stage(torch.ones(8)).sum().backward()
    return {"stage": stage, "mesh": init_device_mesh("cpu", (2,), mesh_dim_names=("pp",))}


def language_model(_rank):
    def body(tokens, position_ids=0, mask=None):
        hidden = embed((tokens + position_ids) % CLASSES)[:, None]
        return F.scaled_dot_product_attention(hidden, hidden, hidden, mask)[:, 0]

    embed, tokens = nn.Embedding(CLASSES, 8), torch.arange(8)[None]
    return {
        "losses": gradcoord.torch.losses,
        "body": body,
        "head": nn.Linear(8, CLASSES),
        "classifier": nn.Linear(8, 2),
        "tokens": tokens,
        "labels": tokens,
        "classes": torch.tensor([1]),
        "attention_mask": tokens < 6,
    }


def scope(rank):
    """Rank 1 has no tokens."""
    torch.manual_seed(rank)
    shard, expert = nn.Embedding(CLASSES // 2, 8), nn.Linear(8, 8)
    tokens = torch.arange(0 if rank else 5)
    return {
        "stepper": gradcoord.torch.Stepper({"shard": shard, "expert": expert}, distinct=["*"]),
        "embedding_shard": shard.weight,
        "expert": expert,
        "tokens": tokens,
        "labels": tokens,
        "counts": [0, 0] if rank else [2, 3],
    }


def elastic(_rank):
    """The ranks become the workers of a pool."""
    dist.destroy_process_group()
    return {
        "total_steps": 3,
        "make_model": lambda: nn.Embedding(CLASSES, CLASSES),
        "batch_of": lambda step: torch.arange(5 + step),
        "loss_sum": lambda model, rows: F.cross_entropy(model(rows), rows, reduction="sum"),
    }


def numpy(_rank):
    return {"weights": np.zeros(30), "microbatches": [(np.ones(30), 2.0, 3)] * 6}


def job(rank):
    return {"job": gradcoord.connect(), "seconds": 0.1 * rank}


def hugging_face(rank):
    import transformers

    world = str(dist.get_world_size())  # Accelerate takes these from the launcher.
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), OMP_NUM_THREADS="1")
    os.environ.update(WORLD_SIZE=world, LOCAL_WORLD_SIZE=world)
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1}
    config = transformers.LlamaConfig(vocab_size=CLASSES, num_attention_heads=2, **sizes)
    return {
        "model": transformers.LlamaForCausalLM(config),
        "args": transformers.TrainingArguments(".", use_cpu=True, save_strategy="no", report_to=[]),
        "rows": [{"input_ids": row, "labels": row} for row in torch.randint(CLASSES, (19, 5))],
    }
