"""The chunked head, packings and pooling, in one process."""

import itertools
import math

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import checkpoint

from gradcoord import ArgumentError
from gradcoord.torch.losses import Packing, causal_cross_entropy, cross_entropy, pool

from loss_models import allocations

close = torch.testing.assert_close
LENGTHS = [0, 4, 1, 0, 2, 7, 0]

# On a busy machine, threads that wait for each other make tiny products very slow.
torch.set_num_threads(1)


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def spans(lengths):
    return itertools.pairwise([0, *itertools.accumulate(lengths)])


@pytest.mark.parametrize("chunk_rows", [1, 3, 256])
@pytest.mark.parametrize("shift", [True, False])
@pytest.mark.parametrize("packed", [True, False])
def test_head_matches_the_formula_at_each_position(packed, shift, chunk_rows):
    head = nn.Linear(4, 6).double()
    hidden, labels = torch.randn(14, 4).double(), torch.randint(6, (14,))
    valid, samples, classes = torch.ones(14).bool(), torch.rand(14).double(), torch.rand(6).double()
    labels[2], labels[9], valid[9], samples[9] = -100, 99, False, math.nan
    targets = {
        at - shift: at
        for start, end in spans(LENGTHS if packed else [7, 7])
        for at in range(start + shift, end)
        if at not in (2, 9)
    }
    hidden[[position not in targets for position in range(14)]] = math.nan
    hidden.requires_grad_()
    values, normalizers = torch.zeros(2, 14).double()
    values = values.clone()
    for position, at in targets.items():
        costs = -classes * head(hidden[position]).log_softmax(0)
        values[position] = samples[at] * (0.8 * costs[labels[at]] + 0.2 / 6 * costs.sum())
        normalizers[position] = samples[at] * classes[labels[at]]

    terms = causal_cross_entropy(
        hidden.view(2, 7, 4),
        head,
        labels.view(2, 7),
        packing=Packing(LENGTHS) if packed else None,
        shift=shift,
        class_weights=classes,
        smoothing=0.2,
        sample_weights=samples.view(2, 7),
        valid=valid.view(2, 7),
        chunk_rows=chunk_rows,
    )
    assert terms.valid.view(-1).nonzero().view(-1).tolist() == list(targets)
    close(terms.values.view(-1), values, rtol=1e-12, atol=0)
    close(terms.normalizers.view(-1), normalizers)
    leaves, seeds = [hidden, *head.parameters()], torch.randn(14).double()
    found = torch.autograd.grad(terms.values.view(-1), leaves, seeds)
    close(found, torch.autograd.grad(values, leaves, seeds), rtol=1e-10, atol=1e-14)


def test_five_labels_give_four_tokens_and_are_left_alone():
    labels, valid = torch.arange(5), torch.ones(5, dtype=torch.bool)
    terms = causal_cross_entropy(torch.zeros(5, 2), torch.zeros(8, 2), labels, valid=valid)
    assert terms.count() == terms.weight() == 4
    assert terms.sum().item() == pytest.approx(4 * math.log(8))
    assert valid.all() and labels.tolist() == [0, 1, 2, 3, 4]


@pytest.mark.parametrize("padding", [0, -100])
@pytest.mark.parametrize("packed", [False, True])
def test_left_padding_predicts_nothing_and_a_prompt_does(packed, padding):
    head, hidden = nn.Linear(4, 6), torch.randn(4, 5, 4)
    labels = torch.tensor([[0, 0, 1, 2, 3], [0, -100, -100, 4, 0], [1, 2, 3, 4, 5], [0] * 5])
    valid = labels != 0
    labels[~valid], hidden[~valid] = padding, math.nan
    shape, packing = ((20,), Packing([5] * 4)) if packed else ((4, 5), None)
    terms = causal_cross_entropy(
        hidden.view(*shape, 4), head, labels.view(shape), valid=valid.view(shape), packing=packing
    )
    rows = [(head(h[v])[:-1], y[v][1:]) for h, y, v in zip(hidden, labels, valid, strict=True)]
    expected = sum(functional.cross_entropy(*row, reduction="sum") for row in rows)
    assert terms.count() == terms.weight() == 7
    close(terms.sum(), expected)
    close(torch.autograd.grad(terms.sum(), head.weight), torch.autograd.grad(expected, head.weight))


@pytest.mark.parametrize("shape", [(0,), (0, 5), (2, 0), (3, 1)])
@pytest.mark.parametrize("masked", [False, True])
def test_no_targets_give_zero_gradients_to_all_inputs(shape, masked):
    head, hidden = nn.Linear(4, 6), torch.full((*shape, 4), math.nan, requires_grad=True)
    labels = torch.zeros(shape).long()
    terms = causal_cross_entropy(hidden, head, labels, valid=labels == 0 if masked else None)
    assert terms.sum() == terms.weight() == terms.count() == 0
    for gradient in torch.autograd.grad(terms.sum(), [hidden, *head.parameters()]):
        assert not gradient.any()


def test_a_row_whose_term_is_dropped_later_gives_no_nan():
    head, hidden = nn.Linear(4, 6), torch.randn(3, 4)
    hidden[0] = math.nan
    causal_cross_entropy(hidden, head, torch.arange(3)).values[1].backward()
    expected = functional.cross_entropy(head(hidden[1]), torch.tensor(2))
    close(head.weight.grad, torch.autograd.grad(expected, head.weight)[0])


def whole(hidden, weight, labels):
    logits = functional.linear(hidden, weight)[:-1]
    return functional.cross_entropy(logits.float(), labels[1:], reduction="sum")


def chunked(hidden, weight, labels):
    return causal_cross_entropy(hidden, weight, labels, chunk_rows=4).sum()


@pytest.mark.parametrize("recompute", [False, True])
def test_tied_head_gets_both_gradients(recompute):
    table, tokens = torch.randn(9, 4, requires_grad=True), torch.randint(9, (20,))
    inputs = table[tokens], table, tokens
    loss = checkpoint(chunked, *inputs, use_reentrant=False) if recompute else chunked(*inputs)
    expected = whole(table[tokens], table, tokens)
    close(torch.autograd.grad(loss, table), torch.autograd.grad(expected, table))


@pytest.mark.parametrize("autocast", [True, False])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_head_is_as_accurate_as_a_whole_one(dtype, autocast):
    stored = torch.float32 if autocast else dtype
    leaves = [torch.randn(rows, 8).to(stored).requires_grad_() for rows in (600, 9)]
    labels = torch.randint(9, (600,))
    with torch.autocast("cpu", dtype, enabled=autocast):
        ours, theirs = chunked(*leaves, labels), whole(*leaves, labels)
    exact = whole(*(leaf.double() for leaf in leaves), labels)
    assert ours.dtype == torch.float32
    # The same logits as the half-precision layer's, not those of float32.
    assert abs(ours - theirs) < 0.2 * abs(exact - theirs)
    gradients = [torch.autograd.grad(loss, leaves) for loss in (ours, theirs, exact)]
    for found, stock, right in zip(*gradients, strict=True):
        assert (found - right).float().norm() <= 1.5 * (stock - right).float().norm()


def test_autocast_around_backward_does_not_change_a_float32_head():
    leaves = [torch.randn(rows, 8, requires_grad=True) for rows in (20, 9)]
    labels = torch.randint(9, (20,))
    loss = chunked(*leaves, labels)
    with torch.autocast("cpu"):
        found = torch.autograd.grad(loss, leaves)
    close(found, torch.autograd.grad(whole(*leaves, labels), leaves))


def memory(run):
    """The largest allocation and the peak of live memory, in bytes, as torch's allocator saw."""
    sizes = allocations(run)
    return max(sizes), max(itertools.accumulate(sizes))


@pytest.mark.filterwarnings("ignore:.*Profiler clears events")
def test_no_allocation_holds_more_than_a_chunk_of_logits():
    tokens, classes, rows = 2048, 1000, 64
    hidden, head = torch.randn(tokens, 8, requires_grad=True), nn.Linear(8, classes)
    labels = torch.randint(classes, (tokens,))
    options = {"smoothing": 0.1, "class_weights": torch.rand(classes)}
    largest, peak = memory(
        lambda: (
            causal_cross_entropy(hidden, head, labels, chunk_rows=rows, **options).sum().backward()
        )
    )
    assert largest == rows * classes * 4
    assert peak < 8 * largest
    largest, _ = memory(lambda: cross_entropy(head(hidden), labels).sum().backward())
    assert largest == tokens * classes * 4


@pytest.mark.filterwarnings("ignore:.*Profiler clears events")
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("tokens", [16, 64, 300])
def test_the_head_holds_less_than_all_the_logits_would(tokens, dtype):
    leaves = [torch.randn(rows, 128, dtype=dtype, requires_grad=True) for rows in (tokens, 4000)]
    labels = torch.randint(4000, (tokens,))
    _, ours = memory(
        lambda: torch.autograd.grad(causal_cross_entropy(*leaves, labels).sum(), leaves)
    )
    assert ours < memory(lambda: torch.autograd.grad(whole(*leaves, labels), leaves))[1]


@pytest.mark.parametrize("chunk_rows", [1, 256])
@pytest.mark.parametrize("smoothing", [0, 0.2, 1])
@pytest.mark.parametrize("classes", [5, 37])
def test_tiles_of_rows_or_of_classes_give_the_whole_heads_gradients(classes, smoothing, chunk_rows):
    head, hidden = nn.Linear(4, classes).double(), torch.randn(11, 4).double().requires_grad_()
    labels, weights = torch.randint(classes, (11,)), torch.rand(classes).double()
    with torch.no_grad():
        head.bias.add_(1e6)  # A sum of exponentials alone would not do.
        head.bias[3], weights[3] = -math.inf, 0
    options = {"smoothing": smoothing, "class_weights": weights}
    ours = causal_cross_entropy(hidden, head, labels, shift=False, chunk_rows=chunk_rows, **options)
    plain = cross_entropy(head(hidden), labels, **options).values
    leaves, seeds = [hidden, *head.parameters()], torch.randn(11).double() * (labels != 3)
    close(*(torch.autograd.grad(each, leaves, seeds) for each in (ours.values, plain)))


def test_frozen_head_costs_no_gradient():
    class Shapes(TorchDispatchMode):
        def __torch_dispatch__(self, operation, types, arguments=(), keywords=None):
            result = operation(*arguments, **(keywords or {}))
            if not operation.is_view:
                made.update(tuple(t.shape) for t in tree_leaves(result) if torch.is_tensor(t))
            return result

    made, labels = set(), torch.randint(9, (20,))
    hidden, weight = torch.randn(20, 8, requires_grad=True), torch.randn(9, 8)
    with Shapes():
        chunked(hidden, weight, labels).backward()
    assert (20, 8) in made and (9, 8) not in made
    close(hidden.grad, torch.autograd.grad(whole(hidden, weight, labels), hidden)[0])


def test_packing_from_lengths_offsets_and_position_ids():
    packing = Packing([2, 0, 3])
    assert packing == Packing.from_offsets(torch.tensor([0, 2, 2, 5])) == packing.to("cpu")
    assert packing.offsets().tolist() == [0, 2, 2, 5]
    assert packing.document_ids().tolist() == [0, 0, 2, 2, 2]
    assert packing.position_ids().tolist() == [0, 1, 0, 1, 2]
    assert packing.position_ids().dtype == torch.int64
    rows = Packing.from_position_ids(torch.tensor([[2, 3, 0, 0], [1, 2, 3, 0]]))
    assert rows == Packing([2, 1, 1, 3, 1], shape=(2, 4))
    assert rows.position_ids().tolist() == [[0, 1, 0, 0], [0, 1, 2, 0]]
    assert packing.to("meta").attention_mask().device.type == "meta"


@pytest.mark.parametrize("lengths", [[], [0, 0]])
def test_packing_of_no_tokens(lengths):
    assert Packing(lengths).attention_mask().shape == (0, 0)
    assert Packing(lengths).position_ids().shape == (0,)
    assert Packing.from_position_ids(torch.zeros(2, 0).long()).lengths == ()


def test_masks_keep_attention_inside_each_document():
    targets, sources = Packing([2, 0, 1, 3], shape=(2, 3)), Packing([1, 1, 2, 4], shape=(2, 4))
    ones = torch.ones
    blocks = torch.stack([torch.block_diag(ones(2, 2), ones(1, 1)), ones(3, 3)]).bool()[:, None]
    assert torch.equal(targets.attention_mask(causal=False), blocks)
    assert torch.equal(targets.attention_mask(), blocks.tril())
    crossed = targets.cross_attention_mask(sources).int().tolist()
    assert crossed == [[[[1, 0, 0, 0], [1, 0, 0, 0], [0, 0, 1, 1]]], [[[1, 1, 1, 1]] * 3]]


POOLS = {
    "mean": lambda tokens: tokens.mean(0),
    "max": lambda tokens: tokens.amax(0),
    "first": lambda tokens: tokens[0],
    "last": lambda tokens: tokens[-1],
}


@pytest.mark.parametrize("lengths", [None, [0, 3, 2, 5, 0, 1, 4, 5]])
@pytest.mark.parametrize("mode", POOLS)
def test_pooling_takes_only_visible_tokens(mode, lengths):
    visible = torch.tensor([[1, 1, 1, 0, 0], [0, 0, 1, 1, 1], [0, 1, 0, 1, 0], [0, 0, 0, 0, 0]])
    # Negative, so that a zero in place of a hidden token would win a maximum; and with ties.
    hidden = -torch.randint(1, 4, (4, 5, 3)).float()
    hidden[visible == 0] = math.nan
    hidden.requires_grad_()
    pooled, valid = pool(hidden, mode, visible=visible, packing=lengths and Packing(lengths))

    tokens, seen = hidden.view(20, 3), visible.view(20).bool()
    sequences = [tokens[start:end][seen[start:end]] for start, end in spans(lengths or [5] * 4)]
    expected = torch.stack([POOLS[mode](s) if len(s) else torch.zeros(3) for s in sequences])
    assert valid.tolist() == [len(sequence) > 0 for sequence in sequences]
    close(pooled, expected)
    seeds = torch.randn_like(pooled)
    close(torch.autograd.grad(pooled, hidden, seeds), torch.autograd.grad(expected, hidden, seeds))


@pytest.mark.parametrize("shape", [(0, 5, 3), (2, 0, 3), (0, 3)])
@pytest.mark.parametrize("mode", POOLS)
def test_pooling_no_tokens_stays_connected(mode, shape):
    hidden = torch.zeros(shape, requires_grad=True)
    pooled, valid = pool(hidden, mode)
    assert pooled.shape == (*shape[:-2], 3) and not pooled.any() and not valid.any()
    assert torch.autograd.grad(pooled.sum(), hidden)[0].shape == shape


def test_half_precision_mean_is_summed_in_float32():
    pooled, _ = pool(torch.full((1, 1000, 1), 100.0, dtype=torch.float16))
    assert pooled.dtype == torch.float16 and pooled.item() == 100


class Capped(nn.Linear):
    def forward(self, hidden):
        return super().forward(hidden).tanh()


def hooked():
    head = nn.Linear(4, 6)
    head.register_forward_hook(lambda module, inputs, logits: logits / 2)
    return head


H, W, Y = torch.zeros(2, 3, 4), torch.zeros(6, 4, requires_grad=True), torch.zeros(2, 3).long()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: causal_cross_entropy(H, W.T, Y), "`head` has shape [4, 6]; expected [classes, 4]"),
        (lambda: causal_cross_entropy(H, W, Y, bias=W[0]), "`bias` has shape [4]; expected [6]"),
        (lambda: causal_cross_entropy(H, nn.Linear(4, 6), Y, bias=W[:, 0]), "brings its own"),
        (lambda: causal_cross_entropy(H, Capped(4, 6), Y), "`head` is a Capped with a forward"),
        (lambda: causal_cross_entropy(H, hooked(), Y), "hooks of its own"),
        (lambda: causal_cross_entropy(H[0, 0], W, Y), "`hidden` has shape [4]"),
        (lambda: causal_cross_entropy(H, W, Y[:, 1:]), "`labels` has shape [2, 2]"),
        (lambda: causal_cross_entropy(H, W, Y + 6), "`labels[0, 1]` is 6"),
        (
            lambda: causal_cross_entropy(
                H, W, Y + torch.arange(3), valid=torch.arange(3)[None] > 1
            ),
            "`labels[0, 2]` follows differing labels that are not valid",
        ),
        (lambda: causal_cross_entropy(H, W, Y, chunk_rows=0), "`chunk_rows` is 0"),
        (lambda: causal_cross_entropy(H, W, Y, packing=[3, 3]), "`packing` is a list"),
        (lambda: causal_cross_entropy(H, W, Y, packing=Packing([5])), "lengths total 5"),
        (lambda: causal_cross_entropy(H, W, Y, packing=Packing([2, 4])), "document 1 crosses"),
        (
            lambda: torch.autograd.grad(causal_cross_entropy(H, W, Y).sum(), W, create_graph=True),
            "no second derivative",
        ),
        (lambda: Packing([2, -1]), "`lengths[1]` is -1"),
        (lambda: Packing(torch.tensor([1.5])), "`lengths[0]` is 1.5"),
        (lambda: Packing(3), "`lengths` is 3"),
        (lambda: Packing.from_offsets([2, 5]), "it must start with 0"),
        (lambda: Packing.from_offsets([0, 5, 4]), "`offsets[2]` is 4, after 5"),
        (lambda: Packing.from_offsets(torch.tensor([0, 5, 4])), "`offsets[2]` is 4, after 5"),
        (lambda: Packing.from_offsets(torch.tensor([1, 5])), "it must start with 0"),
        (lambda: Packing.from_offsets(torch.tensor([0, 6]), shape=[5]), "lengths total 6"),
        (
            lambda: Packing.from_offsets(torch.tensor([0, 2, 2, 8]), shape=(4, 2)),
            "document 2 crosses from row 1 to row 3",
        ),
        (  # The empty document ends the first row again, and nothing ends the second.
            lambda: Packing.from_offsets(torch.tensor([0, 3, 3, 9]), shape=(3, 3)),
            "document 2 crosses from row 1 to row 2",
        ),
        (lambda: Packing.from_position_ids(H), "`position_ids` is torch.float32"),
        (lambda: Packing([2]).cross_attention_mask(Packing([1, 1])), "`source` has 2 documents"),
        (
            lambda: Packing([1, 1, 2], shape=(2, 2)).cross_attention_mask(
                Packing([2, 1, 1], shape=(2, 2))
            ),
            "document 1 is in row 0, and its source in row 1",
        ),
        (lambda: pool(H, "sum"), "`mode` is 'sum'"),
        (lambda: pool(H, visible=Y[0]), "`visible` has shape [3]; expected [2, 3]"),
    ],
)
def test_bad_argument_is_named(call, message):
    with pytest.raises(ArgumentError) as caught:
        call()
    assert message in str(caught.value)
