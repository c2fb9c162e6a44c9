"""The scope's collectives and their gradients, on three processes, against plain autograd."""

import gc
import weakref

import pytest
import torch
import torch.distributed as dist
from torch.testing import assert_close

import gradcoord
from gradcoord.torch import Scope, Stepper, default_job
from gradcoord.torch.losses import Terms

from ranks import run_ranks
from scope_support import FailInBackward, caught

WORLD = 3
RANKS = range(WORLD)
COUNTS = [[1, 2, 0], [0, 0, 0], [3, 1, 0]]  # Rank 1 sends nothing, and rank 2 gets nothing.
CASES = {}


def case(function):
    CASES[function.__name__] = function
    return function


def every_case(rank):
    return {name: function(rank) for name, function in CASES.items()}


@pytest.fixture(scope="module")
def results():
    by_rank = run_ranks(every_case, WORLD)
    return {name: [each[name] for each in by_rank] for name in CASES}


def random(seed, *shape):
    generator = torch.Generator().manual_seed(seed)
    return torch.randn(shape, generator=generator, dtype=torch.float64).requires_grad_()


class Cube(torch.autograd.Function):
    """Unlike torch's own nodes, it is given zeros where there is no gradient."""

    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x**3

    @staticmethod
    def backward(ctx, gradient):
        return 3 * gradient * ctx.saved_tensors[0] ** 2


SHARDS = {"even": [2, 2, 2], "uneven": [3, 0, 1], "all empty": [0, 0, 0]}


def shard_of(rank, rows, dim):
    return random(rank, *((rows[rank], 2) if dim == 0 else (2, rows[rank])))


def gather_loss(whole, rank):
    return (whole.sin() * random(10 + rank, *whole.shape).detach()).sum()


@case
def gathers(rank):
    found = {}
    for name, rows in SHARDS.items():
        for dim in (0, -1):
            shard = shard_of(rank, rows, dim)
            with Scope() as scope:
                whole = scope.gather(shard, "data", dim=dim)
                scope.complete(gather_loss(whole, rank)).backward()
            found[name, dim] = whole.detach(), shard.grad
    return found


@pytest.mark.parametrize("dim", [0, -1])
@pytest.mark.parametrize("name", SHARDS)
def test_gather_joins_shards_and_sums_their_gradients(results, name, dim):
    shards = [shard_of(rank, SHARDS[name], dim) for rank in RANKS]
    whole = torch.cat(shards, dim)
    sum(gather_loss(whole, rank) for rank in RANKS).backward()
    for shard, found in zip(shards, results["gathers"], strict=True):
        assert torch.equal(found[name, dim][0], whole)
        assert_close(found[name, dim][1], shard.grad, rtol=1e-13, atol=1e-13)


@case
def round_trip(rank):
    rows, expert = random(rank, sum(COUNTS[rank]), 2), random(20 + rank, 2, 4)
    # Rank 0's expert is frozen, and an empty rank's rows have no derivative.
    rows.requires_grad_(rank != 1)
    expert.requires_grad_(rank != 0)
    with Scope() as scope:
        arrived, route = scope.all_to_all(rows, COUNTS[rank], "experts")
        answers = (arrived @ expert).tanh() if len(arrived) else arrived.new_empty(0, 4)
        back = scope.send_back(answers, route)
        loss = gather_loss(back, rank) if len(back) else torch.zeros(())
        scope.complete(loss).backward()
    return route.counts.tolist(), back.detach(), rows.grad, expert.grad


def test_all_to_all_and_back_with_empty_ranks_and_a_frozen_expert(results):
    rows = [random(rank, sum(COUNTS[rank]), 2) for rank in RANKS]
    experts = [random(20 + rank, 2, 4) for rank in RANKS]
    backs = [
        torch.cat([(run @ e).tanh() for run, e in zip(each.split(counts), experts, strict=True)])
        for each, counts in zip(rows, COUNTS, strict=True)
    ]
    sum(gather_loss(back, rank) for rank, back in enumerate(backs)).backward()
    for rank, (counts, back, row_gradient, expert_gradient) in enumerate(results["round_trip"]):
        assert counts == [each[rank] for each in COUNTS]
        assert_close(back, backs[rank].detach())
        assert_close(row_gradient, None if rank == 1 else rows[rank].grad)
        assert_close(expert_gradient, experts[1].grad if rank == 1 else None)


@case
def counts_by_expert(rank):
    counts = torch.tensor([[rank, to] for to in RANKS])
    with Scope() as scope:
        arrived, route = scope.all_to_all(torch.full((int(counts.sum()),), rank), counts, "ids")
    return arrived.tolist(), route.counts.tolist()


def test_counts_may_have_a_column_for_each_expert_and_rows_may_be_integers(results):
    for rank, (arrived, counts) in enumerate(results["counts_by_expert"]):
        assert counts == [[sender, rank] for sender in RANKS]
        assert arrived == [sender for sender in RANKS for _ in range(sender + rank)]


@case
def one_rank_needs_it(rank):
    shard = torch.tensor([float("nan") if rank == 1 else 1.0], requires_grad=True)
    with Scope() as scope:
        whole = scope.gather(shard, "data")
        loss = (whole[[0, 2]] * 5).sum() if rank == 0 else torch.tensor(-0.25)
        completed = scope.complete(loss)
        completed.backward()
    return completed.item(), shard.grad.item()


def test_a_rank_that_does_not_need_a_collective_joins_it_without_spreading_nan(results):
    assert results["one_rank_needs_it"] == [(10, 5), (-0.25, 0), (-0.25, 5)]


@case
def needed_through_another_rank(rank):
    """Only rank 0 has a loss. Only on rank 2 does the second gather depend on the first."""
    first = torch.ones(1, requires_grad=True)
    with Scope() as scope:
        whole = scope.gather(first, "first")
        second = (whole * torch.tensor([1, 2, 3])).sum(0, True) if rank == 2 else torch.ones(1)
        whole = scope.gather(second, "second")
        scope.complete(7 * whole.sum() if rank == 0 else torch.zeros(())).backward()
    return first.grad.item()


def test_need_spreads_from_rank_to_rank(results):
    assert results["needed_through_another_rank"] == [7, 14, 21]


@case
def unused(rank):
    before, used, after = (torch.ones(1, requires_grad=True) for _ in range(3))
    behind_a_function = torch.full((1,), torch.inf, requires_grad=True)
    with Scope() as scope:
        scope.gather(2 * before, "before")
        scope.gather(Cube.apply(scope.gather(Cube.apply(behind_a_function), "inner")), "outer")
        whole = scope.gather(Cube.apply(used), "used")
        scope.gather(after, "after")
        scope.complete(whole.sum()).backward()
    return before.grad, behind_a_function.grad, used.grad.item(), after.grad


def test_what_no_rank_used_gets_no_gradient(results):
    assert results["unused"] == [(None, None, 9, None)] * WORLD


@case
def opposite_priorities(rank):
    """Left to itself, autograd would run these in one order on rank 1 and another elsewhere."""
    shards = [torch.ones(1, requires_grad=True) for _ in range(4)]
    with Scope() as scope:
        wholes = [scope.gather(shard, "data") for shard in shards]
        losses = [10**index * whole.sum() for index, whole in enumerate(wholes)]
        if rank == 1:
            for index, (whole, loss) in enumerate(zip(wholes, losses, strict=True)):
                for node in (whole.grad_fn, loss.grad_fn, loss.grad_fn.next_functions[0][0]):
                    node._set_sequence_nr(10**6 - index)
        scope.complete(torch.stack(losses).sum()).backward()
    return [shard.grad.item() for shard in shards]


def test_backward_order_does_not_depend_on_autograds_priorities(results):
    assert results["opposite_priorities"] == [[3, 30, 300, 3000]] * WORLD


@case
def subgroups(rank):
    pair, single = dist.new_group([0, 2]), dist.new_group([1])
    shard = torch.full((rank + 1,), float(rank), requires_grad=True)
    with Scope() as scope:
        whole = scope.gather(shard, "tensor", single if rank == 1 else pair)
        scope.complete((rank + 1) * whole.sum()).backward()
    return whole.tolist(), shard.grad.tolist()


def test_one_role_may_be_several_process_groups_of_different_sizes(results):
    assert results["subgroups"] == [
        ([0, 2, 2, 2], [4]),
        ([1, 1], [2, 2]),
        ([0, 2, 2, 2], [4, 4, 4]),
    ]


@case
def scope_of_a_subgroup(rank):
    pair = dist.new_group([1, 2])
    if rank == 0:
        return None
    shard = torch.ones(1, requires_grad=True)
    with Scope(default_job().group("pair", [1, 2])) as scope:
        scope.complete(rank * scope.gather(shard, "data", pair).sum()).backward()
    return shard.grad.item()


def test_a_scope_may_leave_ranks_out(results):
    assert results["scope_of_a_subgroup"] == [None, 3, 3]


@case
def terms(rank):
    shard = torch.tensor([rank + 1.0], requires_grad=True)
    with Scope() as scope:
        whole = scope.gather(shard, "data")
        values = [whole * whole, torch.empty(0), whole[:1]][rank]
        completed = scope.complete(Terms(values))
        completed.mean().backward()
    return completed.global_mean(), completed.global_count, shard.grad.item()


def test_terms_are_totalled_and_an_empty_rank_takes_part(results):
    assert results["terms"] == [(15 / 4, 4, 3 / 4), (15 / 4, 4, 4 / 4), (15 / 4, 4, 6 / 4)]


@case
def backward_later(rank):
    shard, losses = torch.ones(1, requires_grad=True), []
    for factor in (1, 10):
        with Scope() as scope:
            losses.append(scope.complete(factor * scope.gather(shard, "data").sum()))
    for loss in losses:
        loss.backward()
    return shard.grad.item()


def test_backward_may_follow_the_block(results):
    assert results["backward_later"] == [33] * WORLD


@case
def constants(rank):
    with Scope() as scope:
        frozen = scope.gather(torch.ones(1), "frozen")
        with torch.no_grad():
            evaluated = scope.gather(torch.ones(1, requires_grad=True), "data")
        scope.complete(frozen.sum()).backward()
    with torch.inference_mode(), Scope() as scope:
        mean = scope.complete(Terms(scope.gather(torch.tensor([1.0 * rank]), "data"))).global_mean()
    return frozen.requires_grad, evaluated.requires_grad, mean


def test_what_has_no_derivative_on_any_rank_gets_none(results):
    assert results["constants"] == [(False, False, 1)] * WORLD


@case
def negated_view(rank):
    shard = torch.tensor([1j * (rank + 1)]).conj().imag
    assert shard.is_neg()
    with Scope() as scope:
        return scope.gather(shard, "data").tolist()


def test_a_lazily_negated_tensor_is_sent_by_value(results):
    assert results["negated_view"] == [[-1, -2, -3]] * WORLD


@case
def memory(rank):
    gc.disable()
    with Scope() as scope:
        arrived, route = scope.all_to_all(random(0, 3), [1, 1, 1], "experts")
        node = weakref.ref(arrived.grad_fn)
        loss = scope.complete(scope.send_back(arrived.exp(), route).sum())
    del arrived
    held = node() is not None
    del loss
    freed = node() is None
    gc.enable()
    return held, freed


def test_the_graph_goes_with_the_loss_even_if_the_scope_is_kept(results):
    assert results["memory"] == [(True, True)] * WORLD


class Routed(torch.nn.Module):
    """A copied layer on each side of this rank's expert."""

    def __init__(self, rank):
        super().__init__()
        self.first = torch.nn.Parameter(random(30, 2, 2))
        self.expert = torch.nn.Parameter(random(20 + rank, 2, 2))
        self.last = torch.nn.Parameter(random(31, 2))

    def forward(self, rows, counts, scope, process_group):
        arrived, route = scope.all_to_all(rows @ self.first, counts, "experts", process_group)
        return scope.send_back((arrived @ self.expert).tanh(), route) @ self.last


def microbatch(rank, index):
    return random(40 + 2 * rank + index, sum(COUNTS[rank]), 2).detach()


def window(rank, model, stepper, process_group=None, failing=None):
    for index in stepper.window(range(2)):
        with Scope() as scope:
            losses = model(microbatch(rank, index), COUNTS[rank], scope, process_group).square()
            loss_sum = FailInBackward.apply(losses.sum(), (rank, index) == failing)
            stepper.backward(scope.complete(loss_sum), len(losses))
    return stepper.finish().loss, [parameter.grad for parameter in model.parameters()]


@case
def window_under_ddp(rank):
    model, ddp = Routed(rank), torch.nn.parallel.DistributedDataParallel
    ddp._set_params_and_buffers_to_ignore_for_model(model, ["expert", ".expert"])
    model = ddp(model)
    return window(rank, model, Stepper(model, None, distinct=["expert"]), dist.new_group())


class EitherSide(torch.nn.Module):
    """Its gradient is ready before the gather's backward on even ranks, and after on odd ones."""

    def __init__(self):
        super().__init__()
        self.gain = torch.nn.Parameter(torch.ones(1))

    def forward(self, shard, scope, process_group):
        if dist.get_rank() % 2:
            return scope.gather(shard * self.gain, "data", process_group).sum()
        return (scope.gather(shard, "data", process_group) * self.gain).sum()


@case
def on_ddps_process_group(rank):
    def step(process_group, group=None):
        model = torch.nn.parallel.DistributedDataParallel(EitherSide(), process_group=process_group)
        for _ in range(2):
            shard = torch.tensor([rank + 1.0], requires_grad=True)
            with Scope(group) as scope:
                scope.complete(model(shard, scope, process_group)).backward()
        return shard.grad.item(), model.module.gain.grad.item()

    pair, single, other = dist.new_group([1, 2]), dist.new_group([0]), dist.new_group([1, 2])
    found = [step(None), step(pair if rank else single)]
    with caught() as result:
        if rank:
            step(other, default_job().group("beside ddp", [1, 2]))
    return found, result.error


def test_a_scope_keeps_off_ddps_process_group(results):
    found, errors = zip(*results["on_ddps_process_group"], strict=True)
    assert [each[0] for each in found] == [(3, 12)] * WORLD
    assert [each[1] for each in found] == [(1, 2), (2, 9), (2, 9)]
    for error in errors[1:]:
        assert error.ranks == [1, 2] and "is also DDP's" in str(error)


@case
def window_after_a_failure(rank):
    model = Routed(rank)
    stepper = Stepper(model, None, distinct=["expert"], summed=["first", "last"])
    with caught() as result:
        window(rank, model, stepper, failing=(2, 1))
    stepper.reset()
    return *window(rank, model, stepper), result


@pytest.mark.parametrize("name", ["window_under_ddp", "window_after_a_failure"])
def test_a_steppers_window_has_a_scope_for_each_microbatch(results, name):
    models = [Routed(rank) for rank in RANKS]
    first, last = models[0].first, models[0].last
    outputs = [
        (run @ first @ model.expert).tanh() @ last
        for rank in RANKS
        for index in range(2)
        for run, model in zip(microbatch(rank, index).split(COUNTS[rank]), models, strict=True)
    ]
    loss = torch.cat(outputs).square().mean()
    loss.backward()
    for model, (found, gradients, *_) in zip(models, results[name], strict=True):
        assert found == pytest.approx(loss.item(), rel=1e-12)
        assert_close(gradients, [first.grad, model.expert.grad, last.grad], rtol=1e-12, atol=1e-14)


def test_a_failure_in_a_steppers_backward_is_the_models(results):
    failures = [result for *_, result in results["window_after_a_failure"]]
    assert [(each.error.ranks, each.error.stage) for each in failures] == [([2], "model")] * WORLD
    assert failures[2].cause == "Boom"


def test_a_lone_process_needs_no_process_group_and_a_graph_may_be_deep():
    shard = torch.ones(2, requires_grad=True)
    with gradcoord.connect() as job, Scope(job) as scope:
        x, route = scope.all_to_all(scope.gather(shard, "data"), [2], "experts")
        for _ in range(3000):
            x = (x + x) / 2
        scope.complete(3 * scope.send_back(x, route).sum()).backward()
    assert shard.grad.tolist() == [3, 3]


def test_a_scope_is_used_once_and_only_inside_its_block():
    with gradcoord.connect() as job:
        scope = Scope(job)
        with pytest.raises(gradcoord.ArgumentError, match="outside the scope's `with` block"):
            scope.gather(torch.ones(1), "data")
        with scope:
            pass
        with pytest.raises(gradcoord.ArgumentError, match="one forward pass"), scope:
            pass
