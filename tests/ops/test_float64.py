"""float64 logits keep their precision until they are compared, or their row's largest is subtracted."""

import pytest
import torch

from tests.ops.head.support import labels_for, unfused, with_gradients
from tests.support import DEVICE
from triton_ops import gather_log_softmax, moe_route, topk_log_softmax


def doubles(values):
    return torch.tensor(values, dtype=torch.float64, device=DEVICE)


def assert_close(actual, expected):
    for x, y in zip([*actual[0], *actual[1]], [*expected[0], *expected[1]], strict=True):
        torch.testing.assert_close(x.double(), y, rtol=1e-5, atol=2e-6)


def test_two_logits_that_round_to_the_same_float32(path):
    logits = doubles([1e9 + 1, 1e9])
    assert gather_log_softmax(logits, torch.tensor(0, device=DEVICE)).item() == pytest.approx(-0.3132617)
    weights, experts, _, _ = moe_route(logits.flip(0), 1, normalize=False)
    assert (weights.item(), experts.item()) == (pytest.approx(0.7310586), 1)


@pytest.mark.parametrize(("n", "softcap"), [(7, None), (200, 2.0**32), (1500, None), (9001, None)])
def test_the_log_softmax_ops_and_their_gradients(n, softcap, path):
    logits, temperature = torch.randn(3, n, dtype=torch.float64, device=DEVICE) * 3 + 1e9, doubles([0.5, 1, 2])
    labels, best = labels_for(logits, 2), logits.topk(3).indices

    def ours(x):
        options = {"temperature": temperature, "softcap": softcap}
        return gather_log_softmax(x, labels, return_stats=True, **options), topk_log_softmax(x, 3, **options)

    def theirs(x):
        return unfused(x, labels, temperature, softcap, return_stats=True), unfused(x, best, temperature, softcap)

    assert_close(with_gradients(ours, logits), with_gradients(theirs, logits))


def routed_in_torch(logits, k, score, bias, groups, top_groups, group_top):
    scores = {"softmax": logits.softmax(-1), "sigmoid": logits.sigmoid(), "none": logits}[score]
    choice = (scores if bias is None else scores + bias).detach().unflatten(-1, (groups, -1))
    kept = choice.topk(group_top).values.sum(-1).topk(top_groups).indices
    is_kept = torch.zeros_like(choice[..., 0], dtype=torch.bool).scatter(-1, kept, True)
    experts = choice.masked_fill(~is_kept[..., None], -torch.inf).flatten(-2).topk(k).indices
    return scores.gather(-1, experts), experts


@pytest.mark.parametrize("has_bias", [False, True], ids=["no bias", "bias"])
@pytest.mark.parametrize("sizes", [(1, 1, 1), (3, 2, 2), (6, 3, 1)], ids=str)
@pytest.mark.parametrize(("score", "offset", "spread"), [("softmax", 1e9, 1), ("sigmoid", 1, 1e-9), ("none", 1, 1e-9)])
def test_the_router_and_its_gradient(score, offset, spread, sizes, has_bias, path):
    logits = torch.randn(5, 30, dtype=torch.float64, device=DEVICE) * spread + offset
    bias = torch.randn(30, dtype=torch.float64, device=DEVICE) * spread / 10 if has_bias else None
    options = {"score": score, "bias": bias, **dict(zip(("groups", "top_groups", "group_top"), sizes, strict=True))}
    assert torch.equal(moe_route(logits, 5, **options).experts, routed_in_torch(logits, 5, **options)[1])
    assert_close(
        with_gradients(lambda x: moe_route(x, 5, normalize=False, **options).weights, logits),
        with_gradients(lambda x: routed_in_torch(x, 5, **options), logits),
    )


@pytest.mark.parametrize("groups", [1, 4])
def test_ties_and_special_values_rank_as_in_float32(groups, path):
    logits = doubles([-torch.inf, 0, -0.0, 1, 1, torch.inf, torch.nan, -2])[torch.randint(8, (40, 12), device=DEVICE)]
    wide, narrow = (
        moe_route(x, 3, score="none", groups=groups, top_groups=groups // 2 or 1) for x in (logits, logits.float())
    )
    assert torch.equal(wide.experts, narrow.experts)


@pytest.mark.parametrize("rows", [0, 3])
def test_no_rows_or_a_zero_tensor_upstream_give_a_gradient_of_zeros(rows, path):
    logits = torch.randn(rows, 12, dtype=torch.float64, device=DEVICE, requires_grad=True)
    labels = torch.tensor([1, -1, 5], device=DEVICE)[:rows]
    routing = moe_route(logits, 2, groups=3, top_groups=2, mask=labels >= 0)
    assert (routing.experts[1:2] == -1).all()
    for result in (routing.weights, gather_log_softmax(logits, labels), topk_log_softmax(logits, 2)[0]):
        (gradient,) = torch.autograd.grad(result, logits, torch._efficientzerotensor(result.shape, device=DEVICE))
        assert torch.equal(gradient, torch.zeros_like(logits))
