"""Tensors whose pointer or bits are not what they seem, as inputs and as gradients."""

import pytest
import torch

import triton_ops
from tests.support import DEVICE
from triton_ops.ops.moe.grouped_linear import grouped_linear

# Each is called last, so that the gradient that a test gives reaches its own backward pass.
BARE = {
    "topk": lambda x: triton_ops.topk(x, 3).values,
    "mul": lambda x: triton_ops.mul(x, x),
    "select": lambda x: triton_ops.select("gt", x, 0, x, -1.0),
    "fuse": triton_ops.fuse(lambda x: x * x.tanh()),
    "topk_mask": lambda x: triton_ops.topk_mask(x, 3),
    "topk_mask-ties": lambda x: triton_ops.topk_mask(x, 3, keep_ties=True),
    "topk_mask-per-row": lambda x: triton_ops.topk_mask(x, thirds(x)[:, 2]),
    "kthvalue": lambda x: triton_ops.kthvalue(x, 3, keepdim=True).values,
    "median": lambda x: triton_ops.median(x, 1, keepdim=True).values,
    "quantile": lambda x: triton_ops.quantile(x, thirds(x)[0, :2] / 3, 1),
    "top_p_mask": lambda x: triton_ops.top_p_mask(x, 0.5, fill=0),
    "moe_route": lambda x: triton_ops.moe_route(x, 3).weights,
    "moe_route-scores": lambda x: triton_ops.moe_route(x, 3, return_scores=True).scores,
    "moe_dispatch": lambda x: triton_ops.moe_dispatch(x, thirds(x)[:, :1], 2).tokens,
    "moe_combine": lambda x: triton_ops.moe_combine(x, thirds(x) - 1, x),
    "moe_experts": lambda x: triton_ops.moe_experts(
        x, thirds(x), x, *[torch.ones(2, *each, device=DEVICE) for each in ((4, 8), (8, 2))]
    ),
    "grouped_linear": lambda x: grouped_linear(
        x, torch.ones(2, 4, 8, device=DEVICE), torch.arange(2, device=DEVICE).int()
    ),
    "topk_log_softmax": lambda x: triton_ops.topk_log_softmax(x, 3)[0],
    "linear_topk": lambda x: triton_ops.linear_topk(x, x, 2).values,
    "gather_linear": lambda x: triton_ops.gather_linear(x, x, thirds(x) - 1),
    "sparse_matmul": lambda x: triton_ops.sparse_matmul(x, thirds(x) - 1, x),
    "gather_log_softmax": lambda x: triton_ops.gather_log_softmax(
        x, torch.ones(2, 3, dtype=torch.int64, device=DEVICE)
    ),
    "entropy": lambda x: triton_ops.gather_log_softmax(x, thirds(x), return_stats=True).entropy.view(2, 1),
    "linear_gather_log_softmax": lambda x: triton_ops.linear_gather_log_softmax(x, x, thirds(x), ignore_index=2),
    "linear_topk_log_softmax": lambda x: triton_ops.linear_topk_log_softmax(x, x, 2)[0],
    "linear_cross_entropy": lambda x: triton_ops.linear_cross_entropy(x, x, thirds(x)[:, 0]).view(1, 1),
}
each_bare_op = pytest.mark.parametrize("op", BARE.values(), ids=BARE)


def thirds(x):
    """Two experts and their padding. Less one, they are indices into two rows."""
    return (torch.arange(x.shape[-1], device=x.device) % 3).expand(x.shape)


def leaf():
    return torch.randn(2, 8, device=DEVICE, requires_grad=True)


def negated_lazily(x):
    return torch._neg_view(-x.detach())


def freed(x):
    x = x.detach().clone()
    x.untyped_storage().resize_(0)
    return x


@each_bare_op
def test_a_zero_tensor_as_the_gradient(op):
    op(x := leaf()).sgn().sum().backward()
    assert x.grad.tolist() == [[0] * 8] * 2


@pytest.mark.parametrize("name", ["topk", "mul", "fuse", "topk_mask"])
def test_a_second_derivative_through_abs(name):
    plain = {
        "topk": lambda x: x.topk(3).values,
        "mul": lambda x: x * x,
        "fuse": lambda x: x * x.tanh(),
        "topk_mask": lambda x: x * (x >= x.topk(3).values[:, -1:]),
    }

    def second(op, x):
        (first,) = torch.autograd.grad(op(x).abs().sum(), x, create_graph=True)
        return torch.autograd.grad((first * x).sum(), x)

    torch.testing.assert_close(second(BARE[name], x := leaf()), second(plain[name], x))


@each_bare_op
def test_a_zero_tensor_and_a_negated_view_as_the_input(op):
    x = leaf().detach()
    assert torch.equal(op(torch._efficientzerotensor(2, 8, device=DEVICE)), op(torch.zeros_like(x)))
    assert torch.equal(op(negated_lazily(x)), op(x))


@each_bare_op
def test_a_negated_view_as_the_gradient(op):
    grad = torch.randn_like(y := op(x := leaf()))
    lazy, plain = (torch.autograd.grad(y, x, each, retain_graph=True)[0] for each in (negated_lazily(grad), grad))
    assert torch.equal(lazy, plain)


@each_bare_op
def test_a_freed_storage_is_refused(op):
    x = torch.randn(4, 8, device=DEVICE)
    views = x[:2], x[2:]
    x.untyped_storage().resize_(0)
    for view in views:
        with pytest.raises(RuntimeError, match=r"has shape \[2, 8\] but no memory"):
            op(view)


@pytest.mark.parametrize("name", ["mul", "fuse", "moe_route", "topk_log_softmax"])
def test_so_is_one_that_was_freed_before_the_backward_pass(name):
    y = BARE[name](x := leaf())
    x.untyped_storage().resize_(0)
    with pytest.raises(RuntimeError, match="but no memory"):
        torch.autograd.grad(y, x, torch.ones_like(y))


def test_and_one_among_the_other_arguments():
    x, indices = leaf().detach(), torch.ones(2, 3, dtype=torch.int64, device=DEVICE)
    calls = {
        "lengths": lambda: triton_ops.topk(x, 2, lengths=freed(indices[:, 0])),
        "starts": lambda: triton_ops.topk(x, 2, starts=freed(indices[:, 0])),
        "k": lambda: triton_ops.kthvalue(x, freed(indices[:, 0])),
        "p": lambda: triton_ops.top_p_mask(x, freed(x[:, 0])),
        "q": lambda: triton_ops.quantile(x, freed(x[:, 0])),
        "targets": lambda: triton_ops.in_top_k(x, freed(indices[:, 0]), 2),
        "indices": lambda: triton_ops.gather_log_softmax(x, freed(indices)),
        "temperature": lambda: triton_ops.gather_log_softmax(x, indices, temperature=freed(x[:, 0])),
        "bias": lambda: triton_ops.moe_route(x, 2, bias=freed(x[0])),
        "out": lambda: triton_ops.add(x, x, out=freed(x)),
        "condition": lambda: triton_ops.where(freed(x > 0), x, x),
    }
    for name, call in calls.items():
        with pytest.raises(RuntimeError, match=f"{name} has shape .* but no memory"):
            call()


@each_bare_op
def test_functional_wrappers_and_those_that_outlived_their_transform(op):
    x, escaped = leaf().detach(), []
    assert torch.equal(torch.func.functionalize(op)(x), op(x))
    torch.func.grad(lambda x: (escaped.append(x), x.sum())[1])(x)
    assert torch.equal(op(escaped[0]), op(x))


@each_bare_op
def test_a_vjp_that_runs_after_its_transform(op):
    y, vjp = torch.func.vjp(op, (x := leaf()).detach())
    torch.testing.assert_close(vjp(y), torch.autograd.grad(op(x), x, y))


@pytest.mark.filterwarnings("ignore:There is a performance drop")
@each_bare_op
def test_vectorised_jacobians(op):
    grads = torch.randn(2, *(y := op(x := leaf())).shape, device=DEVICE)
    expected = torch.stack([torch.autograd.grad(y, x, each, retain_graph=True)[0] for each in grads])
    torch.testing.assert_close(torch.autograd.grad(y, x, grads, is_grads_batched=True)[0], expected)
    jacobians = [
        torch.autograd.functional.jacobian(lambda x: op(x)[0, :2], x, vectorize=each) for each in (True, False)
    ]
    torch.testing.assert_close(*jacobians)
