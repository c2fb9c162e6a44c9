"""Usage: torchrun queued_runs.py FOLDER. Each adapter's norm, and the right one, go to norms.json.

torch's own operations do not wait for the emulated stream. So only the last step is queued, and its
optimizer's kernel is left out.
"""

import contextlib
import json
import sys
from pathlib import Path
from unittest.mock import patch

from test_queued_torch import on_busy_gpu  # First, for the emulated extension.

# isort: split
import lightning.pytorch as pl
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader

from gradcoord.torch.lightning import StepperCallback

import adapter_cases as cases
import test_accelerate
import test_lightning
import titan_runs

STEPS = 6  # The first ones wait for their checks.
DATA = cases.rows(6 * STEPS)
EXPECTED = cases.reference(DATA, cases.in_steps(len(DATA), 6)).norms[-1]


@contextlib.contextmanager
def queued(is_last):
    kernel = (lambda *_, **__: None) if is_last else torch._fused_sgd_
    with patch.object(torch, "_fused_sgd_", kernel), on_busy_gpu(may_wait=not is_last):
        yield


def with_accelerate():
    script = test_accelerate.Script(
        DATA, gradient_accumulation_steps=1, optimizing={"fused": True}, fused=True
    )
    accelerator, scheduler = script.accelerator, test_accelerate.scheduled(script).scheduler
    scheduler.scheduler.lr_lambdas = [lambda _: 1]
    for number, batch in enumerate(script.loader, 1):
        script.optimizer.zero_grad()
        with accelerator.accumulate(script.model):
            accelerator.backward(cases.mean_loss(script.model, batch), cases.labels_in(batch))
            with queued(number == STEPS):
                accelerator.clip_grad_norm_(script.model.parameters(), cases.LIMIT)
                if number == STEPS:
                    script.optimizer.step()
                    scheduler.step()
            if number < STEPS:
                script.optimizer.step()
    return accelerator.result.norm, EXPECTED


def with_lightning():
    exact, held = StepperCallback(cases.labels_in, fused=True), contextlib.ExitStack()

    class Module(test_lightning.Module):
        def on_after_backward(self):
            held.enter_context(queued(self.global_step == STEPS - 1))

        def on_train_batch_end(self, *_):  # After the callbacks'.
            held.close()

        def configure_optimizers(self):
            optimizer = super().configure_optimizers()
            optimizer.register_step_pre_hook(self.let_run)
            return optimizer

        def let_run(self, *_):
            if self.global_step < STEPS - 1:
                held.close()

    quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar"), False)
    trainer = pl.Trainer(
        accelerator="cpu", max_epochs=1, gradient_clip_val=cases.LIMIT, callbacks=[exact], **quiet
    )
    trainer.fit(Module(fused=True), DataLoader(DATA, 6))
    return exact.result.norm, EXPECTED


def with_torchtitan():
    trainer, batches = titan_runs.build({})
    clipper, norms = trainer.engine.optim.gradient_clipper, []
    clip = clipper.clip_grad_norm_

    def held(parameters, *arguments, **keywords):
        gradients = [getattr(p.grad, "to_local", p.grad.detach)().double() for p in parameters]
        norms.append(torch.nn.utils.get_total_norm(gradients).item())
        with queued(len(norms) == STEPS):
            clip(parameters, *arguments, **keywords)
        return clipper.pending.norm.float()

    clipper.clip_grad_norm_ = held
    for _ in range(STEPS):
        trainer.train_step(batches)
    return clipper.pending.result().norm, norms[-1]


if __name__ == "__main__":
    dist.init_process_group("gloo")
    runs = with_accelerate, with_lightning, with_torchtitan
    found = {run.__name__.removeprefix("with_"): run() for run in runs}
    Path(sys.argv[1], "norms.json").write_text(json.dumps(found))
