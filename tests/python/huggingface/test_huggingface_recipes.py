"""Losses and samplers as users' scripts have them. One launch runs many, as it is slow to start."""

import functools
import traceback

import pytest
import torch
import transformers
from torch.nn import functional
from torch.nn.functional import cross_entropy

from gradcoord import ArgumentError
from gradcoord.torch.huggingface import Trainer

import huggingface_cases as cases
from huggingface_cases import Task, arguments, build, check, logits_of, run, shifted_loss


class Own(Trainer):
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        model.config = self.model.config
        return self.loss(model, inputs | {"count": num_items_in_batch})


def ragged(rows):
    """The last microbatch of the last rank has one row."""
    return lambda world_size: rows(world_size)[:-1]


def labelled_rows(world_size):
    return [row | {"labels": row["input_ids"]} for row in cases.token_rows(world_size)]


def classed_rows(world_size):
    return [row | {"labels": row["input_ids"][0]} for row in cases.token_rows(world_size)]


def gappy_numbers(world_size):
    rows = enumerate(cases.number_rows(world_size))
    return [row | {"labels": torch.tensor(-100.0)} if i % 3 == 1 else row for i, row in rows]


def shifted(model, batch):
    return logits_of(model, batch)[:, :-1], batch["labels"][:, 1:]


def token_losses(model, batch):
    logits, labels = shifted(model, batch)
    return cross_entropy(logits.transpose(1, 2), labels, reduction="none"), labels != -100


def stacked_rows(model, batch):
    pairs = zip(*shifted(model, batch), strict=True)
    return torch.stack([cross_entropy(logits, labels) for logits, labels in pairs]).mean()


def looped_rows(model, batch):
    (losses, valid), total = token_losses(model, batch), 0
    for row in range(len(losses)):
        total += batch["input_ids"][row, 0] * losses[row].sum() / valid[row].sum()
    return total / len(losses)


def sliced_rows(model, batch):
    logits, labels = shifted(model, batch)
    rows = [slice(row, row + 1) for row in range(len(labels))]
    return sum(cross_entropy(logits[row].mT, labels[row]) for row in rows) / len(rows)


def summed_rows(model, batch):
    losses, valid = token_losses(model, batch)
    return (losses / valid.sum(1, keepdim=True)).sum() / len(losses)


def squeezed_rows(model, batch):
    losses, valid = token_losses(model, batch)
    return (losses.sum(1) / valid.sum(1)).squeeze().mean()


def halved_rows(model, batch):
    """A whole microbatch has two rows, so the constant looks like their count."""
    return shifted_loss(model, batch, reduction="sum") / 2 / len(batch["labels"])


def builtin_sum(model, batch):
    losses = cross_entropy(logits_of(model, batch), batch["labels"], reduction="none")
    return sum(losses) / len(losses)


def plus_epsilon(model, batch):
    losses, valid = token_losses(model, batch)
    return losses.sum() / (valid.sum().item() + 1e-8)


def unsqueezed(model, batch):
    return shifted_loss(model, batch).unsqueeze(0).mean()


def flat_penalty(model, batch):
    flat = torch.cat([p.view(-1) for p in model.parameters() if p.requires_grad])
    return shifted_loss(model, batch) + 0.001 * torch.norm(flat, 1)


def orthogonal(model, batch):
    """As PEFT's AdaLoRA adds to the model's loss."""
    weight = next(model.parameters())
    identity = torch.eye(weight.shape[1], dtype=weight.dtype)
    return shifted_loss(model, batch) + 0.1 * torch.norm(weight.T @ weight - identity, p="fro")


def missing_numbers(model, batch):
    valid = batch["labels"] != -100
    errors = (logits_of(model, batch).squeeze(1) - batch["labels"]).square() * valid
    return errors.sum() / batch.get("count", valid.sum())


def focal(model, batch):
    losses = cross_entropy(logits_of(model, batch), batch["labels"], reduction="none")
    return ((1 - torch.exp(-losses)) ** 2 * losses).mean()


def heated(model, batch):
    logits, labels = logits_of(model, batch), batch["labels"]
    teacher = (3.0 * functional.one_hot(labels, cases.VOCABULARY)).to(logits).softmax(1)
    soft = functional.kl_div((logits / 2).log_softmax(1), teacher, reduction="batchmean") * 2**2
    binary = functional.binary_cross_entropy_with_logits(logits, teacher)
    return (soft + cross_entropy(logits, teacher) + cross_entropy(logits, labels) + binary) / 2


def models_own(model, batch):
    return model(**{key: value for key, value in batch.items() if key != "count"}).loss


def tagger():
    return transformers.BertForTokenClassification(cases.bert().config)


LOSSES = {
    "stacked rows": Task(loss=stacked_rows, rows=ragged(labelled_rows)),
    "looped rows": Task(loss=looped_rows, rows=ragged(labelled_rows)),
    "sliced rows": Task(loss=sliced_rows, rows=ragged(labelled_rows)),
    "summed rows": Task(loss=summed_rows, rows=ragged(labelled_rows)),
    "squeezed rows": Task(loss=squeezed_rows, rows=ragged(labelled_rows)),
    "halved rows": Task(loss=halved_rows, rows=ragged(labelled_rows)),
    "Python's sum": Task(cases.bert, builtin_sum, ragged(classed_rows)),
    "no labels, and an epsilon": Task(loss=plus_epsilon),
    "unsqueezed": Task(loss=unsqueezed),
    "a flat penalty": Task(loss=flat_penalty),
    "an orthogonal penalty": Task(loss=orthogonal),
    "missing numbers": Task(cases.bert_regression, missing_numbers, gappy_numbers),
    "focal": Task(cases.bert, focal, ragged(classed_rows)),
    "distilled": Task(cases.bert, heated, ragged(classed_rows)),
    "tags": Task(tagger, models_own, ragged(cases.token_rows)),
    "one number in a batch": Task(cases.bert_regression, models_own, ragged(cases.number_rows)),
}


def divided_twice(model, batch):
    losses, valid = token_losses(model, batch)
    return losses.sum() / len(losses) / valid.sum().item()


def scaled_inside(model, batch):
    losses, valid = token_losses(model, batch)
    return (losses / valid.float().mean()).mean()


REFUSED = {
    each.__name__: Task(loss=each, rows=labelled_rows) for each in (divided_twice, scaled_inside)
}


def train_each(rank):
    results = {}
    for name, task in (LOSSES | REFUSED).items():
        trainer, results[name] = build(Own, task)
        trainer.loss = task.loss
        try:
            trainer.train()
        except ArgumentError:
            results[name] = traceback.format_exc()
    return results


@functools.cache
def trained():
    return run(train_each, 2)


@pytest.mark.parametrize("name", LOSSES)
def test_each_step_is_that_of_one_process(name):
    results = [each[name] for each in trained()]
    assert not isinstance(results[0], str), results[0]
    check(results, LOSSES[name])


@pytest.mark.parametrize("name", REFUSED)
def test_a_second_divisor_that_varies_is_refused(name):
    assert all("differ in proportion" in each[name] for each in trained())


def thirds(batch):
    """A mask that no count of the inputs explains."""
    return (batch["labels"][:, 1:] > 0) & (batch["labels"][:, 1:] % 3 > 0)


def over_thirds(model, batch):
    count = batch.get("items", thirds(batch).sum())
    return (token_losses(model, batch)[0] * thirds(batch)).sum() / count.float().clamp(min=1)


class Counting(Own):
    def get_batch_samples(self, *args):
        batches, count = super().get_batch_samples(*args)
        counts = [thirds(batch).sum() for batch in batches]
        self.total = sum(counts)
        for batch, own in zip(batches, counts, strict=True):
            batch["items"] = {"inputs": self.total, "vector": self.total[None]}.get(self.place, own)
        return batches, count

    def loss(self, model, batch):
        return over_thirds(model, batch | {"items": self.total} if self.place == "self" else batch)


def count_in_each_place(rank):
    for place in ("inputs", "vector", "self", "microbatch"):
        trainer, steps = build(Counting, Task())
        trainer.place = place
        if place != "microbatch":
            with pytest.raises(ArgumentError, match=r"whole window.*microbatch's own count"):
                trainer.train()
            assert steps == []
    trainer.train()
    return steps


def test_a_count_of_the_window_is_refused_and_a_microbatchs_is_not():
    check(run(count_in_each_place, 2), Task(loss=over_thirds))


def first_rows(count, world_size):
    return labelled_rows(2)[:count]


def rebalance(rank, counts, folder):
    results = []
    for count in counts:
        task = Task(rows=functools.partial(first_rows, count))
        saving = {"save_strategy": "steps", "save_steps": 1, "num_train_epochs": 2}
        args = arguments(folder / str(count), train_sampling_strategy="batch_rebalance", **saving)
        trainer, steps = build(Trainer, task, args)
        trainer.train()
        trainer.accelerator.wait_for_everyone()
        trainer, resumed = build(Trainer, task, args)
        trainer.train(resume_from_checkpoint=str(folder / str(count) / "checkpoint-1"))
        assert [step["loss"] for step in resumed] == [step["loss"] for step in steps[1:]]
        results.append(steps)
    return results


@pytest.mark.skipif(
    not hasattr(transformers.trainer_pt_utils, "BatchRebalanceSampler"), reason="it is newer"
)
@pytest.mark.parametrize(("world_size", "counts"), [(1, [5]), (2, [3, 9, 11])])
def test_rows_that_batch_rebalance_repeats_count_once(tmp_path, world_size, counts):
    size = world_size * cases.BATCH * cases.MICROBATCHES
    for results in run(rebalance, world_size, counts, tmp_path):
        for count, steps in zip(counts, results, strict=True):
            windows = -(-count // size)
            assert len(steps) == 2 * windows
            for step in steps:
                epoch, window = divmod(step["index"], windows)
                order = torch.randperm(count, generator=torch.Generator().manual_seed(42 + epoch))
                rows = [first_rows(count, 2)[i] for i in order[window * size :][:size]]
                task = Task(rows=lambda _, rows=rows: rows)
                found = cases.errors(step | {"index": 0}, task, world_size)
                assert max(found.values()) < cases.TOLERANCE, (count, step["index"])
