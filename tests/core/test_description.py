"""An op that is only a description and a kernel gets all the rest. This one has what no shipped op has yet:

a table among its operands, a product by torch between two launches, and a grid of two axes with pipeline stages.
"""

import pytest
import torch
import triton
import triton.language as tl

import triton_ops
from tests.support import DEVICE
from triton_ops.core.entry import call
from triton_ops.core.integers import ceil_div
from triton_ops.core.op import Op, rows, table
from triton_ops.core.plan import Plan, Scratch, TorchCall, launch
from triton_ops.core.registration import register
from triton_ops.core.tensors import TensorSpec, contiguous


@triton.jit
def negate_kernel(input_ptr, result_ptr, width, BLOCK: tl.constexpr):
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    place = tl.program_id(0) * width + column
    tl.store(result_ptr + place, -tl.load(input_ptr + place, column < width), column < width)


def multiply(flat_input, weight, flat_result):
    torch.mm(flat_input.view(-1, weight.shape[1]), weight.T, out=flat_result.view(-1, len(weight)))


@register
class Linear(Op):
    """`-(-input @ weight.T)` of contiguous float32 rows."""

    input: TensorSpec = rows()
    weight: TensorSpec = table()

    differentiable = ("input", "weight")
    name, schema = "example_linear", "(Tensor input, Tensor weight) -> Tensor"

    def outputs(self):
        return [contiguous((*self.input.shape[:-1], self.weight.shape[0]), torch.float32)]

    def plan(self, problem, config):
        (n, d), count, scratch = self.weight.shape, torch.Size(self.input.shape[:-1]).numel(), Scratch()
        negated, product = (scratch.take(torch.float32, count * width) for width in (d, n))
        input, weight, result = map(self.buffer, ("input", "weight", "result"))

        def negating(source, target, width):
            grid = (count, ceil_div(width, 4))
            return launch(negate_kernel, grid, 1, stages=2, input_ptr=source, result_ptr=target, width=width, BLOCK=4)

        steps = (
            negating(input, negated, d),
            TorchCall(multiply, (negated, weight, product)),
            negating(product, result, n),
        )
        return Plan(None, steps, scratch.nbytes)

    def saved(self):
        return "input", "weight"

    def backward(self, saved, grads):
        of_weight = grads.result.flatten(0, -2).T @ saved.input.flatten(0, -2)
        return self.by_operand(input=linear(grads.result.contiguous(), saved.weight.T), weight=of_weight)


def linear(input, weight):
    return call(Linear, (input, weight), ())[0]


@pytest.mark.parametrize(
    "way",
    [lambda f: f, lambda f: torch.vmap(f, (0, None)), lambda f: torch.compile(f, fullgraph=True, backend="aot_eager")],
    ids=["eager", "vmap", "compiled"],
)
def test_values_and_gradients(way):
    operands = [torch.randn(shape, device=DEVICE, requires_grad=True) for shape in ((2, 3, 6), (9, 6))]
    results = [function(*operands) for function in (way(linear), torch.nn.functional.linear)]
    torch.testing.assert_close(*[(y, torch.autograd.grad(y.square().sum(), operands)) for y in results])


def test_its_checks_name_it():
    x = torch.ones(2, 2, device=DEVICE)
    with pytest.raises(TypeError, match="example_linear: weight must be a Tensor, not int"):
        linear(x, 3)
    with pytest.raises(NotImplementedError, match="fuse does not support example_linear"):
        triton_ops.fuse(lambda x: linear(x, x))(x)
    with pytest.raises(TypeError, match="negate_kernel has no parameter height"):
        launch(negate_kernel, 1, 1, height=3)
    with pytest.raises(RuntimeError, match="65536 GPU programs, and a launch has 65535"):
        launch(negate_kernel, (1, 65536), 1)


def test_an_option_that_equals_a_cached_one_is_still_checked():
    x = torch.ones(2, 4, device=DEVICE)
    triton_ops.topk(x, 1)
    for k in (True, 1.0, [1]):
        with pytest.raises(TypeError, match="k must be an int"):
            triton_ops.topk(x, k)


def test_a_default_device_keeps_a_call_away_from_the_dispatcher(monkeypatch):
    x, doubled = torch.ones(2, 4, device=DEVICE, requires_grad=True), triton_ops.fuse(lambda x: x * 2)
    monkeypatch.setattr("triton_ops.core.entry.through_dispatcher", None)
    with torch.device("meta"):
        results = [triton_ops.topk(x, 2).values, triton_ops.mul(x, 2), triton_ops.moe_route(x, 2).weights, doubled(x)]
    assert [each.sum().item() for each in results] == [4, 16, 2, 16]


@pytest.mark.gpu
def test_a_profilers_hooks_hear_of_each_launch():
    x, names, hooks = torch.randn(4, 64, device=DEVICE), [], triton.knobs.runtime.launch_enter_hook
    expected = triton_ops.topk(x, 2).values * 2
    hooks.add(hear := lambda launch: names.append(launch.get()["name"]))
    try:
        assert torch.equal(triton_ops.mul(triton_ops.topk(x, 2).values, 2), expected)
    finally:
        hooks.remove(hear)
    assert names == ["tile_kernel", "flat_kernel"]
