"""The file of a Stepper's window. test_stepper_resuming.py restores one under each engine."""

import dataclasses
import json
import struct
import zlib
from fractions import Fraction
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import gradcoord
from gradcoord import ArgumentError
from gradcoord.torch import Stepper

from ranks import run_ranks

VERSION_1 = Path(__file__).parents[2] / "data" / "torch-window-v1"
VERSION_2 = VERSION_1.with_name("torch-window-v2")


def linear(outputs=2, dtype=torch.float32, **options):
    model = nn.Linear(2, outputs, bias=False, dtype=dtype)
    nn.init.ones_(model.weight)
    return model, Stepper(model, max_norm=None, **options)


def add(stepper, model, inputs, weight):
    stepper.backward(model(torch.tensor(inputs, dtype=model.weight.dtype)).sum(), weight, 1)


@pytest.mark.parametrize("saved_again", [False, True])
def test_version_1_stays_readable(tmp_path, saved_again):
    # One step with the inputs [3, 4], then a microbatch with [1, 2] and the weight 1.5.
    model, stepper = linear(loss_scale=2.0)
    stepper.restore(VERSION_1)
    if saved_again:
        stepper.save(tmp_path / "window")
        model, stepper = linear(loss_scale=2.0)
        stepper.restore(tmp_path / "window")
    check_half_filled(model, stepper)


def test_version_2_stays_readable():
    model, stepper = linear(loss_scale=2.0)
    stepper.restore(VERSION_2)
    check_half_filled(model, stepper)


def table(rows=1000):
    model = nn.Embedding.from_pretrained(torch.ones(rows, 2), freeze=False, sparse=True)
    return model, Stepper(model, max_norm=None)


def test_version_3_keeps_only_the_rows_of_a_sparse_gradient(tmp_path):
    model, stepper = table()
    stepper.backward(model(torch.tensor([900, 3, 900])).sum(), 2)
    stepper.save(tmp_path / "window")
    assert (tmp_path / "window").stat().st_size < 300
    for path in (tmp_path / "window", VERSION_1.with_name("torch-window-v3")):
        model, stepper = table()
        stepper.restore(path)
        assert stepper.finish().weight == 2
        gradient = model.weight.grad.coalesce()
        assert gradient.indices().tolist() == [[3, 900]]
        assert gradient.values().tolist() == [[0.5, 0.5], [1, 1]]

    data = path.read_bytes().replace(struct.pack("<q", 900), struct.pack("<q", 1000))
    (tmp_path / "window").write_bytes(resealed(data))
    with pytest.raises(ArgumentError, match='gradient of "weight" is malformed'):
        stepper.restore(tmp_path / "window")


def check_half_filled(model, stepper):
    assert stepper.stats == gradcoord.AccumulatorStats(1, 2, 0, 50**0.5, 50**0.5)
    model.zero_grad()
    add(stepper, model, [3.0, 6.0], 2.5)
    result = stepper.finish()
    assert (result.loss, result.weight, result.count, result.microbatches) == (6, 4, 2, 2)
    assert model.weight.grad.tolist() == [[1, 2], [1, 2]]


def test_the_mean_norm_is_exact_also_across_a_save(tmp_path):
    norms = [2.0**53, 1.0, 1.0, 1.0, 3.0, 1.0, 1.0]  # A running mean loses the small ones.
    for index, norm in enumerate(norms):
        model, stepper = linear(outputs=1, dtype=torch.float64)
        if index:
            stepper.restore(tmp_path / "window")
        add(stepper, model, [norm, 0.0], 1)
        stepper.finish()
        stepper.save(tmp_path / "window")
    assert stepper.stats.mean_norm == float(sum(map(Fraction, norms)) / len(norms))


def resealed(data):
    return data[:-4] + struct.pack("<I", zlib.crc32(data[:-4]))


def varied():
    """Sharded with an empty shard, tied, frozen, sparse, bfloat16, distinct, and not ASCII."""
    torch.manual_seed(0)
    model = nn.ModuleDict({name: nn.Linear(2, 1) for name in ("größe😀", "in", "out", "expert")})
    model["narrow"] = nn.Linear(2, 1, dtype=torch.bfloat16)
    model["table"] = nn.Embedding(3, 2, sparse=True)
    model["in"].bias.requires_grad_(False)
    fully_shard(model["größe😀"], mesh=init_device_mesh("cpu", (2,)))
    options = {"distinct": ["expert.*", "table.*"], "tied": [("in.weight", "out.weight")]}
    return model, Stepper(
        model, None, summed=["narrow.*", "in.*", "out.*"], loss_replicas=1, **options
    )


def add_varied(stepper, model, index):
    row = model["table"](torch.tensor([index]))
    layers = [layer for name, layer in model.items() if name != "table"]
    stepper.backward(sum(layer(row.to(layer.weight.dtype)).sum() for layer in layers), 1.5, 2)


def write_version_1(stepper, path):
    """What its writer made of a Stepper that has just saved."""
    window, group = stepper._window, stepper.layout.group
    owner = {"the rank": group.rank, "the number of ranks": group.world_size, "normalize": "weight"}
    for shard in stepper.layout.shards:
        owner[f'parameter "{shard.name}"'] = (
            f"shard {shard.shard_rank} of {shard.shard_world} of {list(shard.shape)}"
        )
    held, totals = window.gradients.held, gradcoord.LossTotals()
    totals.add(window.totals.loss.loss_sum, window.totals.loss.weight, window.totals.loss.count)
    header = {
        "owner": owner,
        "moment": 2**47,
        "window": {"scale": 1.0, "microbatches": stepper.microbatches} if window.is_open else None,
        "statistics": dataclasses.asdict(stepper.stats) | {"finite": stepper.stats.updates},
        "gradients": [
            [window.gradients.names[p], str(g.dtype), g.sparse_dim() if g.is_sparse else 0]
            for p, g in reversed(held.items())
        ],
    }
    sections = [json.dumps(header).encode(), totals.to_bytes()]
    sections += [total.to_dense().numpy().tobytes() for total in reversed(held.values())]
    lengths = [len(section) for section in sections]
    size = 44 + 8 * len(sections) + sum(lengths)
    table = struct.pack(f"<IQ{len(sections)}Q", len(sections), size, *lengths)
    path.write_bytes(resealed(VERSION_1.read_bytes()[:28] + table + b"".join(sections) + bytes(4)))


def restore_varied(rank, folder):
    path = folder / str(rank)
    model, stepper = varied()
    add_varied(stepper, model, rank)
    stepper.save(path)
    write_version_1(stepper, path)
    add_varied(stepper, model, 2)
    expected = stepper.finish()

    model, restored = varied()
    restored.restore(path)
    add_varied(restored, model, 2)
    assert restored.finish() == expected and expected.finite

    write_version_1(stepper, path)  # Between two windows.
    restored = varied()[1]
    restored.restore(path)
    assert restored.stats == stepper.stats and restored.microbatches == 0


def test_version_1_stays_readable_with_several_ranks_and_every_kind_of_parameter(tmp_path):
    run_ranks(restore_varied, 2, tmp_path)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: b"", "empty"),
        (lambda data: data[:-9], "truncated"),
        (lambda data: b"PK" + data, "not a gradcoord file"),
        (lambda data: data[:-6] + b"\1" + data[-5:], "checksum"),
        (lambda data: VERSION_1.with_name("window-v1").read_bytes(), 'holds a "window"'),
        (lambda data: resealed(data[:24] + b"\4" + data[25:]), "version is 4"),
        (lambda data: resealed(data[:28] + b"\xff\xff" + data[30:]), "do not fill it"),
        (lambda data: resealed(data.replace(b'"updates": 1', b'"updates":-1')), "counters"),
        (lambda data: resealed(data.replace(b'"clips": 0', b'"clips": 2')), "counters"),
        (lambda data: resealed(data.replace(b'[["weight"', b'[["height"')), "malformed"),
        (lambda data: resealed(data.replace(b'32", 0]', b'32", 7]')), "malformed"),
    ],
)
def test_a_damaged_file_replaces_nothing(tmp_path, damage, message):
    path = tmp_path / "window"
    path.write_bytes(damage(VERSION_1.read_bytes()))
    model, stepper = linear(loss_scale=2.0)
    add(stepper, model, [2.0, 4.0], 2)
    with pytest.raises(ArgumentError, match=f'cannot load "{path}": .*{message}'):
        stepper.restore(path)
    assert stepper.finish().weight == 2 and model.weight.grad.tolist() == [[1, 2], [1, 2]]
    assert stepper.stats.updates == 1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"loss_scale": 4.0}, "loss scale is 2.0 in the file, but 4.0 here"),
        ({"outputs": 3}, r'parameter "weight" is shard 0 of 1 of \[2, 2\] in the file'),
        ({"dtype": torch.float64}, 'gradient of "weight" is float32 in the file'),
        ({"normalize": "steps"}, "normalize is weight in the file, but steps here"),
    ],
)
@pytest.mark.parametrize("path", [VERSION_1, VERSION_2])
def test_another_steppers_file_is_refused(options, message, path):
    if "outputs" in options and path == VERSION_2:
        message = 'differs at partition "weight"'
    with pytest.raises(ArgumentError, match=message):
        linear(**{"loss_scale": 2.0} | options)[1].restore(path)


def test_a_failed_save_keeps_the_last_file_and_the_window(tmp_path):
    path = tmp_path / "window"
    model, stepper = linear()
    stepper.save(path)
    before = path.read_bytes()
    add(stepper, model, [2.0, 4.0], 2)
    (tmp_path / "window.tmp").mkdir()
    with pytest.raises(ArgumentError, match="cannot save"):
        stepper.save(path)
    assert path.read_bytes() == before
    assert stepper.finish().weight == 2 and model.weight.grad.tolist() == [[1, 2], [1, 2]]


def save_on_one_rank_only(rank, folder):
    def make():
        model = nn.Linear(2, 1, bias=False)
        return model, Stepper(model, None, distinct=["*"], loss_replicas=1)

    path, obstacle = folder / str(rank), folder / "1.tmp"
    model, stepper = make()
    for _ in range(2):
        add(stepper, model, [2.0, 4.0], 1)
        stepper.save(path)
    if rank == 1:
        obstacle.mkdir()
    for _ in range(3):  # Rank 0's file is written each time, as before a crash.
        add(stepper, model, [100.0, 100.0], 1)
        with pytest.raises(ArgumentError, match="cannot save"):
            stepper.save(path)

    model, stepper = make()
    stepper.restore(path)
    return stepper.finish().microbatches, model.weight.grad.tolist()


def test_saves_that_only_one_rank_made_leave_the_last_whole_set(tmp_path):
    assert run_ranks(save_on_one_rank_only, 2, tmp_path) == [(4, [[1, 2]])] * 2
