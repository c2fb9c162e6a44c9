"""Times stock and adapted training steps in turns, and prints their ratios.

    python tests/trainers/time_huggingface.py cuda
    torchrun --nproc-per-node 2 tests/trainers/time_huggingface.py cpu --size small

The models are random, so it needs no network. TRL's trainers are timed if TRL is installed.
"""

import argparse
import copy
import functools
import importlib.util
import os
import re
import tempfile

os.environ.update(HF_HUB_OFFLINE="1", HF_HUB_DISABLE_TELEMETRY="1")

import torch
import transformers

from gradcoord.torch import huggingface

import turns

# Layers, width, vocabulary, and a microbatch's rows and tokens.
SIZES = {
    "tiny": (1, 64, 256, 2, 16),
    "thin": (16, 64, 64, 1, 2),  # As many tensors as "large", and next to no arithmetic.
    "small": (4, 256, 8192, 4, 128),  # 8 million parameters.
    "large": (16, 1024, 32000, 8, 1024),  # 330 million.
}


def make_model(layers, width, vocabulary):
    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        num_hidden_layers=layers,
        hidden_size=width,
        intermediate_size=4 * width,
        num_attention_heads=width // 64,
        vocab_size=vocabulary,
        pad_token_id=0,
        eos_token_id=1,
    )
    return transformers.LlamaForCausalLM(config)


def make_tokenizer(vocabulary):
    import tokenizers

    words = {"<pad>": 0, "<eos>": 1} | {f"w{i}": i for i in range(2, vocabulary)}
    inner = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, unk_token="w2"))
    inner.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=inner, pad_token="<pad>", eos_token="<eos>"
    )


def plain_recipes(model, ids, settings):
    """Each is a name, a library, a trainer's name there, and what makes its arguments."""

    def plain(wrap):
        return lambda: {
            "model": wrap(copy.deepcopy(model)),
            "args": transformers.TrainingArguments(**settings),
            "train_dataset": [{"input_ids": row, "labels": row} for row in ids],
        }

    yield "Trainer", transformers, "Trainer", plain(lambda each: each)
    if importlib.util.find_spec("peft"):
        import peft

        lora = peft.LoraConfig(r=16, target_modules="all-linear", task_type="CAUSAL_LM")
        adapt = plain(lambda each: peft.get_peft_model(each, copy.deepcopy(lora)))
        yield "Trainer, LoRA", transformers, "Trainer", adapt


def trl_recipes(model, ids, settings):
    import datasets
    import pyarrow
    import trl

    datasets.disable_progress_bars()
    tokenizer, tokens = make_tokenizer(model.config.vocab_size), ids.shape[1]

    def text(start, end):
        return ["".join(f" w{i}" for i in row) for row in ids[:, start:end].tolist()]

    def recipe(config, columns, changes, more=dict):
        def make():
            own = {"gradient_checkpointing": False} | settings | changes
            return more() | {
                "model": copy.deepcopy(model),
                "args": config(**own),
                "train_dataset": datasets.Dataset(pyarrow.table(columns), fingerprint="timing"),
                "processing_class": tokenizer,
            }

        return make

    def reference():
        return {"ref_model": copy.deepcopy(model)}

    def reward():
        return {"reward_funcs": lambda completion_ids, **_: [float(c[0]) for c in completion_ids]}

    sft = recipe(trl.SFTConfig, {"text": text(0, tokens - 1)}, {})
    yield "SFTTrainer", trl, "SFTTrainer", sft
    cut = tokens // 4
    pairs = {"prompt": text(0, cut), "chosen": text(cut, 2 * cut), "rejected": text(-cut, None)}
    for losses in (["sigmoid"], ["sigmoid", "sft"]):
        dpo = recipe(trl.DPOConfig, pairs, {"loss_type": losses}, reference)
        yield f"DPOTrainer, {' + '.join(losses)}", trl, "DPOTrainer", dpo
    # Short completions, or generating them would hide whatever the adapter costs.
    sampling = {"num_generations": 2, "max_completion_length": 8}
    grpo = recipe(trl.GRPOConfig, {"prompt": text(0, tokens - 8)}, sampling, reward)
    yield "GRPOTrainer", trl, "GRPOTrainer", grpo


def step_of(classes, make, adapted):
    def train(pause):
        class Pausing(transformers.TrainerCallback):
            def on_step_end(self, args, state, control, **_):
                control.should_training_stop = not pause()

        trainer = classes[adapted](callbacks=[Pausing()], **make())
        trainer.remove_callback(transformers.PrinterCallback)
        trainer.train()

    return turns.Paused(train)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("device", choices=("cpu", "cuda"))
    parser.add_argument(
        "--size", choices=SIZES, help="by default, large on a GPU and small on CPUs"
    )
    parser.add_argument("--rows", type=int, help="in a microbatch, in place of the size's")
    parser.add_argument("--microbatches", type=int, default=2)
    parser.add_argument("--only", default="", help="a regular expression for the trainers' names")
    options = turns.parse(parser)
    on_cpu = not options.on_gpu
    *shape, rows, tokens = SIZES[options.size or ("small" if on_cpu else "large")]
    rows = options.rows or rows
    steps, ranks = turns.steps_needed(options), int(os.environ.get("WORLD_SIZE", "1"))
    transformers.logging.set_verbosity_error()
    with torch.device("cpu" if on_cpu else f"cuda:{os.environ.get('LOCAL_RANK', '0')}"):
        model = make_model(*shape)
    ids = torch.randint(2, shape[2], (steps * options.microbatches * rows * ranks, tokens))

    with tempfile.TemporaryDirectory() as folder:
        settings = {
            "output_dir": folder,
            "use_cpu": on_cpu,
            "bf16": not on_cpu,
            "max_steps": steps,
            "per_device_train_batch_size": rows,
            "gradient_accumulation_steps": options.microbatches,
            "save_strategy": "no",
            "logging_strategy": "no",
            "report_to": [],
            "disable_tqdm": True,
        }
        recipes = list(plain_recipes(model, ids, settings))
        if importlib.util.find_spec("trl"):
            recipes += trl_recipes(model, ids, settings)
        for name, library, trainer, make in recipes:
            if re.search(options.only, name):
                classes = [getattr(each, trainer) for each in (library, huggingface)]
                turns.compare(name, functools.partial(step_of, classes, make), options)


if __name__ == "__main__":
    main()
