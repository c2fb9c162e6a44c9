"""The rows of two ranks' rounds and collectives, beside torch.distributed on Gloo."""

import itertools
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

import gradcoord
from gradcoord.torch import Scope, Stepper, engine_intact, guard

from .table import Pair, Place, row

serial = itertools.count()


def reduced(
    values: list[float], operation: dist.ReduceOp.RedOpType = dist.ReduceOp.SUM
) -> list[float]:
    dist.all_reduce(tensor := torch.tensor(values, dtype=torch.float64), operation)
    return tensor.tolist()


@row("Group.all_reduce", "Gloo", "values", 1, 409, ranks=2)
def _(count: int, place: Place) -> Pair:
    values = (torch.randn(count, dtype=torch.float64) * (place.job.rank + 0.3)).tolist()
    return lambda: place.job.all_reduce(values), lambda: reduced(values)


@row("Group.all_gather", "Gloo", "values", 1, 409, ranks=2)
def _(count: int, place: Place) -> Pair:
    values = (torch.randn(count, dtype=torch.float64) + place.job.rank).tolist()

    def plain() -> list[list[float]]:
        whole = torch.empty(2 * count, dtype=torch.float64)
        dist.all_gather_into_tensor(whole, torch.tensor(values, dtype=torch.float64))
        return whole.view(2, count).tolist()

    return lambda: place.job.all_gather(values), plain


def repeated(
    calls: str,
    peer: str,
    ours: Callable[[gradcoord.Job], object],
    plain: Callable[[], object],
    usual: int = 10,
) -> None:
    @row(calls, peer, "calls", 1, usual, ranks=2)
    def _(count: int, place: Place) -> Pair:
        def each(work: Callable[[], object]) -> None:
            for _ in range(count):
                work()

        return lambda: each(lambda: ours(place.job)), lambda: each(plain)


def guarded(job: gradcoord.Job) -> None:
    with guard(job):
        dist.all_reduce(torch.ones(100_000))


def subgroup() -> None:
    group = dist.new_group()
    dist.barrier()  # Or one rank would close it while the other connects.
    dist.destroy_process_group(group)


repeated("Group.barrier", "Gloo", lambda job: job.barrier(), dist.barrier)
repeated(
    "guard of an all-reduce", "no guard", guarded, lambda: dist.all_reduce(torch.ones(100_000)), 4
)
repeated("engine_intact", "Gloo", engine_intact, lambda: reduced([0.0], dist.ReduceOp.MAX))
repeated("Job.group", "new_group", lambda job: job.group(str(next(serial)), [0, 1]), subgroup, 1)
repeated("Job.rejoin", "new_group", lambda job: job.rejoin(), subgroup, 1)


@row("Job.set_key and get_key", "torch's TCPStore", "bytes", 8, 100_000, ranks=2)
def _(size: int, place: Place) -> Pair:
    job, value = place.job, "v" * size
    store = dist.TCPStore("127.0.0.1", 0, is_master=True)  # type: ignore[attr-defined]
    keys = (f"{job.rank} {size} {index}" for index in itertools.count())

    def ours() -> int:
        job.set_key(key := next(keys), value)
        return len(job.get_key(key))

    def plain() -> int:
        store.set(key := next(keys), value)
        return len(store.get(key))

    return ours, plain


@row("Group.agree_scope", "all_gather_object", "records", 2, 400, ranks=2)
def _(count: int, place: Place) -> Pair:
    records = [gradcoord.ScopeRecord("gather", "data", False, [i - 1][:i]) for i in range(count)]
    return lambda: place.job.agree_scope(
        records
    ), lambda: dist.all_gather_object([records] * 2, records) and None


@row("Stepper and its close", "making DDP's wrapper", "layers of 256", 1, 30, ranks=2)
def _(layers: int, place: Place) -> Pair:
    ours, theirs = (nn.Sequential(*(nn.Linear(256, 256) for _ in range(layers))) for _ in range(2))
    wrapped = nn.parallel.DistributedDataParallel(ours)

    def plain() -> None:
        nn.parallel.DistributedDataParallel(theirs)

    return lambda: Stepper(wrapped, job=place.job).close(), plain


def scoped(
    calls: str, ours: Callable[[Scope, Tensor], Tensor], plain: Callable[[Tensor], Tensor]
) -> None:
    """Both are a layer of a residual stream."""

    def make(rows: int, layers: int, place: Place) -> Pair:
        leaf = torch.randn(rows, 256, requires_grad=True)

        def forward(layer: Callable[[Tensor], Tensor]) -> Tensor:
            x = leaf
            for _ in range(layers):
                x = x + 0.001 * layer(x)
            return x.sum()

        def in_scope() -> Tensor:
            with Scope(place.job) as scope:
                loss = scope.complete(forward(lambda x: ours(scope, x)))
                return torch.autograd.grad(loss, leaf)[0]

        return in_scope, lambda: torch.autograd.grad(forward(plain), leaf)[0]

    peer = "Gloo in an autograd Function"
    row(f"{calls}, by size", peer, "rows of 256", 2, 500, ranks=2)(lambda n, p: make(n, 1, p))
    row(f"{calls}, by number", peer, "layers of 512 rows", 1, 3, ranks=2)(
        lambda n, p: make(512, n, p)
    )


def there_and_back(scope: Scope, x: Tensor) -> Tensor:
    return scope.send_back(*scope.all_to_all(x, [len(x) // 2] * 2, "experts"))


class Collective(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, call: Any, adjoint: Any, rows: int) -> Tensor:  # noqa: ANN401
        ctx.adjoint, ctx.shape = adjoint, x.shape
        call(result := x.new_empty(rows, x.shape[1]), x)
        return result

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:  # noqa: ANN401
        ctx.adjoint(result := gradient.new_empty(ctx.shape), gradient.contiguous())
        return result, None, None, None


def gathered(x: Tensor) -> Tensor:
    whole: Tensor = Collective.apply(
        x, dist.all_gather_into_tensor, dist.reduce_scatter_tensor, 2 * len(x)
    )
    return whole[: len(x)]


def exchanged(x: Tensor) -> Tensor:
    send = dist.all_to_all_single
    send(counts := torch.empty(2, dtype=torch.int64), torch.tensor([len(x) // 2] * 2))
    for rows in (int(counts.sum()), len(x)):
        x = Collective.apply(x, send, send, rows)
    return x


scoped("Scope.gather and complete", lambda scope, x: scope.gather(x, "rows")[: len(x)], gathered)
scoped("Scope.all_to_all and send_back", there_and_back, exchanged)
