"""Each adapter on a card, where weights and losses are read late. scripts/gpu-check runs it."""

import pytest
import torch

pytest.importorskip("transformers")
pytest.importorskip("accelerate")

import adapter_cases
import huggingface_cases as cases
from gpu_support import on_card
from ranks import run_ranks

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


def lightning_trainer(device, callback, microbatches, limit):
    import lightning
    from lightning.pytorch.plugins.environments import LightningEnvironment

    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    return lightning.Trainer(
        accelerator=device,
        devices=1,
        max_epochs=1,
        accumulate_grad_batches=microbatches,
        gradient_clip_val=limit,
        callbacks=[callback],
        plugins=[LightningEnvironment()],  # Or it starts MPI, to see whether that launched it.
        **quiet,
    )


def with_lightning(rank, device):
    import lightning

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
    trainer = lightning_trainer(device, callback, cases.MICROBATCHES, cases.MAX_NORM)
    trainer.fit(module, torch.utils.data.DataLoader(BATCHES, None))
    return on_cpu(steps)


@on_card
@pytest.mark.parametrize("train", [with_trainer, with_accelerate, with_lightning])
def test_uneven_microbatches_give_the_steps_of_one_process(train, device):
    if train is with_lightning:
        pytest.importorskip("lightning")
    cases.check(cases.run(train, 1, device), TASK)


def with_bad_steps(rank, device, library, fused):
    """The second step has no weight, and the third is not finite."""
    loader = torch.utils.data.DataLoader(adapter_cases.rows(30, empty=range(6, 12)), 3)
    model, loss = adapter_cases.Model(), adapter_cases.poisoned(adapter_cases.mean_loss, 13)

    def optimizer():
        return adapter_cases.optimizer_of(model.parameters(), adam=True, fused=fused)

    if library == "lightning":
        import lightning

        from gradcoord.torch.lightning import StepperCallback

        class Module(lightning.LightningModule):
            def training_step(self, batch):
                return loss(model, batch)

            def configure_optimizers(self):
                return optimizer()

        (module := Module()).model = model
        callback = StepperCallback(adapter_cases.labels_in)
        lightning_trainer(device, callback, 2, adapter_cases.LIMIT).fit(module, loader)
    else:
        from gradcoord.torch.accelerate import Accelerator

        accelerator = Accelerator(cpu=device == "cpu", gradient_accumulation_steps=2)
        model, stepped, loader = accelerator.prepare(model.to(device), optimizer(), loader)
        for batch in loader:
            with accelerator.accumulate(model):
                accelerator.backward(loss(model, batch), adapter_cases.labels_in(batch))
                accelerator.clip_grad_norm_(model.parameters(), adapter_cases.LIMIT)
                stepped.step()
                stepped.zero_grad()
    return adapter_cases.whole(model).cpu()


@on_card
@pytest.mark.parametrize("fused", [None, True])
@pytest.mark.parametrize("library", ["accelerate", "lightning"])
def test_a_step_with_no_weight_or_a_nan_is_no_update(library, fused, device):
    pytest.importorskip(library)
    steps = [range(start, start + 6) for start in (0, 18, 24)]
    expected = adapter_cases.reference(adapter_cases.rows(30), steps, adam=True).parameters
    (found,) = run_ranks(with_bad_steps, 1, device, library, fused, process_group=False)
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-5)
