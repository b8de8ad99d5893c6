"""The training ops under compile, autocast, checkpointing, transforms and graphs, and on the CPU."""

import pytest
import torch
from fused_support import assert_close, with_gradient
from support import DEVICE, assert_same_bits, run_python
from torch.utils.checkpoint import checkpoint

from triton_ops import gather_log_softmax, in_top_k, moe_route, topk, topk_log_softmax, topk_mask


def classes(x, *count):
    return torch.ones(*x.shape[:-1], *count, dtype=torch.int64, device=x.device)


def routed(x, k):
    routing = moe_route(x, k, bias=x.new_ones(x.shape[-1]), groups=2, scale=2.5, return_scores=True, return_counts=True)
    return routing.weights * routing.scores[..., :1] * routing.counts.max()


# Each gives one float tensor that depends on all of the op's results.
OPS = {
    "in_top_k": lambda x, k: x * in_top_k(x, classes(x), k)[..., None],
    "moe_route": routed,
    "topk_log_softmax": lambda x, k: torch.mul(*topk_log_softmax(x, k, temperature=2.0)),
    "gather_log_softmax": lambda x, k: gather_log_softmax(x, classes(x, k), temperature=0.5),
    "topk_mask": lambda x, k: topk_mask(x, k, fill=1.5),
    "topk_mask-ties": lambda x, k: topk_mask(x, k, keep_ties=True, by="abs"),
    "topk-lengths": lambda x, k: topk(x, k, by="abs", lengths=classes(x) * 2).values,
}
each_op = pytest.mark.parametrize("op", OPS.values(), ids=OPS)


def loss_and_gradient(op, x, k):
    return with_gradient(lambda x: op(x, k).square().sum(), x, [None])


def tied_logits(*shape):
    return torch.randint(4, shape, device=DEVICE).bfloat16()


def test_all_compile_once_for_all_shapes_and_k():
    def everything(x, k):
        return sum(op(x, k).square().sum() for op in OPS.values())

    compiled = torch.compile(everything, fullgraph=True, dynamic=True)
    for rows, n, k, stance in [(3, 40, 4, "default"), (5, 18, 3, "fail_on_recompile")]:
        x = torch.randn(rows, n, device=DEVICE)
        with torch.compiler.set_stance(stance):
            results = [with_gradient(lambda x, f=f, k=k: f(x, k), x, [None]) for f in (compiled, everything)]
        torch.testing.assert_close(*results, rtol=1e-4, atol=1e-3)  # torch's own sums are fused in another order


def test_compiled_code_follows_changing_numbers():
    def both(x, number):
        return topk_log_softmax(x, 2, temperature=number)[0] + moe_route(x, 2, scale=number).weights

    compiled, x = torch.compile(both, fullgraph=True, backend="aot_eager"), torch.randn(2, 8, device=DEVICE)
    for number in (1.0, 2.0, 0.5):
        assert_same_bits(compiled(x, number), both(x, number))


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("in_top_k", lambda x: (x.detach(), classes(x), 2, "index", False)),
        ("moe_route", lambda x: (x, None, 2.0, 2, "sigmoid", 2, 1, 2, True, True, False)),
        ("topk_log_softmax", lambda x: (x, 2.0, 2)),
        ("gather_log_softmax", lambda x: (x, classes(x, 2), 2.0)),
        ("topk_mask", lambda x: (x, 0.0, 2, 0, "value", True)),
    ],
)
def test_opcheck(name, arguments):
    x = torch.randn(6, 3, device=DEVICE).T.requires_grad_()
    torch.library.opcheck(getattr(torch.ops.triton_ops, name).default, arguments(x))


@each_op
def test_autocast_and_checkpointing_change_no_bit(op):
    x = tied_logits(4, 32)
    expected = loss_and_gradient(op, x, 6)

    def wrapped(x, k):
        with torch.autocast(DEVICE.type, torch.bfloat16):
            return checkpoint(op, x, k, use_reentrant=False)

    for actual, wanted in zip(loss_and_gradient(wrapped, x, 6), expected, strict=True):
        assert_same_bits(actual, wanted)


@each_op
@pytest.mark.filterwarnings("ignore:There is a performance drop")
def test_per_sample_gradients(op):
    x = torch.randn(2, 2, 8, device=DEVICE)
    batched = torch.vmap(torch.func.grad(lambda x: op(x, 3).square().sum()))(x)
    assert_close(batched, torch.stack([loss_and_gradient(op, each, 3)[1] for each in x]))


@each_op
def test_meta_tensors(op):
    x = torch.randn(3, 8, device=DEVICE)
    real, meta = op(x, 2), op(x.to("meta"), 2)
    assert (meta.shape, meta.dtype, meta.is_meta) == (real.shape, real.dtype, True)


@pytest.mark.parametrize("name", ["moe_route", "topk_log_softmax", "gather_log_softmax"])
def test_a_second_derivative_is_refused_and_not_dropped(name):
    x = torch.randn(2, 8, device=DEVICE, requires_grad=True)
    (gradient,) = torch.autograd.grad(OPS[name](x, 2).sum(), x, create_graph=True)
    with pytest.raises(NotImplementedError, match="a second derivative is not supported"):
        gradient.sum().backward()


def test_cpu_tensors_get_the_same_from_the_reference(tmp_path):
    x = torch.randn(3, 16).round(decimals=1)
    torch.save(x, path := tmp_path / "tensors.pt")
    script = """if True:
        import sys, torch
        sys.path.append(sys.argv[2])
        from test_with_torch import OPS, loss_and_gradient
        torch.save([loss_and_gradient(op, torch.load(sys.argv[1]), 3) for op in OPS.values()], sys.argv[1])
    """
    result = run_python("-c", script, path, __file__.rpartition("/")[0])
    assert result.returncode == 0, result.stderr
    ours = [loss_and_gradient(op, x.to(DEVICE), 3) for op in OPS.values()]
    torch.testing.assert_close(torch.load(path), ours, check_device=False, rtol=1e-5, atol=1e-4)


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
        for actual, wanted in zip(results, loss_and_gradient(op, x, 7), strict=True):
            assert_same_bits(actual, wanted)


@pytest.mark.gpu
def test_compiled_with_cuda_graphs():
    def everything(x):
        return sum(op(x, 4).square().mean() for op in OPS.values())

    compiled = torch.compile(everything, fullgraph=True, mode="reduce-overhead")
    for _ in range(4):
        x = torch.randn(3, 40, device=DEVICE)
        torch.compiler.cudagraph_mark_step_begin()
        results = [with_gradient(each, x, [None]) for each in (compiled, everything)]
        torch.testing.assert_close(*results, rtol=1e-4, atol=1e-3)
