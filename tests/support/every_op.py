"""Every public op as a function from one float tensor to another, which depends on all of the op's results."""

import torch

import triton_ops
from tests.support import BINARY_NAMES
from triton_ops import fuse, gather_log_softmax, moe_route, topk, topk_log_softmax, topk_mask
from triton_ops.core.op import Role
from triton_ops.tuning.calls import tunable_ops


def classes(x, *count):
    """Indices that repeat within a row."""
    return (x.detach()[..., : count[0]] if count else x.detach()[..., 0]).abs().mul(7).long() % 3


def routed(x, k):
    options = {"bias": x.new_ones(x.shape[-1]), "groups": 2, "top_groups": 1, "scale": 2.5, "mask": classes(x)}
    routing = moe_route(x, k, return_scores=True, return_counts=True, **options)
    return routing.weights * routing.scores[..., :1] * routing.counts.max()


def binary_ops(x, k):
    floats, integers = (x.abs() + 0.5, x[..., :1].abs() + 1), (classes(x, x.shape[-1]), classes(x, 1) + 1)
    takes_integers = [name for name in BINARY_NAMES if name.startswith("bitwise") or name == "floor_divide"]
    return sum(getattr(triton_ops, name)(*(integers if name in takes_integers else floats)) for name in BINARY_NAMES)


@fuse
def chain(x, y, unsaved, k):
    return torch.where(x > 0, x.sqrt() * y, x / k) + unsaved, y.tanh()


def table_for(x):
    """Small integers, so that its products with those are exact."""
    return (torch.arange(8 * x.shape[-1], device=x.device).view(8, -1) % 7 - 3).to(x.dtype)


def table_with_gradient(x):
    """It adds the first row, if there is one. torch 2.11's Inductor fails on the gradient of such a slice.

    Without a dtype, CUDA's autocast would make the sum float32.
    """
    rows = x.flatten(0, -2)
    is_first = torch.arange(rows.shape[0], device=x.device)[:, None] == 0
    return table_for(x) + rows.where(is_first, 0).sum(0, dtype=x.dtype)


def autoencoder(x, k):
    table = table_with_gradient(x)
    values, indices = triton_ops.linear_topk(x, table, k, bias=table[:, 0], largest=False, sorted=False, by="abs")
    return triton_ops.sparse_matmul(values, indices, table) / 16


def batch_autoencoder(x, k):
    table = table_with_gradient(x)
    values, indices, offsets = triton_ops.linear_batch_topk(x, table, k, bias=table[:, 0])
    return triton_ops.sparse_matmul(values, indices, table, offsets=offsets) / 16


def with_nans(x):
    return x.where((torch.arange(x.shape[-1], device=x.device) == 0) | (classes(x, x.shape[-1]) > 0), torch.nan)


def stats_with_every_option(function, x, *weight, **bias):
    """The indices are labels, of which some are ignored."""
    options = {"temperature": x.detach()[..., 1].abs() + 1, "softcap": 9, "ignore_index": 2, "return_stats": True}
    return torch.stack(function(x, *weight, classes(x), **bias, **options), -1)


def head(x, k):
    table = table_with_gradient(x) / 4
    log_probs, indices = triton_ops.linear_topk_log_softmax(x, table, k, temperature=classes(x) + 1, softcap=9)
    stats = stats_with_every_option(triton_ops.linear_gather_log_softmax, x, table, bias=table[:, 0])
    return torch.cat([log_probs * indices, stats], -1)


def mean_loss(x, k):
    """Some labels are ignored, though never that of a first row, without which the mean would be NaN."""
    table, is_first = table_with_gradient(x) / 4, torch.arange(x.shape[-2], device=x.device) == 0
    return x[..., :1] * triton_ops.linear_cross_entropy(x, table, classes(x).masked_fill(is_first, 5), ignore_index=2)


def token_losses(x, k):
    table, options = table_for(x) / 4, {"label_smoothing": 0.1, "softcap": 9, "z_loss": 0.01, "ignore_index": 2}
    options |= {"linear_bias": table[:, 0], "weight": table[:, 1].abs() + 1, "temperature": classes(x) + 1}
    return triton_ops.linear_cross_entropy(x, table, classes(x), reduction="none", **options)[..., None]


def dispatched(x, k):
    """Some slots are padding."""
    tokens, offsets, slots = triton_ops.moe_dispatch(x, classes(x, k), 2)
    return triton_ops.moe_combine(tokens, slots, x[..., :k]) * (offsets[-1] >= 0)


def experts(x, k):
    table = table_with_gradient(x) / 8
    stacks = table.view(2, 4, -1), table[:4].view(2, 2, -1).mT
    return triton_ops.moe_experts(x, classes(x, k), x[..., :k], *stacks)


def clamped_experts(x, k):
    table = table_with_gradient(x) / 8
    gate_up, down = table.view(2, 4, -1), table[:4].view(2, 2, -1).mT
    options = {"limit": 0.75, "alpha": 1.5, "up_offset": 1, "interleaved": True}
    options |= {"gate_up_bias": gate_up[..., 0], "down_bias": table[:2]}
    return triton_ops.moe_experts(x, classes(x, k), x[..., :k], gate_up, down, **options)


def indexer(x, k, **options):
    """Each row is a query with two heads. Its keys are the rows of a table."""
    x = x[..., :4] + x.sum(-1, keepdim=True, dtype=x.dtype) / 8  # any row is narrow enough then
    query, key = torch.stack([x, x.flip(-1)], -2), table_with_gradient(x) / 4
    scores, indices = triton_ops.indexer_topk(query, key, x[..., :2], k, lengths=classes(x) * 3 + 1, **options)
    return scores.where(indices >= 0, 0) * indices / 16


def attention(x, k, value_dim=None, **options):
    """Each row is a query with two heads. Its keys are the rows of a table."""
    x = x[..., :4] + x.sum(-1, keepdim=True, dtype=x.dtype) / 8  # any row is narrow enough then
    query, key = torch.stack([x, x.flip(-1)], -2) / 4, table_with_gradient(x)[:, None] / 4
    options |= {"lengths": classes(x) * 3 + 1, "value_dim": value_dim, "return_logsumexp": True, "return_probs": True}
    indices = classes(x, 4) - (classes(x.flip(-1), 4) == k).long()
    output, logsumexp, probs = triton_ops.sparse_attention(
        query, key, None if value_dim else -key, indices, sinks=key[:2, 0, 0], **options
    )
    return (output * logsumexp[..., None]).flatten(-2) * (1 + probs[..., :1])


def by_description(op):
    """With its defaults. Its further tensors hold indices, as their roles shape them, or are a table."""
    function = getattr(triton_ops, op.name)
    others = [each for each in op.operand_parameters[1:] if each.role is not Role.RUNTIME and not each.is_optional]
    takes_k = any(each.name == "k" for each in op.parameters)

    def run(x, k):
        shaped = {Role.PER_ROW: classes, Role.ROWS: lambda x: classes(x, k), Role.TABLE: table_for}
        tensors = [shaped[each.role](x) for each in others]
        results = function(x, *tensors, k) if takes_k else function(x, *tensors)
        product = 1
        for result in [results] if torch.is_tensor(results) else results:
            if result is not None:
                product = product * (result if result.ndim == x.ndim else x * result[..., None])
        return product

    return run


# A new op is here as soon as it is registered. The rest are options that take other paths.
OPS = {op.name: by_description(op) for op in tunable_ops() if op.name in triton_ops.__all__} | {
    "topk-lengths": lambda x, k: topk(x, k, by="abs", lengths=classes(x) * 2).values,
    "topk-starts": lambda x, k: topk(x, k, by="abs", starts=classes(x) - 1, index_dtype=torch.int32).values,
    "kthvalue": lambda x, k: torch.mul(*triton_ops.kthvalue(x, classes(x) + k, keepdim=True)),
    "median": lambda x, k: torch.mul(*triton_ops.median(x, -1, keepdim=True)),
    "quantile": lambda x, k: triton_ops.quantile(x, 0.3, -1, keepdim=True),
    "nanmedian": lambda x, k: torch.mul(*triton_ops.nanmedian(with_nans(x), -1, keepdim=True)),
    "nanquantile": lambda x, k: triton_ops.nanquantile(with_nans(x), 0.3, -1, keepdim=True),
    "linear_batch_topk": batch_autoencoder,
    "top_p_mask": lambda x, k: triton_ops.top_p_mask(x, 0.7, k=k, temperature=classes(x) + 1, fill=0.5),
    "topk_mask-per-row": lambda x, k: topk_mask(x, classes(x) * k),
    "moe_route-everything": routed,
    "moe_route-replay": lambda x, k: torch.mul(*moe_route(x, k, score="sigmoid", experts=classes(x, k) - 1)[:2]),
    "moe_dispatch": dispatched,
    "moe_combine": lambda x, k: triton_ops.moe_combine(table_with_gradient(x), classes(x, k) - 1),
    "moe_experts": experts,
    "moe_experts-clamped": clamped_experts,
    "topk_log_softmax-warm": lambda x, k: torch.mul(*topk_log_softmax(x, k, temperature=2.0)),
    "gather_log_softmax-cold": lambda x, k: gather_log_softmax(x, classes(x, k), temperature=0.5),
    "gather_log_softmax-stats": lambda x, k: stats_with_every_option(gather_log_softmax, x),
    "topk_mask-fill": lambda x, k: topk_mask(x, k, fill=1.5),
    "topk_mask-ties": lambda x, k: topk_mask(x, k, keep_ties=True, by="abs"),
    "sparse_matmul": lambda x, k: triton_ops.sparse_matmul(x, classes(x, x.shape[-1]), table_for(x)),
    "autoencoder": autoencoder,
    "head": head,
    "linear_cross_entropy": mean_loss,
    "linear_cross_entropy-none": token_losses,
    "indexer_topk": indexer,
    "indexer_topk-blocks": lambda x, k: indexer(
        x, k, starts=classes(x), key_mask=classes(x, 1).new_ones(8) > 0, block=2
    ),
    "sparse_attention": attention,
    "sparse_attention-blocks": lambda x, k: attention(
        x, k, 3, key_mask=classes(x, 1).new_ones(8) > 0, block=2, scale=0.5
    ),
    "where": lambda x, k: triton_ops.where(x > 0, x, x[..., :1]),
    "select": lambda x, k: triton_ops.select("ge", x, x[..., :1], x, k),
    "binary": lambda x, k: triton_ops.binary(triton_ops.Opcode.MUL, x, x[..., :1]),
    "binary-ops": binary_ops,
    "fuse": lambda x, k: torch.add(*chain(x, x[..., :1], x[..., 1:2], k)),
}


def loss_and_gradient(op, x, k):
    x = x.detach().requires_grad_()
    loss = op(x, k).float().square().sum()
    return loss.detach(), *torch.autograd.grad(loss, x)
