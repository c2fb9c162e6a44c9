"""The balance check: faults planted in real engines are caught, and healthy runs never are."""

import random
import re

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import Shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel as Ddp
from torch.utils.checkpoint import checkpoint

from gradcoord import BalanceError, ReplicaError
from gradcoord.torch import Stepper

from ranks import run_ranks
from stepper_support import (
    MAX_NORM,
    Model,
    Reference,
    batches,
    everyone,
    failure_of,
    loss_of,
    run_window,
)

FAULTY_STEP = 5


def sharded(model, mesh=None, **options):
    mesh = mesh or init_device_mesh("cpu", (dist.get_world_size(),))
    for module in (*model.blocks, model):
        fully_shard(module, mesh=mesh, **options)
    return model


class FaultyEngine:
    """Stands in for the collective with which DDP or FSDP2 sums, and spoils what it delivers."""

    def __init__(self, patch):
        self.fault, self.calls, self.history = None, 0, {}
        for name in ("all_reduce", "reduce_scatter_tensor", "reduce_scatter_single"):
            if hasattr(dist, name):
                patch.setattr(dist, name, self.through(getattr(dist, name)))

    def through(self, collective):
        def call(*arguments, **keywords):
            work = collective(*arguments, **keywords)
            if work is not None:
                work.wait()
            self.spoil(arguments[0] if arguments else keywords["output"])
            return work

        return call

    def spoil(self, delivered):
        self.calls += 1
        earlier = self.history.get(self.calls)
        self.history[self.calls] = delivered.clone()
        if self.fault == "averages":
            delivered /= dist.get_world_size()
        elif self.fault == "drops a bucket" and self.calls == 2:
            delivered.zero_()
        elif self.fault == "keeps a stale bucket" and self.calls == 2:
            delivered.copy_(earlier)
        elif self.fault == "swaps two pieces" and self.calls == 2:
            delivered.copy_(delivered.roll(len(delivered) // 2))


FAULTS = ["averages", "drops a bucket", "keeps a stale bucket", "swaps two pieces"]


def plant(rank):
    found = {}
    with pytest.MonkeyPatch.context() as patch:
        engine = FaultyEngine(patch)
        for kind in ("ddp", "fsdp"):
            for dtype in (torch.float32, torch.bfloat16):
                model = Model(dtype)
                wrapped = Ddp(model, bucket_cap_mb=2e-4) if kind == "ddp" else sharded(model)
                stepper = Stepper(wrapped)

                def step(number, fault=None, stepper=stepper, wrapped=wrapped):
                    engine.fault, engine.calls = fault, 0
                    return run_window(stepper, wrapped, batches(number, rank))

                for number in range(FAULTY_STEP):
                    step(number)
                for number, fault in enumerate(FAULTS, FAULTY_STEP):
                    found[kind, dtype, fault] = failure_of(step, number, fault)
                    for healthy in (20, 21):  # DDP orders its buckets anew after an error.
                        assert step(healthy).finite
    return found


@pytest.fixture(scope="module")
def planted():
    return run_ranks(plant, 2)


@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("engine", ["ddp", "fsdp"])
def test_a_fault_of_the_engine_fails_its_own_step_on_every_rank(planted, engine, dtype, fault):
    first, second = (each[engine, dtype, fault] for each in planted)
    assert first == second and first[0] == "BalanceError"
    assert re.search(r'gradient of partition "[a-z0-9.]+" is not what backward', first[1])
    assert ("averages" in first[1]) == (fault == "averages")


def in_rotation(rank):
    model = Model()
    wrapped = sharded(model)
    stepper = Stepper(wrapped, balance_period=4)
    for step in range(3):
        run_window(stepper, wrapped, batches(step, rank))

    def steps_unnoticed(parameter):
        for delay in range(4):
            for each in stepper.window(batches(0, rank, 1)):
                stepper.backward(*loss_of(wrapped, each))
            parameter.grad /= 2
            try:
                stepper.finish()
            except BalanceError:
                return delay
        return 4

    return [steps_unnoticed(p) for p in model.parameters() if p.requires_grad]


def test_in_rotation_a_fault_in_any_one_parameter_is_caught_within_the_period():
    for delays in run_ranks(in_rotation, 2):
        assert 0 < max(delays) < 4


def cleared_on_one_rank(rank):
    model = Model()
    wrapped = Ddp(model)
    stepper = Stepper(wrapped)
    with wrapped.no_sync():
        stepper.backward(*loss_of(wrapped, batches(0, rank)[0]))
    if rank == 1:
        model.head.zero_grad()
    return failure_of(stepper.finish)


def test_a_rank_that_lost_its_own_gradient_is_named():
    for kind, text, ranks in run_ranks(cleared_on_one_rank, 3):
        assert (kind, ranks) == ("BalanceError", [1])
        assert '"head.weight"' in text and "-1 times what rank 1" in text


def test_an_optimizer_in_backward_and_an_edit_are_errors_unless_declared():
    def step(**options):
        model = Model()
        model.gain.register_post_accumulate_grad_hook(lambda p: setattr(p, "grad", None))
        return run_window(Stepper(model, **options), model, batches(0, 0))

    with pytest.raises(BalanceError, match=r'"gain".*ratio of 0.*optimizer that runs in backward'):
        step()
    assert step(edited=["gain"]).warning == step(balance_check="off").warning == ""
    assert '"gain"' in step(balance_check="warn").warning


def test_hooks_and_backwards_of_the_callers_own_count_and_autograd_grad_does_not():
    model, reference = Model(), Reference()
    stepper = Stepper(model, MAX_NORM)
    for each in (model, reference.model):
        each.head.weight.register_hook(lambda gradient: gradient.triu())
    for step in range(2):
        first, second, third = batches(step, 0)
        for each in (first, second):
            loss_sum, weight = loss_of(model, each)
            torch.autograd.grad(loss_sum, [model.gain, model.head.weight], retain_graph=True)
            if each is first:
                loss_sum.backward()
            stepper.backward(loss_sum, weight) if each is second else stepper.record(0, 0)
        model.to(torch.float64).to(torch.float32)  # torch then makes new nodes for the parameters.
        stepper.record(*loss_of(model, third)).backward()
        weight = loss_of(model, first)[1]
        stepper.record(loss_of(model, first)[0].item(), weight)
        reference.step([first, second, third]).compare(stepper.finish(), model)


@pytest.mark.parametrize("held", [False, True], ids=["new nodes", "held nodes"])
def test_each_gradient_counts_once_and_as_it_is_added_while_hooks_come_and_go(held):
    model = nn.ParameterList(torch.ones(3) for _ in range(4))
    stepper = Stepper(model, None)
    nodes = [torch.autograd.graph.get_gradient_edge(p).node for p in model if held]

    def step(*, asks=False, only=False):
        model.zero_grad()
        loss = torch.cat(list(model)).sum()
        node = torch.autograd.graph.get_gradient_edge(model[0]).node
        if not nodes or "halves" not in node.metadata:
            node.metadata["halves"] = node.register_prehook(lambda given: (given[0] / 2,))
        if asks:
            torch.autograd.grad(loss, model[2], retain_graph=True)
        if only:
            stepper.record(loss, 1).backward(inputs=list(model))
        else:
            stepper.backward(loss, 1)
        assert stepper.finish().finite
        return [p.grad[0].item() for p in model]

    assert step() == [0.5, 1, 1, 1]
    with model[1].register_hook(lambda gradient: 3 * gradient):
        assert step(asks=True) == [0.5, 3, 1, 1]
    assert step() == step(only=True) == step() == [0.5, 1, 1, 1]
    model[3].register_post_accumulate_grad_hook(lambda p: setattr(p, "grad", 2 * p.grad))
    with pytest.raises(BalanceError, match='"3"'):
        step()


def summed_by_hand(rank):
    model, reference = Model(), Reference()
    stepper = Stepper(model, MAX_NORM)

    def step(operation):
        for each in batches(0, rank):
            stepper.backward(*loss_of(model, each))
        for parameter in (p for p in model.parameters() if p.grad is not None):
            operation(parameter.grad)
        return stepper.finish()

    reference.step(everyone(0, 2)).compare(step(dist.all_reduce), model)
    failure = failure_of(step, lambda gradient: dist.all_reduce(gradient.div_(2)))

    def sum_in_backward(gradient):
        dist.all_reduce(total := gradient.contiguous().clone())
        return total

    for parameter in (p for p in model.parameters() if p.requires_grad):
        parameter.register_hook(sum_in_backward)
    reference.compare(step(lambda _: None), model)
    return failure


def test_a_caller_may_sum_after_backward_or_inside_it_but_not_average():
    for kind, text, _ in run_ranks(summed_by_hand, 2):
        assert kind == "BalanceError" and "0.5 times" in text


class Heads(nn.Module):
    """Under tensor parallelism, each rank has a part of `gain`'s gradient, and all of `embed`'s."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.embed, self.up, self.gain = nn.Embedding(11, 6), nn.Linear(6, 16), nn.LayerNorm(4)
        self.down = nn.Linear(16, 11)

    def forward(self, tokens):
        heads = self.up(self.embed(tokens)).unflatten(-1, (-1, 4))
        return self.down(self.gain(heads).flatten(-2))


def partial_copies(rank):
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("data", "tensor"))
    plan = {"up": ColwiseParallel(), "down": RowwiseParallel()}
    for how in ("listed", "listed under fsdp", "by hand", "undeclared"):
        model = parallelize_module(Heads(), mesh["tensor"], plan)
        if how != "listed":
            fully_shard(model, mesh=mesh["data"])
        stepper = Stepper(model, MAX_NORM, summed=["*"] if "listed" in how else [])
        for step in range(3):
            for each in stepper.window(batches(step, rank // 2)):
                stepper.backward(*loss_of(model, each))
            for parameter in model.gain.parameters() if how == "by hand" else ():
                dist.all_reduce(parameter.grad.to_local(), group=mesh.get_group("tensor"))
            if how == "undeclared":
                with pytest.raises(ReplicaError, match=r'"gain\.(weight|bias)" differ'):
                    stepper.finish()
            else:
                Reference(Heads()).step(everyone(step, 2)).compare(stepper.finish(), model)


def test_parts_of_a_gradient_under_tensor_parallelism_are_summed_or_refused():
    run_ranks(partial_copies, 4)


def different_starts(rank, masked):
    def made():
        model = Model()
        model.mask = nn.Parameter(torch.tensor([0, masked]), requires_grad=False)
        return model

    model = made()
    stepper = Stepper(model, summed=["*"])
    with torch.no_grad():
        model.blocks[0].up.bias.mul_(-1 if rank == 2 else 1)  # It is frozen.
    failure = failure_of(run_window, stepper, model, batches(0, rank))
    model.load_state_dict(made().state_dict())
    assert run_window(stepper, model, batches(0, rank)).finite
    return failure


@pytest.mark.parametrize("masked", [1.0, -torch.inf, torch.finfo().min])
def test_parameters_are_compared_in_the_first_step(masked):
    for kind, text, ranks in run_ranks(different_starts, 3, masked):
        assert (kind, ranks) == ("ReplicaError", [2])
        assert re.match(r'the parameters differ.*"blocks.0.up.bias" differ by.* on rank 2', text)


def renormed(rank):
    model = Ddp(nn.Embedding(2, 4, max_norm=0.01))
    stepper = Stepper(model)
    stepper.backward(model(torch.tensor([rank])).sum(), 1)
    return stepper.finish().norm


def test_an_embedding_that_its_forward_renormalises_may_differ():
    assert run_ranks(renormed, 2) == pytest.approx([2**0.5] * 2)


@pytest.mark.parametrize("declared", [True, False])
def test_a_sparse_gradient_raises_no_alarm_and_is_not_made_dense_in_backward(declared, monkeypatch):
    model = nn.ModuleList([nn.Embedding(2, 8, sparse=declared).bfloat16(), nn.Linear(1, 1)])
    stepper = Stepper(model)

    def backward():
        with monkeypatch.context() as patch:
            patch.setattr(torch.Tensor, "to_dense", None)
            rows = nn.functional.embedding(torch.arange(4096) % 2, model[0].weight, sparse=True)
            stepper.backward(rows.float().sum() + 4096 * model[1].bias.sum(), 1)

    backward()
    assert stepper.finish().finite
    if declared:  # The other parameters are still checked.
        backward()
        model[1].bias.grad /= 2
        with pytest.raises(BalanceError, match=r'"1\.bias"'):
            stepper.finish()


class Convolutions(nn.Module):
    """With parameters of each kind that has its own way to `.grad`."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.embed, self.head = nn.Embedding(11, 8), nn.Linear(8, 11, bias=False)
        self.head.weight = self.embed.weight
        self.blocks = nn.ModuleList([Model().blocks[0], nn.Conv2d(2, 4, 3, padding=1)])
        self.blocks[0].up, self.blocks[0].down = nn.Linear(8, 12), nn.Linear(12, 8)
        self.blocks[0].norm = nn.LayerNorm(8)
        self.idle = nn.Parameter(torch.ones(2, 2))
        self.reentrant = None

    def forward(self, tokens):
        hidden, block = self.embed(tokens), self.blocks[0]
        if self.reentrant is None:
            hidden = block(hidden)
        else:
            hidden = checkpoint(block, hidden, use_reentrant=self.reentrant)
        mixed = self.blocks[1](hidden.unflatten(-1, (2, 4)).transpose(1, 2))
        return self.head(mixed.transpose(1, 2)[..., :2].flatten(-2))


def random_run(rank, seed):
    choose, world = random.Random(seed).choice, dist.get_world_size()
    dtype = choose([torch.float32, torch.float32, torch.bfloat16, torch.float16, torch.float64])
    model, options, place = Convolutions().to(dtype), {}, rank
    layout = ["ddp", "fsdp", "columns", "hsdp", "tensor", "summed", "mixed"][seed % 7]
    model.reentrant = choose([None, False, None if layout == "ddp" else True])
    mesh = init_device_mesh("cpu", (2, world // 2), mesh_dim_names=("outer", "inner"))
    wrapped = model
    if layout in ("ddp", "summed"):
        model.blocks[1].to(memory_format=choose([torch.channels_last, torch.contiguous_format]))
    if layout == "ddp":
        wrapped = Ddp(model, gradient_as_bucket_view=choose([False, True]))
    elif layout == "summed":
        options["summed"] = ["*"]
    elif layout == "tensor":
        plan = {"up": ColwiseParallel(), "down": RowwiseParallel()}
        parallelize_module(model.blocks[0], mesh["inner"], plan)
        sharded(model, mesh["outer"])
        place = rank // (world // 2)
    elif layout == "columns":
        sharded(model, mesh, shard_placement_fn=lambda p: Shard(1) if p.dim() > 1 else None)
    elif layout == "mixed":
        dtype = torch.float32
        policy = MixedPrecisionPolicy(torch.bfloat16, choose([torch.bfloat16, torch.float32]))
        sharded(model.float(), mp_policy=policy)
    else:
        sharded(model, mesh if layout == "hsdp" else None)
    scale = 1.0 if dtype == torch.float16 else choose([1.0, 2.0**-40, 3.0, 2.0**40])
    stepper = Stepper(wrapped, loss_scale=scale, sync_on_last=choose([True, False]), **options)
    for step in range(2):
        # Equal batches make the rounding errors add up.
        own = choose([place, 0])
        result = run_window(stepper, wrapped, batches(3 + step, own, choose([1, 2, 3, 17])))
        assert result.finite and result.norm > 0 and result.warning == ""
        assert model.idle.grad is None


def random_runs(rank, seeds):
    for seed in seeds:
        try:
            random_run(rank, seed)
        except Exception as error:
            error.add_note(f"with the seed {seed}")
            raise


def test_no_healthy_run_raises_an_alarm(pytestconfig):
    seeds = range(pytestconfig.getoption("alarm_seeds"))
    # Each run's mesh leaves threads behind, so processes are used for a few only.
    for start in seeds[::21]:
        run_ranks(random_runs, 4, seeds[start : start + 21], timeout=225)
