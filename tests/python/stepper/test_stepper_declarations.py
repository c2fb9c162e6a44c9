"""A declaration that is wrong, or cannot be derived, names the parameter on every rank."""

import fnmatch
import re
import warnings

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed._composable import replicate
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.pipelining import PipelineStage, ScheduleGPipe
from torch.distributed.tensor import DTensor, Partial, Shard
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel as Ddp

from gradcoord.torch import Stepper, default_job
from gradcoord.torch._stepper.parameters import _PatternIndex

from ranks import run_ranks
from stepper_support import MAX_NORM, Model, Reference, batches, everyone, failure_of, run_window

CASES = {}


def case(kind, message):
    def register(function):
        CASES[function.__name__] = (function, kind, message)
        return function

    return register


def layers(outputs=2):
    torch.manual_seed(0)
    return nn.ModuleDict({"shared": nn.Linear(2, 2), "experts": nn.Linear(2, outputs)})


def line():
    return init_device_mesh("cpu", (2,))


def step(stepper, loss_sum):
    stepper.backward(loss_sum, 1)
    return stepper.finish()


def own_loss(model, rank):
    """Only the experts' gradients differ between ranks."""
    return (
        model["shared"](torch.ones(2)).sum() + model["experts"](torch.full([2], rank + 1.0)).sum()
    )


@case("ReplicaError", r'"experts\.weight" differ.*`distinct`.*`summed`')
def experts_not_declared(rank):
    model = layers()
    step(Stepper(model), own_loss(model, rank))


def close_loss(model, rank):
    """The norms of the experts' gradients differ by 0.1%."""
    x = torch.full([2], 1 + rank / 1000)
    return model["shared"](torch.ones(2)).sum() + model["experts"](x).sum()


@case("ReplicaError", r'"experts\.weight" differ.*`distinct`')
def close_experts_beside_ddp(rank):
    model = layers()
    model["shared"] = Ddp(model["shared"])
    step(Stepper(model), close_loss(model, rank))


@case("ReplicaError", r'"experts\.weight" differ.*`distinct`')
def close_experts_beside_fsdp(rank):
    model = layers()
    fully_shard(model["shared"], mesh=line())
    step(Stepper(model), close_loss(model, rank))


def beside_replicated(rank, gap, vetoes=False):
    """A mesh's copies differ by 0.1%, which is allowed, and the experts by `gap`."""
    model = layers()
    model["shared"] = nn.ParameterList([DTensor.from_local(torch.ones(2), line())])
    loss_sum = model["shared"][0].to_local().sum() * (1 + rank / 1000)
    loss_sum = loss_sum + model["experts"](torch.full([2], 1 + rank * gap)).sum()
    stepper = Stepper(model, loss_replicas=1)
    if vetoes:
        stepper.layout.veto_next_step()
    return step(stepper, loss_sum)


@case("ReplicaError", r'"experts\.weight" differ.*`distinct`')
def close_experts_beside_copies_that_may_differ(rank):
    beside_replicated(rank, 1e-3)


@case("LayoutError", r'"experts\.(weight|bias)" is declared in different ways.*shape')
def shapes_differ(rank):
    Stepper(layers(2 + rank))


@case("LayoutError", r'"shared\.bias" is declared in different ways.*frozen')
def frozen_on_one_rank(rank):
    model = layers()
    model["shared"].bias.requires_grad_(rank == 0)
    Stepper(model)


@case("LayoutError", r'matches parameter "experts\.bias", here but not on rank 0')
def distinct_on_one_rank(rank):
    Stepper(layers(), distinct=["experts.*"] * rank)


@case("LayoutError", r'"expert\.\*", which matches no parameter on any rank')
def pattern_matches_nothing(rank):
    Stepper(layers(), distinct=["expert.*"])


@case("LayoutError", r'"experts\.weight" is distinct, but DDP')
def distinct_under_ddp(rank):
    Stepper(Ddp(layers()), distinct=["experts.*"])


@case("LayoutError", r'"experts\.weight" is distinct, but the ranks \[0, 1\] hold it as one')
def distinct_under_fsdp(rank):
    model = layers()
    fully_shard(model["experts"], mesh=line())
    Stepper(model, distinct=["experts.*"])


@case("LayoutError", r'"shared\.weight" is to be summed over the ranks \[0, 1\], but')
def summed_twice(rank):
    Stepper(Ddp(layers()), summed={"shared.*": dist.group.WORLD})


@case("LayoutError", r'"a\.weight" is to be summed, and is \[2, 2\].*it is \[3, 2\]')
def tie_of_different_shapes(rank):
    Stepper({"ab"[rank]: nn.Linear(2, 2 + rank)}, tied=[("a.weight", "b.weight")])


@case("LayoutError", r'"shared\.bias" has the placement Partial')
def partial_parameter_on_one_rank(rank):
    model, mesh = layers(), line()
    if rank == 1:
        model["shared"].bias = nn.Parameter(DTensor.from_local(torch.ones(2), mesh, [Partial()]))
    Stepper(model)


@case("LayoutError", r'"shared\.bias" has the shape \[5\].*has 4')
def shards_do_not_total_the_shape(rank):
    model = layers()
    bias = DTensor.from_local(torch.ones(2), line(), [Shard(0)], shape=(5,), stride=(1,))
    model["shared"].bias = nn.Parameter(bias)
    Stepper(model)


@case("LayoutError", r'here and .* there.*mesh of parameter "(weight|bias)".*loss_replicas=1')
def tensor_parallel_ranks_report_parts(rank):
    model = parallelize_module(layers()["shared"], line(), ColwiseParallel())
    step(Stepper(model), model(torch.ones(2)).sum())


@case("ArgumentError", r'"shared\.weight" is averaged by a DistributedDataParallel')
def module_inside_ddp(rank):
    wrapped = Ddp(layers())
    step(Stepper(wrapped.module), own_loss(wrapped.module, 0))


@case("BalanceError", r'"stage\d\.(weight|bias)" is not what.* 0\.5 times.*schedule')
def module_inside_a_schedule(rank):
    module = nn.Linear(2, 2)
    stepper = Stepper({f"stage{rank}": module})
    stage = PipelineStage(module, rank, 2, torch.device("cpu"))
    schedule = ScheduleGPipe(stage, 2, loss_fn=nn.MSELoss(reduction="sum"))
    stepper.record(0, rank)
    schedule.step(torch.ones(2, 2)) if rank == 0 else schedule.step(target=torch.ones(2, 2))
    stepper.finish()


@case("LayoutError", r'"shared\.weight" is under DDP with the communication hook .*mine')
def unknown_hook(rank):
    def mine(state, bucket):
        raise AssertionError

    wrapped = Ddp(layers())
    wrapped.register_comm_hook(None, mine)
    Stepper(wrapped)


@case("LayoutError", r'"weight" is under replicate\(\)')
def composable_ddp(rank):
    Stepper(replicate(nn.Linear(2, 2)))


@case("LayoutError", r'"weight" is under FullyShardedDataParallel')
def fsdp1(rank):
    options = {"device_id": torch.device("cpu"), "use_orig_params": True}
    Stepper(FullyShardedDataParallel(nn.Linear(2, 2), **options))


@case("LayoutError", r'"shared\.extra" was added')
def parameter_added_on_one_rank(rank):
    model = layers()
    stepper = Stepper(model, summed=["*"])
    if rank == 1:
        model["shared"].extra = nn.Parameter(torch.ones(1))
    step(stepper, own_loss(model, rank))


def run_cases(rank):
    warnings.simplefilter("ignore")
    failures = {}
    for name, (function, *_) in CASES.items():
        failures[name] = failure_of(function, rank)
        # The job and the process group are both still good.
        default_job().barrier(name)
        dist.barrier()
    return failures


@pytest.fixture(scope="module")
def failures():
    return run_ranks(run_cases, 2)


@pytest.mark.parametrize("name", CASES)
def test_every_rank_gets_the_same_error(failures, name):
    _, kind, message = CASES[name]
    assert failures[0][name] == failures[1][name]
    found_kind, text, ranks = failures[0][name]
    assert found_kind == kind and re.search(message, text, re.DOTALL) and ranks, text


def what_is_allowed(rank, folder):
    assert beside_replicated(rank, 0.0).finite
    # The round that compares the copies does not use up a veto.
    assert beside_replicated(rank, 0.0, vetoes=rank == 1).vetoed_by == [1]
    for options in ({"replica_tolerance": 1e-2}, {"replica_check": "off"}, {"loss_replicas": 2}):
        model = layers()
        loss_sum = close_loss(model, rank)
        assert step(Stepper(model, **options), loss_sum - loss_sum.detach()).finite

    # The caller's sum has every microbatch, added in float32, also after a save.
    for dtype in (torch.bfloat16, torch.float32):
        model = nn.Linear(1, 1, bias=False, dtype=dtype)
        stepper = Stepper(model, None, normalize="none", loss_replicas=1)
        for index, value in enumerate(stepper.window([256.0] + [1.0] * 8 + [rank / 4])):
            stepper.backward(model(torch.tensor([value], dtype=dtype)).sum(), 1)
            if index == 3:
                stepper.save(folder / str(rank))
        dist.all_reduce(model.weight.grad)
        assert stepper.finish().norm == (528 if dtype == torch.bfloat16 else 528.25)
        stepper.restore(folder / str(rank))
        dist.all_reduce(model.weight.grad)
        assert stepper.finish().norm == (520 if dtype == torch.bfloat16 else 518)

    model = layers()
    stepper = Stepper(model, None, distinct=["experts.*"])
    shards = {shard.name: shard.replicas for shard in stepper.layout.shards}
    assert shards == {"shared.weight": 2, "shared.bias": 2} | {
        f"experts.{name}@{rank}": 1 for name in ("weight", "bias")
    }
    # The caller sums the copies.
    stepper.backward(own_loss(model, rank), 1)
    for parameter in model["shared"].parameters():
        dist.all_reduce(parameter.grad)
    assert stepper.finish().norm == pytest.approx((6 * 4 + 6 + 18) ** 0.5 / 2)
    assert "report the same loss" in step(stepper, own_loss(model, 0)).warning

    # A DTensor stands for the sum of its parts.
    split = parallelize_module(layers()["shared"], line(), ColwiseParallel(use_local_output=False))
    result = step(Stepper(split, None), split(torch.ones(2)).sum())
    assert result.loss == pytest.approx(layers()["shared"](torch.ones(2)).sum().item())
    assert result.norm == pytest.approx(6**0.5)


def test_copies_summed_by_the_caller_and_a_dtensor_loss_are_right(tmp_path):
    run_ranks(what_is_allowed, 2, tmp_path)


def two_models_in_one_job(rank):
    ranks = [rank % 2, rank % 2 + 2]
    group = default_job().group(f"model{rank % 2}", ranks)
    model = Model()
    refusal = failure_of(Stepper, model, summed=["*"], group=group)
    for members in ([0, 2], [1, 3]):
        dist.new_group(members)
    stepper = Stepper(model, MAX_NORM, summed=["*"], group=group)
    result = run_window(stepper, model, batches(rank % 2, rank // 2))
    Reference().step(everyone(rank % 2, 2)).compare(result, model)
    return refusal


def test_a_stepper_may_have_part_of_the_job():
    for rank, (kind, message, ranks) in enumerate(run_ranks(two_models_in_one_job, 4)):
        assert kind == "LayoutError" and "make it first" in message
        assert ranks == [rank % 2, rank % 2 + 2]


def test_many_patterns_match_as_the_shell_does_and_few_are_tried(monkeypatch):
    names = [f"layers.{i}.experts.{j}.up" for i in range(30) for j in range(10)]
    patterns = ["*", "l[a.]yers.1.*", "*.?.up", "layers.[", "", *names[::2]]
    patterns += [f"*.{i}.experts.{j}.*" for i in range(30) for j in range(10)]
    matches, tried = fnmatch.fnmatchcase, []
    monkeypatch.setattr(fnmatch, "fnmatchcase", lambda *pair: tried.append(pair) or matches(*pair))
    index = _PatternIndex(patterns)
    for name in names:
        assert index.matching([name]) == [each for each in patterns if matches(name, each)]
    assert len(tried) <= 5 * len(names)
