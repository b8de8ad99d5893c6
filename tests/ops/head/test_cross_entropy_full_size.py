"""What only a GPU can show of `linear_cross_entropy`: real sizes, their errors, their memory and their bits."""

import pytest
import torch
from torch.nn.functional import cross_entropy, linear

from tests.ops.head.support import labels_for, random_factors, relative_error
from tests.ops.support import config_of, pinned
from tests.support import DEVICE, assert_same_bits
from triton_ops import linear_cross_entropy

pytestmark = pytest.mark.gpu
_LOGITS_AT_ONCE = 2**27


def some_ignored(labels, share):
    return labels.masked_fill(torch.rand(labels.shape, device=DEVICE) < share, -100)


def of_torch(input, weight, labels, scale, **options):
    """The unfused losses, and the gradients of their mean. The weight's is added up in float64 and rounded once."""
    losses, of_input, of_weight = [], [], torch.zeros_like(weight, dtype=torch.float64)
    for x, own in zip(*(each.split(_LOGITS_AT_ONCE // len(weight)) for each in (input, labels)), strict=True):
        logits = linear(x, weight).requires_grad_()
        loss = cross_entropy(logits.to(torch.promote_types(x.dtype, torch.float32)), own, reduction="none", **options)
        (of_logits,) = torch.autograd.grad(loss.sum() * scale / (labels >= 0).sum(), logits)
        losses.append(loss.detach())
        of_input.append(of_logits @ weight)
        of_weight.addmm_(of_logits.double().T, x.double())
    return torch.cat(losses), torch.cat(of_input), of_weight.to(weight.dtype)


def of_ours(input, weight, labels, scale=1, **options):
    leaves = [x.detach().requires_grad_() for x in (input, weight)]
    mean = linear_cross_entropy(*leaves, labels, **options)
    return mean.detach(), *torch.autograd.grad(mean * scale, leaves)


def check_errors(input, weight, labels, scale=1, **options):
    exact = of_torch(input.double(), weight.double(), labels, scale, **options)
    theirs, (mean, *gradients) = (each(input, weight, labels, scale, **options) for each in (of_torch, of_ours))
    losses = linear_cross_entropy(input, weight, labels, reduction="none", **options)
    assert_same_bits(mean, (losses.double().sum() / (labels >= 0).sum()).float())
    for actual, unfused, expected in zip((losses, *gradients), theirs, exact, strict=True):
        for part in (slice(None), slice(-500, None)):  # the last rows have the largest offsets
            errors = [relative_error(x[part], expected[part]) for x in (actual, unfused)]
            assert errors[0] <= 1.02 * errors[1]  # two roundings of the same numbers differ this much by chance
    for again, first in zip(of_ours(input, weight, labels, scale, **options), (mean, *gradients), strict=True):
        assert_same_bits(again, first)


@pytest.mark.parametrize(
    ("rows", "n", "d", "ignored", "options"),
    [
        (5000, 50257, 768, 0.3, {}),
        (1000, 50257, 768, 0.6, {}),
        (65536, 1000, 64, 0, {}),
        (5000, 151936, 256, 0.6, {"label_smoothing": 0.1}),
    ],
    ids=["gpt2", "few tokens", "few classes", "smoothing"],
)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_the_error_is_no_worse_than_that_of_the_unfused_lines(rows, n, d, ignored, options, dtype):
    input, weight = random_factors(rows, n, d, dtype)
    check_errors(input, weight, some_ignored(labels_for(input, classes=n), ignored), 4096, **options)


def test_the_error_of_a_model_that_predicts_well():
    input, weight = random_factors(5000, 50257, 256)
    labels = (len(weight) ** torch.rand(len(input), device=DEVICE)).long() - 1
    check_errors(input + weight[labels] * 4 * torch.rand_like(input[:, :1]), weight, labels)


@pytest.mark.alone
@pytest.mark.parametrize(("rows", "n", "d"), [(16384, 151936, 128), (4200, 2**19, 2112)], ids=["sums", "kept"])
def test_a_chunk_of_more_than_2_to_the_31_logits(rows, n, d):
    input, weight = random_factors(rows, n, d)
    with pinned("linear_cross_entropy", config_of("rowchunks", blocks=128, stages=3)):
        check_errors(input, weight, labels_for(input, classes=n))


@pytest.mark.parametrize(("rows", "d", "most"), [(16384, 1024, 1400e6), (8192, 4096, 3900e6)])
def test_the_peak_memory_with_both_gradients(rows, d, most):
    input, weight = random_factors(rows, 151936, d)
    labels = labels_for(input, classes=len(weight))
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    of_ours(input, weight, labels)
    assert torch.cuda.max_memory_allocated() - before < most


@pytest.mark.parametrize("rows", [300, 5000], ids=["kept", "sums"])
def test_one_cuda_graph_serves_any_number_of_ignored_tokens(rows):
    input, weight = random_factors(rows, 50257, 256)
    labels = (every := labels_for(input, classes=len(weight))).clone()
    of_ours(input, weight, labels)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        results = of_ours(input, weight, labels)
    for share in (0, 0.9, 0.3):
        labels.copy_(some_ignored(every, share))
        graph.replay()
        torch.testing.assert_close(results, of_ours(input, weight, labels), rtol=0, atol=0)
