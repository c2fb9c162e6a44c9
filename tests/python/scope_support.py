"""What the tests of the guard, the scope and the experts share."""

import contextlib
import types

import torch
import torch.distributed as dist

import gradcoord


class Boom(Exception):
    pass


class FailInBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx, value, fail):
        ctx.fail = fail
        return value.clone()

    @staticmethod
    def backward(ctx, gradient):
        if ctx.fail:
            raise Boom("on purpose")
        return gradient, None


@contextlib.contextmanager
def caught():
    """Keeps a gradcoord error, and the name of its cause, which pickling would lose."""
    result = types.SimpleNamespace(error=None, cause=None)
    try:
        yield result
    except gradcoord.Error as error:
        result.error = error
        result.cause = error.__cause__ and type(error.__cause__).__name__


def engine_sum():
    """1 + 2 + ... over the default process group."""
    total = torch.tensor(dist.get_rank() + 1)
    dist.all_reduce(total)
    return int(total)


def rebuild_engine(store):
    rank, world_size = dist.get_rank(), dist.get_world_size()
    dist.destroy_process_group()
    dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=world_size)
