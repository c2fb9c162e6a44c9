"""A Stepper in a lone process."""

import collections
import math

import pytest
import torch
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

import gradcoord
from gradcoord import ArgumentError, LayoutError
from gradcoord.torch import Stepper
from gradcoord.torch._stepper.microbatches import reading
from gradcoord.torch.losses import Terms

from stepper_support import MAX_NORM, Model, Reference, batches, loss_of, relative, run_window, sgd


class Weights(nn.Module):
    """The gradient of `model(g)` is `g`."""

    def __init__(self, dtype=torch.float32, size=2):
        super().__init__()
        self.w = nn.Parameter(torch.ones(size, dtype=dtype))

    def forward(self, gradient):
        return (self.w * torch.tensor(gradient, dtype=self.w.dtype)).sum()


@pytest.mark.parametrize("loss_scale", [1.0, 1000.0])
def test_window_matches_the_whole_batch(loss_scale):
    model, reference = Model(), Reference()
    stepper = Stepper(model, max_norm=MAX_NORM, loss_scale=loss_scale)
    for step in range(3):
        result = run_window(stepper, model, iter(batches(step, 0)))
        reference.step(batches(step, 0)).compare(result, model).update(sgd(model))
        assert result.microbatches == 3


def test_backward_needs_no_window_and_the_last_step_never_counts_again():
    model, reference = Model(), Reference()
    stepper = Stepper(model, max_norm=MAX_NORM)
    for step in range(2):
        for each in batches(step, 0):
            stepper.backward(*loss_of(model, each))
        reference.step(batches(step, 0)).compare(stepper.finish(), model)


def test_terms_stand_for_sum_weight_and_count():
    model = Weights()
    stepper = Stepper(model, max_norm=None)
    values = model.w * torch.tensor([3.0, 5.0])
    terms = Terms(values, torch.tensor([0.5, 9.0]), torch.tensor([True, False]))
    with pytest.raises(ArgumentError, match="their own weight"):
        stepper.backward(terms, 1.0)
    stepper.backward(terms)
    result = stepper.finish()
    assert (result.loss, result.weight, result.count) == (6.0, 0.5, 1)
    assert model.w.grad.tolist() == [6.0, 0.0]


@pytest.mark.parametrize(("normalize", "divisor"), [("weight", 4), ("steps", 3), ("none", 1)])
def test_normalize_chooses_the_divisor_and_weight_0_is_counted(normalize, divisor):
    model = Weights()
    stepper = Stepper(model, max_norm=None, normalize=normalize)
    stepper.backward(model([3.0, 0.0]), 1)
    skipped = stepper.backward_sum(model([math.nan, 7.0]), 0)
    used = stepper.backward_sum(model([0.0, 12.0]), 3)
    result = stepper.finish()
    assert (skipped.ran, skipped.mean, skipped.weight) == (False, None, 0)
    assert (used.ran, used.loss_sum, used.weight, used.mean) == (True, 12, 3, 4)
    assert model.w.grad.tolist() == [3 / divisor, 12 / divisor]
    assert (result.loss, result.microbatches) == (15 / 4, 3)


def test_a_step_with_no_weight_is_zero():
    model = Weights()
    stepper = Stepper(model)
    for window in ([], [0]):
        for _ in stepper.window(window):
            stepper.backward(0.0, 0)
        result = stepper.finish()
        assert (result.loss, result.norm, result.finite, model.w.grad) == (0, 0, True, None)


def test_a_backward_that_was_not_recorded_is_warned_of():
    model = Weights()
    stepper = Stepper(model)
    model([1.0, 1.0]).backward()
    with pytest.warns(UserWarning, match="gradients but no weight"):
        stepper.finish()


def test_statistics_leave_out_norms_that_are_not_finite():
    model = Weights()
    stepper = Stepper(model, max_norm=2.0)
    for gradient in ([3.0, 4.0], [math.inf, 0.0], [0.0, 1.0]):
        stepper.backward(model(gradient), 1)
        result = stepper.finish()
        assert result.finite or result.nonfinite_partition == "w"
    assert stepper.stats == gradcoord.AccumulatorStats(3, 3, 1, mean_norm=3.0, max_norm=5.0)


def test_numbers_are_read_exactly():
    model = Weights(torch.float64)
    stepper = Stepper(model)
    weight, count = torch.tensor(1 + 2**-40, dtype=torch.float64), torch.tensor(2**60 + 1)
    done = stepper.backward_sum(model([0.1, 0.0]), weight, count)
    assert (done.loss_sum, done.weight) == (0.1, 1 + 2**-40)
    for _ in range(200):
        stepper.backward(0.0, 0)
    result = stepper.finish()
    assert (result.count, result.microbatches) == (2**60 + 1, 201)


BAD = [
    (lambda loss: (loss, -1.0), "-1"),
    (lambda loss: (loss, torch.tensor(math.nan)), "weight"),
    (lambda loss: (loss, None), "`weight` is None"),
    (lambda loss: (loss, "3"), "`weight` is '3'"),
    (lambda loss: (loss, torch.ones((), device="meta")), "cannot be read"),
    (lambda loss: (loss.repeat(3), 1), r"shape \[3\]"),
    (lambda loss: (loss.detach(), 1), "no graph"),
    (lambda loss: (loss, 1, 1.5), "`count` is 1.5"),
    (lambda loss: (loss, 1, -1), "count"),
    (lambda loss: (loss, 1, 2**63 - 1), "count"),
]


@pytest.mark.parametrize(("arguments", "message"), BAD)
def test_a_bad_microbatch_leaves_the_window_unchanged(arguments, message):
    model = Weights()
    stepper = Stepper(model, max_norm=None)
    stepper.backward(model([2.0, 4.0]), 2, 2)
    with pytest.raises(ArgumentError, match=message):
        stepper.backward_sum(*arguments(model([100.0, 100.0])))
    result = stepper.finish()
    assert (result.loss, result.count, result.microbatches) == (3.0, 2, 1)
    assert model.w.grad.tolist() == [1.0, 2.0]


class Arrival:
    """Stands for a device's event."""

    def __init__(self):
        self.waits = 0

    def query(self):
        return self.waits > 0

    def synchronize(self):
        self.waits += 1


@pytest.fixture
def transfers(monkeypatch):
    arrivals = []

    def send(packed):
        arrivals.append(Arrival())
        return packed, arrivals[-1]

    monkeypatch.setattr(reading, "_must_travel", lambda tensors: len(tensors) > 0)
    monkeypatch.setattr(reading, "_send_to_host", send)
    return arrivals


def test_backward_does_not_wait_for_a_device(transfers):
    model = Weights()
    stepper = Stepper(model, max_norm=None)
    stepper.backward(model([2.0, 4.0]), torch.tensor(2.0), torch.tensor(5))
    stepper.backward(model([8.0, 8.0]), torch.tensor(0.0))
    assert [each.waits for each in transfers] == [0, 0]
    result = stepper.finish()
    assert (result.loss, result.count, model.w.grad.tolist()) == (3.0, 5, [1.0, 2.0])
    stepper.backward(model([2.0, 4.0]), torch.tensor(-2.0))
    with pytest.raises(ArgumentError, match="-2"):
        stepper.finish()


def test_the_asynchronous_form_runs_backward_when_finished(transfers):
    model = Weights()
    stepper = Stepper(model, max_norm=None)
    stepper.backward_sum_async(model([9.0, 9.0]), 7)  # Dropped.
    pending = stepper.backward_sum_async(model([2.0, 4.0]), torch.tensor(2.0))
    assert not pending.ready() and model.w.grad is None and stepper.microbatches == 0
    for refused in (stepper.finish, lambda: stepper.backward(model([1.0, 1.0]), 1)):
        with pytest.raises(ArgumentError, match="pending"):
            refused()
    transfers[-1].synchronize()
    assert pending.ready() and pending.finish().mean == 3.0
    with pytest.raises(ArgumentError, match="already finished"):
        pending.finish()
    assert stepper.finish().weight == 2 and model.w.grad.tolist() == [1.0, 2.0]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_narrow_gradients_add_up_in_float32(dtype):
    model = Weights(dtype)
    stepper = Stepper(model, max_norm=None, normalize="none")
    # Either type would drop each 1 from the first sum, and float16 cannot hold the second.
    for gradient in stepper.window([[4096.0, 0.0]] + [[1.0, 2048.0]] * 64):
        stepper.backward(model(gradient), 1)
    stepper.max_norm = 2.0**10
    result = stepper.finish()
    assert result.norm == math.hypot(4160, 2**17)
    expected = torch.tensor([4160.0, 2.0**17]) * result.coefficient
    assert torch.equal(model.w.grad, expected.to(dtype))


def test_float16_is_not_unscaled_into_float16():
    model = Weights(torch.float16)
    stepper = Stepper(model, loss_scale=8.0)
    stepper.backward(model([1.0, 1.0]), 1)
    with pytest.raises(ArgumentError, match='"w" is float16'):
        stepper.finish()


def test_sparse_gradients_and_those_with_gaps_are_scaled():
    def make():
        model = Model()
        model.embed.sparse = True
        return model

    model = make()
    stepper = Stepper(model, MAX_NORM)
    for each in stepper.window(batches(0, 0)):
        stepper.backward(*loss_of(model, each))
    spaced = torch.zeros(11, 12)[:, ::2].copy_(model.head.weight.grad)
    model.head.weight.grad = spaced
    Reference(make()).step(batches(0, 0)).compare(stepper.finish(), model)
    assert model.embed.weight.grad.is_sparse and model.head.weight.grad is spaced


@pytest.mark.parametrize("fused", [False, True])
def test_a_grad_scaler_unscales_once_and_skips_an_overflow(fused):
    model = Weights()
    optimizer, scaler = sgd(model, fused=fused), torch.amp.GradScaler("cpu", 1024.0)
    stepper = Stepper(model, None, loss_scale=scaler, optimizer=optimizer, fused=fused)
    seen = []
    for gradient in ([2.0, 4.0], [1e36, 0.0], [2.0, 4.0]):
        stepper.backward(model(gradient), 2)
        finite = stepper.finish().finite
        scaler.step(optimizer)
        scaler.update()
        seen.append((finite, scaler.get_scale(), model.w.tolist()))
    assert seen == [(True, 1024, [0, -1]), (False, 512, [0, -1]), (True, 512, [-1, -3])]


@pytest.mark.parametrize("mistake", ["unscale", "no update"])
def test_a_grad_scaler_that_is_out_of_step_is_refused(mistake):
    model = Weights()
    optimizer, scaler = sgd(model), torch.amp.GradScaler("cpu")
    stepper = Stepper(model, loss_scale=scaler, optimizer=optimizer)
    stepper.backward(model([1.0, 1.0]), 1)
    stepper.finish()
    if mistake == "unscale":
        scaler.update()
    stepper.backward(model([1.0, 1.0]), 1)
    if mistake == "unscale":
        scaler.unscale_(optimizer)
    with pytest.raises(ArgumentError, match="out of step"):
        stepper.finish()


def test_a_fused_optimizer_takes_the_factor_for_one_update():
    models = Model(), Model()
    optimizers = [torch.optim.AdamW(m.parameters(), eps=1e-2, fused=True) for m in models]
    written = Stepper(models[0], MAX_NORM)
    handed = Stepper(models[1], MAX_NORM, optimizer=optimizers[1], fused=True, loss_scale=4.0)
    for step in range(3):
        run_window(written, models[0], batches(step, 0))
        result = run_window(handed, models[1], batches(step, 0))
        assert relative(models[1].gain.grad * result.factor, models[0].gain.grad) < 1e-5
        for optimizer in optimizers:
            optimizer.step()
        assert optimizers[1].grad_scale is None and optimizers[1].found_inf is None
    for ours, theirs in zip(*(model.parameters() for model in models), strict=True):
        assert relative(ours.detach(), theirs.detach()) < 1e-6


@pytest.mark.parametrize("weight", [1e-45, 1e45])
def test_a_factor_beyond_float32_is_applied_for_a_fused_optimizer(weight):
    model = Weights()
    nn.init.zeros_(model.w)
    optimizer = sgd(model, fused=True)
    stepper = Stepper(model, None, optimizer=optimizer, fused=True)
    stepper.backward(model([weight**0.5, 0.0]), weight)
    stepper.finish()
    optimizer.step()
    assert relative(model.w.detach(), [-(weight**-0.5), 0]) < 1e-6


def test_an_optimizer_must_have_the_models_parameters():
    model, other = Model(), Weights()
    stepper = Stepper(model, optimizer=sgd(model.head, fused=True), fused=True)
    with pytest.raises(ArgumentError, match="is in no fused optimizer"):
        run_window(stepper, model, batches(0, 0))
    stepper = Stepper(model, optimizer=sgd(model, other, fused=True), fused=True)
    other([1.0, 1.0]).backward()
    with pytest.raises(ArgumentError, match="that the model lacks"):
        run_window(stepper, model, batches(0, 0))


def test_freezing_and_thawing_between_steps_is_followed():
    model, reference = Model(), Reference()
    stepper = Stepper(model, MAX_NORM)
    for step, frozen in enumerate([False, True, False]):
        for each in (model, reference.model):
            each.head.requires_grad_(not frozen)
            each.blocks[0].up.bias.requires_grad_(frozen)
        result = run_window(stepper, model, batches(step, 0))
        reference.step(batches(step, 0)).compare(result, model)
        model.zero_grad(set_to_none=False)
    model.blocks[0].up.bias.grad = torch.ones(10)
    with pytest.raises(ArgumentError, match=r'"blocks\.0\.up\.bias" is frozen'):
        run_window(stepper, model, batches(0, 0))


def test_a_replaced_parameter_is_followed_and_a_new_one_is_named():
    model = Model()
    stepper = Stepper(model, MAX_NORM)
    model.load_state_dict(Model().state_dict(), assign=True)
    Reference().step(batches(0, 0)).compare(run_window(stepper, model, batches(0, 0)), model)
    model.blocks[1].adapter = Weights()
    with pytest.raises(LayoutError, match=r'"blocks\.1\.adapter\.w" was added'):
        run_window(stepper, model, batches(0, 0))


def test_a_parameter_is_followed_in_a_mapping_that_is_no_dict_as_a_scripted_modules_is():
    model = torch.nn.Linear(2, 1, bias=False)
    vars(model)["_parameters"] = collections.UserDict(model._parameters)
    stepper = Stepper(model, None)
    for _ in range(2):
        stepper.backward(model(torch.tensor([3.0, 4.0])).sum(), 1)
        assert stepper.finish().norm == 5
        model.weight = torch.nn.Parameter(torch.ones(1, 2))


def move_to_the_next_module(model):
    model[1].weight = model[0].weight
    del model[0].weight


CHANGES = {
    '"1.weight" was added': move_to_the_next_module,
    '"0.weight" was removed': lambda model: delattr(model[0], "weight"),
    '"2.bias" was removed': lambda model: delattr(model[2], "bias"),
    '"2.weight" was removed': lambda model: model.pop(2),
    '"3.weight" was added': lambda model: model.append(torch.nn.Linear(2, 2)),
    '"2.last.weight" was added': lambda model: model[2].add_module("last", torch.nn.Linear(2, 2)),
}


@pytest.mark.parametrize("message", CHANGES)
def test_a_change_to_any_module_is_named(message):
    first = torch.nn.Module()
    first.weight = torch.nn.Parameter(torch.ones(2))
    model = torch.nn.Sequential(first, torch.nn.Identity(), torch.nn.Linear(2, 2))
    stepper = Stepper(model)
    assert stepper.finish().ok
    CHANGES[message](model)
    with pytest.raises(LayoutError, match=message):
        stepper.finish()


def test_names_do_not_depend_on_wrappers_and_a_shared_parameter_has_one():
    model = Model()
    model.head.weight = model.embed.weight
    names = [name for name, _ in model.named_parameters()]
    model.blocks[0] = checkpoint_wrapper(model.blocks[0])
    stepper = Stepper(torch.compile(model, backend="eager"), distinct=["blocks.0.up.w*"])
    expected = [f"{name}@0" if name == "blocks.0.up.weight" else name for name in names]
    assert [shard.name for shard in stepper.layout.shards] == expected


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"distinct": ["experts.*"]}, LayoutError, r'"experts\.\*", which matches no parameter'),
        ({"tied": [("head.weight", "emb.weight")]}, LayoutError, r'"emb\.weight", which matches'),
        ({"tied": [("head.weight", "gain")]}, LayoutError, r'"head\.weight" is \[11, 6\]'),
        ({"tied": ["head.weight", "embed.weight"]}, ArgumentError, "tuple of names"),
        ({"distinct": "head.*"}, ArgumentError, "list of patterns"),
        ({"summed": {"gain": 2}}, ArgumentError, "process group"),
        ({"max_norm": 0}, ArgumentError, "max_norm"),
        ({"loss_replicas": 2}, ArgumentError, "loss_replicas"),
        ({"loss_scale": -1}, ArgumentError, "`loss_scale` is -1"),
        ({"loss_scale": torch.amp.GradScaler("cpu")}, ArgumentError, "needs `optimizer`"),
        ({"fused": True, "optimizer": sgd(Weights())}, ArgumentError, "fused=True"),
        ({"normalize": "mean"}, ArgumentError, "normalize is 'mean'"),
        ({"model": Model().parameters()}, ArgumentError, "`model` has a generator"),
        ({"model": [Weights(), Weights()]}, LayoutError, 'two modules .* "w"'),
        ({"model": nn.LazyLinear(2)}, LayoutError, '"weight" is lazy'),
    ],
)
def test_a_wrong_argument_fails_when_the_stepper_is_made(arguments, error, message):
    with pytest.raises(error, match=message):
        Stepper(**{"model": Model()} | arguments)


def test_mistakes_in_the_loop_are_errors():
    model = Weights()
    stepper = Stepper(model, max_norm=None)
    for _ in stepper.window(range(2)):
        model.zero_grad()
        stepper.backward(model([1.0, 1.0]), 1)
    with pytest.raises(ArgumentError, match="cleared inside a window"):
        stepper.finish()
    with pytest.raises(ArgumentError, match="inside its loop"):
        for _ in stepper.window(range(2)):
            stepper.backward(model([1.0, 1.0]), 1)
            stepper.finish()
    for _ in stepper.window(range(2)):
        stepper.backward(model([1.0, 1.0]), 1)
        break
    with pytest.raises(ArgumentError, match="left early and not finished"):
        stepper.window(range(2))
    stepper.backward(model([2.0, 4.0]), 2)
    assert stepper.finish().weight == 2 and model.w.grad.tolist() == [1.0, 2.0]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("set_to_none", [True, False])
@pytest.mark.parametrize("after", [1, 2])
def test_either_zero_grad_inside_a_window_is_an_error(dtype, set_to_none, after):
    model = Weights(dtype)
    stepper = Stepper(model, max_norm=None)
    for index in stepper.window(range(3)):
        stepper.backward(model([1.0, 1.0]), 1)
        if index == after:
            model.zero_grad(set_to_none)
    with pytest.raises(ArgumentError, match="cleared inside a window"):
        stepper.finish()
    # Other changes in place are not taken for that, also to a gradient that is zero.
    stepper = Stepper(model, max_norm=None, edited=["w"])
    for gradient, norm in (([3.0, 4.0], 10), ([0.0, 0.0], 0)):
        stepper.backward(model(gradient), 1)
        model.w.grad.mul_(2)
        assert stepper.finish().norm == norm


def test_gradients_from_before_the_stepper_do_not_count():
    model = Weights()
    model([9.0, 9.0]).backward()
    for _ in range(2):
        stepper = Stepper(model, max_norm=None)
        stepper.backward(model([3.0, 4.0]), 1)
        assert stepper.finish().norm == 5


def test_an_exception_in_backward_discards_the_window():
    def fail(_):
        raise MemoryError("no room")

    model = Weights()
    stepper = Stepper(model, max_norm=None)
    stepper.backward(model([1.0, 1.0]), 1)
    loss = model([1.0, 1.0])
    loss.register_hook(fail)
    with pytest.raises(MemoryError, match="no room"):
        stepper.backward(loss, 1)
    assert stepper.microbatches == 0 and model.w.grad is None
