"""Each error names the function, the argument and the cause."""

import re

import pytest
import torch

from tests.support import DEVICE
from triton_ops import fuse, gather_linear, linear_topk, pin_config, sparse_matmul
from triton_ops.tuning.calls import parse_line

x, table, bias = (torch.ones(shape, device=DEVICE) for shape in ((2, 4), (5, 4), (5,)))
at = torch.zeros(2, 4, dtype=torch.int64, device=DEVICE)
huge = torch.ones(1, device=DEVICE).expand(2**30, 4)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: linear_topk(x, table[:, :3], 1), RuntimeError, "linear_topk: input has width 4, but weight has"),
        (lambda: gather_linear(x[:, :3], table, at), RuntimeError, "gather_linear: input has width 3, but weight has"),
        (lambda: linear_topk(x, table, 6), RuntimeError, "expected 0 <= k <= n, and weight has n = 5"),
        (lambda: linear_topk(x, table, -1), RuntimeError, "k = -1 is out of range"),
        (lambda: linear_topk(x, table, 1.0), TypeError, "linear_topk: k must be an int, not float"),
        (lambda: linear_topk(x, table, 1, largest=1), TypeError, "largest must be a bool"),
        (
            lambda: linear_topk(x, table, 1, bias=bias[:4]),
            RuntimeError,
            "bias has shape [4], but weight [5, 4] needs [5]",
        ),
        (lambda: gather_linear(x, table, at, bias=bias[None]), RuntimeError, "bias has shape [1, 5]"),
        (lambda: linear_topk(x, bias, 1), RuntimeError, "weight must have shape (n, d), but it has [5]"),
        (lambda: linear_topk(x[0, 0], table, 1), RuntimeError, "input must have a dimension"),
        (lambda: linear_topk(x.tolist(), table, 1), TypeError, "input must be a Tensor, not list"),
        (lambda: linear_topk(x, None, 1), TypeError, "weight must be a Tensor, not NoneType"),
        (
            lambda: linear_topk(x, table.half(), 1),
            RuntimeError,
            "weight has dtype torch.float16, but input has torch.float32",
        ),
        (lambda: linear_topk(x.double(), table.double(), 1), NotImplementedError, "input has dtype torch.float64"),
        (lambda: linear_topk(huge, huge, 1), RuntimeError, "input is too large"),
        (lambda: sparse_matmul(x, x, table), NotImplementedError, "sparse_matmul: indices has dtype torch.float32"),
        (
            lambda: gather_linear(x, table, at.bool()),
            NotImplementedError,
            "gather_linear: indices has dtype torch.bool",
        ),
        (lambda: sparse_matmul(x, at[:, :3], table), RuntimeError, "indices has shape [2, 3], but values has [2, 4]"),
        (
            lambda: gather_linear(x, table, at[:1]),
            RuntimeError,
            "indices has shape [1, 4], but input [2, 4] need [2, any]",
        ),
        (lambda: sparse_matmul(x, at, table.long()), NotImplementedError, "table has dtype torch.int64"),
        (lambda: sparse_matmul(x, at, table.to("meta")), RuntimeError, "table is on meta, but values is on"),
        (lambda: sparse_matmul(x, at, table.to_sparse()), NotImplementedError, "table must be a dense tensor"),
        (lambda: fuse(lambda x: linear_topk(x, x, 1)[0])(x), NotImplementedError, "fuse does not support linear_topk"),
    ],
)
def test_errors(call, error, message):
    with pytest.raises(error, match=re.escape(message)):
        call()


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("linear_topk --shape 4x8 --k 2", "linear_topk needs --n"),
        ("linear_topk --shape 4x8 --k 9 --n 8", "k = 9 is out of range"),
        ("sparse_matmul --shape 4x8 --k 2 --n 8 --float32-table", "--float32-table needs --dtype bfloat16 or float16"),
        ("gather_linear --shape 4x8 --k 2 --n 999999999999999", "--n 999999999999999 is too large"),
        ("table_gradient --shape 999999x8 --k 999999 --n 9", "the limit is 2**31 - 1"),
    ],
)
def test_bad_lines(line, message):
    with pytest.raises(ValueError, match=re.escape(message)):
        parse_line(line)


def test_a_pinned_config_that_could_not_be_exact_is_refused():
    config = {"algorithm": "chunks", "band": 128, "chunk": 16, "rows": 32, "columns": 64, "stages": 2, "warps": 4}
    with pin_config("linear_topk", config), pytest.raises(ValueError, match="from 64 to 256 rows"):
        linear_topk(x.half(), table.half().repeat(9, 1), 1)
