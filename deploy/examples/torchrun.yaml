# PyTorch on 2 to 4 pods, whose agents meet through the coordinator. IMAGE is built with --target torch.
#   helm install torchrun deploy/helm/training -f deploy/examples/torchrun.yaml --set image.repository=IMAGE
kind: torchrun
workers: 2
torchrun:
  minNodes: 2
  maxNodes: 4
command: [/mnt/code/train.py, --steps=200]
resources:
  requests:
    cpu: 500m
    memory: 2Gi
files:
  train.py: |
    import argparse
    import json
    from pathlib import Path

    import torch
    import torch.distributed as dist

    import gradcoord.torch

    parser = argparse.ArgumentParser()
    parser.add_argument("--steps", type=int, required=True)
    steps = parser.parse_args().steps
    saved, log = Path("/mnt/run/checkpoint.pt"), Path("/mnt/run/steps.jsonl")

    dist.init_process_group("gloo")
    rank, world_size = dist.get_rank(), dist.get_world_size()
    torch.manual_seed(0)
    model = torch.nn.Linear(256, 256)
    # torchrun starts the script again whenever the pods change, so it resumes from its checkpoint.
    state = torch.load(saved) if saved.exists() else {"step": 0, "model": model.state_dict()}
    model.load_state_dict(state["model"])
    wrapped = torch.nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    stepper = gradcoord.torch.Stepper(wrapped, max_norm=1.0)

    for step in range(state["step"] + 1, steps + 1):
        # The batch depends on the step alone, so the number of pods does not change the losses.
        batch = torch.randn(32, 256, generator=torch.Generator().manual_seed(step))
        for x in stepper.window([batch[rank::world_size]]):
            stepper.backward((wrapped(x) - x.flip(1)).square().sum(), len(x))
        result = stepper.finish()
        optimizer.step()
        optimizer.zero_grad()
        if rank == 0:
            line = {"step": step, "loss": result.loss, "weight": result.weight}
            with log.open("a") as file:
                file.write(json.dumps(line | {"world_size": world_size}) + "\n")
            if step % 10 == 0 or step == steps:
                torch.save({"step": step, "model": model.state_dict()}, saved.with_suffix(".new"))
                saved.with_suffix(".new").replace(saved)
    dist.destroy_process_group()
