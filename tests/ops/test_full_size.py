"""What only a GPU can show: real sizes, with their races, their memory and their stored configs."""

import random

import pytest
import torch

from tests.ops.support import assert_close, assert_softmax_term_close, with_gradient
from tests.ops.topk.support import is_exact
from tests.support import DEVICE, as_bits, assert_same_bits, by_reference
from triton_ops import gather_log_softmax, in_top_k, moe_route, topk, topk_log_softmax, topk_mask
from triton_ops.ops.moe import reference
from triton_ops.ops.thresholds.topk_mask import Keep, TopkMask
from triton_ops.ops.topk.topk import Topk
from triton_ops.tuning.data import DATA_KINDS, borderline_targets, make_input

pytestmark = pytest.mark.gpu

SHAPES = [((50000, 10), 2), ((3000, 1000), 5), ((1100, 9001), 50), ((40, 151936), 64), ((1, 2**22 + 1), 5000)]
each_shape = pytest.mark.parametrize(("shape", "k"), SHAPES, ids=str)


def every_kind(shape, dtype=torch.bfloat16):
    return (make_input(kind, shape, dtype, -1, DEVICE) for kind in DATA_KINDS)


@each_shape
def test_in_top_k(shape, k):
    for x in every_kind(shape):
        targets = borderline_targets(x, k)
        assert torch.equal(in_top_k(x, targets, k), (topk(x, k).indices == targets[:, None]).any(-1))


@each_shape
def test_log_softmax(shape, k):
    grad, repeating = torch.randn(shape[0], k, device=DEVICE) / k, torch.randint(k, (shape[0], k), device=DEVICE)
    for x in every_kind(shape):
        *teacher, teacher_gradient = with_gradient(lambda x: topk_log_softmax(x, k), x, [grad])
        student, student_gradient = with_gradient(lambda x: gather_log_softmax(x, repeating), x, [grad])
        assert_same_bits(teacher[1], by_reference(Topk, (x, None, None), k, -1, True, True, "value", None)[1])
        for log_probs, indices, gradient in ((*teacher, teacher_gradient), (student, repeating, student_gradient)):
            expected = with_gradient(lambda x, at=indices: x.log_softmax(-1).gather(-1, at), x.double(), [grad])
            assert_close(log_probs, expected[0])
            assert_close(gradient, expected[1])
            assert_softmax_term_close(gradient, expected[1], x, indices)
        assert_same_bits(with_gradient(lambda x: gather_log_softmax(x, repeating), x, [grad])[1], student_gradient)


@each_shape
@pytest.mark.parametrize("keep_ties", [False, True])
def test_mask(shape, k, keep_ties):
    grad = torch.randn(shape, dtype=torch.bfloat16, device=DEVICE)
    for x in every_kind(shape):
        result, gradient = with_gradient(lambda x: topk_mask(x, k, fill=-1, keep_ties=keep_ties), x, [grad])
        expected, kept = by_reference(TopkMask, (x, -1), k, -1, "value", keep_ties)
        assert torch.equal(as_bits(result), as_bits(expected))
        assert torch.equal(gradient, by_reference(Keep, (grad, kept, x if keep_ties else None), -1, "value")[0])


@each_shape
def test_abs_within_lengths(shape, k):
    lengths = torch.randint(shape[1], shape[:1], device=DEVICE) >> torch.randint(12, shape[:1], device=DEVICE)
    for x in every_kind(shape):
        assert is_exact(topk(x, k, by="abs", lengths=lengths), x, k, -1, True, True, "abs", lengths)


@pytest.mark.parametrize("seed", range(16))
def test_routers(seed):
    generator = random.Random(seed)
    groups, size = generator.choice([1, 1, 3, 8]), generator.choice([2, 8, 20, 32, 64, 128, 288, 512])
    top_groups, score = generator.randint(1, groups), generator.choice(["softmax", "sigmoid", "sqrt_softplus"])
    k, tokens = generator.randint(1, min(top_groups * size, 10)), generator.choice([100, 2000, 20001])
    bias, grad = torch.randn(groups * size, device=DEVICE) / 10, torch.randn(tokens, k, device=DEVICE)
    bias = None if seed % 2 else bias
    options = {"score": score, "bias": bias, "groups": groups, "top_groups": top_groups}
    for x in every_kind((tokens, groups * size), generator.choice([torch.float32, torch.bfloat16])):
        *routing, gradient = with_gradient(
            lambda x: moe_route(x, k, return_scores=True, return_counts=True, **options), x, [grad]
        )
        experts = reference.choose(x, routing[2], bias, score, k, groups, top_groups, 2)
        weights = reference.weigh(routing[2], experts, 1, True)
        assert_close(routing[2], reference.scores_of(x, score))
        assert_same_bits(routing[1], experts)
        assert_close(routing[0], weights)
        assert_same_bits(routing[3], experts.flatten().bincount(minlength=groups * size))
        assert_close(gradient, reference.route_backward(grad, None, x, experts, 1, None, score, True))


@pytest.mark.parametrize(
    "op", [lambda x: topk_log_softmax(x, 64)[0], lambda x: gather_log_softmax(x, x[:, :64].long())]
)
def test_nothing_vocabulary_sized_is_allocated_but_the_gradient(op):
    x = torch.randn(512, 151936, dtype=torch.bfloat16, device=DEVICE, requires_grad=True)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    loss = op(x).sum()
    assert torch.cuda.max_memory_allocated() - before < 0.05 * x.nbytes
    loss.backward()
    assert torch.cuda.max_memory_allocated() - before < 1.05 * x.nbytes


def test_more_than_2_to_the_31_elements():
    """One test, so that only one process holds this much memory."""
    if torch.cuda.mem_get_info()[0] < 16e9:
        pytest.skip("needs 16 GB of GPU memory")
    memory = torch.zeros(2**31 + 2**16, dtype=torch.bfloat16, device=DEVICE)
    memory[-1] = 100
    for n in (64, 65536, len(memory)):
        x = memory.view(-1, n)
        last, one = torch.full((len(x),), n - 1, device=DEVICE), torch.ones(len(x), 1, device=DEVICE)
        assert in_top_k(x, last, 1).nonzero().tolist() == [[len(x) - 1]]
        assert topk_mask(x, 1, fill=1)[-1, -2:].tolist() == [1, 100]
        assert topk_log_softmax(x, 1)[0][-1].item() == 0
        log_probs, gradient = with_gradient(lambda x, at=last: gather_log_softmax(x, at[:, None] - 1), x, [one])
        assert (log_probs[-1].item(), gradient[-1, -2:].tolist()) == (-100, [1, -1])
        del gradient
    assert moe_route(memory.view(-1, 64), 1).experts[-1].item() == 63
