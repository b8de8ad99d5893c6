"""The backward pass of `fuse`."""

import pytest
import torch
from torch.nn.functional import silu

import triton_ops
from tests.ops.elementwise.fuse.support import check_fused, clipped_loss, gradients_of, loss_arguments, noise
from tests.support import DEVICE
from triton_ops import fuse


@pytest.mark.parametrize(
    ("function", "x", "gradient"),
    [
        (lambda x: torch.where(x > 0, x.sqrt(), x), [-1, -4, 0, 4], [1, 1, 1, 0.25]),
        (lambda x: triton_ops.select("le", x, 0, x, x.sqrt()), [-1, 0, 4], [1, 1, 0.25]),
        (lambda x: (x * x.log()).masked_fill(x <= 0, 0), [-1, 0, 1], [0, 0, 1]),
        (lambda x: torch.where(x < 2, torch.where(x > 0, 1 / x, x), (x - 2).sqrt()), [0, 1, 3], [1, -1, 0.5]),
        (lambda x: torch.where(x > 0, (root := x.sqrt()), 0) + torch.where(x > 1, root, x), [-1, 1, 4], [1, 1.5, 0.5]),
        (lambda x: x.exp().clamp(max=2), [0, 1000], [1, 0]),
        (lambda x: torch.minimum(x.exp(), x + 2), [0, 1000], [1, 1]),
        (lambda x: x.log().relu(), [0, 2], [0, 0.5]),
    ],
)
def test_the_branch_not_taken_adds_no_nan(function, x, gradient):
    x = torch.tensor(x, dtype=torch.float32, device=DEVICE, requires_grad=True)
    assert torch.autograd.grad(function(x).sum(), x)[0].isnan().any()
    (first,) = torch.autograd.grad(fuse(function)(x).sum(), x, create_graph=True)
    assert first.tolist() == gradient
    assert torch.autograd.grad(first.sum(), x)[0].isfinite().all()


def test_a_nan_in_a_branch_that_was_taken_stays():
    x = torch.tensor([-1.0, 4.0], device=DEVICE, requires_grad=True)
    for function in (lambda x: torch.where(x < 0, x.sqrt(), x), lambda x: torch.where(x > 0, y := x.sqrt(), x) + y):
        assert torch.autograd.grad(fuse(function)(x).sum(), x)[0].isnan().tolist() == [True, False]


def test_masked_tokens_add_no_nan_to_a_broadcast_operand():
    logp, old_logp, _, mask, eps = loss_arguments(3, 20)
    advantage, padded = noise(3, 1), old_logp.detach().masked_fill(~mask, -torch.inf)
    ours = gradients_of(fuse(clipped_loss)(logp, padded, advantage, mask, eps), [logp, advantage])
    torch.testing.assert_close(
        ours, gradients_of(clipped_loss(logp, old_logp, advantage, mask, eps), [logp, advantage])
    )


def test_terms_of_a_sum_do_not_underflow_in_the_operands_dtype():
    bias, x = noise(1, dtype=torch.float16), torch.full((4096,), 2.0**-26, device=DEVICE)
    assert torch.autograd.grad(fuse(lambda bias, x: bias.float() * x)(bias, x).sum(), bias)[0].item() == 2.0**-14


def test_only_the_arguments_that_the_backward_needs_are_saved():
    def saved(function, *arguments):
        result = fuse(function)(*arguments)
        return [x.data_ptr() for x in result.grad_fn.saved_tensors]

    a, b, c = noise(5), noise(5), noise(5)
    assert saved(lambda a, b, c: (a * b).exp().tanh() + c, a, b, c) == [a.data_ptr(), b.data_ptr()]
    assert saved(lambda a, b: a * b.detach() - b, a, b) == [b.data_ptr()]
    assert saved(lambda a, b: -(a + b) * 2, a, b) == []


def test_an_argument_that_changed_since_the_forward_is_an_error():
    x = noise(5) * 2
    result = fuse(torch.exp)(x)
    x += 1
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        result.sum().backward()


def test_results_of_several_shapes_some_unused_and_some_with_no_gradient():
    def function(x, row, constant):
        with torch.no_grad():
            weight = x * row
        return x * weight + row, row * row, x > 0, constant * 2, weight, x - row.detach()

    arguments = noise(3, 5), noise(5), noise(3, 5).detach()
    check_fused(function, *arguments, tolerance=1e-6)
    torch.testing.assert_close(*(gradients_of(each(*arguments)[1], arguments) for each in (fuse(function), function)))


def test_floor_divide_has_no_derivative_here_either():
    result = fuse(lambda x: x // 2 + x)(noise(3))
    with pytest.raises(RuntimeError, match="floor_divide has no derivative"):
        result.sum().backward()


def test_a_number_as_exponent_or_base():
    x = noise(9, dtype=torch.float64).detach().abs().requires_grad_()
    for function in (lambda x, n: x**n, lambda x, n: n**x):
        fused = fuse(function)
        for n in (2.5, 0.0, 0.5, 3):
            torch.testing.assert_close(gradients_of(fused(x, n), [x]), gradients_of(function(x, n), [x]))


def smooth(x, y, n):
    return torch.where(x > y, silu(x) * y.tanh(), (x * x + n).rsqrt().log()), (x * y).sigmoid().clamp(0.3, 0.7)


def test_second_derivatives_and_forward_mode():
    arguments = noise(2, 3, dtype=torch.float64), noise(3, dtype=torch.float64), 0.5
    assert torch.autograd.gradcheck(fuse(smooth), arguments, fast_mode=True, check_forward_ad=True)
    assert torch.autograd.gradgradcheck(fuse(smooth), arguments, fast_mode=True)


def test_torch_func_grad_and_jvp():
    x, y = noise(2, 3).detach(), noise(3).detach()

    def derivatives(function):
        gradients = torch.func.grad(lambda x, y: function(x, y, 0.5)[0].sum(), (0, 1))(x, y)
        return gradients, torch.func.jvp(lambda y: function(x, y, 0.5), (y,), (y * 2,))

    torch.testing.assert_close(derivatives(fuse(smooth)), derivatives(smooth))
