"""The training ops under compile, autocast, checkpointing, transforms and graphs, and on the CPU."""

import pytest
import torch

from tests.ops.support import with_gradient
from tests.support import DEVICE, assert_same_bits, run_python
from tests.support.every_op import OPS, classes, loss_and_gradient
from triton_ops import moe_route, topk_log_softmax

TRAINING_OPS = [op for name, op in OPS.items() if name.startswith(("topk", "in_top_k", "moe_route", "gather"))]


def test_all_compile_once_for_all_shapes_and_k():
    def everything(x, k):
        return sum(op(x, k).square().sum() for op in TRAINING_OPS)

    backend = "inductor" if DEVICE.type == "cuda" else "aot_eager"
    compiled = torch.compile(everything, fullgraph=True, dynamic=True, backend=backend)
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
        ("gather_log_softmax_stats", lambda x: (x, classes(x), 1.0, classes(x) + 1, 5.0, 2)),
        (
            "linear_gather_log_softmax",
            lambda x: (x, x, x[:, 0].detach().requires_grad_(), classes(x), 2.0, None, 5.0, 2, True),
        ),
        ("linear_topk_log_softmax", lambda x: (x, x, None, 1.0, 2, classes(x) + 1)),
        (
            "linear_cross_entropy",
            lambda x: (
                x,
                x,
                None,
                classes(x),
                None,
                2.0,
                None,
                5.0,
                2,
                0.1,
                None,
                "sum",
                True,
                False,
                False,
                None,
                True,
            ),
        ),
        ("topk_mask", lambda x: (x, 0.0, 2, 0, "value", True)),
    ],
)
def test_opcheck(name, arguments):
    x = torch.randn(6, 3, device=DEVICE).T.requires_grad_()
    torch.library.opcheck(getattr(torch.ops.triton_ops, name).default, arguments(x))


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
        from tests.support.every_op import OPS, loss_and_gradient
        torch.save([loss_and_gradient(op, torch.load(sys.argv[1]), 3) for op in OPS.values()], sys.argv[1])
    """
    result = run_python("-c", script, path)
    assert result.returncode == 0, result.stderr
    ours = [loss_and_gradient(op, x.to(DEVICE), 3) for op in OPS.values()]
    torch.testing.assert_close(torch.load(path), ours, check_device=False, rtol=1e-5, atol=1e-4)
