"""TRL's trainers as in its examples: LoRA, checkpointing, evaluation, one row at a time."""

import peft
import pytest
import torch
import trl

from gradcoord.torch import huggingface

import huggingface_cases as cases
import trl_cases
from trl_cases import STEP, llama, texts

RECIPES = {
    "SFT": (texts(STEP + 3, "prompt", "completion"), {}),
    "DPO": (texts(STEP + 3, "prompt", "chosen", "rejected"), {}),
    "DPO with SFT": (
        texts(STEP + 3, "prompt", "chosen", "rejected"),
        {"loss_type": ["sigmoid_norm", "ipo", "sft"]},
    ),
}


def train(name, rows, **changes):
    kind, (data, settings) = name.split()[0], RECIPES[name]
    settings = settings | changes | {"gradient_checkpointing": True}
    settings |= {"per_device_train_batch_size": rows, "gradient_accumulation_steps": 4 // rows}
    trainer, steps = trl_cases.build(
        getattr(huggingface, f"{kind}Trainer"),
        getattr(trl, f"{kind}Config"),
        llama(),
        data,
        settings | {"eval_strategy": "steps", "eval_steps": 1},
        peft_config=peft.LoraConfig(r=2, task_type="CAUSAL_LM"),
        eval_dataset=trl_cases.datasets.Dataset.from_list(data[:5]),
    )
    trainer.train()
    return [torch.cat([g.flatten() for g in s["gradients"].values()]) * s["norm"] for s in steps]


def compare(rank, name):
    whole, single, narrow = train(name, 4), train(name, 1), train(name, 1, bf16=True)
    assert len(whole) == 2
    for expected, actual, rounded in zip(whole, single, narrow, strict=True):
        assert (actual - expected).norm() < 1e-4 * expected.norm()
        assert (rounded - expected).norm() < 0.1 * expected.norm()


@pytest.mark.wide
@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("name", RECIPES)
def test_the_step_does_not_depend_on_the_size_of_a_microbatch(name):
    cases.run(compare, 2, name)
