"""Losses on real processes, against one float64 process on the whole batch."""

import itertools
import math

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FSDPModule, fully_shard
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel

import gradcoord
import gradcoord.torch
from gradcoord.torch import losses

from loss_models import OBJECTIVES, Model, examples, reference
from ranks import run_ranks

MAX_NORM = 0.05
CASES = list(itertools.product(OBJECTIVES, ["padded", "packed"], ["ddp", "fsdp"], ["sum", "mean"]))


def whole(tensor):
    return (tensor.full_tensor() if isinstance(tensor, DTensor) else tensor).detach()


def sum_bucket(_, bucket):
    future = dist.all_reduce(bucket.buffer(), async_op=True).get_future()
    return future.then(lambda done: done.value()[0])


def make_engine_sum(model):
    if isinstance(model, DistributedDataParallel):
        model.register_comm_hook(None, sum_bucket)
    for module in model.modules():
        if isinstance(module, FSDPModule):
            module.set_gradient_divide_factor(1)
            module.set_force_sum_reduction_for_comms(True)


def train(rank, mesh, objective, batching, engine, route):
    model = wrapped = Model(objective)
    if engine == "ddp":
        # It must find the graph inside the terms that forward returns.
        wrapped = DistributedDataParallel(model, find_unused_parameters=batching == "packed")
    else:
        fully_shard(model.attention, mesh=mesh)
        fully_shard(model, mesh=mesh)
    batch, packed = examples()[rank], batching == "packed"
    if route == "sum":
        stepper = gradcoord.torch.Stepper(wrapped, max_norm=MAX_NORM)
        for each in stepper.window([batch]):
            stepper.backward(wrapped(each, packed))
        result = stepper.finish()
        loss, norm, count = result.loss, result.norm, result.count
    else:
        make_engine_sum(wrapped)
        completed = wrapped(batch, packed).complete()
        completed.mean().backward()
        norm = gradcoord.torch.clip_grad_norm_(model.parameters(), MAX_NORM).item()
        loss, count = completed.global_mean(), completed.global_count
    return loss, norm, count, {name: whole(each.grad) for name, each in model.named_parameters()}


def failure(call):
    try:
        call()
    except gradcoord.Error as error:
        return type(error).__name__, error.ranks, str(error)


def completions(rank):
    found = {}
    values = torch.tensor([[4.0], [2.0**60, 6, -(2.0**60)], [math.nan]][rank], requires_grad=True)
    done = losses.Terms(values, valid=~values.isnan()).complete(tag="eval")
    found["totals"] = done.local_weight, done.global_sum, done.global_weight, done.global_count
    found["mean"] = done.global_mean(), torch.autograd.grad(done.mean(), values)[0].tolist()

    values = torch.tensor([3.0, math.inf * rank], requires_grad=True)
    done = losses.Terms(values, torch.zeros(2)).complete()
    found["no weight"] = done.mean().item(), torch.autograd.grad(done.mean(), values)[0].tolist()

    values = torch.tensor([[1.0, 5], [2, 5]], requires_grad=True)
    group = gradcoord.torch.default_job().group(f"data{rank % 2}", range(rank % 2, 3, 2))
    done = losses.Terms(values[:, 0] * (rank + 1)).complete(group)
    window = torch.tensor(6.0, requires_grad=True)
    share = done.normalized(window)
    share.backward()
    found["group"] = done.global_mean(), share.item(), window.grad, done.normalized(0).item()
    found["bad window"] = failure(lambda: done.normalized(-1))

    terms = losses.Terms(torch.ones(2), torch.tensor([1.0, -1 if rank == 1 else 1]))
    found["negative"] = failure(terms.complete)
    terms = losses.Terms(torch.ones(2))
    if rank == 2:
        terms.values.resize_(3)
    found["resized"] = failure(terms.complete)
    found["afterwards"] = losses.Terms(torch.ones(2)).complete().global_count
    return found


class ShardedHead(nn.Linear):
    def forward(self, hidden, labels):
        return losses.causal_cross_entropy(hidden, self.weight, labels, bias=self.bias)


def head_case(kind=nn.Linear):
    torch.manual_seed(0)
    return kind(4, 7), torch.randn(5, 4, requires_grad=True), torch.randint(7, (5,))


def held_heads(mesh):
    """Every rank has the same tokens, and FSDP2 averages, so gradients are one process's."""
    found = {}
    head, hidden, labels = head_case()
    head = parallelize_module(head, mesh, ColwiseParallel())
    found["tensor parallel refused"] = failure(
        lambda: losses.causal_cross_entropy(hidden, head, labels)
    )
    weight, bias = head.weight.full_tensor(), head.bias.full_tensor()
    losses.causal_cross_entropy(hidden, weight, labels, bias=bias).sum().backward()
    found["tensor parallel"] = [whole(each.grad) for each in (hidden, *head.parameters())]

    head, hidden, labels = head_case(ShardedHead)
    fully_shard(head, mesh=mesh, reshard_after_forward=True)
    found["fsdp refused"] = failure(lambda: losses.causal_cross_entropy(hidden, head, labels))
    head(hidden, labels).sum().backward()
    found["fsdp"] = [whole(each.grad) for each in (hidden, *head.parameters())]
    found["terms refused"] = failure(lambda: losses.Terms(head.bias))
    return found


def averaged_means(rank, mesh):
    """Rank r has r + 1 terms of the value `(r + 1) * weight`, so the mean's gradient is 14 / 6."""
    found = {}

    def run(wrap, backward):
        layer = nn.Linear(1, 3, bias=False)
        model = wrap(layer)
        done = losses.Terms(model(torch.full((rank + 1, 1), rank + 1.0))[:, 0]).complete()
        return failure(lambda: backward(done)) or whole(layer.weight.grad)[0].item()

    def hooked(layer):
        model = DistributedDataParallel(layer)
        model.register_comm_hook(None, allreduce_hook)
        return model

    engines = {
        "ddp": DistributedDataParallel,
        "hooked": hooked,
        "fsdp": lambda layer: fully_shard(layer, mesh=mesh),
    }
    for name, wrap in engines.items():
        found[name] = [
            run(wrap, lambda done: done.mean().backward()),
            run(wrap, lambda done: (done.normalized(6) + torch.ones(())).backward()),
            run(wrap, lambda done: (1024 * 3 * done.normalized(6 * 1024)).backward()),
            run(wrap, lambda done: (3 * done.normalized(2) / 3).backward()),
            run(wrap, lambda done: (3 * done.mean()).backward()),
            run(wrap, lambda done: done.mean(averaged_over=3).backward()),
            run(wrap, lambda done: (2 * done.normalized(12, averaged_over=3)).backward()),
        ]
        with pytest.warns(UserWarning, match="unless the factor.*averaged_over=3"):
            run(wrap, lambda done: (1024 * done.mean()).backward())
    model = DistributedDataParallel(nn.Linear(1, 1))
    share = losses.Terms(model.module(torch.ones(1))).complete().mean()
    found["not summed"] = torch.autograd.grad(share, model.module.bias)[0].item()
    found["another model"] = run(lambda layer: layer, lambda done: done.mean().backward())
    return {"averaged": found}


def everything(rank):
    mesh = init_device_mesh("cpu", (3,))
    trained = {case: train(rank, mesh, *case) for case in CASES}
    return trained | completions(rank) | held_heads(mesh) | averaged_means(rank, mesh)


@pytest.fixture(scope="module")
def ranks():
    return run_ranks(everything, 3)


@pytest.mark.parametrize("case", CASES, ids="-".join)
def test_uneven_ranks_train_as_the_whole_batch_would(ranks, case, record_property):
    loss, norm, count, gradients = reference(case[0], MAX_NORM)
    assert norm > 2 * MAX_NORM
    for found_loss, found_norm, found_count, found in (rank[case] for rank in ranks):
        errors = {name: (found[name] - g).norm() / g.norm() for name, g in gradients.items()}
        errors.update(loss=abs(found_loss / loss - 1), norm=abs(found_norm / norm - 1))
        record_property("errors", {name: float(error) for name, error in errors.items()})
        assert all(error < 1e-5 for error in errors.values()), errors
        assert found_count == count


@pytest.mark.parametrize(("engine", "name"), [("ddp", "DDP"), ("hooked", "DDP"), ("fsdp", "FSDP2")])
def test_a_mean_under_an_engine_that_averages_is_right_or_refused(ranks, engine, name):
    for rank in ranks:
        plain, added, *right = rank["averaged"][engine]
        for kind, _, message in (plain, added):
            assert kind == "ArgumentError" and f"{name} would divide its gradients by 3" in message
        assert right == pytest.approx([14 / 6] * 5)


def test_a_mean_whose_gradients_no_engine_averages_is_not_refused(ranks):
    assert [rank["averaged"]["not summed"] for rank in ranks] == pytest.approx([1 / 3] * 3)
    found = [rank["averaged"]["another model"] for rank in ranks]
    assert found == pytest.approx([1 / 6, 4 / 6, 9 / 6])


def test_totals_are_exact_and_the_mean_is_over_all_ranks(ranks):
    assert [rank["totals"] for rank in ranks] == [(1, 10, 4, 4), (3, 10, 4, 4), (0, 10, 4, 4)]
    assert [rank["mean"] for rank in ranks] == [(2.5, [0.25]), (2.5, [0.25] * 3), (2.5, [0])]


def test_no_weight_gives_a_connected_zero_even_from_nan(ranks):
    assert [rank["no weight"] for rank in ranks] == [(0, [0, 0])] * 3


def test_a_group_completes_alone_and_no_derivative_reaches_the_windows_weight(ranks):
    assert [rank["group"] for rank in ranks] == [(3, share, None, 0) for share in (0.5, 1, 1.5)]
    assert "`weight` is -1.0" in ranks[0]["bad window"][2]


@pytest.mark.parametrize(
    ("case", "culprit", "cause"), [("negative", 1, "normalizer"), ("resized", 2, "loss terms")]
)
def test_one_ranks_bad_terms_fail_that_round_on_all(ranks, case, culprit, cause):
    for rank in ranks:
        kind, culprits, message = rank[case]
        assert (kind, culprits) == ("ArgumentError", [culprit]) and cause in message
        assert rank["afterwards"] == 6


@pytest.mark.parametrize("holder", ["tensor parallel", "fsdp"])
def test_a_dtensor_head_is_refused_with_a_remedy_that_works(ranks, holder):
    head, hidden, labels = head_case()
    nn.functional.cross_entropy(head(hidden)[:-1], labels[1:], reduction="sum").backward()
    for rank in ranks:
        assert "`head` is held as a DTensor" in rank[f"{holder} refused"][2]
        torch.testing.assert_close(rank[holder], [hidden.grad, head.weight.grad, head.bias.grad])
        assert "`values` is a DTensor" in rank["terms refused"][2]
