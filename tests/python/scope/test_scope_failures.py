"""One rank goes wrong in a scope: every rank gets the error, and the next batch works."""

import pickle
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.utils.checkpoint import checkpoint

import gradcoord
from gradcoord.torch import Scope, ScopeError, engine_intact, guard
from gradcoord.torch.losses import Terms

from ranks import run_ranks
from scope_support import Boom, FailInBackward, caught, rebuild_engine

WORLD = 3
ONE_EACH = [1] * WORLD
FAILURES = {}  # name: (function, stage, words of the message, type of rank 1's cause)
DISORDERS = {}  # name: (function, words of the message)


def failure(stage, words, cause="ArgumentError"):
    return lambda f: FAILURES.setdefault(f.__name__, (f, stage, words, cause))


def disorder(words):
    return lambda f: DISORDERS.setdefault(f.__name__, (f, words))


def ones(*shape):
    return torch.ones(shape, requires_grad=True)


def boom(odd):
    if odd:
        raise Boom("on purpose")


@failure("model", "Boom: on purpose", "Boom")
def model_before_a_collective(scope, odd):
    boom(odd)
    scope.gather(ones(1), "data")


@failure("model", "Boom: on purpose", "Boom")
def model_before_the_return_trip(scope, odd):
    rows, route = scope.all_to_all(ones(3), ONE_EACH, "experts")
    boom(odd)
    scope.send_back(rows, route)


@failure("objective", "Boom: on purpose", "Boom")
def objective(scope, odd):
    whole = scope.gather(ones(1), "data")
    with scope.objective():
        boom(odd)
    scope.complete(whole.sum())


@failure("model", "Boom: on purpose", "Boom")
def model_after_an_objective_that_was_handled(scope, odd):
    with pytest.raises(Boom), scope.objective():
        boom(True)
    boom(odd)


@failure("objective", "normalizer", None)
def negative_normalizer(scope, odd):
    scope.complete(Terms(ones(1), torch.tensor([-1.0 if odd else 1.0])))


@failure("objective", "`loss` is float")
def loss_is_a_number(scope, odd):
    scope.complete(0.0 if odd else ones())


@failure("model", "Boom: on purpose", "Boom")
def backward_before_a_collective(scope, odd):
    scope.complete(FailInBackward.apply(scope.gather(ones(1), "data"), odd).sum()).backward()


@failure("model", "Boom: on purpose", "Boom")
def backward_after_the_last_collective(scope, odd):
    scope.complete(scope.gather(FailInBackward.apply(ones(1), odd), "data").sum()).backward()


@failure("model", "Boom: on purpose", "Boom")
def backward_under_a_guard_of_its_own(scope, odd):
    loss = scope.complete(FailInBackward.apply(scope.gather(ones(1), "data"), odd).sum())
    with guard(scope.group):
        loss.backward()


@failure("objective", "Add every auxiliary term before")
def term_added_too_late(scope, odd):
    whole = scope.gather(ones(1), "data")
    (scope.complete(ones()) + (whole.sum() if odd else 0)).backward()


@failure("objective", "was not completed")
def backward_without_completing(scope, odd):
    whole = scope.gather(ones(1), "data")
    (whole.sum() if odd else ones()).backward()


@failure("collective", "checkpointing")
def collective_in_a_checkpoint(scope, odd):
    def region(shard):
        return scope.gather(shard, "data").exp()

    whole = checkpoint(region, ones(1), use_reentrant=False) if odd else region(ones(1))
    scope.complete(whole.sum()).backward()


@failure("collective", "torch.float64 rows")
def another_type(scope, odd):
    scope.gather(ones(1).double() if odd else ones(1), "data")


@failure("collective", "rows of shape [5]")
def another_width(scope, odd):
    scope.all_to_all(ones(3, 5 if odd else 4), ONE_EACH, "experts")


@failure("collective", "counts of shape [3, 1]")
def another_shape_of_counts(scope, odd):
    scope.all_to_all(ones(3), [[1]] * 3 if odd else ONE_EACH, "experts")


@failure("collective", "has 2 rows, but 3 came")
def too_few_rows_sent_back(scope, odd):
    rows, route = scope.all_to_all(ones(3), ONE_EACH, "experts")
    scope.send_back(rows[:2] if odd else rows, route)


def bad_argument(words, call):
    def run(scope, odd):
        return call(scope) if odd else scope.gather(ones(1), "data")

    FAILURES[words] = (run, "collective", words, "ArgumentError")


bad_argument("`counts` totals 4", lambda s: s.all_to_all(ones(3), [1, 2, 1], "experts"))
bad_argument("`counts` holds -1", lambda s: s.all_to_all(ones(3), [2, 2, -1], "experts"))
bad_argument("`counts` has shape [2]", lambda s: s.all_to_all(ones(3), [2, 1], "experts"))
bad_argument("`counts` is torch.float32", lambda s: s.all_to_all(ones(3), [1.0] * 3, "experts"))
bad_argument("`counts` is None", lambda s: s.all_to_all(ones(3), None, "experts"))
bad_argument("`route` must come", lambda s: s.send_back(ones(3), None))
bad_argument("`shard` is a list", lambda s: s.gather([1.0], "data"))
bad_argument("`shard` is a scalar", lambda s: s.gather(ones(), "data"))
bad_argument("`shard` is sparse", lambda s: s.gather(ones(1).to_sparse(), "data"))
bad_argument("`dim` is 1", lambda s: s.gather(ones(1), "data", dim=1))
bad_argument("`role` is ''", lambda s: s.gather(ones(1), ""))
bad_argument("`process_group` is 'world'", lambda s: s.gather(ones(1), "data", "world"))


# These two leave the peers inside the engine.
@failure("collective", "Boom", "Boom")
def stuck_in_the_scopes_collective(scope, odd):
    real = dist.reduce_scatter_tensor
    with mock.patch.object(dist, "reduce_scatter_tensor", side_effect=Boom if odd else real):
        scope.complete(scope.gather(ones(1), "data").sum()).backward()


@failure("model", "Boom: on purpose", "Boom")
def stuck_in_another_collective(scope, odd):
    boom(odd)
    dist.all_reduce(torch.ones(1))


@disorder("all_to_all in 'data'")
def another_kind(scope, odd):
    return scope.all_to_all(ones(3), ONE_EACH, "data") if odd else scope.gather(ones(3), "data")


@disorder("gather in 'second'")
def another_order(scope, odd):
    for role in ["second", "first"] if odd else ["first", "second"]:
        scope.gather(ones(1), role)


@disorder("agree_scope")
def skips_one(scope, odd):
    whole = scope.gather(ones(1), "data")
    scope.complete((whole if odd else scope.gather(whole, "data")).sum())


@disorder("the end of the block")
def skips_backward(scope, odd):
    loss = scope.complete(scope.gather(ones(1), "data").sum())
    if not odd:
        loss.backward()


@disorder("process group")
def another_process_group(scope, odd):
    twin = dist.new_group()
    scope.gather(ones(1), "data", twin if odd else None)


@disorder("send_back")
def another_route(scope, odd):
    routes = [scope.all_to_all(ones(3), ONE_EACH, "experts")[1] for _ in range(2)]
    scope.send_back(ones(3), routes[odd])


@disorder("under no_grad")
def no_grad_on_one_rank(scope, odd):
    with torch.set_grad_enabled(not odd):
        scope.gather(ones(1), "data")


def next_batch(job):
    shard = ones(1)
    with Scope(job) as scope:
        scope.complete(scope.gather(shard, "data").sum()).backward()
    return shard.grad.item()


def every_case(rank, folder):
    job = gradcoord.connect()
    results = {}
    for name, (function, *_) in (FAILURES | DISORDERS).items():
        with caught() as results[name], Scope(job) as scope:
            function(scope, rank == 1)
        if name in DISORDERS:
            job.rejoin()
        results[name].intact = engine_intact(job)
        if not results[name].intact:
            rebuild_engine(folder / name)
        results[name].next_batch = next_batch(job)

    with caught() as results["all fail"], Scope(job) as scope:
        with scope.objective():
            boom(rank == 0)
        boom(True)
    results["outsiders"] = outsiders(job)
    job.barrier()
    return results


def outsiders(job):
    if job.rank == 0:
        return None
    with caught() as result, Scope(job.group("pair", [1, 2])) as scope:
        scope.gather(ones(1), "data")
    return result


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    by_rank = run_ranks(every_case, WORLD, tmp_path_factory.mktemp("stores"))
    return {name: [each[name] for each in by_rank] for name in by_rank[0]}


@pytest.mark.parametrize("name", FAILURES)
def test_a_failure_reaches_every_rank_with_its_rank_and_stage(results, name):
    _, stage, words, cause = FAILURES[name]
    for result in results[name]:
        assert type(result.error) is ScopeError
        assert (result.error.ranks, result.error.stage) == ([1], stage)
        assert f"the {stage} " in str(result.error)
        assert words in str(result.error)
        assert result.intact == (not name.startswith("stuck"))
        assert result.next_batch == WORLD
    assert results[name][1].cause == cause


@pytest.mark.parametrize("name", DISORDERS)
def test_records_that_differ_are_an_order_error_and_spare_the_engine(results, name):
    for result in results[name]:
        assert type(result.error) is gradcoord.OrderError
        assert result.error.ranks == [1]
        assert DISORDERS[name][1] in str(result.error)
        assert result.intact
        assert result.next_batch == WORLD


def test_ranks_that_fail_in_different_stages_agree_on_one_and_keep_their_causes(results):
    found = results["all fail"]
    assert len({(each.error.stage, str(each.error)) for each in found}) == 1
    assert [each.error.ranks for each in found] == [[0, 1, 2]] * WORLD
    assert [each.cause for each in found] == ["Boom"] * WORLD


def test_a_process_group_must_lie_within_the_scopes_group(results):
    for result in results["outsiders"][1:]:
        assert result.error.stage == "collective"
        assert "[0, 1, 2] has ranks that are not in the scope's group" in str(result.error)


def test_a_scope_error_is_an_argument_error_and_pickles(results):
    error = pickle.loads(pickle.dumps(results["objective"][0].error))
    assert isinstance(error, gradcoord.ArgumentError)
    assert (error.stage, error.ranks) == ("objective", [1])
