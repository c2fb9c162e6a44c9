"""Each parallel layout, on real processes, against one float64 process on the whole batch.

Run with -s to see the errors.
"""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.pipelining import (
    PipelineStage,
    Schedule1F1B,
    ScheduleGPipe,
    ScheduleZBVZeroBubble,
)
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    RowwiseParallel,
    SequenceParallel,
    parallelize_module,
)
from torch.nn.parallel import DistributedDataParallel as Ddp

from gradcoord.torch import Stepper

from ranks import run_ranks
from stepper_support import (
    LENGTH,
    MAX_NORM,
    TOLERANCE,
    VOCABULARY,
    WIDTH,
    Block,
    Model,
    Reference,
    batch,
    batches,
    everyone,
    loss_and_weight,
    loss_of,
    run_window,
    sgd,
    strict_warnings,
)

STEPS = 3
BFLOAT16_TOLERANCE = 3e-2


def report(name, errors):
    worst = {key: f"{max(each[key] for each in errors):.1e}" for key in errors[0]}
    print(f"\n{name}: {worst}")


def grid(*names):
    return init_device_mesh("cpu", (2, 2), mesh_dim_names=names)


def shard(model, mesh=None, **options):
    mesh = mesh or init_device_mesh("cpu", (dist.get_world_size(),))
    for block in model.blocks:
        fully_shard(block, mesh=mesh, **options)
    return fully_shard(model, mesh=mesh, **options)


def split_blocks(model, mesh):
    for block in model.blocks:
        parallelize_module(block, mesh, {"up": ColwiseParallel(), "down": RowwiseParallel()})
    return model


def replicate_the_rest(model, mesh):
    """Makes every plain parameter a DTensor, of which the modules use the local tensor."""
    for module in model.modules():
        for name, parameter in list(module.named_parameters(recurse=False)):
            if not isinstance(parameter, DTensor):
                copy = distribute_tensor(parameter.detach(), mesh, [Replicate()])
                module.register_parameter(name, nn.Parameter(copy, parameter.requires_grad))

    def to_mesh(_, inputs):
        return (DTensor.from_local(inputs[0], mesh, [Replicate()]),)

    for module in (model.embed, model.norm, *(block.norm for block in model.blocks)):
        module.register_forward_pre_hook(to_mesh)
    for module in (model.embed, *(block.norm for block in model.blocks)):
        module.register_forward_hook(lambda _, inputs, output: output.to_local())
    model.register_forward_hook(lambda _, inputs, output: output.to_local().clone())
    return model


def split_sequence(model, mesh, gather=True):
    """Norms see a part of the sequence each, so their gradients are Partial."""
    plan = {
        "embed": RowwiseParallel(input_layouts=Replicate(), output_layouts=Shard(1)),
        "norm": SequenceParallel(),
        "head": ColwiseParallel(input_layouts=Shard(1), output_layouts=Replicate()),
    }
    if not gather:
        plan["head"] = SequenceParallel(use_local_output=True)
    for i in range(len(model.blocks)):
        plan[f"blocks.{i}.norm"] = SequenceParallel()
        plan[f"blocks.{i}.up"] = ColwiseParallel(input_layouts=Shard(1))
        plan[f"blocks.{i}.down"] = RowwiseParallel(output_layouts=Shard(1))
    return parallelize_module(model, mesh, plan)


# Each returns the wrapped model, this rank's place among the data-parallel ranks, their number,
# and the Stepper's arguments.


def ddp(model, rank):
    return Ddp(model), rank, 4, {}


def fsdp(model, rank):
    return shard(model), rank, 4, {}


def fsdp_syncing_each_microbatch(model, rank):
    return shard(model), rank, 4, {"sync_on_last": False}


def fsdp_with_ignored_parameters(model, rank):
    ignored = set(model.head.parameters())
    return shard(model, ignored_params=ignored), rank, 4, {"summed": ["head.*"]}


def hsdp(model, rank):
    return shard(model, grid("replicate", "shard")), rank, 4, {}


def unwrapped(model, rank):
    return model, rank, 4, {"summed": ["*"]}


def fsdp_tp_one_mesh(model, rank):
    mesh = grid("data", "tensor")
    replicate_the_rest(split_blocks(model, mesh["tensor"]), mesh["tensor"])
    shard(model, mesh["data"])
    assert {p.device_mesh.ndim for p in model.parameters()} == {2}
    return model, rank // 2, 2, {}


def fsdp_tp_mixed_meshes(model, rank):
    mesh = grid("data", "tensor")
    shard(split_blocks(model, mesh["tensor"]), mesh["data"])
    assert {p.device_mesh.ndim for p in model.parameters()} == {1, 2}
    return model, rank // 2, 2, {}


def tp_alone(model, rank):
    return split_sequence(model, init_device_mesh("cpu", (2,))), 0, 1, {}


def tp_with_declared_loss_replicas(model, rank):
    return split_blocks(model, init_device_mesh("cpu", (2,))), 0, 1, {"loss_replicas": 2}


def fsdp_tp_sequence_parallel(model, rank):
    mesh = grid("data", "tensor")
    return shard(split_sequence(model, mesh["tensor"]), mesh["data"]), rank // 2, 2, {}


def tp_sequence_parallel_unwrapped(model, rank):
    return split_sequence(model, grid("data", "tensor")["tensor"]), rank // 2, 2, {"summed": ["*"]}


def fsdp_mixed_precision(model, rank):
    policy = MixedPrecisionPolicy(param_dtype=torch.bfloat16, reduce_dtype=torch.float32)
    return shard(model.float(), mp_policy=policy), rank, 4, {}


def train(rank, layout, dtype, tolerance):
    strict_warnings()
    model = Model(dtype)
    wrapped, place, places, arguments = layout(model, rank)
    stepper = Stepper(wrapped, max_norm=MAX_NORM, **arguments)
    # From the same numbers. A bfloat16 model rounds its updates away, so it makes none.
    reference, optimizer = Reference(Model(dtype)), sgd(model)
    for step in range(STEPS):
        result = run_window(stepper, wrapped, batches(step, place))
        assert result.microbatches == 3 * dist.get_world_size()
        reference.step(everyone(step, places)).compare(result, model, tolerance)
        if dtype == torch.float32:
            reference.update(optimizer)
    return reference.errors


def train_each(rank, layouts, dtype, tolerance):
    """Several layouts share a launch, since each process pays for its first use of DTensor."""
    errors = {}
    for layout in layouts:
        try:
            errors[layout.__name__] = train(rank, layout, dtype, tolerance)
        except Exception as error:
            error.add_note(f"in the layout {layout.__name__}")
            raise
    return errors


def prove(layouts, world_size=4, dtype=torch.float32, tolerance=TOLERANCE):
    errors = run_ranks(train_each, world_size, layouts, dtype, tolerance)
    for layout in layouts:
        report(f"{layout.__name__}, {dtype}", [each[layout.__name__] for each in errors])


def test_data_parallel_layouts_match_one_process():
    prove([ddp, fsdp, fsdp_syncing_each_microbatch, fsdp_with_ignored_parameters, hsdp, unwrapped])


def test_tensor_and_data_parallel_layouts_match_one_process():
    meshes = [fsdp_tp_one_mesh, fsdp_tp_mixed_meshes]
    prove([*meshes, fsdp_tp_sequence_parallel, tp_sequence_parallel_unwrapped])


def test_tensor_parallelism_alone_matches_one_process():
    prove([tp_alone, tp_with_declared_loss_replicas], world_size=2)


def test_bfloat16_matches_at_its_own_tolerance():
    prove([ddp, hsdp, fsdp_mixed_precision], dtype=torch.bfloat16, tolerance=BFLOAT16_TOLERANCE)


def train_on_parts_of_the_sequence(rank):
    mesh = grid("data", "tensor")
    model = shard(split_sequence(Model(), mesh["tensor"], gather=False), mesh["data"])
    # `gain` is on no tensor-parallel mesh, yet each of those ranks sees only its own positions.
    stepper = Stepper(model, MAX_NORM, loss_replicas=1, summed=["gain"])
    reference, optimizer = Reference(), sgd(model)
    for step in range(STEPS):
        mine = [(x, y.chunk(2, dim=1)[rank % 2]) for x, y in batches(step, rank // 2)]
        result = run_window(stepper, model, mine)
        reference.step(everyone(step, 2)).compare(result, model).update(optimizer)
    return reference.errors


@pytest.mark.skipif(torch.__version__ < "2.12", reason="torch has no Linear of a split sequence")
def test_loss_left_in_parts_along_the_sequence_matches_one_process():
    report("loss in parts", run_ranks(train_on_parts_of_the_sequence, 4))


def tied_layers(tie):
    torch.manual_seed(0)
    embed, head = nn.Embedding(VOCABULARY, WIDTH), nn.Linear(WIDTH, VOCABULARY, bias=False)
    head.weight = embed.weight if tie else nn.Parameter(embed.weight.detach().clone())
    layers = [embed, Block(), Block(), Block(), nn.LayerNorm(WIDTH), head]
    layers[1].up.bias.requires_grad_(False)
    return layers


def named_as_whole(layers, modules):
    """The parameters of some of the layers, under their names in the whole model."""
    mine = {layer for module in modules for layer in module.modules()}
    return {
        f"{i}.{name}": parameter
        for i, layer in enumerate(layers)
        if layer in mine
        for name, parameter in layer.named_parameters()
    }


def train_pipeline(rank, schedule_class, engine):
    strict_warnings()
    places = dist.get_world_size() // 2
    mesh = init_device_mesh("cpu", (2, places), mesh_dim_names=("pipe", "data"))
    position, place = mesh.get_coordinate()
    layers = tied_layers(tie=False)
    # Each stage numbers its layers from 0, so their names collide.
    if schedule_class is ScheduleZBVZeroBubble:
        cuts, mine, head = [0, 2, 3, 4, 6], [position, 3 - position], "stage3.1.weight"
    else:
        cuts, mine, head = [0, 3, 6], [position], "stage1.2.weight"
    modules = [nn.Sequential(*layers[cuts[i] : cuts[i + 1]]) for i in mine]
    if engine == "fsdp":
        modules = [fully_shard(module, mesh=mesh["data"]) for module in modules]
    elif engine == "ddp":
        modules = [Ddp(module, process_group=mesh.get_group("data")) for module in modules]
    stages = [
        PipelineStage(module, i, len(cuts) - 1, torch.device("cpu"), group=mesh.get_group("pipe"))
        for i, module in zip(mine, modules, strict=True)
    ]
    schedule = schedule_class(stages if len(stages) > 1 else stages[0], 4, loss_fn=loss_and_weight)
    stepper = Stepper(schedule, MAX_NORM, tied=[("stage0.0.weight", head)], loss_scale=8.0)
    reference, optimizer = Reference(nn.Sequential(*tied_layers(tie=True))), sgd(*modules)

    def run(method, tokens, labels):
        inputs = (tokens,) if stages[0].is_first else ()
        method(*inputs, target=labels if stages[-1].is_last else None)

    for step in range(STEPS):
        data = [[batch(step, each, i, rows=8) for i in range(2)] for each in range(places)]
        for each in stepper.window(data[place]):
            run(schedule.step, *each)
        result = stepper.finish()
        reference.step([each for window in data for each in window])
        reference.compare(result, named_as_whole(layers, modules)).update(optimizer)
        if step == 1 and engine is None and len(stages) == 1:
            run(schedule.eval, *data[place][0])  # It must not count in the next step.
    return reference.errors


@pytest.mark.parametrize(
    ("schedule", "engine", "world_size"),
    [
        (Schedule1F1B, None, 2),
        (Schedule1F1B, "fsdp", 4),
        (ScheduleGPipe, "ddp", 4),
        pytest.param(
            ScheduleZBVZeroBubble,
            None,
            2,
            marks=pytest.mark.skipif(
                torch.__version__ < "2.12", reason="torch has a rank send to itself, as Gloo cannot"
            ),
        ),
    ],
)
def test_pipeline_with_tied_embeddings_matches_one_process(schedule, engine, world_size):
    report(
        f"{schedule.__name__}, {engine}", run_ranks(train_pipeline, world_size, schedule, engine)
    )


def train_pipeline_by_hand(rank):
    strict_warnings()
    layers = tied_layers(tie=False)
    stage = nn.Sequential(*layers[3 * rank : 3 * rank + 3])
    stepper = Stepper(
        {("first", "last")[rank]: stage}, MAX_NORM, tied=[("first.0.weight", "last.2.weight")]
    )
    reference, optimizer = Reference(nn.Sequential(*tied_layers(tie=True))), sgd(stage)
    for step in range(STEPS):
        if step == 1:
            # Only one rank can know of this.
            for model in (layers, reference.model):
                model[1].up.bias.requires_grad_(True)
        for tokens, labels in stepper.window(batches(step, 0)):
            received = torch.empty(len(tokens), LENGTH, WIDTH)
            if rank == 0:
                hidden = stage(tokens)
                dist.send(hidden.detach(), 1)
                dist.recv(received, 1)
                hidden.backward(received)
            else:
                dist.recv(received, 0)
                logits = stage(received.requires_grad_())
                stepper.record(*loss_and_weight(logits, labels)).backward()
                dist.send(received.grad, 0)
        result = stepper.finish()
        reference.step(batches(step, 0)).compare(result, named_as_whole(layers, [stage]))
        reference.update(optimizer)
    return reference.errors


def test_pipeline_without_a_schedule_matches_one_process():
    report("pipeline by hand", run_ranks(train_pipeline_by_hand, 2))


class Exchange(torch.autograd.Function):
    """An all-to-all of equal parts."""

    @staticmethod
    def forward(ctx, tensor, group):
        ctx.group = group
        received = torch.empty_like(tensor, memory_format=torch.contiguous_format)
        dist.all_to_all_single(received, tensor.contiguous(), group=group)
        return received

    @staticmethod
    def backward(ctx, gradient):
        return Exchange.apply(gradient, ctx.group), None


class Mixture(Model):
    """A token goes to the expert that its value picks. With a group, a rank keeps only its own."""

    def __init__(self, count, group=None):
        super().__init__()
        self.count, self.group = count, group
        experts = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(count))
        self.experts = experts if group is None else experts[group.rank()]

    def forward(self, tokens):
        x = self.blocks(self.embed(tokens))
        if self.group is None:
            outputs = torch.stack([expert(x) for expert in self.experts])
        else:
            sent = x.expand(self.count, *x.shape)
            outputs = Exchange.apply(self.experts(Exchange.apply(sent, self.group)), self.group)
        chosen = nn.functional.one_hot(tokens % self.count, self.count).permute(2, 0, 1)
        return self.head(self.norm(x + (outputs * chosen[..., None]).sum(0))) * self.gain


def train_experts(rank, engine, count):
    strict_warnings()
    mesh = init_device_mesh("cpu", (4 // count, count), mesh_dim_names=("copies", "expert"))
    model = wrapped = Mixture(count, mesh.get_group("expert"))
    arguments = {"distinct": ["experts.*"] if count == 4 else {"experts.*": mesh["expert"]}}
    if engine == "ddp":
        Ddp._set_params_and_buffers_to_ignore_for_model(model, ["experts.weight", "experts.bias"])
        wrapped = Ddp(model)
        if count == 2:
            arguments["summed"] = ["experts.*"]
    elif count == 4:
        shard(model, ignored_params=set(model.experts.parameters()))
    else:
        fully_shard(model.experts, mesh=mesh["copies"])
        shard(model)
    stepper = Stepper(wrapped, MAX_NORM, **arguments)
    reference, optimizer = Reference(Mixture(count)), sgd(model)
    for step in range(STEPS):
        data = [[batch(step, each, i, rows=3) for i in range(3)] for each in range(4)]
        result = run_window(stepper, wrapped, data[rank])
        mine = {
            name.replace("experts.", f"experts.{rank % count}."): parameter
            for name, parameter in model.named_parameters()
        }
        reference.step([each for window in data for each in window], loss_of)
        reference.compare(result, mine).update(optimizer)
    return reference.errors


@pytest.mark.parametrize("count", [4, 2])
@pytest.mark.parametrize("engine", ["ddp", "fsdp"])
def test_experts_match_one_process(engine, count):
    report(f"{count} experts, {engine}", run_ranks(train_experts, 4, engine, count))
