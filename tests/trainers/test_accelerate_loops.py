"""Loops that evaluate, read ahead or leave batches out, with accelerate's prepared loaders."""

import copy
import functools
import itertools
import logging
import pickle
from unittest.mock import patch

import accelerate
import pytest
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader

import adapter_cases as cases
from adapter_cases import check, failure, labels_in, on_ranks, reference, rows
from ranks import preload
from test_accelerate import DATA, STEPS, Script, Stream, at_every_microbatch

preload("gradcoord.torch.accelerate")

SINGLE = cases.in_steps(26, 6)  # With no accumulation. Rank 1's last batch is a filler.


def copied(batch):
    return {name: value.clone() for name, value in batch.items()}


def ahead(batches, count=1):
    queue = []
    for batch in batches:
        queue.append(batch)
        if len(queue) > count:
            yield queue.pop(0)
    yield from queue


def in_chunks(loader, count):
    batches = iter(loader)
    while chunk := list(itertools.islice(batches, count)):
        yield from chunk


def twice(loader):
    yield from loader
    yield from loader


def peeking(loader):
    next(iter(loader))
    yield from loader


READERS = {
    "one ahead": (ahead, SINGLE),
    "copies, one ahead": (lambda loader: ahead(map(copied, loader)), SINGLE),
    "copies, two ahead": (lambda loader: ahead(map(copied, loader), 2), SINGLE),
    "ahead into the next epoch": (lambda loader: ahead(twice(loader)), SINGLE * 2),
    "chunks": (functools.partial(in_chunks, count=3), SINGLE),
    "read whole": (functools.partial(in_chunks, count=9), SINGLE),
    "one left out": (lambda loader: itertools.islice(twice(loader), 1, None), (SINGLE * 2)[1:]),
    "four left out": (lambda loader: itertools.islice(loader, 4, None), SINGLE[4:]),
    "copies, after a peek": (lambda loader: map(copied, peeking(loader)), SINGLE),
}


def with_each_reader():
    runs = {}
    for name, (reader, _) in READERS.items():
        script = Script(gradient_accumulation_steps=1)
        runs[name] = script.train(batches=reader(script.loader))
        pickle.dumps([copy.deepcopy(script.model.module), script.optimizer, script.loader])
    script = Script()
    return runs | {"accumulated": script.train(batches=ahead(script.loader))}


def test_a_loop_that_reads_ahead_or_leaves_batches_out_counts_each_row_once():
    by_rank = on_ranks(with_each_reader)
    for name, (_, steps) in READERS.items():
        print(name)
        check([each[name] for each in by_rank], reference(DATA, steps))
    check([each["accumulated"] for each in by_rank], reference(DATA, STEPS))


def in_doubt():
    script = Script(gradient_accumulation_steps=1)
    with patch.object(logging.getLogger("gradcoord"), "warning") as warning:
        run = script.train(batches=ahead(map(copied, twice(script.loader))))
    return run, [call.args[0] for call in warning.call_args_list]


@pytest.mark.wide
def test_a_filler_that_cannot_be_known_counts_with_a_warning_and_no_row_is_lost():
    runs, (first, second) = zip(*on_ranks(in_doubt), strict=True)
    check(runs, reference(DATA, [*SINGLE[:4], [24, 25] * 2, *SINGLE]))
    assert not first and "may have counted" in second[0]


def evaluating():
    """Each loader's batches, and those of accelerate's own."""
    script, found = Script(), []
    prepare = functools.partial(accelerate.data_loader.prepare_data_loader, put_on_device=True)
    for data, dispatch in itertools.product((rows(7), rows(11), Stream(rows(7))), (False, True)):
        script.accelerator.dataloader_config.dispatch_batches = dispatch
        loader = script.accelerator.prepare(DataLoader(data, 3))
        next(iter(loader))  # In training mode.
        script.model.eval()
        stock = prepare(DataLoader(data, 3), "cpu", dispatch_batches=dispatch)
        found.append([[batch["number"].tolist() for batch in each] for each in (loader, stock)])
        script.model.train()
        with torch.no_grad():
            for batch in loader:
                dist.all_gather([torch.empty_like(batch["number"])] * 2, batch["number"])
    return found


def test_an_evaluation_gets_accelerates_own_batches():
    for found in on_ranks(evaluating):
        assert all(batches == stock for batches, stock in found)


def between_evaluations(script, held_out):
    """One of them is left early, so accelerate takes its loader for the active one."""
    for batch in script.loader:
        script.model.eval()
        next(iter(held_out))
        script.model.train()
        list(held_out)
        yield batch


def in_other_modes():
    script = Script(gradient_accumulation_steps=1)
    held_out = script.accelerator.prepare(DataLoader(rows(7), 3))
    interrupted = script.train(batches=between_evaluations(script, held_out))
    script = Script()
    script.model.eval()
    without_dropout = script.train()
    late = failure(script.train, batches=script.accelerator.prepare(DataLoader(rows(7), 3)))
    return interrupted, without_dropout, late


def test_training_is_told_from_evaluation():
    interrupted, without_dropout, late = zip(*on_ranks(in_other_modes), strict=True)
    check(interrupted, reference(DATA, SINGLE))
    check(without_dropout, reference(DATA, STEPS))
    assert all("model.train()" in text for text in late)


def by_hand(clip=None, unwrapped=False):
    """It accumulates with no `accumulate`, as accelerate's first examples do."""
    script = Script(gradient_accumulation_steps=1)
    optimizer = script.optimizer.optimizer if unwrapped else script.optimizer
    for number, batch in enumerate(script.loader):
        script.accelerator.backward(cases.mean_loss(script.model, batch), labels_in(batch))
        if clip is not None:
            clip(script.accelerator, script.model)
        if number % 2 or number == len(script.loader) - 1:
            optimizer.step()
            optimizer.zero_grad()
    return cases.whole(script.model)


def by_hand_in_each_way():
    return by_hand(), failure(by_hand, at_every_microbatch), failure(by_hand, unwrapped=True)


def test_accumulation_by_hand_is_exact_or_refused():
    for parameters, clipped, unwrapped in on_ranks(by_hand_in_each_way):
        assert parameters == pytest.approx(reference(DATA, STEPS, None).parameters, abs=1e-6)
        assert "Clip only before the step" in clipped and "not divided yet" in unwrapped
