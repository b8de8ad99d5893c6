"""From a recording to the calls of ours that could stand in it, each with the GPU time that is at stake."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from triton_ops.tools.profile import attention_patterns, patterns
from triton_ops.tools.profile.dataflow import Node
from triton_ops.tools.profile.finding import Finding
from triton_ops.tuning.calls import parse_line
from triton_ops.tuning.case import OpCase

# By the names of the node at the centre. A node goes to the first finding that has it, so wider patterns come first.
_PATTERNS: dict[tuple[str, ...], Callable[[Node], Finding | None]] = {
    (*attention_patterns.FUSED_ATTENTIONS, *attention_patterns.SOFTMAXES): attention_patterns.masked_attention,
    ("log_softmax", "logsumexp"): patterns.log_softmax,
    ("masked_fill",): patterns.grouped_router,
    ("topk",): lambda node: attention_patterns.indexer(node) or patterns.topk(node),
    ("scatter",): patterns.sparse_matmul,
    ("embedding_bag", "embedding_bag_forward_only"): patterns.embedding_bag,
    ("grouped_mm",): patterns.grouped,
    ("index_add",): patterns.looped,
    ("sort",): patterns.top_p,
    ("kthvalue",): patterns.kthvalue,
    ("median",): patterns.median,
}


@dataclass
class Gain:
    """The sums over all findings with one call."""

    call: OpCase
    replaces: str
    leaner: OpCase | None
    count: int = 0
    ops: int = 0  # of torch, in both passes
    gpu_us: float = 0.0
    saved_us: float = 0.0  # at most: all but the matmuls that ours computes too
    is_in_transformers: bool = False


def gains_in(nodes: Sequence[Node]) -> list[Gain]:
    """The largest first."""
    gains: dict[tuple[str, str], Gain] = {}
    taken: set[Node] = set()
    for finding in _findings(nodes, taken):
        if call := _call_of(finding.line):
            gain = Gain(call, finding.replaces, _call_of(finding.leaner))
            gain = gains.setdefault((str(call), finding.replaces), gain)
            own = {each for node in finding.nodes for each in (node, *node.backward)} - taken
            taken |= own
            gain.is_in_transformers |= any(each.is_in_transformers for each in finding.nodes)
            gain.count += 1
            gain.ops += len(own)
            gain.gpu_us += sum(each.gpu_us for each in own)
            gain.saved_us += sum(each.gpu_us for each in own - set(finding.kept))
    return sorted(gains.values(), key=lambda gain: -gain.saved_us)


def _findings(nodes: Sequence[Node], taken: set[Node]) -> Iterator[Finding]:
    quantiles: dict[int, list[Node]] = {}
    for node in nodes:
        if node.quantile is not None and node.results:
            quantiles.setdefault(node.quantile, []).append(node)
    yield from filter(None, map(patterns.quantile, quantiles.values()))
    for names, pattern in _PATTERNS.items():
        centres = (node for node in nodes if node.name in names and node.inputs and node.first.shape)
        yield from filter(None, (pattern(node) for node in centres if node not in taken))


@functools.cache
def _call_of(line: str) -> OpCase | None:
    """Gives None for a call that our op refuses, such as a top-p of float64."""
    with contextlib.suppress(ValueError):
        return parse_line(line)[0]
    return None
