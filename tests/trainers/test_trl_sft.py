"""TRL's SFTTrainer on two ranks, against the tokens' mean in one float64 process."""

import peft
import pytest
import torch
import trl
from torch.nn.functional import cross_entropy

from gradcoord.torch.huggingface import SFTTrainer

import huggingface_cases as cases
import trl_cases
from trl_cases import STEP, compare, in_float64, llama, table, texts

# The last step is short: rank 0 has two microbatches, the second of one row, and rank 1 has one.
PAIRS = texts(STEP + 5, "prompt", "completion")
PLAIN = [{"text": row["prompt"] + row["completion"]} for row in PAIRS]
CHATS = [
    {
        "messages": [
            {"role": "user", "content": row["prompt"]},
            {"role": "assistant", "content": row["completion"]},
        ]
    }
    for row in PAIRS
]
VIRTUAL = {"task_type": "CAUSAL_LM", "num_virtual_tokens": 3}


def divided_sum(outputs, labels, num_items_in_batch):
    logits, labels = outputs.logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten()
    return cross_entropy(logits, labels, reduction="sum") / num_items_in_batch


class Calling(SFTTrainer):
    def compute_loss(self, *args, **kwargs):
        return super().compute_loss(*args, **kwargs)


class Sharded(cases.AsFsdp2, SFTTrainer):
    pass


def offloading(**options):
    """TRL's own offloading needs a GPU. Torch's hides saved tensors in the same way."""
    trainer = SFTTrainer(**options)
    trainer.maybe_activation_offload_context = torch.autograd.graph.save_on_cpu()
    return trainer


SHORT = {"completions": {}}
WIDE = {
    "text": {"rows": PLAIN},
    "prompts too": {"settings": {"completion_only_loss": False}},
    "assistant only": {"rows": CHATS, "settings": {"assistant_only_loss": True}},
    "truncated to no completion": {"settings": {"max_length": 5}},
    "packing": {"rows": PLAIN * 2, "settings": {"packing": True, "max_length": 20}},
    "wrapped packing": {
        "rows": PLAIN,
        "settings": {"packing": True, "packing_strategy": "wrapped", "max_length": 9},
    },
    "padding-free": {"settings": {"padding_free": True, "max_length": None}},
    "dft": {"settings": {"loss_type": "dft"}},
    "chunked": {"settings": {"loss_type": "chunked_nll"}},
    "label smoothing": {"settings": {"label_smoothing_factor": 0.2, "loss_type": "nll"}},
    "checkpointing": {"settings": {"gradient_checkpointing": True}},
    "offloading": {"trainer_class": offloading},
    "fsdp": {"trainer_class": Sharded},
    "a stream": {"stream": True, "settings": {"max_steps": 2}},
    "compute_loss_func": {"compute_loss_func": divided_sum},
    "lora": {"peft_config": peft.LoraConfig(r=2, init_lora_weights=False, task_type="CAUSAL_LM")},
    "prompt tuning": {"rows": PLAIN, "peft_config": peft.PromptTuningConfig(**VIRTUAL)},
    "prompt tuning in a subclass": {
        "rows": PLAIN,
        "peft_config": peft.PromptTuningConfig(**VIRTUAL),
        "trainer_class": Calling,
    },
    "prefix tuning": {"rows": PLAIN, "peft_config": peft.PrefixTuningConfig(**VIRTUAL)},
    "experts": {"model": trl_cases.mixtral},
}


def build(trainer_class=SFTTrainer, model=llama, rows=PAIRS, settings=None, **options):
    return trl_cases.build(trainer_class, trl.SFTConfig, model(), rows, settings or {}, **options)


def token_losses(model, row, args):
    """Of each document in the row, on its own."""
    tokens, labels = (
        torch.tensor(row.get(key, row["input_ids"])) for key in ("input_ids", "labels")
    )
    lengths = row.get("seq_lengths", [len(tokens)])
    for ids, targets in zip(tokens.split(lengths), labels.split(lengths), strict=True):
        logits = model(input_ids=ids[None], attention_mask=torch.ones_like(ids)[None]).logits[0]
        if len(logits) == len(ids):  # No virtual token predicts the first.
            targets = targets[1:]
        logits = logits[-len(targets) - 1 : -1]
        options = {"reduction": "none", "label_smoothing": args.label_smoothing_factor}
        losses = cross_entropy(logits, targets, **options)[targets != -100]
        yield losses * (-losses).exp().detach() if args.loss_type == "dft" else losses


def whole_loss(trainer, model, rows):
    losses = [torch.cat(list(token_losses(model, row, trainer.args))) for row in rows]
    total = sum(each.sum() for each in losses)
    for start in range(0, len(rows), cases.BATCH) if trainer.aux_loss_enabled else ():
        batch = trainer.data_collator(rows[start:][: cases.BATCH])
        router = model(batch["input_ids"], batch["attention_mask"], output_router_logits=True)
        total += 0.5 * router.aux_loss * sum(map(len, losses[start:][: cases.BATCH]))
    return total / sum(map(len, losses))


def train(rank, name):
    options = (SHORT | WIDE)[name]
    trainer, steps = build(**options)
    model = options.get("model", llama)()
    if "peft_config" in options:
        model = peft.get_peft_model(model, options["peft_config"])
    model, rows = in_float64(model), list(trainer.train_dataset)
    trainer.train()
    assert len(steps) == -(-len(rows) // STEP)
    for index, step in enumerate(steps):
        own = rows[index * STEP :][:STEP]
        compare(step, model, lambda own=own: whole_loss(trainer, model, own))


@table(SHORT, WIDE)
@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_each_step_is_that_of_one_process(name):
    cases.run(train, 2, name)
