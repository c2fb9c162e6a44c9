"""Tiny models and uneven text for TRL's trainers, and one float64 process to compare them with."""

import copy
import itertools
from unittest import mock

import datasets
import pytest
import tokenizers
import torch
import transformers
import trl.trainer.utils

import huggingface_cases as cases
import ranks

ranks.preload("peft", *(f"trl.trainer.{name}_trainer" for name in ("sft", "dpo", "grpo")))

datasets.disable_progress_bars()
# Nothing here is cached, and some releases of dill cannot hash pyarrow's tables.
_hashes = itertools.count()
datasets.fingerprint.Hasher.hash = classmethod(lambda cls, value: f"{next(_hashes):016x}")

MAX_NORM = 1e-4  # Low enough that every step clips.
STEP = 2 * cases.BATCH * cases.MICROBATCHES  # Rows, on two ranks.
TEMPLATE = (
    "{% for m in messages %}{% if m.role == 'assistant' %}{% generation %} {{ m.content }} <eos>"
    "{% endgeneration %}{% else %} {{ m.content }}{% endif %}{% endfor %}"
)


def tokenizer(size=cases.VOCABULARY):
    vocabulary = {"<pad>": 0, "<eos>": 1} | {f"w{i}": i for i in range(2, size)}
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, unk_token="w2"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=words, pad_token="<pad>", eos_token="<eos>", chat_template=TEMPLATE
    )


def llama(seed=0, kind=cases.Llama, **changes):
    torch.manual_seed(seed)
    settings = cases.SIZES | cases.IDS | {"num_attention_heads": 2, "initializer_range": 0.2}
    return kind(kind.config_class(**settings | changes))


def mixtral(seed=0, **changes):
    experts = {"num_key_value_heads": 2, "num_local_experts": 4, "experts_implementation": "eager"}
    return llama(seed, cases.Mixtral, router_aux_loss_coef=0.5, **experts, **changes)


def texts(count, *columns):
    generator = torch.Generator().manual_seed(2)

    def text():
        length = int(torch.randint(1, 9, (), generator=generator))
        words = torch.randint(2, cases.VOCABULARY, (length,), generator=generator)
        return "".join(f" w{word}" for word in words.tolist())

    return [{column: text() for column in columns} for _ in range(count)]


def build(trainer_class, config_class, model, rows, settings, *, stream=False, **options):
    """Returns a trainer, and the list that its steps are recorded in."""
    usual = {"bf16": False, "gradient_checkpointing": False, "max_grad_norm": MAX_NORM}
    args = cases.arguments(kind=config_class, **usual | settings)
    data, recorder = datasets.Dataset.from_list(rows), cases.Recorder()
    trainer = trainer_class(
        model=model,
        args=args,
        train_dataset=data.to_iterable_dataset() if stream else data,
        callbacks=[recorder],
        **{"processing_class": tokenizer()} | options,
    )
    trainer.remove_callback(transformers.PrinterCallback)
    return trainer, recorder.steps


def in_float64(model):
    return copy.deepcopy(model).double()


def plain_head(hidden, weight, bias, labels, temperature, *_):
    """What TRL's fused head gives for each token, which it computes in float32."""
    logits = torch.nn.functional.linear(hidden, weight, bias) / temperature
    logs = logits.log_softmax(1)
    chosen, entropy = logs.gather(1, labels[:, None])[:, 0], -(logs.exp() * logs).sum(1)
    return chosen, entropy, (2 * logs).logsumexp(1), logits.mean(1), logs.argmax(1) == labels, None


def compare(step, model, loss_of):
    """Checks a recorded step against `loss_of()`, on the float64 `model` with the same weights."""
    model.zero_grad()
    model.train()
    cases.load_weights(model, step)
    with mock.patch.object(trl.trainer.utils._ChunkedLogProbFunction, "apply", plain_head):
        loss = loss_of()
    assert loss.dtype is torch.float64
    loss.backward()
    expected, actual = cases.flat_gradients(model, step)
    norm = expected.norm().item()
    assert norm > MAX_NORM
    expected *= MAX_NORM / (norm + 1e-6)
    # A policy's loss can be 0, as a sum of terms near 1.
    assert step["loss"] == pytest.approx(loss.item(), rel=cases.TOLERANCE, abs=2e-7)
    assert step["norm"] == pytest.approx(norm, rel=cases.TOLERANCE)
    assert (actual - expected).norm() < cases.TOLERANCE * expected.norm()


def table(short, wide):
    """Parametrizes a test by the names of its cases."""
    names = [*short, *(pytest.param(name, marks=pytest.mark.wide) for name in wide)]
    return pytest.mark.parametrize("name", names)
