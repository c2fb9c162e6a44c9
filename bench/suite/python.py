"""Norms and clips called from Python, beside torch's and a plain read of the same tensors."""

import ctypes
import functools
import math
import os
import time
from collections.abc import Callable, Sequence

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.tensor import DTensor, Shard

import gradcoord
import gradcoord.torch

from . import gpt2
from .figures import Case, Cases, take_turns
from .programs import Failed, Setup, Sizes

THREADS = 2
TURNS = Sizes(full=21, quick=6, smoke=1)
SMALL_TURNS = Sizes(full=501, quick=101, smoke=1)
SHARDS = Sizes(full=8, quick=8, smoke=512)
ROWS, ROW_TOKENS = 4, 128
TOKENS = ROWS * ROW_TOKENS
MAX_NORM = 1.0
DTYPES = [torch.float32, torch.bfloat16, torch.float16, torch.float64]
# How many times as fast as torch's the norm should be.
NORM_TARGETS = {torch.float32: 1.7, torch.bfloat16: 1.5, torch.float16: 1.5}
# Of the norm. torch rounds as it sums, so its bound only shows that it did the same work.
TOLERANCES = {"gradcoord": 1e-6, "torch": 5e-2}
# Random elements repeat after this many: a prime, so that no two blocks are alike.
PERIOD = 1_000_003

# Does the work once, checks the answer, and returns the milliseconds.
Contender = Callable[[], float]


def backward_pass() -> list[Tensor]:
    """GPT-2 small's gradients of a summed loss."""
    subject = gpt2.Subject.load(gpt2.SMALL, ROWS * (ROW_TOKENS + 1))
    loss = gpt2.loss_of(subject.model, subject.tokens.view(ROWS, -1), "sum")
    gradients = torch.autograd.grad(loss, list(subject.model.parameters()))
    return [gradient.contiguous() for gradient in gradients]


def whole_range(dtype: torch.dtype) -> Tensor:
    """Random bits, in which every finite exponent is equally frequent."""
    bits = torch.randint(256, (PERIOD * dtype.itemsize,), dtype=torch.uint8)
    values = bits.view(dtype).nan_to_num(0, 0, 0)
    return values * 2.0**-16 if dtype == torch.float64 else values  # Or the norm would overflow.


def repeated(values: Tensor, like: Sequence[Tensor]) -> list[Tensor]:
    tensors = [torch.empty_like(each, dtype=values.dtype, device="cpu") for each in like]
    for tensor in tensors:
        for part in torch.split(tensor.view(-1), len(values)):
            part.copy_(values[: len(part)])
    return tensors


def norm_of(tensors: Sequence[Tensor]) -> float:
    def of_part(part: Tensor) -> float:
        peak = float(part.abs().max())
        return peak and peak * float(torch.linalg.vector_norm(part.double() / peak))

    return math.hypot(*(of_part(part) for x in tensors for part in torch.split(x.view(-1), 2**18)))


def parameters_for(gradients: Sequence[Tensor]) -> list[Tensor]:
    parameters = [torch.empty_like(gradient) for gradient in gradients]
    for parameter, gradient in zip(parameters, gradients, strict=True):
        parameter.grad = gradient
    return parameters


def expect(name: str, what: str, got: float, wanted: float) -> None:
    if not math.isclose(got, wanted, rel_tol=TOLERANCES.get(name, 0)):
        raise Failed(f"{name} gave {what} of {got}, and not {wanted}")


def after_torch() -> None:
    """As in training, a call follows an operation of torch's, whose threads are still spinning."""
    torch.zeros(2**18)


def at_rest() -> None:
    """Waits out that spinning, which would slow the plain read's threads."""
    end = time.perf_counter() + 0.03
    while time.perf_counter() < end:
        pass


def timed(
    name: str,
    call: Callable[[], float | Tensor],
    answer: float | None,
    before: Callable[[], None] = after_torch,
) -> Contender:
    def milliseconds() -> float:
        before()
        start = time.perf_counter()
        got = call()
        seconds = time.perf_counter() - start
        if answer is not None:
            expect(name, "an answer", float(got), answer)
        return 1e3 * seconds

    return milliseconds


def plain_read(setup: Setup, tensors: Sequence[Tensor]) -> Contender:
    library = ctypes.CDLL(str(setup.program("gradcoord-bench-plain.so")))
    library.PlainRead.restype = ctypes.c_uint32
    words = [word for tensor in tensors for word in (tensor.data_ptr(), tensor.nbytes)]
    runs = (ctypes.c_size_t * len(words))(*words), ctypes.c_size_t(len(tensors))
    style = library.FastestReadStyle(*runs, THREADS)
    total = sum(int(tensor.view(torch.int32).sum(dtype=torch.int32)) for tensor in tensors) % 2**32
    return timed("the plain read", lambda: library.PlainRead(*runs, THREADS, style), total, at_rest)


def race(case: Case, contenders: dict[str, Contender], turns: int) -> dict[str, list[float]]:
    take_turns(contenders, 1)
    times = take_turns(contenders, turns)
    for name, samples in times.items():
        case.add(name, "ms", samples)
    return times


def norm(setup: Setup, source: str, gradients: list[Tensor], *, is_worst: bool = False) -> Case:
    """The worst case has no target, and torch's answer to it is infinity."""
    dtype, wanted = gradients[0].dtype, norm_of(gradients)
    case = Case(f"Norm of GPT-2 small's gradients, {str(dtype).removeprefix('torch.')}, {source}")
    contenders = {
        "gradcoord": timed(
            "gradcoord", lambda: gradcoord.clip(gradients, None, write=False).norm, wanted
        ),
        "plain read": plain_read(setup, gradients),
        "torch": timed(
            "torch",
            lambda: torch.nn.utils.get_total_norm(gradients, foreach=True),
            None if is_worst else wanted,
        ),
    }
    times = race(case, contenders, setup.pick(TURNS))
    at_most = 1.15 if dtype == torch.float32 and not is_worst else None
    at_least = None if is_worst else NORM_TARGETS.get(dtype)
    case.add_ratio("gradcoord / plain read", times["gradcoord"], times["plain read"], at_most)
    case.add_ratio("torch / gradcoord", times["torch"], times["gradcoord"], at_least=at_least)
    # No norm can be faster than torch's by more than this.
    case.add_ratio("torch / plain read", times["torch"], times["plain read"])
    return case


def clip(
    title: str,
    gradients: list[Tensor],
    calls: dict[str, Callable[[], float | Tensor]],
    *,
    norm: float,
    turns: int,
    at_least: float,
) -> Case:
    """Each call returns `norm`, and clips the gradients. They are put back before every call."""
    originals = [gradient.clone() for gradient in gradients]

    def restore() -> None:
        torch._foreach_copy_(gradients, originals)

    def contender(name: str) -> Contender:
        milliseconds = timed(name, calls[name], norm, restore)
        milliseconds()
        expect(name, "a clipped norm", norm_of(gradients), MAX_NORM)
        return milliseconds

    case = Case(title)
    times = race(case, {name: contender(name) for name in calls}, turns)
    case.add_ratio("torch / gradcoord", times["torch"], times["gradcoord"], at_least=at_least)
    restore()
    return case


def normalise_and_clip(setup: Setup, source: str, gradients: list[Tensor]) -> Case:
    """Ours includes its round, with a coordinator that this process hosts."""
    parameters = parameters_for(gradients)
    named = {str(i): gradient for i, gradient in enumerate(gradients)}

    def theirs() -> Tensor:
        torch._foreach_div_(gradients, float(TOKENS))
        return torch.nn.utils.clip_grad_norm_(parameters, MAX_NORM, foreach=True)

    with gradcoord.connect(rank=0, world_size=1) as job:
        layout = job.declare([gradcoord.Shard(name, list(x.shape)) for name, x in named.items()])
        return clip(
            f"Normalise and clip GPT-2 small's gradients, float32, {source}",
            gradients,
            {
                "gradcoord": lambda: layout.finish_step(named, 1.0, TOKENS, max_norm=MAX_NORM).norm,
                "torch": theirs,
            },
            norm=norm_of(gradients) / TOKENS,
            turns=setup.pick(TURNS),
            at_least=1.6,
        )


def small_tensors(setup: Setup) -> Case:
    gradients = [torch.randn(256) for _ in range(2000)]
    parameters = parameters_for(gradients)
    return clip(
        "Clip 2,000 tensors of 256 elements",
        gradients,
        {
            "gradcoord": lambda: gradcoord.torch.clip_grad_norm_(parameters, MAX_NORM),
            "torch": lambda: torch.nn.utils.clip_grad_norm_(parameters, MAX_NORM, foreach=True),
        },
        norm=norm_of(gradients),
        turns=setup.pick(SMALL_TURNS),
        at_least=2,
    )


def one_read(setup: Setup, title: str, gradients: list[Tensor]) -> Cases:
    """The steps that need no write pass. torch's clip always makes one."""
    parameters = parameters_for(gradients)
    named = {str(i): gradient for i, gradient in enumerate(gradients)}
    wanted = norm_of(gradients)

    def compare(
        name: str, calls: dict[str, Callable[[], float | Tensor]], answer: float, target: float
    ) -> Case:
        case = Case(name)
        contenders = {who: timed(who.split(",")[0], call, answer) for who, call in calls.items()}
        times = race(case, contenders, setup.pick(TURNS))
        for who in list(calls)[1:]:
            case.add_ratio(f"torch / {who}", times["torch"], times[who], at_least=target)
        return case

    def clip_by(function: Callable[[list[Tensor], float], Tensor]) -> Callable[[], Tensor]:
        return lambda: function(parameters, 2 * wanted)

    stock = clip_by(functools.partial(torch.nn.utils.clip_grad_norm_, foreach=True))
    calls = {"torch": stock, "gradcoord": clip_by(gradcoord.torch.clip_grad_norm_)}
    returned = float(torch.tensor(wanted, dtype=gradients[0].dtype))
    yield compare(f"A clip that does not bite: {title}", dict(calls), returned, 2.5)

    def divide_and_clip() -> Tensor:
        torch._foreach_div_(gradients, 1.0)  # It costs what any weight does, and changes nothing.
        return stock()

    with gradcoord.connect(rank=0, world_size=1) as job:
        layout = job.declare([gradcoord.Shard(name, list(x.shape)) for name, x in named.items()])
        step = functools.partial(layout.finish_step, named, 1.0)
        yield compare(
            f"Normalise and clip with no write pass: {title}",
            {
                "torch": divide_and_clip,
                "gradcoord, fused": lambda: step(1, max_norm=wanted / 2, write=False).norm,
                "gradcoord, known weights": lambda: (
                    step(TOKENS, max_norm=2 * wanted, divisor=1).norm
                ),
            },
            wanted,
            3,
        )


def eighth_of_8b(setup: Setup) -> list[Tensor]:
    """One of eight ranks' shards of Llama 3 8B, in bfloat16: 2 GB."""
    width, hidden = 4096, 14336
    layer = [width * rows for rows in (width, 1024, 1024, width, hidden, hidden, hidden, 1, 1)]
    sizes = [128256 * width, 128256 * width, width, *layer * 32]
    shapes = [torch.empty(size // setup.pick(SHARDS), device="meta") for size in sizes]
    return repeated(torch.randn(PERIOD, dtype=torch.bfloat16), shapes)


def host_time(setup: Setup, count: int, mesh: DeviceMesh | None) -> Case:
    """The tensors are so short that all the time is the host's work for each, as on a GPU."""

    def placed(tensor: Tensor) -> Tensor:
        return tensor if mesh is None else DTensor.from_local(tensor, mesh, [Shard(0)])

    gradients = [torch.randn(16) for _ in range(count)]
    parameters = [torch.nn.Parameter(placed(torch.empty(16))) for _ in gradients]
    for parameter, gradient in zip(parameters, gradients, strict=True):
        parameter.grad = placed(gradient)
    return clip(
        f"Host time of a clip: {count:,} {'plain tensors' if mesh is None else 'DTensors'}",
        gradients,
        {
            "gradcoord": lambda: gradcoord.torch.clip_grad_norm_(parameters, MAX_NORM),
            "torch": lambda: torch.nn.utils.clip_grad_norm_(parameters, MAX_NORM, foreach=True),
        },
        norm=norm_of(gradients),
        turns=setup.pick(SMALL_TURNS),
        at_least=5,
    )


def host_times(setup: Setup) -> Cases:
    """With DTensors ours includes its round, with a coordinator that this process hosts."""
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group(
        "gloo", store=torch._C._distributed_c10d.HashStore(), rank=0, world_size=1
    )
    try:
        for mesh in (None, init_device_mesh("cpu", (1,))):
            for count in (300, 2000):
                yield host_time(setup, count, mesh)
    finally:
        gradcoord.torch.default_job().close()
        dist.destroy_process_group()


def run(setup: Setup) -> Cases:
    os.environ["GRADCOORD_THREADS"] = str(THREADS)
    torch.set_num_threads(THREADS)
    torch.manual_seed(1)
    yield small_tensors(setup)
    yield from host_times(setup)
    yield from one_read(setup, "an eighth of an 8B model, bfloat16", eighth_of_8b(setup))

    missing = gpt2.fetch(gpt2.SMALL)
    real = backward_pass()
    source = f"from {'an untrained' if missing else 'the pretrained'} model's backward pass"
    for dtype in DTYPES:
        yield norm(setup, source, [gradient.to(dtype) for gradient in real])
    case = normalise_and_clip(setup, source, real)
    case.skipped += [missing] if missing else []
    yield case
    yield from one_read(setup, f"GPT-2 small's gradients, float32, {source}", real)

    for dtype in DTYPES:
        yield norm(setup, "normal", repeated(torch.randn(PERIOD, dtype=dtype), real))
    yield normalise_and_clip(setup, "normal", repeated(torch.randn(PERIOD), real))
    for dtype in DTYPES:
        yield norm(setup, "whole range", repeated(whole_range(dtype), real), is_worst=True)
