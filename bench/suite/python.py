"""Norms and clips called from Python, beside torch's, on the same tensors and threads."""

import math
import os
import time
from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from transformers import GPT2Config, GPT2LMHeadModel

import gradcoord
import gradcoord.torch

from .figures import Case, Cases, take_turns
from .programs import Failed, Setup, Sizes

THREADS = 2
TURNS = Sizes(full=21, quick=5, smoke=1)
SMALL_TURNS = Sizes(full=501, quick=101, smoke=1)
TOKENS = 128
MAX_NORM = 1.0
# Of the norm. torch rounds as it sums, so its bound only shows that it did the same work.
TOLERANCES = {"gradcoord": 1e-6, "torch": 5e-2}


def backward_pass() -> list[Tensor]:
    """The gradients of a summed loss, for a new GPT-2 small and random tokens."""
    config = GPT2Config()
    model = GPT2LMHeadModel(config)
    tokens = torch.randint(config.vocab_size, (1, TOKENS + 1))
    logits = model(tokens[:, :-1]).logits[0]
    loss = torch.nn.functional.cross_entropy(logits, tokens[0, 1:], reduction="sum")
    return [each.contiguous() for each in torch.autograd.grad(loss, list(model.parameters()))]


def norm_of(tensors: Sequence[Tensor]) -> float:
    return math.hypot(*(float(torch.linalg.vector_norm(x, dtype=torch.float64)) for x in tensors))


def parameters_for(gradients: Sequence[Tensor]) -> list[Tensor]:
    parameters = [torch.empty_like(gradient) for gradient in gradients]
    for parameter, gradient in zip(parameters, gradients, strict=True):
        parameter.grad = gradient
    return parameters


def expect(name: str, what: str, got: float, wanted: float) -> None:
    if not math.isclose(got, wanted, rel_tol=TOLERANCES[name]):
        raise Failed(f"{name} gave {what} of {got}, and not {wanted}")


def compare(
    title: str,
    *,
    ours: Callable[[], float | Tensor],
    theirs: Callable[[], Tensor],
    norm: float,
    turns: int,
    at_least: float,
    written: Sequence[Tensor] = (),
) -> Case:
    """Both return `norm`, and leave `written` clipped. It is put back before every call."""
    originals = [tensor.clone() for tensor in written]

    def timer(name: str, call: Callable[[], float | Tensor]) -> Callable[[], float]:
        def milliseconds() -> float:
            for tensor, original in zip(written, originals, strict=True):
                tensor.copy_(original)
            start = time.perf_counter()
            got = call()
            seconds = time.perf_counter() - start
            expect(name, "a norm", float(got), norm)
            return 1e3 * seconds

        milliseconds()
        if written:
            expect(name, "a clipped norm", norm_of(written), MAX_NORM)
        return milliseconds

    times = take_turns(
        {"gradcoord": timer("gradcoord", ours), "torch": timer("torch", theirs)}, turns
    )
    case = Case(title)
    for name, samples in times.items():
        case.add(name, "ms", samples)
    case.add_ratio("torch / gradcoord", times["torch"], times["gradcoord"], at_least=at_least)
    return case


def norm(setup: Setup, source: str, gradients: list[Tensor], dtype: torch.dtype) -> Case:
    gradients = [gradient.to(dtype) for gradient in gradients]
    return compare(
        f"Norm of GPT-2 small's gradients, {str(dtype).removeprefix('torch.')}, {source}",
        ours=lambda: gradcoord.clip(gradients, None, write=False).norm,
        theirs=lambda: torch.nn.utils.get_total_norm(gradients, foreach=True),
        norm=norm_of(gradients),
        turns=setup.pick(TURNS),
        at_least=1.7 if dtype == torch.float32 else 1.5,
    )


def normalise_and_clip(setup: Setup, source: str, gradients: list[Tensor]) -> Case:
    """Ours includes its round, with a coordinator that this process hosts."""
    parameters = parameters_for(gradients)
    named = {str(i): gradient for i, gradient in enumerate(gradients)}

    def theirs() -> Tensor:
        torch._foreach_div_(gradients, float(TOKENS))
        return torch.nn.utils.clip_grad_norm_(parameters, MAX_NORM, foreach=True)

    with gradcoord.connect(rank=0, world_size=1) as job:
        layout = job.declare([gradcoord.Shard(name, list(x.shape)) for name, x in named.items()])
        return compare(
            f"Normalise and clip GPT-2 small's gradients, float32, {source}",
            ours=lambda: layout.finish_step(named, 1.0, TOKENS, max_norm=MAX_NORM).norm,
            theirs=theirs,
            norm=norm_of(gradients) / TOKENS,
            turns=setup.pick(TURNS),
            at_least=1.6,
            written=gradients,
        )


def small_tensors(setup: Setup) -> Case:
    gradients = [torch.randn(256) for _ in range(2000)]
    parameters = parameters_for(gradients)
    return compare(
        "Clip 2,000 tensors of 256 elements",
        ours=lambda: gradcoord.torch.clip_grad_norm_(parameters, MAX_NORM),
        theirs=lambda: torch.nn.utils.clip_grad_norm_(parameters, MAX_NORM, foreach=True),
        norm=norm_of(gradients),
        turns=setup.pick(SMALL_TURNS),
        at_least=2,
        written=gradients,
    )


def run(setup: Setup) -> Cases:
    os.environ["GRADCOORD_THREADS"] = str(THREADS)
    torch.set_num_threads(THREADS)
    torch.manual_seed(1)
    yield small_tensors(setup)
    gradients = backward_pass()
    for source in ("from a backward pass", "normal"):
        if source == "normal":
            for gradient in gradients:
                gradient.normal_()
        for dtype in (torch.float32, torch.bfloat16, torch.float16):
            yield norm(setup, source, gradients, dtype)
        yield normalise_and_clip(setup, source, gradients)
