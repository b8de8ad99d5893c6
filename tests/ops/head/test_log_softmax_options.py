"""The softcap, temperatures for each row, ignored labels, the entropy and logsumexp."""

import functools

import pytest
import torch

from tests.ops.head.support import labels_for, unfused, with_gradients
from tests.ops.support import laid_out, pinned
from tests.ops.topk.support import ALGORITHMS
from tests.support import DEVICE, assert_same_bits
from triton_ops import LogProbs, gather_log_softmax, topk_log_softmax

TEMPERATURES = torch.tensor([0.5, 1, 1.5, 2], device=DEVICE)


on_both_paths = pytest.mark.usefixtures("path")


def assert_like_unfused(actual, expected, softcap):
    """float32 holds a capped logit to half a last bit of the cap, and several such roundings go into a result."""
    for x, y in zip([*actual[0], *actual[1]], [*expected[0], *expected[1]], strict=True):
        rtol, atol = max(1e-5, torch.finfo(x.dtype).eps), 2e-6 + 4e-7 * (softcap or 0)
        torch.testing.assert_close(x, y.to(x.dtype), rtol=rtol, atol=atol, equal_nan=True)


def check(logits, indices, used=slice(None), **options):
    actual = with_gradients(lambda x: gather_log_softmax(x, indices, **options), logits, used=used)
    expected = with_gradients(lambda x: unfused(x, indices, **options), logits.double(), used=used)
    assert_like_unfused(actual, expected, options.get("softcap"))
    assert [x.dtype for x in actual[0]] == [torch.float32] * len(actual[0])
    return *actual[0], *actual[1]


def check_teacher(logits, k, **options):
    indices = logits.sort(dim=-1, descending=True, stable=True).indices[..., :k]
    assert_same_bits(topk_log_softmax(logits, k, **options)[1], indices)
    actual = with_gradients(lambda x: topk_log_softmax(x, k, **options), logits)
    expected = with_gradients(lambda x: unfused(x, indices, **options), logits.double())
    assert_like_unfused(actual, expected, options.get("softcap"))


def wide_logits(*shape, dtype=torch.float32):
    return (torch.rand(shape) * 240 - 120).to(DEVICE, dtype)


@on_both_paths
@pytest.mark.parametrize("softcap", [None, 30])
@pytest.mark.parametrize(("n", "dtype"), [(1001, torch.bfloat16), (9000, torch.float32), (7, torch.float64)])
def test_a_temperature_for_each_row_and_a_softcap(n, dtype, softcap):
    logits, options = wide_logits(4, n, dtype=dtype), {"temperature": TEMPERATURES, "softcap": softcap}
    check(logits, labels_for(logits, 3, classes=5), return_stats=True, **options)
    check(logits / 32, labels_for(logits), **options)
    check_teacher(logits, 5, **options)


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_padding_stays_out_of_a_capped_softmax_while_minus_infinity_counts(algorithm):
    config, n, _ = ALGORITHMS[algorithm]
    logits = torch.randn(4, n - 3, device=DEVICE)
    logits[:, 8:] = -torch.inf
    with pinned("topk_log_softmax", config):
        check_teacher(logits, 6, softcap=2, temperature=TEMPERATURES)


@pytest.mark.parametrize("softcap", [1e-3, 50, 1e6])
def test_a_softcap_is_as_exact_as_float32_allows(softcap):
    """With one class, logsumexp is the capped logit."""
    ratios = torch.cat([torch.logspace(-8, 2, 200), torch.linspace(0.4, 0.6, 56)])
    logits = (torch.cat([ratios, -ratios])[:, None] * softcap).to(DEVICE)
    capped = gather_log_softmax(logits, labels_for(logits), softcap=softcap, return_stats=True).logsumexp
    torch.testing.assert_close(capped.double(), softcap * (logits[:, 0].double() / softcap).tanh(), rtol=5e-7, atol=0)


@on_both_paths
@pytest.mark.parametrize("shape", [(), (3,), (2, 1), (2, 3)], ids=str)
def test_temperatures_broadcast(shape):
    logits = laid_out("permuted", 40).transpose(0, 1).transpose(1, 2).contiguous().transpose(1, 2)
    temperature = (torch.rand(shape, device=DEVICE) + 0.5).half()
    check(logits, labels_for(logits), temperature=temperature, return_stats=True)
    check_teacher(logits.transpose(0, 1).contiguous().transpose(0, 1), 2, temperature=temperature)


@on_both_paths
def test_a_bad_temperature_in_a_tensor_spoils_only_its_own_row():
    logits = torch.randn(5, 30, device=DEVICE)
    temperature = torch.tensor([0, -1, torch.nan, torch.inf, 2], device=DEVICE)
    function = functools.partial(gather_log_softmax, indices=labels_for(logits), temperature=temperature)
    results, gradients = with_gradients(functools.partial(function, return_stats=True), logits)
    for x in (*results, *gradients, topk_log_softmax(logits, 2, temperature=temperature)[0]):
        assert x[:4].isnan().all()
        assert x[4].isfinite().all()


@on_both_paths
def test_ignored_labels_give_zero_and_no_gradient():
    logits, labels = torch.randn(4, 1000, device=DEVICE), torch.tensor([3, -100, 999, -100], device=DEVICE)
    log_probs, gradient = check(logits, labels, ignore_index=-100)
    assert_like_unfused(
        ([log_probs], []), ([-torch.nn.functional.cross_entropy(logits, labels, reduction="none")], []), 0
    )
    assert not gradient[1::2].any()
    assert not any(x.any() for x in check(logits, torch.full_like(labels, -100), ignore_index=-100))


@on_both_paths
@pytest.mark.parametrize("count", [8, 520])
def test_a_class_may_be_ignored_while_other_padding_is_impossible(count):
    logits = torch.randn(2, 6, device=DEVICE)
    indices = (torch.arange(2 * count, device=DEVICE) % 8 - 2).view(2, count).to(torch.int8)
    log_probs, _ = check(logits.double(), indices, ignore_index=0)
    assert torch.equal(log_probs == 0, indices == 0)
    assert torch.equal(log_probs.isneginf(), indices < 0)


@on_both_paths
@pytest.mark.parametrize("used", [slice(0, 1), slice(1, 2), slice(2, 3)], ids=LogProbs._fields)
def test_each_result_has_its_own_gradient_and_masked_classes_add_nothing(used):
    logits = torch.randn(2, 9000, device=DEVICE) * 3
    logits[0, :8500], logits[1, 1::2] = -torch.inf, -torch.inf
    *_, gradient = check(logits, torch.tensor([8600, 2], device=DEVICE), used, temperature=0.7, return_stats=True)
    assert not gradient[logits.isneginf()].any()


@on_both_paths
def test_the_entropy_of_a_certain_and_of_an_even_choice():
    logits = torch.tensor([[1e4, -torch.inf, -3e38, 0], [1e4] * 4, [-torch.inf] * 4], device=DEVICE)
    stats = gather_log_softmax(logits, torch.zeros(3, dtype=torch.int64, device=DEVICE), return_stats=True)
    assert type(stats) is LogProbs
    assert (stats.log_probs[0], stats.entropy[0], stats.logsumexp[0]) == (0, 0, 1e4)
    assert stats.entropy[1].item() == -stats.log_probs[1].item() == pytest.approx(1.3862944)
    assert stats.entropy[2].isnan()
    assert stats.logsumexp[2].isneginf()


@on_both_paths
@pytest.mark.parametrize(("shape", "count"), [((3, 9), (0,)), ((0, 9), ()), ((9,), ()), ((9,), (0,))], ids=str)
def test_stats_need_no_indices_and_no_batch(shape, count):
    logits = torch.randn(shape, device=DEVICE)
    check(logits, labels_for(logits, *count), return_stats=True)


def test_shifted_labels_and_the_gradient_of_a_sum():
    logits, tokens = torch.randn(2, 5, 50, device=DEVICE, requires_grad=True), torch.randint(50, (2, 5), device=DEVICE)
    losses = [
        sum(x.sum() for x in function(logits[:, :-1], tokens[:, 1:], return_stats=True))
        for function in (gather_log_softmax, unfused)
    ]
    torch.testing.assert_close(*[(loss, torch.autograd.grad(loss, logits)) for loss in losses])


def test_a_second_derivative_through_the_entropy_is_refused():
    logits, scale = torch.randn(2, 8, device=DEVICE, requires_grad=True), torch.ones(2, device=DEVICE).requires_grad_()
    entropy = gather_log_softmax(logits, labels_for(logits), return_stats=True).entropy
    (gradient,) = torch.autograd.grad(entropy, logits, scale, create_graph=True)
    with pytest.raises(NotImplementedError, match="a second derivative"):
        torch.autograd.grad(gradient.sum(), scale)
