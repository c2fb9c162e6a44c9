"""torchtitan's real Trainer and models on the CPU. Importing this changes torchtitan to allow it.

It needs a GPU only for its memory figures, its attention kernels and its kind of sum.
"""

import dataclasses
import types
from unittest.mock import patch

import torch
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor.debug import _clear_sharding_prop_cache
from torch.nn.functional import scaled_dot_product_attention
from torchtitan.tools import utils

if not torch.cuda.is_available():
    utils.device_type = "cpu"
    utils.device_module = types.SimpleNamespace(
        current_device=lambda: 0,
        device_count=lambda: 1,
        empty_cache=lambda: None,
        get_device_name=lambda device: "CPU",
        get_device_properties=lambda device: types.SimpleNamespace(total_memory=2**40),
        memory_stats=lambda device: {},
        reset_peak_memory_stats=lambda: None,
        set_device=lambda device: None,
        synchronize=lambda: None,
    )

from torchtitan.components.data.loader import BaseDataLoader
from torchtitan.components.data.types import TokenizedTrainingMicrobatch
from torchtitan.components.loss import CrossEntropyLoss
from torchtitan.components.optim import AdamW, LRSchedulersContainer, OptimizersContainer
from torchtitan.config import Configurable, PrecisionConfig, TrainingConfig, validation
from torchtitan.config.configs import DebugConfig
from torchtitan.config.parallelism import ParallelismConfig
from torchtitan.distributed.spmd_types import set_spmd_meshes
from torchtitan.models import llama3, qwen3
from torchtitan.models.common.attention import Attention, InnerAttention
from torchtitan.models.common.moe import MoE
from torchtitan.observability.metrics import MetricsProcessor
from torchtitan.trainer import Trainer

# It imports kernels that only a later attn-gym has. No case has context parallelism.
validation.validate_context_parallel = lambda model, parallelism: None

LENGTH, WORDS = 16, 2048
# With the usual `eps`, the update would hardly show a wrong clip.
ADAM = {"lr": 1.0, "betas": (0.9, 0.95), "eps": 1.0, "weight_decay": 0.0}


class PlainAttention(InnerAttention):
    @dataclasses.dataclass(kw_only=True, slots=True)
    class Config(InnerAttention.Config):
        pass

    def __init__(self, config):
        super().__init__()

    def forward(self, *qkv, scale=None, enable_gqa=False, **_):
        heads = (each.transpose(0, 1) for each in qkv)
        found = scaled_dot_product_attention(
            *heads, is_causal=True, scale=scale, enable_gqa=enable_gqa
        )
        return found.transpose(0, 1)


def microbatch(number, length=LENGTH, words=WORDS):
    """One document, whose number of labels varies."""
    tokens, labels = torch.randint(
        words, (2, length), generator=torch.Generator().manual_seed(number)
    )
    labels[length - number * 5 % length :] = -100
    return TokenizedTrainingMicrobatch(
        input=tokens,
        labels=labels,
        positions=torch.arange(length),
        padding_mask=torch.zeros(length, dtype=torch.bool),
        loss_token_counts=(labels != -100).sum(),
        routing_token_counts=torch.tensor([length]),
    )


class Loader(BaseDataLoader):
    @dataclasses.dataclass(kw_only=True, slots=True)
    class Config(BaseDataLoader.Config):
        pass

    def __init__(self, config, *, dp_world_size, dp_rank, num_tokens_per_microbatch, **_):
        self.numbers, self.length = range(dp_rank, 2**30, dp_world_size), num_tokens_per_microbatch

    def __iter__(self):
        return (microbatch(number, self.length) for number in self.numbers)

    def state_dict(self):
        return {}

    def load_state_dict(self, state):
        pass


class NoTokenizer(Configurable):
    @dataclasses.dataclass(kw_only=True, slots=True)
    class Config(Configurable.Config):
        pass

    def __init__(self, config, **_):
        pass


def model_config(parallelism, flavor="debugmodel", layers=2, length=LENGTH):
    family = llama3 if flavor == "debugmodel" else qwen3
    build, few = qwen3.flavors._build_qwen3_moe_layers, {"num_experts": 4, "top_k": 2}
    with patch.object(qwen3.flavors, build.__name__, lambda **sizes: build(**sizes | few)):
        model = family.build_model_config(
            flavor, parallelism=parallelism, seq_len=length, attn_backend="flex"
        )
    model.layers, model.local_compile.regions = model.layers[:layers], []
    for _, attention, _, _ in model.traverse(Attention.Config):
        sharding = attention.inner_attention.sharding_config
        attention.inner_attention = PlainAttention.Config(sharding_config=sharding)
    for _, experts, _, _ in model.traverse(MoE.Config):
        experts.router.aux_loss = None  # It depends on how the batch is split.
    return model


def trainer_config(folder, degrees, microbatches=4, **model):
    """Each step has so many `microbatches` over all ranks."""
    parallelism = ParallelismConfig(**degrees)
    model = model_config(parallelism, **model)
    config = Trainer.Config(
        model=model,
        parallelism=parallelism,
        loss=CrossEntropyLoss.Config(global_vocab_size=model.vocab_size),
        precision=PrecisionConfig(param_dtype="float32"),
        training=TrainingConfig(
            num_tokens_per_microbatch_per_dp_rank=model.max_context_length,
            num_tokens_per_train_step=microbatches * model.max_context_length,
            steps=1000,
            disable_accelerator_graphs=True,
        ),
        dataloader=Loader.Config(),
        tokenizer=NoTokenizer.Config(),
        metrics=MetricsProcessor.Config(log_freq=1),
        debug=DebugConfig(seed=0, enable_structured_logging=False),
        activation_remat=None,
        dump_folder=str(folder),
    )
    config.optim.optimizer = OptimizersContainer.Config(
        optimizers=[AdamW.Config(pattern=".*", **ADAM)]
    )
    config.optim.lr_scheduler = LRSchedulersContainer.Config(warmup_steps=0, decay_ratio=0.0)
    return config


def forget_meshes():
    """A model that is not parallel would still send its tokens to other ranks' experts."""
    set_spmd_meshes(dense_mesh=None, sparse_mesh=None, dense_sp_enabled=False)


def start(config):
    """The trainer, and what its `train_step` reads."""
    _clear_sharding_prop_cache()  # It would give this trainer an earlier one's equal mesh.
    trainer = config.build()
    for module in (each for part in trainer.engine.model_parts for each in part.modules()):
        if isinstance(module, FSDPModule):  # Gloo has no sum with a factor, even of 1.
            module.set_force_sum_reduction_for_comms(True)
    return trainer, trainer.microbatch_generator(trainer.dataloader)
