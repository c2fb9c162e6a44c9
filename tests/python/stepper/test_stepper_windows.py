"""Windows on several ranks: when the engine sums, and what uneven or broken loops come to."""

import contextlib
import copy

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel as Ddp
from torch.utils.checkpoint import checkpoint

from gradcoord import ArgumentError, _native
from gradcoord.torch import Stepper, default_job, engine_intact, guard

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
    sgd,
    whole,
)


class Branching(Model):
    """Has a buffer for DDP to broadcast, a layer that few batches use, and one that none does."""

    def __init__(self):
        super().__init__()
        self.register_buffer("offset", torch.ones(1))
        self.rare, self.idle = nn.Linear(6, 6), nn.Linear(6, 6)

    def forward(self, tokens):
        x = self.embed(tokens) + self.offset
        x = checkpoint(self.blocks, self.rare(x) if len(tokens) == 1 else x, use_reentrant=False)
        return self.head(self.norm(x)) * self.gain


def wrap(model, engine, **options):
    if engine == "ddp":
        return Ddp(model, bucket_cap_mb=1e-4, **options)
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    for module in (*model.blocks, model):
        fully_shard(module, mesh=mesh)
    return model


def start(engine, make=Model, **options):
    model = make()
    wrapped = wrap(model, engine, **options)
    return model, wrapped, Stepper(wrapped, MAX_NORM), Reference(make())


def check_a_step(rank, model, wrapped, stepper, reference, step=0):
    result = run_window(stepper, wrapped, batches(step, rank))
    reference.step(everyone(step, 2)).compare(result, model)


@contextlib.contextmanager
def calls_of(owner, name):
    original, calls = getattr(owner, name), []
    setattr(owner, name, lambda *a, **k: calls.append(1) or original(*a, **k))
    try:
        yield calls
    finally:
        setattr(owner, name, original)


def next_round():
    """Spends a round to read its number, in a way that the Stepper does not take for a failure."""
    with pytest.raises(ArgumentError) as failure:
        default_job()._native.abort("", _native.FailureSource.own)
    return int(str(failure.value).removeprefix("round ").split()[0])


def sync_and_rounds(rank):
    found = {}
    for engine in ("ddp", "fsdp"):
        model, wrapped, stepper, _ = start(engine)
        for _ in range(2):  # They also compare the parameters, and learn FSDP's order.
            model.zero_grad()
            run_window(stepper, wrapped, batches(0, rank))
        for kind in (list, iter):
            model.zero_grad()
            synced, before = [], next_round()
            with calls_of(dist, "all_reduce") as sums:
                for each in stepper.window(kind(batches(0, rank))):
                    stepper.backward(*loss_of(wrapped, each))
                    synced.append(
                        bool(sums) or (engine == "fsdp" and model.head.bias.grad is not None)
                    )
                in_window = len(sums)
                stepper.finish()
            assert len(sums) == in_window
            found[engine, kind.__name__] = (synced, next_round() - before - 1)
    return found


def test_only_the_last_microbatch_syncs_and_ddp_takes_one_round():
    last = [False, False, True]
    for found in run_ranks(sync_and_rounds, 2):
        assert found == {
            ("ddp", "list"): (last, 1),
            ("ddp", "iter"): (last, 1),
            ("fsdp", "list"): (last, 2),
            ("fsdp", "iter"): (last, 4),
        }


def uneven_ddp_windows(rank):
    for options in ({}, {"find_unused_parameters": True}, {"gradient_as_bucket_view": True}):
        # Who is empty in the first two steps matters: DDP then agrees on new buckets.
        for plan in ([(3, 0), (0, 2), (1, 4), (2, 2)], [(0, 1), (3, 1), (2, 0)]):
            model, wrapped, stepper, reference = start("ddp", Branching, **options)
            for step, counts in enumerate(plan):
                data = [batches(3 + step, each, count) for each, count in enumerate(counts)]
                result = run_window(stepper, wrapped, iter(data[rank]))
                reference.step(data[0] + data[1]).compare(result, model)
                assert model.idle.bias.grad is None or "find_unused_parameters" not in options
                reference.update(sgd(model))
            assert run_window(stepper, wrapped, []).norm == 0


def test_ddp_ranks_may_have_different_microbatches_and_parameters():
    run_ranks(uneven_ddp_windows, 2)


def wrapped_in_parts():
    model = Branching()
    parts = copy.copy(model)
    parts._modules = {name: Ddp(module) for name, module in model.named_children()}
    del parts._modules["rare"], parts._modules["idle"]
    parts.rare = nn.Identity()
    model.gain.requires_grad_(False)
    return model, parts


def forwards_beside_an_empty_window(rank):
    for extra in ("evaluation", "no_grad", "twice", "parts"):
        model, wrapped, stepper, reference = start("ddp", Branching)
        if extra == "parts":
            model, wrapped = wrapped_in_parts()
            stepper = Stepper(wrapped, MAX_NORM)
            reference.model.rare = model.rare = nn.Identity()
            reference.model.gain.requires_grad_(False)
        for step, counts in enumerate([(1, 1), (0, 2), (3, 0), (2, 1)]):
            data = [batches(3 + step, each, count) for each, count in enumerate(counts)]
            model.offset += rank * (extra in ("no_grad", "twice"))  # DDP must still broadcast it.
            for each in stepper.window(data[rank]):
                loss_sum, weight = loss_of(wrapped, each)
                if extra == "twice":
                    loss_sum = (loss_sum + loss_of(wrapped, each)[0]) / 2
                stepper.backward(loss_sum, weight)
                if extra == "no_grad":
                    with torch.no_grad():
                        wrapped(each[0])
            reference.step(data[0] + data[1]).compare(stepper.finish(), model)
            if extra == "evaluation":
                wrapped(batches(0, 0)[0][0])


def leftovers(rank):
    for engine, options in (("ddp", {"gradient_as_bucket_view": True}), ("fsdp", {})):
        wrapped, reference = wrap(model := Model(), engine, **options), Reference()
        loss_of(wrapped, batches(5, rank)[0])[0].backward()
        if engine == "fsdp":
            model.set_requires_gradient_sync(False)
            loss_of(wrapped, batches(5, rank)[0])[0].backward()
        for _ in range(2):
            stepper = Stepper(wrapped, MAX_NORM)
            for _ in range(2):
                stepper.backward(*loss_of(wrapped, batches(0, rank)[0]))
                reference.step(everyone(0, 2, 1)).compare(stepper.finish(), model)


def cleared_gradients(rank):
    for dtype in (torch.float32, torch.bfloat16):
        stepper = Stepper(wrapped := Ddp(Model(dtype)))
        for set_to_none in (True, False):
            for loop in (stepper.window, list):
                for each in loop(batches(0, rank)):
                    if rank == 1:
                        wrapped.zero_grad(set_to_none)
                    stepper.backward(*loss_of(wrapped, each))
                _, message, ranks = failure_of(stepper.finish)
                assert "cleared inside a window" in message and ranks == [1]


def nan_at_weight_0(rank):
    for engine in ("ddp", "fsdp"):
        model, wrapped, stepper, reference = start(engine)
        for each in stepper.window(batches(1, rank)):
            loss_sum, weight = loss_of(wrapped, each)
            assert (weight == 0) == (rank == 1)
            loss_sum = (wrapped(each[0]) * 0).sum() + loss_sum
            stepper.backward(loss_sum / weight * weight, weight)
        reference.step(everyone(1, 2)).compare(stepper.finish(), model)

    # What a collective delivers to the rank with no weight counts, even if it is NaN.
    def deliver(gradient):
        dist.all_reduce(gradient := gradient.clone())
        return gradient

    model = nn.Linear(1, 1, bias=False)
    stepper = Stepper(model, None, distinct=["*"])
    for value in (3.0, torch.nan):
        output, weight = model(torch.ones(1)), torch.tensor(1.0 - rank)
        output.register_hook(deliver)
        stepper.backward((output * value).sum() / weight, weight)
        stepper.finish()
        torch.testing.assert_close(model.weight.grad, torch.tensor([[value]]), equal_nan=True)


def each_of(rank, *functions):
    for function in functions:
        function(rank)


def test_other_forwards_leftovers_zero_grad_and_nan_at_weight_0():
    scenarios = forwards_beside_an_empty_window, leftovers, cleared_gradients, nan_at_weight_0
    run_ranks(each_of, 2, *scenarios, timeout=60)


def without_a_window(rank):
    for engine, options in (("ddp", {}), ("ddp", {"gradient_as_bucket_view": True}), ("fsdp", {})):
        model, wrapped, stepper, reference = start(engine, Branching, **options)
        for step in range(3):
            for index, each in enumerate(batches(step, rank)):
                with (
                    wrapped.no_sync()
                    if (engine, step) == ("ddp", 2) and index
                    else contextlib.nullcontext()
                ):
                    stepper.backward(*loss_of(wrapped, each))
            reference.step(everyone(step, 2)).compare(stepper.finish(), model).update(sgd(model))
        for _ in range(2):
            for each in stepper.window(batches(0, rank)):
                stepper.backward(*loss_of(wrapped, each))
        reference.step(2 * everyone(0, 2)).compare(stepper.finish(), model)


def test_several_sums_in_one_step_count_once_each():
    run_ranks(without_a_window, 2)


def irregular_ddp_loops(rank):
    model, wrapped, stepper, reference = start("ddp", Branching)
    for irregularity in ("break", "break before backward", "continue", "no forward", "no graph"):
        data = batches(0, rank)
        for index, each in enumerate(stepper.window(data)):
            odd = rank == 1 and index == 2
            if rank == 1 and irregularity == "break" and index == 2:
                break
            if odd and irregularity == "continue":
                continue
            if odd and irregularity == "no forward":
                stepper.backward(0.0, 0)
                continue
            loss_sum, weight = loss_of(wrapped, each)
            if odd and irregularity == "break before backward":
                break
            stepper.backward(*((torch.zeros(()), 0) if odd else (loss_sum, weight)))
        assert wrapped.require_backward_grad_sync
        reference.step(batches(0, 0) + batches(0, 1, 2)).compare(stepper.finish(), model)


def test_a_ddp_rank_that_leaves_out_a_backward_hangs_nobody():
    run_ranks(irregular_ddp_loops, 2)


def ddp_variants(rank):
    check_a_step(rank, *start("ddp", static_graph=True))
    wrapped, reference = Ddp(model := Model()), Reference()
    for again in (wrapped, torch.compile(wrapped, backend="eager")):
        check_a_step(rank, model, again, Stepper(again, MAX_NORM), reference)
        model.zero_grad()
    copied = copy.deepcopy(wrapped)
    check_a_step(rank, copied.module, copied, Stepper(copied, MAX_NORM), reference)
    for hook, tolerance in (
        (default_hooks.allreduce_hook, 1e-5),
        (default_hooks.fp16_compress_hook, 5e-3),
    ):
        wrapped = wrap(model := Model(), "ddp")
        wrapped.register_comm_hook(None, hook)
        result = run_window(Stepper(wrapped, MAX_NORM), wrapped, batches(0, rank))
        reference.step(everyone(0, 2)).compare(result, model, tolerance)
    assert reference.errors["gradients"] > 1e-5, "the gradients were not compressed"
    model.embed.sparse = True
    model.zero_grad()
    wrapped = Ddp(model)
    result = run_window(Stepper(wrapped, MAX_NORM), wrapped, batches(0, 0) if rank == 0 else [])
    reference.step(batches(0, 0)).compare(result, model)


def test_ddp_sums_whatever_it_was_made_with():
    run_ranks(ddp_variants, 2)


def freeze_and_thaw(rank):
    for engine in ("ddp", "fsdp"):
        model, wrapped, stepper, reference = start(engine)
        for step, frozen in enumerate([False, True, True, False]):
            for each in (model, reference.model):
                each.head.requires_grad_(not frozen)
                each.blocks[0].up.bias.requires_grad_(frozen)
            check_a_step(rank, model, wrapped, stepper, reference, step)


def test_freezing_and_thawing_between_steps_is_followed():
    run_ranks(freeze_and_thaw, 2)


def narrow_ddp(rank):
    model = nn.Linear(1, 1, bias=False, dtype=torch.bfloat16)
    stepper = Stepper(wrapped := Ddp(model), None, normalize="none")
    for value in stepper.window([4096.0] + [1.0] * 64):
        stepper.backward(wrapped(torch.tensor([value], dtype=torch.bfloat16)).sum(), 1)
    return stepper.finish().norm


def test_ddp_adds_bfloat16_microbatches_in_float32():
    assert run_ranks(narrow_ddp, 2) == [2 * 4160] * 2


def overflow_on_one_shard(rank):
    for fused in (False, True):
        model, reference = wrap(Model(), "fsdp"), Reference()
        # With a large eps, Adam's update depends on the gradient's scale.
        optimizer = torch.optim.Adam(model.parameters(), 0.1, eps=0.1, fused=fused)
        expected = torch.optim.Adam(reference.model.parameters(), 0.1, eps=0.1)
        scaler = torch.amp.GradScaler("cpu", 64.0)
        stepper = Stepper(model, MAX_NORM, loss_scale=scaler, optimizer=optimizer, fused=fused)
        for step in range(3):
            for each in stepper.window(batches(step, rank)):
                stepper.backward(*loss_of(model, each))
            if (step, rank) == (1, 1):
                model.head.bias.grad.to_local()[0] = torch.inf
            assert stepper.finish().nonfinite_ranks == ([1] if step == 1 else [])
            scaler.step(optimizer)
            scaler.update()
            if step != 1:
                reference.step(everyone(step, 2))
                expected.step()
        assert scaler.get_scale() == 32
        for ours, theirs in zip(model.parameters(), reference.model.parameters(), strict=True):
            torch.testing.assert_close(whole(ours), theirs.float(), rtol=1e-5, atol=1e-6)


def test_all_ranks_skip_an_overflow_on_one():
    run_ranks(overflow_on_one_shard, 2)


def run_until(stepper, wrapped, microbatches, stop):
    for index, each in enumerate(stepper.window(microbatches)):
        stepper.backward(*loss_of(wrapped, each))
        if index + 1 == stop:
            break
    return stepper.finish()


def uneven_fsdp_windows(rank):
    model, _, stepper, reference = start("fsdp")
    data = batches(0, rank)
    failures = [
        failure_of(run_window, stepper, model, kind(data[: count if rank == 2 else 3]))
        for kind, count in ((list, 2), (list, 0), (iter, 2))
    ]
    failures.append(failure_of(run_until, stepper, model, iter(data), 1 if rank == 2 else 3))
    failures.append(failure_of(run_until, stepper, model, data, 1))
    assert engine_intact()
    reference.step(everyone(0, 3, 2)).compare(run_until(stepper, model, iter(data), 2), model)
    assert run_window(stepper, model, []).norm == 0
    reference.step(everyone(0, 3)).compare(run_window(stepper, model, data), model)
    return failures


def test_fsdp_ranks_with_different_windows_get_an_error_and_carry_on():
    for *uneven, left_a_list in run_ranks(uneven_fsdp_windows, 3):
        claims = ["2 here, but 3", "0 here, but 3", "2 here, but more than 2", "1 here, but more"]
        for (kind, message, ranks), claim in zip(uneven, claims, strict=True):
            assert (kind, ranks) == ("ArgumentError", [2]) and claim in message, message
        assert "give it an iterator" in left_a_list[1]


def bad_weight_and_exceptions(rank):
    failures = []
    for engine in ("ddp", "fsdp"):
        everything = _, wrapped, stepper, _ = start(engine)
        for index, each in enumerate(stepper.window(batches(0, rank))):
            loss_sum, weight = loss_of(wrapped, each)
            stepper.backward(loss_sum, -1 if (rank, index) == (1, 2) else weight)
        failures.append(failure_of(stepper.finish))
        check_a_step(rank, *everything)
        with contextlib.suppress(MemoryError):
            for index, each in enumerate(stepper.window(batches(1, rank))):
                loss = loss_of(wrapped, each)
                if index == 2:
                    raise MemoryError
                stepper.backward(*loss)
        stepper.reset()
        check_a_step(rank, *everything)
        check_a_step(rank, *everything, step=1)
    return failures


def test_ranks_carry_on_after_a_bad_weight_or_a_reset():
    for failures in run_ranks(bad_weight_and_exceptions, 2):
        for kind, message, ranks in failures:
            assert (kind, ranks) == ("ArgumentError", [1]) and "-1" in message


def fail_on_one_rank(rank, engine, where):
    def fail(*_):
        raise MemoryError("no room")

    _, wrapped, stepper, _ = start(engine)

    def loop():
        with guard() if where == "forward" else contextlib.nullcontext():
            for index, each in enumerate(stepper.window(batches(0, rank))):
                failing = (rank, index) == (1, 1)
                if failing and where == "forward":
                    fail()
                if failing and where == "abort":
                    stepper.abort("no room")
                loss_sum, weight = loss_of(wrapped, each)
                if failing and where == "constant":
                    loss_sum, weight = torch.zeros((), requires_grad=True), 0
                elif failing:
                    loss_sum.register_hook(fail)
                stepper.backward(loss_sum, weight)
            stepper.finish()

    failure = failure_of(loop)
    default_job().barrier()  # Each rank has spent exactly one call on the failure.
    return failure


@pytest.mark.parametrize(
    ("engine", "where"), [("ddp", "abort"), ("fsdp", "backward"), ("fsdp", "forward")]
)
def test_a_failure_reaches_a_rank_that_is_blocked_in_the_engine(engine, where):
    for kind, message, ranks in run_ranks(fail_on_one_rank, 2, engine, where):
        assert (kind, ranks) == ("ArgumentError", [1]) and "no room" in message, message


def test_a_loss_that_does_not_reach_fsdp_fails_on_all_ranks():
    for kind, message, ranks in run_ranks(fail_on_one_rank, 2, "fsdp", "constant", timeout=60):
        assert (kind, ranks) == ("ArgumentError", [1]) and "reaches the model" in message, message
