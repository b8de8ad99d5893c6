"""`record_shapes`."""

import pytest
import torch

import triton_ops
from tests.support import DEVICE
from tests.tuning.support import call_of
from triton_ops import record_shapes
from triton_ops.core.gpu import UNNAMED_GPU
from triton_ops.tuning import lookup, tunable


def listed(path):
    return [line for line in path.read_text().splitlines() if not line.startswith("#")]


def test_each_call_is_listed_once_and_at_once(tmp_path):
    x, path = torch.randn(4, 64, device=DEVICE), tmp_path / "shapes.txt"
    triton_ops.topk(x, 2)  # its plan is now cached
    with record_shapes(path):
        for _ in range(2):
            triton_ops.topk(x, 2)
            triton_ops.topk(x.T, 3, dim=0, largest=False, sorted=False)
            triton_ops.topk(x, 0)
            triton_ops.add(x[:0], 1)
        assert listed(path) == [
            "topk --shape 4x64 --k 2 --dtype float32",
            "topk --shape 64x4/1x64 --k 3 --dtype float32 --dim 0 --smallest --unsorted",
        ]
    triton_ops.topk(x, 5)
    assert len(listed(path)) == 2


def test_a_listed_call_has_the_key_that_the_real_one_looks_up(tmp_path, monkeypatch):
    def spy(call, *rest):
        keys.append(call.space.key_of(call.problem(UNNAMED_GPU)))
        return lookup.choose(call, *rest)

    keys, x = [], torch.randn(8, 32, device=DEVICE)
    monkeypatch.setattr(tunable, "choose", spy)
    with record_shapes(tmp_path / "list"):
        triton_ops.topk(x[:, 1:29], 2)
        triton_ops.topk(x[0].expand(3, 32), 2)
        triton_ops.add(x.bfloat16(), x[0], alpha=0.5)
        triton_ops.sub(2, x[:, 1:])
        triton_ops.mul(x, x[0, 0], out=torch.empty(32, 8, dtype=torch.float64, device=DEVICE).T)
        triton_ops.div(x, 3, rounding_mode="floor")
        triton_ops.where(x[:, :1] > 0, 1.0, x.int())
        triton_ops.select("le", x, 0, x.half(), True)
    calls = list(map(call_of, listed(tmp_path / "list")))
    assert [call.space.key_of(call.problem(UNNAMED_GPU)) for call in calls] == keys
    assert len(keys) == 8


def test_meta_tensors_and_calls_inside_a_backward_pass_count(tmp_path):
    x = torch.empty(4096, 32768, dtype=torch.bfloat16, device="meta", requires_grad=True)
    x.register_hook(lambda grad: triton_ops.topk_mask(grad, 32))
    with record_shapes(str(tmp_path / "list")):
        triton_ops.maximum(x, x).sum().backward()
    assert listed(tmp_path / "list") == [
        "maximum --shape 4096x32768 --dtype bfloat16",
        "topk_mask --shape 4096x32768 --k 32 --dtype bfloat16",
    ]


def test_hand_written_lines_stay_and_recorders_share_a_file(tmp_path):
    x, path = torch.empty(4, 64, device="meta"), tmp_path / "list"
    path.write_text(mine := "topk --shape 4x64 --k 2 --dtype float32  # no line end")
    with record_shapes(path), record_shapes(path):
        for k in (2, 3):
            triton_ops.topk(x, k)
    assert listed(path) == [mine, "topk --shape 4x64 --k 3 --dtype float32"]


def test_a_bad_file_is_refused_on_entry(tmp_path):
    (tmp_path / "weights.pt").write_bytes(b"\x80\x02")
    for file, error in ((tmp_path / "no" / "list", OSError), (tmp_path / "weights.pt", ValueError), (3, TypeError)):
        with pytest.raises(error, match=r"record_shapes: .*file"), record_shapes(file):
            pass
    assert (tmp_path / "weights.pt").read_bytes() == b"\x80\x02"


def test_a_write_that_fails_later_does_not_end_the_run(tmp_path):
    with record_shapes(path := tmp_path / "list"):
        path.unlink()
        path.mkdir()
        with pytest.warns(UserWarning, match="cannot add to"):
            assert triton_ops.topk(torch.empty(9, device="meta"), 2).values.shape == (2,)
