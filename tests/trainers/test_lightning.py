"""Lightning's Trainer on real processes, against one float64 process on the whole batch."""

import functools
import gc
import importlib
import logging
import warnings
import weakref

import lightning.pytorch as pl
import pytest
import torch
import torch.distributed as dist
from lightning.pytorch.plugins import MixedPrecision
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler

from gradcoord import SkipSpikes
from gradcoord.torch.lightning import StepperCallback

import adapter_cases as cases
from adapter_cases import LIMIT, Run, check, failure, in_steps, labels_in, on_ranks, reference, rows
from ranks import preload

preload("gradcoord.torch.lightning")

# With 2 ranks, 3 rows a batch and 2 batches a window, the third window is short. It has one row
# that the sampler repeats. Rank 0's first batch has no labels.
DATA = rows(27, empty=(0, 2, 4))
STEPS = in_steps(27, 12)


class Methods:
    def __init__(self, loss=cases.mean_loss, trained=None, **optimizer_options):
        super().__init__()
        self.model, self.loss, self.seen = cases.Model(), loss, []
        self.trained, self.optimizer_options = trained or (lambda model: model), optimizer_options

    def training_step(self, batch):
        return self.loss(self.model, batch)

    def validation_step(self, batch):
        self.seen.append(len(batch["number"]))
        self.model(batch["tokens"])

    def configure_optimizers(self):
        return cases.optimizer_of(self.trained(self.model).parameters(), **self.optimizer_options)


class Module(Methods, pl.LightningModule):
    pass


def fit(module=None, exact=None, loader=None, package=pl, strategy=None, more=(), **changes):
    cases.as_launched()
    warnings.simplefilter("ignore")
    logging.disable(logging.INFO)
    module, exact = module or Module(), exact or StepperCallback(labels_in)
    run, ranks = Run([], [], None, []), dist.get_world_size() if dist.is_initialized() else 1

    class Notes(package.Callback):
        def on_train_batch_end(self, trainer, *_):
            if exact.result is not None and all(exact.result is not each for each in run.more):
                run.more.append(result := exact.result)
                if result.ok and result.weight > 0:
                    assert trainer.callback_metrics["global_loss"] == pytest.approx(result.loss)
                    assert trainer.callback_metrics["global_norm"] == pytest.approx(result.norm)
                    run.losses.append(result.loss)
                    run.norms.append(result.norm)

    fitting = {name: changes.pop(name, None) for name in ("ckpt_path", "val_dataloaders")}
    settings = {
        "accelerator": "cpu",
        "devices": ranks,
        "strategy": strategy or ("ddp" if ranks > 1 else "auto"),
        "callbacks": [exact, Notes(), *more],
        "max_epochs": 1,
        "accumulate_grad_batches": 2,
        "gradient_clip_val": LIMIT,
        "logger": False,
        "enable_checkpointing": False,
        "enable_progress_bar": False,
        "enable_model_summary": False,
    }
    loader = DataLoader(DATA, batch_size=6 // ranks) if loader is None else loader or None
    if ranks > 1 and isinstance(loader, DataLoader) and changes.pop("ordered", True):
        settings["use_distributed_sampler"] = False
        if not isinstance(loader.sampler, DistributedSampler) and loader.batch_size:
            sampler = DistributedSampler(loader.dataset, shuffle=False)
            kept = {name: getattr(loader, name) for name in ("drop_last", "num_workers")}
            loader = DataLoader(loader.dataset, loader.batch_size, sampler=sampler, **kept)
    package.Trainer(**settings | changes).fit(module, loader, **fitting)
    run.parameters = cases.whole(module)
    return run


@pytest.mark.parametrize("ranks", [2, pytest.param(1, marks=pytest.mark.wide)])
def test_uneven_batches_and_a_short_last_window_train_as_one_batch(ranks):
    expected = reference(DATA, STEPS)
    assert min(expected.norms) > LIMIT
    check(on_ranks(fit, ranks=ranks), expected)


def noting_rows(seen, model, batch):
    seen.append(batch["number"].tolist())
    return cases.mean_loss(model, batch)


def with_injected_sampler(count, options):
    seen = []
    loader = DataLoader(rows(count), shuffle=True, **options)
    run = fit(
        Module(functools.partial(noting_rows, seen)), None, loader, ordered=False, max_epochs=2
    )
    run.more = seen
    return run


PADDED = {
    "in a short batch, with workers": (15, {"batch_size": 3, "num_workers": 1}),
    "alone in its batch": (13, {"batch_size": 3}),
    "in a full batch, with drop_last": (11, {"batch_size": 3, "drop_last": True}),
}


def with_each_padding():
    torch.multiprocessing.set_start_method("fork", force=True)
    return {name: with_injected_sampler(*case) for name, case in PADDED.items()}


def test_the_row_that_the_injected_sampler_repeats_counts_once():
    by_rank = on_ranks(with_each_padding)
    for name, (count, options) in PADDED.items():
        runs, steps = [each[name] for each in by_rank], []
        batches = len(runs[0].more) // 2
        drops_last = options.get("drop_last", False)
        assert not drops_last or all(len(each) == 3 for run in runs for each in run.more)
        for epoch in range(2):
            left = set(range(count))
            for start in range(0, batches, 2):
                places = range(epoch * batches, (epoch + 1) * batches)[start : start + 2]
                places = places[:-1] if drops_last else places  # 11 rows fill one batch of 6.
                steps.append(left & {n for run in runs for i in places for n in run.more[i]})
                left -= steps[-1]
            assert len(left) == (count % 6 if drops_last else 0)
        check(runs, reference(rows(count), steps))


class Sharded(Module):
    def configure_model(self):
        mesh = self.device_mesh
        if mesh["tensor_parallel"].size() > 1:
            plan = {"up": ColwiseParallel(), "head": RowwiseParallel()}
            parallelize_module(self.model, mesh["tensor_parallel"], plan)
        else:
            for module in (self.model.up, self.model):
                fully_shard(module, mesh=mesh["data_parallel"])


def in_parallel(data, tensor):
    strategy = pl.strategies.ModelParallelStrategy(data, tensor)
    sampler = DistributedSampler(DATA, data, dist.get_rank() % data, shuffle=False)
    return fit(
        Sharded(foreach=False), None, DataLoader(DATA, 6 // data, sampler=sampler), pl, strategy
    )


@pytest.mark.parametrize("sizes", [(2, 1), pytest.param((1, 2), marks=pytest.mark.wide)])
def test_fsdp2_and_tensor_parallelism(sizes):
    check(on_ranks(in_parallel, *sizes), reference(DATA, STEPS))


def sometimes_none(model, batch):
    """In a window's first and last microbatch, before and after forward, and for a whole step."""
    first = batch["number"][0]
    if first == 1 or first >= 24:
        return None
    loss = cases.mean_loss(model, batch)
    return None if first == 18 else {"loss": loss, "weight": labels_in(batch)}


def with_none_and_with_nan():
    return fit(Module(sometimes_none), StepperCallback()), fit(
        Module(cases.poisoned(cases.mean_loss, 13))
    )


def test_a_batch_that_returns_none_is_left_out_and_a_nan_skips_the_update_on_all_ranks():
    nones, nans = zip(*on_ranks(with_none_and_with_nan), strict=True)
    steps = [set(STEPS[0]) - {1, 3, 5}, set(STEPS[1]) - {18, 20, 22}]
    check(nones, reference(DATA, steps))
    check(nans, reference(DATA, STEPS[::2]))
    assert [each.finite for each in nans[0].more] == [True, False, True]


def queued(precision):
    module = Module(cases.poisoned(cases.mean_loss, 13), fused=True)
    return fit(module, StepperCallback(labels_in, fused=True), precision=precision)


@pytest.mark.parametrize(
    ("precision", "tolerance"),
    [("32-true", 1e-5), pytest.param("bf16-mixed", 2e-2, marks=pytest.mark.wide)],
)
def test_a_queued_step_is_skipped_by_its_optimizer(precision, tolerance):
    check(on_ranks(queued, precision), reference(DATA, STEPS[::2]), tolerance)


def with_a_first_step_that_is_skipped():
    module = Module(cases.poisoned(cases.mean_loss, 1), fused=True)
    return fit(module, StepperCallback(labels_in, fused=True))


def test_a_fused_sgd_that_skips_its_first_step_keeps_no_momentum_from_it():
    check(on_ranks(with_a_first_step_that_is_skipped), reference(DATA, STEPS[1:]))


def replacing(in_place):
    class Replacing(Module):
        def on_train_epoch_start(self):
            optimizers = self.trainer.optimizers if in_place else [None]
            optimizers[0] = self.configure_optimizers()
            self.trainer.optimizers = optimizers

    return failure(fit, Replacing(fused=True), StepperCallback(labels_in, fused=True))


@pytest.mark.parametrize("in_place", [False, True])
def test_fused_refuses_an_optimizer_that_would_not_get_its_factor(in_place):
    assert "the optimizer was replaced" in on_ranks(replacing, in_place, ranks=1)[0]


def reloading():
    loaders, alive = [], []

    class Reloading(Module):
        def train_dataloader(self):
            gc.collect()
            alive.append(sum(each() is not None for each in loaders))
            loader = DataLoader(DATA, 3, sampler=DistributedSampler(DATA, shuffle=False))
            loaders.append(weakref.ref(loader))
            return loader

    return fit(Reloading(), loader=False, max_epochs=4, reload_dataloaders_every_n_epochs=1), alive


@pytest.mark.wide
def test_a_loader_that_is_replaced_in_each_epoch_is_freed():
    runs, alive = zip(*on_ranks(reloading), strict=True)
    check(runs, reference(DATA, STEPS * 4))
    assert all(each == [0, 1, 1, 1] for each in alive)


def with_a_scaler(fused):
    scaler = torch.amp.GradScaler("cpu", init_scale=2.0**127, backoff_factor=2.0**-120)
    precision = MixedPrecision("16-mixed", "cpu", scaler)
    exact = StepperCallback(labels_in, fused=fused)
    run = fit(Module(fused=fused or None), exact, plugins=[precision])
    assert scaler.get_scale() == 128
    return run


def in_mixed_precision():
    return with_a_scaler(False), with_a_scaler(True), fit(precision="bf16-mixed")


@pytest.mark.wide
def test_mixed_precision_skips_an_overflow_and_unscales_once():
    plain, fused, brain = zip(*on_ranks(in_mixed_precision), strict=True)
    check(plain, reference(DATA, STEPS[1:]), tolerance=2e-3)
    check(fused, reference(DATA, STEPS[1:]), tolerance=2e-3)
    check(brain, reference(DATA, STEPS), tolerance=2e-2)


def with_terms(model, batch):
    return None if batch["number"][0] == 1 else {"loss": cases.two_terms(model, batch)}


def looking_inside():
    exact = StepperCallback(
        cases.term_weights, max_norm={"*.head.*": 0.1, "*": 0.2}, norms={"all": "*", "up": "*.up.*"}
    )
    loader = DataLoader(rows(13), 3)
    return fit(Module(with_terms), exact, loader, accumulate_grad_batches=1, gradient_clip_val=None)


def test_several_terms_with_norms_and_limits_by_group():
    """Rank 1 has no loss in the first step, and only a repeated row in the last."""
    runs = on_ranks(looking_inside)
    steps = [[0, 2, 4], range(6, 12), [12]]
    check(runs, reference(rows(13), steps, cases.clip_by_group, cases.two_terms))
    for result in runs[0].more:
        assert result.norms["up"] < result.norms["all"] == result.norm
        assert result.losses.keys() == {"words", "rows"}


def with_a_spike_after_resuming(folder):
    def run(loss, **changes):
        return fit(Module(loss), StepperCallback(labels_in, skip=SkipSpikes(window=12)), **changes)

    saving = pl.callbacks.ModelCheckpoint(folder, "saved")
    first = run(cases.mean_loss, more=[saving], enable_checkpointing=True, max_epochs=2)
    dist.barrier()
    spiking = cases.poisoned(cases.mean_loss, 1, 1000)
    return first + run(spiking, max_epochs=3, ckpt_path=folder / "saved.ckpt")


def test_a_resumed_fit_goes_on_as_one_that_never_stopped_and_still_knows_a_spike(tmp_path):
    runs = on_ranks(with_a_spike_after_resuming, tmp_path)
    check(runs, reference(DATA, STEPS * 2 + STEPS[1:]))
    assert [each.skipped for each in runs[0].more[6:]] == [True, False, False]


def resumed_within_an_epoch(folder):
    saving = pl.callbacks.ModelCheckpoint(folder, "saved", every_n_train_steps=1)
    first = fit(
        loader=DataLoader(rows(13), 3), more=[saving], enable_checkpointing=True, max_steps=1
    )
    dist.barrier()
    return first + fit(loader=DataLoader(rows(13), 3), ckpt_path=folder / "saved.ckpt")


@pytest.mark.wide
def test_a_loader_that_starts_afresh_within_an_epoch_has_no_repeat_at_its_end(tmp_path):
    check(on_ranks(resumed_within_an_epoch, tmp_path), reference(rows(13), [range(12), range(6)]))


@pytest.mark.wide
def test_lightnings_own_launcher(python):
    source = """
        import lightning as L
        import torch
        from gradcoord.torch.lightning import StepperCallback

        class Module(L.LightningModule):
            def __init__(self):
                super().__init__()
                self.gain = torch.nn.Parameter(torch.ones(()))

            def training_step(self, batch):
                return (self.gain * batch).mean()

            def configure_optimizers(self):
                return torch.optim.SGD(self.parameters())

        exact = StepperCallback(len)
        quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
        trainer = L.Trainer(accelerator="cpu", devices=2, max_epochs=1, callbacks=[exact], **quiet)
        trainer.fit(Module(), torch.utils.data.DataLoader(torch.tensor([1.0, 2.0, 6.0]), 2))
        if trainer.is_global_zero:
            print("found:", exact.result.loss, exact.result.weight)
    """
    process = python(source, env={"OMP_NUM_THREADS": 1})
    assert process.wait() == 0 and "found: 3.0 3.0" in process.stdout, process


class Editing(Module):
    def on_before_optimizer_step(self, optimizer):
        self.model.embed.weight.grad.zero_()


class OwnClip(Module):
    def configure_gradient_clipping(self, optimizer, gradient_clip_val, gradient_clip_algorithm):
        self.clip_gradients(optimizer, 0.1, "norm")


class CutShort(Module):
    def on_train_batch_start(self, batch, batch_idx):
        return -1 if batch_idx == 3 else None


def edit_and_clip(model):
    model.embed.weight.grad.zero_()
    cases.clip_norm(model)


def with_each_setting():
    module = Module()
    validating = {"val_dataloaders": DataLoader(rows(3), 2), "val_check_interval": 1}
    other = importlib.import_module("pytorch_lightning")
    runs = {
        "no clip": fit(gradient_clip_val=None),
        "max_norm": fit(None, StepperCallback(labels_in, max_norm=LIMIT), gradient_clip_val=None),
        "by value": fit(gradient_clip_val=0.01, gradient_clip_algorithm="value"),
        "own clip": fit(OwnClip(), gradient_clip_val=None),
        "edited": fit(Editing()),
        "head only": fit(Module(trained=lambda model: model.head), gradient_clip_val=0.1),
        "cut short": fit(CutShort(), max_epochs=2),
        "validated": fit(module, **validating),
        "other package": fit(type("M", (Methods, other.LightningModule), {})(), package=other),
    }
    assert len(module.seen) > 5
    return runs


@pytest.mark.wide
def test_lightnings_other_settings_keep_their_meaning():
    by_value = lambda model: torch.nn.utils.clip_grad_value_(model.parameters(), 0.01)  # noqa: E731
    expected = {
        "no clip": reference(DATA, STEPS, None),
        "by value": reference(DATA, STEPS, by_value),
        "own clip": reference(DATA, STEPS, functools.partial(cases.clip_norm, limit=0.1)),
        "edited": reference(DATA, STEPS, edit_and_clip),
        "head only": reference(
            DATA, STEPS, lambda m: cases.clip_norm(m.head, 0.1), trained=lambda m: m.head
        ),
        "cut short": reference(DATA, STEPS[:1] * 2),
    }
    by_rank = on_ranks(with_each_setting)
    for name in by_rank[0]:
        check([each[name] for each in by_rank], expected.get(name) or reference(DATA, STEPS))


class Manual(Module):
    automatic_optimization = False


class OwnBackward(Module):
    def backward(self, loss):
        loss.backward()


class Iterating(Module):
    def training_step(self, dataloader_iter):
        return self.loss(self.model, next(dataloader_iter)[0])


class Searching(Module):
    def configure_optimizers(self):
        return torch.optim.LBFGS(self.parameters())


def refused_alone():
    unclipped = {"gradient_clip_val": None, "accumulate_grad_batches": 1}
    # Neither can be started here, and each is known by its class.
    engines = {
        name: type(f"{name}Strategy", (pl.strategies.SingleDeviceStrategy,), {})()
        for name in ("DeepSpeed", "FSDP")
    }
    assert all(hasattr(pl.strategies, f"{name}Strategy") for name in engines)
    return {
        "manual optimization": failure(fit, Manual(), **unclipped),
        "LightningModule.backward": failure(fit, OwnBackward()),
        "dataloader_iter": failure(fit, Iterating()),
        "LBFGS": failure(fit, Searching()),
        "support DeepSpeed": failure(fit, strategy=engines["DeepSpeed"]),
        "FSDP1": failure(fit, strategy=engines["FSDP"]),
        "accumulation": failure(fit, Module(with_terms), StepperCallback(cases.term_weights)),
        "Keep one": failure(fit, None, StepperCallback(labels_in, max_norm=2)),
        "Editing.on_before_optimizer_step": failure(
            fit, Editing(fused=True), StepperCallback(labels_in, fused=True)
        ),
        "`normalize` is not an option": failure(StepperCallback, normalize="none"),
        "a function of a batch": failure(StepperCallback, 3),
    }


def test_what_cannot_be_exact_is_refused_by_name():
    for words, text in on_ranks(refused_alone, ranks=1)[0].items():
        assert text.startswith("ArgumentError") and words in text


class Reversed(BatchSampler):
    def __iter__(self):
        return reversed(list(super().__iter__()))


def refused_together():
    batches = Reversed(DistributedSampler(DATA), 3, False)
    unordered = failure(fit, loader=DataLoader(DATA, batch_sampler=batches))
    combined = failure(fit, loader={"only": DataLoader(rows(13), 3)})
    weight = labels_in if dist.get_rank() == 0 else None
    return unordered, combined, failure(fit, None, StepperCallback(weight))


def test_a_weight_or_a_repeat_that_is_not_known_is_an_error_on_all_ranks():
    for unordered, combined, no_weight in on_ranks(refused_together):
        assert "Reversed" in unordered and "drop_last=True" in unordered
        assert "combined loaders" in combined
        assert "Give StepperCallback `weight`" in no_weight and "rank 1" in no_weight
