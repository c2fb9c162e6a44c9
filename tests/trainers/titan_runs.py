"""Usage: torchrun titan_runs.py FOLDER CASE... A rank's results go to FOLDER/RANK.json."""

import functools
import json
import logging
import sys
import warnings
from pathlib import Path
from unittest.mock import patch

import torch
import torch.distributed as dist
from torch.nn.functional import cross_entropy

from gradcoord import SkipSpikes

import titan_cases as cases
from adapter_cases import failure

# isort: split
from torchtitan.components.checkpointer import CheckpointManager  # After `cases` has prepared it.

STEPS, MICROBATCHES = 3, 4
SPIKE = 4  # The step that has one, in a longer run.
PIPELINE = {
    "pipeline_parallel_degree": 2,
    "num_pp_microbatches": 2,
    "pipeline_parallel_schedule": "1F1B",
}


def grouped_product(rows, weights, offs):
    pieces = rows.tensor_split(offs.tolist())
    products = [piece @ weight for piece, weight in zip(pieces, weights, strict=False)]
    return torch.cat([*products, rows.new_zeros(len(pieces[-1]), weights.shape[-1])])


def build(degrees, change=None, **model):
    from gradcoord.torch.torchtitan import GradientClipper

    config = cases.trainer_config(sys.argv[1], degrees, MICROBATCHES, **model)
    config.optim.gradient_clipper = GradientClipper.Config()
    if change is not None:
        change(config)
    return cases.start(config)


def parameters_of(trainer):
    """Those of all stages."""
    named = (each for part in trainer.engine.model_parts for each in part.named_parameters())
    stages = [None] * dist.get_world_size()
    dist.all_gather_object(stages, {name: p.detach().full_tensor().double() for name, p in named})
    return {name: value for stage in stages for name, value in stage.items()}


def clip_whole(model, step):
    return torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0), True


def reference(start, clip, steps, **model):
    cases.forget_meshes()
    model = cases.model_config(cases.ParallelismConfig(), **model).build()
    model.init_weights()
    for parameter in model.parameters():
        parameter.data = parameter.data.double()
    assert not model.load_state_dict(start, strict=False).unexpected_keys
    optimizer, norms = torch.optim.AdamW(model.parameters(), **cases.ADAM), []
    for step in range(steps):
        batches = [cases.microbatch(step * MICROBATCHES + n) for n in range(MICROBATCHES)]
        logits = torch.cat([model(each.input, each.positions) for each in batches])
        cross_entropy(logits, torch.cat([each.labels for each in batches])).backward()
        norm, updates = clip(model, step)
        norms.append(norm.item())
        if updates:
            optimizer.step()
        optimizer.zero_grad()
    return norms, dict(model.named_parameters())


def compare(degrees, change=None, watch=None, clip=clip_whole, steps=STEPS, **model):
    trainer, batches = build(degrees, change, **model)
    start, norms = parameters_of(trainer), []
    optim_step = trainer.engine.optim_step

    def noting():
        if watch is not None:
            watch(trainer)
        norms.append(norm := optim_step())
        assert type(norm) is torch.Tensor and norm.shape == () and norm.dtype == torch.float32
        return norm

    trainer.engine.optim_step = noting
    for _ in range(steps):
        trainer.train_step(batches)
    found = parameters_of(trainer)
    expected_norms, expected = reference(start, clip, steps, **model)
    assert found.keys() == expected.keys()
    error, change = (
        torch.nn.utils.get_total_norm([each[name] - expected[name] for name in expected]).item()
        for each in (found, start)
    )
    return {
        "norms": [each.item() for each in norms],
        "expected norms": expected_norms,
        "error of the updates": error / change,
    }


def as_a_graph_would(kept, trainer):
    """A replay writes to the same tensors in each step, and autograd does not hear of it."""
    for parameter in trainer.engine.optim.parameters:
        gradient = kept.setdefault(parameter, parameter.grad)
        gradient.to_local().data.copy_(parameter.grad.to_local())
        parameter.grad = gradient


def use_optim(config, **options):
    from gradcoord.torch.torchtitan import GradientClipper, Optim

    config.optim = Optim.Config(
        optimizer=config.optim.optimizer,
        lr_scheduler=config.optim.lr_scheduler,
        gradient_clipper=GradientClipper.Config(options=options),
    )


def spike_on_rank_1(trainer):
    if trainer.engine.num_completed_steps == SPIKE and dist.get_rank() == 1:
        trainer.engine.model_parts[0].lm_head.weight.grad.to_local().mul_(1000)


def clip_but_for_the_spike(limits, model, step):
    head = model.lm_head.weight
    head.grad.mul_(1000 if step == SPIKE else 1)
    norm = torch.nn.utils.get_total_norm([p.grad for p in model.parameters()])
    torch.nn.utils.clip_grad_norm_(head, limits[0])
    torch.nn.utils.clip_grad_norm_([p for p in model.parameters() if p is not head], limits[1])
    return norm, step != SPIKE


def looking_inside():
    options = {
        "max_norm": {"lm_head.*": 0.5, "*": 0.25},
        "skip": SkipSpikes(window=2 * SPIKE, sigmas=50),
    }
    clip = functools.partial(clip_but_for_the_spike, (0.5, 0.25))
    return compare(
        PIPELINE, functools.partial(use_optim, **options), spike_on_rank_1, clip, SPIKE + 2
    )


def resuming(with_history):
    """Whether a spike in the first step after a checkpoint is skipped."""

    def start(saves_spikes):
        def change(config):
            if saves_spikes:
                use_optim(config, skip=SkipSpikes(window=2 * SPIKE, sigmas=50))
            config.checkpointer = CheckpointManager.Config(folder=f"{with_history}", interval=SPIKE)

        return build({}, change)

    trainer, batches = start(with_history)
    for _ in range(SPIKE):
        trainer.train_step(batches)
    assert trainer.engine.save_checkpoint()
    trainer, batches = start(True)
    assert trainer.engine.load_checkpoint()
    assert trainer.engine.optim.lr_schedulers.schedulers[0].last_epoch == SPIKE
    optim_step = trainer.engine.optim_step
    trainer.engine.optim_step = lambda: spike_on_rank_1(trainer) or optim_step()
    trainer.train_step(batches)
    stock, _ = start(False)
    assert stock.engine.load_checkpoint() and stock.engine.num_completed_steps == SPIKE
    return trainer.engine.optim.gradient_clipper.pending.result().skipped


def spoiled(degrees, factor):
    trainer, batches = build(degrees)
    trainer.train_step(batches)
    before, optim_step = parameters_of(trainer), trainer.engine.optim_step

    def spoiling():
        if dist.get_rank() == 1:
            trainer.engine.optim.parameters[0].grad.to_local().mul_(factor)
        return optim_step()

    trainer.engine.optim_step = spoiling
    text = failure(trainer.train_step, batches)
    after = parameters_of(trainer)
    return {"failure": text, "has updated": any(not after[n].equal(before[n]) for n in before)}


def refusals():
    from gradcoord.torch import torchtitan

    trainer, batches = build({})
    with patch.object(torchtitan, "is_capturing", lambda: True):
        captured = failure(trainer.train_step, batches)
    trainer, batches = build(
        {}, lambda c: c.optim.gradient_clipper.options.update(norms="parameters")
    )
    return {
        "enable_accelerator_graph": captured,
        "Import Optim": failure(trainer.train_step, batches),
        "`distinct`": failure(torchtitan.GradientClipper.Config(options={"distinct": []}).build),
    }


CASES = {
    "fsdp2": lambda: compare({}),
    "hsdp": lambda: compare({"data_parallel_replicate_degree": 2}),
    "tensor": lambda: compare({"tensor_parallel_degree": 2}),
    "pipeline": lambda: compare(PIPELINE),
    "sharded pipeline": lambda: compare(PIPELINE),
    "experts": lambda: compare({"expert_parallel_degree": 2}, flavor="debugmodel_moe", layers=1),
    "reused gradients": lambda: compare({}, watch=functools.partial(as_a_graph_would, {})),
    "nan": lambda: spoiled(PIPELINE, torch.nan),
    "copies that differ": lambda: spoiled({"data_parallel_replicate_degree": 2}, 2),
    "a spike and limits by group": looking_inside,
    "fused": lambda: compare({}, functools.partial(use_optim, fused=True)),
    "refusals": refusals,
    "resumed": lambda: [resuming(True), resuming(False)],
}

if __name__ == "__main__":
    warnings.simplefilter("ignore")
    logging.getLogger("torchtitan").setLevel(logging.ERROR)
    dist.init_process_group("gloo")
    # The experts would compute in bfloat16, whatever the model's type.
    torch.Tensor.bfloat16, torch._grouped_mm = lambda tensor: tensor, grouped_product
    results = {name: CASES[name]() for name in sys.argv[2:]}
    Path(sys.argv[1], f"{dist.get_rank()}.json").write_text(json.dumps(results))
    dist.barrier()
