"""Which arrays may be read and written, and what autograd is told of a write."""

import array
import ctypes

import numpy as np
import pytest
import torch

import gradcoord
from gradcoord import Accumulator, Shard


class Silent:
    """As TensorFlow's arrays: it has only DLPack 0.x, which has no flags."""

    def __init__(self, memory):
        self.memory = memory

    def __dlpack_device__(self):
        return self.memory.__dlpack_device__()

    def __dlpack__(self, stream=None):
        return self.memory.__dlpack__()


class IgnoresVersion(Silent):
    """As JAX's."""

    def __dlpack__(self, stream=None, max_version=None):
        return self.memory.__dlpack__()


class NoKeywords(Silent):
    def __dlpack__(self):
        return self.memory.__dlpack__()


class Versioned(Silent):
    def __dlpack__(self, **options):
        return self.memory.__dlpack__(**options)


class Copied(Silent):
    def __dlpack__(self, **options):
        return self.memory.__dlpack__(copy=True, **options)


class OldButWritable(Silent):
    @property
    def __array_interface__(self):
        return self.memory.__array_interface__


class OldAndReadOnly(Silent):
    @property
    def __array_interface__(self):
        return read_only(self.memory).__array_interface__


class WritableElsewhere(Silent):
    @property
    def __array_interface__(self):
        self.copy = self.memory.copy()
        return self.copy.__array_interface__


class NumPyOne(np.ndarray):
    def __dlpack__(self, stream=None):
        return super().__dlpack__()


def read_only(memory):
    view = memory.view()
    view.flags.writeable = False
    return view


UNSAFE = {
    "silent": Silent,
    "ignores_version": IgnoresVersion,
    "no_keywords": NoKeywords,
    "copied": Copied,
    "old_and_read_only": OldAndReadOnly,
    "writable_elsewhere": WritableElsewhere,
    "flagged": lambda memory: Versioned(read_only(memory)),
    "numpy_one": lambda memory: read_only(memory).view(NumPyOne),
    "numpy_view": lambda memory: np.from_dlpack(IgnoresVersion(memory)),
    "buffer": lambda memory: memoryview(memory).toreadonly(),
    "capsule": lambda memory: memory.__dlpack__(),
}
SAFE = {
    "versioned": Versioned,
    "old_but_writable": OldButWritable,
    "numpy_one": lambda memory: memory.view(NumPyOne),
    "buffer": memoryview,
    "ctypes": (ctypes.c_double * 2).from_buffer,
    "torch": torch.from_numpy,
    "torch_capsule": lambda memory: torch.utils.dlpack.to_dlpack(torch.from_numpy(memory)),
    "versioned_capsule": lambda memory: memory.__dlpack__(max_version=(1, 0)),
}
unsafe = pytest.mark.parametrize("wrap", UNSAFE.values(), ids=UNSAFE)


@pytest.fixture(scope="module")
def layout():
    with gradcoord.connect(world_size=1) as job:
        yield job.declare([Shard("good", [1]), Shard("w", [2])])


@unsafe
def test_array_that_may_not_be_written_is_refused_and_nothing_changes(layout, wrap):
    memory, good = np.array([3.0, 4.0]), np.array([7.0])
    for call in (
        lambda: gradcoord.clip({"good": good, "w": wrap(memory)}),
        lambda: layout.clip({"good": good, "w": wrap(memory)}),
        lambda: layout.clip({"good": good, "w": wrap(memory)}, max_norm=None),
        lambda: layout.finish_step({"good": good, "w": wrap(memory)}, 1, 2),
        lambda: layout.clip({"good": good, "w": np.ones(2)}, out={"w": wrap(memory)}),
    ):
        with pytest.raises(gradcoord.ArgumentError, match=r'of "w" .*, and this call writes to it'):
            call()
        assert (memory.tolist(), good.tolist()) == ([3, 4], [7])


@unsafe
def test_array_that_may_not_be_written_can_be_read(layout, wrap):
    memory, out = np.array([3.0, 4.0]), np.empty(2)
    assert gradcoord.clip([wrap(memory)], write=False).norm == 5
    assert layout.measure({"w": wrap(memory)}).norm == 5
    layout.finish_step({"w": wrap(memory)}, 1, 2, max_norm=None, out={"w": out})
    assert out.tolist() == [1.5, 2]
    window = Accumulator({"w": 2}, 1, max_norm=None).step({"w": wrap(memory)}, 1, 2)
    assert window.gradients["w"].tolist() == [1.5, 2]
    totals = gradcoord.LossTotals()
    totals.add_terms(wrap(memory))
    assert (totals.loss_sum, memory.tolist()) == (7, [3, 4])


@pytest.mark.parametrize("wrap", SAFE.values(), ids=SAFE)
def test_array_that_says_that_it_can_be_written_is_clipped(wrap):
    memory = np.array([3.0, 4.0])
    assert gradcoord.clip([wrap(memory)], 2.5, 0).norm == 5
    assert memory.tolist() == [1.5, 2]


def test_empty_buffer_is_taken():
    assert gradcoord.clip([array.array("d"), np.ones(1)]).norm == 1


def test_tensor_that_shares_its_memory_until_a_write_is_clipped_alone():
    original = torch.tensor([3.0, 4.0])
    clone = original._lazy_clone()
    gradcoord.clip([clone], 2.5, 0)
    assert (original.tolist(), clone.tolist()) == ([3, 4], [1.5, 2])


def window_of(gradient):
    return Accumulator({"w": 2}, 1).step({"w": gradient}, 1, 1)


TAKERS = {
    "clip": lambda _, array: gradcoord.clip([np.ones(1), None, array]),
    "measure": lambda layout, array: layout.measure({"w": array}),
    "finish_step": lambda layout, array: layout.finish_step({"w": array}, 1, 2),
    "out": lambda layout, array: layout.clip({"w": np.ones(2)}, out={"w": array}),
    "accumulator": lambda _, array: window_of(array),
    "terms": lambda layout, array: layout.group.complete_loss(np.ones(2), array),
}


@pytest.mark.parametrize("take", TAKERS.values(), ids=TAKERS)
@pytest.mark.parametrize(("offset", "left"), [(0, 0), (0, 15), (6, 0), (6, 63)])
def test_tensor_whose_storage_was_freed_or_shrunk_is_refused(layout, take, offset, left):
    tensor = torch.ones(16, dtype=torch.float64)[offset : offset + 2]
    tensor.untyped_storage().resize_(8 * (offset + 2))
    take(layout, tensor)
    tensor.untyped_storage().resize_(left)
    with pytest.raises(gradcoord.ArgumentError, match=f"freed or shrunk, and has {left} of the"):
        take(layout, tensor)


def test_empty_view_of_freed_storage_is_taken():
    empty = torch.ones(8)[8:]
    empty.untyped_storage().resize_(0)
    assert gradcoord.clip([empty, torch.tensor([2.0])._neg_view()]).norm == 2


def noticed(tensor, call):
    """Whether autograd refuses a graph that saved the tensor before the call."""
    loss = (torch.ones_like(tensor, requires_grad=True) * tensor).sum()
    call(tensor)
    try:
        loss.backward()
    except RuntimeError as error:
        assert "modified by an inplace operation" in str(error)
        return True
    return False


def test_autograd_is_told_of_each_write_and_of_nothing_else(layout):
    def other(*values):
        return torch.tensor(values or (3.0, 4.0))

    writing = [
        lambda t: gradcoord.clip([np.ones(1), None, t]),
        lambda t: gradcoord.clip({"w": t}),
        lambda t: layout.clip({"w": t}, None, loss_scale=2),
        lambda t: layout.finish_step({"w": t}, 1, 2, max_norm=None),
        lambda t: layout.clip({"w": other()}, None, out={"w": t}),
        lambda t: layout.finish_step({"w": t, "good": other(1.0)}, 1, 2, out={"good": other(1.0)}),
    ]
    reading = [
        lambda t: gradcoord.clip([t], 100),
        lambda t: gradcoord.clip([t], write=False),
        lambda t: gradcoord.clip([t, other(np.nan)]),
        lambda t: layout.measure({"w": t}),
        lambda t: layout.finish_step({"w": t}, 1, 2, write=False),
        lambda t: layout.clip({"w": t}, out={"w": other()}),
        lambda t: layout.clip({"w": None}, out={"w": t}),
        window_of,
    ]
    assert [noticed(other(), call) for call in writing] == [True] * len(writing)
    assert [noticed(other(), call) for call in reading] == [False] * len(reading)


def test_autograd_is_told_when_an_accumulator_overwrites_its_gradients():
    accumulator = Accumulator({"w": 2}, 2)

    def step(_=None):
        return accumulator.step({"w": torch.ones(2)}, 1, 1)

    step()
    lent = step().gradients["w"]
    assert not noticed(lent, lambda _: accumulator.flush())
    assert noticed(lent, step) and noticed(lent, step)


def test_interrupt_in_a_producer_is_not_swallowed():
    class Interrupted(Silent):
        def __dlpack__(self, **_):
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        gradcoord.clip([Interrupted(np.ones(2))])
