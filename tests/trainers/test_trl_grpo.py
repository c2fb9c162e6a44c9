"""TRL's GRPOTrainer on two ranks, against the stock loss of all their completions in float64."""

import functools

import peft
import pytest
import torch
import trl
from torch.nn.functional import pad

from gradcoord import ArgumentError
from gradcoord.torch.huggingface import GRPOTrainer, TrainerMixin

import huggingface_cases as cases
import trl_cases
from trl_cases import compare, in_float64, llama, table

WORDS = 6  # So few that completions end at all lengths.
LONGEST = 7
STEPS = 3
ROWS = [{"prompt": f"w{2 + i % 4} w{2 + i // 4 % 4}"} for i in range(32)]
LOSSES = ("grpo", "bnpo", "dr_grpo", "dapo", "cispo", "sapo", "luspo", "vespo")


class Watched(trl.GRPOTrainer):
    def compute_loss(self, model, inputs, **options):
        state = {"entropy_coef": float(self.entropy_coef), "entropy": self._last_world_entropy}
        self.seen.append((self.state.global_step, dict(inputs), state))
        return super().compute_loss(model, inputs, **options)


class Mixed(TrainerMixin, Watched):
    pass


class Accepting(Mixed):
    def loss_weight(self, inputs):
        return 1


class Sharded(cases.AsFsdp2, Mixed):
    pass


def reward(completion_ids, **_):
    return [sum(ids) / 10 for ids in completion_ids]


SHORT = {"one generation for two steps": {"steps_per_generation": 4, "beta": 0.1}}
WIDE = {name: {"loss_type": name} for name in LOSSES}
WIDE |= {f"{name} with entropy": {"loss_type": name, "entropy_coef": 0.3} for name in LOSSES[:4]}
WIDE |= {
    f"{name} with masked truncations": {
        "loss_type": name,
        "mask_truncated_completions": True,
        "max_completion_length": 4,
        "entropy_coef": 0.3,
    }
    for name in LOSSES[:4]
}
WIDE |= {
    "two generations in a step": {"steps_per_generation": 1},
    "generations across steps": {"steps_per_generation": 3},
    "two iterations": {"num_iterations": 2, "learning_rate": 100.0},
    "sequence ratios": {"num_iterations": 2, "importance_sampling_level": "sequence"},
    "adaptive entropy": {
        "loss_type": "grpo",
        "entropy_coef": 0.3,
        "use_adaptive_entropy": True,
        "entropy_target": 5.0,
    },
    "an entropy quantile": {"top_entropy_quantile": 0.5, "gradient_accumulation_steps": 1},
    "an override": {"steps_per_generation": 4, "trainer_class": Accepting},
    "lora": {"beta": 0.1, "peft_config": peft.LoraConfig(r=2, task_type="CAUSAL_LM")},
    "fsdp": {"trainer_class": Sharded},
    "a stream": {"stream": True},
}


def build(trainer_class, widen=False, model=llama, peft_config=None, stream=False, **settings):
    model = model(vocab_size=WORDS)
    usual = {"max_steps": STEPS, "num_generations": 2, "max_completion_length": LONGEST}
    beta = settings.pop("beta", 0.0)  # Or TRL would load the reference model by its name.
    trainer, steps = trl_cases.build(
        trainer_class,
        trl.GRPOConfig,
        in_float64(model) if widen else model,
        ROWS,
        usual | settings,
        stream=stream,
        processing_class=trl_cases.tokenizer(WORDS),
        reward_funcs=reward,
        peft_config=peft_config,
    )
    trainer.seen, trainer.beta = [], beta
    if beta and peft_config is None:
        trainer.ref_model = llama(5, vocab_size=WORDS)
        trl.trainer.utils.add_fused_lm_head(trainer.ref_model)
    return trainer, steps


def train(rank, settings):
    trainer, steps = build(**{"trainer_class": Mixed} | settings)
    trainer.train()
    return steps, trainer.seen


def joined(batches):
    def widened(key, tensor):
        is_completion = tensor.dim() == 2 and not key.startswith("prompt")
        return pad(tensor, (0, LONGEST - tensor.shape[1])) if is_completion else tensor

    keys = [key for key, value in batches[0].items() if value.dim() > 0]
    whole = {key: torch.cat([widened(key, batch[key]) for batch in batches]) for key in keys}
    return whole | {"num_items_in_batch": whole["completion_mask"].sum()}


@table(SHORT, WIDE)
def test_each_step_is_that_of_one_process(name):
    settings = (SHORT | WIDE)[name]
    results = cases.run(train, 2, settings)
    stock, _ = build(**settings | {"trainer_class": trl.GRPOTrainer, "widen": True})
    stock.current_gradient_accumulation_steps = stock.args.steps_per_generation = 1
    # It rounds the quantile to float32, and so must round what it compares with that.
    mask_of = stock.get_high_entropy_mask
    stock.get_high_entropy_mask = lambda entropies, *rest: mask_of(entropies.float(), *rest)
    model, counts = stock.model.double(), set()
    for index in range(STEPS):
        seen = [each[1:] for _, own in results for each in own if each[0] == index]
        assert len(seen) == 2 * stock.args.gradient_accumulation_steps
        counts |= {int(batch["completion_mask"].sum()) for batch, _ in seen}
        whole, state = joined([batch for batch, _ in seen]), seen[0][1]
        for steps, _ in results:
            stock.entropy_coef, stock._last_world_entropy = state.values()
            compare(steps[index], model, functools.partial(stock.compute_loss, model, whole))
    assert len(counts) > 2


@pytest.mark.wide
def test_a_routers_loss_gets_its_microbatchs_weight():
    settings = {"model": trl_cases.mixtral, "max_steps": 1}
    results = cases.run(train, 2, settings)
    stock, _ = build(trl.GRPOTrainer, widen=True, **settings)
    stock.current_gradient_accumulation_steps = stock.args.steps_per_generation = 1
    assert stock.aux_loss_enabled
    batches = [joined([batch]) for _, seen in results for _, batch, _ in seen]

    def loss():
        sums = [stock.compute_loss(stock.model, b) * b["num_items_in_batch"] for b in batches]
        return sum(sums) / sum(batch["num_items_in_batch"] for batch in batches)

    compare(results[0][0][0], stock.model, loss)


@pytest.mark.wide
@pytest.mark.parametrize("steps_per_generation", [1, 3])
def test_the_completions_are_the_stock_trainers(steps_per_generation):
    settings = {"learning_rate": 0.0, "steps_per_generation": steps_per_generation}
    ours, theirs = (
        cases.run(train, 2, settings | {"trainer_class": each}) for each in (Mixed, Watched)
    )
    for (_, own), (_, stock) in zip(ours, theirs, strict=True):
        for (_, batch, _), (_, other, _) in zip(own, stock, strict=True):
            del batch["num_items_in_batch"], other["num_items_in_batch"]
            torch.testing.assert_close(batch, other)


def test_an_entropy_quantile_with_accumulation_is_refused():
    with pytest.raises(ArgumentError, match=r"top_entropy_quantile.*loss_weight"):
        build(GRPOTrainer, top_entropy_quantile=0.5)


class Rloo(TrainerMixin, trl.RLOOTrainer):
    def compute_loss(self, model, inputs, **options):
        self.seen.append(dict(inputs))
        return super().compute_loss(model, inputs, **options)


def build_rloo(trainer_class):
    settings = {"max_steps": 1, "num_generations": 2, "max_completion_length": LONGEST, "beta": 0.0}
    model, words = llama(vocab_size=WORDS), trl_cases.tokenizer(WORDS)
    return trl_cases.build(
        trainer_class,
        trl.RLOOConfig,
        model,
        ROWS,
        settings,
        processing_class=words,
        reward_funcs=reward,
    )


def train_rloo(rank):
    trainer, steps = build_rloo(Rloo)
    trainer.seen = []
    trainer.train()
    return steps, trainer.seen


@pytest.mark.wide
def test_the_mixin_on_the_rloo_trainer():
    results = cases.run(train_rloo, 2)
    stock, _ = build_rloo(trl.RLOOTrainer)
    model, whole = stock.model.double(), joined([batch for _, seen in results for batch in seen])
    for (step,), _ in results:
        compare(step, model, functools.partial(stock.compute_loss, model, whole))
