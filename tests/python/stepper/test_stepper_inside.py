"""Loss terms, and norms and limits by group, against one float64 process."""

import math

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.pipelining import PipelineStage, ScheduleGPipe
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel as Ddp

import gradcoord
from gradcoord.torch import Stepper

from ranks import run_ranks
from stepper_support import (
    TOLERANCE,
    VOCABULARY,
    WIDTH,
    Block,
    Model,
    batch,
    batches,
    everyone,
    failure_of,
    loss_and_weight,
    relative,
    run_window,
    sgd,
    whole,
)

LIMITS = {"blocks.*": 0.01, "head.*": 1e3, "gain": None, "*": 0.02}
NORMS = {"first": "blocks.0.*", "ends": ["embed.*", "head.weight", "head.*"], "all": "*"}
# Written out apart from the patterns, as the beginnings of names.
IN_LIMIT = {"blocks.*": ("blocks.",), "head.*": ("head.",), "gain": ("gain",)}
IN_LIMIT["*"] = ("embed.", "norm.")
IN_NORM = {"first": ("blocks.0.",), "ends": ("embed.", "head."), "all": ("",)}


@pytest.fixture(scope="module")
def job():
    with gradcoord.connect(world_size=1) as alone:
        yield alone


def paired(labels):
    """The rows that count in the second term. Many microbatches have none."""
    return labels[:, 0] > 3


def weights_of(each):
    weights = {"tokens": (each[1] != -100).sum(), "pairs": paired(each[1]).sum(), "never": 0}
    return {term: weight for term, weight in weights.items() if weight or term != "pairs"}


def terms_of(logits, labels):
    """A term with no weight is NaN, with a NaN derivative."""
    rows = nn.functional.softplus(logits[:, 0, 0] - logits[:, 1, 1]) * paired(labels)
    count = paired(labels).sum()
    return {
        "tokens": loss_and_weight(logits, labels)[0],
        "pairs": 0.1 * rows.sum() / count * count,
        "never": (logits[0, 0, 0] * 0) / torch.zeros(()),
    }


class Expected:
    """One process in float64, with nothing of gradcoord's."""

    def __init__(self, model, microbatches, in_limit=IN_LIMIT, limits=LIMITS):
        model.zero_grad()
        self.losses, self.weights, total = {"never": 0.0}, {"never": 0.0}, 0
        for term in ("tokens", "pairs"):
            having = [each for each in microbatches if weights_of(each).get(term)]
            self.weights[term] = float(sum(weights_of(each)[term] for each in having))
            loss = sum(terms_of(model(x), y)[term] for x, y in having) / self.weights[term]
            self.losses[term], total = loss.item(), total + loss
        total.backward()
        self.raw = {n: p.grad.clone() for n, p in model.named_parameters() if p.grad is not None}
        self.coefficients = {
            pattern: min(1, (limit or math.inf) / (self.norm(in_limit[pattern]) + 1e-6))
            for pattern, limit in limits.items()
        }
        self.gradients = {name: model.get_parameter(name).grad for name in self.raw}
        for name, gradient in self.gradients.items():
            (pattern,) = (p for p in limits if name.startswith(in_limit[p]))
            gradient *= self.coefficients[pattern]

    def norm(self, starts):
        return math.sqrt(sum(g.square().sum() for n, g in self.raw.items() if n.startswith(starts)))

    def compare(self, result, parameters):
        close = {"rel": TOLERANCE, "abs": 0}
        assert result.ok and result.clipped and result.weights == self.weights
        assert result.losses == pytest.approx(self.losses, **close)
        assert result.loss == pytest.approx(sum(self.losses.values()), **close)
        assert result.norm == pytest.approx(self.norm(""), **close)
        assert result.coefficients == pytest.approx(self.coefficients, **close)
        for name, parameter in parameters.items():
            if name in self.gradients:
                assert relative(whole(parameter.grad), self.gradients[name]) <= TOLERANCE, name


def feed(stepper, model, microbatches, way):
    if way == "announce":
        own = [weights_of(each) for each in microbatches]
        stepper.announce({t: sum(w.get(t, 0) for w in own) for t in ("tokens", "pairs", "never")})
    for each in stepper.window(microbatches, weights=None if way == "announce" else weights_of):
        terms = terms_of(model(each[0]), each[1])
        if way == "backward":
            stepper.backward(terms)
        elif way == "record":
            stepper.record({t: terms[t] for t in weights_of(each)}).backward()
        else:
            stepper.backward(terms, weights_of(each), {"tokens": len(each[0])})


def train(rank):
    results = []
    for engine in ("ddp", "fsdp"):
        model, reference = Model(), Model(torch.float64)
        for part in [*model.blocks, model] if engine == "fsdp" else ():
            fully_shard(part)
        wrapped = Ddp(model) if engine == "ddp" else model
        stepper = Stepper(wrapped, LIMITS, norms=NORMS, loss_scale=8.0)
        for step, way in enumerate(("backward", "record", "announce")):
            counts = [3, 2, 0 if step == 0 else 1] if engine == "ddp" else [3, 3, 3]
            data = [batches(step, each, count) for each, count in enumerate(counts)]
            expected = Expected(reference, [each for window in data for each in window])
            stepper.norms = "parameters" if step == 1 else NORMS
            feed(stepper, wrapped, data[rank], way)
            result = stepper.finish_async().result() if step == 2 else stepper.finish()
            expected.compare(result, dict(model.named_parameters()))
            groups = {n: n for n, _ in model.named_parameters()} if step == 1 else IN_NORM
            norms = {name: expected.norm(starts) for name, starts in groups.items()}
            assert result.norms == pytest.approx(norms, rel=TOLERANCE, abs=0)
            assert step == 1 or result.norms["all"] == result.norm
            assert step != 2 or result.count == sum(len(x) for window in data for x, _ in window)
            results.append(result)
            sgd(model, reference).step()
        stepper.close()
    return results, disagree(rank)


def disagree(rank):
    model = Ddp(Model())
    stepper = Stepper(model, 0.05)

    def step(weights, terms):
        for each in stepper.window(batches(0, rank, 1), weights=lambda _: weights):
            loss_sum = loss_and_weight(model(each[0]), each[1])[0]
            stepper.backward(dict.fromkeys(terms, loss_sum) if terms else loss_sum)
        return stepper.finish()

    odd = rank == 1
    found = [
        failure_of(step, {"a": 1, "pair" if odd else "pairs": 1}, ["a"]),
        failure_of(step, 1 if odd else {"a": 1}, ["a"]),
        failure_of(step, {"a": 1}, ["b" if odd else "a"]),
        failure_of(step, {"a": 1, "b": 2}, ["a"] if odd else ["a", "b"]),
    ]
    assert step({"a": 1} if odd else {"a": 1, "b": 2}, ["a", "b"]).weights == {"a": 3, "b": 4}
    assert run_window(stepper, model, batches(0, rank)).losses == {}
    stepper.norms = {"x": "head.*", "y": "nothing.*"}
    found.append(failure_of(run_window, stepper, model, batches(0, rank)))
    stepper.norms = {"x": "module.gain" if odd else "gain"}
    return [*found, failure_of(run_window, stepper, model, batches(0, rank))]


def test_ddp_and_fsdp_match_one_process_and_ranks_that_disagree_are_named():
    (results, failures), *others = run_ranks(train, 3)
    assert all(each == (results, failures) for each in others)
    expected = [
        ("ArgumentError", [1], 'gave "a", "pair", but rank 0'),
        ("ArgumentError", [1], "gave one number"),
        ("ArgumentError", [1], "the terms ['b'], but the window's `weights` are those of ['a']"),
        ("ArgumentError", [1], 'weight of 0 in term "b", but 2 was announced'),
        ("LayoutError", [0, 1, 2], '"nothing.*", which matches no parameter on any rank'),
        ("OrderError", [1], "x=module.gain"),
    ]
    for (kind, message, ranks), (*wanted, words) in zip(failures, expected, strict=True):
        assert [kind, list(ranks)] == wanted and words in message, message


class TwoHeads(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.trunk, self.a, self.b = nn.Linear(3, 3), nn.Linear(3, 2), nn.Linear(3, 1)

    def forward(self, x):
        return {
            "a": self.a(self.trunk(x)).square().sum(),
            "b": self.b(self.trunk(x)).square().sum(),
        }


def lack_a_head(rank):
    """One rank never has the second term, and the other not in the microbatch that syncs."""
    rows = torch.arange(12.0).reshape(4, 1, 3) / 10
    data = [[(rows[0], "a"), (rows[1], "a")], [(rows[2], "ab"), (rows[3], "a")]]
    reference = TwoHeads().double()
    (reference(rows.double())["a"] / 4 + reference(rows[2].double())["b"]).backward()
    for wrap in (Ddp, fully_shard):
        wrapped = wrap(model := TwoHeads())
        stepper = Stepper(wrapped, None)
        for x, terms in stepper.window(data[rank], weights=lambda each: dict.fromkeys(each[1], 1)):
            stepper.backward({term: loss for term, loss in wrapped(x).items() if term in terms})
        assert stepper.finish().weights == {"a": 4, "b": 1}
        for own, expected in zip(model.parameters(), reference.parameters(), strict=True):
            assert relative(whole(own.grad), expected.grad) <= TOLERANCE


def test_rank_may_lack_the_only_term_that_reaches_some_parameters():
    run_ranks(lack_a_head, 2, timeout=60)


def pipeline_layers():
    torch.manual_seed(0)
    embed, head = nn.Embedding(VOCABULARY, WIDTH), nn.Linear(WIDTH, VOCABULARY, bias=False)
    head.weight = embed.weight
    return [embed, Block(), Block(), head]


def train_pipeline(rank):
    """Each stage holds part of a group, and a pattern knows the tie by one stage's name only."""
    module = nn.Sequential(*pipeline_layers()[2 * rank : 2 * rank + 2])
    stage = PipelineStage(module, rank, 2, torch.device("cpu"), group=dist.group.WORLD)
    schedule = ScheduleGPipe(stage, 4, lambda out, y: (terms_of(out, y), weights_of((None, y))))
    stepper = Stepper(
        schedule,
        {"stage1.1.weight": 0.01, "*": 0.02},
        norms={"up": "*.up.*", "last": "stage1.*"},
        tied=[("stage0.0.weight", "stage1.1.weight")],
    )
    data = [batch(0, 0, index, rows=8) for index in range(2)]
    for x, y in stepper.window(data, weights=weights_of if rank else lambda _: {}):
        schedule.step(*([] if rank else [x]), target=y if rank else None)
    result = stepper.finish()
    in_limit = {"stage1.1.weight": ("0.",), "*": ("1.", "2.")}
    whole_model = nn.Sequential(*pipeline_layers()).double()
    expected = Expected(whole_model, data, in_limit, stepper.max_norm)
    named = {f"{(int(n[0]) + 2 * rank) % 3}{n[1:]}": p for n, p in module.named_parameters()}
    expected.compare(result, named)
    norms = {"up": expected.norm(("1.up.", "2.up.")), "last": expected.norm(("2.", "0."))}
    assert result.norms == pytest.approx(norms, rel=TOLERANCE)
    return result


def train_in_two_dimensions(rank):
    """Under tensor parallelism two ranks report each loss. Under HSDP two hold each shard."""
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("data", "model"))
    for is_hybrid, place, places in ((True, rank, 4), (False, rank // 2, 2)):
        model = Model()
        for block in () if is_hybrid else model.blocks:
            plan = {"up": ColwiseParallel(), "down": RowwiseParallel()}
            parallelize_module(block, mesh["model"], plan)
        fully_shard(model, mesh=mesh if is_hybrid else mesh["data"])
        with Stepper(model, LIMITS, norms=NORMS, loss_scale=4.0) as stepper:
            feed(stepper, model, batches(1, place), "backward")
            result, expected = stepper.finish(), Expected(Model(torch.float64), everyone(1, places))
        expected.compare(result, dict(model.named_parameters()))
        norms = {name: expected.norm(starts) for name, starts in IN_NORM.items()}
        assert result.norms == pytest.approx(norms, rel=TOLERANCE, abs=0)


def test_hsdp_and_tensor_parallelism_match_one_process():
    run_ranks(train_in_two_dimensions, 4)


def test_pipeline_matches_one_process():
    first, last = run_ranks(train_pipeline, 2)
    assert first == last


@pytest.mark.parametrize("finish", ["finish", "finish_async"])
def test_fused_optimizer_and_grad_scaler_apply_each_groups_factor_once(job, finish):
    model, reference = Model(), Model(torch.float64)
    optimizer, scaler = sgd(model, fused=True), torch.amp.GradScaler("cpu", init_scale=64.0)
    stepper = Stepper(model, LIMITS, optimizer=optimizer, fused=True, loss_scale=scaler, job=job)
    before = {name: each.detach().double() for name, each in model.named_parameters()}
    expected = Expected(reference, everyone(0, 2))
    feed(stepper, model, everyone(0, 2), "backward")
    getattr(stepper, finish)()
    scaler.step(optimizer)
    for name, gradient in expected.gradients.items():
        updated = model.get_parameter(name).double()
        torch.testing.assert_close(updated, before[name] - gradient, rtol=0, atol=3e-7)


def test_terms_whose_weights_are_not_known_are_refused_and_change_nothing(job):
    model = Model()
    stepper = Stepper(model, job=job)
    (x, y), *_ = batches(0, 0)
    with pytest.raises(gradcoord.ArgumentError, match="their weights are not known"):
        stepper.backward(terms_of(model(x), y), weights_of((x, y)))
    assert stepper.microbatches == 0 and model.gain.grad is None
    assert stepper.announce({"tokens": 3, "pairs": 2}) == {"tokens": 3, "pairs": 2}
    with pytest.raises(gradcoord.ArgumentError, match=r'in term "pairs", .* is a mean'):
        stepper.backward({"pairs": nn.functional.mse_loss(model(x), model(x) + 1)}, {"pairs": 2})
    stepper.reset()  # It withdraws the weights too.
    assert run_window(stepper, model, batches(0, 0)).weights == {}


def test_weights_can_be_announced_after_a_window_in_which_a_round_failed(job):
    model = Model()
    stepper = Stepper(model, LIMITS, job=job)
    stepper.announce(1)
    with pytest.raises(gradcoord.Error, match="bad batch"):
        for _ in stepper.window(batches(0, 0)):
            job.abort("bad batch")
    feed(stepper, model, everyone(0, 2), "announce")
    expected = Expected(Model(torch.float64), everyone(0, 2))
    expected.compare(stepper.finish(), dict(model.named_parameters()))


def test_step_in_which_no_term_has_weight_leaves_zeros(job):
    model = Model()
    stepper = Stepper(model, LIMITS, norms=NORMS, job=job)
    for x, y in stepper.window(batches(0, 0), weights=lambda _: {"tokens": 0, "never": 0}):
        terms = terms_of(model(x), y)
        stepper.record({"tokens": terms["tokens"], "never": terms["never"]}).backward()
    result = stepper.finish()
    assert result.ok and result.losses == {"tokens": 0, "never": 0} and result.loss == 0
    assert not any(result.norms.values()) and not model.head.weight.grad.any()


@pytest.mark.parametrize(
    ("options", "kind", "words"),
    [
        ({"max_norm": {"head.*": 1, "*.bias": 1}}, "LayoutError", '"head.bias" matches both'),
        ({"max_norm": {"head": 1}}, "LayoutError", "matches no parameter"),
        ({"max_norm": {"head.*": 0}}, "ArgumentError", 'max_norm of "head.*" is 0'),
        ({"max_norm": {}}, "ArgumentError", "at least one pattern"),
        ({"norms": "head.*"}, "ArgumentError", "a dict of patterns by name"),
        ({"norms": {"a": []}}, "ArgumentError", 'no pattern for "a"'),
        ({"norms": {"a": [3]}}, "ArgumentError", "must be a string"),
        ({"skip": True}, "ArgumentError", "gradcoord.SkipSpikes"),
    ],
)
def test_bad_groups_are_refused_when_the_stepper_is_made(job, options, kind, words):
    found, message, _ = failure_of(Stepper, Model(), job=job, **options)
    assert found == kind and words in message, message


def test_pattern_does_not_see_the_rank_of_a_distinct_parameter(job):
    model = nn.ParameterDict({name: nn.Parameter(torch.ones(1)) for name in ("w0", "w1")})
    stepper = Stepper(model, None, distinct=["w1"], norms={"last": "*0", "own": "w1"}, job=job)
    stepper.backward(3 * model["w0"].sum() + 4 * model["w1"].sum(), 1)
    assert stepper.finish().norms == {"last": 3, "own": 4}
