"""Steps and clips that do not wait for a card, beside those that do."""

import math

import pytest
import torch

import gradcoord
from gradcoord.torch import Stepper, clip_grad_norm_

from gpu_support import late, moved, needs_card, noise, on_both, on_card, same, torch_never_waits
from stepper_support import MAX_NORM, Model, batches, loss_of


@pytest.fixture(scope="module")
def job():
    with gradcoord.connect(world_size=1) as alone:
        yield alone


def holding(gradient):
    parameter = torch.zeros_like(gradient)
    parameter.grad = gradient
    return parameter


def clipped_on_cpu(values):
    expected = holding(values.cpu().clone())
    return clip_grad_norm_(expected, 30.0), expected.grad


@needs_card
def test_clip_returns_while_its_stream_is_busy():
    values = noise(50_000).cuda()
    for is_first in (True, False):  # The first allocates, and loads kernels.
        parameter = holding(late(values))
        norm = clip_grad_norm_(parameter, 30.0)
        assert is_first or not torch.cuda.current_stream().query()
        assert all(map(same, (norm, parameter.grad), clipped_on_cpu(values)))


@needs_card
def test_clip_in_a_cuda_graph_is_exact_in_each_replay():
    parameter, graph = holding(noise(50_000).cuda()), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        norm = clip_grad_norm_(parameter, 30.0)
    for scale in (1.0, 1e-6, 1e25):  # torch's norm of the last is infinite.
        values = noise(50_000, seed=1) * scale
        parameter.grad.copy_(values)
        graph.replay()
        assert all(map(same, (norm, parameter.grad), clipped_on_cpu(values)))


@on_card
def test_compiled_clip_is_exact(device):
    parameter = holding((values := noise(5000) * 1e25).to(device, copy=True))
    norm = torch.compile(lambda: clip_grad_norm_([parameter], 30.0), fullgraph=True)()
    assert all(map(same, (norm, parameter.grad), clipped_on_cpu(values)))


@on_both
@pytest.mark.parametrize("fused", [False, True])
def test_queued_steps_train_as_blocking_ones_and_skip_a_nan(job, device, fused):
    def train(is_queued):
        model = Model().to(device)
        optimizer = torch.optim.AdamW(model.parameters(), 0.01, fused=True)
        stepper = Stepper(model, MAX_NORM, optimizer=optimizer, fused=fused, job=job)
        results = []
        for step in range(4):
            for each in stepper.window(moved(batches(step, 0), device)):
                loss_sum, weight = loss_of(model, each)
                stepper.backward(loss_sum * (math.nan if step == 2 else 1), weight)
            if is_queued and step > 0:
                late(model.gain.detach())
                with torch_never_waits(device):
                    pending = stepper.finish_async()
                assert pending.ready() == (device == "cpu")
                results.append(pending.result())
                assert pending.ok.item() == results[-1].finite
            else:
                results.append(stepper.finish())
            if fused or results[-1].finite:
                optimizer.step()
            optimizer.zero_grad()
        return [each.norm for each in results], [p.detach().cpu() for p in model.parameters()]

    (norms, weights), (expected_norms, expected) = train(True), train(False)
    # Backward's own sums may not repeat to the bit on a card.
    assert norms == pytest.approx(expected_norms, rel=1e-4, nan_ok=True) and math.isnan(norms[2])
    torch.testing.assert_close(weights, expected, rtol=1e-3, atol=1e-4)


class Scales(torch.nn.Module):
    """Its backward has no sums, so it repeats to the bit."""

    def __init__(self, count):
        super().__init__()
        types = [torch.float32, torch.bfloat16, torch.float32]
        self.p = torch.nn.ParameterList(noise(33, dtype=types[i % 3], seed=i) for i in range(count))

    def forward(self, first):
        return torch.cat([each.float() for each in self.p[first::2]]).square().sum()


# The last has more launches behind the wait than CUDA's queue holds.
@on_both
@pytest.mark.parametrize(("fused", "count"), [(False, 12), (True, 12), (False, 1200)])
def test_terms_limits_and_spikes_are_queued_with_the_bits_of_finish(job, device, fused, count):
    limits = {f"p.{i}": 1.0 + i for i in range(1, count)} if count > 12 else {"p.[147]": 0.1}

    def train(is_queued):
        model = Scales(count).to(device)
        optimizer = torch.optim.AdamW(model.parameters(), 1e-3, fused=True)
        options = {"optimizer": optimizer, "fused": fused, "norms": "parameters", "job": job}
        stepper = Stepper(model, limits | {"*": 0.5}, skip=gradcoord.SkipSpikes(4, 100), **options)
        weights = {"even": 4, "odd": 2, "none": 0}
        on_device = {name: torch.tensor(each, device=device) for name, each in weights.items()}
        results = []
        for step, factor in enumerate([1, 1, 1, 1e4, 1]):
            stepper.announce(weights)
            terms = {"even": model(0) * factor, "odd": model(1), "none": model(1) * math.nan}
            stepper.backward(terms, on_device)
            if is_queued and step > 0:
                late(model.p[0].detach())
                with torch_never_waits(device):
                    pending = stepper.finish_async()
                results.append(pending.result())
                assert pending.ok.item() == results[-1].ok
            else:
                results.append(stepper.finish())
            assert results[-1].finite and results[-1].ok == (factor == 1)
            before = model.p[0].detach().clone()
            if fused or results[-1].ok:
                optimizer.step()
            assert torch.equal(before, model.p[0]) != results[-1].ok
            assert any(each.grad.any() for each in model.p) == results[-1].ok
            optimizer.zero_grad()
        return results, list(model.parameters())

    (results, parameters), (expected_results, expected) = train(True), train(False)
    assert results == expected_results and all(map(same, parameters, expected))


@on_both
def test_sparse_gradient_is_clipped_by_finish_async(job, device):
    model = torch.nn.Embedding(1000, 2, sparse=True).to(device)
    stepper = Stepper(model, 0.5, epsilon=0, job=job)
    stepper.backward(model(torch.tensor([3] * 3 + [900] * 4, device=device))[:, 0].sum(), 2)
    assert stepper.finish_async().norm.item() == 2.5 and model.weight.grad.is_sparse
    rows = model.weight.grad.to_dense()[[3, 900], 0].tolist()
    assert rows == pytest.approx([0.3, 0.4])


@on_both
@pytest.mark.parametrize("fused", [False, True])
def test_grad_scaler_tells_a_queued_spike_from_an_overflow(job, device, fused):
    model = torch.nn.Linear(1, 1, bias=False, device=device)
    scaler = torch.amp.GradScaler(device, init_scale=64.0)
    optimizer = torch.optim.SGD(model.parameters(), 1.0, weight_decay=0.5, fused=fused)
    options = {"optimizer": optimizer, "loss_scale": scaler, "fused": fused, "job": job}
    stepper = Stepper(model, skip=gradcoord.SkipSpikes(8, 6), **options)
    for gradient in [0.4, 0.6, 0.5, 0.4, 0.6, 50.0, 0.5, math.inf]:
        before = model.weight.item()
        stepper.backward(model.weight.sum() * gradient, 1)
        stepper.finish_async()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        assert (model.weight.item() == before) == (gradient >= 50)
        assert scaler.get_scale() == (32 if gradient == math.inf else 64)
