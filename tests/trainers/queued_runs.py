"""Usage: torchrun queued_runs.py FOLDER. Each rank trains on an emulated GPU, and pickles its runs.

torch's own operations do not wait for the emulated stream. So a `Card` lets the stream run dry
before an optimizer's kernel, or else leaves that kernel out.
"""

import contextlib
import pickle
import sys
from pathlib import Path
from unittest.mock import patch

from test_queued_torch import on_busy_gpu, run_dry  # First, for the emulated extension.

# isort: split
import lightning.pytorch as pl
import torch
import torch.distributed as dist
from torch.optim.optimizer import register_optimizer_step_pre_hook

from gradcoord.torch import Stepper
from gradcoord.torch._stepper import queued
from gradcoord.torch.lightning import StepperCallback

import adapter_cases as cases
import test_accelerate
import test_lightning
import titan_runs

STEPS = 7
CHECKED = 3  # So many first steps wait, for checks that later ones do not make.
DATA = cases.rows(12 * STEPS, empty=range(48, 60))  # The fifth step has no weight,
POISONED = 63  # and with this row the sixth is not finite.


class Card(contextlib.ExitStack):
    """Holds the stream from each step until the host waits for it, and notes what the host does.

    A host that waited in any other way would hang. Unless it `updates`, no parameter changes.
    """

    def __init__(self, *, updates=True):
        super().__init__()
        self.events, self.results = [], []
        finish_async, collect, kernel = Stepper.finish_async, queued._collect, torch._fused_adamw_

        def queue(stepper):
            # Unlike a GPU's, this memory would be reused while the step is still queued.
            self._kept = [each.grad for each in stepper._window.gradients.names]
            self.events.append("queue")
            with on_busy_gpu(may_wait=len(self.results) < CHECKED, stays_busy=True):
                return finish_async(stepper)

        def wait(*arguments):
            self.events.append("wait")
            run_dry()
            self.results.append(collect(*arguments))
            return self.results[-1]

        def update(*arguments, **keywords):
            if updates:
                run_dry()
                kernel(*arguments, **keywords)

        self.enter_context(patch.object(Stepper, "finish_async", queue))
        self.enter_context(patch.object(queued, "_collect", wait))
        self.enter_context(patch.object(torch, "_fused_adamw_", update))
        self.enter_context(patch("gradcoord.torch._scalars.Scalars.is_queued", lambda _: True))
        self.enter_context(patch("gradcoord.torch._stepper.production.is_scanned", lambda _: False))
        self.enter_context(
            register_optimizer_step_pre_hook(lambda *_: self.events.append("update"))
        )

    def loss(self, model, batch):
        self.events.append("forward")
        return cases.poisoned(cases.mean_loss, POISONED)(model, batch)

    def run(self, model, more=None):
        taken = [each for each in self.results if each.ok and each.weight > 0]
        numbers = [each.loss for each in taken], [each.norm for each in taken]
        return cases.Run(*numbers, cases.whole(model), (self.events, more))


def with_accelerate(optimizing, edited_step=None, **options):
    script = test_accelerate.Script(DATA, optimizing=optimizing, **options)
    accelerator, skipped = script.accelerator, []
    scheduler = accelerator.prepare(
        torch.optim.lr_scheduler.LambdaLR(script.optimizer, lambda _: 1)
    )
    with Card() as card:
        for batch in script.loader:
            with accelerator.accumulate(script.model):
                accelerator.backward(card.loss(script.model, batch), cases.labels_in(batch))
                if accelerator.sync_gradients:
                    if len(skipped) == edited_step:
                        script.model.module.head.weight.grad.mul_(3)
                    accelerator.clip_grad_norm_(script.model.parameters(), cases.LIMIT)
                script.optimizer.step()
                scheduler.step()
                script.optimizer.zero_grad()
            if accelerator.sync_gradients:
                skipped.append(accelerator.optimizer_step_was_skipped)
        _ = accelerator.result
    assert getattr(script.optimizer.optimizer, "found_inf", None) is None
    return card.run(script.model, skipped)


def with_lightning(kind, optimizing, *, updates=True, edited_step=None, folder=None, later=None):
    logged = []

    class Module(kind):
        def on_train_start(self):  # After the callbacks'.
            if later is not None:
                self.trainer.optimizers = [cases.optimizer_of(self.parameters(), **later)]

        def on_train_batch_end(self, *_):
            if self.global_step == 5:
                logged.append(self.trainer.callback_metrics["global_loss"].item())

        def on_after_backward(self):
            if self.global_step == edited_step:
                self.model.head.weight.grad.mul_(3)

    cases.as_launched()
    sampler = torch.utils.data.DistributedSampler(DATA, shuffle=False)
    saving = pl.callbacks.ModelCheckpoint(folder, "{step}", every_n_train_steps=1, save_top_k=-1)
    exact = StepperCallback(cases.labels_in, balance_period=edited_step and 1)
    is_sharded = kind is test_lightning.Sharded
    trainer = pl.Trainer(
        accelerator="cpu",
        devices=2,
        strategy=pl.strategies.ModelParallelStrategy(2, 1) if is_sharded else "ddp",
        max_epochs=1,
        accumulate_grad_batches=2,
        gradient_clip_val=cases.LIMIT,
        callbacks=[exact, *[saving] * bool(folder)],
        enable_checkpointing=bool(folder),
        **dict.fromkeys(("logger", "enable_progress_bar", "enable_model_summary"), False),
    )
    with Card(updates=updates) as card:
        module = Module(card.loss, **optimizing)
        trainer.fit(module, torch.utils.data.DataLoader(DATA, 3, sampler=sampler))
    return card.run(module, logged)


def with_torchtitan():
    """Returns its last norm, and the right one."""
    trainer, batches = titan_runs.build({})
    clipper, norms = trainer.engine.optim.gradient_clipper, []
    clip = clipper.clip_grad_norm_

    def held(parameters, *arguments, **keywords):
        gradients = [getattr(p.grad, "full_tensor", p.grad.detach)().double() for p in parameters]
        norms.append(torch.nn.utils.get_total_norm(gradients).item())
        with on_busy_gpu(may_wait=len(norms) <= CHECKED):
            clip(parameters, *arguments, **keywords)
        return clipper.pending.norm.float()

    clipper.clip_grad_norm_ = held
    for _ in range(CHECKED + 2):
        trainer.train_step(batches)
    return clipper.pending.result().norm, norms[-1]


def main(folder):
    usual, fused = {"adam": True}, {"adam": True, "fused": True}
    plain, last = test_lightning.Module, STEPS - 1
    runs = {
        "accelerate": with_accelerate(usual),
        "accelerate, fused optimizer": with_accelerate(fused),
        "accelerate, wrapped fused optimizer": with_accelerate(fused | {"wrapped": True}),
        "accelerate, fused": with_accelerate(fused, fused=True),
        "accelerate, edited": cases.failure(with_accelerate, fused, last, balance_period=1),
        "lightning": with_lightning(plain, usual),
        "lightning, fused optimizer": with_lightning(plain, fused),
        "lightning, fused optimizer, FSDP2": with_lightning(test_lightning.Sharded, fused),
        "lightning, replaced by fused": with_lightning(plain, fused, later=fused),
        "lightning, replaced by another": with_lightning(plain, fused, later=usual),
        "lightning, held": with_lightning(plain, fused, updates=False),
        "lightning, edited": cases.failure(with_lightning, plain, fused, edited_step=3),
        "lightning, edited last": cases.failure(with_lightning, plain, fused, edited_step=last),
        "lightning, edited and saved": cases.failure(
            with_lightning, plain, fused, edited_step=3, folder=folder / "saved"
        ),
        "torchtitan": with_torchtitan(),
    }
    (folder / f"{dist.get_rank()}.pickle").write_bytes(pickle.dumps(runs))


if __name__ == "__main__":
    dist.init_process_group("gloo")
    main(Path(sys.argv[1]))
