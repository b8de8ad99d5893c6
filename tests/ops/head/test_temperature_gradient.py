"""A tensor `temperature` gets torch's gradient from all four log-softmax ops."""

import pytest
import torch
from torch.nn.functional import linear

from tests.ops.head.support import labels_for, unfused, with_gradients
from tests.ops.sparse.support import integers
from tests.support import DEVICE, assert_same_bits
from triton_ops import gather_log_softmax, linear_gather_log_softmax, linear_topk_log_softmax, topk_log_softmax

SHAPES = [(), (3,), (2, 1), (2, 3)]


def four_ops(x, weight, labels, temperature, **options):
    scale = {"temperature": temperature, "softcap": options.pop("softcap", None)}
    return (
        gather_log_softmax(linear(x, weight), labels, **scale, **options),
        linear_gather_log_softmax(x, weight, labels, **scale, **options),
        topk_log_softmax(linear(x, weight), 2, **scale)[0],
        linear_topk_log_softmax(x, weight, 2, **scale)[0],
    )


def in_torch(x, weight, labels, temperature, **options):
    logits = linear(x, weight).double()
    best = logits.sort(dim=-1, descending=True, stable=True).indices[..., :2]
    return *[unfused(logits, labels, temperature, **options)] * 2, *[
        unfused(logits, best, temperature, options.get("softcap"))
    ] * 2


def operands(n=300, dtype=torch.float32):
    """The logits are exact in every dtype."""
    x, weight = integers(2, 3, 8, dtype=dtype), integers(n, 8, dtype=dtype) / 8
    return x, weight, labels_for(x, classes=n)


def check(factors, temperature, used=slice(None), **options):
    (_, (actual,)), (_, (expected,)) = (
        with_gradients(lambda t, f=f: f(*factors, t, **options), leaf, used=used)
        for f, leaf in ((four_ops, temperature), (in_torch, temperature.double()))
    )
    assert actual.dtype == temperature.dtype
    torch.testing.assert_close(actual, expected.to(actual.dtype), rtol=1e-5, atol=1e-5)
    assert expected.abs().max() > 1e-3


@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_any_shape_with_only_the_temperature_learning(shape, path):
    check(operands(), torch.rand(shape, device=DEVICE) + 0.5)


@pytest.mark.parametrize("used", range(8))
def test_each_result_alone(used, path):
    check(operands(), torch.rand(2, 3, device=DEVICE) + 0.5, slice(used, used + 1), return_stats=True)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_long_rows_with_every_option(dtype, path):
    x, weight, labels = operands(4500, dtype)
    labels = torch.stack([labels, labels, labels * 0 - 1, labels * 0 + 7], -1)
    temperature = torch.rand(3, device=DEVICE, dtype=torch.float64) + 0.5
    check((x, weight, labels), temperature, softcap=3, ignore_index=7, return_stats=True)


def test_the_other_gradients_and_the_results_keep_their_bits(path):
    (x, weight, labels), temperature = operands(), torch.tensor(0.7, device=DEVICE)
    fixed = with_gradients(lambda x, weight: four_ops(x, weight, labels, temperature), x, weight)
    learning = with_gradients(lambda x, weight, t: four_ops(x, weight, labels, t), x, weight, temperature)
    for actual, expected in zip([*learning[0], *learning[1][:2]], [*fixed[0], *fixed[1]], strict=True):
        assert_same_bits(actual, expected)


def test_masked_classes_add_nothing(path):
    logits, labels = torch.randn(3, 9000, device=DEVICE), torch.tensor([8200, 8999, 8500], device=DEVICE)
    logits[:, :8192] = -torch.inf
    gradients = (
        with_gradients(
            lambda t, x=x, at=at: gather_log_softmax(x, at, temperature=t, return_stats=True),
            torch.full((3,), 0.8, device=DEVICE),
        )[1]
        for x, at in ((logits, labels), (logits[:, 8192:], labels - 8192))
    )
    torch.testing.assert_close(*gradients)


@pytest.mark.parametrize("op", range(4))
@pytest.mark.parametrize("rows", [0, 2])
def test_no_rows_or_a_zero_tensor_upstream_give_zero(op, rows, path):
    (x, weight, labels), temperature = operands(40), torch.tensor(0.7, device=DEVICE, requires_grad=True)
    result = four_ops(x[:rows], weight, labels[:rows], temperature)[op]
    grad = torch._efficientzerotensor(result.shape, device=DEVICE) if rows else torch.ones_like(result)
    assert torch.autograd.grad(result, temperature, grad)[0].item() == 0


@pytest.mark.parametrize("way", ["compile", "func.grad", "vmap"])
def test_under_the_rest_of_pytorch(way):
    def loss(temperature):
        gathered, linear_gathered, *best = four_ops(*factors, temperature, return_stats=True)
        return sum(each.sum() for each in (*gathered, *linear_gathered, *best))

    factors, temperature = operands(40), torch.nn.Parameter(torch.tensor(0.7, device=DEVICE))
    (expected,) = torch.autograd.grad(loss(temperature), temperature)
    if way == "compile":
        (actual,) = torch.autograd.grad(
            torch.compile(loss, fullgraph=True, backend="aot_eager")(temperature), temperature
        )
    elif way == "vmap":
        actual = torch.vmap(torch.func.grad(loss))(temperature.detach().repeat(2))[1]
    else:
        actual = torch.func.grad(loss)(temperature.detach())
    torch.testing.assert_close(actual, expected)


@pytest.mark.parametrize("op", range(4))
@pytest.mark.parametrize("first", ["temperature", "input"])
def test_a_second_derivative_by_it_is_refused(op, first, path):
    (x, weight, labels), temperature = operands(40), torch.tensor(0.7, device=DEVICE, requires_grad=True)
    loss = four_ops(x.requires_grad_(), weight, labels, temperature)[op].sum()
    (gradient,) = torch.autograd.grad(loss, x if first == "input" else temperature, create_graph=True)
    with pytest.raises(NotImplementedError, match="a second derivative is not supported"):
        torch.autograd.grad(gradient.sum(), temperature)
