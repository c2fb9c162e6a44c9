"""TRL's DPOTrainer on two ranks, against the stock one on the whole batch in a float64 process."""

import datasets
import peft
import pytest
import transformers
import trl

from gradcoord import ArgumentError
from gradcoord.torch.huggingface import DPOTrainer, TrainerMixin

import huggingface_cases as cases
import trl_cases
from trl_cases import STEP, compare, in_float64, llama, table, texts

# The last step is short: rank 0 has two microbatches, the second of one pair, and rank 1 has one.
ROWS = texts(STEP + 5, "prompt", "chosen", "rejected")
PAIR_LOSSES = [
    *("sigmoid", "hinge", "ipo", "exo_pair", "nca_pair", "robust", "bco_pair", "sppo_hard"),
    *("apo_zero", "apo_down", "discopop", "sigmoid_norm", "udpo"),
]
BOTH = {"loss_type": ["sigmoid", "sft"], "loss_weights": [0.8, 0.3]}


class Halved(trl.DPOTrainer):
    def compute_loss(self, *args, **kwargs):
        return super().compute_loss(*args, **kwargs) / 2


class MixedHalved(TrainerMixin, Halved):
    pass


class Sharded(cases.AsFsdp2, DPOTrainer):
    pass


SHORT = {"pairs and tokens": {"settings": BOTH}}
WIDE = {name: {"settings": {"loss_type": [name], "label_smoothing": 0.1}} for name in PAIR_LOSSES}
WIDE |= {
    "sft alone": {"settings": {"loss_type": ["sft"]}},
    "two means of pairs": {"settings": {"loss_type": ["ipo", "hinge"], "loss_weights": [0.1, 2]}},
    "sft first": {"settings": {"loss_type": ["sft", "bco_pair", "sigmoid"]}},
    "truncated": {"settings": BOTH | {"max_length": 6}},
    "weighted pairs": {"settings": {"use_weighting": True, "beta": 50.0}},
    "length desensitised": {"settings": BOTH | {"ld_alpha": 0.5}},
    "another divergence": {"settings": {"f_divergence_type": "js_divergence"}},
    "precomputed": {"settings": BOTH | {"precompute_ref_log_probs": True}},
    "a stream": {"settings": BOTH | {"max_steps": 2}, "stream": True},
    "fsdp": {"settings": BOTH, "classes": (Sharded, trl.DPOTrainer)},
    "a subclass": {"settings": BOTH, "classes": (MixedHalved, Halved)},
    "lora": {"settings": BOTH, "peft_config": peft.LoraConfig(r=2, task_type="CAUSAL_LM")},
}


def build(is_reference, settings, classes=(DPOTrainer, trl.DPOTrainer), model=llama, **options):
    widen = in_float64 if is_reference else lambda model: model
    if "peft_config" not in options:
        options["ref_model"] = widen(model(5))
    if is_reference:
        settings = settings | {"precompute_ref_log_probs": False}
    model = widen(model())
    return trl_cases.build(classes[is_reference], trl.DPOConfig, model, ROWS, settings, **options)


def train(rank, name, folder):
    # Rank 0 writes precomputed numbers where every rank reads them.
    datasets.arrow_dataset.get_temporary_cache_files_directory = lambda: str(folder)
    trainer, steps = build(False, **(SHORT | WIDE)[name])
    trainer.train()
    return steps


@table(SHORT, WIDE)
def test_each_step_is_that_of_one_process(name, tmp_path):
    results = cases.run(train, 2, name, tmp_path)
    stock, _ = build(True, **(SHORT | WIDE)[name])
    model, rows = stock.model.double(), list(stock.train_dataset)
    for steps in results:
        assert len(steps) == -(-len(rows) // STEP)
        for index, step in enumerate(steps):
            batch = stock.data_collator(rows[index * STEP :][:STEP])
            compare(step, model, lambda batch=batch: stock.compute_loss(model, batch))


def train_experts(rank):
    trainer, steps = build(False, {"max_steps": 1}, model=trl_cases.mixtral)
    trainer.train()
    return steps[0]


@pytest.mark.wide
def test_a_routers_loss_gets_its_microbatchs_weight():
    stock, _ = build(True, {}, model=trl_cases.mixtral)
    assert stock.aux_loss_enabled
    rows = list(stock.train_dataset)
    batches = [stock.data_collator(rows[i:][: cases.BATCH]) for i in range(0, STEP, cases.BATCH)]

    def loss():
        return sum(stock.compute_loss(stock.model, batch) for batch in batches) / len(batches)

    compare(cases.run(train_experts, 2)[0], stock.model, loss)


@pytest.mark.parametrize(
    "settings",
    [{"loss_type": ["aot"]}, {"loss_type": ["aot_unpaired"]}, BOTH | {"use_weighting": True}],
)
def test_a_loss_that_depends_on_the_division_of_the_batch_is_refused(settings):
    class Accepting(DPOTrainer):
        def loss_weight(self, inputs):
            return len(inputs["input_ids"])

    with pytest.raises(ArgumentError, match="override the trainer's loss_weight"):
        build(False, settings)
    trainer, steps = build(False, settings | {"max_steps": 1}, (Accepting,))
    trainer.train()
    assert trainer.step_result.weight == 2 * cases.BATCH * cases.MICROBATCHES
    assert len(steps) == 1


class Reward(TrainerMixin, trl.RewardTrainer):
    pass


def build_reward(trainer_class):
    model = llama(kind=transformers.LlamaForSequenceClassification, num_labels=1)
    settings = {"center_rewards_coefficient": 0.1}
    return trl_cases.build(trainer_class, trl.RewardConfig, model, ROWS, settings)


def train_reward(rank):
    trainer, steps = build_reward(Reward)
    trainer.train()
    return steps


@pytest.mark.wide
def test_the_mixin_on_the_reward_trainer():
    stock, _ = build_reward(trl.RewardTrainer)
    model, rows = stock.model.double(), list(stock.train_dataset)
    for steps in cases.run(train_reward, 2):
        assert len(steps) == 2
        for index, step in enumerate(steps):
            batch = stock.data_collator(rows[index * STEP :][:STEP])
            compare(step, model, lambda batch=batch: stock.compute_loss(model, batch))


@pytest.mark.wide
def test_a_trainer_whose_loss_is_not_known_is_refused():
    kind = type("Kto", (TrainerMixin, trl.KTOTrainer), {})
    with pytest.raises(ArgumentError, match=r"KTOTrainer.*loss_weight"):
        trl_cases.build(kind, trl.KTOConfig, llama(), ROWS, {}, ref_model=llama(5))
