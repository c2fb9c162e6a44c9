"""What the Trainer refuses, and how one rank's failure reaches the others."""

import importlib
import sys

import accelerate
import pytest
import torch
import transformers
from torch.nn.functional import cross_entropy
from transformers.distributed import DistributedConfig

import gradcoord
from gradcoord import ArgumentError
from gradcoord.torch.huggingface import Trainer, TrainerMixin

import huggingface_cases as cases
from huggingface_cases import Task, arguments, build, run


@pytest.mark.parametrize("package", ["transformers", "accelerate.utils"])
def test_a_missing_package_says_what_to_install(monkeypatch, package):
    monkeypatch.setitem(sys.modules, package, None)
    monkeypatch.delitem(sys.modules, "gradcoord.torch.huggingface")
    monkeypatch.delitem(sys.modules, "gradcoord.torch._trainers.repeats")
    with pytest.raises(ImportError, match=f"pip install .*transformers accelerate.*{package}"):
        importlib.import_module("gradcoord.torch.huggingface")


@pytest.mark.parametrize("hook", ["_clip_grad_norm", "_get_grad_norm", "_run_epoch"])
def test_a_version_without_a_hook_fails_at_construction(monkeypatch, hook):
    monkeypatch.delattr(transformers.Trainer, hook)
    with pytest.raises(ArgumentError, match=f"{transformers.__version__} has no Trainer.{hook}"):
        build(Trainer, Task())


def test_a_version_that_does_not_call_a_hook_fails_at_construction(monkeypatch):
    monkeypatch.setattr(transformers.Trainer, "_run_epoch", lambda self: self.training_step())
    with pytest.raises(ArgumentError, match="_run_epoch that does not use _clip_grad_norm"):
        build(Trainer, Task())


def test_the_mixin_must_come_before_a_trainer():
    with pytest.raises(TypeError, match="must come before the Trainer in Late's bases"):
        type("Late", (transformers.Trainer, TrainerMixin), {})
    with pytest.raises(TypeError, match="needs a Trainer"):
        TrainerMixin()


@pytest.mark.parametrize(
    ("engine", "name"), [("DEEPSPEED", "DeepSpeed"), ("MEGATRON_LM", "Megatron"), ("FSDP", "FSDP1")]
)
def test_another_engine_is_refused(monkeypatch, engine, name):
    class Engine(transformers.Trainer):
        def __init__(self, **options):
            super().__init__(**options)
            kind = accelerate.DistributedType[engine]
            monkeypatch.setattr(accelerate.Accelerator, "distributed_type", kind)

    with pytest.raises(ArgumentError, match=f"does not support {name}"):
        build(type("Both", (TrainerMixin, Engine), {}), Task())


def test_data_parallel_is_refused():
    args = arguments()
    args._n_gpu = 2
    with pytest.raises(ArgumentError, match=r"DataParallel .*torchrun"):
        build(Trainer, Task(), args)


@pytest.mark.parametrize("optimizer", ["lomo", "galore_adamw_layerwise"])
def test_an_optimizer_that_updates_during_backward_is_refused(optimizer):
    with pytest.raises(ArgumentError, match=f'optim="{optimizer}"'):
        build(Trainer, Task(), arguments(optim=optimizer))


def load_unsupported(rank, folder):
    args = arguments()
    model = cases.Llama.from_pretrained(folder, distributed_config=DistributedConfig(fsdp_size=2))
    model.adapter = torch.nn.Linear(2, 2)
    problem = r'"adapter\.weight", which was added after'
    with pytest.raises(ArgumentError, match=problem if cases.TRAINS_SHARDED_MODELS else "in DDP"):
        build(Trainer, Task(), args, model)
    model = cases.Llama.from_pretrained(folder, distributed_config=DistributedConfig(tp_size=2))
    with pytest.raises(ArgumentError, match=r"tensor parallelism \(tp_size=2\)"):
        build(Trainer, Task(), args, model)


def test_layouts_whose_gradients_the_trainer_scales_itself_are_refused(tmp_path):
    config = cases.llama().config
    config.vocab_size = 24  # Tensor parallelism needs an even split.
    cases.Llama(config).save_pretrained(tmp_path)
    run(load_unsupported, 2, tmp_path)


def unshifted(outputs, labels, num_items_in_batch):
    total = cross_entropy(outputs.logits.flatten(0, 1), labels.flatten(), reduction="sum")
    return total / num_items_in_batch


def undivided(outputs, labels, num_items_in_batch):
    logits = outputs.logits[:, :-1].flatten(0, 1)
    return cross_entropy(logits, labels[:, 1:].flatten(), reduction="sum")


def test_a_loss_over_other_labels_than_were_counted_is_refused():
    trainer, steps = build(Trainer, Task(), compute_loss_func=unshifted)
    labels = sum(len(row["labels"]) for row in cases.token_rows(1)[:2])
    with pytest.raises(ArgumentError, match=f"{labels - 2} items.*covers {labels}.*loss_weight"):
        trainer.train()
    assert steps == []


def test_a_loss_that_is_not_divided_is_refused():
    trainer, _ = build(Trainer, Task(), compute_loss_func=undivided)
    with pytest.raises(ArgumentError, match="the loss is a sum"):
        trainer.train()


def test_a_count_of_a_whole_window_is_refused():
    class Counting(Trainer):
        def get_batch_samples(self, *args):
            batches, count = super().get_batch_samples(*args)
            return batches, count + self.extra

    trainer, _ = build(Counting, Task(cases.llama))
    trainer.extra = 0
    trainer.train()
    trainer.extra = 1
    with pytest.raises(ArgumentError, match=r"its own count.*loss_weight"):
        trainer.train()


COMPILING = {"torch_compile": True, "torch_compile_backend": "aot_eager"}


def test_a_compiled_model_is_trusted_only_if_its_loss_is_known():
    task = Task(cases.bert, cases.aligned_loss, cases.class_rows)

    class Calling(Trainer):
        def compute_loss(self, *args, **kwargs):
            return super().compute_loss(*args, **kwargs)

    trainer, steps = build(Calling, task, arguments(max_steps=1, **COMPILING))
    trainer.train()
    cases.check([steps], task, indices=(0,))
    trainer, _ = build(Trainer, Task(cases.bart), arguments(**COMPILING))
    with pytest.raises(ArgumentError, match=r"BartForCausalLM .*compiled.*loss_weight"):
        trainer.train()


@pytest.mark.parametrize("calls", [0, 2])
def test_a_training_step_needs_one_backward(calls):
    class Odd(Trainer):
        def training_step(self, model, inputs, num_items_in_batch=None):
            for _ in range(calls):
                super().training_step(model, inputs, num_items_in_batch)

    trainer, _ = build(Odd, Task())
    with pytest.raises(ArgumentError, match="exactly once"):
        trainer.train()
    assert all(parameter.grad is None for parameter in trainer.model.parameters())


def test_a_replaced_training_step_is_noticed():
    trainer, steps = build(Trainer, Task())
    trainer.training_step = transformers.Trainer.training_step.__get__(trainer)
    with pytest.raises(ArgumentError, match="did not pass through gradcoord"):
        trainer.train()
    assert steps == []


def test_running_out_of_memory_alone_still_finds_a_batch_size():
    class Small(Trainer):
        def compute_loss(self, model, inputs, **options):
            # At the last microbatch, so that half a window is left behind.
            if self._train_batch_size > cases.BATCH and self.accelerator.sync_gradients:
                raise RuntimeError("CUDA out of memory.")
            return super().compute_loss(model, inputs, **options)

    args = arguments(per_device_train_batch_size=cases.BATCH + 1, auto_find_batch_size=True)
    trainer, steps = build(Small, Task(), args)
    trainer.train()
    cases.check([steps], Task())


def train_with_small_job(rank):
    with gradcoord.connect(rank=0, world_size=1) as job:
        trainer, _ = build(Trainer, Task(), job=job)
        with pytest.raises(ArgumentError, match="the job has 1 ranks, but the Trainer runs on 2"):
            trainer.train()


def test_a_job_of_another_size_is_refused():
    run(train_with_small_job, 2)


class BadLoss(Trainer):
    def compute_loss(self, model, inputs, **options):
        loss = super().compute_loss(model, inputs, **options)
        if self.args.process_index == 1 and self.state.global_step == 1:
            raise ValueError("a bad row")
        return loss


def fail_on_one_rank(rank, place):
    def collate(rows):
        if rank == 1 and trainer.state.global_step == 1:
            raise ValueError("a bad row")
        return cases.collate(rows)

    trainer, steps = build(BadLoss if place == "loss" else Trainer, Task())
    if place == "data":
        trainer.data_collator = collate
    with pytest.raises(ArgumentError, match="ValueError: a bad row") as caught:
        trainer.train()
    return caught.value.ranks, len(steps)


@pytest.mark.parametrize("place", ["loss", "data"])
def test_an_exception_on_one_rank_stops_all_and_names_it(place):
    assert run(fail_on_one_rank, 2, place) == [([1], 1)] * 2


def train_unsummed(rank):
    trainer, steps = build(Trainer, Task())
    trainer.model._ddp_params_and_buffers_to_ignore = ["transformer.ln_f.weight"]
    with pytest.raises(gradcoord.Error, match=r"transformer\.ln_f\.weight.*distinct"):
        trainer.train()
    assert steps == []


def test_a_parameter_that_ddp_leaves_out_and_is_not_distinct_is_named():
    run(train_unsummed, 2)


def test_a_training_step_that_edits_a_gradient_must_say_so():
    class Masking(Trainer):
        def training_step(self, *args):
            loss = super().training_step(*args)
            # A lone process skips the backward of a microbatch with no labels.
            if (gradient := self.model.transformer.wte.weight.grad) is not None:
                gradient[0] = 0
            return loss

    with pytest.raises(gradcoord.BalanceError, match=r"transformer\.wte\.weight"):
        build(Masking, Task())[0].train()
    trainer, steps = build(Masking, Task(), edited=["*.wte.*"])
    trainer.train()
    assert steps


def test_a_step_that_is_not_finite_is_skipped_with_a_warning(caplog):
    class Overflowing(Trainer):
        def compute_loss(self, model, inputs, **options):
            loss = super().compute_loss(model, inputs, **options)
            return loss * torch.inf if self.state.global_step == 0 else loss

    trainer, steps = build(Overflowing, Task(), arguments(optim="adamw_torch", learning_rate=0.01))
    trainer.train()
    assert "step 1 is skipped: the gradient of" in caplog.text
    assert steps[0]["loss"] == 0  # What the Trainer's `logging_nan_inf_filter` makes of it.
    assert trainer.args.logging_nan_inf_filter
    torch.testing.assert_close(steps[1]["weights"], steps[0]["weights"], rtol=0, atol=0)
    cases.check([steps[1:]], Task(), indices=(1, 2))
