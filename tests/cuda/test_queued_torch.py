"""The package's queued steps, with torch's CPU tensors passed off as an emulated GPU's.

torch's own operations run at once, outside the stream. So a test holds the stream during a call,
and lets it run dry before torch looks at anything.
"""

import contextlib
import importlib
import re
import time
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from emulated_extension import emulation, gradcoord
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Shard

gt = importlib.import_module("gradcoord.torch")
STREAM = emulation.new_stream(0)
emulation.run_behind_host(STREAM)


def run_dry():
    emulation.set_held(STREAM, False)
    deadline = time.monotonic() + 60
    while not emulation.is_idle(STREAM):
        assert time.monotonic() < deadline, "the stream was left waiting"
        time.sleep(0.001)


@contextlib.contextmanager
def on_busy_gpu(*, may_wait=False, stays_busy=False):
    """Unless it `may_wait`, the block must queue work, and not wait for it."""
    capsule, *types = gradcoord._arrays.torch_exchange()
    exchange = emulation.on_gpu(capsule), *types
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("gradcoord._arrays.torch_exchange", lambda: exchange)
        patch.setattr("gradcoord._arrays.torch_stream", lambda _: STREAM)
        patch.setattr("gradcoord.torch._scalars.Scalars.is_queued", lambda _: True)
        emulation.set_held(STREAM, not may_wait)
        emulation.take_waits()
        try:
            yield
            assert may_wait or (emulation.take_waits() == 0 and not emulation.is_idle(STREAM))
        finally:
            if may_wait or not stays_busy:
                run_dry()


def holding(seed=0):
    """In float64, whose norm is a view of what the stream writes."""
    torch.manual_seed(seed)
    parameters = [torch.zeros(n, dtype=torch.float64, requires_grad=True) for n in (0, 5, 3000, 2)]
    for each in parameters[:-1]:
        each.grad = torch.randn_like(each)
    return parameters


def same_gradients(these, those):
    pairs = [(a.grad, b.grad) for a, b in zip(these, those, strict=True)]
    return all(b is None if a is None else torch.equal(a, b) for a, b in pairs)


@pytest.mark.parametrize("max_norm", [0.5, 1e9, float("inf")])
@pytest.mark.parametrize("listed_twice", [False, True])
def test_clip_of_plain_tensors_does_not_wait_and_has_the_cpus_bits(max_norm, listed_twice):
    expected, given = holding(), holding()
    wanted, version = gt.clip_grad_norm_(expected, max_norm), given[1].grad._version
    with on_busy_gpu():
        norm = gt.clip_grad_norm_(given * (1 + listed_twice), max_norm)
    assert norm == wanted and norm.dim() == 0 and same_gradients(given, expected)
    assert given[1].grad._version > version


def test_clip_follows_gradients_that_are_replaced_resized_viewed_or_freed():
    def change(parameters, how):
        torch.manual_seed(1)
        parameter = parameters[2]
        if how == "replaced":
            parameter.grad = torch.randn_like(parameter)
        elif how == "view":
            parameter.grad = torch.randn(3007, dtype=torch.float64)[7:]
        elif how == "moved":
            parameter.grad.untyped_storage().resize_(1 << 20)
        elif how == "shrunk":
            parameter.grad.resize_(9)
        else:
            parameter.grad = None

    expected, given = holding(), holding()
    for number, how in enumerate(["replaced", "view", "moved", "shrunk", "dropped"]):
        change(expected, how)
        change(given, how)
        wanted = gt.clip_grad_norm_(expected, 0.1**number)
        with on_busy_gpu():
            norm = gt.clip_grad_norm_(given, 0.1**number)
        assert norm == wanted and same_gradients(given, expected), how
    given[1].grad.untyped_storage().resize_(0)
    with on_busy_gpu(may_wait=True), pytest.raises(gradcoord.ArgumentError, match="cannot be read"):
        gt.clip_grad_norm_(given, 1)


@pytest.fixture
def job():
    with gradcoord.connect(world_size=1) as alone:
        yield alone


@pytest.fixture
def on_device(monkeypatch):
    """A microbatch's numbers stay in their tensors, and reading them is noted."""
    reads = []
    arrival = mock.Mock(synchronize=lambda: reads.append(1))
    reading = "gradcoord.torch._stepper.microbatches.reading"
    monkeypatch.setattr(f"{reading}._must_travel", lambda tensors: len(tensors) > 0)
    monkeypatch.setattr(f"{reading}._send_to_host", lambda words: (words, arrival))
    return reads


class Trainer:
    def __init__(self, job, **options):
        torch.manual_seed(0)
        self.model = torch.nn.Sequential(torch.nn.Linear(5, 7), torch.nn.Linear(7, 3))
        self.optimizer = torch.optim.AdamW(self.model.parameters(), 0.1, fused=True)
        self.stepper = gt.Stepper(self.model, 0.5, optimizer=self.optimizer, job=job, **options)

    def fill(self, seed, *, factor=1.0, weight=4.0, own=None):
        torch.manual_seed(seed)
        for number, rows in enumerate(self.stepper.window([torch.randn(4, 5), torch.randn(4, 5)])):
            loss_sum = self.model(rows).square().sum() * (factor if number else 1)
            numbers = loss_sum, torch.tensor(weight) if number else 4, torch.tensor(2**60 + 1)
            if own is None:
                self.stepper.backward(*numbers)
            else:
                (own * self.stepper.record(*numbers)).backward()

    def queue(self):
        with on_busy_gpu():
            pending = self.stepper.finish_async()
            assert not pending.ready()
        return pending

    def warm_up(self):
        """A first step waits, to make the balance's table on the device."""
        self.fill(99)
        with on_busy_gpu(may_wait=True):
            self.stepper.finish_async().result()
        self.optimizer.zero_grad()
        return self

    def update(self):
        self.optimizer.step()
        self.optimizer.zero_grad()


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("own", [None, 1], ids=["backward", "record"])
def test_stepper_does_not_wait_and_trains_with_the_bits_of_finish(job, on_device, fused, own):
    queued, blocking = Trainer(job, fused=fused).warm_up(), Trainer(job, fused=fused)
    for seed in range(4):
        blocking.fill(seed, own=own)
        expected = blocking.stepper.finish()
        on_device.clear()
        queued.fill(seed, own=own)
        pending = queued.queue()
        assert not on_device and pending.ok
        assert (pending.norm.item(), pending.loss.item()) == (expected.norm, expected.loss)
        assert seed % 2 or pending.result() == expected
        assert same_gradients(queued.model.parameters(), blocking.model.parameters())
        queued.update()
        blocking.update()
        assert all(map(torch.equal, queued.model.parameters(), blocking.model.parameters()))
    assert queued.stepper.stats.updates == 5


@pytest.mark.parametrize("fault", ["nan", "weight", "seed", "balance"])
def test_step_that_is_not_ok_has_the_outcome_of_finish_and_is_skipped(job, on_device, fault):
    def spoil(trainer):
        faults = {"nan": {"factor": torch.nan}, "weight": {"weight": -2.0}, "seed": {"own": 0.25}}
        trainer.fill(0, **faults.get(fault, {}))
        if fault == "balance":
            trainer.model[0].weight.grad.mul_(2)
        return trainer

    def outcome(call):
        try:
            result = call()
        except gradcoord.Error as error:
            return type(error), re.sub(r"round \d+|step \d+", "", str(error))
        return result.finite, result.origin

    expected = outcome(spoil(Trainer(job, fused=True)).stepper.finish)
    trainer = spoil(Trainer(job, fused=True).warm_up())
    pending, before = trainer.queue(), [each.clone() for each in trainer.model.parameters()]
    assert not pending.ok and not any(each.grad.any() for each in trainer.model.parameters())
    trainer.update()
    assert all(map(torch.equal, trainer.model.parameters(), before))
    assert outcome(pending.result) == expected and expected[0] is not True
    trainer.fill(1)
    assert trainer.queue().result().finite


def test_error_that_nobody_asked_for_is_raised_by_the_next_step(job, on_device):
    trainer = Trainer(job).warm_up()
    trainer.fill(0, weight=-2.0)
    trainer.queue()
    trainer.fill(1)
    with pytest.raises(gradcoord.ArgumentError, match="weight is -2"):
        trainer.stepper.finish_async()
    trainer.fill(2)
    assert trainer.queue().result().finite


def test_grad_scaler_backs_off_after_a_queued_step_that_overflowed(job, on_device):
    scaler = torch.amp.GradScaler("cpu", init_scale=8.0)
    trainer = Trainer(job, loss_scale=scaler).warm_up()
    scaler.update()
    for factor, scale in ((1.0, 8), (torch.inf, 4), (1.0, 4)):
        trainer.fill(0, factor=factor)
        pending, before = trainer.queue(), trainer.model[0].bias.clone()
        scaler.step(trainer.optimizer)
        scaler.update()
        assert scaler.get_scale() == scale
        assert torch.equal(trainer.model[0].bias, before) != bool(pending.ok)


def test_terms_groups_and_spikes_do_not_wait_and_have_the_bits_of_finish(job, on_device):
    def fill(trainer, factor):
        torch.manual_seed(0)
        trainer.stepper.announce({"first": 4, "second": 2})
        output = trainer.model(torch.randn(4, 5))
        terms = {"first": output.square().sum() * factor, "second": output[:2].sum()}
        trainer.stepper.backward(terms, {"first": torch.tensor(4), "second": 2})

    options = {"fused": True, "norms": "parameters", "skip": gradcoord.SkipSpikes(4, 100)}
    queued, blocking = Trainer(job, **options), Trainer(job, **options)
    for step, factor in enumerate([1, 1, 1, 1e4, 1]):
        for trainer in (queued, blocking):
            trainer.stepper.max_norm = {"0.*": 0.01, "1.bias": 0.02}
            fill(trainer, factor)
        expected = blocking.stepper.finish()
        with on_busy_gpu(may_wait=step == 0):
            pending = queued.stepper.finish_async()
        assert pending.result() == expected and bool(pending.ok) == expected.ok == (factor == 1)
        assert same_gradients(queued.model.parameters(), blocking.model.parameters())
        before = queued.model[0].weight.clone()
        queued.update()
        blocking.update()
        assert torch.equal(queued.model[0].weight, before) != expected.ok
        assert all(map(torch.equal, queued.model.parameters(), blocking.model.parameters()))


@pytest.mark.parametrize(("factor", "rows"), [(1, [[0.3, 0], [0.4, 0]]), (torch.nan, [[0, 0]] * 2)])
def test_sparse_gradient_is_clipped_or_cleared_and_stays_sparse(job, factor, rows):
    model = torch.nn.Embedding(1000, 2, sparse=True)
    stepper = gt.Stepper(model, 0.5, epsilon=0, job=job)
    stepper.backward(model(torch.tensor([3] * 3 + [900] * 4))[:, 0].sum() * factor, 2)
    with on_busy_gpu(may_wait=True):
        pending = stepper.finish_async()
    assert pending.result().ok == bool(pending.ok) == (pending.norm.item() == 2.5) == (factor == 1)
    assert model.weight.grad.is_sparse
    torch.testing.assert_close(model.weight.grad.to_dense()[[3, 900]], torch.Tensor(rows))


@pytest.fixture
def mesh(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield init_device_mesh("cpu", (1,))
    gt.default_job().close()
    dist.destroy_process_group()


def test_clip_of_dtensors_can_be_told_not_to_wait(mesh):
    expected, local = holding(), holding()[:-1]
    wanted = gt.clip_grad_norm_(expected, 0.5)
    given = [torch.nn.Parameter(DTensor.from_local(p.detach(), mesh, [Shard(0)])) for p in local]
    for parameter, own in zip(given, local, strict=True):
        parameter.grad = DTensor.from_local(own.grad, mesh, [Shard(0)])
    gt.clip_grad_norm_(given, 1e9, wait=False)  # The first call agrees on the layout.
    with on_busy_gpu():
        norm = gt.clip_grad_norm_(given, 0.5, wait=False)
    assert norm.to_local() == wanted and same_gradients(local, expected[:-1])


def test_unused_parameter_under_ddp_still_has_no_gradient(mesh):
    model = torch.nn.Linear(2, 1)
    model.spare = torch.nn.Parameter(torch.ones(1))
    wrapped = torch.nn.parallel.DistributedDataParallel(model)
    with gt.Stepper(wrapped) as stepper:
        stepper.backward(wrapped(torch.ones(2)).sum(), 1)
        # Unlike a GPU's, this memory would be reused while the write pass is still queued.
        zeros = model.spare.grad
        with on_busy_gpu(may_wait=True):
            assert stepper.finish_async().ready()
    assert zeros is not None and model.spare.grad is None and model.weight.grad.any()


def test_breaking_the_engine_cancels_a_step_that_waits_behind_it(job, mesh, monkeypatch):
    trainer = Trainer(job).warm_up()
    trainer.fill(0)
    with on_busy_gpu():
        monkeypatch.setattr(gradcoord.Job, "world_size", 2)  # A lone rank is not watched.
        pending = trainer.stepper.finish_async()
        monkeypatch.undo()
        gt._ranks.breaking.break_engine()
    assert not pending.ok
    with pytest.raises(gradcoord.ArgumentError, match="a collective was aborted"):
        pending.result()


def abort_a_sum(patch, job):
    """As a guard's thread leaves things when it has broken NCCL for that job's failure."""
    patch.setattr("gradcoord.torch._ranks.waits._watched", [job])
    patch.setattr("gradcoord.torch._ranks.breaking.cut_short", lambda: [object()])
    patch.setattr("gradcoord.torch._ranks.breaking.is_broken", lambda: True)
    patch.setattr(job._notices, "alarm", gradcoord.ArgumentError("a peer raised"))


def test_clip_in_a_guard_waits_and_refuses_a_sum_that_was_aborted(job, monkeypatch):
    given = holding()
    abort_a_sum(monkeypatch, job)
    with on_busy_gpu(may_wait=True), pytest.raises(dist.DistBackendError, match="was aborted"):
        gt.clip_grad_norm_(given, 0.5)


def test_sum_that_is_aborted_during_a_first_steps_checks_is_not_applied(job, monkeypatch):
    trainer = Trainer(job).warm_up()
    trainer.fill(0)
    replicas = trainer.stepper._window.gradients.replicas
    monkeypatch.setattr(replicas, "check", lambda *_: abort_a_sum(monkeypatch, job))
    with on_busy_gpu(may_wait=True):
        pending = trainer.stepper.finish_async()
    assert not pending.ok and not any(each.grad.any() for each in trainer.model.parameters())
    with pytest.raises(gradcoord.ArgumentError, match="a collective was aborted"):
        pending.result()
