"""Bad arguments to the training ops are named, with the cause."""

import numpy as np
import pytest
import torch

from tests.support import DEVICE
from triton_ops import gather_log_softmax, in_top_k, moe_route, topk_log_softmax, topk_mask

X = torch.zeros(2, 8, device=DEVICE)
ONE_EACH = torch.zeros(2, dtype=torch.int64, device=DEVICE)

BAD_CALLS = [
    (lambda: in_top_k(X, [0, 1], 1), TypeError, "in_top_k: targets must be a Tensor, not list"),
    (lambda: in_top_k(X, ONE_EACH.float(), 1), NotImplementedError, "targets has dtype torch.float32"),
    (lambda: in_top_k(X, ONE_EACH[:, None], 1), RuntimeError, r"targets has shape \[2, 1\].* need \[2\]"),
    (lambda: in_top_k(X, ONE_EACH.to("meta"), 1), RuntimeError, "targets is on meta, but predictions is on"),
    (lambda: in_top_k(X[0, 0], ONE_EACH[0], 1), RuntimeError, "predictions must have a dimension"),
    (lambda: in_top_k(X, ONE_EACH, -1), RuntimeError, "k = -1 is negative"),
    (lambda: in_top_k(X, ONE_EACH, 1.0), TypeError, "k must be an int, not float"),
    (lambda: in_top_k(X, ONE_EACH, 1, ties="first"), ValueError, "ties must be one of 'index', 'include', 'exclude'"),
    (lambda: in_top_k(X, ONE_EACH, 1, finite_only=1), TypeError, "finite_only must be a bool"),
    (lambda: topk_mask(X, 9), RuntimeError, "topk_mask: k = 9 is out of range.* n = 8"),
    (lambda: topk_mask(X, 1, 2), IndexError, "topk_mask: dim = 2"),
    (lambda: topk_mask(X.bool(), 1), NotImplementedError, "input has dtype torch.bool"),
    (lambda: topk_mask(X.to_sparse(), 1), NotImplementedError, "input must be a dense tensor"),
    (lambda: topk_mask(X, 1, fill=X[0, 0]), TypeError, "fill must be a Python number, not Tensor"),
    (lambda: topk_mask(X.half(), 1, fill=-1e9), RuntimeError, "fill = .* to torch.float16 without overflow"),
    (lambda: topk_mask(X.int(), 1, fill=-torch.inf), RuntimeError, "fill = -inf cannot be converted to torch.int32"),
    (lambda: topk_mask(X, 1, by="size"), ValueError, "by must be one of"),
    (lambda: topk_log_softmax(X, 9), RuntimeError, "topk_log_softmax: k = 9 .* logits has n = 8"),
    (lambda: topk_log_softmax(X.long(), 1), NotImplementedError, "logits has dtype torch.int64"),
    (lambda: topk_log_softmax(X, 1, temperature=0), ValueError, "temperature must be positive"),
    (lambda: topk_log_softmax(X, 1, temperature=torch.nan), ValueError, "temperature must be positive.* not nan"),
    (lambda: topk_log_softmax(X, 1, softcap=0), ValueError, "topk_log_softmax: softcap must be positive"),
    (lambda: topk_log_softmax(X, 1, softcap=X[0, 0]), TypeError, "softcap must be a Python number or None"),
    (lambda: topk_log_softmax(X, 1, temperature=X[0]), RuntimeError, r"temperature has shape \[8\]"),
    (lambda: gather_log_softmax(X, ONE_EACH[:1]), RuntimeError, r"indices has shape \[1\].* need \[2\]"),
    (lambda: gather_log_softmax(X, X[:1].long()), RuntimeError, r"indices has shape \[1, 8\].* need \[2, any\]"),
    (lambda: gather_log_softmax(X, ONE_EACH, temperature=X[:, :1]), RuntimeError, r"temperature has shape \[2, 1\]"),
    (lambda: gather_log_softmax(X, ONE_EACH, temperature=ONE_EACH > 0), NotImplementedError, "temperature has dtype"),
    (lambda: gather_log_softmax(X, ONE_EACH, temperature=ONE_EACH.to("meta")), RuntimeError, "temperature is on meta"),
    (lambda: gather_log_softmax(X, ONE_EACH, softcap=torch.inf), ValueError, "softcap must be positive.* not inf"),
    (lambda: gather_log_softmax(X, ONE_EACH, ignore_index=1.0), TypeError, "ignore_index must be an int, not float"),
    (lambda: gather_log_softmax(X, ONE_EACH, ignore_index=2**63), ValueError, "ignore_index must fit in int64"),
    (lambda: gather_log_softmax(X, ONE_EACH, return_stats=1), TypeError, "return_stats must be a bool"),
    (lambda: gather_log_softmax(X, X), NotImplementedError, "indices has dtype torch.float32"),
    (lambda: gather_log_softmax(X[:, :0], X.long()), RuntimeError, "logits has no classes"),
    (lambda: gather_log_softmax(X, X.long(), temperature="2"), TypeError, "temperature must be a Python number"),
    (lambda: gather_log_softmax(X, 0, return_stats=True), TypeError, "gather_log_softmax: indices must be a Tensor"),
    (lambda: moe_route(X, 0), RuntimeError, "moe_route: k = 0 must be from 1 to 8"),
    (lambda: moe_route(X, 4, groups=4), ValueError, "groups = 4 needs top_groups"),
    (
        lambda: moe_route(X, 5, groups=2, top_groups=1),
        RuntimeError,
        "k = 5 must be from 1 to 4, the experts in the top groups",
    ),
    (lambda: moe_route(X.new_zeros(4097), 1), RuntimeError, "logits = 4097 must be from 1 to 4096"),
    (lambda: moe_route(X, 2, mask=X[:, 0]), NotImplementedError, "mask has dtype torch.float32"),
    (lambda: moe_route(X, 2, mask=X > 0), RuntimeError, "mask has shape .* does not broadcast"),
    (lambda: moe_route(X, 2, experts=X[:, :2]), NotImplementedError, "experts has dtype torch.float32"),
    (lambda: moe_route(X, 2, experts=X[:, :3].long()), RuntimeError, "experts has shape .* but k is 2"),
    (lambda: moe_route(X, 2, experts=X[0, :2].long()), RuntimeError, "experts has shape .* but logits"),
    (lambda: moe_route(X, 1, groups=3), RuntimeError, "groups = 3 does not divide 8 experts"),
    (lambda: moe_route(X, 1, groups=0), RuntimeError, "groups = 0 must be from 1"),
    (lambda: moe_route(X, 1, top_groups=2), RuntimeError, "top_groups = 2 must be from 1 to 1"),
    (lambda: moe_route(X, 1, groups=8), RuntimeError, "group_top = 2 must be from 1 to 1"),
    (lambda: moe_route(X, 1, bias=X), RuntimeError, r"bias has shape \[2, 8\], but must have \[8\]"),
    (lambda: moe_route(X, 1, bias=X[0].long()), NotImplementedError, "bias has dtype torch.int64"),
    (lambda: moe_route(X, 1, bias=0.5), TypeError, "bias must be a Tensor"),
    (lambda: moe_route(X, 1, score="relu"), ValueError, "score must be one of 'softmax', 'sigmoid'"),
    (lambda: moe_route(X, 1, scale=1e39), ValueError, "scale must be finite"),
    (lambda: moe_route(X, 1, normalize=None), TypeError, "normalize must be a bool"),
]


@pytest.mark.parametrize(("call", "error", "message"), BAD_CALLS, ids=[each[2] for each in BAD_CALLS])
def test_bad_arguments(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_numpy_numbers_are_taken():
    assert topk_mask(X[0, :2], np.int64(1), fill=np.float32(2)).tolist() == [0, 2]


def test_a_bad_k_is_named_under_compile():
    with pytest.raises(RuntimeError, match="k = 9 must be from 1 to 8"):
        torch.compile(lambda x: moe_route(x, 9), fullgraph=True, backend="aot_eager")(X)
