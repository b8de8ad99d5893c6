"""Every public op under each of PyTorch's features. DDP, FSDP2 and DTensors are in `test_distributed.py`."""

import contextlib
import inspect
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import triton_ops
from tests.support import BINARY_NAMES, DEVICE, every_op
from tests.support.every_op import OPS, loss_and_gradient
from triton_ops.core.entry import drop_plans

each_op = pytest.mark.parametrize("op", OPS.values(), ids=OPS)


def tied_logits(*shape, dtype=torch.bfloat16):
    return (torch.randint(4, shape, device=DEVICE) - 1).to(dtype)


def assert_identical(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


@contextlib.contextmanager
def deterministic_mode():
    torch.use_deterministic_algorithms(True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)


def test_the_list_has_every_public_op():
    not_ops = {"ConfigWarning", "Dispatch", "LogProbs", "Routing", "disable", "enable", "pin_config", "record_shapes"}
    not_ops |= {"Attention", "ChosenKeys", "Patched", "Ragged", "patch", "register_with_transformers"}
    source = inspect.getsource(every_op)
    assert all(name in OPS or name in source for name in set(triton_ops.__all__) - not_ops - set(BINARY_NAMES))


@each_op
def test_checkpointing_deterministic_mode_and_inference_mode_change_no_bit(op):
    x = tied_logits(2, 16)
    expected = loss_and_gradient(op, x, 3)
    assert_identical(loss_and_gradient(lambda x, k: checkpoint(op, x, k, use_reentrant=False), x, 3), expected)
    checkpoint(op, leaf := x.clone().requires_grad_(), 3, use_reentrant=True).float().square().sum().backward()
    assert_identical(leaf.grad, expected[1])
    with deterministic_mode():
        assert_identical(loss_and_gradient(op, x, 3), expected)
    with torch.inference_mode():
        assert_identical(op(x.clone(), 3).float().square().sum(), expected[0])


@pytest.mark.parametrize("name", OPS)
def test_autocast_changes_only_what_it_changes_in_torch(name):
    """That is `pow`, which gets float32 here. `test_autograd_and_compile.py` has it in 16 bits."""
    x = tied_logits(2, 16, dtype=torch.float32 if name == "binary-ops" else torch.bfloat16)

    def autocast(x, k):
        with torch.autocast(DEVICE.type, torch.bfloat16):
            return OPS[name](x, k)

    assert_identical(loss_and_gradient(autocast, x, 3), loss_and_gradient(OPS[name], x, 3))


@each_op
def test_per_sample_gradients_with_no_fallback(op):
    x = torch.randn(2, 2, 8, device=DEVICE)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "There is a performance drop")
        batched = torch.vmap(torch.func.grad_and_value(lambda x: op(x, 3).square().sum()), in_dims=1)(x)
        through_vmap = loss_and_gradient(torch.vmap(op, (1, None)), x, 3)[1]
    torch.testing.assert_close(through_vmap, batched[0].transpose(0, 1))
    samples = [loss_and_gradient(op, each, 3)[::-1] for each in x.unbind(1)]
    torch.testing.assert_close(batched, tuple(torch.stack(each) for each in zip(*samples, strict=True)))


def test_vmap_over_only_some_arguments():
    def check(function, *arguments):
        """The first is the batched one."""
        samples = [function(each, *arguments[1:]) for each in arguments[0]]
        batched = torch.vmap(function, (0, *[None] * (len(arguments) - 1)))(*arguments)
        assert_identical(list(batched), [torch.stack(each) for each in zip(*samples, strict=True)])

    x, scalars = torch.randn(3, 6, device=DEVICE), torch.randn(2, device=DEVICE)
    check(lambda bias, x: triton_ops.moe_route(x, 2, bias=bias)[:2], x[:2], x)
    check(lambda at, x: [triton_ops.gather_log_softmax(x, at)], torch.randint(6, (2, 3, 1), device=DEVICE), x)
    check(lambda x: [triton_ops.topk_mask(x, 1, 0)], x.view(2, 3, 3))
    for other in (x, x.bfloat16()):  # beside which a 0-d float32 has no say
        check(lambda scalar, x: [triton_ops.mul(scalar, x)], scalars, other)
        check(triton_ops.fuse(lambda scalar, x: [scalar * x, scalar + 1, -x]), scalars, other)
    check(triton_ops.fuse(lambda scalar, x: [x.masked_fill(x > 0, scalar)]), scalars, x)
    with pytest.raises(IndexError, match="dim = -2 is out of range"):
        torch.vmap(lambda row: triton_ops.topk_mask(row, 1, -2))(x)


@each_op
def test_meta_tensors(op):
    x = torch.randn(3, 8, device=DEVICE)
    real, meta = op(x, 2), op(x.to("meta").requires_grad_(), 2)
    assert (meta.shape, meta.dtype, meta.is_meta) == (real.shape, real.dtype, True)
    assert loss_and_gradient(op, x.to("meta"), 2)[1].shape == x.shape


@pytest.mark.parametrize("strict", [False, True])
def test_export_with_a_dynamic_batch(strict):
    class Everything(torch.nn.Module):
        def forward(self, x, k=3):
            return torch.cat([op(x, k).float() for op in OPS.values()], -1)

    rows, x = {0: torch.export.Dim.DYNAMIC}, torch.randn(2, 8, device=DEVICE)
    exported = torch.export.export(
        Everything(), (torch.randn(5, 8, device=DEVICE),), None, dynamic_shapes=[rows], strict=strict
    )
    torch.testing.assert_close(
        loss_and_gradient(lambda x, k: exported.module()(x), x, 3), loss_and_gradient(Everything(), x, 3)
    )


def test_two_threads_from_their_first_call_on():
    def work(x):
        return [loss_and_gradient(op, x, 3) for op in OPS.values() for _ in range(20 if x.is_cuda else 1)]

    inputs = [tied_logits(2, 12) for _ in range(2)]
    drop_plans()
    with ThreadPoolExecutor(2) as pool:
        assert_identical(list(pool.map(work, inputs)), list(map(work, inputs)))


@pytest.mark.gpu
@each_op
def test_two_streams(op):
    """Each stream is still asleep when its input is written, so a launch on any other would read too soon."""
    inputs, streams, results = [tied_logits(256, 1024) for _ in range(2)], [torch.cuda.Stream() for _ in range(2)], []
    expected = [loss_and_gradient(op, x, 6) for x in inputs]
    late = [torch.zeros_like(x) for x in inputs]
    torch.cuda.synchronize()
    for x, copy, stream in zip(inputs, late, streams, strict=True):
        with torch.cuda.stream(stream):
            torch.cuda._sleep(100_000_000)
            results.append(loss_and_gradient(op, copy.copy_(x), 6))
    torch.cuda.synchronize()
    assert_identical(results, expected)


@pytest.mark.gpu
@each_op
def test_never_synchronises_and_replays_in_a_graph(op):
    x = tied_logits(512, 1024)
    torch.cuda.set_sync_debug_mode("error")
    try:
        loss_and_gradient(op, x, 6)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = loss_and_gradient(op, x, 7)
    for _ in range(3):
        x.copy_(tied_logits(*x.shape))
        graph.replay()
        assert_identical(results, loss_and_gradient(op, x, 7))


@pytest.mark.gpu
def test_reduce_overhead_mode():
    def everything(x, k):
        return torch.cat([op(x, k).float() for op in OPS.values()], -1)

    compiled = torch.compile(everything, fullgraph=True, mode="reduce-overhead")
    skipped = torch._dynamo.utils.counters["inductor"]["cudagraph_skips"]
    for _ in range(4):
        x = torch.randn(3, 40, device=DEVICE)
        torch.compiler.cudagraph_mark_step_begin()
        results = [loss_and_gradient(each, x, 4) for each in (compiled, everything)]
        torch.testing.assert_close(*results, rtol=1e-4, atol=1e-3)  # torch's own sums are fused in another order
    assert torch._dynamo.utils.counters["inductor"]["cudagraph_skips"] == skipped
