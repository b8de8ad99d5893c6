"""Each float tensor that an op takes gets a gradient, unless it only chooses, where torch's lines give none either."""

import inspect

import pytest
import torch
from torch.utils._pytree import tree_leaves

import triton_ops
from tests.support import DEVICE
from tests.support.usual_calls import usual_calls

ONLY_CHOOSE = {
    "moe_route": {"bias"},
    "top_p_mask": {"p", "temperature"},
    "select": {"a", "b"},
    "in_top_k": {"predictions"},
}
NUMBERS = {"softcap", "scale", "fill", "alpha", "label_smoothing", "z_loss"}
SHAPES = {"temperature": (3,), "p": (3,), "q": (2,), "bias": (8,), "linear_bias": (8,), "weights": (3, 2)}


def learning(shape):
    return (torch.rand(shape, device=DEVICE) / 2 + 0.25).requires_grad_()


@pytest.mark.parametrize("name", usual_calls())
def test_a_tensor_that_requires_a_gradient_gets_one_or_is_refused(name):
    function, given = getattr(triton_ops, name), usual_calls()[name]
    parameters = inspect.signature(function).parameters.keys()
    shapes = {each: x.shape for each, x in given.items() if torch.is_tensor(x) and x.is_floating_point()}
    for argument, shape in (shapes | {each: SHAPES[each] for each in parameters & SHAPES.keys()}).items():
        results = tree_leaves(function(**given | {argument: (leaf := learning(shape))}))
        if results := [each.square().sum() for each in results if each is not None and each.requires_grad]:
            sum(results).backward()
        assert (leaf.grad is not None and bool(leaf.grad.any())) != (argument in ONLY_CHOOSE.get(name, ())), argument
    for argument in parameters & NUMBERS:
        with pytest.raises(TypeError, match=f"{name}: {argument} must be"):
            function(**given | {argument: learning(())})


@pytest.mark.parametrize("name", ["fmax", "fmin"])
@pytest.mark.parametrize("way", ["alone", "fused"])
def test_a_nan_that_was_passed_over_gets_no_gradient(name, way, path):
    op = getattr(triton_ops, name) if way == "alone" else triton_ops.fuse(getattr(torch, name))
    a, b = (torch.tensor(each, device=DEVICE, requires_grad=True) for each in ([torch.nan, 1], [1, torch.nan]))
    assert [each.tolist() for each in torch.autograd.grad(op(a, b).sum(), (a, b))] == [[0, 1], [1, 0]]
    assert torch.func.jvp(op, (a, b), (torch.full_like(a, 2), torch.full_like(b, 3)))[1].tolist() == [3, 2]
