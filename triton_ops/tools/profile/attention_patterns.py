"""The patterns of top-k attention: an indexer's scores for every pair of tokens, and dense attention under its mask."""

import math
from collections.abc import Sequence

from triton_ops.core.tensors import contiguous
from triton_ops.tools.profile.dataflow import Node, Use, reachable
from triton_ops.tools.profile.finding import CASTS, PRODUCTS, Finding, is_along_rows, line_of, upstream

FUSED_ATTENTIONS = (
    "scaled_dot_product_efficient_attention",
    "scaled_dot_product_cudnn_attention",
    "scaled_dot_product_flash_attention_for_cpu",
)
SOFTMAXES = ("softmax", "safe_softmax")
_SCORING = (*CASTS, "masked_fill", "mul", "div", "relu", "sum", "amax", "constant_pad_nd", "bmm")
_WEIGHING = (*CASTS, "add", "sub", "mul", "cat")  # between the scores and their softmax
_ENDS_A_MASK = (*PRODUCTS, "bmm", "topk", *FUSED_ATTENTIONS, *SOFTMAXES)


def _largest_input(node: Node) -> Use:
    return max((each for each in node.inputs if each.spec.dtype.is_floating_point), key=lambda each: each.numel)


def _back_to_the_product(last: Node, names: Sequence[str]) -> list[Node]:
    """Follows the largest operands back to the matmul of queries and keys. One with a single row weighs the heads."""
    chain = [last]
    while chain[-1].name != "bmm" or chain[-1].first.shape[1] == 1:
        if not any(each.spec.dtype.is_floating_point for each in chain[-1].inputs):
            return []
        if not (node := _largest_input(chain[-1]).made_by(*names)):
            return []
        chain.append(node)
    return chain


def indexer(topk: Node) -> Finding | None:
    is_float = topk.first.spec.dtype.is_floating_point
    chain = _back_to_the_product(topk, _SCORING) if is_float and is_along_rows(topk) else []
    names = [each.name for each in chain]
    if not ({"relu", "amax"} & {*names} and "masked_fill" in names):
        return None
    (query, key), k = chain[-1].inputs, topk.arguments["k"]
    dtype, flags = upstream(query, *CASTS)[0].spec.dtype, {"keys": key.shape[-1], "lengths": True}
    if "relu" in names:  # its batch is the queries, and its rows are the heads
        return Finding(line_of("indexer_topk", contiguous(query.shape, dtype), k=k, **flags), "scores, topk", chain)
    flags |= {"block": chain[names.index("amax")].first.shape[-1], "no_weights": True, "no_relu": True}
    queries = contiguous((*query.shape[:2], 1, query.shape[2]), dtype)
    return Finding(line_of("indexer_topk", queries, k=k, **flags), "scores, topk", chain)


def masked_attention(centre: Node) -> Finding | None:
    """`centre` is a fused attention, or the softmax between two matmuls. Its mask is scattered from a top-k."""
    if centre.name in SOFTMAXES:
        nodes = _back_to_the_product(centre, (*_WEIGHING, "bmm"))
        after = reachable([centre], lambda node: node.readers, lambda node: node.name in CASTS)
        second = next((reader for each in after for reader in each.result.read_by("bmm")), None)
        if not (nodes and second and len(centre.first.shape) == 4):
            return None
        (*leading, _), (query, key), value = centre.first.shape, nodes[-1].inputs, second.inputs[1]
        keys, nodes = key.shape[-1], [*nodes, *after, second]
        operands = [x for node in nodes if node.name == "add" for x in node.inputs if x.value.producer not in nodes]
    else:
        (query, key, value, *operands), nodes = centre.inputs, [centre]
        leading, keys = list(query.shape[:-1]), key.shape[-2]
    starts = filter(None, (each.value.producer for each in operands))
    mask = reachable(starts, lambda node: node.producers, lambda node: node.name not in _ENDS_A_MASK)
    scatter = next((each for each in mask if each.name == "scatter"), None)
    if not (scatter and any(each.name == "topk" for node in mask for each in node.producers)):
        return None
    (*batch, heads, queries), dtype = leading, upstream(query, *CASTS, "mul")[0].spec.dtype
    shape = (*[math.prod(batch)] * (math.prod(batch) > 1), queries, heads, query.shape[-1])
    sizes = {"k": scatter.arguments["index"].shape[-1], "keys": keys, "kv_heads": heads, "dv": value.shape[-1]}
    line = line_of("sparse_attention", contiguous(shape, dtype), **sizes, lengths=True)
    return Finding(
        line, "attention under a mask", [*nodes, *(each for each in mask if each.result.numel >= queries * keys)]
    )
