"""Each error names the function, the argument and the cause."""

import re

import pytest
import torch

from tests.support import DEVICE
from triton_ops import linear_cross_entropy as loss
from triton_ops import linear_gather_log_softmax as student
from triton_ops import linear_topk_log_softmax as teacher
from triton_ops import pin_config

x, weight, bias = (torch.ones(shape, device=DEVICE) for shape in ((2, 4), (5, 4), (5,)))
labels = torch.zeros(2, dtype=torch.int64, device=DEVICE)
huge = torch.ones(1, device=DEVICE).expand(2**30, 4)

BAD_CALLS = [
    (
        lambda: student(x, weight.T, labels),
        RuntimeError,
        "linear_gather_log_softmax: input has width 4, but weight has",
    ),
    (lambda: teacher(x, bias, 1), RuntimeError, "linear_topk_log_softmax: weight must have shape (n, d)"),
    (lambda: student(x, weight[:0], labels), RuntimeError, "weight has no classes"),
    (lambda: student(x, weight.half(), labels), RuntimeError, "weight has dtype torch.float16, but input has"),
    (lambda: student(x.double(), weight.double(), labels), NotImplementedError, "input has dtype torch.float64"),
    (
        lambda: student(x, weight, labels, bias=bias[:4]),
        RuntimeError,
        "bias has shape [4], but weight [5, 4] needs [5]",
    ),
    (lambda: student(x, weight, labels[:1]), RuntimeError, "indices has shape [1], but input [2, 4] need [2]"),
    (lambda: student(x, weight, labels.float()), NotImplementedError, "indices has dtype torch.float32"),
    (lambda: student(x, weight, [0, 1]), TypeError, "indices must be a Tensor, not list"),
    (lambda: student(x, weight, labels.to("meta")), RuntimeError, "indices is on meta, but input is on"),
    (lambda: student(x, weight, labels, temperature=-1), ValueError, "temperature must be positive"),
    (lambda: student(x, weight, labels, temperature=bias), RuntimeError, "temperature has shape [5]"),
    (lambda: student(x, weight, labels, ignore_index="pad"), TypeError, "ignore_index must be an int, not str"),
    (lambda: student(x, weight, labels, return_stats=None), TypeError, "return_stats must be a bool"),
    (lambda: student(huge, huge, labels[0].expand(2**30)), RuntimeError, "input is too large"),
    (lambda: teacher(x, weight, 6), RuntimeError, "expected 0 <= k <= n, and weight has n = 5"),
    (lambda: teacher(x, weight, 1, softcap=-30), ValueError, "linear_topk_log_softmax: softcap must be positive"),
    (lambda: teacher(huge, huge, 1), RuntimeError, "input is too large"),
    (lambda: teacher(x, weight, 1, round_logits=None), TypeError, "round_logits must be a bool"),
    (lambda: loss(x, weight.T, labels), RuntimeError, "linear_cross_entropy: input has width 4, but linear_weight has"),
    (lambda: loss(x, weight[:0], labels), RuntimeError, "linear_weight has no classes"),
    (lambda: loss(x, weight, labels, linear_bias=bias[:4]), RuntimeError, "linear_bias has shape [4]"),
    (lambda: loss(x, weight, labels.float()), RuntimeError, "target has dtype torch.float32"),
    (lambda: loss(x, weight, labels[:1]), ValueError, "target has shape [1], but input [2, 4] needs [2]"),
    (lambda: loss(x, weight, labels, reduction="max"), ValueError, "reduction must be"),
    (lambda: loss(x, weight, labels, label_smoothing=1.5), RuntimeError, "label_smoothing must be from 0 to 1"),
    (lambda: loss(x, weight, labels, label_smoothing=-0.1), RuntimeError, "must be from 0 to 1, not -0.1"),
    (lambda: loss(x, weight, labels, z_loss=float("nan")), ValueError, "z_loss must be from 0 to"),
    (lambda: loss(x, weight, labels, weight=bias[:4]), RuntimeError, "weight has shape [4], but it needs a value"),
    (lambda: loss(x, weight, labels, weight=bias.long()), RuntimeError, "weight has dtype torch.int64"),
    (lambda: loss(x, weight, labels, weight=bias.clone().requires_grad_()), RuntimeError, "weight requires a gradient"),
    (lambda: loss(huge, huge, labels[0].expand(2**30)), RuntimeError, "input is too large"),
]


@pytest.mark.parametrize(("call", "error", "message"), BAD_CALLS, ids=[each[2] for each in BAD_CALLS])
def test_errors(call, error, message):
    with pytest.raises(error, match=re.escape(message)):
        call()


def test_a_pinned_config_that_would_change_the_bits_is_refused():
    config = {"algorithm": "chunks", "band": 128, "chunk": 16, "rows": 64, "columns": 128, "stages": 2, "warps": 4}
    with pin_config("linear_topk_log_softmax", config), pytest.raises(ValueError, match="it needs 256 columns"):
        teacher(x.half(), weight.half().repeat(9, 1), 1)
