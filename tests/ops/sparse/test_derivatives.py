"""The products' derivatives of every order and in either mode, and the products under torch's compilers."""

import pytest
import torch
from torch.func import grad, jacfwd, jvp, vmap

from tests.ops.sparse.support import dense_gather, dense_matmul, dense_topk, indices_into, integers, with_gradients
from tests.support import DEVICE
from triton_ops import gather_linear, linear_topk, sparse_matmul


def ours(x, weight, bias, at):
    values, indices = linear_topk(x, weight, 2, bias=bias)
    return sparse_matmul(values * gather_linear(x, weight, at, bias=bias), indices, weight)


def dense(x, weight, bias, at):
    values, indices = dense_topk(x, weight, 2, bias)
    return dense_matmul(values * dense_gather(x, weight, at, bias), indices, weight)


def operands():
    return integers(2, 2, most=2), integers(3, 2, most=2), integers(3, most=2), indices_into(3, 2, 2)


def along(function, mode, directions):
    """The derivative of a scalar function of three tensors, in one direction."""
    if mode == "forward":
        return lambda *floats: jvp(function, floats, directions)[1]
    return lambda *floats: sum(
        (x * y).sum() for x, y in zip(grad(function, (0, 1, 2))(*floats), directions, strict=True)
    )


@pytest.mark.parametrize(
    "modes", ["forward", "reverse reverse", "reverse forward", "forward reverse", "forward forward"]
)
def test_under_torch_func(modes):
    *floats, at = operands()
    functions = [lambda *floats, f=f: f(*floats, at).square().sum() for f in (ours, dense)]
    for mode in modes.split():
        directions = tuple(integers(*x.shape, most=1) for x in floats)
        functions = [along(each, mode, directions) for each in functions]
    actual, expected = (each(*floats) for each in functions)
    assert actual == expected != 0


def test_the_third_derivative_under_autograd():
    *floats, at = operands()
    floats, results = [x.requires_grad_() for x in floats], []
    for function in (ours, dense):
        total = function(*floats, at).sum()
        for _ in range(3):
            gradients = torch.autograd.grad(total, floats, create_graph=True)
            total = sum(each.sum() for each in gradients)
        results.append(gradients)
    torch.testing.assert_close(*results, rtol=0, atol=0)


@pytest.mark.parametrize("position", range(3))
def test_second_derivatives_by_one_argument_alone(position):
    arguments = operands()
    hessians = [jacfwd(grad(lambda *x, f=f: f(*x).sum(), position), position)(*arguments) for f in (ours, dense)]
    torch.testing.assert_close(*hessians, rtol=0, atol=0)
    losses = [lambda x, f=f: f(*arguments[:position], x, *arguments[position + 1 :]).sum() for f in (ours, dense)]
    hessians = [torch.autograd.functional.hessian(each, arguments[position]) for each in losses]
    torch.testing.assert_close(*hessians, rtol=0, atol=0)


@pytest.mark.parametrize("position", range(4))
def test_vmap_over_one_argument(position):
    arguments, dims = list(operands()), [0 if at == position else None for at in range(4)]
    arguments[position] = torch.stack([arguments[position], arguments[position].flip(0)])
    torch.testing.assert_close(*(vmap(f, tuple(dims))(*arguments) for f in (ours, vmappable_dense)), rtol=0, atol=0)


def vmappable_dense(x, weight, bias, at):
    values, indices = dense_topk(x, weight, 2, bias)
    padded = torch.nn.functional.pad(x @ weight.T + bias, (1, 1))
    return ((values * padded.gather(-1, at + 1))[..., None] * weight[indices]).sum(-2)


def test_compiled_once_for_all_sizes_and_following_autocast():
    compiled = torch.compile(
        ours, fullgraph=True, dynamic=True, backend="inductor" if DEVICE.type == "cuda" else "aot_eager"
    )
    for rows, n, d, stance in [(4, 5, 3, "default"), (6, 9, 7, "fail_on_recompile")]:
        arguments, upstream = (
            (integers(rows, d), integers(n, d), integers(n), indices_into(n, rows, 2)),
            integers(rows, d),
        )
        with torch.compiler.set_stance(stance):
            results = [with_gradients(each, *arguments, grad=upstream) for each in (compiled, ours)]
        torch.testing.assert_close(*results, rtol=0, atol=0)
    with torch.autocast(DEVICE.type, torch.bfloat16):
        torch.testing.assert_close(compiled(*arguments), ours(*arguments), rtol=0, atol=0)
        assert compiled(*arguments).dtype == torch.bfloat16


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("sparse_matmul", lambda x, weight, bias, at: (x, at, weight)),
        ("gather_linear", lambda x, weight, bias, at: (x, weight, at, bias, torch.bfloat16)),
        ("table_gradient", lambda x, weight, bias, at: (x, at, x * 2, 3, torch.float32, None)),
        ("linear_topk", lambda x, weight, bias, at: (x, weight, None, 2)),
    ],
)
def test_opcheck(name, arguments):
    given = [x.requires_grad_(x.is_floating_point()) for x in operands()]
    given = [x.detach().requires_grad_(x.requires_grad) if torch.is_tensor(x) else x for x in arguments(*given)]
    torch.library.opcheck(getattr(torch.ops.triton_ops, name).default, tuple(given))
