"""The linear log-softmax ops against the unfused lines in float64, on factors whose products are exact."""

import contextlib

import pytest
import torch
from torch.nn.functional import cross_entropy, linear

from tests.ops.head.support import factors, labels_for, matmuls_in, relative_error, unfused, with_gradients
from tests.ops.sparse.support import integers
from tests.ops.support import assert_close, config_of, pinned
from tests.support import DEVICE, assert_same_bits
from triton_ops import linear_gather_log_softmax, linear_topk, linear_topk_log_softmax
from triton_ops.core import entry
from triton_ops.core.gpu import gpu_of
from triton_ops.tuning.calls import parse_line

OPS = ("linear_gather_log_softmax", "linear_topk_log_softmax", "linear_log_softmax_backward")
WAYS = {
    "tiles": (
        config_of("tiles", band=4, rows=64, stages=2),
        config_of("chunks", band=4, chunk=16, rows=64, columns=256, stages=2, warps=4),
        config_of("gradients", blocks=2, tiles=True),
    ),
    "slices": (
        config_of("slices", band=4, blocks=1),
        config_of("slices", band=4, blocks=1),
        config_of("gradients", blocks=1, tiles=False),
    ),
    "heuristic": (None, None, None),
    "reference": (None, None, None),
}


@pytest.fixture(params=WAYS)
def way(request, monkeypatch):
    if request.param == "reference":
        monkeypatch.setattr("triton_ops.core.op.runs_kernels", lambda device: False)
        monkeypatch.setattr("triton_ops.ops.head.base._LOGITS_AT_ONCE", 1000)
    with contextlib.ExitStack() as stack:
        for op, config in zip(OPS, WAYS[request.param], strict=True):
            stack.enter_context(pinned(op, config))
        entry.drop_plans()
        yield request.param
    entry.drop_plans()


each_way = pytest.mark.usefixtures("way")
each_algorithm = pytest.mark.parametrize("way", ["tiles", "slices"], indirect=True)


def compare(ours, operands, indices, dtype=None, used=slice(None), **options):
    """As in torch, the logits and their gradient are rounded to the product's dtype, and the results once more."""
    dtype = dtype or operands[0].dtype
    results, gradients = with_gradients(ours, *operands, used=used)
    precise = [x.to(dtype).double() for x in operands]
    expected = with_gradients(
        lambda *x: unfused(linear(*x).to(dtype).double(), indices, **options), *precise, used=used
    )
    for actual, exact in zip(results, expected[0], strict=True):
        assert_close(actual, exact)
    for actual, exact, operand in zip(gradients, expected[1], operands, strict=True):
        assert (actual.shape, actual.dtype) == (operand.shape, operand.dtype)
        assert (actual - exact).norm() <= max(torch.finfo(dtype).eps / 2, 2e-6) * exact.norm()
    return *results, *gradients


def check(operands, indices, dtype=None, used=slice(None), **options):
    def ours(input, weight, bias=None):
        return linear_gather_log_softmax(input, weight, indices, bias=bias, **options)

    return compare(ours, operands, indices, dtype, used, **options)


def check_teacher(operands, k, dtype=None, **options):
    def ours(input, weight, bias=None):
        return linear_topk_log_softmax(input, weight, k, bias=bias, **options)

    indices = linear_topk(*operands[:2], k, bias=operands[2] if len(operands) > 2 else None).indices
    assert_same_bits(ours(*operands)[1], indices)
    return compare(ours, operands, indices, dtype, **options)


@each_way
def test_labels():
    input, weight, _ = factors(2, 3, n=512)
    check((input, weight), labels_for(input, classes=512))
    check_teacher((input, weight), 3)


@each_way
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_every_option_at_odd_sizes(dtype):
    operands = factors(2, 3, n=301, d=67, dtype=dtype)
    options = {"temperature": torch.tensor([[0.5], [2]], device=DEVICE), "softcap": 4}
    indices = torch.tensor([5, 5, 300, -1, -301, 7], device=DEVICE).repeat(2, 3, 1)
    check(operands, indices, ignore_index=7, return_stats=True, **options)
    check_teacher(operands, 4, **options)


@pytest.mark.parametrize("way", ["slices", "heuristic", "reference"], indirect=True)
def test_float32(way):
    operands = factors(5, dtype=torch.float32)
    check(operands, labels_for(operands[0], 2, classes=300), return_stats=True, temperature=0.7)
    check_teacher(operands, 4)


@each_way
def test_float32_parameters_under_autocast(way):
    operands = [x * (1 + 2**-12) for x in factors(5, dtype=torch.float32)]
    with torch.autocast(DEVICE.type, torch.bfloat16):
        check(operands, labels_for(operands[0], classes=300), torch.bfloat16)
        check_teacher([operands[0].half(), *operands[1:]], 2, torch.bfloat16)


@each_way
def test_logits_are_rounded_once_and_no_probability_is_above_one():
    input, weight, bias = factors(5, d=64)
    log_probs, *_ = check_teacher((input * 16, weight + 2**-6, bias), 2)
    assert (log_probs <= 0).all()
    check((input * 16, weight + 2**-6, bias), linear(input, weight).argmax(-1), return_stats=True)


@each_way
def test_a_bias_that_masks_whole_slices():
    input, weight, bias = factors(3, n=600)
    bias[:512] = -torch.inf
    *_, of_weight, of_bias = check(
        (input, weight, bias), torch.tensor([599, 512, 550], device=DEVICE), return_stats=True
    )
    assert not of_weight[:512].any()
    assert not of_bias[:512].any()
    check_teacher((input, weight, bias), 3)


@each_algorithm
def test_a_row_of_nan_spoils_no_other(way):
    input, weight, _ = factors(3)
    input[1, 0], labels = torch.nan, torch.tensor([1, 2, 299], device=DEVICE)
    results = (
        *linear_gather_log_softmax(input, weight, labels, return_stats=True),
        linear_topk_log_softmax(input, weight, 1)[0],
    )
    assert [x.flatten().isnan().tolist() for x in results] == [[False, True, False]] * 4


@each_algorithm
def test_any_strides(way):
    input, tokens = integers(2, 4, 16, dtype=torch.bfloat16), torch.randint(270, (2, 4), device=DEVICE).int()
    transposed, shifted = factors(n=16, d=270)[1].T, factors(n=271, d=17)[1][1:, 1:]
    check((input[:, :-1], transposed, factors(n=540)[2][::2]), tokens[:, 1:])
    check((input[0, 0], shifted, factors(n=271)[2][1:]), tokens[0, 1])
    check((input[:1, 0].expand(5, 16), shifted), tokens.T[:1, :].expand(5, 2), temperature=input[0, 0, :10:2].abs() + 1)
    check_teacher((input.transpose(0, 1), transposed), 2)


@each_way
@pytest.mark.parametrize("used", [slice(1, 2), slice(2, 3)], ids=["entropy", "logsumexp"])
def test_the_stats_alone_have_gradients(used):
    operands = factors(3)
    check(operands, labels_for(operands[0], 0), used=used, return_stats=True)


@each_algorithm
def test_very_many_indices_that_repeat(way):
    operands = factors(2)
    check(operands, labels_for(operands[0], 520, classes=300) - 1, ignore_index=3)


@pytest.mark.parametrize("way", ["heuristic", "reference"], indirect=True)
@pytest.mark.parametrize(
    ("rows", "n", "d", "k"), [(0, 9, 8, 2), (3, 9, 8, 0), (3, 9, 0, 2), (1, 1, 1, 1), (70, 9, 8, 9)]
)
def test_extremes_of_size(way, rows, n, d, k):
    operands = factors(rows, n=n, d=d)
    check(operands, labels_for(operands[0], k, classes=n))
    check_teacher(operands, k)


@each_algorithm
def test_each_token_is_scaled_by_its_own_gradient(way):
    input, weight, _ = factors(4)
    input, labels = input.requires_grad_(), labels_for(input, classes=300)
    log_probs, scales = linear_gather_log_softmax(input, weight, labels), torch.tensor([0.0, 1, 2, 4], device=DEVICE)
    (scaled,), (of_sum,) = (
        torch.autograd.grad(log_probs, input, scales, True),
        torch.autograd.grad(log_probs.sum(), input),
    )
    assert of_sum.abs().sum(-1).all()
    assert torch.equal(scaled, of_sum * scales[:, None].bfloat16())


@each_algorithm
def test_all_labels_ignored(way):
    labels = torch.full((3,), -100, device=DEVICE)
    assert not any(x.any() for x in check(factors(3), labels, ignore_index=-100))


@each_way
@pytest.mark.parametrize("spoilt", ["input", "temperature"])
def test_nothing_in_an_ignored_row_reaches_a_gradient(spoilt):
    (input, weight, bias), labels = factors(4, n=40, d=32), torch.tensor([1, -100, 39, 0], device=DEVICE)

    def run(input, temperature):
        def ours(x, weight, bias, own):
            return linear_gather_log_softmax(x, weight, labels, bias=bias, temperature=own, ignore_index=-100)

        results, gradients = with_gradients(ours, input, weight, bias, temperature)
        return [*results, *gradients]

    expected, temperature = run(input, torch.ones(4, device=DEVICE)), torch.ones(4, device=DEVICE)
    input[1], temperature[1] = (torch.nan, 1) if spoilt == "input" else (0, 0)
    torch.testing.assert_close(run(input, temperature), expected, rtol=0, atol=0)
    assert not expected[1][1].any()


@each_way
def test_ignored_rows_change_no_bit_of_the_others(way):
    input, weight, _ = factors(70, d=8)
    labels, is_ignored = labels_for(input, classes=300), torch.rand(70, device=DEVICE) < 0.6
    log_probs, *_ = check((input, weight), labels.masked_fill(is_ignored, -100), ignore_index=-100)
    assert_same_bits(log_probs, linear_gather_log_softmax(input, weight, labels).masked_fill(is_ignored, 0))


@each_way
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=["plain", "autocast"])
def test_logits_that_are_not_rounded(dtype):
    input, weight = (torch.tensor(x, dtype=dtype, device=DEVICE) for x in ([[1, 1]], [[32, 0.125], [32, 0]]))
    weight, label = torch.cat([weight, weight.new_zeros(130, 2)]), torch.tensor([0], device=DEVICE)
    with torch.autocast(DEVICE.type, torch.bfloat16, enabled=dtype == torch.float32):
        (gathered,), (gradient,) = with_gradients(
            lambda x: linear_gather_log_softmax(x, weight, label, round_logits=False), input
        )
        best, _ = linear_topk_log_softmax(input, weight, 1, round_logits=False)
        rounded = linear_gather_log_softmax(input, weight, label)
    assert [round(x.item(), 4) for x in (gathered, best, rounded)] == [-0.6326, -0.6326, -0.6931]
    assert gradient[0, 1].item() == pytest.approx(0.25 * 0.125 * (1 - gathered.exp().item()), rel=2**-7)


@each_algorithm
def test_no_gradient_is_dropped_for_being_small(way):
    input, weight, _ = factors(1)
    bias = torch.linspace(0, -70, 300, device=DEVICE).bfloat16()
    *_, of_bias = check((input, weight, bias), labels_for(input, classes=1))
    assert of_bias.all()
    assert of_bias.abs().min() < 1e-28


def test_a_weight_that_is_tied_to_the_embedding():
    embedding, tokens = torch.randn(50, 8, device=DEVICE), torch.randint(50, (2, 6), device=DEVICE)

    def ours(weight):
        return -linear_gather_log_softmax(weight[tokens[:, :-1]].tanh(), weight, tokens[:, 1:]).mean()

    def plain(weight):
        return cross_entropy(linear(weight[tokens[:, :-1]].tanh(), weight).flatten(0, 1), tokens[:, 1:].flatten())

    torch.testing.assert_close(with_gradients(ours, embedding), with_gradients(plain, embedding))


@each_algorithm
@pytest.mark.parametrize("wanted", range(3), ids=["input", "weight", "bias"])
def test_what_is_frozen_costs_no_work(way, wanted, plans_run):
    operands = factors(3)
    labels = labels_for(operands[0], classes=300)
    expected = check(operands, labels)[1 + wanted]

    def ours(leaf):
        input, weight, bias = (leaf if at == wanted else x for at, x in enumerate(operands))
        return linear_gather_log_softmax(input, weight, labels, bias=bias)

    assert_same_bits(with_gradients(ours, operands[wanted])[1][0], expected)
    assert matmuls_in(plans_run[-1:]) == {"tiles": 2, "slices": 3}[way] * (1 if wanted == 2 else 2)


def test_the_error_does_not_grow_with_the_number_of_slices():
    input, weight = (torch.randn(rows, 16).to(DEVICE, torch.bfloat16) for rows in (16, 2048))
    labels = labels_for(input, classes=2048)

    def errors(function):
        exact = with_gradients(lambda *x: unfused(linear(*x), labels), input.double(), weight.double())
        actual = with_gradients(function, input, weight)
        return torch.tensor(list(map(relative_error, [*actual[0], *actual[1]], [*exact[0], *exact[1]])))

    of_torch = errors(lambda *x: unfused(linear(*x).float(), labels))
    with pinned(OPS[2], config_of("gradients", blocks=1, tiles=True)):
        assert (errors(lambda *x: linear_gather_log_softmax(*x, labels)) <= 1.01 * of_torch).all()


def test_tiles_give_the_same_bits_in_any_batch_and_config_and_in_both_ops():
    input, weight = (torch.randn(rows, 72).to(DEVICE, torch.bfloat16) for rows in (70, 600))
    expected, indices = linear_topk_log_softmax(input[-1], weight, 3, temperature=9)
    for config in (config_of("tiles", band=32, rows=64, stages=2), config_of("tiles", band=128, rows=128, stages=4)):
        with pinned(OPS[0], config):
            actual = linear_gather_log_softmax(input, weight, indices.expand(70, 3), temperature=9, return_stats=True)
        assert_same_bits(actual.log_probs[-1], expected)


def test_a_large_product_masks_the_tables_end_in_a_launch_of_its_own(monkeypatch, configs_run):
    monkeypatch.setattr("triton_ops.ops.sparse.configs.Scoring.resident", lambda *_: 1)
    input, weight, bias = factors(2, n=33 * 256 + 9, d=8)
    weight[-1], labels = input[0] / 2, torch.tensor([33 * 256 + 8, 3], device=DEVICE)
    check((input, weight, bias), labels, return_stats=True)
    check_teacher((input, weight, bias), 2)
    assert {"Tiles", "Chunks"} <= {type(each).__name__ for each in configs_run}
    entry.drop_plans()


@each_algorithm
def test_a_large_last_slice_of_odd_width_leaves_a_tail(way, monkeypatch):
    monkeypatch.setattr("triton_ops.ops.head.configs._WORTH_A_SLICE", 1)
    config, operands = config_of("gradients", blocks=4, tiles=way == "tiles"), factors(3, n=777, d=8)
    for n, edges in ((777, [0, 512, 768, 777]), (776, [0, 512, 776]), (700, [0, 512, 700]), (9, [0, 9])):
        (call,) = parse_line(f"{OPS[2]} --shape 3x8 --n {n} --k 1 --dtype bf16")
        assert call.space.decode(config).edges(call.problem(gpu_of(DEVICE))) == edges
    with pinned(OPS[2], config):
        check(operands, torch.tensor([767, 768, 776], device=DEVICE))


def test_a_second_derivative_is_refused():
    input, weight, _ = factors(2, n=9, dtype=torch.float32)
    log_probs = linear_gather_log_softmax(input.requires_grad_(), weight, labels_for(input, classes=9))
    (gradient,) = torch.autograd.grad(log_probs.sum(), input, create_graph=True)
    with pytest.raises(NotImplementedError, match="a second derivative"):
        gradient.sum().backward()
