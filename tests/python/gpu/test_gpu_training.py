"""Steppers, losses and scopes on a GPU, beside one float64 process on the CPU."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn import functional
from torch.nn.parallel import DistributedDataParallel

import gradcoord
from gradcoord.torch import Scope, Stepper, clip_grad_norm_, losses

from gpu_support import (
    TOLERANCE,
    backend_on,
    compare,
    moved,
    needs_card,
    noise,
    on_both,
    on_card,
    torch_never_waits,
    train,
)
from ranks import run_ranks
from stepper_support import (
    MAX_NORM,
    Model,
    Reference,
    batches,
    loss_of,
    relative,
    run_window,
    whole,
)


@pytest.fixture(scope="module")
def job():
    with gradcoord.connect(world_size=1) as alone:
        yield alone


def model_on(device, *, offload=False):
    """With `offload`, the embedding stays on the CPU."""
    model = Model().to(device)
    if offload:
        model.embed.cpu()
        model.embed.register_forward_pre_hook(lambda _, inputs: inputs[0].cpu())
        model.embed.register_forward_hook(lambda _, inputs, output: output.to(device))
    return model


@on_both
@pytest.mark.parametrize("offload", [False, True])
def test_stepper_trains_as_float64_does(job, device, offload):
    model = model_on(device, offload=offload)
    train(Stepper(model, MAX_NORM, job=job), model, model, device)


@on_card
@pytest.mark.parametrize("setting", ["plain", "offload", "scaler"])
def test_fused_adamw_applies_the_steps_factor(job, device, setting):
    model = model_on(device, offload=setting == "offload")
    optimizer = torch.optim.AdamW(model.parameters(), betas=(0.5, 0.5), fused=True)
    scaler = torch.amp.GradScaler(device, init_scale=1024.0, enabled=setting == "scaler")
    stepper = Stepper(model, MAX_NORM, loss_scale=scaler, optimizer=optimizer, fused=True, job=job)
    result = run_window(stepper, model, moved(batches(0, 0), device))
    scaler.step(optimizer)
    scaler.update()
    # Adam's update hardly depends on the factor, but its first moment does.
    reference = Reference().step(batches(0, 0))
    compare(reference, result, model, lambda parameter: 2 * optimizer.state[parameter]["exp_avg"])


@on_both
def test_steppers_window_is_saved_and_restored(job, device, tmp_path):
    microbatches = moved(batches(0, 0), device)
    first, second = model_on(device), model_on(device)
    stepper = Stepper(first, MAX_NORM, job=job)
    stepper.backward(*loss_of(first, microbatches[0]))
    stepper.save(tmp_path / "window")
    stepper = Stepper(second, MAX_NORM, job=job)
    stepper.restore(tmp_path / "window")
    result = run_window(stepper, second, microbatches[1:])
    compare(Reference().step(batches(0, 0)), result, second)


@on_both
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_window_never_makes_torch_wait(job, device, dtype):
    model = nn.Linear(2, 1, bias=False, device=device, dtype=dtype)
    inputs = torch.tensor([3.0, 4.0], device=device, dtype=dtype)
    weights = [torch.ones((), device=device), torch.tensor(1.0), 1.0, 0.0]
    stepper = Stepper(model, None, loss_scale=8.0, job=job)
    with torch_never_waits(device):
        for weight in stepper.window(weights):
            stepper.backward(model(inputs).sum(), weight)
        result = stepper.finish()
    assert (result.norm, result.weight) == (5, 3)
    assert model.weight.grad.tolist() == [[3, 4]]


@on_both
@pytest.mark.parametrize("chunked", [False, True])
def test_packed_causal_loss_matches_float64(job, device, chunked):
    tensors = [noise(12, 8), noise(11, 8, seed=1) / 4]
    labels = torch.tensor([1, 2, 3, -100, 5, 6, 7, 8, 9, 10, 0, 1])
    targets = labels.roll(-1).index_fill(0, torch.tensor([4, 11]), -100)
    exact = [each.double().requires_grad_() for each in tensors]
    expected = functional.cross_entropy(exact[0] @ exact[1].T, targets)
    expected.backward()

    hidden, head = (each.to(device).requires_grad_() for each in tensors)
    if chunked:
        terms = losses.causal_cross_entropy(
            hidden, head, labels.to(device), packing=losses.Packing([5, 7]), chunk_rows=4
        )
    else:
        terms = losses.cross_entropy(hidden @ head.T, targets.to(device))
    loss = terms.complete(job)
    loss.mean().backward()
    assert (loss.global_count, loss.global_weight) == (9, 9)
    assert loss.global_mean() == pytest.approx(expected.item(), rel=TOLERANCE)
    for given, wanted in zip((hidden, head), exact, strict=True):
        assert relative(given.grad.cpu(), wanted.grad) < TOLERANCE


def _with_one_rank(_, device, store, body):
    dist.init_process_group(backend_on(device), f"file://{store}", rank=0, world_size=1)
    body(device)


def _ddp(device):
    model = model_on(device)
    wrapped = DistributedDataParallel(model, gradient_as_bucket_view=True)
    train(Stepper(wrapped, MAX_NORM), wrapped, model, device)


def _sharded(device):
    model, mesh = model_on(device), init_device_mesh(device, (1,))
    for module in (*model.blocks, model):
        fully_shard(module, mesh=mesh)
    return model


def _fsdp(device):
    model = _sharded(device)
    train(Stepper(model, MAX_NORM), model, model, device)


def _fsdp_clip(device):
    model = _sharded(device)
    # The first call declares the layout, and the second uses it again.
    for step in range(2):
        reference = Reference().step(batches(step, 0, 1))
        model.zero_grad()
        loss_sum, weight = loss_of(model, moved(batches(step, 0, 1), device)[0])
        (loss_sum / weight).backward()
        norm = clip_grad_norm_(model.parameters(), MAX_NORM)
        assert norm.device.type == device
        assert norm.item() == pytest.approx(reference.norm, rel=TOLERANCE)
        expected = reference.model.head.weight.grad
        assert relative(whole(model.head.weight.grad).cpu(), expected) < TOLERANCE


def _scope(device):
    rows = noise(5, 3).to(device).requires_grad_()
    with Scope() as scope:
        arrived, route = scope.all_to_all(scope.gather(rows, "sequence"), [5], "experts")
        returned = scope.send_back(2 * arrived, route)
        loss = scope.complete(losses.squared_error(returned, torch.zeros_like(rows)))
        loss.local_sum.backward()
    assert loss.global_count == 15
    torch.testing.assert_close(rows.grad, 8 * rows.detach())


@on_card
@pytest.mark.parametrize("body", [_ddp, _fsdp, _fsdp_clip, _scope])
def test_one_rank_on_nccl(device, tmp_path, body):
    run_ranks(_with_one_rank, 1, device, tmp_path / "store", body, process_group=False, timeout=60)


def _sharing(rank, device):
    model = model_on(device)
    wrapped = DistributedDataParallel(model)
    return train(Stepper(wrapped, MAX_NORM), wrapped, model, device, rank, 2)


@on_card
def test_two_ranks_share_a_card_on_gloo(device):
    first, second = run_ranks(_sharing, 2, device, timeout=60)
    assert first == second


def _captured(_):
    parameter = torch.zeros(2, device="cuda")
    parameter.grad = torch.ones(2, device="cuda")
    torch.nn.utils.clip_grad_norm_(parameter, 1.0)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        norm = clip_grad_norm_(parameter, 1.0)
    parameter.grad.copy_(torch.tensor([3.0, 4.0]))
    graph.replay()
    return [norm.item(), *parameter.grad.tolist()]


@needs_card
def test_clip_grad_norm_can_be_captured_in_a_cuda_graph():
    # In a process of its own, since a capture that fails spoils later work.
    (found,) = run_ranks(_captured, 1, process_group=False, timeout=60)
    assert found == pytest.approx([5, 0.6, 0.8], rel=1e-5)
