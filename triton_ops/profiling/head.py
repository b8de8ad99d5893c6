"""Log-probabilities over a vocabulary, of which only a few are used."""

from triton_ops.profiling.dataflow import Node, Use, reachable
from triton_ops.profiling.finding import CASTS, Finding, Linear, is_along_rows, line_of, upstream

_SCALINGS = (*CASTS, "div", "mul", "tanh")  # a temperature and a softcap
_ENTROPY = (*CASTS, "softmax", "exp", "neg", "mul", "sub")
_CHOICES = {"topk": "topk", "gather": "gather", "nll_loss_forward": "nll_loss"}


def log_softmax(centre: Node) -> Finding | None:
    """`centre` is a log-softmax, or a logsumexp beside a gather of the logits."""
    if not is_along_rows(centre):
        return None
    wide = _as_wide_as(centre)
    reducing = list(dict.fromkeys(reader for each in wide for reader in each.readers if reader not in wide))
    if not all(each.name in _CHOICES or (each.name == "sum" and each.first.made_by("mul", "neg")) for each in reducing):
        return None  # every class's probability is needed, as in a full KL divergence or label smoothing
    if centre.name == "logsumexp":
        reducing = [centre, *reducing, *centre.first.read_by("gather")]
    choice = next((each for each in reducing if each.name in _CHOICES), None)
    if choice is None or (choice.name != "nll_loss_forward" and not is_along_rows(choice)):
        return None
    logits, scalings = upstream(centre.first, *_SCALINGS)
    nodes, op = [*scalings, *wide, *reducing], "topk_log_softmax" if choice.name == "topk" else "gather_log_softmax"
    k = 1 if choice.name == "nll_loss_forward" else choice.result.shape[-1]
    leaner = linear.line(f"linear_{op}", k) if (linear := Linear.behind(logits, nodes)) else ""
    return Finding(line_of(op, logits.spec, k=k), f"{centre.name}, {_CHOICES[choice.name]}", nodes, leaner=leaner)


def _as_wide_as(centre: Node) -> list[Node]:
    """The nodes with a result for each class that follow from the logits alone: the log-softmax, and an entropy's."""

    def is_own(use: Use) -> bool:
        return use.numel < centre.first.numel or use.value is centre.first.value or use.value.producer in wide

    def joins(node: Node) -> bool:
        is_wide = node.name in _ENTROPY and node.result.numel == centre.first.numel and all(map(is_own, node.inputs))
        wide.extend([node] * is_wide)
        return is_wide

    wide = [centre] if centre.name == "log_softmax" else centre.first.read_by("softmax")
    return reachable(wide, lambda node: node.readers, joins)
