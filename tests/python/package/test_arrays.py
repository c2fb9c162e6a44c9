"""Only an array whose library says that it can be written is written. Any may be read."""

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


def test_interrupt_in_a_producer_is_not_swallowed():
    class Interrupted(Silent):
        def __dlpack__(self, **_):
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        gradcoord.clip([Interrupted(np.ones(2))])
