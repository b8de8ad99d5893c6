"""Dense torch lines for the products with a table, data on which they are exact, and a check of their sweeps."""

import torch
from torch.nn.functional import linear, one_hot
from torch.utils._pytree import tree_leaves

from tests.support import DEVICE
from triton_ops.core.gpu import UNNAMED_GPU
from triton_ops.tuning.calls import parse_line
from triton_ops.tuning.sweeps.trial import Planner, Setting, Trial


def integers(*shape, dtype=torch.float32, most=3):
    """Drawn on the CPU, so that a test has the same data on every machine."""
    return torch.randint(-most, most + 1, shape, dtype=torch.int8).to(DEVICE, dtype)


def indices_into(n, *shape, dtype=torch.int64):
    """Some repeat, and some are padding."""
    return torch.randint(-2, n, shape).to(DEVICE, dtype)


def _selectors(indices, n, like):
    is_real = (indices.long() >= 0) & (indices.long() < n)
    return one_hot(indices.long().where(is_real, n), n + 1)[..., :n].to(like.dtype)


def dense_matmul(values, indices, table):
    return (values[..., None] * _selectors(indices, len(table), values)).sum(-2) @ table


def dense_gather(input, weight, indices, bias=None):
    return (linear(input, weight, bias)[..., None, :] * _selectors(indices, len(weight), input)).sum(-1)


def dense_topk(input, weight, k, bias=None, largest=True, sorted=True, dtype=None, by="value"):
    """By a stable sort of the scores as rounded to `dtype`."""
    scores = linear(input, weight, bias)
    ranked = scores.detach().to(dtype or scores.dtype).double()
    ranked = ranked.abs() if by == "abs" else ranked
    ranked = ranked.masked_fill(ranked.isnan(), torch.nan).masked_fill(ranked == 0, 0)
    indices = ranked.sort(dim=-1, descending=largest, stable=True).indices[..., :k]
    indices = indices if sorted else indices.sort().values
    return scores.gather(-1, indices), indices


def in_float64(x):
    return x.double() if torch.is_tensor(x) and x.is_floating_point() else x


def with_gradients(function, *arguments, grad):
    """The results, and then the gradient of each float argument."""
    arguments = [x.detach().requires_grad_(x.is_floating_point()) if torch.is_tensor(x) else x for x in arguments]
    results = function(*arguments)
    results = [results] if torch.is_tensor(results) else list(results)
    leaves = [x for x in arguments if torch.is_tensor(x) and x.requires_grad]
    return [*results, *torch.autograd.grad(results[0], leaves, grad.to(results[0].dtype))]


def assert_exact(ours, dense, *arguments, grad=None):
    """Values and gradients are those of `dense` in float64, rounded once."""
    precise = list(map(in_float64, arguments))
    grad = integers(*tree_leaves(dense(*precise))[0].shape) if grad is None else grad
    actual, expected = with_gradients(ours, *arguments, grad=grad), with_gradients(dense, *precise, grad=grad)
    torch.testing.assert_close(actual, [x.to(y.dtype) for x, y in zip(expected, actual, strict=True)], rtol=0, atol=0)
    return actual


def swept_and_run(line, data):
    """Checks that a sweep finds no fault with the call. Returns it, with our first result and the baseline's."""
    (call,) = parse_line(line)
    assert str(call) == line
    trial, (first, *others) = Trial(Setting(call, data, DEVICE)), Planner(call, UNNAMED_GPU).candidates()
    assert [trial.find_fault(each) for each in (first, others[-1])] == [None, None]
    inputs = call.make_inputs("randn", DEVICE)
    return call, call.ours(*inputs)[0], call.baseline(*inputs)[0]
