"""Makes this process's Gloo groups behave as NCCL's do, with no GPU.

- A collective is only queued, on a thread that stands for the stream. The host blocks when it next
  touches one of its tensors, makes a read pass, or waits for the stream.
- A collective whose peer is gone hangs. An abort ends that wait with no exception, and leaves the
  tensors as they were. Only later collectives raise.
- The flight recorder learns that one has finished at the next, or at a poll once a second.
- With `card_only`, tensors on the CPU are refused. The meta device stands for the card.
"""

import collections
import dataclasses
import functools
import itertools
import pickle
import queue
import threading
import time

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

import gradcoord
from gradcoord.torch._clip.layouts import Layouts
from gradcoord.torch._ranks import breaking

c10d = torch._C._distributed_c10d
CARD = torch.device("meta")
POLL_S = 1.0
_numbers = itertools.count()


class OnCard(torch.Tensor):
    """Says that it is on the card, and keeps its elements in `held`."""

    @staticmethod
    def __new__(cls, held):
        tensor = torch.Tensor._make_wrapper_subclass(
            cls, held.shape, held.stride(), dtype=held.dtype, device=CARD
        )
        tensor.held = held
        return tensor

    @classmethod
    def __torch_dispatch__(cls, *_):
        raise AssertionError("the engine's mode runs every operation")


def tensors_in(values):
    return [each for each in tree_leaves(values) if isinstance(each, torch.Tensor)]


def memory_of(values):
    dense = (each for each in tensors_in(values) if each.layout is torch.strided)
    return {each.untyped_storage().data_ptr() for each in dense} - {0}


@dataclasses.dataclass
class Collective:
    group_name: str
    memory: set
    place: int
    number: int = dataclasses.field(default_factory=lambda: next(_numbers))
    entered_ns: int = dataclasses.field(default_factory=time.time_ns)
    finished: float | None = None


class Stream:
    """That of one set of communicators, from their first collective to their abort."""

    def __init__(self):
        self.id = next(_numbers)
        self.collectives = []
        self._entered = collections.Counter()
        self.is_aborted = False
        self.work_s = 0.0  # How long the card computes before each collective.
        self.changed = threading.Condition()
        self._queue = queue.SimpleQueue()
        threading.Thread(target=self._run, daemon=True).start()

    def add(self, group_name, operation, arguments):
        with self.changed:
            self.collectives = [each for each in self.collectives if each.finished is None]
            self._entered[group_name] += 1
            collective = Collective(group_name, memory_of(arguments), self._entered[group_name])
            self.collectives.append(collective)
        self._queue.put((collective, operation, arguments))

    def wait(self, memory=None):
        def is_free():
            pending = [each for each in self.collectives if each.finished is None]
            return self.is_aborted or not any(memory is None or memory & p.memory for p in pending)

        with self.changed:
            self.changed.wait_for(is_free)

    def abort(self):
        with self.changed:
            self.is_aborted = True
            self.changed.notify_all()

    def entries(self):
        last_poll = time.monotonic() // POLL_S * POLL_S
        return [
            {
                "record_id": each.number,
                "pg_id": self.id,
                "process_group": (each.group_name, ""),
                "time_created_ns": each.entered_ns,
                "retired": False,
                "is_p2p": False,
                "thread_id": "",
                "collective_seq_id": each.place,
                "profiling_name": "nccl:collective",
            }
            for each in self.collectives
            if each.finished is None or each.finished > last_poll
        ]

    def _run(self):
        while True:
            collective, operation, arguments = self._queue.get()
            time.sleep(self.work_s)
            copies = tree_map_only(torch.Tensor, lambda each: each.detach().clone(), arguments)
            try:
                dist.Work.unbox(tree_leaves(operation(*copies))[-1]).wait()
            except RuntimeError:
                return  # The peer is gone, and the collective never ends.
            with self.changed:
                if self.is_aborted:
                    return
                for tensor, copy in zip(tensors_in(arguments), tensors_in(copies), strict=True):
                    tensor.data.copy_(copy)
                collective.finished = time.monotonic()
                self.changed.notify_all()


class Engine(TorchDispatchMode):
    def __init__(self, card_only):
        super().__init__()
        self.card_only = card_only
        self.streams = [Stream()]
        self.aborted_groups = []

    def wait(self, memory=None):
        self.streams[-1].wait(memory)

    def is_idle(self):
        stream = self.streams[-1]
        return stream.is_aborted or all(each.finished is not None for each in stream.collectives)

    def abort(self, group):
        self.aborted_groups.append(group)
        self.streams[-1].abort()

    def dump(self, *_):
        return pickle.dumps({"entries": [e for each in self.streams for e in each.entries()]})

    def __torch_dispatch__(self, operation, types, arguments=(), keywords=None):
        if DTensor in types:
            return NotImplemented  # It comes back as an operation on the local tensors.
        if not {torch.Tensor, torch.nn.Parameter, OnCard}.issuperset(types):
            return operation(*arguments, **keywords or {})
        given, keywords = tensors_in(arguments), dict(keywords or {})
        is_on_card = bool(given) and isinstance(given[0], OnCard)
        if self.card_only and keywords.get("device") is not None:
            is_on_card, keywords["device"] = keywords["device"] == CARD, torch.device("cpu")
        plain = tree_map_only(OnCard, lambda each: each.held, arguments)
        if operation.namespace == "c10d":
            return self._queue(operation, arguments, plain)
        if not operation.is_view:
            self.wait(memory_of(plain))
        result = operation(*plain, **keywords)
        return tree_map_only(torch.Tensor, OnCard, result) if is_on_card else result

    def _queue(self, operation, arguments, plain):
        names = [each.name for each in operation._schema.arguments]
        group = dist.ProcessGroup.unbox(arguments[names.index("process_group")])
        if any(group is each for each in self.aborted_groups):
            raise dist.DistBackendError("NCCL communicator was aborted")
        if self.card_only and not all(isinstance(each, OnCard) for each in tensors_in(arguments)):
            raise RuntimeError("No backend type associated with device type cpu")
        if self.streams[-1].is_aborted:
            self.streams.append(Stream())
        self.streams[-1].add(group.group_name, operation, plain)
        done = torch.futures.Future()
        done.set_result(tensors_in(plain[0]))
        work = c10d._create_work_from_future(done).boxed()
        return work if len(operation._schema.returns) == 1 else (arguments[0], work)


def install(card_only=False):
    """For the rest of the process, on the calling thread."""
    engine = Engine(card_only)

    def after_waiting(owner, name):
        stock = getattr(owner, name)

        @functools.wraps(stock)
        def waiting(*arguments, **keywords):
            engine.wait()
            return stock(*(a.held if type(a) is OnCard else a for a in arguments), **keywords)

        setattr(owner, name, waiting)

    for name in ("finish_step", "clip", "measure"):
        stock = getattr(gradcoord.Layout, name)

        def read_pass(layout, gradients, *arguments, stock=stock, **keywords):
            if gradients:
                engine.wait()
            return stock(layout, gradients, *arguments, **keywords)

        setattr(gradcoord.Layout, name, read_pass)
    after_waiting(gradcoord, "clip")
    # The drop-in clip's own ways to the read pass.
    after_waiting(gradcoord._native.LoneStep, "clip")
    after_waiting(Layouts, "_clip")
    after_waiting(torch.Tensor, "tolist")
    after_waiting(torch.Tensor, "numpy")
    breaking.wait_for_stream, breaking.is_stream_idle = engine.wait, engine.is_idle
    c10d.ProcessGroupGloo.name = lambda _: "nccl"
    c10d._dump_fr_trace = c10d._dump_nccl_trace = engine.dump
    dist.ProcessGroup.abort = lambda group: engine.abort(group)
    if card_only:
        stock_backend = dist.ProcessGroup._get_backend
        dist.ProcessGroup._device_types = [CARD]
        dist.ProcessGroup._get_backend = lambda group, _: stock_backend(group, torch.device("cpu"))
    engine.__enter__()
    return engine
