"""What the Hugging Face integration needs of transformers, and the set-ups that it refuses."""

import inspect

import transformers
from accelerate import DistributedType  # type: ignore[import-untyped]
from torch import nn
from transformers.utils.import_utils import is_sagemaker_mp_enabled

from gradcoord import ArgumentError
from gradcoord.torch._internals.tensors import is_dtensor

_TESTED_VERSIONS = "5.17 and 5.27"
# What each of the Trainer's methods must mention. An override that nothing calls would do nothing.
_HOOKS = {
    "_run_epoch": ("get_batch_samples", "training_step", "_clip_grad_norm", "_get_grad_norm"),
    "_inner_training_loop": ("_run_epoch", "_tr_loss", "_globalstep_last_logged"),
    "_save_checkpoint": (),
    "training_step": ("accelerator", "backward", "current_gradient_accumulation_steps"),
    "compute_loss": ("average_tokens_across_devices",),
    "_get_num_items_in_batch": ("average_tokens_across_devices",),
    "_clip_grad_norm": (),
    "_get_grad_norm": (),
}
_OTHER_ENGINES = {
    DistributedType.DEEPSPEED: "DeepSpeed",
    DistributedType.MEGATRON_LM: "Megatron-LM",
    DistributedType.XLA: "XLA",
}
_OTHER_LAYOUTS = {
    "tp_size": "tensor parallelism",
    "cp_size": "context parallelism",
    "sp_size": "sequence parallelism",
    "pp_size": "pipeline parallelism",
    "ep_size": "expert parallelism",
}


def check_hooks(trainer_class: type) -> None:
    if not issubclass(trainer_class, transformers.Trainer):
        raise TypeError("TrainerMixin needs a Trainer: class Mine(TrainerMixin, SomeTrainer)")
    for name, mentions in _HOOKS.items():
        method = getattr(transformers.Trainer, name, None)
        if method is None:
            problem = f"has no Trainer.{name}"
        elif missing := set(mentions) - set(inspect.unwrap(method).__code__.co_names):
            problem = f"has a Trainer.{name} that does not use {min(missing)}"
        else:
            continue
        raise ArgumentError(
            f"transformers {transformers.__version__} {problem}, which gradcoord relies on. "
            f"It is tested with transformers {_TESTED_VERSIONS}"
        )


def check_setup(trainer: transformers.Trainer, model: nn.Module | None) -> None:
    if (feature := _unsupported(trainer, model)) is not None:
        raise ArgumentError(
            f"gradcoord's Trainer does not support {feature}. It runs alone, under DDP or under "
            "FSDP2; for other layouts, use gradcoord.torch.Stepper"
        )


def _unsupported(trainer: transformers.Trainer, model: nn.Module | None) -> str | None:
    accelerator, args = trainer.accelerator, trainer.args
    if accelerator.distributed_type in _OTHER_ENGINES:
        return _OTHER_ENGINES[accelerator.distributed_type]
    if accelerator.distributed_type == DistributedType.FSDP and not accelerator.is_fsdp2:
        return "FSDP1"
    if is_sagemaker_mp_enabled():
        return "SageMaker's model parallelism"
    if args.n_gpu > 1 or isinstance(model, nn.DataParallel):
        return "DataParallel (start one process for each GPU, with torchrun)"
    optimizer = getattr(args.optim, "value", args.optim)
    if "lomo" in optimizer or "layerwise" in optimizer:
        return f'optim="{optimizer}", which updates during backward'

    loaded = getattr(getattr(model, "config", None), "distributed_config", None)
    for config in (accelerator.parallelism_config, loaded):
        for size, layout in _OTHER_LAYOUTS.items():
            if (getattr(config, size, None) or 1) > 1:
                return f"{layout} ({size}={getattr(config, size)})"
    is_sharded = any(map(is_dtensor, model.parameters())) if model is not None and loaded else False
    if model is not None and is_sharded and args.world_size > 1:
        if not hasattr(trainer, "is_distributed_loading_by_transformers"):
            return (
                "a model that is sharded as it loads, which transformers "
                f"{transformers.__version__} would also wrap in DDP (5.27 does not)"
            )
        # The Trainer averages these with hooks of its own, which would leave them too small.
        for name, parameter in model.named_parameters():
            if parameter.requires_grad and not is_dtensor(parameter):
                return f'training "{name}", which was added after the model was sharded'
    return None
