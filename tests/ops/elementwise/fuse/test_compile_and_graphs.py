"""`fuse` inside `torch.compile`, `torch.export`, checkpointing and CUDA graphs."""

import math
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils.checkpoint import checkpoint

from tests.ops.elementwise.fuse.support import clipped_loss, gradients_of, loss_arguments, noise
from tests.ops.elementwise.support import assert_like_torch
from triton_ops import fuse


def assert_same_call(first, second, *arguments):
    results = first(*arguments), second(*arguments)
    torch.testing.assert_close(*((each, gradients_of(each, arguments)) for each in results), rtol=0, atol=0)


def test_compiles_once_for_all_sizes_and_keeps_the_numbers_and_the_finite_gradient():
    @fuse
    def function(x, y, n):
        return torch.where(x > 0, x.sqrt() * y + y, x) / n, x > y

    def model(x, y):
        result, mask = function(x.T, y, n=x.shape[0])
        return result.flip(0), mask

    counter = CompileCounterWithBackend("inductor")
    compiled = torch.compile(model, fullgraph=True, dynamic=True, backend=counter)
    for m, n in [(3, 5), (8, 6), (7, 20)]:
        assert_same_call(compiled, model, noise(m, n, dtype=torch.bfloat16), noise(n, m, dtype=torch.bfloat16))
    assert counter.frame_count == 1


def test_compiled_code_follows_the_numbers():
    fused = fuse(clipped_loss)
    compiled = torch.compile(fused, fullgraph=True, backend="aot_eager")
    for eps in (0.2, 0.3, 0.1):
        assert_same_call(compiled, fused, *loss_arguments(3, 9)[:4], eps)


def test_compiled_code_tells_functions_apart_and_notices_captured_numbers():
    scale, half, x = 2.0, np.float64(0.5), noise(5)
    compiled = torch.compile(lambda function, x: function(x), fullgraph=True, backend="aot_eager")
    for function in (fuse(lambda x: x + 1), fuse(lambda x: x - half), scaled := fuse(lambda x: x * scale)):
        assert_same_call(lambda x, function=function: compiled(function, x), function, x)
    for scale in (3.0, 4.0):
        assert_like_torch(compiled(scaled, x), x * scale)


def test_compiled_code_that_changes_a_captured_number_leaves_the_graph():
    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.step, self.scaled = 0, fuse(lambda x: x * self.step)

        def forward(self, x):
            self.step += 1
            return self.scaled(x)

    compiled, x = torch.compile(Model(), backend="eager"), noise(5)
    for step in (1, 2):
        assert_like_torch(compiled(x), x * step)


def test_compiled_code_may_start_the_backward_of_an_eager_call():
    fused, arguments = fuse(clipped_loss), loss_arguments(3, 9)
    compiled = torch.compile(lambda result: result.sum().backward(), backend="eager")
    compiled(fused(*arguments))
    assert_like_torch(arguments[0].grad, *torch.autograd.grad(fused(*arguments).sum(), arguments[0]))


def test_export_sees_one_op_which_passes_opcheck(tmp_path):
    class Model(torch.nn.Module):
        def forward(self, *tensors):
            return fused(*tensors, 0.2)

    fused, tensors = fuse(clipped_loss), loss_arguments(3, 9)[:4]
    torch.export.save(torch.export.export(Model(), tensors), tmp_path / "model.pt2")
    exported = torch.export.load(tmp_path / "model.pt2")
    (node,) = (node for node in exported.graph.nodes if "triton_ops" in str(node.target))
    assert_same_call(exported.module(), Model(), *tensors)
    torch.library.opcheck(torch.ops.triton_ops.fuse.default, (node.args[0], list(tensors), list(node.args[2])))


def test_checkpointing_and_a_default_device():
    fused, arguments = fuse(clipped_loss), loss_arguments(3, 9)
    assert_same_call(lambda *each: checkpoint(fused, *each, use_reentrant=False), fused, *arguments)

    def under_a_mode(*each):
        with torch.device(arguments[0].device):
            return fuse(clipped_loss)(*each)

    assert_same_call(under_a_mode, fused, *arguments)


def test_threads_trace_at_once_and_leave_math_as_it_was():
    def scaled(n):
        return fuse(lambda x, n: x * math.sqrt(n))(x, n).dtype

    x, square_root = torch.empty(3, device="meta"), math.sqrt
    with ThreadPoolExecutor(8) as pool:
        assert set(pool.map(scaled, range(64))) == {torch.float32}
    assert math.sqrt is square_root


@pytest.mark.gpu
def test_never_synchronises_allocates_only_its_results_and_replays_in_a_graph():
    def step():
        leaves = [x.detach().requires_grad_() for x in arguments[:3]]
        result = fused(*leaves, *arguments[3:])
        return result, *torch.autograd.grad(result, leaves, grad)

    fused, arguments, grad = fuse(clipped_loss), loss_arguments(64, 300), noise(64, 300).detach()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):  # the very first call
        captured = step()
    arguments[0].detach().normal_()
    graph.replay()

    allocations = torch.cuda.memory_stats()["allocation.all.allocated"]
    torch.cuda.set_sync_debug_mode("error")
    try:
        expected = step()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert torch.cuda.memory_stats()["allocation.all.allocated"] == allocations + 4
    torch.testing.assert_close(captured, expected, rtol=0, atol=0)


@pytest.mark.gpu
def test_reduce_overhead_mode():
    fused = fuse(clipped_loss)
    compiled = torch.compile(lambda *each: fused(*each).flip(0), fullgraph=True, mode="reduce-overhead")
    for _ in range(4):
        torch.compiler.cudagraph_mark_step_begin()
        assert_same_call(compiled, lambda *each: fused(*each).flip(0), *loss_arguments(8, 300))
