"""`starts`, `index_dtype` and a k above n, as sparse attention's indexers need them."""

import pytest
import torch

from tests.ops.support import laid_out, pinned
from tests.ops.topk.support import ALGORITHMS, oracle_indices
from tests.support import DEVICE, assert_same_bits, by_reference
from triton_ops import topk
from triton_ops.core.gpu import UNNAMED_GPU
from triton_ops.ops.topk.topk import Topk
from triton_ops.tuning.calls import parse_line
from triton_ops.tuning.data import DATA_KINDS, make_input


def tensor(*values):
    return torch.tensor(values, device=DEVICE)


def check(x, k, starts, lengths=None, sorted=True, index_dtype=torch.int64):
    """Against the oracle on each row's own slice, and the gradient against that of a gather."""
    x = x.detach().requires_grad_()
    values, indices = topk(x, k, sorted=sorted, starts=starts, lengths=lengths, index_dtype=index_dtype)
    expected = by_reference(Topk, (x.detach(), lengths, starts), k, -1, True, sorted, "value", index_dtype)
    assert_same_bits(values, expected[0])
    assert_same_bits(indices, expected[1])
    for number, row in enumerate(x.detach()):
        start = 0 if starts is None else starts[number].item()
        end = len(row) if lengths is None else start + max(lengths[number].item(), 0)
        own = row[max(start, 0) : max(end, 0)]
        found = (oracle_indices(own, min(k, len(own)), 0, sorted=sorted) + max(start, 0)).tolist()
        assert indices[number].tolist() == found + [-1] * (k - len(found))
    grad, gathered = torch.randn_like(values), x.gather(-1, indices.long().clamp(min=0)).where(indices >= 0, 0)
    assert torch.equal(*(torch.autograd.grad(each, x, grad)[0] for each in (values, gathered)))


@pytest.mark.parametrize("case", ALGORITHMS.values(), ids=ALGORITHMS)
@pytest.mark.parametrize(("dtype", "sorted"), [(torch.float32, True), (torch.bfloat16, False)], ids=str)
def test_windows_on_every_algorithm(case, dtype, sorted):
    n, k = case.n, case.k
    starts, lengths = tensor(3, n - k + 1, -5), tensor(n - 9, n, k + 6)
    x = torch.randn(3, n, device=DEVICE).round(decimals=1).to(dtype)
    x[0, :3], x[0, n - 6 :], x[1, : n - k + 1], x[2, k + 1 :] = [torch.nan] * 4  # which would win if they were read
    with pinned("topk", case.config):
        check(x, k, starts, lengths, sorted, torch.int64 if sorted else torch.int32)


@pytest.mark.parametrize("layout", ["offset", "transposed", "gaps-between-rows"])
def test_starts_alone_run_to_the_end_of_the_row(layout):
    x = laid_out(layout, 300)
    check(x, 40, tensor(7, 280, 999)[: len(x)].to(torch.int16))


@pytest.mark.parametrize("sorted", [True, False])
def test_k_above_n(sorted):
    x = torch.randn(3, 5, device=DEVICE)
    check(x, 8, None, tensor(5, 0, 99), sorted)
    check(x, 2048, tensor(0, 2, 5), None, sorted, torch.int32)
    with pytest.raises(RuntimeError, match="k = 8 is out of range"):
        topk(x, 8)


@pytest.mark.parametrize("name", ["block", "prune-fused", "prune-split", "sample-fused", "sample-split"])
def test_a_program_that_has_a_row_to_itself_finishes_its_window(name):
    """One window is longer than k, one is exactly as long, one is shorter and one is empty."""
    case = ALGORITHMS[name]
    x, starts = torch.randn(4, case.n, device=DEVICE).round(decimals=1), tensor(1, 2, 3, 4)
    with pinned("topk", case.config):
        check(x, case.k, starts, tensor(case.k + 1, case.k, case.k - 1, 0), sorted=False)
    (call,) = parse_line(f"topk --shape 4x{case.n} --k {case.k} --lengths --unsorted")
    assert "padding_kernel" not in str(call.plan(call.problem(UNNAMED_GPU), case.config))


@pytest.mark.gpu
@pytest.mark.parametrize(("n", "k", "dtype"), [(20001, 2048, torch.float32), (70000, 600, torch.bfloat16)], ids=str)
def test_many_long_windows_on_hard_data(n, k, dtype, configs_run):
    x = torch.cat([make_input(kind, (50, n), dtype, -1, DEVICE) for kind in DATA_KINDS])
    starts, lengths = (torch.randint(most, (len(x),), device=DEVICE) for most in (n // 4, n))
    check(x, k, starts, lengths, sorted=False, index_dtype=torch.int32)
    assert [(type(each).__name__, each.split) for each in configs_run] == [("Sample", False)]


def test_extreme_windows_do_not_overflow():
    most = torch.iinfo(torch.int64).max
    check(torch.randn(4, 6, device=DEVICE), 3, tensor(most, 2, -most - 1, -most + 2), tensor(most, most, -most, most))


def test_rows_with_no_elements_are_all_padding():
    values, indices = topk(x := torch.empty(2, 0, device=DEVICE, requires_grad=True), 3, lengths=tensor(1, 0))
    assert (values.tolist(), indices.tolist()) == ([[-torch.inf] * 3] * 2, [[-1] * 3] * 2)
    assert torch.autograd.grad(values.sum(), x)[0].shape == (2, 0)


def test_int32_indices_with_out_and_along_another_dim():
    x = torch.randn(40, 3, device=DEVICE)
    out = torch.empty(0, device=DEVICE), torch.empty(0, dtype=torch.int32, device=DEVICE)
    assert topk(x, 5, 0, out=out, index_dtype=torch.int32).indices is out[1]
    assert torch.equal(out[1], topk(x, 5, 0).indices.int())


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"index_dtype": torch.int16}, TypeError, "index_dtype must be torch.int64 or torch.int32, not torch.int16"),
        ({"index_dtype": "int32"}, TypeError, "index_dtype must be"),
        ({"starts": 3}, TypeError, "starts must be a Tensor"),
        ({"starts": torch.zeros(2, device=DEVICE)}, NotImplementedError, "starts has dtype torch.float32"),
        ({"starts": torch.zeros(3, dtype=torch.int32, device=DEVICE)}, RuntimeError, "starts has shape"),
    ],
)
def test_bad_input(options, error, message):
    with pytest.raises(error, match=message):
        topk(torch.zeros(2, 4, device=DEVICE), 2, **options)


def test_int32_is_refused_where_it_cannot_count():
    with pytest.raises(RuntimeError, match="cannot count to n = 2147483649"):
        topk(torch.empty(2**31 + 1, device="meta"), 2, index_dtype=torch.int32)
