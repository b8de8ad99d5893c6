"""The experts of a mixture: as two grouped products, or as a loop over the experts."""

from triton_ops.core.tensors import TensorSpec, contiguous
from triton_ops.profiling.dataflow import Node, Use, reachable
from triton_ops.profiling.finding import CASTS, PRODUCTS, Finding, line_of, upstream

_GATHERS = ("index", "index_select")
_GATE = (*CASTS, "silu", "gelu", "relu", "mul", "masked_fill")


def grouped(up: Node) -> Finding | None:
    """`up` is the first product. All around it that has a row for each of the tokens' copies goes too."""
    gate = reachable([up], lambda node: node.readers, lambda node: node.name in _GATE)
    down = next((reader for each in gate for reader in each.result.read_by("grouped_mm")), None)
    gather = upstream(up.first, *CASTS, "masked_fill")[0].made_by(*_GATHERS)
    if not (down and gather and len(down.inputs[1].shape) == 3):
        return None
    (slots, width), (experts, inner, _) = up.first.shape, down.inputs[1].shape
    if not (tokens := gather.first.numel // width) or slots < tokens:
        return None

    def has_copies(use: Use) -> bool:
        """With one expert for each token, the copies cannot be told from the tokens."""
        return slots > tokens and use.value.producer is not None and use.value.producer.results[0].shape[:1] == (slots,)

    def neighbours(node: Node) -> list[Node]:
        values = [each.value for each in (*node.inputs, *node.results) if has_copies(each)]
        return [each for value in values for each in (value.producer, *value.readers) if each]

    nodes = reachable([gather, *gate, down], neighbours, lambda node: True)
    products = [each for node in nodes for each in (node, *node.backward) if each.name == "grouped_mm"]
    line = _line(contiguous([tokens, width], up.first.spec.dtype), slots, experts, inner, gate)
    return Finding(line, "grouped_mm", nodes, kept=products)


def looped(first: Node) -> Finding | None:
    """`first` adds the first expert's rows to the result. Only the experts that got a token can be counted."""
    if first.first.made_by("index_add") or len(first.first.shape) != 2:
        return None
    sums = reachable([first], lambda node: node.readers, lambda node: node.name == "index_add")

    def neighbours(node: Node) -> list[Node]:
        return [] if node.name in _GATHERS else node.producers

    terms = [term for each in sums if (term := each.arguments["source"].made_by(*_GATE, *PRODUCTS))]
    nodes = reachable(terms, neighbours, lambda node: node.name in (*_GATE, *PRODUCTS, *_GATHERS))
    products, (tokens, width) = [each for each in nodes if each.name in PRODUCTS], first.first.shape
    down = next((each for each in products if each.result.shape[1] == width), None)
    slots = sum(each.arguments["source"].shape[0] for each in sums)
    gathers = [each for each in nodes if each.name in _GATHERS]
    if not (down and 1 < len(sums) <= min(len(products) // 2, len(gathers)) and 0 < tokens <= slots):
        return None
    line = _line(contiguous([tokens, width], down.result.spec.dtype), slots, len(sums), down.inputs[-1].shape[0], nodes)
    return Finding(line, "a loop over experts", [*sums, *nodes])


def _line(tokens: TensorSpec, slots: int, experts: int, inner: int, nodes: list[Node]) -> str:
    activation = next((each.name for each in nodes if each.name in ("gelu", "relu")), None)
    return line_of(
        "moe_experts", tokens, k=slots // tokens.shape[0], experts=experts, inner=inner, activation=activation
    )
