"""Gradients, `torch.compile`, autocast and graphs."""

import pytest
import torch
import triton
from torch._dynamo.testing import CompileCounterWithBackend

import triton_ops
from tests.ops.elementwise.support import ON_GPU, assert_like_torch, function_in, passing_over_nan
from tests.support import DEVICE

DIFFERENTIABLE = [
    "add",
    "sub",
    "mul",
    "div",
    "div_trunc",
    "div_floor",
    "remainder",
    "fmod",
    "pow",
    "minimum",
    "maximum",
    "fmin",
    "fmax",
    "atan2",
]
each_differentiable = pytest.mark.parametrize("name", [*DIFFERENTIABLE, "squared_difference"])
EDGES = [0.0, -0.0, 1, -1, 2, 0.5, -2.5, 3, torch.inf, -torch.inf, torch.nan]


def leaf(*shape, dtype=torch.float64):
    return (torch.rand(shape, dtype=dtype, device=DEVICE) + 0.5).requires_grad_()


def assert_same_gradients(ours, theirs, *operands, name=""):
    leaves = [x for x in operands if torch.is_tensor(x) and x.requires_grad]
    expected = theirs(*operands)
    grad = torch.randn_like(expected)
    gradients = (torch.autograd.grad(result, leaves, grad) for result in (ours(*operands), expected))
    # Those of `pow` are made of `pow` and `log`, which need not match to the last bit.
    tolerance = {} if name == "pow" else {"rtol": 0, "atol": 0}
    torch.testing.assert_close(*gradients, equal_nan=True, **tolerance)


@each_differentiable
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_gradients_at_the_edges(name, dtype):
    edges = torch.tensor(EDGES, dtype=dtype, device=DEVICE)
    a, b = (x.contiguous().requires_grad_() for x in torch.meshgrid(edges, edges, indexing="ij"))
    theirs = passing_over_nan(getattr(torch, name)) if name in ("fmin", "fmax") else function_in(torch, name)
    assert_same_gradients(function_in(triton_ops, name), theirs, a, b, name=name)


@pytest.mark.parametrize("name", ["sub", "mul", "div", "pow"])
def test_gradients_beside_a_number(name):
    x = torch.tensor(EDGES, device=DEVICE, requires_grad=True)
    for number in (0, 1, 2, 0.5, -1.5):
        for operands in ((x, number), (number, x)):
            assert_same_gradients(function_in(triton_ops, name), function_in(torch, name), *operands, name=name)


def test_gradients_are_summed_over_broadcast_axes_and_take_the_operands_dtype():
    operands = leaf(3, 1, 4, dtype=torch.bfloat16), leaf(5, 1, dtype=torch.float32)
    assert_same_gradients(triton_ops.mul, torch.mul, *operands)
    assert_same_gradients(lambda a, b: triton_ops.sub(a, b, alpha=2), lambda a, b: torch.sub(a, b, alpha=2), *operands)
    assert_same_gradients(triton_ops.mul, torch.mul, leaf(4), torch.tensor(1.5, requires_grad=True))


@each_differentiable
def test_second_derivatives_and_forward_mode(name):
    function, operands = function_in(triton_ops, name), (leaf(2, 3), leaf(3))
    assert torch.autograd.gradcheck(function, operands, fast_mode=True, check_forward_ad=True)
    assert torch.autograd.gradgradcheck(function, operands, fast_mode=True)


def test_the_branch_not_taken_gets_an_exact_zero():
    key = torch.tensor([1.0, -1.0], device=DEVICE, requires_grad=True)
    grad = torch.tensor([torch.inf, torch.nan], device=DEVICE)
    for choose in (lambda x, y: triton_ops.where(key > 0, x, y), lambda x, y: triton_ops.select("gt", key, 0, x, y)):
        x, y = leaf(2, dtype=torch.float32), leaf(2, dtype=torch.float32)
        choose(x, y).backward(grad)
        assert (x.grad.tolist(), y.grad[0].item(), key.grad) == ([torch.inf, 0], 0, None)
        assert torch.autograd.gradgradcheck(choose, (leaf(2), leaf(1)), fast_mode=True)


def test_no_gradient_passes_a_comparison_or_floor_divide():
    x = leaf(3)
    assert not triton_ops.gt(x, 1).requires_grad
    assert not triton_ops.select("gt", x, 1, 2.0, 3.0).requires_grad
    with pytest.raises(RuntimeError, match="floor_divide has no derivative"):
        triton_ops.floor_divide(x, 2).sum().backward()


def test_only_what_the_backward_needs_is_saved():
    x, constant = leaf(3), leaf(3).detach()
    assert triton_ops.add(x, constant).grad_fn.saved_tensors == ()
    product = triton_ops.mul(x, constant)
    assert [saved.data_ptr() for saved in product.grad_fn.saved_tensors] == [constant.data_ptr()]


@pytest.mark.parametrize(
    "make",
    [
        lambda: ("mul", leaf(4, 3).detach().T.requires_grad_(), None, leaf(4), None, None, None, None, None),
        lambda: ("add_scaled", leaf(3), None, None, 2.5, None, 3, None, None),
        lambda: ("select_gt", leaf(3).detach(), None, None, 1, leaf(2, 1), None, None, 0.0),
        lambda: ("lt", leaf(3).detach(), None, None, True, None, None, None, None),
    ],
)
def test_opcheck(make):
    torch.library.opcheck(torch.ops.triton_ops.pointwise.default, make())


def test_compiles_once_for_all_shapes():
    def loss(ops, a, b):
        ratio = ops.div(ops.add(a, b.T, alpha=2), a.shape[0])
        return ops.where(ops.gt(a, 1), ops.pow(ratio, 2), ops.maximum(ratio, b[:, 0])).sum()

    counter = CompileCounterWithBackend("inductor")
    compiled = torch.compile(loss, fullgraph=True, dynamic=True, backend=counter)
    for m, n in [(3, 5), (8, 6), (7, 20)]:
        a, b = leaf(m, n), leaf(n, m)
        results = compiled(triton_ops, a, b), loss(torch, a, b)
        torch.testing.assert_close(*results)
        torch.testing.assert_close(*(torch.autograd.grad(result, (a, b)) for result in results))
    assert counter.frame_count == 1


def test_select_binary_and_out_under_compile():
    def update(a, b, scale):
        chosen = triton_ops.select(triton_ops.Opcode.GREATER, a, b, a, triton_ops.binary("mul", b, scale))
        return triton_ops.sub(a, chosen, out=a)

    compiled = torch.compile(update, fullgraph=True, backend="aot_eager")
    for scale in (0.5, 0.25):
        a, b = torch.randn(2, 9, device=DEVICE).clone(), torch.randn(9, device=DEVICE)
        expected = a - torch.where(a > b, a, b * scale)
        compiled(a, b, scale)
        assert_like_torch(a, expected)


def test_torch_func_grad():
    x = leaf(4).detach()
    torch.testing.assert_close(torch.func.grad(lambda x: triton_ops.mul(x, x).sum())(x), 2 * x)


@pytest.mark.parametrize("name", ["pow", "atan2", "mul"])
def test_autocast(name):
    half, ours, theirs = leaf(9, dtype=torch.bfloat16), function_in(triton_ops, name), function_in(torch, name)
    for other in (leaf(9, dtype=torch.bfloat16), leaf(dtype=torch.float32), *([] if name == "atan2" else [1.7])):
        with torch.autocast(DEVICE.type, torch.bfloat16):
            results = ours(half, other), theirs(half, other)
        assert_like_torch(*results, name)
        torch.testing.assert_close(*(torch.autograd.grad(result.sum(), half) for result in results))
    assert results[0].dtype == (torch.float32 if ON_GPU and name != "mul" else torch.bfloat16)


@pytest.mark.gpu
def test_never_synchronises_allocates_only_its_result_and_replays_in_a_graph():
    a, b = torch.randn(256, 512, device=DEVICE), torch.randn(512, 256, device=DEVICE).bfloat16().T
    allocations = torch.cuda.memory_stats()["allocation.all.allocated"]
    torch.cuda.set_sync_debug_mode("error")
    try:
        triton_ops.select("gt", a, b, torch.tensor(2.0), b[0])
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert torch.cuda.memory_stats()["allocation.all.allocated"] == allocations + 1

    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = triton_ops.add(a, b, alpha=0.5)
    a.normal_()
    graph.replay()
    assert_like_torch(result, torch.add(a, b, alpha=0.5))


def test_export_sees_one_op_for_each_call():
    class Model(torch.nn.Module):
        def forward(self, x):
            return triton_ops.topk(triton_ops.mul(x, 2), 3).values

    x = torch.randn(2, 9, device=DEVICE)
    program = torch.export.export(Model(), (x,))
    assert [str(node.target) for node in program.graph.nodes if "triton_ops" in str(node.target)] == [
        "triton_ops.pointwise.default",
        "triton_ops.topk.default",
    ]
    assert torch.equal(program.module()(x), (x * 2).topk(3).values)


@pytest.mark.gpu
def test_tritons_profiling_hooks_see_the_launch():
    x, names = torch.randn(9, device=DEVICE), []

    def record(metadata):
        names.append(metadata.get()["name"])

    triton.knobs.runtime.launch_enter_hook.add(record)
    try:
        result = triton_ops.add(x, x)
    finally:
        triton.knobs.runtime.launch_enter_hook.remove(record)
    assert names == ["flat_kernel"]
    assert_like_torch(result, x + x)


@pytest.mark.parametrize("name", ["mul", "div", "pow", "maximum", "atan2"])
def test_a_backward_pass_is_one_launch(name, configs_run):
    a, b = leaf(9), leaf(9)
    result = getattr(triton_ops, name)(a, b)
    torch.autograd.grad(result, (a, b), torch.ones_like(result))
    assert len(configs_run) == 2
