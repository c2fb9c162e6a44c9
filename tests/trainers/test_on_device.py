"""Each adapter on a card, where weights and losses are read late. scripts/gpu-check runs it."""

import pytest
import torch

pytest.importorskip("transformers")
pytest.importorskip("accelerate")

import huggingface_cases as cases
from gpu_support import on_card

TASK = cases.Task(cases.llama)
ROWS = TASK.rows(1)
BATCHES = [cases.collate(ROWS[i : i + cases.BATCH]) for i in range(0, len(ROWS), cases.BATCH)]


def tokens(batch):
    return (batch["labels"][:, 1:] != -100).sum()


def numbers(result):
    return {"loss": result.loss, "norm": result.norm}


def seen(model, index):
    named = dict(model.named_parameters())
    return {
        "index": index,
        "weights": {name: cases.whole(p) for name, p in named.items()},
        "gradients": {name: cases.whole(p.grad) for name, p in named.items()},
    }


def on_cpu(steps):
    for step in steps:
        for key in ("weights", "gradients"):
            assert step[key]
            step[key] = {name: tensor.cpu() for name, tensor in step[key].items()}
    return steps


def with_trainer(rank, device):
    trainer, steps = cases.build(cases.Trainer, TASK, cases.arguments(use_cpu=device == "cpu"))
    trainer.train()
    assert trainer.model.device.type == device
    return on_cpu(steps)


def with_accelerate(rank, device):
    from gradcoord.torch.accelerate import Accelerator

    accelerator = Accelerator(cpu=device == "cpu", gradient_accumulation_steps=cases.MICROBATCHES)
    model, loader, steps = TASK.model(), torch.utils.data.DataLoader(BATCHES, None), []
    optimizer = torch.optim.SGD(model.parameters(), 1.0)
    model, optimizer, loader = accelerator.prepare(model, optimizer, loader)
    assert model.device.type == device
    for batch in loader:
        with accelerator.accumulate(model):
            accelerator.backward(model(**batch).loss, weight=tokens(batch))
            if accelerator.sync_gradients:
                accelerator.clip_grad_norm_(model.parameters(), cases.MAX_NORM)
                steps.append(seen(model, len(steps)) | numbers(accelerator.result))
            optimizer.step()
            optimizer.zero_grad()
    return on_cpu(steps)


def with_lightning(rank, device):
    import lightning
    from lightning.pytorch.plugins.environments import LightningEnvironment

    from gradcoord.torch.lightning import StepperCallback

    model, callback, steps = TASK.model(), StepperCallback(weight=tokens), []

    class Recording(torch.optim.SGD):
        def step(self, closure=None):
            closure()
            assert model.device.type == device
            steps.append(seen(model, len(steps)))
            super().step()

    class Module(lightning.LightningModule):
        def training_step(self, batch):
            return self.model(**batch).loss

        def on_train_batch_end(self, *_):
            if steps:
                steps[-1] |= numbers(callback.result)

        def configure_optimizers(self):
            return Recording(self.parameters(), 1.0)

    (module := Module()).model = model
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    lightning.Trainer(
        accelerator=device,
        devices=1,
        max_epochs=1,
        accumulate_grad_batches=cases.MICROBATCHES,
        gradient_clip_val=cases.MAX_NORM,
        callbacks=[callback],
        plugins=[LightningEnvironment()],  # Or it starts MPI, to see whether that launched it.
        **quiet,
    ).fit(module, torch.utils.data.DataLoader(BATCHES, None))
    return on_cpu(steps)


@on_card
@pytest.mark.parametrize("train", [with_trainer, with_accelerate, with_lightning])
def test_uneven_microbatches_give_the_steps_of_one_process(train, device):
    if train is with_lightning:
        pytest.importorskip("lightning")
    cases.check(cases.run(train, 1, device), TASK)
