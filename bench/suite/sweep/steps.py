"""The rows of one process's gradients: clips, layouts, windows and their files."""

import copy
import functools
import itertools
import math
import os
import pickle
import tempfile
import time
from collections.abc import Callable
from fractions import Fraction
from pathlib import Path
from types import SimpleNamespace
from typing import Any, Literal

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed import checkpoint

import gradcoord
from gradcoord.torch import Epoch, Stepper, clip_grad_norm_, run_elastic

from .table import Pair, Place, Work, row

Named = dict[str, Tensor]
TINY = 1e-3  # A limit that the gradients are over.


def gradients(calls: str, peer: str) -> Callable[[Callable[[Named, Place], Pair]], None]:
    """Two rows: a few large tensors, and many small ones."""

    def add(make: Callable[[Named, Place], Pair]) -> None:
        @row(f"{calls}, by size", peer, "elements in each of 8 tensors", 8, 200_000)
        def _(size: int, place: Place) -> Pair:
            return make({str(i): torch.ones(size) for i in range(8)}, place)

        @row(f"{calls}, by number", peer, "tensors of 256", 2, 300)
        def _(count: int, place: Place) -> Pair:
            return make({str(i): torch.ones(256) for i in range(count)}, place)

    return add


def declared(named: Named, place: Place) -> gradcoord.Layout:
    return place.job.declare([gradcoord.Shard(name, each.shape) for name, each in named.items()])


def holding(named: Named) -> list[Tensor]:
    parameters = [each.detach().requires_grad_() for each in named.values()]
    for parameter in parameters:
        parameter.grad = parameter.detach().clone()
    return parameters


def clipping(calls: str, ours: Callable[[Named, Place], Callable[[float], object]]) -> None:
    @gradients(calls, "torch's clip")
    def _(named: Named, place: Place) -> Pair:
        theirs, clip, limit = holding(named), ours(named, place), [1.0, 1.0]

        def lower(side: int) -> float:
            limit[side] *= 0.99  # So that each call has something to clip.
            return limit[side]

        def plain() -> None:
            nn.utils.clip_grad_norm_(theirs, lower(1), foreach=True)

        return lambda: clip(lower(0)), plain


clipping("clip", lambda named, _: functools.partial(gradcoord.clip, named))
clipping("clip_grad_norm_", lambda named, _: functools.partial(clip_grad_norm_, holding(named)))
clipping("Layout.clip", lambda named, place: functools.partial(declared(named, place).clip, named))


@gradients("Layout.measure", "torch's norm")
def _(named: Named, place: Place) -> Pair:
    layout, tensors = declared(named, place), list(named.values())
    return (
        lambda: layout.measure(named).norm,
        lambda: float(nn.utils.get_total_norm(tensors, foreach=True)),
    )


@gradients("Layout.finish_step, check_balance and Balance.add", "torch's sums, divide and clip")
def _(named: Named, place: Place) -> Pair:
    layout, theirs = declared(named, place), holding(named)
    balance, plain_gradients = (
        layout.check_balance(period=1),
        [p.grad for p in theirs if p.grad is not None],
    )

    def ours() -> None:
        for name, gradient in named.items():
            balance.add(name, gradient)
        layout.finish_step(named, 1.0, 1.001)

    def plain() -> None:
        torch.stack([each.sum() for each in plain_gradients])
        torch._foreach_div_(plain_gradients, 1.001)
        nn.utils.clip_grad_norm_(theirs, 1.0, foreach=True)

    return ours, plain


@gradients("Accumulator.step, backward_sum, flush and reset", "torch's add, divide and clip")
def _(named: Named, _: Place) -> Pair:
    accumulator = gradcoord.Accumulator({name: len(each) for name, each in named.items()})
    tensors, theirs = list(named.values()), holding(named)
    sums = [p.grad for p in theirs if p.grad is not None]

    def ours() -> float:
        accumulator.reset()
        accumulator.step(named, 1.0, 1.0)
        accumulator.backward_sum(1.0, 1.0, lambda _: named)
        result = accumulator.flush()
        return math.nan if result is None else result.norm

    def plain() -> float:
        torch._foreach_copy_(sums, tensors)
        torch._foreach_add_(sums, tensors)
        torch._foreach_div_(sums, 2.0)
        return float(nn.utils.clip_grad_norm_(theirs, 1.0, foreach=True))

    return ours, plain


def write(value: object, path: Path, dump: Callable[[Any, Any], object] = torch.save) -> None:
    with open(path, "wb") as file:
        dump(value, file)
        file.flush()
        os.fsync(file.fileno())


def saving(owner: str, filled: Callable[[Named, Place], Stepper | gradcoord.Accumulator]) -> None:
    @gradients(f"{owner}.save", "torch.save and fsync")
    def _(named: Named, place: Place) -> Pair:
        save = functools.partial(filled(named, place).save, place.folder / "ours")
        return save, lambda: write(named, place.folder / "plain")

    @gradients(f"{owner}.restore", "torch.load")
    def _(named: Named, place: Place) -> Pair:
        (window := filled(named, place)).save(place.folder / "ours")
        write(named, place.folder / "plain")
        return (
            lambda: window.restore(place.folder / "ours"),
            lambda: named.update(torch.load(place.folder / "plain")),
        )


def half_filled(named: Named, _: Place) -> gradcoord.Accumulator:
    accumulator = gradcoord.Accumulator({name: len(each) for name, each in named.items()})
    accumulator.step(named, 1.0, 1.0)
    return accumulator


def in_window(named: Named, place: Place) -> Stepper:
    stepper = Stepper(model := nn.ParameterList(named.values()), job=place.job)
    stepper.backward(torch.stack([each.sum() for each in model]).sum(), 1)
    return stepper


saving("Accumulator", half_filled)
saving("Stepper", in_window)


@row(
    "Group.declare, Layout.save and restore_layout",
    "all_gather_object and a pickle",
    "shards",
    2,
    300,
    ranks=2,
)
def _(count: int, place: Place) -> Pair:
    shards = [gradcoord.Shard(f"layers.{i}.weight", (64, 64), replicas=2) for i in range(count)]
    our_file, plain_file = (place.folder / f"{side}.{place.job.rank}" for side in ("ours", "plain"))

    def ours() -> None:
        place.job.declare(shards).save(our_file)
        place.job.restore_layout(our_file)

    def plain() -> None:
        dist.all_gather_object([shards] * 2, shards)
        write(shards, plain_file, pickle.dump)
        dist.all_gather_object([shards] * 2, pickle.loads(plain_file.read_bytes()))

    return ours, plain


@row("LossTotals.add, merge, to_bytes and from_bytes", "fractions", "additions", 2, 300)
def _(count: int, _: Place) -> Pair:
    values = torch.rand(count).tolist()

    def ours() -> float:
        totals = gradcoord.LossTotals()
        for value in values:
            totals.add(value, value, 1)
        totals.merge(gradcoord.LossTotals.from_bytes(totals.to_bytes()))
        return totals.loss_sum + totals.weight

    return ours, lambda: 2 * float(sum(map(Fraction, values)) + sum(map(Fraction, values)))


@row("LossTotals.add_terms and Group.complete_loss", "torch's masked sums", "terms", 8, 400_000)
def _(count: int, place: Place) -> Pair:
    values, weights, valid = torch.rand(count), torch.rand(count), torch.arange(count) % 256 < 200
    return (
        lambda: place.job.complete_loss(values, weights, valid).global_mean,
        lambda: float((values * valid).sum() / (weights * valid).sum()),
    )


def training(
    model: nn.Module,
    batches: list[Tensor],
    place: Place,
    wrap: Callable[[nn.Module], nn.Module] = lambda each: each,
    finish: Callable[[Stepper], gradcoord.StepResult] = Stepper.finish,
) -> Pair:
    """A step, which gives its norm. It takes the Stepper's ways to run a backward in turn."""
    ours, stock = wrap(model), wrap(copy.deepcopy(model))
    stepper = Stepper(ours, TINY, job=place.job)
    ways: list[Callable[[Tensor], object]] = [
        lambda loss: stepper.backward(loss, 1),
        lambda loss: stepper.backward_sum(loss, 1),
        lambda loss: stepper.backward_sum_async(loss, 1).finish(),
        lambda loss: stepper.record(loss, 1).backward(),  # type: ignore[no-untyped-call]
    ]

    def step() -> float:
        ours.zero_grad()
        for index, batch in enumerate(stepper.window(batches)):
            ways[index % len(ways)](ours(batch).square().sum())
        return finish(stepper).norm

    def plain() -> float:
        stock.zero_grad()
        for batch in batches:
            (stock(batch).square().sum() / len(batches)).backward()
        found = [p.grad for p in stock.parameters() if p.grad is not None]
        values = [each.coalesce().values() if each.is_sparse else each for each in found]
        norm = nn.utils.get_total_norm(values, foreach=True)
        torch._foreach_mul_(values, TINY / norm)
        return float(norm)

    return step, plain


STEP = "Stepper.window, backward and finish"


def layered(calls: str, finish: Callable[[Stepper], gradcoord.StepResult]) -> None:
    def make(width: int, layers: int, place: Place) -> Pair:
        model = nn.Sequential(*(nn.Linear(width, width) for _ in range(layers)))
        return training(model, [torch.randn(32, width)] * 2, place, finish=finish)

    peer = "the stock recipe"
    row(f"{calls}, by size", peer, "layers of 512", 1, 3)(functools.partial(make, 512))
    row(f"{calls}, by number", peer, "layers of 16", 1, 50)(functools.partial(make, 16))


layered(STEP, Stepper.finish)
# On a CPU it is over when it returns. scripts/gpu-check times it on a stream.
layered("Stepper.finish_async and PendingStep.result", lambda each: each.finish_async().result())


@row("Job.phase", "a line in a status file", "steps", 1, 100)
def _(steps: int, place: Place) -> Pair:
    """Both let another process see where a step is, and keep the time."""
    phases: list[Literal["data", "forward", "backward"]] = ["data", "forward", "backward"]

    def ours() -> None:
        for step, phase in itertools.product(range(steps), phases):
            place.job.phase(phase, step=step if phase == "data" else None)

    def plain() -> None:
        with open(place.folder / "status", "wb", buffering=0) as file:
            for step, phase in itertools.product(range(steps), phases):
                os.pwrite(file.fileno(), f"{step} {phase} {time.monotonic()}".encode(), 0)

    return ours, plain


@row(
    "Stepper.backward_sum, backward_sum_async and record", "the stock recipe", "microbatches", 4, 8
)
def _(count: int, place: Place) -> Pair:
    return training(nn.Linear(512, 512), [torch.randn(64, 512)] * count, place)


def sparse(ranks: int, wrap: Callable[[nn.Module], nn.Module]) -> None:
    @row(
        f"{STEP} of a sparse embedding", "the stock recipe", "rows of 250,000", 8, 4096, ranks=ranks
    )
    def _(rows: int, place: Place) -> Pair:
        table = nn.Embedding.from_pretrained(torch.ones(250_000, 64), freeze=False, sparse=True)  # type: ignore[no-untyped-call]
        return training(table, [torch.randint(250_000, (rows,))], place, wrap)


sparse(1, lambda each: each)
sparse(2, nn.parallel.DistributedDataParallel)


@row(
    "Stepper and its close, with a name or pattern for each parameter",
    "one pattern",
    "layers",
    2,
    60,
)
def _(layers: int, place: Place) -> Pair:
    model = nn.ModuleList(nn.Linear(2, 2) for _ in range(layers))
    names = [name for i in range(layers) for name in (f"{i}.weight", f"{i}.b*")]
    return (
        lambda: Stepper(model, distinct=names, job=place.job).close(),
        lambda: Stepper(model, distinct=["*"], job=place.job).close(),
    )


def cursor(form: str, order: Callable[[int], object]) -> None:
    @row(
        f"run_elastic and Epoch.steps, with an order as {form}",
        "a pickle at each step",
        "samples",
        10,
        128_116,
    )
    def _(count: int, place: Place) -> Pair:
        state, steps = {"order": order(count)}, 20
        sampler = SimpleNamespace(state_dict=lambda: state, load_state_dict=state.update)
        runs = itertools.count()

        def train(epoch: Epoch) -> None:
            list(epoch.steps(steps, sampler=sampler))

        def ours() -> None:
            name = f"{place.job.name}, {form}, {count}, {next(runs)}"
            run_elastic(train, min_workers=1, max_workers=1, address=place.job.address, job=name)

        def plain() -> None:
            for _ in range(steps):
                pickle.dumps(state)

        return ours, plain


cursor("a list", lambda count: list(range(count)))
cursor("batches", lambda count: [list(range(i, i + 10)) for i in range(0, count, 10)])


@row(
    "run_elastic with a checkpoint, written and then loaded",
    "torch's distributed checkpoint",
    "layers of 512",
    1,
    8,
)
def _(layers: int, place: Place) -> Pair:
    runs = itertools.count()
    model = nn.Sequential(*(nn.Linear(512, 512) for _ in range(layers)))

    def train(epoch: Epoch) -> None:
        list(epoch.steps(1, model=model))

    def ours() -> None:
        with tempfile.TemporaryDirectory(dir=place.folder) as folder:
            for _ in range(2):
                name = f"{place.job.name}, {layers}, {next(runs)}"
                run_elastic(
                    train,
                    min_workers=1,
                    max_workers=1,
                    checkpoint=folder,
                    address=place.job.address,
                    job=name,
                )

    def plain() -> None:
        with tempfile.TemporaryDirectory(dir=place.folder) as folder:
            for call in (checkpoint.save, checkpoint.load):  # type: ignore[attr-defined]
                dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)  # type: ignore[attr-defined]
                call(model.state_dict(), checkpoint_id=folder)
                dist.destroy_process_group()

    return ours, plain


@row("huggingface.Trainer.train", "Hugging Face's", "layers of 128", 1, 1)
def _(layers: int, place: Place) -> Pair:
    import transformers

    from gradcoord.torch.huggingface import Trainer

    transformers.logging.set_verbosity_error()  # type: ignore[no-untyped-call]
    config = transformers.GPT2Config(vocab_size=256, n_embd=128, n_layer=layers, n_head=2)
    data = [{"input_ids": each, "labels": each} for each in torch.randint(256, (4, 64))]
    arguments = transformers.TrainingArguments(
        str(place.folder),
        max_steps=2,
        per_device_train_batch_size=2,
        save_strategy="no",
        use_cpu=True,
        disable_tqdm=True,
    )

    def train(kind: type[transformers.Trainer]) -> Work:
        trainer = kind(transformers.GPT2LMHeadModel(config), arguments, train_dataset=data)
        trainer.remove_callback(transformers.PrinterCallback)
        return lambda: trainer.train() and None

    return train(Trainer), train(transformers.Trainer)
