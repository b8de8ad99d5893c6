"""`moe_route`."""

import functools
import importlib
import warnings

import pytest
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.ops.support import LAYOUTS, assert_close, config_of, hard_rows, laid_out, pinned, with_gradient
from tests.support import DEVICE, FLOAT_DTYPES, assert_same_bits
from triton_ops import Routing, moe_route
from triton_ops.ops.moe import reference

each_score = pytest.mark.parametrize("score", ["softmax", "sigmoid"])
every_score = pytest.mark.parametrize("score", reference.SCORES)
pytestmark = pytest.mark.filterwarnings("ignore:moe_route. with k=1")


def oracle_experts(logits, scores, bias, score, k, groups=1, top_groups=1, group_top=2):
    """One token at a time."""

    def best(values, count):
        return values.sort(descending=True, stable=True).indices[:count]

    def key(value):
        return (True, 0) if value.isnan() else (False, value.item())

    def rank(row, row_scores):
        top = best(row, group_top)
        if bias is not None:
            return [key(functools.reduce(torch.add, row[top]))]
        total = functools.reduce(torch.add, row_scores[top])
        is_near_bound = score in ("softmax", "sigmoid") and total > group_top - 0.5
        return [key(total)] * (group_top > 1) + [key(row[top[-1 if is_near_bound else 0]])]

    def of_token(row, row_scores):
        members = torch.arange(len(row)).view(groups, -1)
        kept = sorted(range(groups), key=lambda at: rank(row[members[at]], row_scores[members[at]]), reverse=True)
        eligible = members[sorted(kept[:top_groups])].flatten()
        return eligible[best(row[eligible], k)]

    choice = logits.float() if bias is None else scores + bias.float()
    rows = (each.detach().cpu().reshape(-1, choice.shape[-1]) for each in (choice, scores))
    return torch.stack(list(map(of_token, *rows))).view(*choice.shape[:-1], k).to(DEVICE)


def check(logits, k, score="softmax", bias=None, normalize=True, scale=1.0, **grouping):
    """The experts must be exactly the best by the logits and the scores returned. The rest is compared with float64."""

    def ours(x):
        options = {"score": score, "bias": bias, "normalize": normalize, "scale": scale, **grouping}
        weights, experts, scores, counts = moe_route(x, k, return_scores=True, return_counts=True, **options)
        return weights, scores, experts, counts

    def exact(x):
        scores = reference.SCORES[score](x)
        weights = scores.gather(-1, experts)
        return scale * weights / (weights.sum(-1, keepdim=True) + 1e-20 if normalize else 1), scores

    grads = [torch.randn(*logits.shape[:-1], size, device=DEVICE) for size in (k, logits.shape[-1])]
    weights, scores, experts, counts, gradient = with_gradient(ours, logits, grads)
    assert_same_bits(experts, oracle_experts(logits, scores, bias, score, k, **grouping))
    assert_same_bits(counts, experts.flatten().bincount(minlength=logits.shape[-1]))
    assert (weights.dtype, scores.dtype, gradient.dtype) == (torch.float32, torch.float32, logits.dtype)
    expected = with_gradient(exact, logits.double(), [each.double() for each in grads])
    for actual, wanted in zip((weights, scores, gradient), expected, strict=True):
        assert_close(actual, wanted)

    sizes = {"groups": 1, "top_groups": 1, "group_top": 2} | grouping
    assert_same_bits(reference.choose(logits, scores, bias, score, k, **sizes), experts)
    assert_close(reference.route_backward(*grads, logits, experts, scale, None, score, normalize), expected[2])


def test_only_what_is_asked_for_is_returned():
    routing = moe_route(torch.tensor([[0.0, 1, 1, 0]], device=DEVICE), 2)
    assert isinstance(routing, Routing)
    assert (routing.weights.tolist(), routing.experts.tolist(), *routing[2:]) == ([[0.5, 0.5]], [[1, 2]], None, None)


@pytest.mark.parametrize("bias", [-2, -torch.inf])
def test_other_groups_are_excluded_and_not_set_to_zero(bias):
    logits, biases = torch.tensor([[0.0, 0, 0, 3, 2, 1]], device=DEVICE), torch.full((6,), float(bias), device=DEVICE)
    biases[3] = -2
    routing = moe_route(logits, 2, score="sigmoid", bias=biases, groups=2, top_groups=1, group_top=1)
    assert routing.experts.tolist() == [[3, 4]]


@each_score
@pytest.mark.parametrize(("experts", "k"), [(1, 1), (8, 2), (60, 4), (64, 64), (384, 8), (1000, 33), (4096, 3)])
def test_any_number_of_experts(experts, k, score):
    check(torch.randn(3, experts, device=DEVICE), k, score)


@pytest.mark.parametrize(
    ("experts", "k", "groups", "top_groups", "group_top"),
    [
        (256, 8, 8, 4, 2),
        (160, 6, 8, 3, 1),
        (15, 10, 3, 2, 5),
        (12, 3, 12, 5, 1),
        (1023, 4, 33, 7, 3),
        (2304, 8, 9, 2, 2),
    ],
)
def test_groups_of_any_size(experts, k, groups, top_groups, group_top):
    logits, bias = torch.randn(3, experts, device=DEVICE), torch.randn(experts, device=DEVICE) - 1
    logits[0] = logits[0].round()
    for each in (bias, None):
        check(logits, k, "sigmoid", each, scale=2.5, groups=groups, top_groups=top_groups, group_top=group_top)


@each_score
@pytest.mark.parametrize("normalize", [True, False])
@pytest.mark.parametrize("dtype", FLOAT_DTYPES, ids=str)
def test_every_dtype_on_hard_data(dtype, normalize, score):
    bias = torch.randn(96, device=DEVICE).to(dtype).round()[::2]
    check(hard_rows(48, dtype), 5, score, bias, normalize, groups=4, top_groups=2)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_layouts(layout):
    check(laid_out(layout, 32), 3)


@pytest.mark.parametrize("alike", [64, 6], ids=["all-alike", "winners-alike"])
def test_the_guess_is_corrected_by_the_dropped_bits(alike):
    last_bits = torch.arange(64, dtype=torch.int32, device=DEVICE)
    bias = torch.where(last_bits < alike, (last_bits + 0x3F800000).view(torch.float32) - 0.5, 0)
    routing = moe_route(torch.zeros(1, 64, device=DEVICE), 6, score="sigmoid", bias=bias)
    assert routing.experts.tolist() == [list(range(alike - 1, alike - 7, -1))]


@pytest.mark.parametrize(
    ("score", "logits", "expected"),
    [
        ("sigmoid", [18, 19, 25, 30], [3, 2]),
        ("sigmoid", [-200, -150, -120, -130], [2, 3]),
        ("sigmoid", [1e-9, 3e-9, 0, 2e-9], [1, 3]),
        ("softmax", [-300, 0, -250, -200], [1, 3]),
        ("softmax", [1e-9, 3e-9, 0, 2e-9], [1, 3]),
    ],
)
def test_with_no_bias_the_logits_decide_where_the_scores_round_alike(score, logits, expected):
    logits = torch.tensor([logits], dtype=torch.float32, device=DEVICE)
    assert moe_route(logits, 2, score=score).experts.tolist() == [expected]


@pytest.mark.parametrize(
    ("score", "logits", "group_top", "expected"),
    [
        ("sigmoid", [18, 19, 20, 21, 25, 30], 1, [5, 4, 3, 2]),
        ("sigmoid", [18, 40, 19, 25, 20, 21], 2, [3, 5, 4, 2]),  # the lower of two keeps a sum from 2
        ("sigmoid", [-200, -201, -150, -300, -120, -400], 2, [4, 2, 3, 5]),
        ("softmax", [0, -1, -300, -301, -200, -400], 2, [0, 1, 4, 5]),
    ],
)
def test_and_so_they_do_between_groups(score, logits, group_top, expected):
    logits = torch.tensor([logits], dtype=torch.float32, device=DEVICE)
    routing = moe_route(logits, 4, score=score, groups=3, top_groups=2, group_top=group_top)
    assert routing.experts.tolist() == [expected]


@each_score
@pytest.mark.parametrize("group_top", [1, 3])
def test_no_bias_on_hard_data(score, group_top):
    logits = torch.cat(
        [hard_rows(48), torch.randn(3, 48, device=DEVICE) * 3 + torch.tensor([[30], [-120], [0]], device=DEVICE)]
    )
    check(logits, 5, score, groups=6, top_groups=2, group_top=group_top)


def test_one_normalised_expert_warns_once_that_it_has_no_gradient():
    logits = torch.randn(3, 4, device=DEVICE, requires_grad=True)
    with warnings.catch_warnings(record=True) as caught:
        warnings.filterwarnings("default", "moe_route")
        moe_route(logits.detach(), 1), moe_route(logits, 1, normalize=False), moe_route(logits, 2)
        assert not caught
        weights = [moe_route(logits, 1).weights for _ in range(3)]
    assert ["k=1 and normalize=True" in str(each.message) for each in caught] == [True]
    assert weights[0].tolist() == [[1]] * 3


def test_scores_that_underflow_give_no_nan():
    def weights(x):
        return moe_route(x, 2, score="sigmoid").weights

    results = with_gradient(weights, torch.full((1, 4), -200.0, device=DEVICE), [torch.ones(1, 2, device=DEVICE)])
    assert [each.tolist() for each in results] == [[[0, 0]], [[0, 0, 0, 0]]]


@pytest.mark.parametrize("score", ["sqrt_softplus", "none"])
def test_scores_with_no_upper_bound(score):
    logits, bias = torch.randn(3, 2304, device=DEVICE), torch.randn(48, device=DEVICE)
    check(logits, 8, score)
    for each in (bias, None):
        check(logits[:, :48].round() * 3, 5, score, each, normalize=False, groups=6, top_groups=2)


@pytest.mark.parametrize("normalize", [True, False])
def test_the_root_of_a_softplus_has_a_finite_gradient_at_both_ends(normalize):
    logits = torch.tensor([[-100.0, 100, -200], [-100, -100, -torch.inf]], device=DEVICE, requires_grad=True)
    weights, experts, scores, _ = moe_route(logits, 3, score="sqrt_softplus", normalize=normalize, return_scores=True)
    (weights[:, 0].sum() + scores.sum()).backward()
    assert experts.tolist() == [[1, 0, 2], [0, 1, 2]]
    assert_close(scores, torch.nn.functional.softplus(logits).sqrt())
    assert logits.grad.isfinite().all()
    assert logits.grad[0, 1].item() == pytest.approx(0.05 if normalize else 0.1)


@every_score
@pytest.mark.parametrize("used", ["weights", "scores"])
def test_a_gradient_from_one_result_alone_and_none_for_the_bias(used, score):
    logits, bias = (torch.randn(shape, device=DEVICE, requires_grad=True) for shape in ((3, 12), (12,)))
    routing = moe_route(logits, 3, score=score, bias=bias, return_scores=True)
    getattr(routing, used).square().sum().backward()
    scores = reference.scores_of(logits, score)
    expected = {"weights": reference.weigh(scores, routing.experts, 1, True), "scores": scores}[used]
    assert_close(logits.grad, *torch.autograd.grad(expected.square().sum(), logits))
    assert bias.grad is None


def test_a_tokens_bits_depend_neither_on_the_config_nor_on_the_batch():
    logits = torch.randn(9, 96, device=DEVICE)
    logits[4] = logits[4] * 1e-6  # its guess fails, and with it that of its whole tile

    def route(x):
        return moe_route(x, 6, bias=logits[0] / 100, return_scores=True)[:3]

    alone = [torch.stack(each) for each in zip(*map(route, logits), strict=True)]
    for config in (config_of("tile", rows=8, span=4, warps=1), config_of("tile", rows=2, span=128, warps=2)):
        with pinned("moe_route", config):
            for together, expected in zip(route(logits), alone, strict=True):
                assert_same_bits(together, expected)


def test_no_tokens():
    logits = torch.zeros(2, 0, 4, device=DEVICE, requires_grad=True)
    routing = moe_route(logits, 2, return_counts=True)
    routing.weights.sum().backward()
    assert (routing.experts.shape, routing.counts.tolist(), logits.grad.shape) == ((2, 0, 2), [0] * 4, (2, 0, 4))


@settings(max_examples=12)
@given(data=st.data())
def test_random_problems(data):
    groups, size = data.draw(st.integers(1, 9)), data.draw(st.integers(1, 20))
    top_groups, group_top = data.draw(st.integers(1, groups)), data.draw(st.integers(1, size))
    k = data.draw(st.integers(1, min(top_groups * size, 8)))
    torch.manual_seed(data.draw(st.integers(0, 99)))
    logits = torch.randn(data.draw(st.integers(1, 5)), groups * size, device=DEVICE).round(decimals=1)
    check(logits, k, groups=groups, top_groups=top_groups, group_top=group_top)


ROUTERS = {
    "Mixtral": ("mixtral", "MixtralTopKRouter", {"num_local_experts": 8, "num_experts_per_tok": 2}, {}),
    "Qwen3Moe": (
        "qwen3_moe",
        "Qwen3MoeTopKRouter",
        {"num_experts": 128, "norm_topk_prob": False},
        {"normalize": False},
    ),
    "DeepseekV3": (
        "deepseek_v3",
        "DeepseekV3TopkRouter",
        {"n_routed_experts": 256, "n_group": 8, "topk_group": 4, "routed_scaling_factor": 2.5},
        {"score": "sigmoid", "groups": 8, "top_groups": 4, "scale": 2.5},
    ),
}


@pytest.mark.parametrize("model", ROUTERS)
def test_agrees_with_transformers(model):
    module, name, settings, options = ROUTERS[model]
    config = getattr(transformers, f"{model}Config")(hidden_size=128, **settings)
    router = getattr(importlib.import_module(f"transformers.models.{module}.modeling_{module}"), name)(config).to(
        DEVICE
    )
    torch.nn.init.normal_(router.weight, std=0.1)
    bias = getattr(router, "e_score_correction_bias", None)
    if bias is not None:
        bias.normal_(std=0.1)

    logits, weights, experts = router(torch.randn(1024 if DEVICE.type == "cuda" else 8, 128, device=DEVICE))
    ours = moe_route(logits, config.num_experts_per_tok, bias=bias, **options)

    assert torch.equal(ours.experts.sort().values, experts.sort().values)
    by_expert = [
        torch.zeros_like(logits).scatter(-1, *pair) for pair in ((ours.experts, ours.weights), (experts, weights))
    ]
    assert_close(*by_expert)
