"""accelerate's stock loop on real processes, against one float64 process on the whole batch."""

import contextlib
import functools

import accelerate
import pytest
import torch
import torch.distributed as dist
from accelerate.state import AcceleratorState, GradientState
from torch.distributed.tensor import DTensor
from torch.utils.data import DataLoader, IterableDataset

from gradcoord import SkipSpikes
from gradcoord.torch.accelerate import Accelerator

import adapter_cases as cases
from adapter_cases import LIMIT, Run, check, failure, in_steps, labels_in, on_ranks, reference, rows
from ranks import preload

preload("gradcoord.torch.accelerate")

# With 2 ranks, 3 rows a batch and 2 batches a window, the third window is short. Rank 0 has two
# rows of it, and rank 1 none. Rank 0's first batch has no labels.
DATA = rows(26, empty=(0, 1, 2))
STEPS = in_steps(26, 12)


def clip_norm(accelerator, model):
    if accelerator.sync_gradients:
        norm = accelerator.clip_grad_norm_(model.parameters(), LIMIT)
        assert norm.item() == pytest.approx(accelerator.result.norm, nan_ok=True)


def halving(step):
    return 0.5**step


class Script:
    def __init__(self, data=DATA, *, change=None, loading=None, optimizing=None, **options):
        cases.as_launched()
        AcceleratorState._reset_state(reset_partial_state=True)
        GradientState._reset_state()
        if loading:
            options["dataloader_config"] = accelerate.DataLoaderConfiguration(**loading)
        self.accelerator = Accelerator(cpu=True, **{"gradient_accumulation_steps": 2} | options)
        if change is not None:
            change(self.accelerator)
        model = cases.Model()
        optimizer = cases.optimizer_of(model.parameters(), **optimizing or {})
        size = 6 if self.accelerator.split_batches else 6 // self.accelerator.num_processes
        prepared = self.accelerator.prepare(model, optimizer, DataLoader(data, size))
        self.model, self.optimizer, self.loader = prepared
        self.scheduler = None

    def train(self, clip=clip_norm, loss=cases.mean_loss, weight=labels_in, *, batches=None):
        accelerator, run = self.accelerator, Run([], [], None, [])
        for batch in self.loader if batches is None else batches:
            with accelerator.accumulate(self.model):
                accelerator.backward(loss(self.model, batch), weight=weight(batch))
                if clip is not None:
                    clip(accelerator, self.model)
                self.optimizer.step()
                if self.scheduler is not None:
                    self.scheduler.step()
                self.optimizer.zero_grad()
            if accelerator.sync_gradients:
                run.more.append(accelerator.result)
                if not accelerator.optimizer_step_was_skipped and accelerator.result.ok:
                    run.losses.append(accelerator.result.loss)
                    run.norms.append(accelerator.result.norm)
        run.parameters = cases.whole(self.model)
        return run


def with_and_without_a_clip():
    return Script().train(), Script().train(None)


@pytest.mark.parametrize("ranks", [2, pytest.param(1, marks=pytest.mark.wide)])
def test_uneven_batches_and_the_loaders_end_train_as_one_batch(ranks):
    clipped, unclipped = zip(*on_ranks(with_and_without_a_clip, ranks=ranks), strict=True)
    expected = reference(DATA, STEPS)
    assert min(expected.norms) > LIMIT
    check(clipped, expected)
    check(unclipped, reference(DATA, STEPS, None))


class Stream(IterableDataset):
    def __init__(self, data):
        self.data = data

    def __iter__(self):
        return iter(self.data)


def with_each_loader(count):
    data = rows(count)
    return [
        Script(data).train(),
        Script(data, loading={"split_batches": True}).train(),
        Script(Stream(data)).train(),
        Script(Stream(data), loading={"dispatch_batches": False}).train(),
    ]


@pytest.mark.parametrize("count", [19, pytest.param(23, marks=pytest.mark.wide)])
def test_no_loader_counts_a_row_twice(count):
    for runs in zip(*on_ranks(with_each_loader, count), strict=True):
        check(runs, reference(rows(count), in_steps(count, 12)))


def evaluated():
    script, found = Script(), []
    for count in (7, 11):
        loader = script.accelerator.prepare(DataLoader(rows(count), 3))
        found.append([script.accelerator.gather_for_metrics(b["number"]) for b in loader])
    return [torch.cat(each).tolist() for each in found], script.train()


def test_gather_for_metrics_still_gives_each_row_once():
    numbers, runs = zip(*on_ranks(evaluated), strict=True)
    assert all(each == [list(range(7)), list(range(11))] for each in numbers)
    check(runs, reference(DATA, STEPS))


def use_fsdp(accelerator, version=2):
    """Accelerate chooses FSDP only on an accelerator, but runs it anywhere."""
    accelerator.state.distributed_type = accelerate.DistributedType.FSDP
    accelerator.state.fsdp_plugin = accelerate.FullyShardedDataParallelPlugin(fsdp_version=version)


def sharded():
    script = Script(change=use_fsdp)
    assert isinstance(script.model.head.weight, DTensor)
    return script.train()


def test_fsdp2():
    check(on_ranks(sharded), reference(DATA, STEPS))


def scheduled(script):
    schedule = torch.optim.lr_scheduler.LambdaLR(script.optimizer, halving)
    script.scheduler = script.accelerator.prepare(schedule)
    return script


def with_a_nan():
    return scheduled(Script()).train(loss=cases.poisoned(cases.mean_loss, 16))


def test_a_nan_on_one_rank_holds_back_the_optimizer_and_the_scheduler_on_all():
    # A prepared scheduler takes one step for each rank.
    check(on_ranks(with_a_nan), reference(DATA, STEPS[::2], rates=[0.5, 0.125]))


def queued():
    script = Script(optimizing={"fused": True}, fused=True)
    return script.train(loss=cases.poisoned(cases.mean_loss, 16))


def test_a_queued_step_is_skipped_by_its_optimizer():
    check(on_ranks(queued), reference(DATA, STEPS[::2]))


def use_scaler(accelerator, scale=2.0**127):
    """Accelerate makes one only on an accelerator."""
    accelerator.scaler = torch.amp.GradScaler("cpu", scale, backoff_factor=2.0**-117)


def in_mixed_precision():
    scripts = [Script(change=use_scaler), Script(change=use_scaler)]
    scripts.append(Script(change=use_scaler, optimizing={"fused": True}, fused=True))
    runs = [
        script.train(clip)
        for script, clip in zip(scripts, (clip_norm, None, clip_norm), strict=True)
    ]
    assert all(script.accelerator.scaler.get_scale() == 1024 for script in scripts)
    return *runs, Script(mixed_precision="bf16").train()


@pytest.mark.wide
def test_mixed_precision_skips_an_overflow_and_unscales_once():
    clipped, unclipped, fused, brain = zip(*on_ranks(in_mixed_precision), strict=True)
    check(clipped, reference(DATA, STEPS[1:]))
    check(unclipped, reference(DATA, STEPS[1:], None))
    check(fused, reference(DATA, STEPS[1:]))
    check(brain, reference(DATA, STEPS), tolerance=2e-2)


def stopped_and_resumed(folder):
    script = scheduled(Script())
    with contextlib.closing(iter(script.loader)) as batches:
        first = script.train(batches=(next(batches) for _ in range(2)))
    if script.accelerator.is_main_process:  # As many scripts do, so it must hold no round.
        script.accelerator.save_state(folder)
    dist.barrier()
    script = scheduled(Script())
    script.accelerator.load_state(folder)
    second = script.train(batches=script.accelerator.skip_first_batches(script.loader, 2))
    return first + second


def test_a_resumed_run_goes_on_as_one_that_never_stopped(tmp_path):
    expected = reference(DATA, STEPS, rates=[0.5, 0.125, 0.03125])
    check(on_ranks(stopped_and_resumed, tmp_path), expected)


def looking_inside():
    options = {"max_norm": {"head.*": 0.1, "*": 0.2}, "norms": {"all": "*", "up": "up.*"}}
    script = Script(rows(14), gradient_accumulation_steps=1, **options)
    return script.train(None, cases.two_terms, cases.term_weights)


def test_several_terms_with_norms_and_limits_by_group():
    """Rank 1's last batch is a filler."""
    runs = on_ranks(looking_inside)
    check(runs, reference(rows(14), in_steps(14, 6), cases.clip_by_group, cases.two_terms))
    for result in runs[0].more:
        assert result.norms["up"] < result.norms["all"] == result.norm
        assert result.losses.keys() == {"words", "rows"}


def with_a_spike_after_resuming(folder):
    script = Script(change=functools.partial(use_scaler, scale=8.0), skip=SkipSpikes(window=12))
    first = script.train() + script.train()
    script.accelerator.save_state(folder)
    dist.barrier()
    script = Script(change=use_scaler, skip=SkipSpikes(window=12))
    script.accelerator.load_state(folder)
    second = script.train(loss=cases.poisoned(cases.mean_loss, 4, 1000))
    assert script.accelerator.scaler.get_scale() == 8  # A spike is no overflow.
    return first + second


def test_a_resumed_run_still_knows_a_spike(tmp_path):
    runs = on_ranks(with_a_spike_after_resuming, tmp_path)
    check(runs, reference(DATA, STEPS * 2 + STEPS[1:]))
    assert [each.skipped for each in runs[0].more[6:]] == [True, False, False]


def at_every_microbatch(accelerator, model):
    accelerator.clip_grad_norm_(model.parameters(), LIMIT)


def head_only(clip, model):
    clip(getattr(model, "module", model).head.parameters(), 0.1)


def by_torch(accelerator, model):
    if accelerator.sync_gradients:
        accelerator.unscale_gradients()
        cases.clip_norm(model)


def with_each_clip():
    return {
        "at every microbatch": Script().train(at_every_microbatch),
        "by torch": Script().train(by_torch),
        "by max_norm": Script(max_norm=LIMIT).train(None),
        "head only": Script().train(lambda a, model: head_only(a.clip_grad_norm_, model)),
        "by value": Script().train(lambda a, model: a.clip_grad_value_(model.parameters(), 0.01)),
    }


@pytest.mark.wide
def test_other_ways_to_clip_keep_their_meaning():
    clips = {
        "head only": functools.partial(head_only, torch.nn.utils.clip_grad_norm_),
        "by value": lambda model: torch.nn.utils.clip_grad_value_(model.parameters(), 0.01),
    }
    by_rank = on_ranks(with_each_clip)
    for name in by_rank[0]:
        expected = reference(DATA, STEPS, clips.get(name, cases.clip_norm))
        check([each[name] for each in by_rank], expected)


def use_engine(name, accelerator):
    accelerator.state.distributed_type = accelerate.DistributedType[name]


def with_engine(change):
    accelerator = Script().accelerator
    accelerator.free_memory()
    change(accelerator)
    accelerator.backward(torch.zeros(()), 1)


def with_a_stray_parameter():
    script = Script()
    script.accelerator.prepare(cases.optimizer_of([torch.nn.Parameter(torch.ones(5))]))
    script.train()


def refused_alone():
    second = cases.optimizer_of(cases.Model().parameters())
    return {
        "Megatron": failure(with_engine, functools.partial(use_engine, "MEGATRON_LM")),
        "DeepSpeed": failure(with_engine, functools.partial(use_engine, "DEEPSPEED")),
        "FSDP1": failure(with_engine, functools.partial(use_fsdp, version=1)),
        "join_uneven_inputs": failure(Script().accelerator.join_uneven_inputs, []),
        "closure": failure(Script().optimizer.step, list),
        "`retain_graph`": failure(Script().accelerator.backward, 1, 1, retain_graph=True),
        "twice": failure(Script().train, lambda a, model: a.backward(model.up.bias.sum(), 1)),
        "accumulation": failure(Script().train, None, cases.two_terms, cases.term_weights),
        "Keep one": failure(Script(max_norm=1).train),
        "shape [5]": failure(with_a_stray_parameter),
        "several optimizers": failure(
            Script(change=use_scaler).accelerator.prepare, cases.Model(), second
        ),
    }


def test_what_cannot_be_exact_is_refused_by_name():
    for words, text in on_ranks(refused_alone, ranks=1)[0].items():
        assert text.startswith("ArgumentError") and words in text, (words, text)


def refused_together(mistake):
    script = Script()
    options = {
        "no weight": {"weight": lambda batch: 1 if dist.get_rank() == 0 else None},
        "another's loader": {"batches": accelerate.skip_first_batches(script.loader, 2)},
    }
    return failure(script.train, **options[mistake])


@pytest.mark.parametrize(
    ("mistake", "words"),
    [
        ("no weight", "backward(loss, weight=...)"),
        ("another's loader", "skip_first_batches()"),
    ],
)
def test_a_weight_or_a_repeat_that_is_not_known_is_an_error_on_all_ranks(mistake, words):
    assert all(words in text for text in on_ranks(refused_together, mistake))
