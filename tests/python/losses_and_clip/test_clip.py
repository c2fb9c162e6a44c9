"""clip_grad_norm_ on plain tensors, side by side with torch's."""

import inspect
import math
import warnings
from fractions import Fraction
from unittest import mock

import pytest
import torch

import gradcoord
from gradcoord.torch import clip_grad_norm_
from gradcoord.torch._clip import scaling

stock = torch.nn.utils.clip_grad_norm_
NAN, INF = math.nan, math.inf


def holding(*gradients):
    parameters = []
    for gradient in gradients:
        zeros = torch.zeros(gradient.shape, dtype=gradient.dtype, device=gradient.device)
        parameters.append(torch.nn.Parameter(zeros))
        parameters[-1].grad = gradient
    return parameters


def random(*shape, dtype=torch.float32):
    return torch.randn(shape, dtype=dtype)


def uncoalesced():
    return torch.sparse_coo_tensor([[0, 2, 0]], random(3, 2), (4, 2), check_invariants=True)


def with_graph():
    return random(5).requires_grad_() * 3


def overlapping():
    memory = random(8)
    return holding(memory[:5], memory[3:])


class Subclass(torch.Tensor):
    pass


CASES = {
    "float32": lambda: holding(random(3, 4), random(7), random()),
    "float64": lambda: holding(random(9, dtype=torch.float64)),
    "float16": lambda: holding(random(9, dtype=torch.float16)),
    "bfloat16": lambda: holding(random(9, dtype=torch.bfloat16)),
    "both halves": lambda: holding(random(4).half(), random(4).bfloat16()),
    "mixed": lambda: holding(random(4).half(), random(4), random(4).double()),
    "none": list,
    "no gradients": lambda: [torch.nn.Parameter(random(3))],
    "some gradients": lambda: [torch.nn.Parameter(random(3)), *holding(random(3))],
    "zeros": lambda: holding(torch.zeros(3)),
    "no elements": lambda: holding(random(0), random(3)),
    "complex": lambda: holding(random(4, dtype=torch.complex64), random(4)),
    "complex128": lambda: holding(random(4, dtype=torch.complex128)),
    "sparse": lambda: holding(uncoalesced(), random(4)),
    "channels last": lambda: holding(random(2, 3, 4, 5).to(memory_format=torch.channels_last)),
    "transposed": lambda: holding(random(3, 4).T),
    "gaps": lambda: holding(random(3), random(4, 6)[:, ::2]),
    "expanded": lambda: holding(random(1).expand(4)),
    "overlapping": overlapping,
    "with a graph": lambda: holding(with_graph()),
    "subclass": lambda: holding(random(5).as_subclass(Subclass)),
    "float8": lambda: holding(random(4).to(torch.float8_e4m3fn)),
    "nan": lambda: holding(random(3), torch.tensor([1, NAN])),
    "infinity": lambda: holding(random(3), torch.tensor([1, -INF])),
    "nan and infinity": lambda: holding(torch.tensor([INF]), torch.tensor([NAN]), random(2)),
    "float16 infinity": lambda: holding(torch.tensor([1, INF]).half()),
}


def outcome(clip, case, *arguments, **keywords):
    torch.manual_seed(0)
    parameters = CASES[case]()
    before = [parameter.grad for parameter in parameters]
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            norm, failure = clip(iter(parameters), *arguments, **keywords), None
        except Exception as error:
            norm, failure = None, (type(error), str(error))
    assert all(p.grad is gradient for p, gradient in zip(parameters, before, strict=True))
    gradients = [gradient for gradient in before if gradient is not None]
    return norm, gradients, failure, [(each.category, str(each.message)) for each in caught]


def by_dense(parameters, max_norm, *arguments, **keywords):
    """torch's own two halves, for releases that cannot take the norm of a sparse gradient."""
    parameters = list(parameters)
    dense = [each.grad.to_dense() for each in parameters]
    norm = torch.nn.utils.get_total_norm(dense, *arguments, **keywords)
    torch.nn.utils.clip_grads_with_norm_(parameters, max_norm, norm, foreach=False)
    return norm


def compare(case, *arguments, **keywords):
    norm, gradients, *rest = outcome(clip_grad_norm_, case, *arguments, **keywords)
    expected_norm, expected, *expected_rest = outcome(stock, case, *arguments, **keywords)
    if case == "sparse" and norm is not None and expected_norm is None:
        assert expected_rest[0][0] is NotImplementedError
        expected_norm, expected, *expected_rest = outcome(by_dense, case, *arguments, **keywords)
    assert rest == expected_rest
    assert type(norm) is type(expected_norm)
    # torch rounds each tensor's norm to that tensor's type.
    rtol = 4 * max((torch.finfo(gradient.dtype).eps for gradient in gradients), default=0)
    if norm is not None:
        assert not norm.requires_grad
        torch.testing.assert_close(norm, expected_norm, rtol=rtol, atol=0, equal_nan=True)
    if case != "float8":
        torch.testing.assert_close(gradients, expected, rtol=rtol, atol=0, equal_nan=True)


@pytest.mark.parametrize("max_norm", [0.5, 100, 0, -1, INF, -INF, NAN, torch.tensor(0.25)])
@pytest.mark.parametrize("case", CASES)
def test_any_limit_is_as_in_torch(case, max_norm):
    compare(case, max_norm)


@pytest.mark.parametrize("norm_type", [1, 2, "2", 3.5, 0, -2, "inf", -INF])
@pytest.mark.parametrize("case", CASES)
def test_any_order_is_as_in_torch(case, norm_type):
    compare(case, 0.5, norm_type)


@pytest.mark.parametrize("foreach", [True, False])
@pytest.mark.parametrize("case", CASES)
def test_error_if_nonfinite_and_foreach_are_as_in_torch(case, foreach):
    compare(case, max_norm=0.5, error_if_nonfinite=True, foreach=foreach)


@pytest.mark.parametrize("arguments", [(None,), ("big",), (torch.ones(2),), (1, None), (1, "fro")])
@pytest.mark.parametrize("case", ["float32", "none"])
def test_bad_numbers_raise_as_in_torch(case, arguments):
    compare(case, *arguments)


def test_signature_is_torchs():
    def summary(function):
        parameters = inspect.signature(function).parameters.values()
        return [(each.name, each.kind, each.default) for each in parameters]

    group = ("group", inspect.Parameter.KEYWORD_ONLY, None)
    wait = ("wait", inspect.Parameter.KEYWORD_ONLY, True)
    assert summary(clip_grad_norm_) == [*summary(stock), group, wait]


@pytest.mark.parametrize("order", [2, 1, 0])
@pytest.mark.parametrize("case", ["float32", "gaps", "complex", "subclass"])
def test_a_parameter_that_is_listed_twice_counts_and_is_scaled_once(case, order):
    def twice(parameters, *arguments):
        return clip_grad_norm_(list(parameters) * 2, *arguments)

    found, expected = (outcome(clip, case, 0.5, order) for clip in (twice, stock))
    torch.testing.assert_close(found[:2], expected[:2])


def test_a_complex_norm_has_the_bits_of_its_parts_norm():
    values = random(1000, dtype=torch.complex128)
    expected = torch.view_as_real(values).clone()
    assert clip_grad_norm_(holding(values), 1) == clip_grad_norm_(holding(expected), 1)
    assert torch.equal(torch.view_as_real(values), expected)


@pytest.mark.parametrize("order", [2, 1])
@pytest.mark.parametrize("dtype", [torch.float32, torch.complex64])
@pytest.mark.parametrize("view", [slice(None), slice(16, None), slice(None, None, 2)], ids=str)
@pytest.mark.parametrize("left", [0, 0.6])
def test_a_gradient_whose_storage_was_freed_or_shrunk_is_refused(left, view, dtype, order):
    memory = torch.ones(100, dtype=dtype)
    parameters = [torch.nn.Parameter(random(1)), *holding(torch.ones(3), memory[view])]
    memory.untyped_storage().resize_(int(left * memory.nbytes))
    with pytest.raises(gradcoord.ArgumentError, match=r'"parameters\[2\]" .* freed or shrunk'):
        clip_grad_norm_(parameters, 1, order)
    assert parameters[1].grad.tolist() == [1, 1, 1]


@pytest.mark.parametrize(
    ("order", "value", "kind"),
    [(2, 1e20, Subclass), (2, 1e-25, Subclass), (4, 1e10, torch.Tensor), (50, 1e30, torch.Tensor)],
)
def test_a_norm_that_is_left_to_torch_does_not_overflow_or_vanish(order, value, kind):
    gradient = torch.full((16,), value).as_subclass(kind)
    assert stock(holding(gradient.clone()), 1, order).item() in (0, INF)
    expected = value * 16 ** (1 / order)
    norm = clip_grad_norm_(holding(gradient), 1, order, error_if_nonfinite=True)
    assert norm.item() == pytest.approx(expected, abs=0, rel=1e-6)
    assert gradient.tolist() == pytest.approx([value / max(expected, 1)] * 16, abs=0, rel=1e-6)


def test_members_of_a_gradcoord_group_need_no_process_group(cluster):
    def body(job):
        parameters = holding(torch.tensor([3.0, 4.0, 100.0][job.rank]))
        group = job.group("stages", [0, 1]) if job.rank < 2 else job.group("alone", [2])
        return [clip_grad_norm_(parameters, 1, group=group).item(), parameters[0].grad.item()]

    assert cluster(3, body) == [pytest.approx(each) for each in ([5, 0.6], [5, 0.8], [100, 1])]


def test_a_group_of_another_type_is_refused():
    with pytest.raises(gradcoord.ArgumentError, match=r"`group` is \[0, 1\]; it must be"):
        clip_grad_norm_(holding(torch.ones(3)), 1, group=[0, 1])


def test_a_single_tensor_is_not_iterated():
    (parameter,) = holding(torch.tensor([[3.0], [4.0]]))
    assert clip_grad_norm_(parameter, 1).item() == 5
    torch.testing.assert_close(parameter.grad, torch.tensor([[0.6], [0.8]]))


def test_an_exhausted_generator_warns_at_the_callers_line():
    parameters = (each for each in holding(torch.tensor([3.0, 4.0])))
    assert clip_grad_norm_(parameters, 1).item() == 5
    with pytest.warns(UserWarning) as caught:
        norms = [clip(parameters, 1).item() for clip in (clip_grad_norm_, stock)]
    ours, theirs = [(str(each.message), each.filename, each.lineno) for each in caught]
    assert ours == theirs and norms == [0, 0]


def test_a_device_that_the_kernels_cannot_read_is_left_to_torch():
    parameters = holding(torch.ones(3, device="meta"))
    assert clip_grad_norm_(parameters, 1).device.type == "meta"
    with pytest.raises(RuntimeError, match="can't use the foreach API on meta"):
        clip_grad_norm_(parameters, 1, foreach=True)


def test_a_gpu_that_the_kernels_cannot_use_is_left_to_torch_with_one_warning(monkeypatch):
    # The kernels refuse a meta tensor, as they do a GPU's in a build without CUDA.
    monkeypatch.setattr(torch.Tensor, "is_cuda", True)
    parameters = holding(torch.ones(3, device="meta"))
    with pytest.warns(UserWarning, match="leaves the gradients on meta to torch") as caught:
        norms = [clip_grad_norm_(parameters, 1) for _ in range(2)]
    assert len(caught) == 1 and all(norm.is_meta for norm in norms)


def test_a_gpu_that_was_out_of_memory_is_tried_again(monkeypatch):
    full = gradcoord.ArgumentError("cudaMalloc failed on cuda:0: out of memory", [0])
    monkeypatch.setattr(gradcoord, "clip", clip := mock.Mock(side_effect=[full, None]))
    monkeypatch.setattr(scaling, "_runs_on", {})
    with pytest.warns(UserWarning, match="out of memory"):
        answers = [scaling._kernels_run_on(torch.device("meta")) for _ in range(3)]
    assert answers == [False, True, True] and clip.call_count == 2


def test_a_failed_write_pass_is_not_measured_again(monkeypatch):
    failure = gradcoord.ArgumentError("cudaLaunchKernel failed on cuda:0: launch failure")
    step = mock.Mock(clip=(clip := mock.Mock(side_effect=failure)))
    monkeypatch.setattr("gradcoord._alone.lone_step", lambda: step)
    with pytest.raises(gradcoord.ArgumentError, match="launch failure"):
        clip_grad_norm_(holding(torch.ones(3)), 1)
    assert clip.call_count == 1


def test_it_can_replace_torchs_own(monkeypatch):
    monkeypatch.setattr(torch.nn.utils, "clip_grad_norm_", clip_grad_norm_)
    assert torch.nn.utils.clip_grad_norm_(holding(torch.ones(3)), 1, 1).item() == 3


def test_autograd_notices_that_a_saved_gradient_was_clipped():
    (parameter,) = holding(torch.tensor([3.0, 4.0]))
    product = (parameter * parameter.grad).sum()
    clip_grad_norm_(parameter, 1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        product.backward()


def test_an_expanded_gradient_fails_before_any_is_changed():
    parameters = holding(torch.ones(3), torch.ones(1).expand(4))
    with pytest.raises(RuntimeError, match="single memory location"):
        clip_grad_norm_(parameters, 1)
    assert parameters[0].grad.tolist() == [1, 1, 1]


def test_lazily_negated_and_conjugated_gradients_keep_their_sign():
    parameters = holding(torch.tensor([3.0])._neg_view(), torch.tensor([4j]).conj())
    assert clip_grad_norm_(parameters, 1).item() == 5
    assert [p.grad.item() for p in parameters] == pytest.approx([-0.6, -0.8j])


@pytest.mark.parametrize("gaps", [False, True])
@pytest.mark.parametrize(
    ("dtype", "value", "returned"),
    [
        (torch.float32, 1e20, torch.float32),
        (torch.float32, 3e38, torch.float64),
        (torch.bfloat16, 3e38, torch.float64),
        (torch.float16, 6e4, torch.float32),
        (torch.float64, 1e200, torch.float64),
    ],
)
def test_a_norm_that_torch_overflows_is_finite(dtype, value, returned, gaps):
    gradient = torch.full((8,), value, dtype=dtype)[:: 2 if gaps else 1][:4]
    value = gradient[0].item()
    assert stock(holding(gradient.clone()), 1).isinf()
    norm = clip_grad_norm_(holding(gradient), 2**-12, error_if_nonfinite=True)
    assert (norm.dtype, norm.item()) == (returned, 2 * value)
    expected = torch.full((4,), 2**-13, dtype=dtype)
    torch.testing.assert_close(gradient, expected, rtol=2 * torch.finfo(dtype).eps, atol=0)


def test_a_norm_beyond_float64_is_infinite_and_still_clips():
    gradient = torch.full((4,), 1e308, dtype=torch.float64)
    with pytest.raises(RuntimeError, match="non-finite"):
        clip_grad_norm_(holding(gradient), 1, error_if_nonfinite=True)
    assert clip_grad_norm_(holding(gradient), INF).isinf()
    assert gradient.tolist() == [1e308] * 4
    assert clip_grad_norm_(holding(gradient), 1).isinf()
    assert gradient.tolist() == pytest.approx([0.5] * 4)


def test_a_norm_that_torch_underflows_is_right():
    gradient = torch.full((4,), 1e-25)
    assert stock(holding(gradient), 1) == 0
    assert clip_grad_norm_(holding(gradient), 1) == 2 * gradient[0]


def test_the_norm_is_exact_however_the_values_are_split():
    values = random(3000, dtype=torch.float64) * 10 ** random(3000, dtype=torch.float64)
    norms = {clip_grad_norm_(holding(*values.split(size)), INF).item() for size in (7, 64, 3000)}
    (norm,) = norms
    squares = sum(Fraction(value) ** 2 for value in values.tolist())
    margin = Fraction(2 * math.ulp(norm))
    assert (Fraction(norm) - margin) ** 2 <= squares <= (Fraction(norm) + margin) ** 2


def test_plain_tensors_need_no_coordinator(monkeypatch):
    gradcoord.torch.default_job().close()  # Another test may have left it open.
    monkeypatch.setenv("WORLD_SIZE", "4")
    monkeypatch.setenv("RANK", "1")
    with pytest.raises(gradcoord.JoinError):
        gradcoord.torch.default_job()
    assert clip_grad_norm_(holding(torch.tensor([3.0, 4.0])), 1).item() == 5


@pytest.mark.parametrize("case", ["usual", "listed twice", "gaps", "order 1", "float16"])
def test_compiled_clip_is_one_graph_with_the_eager_result(case):
    def made(seed):
        torch.manual_seed(seed)
        dtype = torch.float16 if case == "float16" else torch.float32
        parameters = [torch.zeros(4, 3, dtype=dtype, requires_grad=True) for _ in range(3)]
        for each in parameters[:2]:
            wide = 1e4 * torch.randn(4, 6).clamp(-5, 5).to(dtype)
            each.grad = wide[:, ::2] if case == "gaps" else wide[:, ::2].contiguous()
        return parameters + parameters[:1] if case == "listed twice" else parameters

    def clip(parameters):
        return 2 * clip_grad_norm_(parameters, 0.5, 1 if case == "order 1" else 2).double()

    torch.compiler.reset()
    compiled = torch.compile(clip, backend="aot_eager", fullgraph=True)
    for seed in range(2):
        given, expected = made(seed), made(seed)
        assert compiled(given) == clip(expected)
        assert all(map(torch.equal, [p.grad for p in given[:2]], [p.grad for p in expected[:2]]))


def test_whole_graph_may_hold_a_clip_that_finds_no_gradient():
    parameter = torch.zeros(2, requires_grad=True)
    torch.compiler.reset()
    clip = torch.compile(lambda: clip_grad_norm_([parameter], 9), backend="eager", fullgraph=True)
    assert clip() == 0
    parameter.grad = torch.tensor([3.0, 4.0])
    assert clip() == 5
