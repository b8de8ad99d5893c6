"""The patterns of torch's ops that a call of ours can replace."""

from triton_ops.core.tensors import TensorSpec, contiguous
from triton_ops.ops.moe.moe_route import MAX_EXPERTS
from triton_ops.tools.profile.dataflow import Node, Use, reachable
from triton_ops.tools.profile.finding import CASTS, PRODUCTS, Finding, Linear, is_along_rows, line_of, upstream

_FILLS = ("zeros_like", "zeros", "new_zeros", "zero", "full_like", "full", "new_full")
_MASK = (*CASTS, *_FILLS, "scatter", "bitwise_not", "logical_not", "eq", "topk")
_AFTER_A_SORT = (*CASTS, "softmax", "cumsum", "sub", "le", "lt", "ge", "gt", "copy", "fill", "scatter", "masked_fill")


def topk(node: Node) -> Finding:
    return _router(node) or _linear_topk(node) or _mask(node) or Finding(_topk_line(node), "topk", [node])


def _order_of(topk: Node) -> dict[str, bool]:
    return {"smallest": not topk.arguments["largest"], "unsorted": not topk.arguments["sorted"]}


def _topk_line(node: Node) -> str:
    return line_of("topk", node.first.spec, k=node.arguments["k"], dim=node.arguments["dim"], **_order_of(node))


def grouped_router(masking: Node) -> Finding | None:
    """`masking` hides the experts outside the best groups, as in DeepSeek-V3. Its mask comes from a top-k of groups."""
    chosen = masking.result.read_by("topk")
    steps = reachable(filter(None, [masking.inputs[1].value.producer]), _before_mask, lambda node: node.name in _MASK)
    choice = next((each for each in steps if each.name == "topk"), None)
    if not (chosen and choice and (ranking := choice.first.made_by("sum", "max", "amax"))):
        return None
    members = ranking.first.made_by("topk") if ranking.name == "sum" else ranking
    if not members or members.first.value is not masking.first.value:
        return None
    sizes = {"groups": choice.first.shape[-1], "top_groups": choice.arguments["k"]}
    found = _router(chosen[0], **sizes, group_top=members.arguments.get("k", 1))
    return found and found._replace(nodes=[*found.nodes, *steps, ranking, members])


def _before_mask(node: Node) -> list[Node]:
    return [] if node.name == "topk" else node.producers


def _router(topk: Node, **groups: int) -> Finding | None:
    """The scores come before the choice, or a softmax of the winners after it."""
    if not (is_along_rows(topk) and topk.arguments["largest"] and topk.first.shape[-1] <= MAX_EXPERTS):
        return None
    scores, passed = upstream(topk.first, *CASTS, "add", "masked_fill")
    after = reachable([topk], lambda node: node.result.value.readers, lambda node: node.name in (*CASTS, "softmax"))
    scoring = scores.made_by("softmax", "sigmoid")
    if not scoring and all(each.name != "softmax" for each in after):
        return None
    logits, casts = upstream(scoring.first, *CASTS) if scoring else (scores, [])
    nodes = reachable(
        [*after, *(each for each in topk.results[1].read_by("gather") if each.first.value is scores.value)],
        lambda node: node.result.value.readers,
        lambda node: node.name in (*CASTS, "sum", "add", "div") and node.result.numel <= topk.result.numel,
    )
    score, bias = scoring.name if scoring else "softmax", any(each.name == "add" for each in passed)
    flags = {"score": score, "bias": bias, "unnormalized": scoring and all(each.name != "div" for each in nodes)}
    line = line_of(
        "moe_route", contiguous(topk.first.shape, logits.spec.dtype), k=topk.arguments["k"], **flags, **groups
    )
    replaces = f"{score}, topk" if scoring else "topk, softmax"
    return Finding(line, replaces, [*nodes, *passed, *casts, *filter(None, [scoring])])


def _linear_topk(topk: Node) -> Finding | None:
    """A ReLU keeps the order, so it can move to the winners."""
    scores, passed = upstream(topk.first, *CASTS, "relu")
    nodes = [topk, *passed]
    is_alone = all(set(each.readers) <= set(nodes) for each in passed)
    if not (is_along_rows(topk) and is_alone and (linear := Linear.behind(scores, nodes))):
        return None
    line = linear.line("linear_topk", topk.arguments["k"], **_order_of(topk))
    return Finding(line, "linear, topk", [*nodes, linear.product, *linear.casts], kept=[linear.product])


def _mask(topk: Node) -> Finding | None:
    for scatter in topk.result.read_by("scatter") if topk.arguments["largest"] else ():
        if fill := scatter.first.made_by(*_FILLS):
            line = line_of("topk_mask", topk.first.spec, k=topk.arguments["k"], dim=topk.arguments["dim"])
            return None if sparse_matmul(scatter) else Finding(line, "topk, scatter", [topk, fill, scatter])
    return None


def sparse_matmul(scatter: Node) -> Finding | None:
    """A few values a row, written among zeros only to be multiplied."""
    fill = scatter.first.made_by(*_FILLS)
    if not (fill and "zero" in fill.name and is_along_rows(scatter)):
        return None
    codes = reachable([scatter], lambda node: node.readers, lambda node: node.name in CASTS)
    for linear in (Linear.of(reader) for each in codes for reader in each.result.read_by(*PRODUCTS)):
        if linear.input.value.producer in codes and linear.input.shape[1] == scatter.first.shape[-1]:
            flags = {"float32_table": linear.is_cast, "transposed": linear.weight.spec.strides[0] == 1}
            k, n = scatter.arguments["index"].shape[-1], linear.weight.shape[0]
            line = line_of("sparse_matmul", linear.product.result.spec, k=k, n=n, **flags)
            return Finding(line, "scatter, matmul", [fill, *codes, linear.product, *linear.casts])
    return None


def embedding_bag(node: Node) -> Finding | None:
    table, indices = node.inputs[:2]
    bags = node.result.shape[0]
    if not node.arguments["per_sample_weights"] or not bags or indices.numel % bags:
        return None
    line = line_of("sparse_matmul", node.result.spec, k=indices.numel // bags, n=table.shape[0])
    return Finding(line, "embedding_bag", [node])


def kthvalue(node: Node) -> Finding:
    line = line_of("kthvalue", node.first.spec, k=node.arguments["k"], dim=node.arguments["dim"])
    return Finding(line, "kthvalue", [node])


def median(node: Node) -> Finding:
    dim = node.arguments.get("dim")
    rows = contiguous([node.first.numel], node.first.spec.dtype) if dim is None else node.first.spec
    return Finding(line_of("median", rows, dim=dim), "median", [node])


def quantile(nodes: list[Node]) -> Finding | None:
    """The nodes of one call. torch has made its dimension the last before it sorts."""
    by_name = {each.name: each for each in reversed(nodes)}
    if not (sort := by_name.get("sort")) or not (gather := by_name.get("gather")):
        return None
    number = by_name.get("scalar_tensor")
    q = {"q": number.arguments["s"]} if number else {"quantiles": gather.result.shape[-1]}
    return Finding(line_of("quantile", _without_ones(sort.first), **q), "quantile", nodes)


def _without_ones(rows: Use) -> TensorSpec:
    *others, last = zip(rows.shape, rows.spec.strides, strict=True)
    shape, strides = zip(*[axis for axis in others if axis[0] != 1], last, strict=True)
    return rows.spec._replace(shape=shape, strides=strides)


def top_p(sort: Node) -> Finding | None:
    """A running sum of sorted probabilities. The softmax may come before the sort or after it."""
    nodes = reachable([sort], lambda node: node.readers, lambda node: node.name in _AFTER_A_SORT)
    names = {each.name for each in nodes}
    if not (is_along_rows(sort) and "cumsum" in names and ("softmax" in names or sort.first.made_by("softmax"))):
        return None
    return Finding(line_of("top_p_mask", sort.first.spec), "sort, cumsum", nodes)


_SCALINGS = (*CASTS, "div", "mul", "tanh")  # a temperature and a softcap
_ENTROPY = (*CASTS, "softmax", "exp", "neg", "mul", "sub")
_CHOICES = {"topk": "topk", "gather": "gather", "nll_loss_forward": "nll_loss"}


def log_softmax(centre: Node) -> Finding | None:
    """`centre` is a log-softmax, or a logsumexp beside a gather of the logits."""
    if not is_along_rows(centre):
        return None
    wide = _as_wide_as(centre)
    reducing = list(dict.fromkeys(reader for each in wide for reader in each.readers if reader not in wide))
    if centre.name == "log_softmax" and (loss := _linear_cross_entropy(centre, [*wide, *reducing])):
        return loss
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


def _linear_cross_entropy(centre: Node, nodes: list[Node]) -> Finding | None:
    """A reduced loss of a linear layer's logits. Label smoothing also adds up each row's log-probabilities."""
    losses = [each for each in nodes if each.name == "nll_loss_forward"]
    if len(losses) != 1 or losses[0].result.shape:
        return None
    others = [each for each in nodes if each is not centre and each not in losses]
    if not all(each.name in (*CASTS, "mul") or (each.name == "sum" and is_along_rows(each)) for each in others):
        return None
    logits, scalings = upstream(centre.first, *_SCALINGS)
    if not (linear := Linear.behind(logits, nodes := [*scalings, *nodes])):
        return None
    of_input, of_weight = (len(linear.products) > 1 and x.spec.requires_grad for x in (linear.input, linear.weight))
    line = linear.line("linear_cross_entropy", None, frozen_input=not of_input, frozen_weight=not of_weight)
    return Finding(line, "linear, cross_entropy", [*nodes, linear.product, *linear.casts], kept=linear.products)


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


_GATHERS = ("index", "index_select")
_GATE = (*CASTS, "silu", "gelu", "relu", "mul", "masked_fill")


def grouped(up: Node) -> Finding | None:
    """`up` is the first matmul. All around it that has a row for each of the tokens' copies goes too."""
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
