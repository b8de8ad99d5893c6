"""Autograd, `torch.compile`, transforms and `torch.library`."""

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend

from tests.ops.topk.support import assert_matches_oracle
from tests.support import DEVICE
from triton_ops import topk


@pytest.mark.parametrize(("shape", "k", "dim"), [((2, 5), 2, 1), ((4, 2), 3, 0), ((), 1, 0)])
def test_first_and_second_derivatives(shape, k, dim):
    input = torch.randn(shape, dtype=torch.float64, device=DEVICE, requires_grad=True)

    def cubed(x):
        return topk(x, k, dim).values ** 3

    assert torch.autograd.gradcheck(cubed, input, fast_mode=True, check_forward_ad=True)
    assert torch.autograd.gradgradcheck(cubed, input, fast_mode=True)


def test_the_gradient_goes_to_the_chosen_ties_alone():
    input = torch.ones(5, device=DEVICE, requires_grad=True)
    values, indices = topk(input, 2)
    values.backward(torch.tensor([3.0, torch.inf], device=DEVICE))
    assert input.grad.tolist() == [3, torch.inf, 0, 0, 0]
    assert not indices.requires_grad


def test_k_of_zero_has_a_zero_gradient():
    input = torch.ones(2, 3, device=DEVICE, requires_grad=True)
    topk(input, 0).values.sum().backward()
    assert input.grad.tolist() == [[0, 0, 0], [0, 0, 0]]


@pytest.mark.parametrize(
    ("k", "dim", "largest", "sorted"), [(3, -1, True, True), (2, 0, False, False), (0, 1, True, True)]
)
def test_opcheck(k, dim, largest, sorted):
    input = torch.randn(9, 4, device=DEVICE).T.requires_grad_()
    torch.library.opcheck(torch.ops.triton_ops.topk.default, (input, k, dim, largest, sorted))


def test_compiles_once_for_all_shapes_and_k():
    def loss(x, k):
        values, indices = topk(x * 2, k)
        return values.square().sum(), indices

    counter = CompileCounterWithBackend("inductor")
    compiled = torch.compile(loss, fullgraph=True, dynamic=True, backend=counter)
    for rows, n, k in [(3, 40, 4), (5, 300, 7), (2, 9000, 20)]:
        input = torch.randn(rows, n, device=DEVICE, requires_grad=True)
        total, indices = compiled(input, k)
        assert_matches_oracle((input.gather(1, indices), indices), input, k)
        chosen = torch.zeros_like(input).scatter_(1, indices, 1)
        torch.testing.assert_close(torch.autograd.grad(total, input)[0], 8 * input * chosen)
    assert counter.frame_count == 1


def test_out_under_compile():
    input = torch.randn(3, 20, device=DEVICE)
    out = torch.empty(3, 4, device=DEVICE), torch.empty(3, 4, dtype=torch.int64, device=DEVICE)
    torch.compile(lambda x, out: topk(x, 4, out=out), fullgraph=True, backend="aot_eager")(input, out)
    assert_matches_oracle(out, input, 4)


def test_a_bad_k_is_named_under_compile():
    with pytest.raises(RuntimeError, match="is out of range"):
        torch.compile(lambda x: topk(x, 9), fullgraph=True, backend="aot_eager")(torch.zeros(4, device=DEVICE))


def test_per_sample_gradients():
    input = torch.randn(3, 4, 6, device=DEVICE)

    def gradients(select):
        return torch.func.vmap(torch.func.grad(lambda x: select(x, 2, 0).values.square().sum()), in_dims=1)(input)

    assert torch.equal(gradients(topk), gradients(torch.topk))


def test_meta_tensors():
    values, indices = topk(torch.empty(3, 9, dtype=torch.bfloat16, device="meta"), 2, 0)
    assert (values.shape, values.dtype, indices.dtype, indices.is_meta) == ((2, 9), torch.bfloat16, torch.int64, True)


def test_inference_mode_and_a_default_device():
    input = torch.randn(3, 9, device=DEVICE)
    with torch.inference_mode():
        first = topk(input, 4)
    with torch.device("meta"):
        second = topk(input, 5)
    assert_matches_oracle(first, input, 4)
    assert_matches_oracle(second, input, 5)


def test_forward_mode_twice():
    x = torch.tensor([1.0, 3.0, 2.0], device=DEVICE)
    hessian = torch.func.jacfwd(torch.func.jacfwd(lambda x: topk(x * x, 2).values.sum()))(x)
    assert hessian.tolist() == [[0, 0, 0], [0, 2, 0], [0, 0, 2]]
