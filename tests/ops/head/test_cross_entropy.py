"""`linear_cross_entropy` against `F.cross_entropy` in float64, on factors whose products are exact."""

import pytest
import torch
from torch.nn.functional import cross_entropy, linear

from tests.ops.head.support import factors, labels_for, matmuls_in, with_gradients
from tests.ops.support import assert_close, config_of, pinned
from tests.support import DEVICE, assert_same_bits
from triton_ops import linear_cross_entropy
from triton_ops.core import entry


@pytest.fixture(params=["tiles", "torch", "reference"])
def way(request, monkeypatch):
    """The matmuls are ours or torch's, on chunks of 128 rows."""
    if request.param == "torch":
        monkeypatch.setattr("triton_ops.ops.head.configs._has_fast_tiles", lambda problem: False)
    if request.param == "reference":
        monkeypatch.setattr("triton_ops.core.op.runs_kernels", lambda device: False)
        monkeypatch.setattr("triton_ops.ops.head.base._LOGITS_AT_ONCE", 1000)
    with pinned("linear_cross_entropy", config_of("rowchunks", blocks=1, stages=3)):
        entry.drop_plans()
        yield request.param
    entry.drop_plans()


each_way = pytest.mark.usefixtures("way")
by_tiles = pytest.mark.parametrize("way", ["tiles"], indirect=True)
by_kernels = pytest.mark.parametrize("way", ["tiles", "torch"], indirect=True)
# With few tokens for their width, the logits' gradient is kept and the backward pass multiplies it.
each_width = pytest.mark.parametrize("d", [2, 24], ids=["sums", "kept"])


def unfused_loss(logits, target, temperature=1.0, softcap=None, z_loss=0.0, weight=None, round_logits=True, **options):
    scaled = logits if softcap is None else softcap * (logits / softcap).tanh()
    scaled = scaled / (temperature[..., None] if torch.is_tensor(temperature) else temperature)
    scaled, labels = scaled.reshape(-1, logits.shape[-1]), target.long().flatten()
    weight, reduction = weight if weight is None else weight.double(), options.pop("reduction", "mean")
    counts = labels != options.get("ignore_index", -100)
    losses = cross_entropy(scaled, labels, weight, reduction="none", **options)
    losses = losses + z_loss * scaled.logsumexp(-1).square() * counts
    divisor = counts.sum() if weight is None else weight[labels[counts]].sum()
    return {"none": losses.view(target.shape), "sum": losses.sum(), "mean": losses.sum() / divisor}[reduction]


def check(operands, target, wanted=slice(None), dtype=None, upstream=1, **options):
    """`operands` are the factors, and then any temperature. The `wanted` ones get a gradient."""
    dtype, positions = dtype or operands[0].dtype, range(len(operands))[wanted]

    def with_leaves(given, leaves):
        given = [leaves[positions.index(at)] if at in positions else x for at, x in enumerate(given)]
        return *[*given, None][:3], {"temperature": given[3]} if given[3:] else {}

    def ours(*leaves):
        input, weight, bias, temperature = with_leaves(operands, leaves)
        return linear_cross_entropy(input, weight, target, linear_bias=bias, **temperature, **options) * upstream

    def exact(*leaves):
        *factors, temperature = with_leaves(precise, leaves)
        logits = linear(*factors)
        logits = logits + (logits.to(dtype) - logits).detach().nan_to_num() * options.get("round_logits", True)
        return unfused_loss(logits, target, **temperature, **options) * upstream

    precise = [x.to(dtype).double() if at < 3 else x.double() for at, x in enumerate(operands)]
    (loss,), gradients = with_gradients(ours, *operands[wanted])
    (expected,), of_exact = with_gradients(exact, *precise[wanted])
    assert loss.dtype == torch.float32
    assert_close(loss, expected)
    for actual, each, operand in zip(gradients, of_exact, operands[wanted], strict=True):
        assert (actual.shape, actual.dtype) == (operand.shape, operand.dtype)
        assert (actual - each).norm() <= max(torch.finfo(dtype).eps / 2, 2e-6) * each.norm()
    return loss, *gradients


def some_ignored(input, classes=300, share=0.3):
    labels = labels_for(input, classes=classes)
    return labels.masked_fill((torch.arange(labels.numel(), device=DEVICE) * 0.618 % 1 < share).view_as(labels), -100)


@each_way
@each_width
@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
def test_each_reduction(d, reduction):
    input, weight, _ = factors(2, 3, d=d)
    check((input, weight), some_ignored(input), reduction=reduction)


@each_way
@each_width
@pytest.mark.parametrize(("dtype", "softcap"), [(torch.bfloat16, None), (torch.float16, 4)], ids=str)
def test_every_option_at_odd_sizes(d, dtype, softcap):
    operands, temperature = factors(2, 5, n=301, d=d + 1, dtype=dtype), torch.tensor([[0.5], [2]], device=DEVICE)
    options = {"weight": torch.rand(301).to(DEVICE) + 0.5, "label_smoothing": 0.1, "z_loss": 0.01}
    labels = torch.tensor([300, 7, 0, 7, 256], device=DEVICE).repeat(2, 1)
    check((*operands, temperature), labels, ignore_index=7, softcap=softcap, **options)


@each_way
def test_the_options_that_keep_the_exponentials():
    input, weight, bias = factors(9, n=301, d=3)
    options = {"weight": torch.rand(301).to(DEVICE), "z_loss": 0.01, "temperature": input[:, 0].abs() / 2 + 0.5}
    check((input, weight, bias), some_ignored(input), slice(2), **options)


@each_way
def test_smoothing_per_token_with_a_learning_weight():
    operands = factors(6)
    check(operands, some_ignored(operands[0]), reduction="none", label_smoothing=1.0, softcap=4, z_loss=0.1)


@each_way
@pytest.mark.parametrize(("d", "share"), [(8, 0.1), (8, 0.7), (160, 0.4)], ids=["sums", "empty chunks", "kept"])
def test_several_chunks(d, share):
    input, weight, _ = factors(260, n=20, d=d)
    check((input, weight), some_ignored(input, 20, share))


@by_tiles
def test_sums_that_are_cut_into_splits(way, monkeypatch):
    monkeypatch.setattr("triton_ops.ops.head.matmuls._LEAST_IN_SPLIT", 32)
    operands = factors(140, n=150, d=8)
    check(operands, some_ignored(operands[0], 150, 0.05))


@pytest.mark.parametrize("way", ["torch", "reference"], indirect=True)
@each_width
def test_float32(way, d):
    operands = factors(5, d=d, dtype=torch.float32)
    check(operands, some_ignored(operands[0]), temperature=0.7, label_smoothing=0.2)


@each_way
@each_width
def test_float32_parameters_under_autocast(d):
    operands = [x * (1 + 2**-12) for x in factors(5, d=d, dtype=torch.float32)]
    with torch.autocast(DEVICE.type, torch.bfloat16):
        check(operands[:2], some_ignored(operands[0]), dtype=torch.bfloat16)


@each_way
@pytest.mark.parametrize("smoothing", [0.0, 0.1])
def test_logits_that_are_not_rounded(smoothing):
    input, weight = (torch.tensor(x, device=DEVICE).bfloat16() for x in ([[1, 1]] * 5, [[32, 0.125], [32, 0]]))
    labels, options = labels_for(input, classes=1), {"round_logits": False, "label_smoothing": smoothing}
    loss, _ = check((input, weight), labels, slice(1, 2), **options)
    assert round(loss.item() - smoothing / 16, 4) == 0.6326


@each_way
def test_the_labels_term_has_no_rounding_error_that_all_rows_share():
    """0.9 / 0.7 is far from a bfloat16. With a float32 weight, the gradient shows that error alone."""
    input, weight = torch.ones(2, 1, device=DEVICE), torch.tensor([[-30.0]] + [[0]] * 999, device=DEVICE)
    with torch.autocast(DEVICE.type, torch.bfloat16):
        options = {"label_smoothing": 0.1, "temperature": 0.7, "reduction": "sum"}
        loss = linear_cross_entropy(input, weight.requires_grad_(), labels_for(input, classes=1), **options)
    assert torch.autograd.grad(loss, weight)[0][0].item() == pytest.approx(-2 * 0.9 / 0.7, rel=2e-4)


@each_way
def test_a_label_far_below_the_peak():
    """The exponentials of such a row, which count from the label's logit, would overflow."""
    input, weight, bias = factors(6, n=600, d=2)
    bias[:256], bias[300], bias[512:] = -torch.inf, 200, bias[512:] + 130
    loss, *_ = check((input, weight, bias), torch.tensor([299, 300, 599, -100, 256, 512], device=DEVICE), slice(2))
    assert loss > 100


@each_way
@each_width
def test_a_float16_loss_scale_saves_small_gradients(d):
    input, weight, _ = factors(8, d=d, dtype=torch.float16)
    options = {"weight": torch.full((300,), 2.0**-22, device=DEVICE), "reduction": "sum"}
    check((input, weight), some_ignored(input), upstream=65536, **options)


@each_way
@each_width
@pytest.mark.parametrize(("spoilt", "reduction"), [("input", "mean"), ("input", "none"), ("temperature", "mean")])
def test_nothing_in_an_ignored_row_reaches_a_gradient(d, spoilt, reduction):
    (input, weight, _), labels = factors(5, n=40, d=d), torch.tensor([1, -100, 39, 0, 0], device=DEVICE)

    def run(input, temperature):
        def ours(x, weight, own):
            return linear_cross_entropy(x, weight, labels, temperature=own, reduction=reduction, z_loss=0.1)

        return with_gradients(ours, input, weight, temperature)

    expected, temperature = run(input, torch.ones(5, device=DEVICE)), torch.ones(5, device=DEVICE)
    input[1], temperature[1] = (torch.nan, 1) if spoilt == "input" else (0, 0)
    torch.testing.assert_close(run(input, temperature), expected, rtol=0, atol=0)
    assert not expected[1][0][1].any()


@each_way
@each_width
@pytest.mark.parametrize("rows", [0, 5])
def test_with_no_token_that_counts_the_mean_is_nan_and_the_gradients_are_zero(d, rows):
    input, weight, _ = factors(rows, n=9, d=d)
    labels = torch.full((rows,), -100, device=DEVICE)
    (loss,), gradients = with_gradients(lambda *x: linear_cross_entropy(*x, labels), input, weight)
    assert loss.isnan()
    assert not any(x.any() for x in gradients)
    assert linear_cross_entropy(input, weight, labels, reduction="sum") == 0


@by_kernels
@each_width
@pytest.mark.parametrize("mistake", [9, -1])
def test_a_target_that_is_no_class_gives_nan(way, d, mistake):
    (input, weight, _), labels = factors(5, n=9, d=d), torch.tensor([1, mistake, 3, 4, 5], device=DEVICE)
    for reduction in ("mean", "none"):
        (loss,), gradients = with_gradients(
            lambda *x, reduction=reduction: linear_cross_entropy(*x, labels, reduction=reduction), input, weight
        )
        assert loss.isnan().sum() == 1
        assert gradients[0].isnan().any(-1).tolist() == [False, True, False, False, False]
        assert gradients[1].isnan().any()


@pytest.mark.parametrize("way", ["reference"], indirect=True)
def test_the_cpu_refuses_a_target_that_is_no_class(way):
    with pytest.raises(IndexError, match="target holds -1, which is out of range: there are 2 classes"):
        linear_cross_entropy(torch.ones(1, 2), torch.ones(2, 2), torch.tensor([-1]))


@by_kernels
@each_width
def test_backward_twice(way, d):
    input, weight, _ = (x.requires_grad_() for x in factors(6, d=d))
    loss = linear_cross_entropy(input, weight, some_ignored(input))
    first = torch.autograd.grad(loss, (input, weight), retain_graph=True)
    for again, once in zip(torch.autograd.grad(loss * 4, (input, weight)), first, strict=True):
        assert torch.equal(again, once * 4)


@by_kernels
@pytest.mark.parametrize(
    ("wanted", "reduction", "matmuls"),
    [(0, "mean", 1), (1, "mean", 2), (1, "none", 2), (2, "mean", 3), (2, "sum", 3), (2, "none", 4)],
)
@each_width
def test_the_number_of_matmuls_and_the_same_bits_whatever_is_wanted(way, d, wanted, reduction, matmuls, plans_run):
    input, weight, _ = factors(6, n=100, d=d)
    labels = some_ignored(input, 100)
    if wanted:
        loss, *_ = check((input, weight), labels, slice(wanted), reduction=reduction)
    else:
        with torch.no_grad():
            loss = linear_cross_entropy(input.requires_grad_(), weight, labels)
    assert matmuls_in(plans_run) == matmuls
    assert_same_bits(loss, linear_cross_entropy(input.detach(), weight, labels, reduction=reduction))


@by_kernels
def test_any_strides(way):
    input, tokens = factors(2, 21, d=16)[0], torch.randint(270, (2, 21), device=DEVICE).int()
    transposed, shifted = factors(n=16, d=270)[1].T, factors(n=271, d=17)[1][1:, 1:]
    check((input[:, :-1], transposed), tokens[:, 1:], weight=torch.rand(540).to(DEVICE)[::2].half())
    check((input[0, 0], shifted, factors(n=540)[2][::2]), tokens[0, 1].short())
    check((input[:1, 0].expand(5, 16), shifted), tokens[0, :1].expand(5), slice(1), reduction="none")


@each_way
@pytest.mark.parametrize(("rows", "n", "d"), [(3, 9, 0), (1, 1, 1)])
def test_extremes_of_size(rows, n, d):
    operands = factors(rows, n=n, d=d)
    check(operands, labels_for(operands[0], classes=n))


def test_a_weight_that_is_tied_to_the_embedding():
    embedding, tokens = torch.randn(50, 8, device=DEVICE), torch.randint(50, (2, 6), device=DEVICE)

    def ours(weight):
        return linear_cross_entropy(weight[tokens[:, :-1]].tanh(), weight, tokens[:, 1:])

    def plain(weight):
        return cross_entropy(linear(weight[tokens[:, :-1]].tanh(), weight).flatten(0, 1), tokens[:, 1:].flatten())

    torch.testing.assert_close(with_gradients(ours, embedding), with_gradients(plain, embedding))


def test_a_program_that_was_exported_with_no_gradient_can_be_trained():
    class Loss(torch.nn.Module):
        def forward(self, input, weight):
            return linear_cross_entropy(input, weight, labels, label_smoothing=0.1)

    input, weight, _ = factors(5, n=9, dtype=torch.float32)
    labels = some_ignored(input, 9)
    exported = torch.export.export(Loss(), (input, weight)).module()
    torch.testing.assert_close(with_gradients(exported, input, weight), with_gradients(Loss(), input, weight))


def test_a_second_derivative_is_refused():
    input, weight, _ = factors(2, n=9, dtype=torch.float32)
    loss = linear_cross_entropy(input.requires_grad_(), weight, labels_for(input, classes=9))
    (gradient,) = torch.autograd.grad(loss, input, create_graph=True)
    with pytest.raises(NotImplementedError, match="a second derivative"):
        gradient.sum().backward()
