"""A Stepper's own time on the host: whole steps of models whose arithmetic takes next to none."""

import time
from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn import functional

import gradcoord
import gradcoord.torch

from .figures import Case, Cases, take_turns
from .programs import Failed, Setup, Sizes

TURNS = Sizes(full=301, quick=41, smoke=1)
WARM_UP = 4
WIDTH, ROWS = 16, 8
MAX_NORM = 0.1


def recipe(layers: int, job: gradcoord.Job | None) -> Callable[[], tuple[float, float]]:
    """Takes a step, and returns its milliseconds and norm. With no job, by the stock recipe."""
    torch.manual_seed(0)
    model = nn.Sequential(*(nn.Linear(WIDTH, WIDTH) for _ in range(layers)))
    optimizer = torch.optim.AdamW(model.parameters(), 1e-5, fused=True)
    inputs, labels = torch.randn(ROWS, WIDTH), torch.randint(WIDTH, (ROWS,))
    stepper = None if job is None else gradcoord.torch.Stepper(model, MAX_NORM, job=job)

    def clipped() -> Tensor | float:
        if stepper is None:
            torch.autograd.backward(functional.cross_entropy(model(inputs), labels))
            return nn.utils.clip_grad_norm_(model.parameters(), MAX_NORM, foreach=True)
        for batch in stepper.window([inputs]):
            stepper.backward(functional.cross_entropy(model(batch), labels, reduction="sum"), ROWS)
        return stepper.finish().norm

    def step() -> tuple[float, float]:
        start = time.perf_counter()
        norm = clipped()
        optimizer.step()
        optimizer.zero_grad()
        return 1e3 * (time.perf_counter() - start), float(norm)

    return step


def tiny_model(setup: Setup, layers: int) -> Case:
    with gradcoord.connect(rank=0, world_size=1) as job:
        recipes = {"gradcoord": recipe(layers, job), "stock": recipe(layers, None)}
        steps = take_turns(recipes, WARM_UP + setup.pick(TURNS))
    for (_, ours), (_, stock) in zip(steps["gradcoord"], steps["stock"], strict=True):
        if not abs(ours - stock) < 1e-3 * stock:
            raise Failed(f"a step has a norm of {ours}, but the stock one has {stock}")
    case = Case(f"A training step of a tiny model with {2 * layers} parameters, in one process")
    times = {name: [ms for ms, _ in each[WARM_UP:]] for name, each in steps.items()}
    for name, samples in times.items():
        case.add(name, "ms", samples)
    case.add_ratio("gradcoord / stock", times["gradcoord"], times["stock"], at_most=1.5)
    return case


def run(setup: Setup) -> Cases:
    torch.set_num_threads(1)
    for layers in (2, 74):  # The second has as many parameters as GPT-2.
        yield tiny_model(setup, layers)
