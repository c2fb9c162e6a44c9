"""The Trainer on real processes, against one float64 process on the whole batch."""

import functools
import math

import pytest
import torch
import transformers
from torch.distributed.tensor import DTensor
from torch.nn.functional import cross_entropy
from transformers.distributed import DistributedConfig

import gradcoord
from gradcoord.torch.huggingface import Seq2SeqTrainer, Trainer, TrainerMixin

import huggingface_cases as cases
from huggingface_cases import Fsdp2, Task, aligned_loss, arguments, build, check, run, shifted_loss

GPT2 = Task()
LLAMA = Task(cases.llama)
T5 = Task(cases.t5, aligned_loss)
WEIGHTED = Task(loss=functools.partial(shifted_loss, weight=cases.CLASS_WEIGHTS.double()))


def train(rank, task, trainer_class=Trainer, changes=None, options=None):
    trainer, steps = build(trainer_class, task, arguments(**changes or {}), **options or {})
    output = trainer.train()
    assert output.training_loss == pytest.approx(sum(s["loss"] for s in steps) / len(steps))
    return steps


@pytest.mark.parametrize("world_size", [1, 2, 3])
def test_uneven_tokens_an_empty_rank_and_a_short_window_train_as_one_batch(world_size):
    check(run(train, world_size, GPT2), GPT2)


MODELS = {
    "divides by num_items_in_batch": LLAMA,
    "accepts num_items_in_batch and ignores it": T5,
    "is called causal and does not shift": Task(cases.bart, aligned_loss),
    "classifies rows": Task(cases.bert, aligned_loss, cases.class_rows),
    "regresses": Task(cases.bert_regression, cases.squared_loss, cases.number_rows),
}


@pytest.mark.parametrize("task", MODELS.values(), ids=MODELS)
def test_a_model_that(task):
    check(run(train, 2, task), task)


def test_seq2seq_trainer():
    changes = {"kind": transformers.Seq2SeqTrainingArguments}
    check(run(train, 2, T5, Seq2SeqTrainer, changes), T5)


def with_router_loss(model, batch):
    """The auxiliary loss belongs to a microbatch, and counts once for each of its tokens."""
    total, counts = 0, (batch["labels"][:, 1:] != -100).sum(1)
    for rows in torch.arange(len(counts)).split(cases.BATCH):
        outputs = model(batch["input_ids"][rows], batch["attention_mask"][rows])
        total += outputs.aux_loss * counts[rows].sum()
    return shifted_loss(model, batch) + model.router_aux_loss_coef * total / counts.sum()


def test_an_auxiliary_loss_keeps_its_coefficient():
    task = Task(cases.mixtral, with_router_loss)
    check(run(train, 2, task), task)


def test_label_smoothing():
    task = Task(loss=functools.partial(shifted_loss, label_smoothing=0.2))
    check(run(train, 2, task, Trainer, {"label_smoothing_factor": 0.2}), task)


def divided_sum(outputs, labels, num_items_in_batch):
    logits, labels = outputs.logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten()
    return cross_entropy(logits, labels, reduction="sum") / num_items_in_batch


def plain_mean(outputs, labels, num_items_in_batch):
    return cross_entropy(outputs.logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten())


def in_chunks(outputs, labels, num_items_in_batch):
    chunks = outputs.logits[:, :-1].flatten(0, 1).split(5), labels[:, 1:].flatten().split(5)
    pairs = zip(*chunks, strict=True)
    return sum(cross_entropy(*pair, reduction="sum") / num_items_in_batch for pair in pairs)


@pytest.mark.parametrize("function", [divided_sum, plain_mean, in_chunks])
def test_compute_loss_func(function):
    check(run(train, 2, GPT2, Trainer, {}, {"compute_loss_func": function}), GPT2)


def weighted_loss(model, inputs, **options):
    logits = model(inputs["input_ids"], attention_mask=inputs["attention_mask"]).logits
    labels = inputs["labels"][:, 1:].flatten()
    return cross_entropy(logits[:, :-1].flatten(0, 1), labels, cases.CLASS_WEIGHTS, **options)


class ClassWeights(Trainer):
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        return weighted_loss(model, inputs)


class DeclaredWeight(Trainer):
    def loss_weight(self, inputs):
        labels = inputs["labels"][:, 1:]
        return cases.CLASS_WEIGHTS[labels[labels != -100]].sum()

    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        return weighted_loss(model, inputs, reduction="none").sum() / num_items_in_batch


class OwnCount(Trainer):
    compute_loss = DeclaredWeight.compute_loss

    def _get_num_items_in_batch(self, batch_samples, device):
        return sum(DeclaredWeight.loss_weight(self, batch) for batch in batch_samples)


class OwnStep(transformers.Trainer):
    def training_step(self, model, inputs, num_items_in_batch=None):
        loss = weighted_loss(model, inputs) / self.args.gradient_accumulation_steps
        self.accelerator.backward(loss)
        return loss.detach()


class Mixed(TrainerMixin, OwnStep):
    pass


@pytest.mark.parametrize("trainer_class", [ClassWeights, DeclaredWeight, OwnCount, Mixed])
def test_a_subclass_with_class_weights_divides_by_their_total(trainer_class):
    check(run(train, 2, WEIGHTED, trainer_class), WEIGHTED)


@pytest.mark.parametrize("limit", [0, None, math.inf])
def test_no_limit_measures_and_does_not_clip(limit):
    check(run(train, 2, GPT2, Trainer, {"max_grad_norm": limit}), GPT2, max_norm=None)


# The setting was renamed after transformers 5.17.
CHECKPOINTING = next(
    name
    for name in ("activation_checkpointing", "gradient_checkpointing")
    if hasattr(transformers.TrainingArguments, name)
)
SETTINGS = {
    "tokens not averaged": {"average_tokens_across_devices": False},
    "no search for unused parameters": {"ddp_find_unused_parameters": False},
    "activation checkpointing": {CHECKPOINTING: True},
    "sync on each microbatch": {
        "accelerator_config": {"gradient_accumulation_kwargs": {"sync_each_batch": True}}
    },
}


@pytest.mark.parametrize("changes", SETTINGS.values(), ids=SETTINGS)
def test_settings_that_must_not_change_the_step(changes):
    check(run(train, 2, GPT2, Trainer, changes), GPT2)


def test_bfloat16_autocast():
    check(run(train, 2, GPT2, Trainer, {"bf16": True}), GPT2, tolerance=2e-2)


def train_scaled(rank):
    trainer, steps = build(Trainer, GPT2)
    # Accelerate makes one only on an accelerator. The first step overflows, and no other does.
    scaler = torch.amp.GradScaler("cpu", init_scale=2.0**127, backoff_factor=2.0**-117)
    trainer.accelerator.scaler = scaler
    trainer.train()
    assert scaler.get_scale() == 1024
    return steps, trainer.model.transformer.wte.weight.detach()


def test_a_grad_scaler_skips_an_overflow_and_unscales_once():
    results = run(train_scaled, 2)
    check([steps[1:] for steps, _ in results], GPT2, indices=(1, 2))
    for steps, final in results:
        name = "transformer.wte.weight"
        assert not math.isfinite(steps[0]["norm"])
        assert torch.equal(steps[1]["weights"][name], steps[0]["weights"][name])
        # The optimizer applied the recorded gradient, with a learning rate of 1.
        assert torch.equal(final, steps[2]["weights"][name] - steps[2]["gradients"][name])


def train_and_resume(rank, folder):
    # On CPUs transformers 5.17 loads its optimizer to "cpu:0", a place that torch does not know.
    torch.serialization.register_package(
        99, lambda _: None, lambda storage, place: storage if place == "cpu:0" else None
    )
    saving = {"save_strategy": "steps", "save_steps": 1, "optim": "adamw_torch"}
    trainer, steps = build(Trainer, GPT2, arguments(folder, learning_rate=0.01, **saving))
    trainer.train()
    saved = torch.load(folder / "checkpoint-1" / "training_args.bin", weights_only=False)
    assert saved.logging_nan_inf_filter
    resumed, later = build(Trainer, GPT2, arguments(folder, learning_rate=0.01, **saving))
    resumed.train(resume_from_checkpoint=str(folder / "checkpoint-1"))
    assert [(s["loss"], s["norm"]) for s in later] == [(s["loss"], s["norm"]) for s in steps[1:]]
    return later


def test_resuming_from_a_checkpoint_gives_the_same_steps(tmp_path):
    check(run(train_and_resume, 2, tmp_path), GPT2, indices=(1, 2))


def count_operations(rank):
    totals = []
    for trainer_class in (transformers.Trainer, Trainer):
        trainer, _ = build(trainer_class, LLAMA)
        trainer.callback_handler.remove_callback(cases.Recorder)
        for _ in range(2):
            totals.append(trainer.train().metrics["total_flos"])
            trainer.model.model.layers[0].mlp.down_proj.bias = torch.nn.Parameter(
                torch.zeros(trainer.model.config.hidden_size)
            )
    return totals


def test_total_flos_are_the_stock_trainers_also_after_the_model_grows():
    ((stock, stock_grown, own, own_grown),) = run(count_operations, 1)
    assert 0 < own == stock < own_grown == stock_grown


class Regression(torch.nn.Linear):
    num_parameters = 2  # No method, unlike that of transformers' models.

    def forward(self, features, labels):
        return {"loss": torch.nn.functional.mse_loss(super().forward(features), labels)}


def train_regression(rank):
    model, rows = Regression(1, 1), [{"features": torch.ones(1), "labels": torch.ones(1)}]
    expected = model(**rows[0])["loss"].item()
    return Trainer(model, arguments(), train_dataset=rows).train().training_loss, expected


def test_a_model_of_ones_own_needs_no_method_of_transformers():
    ((loss, expected),) = run(train_regression, 1)
    assert loss == pytest.approx(expected)


class StopOnce(transformers.TrainerCallback):
    stopped = False

    def on_substep_end(self, args, state, control, **_):
        if state.global_step == 1 and not self.stopped:
            self.stopped = control.should_training_stop = True


def train_twice(rank, trainer_class):
    trainer, steps = build(trainer_class, GPT2)
    trainer.add_callback(StopOnce())
    trainer.train()
    trainer.evaluate(cases.token_rows(1)[:4])
    trainer.train()
    assert isinstance(trainer.model.lm_head.weight, DTensor) == (trainer_class is Fsdp2)
    assert trainer.args.gradient_accumulation_steps == cases.MICROBATCHES
    assert trainer.args.average_tokens_across_devices
    return steps


@pytest.mark.parametrize(("world_size", "trainer_class"), [(1, Trainer), (2, Trainer), (2, Fsdp2)])
def test_training_again_forgets_a_window_that_was_cut_short(world_size, trainer_class):
    check(run(train_twice, world_size, trainer_class), GPT2, indices=(0, 0, 1, 2))


def train_sharded(rank, folder, replicas):
    args = arguments()
    config = DistributedConfig(fsdp_size=2, dp_replicate_size=replicas)
    model = cases.Llama.from_pretrained(folder, distributed_config=config)
    assert isinstance(model.lm_head.weight, DTensor)
    trainer, steps = build(Trainer, LLAMA, args, model)
    trainer.train()
    return steps


@pytest.mark.skipif(not cases.TRAINS_SHARDED_MODELS, reason="this Trainer cannot, and is refused")
@pytest.mark.parametrize("replicas", [1, 2])
def test_a_model_that_is_sharded_as_it_loads(tmp_path, replicas):
    cases.llama().save_pretrained(tmp_path)
    check(run(train_sharded, 2 * replicas, tmp_path, replicas), LLAMA)


EXPERT = "transformer.h.0.mlp.c_fc.weight"


def gpt2_with_expert():
    model = cases.gpt2()
    model._ddp_params_and_buffers_to_ignore = [EXPERT]
    return model


def train_expert(rank):
    with gradcoord.connect(job="own") as job:
        args = arguments(max_steps=1)
        trainer, steps = build(
            Trainer, Task(gpt2_with_expert), args, distinct=["*.c_fc.weight"], job=job
        )
        trainer.train()
    with pytest.raises(gradcoord.Error, match="closed"):  # So that was the job it used.
        trainer.train()
    return steps[0]


def test_distinct_parameters_each_count_in_the_norm_of_a_given_job():
    steps = run(train_expert, 2)
    model = cases.gpt2().double()
    model.load_state_dict(steps[0]["weights"], strict=False)
    rows = cases.token_rows(2)[:8]
    tokens = sum(len(row["labels"]) - 1 for row in rows)
    expert, own = model.get_parameter(EXPERT), []
    for share in (rows[0:2] + rows[4:6], rows[2:4] + rows[6:8]):
        (shifted_loss(model, cases.collate(share), reduction="sum") / tokens).backward()
        own.append(expert.grad)
        expert.grad = None
    gradients = own + [p.grad for p in model.parameters() if p.grad is not None]
    norm = torch.cat([gradient.flatten() for gradient in gradients]).norm().item()
    for step, gradient in zip(steps, own, strict=True):
        assert step["norm"] == pytest.approx(norm, rel=1e-5)
        clipped = gradient * cases.MAX_NORM / (norm + 1e-6)
        assert (step["gradients"][EXPERT] - clipped).norm() < 1e-5 * clipped.norm()


def first_rows(count, world_size):
    return [row | {"labels": row["input_ids"]} for row in cases.token_rows(world_size)[:count]]


class Stream(torch.utils.data.IterableDataset):
    def __init__(self, rows):
        self.rows = rows

    def __iter__(self):
        # A dispatched batch is all ranks' together, so its rows need one length.
        padded = cases.collate(self.rows)
        return ({key: padded[key][i] for key in padded} for i in range(len(self.rows)))

    def __len__(self):
        return len(self.rows)


def train_on_stream(rank, task, dispatch):
    args = arguments(accelerator_config={"dispatch_batches": dispatch})
    trainer, steps = build(Trainer, task, args)
    trainer.train_dataset = Stream(trainer.train_dataset)
    trainer.data_collator = torch.utils.data.default_collate
    trainer.train()
    return steps


# Rank 1 is left with no row, and with one.
@pytest.mark.parametrize("count", [9, 15])
@pytest.mark.parametrize("source", ["list", "sharded stream", "dispatched stream", "fsdp"])
def test_rows_that_accelerate_repeats_count_once(source, count):
    task = Task(rows=functools.partial(first_rows, count))
    if "stream" in source:
        results = run(train_on_stream, 2, task, source == "dispatched stream")
    else:
        results = run(train, 2, task, Fsdp2 if source == "fsdp" else Trainer)
    check(results, task, indices=(0, 1))


def train_by_group(rank):
    options = {"norms": {"final": "*.ln_f.*"}, "max_norm": {"*.ln_f.*": 1e-3}}
    trainer, steps = build(Trainer, GPT2, arguments(max_steps=1), **options)
    trainer.train()
    return steps[0], trainer.state.log_history[0]


def test_norms_are_logged_and_limits_apply_by_group():
    model, size = cases.gpt2().double(), 2 * cases.BATCH * cases.MICROBATCHES
    for step, logs in run(train_by_group, 2):
        model.zero_grad()
        model.load_state_dict(step["weights"], strict=False)
        shifted_loss(model, cases.collate(cases.token_rows(2)[:size])).backward()
        norm = torch.cat([p.grad for p in model.transformer.ln_f.parameters()]).norm().item()
        assert logs["grad_norm/final"] == pytest.approx(norm, rel=1e-5)
        for name, gradient in step["gradients"].items():
            right = model.get_parameter(name).grad * (1e-3 / (norm + 1e-6) if "ln_f" in name else 1)
            assert (gradient - right).norm() < 1e-5 * right.norm() + 1e-9


class Spiking(Trainer):
    def compute_loss(self, model, inputs, **options):
        loss = super().compute_loss(model, inputs, **options)
        return loss * 1e4 if self.state.global_step == 9 else loss


def train_into_spike(rank, folder):
    torch.serialization.register_package(
        99, lambda _: None, lambda storage, place: storage if place == "cpu:0" else None
    )
    settings = {"save_strategy": "steps", "save_steps": 9, "optim": "adamw_torch", "max_steps": 11}
    task, skip = Task(rows=functools.partial(first_rows, 16)), gradcoord.SkipSpikes(window=8)
    for checkpoint in (None, str(folder / "checkpoint-9")):
        args = arguments(folder, learning_rate=1e-3, **settings)
        trainer, steps = build(Spiking, task, args, skip=skip)
        trainer.train(resume_from_checkpoint=checkpoint)
        assert not steps[-2]["gradients"] and steps[-1]["gradients"]
        torch.testing.assert_close(steps[-1]["weights"], steps[-2]["weights"], rtol=0, atol=0)


def test_a_spike_is_skipped_also_just_after_a_resume(tmp_path):
    run(train_into_spike, 2, tmp_path)
