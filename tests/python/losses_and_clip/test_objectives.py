"""Terms and the objectives, in one process, against formulas written out in float64."""

import math

import pytest
import torch
from torch.autograd import forward_ad
from torch.nn import functional

from gradcoord import ArgumentError
from gradcoord.torch import losses
from gradcoord.torch.losses import Terms

from loss_models import allocations

NAN, INF = math.nan, math.inf
close = torch.testing.assert_close


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def gradient(loss, leaf):
    return torch.autograd.grad(loss, leaf, retain_graph=True)[0]


def test_invalid_positions_add_nothing_even_when_nan():
    values = torch.tensor([1.0, NAN, 3.0, INF], requires_grad=True)
    normalizers = torch.tensor([0.5, NAN, 0.25, -1.0], requires_grad=True)
    terms = Terms(values, normalizers, torch.tensor([1, 0, 1, 0]))
    assert (terms.sum().item(), terms.weight().item(), terms.count().item()) == (4, 0.75, 2)
    assert gradient(terms.sum(), values).tolist() == [1, 0, 1, 0]
    assert not terms.weight().requires_grad
    assert terms.count().dtype == torch.int64


@pytest.mark.parametrize("length", [0, 3])
def test_sum_of_no_valid_terms_is_a_connected_zero(length):
    values = torch.full((length,), NAN, requires_grad=True)
    total = Terms(values, valid=torch.zeros(length, dtype=torch.bool)).sum()
    assert total.item() == 0
    assert gradient(total, values).tolist() == [0] * length


def test_work_is_in_float64_if_either_array_is():
    values = torch.tensor([2.0**24, 1.0])
    assert Terms(values).sum().dtype == torch.float32
    assert Terms(values, torch.ones(2).double()).sum().item() == 2**24 + 1
    assert Terms(torch.ones(2).double(), values).weight().item() == 2**24 + 1


def huber(x, t):
    error = (x - t).abs()
    return torch.where(error < 0.7, error**2 / 2, 0.7 * (error - 0.35))


def log_p(x):
    return x - x.exp().sum(-1, keepdim=True).log()


OBJECTIVES = {
    "soft": (losses.soft_cross_entropy, lambda x, t: -(t * log_p(x)).sum(-1)),
    "kl": (losses.kl_divergence, lambda x, t: (t * (t.log() - log_p(x))).sum(-1)),
    "kl of logs": (
        lambda x, t, **more: losses.kl_divergence(x, -t, log_targets=True, **more),
        lambda x, t: ((-t).exp() * (-t - log_p(x))).sum(-1),
    ),
    "binary": (
        losses.binary_cross_entropy_with_logits,
        lambda x, t: -t * x.sigmoid().log() - (1 - t) * (-x).sigmoid().log(),
    ),
    "squared": (losses.squared_error, lambda x, t: (x - t) ** 2),
    "absolute": (losses.absolute_error, lambda x, t: (x - t).abs()),
    "huber": (lambda x, t, **more: losses.huber_error(x, t, delta=0.7, **more), huber),
}


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64])
@pytest.mark.parametrize("name", OBJECTIVES)
def test_objective_with_weights_and_masked_nan_follows_its_formula(name, dtype):
    objective, formula = OBJECTIVES[name]
    inputs, targets = torch.randn(3, 4, 5).to(dtype), torch.randn(3, 4, 5).softmax(-1).to(dtype)
    valid, weights = torch.rand(3, 4) < 0.6, torch.rand(3, 4)
    inputs[~valid] = targets[~valid] = weights[~valid] = NAN
    leaves = [each.requires_grad_() for each in (inputs, targets, weights)]
    with torch.autocast("cpu"):
        terms = objective(inputs, targets, sample_weights=weights, valid=valid)

    wide = [each.detach().double().requires_grad_() for each in leaves]
    values = formula(wide[0][valid], wide[1][valid]).view(int(valid.sum()), -1)
    expected = (values * wide[2][valid][:, None]).sum()
    assert terms.values.dtype == torch.promote_types(dtype, torch.float32)
    assert terms.sum().item() == pytest.approx(expected.item(), rel=1e-6)
    assert terms.weight().item() == pytest.approx(weights[valid].sum().item() * values.shape[1])
    assert terms.count() == values.numel()
    for leaf, reference in zip(leaves, wide, strict=True):
        tolerance = max(torch.finfo(leaf.dtype).eps, 1e-5)
        found = gradient(terms.sum(), leaf)
        close(found.double(), gradient(expected, reference), rtol=tolerance, atol=1e-5)
        assert not found[~valid].any()


@pytest.mark.parametrize("name", OBJECTIVES)
def test_objective_of_an_empty_batch_is_a_connected_zero(name):
    inputs = torch.zeros(0, 5, requires_grad=True)
    terms = OBJECTIVES[name][0](inputs, torch.zeros(0, 5), sample_weights=torch.zeros(0))
    assert (terms.sum().item(), terms.weight().item()) == (0, 0)
    assert gradient(terms.sum(), inputs).shape == (0, 5)


@pytest.mark.parametrize("smoothing", [0, 0.1, 1])
@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_class_labels_match_torchs_mean(smoothing, weighted, dtype):
    logits, labels = torch.randn(3, 6, 5).to(dtype), torch.randint(5, (3, 6))
    weights = torch.tensor([0.5, 2, 0, 1, 3]) if weighted else None
    logits[labels == 1] = NAN
    terms = losses.cross_entropy(
        logits.requires_grad_(), labels, class_weights=weights, smoothing=smoothing, ignore_index=1
    )
    wide = logits.detach().double().requires_grad_()
    kept = labels != 1
    expected = functional.cross_entropy(
        wide[kept], labels[kept], weights.double() if weighted else None, label_smoothing=smoothing
    )
    mean = terms.sum() / terms.weight()
    assert mean.item() == pytest.approx(expected.item(), rel=1e-6)
    assert torch.equal(terms.valid, kept)
    close(gradient(mean, logits), gradient(expected, wide).to(dtype))


def test_sample_weights_scale_the_class_normalizer():
    terms = losses.cross_entropy(
        torch.zeros(3, 2),
        torch.tensor([0, 1, 7], dtype=torch.int32),
        class_weights=torch.tensor([2.0, 4.0]),
        smoothing=0.5,
        sample_weights=torch.tensor([3, 5, -1]),
        valid=torch.tensor([True, True, False]),
    )
    assert terms.normalizers.tolist() == [6, 20, 0]
    close(terms.values, torch.tensor([3 * (1 + 1.5), 5 * (2 + 1.5), 0]) * math.log(2))


@pytest.mark.parametrize(
    ("objective", "expected"),
    [
        (lambda x, t: losses.soft_cross_entropy(x, t), math.log(2)),
        (lambda x, t: losses.kl_divergence(x, t), 0),
        (lambda x, t: losses.kl_divergence(x, t.detach().log(), log_targets=True), 0),
        (
            lambda x, t: losses.cross_entropy(
                x, torch.tensor(0), class_weights=torch.tensor([1.0, 1, 0]), smoothing=0.3
            ),
            0.9 * math.log(2),
        ),
    ],
)
def test_a_class_with_no_share_may_have_a_logit_of_minus_infinity(objective, expected):
    logits = torch.tensor([0, 0, -INF], requires_grad=True)
    targets = torch.tensor([0.5, 0.5, 0], requires_grad=True)
    total = objective(logits, targets).sum()
    assert total.item() == pytest.approx(expected, abs=1e-6)
    total.backward()
    assert logits.grad.isfinite().all()
    assert targets.grad is None or targets.grad.isfinite().all()


def labelled(**options):
    return lambda x, t, **more: losses.cross_entropy(x, t.argmax(-1), **options, **more)


def from_hidden(x, t, **more):
    weight = torch.eye(5, requires_grad=True)
    weight.register_hook(lambda found: close(found, found.nan_to_num()))
    return losses.causal_cross_entropy(x, weight, t.argmax(-1), shift=False, **more)


WEIGHTED = {name: pair[0] for name, pair in OBJECTIVES.items()} | {
    "labels": labelled(),
    "smoothed": labelled(smoothing=0.1, class_weights=torch.arange(5.0)),
    "causal": from_hidden,
}


@pytest.mark.parametrize("learned", [False, True])
@pytest.mark.parametrize("junk", [NAN, INF, -INF])
@pytest.mark.parametrize("name", WEIGHTED)
def test_a_term_of_weight_zero_is_counted_and_adds_nothing_whatever_it_holds(name, junk, learned):
    inputs, targets = torch.randn(4, 5), torch.randn(4, 5).softmax(-1)
    weights = torch.tensor([2.0, 0, 0, 0], requires_grad=learned)
    inputs[1] = targets[2] = inputs[3] = targets[3] = junk
    terms = WEIGHTED[name](inputs.requires_grad_(), targets, sample_weights=weights)
    alone = WEIGHTED[name](inputs[:1], targets[:1], sample_weights=weights[:1])
    close((terms.sum(), terms.weight()), (alone.sum(), alone.weight()))
    assert terms.count() == 4 * alone.count()
    expected = gradient(alone.sum(), inputs)
    terms.sum().backward()
    close(inputs.grad, expected)
    assert not learned or weights.grad.isfinite().all()


def test_a_learned_weight_of_zero_keeps_its_derivative():
    weights = torch.zeros(2, requires_grad=True)
    terms = losses.squared_error(torch.tensor([3, INF]), torch.ones(2), sample_weights=weights)
    assert gradient(terms.sum(), weights).tolist() == [4, 0]


@pytest.mark.parametrize("junk", [NAN, INF, -INF])
@pytest.mark.parametrize(
    "objective",
    [
        lambda x, t: losses.soft_cross_entropy(x, t),
        lambda x, t: losses.kl_divergence(x, t),
        lambda x, t: losses.kl_divergence(x, t.log(), log_targets=True),
        lambda x, t: losses.cross_entropy(x, torch.arange(2), class_weights=t[0]),
        lambda x, t: losses.cross_entropy(x, torch.tensor([0, 99]), sample_weights=t[0]),
        lambda x, t: losses.causal_cross_entropy(
            x, torch.eye(2), torch.arange(2), shift=False, class_weights=t[0]
        ),
    ],
)
def test_a_row_in_which_no_class_has_a_share_adds_nothing(objective, junk):
    logits = torch.tensor([[0, 0], [junk, junk]], requires_grad=True)
    total = objective(logits, torch.tensor([[1.0, 0], [0, 0]])).sum()
    assert total.item() == pytest.approx(math.log(2))
    close(gradient(total, logits), torch.tensor([[-0.5, 0.5], [0, 0]]))


def test_a_weight_for_each_row_is_not_broadcast_over_columns():
    terms = losses.squared_error(
        torch.ones(2, 2), torch.zeros(2, 2), sample_weights=torch.tensor([1.0, 3.0])
    )
    assert terms.values.tolist() == [[1, 1], [3, 3]]


def test_half_precision_errors_do_not_overflow():
    predictions = torch.tensor([1000.0], dtype=torch.float16)
    assert losses.squared_error(predictions, -predictions).sum().item() == 4e6


def test_binary_targets_may_be_booleans():
    terms = losses.binary_cross_entropy_with_logits(torch.tensor([2.0]), torch.tensor([True]))
    assert terms.sum().item() == pytest.approx(math.log1p(math.exp(-2)))


def junk_row(name):
    """The objective's sum as a function of its inputs, of which row 1 is masked and holds NaN."""
    inputs, targets = torch.randn(3, 5).double(), torch.randn(3, 5).double().softmax(-1)
    valid = torch.tensor([True, False, True])
    inputs[1] = targets[1] = NAN
    alone = lambda x: WEIGHTED[name](x[valid], targets[valid]).sum()  # noqa: E731
    return inputs.requires_grad_(), lambda x: WEIGHTED[name](x, targets, valid=valid).sum(), alone


@pytest.mark.parametrize("name", sorted(WEIGHTED.keys() - {"causal"}))
def test_masked_nan_stays_out_of_every_kind_of_derivative(name):
    inputs, total, alone = junk_row(name)
    expected, direction = gradient(alone(inputs), inputs), torch.randn_like(inputs)
    with torch.autograd.set_detect_anomaly(True):
        close(gradient(total(inputs), inputs), expected)
    close(torch.func.grad(total)(inputs), expected)
    with forward_ad.dual_level():
        dual = total(forward_ad.make_dual(inputs, direction))
        close(forward_ad.unpack_dual(dual).tangent, (expected * direction).sum())
    second = [
        gradient(
            torch.autograd.grad(each(inputs) ** 2, inputs, create_graph=True)[0].square().sum(),
            inputs,
        )
        for each in (total, alone)
    ]
    close(*second)


@pytest.mark.parametrize("name", ["soft", "squared"])
def test_an_objective_compiles_as_one_graph(name):
    inputs, total, alone = junk_row(name)
    compiled = torch.compile(total, backend="aot_eager", fullgraph=True)
    close(gradient(compiled(inputs), inputs), gradient(alone(inputs), inputs))


@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("shape", [None, (2,), (1, 3), (2, 3, 4)])
def test_terms_total_alike_before_and_after_their_arrays_are_made(shape, weighted):
    valid = None if shape is None else torch.arange(math.prod(shape)).view(shape) != 1
    weights = torch.tensor([0.5, 3.0]) if weighted else None
    terms = losses.squared_error(*torch.randn(2, 2, 3, 4), valid=valid, sample_weights=weights)
    totals = terms.sum(), terms.weight(), terms.count()
    completed = terms.complete()
    close((completed.global_weight, completed.global_count), (float(totals[1]), int(totals[2])))
    assert terms.valid.shape == terms.normalizers.shape == (2, 3, 4)
    assert not terms.values[~terms.valid].any() and not terms.normalizers[~terms.valid].any()
    close(totals, (terms.values.sum(), terms.normalizers.sum(), terms.valid.sum()))
    terms.valid[0, 0, 0] = False
    assert terms.count() == totals[2] - 1 and terms.weight() == totals[1] - (0.5 if weighted else 1)


@pytest.mark.filterwarnings("ignore:.*Profiler clears events")
@pytest.mark.parametrize(
    ("ours", "torchs"),
    [
        (losses.squared_error, lambda x, t: functional.mse_loss(x, t, reduction="none")),
        (losses.soft_cross_entropy, lambda x, t: functional.cross_entropy(x, t)),
        (
            lambda x, t: losses.cross_entropy(x, t.argmax(1), class_weights=t[0]),
            lambda x, t: functional.cross_entropy(x, t.argmax(1), t[0]),
        ),
    ],
)
def test_an_objective_makes_no_more_large_tensors_than_torchs(ours, torchs):
    x, t = torch.randn(64, 1000, requires_grad=True), torch.rand(64, 1000)
    made = [allocations(lambda: gradient(each(x, t).sum(), x)) for each in (ours, torchs)]  # noqa: B023
    found, allowed = (sum(size >= x.nbytes for size in sizes) for sizes in made)
    assert 0 < found <= allowed


X, Y = torch.zeros(2, 3), torch.tensor([0, 2])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: Terms([1.0]), "`values` is a list"),
        (lambda: Terms(X.half()), "`values` is torch.float16"),
        (lambda: Terms(X.to_sparse()), "`values` is sparse"),
        (lambda: Terms(X, X.long()), "`normalizers` is torch.int64"),
        (lambda: Terms(X, X[0]), "`normalizers` has shape [3]; expected [2, 3]"),
        (lambda: Terms(X, X.to("meta")), "`normalizers` is on meta; expected cpu"),
        (lambda: Terms(X, valid=X), "`valid` is torch.float32"),
        (lambda: Terms(X, valid=Y), "`valid` has shape [2]"),
        (lambda: Terms(X).complete("data"), "`group` is a str"),
        (lambda: losses.cross_entropy(X, Y + 1), "`labels[1]` is 3; it must be from 0 to 2"),
        (lambda: losses.cross_entropy(X, Y - 1), "`labels[0]` is -1"),
        (lambda: losses.cross_entropy(X, X), "use `soft_cross_entropy`"),
        (lambda: losses.cross_entropy(X.T, Y), "`labels` has shape [2]; expected [3]"),
        (lambda: losses.cross_entropy(X[:, :0], Y), "`logits` has shape [2, 0]"),
        (lambda: losses.cross_entropy(X, Y, smoothing=NAN), "`smoothing` is nan"),
        (lambda: losses.cross_entropy(X, Y, ignore_index=None), "`ignore_index` is None"),
        (lambda: losses.cross_entropy(X, Y, class_weights=Y), "`class_weights` has shape [2]"),
        (lambda: losses.cross_entropy(X, Y, class_weights=[1, 1, 1]), "`class_weights` is a list"),
        (lambda: losses.cross_entropy(X, Y, class_weights=X[0] - 1), "`class_weights[0]` is -1.0"),
        (lambda: losses.cross_entropy(X, Y, sample_weights=1 / Y), "`sample_weights[0]` is inf"),
        (lambda: losses.squared_error(X, X[:, :1]), "`targets` has shape [2, 1]"),
        (lambda: losses.squared_error(Y, Y), "`predictions` is torch.int64"),
        (lambda: losses.squared_error(X, X.cfloat()), "it must be real"),
        (lambda: losses.squared_error(X, X, sample_weights=X[0]), "`sample_weights` has shape [3]"),
        (lambda: losses.kl_divergence(X, X, valid=X.bool()), "`valid` has shape [2, 3]"),
        (lambda: losses.huber_error(X, X, delta=0), "`delta` is 0.0"),
    ],
)
def test_bad_argument_is_named(call, message):
    with pytest.raises(ArgumentError) as caught:
        call()
    assert message in str(caught.value)
