"""Sizes that depend on the data, saved programs, and the compiler's cache."""

import io

import pytest
import torch

import triton_ops
from tests.support import DEVICE, run_python
from tests.support.every_op import OPS


class Calling(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *arguments):
        return self.function(*arguments)


def on_chosen_rows(x, mask):
    rows = x[mask]
    cheap = [name for name in OPS if name != "binary-ops"]
    transposed = triton_ops.mul(rows.T, x[mask, 0]).T
    return torch.cat([triton_ops.add(rows, 1.0), transposed, *(OPS[name](rows, 3).float() for name in cheap)], -1)


def loss_and_gradient(function, x, mask):
    result = function(x := x.detach().requires_grad_(), mask)
    return result, *torch.autograd.grad(result.square().sum(), x)


@pytest.mark.parametrize("way", ["export", pytest.param("strict export", marks=pytest.mark.slow), "compile"])
def test_one_graph_for_any_number_of_chosen_rows(way):
    x = torch.randn(40, 8, device=DEVICE)
    masks = [torch.arange(40, device=DEVICE) < count for count in (37, 1, 0)]
    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True, error_on_recompile=True):
        if way == "compile":
            backend = "inductor" if DEVICE.type == "cuda" else "aot_eager"
            graph = torch.compile(on_chosen_rows, fullgraph=True, backend=backend)
        else:
            graph = torch.export.export(Calling(on_chosen_rows), (x, masks[0]), strict=way != "export").module()
        for mask in masks:
            results = [loss_and_gradient(each, x, mask) for each in (graph, on_chosen_rows)]
            torch.testing.assert_close(*results, rtol=1e-4, atol=1e-3)


def test_a_number_of_classes_that_depends_on_the_data():
    def function(x, mask):
        columns = x[:, mask]
        kept = triton_ops.topk_mask(triton_ops.add(columns, columns[:1]), 1)
        return triton_ops.topk(kept, 1).values + triton_ops.topk_log_softmax(columns, 1)[0]

    x, masks = torch.randn(3, 9, device=DEVICE), [torch.arange(9, device=DEVICE) < count for count in (5, 1)]
    graph = torch.export.export(Calling(function), (x, masks[0])).module()
    for mask in masks:
        torch.testing.assert_close(graph(x, mask), function(x, mask))


scaled = triton_ops.fuse(lambda x, a, b, flag: torch.where(x > a, x * b, x + flag))
SAVED = {
    "only tensors": triton_ops.fuse(lambda x: x * x.tanh()),
    "numbers of three types": lambda x: scaled(x, 1, 0.5, True),
    "an int and a float from sizes": lambda x: scaled(x, x.shape[0], 1 / x.shape[0], False),
    "a size": lambda x: scaled(x, x.shape[0], 0.5, False),
    "every op": lambda x: torch.cat([op(x, 3).float() for op in OPS.values()], -1),
}


@pytest.mark.parametrize("function", SAVED.values(), ids=SAVED)
def test_an_exported_program_saves_loads_and_runs(function):
    example, sizes = (torch.randn(5, 8, device=DEVICE),), ({0: torch.export.Dim.DYNAMIC},)
    exported = torch.export.export(Calling(function), example, dynamic_shapes=[sizes])
    torch.export.save(exported, file := io.BytesIO())
    file.seek(0)
    x = torch.randn(2, 8, device=DEVICE) * 3
    torch.testing.assert_close(torch.export.load(file).module()(x), function(x))


COMPILING = """
import sys, torch, triton_ops
import torch.distributed as dist
from torch.distributed.tensor import DTensor, Partial, Replicate
from torch.testing._internal.distributed.fake_pg import FakeStore

settings = {"scale": float(sys.argv[1])}
scaled = triton_ops.fuse(lambda x: x * settings["scale"])


def is_cached(function, x):
    counters = torch._dynamo.utils.counters["aot_autograd"]
    before = counters["autograd_cache_hit"]
    torch._dynamo.reset()
    result = torch.compile(function, fullgraph=True)(x)
    assert isinstance(x, DTensor) or torch.equal(result, function(x))
    return counters["autograd_cache_hit"] > before


x = torch.arange(8.0).view(2, 4)
print(is_cached(lambda x: scaled(x), x))
dist.init_process_group("fake", rank=int(sys.argv[2]), world_size=2, store=FakeStore())
mesh = dist.init_device_mesh("cpu", (2,))
for placement in (Partial(), Replicate()):
    print(is_cached(lambda x: triton_ops.mul(x, 2.0), DTensor.from_local(x, mesh, [placement])))
"""


@pytest.mark.slow
def test_another_process_finds_the_graph_in_the_cache_if_it_is_the_same(tmp_path):
    def hits(scale, rank):
        result = run_python("-c", COMPILING, scale, rank, TORCHINDUCTOR_CACHE_DIR=str(tmp_path))
        assert result.returncode == 0, result.stderr[-3000:]
        return result.stdout.split()

    assert hits(2, rank=0) == ["False"] * 3
    assert hits(2, rank=0) == ["True"] * 3
    assert hits(3, rank=1) == ["False"] * 3
