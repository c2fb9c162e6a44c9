"""Runs one test body on a card, if there is one, and on the CPU.

With REHEARSE_GPU_TESTS=1, the bodies that are too slow to run on the CPU every time run there too.
"""

import contextlib
import os

import pytest
import torch

from stepper_support import Reference, batches, everyone, run_window, sgd, whole

needs_card = pytest.mark.skipif(not torch.cuda.is_available(), reason="it needs a GPU")

_CARD = pytest.param("cuda", marks=needs_card)
on_both = pytest.mark.parametrize("device", ["cpu", _CARD])
on_card = (
    on_both if os.environ.get("REHEARSE_GPU_TESTS") else pytest.mark.parametrize("device", [_CARD])
)

FLOATS = [torch.float16, torch.bfloat16, torch.float32, torch.float64]
TOLERANCE = 1e-4


def noise(*shape, dtype=torch.float32, seed=0):
    """On the CPU, with exponents that differ widely."""
    generator = torch.Generator().manual_seed(seed)
    values = torch.randn(shape, generator=generator, dtype=torch.float64)
    return (values * 2.0 ** torch.randint(-10, 4, shape, generator=generator)).to(dtype)


def same(values, expected):
    return values.dtype == expected.dtype and torch.equal(values.cpu(), expected.cpu())


@contextlib.contextmanager
def side_stream(device):
    """A stream that the default one does not wait for, and that is not waited for at the end."""
    if device == "cpu":
        yield
        return
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        yield


def late(values):
    """A copy that holds zeros until the current stream has spun for some 50 ms."""
    copy = torch.zeros_like(values)
    if values.is_cuda:
        torch.cuda.current_stream().synchronize()
        torch.cuda._sleep(100_000_000)
    return copy.copy_(values)


@contextlib.contextmanager
def torch_never_waits(device):
    """Makes torch raise wherever it would wait for a stream."""
    if device == "cpu":
        yield
        return
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


def backend_on(device):
    """Readies this process to be a rank on the first card, and returns the engine's name."""
    os.environ["LOCAL_RANK"] = "0"  # Or torch would bind a group to the card of its rank.
    if device == "cpu":
        return "gloo"
    # NCCL lets ranks share a card only if it takes them for different hosts.
    os.environ.update(NCCL_HOSTID=str(os.getpid()), NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")
    torch.cuda.set_device(0)
    return "nccl"


def moved(microbatches, device):
    return [tuple(tensor.to(device) for tensor in each) for each in microbatches]


def compare(reference, result, model, gradient_of=lambda parameter: parameter.grad):
    copies = {}
    for name, parameter in model.named_parameters():
        if parameter.requires_grad:
            copies[name] = torch.zeros(parameter.shape)
            copies[name].grad = whole(gradient_of(parameter)).cpu()
    reference.compare(result, copies, TOLERANCE)


def train(stepper, wrapped, model, device, rank=0, world_size=1):
    reference, optimizer = Reference(), sgd(model)
    for step in range(3):
        result = run_window(stepper, wrapped, moved(batches(step, rank), device))
        compare(reference.step(everyone(step, world_size)), result, model)
        reference.update(optimizer)
    return result.norm
