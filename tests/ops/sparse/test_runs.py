"""The counting sort that groups slots by their index, against torch's stable sort."""

import pytest
import torch

from tests.ops.sparse.support import indices_into
from tests.support import DEVICE
from triton_ops.core.execution import bind
from triton_ops.core.plan import Buffer, Plan, Scratch
from triton_ops.core.tensors import in_order, spec_of
from triton_ops.ops.common import runs
from triton_ops.tuning.data import table_indices


def check(indices, n):
    scratch = Scratch()
    steps, grouped = runs.run_steps(Buffer(indices.dtype, 0), in_order(spec_of(indices)), n, scratch)
    memory = torch.full((scratch.nbytes,), 0xAB, dtype=torch.uint8, device=DEVICE)
    bind(Plan(None, tuple(steps), 0), DEVICE)(indices, memory)
    keys, order, starts = (memory[x.offset :][: x.numel * x.dtype.itemsize].view(x.dtype).long() for x in grouped[:3])
    expected = indices.long().where((indices >= 0) & (indices < n), n).flatten().sort(stable=True)
    assert torch.equal(keys, expected.values)
    assert torch.equal(order, expected.indices)
    assert torch.equal(starts, torch.searchsorted(keys, torch.arange(n + 1, device=DEVICE)))


@pytest.mark.parametrize(("shape", "n"), [((1, 1), 1), ((5, 7), 255), ((8, 8), 256), ((3, 700), 300)])
def test_one_pass_and_two(shape, n):
    check(indices_into(n, *shape), n)


def test_programs_that_take_several_tiles_of_strided_indices(monkeypatch):
    monkeypatch.setattr(runs, "_MOST_PARTS", 2)
    monkeypatch.setattr(runs, "_TILES", (32, 32))
    check(indices_into(400, 5, 3, 9).permute(2, 0, 1), 400)


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["randn", "clustered", "constant"])
@pytest.mark.parametrize(
    ("shape", "n", "dtype"),
    [((4096, 32), 32768, torch.int16), ((1, 300001), 100, torch.int8), ((70001, 64), 2**24, torch.int64)],
)
def test_full_sizes(shape, n, dtype, kind):
    check(table_indices(kind, shape, n, DEVICE).to(dtype), min(n, torch.iinfo(dtype).max))
