"""clip_grad_norm_ on DTensors, on four processes, against torch's on the whole gradients."""

import contextlib
import math
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed._shard import sharded_tensor, sharding_spec
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import gradcoord
from gradcoord.torch import clip_grad_norm_, default_job
from gradcoord.torch._clip import scaling

from ranks import run_ranks

stock = torch.nn.utils.clip_grad_norm_
INF, NAN = math.inf, math.nan
SCENARIOS = []


def scenario(function):
    SCENARIOS.append(function)
    return function


def whole(tensor):
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def held(gradient, mesh=None, *placements):
    """A parameter whose gradient, put together, is `gradient`."""

    def place(tensor):
        return distribute_tensor(tensor, mesh, placements, src_data_rank=None) if mesh else tensor

    parameter = nn.Parameter(place(torch.zeros_like(gradient)))
    parameter.grad = place(gradient.clone())
    return parameter


def mixture(grid):
    return [
        held(torch.randn(5, 3), grid, Shard(0), Shard(1)),
        held(torch.randn(1, 3), grid, Replicate(), Shard(0)),
        held(torch.randn(3), grid["dp"], Shard(0)),
        held(torch.randn(2, 2), grid["tp"], Replicate()),
        held(torch.randn(4)),
    ]


def check(parameters, *arguments, gradients=None):
    gradients = gradients or [whole(parameter.grad) for parameter in parameters]
    copies = {id(p): held(gradient) for p, gradient in zip(parameters, gradients, strict=True)}
    expected = stock(list(copies.values()), *arguments)
    norm = clip_grad_norm_(parameters, *arguments)
    assert isinstance(norm, DTensor)
    # to_local() too, since that is what item() reads.
    for found in (norm.to_local(), norm.full_tensor()):
        torch.testing.assert_close(found, expected, equal_nan=True)
    for parameter in parameters:
        expected = copies[id(parameter)].grad
        torch.testing.assert_close(whole(parameter.grad), expected, equal_nan=True)


@contextlib.contextmanager
def fails(parameters, kind, text, ranks=None):
    def snapshot():
        gradients = [each.grad for each in parameters if each.grad is not None]
        return [(g.to_local() if isinstance(g, DTensor) else g).clone() for g in gradients]

    before = snapshot()
    with pytest.raises(kind) as caught:
        yield caught
    assert text in str(caught.value)
    assert ranks is None or caught.value.ranks == ranks
    torch.testing.assert_close(snapshot(), before, rtol=0, atol=0, equal_nan=True)


@contextlib.contextmanager
def calls():
    """The names of the rounds that the default job makes."""
    made, job = [], default_job()
    run = type(job)._round

    def recorded(self, call, *arguments):
        made.append(call.__name__)
        return run(self, call, *arguments)

    with mock.patch.object(type(job), "_round", recorded):
        yield made


# First, while there is no job over all the ranks.
@scenario
def one_stage_clips_while_the_other_waits_for_it(rank, grid):
    if rank >= 2:
        check([held(torch.randn(5), grid["tp"], Shard(0)), held(torch.randn(2))], 0.5)
        dist.send(torch.ones(1), rank - 2)
    else:
        assert clip_grad_norm_(held(torch.tensor([3.0, 4.0])), 1) == 5
        dist.recv(torch.ones(1), rank + 2)


@scenario
def stages_have_their_own_norms_and_numbers_of_calls(rank, grid):
    stage = rank // 2
    for _ in range(1 + stage):
        check([held(torch.randn(3 + stage) + stage, grid["tp"], Shard(0))], 0.5 + stage)


@scenario
def a_stages_error_names_ranks_of_the_process_group(rank, grid):
    parameters = [held(torch.ones(2), grid["tp"], Shard(0)), held(torch.ones(2) * (1 + rank // 3))]
    if rank < 2:
        return check(parameters, 1)
    with fails(parameters, gradcoord.ReplicaError, '"parameters[1]"', [2, 3]) as caught:
        clip_grad_norm_(parameters, 1)
    assert "Stepper" in caught.value.__notes__[-1]


@scenario
def a_stage_carries_on_after_an_order_error(rank, grid):
    parameters = [held(torch.randn(5), grid["tp"], Shard(0))]
    if rank >= 2:
        with fails(parameters, gradcoord.OrderError, "max_norm", [2, 3]):
            clip_grad_norm_(parameters, rank)
    check(parameters, 0.5)


@scenario
def parameters_of_other_stages_are_left_out(rank, grid):
    meshes = [DeviceMesh("cpu", [0, 1]), DeviceMesh("cpu", [2, 3])]
    parameters = [held(torch.ones(4) * (1 + i), mesh, Shard(0)) for i, mesh in enumerate(meshes)]
    assert clip_grad_norm_(parameters, 1).item() == 2 * (1 + rank // 2)
    assert clip_grad_norm_([parameters[1 - rank // 2], held(torch.ones(9))], 1).item() == 3


@scenario
def fsdp_with_tensor_parallelism_returns_what_torch_does(rank, grid):
    model = nn.Sequential(nn.Linear(6, 8), nn.Tanh(), nn.Linear(8, 5))
    parallelize_module(model, grid["tp"], {"0": ColwiseParallel(), "2": RowwiseParallel()})
    fully_shard(model, mesh=grid["dp"])
    model(torch.randn(3, 6) + rank // 2).square().sum().backward()
    parameters = list(model.parameters())
    ours, theirs = (clip(parameters, INF) for clip in (clip_grad_norm_, stock))
    assert type(ours) is type(theirs) and ours.device_mesh == theirs.device_mesh
    torch.testing.assert_close(ours.full_tensor(), theirs.full_tensor())
    check(parameters, 0.5)


@scenario
def any_order_and_limit_on_different_meshes_with_plain_tensors(rank, grid):
    for order in (2, 1, 3.5, 0, -2, "inf", -INF):
        check(mixture(grid), 0.5, order)
    for limit in (100, 0, -1, INF, NAN, torch.tensor(0.25)):
        check(mixture(grid), limit)


@scenario
def a_row_and_a_column_of_a_grid_make_one_step(rank, grid):
    for _ in range(2):
        check([held(torch.randn(5), grid[name], Shard(0)) for name in ("dp", "tp")], 0.5)


@scenario
def the_norm_has_the_same_bits_under_any_sharding(rank, grid):
    gradient = (10 * torch.randn(37, 6, dtype=torch.float64)).exp()
    expected = clip_grad_norm_(held(gradient), 1).item()
    for placements in ([Shard(0), Shard(0)], [Replicate(), Shard(1)], [Replicate()] * 2):
        assert clip_grad_norm_(held(gradient, grid, *placements), 1).item() == expected


@scenario
def a_norm_that_torch_overflows_is_finite(rank, grid):
    parameter = held(torch.full((4,), 6e4).half(), grid, Shard(0), Shard(0))
    norm = clip_grad_norm_(parameter, 1)
    assert (norm.dtype, norm.item()) == (torch.float32, 12e4)
    assert parameter.grad.full_tensor().tolist() == [0.5] * 4


@scenario
def one_ranks_nonfinite_value_is_as_in_torch_on_all(rank, grid):
    for value in (NAN, INF):
        for order in (2, 1, INF, -INF):
            parameters = [held(torch.tensor([1, 2, value, 4]), grid, Shard(0), Shard(0))]
            if math.isnan(value) or order > 0:
                with fails(parameters, RuntimeError, "is non-finite"):
                    clip_grad_norm_(parameters, 1, order, error_if_nonfinite=True)
            check(parameters, 0.5, order)


@scenario
def unusual_gradients_on_some_ranks(rank, grid):
    for order in (2, 1, INF):
        parameters = [*mixture(grid), held(torch.randn(6).cfloat() * 1j, grid["tp"], Shard(0))]
        if rank == 1:
            parameters[4].grad = parameters[4].grad.repeat_interleave(2)[::2]
        check([*parameters, parameters[0]], 0.5, order)


@scenario
def shards_that_the_kernels_cannot_read_are_summed_in_float64(rank, grid):
    types = frozenset() if rank == 3 else scaling._FLOATS
    with mock.patch.object(scaling, "_FLOATS", types):
        for order in (2, INF):
            check(mixture(grid), 0.5, order)


@scenario
def copies_that_the_kernels_cannot_read_are_compared(rank, grid):
    parameters = mixture(grid)
    if rank == 3:
        parameters[4].grad *= 2
    types = frozenset() if rank >= 2 else scaling._FLOATS
    with (
        mock.patch.object(scaling, "_FLOATS", types),
        fails(parameters, gradcoord.ReplicaError, '"parameters[4]"', [3]),
    ):
        clip_grad_norm_(parameters, 0.5)


@scenario
def copies_reach_the_kernels_with_their_content_in_one_order(rank, grid):
    values = torch.randn(3, 2, dtype=torch.complex64)
    parameters = [held(values), held(values, grid["tp"], Shard(0))]
    forms = [values, values.T.contiguous().T, values.conj_physical().conj(), values.to_sparse()]
    parameters[0].grad = forms[rank].clone() if rank in (0, 3) else forms[rank]
    expected, clip = torch.view_as_real(values).clone(), gradcoord.Layout.clip
    with mock.patch.object(gradcoord.Layout, "clip", autospec=True, side_effect=clip) as spy:
        norm = clip_grad_norm_(parameters, INF)
    buffer = spy.call_args.args[1]["parameters[0]"]
    assert buffer.is_contiguous() and torch.equal(buffer, expected)
    assert norm.item() == pytest.approx(2**0.5 * expected.norm().item())
    for order in (2, INF):
        check([held(values), held(values, grid["tp"], Shard(0))], 0.5, order)


@scenario
def autograd_notices_that_a_saved_dtensor_was_clipped(rank, grid):
    parameter = held(torch.ones(4), grid["tp"], Shard(0))
    product = (parameter * parameter.grad).sum()
    clip_grad_norm_(parameter, 1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        product.backward()


def free(parameter):
    gradient = parameter.grad
    local = gradient.to_local() if isinstance(gradient, DTensor) else gradient
    local.untyped_storage().resize_(0)


@scenario
def one_ranks_freed_shard_fails_on_all(rank, grid):
    parameters = mixture(grid)
    if rank == 1:
        free(parameters[2])
    with fails(parameters[:2], gradcoord.ArgumentError, "freed or shrunk", [1]):
        clip_grad_norm_(parameters, 0.5, 1)


@scenario
def engines_that_hide_their_shards_are_refused_by_name(rank, grid):
    def marked(**marks):
        parameter = nn.Parameter(torch.ones(2))
        vars(parameter).update(marks)
        return [parameter]

    def fsdp1(**options):
        cpu = torch.device("cpu")
        return FullyShardedDataParallel(nn.Linear(2, 2), device_id=cpu, **options).parameters()

    spec = sharding_spec.ChunkShardingSpec(0, [f"rank:{each}/cpu" for each in range(4)])
    for text, parameters in [
        ("FSDP1.*own clip_grad_norm_", fsdp1()),
        ("FSDP1", fsdp1(use_orig_params=True)),
        ("DeepSpeed ZeRO.*gradient_clipping", marked(ds_id=0)),
        ("DeepSpeed ZeRO", marked(_hp_mapping=None)),
        ("ShardedTensor.*DTensors", [sharded_tensor.ones(spec, 8)]),
    ]:
        with pytest.raises(gradcoord.ArgumentError, match=text):
            clip_grad_norm_([held(torch.ones(2)), *parameters], 1)


# In these the ranks 0 and 1 are the first stage, and grid["dp"] links the stages.
def stage_of(rank, grid, gradients, meshed):
    place = (grid["tp"], Shard(0)) if meshed[rank // 2] else ()
    return [held(gradient, *place) for gradient in gradients[rank // 2]]


def check_stages(rank, grid, gradients, meshed, *arguments, group=None):
    parameters = stage_of(rank, grid, gradients, meshed)
    copies = [[held(gradient) for gradient in stage] for stage in gradients]
    expected = stock([*copies[0], *copies[1]], *arguments)
    norm = clip_grad_norm_(parameters, *arguments, group=grid["dp"] if group is None else group)
    assert isinstance(norm, DTensor) == bool(meshed[rank // 2] and parameters)
    torch.testing.assert_close(whole(norm), expected, equal_nan=True)
    for parameter, copy in zip(parameters, copies[rank // 2], strict=True):
        torch.testing.assert_close(whole(parameter.grad), copy.grad, equal_nan=True)


def two_stages():
    return [[torch.randn(5), torch.randn(2, 3), torch.ones(1)], [torch.randn(4)]]


MESHED = [(False, False), (True, True), (True, False)]


@scenario
def stages_get_the_norm_of_all_for_any_order_and_limit(rank, grid):
    for meshed in MESHED:
        for order in (2, 1, 3.5, 0, -2, INF, -INF):
            check_stages(rank, grid, two_stages(), meshed, 0.5, order)
            check_stages(rank, grid, [two_stages()[0], []], meshed, 0.5, order)
            check_stages(rank, grid, [[], []], meshed, 0.5, order)
        for limit in (100, 0, INF):
            check_stages(rank, grid, two_stages(), meshed, limit)
        for odd in ([1, NAN], [1, INF], [3j, 4 + 4j]):
            for order in (2, INF):
                gradients = [[torch.ones(2)], [torch.tensor(odd)]]
                check_stages(rank, grid, gradients, meshed, 0.5, order)


@scenario
def any_kind_of_group_will_do_and_a_stage_counts_once(rank, grid):
    column = default_job().group(f"column{rank % 2}", [rank % 2, rank % 2 + 2])
    for group in (grid["dp"].get_group(), column, dist.group.WORLD, default_job()):
        check_stages(rank, grid, two_stages(), (True, True), 0.5, group=group)
    alone = init_device_mesh("cpu", (4, 1), mesh_dim_names=("dp", "pp"))["pp"]
    assert clip_grad_norm_(held(torch.ones(4)), 1, group=alone) == 2
    with pytest.raises(gradcoord.ArgumentError, match="one dimension"):
        clip_grad_norm_(held(torch.ones(4)), 1, group=grid)


@scenario
def a_stage_whose_parameters_have_no_gradients_gets_the_norm(rank, grid):
    for meshed in MESHED:
        parameters = stage_of(rank, grid, [[torch.ones(4)], [torch.ones(4)]], meshed)
        if rank < 2:
            parameters[0].grad = None
        assert clip_grad_norm_(parameters, 1, group=grid["dp"]).item() == 2


@scenario
def the_norm_over_stages_does_not_overflow(rank, grid):
    for meshed in MESHED:
        for dtype, value, order, expected in [
            (torch.float16, 6e4, 2, 24e4),
            (torch.float64, 1e200, 4, 2e200),
            (torch.float64, 1e308, 2, INF),
        ]:
            gradients = [[torch.full((8,), value, dtype=dtype)]] * 2
            parameters = stage_of(rank, grid, gradients, meshed)
            norm = clip_grad_norm_(parameters, 1, order, group=grid["dp"])
            assert norm.item() == pytest.approx(expected)
            assert whole(parameters[0].grad).tolist() == pytest.approx([16 ** (-1 / order)] * 8)


@scenario
def one_ranks_error_reaches_every_stage_before_any_is_scaled(rank, grid):
    for meshed, culprit in [((True, True), 3), ((True, False), 2), ((True, False), 0)]:
        parameters = stage_of(rank, grid, two_stages(), meshed)
        if rank == culprit:
            free(parameters[0])
        with fails([] if rank == culprit else parameters, gradcoord.ArgumentError, "was freed"):
            clip_grad_norm_(parameters, 0.5, group=grid["dp"])
        check_stages(rank, grid, two_stages(), meshed, 0.5)


@scenario
def stages_that_disagree_fail_and_the_next_call_works(rank, grid):
    parameters = stage_of(rank, grid, two_stages(), (False, False))
    with fails(parameters, gradcoord.OrderError, "max_norm", [rank % 2, rank % 2 + 2]):
        clip_grad_norm_(parameters, 1 + rank // 2, group=grid["dp"])
    gradients = [[torch.ones(2)], [torch.ones(2) * rank]]
    parameters = stage_of(rank, grid, gradients, (True, False))
    kind = gradcoord.ReplicaError if rank < 2 else gradcoord.ArgumentError
    with fails(parameters, kind, "got norms from"):
        clip_grad_norm_(parameters, 1, group=grid["dp"])
    check_stages(rank, grid, two_stages(), (True, False), 0.5)


def partial(rank, grid, reduction="sum"):
    parameter = held(torch.zeros(3), grid["tp"], Replicate())
    local = torch.tensor([1.0, 2, 3]) * (-3) ** (rank % 2)
    parameter.grad = DTensor.from_local(local, grid["tp"], [Partial(reduction)])
    return parameter


@scenario
def partial_gradients_are_reduced_before_they_are_squared(rank, grid):
    for reduction, order in (("sum", 2), ("sum", 2), ("avg", 2), ("sum", 1)):
        check([*mixture(grid), partial(rank, grid, reduction)], 0.5, order)


@scenario
def a_partial_gradient_missing_on_one_rank_hangs_nobody(rank, grid):
    parameters = [*mixture(grid), partial(rank, grid)]
    if rank == 2:
        parameters[5].grad = None
    with fails(parameters, gradcoord.ArgumentError, "parameters[5] is missing", [2]):
        clip_grad_norm_(parameters, 0.5)
    check(mixture(grid), 0.5)


@scenario
def a_shard_with_no_gradient_counts_as_zeros(rank, grid):
    for missing in (None, 3, 0, None):
        parameter = held(torch.ones(12), grid, Shard(0), Shard(0))
        if rank == missing:
            parameter.grad = None
        expected = 12**0.5 if missing is None else 3
        assert clip_grad_norm_(parameter, 1).full_tensor().item() == pytest.approx(expected)
        if rank != missing:
            assert parameter.grad.to_local().tolist() == pytest.approx([1 / expected] * 3)
    parameter.grad = None
    norm = clip_grad_norm_(parameter, 1)
    assert type(norm) is torch.Tensor and norm == 0


@scenario
def a_copy_with_no_gradient_is_traced_to_its_rank(rank, grid):
    for order in (2, 1):
        parameters = mixture(grid)
        if rank == 1:
            parameters[3].grad = None
        with fails(parameters, gradcoord.ReplicaError, '"parameters[3]"', [1]):
            clip_grad_norm_(parameters, 0.5, order)


@scenario
def one_ranks_other_list_or_bad_limit_fails_on_all(rank, grid):
    check(mixture(grid), 0.5)
    parameters = mixture(grid)
    with fails(parameters, gradcoord.LayoutError, '"parameters[4]"', [3]):
        clip_grad_norm_(parameters[: 4 if rank == 3 else 5], 0.5)
    kind, text = (TypeError, "float()") if rank == 2 else (gradcoord.ArgumentError, "is None")
    with fails(parameters, kind, text):
        clip_grad_norm_(parameters, None if rank == 2 else 0.5)
    check(parameters, 0.5)


@scenario
def a_repeated_call_is_one_round_and_two_lists_are_declared_once(rank, grid):
    def lists():
        return [[held(torch.randn(size), grid, Shard(0), Replicate())] for size in (21, 22)]

    check(lists()[0], 0.5)
    with calls() as made:
        check(lists()[0], 0.5)
    assert made == ["clip"]
    with calls() as made:
        for parameters in (*lists(), *lists(), *lists()):
            check(parameters, 0.5)
    assert made.count("declare") == 1
    assert made[-4:] == ["all_gather", "clip"] * 2


@scenario
def a_layout_that_the_coordinator_dropped_is_declared_again(rank, grid):
    def one(size):
        return [held(torch.randn(size), grid, Shard(0), Replicate())]

    for before in ([31], [31, 32, 31]):
        for size in before:
            check(one(size), 0.5)
        for index in range(256):
            default_job().declare([gradcoord.Shard(f"other{index}", replicas=4)])
        with calls() as made:
            check(one(31), 0.5)
        assert made.count("declare") == 1


@scenario
def a_clip_that_does_not_wait_gives_the_same_and_fails_a_call_late(rank, grid):
    def clip(parameters):
        return clip_grad_norm_(parameters, 0.5, wait=False).to_local()

    def is_zero(parameters):
        return not any(whole(each.grad).any() for each in parameters)

    for length in (5, 5, 4, 4):  # All ranks change their parameters together.
        torch.manual_seed(length)
        given = mixture(grid)[:length]
        torch.manual_seed(length)
        expected = mixture(grid)[:length]
        assert clip(given) == clip_grad_norm_(expected, 0.5).to_local()
        assert all(torch.equal(whole(a.grad), whole(b.grad)) for a, b in zip(given, expected))  # noqa: B905
    for fault, kind in (("copy", gradcoord.ReplicaError), ("list", gradcoord.ArgumentError)):
        parameters = mixture(grid)
        for _ in range(2):
            clip(parameters)
        if rank == 1 and fault == "copy":
            parameters[-1].grad.neg_()
        more = [held(torch.ones(1))] if rank == 1 and fault == "list" else []
        assert clip(parameters + more).isnan() and is_zero(parameters)
        with pytest.raises(kind) as caught:
            clip(parameters)
        assert caught.value.ranks == [1]
        check(mixture(grid), 0.5)


@scenario
def limits_that_differ_are_an_order_error_and_a_new_epoch_works(rank, grid):
    parameters = mixture(grid)
    with fails(parameters, gradcoord.OrderError, "max_norm", [1]):
        clip_grad_norm_(parameters, 2 if rank == 1 else 1)
    default_job().rejoin()
    check(parameters, 0.5)


def everything(rank):
    grid = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
    for function in SCENARIOS:
        torch.manual_seed(0)
        function(rank, grid)
        dist.barrier()
    return len(SCENARIOS)


def test_every_scenario():
    # One set of processes, so that each scenario also starts from the state that others left.
    assert run_ranks(everything, 4) == [len(SCENARIOS)] * 4
