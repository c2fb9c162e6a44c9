"""Ordinary training loops that are more than one model, one loss and one optimizer."""

import copy
import gc
import pickle

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Replicate
from torch.nn import functional
from torch.nn.parallel import DistributedDataParallel as Ddp

from gradcoord import ArgumentError, LayoutError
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
    relative,
    run_window,
    sgd,
    whole,
)


def wrap(model, engine, shape=None):
    if engine == "ddp":
        return Ddp(model)
    names = ("replicate", "shard") if shape else None
    mesh = init_device_mesh("cpu", shape or (dist.get_world_size(),), mesh_dim_names=names)
    for module in (*getattr(model, "blocks", ()), model):
        fully_shard(module, mesh=mesh)
    return model


def pair():
    torch.manual_seed(0)
    return nn.Linear(3, 3), nn.Sequential(nn.Linear(3, 3), nn.Tanh(), nn.Linear(3, 1))


def noise(step, rank):
    generator = torch.Generator().manual_seed(10 * step + rank)
    return [torch.randn(2 + rank + i, 3, generator=generator) for i in range(2)]


def adversarial_loss(maker, critic, turn, rows):
    fake = maker(rows) if turn == 0 else maker(rows).detach()
    return functional.softplus(critic(fake) * (2 * turn - 1)).sum(), len(rows)


def adversarial(rank):
    for engine in ("ddp", "fsdp"):
        for how in ("frozen", "stray", "stray, cleared late"):
            models, twins = pair(), pair()
            wrapped = [wrap(model, engine) for model in models]
            steppers = [Stepper(each, 1e-3) for each in wrapped]
            optimizers = [sgd(model) for model in models]
            references = [Reference(twin, 1e-3) for twin in twins]
            for step, turn in ((step, turn) for step in range(3) for turn in (0, 1)):
                stepper = steppers[turn]
                if how != "stray, cleared late":
                    models[turn].zero_grad()
                models[1].requires_grad_(turn == 1 or how != "frozen")
                for index, rows in enumerate(stepper.window(noise(step, rank))):
                    loss = stepper.record(*adversarial_loss(*wrapped, turn, rows))
                    if index == 0 and how == "stray, cleared late":
                        optimizers[turn].zero_grad(set_to_none=step == 1)
                    loss.backward()
                models[1].requires_grad_(True)
                references[turn].step(
                    noise(step, 0) + noise(step, 1),
                    lambda _, rows, at=(*twins, turn): adversarial_loss(*at, rows.double()),
                )
                references[turn].compare(stepper.finish(), models[turn]).update(optimizers[turn])


def test_a_gan_trains_as_in_one_process_whatever_reaches_the_critic_between_its_steps():
    run_ranks(adversarial, 2)


def own_backwards_first(rank):
    for engine in ("ddp", "fsdp"):
        model, reference = Model(), Reference()
        wrapped = wrap(model, engine)
        stepper = Stepper(wrapped, MAX_NORM)
        for step in range(2):  # With no zero_grad: the last step's gradients never count.
            *own, last = batches(step, rank)
            losses = []
            for each in own:
                losses.append(loss_of(wrapped, each))
                losses[-1][0].backward()
            stepper.backward(*loss_of(wrapped, last))
            for loss_sum, weight in losses:
                stepper.record(loss_sum.item(), weight)
            reference.step(everyone(step, 3)).compare(stepper.finish(), model)


def test_backwards_before_the_window_count_once_each():
    run_ranks(own_backwards_first, 3)


def after_the_stepper(rank):
    found = {}
    for engine in ("ddp", "fsdp"):
        for how in ("closed", "gone", "in a cycle", "replaced"):
            model = nn.Linear(1, 1, bias=False)
            wrapped = wrap(model, engine)
            stepper = Stepper(wrapped)
            stepper.backward(wrapped(torch.ones(1)).sum(), 1)
            stepper.finish()
            if how == "closed":
                with stepper:
                    stepper.record(0, 0)
                assert "closed" in failure_of(stepper.finish)[1]
            elif how == "replaced":
                stepper = Stepper(wrapped)
            else:
                stepper.cycle = stepper if how == "in a cycle" else None
                del stepper
                if how == "in a cycle":
                    gc.collect()
            model.zero_grad()
            wrapped(torch.full([1], 1.0 + rank)).sum().backward()
            found[engine, how] = whole(model.weight.grad).item()
    return found


def test_a_wrapper_averages_again_once_its_last_stepper_is_closed_or_gone():
    for found in run_ranks(after_the_stepper, 2):
        assert found == {key: 3 if key[1] == "replaced" else 1.5 for key in found}


def test_a_stepper_that_lives_until_exit_ends_quietly(python, tmp_path):
    script = """
        import sys, torch, gradcoord.torch
        torch.distributed.init_process_group("gloo", f"file://{sys.argv[1]}", rank=0, world_size=1)
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 2))
        stepper = gradcoord.torch.Stepper(model)
        stepper.backward(model(torch.ones(2)).sum(), 1)
        stepper.finish()
        torch.distributed.destroy_process_group()
    """
    process = python(script, tmp_path / "store")
    assert process.wait() == 0, process
    assert "Exception ignored" not in process.stderr, process


def putting_off_the_all_reduce(rank):
    model, reference = Model(), Reference()
    stepper = Stepper(wrap(model, "fsdp", (2, 2)), MAX_NORM, sync_on_last=False)
    for step, last in enumerate([2, None, 2]):
        for index, each in enumerate(stepper.window(batches(step, rank))):
            model.set_requires_all_reduce(index == last)
            stepper.backward(*loss_of(model, each))
        reference.step(everyone(step, 4)).compare(stepper.finish(), model).update(sgd(model))


def test_hsdp_may_put_off_its_all_reduce_even_past_the_last_microbatch():
    run_ranks(putting_off_the_all_reduce, 4)


def unused_parameters(rank):
    for engine in ("ddp", "fsdp"):
        model = nn.ParameterDict({k: torch.ones(3) for k in ("idle", "one", "zero", "all")})
        model.forward = lambda m=model: (
            m["all"].sum() + 0 * m["zero"].sum() + (m["one"].sum() if rank == 1 else 0)
        )
        wrapped = wrap(nn.Sequential(model), engine)
        (wrapped.module if engine == "ddp" else wrapped).forward = model.forward
        stepper = Stepper(wrapped, None)
        stepper.backward(wrapped(), 1)
        stepper.finish()
        found = {k: p.grad is not None and whole(p.grad).tolist() for k, p in model.items()}
        assert found == {"idle": False, "one": [0.5] * 3, "zero": [0] * 3, "all": [1] * 3}


def test_only_a_parameter_that_no_rank_used_has_no_gradient():
    run_ranks(unused_parameters, 2)


class Spectral(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.linear = nn.Linear(3, 3)
        self.filter = nn.Parameter(torch.randn(3, 3, dtype=torch.complex64))

    def forward(self, rows):
        return (self.linear(rows).to(self.filter.dtype) @ self.filter.conj()).abs().square().sum()


def complex_parameters(rank, folder):
    twin = Spectral()
    sum(twin(rows) for each in (0, 1) for rows in noise(0, each)).backward()
    norm = nn.utils.clip_grad_norm_(twin.parameters(), MAX_NORM * 4) / 4
    for options in ({}, {"summed": ["*"]}):
        model = Spectral()
        wrapped = model if options else Ddp(model)
        stepper = Stepper(wrapped, MAX_NORM, **options)
        first, second = noise(0, rank)
        stepper.backward(wrapped(first), 1)
        stepper.save(folder / str(rank))
        stepper.restore(folder / str(rank))
        stepper.backward(wrapped(second), 1)
        assert stepper.finish().norm == pytest.approx(norm.item(), rel=1e-5)
        torch.testing.assert_close(model.filter.grad * 4, twin.filter.grad)


def test_complex_parameters_train_and_are_saved(tmp_path):
    run_ranks(complex_parameters, 2, tmp_path)


def compressed(rank):
    for hook in (default_hooks.fp16_compress_hook, default_hooks.bf16_compress_hook):
        for scale in (2.0**30, 2.0**-30):  # Far above and below what float16 holds.
            model = Model()
            wrapped = Ddp(model)
            wrapped.register_comm_hook(None, hook)
            stepper = Stepper(wrapped, MAX_NORM, loss_scale=scale)
            result = run_window(stepper, wrapped, batches(0, rank))
            tolerance = 2e-3 if hook is default_hooks.fp16_compress_hook else 2e-2
            Reference().step(everyone(0, 2)).compare(result, model, tolerance)
    with wrapped.join():
        return failure_of(run_window, stepper, wrapped, batches(0, rank))


def test_compression_neither_overflows_nor_underflows_and_join_is_refused():
    for kind, text, _ in run_ranks(compressed, 2):
        assert kind == "ArgumentError" and "join()" in text


class Wrapper(torch.optim.Optimizer):
    def __init__(self, inner):
        self.held, self.param_groups = [inner], inner.param_groups

    def step(self):
        self.held[0].step()


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("listed", [1, 2])
def test_one_scaler_serves_optimizers_that_the_stepper_was_given_or_not(fused, listed):
    model, reference = Model(), Reference()
    head = list(model.head.parameters())
    rest = [p for name, p in model.named_parameters() if not name.startswith("head")]
    optimizers = [torch.optim.SGD(each, 1.0, fused=fused) for each in (rest, head)]
    scaler = torch.amp.GradScaler("cpu", init_scale=1024.0)
    stepper = Stepper(model, MAX_NORM, loss_scale=scaler, optimizer=optimizers[:listed])
    for step in range(3):
        for each in batches(step, 0):
            stepper.backward(*loss_of(model, each))
        if step == 1:  # Only the first optimizer's gradients overflow, and both must skip.
            stepper.backward(model.gain.sum() * torch.inf, 1)
        assert stepper.finish().finite == (step != 1)
        for optimizer in optimizers:
            scaler.step(optimizer)
        scaler.update()
        if step != 1:
            reference.step(batches(step, 0)).update()
        assert relative(model.head.weight.detach(), reference.model.head.weight.detach()) < 1e-6
    assert pickle.loads(pickle.dumps(scaler)).get_scale() == 512


@pytest.mark.parametrize("closed", [False, True])
def test_a_scaler_is_told_of_the_steppers_own_steps_only(closed):
    model, _ = logits()
    optimizers = [torch.optim.SGD([each], 1.0) for each in (model.weight, model.bias)]
    scaler = torch.amp.GradScaler("cpu", init_scale=1024.0)
    stepper = Stepper(model, None, loss_scale=scaler, optimizer=optimizers[0])
    stepper.backward(model(torch.ones(2)).sum(), 1)
    stepper.finish()
    if closed:
        stepper.close()
    for _ in range(2):  # The second step is torch's alone.
        for optimizer in optimizers:
            scaler.step(optimizer)
        scaler.update()
        assert model.bias.grad.tolist() == [1] * 3
        model.zero_grad()
        scaler.scale(model(torch.ones(2)).sum()).backward()


def test_the_factor_reaches_a_fused_optimizer_inside_wrappers():
    model, reference = Model(), Reference()
    optimizer = Wrapper(Wrapper(sgd(model, fused=True)))
    run_window(Stepper(model, MAX_NORM, optimizer=optimizer, fused=True), model, batches(0, 0))
    optimizer.step()
    reference.step(batches(0, 0)).update()
    assert relative(model.head.weight.detach(), reference.model.head.weight.detach()) < 1e-6
    hidden = Wrapper(sgd(model, fused=True))
    hidden.held = {0: hidden.held[0]}
    with pytest.raises(ArgumentError, match="Wrapper was not made with fused=True"):
        Stepper(model, optimizer=hidden, fused=True)


LABELS = torch.arange(8) % 3
MEANS = {
    "cross entropy": lambda z: functional.cross_entropy(z, LABELS),
    "smoothed": lambda z: functional.cross_entropy(z, LABELS, label_smoothing=0.1),
    "soft": lambda z: functional.cross_entropy(z, LABELS) + 0.1 * z.square().mean(),
    "divided by the microbatches": lambda z: functional.cross_entropy(z, LABELS).double() / 4,
    "squared error": lambda z: functional.mse_loss(z, torch.zeros(8, 3)),
    "masked": lambda z: (z[:, 0] * torch.ones(8)).sum() / (torch.ones(8).sum() + 1e-8),
    "a sum over the count": lambda z: z.sum() / 8 / 4,
    "batchmean": lambda z: functional.kl_div(z, torch.ones(8, 3), reduction="batchmean"),
    "soft targets": lambda z: functional.cross_entropy(z, torch.ones(8, 3) / 3),
    "a mean of means": lambda z: (z[:4].mean() + z[4:].mean()) / 8,
    "of rows": lambda z: z.square().sum(-1).mean(),
}
SUMS = {
    "cross entropy": lambda z: functional.cross_entropy(z, LABELS, reduction="sum"),
    "times the count": lambda z: functional.cross_entropy(z, LABELS) * 8,
    "times a tensor": lambda z: 0.1 * (functional.cross_entropy(z, LABELS) * torch.tensor(8)),
    "with a mean beside it": lambda z: z.sum() + z.square().mean(),
    "of means": lambda z: z.square().mean(-1).sum(),
    "a mean of columns": lambda z: (z @ torch.ones(3, 8)).sum(0).mean(),
    "divided": lambda z: z.sum() / 3,
    "divided, with a mean": lambda z: z.square().sum() / 2 + functional.cross_entropy(z, LABELS),
    "divided and multiplied": lambda z: z.sum() / 8 * 8,
    "over a fraction": lambda z: functional.cross_entropy(z, LABELS) / 0.125,
}


def logits():
    model = nn.Linear(2, 3)
    return model, model(torch.ones(8, 2))


@pytest.mark.parametrize("name", MEANS)
def test_a_mean_with_the_weight_of_a_sum_is_refused(name):
    model, z = logits()
    with pytest.raises(ArgumentError, match=r'is a mean.*weight of 8.*reduction="sum"'):
        Stepper(model).backward(MEANS[name](z), 8)
    Stepper(model).record(MEANS[name](z), 1)
    Stepper(model, normalize="steps").record(MEANS[name](z), 8)


@pytest.mark.parametrize("name", SUMS)
def test_a_sum_is_not_taken_for_a_mean(name):
    model, z = logits()
    stepper = Stepper(model)
    stepper.backward(SUMS[name](z), 8)
    assert stepper.finish().weight == 8


@pytest.mark.parametrize("mean", [functional.mse_loss, lambda a, b: (a - b).sum() / len(a)])
@pytest.mark.parametrize("sequences", [2, 4])
def test_a_sum_of_one_mean_for_each_sequence_is_a_sum(mean, sequences):
    model, z = logits()
    stepper = Stepper(model)
    stepper.backward(sum(mean(a, torch.zeros_like(a)) for a in z.chunk(sequences)), sequences)
    assert stepper.finish().weight == sequences


@pytest.mark.parametrize("first", [1, 8])
def test_a_constant_divisor_may_equal_a_later_weight(first):
    model, _ = logits()
    stepper = Stepper(model)
    for rows in (first, 2):
        stepper.backward(model(torch.ones(rows, 2)).square().sum() / 2, rows)
    assert stepper.finish().weight == first + 2


@pytest.mark.parametrize("scale", [1.0, 4.0])
def test_only_a_backward_that_adds_to_gradients_must_start_from_what_record_returns(scale):
    model, z = logits()
    stepper = Stepper(model, None, loss_scale=scale)
    recorded = stepper.record(loss := z.sum(), 8)
    torch.autograd.grad(loss / 8, model.bias, retain_graph=True)
    recorded.backward(retain_graph=True)
    torch.autograd.grad(recorded / 8, model.bias, retain_graph=True)
    assert stepper.finish().finite and model.bias.grad.tolist() == [1] * 3
    (stepper.record(z.sum(), 8) / 2).backward(inputs=[model.bias])
    with pytest.raises(ArgumentError, match=r"multiplied by 0\.5"):
        stepper.finish()


def test_what_record_returns_must_be_backpropagated_as_it_is():
    model, _ = logits()
    stepper = Stepper(model, loss_scale=4.0)
    (stepper.record(model(torch.ones(2)).sum(), 1) / 2).backward()
    with pytest.raises(ArgumentError, match=r"multiplied by 0\.5"):
        stepper.finish()
    stepper.record(loss := model(torch.ones(2)).sum(), 1)
    loss.backward()
    with pytest.raises(ArgumentError, match="lacks the loss scale"):
        stepper.finish()


class Quotient(torch.autograd.Function):
    @staticmethod
    def forward(ctx, total, count):
        ctx.count = count
        return total / count

    @staticmethod
    def backward(ctx, gradient):
        return gradient / ctx.count, None


def means_of_nothing(rank):
    mesh = init_device_mesh("cpu", (2, 1), mesh_dim_names=("data", "tensor"))["tensor"]

    def on_mesh(total, count):
        return (DTensor.from_local(total, mesh, [Replicate()]) / count).to_local()

    compiled = torch.compile(torch.div, backend="aot_eager")
    for divide in (Quotient.apply, compiled, on_mesh):
        model = nn.Linear(1, 1, bias=False)
        stepper = Stepper(wrapped := Ddp(model), None)
        count = torch.tensor(float(rank))
        stepper.backward(
            divide(wrapped(torch.ones(rank, 1)).sum() + model.weight.sum(), count), rank
        )
        assert stepper.finish().finite and model.weight.grad.item() == 2


def test_a_nan_of_weight_0_stays_out_of_custom_compiled_and_dtensor_operations():
    run_ranks(means_of_nothing, 2)


def test_an_engine_that_is_not_supported_is_refused_by_name():
    engine = type("DeepSpeedEngine", (nn.Linear,), {"__module__": "deepspeed.runtime.engine"})
    with pytest.raises(LayoutError, match='"weight" is under DeepSpeed\'s DeepSpeedEngine'):
        Stepper(type("Mine", (engine,), {})(2, 2))
    inner = copy.deepcopy(nn.Linear(2, 2))
    inner.weight.ds_id = 0
    with pytest.raises(LayoutError, match="belong to DeepSpeed ZeRO"):
        Stepper(inner)
