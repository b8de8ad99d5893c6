"""What only a GPU can show of the linear log-softmax ops: real sizes, their errors, their memory and their bits."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.nn.functional import linear

from tests.ops.head.support import labels_for, random_factors, relative_error, unfused, with_gradients
from tests.ops.sparse.support import integers
from tests.ops.support import assert_close
from tests.support import DEVICE, assert_same_bits
from triton_ops import linear_gather_log_softmax, linear_topk, linear_topk_log_softmax, pin_config
from triton_ops.core.gpu import gpu_of
from triton_ops.tuning.calls import parse_line

pytestmark = pytest.mark.gpu
_BAND = 1024  # rows of logits that the unfused lines hold at once


def of_torch(input, weight, bias, labels, grad):
    """The unfused log-probabilities and gradients. The weight's is added up in float64 and rounded once."""
    log_probs, of_input, of_weight = [], [], 0
    for x, own, upstream in zip(*(each.split(_BAND) for each in (input, labels, grad)), strict=True):
        logits = linear(x, weight, bias).requires_grad_()
        results = unfused(logits.to(torch.promote_types(x.dtype, torch.float32)), own)
        (of_logits,) = torch.autograd.grad(results, logits, upstream.to(results.dtype))
        log_probs.append(results.detach())
        of_input.append(of_logits @ weight)
        of_weight = of_weight + of_logits.double().T @ x.double()
    return torch.cat(log_probs), torch.cat(of_input), of_weight.to(weight.dtype)


def of_ours(input, weight, bias, labels, grad, ignore_index=None):
    leaves = [x.detach().requires_grad_() for x in (input, weight)]
    log_probs = linear_gather_log_softmax(*leaves, labels, bias=bias, ignore_index=ignore_index)
    return log_probs.detach(), *torch.autograd.grad(log_probs, leaves, grad)


@pytest.mark.parametrize(
    ("rows", "n", "d"),
    [(1000, 50257, 768), (65536, 8192, 64), (16384, 151936, 128)],
    ids=["gpt2", "65536 tokens", "past 2**31 logits"],
)
def test_the_error_is_no_worse_than_that_of_the_unfused_lines(rows, n, d):
    input, weight = random_factors(rows, n, d)
    bias = torch.randn_like(weight[:, 0]).index_fill_(0, torch.arange(4096, device=DEVICE), -torch.inf)
    labels, grad = labels_for(input, classes=n - 4096) + 4096, torch.randn(rows, device=DEVICE)
    exact = of_torch(input.double(), weight.double(), bias.double(), labels, grad)
    ours, theirs = (each(input, weight, bias, labels, grad) for each in (of_ours, of_torch))
    for actual, unfused_result, expected in zip(ours, theirs, exact, strict=True):
        for part in (slice(None), slice(-500, None)):  # the last rows have the largest offsets
            errors = [relative_error(x[part], expected[part]) for x in (actual, unfused_result)]
            assert errors[0] <= 1.02 * errors[1]  # two roundings of the same numbers differ this much by chance
    assert not ours[2][:4096].any()
    for again, first in zip(of_ours(input, weight, bias, labels, grad), ours, strict=True):
        assert_same_bits(again, first)


@pytest.mark.parametrize(("rows", "n", "d"), [(3000, 50257, 768), (65536, 1000, 64)])
def test_ignored_tokens_are_as_if_they_were_not_there(rows, n, d):
    (input, weight), counts = random_factors(rows, n, d), torch.rand(rows, device=DEVICE) < 0.4
    labels, grad = labels_for(input, classes=n).where(counts, -100), torch.randn(rows, device=DEVICE)
    log_probs, of_input, of_weight = of_ours(input.where(counts[:, None], torch.nan), weight, None, labels, grad, -100)
    expected = of_ours(input[counts], weight, None, labels[counts], grad[counts])
    assert_same_bits(log_probs[counts], expected[0])
    assert not of_input[~counts].any()
    assert max(map(relative_error, (of_input[counts], of_weight), expected[1:])) < 2**-9


@pytest.mark.parametrize(("rows", "n", "k"), [(1000, 50257, 20), (16384, 151936, 64)])
def test_the_teacher_in_its_last_rows(rows, n, k):
    input, weight = integers(rows, 64, dtype=torch.bfloat16), integers(n, 64, dtype=torch.bfloat16) / 8
    log_probs, indices = linear_topk_log_softmax(input, weight, k, softcap=30)
    assert_same_bits(indices, linear_topk(input, weight, k).indices)
    assert_close(log_probs[-200:], unfused(linear(input[-200:], weight).double(), indices[-200:], softcap=30))


def test_a_token_alone_and_in_large_batches():
    if not parse_line("linear_topk --shape 1x8 --n 8 --k 1")[0].problem(gpu_of(DEVICE)).has_tma:
        pytest.skip("the promise is for GPUs that use tiles")
    input, weight = random_factors(5000, 50257, 768)
    expected, indices = linear_topk_log_softmax(input, weight, 20)
    stats = linear_gather_log_softmax(input, weight, indices, return_stats=True)
    assert_same_bits(stats.log_probs, expected)
    for count in (1, 7, 64, 513):
        assert_same_bits(linear_topk_log_softmax(input[-count:], weight, 20)[0], expected[-count:])
        labelled = linear_gather_log_softmax(input[-count:], weight, indices[-count:, 3], return_stats=True)
        for actual, of_all in zip(labelled, (expected[:, 3], *stats[1:]), strict=True):
            assert_same_bits(actual, of_all[-count:])


@pytest.mark.parametrize("is_frozen", [False, True])
def test_the_logits_are_never_held(is_frozen):
    input, weight = random_factors(8192, 151936, 1024)
    leaves, labels = [input] if is_frozen else [input, weight], labels_for(input, classes=len(weight))
    results = sum(x.requires_grad_().nbytes for x in leaves)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    linear_gather_log_softmax(input, weight, labels).sum().backward()
    assert torch.cuda.max_memory_allocated() - before < results + 0.1 * len(input) * len(weight) * input.itemsize


def small_head(weight_dtype=torch.float16):
    input, weight = torch.randn(256, 64, device=DEVICE).half(), torch.randn(70000, 64, device=DEVICE) / 8
    return input, weight.to(weight_dtype), torch.randint(70000, (256,), device=DEVICE)


def test_a_planned_call_as_the_first_work_of_a_new_thread():
    operands = small_head()
    expected = linear_gather_log_softmax(*operands).clone()  # which leaves the call's memory in torch's cache
    with ThreadPoolExecutor(1) as pool:
        assert torch.equal(pool.submit(linear_gather_log_softmax, *operands).result(), expected)


@pytest.mark.parametrize("weight_dtype", [torch.float16, torch.float32], ids=str)
def test_the_gradients_where_torch_may_add_up_in_float16(weight_dtype, monkeypatch):
    @torch.autocast("cuda", torch.float16)
    def head(input, weight):
        return linear_gather_log_softmax(input, weight, labels)

    *factors, labels = small_head(weight_dtype)
    with pin_config("linear_log_softmax_backward", {"algorithm": "gradients", "blocks": 64, "tiles": True}):
        _, expected = with_gradients(head, *factors)
        monkeypatch.setattr(torch.backends.cuda.matmul, "allow_fp16_accumulation", True)
        _, actual = with_gradients(head, *factors)
    assert all(relative_error(x, y) < 1e-2 for x, y in zip(actual, expected, strict=True))
