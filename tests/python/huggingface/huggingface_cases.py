"""Tiny models and uneven data for the Trainer, and one float64 process to compare it with."""

import os
import tempfile
import threading
from collections.abc import Callable
from dataclasses import dataclass

import accelerate
import pytest
import torch
import torch.distributed as dist
import tqdm
import transformers
from torch.distributed.tensor import DTensor
from torch.nn.functional import cross_entropy

from gradcoord.torch.huggingface import Trainer

import ranks

FAMILIES = ("gpt2", "llama", "mixtral", "bart", "t5", "bert")
ranks.preload("pytest", "gradcoord.torch.huggingface")
ranks.preload(*(f"transformers.models.{name}.modeling_{name}" for name in FAMILIES))

# Its default lock is a semaphore, which a rank that is killed would leave behind.
tqdm.tqdm.set_lock(threading.RLock())

VOCABULARY = 23
BATCH = 2
MICROBATCHES = 2
MAX_NORM = 0.05  # Low enough that every step clips.
TOLERANCE = 1e-5
CLASS_WEIGHTS = torch.linspace(0.25, 3.0, VOCABULARY)
IDS = {"vocab_size": VOCABULARY, "bos_token_id": 0, "eos_token_id": 1, "pad_token_id": 0}
SIZES = {"hidden_size": 8, "intermediate_size": 16, "num_hidden_layers": 1}

GPT2 = transformers.GPT2LMHeadModel
Llama = transformers.LlamaForCausalLM
Mixtral = transformers.MixtralForCausalLM
Bart = transformers.BartForCausalLM
T5 = transformers.T5ForConditionalGeneration
Bert = transformers.BertForSequenceClassification


def gpt2():
    dropout = {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0}
    model = GPT2(GPT2.config_class(n_embd=8, n_layer=1, n_head=2, n_positions=16, **dropout, **IDS))
    model.transformer.wpe.requires_grad_(False)  # Its head is also tied to its embedding.
    return model


def llama():
    return Llama(Llama.config_class(num_attention_heads=2, **SIZES, **IDS))


def mixtral():
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2, "num_local_experts": 4}
    routing = {"output_router_logits": True, "router_aux_loss_coef": 0.5}
    config = Mixtral.config_class(
        experts_implementation="eager", **heads, **routing, **SIZES, **IDS
    )
    return Mixtral(config)


def bart():
    sizes = {"d_model": 8, "decoder_layers": 1, "decoder_attention_heads": 2, "decoder_ffn_dim": 16}
    return Bart(Bart.config_class(dropout=0.0, max_position_embeddings=16, **sizes, **IDS))


def t5():
    sizes = {"d_model": 8, "d_kv": 4, "d_ff": 16, "num_layers": 1, "num_heads": 2}
    return T5(T5.config_class(dropout_rate=0.0, decoder_start_token_id=0, **sizes, **IDS))


def bert(num_labels=VOCABULARY):
    dropout = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
    return Bert(
        Bert.config_class(num_attention_heads=2, num_labels=num_labels, **dropout, **SIZES, **IDS)
    )


def bert_regression():
    return bert(num_labels=1)


def token_rows(world_size):
    """Two whole windows and a short one. In the second, the last rank has no labels at all."""
    generator = torch.Generator().manual_seed(1)
    rows = []
    for index in range((2 * MICROBATCHES + 1) * world_size * BATCH):
        microbatch, rank = divmod(index // BATCH, world_size)
        length = int(torch.randint(2, 13, (), generator=generator))
        tokens = torch.randint(2, VOCABULARY, (length,), generator=generator)
        empty = rank == world_size - 1 and microbatch in ((2, 3) if world_size > 1 else (2,))
        rows.append({"input_ids": tokens, "labels": tokens * 0 - 100 if empty else tokens.flip(0)})
    return rows


def class_rows(world_size):
    return [row | {"labels": row["labels"][0]} for row in token_rows(world_size)]


def number_rows(world_size):
    return [row | {"labels": row["input_ids"][0] / 7} for row in token_rows(world_size)]


def collate(rows):
    def pad(tensors, value):
        if tensors[0].dim() == 0:
            return torch.stack(tensors)
        return torch.nn.utils.rnn.pad_sequence(tensors, batch_first=True, padding_value=value)

    batch = {key: pad([row[key] for row in rows], -100 * (key == "labels")) for key in rows[0]}
    return batch | {"attention_mask": pad([torch.ones_like(row["input_ids"]) for row in rows], 0)}


def logits_of(model, batch):
    inputs = {key: batch[key] for key in ("input_ids", "attention_mask")}
    if model.config.is_encoder_decoder:
        inputs["decoder_input_ids"] = model.prepare_decoder_input_ids_from_labels(batch["labels"])
    return model(**inputs).logits


def aligned_loss(model, batch, **options):
    logits = logits_of(model, batch)
    return cross_entropy(logits.flatten(0, -2), batch["labels"].flatten(), **options)


def shifted_loss(model, batch, **options):
    logits = logits_of(model, batch)[:, :-1]
    return cross_entropy(logits.flatten(0, 1), batch["labels"][:, 1:].flatten(), **options)


def squared_loss(model, batch):
    return (logits_of(model, batch).squeeze(1) - batch["labels"]).square().mean()


@dataclass(frozen=True)
class Task:
    model: Callable = gpt2
    loss: Callable = shifted_loss  # The reference's: the mean over a whole step's rows.
    rows: Callable = token_rows


def whole(tensor):
    return (tensor.full_tensor() if isinstance(tensor, DTensor) else tensor).detach().clone()


class Recorder(transformers.TrainerCallback):
    """Keeps each step's log, and the weights and gradients that its optimizer saw."""

    def __init__(self):
        self.steps = []

    def on_pre_optimizer_step(self, args, state, control, model, **_):
        named = dict(model.named_parameters())
        weights = {name: whole(p) for name, p in named.items()}
        gradients = {name: whole(p.grad) for name, p in named.items() if p.grad is not None}
        self.steps.append({"index": state.global_step, "weights": weights, "gradients": gradients})

    def on_log(self, args, state, control, logs, **_):
        if "loss" in logs:
            self.steps[-1].update(loss=logs["loss"], norm=logs["grad_norm"])


class AsFsdp2:
    """Accelerate chooses FSDP only on an accelerator, but runs it anywhere."""

    def create_accelerator_and_postprocess(self):
        super().create_accelerator_and_postprocess()
        self.is_fsdp_enabled = True
        self.accelerator.state.distributed_type = accelerate.DistributedType.FSDP
        self.accelerator.state.fsdp_plugin = accelerate.FullyShardedDataParallelPlugin(
            fsdp_version=2, auto_wrap_policy="transformer_based_wrap"
        )


class Fsdp2(AsFsdp2, Trainer):
    pass


TRAINS_SHARDED_MODELS = hasattr(
    transformers.PreTrainedModel, "is_distributed_loading_by_transformers"
)


def arguments(folder=None, kind=transformers.TrainingArguments, **changes):
    if dist.is_initialized():  # Accelerate takes these from the launcher.
        rank, size = str(dist.get_rank()), str(dist.get_world_size())
        os.environ.update(RANK=rank, LOCAL_RANK=rank, WORLD_SIZE=size, LOCAL_WORLD_SIZE=size)
        os.environ.update(OMP_NUM_THREADS="1")
    settings = {
        "output_dir": str(folder or tempfile.gettempdir()),  # With no folder, nothing is saved.
        "save_strategy": "no",
        "use_cpu": True,
        "report_to": [],
        "disable_tqdm": True,
        "logging_steps": 1,
        "num_train_epochs": 1,
        "train_sampling_strategy": "sequential",
        "remove_unused_columns": False,
        "per_device_train_batch_size": BATCH,
        "gradient_accumulation_steps": MICROBATCHES,
        "optim": "sgd",
        "learning_rate": 1.0,
        "lr_scheduler_type": "constant",
        "max_grad_norm": MAX_NORM,
    }
    return kind(**settings | changes)


def build(trainer_class, task, args=None, model=None, **options):
    """Returns a trainer, and the list that its steps are recorded in."""
    args = args or arguments()
    torch.manual_seed(0)
    recorder = Recorder()
    trainer = trainer_class(
        model=task.model() if model is None else model,
        args=args,
        data_collator=collate,
        train_dataset=task.rows(args.world_size),
        callbacks=[recorder],
        **options,
    )
    trainer.remove_callback(transformers.PrinterCallback)
    return trainer, recorder.steps


def load_weights(model, step):
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            parameter.copy_(step["weights"][name])


def flat_gradients(model, step):
    """The model's and the recorded step's, which must be of the same parameters."""
    gradients = {name: p.grad for name, p in model.named_parameters() if p.grad is not None}
    assert step["gradients"].keys() == gradients.keys()
    expected = torch.cat([gradient.flatten() for gradient in gradients.values()])
    actual = torch.cat([step["gradients"][name].flatten() for name in gradients])
    return expected, actual


def errors(step, task, world_size, max_norm=MAX_NORM):
    """Returns a step's relative errors against one float64 process with the same weights."""
    size = world_size * BATCH * MICROBATCHES
    rows = task.rows(world_size)[step["index"] * size :][:size]
    model = task.model().double()
    load_weights(model, step)
    loss = task.loss(model, collate(rows))
    loss.backward()
    expected, actual = flat_gradients(model, step)
    norm = expected.norm().item()
    if max_norm:
        assert norm > max_norm
        expected *= max_norm / (norm + 1e-6)
    return {
        "loss": abs(step["loss"] / loss.item() - 1),
        "norm": abs(step["norm"] / norm - 1),
        "gradients": ((actual - expected).norm() / expected.norm()).item(),
    }


def check(results, task, indices=(0, 1, 2), max_norm=MAX_NORM, tolerance=TOLERANCE):
    """Checks the recorded steps of every rank."""
    for steps in results:
        assert [step["index"] for step in steps] == list(indices)
        for step in steps:
            found = errors(step, task, len(results), max_norm)
            assert found == pytest.approx(dict.fromkeys(found, 0), abs=tolerance), step["index"]


def run(function, world_size, *arguments):
    """A world of one has no process group, like a script run with no launcher."""
    return ranks.run_ranks(function, world_size, *arguments, process_group=world_size > 1)
