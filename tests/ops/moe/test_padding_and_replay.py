"""`moe_route` with a mask or with given experts, and the manual's ways to balance."""

import pytest
import torch
from transformers.models.mixtral.modeling_mixtral import load_balancing_loss_func

from tests.ops.support import assert_close, with_gradient
from tests.support import DEVICE, assert_same_bits, by_reference, functions_in
from triton_ops import moe_route
from triton_ops.ops.moe import reference
from triton_ops.ops.moe.moe_route import MoeRoute

every_score = pytest.mark.parametrize("score", reference.SCORES)
MASK = (torch.arange(16, device=DEVICE) < 10).repeat(2, 1)


def everything(logits, k, grads, **options):
    """The weights, the scores, the experts, the counts and the gradient, which the reference must have too."""

    def route(x):
        weights, experts, scores, counts = moe_route(x, k, return_scores=True, return_counts=True, **options)
        return weights, scores, experts, counts

    weights, scores, experts, counts, gradient = results = with_gradient(route, logits, grads)
    score, mask = options.get("score", "softmax"), options.get("mask")
    operands = (logits, None, 1.0, mask, options.get("experts"))
    plain = by_reference(MoeRoute, operands, k, score, 1, 1, 2, True, True, True)
    torch.testing.assert_close(plain, (weights, experts, scores, counts))
    assert_close(gradient, reference.route_backward(*grads, logits, experts, 1, mask, score, True))
    return results


def grads_for(logits, k):
    return [torch.randn(*logits.shape[:-1], size, device=DEVICE) for size in (k, logits.shape[-1])]


@every_score
def test_masked_tokens_have_no_part_in_anything_and_change_no_other(score):
    logits = torch.randn(2, 16, 12, device=DEVICE).add(2).masked_fill(~MASK[..., None], torch.nan)
    grads = [each.masked_fill(~MASK[..., None], torch.inf) for each in grads_for(logits, 2)]
    masked = everything(logits, 2, grads, score=score, mask=MASK)
    alone = everything(logits[MASK], 2, [each[MASK] for each in grads], score=score)
    assert masked[3].sum() == 40
    assert_same_bits(masked[3], alone[3])
    for at, fill in ((0, 0), (1, 0), (2, -1), (4, 0)):
        assert_same_bits(masked[at][MASK], alone[at])
        assert (masked[at][~MASK] == fill).all()


@pytest.mark.parametrize("experts", [8, 2304])
def test_a_mask_may_be_integers_and_may_broadcast(experts):
    logits, mask = torch.randn(3, 2, experts, device=DEVICE).transpose(0, 1), torch.tensor([2, 0, -1], device=DEVICE)
    _, _, chosen, counts, _ = everything(logits, 2, grads_for(logits, 2), mask=mask)
    assert ((chosen >= 0).all(-1).tolist(), counts.sum()) == ([[True, False, True]] * 2, 8)


@every_score
def test_replaying_a_choice_gives_its_bits(score):
    logits = torch.randn(5, 24, device=DEVICE) + 2
    first = everything(logits, 3, grads := grads_for(logits, 3), score=score)
    for again, expected in zip(everything(logits, 3, grads, score=score, experts=first[2].int()), first, strict=True):
        assert_same_bits(again, expected)


@every_score
def test_replayed_experts_may_repeat_or_be_padding(score):
    logits, given = torch.rand(4, 6, device=DEVICE) + 1, [[5, 5, 0], [-1, 2, 6], [-7, -(2**32), 6], [1, 1, 1]]
    expected = torch.tensor([[5, 5, 0], [-1, 2, -1], [-1, -1, -1], [1, 1, 1]], device=DEVICE)

    def plain(x):
        scores = reference.SCORES[score](x)
        weights = scores.gather(-1, expected.clamp(min=0)) * (expected >= 0)
        return weights / weights.sum(-1, keepdim=True).clamp(min=1e-9), scores

    grads, given = grads_for(logits, 3), torch.tensor(given, device=DEVICE).T.contiguous().T
    weights, scores, experts, counts, gradient = everything(logits, 3, grads, score=score, experts=given)
    assert (experts.tolist(), counts.tolist()) == (expected.tolist(), [1, 3, 1, 0, 0, 2])
    torch.testing.assert_close((weights, scores, gradient), with_gradient(plain, logits, grads))


def test_the_manuals_losses_and_bias_update_leave_padding_out():
    manual, logits = functions_in("moe.md"), torch.randn(2, 16, 8, device=DEVICE, requires_grad=True)
    routing = moe_route(logits, 2, mask=MASK, return_scores=True, return_counts=True)
    ours = manual.balancing_loss(routing, MASK), manual.z_loss(logits, MASK)
    plain = load_balancing_loss_func((logits[MASK],), 8, 2), logits[MASK].logsumexp(-1).square().mean()
    torch.testing.assert_close(*[[(x, torch.autograd.grad(x, logits)) for x in each] for each in (ours, plain)])
    manual.update_bias(bias := torch.zeros(8, device=DEVICE), routing)
    loads = logits[MASK].topk(2).indices.flatten().bincount(minlength=8)
    torch.testing.assert_close(bias, 1e-3 * (5.0 - loads).sign())
