"""The package's queued steps, with torch's CPU tensors passed off as an emulated GPU's.

torch's own operations run at once, outside the stream. So a test holds the stream during a call,
and lets it run dry before torch looks at anything.
"""

import contextlib
import importlib
import time

import pytest
import torch
from emulated_extension import emulation, gradcoord

gt = importlib.import_module("gradcoord.torch")
STREAM = emulation.new_stream(0)
emulation.run_behind_host(STREAM)


def run_dry():
    emulation.set_held(STREAM, False)
    deadline = time.monotonic() + 60
    while not emulation.is_idle(STREAM):
        assert time.monotonic() < deadline, "the stream was left waiting"
        time.sleep(0.001)


@contextlib.contextmanager
def on_busy_gpu():
    """The block must queue work, and not wait for it."""
    capsule, *types = gradcoord._arrays.torch_exchange()
    exchange = emulation.on_gpu(capsule), *types
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("gradcoord._arrays.torch_exchange", lambda: exchange)
        patch.setattr("gradcoord._arrays.torch_stream", lambda _: STREAM)
        patch.setattr("gradcoord.torch._scalars.Scalars.is_queued", lambda _: True)
        emulation.set_held(STREAM, True)
        emulation.take_waits()
        try:
            yield
            assert emulation.take_waits() == 0 and not emulation.is_idle(STREAM)
        finally:
            run_dry()


def holding(seed=0):
    """In float64, whose norm is a view of what the stream writes."""
    torch.manual_seed(seed)
    parameters = [torch.zeros(n, dtype=torch.float64, requires_grad=True) for n in (0, 5, 3000, 2)]
    for each in parameters[:-1]:
        each.grad = torch.randn_like(each)
    return parameters


def same_gradients(these, those):
    pairs = [(a.grad, b.grad) for a, b in zip(these, those, strict=True)]
    return all(b is None if a is None else torch.equal(a, b) for a, b in pairs)


@pytest.mark.parametrize("max_norm", [0.5, 1e9, float("inf")])
@pytest.mark.parametrize("listed_twice", [False, True])
def test_clip_of_plain_tensors_does_not_wait_and_has_the_cpus_bits(max_norm, listed_twice):
    expected, given = holding(), holding()
    wanted, version = gt.clip_grad_norm_(expected, max_norm), given[1].grad._version
    with on_busy_gpu():
        norm = gt.clip_grad_norm_(given * (1 + listed_twice), max_norm)
    assert norm == wanted and norm.dim() == 0 and same_gradients(given, expected)
    assert given[1].grad._version > version
