"""Losses whose weight the labels do not tell: each is that of one process, or is refused."""

import functools

import pytest
import torch
import transformers
from torch.nn.functional import cross_entropy, ctc_loss, kl_div, pad
from torch.utils._python_dispatch import TorchDispatchMode

from gradcoord import ArgumentError
from gradcoord.torch._huggingface.microbatch import Microbatch
from gradcoord.torch.huggingface import Trainer

import huggingface_cases as cases
from huggingface_cases import Task, arguments, build, check, logits_of, run, shifted_loss

BERT = {"num_attention_heads": 2, "hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}


def ragged_rows(world_size):
    """The last microbatches have two rows on rank 0, and one on rank 1."""
    return cases.token_rows(world_size)[:-1]


def labelled_rows(world_size):
    return [row | {"labels": row["input_ids"]} for row in ragged_rows(world_size)]


def token_losses(model, batch):
    labels = batch["labels"][:, 1:]
    logits = logits_of(model, batch)[:, :-1].transpose(1, 2)
    return cross_entropy(logits, labels, reduction="none"), labels != -100


def weighted_and_smoothed(model, batch):
    weights = cases.CLASS_WEIGHTS.to(next(model.parameters()))
    return shifted_loss(model, batch, weight=weights, label_smoothing=0.1)


def own_mask(model, batch):
    losses, valid = token_losses(model, batch)
    mask = valid & (batch["labels"][:, 1:] % 3 == 0)
    return (losses * mask).sum() / mask.sum().clamp(min=1)


def counted_on_the_host(model, batch):
    losses, valid = token_losses(model, batch)
    return losses.sum() / max(int(valid.sum()), 1)


def divided_first(model, batch):
    losses, valid = token_losses(model, batch)
    return (losses / valid.sum().clamp(min=1)).sum()


def selected(model, batch):
    losses, valid = token_losses(model, batch)
    return losses[valid].square().mean()


def mean_of_rows(model, batch):
    losses, valid = token_losses(model, batch)
    return (losses.sum(1) / valid.sum(1).clamp(min=1)).mean()


def sum_over_rows(model, batch):
    return shifted_loss(model, batch, reduction="sum") / len(batch["labels"])


def distilled(model, batch):
    first, labels = logits_of(model, batch)[:, 0], batch["input_ids"][:, 1]
    teacher = cases.CLASS_WEIGHTS.to(first).softmax(0).expand_as(first)
    soft = kl_div(first.log_softmax(1), teacher, reduction="batchmean")
    return 0.3 * soft + 0.7 * cross_entropy(first, labels) + first.square().mean(0).mean()


def penalised(model, batch):
    trained = [p for p in model.parameters() if p.requires_grad]
    penalty = torch.stack([p.square().sum() for p in trained]).sum() + trained[0].abs().mean()
    return shifted_loss(model, batch) + 0.01 * penalty


def branching(model, batch):
    if (batch["labels"] == -100).all():
        return logits_of(model, batch).sum() * 0
    return shifted_loss(model, batch)


def aligned(model, batch):
    logs = logits_of(model, batch).log_softmax(2).transpose(0, 1)
    lengths = batch["attention_mask"].sum(1)
    return ctc_loss(logs, batch["input_ids"][:, :1], lengths, torch.ones_like(lengths))


class Own(Trainer):
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        model.config = self.model.config
        return self.loss(model, inputs)


def train(rank, task, trainer_class=Own, changes=None):
    trainer, steps = build(trainer_class, task, arguments(**changes or {}))
    trainer.loss = task.loss
    trainer.train()
    return steps


MEANS = [weighted_and_smoothed, own_mask, counted_on_the_host, selected, mean_of_rows]
MEANS += [divided_first, sum_over_rows, distilled, penalised, branching, aligned]


@pytest.mark.parametrize("loss", MEANS)
def test_the_weight_is_what_the_loss_was_divided_by(loss):
    task = Task(loss=loss, rows=ragged_rows)
    check(run(train, 2, task), task)


class Prompted(cases.Llama):
    def __init__(self, config):
        super().__init__(config)
        self.prompt = torch.nn.Parameter(torch.randn(3, config.hidden_size))

    def forward(self, input_ids, attention_mask, labels=None, **options):
        prompt = self.prompt.expand(len(input_ids), -1, -1)
        return super().forward(
            inputs_embeds=torch.cat([prompt, self.model.embed_tokens(input_ids)], 1),
            attention_mask=pad(attention_mask, (3, 0), value=1),
            labels=None if labels is None else pad(labels, (3, 0), value=-100),
            **options,
        )


def prompted():
    return Prompted(cases.llama().config)


def prompted_loss(model, batch):
    return cross_entropy(logits_of(model, batch)[:, 2:-1].transpose(1, 2), batch["labels"])


def bert(kind):
    return kind(kind.config_class(**BERT, **cases.SIZES, **cases.IDS))


def models_own(model, batch):
    return model(**batch).loss


def answer_rows(world_size):
    """Many answers end beyond the input. In one microbatch all do, and one starts there too."""
    rows = []
    for index, row in enumerate(ragged_rows(world_size)):
        start, end = (40 if index == 9 else index % 5), (40 if index % 5 < 2 else index % 7)
        positions = {"start_positions": torch.tensor(start), "end_positions": torch.tensor(end)}
        rows.append({"input_ids": row["input_ids"].repeat(6)[:12]} | positions)
    return rows


def sentence_rows(world_size):
    rows = ragged_rows(world_size)
    return [row | {"next_sentence_label": row["input_ids"][0] % 2} for row in rows]


MODELS = {
    "predicts the first label from a soft prompt": Task(prompted, prompted_loss),
    "answers questions": Task(
        functools.partial(bert, transformers.BertForQuestionAnswering), models_own, answer_rows
    ),
    "predicts tokens and sentences": Task(
        functools.partial(bert, transformers.BertForPreTraining), models_own, sentence_rows
    ),
}


@pytest.mark.parametrize("task", MODELS.values(), ids=MODELS)
def test_a_model_that(task):
    check(run(train, 2, task, Trainer), task)


class Calling(Trainer):
    def compute_loss(self, *args, **kwargs):
        return super().compute_loss(*args, **kwargs)


def test_a_subclass_that_passes_on_the_models_loss():
    task = Task(prompted, prompted_loss)
    check(run(train, 2, task, Calling), task)


def answering_llama():
    return transformers.LlamaForQuestionAnswering(cases.llama().config)


def test_two_cross_entropies_under_fsdp():
    task = Task(answering_llama, models_own, answer_rows)
    check(run(train, 2, task, cases.Fsdp2), task)


def two_means(model, batch):
    logits, labels = logits_of(model, batch), batch["labels"][:, 1:]
    tokens = cross_entropy(logits[:, :-1].transpose(1, 2), labels)
    return {"tokens": tokens, "rows": 0.4 * cross_entropy(logits[:, 0], batch["input_ids"][:, 1])}


def tokens_and_rows(model, batch):
    return sum(two_means(model, batch).values())


class Ordered(Own):
    def loss_weight(self, inputs):
        return {"tokens": (inputs["labels"][:, 1:] != -100).sum(), "rows": len(inputs["labels"])}


class Named(Ordered):
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        model.config = self.model.config
        return (two_means(model, inputs), {}) if return_outputs else two_means(model, inputs)


@pytest.mark.parametrize("trainer_class", [Ordered, Named])
def test_declared_means_each_get_their_own_weight(trainer_class):
    task = Task(loss=tokens_and_rows, rows=ragged_rows)
    check(run(train, 2, task, trainer_class), task)


def test_named_means_are_added_up_for_evaluation():
    trainer, _ = build(Named, Task(), arguments(label_names=["labels"]))
    rows = cases.token_rows(1)[:2]
    expected = tokens_and_rows(trainer.model, cases.collate(rows)).item()
    assert trainer.evaluate(rows)["eval_loss"] == pytest.approx(expected)


class Reads(TorchDispatchMode):
    """Counts the numbers that are read from tensors, each of which would wait for a GPU."""

    count = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.count += function is torch.ops.aten._local_scalar_dense.default and (
            args[0].dtype is not torch.float64  # As Python's own numbers are kept.
        )
        return function(*args, **kwargs or {})


@pytest.mark.parametrize("loss", [None, weighted_and_smoothed, own_mask])
def test_weighing_a_microbatch_reads_no_number(monkeypatch, loss):
    weigh, reads = Microbatch.weigh, []

    def watched(*args):
        with Reads() as mode:
            reads.append(mode)
            return weigh(*args)

    monkeypatch.setattr(Microbatch, "weigh", watched)
    train(0, Task(cases.llama, loss), Trainer if loss is None else Own, {"max_steps": 1})
    assert [mode.count for mode in reads] == [0] * cases.MICROBATCHES


class Swapped(Ordered):
    def loss_weight(self, inputs):
        return dict(reversed(super().loss_weight(inputs).items()))


def over_a_constant(model, batch):
    return shifted_loss(model, batch, reduction="sum") / 1000


def rooted(model, batch):
    return shifted_loss(model, batch).sqrt()


def with_a_sum(model, batch):
    logits = logits_of(model, batch)[:, 0]
    return cross_entropy(logits, batch["input_ids"][:, 1]) + logits.square().sum()


def times_its_count(model, batch):
    return shifted_loss(model, batch) * batch["attention_mask"].sum()


def refuse(rank, loss, problem, trainer_class, changes):
    trainer, steps = build(trainer_class, Task(rows=labelled_rows), arguments(**changes))
    trainer.loss = loss
    with pytest.raises(ArgumentError, match=f"{problem}.*loss_weight"):
        trainer.train()
    assert steps == []
    assert all(parameter.grad is None for parameter in trainer.model.parameters())


REFUSED = {
    "a constant divisor": (over_a_constant, "is a sum", Own, {}),
    "a root": (rooted, "ends in Sqrt", Own, {}),
    "a sum beside a mean": (with_a_sum, "holds one", Own, {}),
    "a factor that varies": (times_its_count, "differ in proportion", Own, {}),
    "two denominators": (tokens_and_rows, "differ in proportion", Own, {}),
    "two that differ only between ranks": (
        tokens_and_rows,
        "differ in proportion",
        Own,
        {"gradient_accumulation_steps": 1},
    ),
    "weights in the wrong order": (tokens_and_rows, "differ in proportion", Swapped, {}),
}


@pytest.mark.parametrize("case", REFUSED.values(), ids=REFUSED)
def test_every_rank_refuses_before_any_update(case):
    run(refuse, 2, *case)
