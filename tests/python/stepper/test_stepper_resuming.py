"""A window that is saved and restored on several ranks, under each engine."""

import torch
from test_stepper_windows import wrap
from torch.nn.parallel import DistributedDataParallel as Ddp

from gradcoord.torch import Stepper

from ranks import run_ranks
from stepper_support import (
    MAX_NORM,
    Model,
    Reference,
    batches,
    failure_of,
    loss_of,
    run_window,
    whole,
)


def build(engine):
    model = Model(torch.bfloat16 if engine == "bfloat16" else torch.float32)
    model.embed.sparse = engine == "sparse"
    if engine == "fsdp":
        wrap(model, "fsdp")
    wrapped = model if engine in ("fsdp", "summed") else Ddp(model)
    return model, wrapped, Stepper(wrapped, MAX_NORM, summed=["*"] * (engine == "summed"))


def save_and_resume(rank, folder):
    for engine in ("ddp", "uneven", "sparse", "bfloat16", "fsdp", "summed"):
        path = folder / f"{engine}.{rank}"
        data = [batches(0, 0, 4), batches(0, 1, 2 if engine == "uneven" else 4)]
        model, wrapped, stepper = build(engine)
        for index, each in enumerate(stepper.window(data[rank])):
            stepper.backward(*loss_of(wrapped, each))
            if index == 1:
                stepper.save(path)
        result = stepper.finish()
        if engine != "bfloat16":
            Reference().step(data[0] + data[1]).compare(result, model)
        resumed, wrapped, stepper = build(engine)
        stepper.restore(path)
        assert run_window(stepper, wrapped, data[rank][stepper.microbatches :]) == result, engine
        for ours, theirs in zip(resumed.parameters(), model.parameters(), strict=True):
            if theirs.grad is not None:
                assert ours.grad.layout == theirs.grad.layout
                assert torch.equal(whole(ours.grad).to_dense(), whole(theirs.grad).to_dense())
    model, wrapped, stepper = build("ddp")
    stepper.backward(*loss_of(wrapped, data[rank][0]))
    failures = [
        failure_of(stepper.restore, folder / name)
        for name in (["ddp.0", "missing"][rank], ["ddp.0", "uneven.1"][rank], "ddp.0")
    ]
    Reference().step([data[0][0], data[1][0]]).compare(stepper.finish(), model)
    return failures


def test_ranks_resume_to_the_same_bits_or_all_refuse(tmp_path):
    for missing, mixed, swapped in run_ranks(save_and_resume, 2, tmp_path):
        assert "No such file" in missing[1] and missing[2] == [1]
        assert "another save" in mixed[1] and mixed[2] == [0, 1]
        assert "by rank 0 of 2, and this is rank 1" in swapped[1] and swapped[2] == [1]
