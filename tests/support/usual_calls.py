"""The required arguments of each public op, by name. Its rows have 8 elements, and its tables 8 rows."""

import torch

from tests.support import DEVICE


def usual_calls():
    x, table, gate_up, down = (torch.randn(each, device=DEVICE) for each in ((3, 8), (8, 8), (4, 6, 8), (4, 8, 3)))
    at = torch.tensor([[0, 1], [3, 2], [1, 3]], device=DEVICE)
    return {
        **{name: {"input": x, "k": 2} for name in ("topk", "topk_mask", "kthvalue")},
        **{name: {"input": x, "dim": 1} for name in ("median", "nanmedian")},
        **{name: {"input": x, "q": 0.5} for name in ("quantile", "nanquantile")},
        "top_p_mask": {"logits": x, "p": 0.5, "fill": 0},
        "in_top_k": {"predictions": x, "targets": at[:, 0], "k": 2},
        **{name: {"logits": x, "k": 2} for name in ("moe_route", "topk_log_softmax")},
        "gather_log_softmax": {"logits": x, "indices": at},
        "moe_dispatch": {"input": x, "experts": at, "num_experts": 4},
        "moe_combine": {"outputs": table, "slots": at},
        "moe_experts": {"input": x, "experts": at, "weights": x[:, :2], "gate_up": gate_up, "down": down},
        **{
            name: {"input": x, "weight": table, "k": 2}
            for name in ("linear_topk", "linear_batch_topk", "linear_topk_log_softmax")
        },
        **{
            name: {"input": x, "weight": table, "indices": at}
            for name in ("gather_linear", "linear_gather_log_softmax")
        },
        "linear_cross_entropy": {"input": x, "linear_weight": table, "target": at[:, 0]},
        "sparse_matmul": {"values": x[:, :2], "indices": at, "table": table},
        **{name: {"a": x, "b": x + 5} for name in ("add", "div")},
        "where": {"condition": x > 0, "input": x, "other": x},
        "select": {"op": "gt", "a": x, "b": x * 0, "input": x, "other": x},
    }
