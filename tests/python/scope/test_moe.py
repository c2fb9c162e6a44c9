"""examples/moe on three float32 processes, against one float64 process on the whole batch."""

import copy
import dataclasses
import itertools
import re
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from gradcoord import Shard
from gradcoord.torch import Scope, Stepper, default_job

from launcher import torchrun
from moe_reference import reference
from ranks import run_ranks
from scope_support import caught

EXAMPLE = Path(__file__).parents[3] / "examples" / "moe"
sys.path.insert(0, str(EXAMPLE))

import moe_data  # noqa: E402
import moe_model  # noqa: E402

WORLD = 3
CONFIG = moe_model.Config(vocabulary=17, context=12, width=8, heads=2, streams=3)
COEFFICIENT = 0.3
MAX_NORM = 0.25
TOLERANCE = 1e-5

_generator = torch.Generator().manual_seed(1)
DOCUMENTS = [
    torch.randint(CONFIG.vocabulary, (length,), generator=_generator).tolist()
    for length in (12, 3, 0, 7, 1, 9, 2, 11)
]
# Where each rank's documents begin and end, and the experts that the router shuns.
SITUATIONS = {
    "uneven": ((0, 5, 6, 8), ()),
    "empty rank": ((0, 3, 3, 8), ()),
    "idle expert": ((0, 5, 6, 8), (2,)),
    "empty rank with idle experts": ((0, 0, 2, 8), (0, 1)),
}
CASES = list(itertools.product(SITUATIONS, ["padded", "packed"], ["mean", "stepper"]))


def make_model(idle=()):
    torch.manual_seed(0)
    model = moe_model.LanguageModel(CONFIG)
    with torch.no_grad():
        for block in model.blocks:
            block.mixture.router.bias[list(idle)] = -6
    return model


def make_batch(rank, situation, form):
    cuts, _ = SITUATIONS[situation]
    return getattr(moe_data, form)(DOCUMENTS[cuts[rank] : cuts[rank + 1]])


def by_mean(model):
    """mean() and then clip, with the layout and the sum of the copies written by hand."""
    job = default_job()
    parameters = dict(model.named_parameters())
    copies = [name for name in parameters if name != "embedding" and ".experts." not in name]
    table = (CONFIG.vocabulary, CONFIG.width)
    layout = job.declare(
        Shard(name, table, job.rank, WORLD, elements=parameter.numel())
        if name == "embedding"
        else Shard(name, parameter.shape, replicas=WORLD if name in copies else 1)
        for name, parameter in parameters.items()
    )

    def step(batch):
        with Scope() as scope:
            completed = scope.complete(model(batch, scope, COEFFICIENT))
            completed.mean().backward()
        flat = torch.cat([parameters[name].grad.flatten() for name in copies])
        dist.all_reduce(flat)
        sums = flat.split([parameters[name].numel() for name in copies])
        for name, total in zip(copies, sums, strict=True):
            parameters[name].grad.copy_(total.view_as(parameters[name]))
        result = layout.clip({name: each.grad for name, each in parameters.items()}, MAX_NORM)
        return completed.global_mean(), result.norm

    return step


def by_stepper(model):
    stepper = Stepper(model, max_norm=MAX_NORM, distinct=moe_model.DISTINCT, summed=["*"])

    def step(batch):
        with Scope() as scope:
            terms = model(batch, scope, COEFFICIENT)
            stepper.backward(scope.complete(terms.sum()), terms.weight())
        result = stepper.finish()
        return result.loss, result.norm

    return step


def one_case(rank, model, step, situation, form):
    """A batch whose objective raises on rank 2, and then a good one."""
    model.zero_grad()
    model.load_state_dict(make_model(SITUATIONS[situation][1]).state_dict())
    batch = make_batch(rank, situation, form)
    bad = dataclasses.replace(batch, labels=torch.full_like(batch.labels, CONFIG.vocabulary))
    with caught() as found:
        step(bad if rank == 2 else batch)
    found.loss, found.norm = step(batch)
    found.weights = copy.deepcopy(model.state_dict())
    found.gradients = copy.deepcopy({name: each.grad for name, each in model.named_parameters()})
    return found


def every_case(rank):
    models = {"mean": make_model(), "stepper": make_model()}
    steps = {"mean": by_mean(models["mean"]), "stepper": by_stepper(models["stepper"])}
    return {
        (situation, form, way): one_case(rank, models[way], steps[way], situation, form)
        for situation, form, way in CASES
    }


@pytest.fixture(scope="module")
def results():
    by_rank = run_ranks(every_case, WORLD)
    return {case: [each[case] for each in by_rank] for case in CASES}


@pytest.fixture(scope="module")
def references(results):
    found = {}
    for situation in SITUATIONS:
        ranks = results[situation, "padded", "mean"]
        weights = {name: value for each in ranks for name, value in each.weights.items()}
        weights["embedding"] = torch.cat([each.weights["embedding"] for each in ranks])
        found[situation] = reference(CONFIG, weights, DOCUMENTS, COEFFICIENT, MAX_NORM)
    return found


@pytest.mark.parametrize("case", CASES, ids="-".join)
def test_loss_norm_and_clipped_gradients_are_those_of_the_whole_batch(results, references, case):
    loss, norm, gradients = references[case[0]]
    assert norm > MAX_NORM
    errors = {"loss": 0, "norm": 0, "gradient": 0}
    for rank, found in enumerate(results[case]):
        errors["loss"] = max(errors["loss"], abs(found.loss / loss - 1))
        errors["norm"] = max(errors["norm"], abs(found.norm / norm - 1))
        assert found.loss == pytest.approx(loss, rel=TOLERANCE)
        assert found.norm == pytest.approx(norm, rel=TOLERANCE)
        for name, gradient in found.gradients.items():
            expected = gradients[name]
            if expected is None:
                assert gradient is None, name
                continue
            if name == "embedding":
                expected = expected.tensor_split(WORLD)[rank]
            error = float((gradient - expected).norm() / expected.norm())
            assert error < TOLERANCE, name
            errors["gradient"] = max(errors["gradient"], error)
    print(*(f"{name} {error:.1e}" for name, error in errors.items()))


@pytest.mark.parametrize("case", CASES, ids="-".join)
def test_idle_experts_get_no_gradient(results, case):
    gradients = {name: value for each in results[case] for name, value in each.gradients.items()}
    for layer, expert in itertools.product(range(CONFIG.layers), SITUATIONS[case[0]][1]):
        assert gradients[f"blocks.{layer}.mixture.experts.{expert}.0.weight"] is None
    assert all(".experts." in name for name, value in gradients.items() if value is None)


@pytest.mark.parametrize("case", CASES, ids="-".join)
def test_an_objective_that_raises_on_one_rank_is_named_on_all(results, case):
    for found in results[case]:
        assert (found.error.ranks, found.error.stage) == ([2], "objective")
        assert "the objective raised" in str(found.error)
    assert [found.cause for found in results[case]] == [None, None, "ArgumentError"]


def test_the_mixing_matrix_is_doubly_stochastic():
    logits = torch.randn(50, 4, 4, generator=torch.Generator().manual_seed(0)) / 2 + 1000
    mix = moe_model.sinkhorn(logits, CONFIG.sinkhorn_iterations)
    assert mix.min() > 0
    for dim in (1, 2):
        torch.testing.assert_close(mix.sum(dim), torch.ones(50, 4))


def test_the_script_trains_under_torchrun(tmp_path):
    text = tmp_path / "text"
    text.write_text("the cat sat on the mat\nthe dog sat on the log\n")
    output = torchrun(EXAMPLE / "train.py", text, "--steps=8", "--batch=3", "--packed")
    losses = [float(loss) for loss in re.findall(r"loss (\S+)", output)]
    assert len(losses) == 8
    assert losses[-1] < 0.7 * losses[0]
