"""PEFT's models under the plain Trainer on two ranks, against one float64 process."""

import functools

import peft
from torch.nn.functional import cross_entropy

from gradcoord.torch.huggingface import Trainer

import huggingface_cases as cases
from huggingface_cases import Task
from trl_cases import MAX_NORM, llama, table

CAUSAL = {"task_type": "CAUSAL_LM"}
VIRTUAL = {"num_virtual_tokens": 3}
LORA = {"r": 2, "init_lora_weights": False}


def adapted(model, kind, **settings):
    return peft.get_peft_model(model(), kind(**settings))


def causal_loss(model, batch):
    logits, labels = cases.logits_of(model, batch), batch["labels"]
    if logits.shape[1] == labels.shape[1]:  # No virtual token predicts the first label.
        labels = labels[:, 1:]
    return cross_entropy(logits[:, -labels.shape[1] - 1 : -1].transpose(1, 2), labels)


def task(kind, model=llama, loss=causal_loss, rows=cases.token_rows, **settings):
    return Task(functools.partial(adapted, model, kind, **settings), loss, rows)


def models_own(model, batch):
    return model(**batch).loss


SHORT = {"prompt tuning": task(peft.PromptTuningConfig, **CAUSAL, **VIRTUAL)}
WIDE = {
    "lora": task(peft.LoraConfig, **CAUSAL, **LORA),
    "lora and a saved head": task(peft.LoraConfig, modules_to_save=["lm_head"], **CAUSAL, **LORA),
    "dora": task(peft.LoraConfig, use_dora=True, **CAUSAL, **LORA),
    "adalora, which adds a penalty": task(
        peft.AdaLoraConfig, loss=models_own, init_r=2, target_r=1, total_step=3, **CAUSAL
    ),
    "prefix tuning": task(peft.PrefixTuningConfig, **CAUSAL, **VIRTUAL),
    "p-tuning": task(peft.PromptEncoderConfig, encoder_hidden_size=4, **CAUSAL, **VIRTUAL),
    "prompt tuning of gpt2": task(peft.PromptTuningConfig, cases.gpt2, **CAUSAL, **VIRTUAL),
    "lora of t5": task(
        peft.LoraConfig, cases.t5, cases.aligned_loss, task_type="SEQ_2_SEQ_LM", **LORA
    ),
    "prompt tuning of a classifier": task(
        peft.PromptTuningConfig,
        cases.bert,
        cases.aligned_loss,
        cases.class_rows,
        task_type="SEQ_CLS",
        **VIRTUAL,
    ),
}


def train(rank, name):
    args = cases.arguments(max_grad_norm=MAX_NORM)
    trainer, steps = cases.build(Trainer, (SHORT | WIDE)[name], args)
    trainer.train()
    return steps


@table(SHORT, WIDE)
def test_each_step_is_that_of_one_process(name):
    cases.check(cases.run(train, 2, name), (SHORT | WIDE)[name], max_norm=MAX_NORM)
