"""An elastic loop's checkpoints can be trusted, and its end can be told."""

import collections
import dataclasses
import enum
import errno
import itertools
import os
import pickle
import random
import shutil
import signal
import threading
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import gradcoord.torch
from gradcoord.torch._elastic import files, plain

from processes import wait_for

VERSION_1 = Path(__file__).parents[2] / "data" / "torch-checkpoint-v1"


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "saved"


@pytest.fixture
def alone(serve, folder):
    address, names = serve("--gather", "10ms").address, itertools.count()

    def run(train, **options):
        usual = {"address": address, "job": f"job{next(names)}", "checkpoint": folder}
        return gradcoord.torch.run_elastic(
            train, min_workers=1, max_workers=1, backend="gloo", **usual | options
        )

    return run


def counting(total, body=lambda step, weight: None):
    """Its weight is the number of steps. Returns that, and the steps that it took."""

    def train(epoch):
        model, taken = nn.Linear(1, 1, bias=False), []
        nn.init.zeros_(model.weight)
        optimizer = torch.optim.SGD(model.parameters(), 1)
        stepper = gradcoord.torch.Stepper(model, None)
        for step in epoch.steps(total, model=model, optimizer=optimizer):
            weight = model.weight.sum()
            stepper.backward(weight * (0 * weight.detach() - 1), 1)
            if stepper.finish().finite:
                optimizer.step()
            optimizer.zero_grad()
            taken.append(step)
            if body(step, model.weight):
                break
        return model.weight.item(), taken

    return train


def steps_in(folder):
    return [int(path.name[5:]) for path in sorted(folder.glob("step-*"))]


def test_break_saves_the_last_step(alone, folder):
    alone(counting(100, lambda step, _: step == 6))
    assert steps_in(folder) == [7] and alone(counting(8)) == (8, [7])


def test_break_before_the_update_saves_the_state_before_that_step(alone):
    def train(epoch):
        cursor = {"position": 0}
        for step in epoch.steps(9, cursor=cursor):
            cursor["position"] += 1
            if step == 4 and stops:
                break
        return cursor["position"]

    stops = True
    assert alone(train) == 5
    stops = False
    assert alone(train) == 9


def test_a_change_in_any_file_is_an_error(alone, folder, tmp_path):
    alone(counting(2))
    names = [path.name for path in (folder / "step-000000002").iterdir()]
    assert len(names) == 6
    for name, is_removed in itertools.product(names, [False, True]):
        copy = shutil.copytree(folder, tmp_path / f"{name}{is_removed}")
        path = copy / "step-000000002" / name
        data = bytearray(path.read_bytes())
        data[len(data) // 2] ^= 1
        path.unlink() if is_removed else path.write_bytes(data)
        with pytest.raises(gradcoord.ArgumentError, match=r"cannot read .*step-000000002.*Remove"):
            alone(counting(3), checkpoint=copy)


class Call:
    def __init__(self, *call):
        self.call = call

    def __reduce__(self):
        return self.call[0], self.call[1:]


@pytest.mark.parametrize("name", ["state.pickle", ".metadata", "skeleton"])
def test_version_1_is_read_without_running_what_it_names(alone, folder, tmp_path, name):
    step = shutil.copytree(VERSION_1, folder) / "step-000000003"
    data = pickle.dumps(Call(os.mkdir, str(tmp_path / "ran")))
    if name == "skeleton":
        name = "state.pickle"
        data = pickle.dumps(pickle.loads((step / name).read_bytes()) | {"skeleton": data})
    (step / name).write_bytes(data)
    with pytest.raises(gradcoord.ArgumentError, match="cannot read"):
        alone(counting(5))
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("protocol", [4, 5])
def test_plain_data_is_read_as_it_was_and_nothing_else(protocol):
    values = [
        collections.Counter([1, 1]),
        collections.defaultdict(list, a=[range(3), {1j}, b"x", Path("p")]),
        collections.deque([torch.float16, torch.Size([2]), torch.device("cpu")], 5),
        np.float32(1.5),
    ]
    assert plain.loads(pickle.dumps(values, protocol)) == values
    grid = np.arange(12, dtype=">i2").reshape(3, 4)
    for array in (grid, grid.T, grid[:, ::2], np.array(["a", "bc"]), np.array(True)):
        once = plain.loads(pickle.dumps(array, protocol))
        np.testing.assert_array_equal(plain.loads(pickle.dumps(once, 5)), array)
    for tensor in (torch.ones(0), torch.arange(6).view(2, 3).T, torch.ones(3, dtype=torch.uint16)):
        assert plain.loads(pickle.dumps(tensor, protocol)).tolist() == tensor.tolist()
    sparse = torch.eye(2).to_sparse()
    assert plain.loads(pickle.dumps(sparse, protocol)).to_dense().equal(torch.eye(2))
    for value in (np.array([None]), Call(getattr, dict, "mro"), Call(eval, "1")):
        with pytest.raises(plain.NotPlain):
            plain.loads(pickle.dumps(value, protocol))


class Phase(enum.Enum):
    WARM = 1


def test_a_class_in_the_state_must_be_admitted_before_training(alone):
    def train(epoch):
        state = {"phase": Phase.WARM}
        return list(epoch.steps(total, state=state)), state

    total = 1
    with pytest.raises(gradcoord.ArgumentError, match=r"`state` could not.*Phase.*safe_globals"):
        alone(train)
    with torch.serialization.safe_globals([Phase]):
        alone(train)
        total = 2
        assert alone(train) == ([1], {"phase": Phase.WARM})


@dataclasses.dataclass
class Totals:
    tokens: int = 0


def test_numbers_tensors_and_generators_are_state(alone, tmp_path):
    def run(total, **options):
        def train(epoch):
            state = {"best": {"loss": 9.0}, "totals": Totals(), "drawn": [], "sum": torch.zeros(2)}
            state |= {"a": random.Random(1), "b": np.random.default_rng(2)}
            state |= {"c": np.random.RandomState(3), "d": torch.Generator().manual_seed(4)}
            for _ in epoch.steps(total, **state):
                state["drawn"] += [state[name].random() for name in "abc"]
                state["best"]["loss"] /= 2
                state["totals"].tokens += 5
                state["sum"] += torch.rand(2, generator=state["d"])
            return state["best"], state["totals"], state["drawn"], state["sum"].tolist()

        return alone(train, **options)

    run(2)
    assert run(4) == run(4, checkpoint=None)


def test_tensors_of_any_form_come_back_from_memory_that_is_used_again_or_outgrown(alone, folder):
    def made(step):
        size = [300, 5, 70_000][step]
        whole = torch.arange(2 * size).view(2, size) + step
        odd = {"turned": whole.t(), "bytes": whole[0, :3].to(torch.uint8), "none": whole[:0]}
        return odd | {"scalar": torch.tensor(step + 1j), "half": whole[1].bfloat16()}

    class Holder:
        def state_dict(self):
            return self.state

        def load_state_dict(self, state):
            self.state = state

    def run(total):
        def train(epoch):
            (holder := Holder()).state = {}
            for step in epoch.steps(total, holder=holder):
                holder.state = made(step)
                if step > 0:  # So that the last one's memory is free.
                    wait_for(lambda: step in steps_in(folder))  # noqa: B023
            return holder.state

        return alone(train, checkpoint_every=1, keep=3)

    run(3)
    for step in (3, 2, 1):
        torch.testing.assert_close(run(step), made(step - 1), rtol=0, atol=0)
        shutil.rmtree(folder / f"step-{step:09}")


def test_a_diverged_run_keeps_its_last_good_checkpoint(alone, folder, caplog):
    def diverge(step, weight):
        if step == 4:
            weight.data.fill_(float("nan"))

    alone(counting(12, diverge), checkpoint_every=2, keep=1)
    assert steps_in(folder) == [4] and "training has diverged" in caplog.text
    assert alone(counting(5)) == (5, [4])


def test_training_goes_on_while_the_disk_is_busy(alone, folder, monkeypatch):
    ready, write = threading.Event(), files.write_part
    monkeypatch.setattr(files, "write_part", lambda *given: (ready.wait(60), write(*given)))

    def body(step, _):
        if step == 29:
            assert not steps_in(folder)
            ready.set()

    alone(counting(30, body), checkpoint_every=2, keep=100)
    assert steps_in(folder) == [*range(2, 17, 2), 30]
    for step in steps_in(folder)[1:]:
        shutil.rmtree(folder / f"step-{step:09}")
    assert alone(counting(3)) == (3, [2])  # It has the state of its own step.


def test_a_full_disk_is_waited_out_but_not_for_ever(alone, folder, monkeypatch, caplog):
    failures, save = [], torch.save

    def full(*given):
        if len(failures) < limit:
            failures.append(1)
            raise OSError(errno.ENOSPC, "No space left on device")
        save(*given)

    monkeypatch.setattr(torch, "save", full)
    limit = 3
    assert alone(counting(5), checkpoint_every=2)[0] == 5
    assert steps_in(folder) == [5] and "No space left" in caplog.text
    limit = 10**6
    with pytest.raises(gradcoord.ArgumentError, match=r"step-000000006.*No space left"):
        alone(counting(6), timeout=1)
    assert [path.name for path in folder.iterdir()] == ["step-000000005"]


def _hold(own, options):
    def wait(step, _):
        print("training")
        wait_for((own / "go on").exists)

    gradcoord.torch.run_elastic(counting(2, wait), backend="gloo", **options)


def test_a_folder_belongs_to_one_live_run(alone, pool, serve, folder):
    options = {"address": serve().address, "min_workers": 1, "max_workers": 1}
    owner = pool.add(_hold, options | {"checkpoint": folder})
    owner.wait_for_output("training")
    with pytest.raises(gradcoord.ArgumentError, match="in use by another run"):
        alone(counting(5))
    (owner.folder / "go on").touch()
    assert owner.wait() == 0 and alone(counting(3)) == (3, [2])


def test_the_programs_handler_runs_once_the_state_is_safe(alone, folder, caplog):
    seen = []
    earlier = signal.signal(signal.SIGTERM, lambda *_: seen.append(steps_in(folder)))
    try:
        stop = counting(9, lambda step, _: step == 2 and signal.raise_signal(signal.SIGTERM))
        assert alone(stop) is None and gradcoord.torch.was_preempted()
    finally:
        signal.signal(signal.SIGTERM, earlier)
    assert seen == [[4]] and "training has not finished" in caplog.text
    assert alone(counting(5)) == (5, [4]) and not gradcoord.torch.was_preempted()


SCRIPT = """
import atexit, signal, sys
atexit.register(print, "the last handler")
import gradcoord.torch

def train(epoch):
    for step in epoch.steps(5):
        signal.raise_signal(signal.SIGTERM)

pool = {"min_workers": 1, "max_workers": 1, "address": sys.argv[1]}
gradcoord.torch.run_elastic(train, backend="gloo", **pool)
print("after")
sys.exit(eval(sys.argv[2]))
"""


@pytest.mark.parametrize(("given", "status"), [(None, 143), (3, 3)])
def test_a_script_that_did_not_finish_exits_as_terminated(serve, python, given, status):
    script = python(SCRIPT, serve().address, str(given))
    assert (script.wait(), script.stdout) == (status, "after\nthe last handler\n"), script
    assert "training has not finished" in script.stderr


def _adam(model):
    return torch.optim.Adam(model.parameters(), 0.1)


def _update(model, optimizer, step):
    model(torch.tensor([[step + 1.0], [2.0]])).square().sum().backward()
    optimizer.step()
    optimizer.zero_grad()


def after_commit(epoch, total, stop):
    model, seen = nn.Linear(1, 1), []
    optimizer = _adam(model)
    for step in epoch.steps(total, model=model, optimizer=optimizer, seen=seen):
        _update(model, optimizer, step)
        epoch.commit()
        seen.append(torch.rand(()).item())
        if step + 1 == stop:
            break
    return model.weight.item(), seen


def in_containers(epoch, total, stop):
    models, bare, history = (
        [nn.Linear(1, 1), nn.Linear(1, 1)],
        torch.ones(1, requires_grad=True),
        [],
    )
    optimizers = {"pair": tuple(map(_adam, models)), "bare": torch.optim.Adam([bare], 0.1)}
    zero = torch.zeros(())
    log = {"history": history, "sum": zero, "last": zero}
    for step in epoch.steps(total, models=models, optimizers=optimizers, bare=[bare], log=log):
        for model, optimizer in zip(models, optimizers["pair"], strict=True):
            _update(model, optimizer, step)
        _update(bare.mul, optimizers["bare"], step)
        history.append(step)
        log["sum"], log["last"] = log["sum"] + log["last"], bare.sum()
        if step + 1 == stop:
            break
    return [each.weight.item() for each in models], bare.item(), history, log["sum"].item()


def accumulating(epoch, total, stop):
    model, cursor = nn.Linear(1, 1), {"rows": 0}
    optimizer = _adam(model)
    for step in epoch.steps(total, model=model, optimizer=optimizer, cursor=cursor):
        cursor["rows"] += 1
        model(torch.rand(1) * cursor["rows"]).square().sum().backward()
        if step % 4 == 3:
            optimizer.step()
            optimizer.zero_grad()
        if step + 1 == stop:
            break
    return model.weight.item(), cursor


def exporting(epoch, total, stop):
    model = nn.Linear(1, 1)
    optimizer = _adam(model)
    for step in epoch.steps(total, model=model, optimizer=optimizer):
        _update(model, optimizer, step)
        if step + 1 == stop:
            break
    weight = model.weight.item()
    nn.init.zeros_(model.weight)
    return weight


@pytest.mark.parametrize("first", [(6, None), (12, 6)], ids=["ended", "broken"])
@pytest.mark.parametrize("loop", [after_commit, in_containers, accumulating, exporting])
def test_resumed_run_ends_as_an_undisturbed_one(alone, folder, loop, first):
    def run(*limits, **options):
        torch.manual_seed(0)
        return alone(lambda epoch: loop(epoch, *limits), **options)

    run(*first, checkpoint_every=3)
    assert steps_in(folder)[-1] == (4 if loop is accumulating else 6)
    assert run(12, None) == run(12, None, checkpoint=None)


def test_nan_in_batch_statistics_evicts_no_good_checkpoint(alone, folder):
    def train(epoch):
        model = nn.BatchNorm1d(1)
        for step in epoch.steps(12, model=model):
            model(torch.tensor([[1.0], [torch.nan if step == 4 else 2.0]]))

    alone(train, checkpoint_every=2)
    assert steps_in(folder) == [2, 4, 10, 12]
