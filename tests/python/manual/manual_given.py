"""What the manual's fragments take for granted. Each function returns names for one rank."""

import os

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import gradcoord
import gradcoord.torch

CLASSES = 12


def run_fragment(rank, code, place, given, folder):
    os.chdir(folder)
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
