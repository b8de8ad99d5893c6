"""`topk_log_softmax` and `gather_log_softmax`, against torch's log-softmax in float64 and its autograd."""

import pytest
import torch

from tests.ops.support import (
    LAYOUTS,
    assert_close,
    assert_softmax_term_close,
    config_of,
    hard_rows,
    laid_out,
    pinned,
    with_gradient,
)
from tests.ops.topk.support import ALGORITHMS
from tests.support import DEVICE, FLOAT_DTYPES, INTEGER_DTYPES, assert_same_bits, by_reference
from triton_ops import gather_log_softmax, topk_log_softmax
from triton_ops.ops.head.log_softmax import GatherLogSoftmax
from triton_ops.ops.head.log_softmax_backward import LogSoftmaxBackward

SPLIT = config_of("stream", rows=2, block=256, blocks=2, warps=1)


def reference(logits, indices, temperature):
    return by_reference(GatherLogSoftmax, (logits, indices, temperature, None, None, None))


def reference_gradient(grad, logits, indices, temperature):
    operands = (grad, logits, indices, reference(logits, indices, temperature)[1], temperature, *[None] * 5)
    return by_reference(LogSoftmaxBackward, operands, False, False)[0]


def check_against_torch(log_probs, gradient, logits, indices, grad, temperature):
    def exact(x):
        return (x / temperature).log_softmax(-1).gather(-1, indices.long())

    expected, expected_gradient = with_gradient(exact, logits.double(), [grad.double()])
    assert (log_probs.dtype, gradient.dtype) == (torch.float32, logits.dtype)
    assert_close(log_probs, expected)
    assert_close(gradient, expected_gradient)
    assert_softmax_term_close(gradient, expected_gradient, logits, indices, temperature)
    assert_close(reference(logits, indices, temperature)[0], expected)
    assert_close(reference_gradient(grad, logits, indices, temperature), expected_gradient)


def check_teacher(logits, k, temperature=1.0):
    grad = torch.randn(*logits.shape[:-1], k, device=DEVICE) / max(k, 1)
    log_probs, indices, gradient = with_gradient(
        lambda x: topk_log_softmax(x, k, temperature=temperature), logits, [grad]
    )
    assert_same_bits(indices, logits.cpu().sort(dim=-1, descending=True, stable=True).indices[..., :k])
    check_against_torch(log_probs, gradient, logits, indices, grad, temperature)


def check_student(logits, indices, temperature=1.0):
    grad = torch.randn(indices.shape, device=DEVICE) / max(indices.shape[-1], 1)
    results = with_gradient(lambda x: gather_log_softmax(x, indices, temperature=temperature), logits, [grad])
    check_against_torch(*results, logits, indices, grad, temperature)


def some_indices(logits, count, classes=None):
    return torch.randint(classes or logits.shape[-1], (*logits.shape[:-1], count), device=DEVICE)


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_every_algorithm_on_hard_data(algorithm):
    config, n, _ = ALGORITHMS[algorithm]
    with pinned("topk_log_softmax", config):
        check_teacher(hard_rows(n - 3, torch.bfloat16), 6, temperature=2)


@pytest.mark.parametrize("algorithm", ["tile", "block", "prune-split"])
@pytest.mark.parametrize("layout", ["offset", "transposed", "permuted"])
def test_teacher_layouts(algorithm, layout):
    config, n, _ = ALGORITHMS[algorithm]
    with pinned("topk_log_softmax", config):
        check_teacher(laid_out(layout, n), 6)


@pytest.mark.parametrize("config", [None, SPLIT], ids=["whole", "split"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_student_layouts(layout, config):
    logits = laid_out(layout, 600, torch.float16)
    with pinned("gather_log_softmax", config):
        check_student(logits, some_indices(logits, 10)[..., ::2], temperature=0.7)


@pytest.mark.parametrize("dtype", FLOAT_DTYPES, ids=str)
def test_every_dtype(dtype):
    logits = hard_rows(300, dtype)
    check_teacher(logits, 5)
    check_student(logits, some_indices(logits, 5))


@pytest.mark.parametrize("dtype", INTEGER_DTYPES, ids=str)
def test_indices_of_any_integer_dtype(dtype):
    logits = torch.randn(2, 300, device=DEVICE)
    check_student(logits, some_indices(logits, 5, classes=100).to(dtype))


def test_minus_infinity_fills_whole_segments_and_is_chosen():
    logits = torch.full((2, 1200), -torch.inf, device=DEVICE)
    logits[0, 700:703], logits[1, -1] = torch.randn(3, device=DEVICE), -1e30
    with pinned("topk_log_softmax", ALGORITHMS["prune-split"].config), pinned("gather_log_softmax", SPLIT):
        check_teacher(logits, 6)
        check_student(logits, torch.tensor([[0, 701], [1199, 5]], device=DEVICE))
        assert topk_log_softmax(logits, 2)[0][1].tolist() == [0, -torch.inf]


def test_a_row_with_no_softmax_is_nan_as_in_torch():
    logits = torch.randn(4, 40, device=DEVICE)
    logits[0], logits[1, 3], logits[2, 5] = -torch.inf, torch.inf, torch.nan
    check_teacher(logits, 3)
    check_student(logits, some_indices(logits, 3))


def test_large_logits_lose_no_precision():
    check_teacher(torch.randn(2, 300, device=DEVICE) + 1e4, 5, temperature=0.3)


@pytest.mark.parametrize(("count", "classes"), [(40, 1), (40, 7), (513, 3000), (600, 30)])
def test_repeated_indices_add_their_gradients(count, classes):
    logits = torch.randn(2, 3000, device=DEVICE).bfloat16()
    check_student(logits, some_indices(logits, count, classes).int())


@pytest.mark.parametrize("count", [3, 600])
def test_a_negative_index_is_impossible_and_has_no_gradient(count):
    logits = torch.randn(9, device=DEVICE)
    indices = torch.tensor([-100, 4, -9] + [-1] * (count - 3), device=DEVICE)
    grad = torch.full((count,), torch.nan, device=DEVICE).index_fill_(0, indices.new_tensor(1), 2)
    log_probs, gradient = with_gradient(lambda x: gather_log_softmax(x, indices), logits, [grad])
    assert torch.equal(log_probs.isneginf(), indices != 4)
    check_against_torch(log_probs[1:2], gradient, logits, indices[1:2], grad[1:2], 1)
    assert_close(reference(logits, indices, 1)[0], log_probs)
    assert_close(reference_gradient(grad, logits, indices, 1), gradient)


@pytest.mark.parametrize(
    ("shape", "k"), [((1,), 1), ((70, 3), 3), ((2, 5), 0), ((0, 5), 2), ((1, 1300), 1100)], ids=str
)
def test_extremes_of_size(shape, k):
    logits = torch.randn(shape, device=DEVICE)
    check_teacher(logits, k)
    check_student(logits, some_indices(logits, k))


@pytest.mark.parametrize("k", [4150, 4200])
def test_nearly_all_of_a_row_that_is_too_long_to_sort_in_one_program(k):
    logits = torch.randn(2, 4200, device=DEVICE)
    log_probs, indices = topk_log_softmax(logits, k)
    assert torch.equal(indices, logits.argsort(descending=True, stable=True)[:, :k])
    torch.testing.assert_close(log_probs, logits.log_softmax(-1).gather(-1, indices))


def test_the_gradient_of_a_sum_is_expanded():
    logits = torch.randn(3, 50, device=DEVICE, requires_grad=True)
    log_probs, indices = topk_log_softmax(logits, 4)
    log_probs.sum().backward()
    check_against_torch(log_probs, logits.grad, logits, indices, torch.ones_like(log_probs), 1)


def test_the_gradient_of_part_of_a_row_from_the_whole_rows_normalisers():
    logits, indices = torch.randn(3, 50, device=DEVICE), torch.randint(50, (3, 9), device=DEVICE)
    grad, (_, normalisers) = (
        torch.randn(3, 9, device=DEVICE),
        torch.ops.triton_ops.gather_log_softmax(logits, indices, 2.0),
    )
    part = torch.ops.triton_ops.log_softmax_backward(
        grad, logits[:, 20:40], (indices - 20).where(indices < 40, -1).clamp(min=-1), normalisers, 2.0, False, True
    )
    assert_close(part, reference_gradient(grad, logits, indices, 2.0)[:, 20:40])


def test_a_row_of_minus_infinity_adds_nothing_to_a_longer_rows_normaliser():
    logits = torch.tensor([[-torch.inf] * 2, [-torch.inf, torch.nan]], device=DEVICE)
    _, normalisers = torch.ops.triton_ops.gather_log_softmax(
        logits, torch.zeros(2, 1, dtype=torch.int64, device=DEVICE), 1.0
    )
    assert (normalisers[0].tolist(), normalisers[1].isnan().all()) == ([-torch.inf, 0], True)
