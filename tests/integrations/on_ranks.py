"""`on_ranks.py BACKEND DEVICE RANKS` runs these checks in so many processes, each against the single-device result."""

import copy
import datetime
import itertools
import sys
import tempfile

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.placement_types import _StridedShard
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import triton_ops
from tests.support import as_bits, functions_in
from tests.support.every_op import OPS
from triton_ops import (
    fuse,
    gather_linear,
    gather_log_softmax,
    in_top_k,
    kthvalue,
    linear_cross_entropy,
    linear_gather_log_softmax,
    linear_topk,
    linear_topk_log_softmax,
    median,
    moe_combine,
    moe_dispatch,
    moe_experts,
    moe_route,
    quantile,
    sparse_matmul,
    top_p_mask,
    topk,
    topk_log_softmax,
    topk_mask,
)

BACKEND, DEVICE, RANKS = sys.argv[1], sys.argv[2], int(sys.argv[3])


class Traffic(TorchDispatchMode):
    """The elements that this rank hands to collectives."""

    sent = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if DTensor in types:
            return NotImplemented
        if "c10d" in op.namespace and not op._opname.lstrip("_").startswith(("wait", "wrap")):
            self.sent += sum(each.numel() for each in tree_leaves(args) if torch.is_tensor(each))
        return op(*args, **kwargs or {})


def tied(*shape, dtype=torch.float32):
    return torch.randint(-2, 3, shape).to(DEVICE, dtype)


def with_specials(x):
    """Whole parts of a row, and whole rows, hold the worst values."""
    x[0], x[1, : x.shape[1] // 2], x[2, ::3], x[3, 1::2], x[4] = -torch.inf, -torch.inf, torch.nan, -0.0, torch.nan
    return x


def compare(function, mesh, *pairs, exact=True, most_sent=None, atol=None):
    """`pairs` are tensors, each with its placements or None. `most_sent` bounds the forward and the backward pass."""
    plain = [x.detach().requires_grad_(x.is_floating_point()) for x, _ in pairs]
    spread = [
        x if placements is None else distribute_tensor(x, mesh, placements, src_data_rank=None)
        for x, (_, placements) in zip(plain, pairs, strict=True)
    ]

    def run(arguments, prepare):
        results = [each for each in tree_leaves(function(*arguments)) if each is not None]
        outputs, leaves = ([x for x in each if x.requires_grad] for each in (results, arguments))
        torch.manual_seed(1)
        grads = [prepare(tied(*each.shape, dtype=each.dtype), each) for each in outputs]
        gradients = torch.autograd.grad(outputs, leaves, grads, allow_unused=True) if outputs else ()
        return [*results, *(each for each in gradients if each is not None)]

    def like(grad, result):
        return distribute_tensor(grad, mesh, result.placements, src_data_rank=None)

    if most_sent is not None:
        with Traffic() as traffic:
            run(spread, like)
        assert traffic.sent <= most_sent, (traffic.sent, most_sent)
        assert traffic.sent or not most_sent or RANKS == 1 or mesh.ndim > 1
    for ours, expected in zip(run(spread, like), run(plain, lambda grad, _: grad), strict=True):
        ours, expected = (ours.full_tensor() if isinstance(ours, DTensor) else ours).detach(), expected.detach()
        if exact:
            torch.testing.assert_close(as_bits(ours.contiguous()), as_bits(expected.contiguous()), rtol=0, atol=0)
        else:
            torch.testing.assert_close(ours, expected, equal_nan=True, atol=atol, rtol=atol and 0)


def assert_raises(kind, message, call):
    try:
        call()
    except kind as error:
        assert message in str(error), error  # noqa: PT017
    else:
        raise AssertionError(message)


def cut_rows(line, square):
    """With 4 ranks, 10 leaves the last part short, and 3 or 5 leaves it empty."""
    yield from ((line, [Shard(1)], n) for n in (10, 5, 3))
    yield from ((square, placements, 9) for placements in ([Shard(1), Shard(1)], [Shard(0), Shard(1)]))


def check_topk_along_a_sharded_dim(line, square):
    for mesh, placements, n in cut_rows(line, square):
        x, lengths = with_specials(tied(7, n)), torch.tensor([n, 4, 0, -1, 2, 99, 1], device=DEVICE)
        for k, largest, sorted in itertools.product((0, 2, n), (True, False), (True, False)):
            compare(lambda x: topk(x, k, 1, largest, sorted), mesh, (x, placements))
            compare(lambda x: topk(x, k, -1, largest, sorted, by="abs", lengths=lengths), mesh, (x, placements))
    for dtype in (torch.bfloat16, torch.uint8, torch.int64):
        compare(lambda x: topk(x, 4, 0), line, (tied(9, 2, 3, dtype=dtype), [Shard(0)]))


def check_topk_windows_along_a_sharded_dim(line, square):
    for mesh, placements, n in cut_rows(line, square):
        x, starts = with_specials(tied(7, n)), torch.tensor([0, 2, n - 1, -1, n, 1, 4], device=DEVICE)
        compare(lambda x: topk(x, n + 2, starts=starts, index_dtype=torch.int32), mesh, (x, placements))
        compare(lambda x: topk(x, 2, sorted=False, starts=starts, lengths=starts.flip(0)), mesh, (x, placements))


def check_the_indexer_leaves_its_queries_where_they_are(line, square):
    query, key, weights = tied(5, 6, 4, 8), tied(5, 7, 8), tied(5, 6, 4)
    options = {"lengths": torch.arange(2, 8, device=DEVICE), "key_mask": tied(5, 7) > -2}

    def chosen(*factors):
        return triton_ops.indexer_topk(*factors, 3, **options)

    def only_the_choice(*factors):
        return chosen(*(each.detach() for each in factors))

    batch, sequence, whole = [Shard(0)], [Shard(1)], [Replicate()]
    compare(chosen, line, (query, batch), (key, batch), (weights, batch), exact=False, atol=0, most_sent=0)
    compare(only_the_choice, line, (query, sequence), (key, whole), (weights, sequence), most_sent=0)
    for mesh, of_query, of_key in (
        (line, sequence, sequence),
        (line, [Shard(2)], whole),
        (square, batch + sequence, batch + whole),
    ):
        for keys in (key, key[:1], key[0]):
            compare(chosen, mesh, (query, of_query), (keys, of_key), (weights, of_query), exact=False, atol=0)
    scores, _ = chosen(distribute_tensor(query, line, sequence), key, weights)
    assert scores.placements == (Shard(1),)


def check_attention_by_batch_by_heads_and_by_queries(line, square):
    batch, sequence, heads, whole = [Shard(0)], [Shard(1)], [Shard(2)], [Replicate()]
    for mesh, of_query, of_key, count, kv_heads, choices, is_local in (
        (line, batch, batch, 4, 2, 1, True),
        (line, sequence, sequence, 4, 2, 2, False),
        (line, heads, heads, 8, 4, 4, True),
        (line, heads, heads, 8, 4, 1, False),
        (line, heads, whole, 5, 1, 1, False),
        (line, heads, whole, 8, 2, 2, False),
        (line, heads, heads, 6, 3, 3, False),
        (square, sequence + heads, sequence + heads, 4, 2, 1, False),
    ):
        indices = torch.arange(5 * 6 * choices * 3, device=DEVICE).view(5, 6, choices, 3) * 5 % 8 - 1
        options = {"lengths": torch.arange(2, 8, device=DEVICE), "return_logsumexp": True, "return_probs": True}

        def attended(query, key, value, sinks=None, indices=indices, options=options):
            return triton_ops.sparse_attention(query, key, value, indices, sinks=sinks, **options)

        factors = [(tied(5, 6, count, 8) / 4, of_query), *((tied(5, 7, kv_heads, d) / 4, of_key) for d in (8, 4))]
        compare(attended, mesh, *factors, (tied(count), whole * mesh.ndim), exact=False)
        if is_local:
            compare(attended, mesh, *factors, exact=False, most_sent=0)


def check_thresholds_along_a_sharded_dim(line, square):
    for mesh, placements, n in list(cut_rows(line, square))[::2]:
        x, ks = with_specials(tied(7, n)), torch.tensor([1, n, 0, 2, 2, 99, 3], device=DEVICE)

        def ranks_and_masks(x):
            masks = topk_mask(x, ks), topk_mask(x, ks, by="abs", keep_ties=True, fill=7)
            nuclei = top_p_mask(x, 0.71, fill=7), top_p_mask(x, (ks - 0.1) / 3, k=ks.flip(0), temperature=2, fill=7)
            return kthvalue(x, 2), kthvalue(x, ks, keepdim=True), median(x, 1), masks, nuclei

        compare(ranks_and_masks, mesh, (x, placements), exact=False)
        compare(lambda x: quantile(x, 0.3, 1), mesh, (x, placements), exact=False)
    q = torch.tensor([0.1, 0.55, 1], device=DEVICE)
    compare(lambda x, q: (quantile(x, q), median(x)), line, (tied(8, 3), [Shard(0)]), (q, [Replicate()]), exact=False)
    for dtype in (torch.bfloat16, torch.uint8, torch.int64):
        compare(lambda x: kthvalue(x, 4, 0), line, (tied(9, 2, 3, dtype=dtype), [Shard(0)]))


def check_that_thresholds_send_only_counts(line, square):
    logits, ks = (torch.randn(2, 20001, device=DEVICE), [Shard(1)]), torch.tensor([9, 9999], device=DEVICE)
    for function in (
        lambda x: median(x, 1),
        lambda x: quantile(x, 0.9, 1, interpolation="lower"),
        lambda x: topk_mask(x, ks),
        lambda x: top_p_mask(x, 0.3),
    ):
        compare(function, line, logits, most_sent=2 * (4 * 256 + 8))


def check_in_top_k_along_a_sharded_dim(line, square):
    for mesh, placements, n in cut_rows(line, square):
        x, targets = with_specials(tied(30, n)), torch.randint(-1, n + 1, (30,), device=DEVICE)
        for k, ties in itertools.product((0, 2, n - 1, n + 5), ("index", "include", "exclude")):
            both = lambda x, at: [in_top_k(x, at, k, ties=ties, finite_only=each) for each in (False, True)]  # noqa: E731
            compare(both, mesh, (x, placements), (targets, [Shard(0)] * mesh.ndim if k == 2 else None))


def check_log_softmax_along_a_sharded_dim(line, square):
    for mesh, placements, n in cut_rows(line, square):
        x, indices = with_specials(tied(7, n) * 20), torch.randint(-2, n, (7, 6), device=DEVICE)
        for k in (0, 2, n):
            compare(lambda x: topk_log_softmax(x, k, temperature=8.0), mesh, (x, placements), exact=False)
        gather = lambda x, at: gather_log_softmax(x, at, temperature=8.0)  # noqa: E731
        compare(gather, mesh, (x, placements), (indices, None), exact=False)
    compare(gather, line, (tied(7, 9, dtype=torch.bfloat16), [Shard(1)]), (indices, [Replicate()]), exact=False)


def check_log_softmax_options_along_a_sharded_dim(line, square):
    def with_options(x, labels, temperatures):
        scale = {"temperature": temperatures.detach(), "softcap": 30}
        stats = gather_log_softmax(x, labels, ignore_index=-100, return_stats=True, **scale)
        return stats, topk_log_softmax(x, 2, **scale), gather_log_softmax(x, labels, ignore_index=1, return_stats=True)

    for mesh, placements, n in cut_rows(line, square):
        x, labels = with_specials(tied(9, n) * 3), torch.tensor([0, n - 1, 1, 0, 2, -100, 1, -1, 2], device=DEVICE)
        temperatures = torch.linspace(0.5, 2, 9, device=DEVICE), [Shard(0)] * mesh.ndim if n > 5 else None
        compare(with_options, mesh, (x, placements), (labels, None), temperatures, exact=False)


def check_the_gradient_of_a_temperature(line, square):
    def of_logits(x, labels, temperature):
        stats = gather_log_softmax(x, labels, temperature=temperature, ignore_index=99, return_stats=True)
        return stats, topk_log_softmax(x, 2, temperature=temperature, softcap=4)

    def of_hidden(x, table, labels, temperature):
        stats = linear_gather_log_softmax(x, table, labels, temperature=temperature, ignore_index=99, return_stats=True)
        return stats, linear_topk_log_softmax(x, table, 2, temperature=temperature)

    for mesh, placements, n in cut_rows(line, square):
        x, labels = tied(4, n), (torch.tensor([0, n - 1, 99, -1], device=DEVICE), None)
        x[1, : n // 2] = -torch.inf
        for temperature in (torch.tensor(1.5, device=DEVICE), None), (tied(4) + 4, [Shard(0)] * mesh.ndim):
            compare(of_logits, mesh, (x, placements), labels, temperature, exact=False)
            factors = (tied(4, 3), [Shard(0)] * mesh.ndim), (tied(n, 3), [Shard(0)] * mesh.ndim)
            compare(of_hidden, mesh, *factors, labels, temperature, exact=False)


def check_float64_logits_along_a_sharded_dim(line, square):
    x, labels = (tied(4, 10, dtype=torch.float64) + 1e9, [Shard(1)]), torch.arange(4, device=DEVICE)
    compare(lambda x: (gather_log_softmax(x, labels), topk_log_softmax(x, 3)[1]), line, x, exact=False, atol=1e-6)


def check_that_only_k_values_a_row_are_sent(line, square):
    rows, k = 3, 4
    logits, indices = (
        (torch.randn(rows, 4001, device=DEVICE), [Shard(1)]),
        torch.randint(4001, (rows, k), device=DEVICE),
    )
    for function in (
        lambda x: topk(x, k),
        lambda x: in_top_k(x, indices[:, 0], k, ties="exclude", finite_only=True),
        lambda x: topk_log_softmax(x, k),
        lambda x: gather_log_softmax(x, indices),
        lambda x: gather_log_softmax(x, indices, return_stats=True),
    ):
        compare(function, line, logits, exact=False, most_sent=rows * (2 * k + 4))


def check_that_rows_sharded_on_another_dim_send_nothing(line, square):
    for mesh, placements in ((line, [Shard(0)]), (square, [Shard(1), Shard(0)])):
        x, indices = (tied(5, 3, 8), placements), (torch.randint(8, (5, 3, 2), device=DEVICE), placements)
        bias, table = torch.randn(8, device=DEVICE), tied(8, 8)
        for function in (
            lambda x, at: topk(x, 3, lengths=at[..., 0]),
            lambda x, at: in_top_k(x, at[..., 0], 3),
            lambda x, at: topk_log_softmax(x, 3),
            lambda x, at: gather_log_softmax(x, at),
            lambda x, at: topk_mask(x, 3, keep_ties=True),
            lambda x, at: (kthvalue(x, at[..., 0]), median(x, -1), quantile(x, 0.3, 2), top_p_mask(x, 0.6)),
            lambda x, at: products(x, table, bias, at),
            lambda x, at: heads(x, table, bias, at),
            lambda x, at: moe_route(x, 2, bias=bias, return_scores=True, return_counts=True),
            lambda x, at: triton_ops.select("gt", x, at[..., :1], x, 0.5),
            lambda x, at: fuse(lambda x, y: torch.where(x > 0, x.sqrt(), y))(x, at[..., :1]),
        ):
            compare(function, mesh, x, indices, exact=False, most_sent=0)


def check_ops_that_gather_the_row_and_sums_that_are_pending(line, square):
    x = tied(5, 10)
    compare(lambda x: topk_mask(x, 3), line, (x, [Shard(1)]))
    compare(lambda x, bias: moe_route(x, 2, bias=bias), line, (x, [Shard(1)]), (x[0], [Shard(0)]), exact=False)
    pending = DTensor.from_local(x * (dist.get_rank() + 1), line, [Partial()])
    for function in (lambda x: topk(x, 3).values, lambda x: triton_ops.maximum(x, 1)):
        torch.testing.assert_close(function(pending).full_tensor(), function(x * sum(range(RANKS + 1))))


def products(x, table, bias, at, k=3):
    winners = (
        linear_topk(x, table, min(k, len(table)), bias=bias),
        linear_topk(x, table, 2, largest=False, sorted=False),
    )
    return *winners, gather_linear(x, table, at, bias=bias), sparse_matmul(x[..., : at.shape[-1]], at, table)


def heads(x, table, bias, at):
    options = {"bias": bias, "temperature": at[..., 0].abs() + 1, "softcap": 9}
    return (
        linear_topk_log_softmax(x, table, 3, **options),
        linear_gather_log_softmax(x, table, at[..., 1], ignore_index=2, return_stats=True, **options),
        linear_gather_log_softmax(x, table, at),
    )


def losses(x, table, bias, at):
    """The first is a mean over a different number of tokens on each rank."""
    labels, weight = at[..., 0].clamp(min=-1), torch.arange(len(table), device=DEVICE) % 3 + 1.0
    options = {"linear_bias": bias, "temperature": x[..., 0].abs() + 1, "softcap": 9, "z_loss": 0.1, "weight": weight}
    return (
        linear_cross_entropy(x, table, labels, ignore_index=-1),
        linear_cross_entropy(x, table, labels, ignore_index=-1, reduction="none", label_smoothing=0.25, **options),
    )


def check_that_ignored_tokens_reach_no_gradient_on_any_rank(line, square):
    x, labels = tied(4, 4), torch.tensor([1, -100, 8, 0], device=DEVICE)
    x[1] = torch.nan
    for of_rows, of_table in ((Shard(0), Replicate()), (Replicate(), Shard(0))):
        for function in (
            lambda x, table: linear_cross_entropy(x, table, labels, reduction="sum", z_loss=0.1),
            lambda x, table: linear_cross_entropy(x, table, torch.full_like(labels, -100)),
            lambda x, table: linear_gather_log_softmax(x, table, labels, ignore_index=-100),
        ):
            compare(function, line, (x, [of_rows]), (tied(9, 4), [of_table]), exact=False)


def check_products_with_any_placement_of_rows_and_table(line, square):
    """With 4 ranks, a table of 10 leaves the last part short, and one of 3 leaves it empty."""
    for mesh, of_rows, of_table, n in [
        *(
            (line, [rows], [table], 10)
            for rows in (Replicate(), Shard(0))
            for table in (Replicate(), Shard(0), Shard(1))
        ),
        (line, [Shard(2)], [Shard(0)], 3),
        (line, [Replicate()], [Shard(0)], 5),
        (square, [Shard(1), Replicate()], [Replicate(), Shard(0)], 9),
        (square, [Replicate(), Shard(0)], [Shard(0), Shard(0)], 9),
        (square, [Shard(0), Replicate()], [_StridedShard(0, split_factor=square.size(1)), Shard(0)], 8),
    ]:
        x, table, at = tied(5, 2, 4), tied(n, 4), torch.randint(-2, n, (5, 2, 4), device=DEVICE)
        operands = (x, of_rows), (table, of_table), (tied(n), [Shard(0)] * mesh.ndim), (at, None)
        compare(products, mesh, *operands, exact=False)
        compare(heads, mesh, *operands, exact=False)
        compare(losses, mesh, *operands, exact=False)


def check_that_a_sharded_table_sends_neither_itself_nor_scores(line, square):
    rows, d, k = 3, 8, 4
    x, table, at = tied(rows, d), (tied(401, d), [Shard(0)]), torch.randint(401, (rows, k), device=DEVICE)
    for function in (
        lambda x, table: linear_topk(x, table, k),
        lambda x, table: gather_linear(x, table, at),
        lambda x, table: sparse_matmul(x[:, :k], at, table),
        lambda x, table: linear_topk_log_softmax(x, table, k),
        lambda x, table: linear_gather_log_softmax(x, table, at, return_stats=True),
        lambda x, table: linear_cross_entropy(x, table, at[:, 0], label_smoothing=0.1),
    ):
        compare(function, line, (x, [Replicate()]), table, exact=False, most_sent=rows * (3 * k + d))


def block(x, at, gate_up, down):
    return moe_experts(x, at, x[..., :2], gate_up, down, activation="relu")


def check_the_experts_with_sharded_tokens_or_sharded_experts(line, square):
    def in_steps(x, at):
        tokens, offsets, slots = moe_dispatch(x, at, 3)
        return tokens, offsets, moe_combine(tokens, slots, x[..., :2])

    x, at, stacks = tied(5, 4), torch.randint(-1, 4, (5, 2), device=DEVICE), (tied(3, 6, 4), tied(3, 4, 3))
    for mesh, of_rows, of_stacks, most_sent in [
        (line, [Shard(0)], [Replicate()], 0),
        (line, [Replicate()], [Shard(0)], 2 * x.numel()),
        (line, [Shard(0)], [Shard(1)], None),
        (square, [Shard(0), Replicate()], [Replicate(), Shard(0)], None),
    ]:
        operands = (x, of_rows), (at, of_rows), *((each, of_stacks) for each in stacks)
        compare(block, mesh, *operands, exact=False, most_sent=most_sent)
    compiled = torch.compile(block, fullgraph=True, backend="aot_eager")
    compare(lambda *x: (compiled if isinstance(x[0], DTensor) else block)(*x), square, *operands, exact=False)
    compare(in_steps, line, (x, [Shard(0)]), (at, None), exact=False)
    compare(moe_combine, line, (x, [Shard(0)]), (at, [Replicate()]), (x[:, :2], [Replicate()]), exact=False)


def check_the_manuals_expert_parallelism(line, square):
    """The last rank's experts get no token, unless it is the only one."""
    rank, own = dist.get_rank(), slice(2 * dist.get_rank(), 2 * dist.get_rank() + 2)
    experts, grad = torch.randint(-1, max(2 * RANKS - 2, 2), (RANKS, 5, 2), device=DEVICE), tied(RANKS, 5, 4)
    leaves = [
        tied(*each).requires_grad_() for each in (grad.shape, experts.shape, (2 * RANKS, 6, 4), (2 * RANKS, 4, 3))
    ]
    input, weights, gate_up, down = leaves
    ours = functions_in("moe.md").expert_parallel(input[rank], experts[rank], weights[rank], gate_up[own], down[own])
    expected = moe_experts(input, experts, weights, gate_up, down)
    torch.testing.assert_close(ours, expected[rank])
    gradients = torch.autograd.grad(ours, leaves, grad[rank]), torch.autograd.grad(expected, leaves, grad)
    for actual, whole, part in zip(*gradients, (rank, rank, own, own), strict=True):
        torch.testing.assert_close(actual[part], whole[part])


def check_the_strided_sharding_of_fsdp2(line, square):
    x = tied(8, 6), [_StridedShard(0, split_factor=square.size(1)), Shard(0)]
    compare(lambda x: (topk(x, 2), triton_ops.mul(x, x)), square, x, exact=False, most_sent=0)
    compare(lambda x: topk(x, 3, 0), square, (x[0].long(), x[1]))


def check_elementwise_broadcasting(line, square):
    def chain(a, b, c):
        return a * b + c, b * b

    x, row, column = tied(5, 6), tied(6), tied(5, 1)
    choices = [Shard(0), Shard(1), Replicate()]
    for first, second in itertools.product(choices, repeat=2):
        operands = (x, [first]), (row, [Shard(0) if second == Shard(1) else Replicate()]), (column, [second])
        compare(lambda a, b, c: triton_ops.add(triton_ops.mul(a, b), c, alpha=2), line, *operands, exact=False)
        compare(fuse(chain), line, *operands, exact=False)
        compare(triton_ops.mul, square, (x, [first, second]), (x.T.contiguous().T, [second, Shard(0)]), exact=False)
    compare(triton_ops.mul, line, (x, [Shard(0)]), (torch.tensor(3.0, device=DEVICE), None), exact=False)
    spread = distribute_tensor(x, line, [Shard(0)])
    assert triton_ops.add(spread, 1, out=spread) is spread
    torch.testing.assert_close(spread.full_tensor(), x + 1)


def check_errors_speak_of_the_whole_tensor(line, square):
    x = distribute_tensor(tied(4, 8), line, [Shard(1)])
    for call, message in [
        (lambda: topk(x, 9), "n = 8"),
        (lambda: in_top_k(x, tied(2).long(), 1), "need [4]"),
        (lambda: triton_ops.add(x, tied(4, 8)), "b is a plain tensor"),
        (lambda: triton_ops.add(x, distribute_tensor(tied(4, 8), square, [Shard(0)] * 2)), "one mesh"),
    ]:
        assert_raises(RuntimeError, message, call)


def check_that_plain_rows_beside_a_dtensor_are_refused(line, square):
    x, at = tied(4, 4), torch.zeros(4, 4, dtype=torch.int64, device=DEVICE)
    for placement in (Shard(0), Replicate()):
        table, rows, stack = (distribute_tensor(each, line, [placement]) for each in (x, at, tied(4, 4, 4)))
        for call in (
            lambda: linear_gather_log_softmax(x, table, at),
            lambda: linear_topk_log_softmax(x, table, 2),
            lambda: linear_topk(x, table, 2),
            lambda: gather_linear(x, x, at, bias=table[:, 0]),
            lambda: sparse_matmul(x, at, table),
            lambda: moe_experts(x, at, x, stack, stack[..., :2]),
            lambda: moe_combine(table, at),
            lambda: moe_dispatch(x, rows, 2),
            lambda: moe_route(x, 2, bias=table[:, 0]),
            lambda: gather_log_softmax(x, rows),
            lambda: topk_log_softmax(x, 2, temperature=table[:, 0]),
            lambda: in_top_k(x, rows[:, 0], 2),
            *(lambda op=op: op(x, rows[:, 0]) for op in (kthvalue, topk_mask)),
            *(lambda op=op: op(x, table[:, 0].abs() / 2) for op in (quantile, top_p_mask)),
            lambda: topk(x, 2, lengths=rows[:, 0]),
        ):
            assert_raises(RuntimeError, "is a plain tensor, but", call)


def check_that_an_index_past_the_end_of_a_sharded_table_is_no_padding(line, square):
    x, at = distribute_tensor(tied(2, 4), line, [Replicate()]), torch.tensor([[1, 6], [0, 2]], device=DEVICE)
    table, stack = (distribute_tensor(tied(*shape), line, [Shard(0)]) for shape in ((5, 4), (5, 4, 4)))
    for call in (
        lambda: gather_linear(x, table, at),
        lambda: sparse_matmul(x[:, :2], at, table),
        lambda: linear_gather_log_softmax(x, table, at),
        lambda: gather_log_softmax(x @ table.T, at),
        lambda: moe_experts(x, at, x[:, :2], stack, stack[..., :2]),
    ):
        if DEVICE == "cpu":
            assert_raises(IndexError, "holds 6, which is out of range", call)
        else:
            assert call().full_tensor().isnan().any(-1).tolist() == [True, False]


def check_compiled(line, square):
    def loss(teacher, student):
        target, indices = topk_log_softmax(teacher, 3)
        terms = triton_ops.mul(target, gather_log_softmax(student, indices))
        cuts = kthvalue(student, 3), top_p_mask(teacher, 0.6)
        return doubled(terms), topk(student, 2), in_top_k(student, indices[:, 0], 2), moe_route(student, 2), cuts

    doubled = fuse(lambda x: x + x)
    compiled = torch.compile(loss, fullgraph=True, backend="aot_eager")
    operands = [(tied(4, 12), [Shard(1)]) for _ in range(2)]
    compare(lambda *x: (compiled if isinstance(x[0], DTensor) else loss)(*x), line, *operands, exact=False)
    operands = (tied(3, 4), [Replicate()]), (tied(12, 4), [Shard(0)]), (tied(12), [Shard(0)]), (tied(3, 2).long(), None)
    for function in (products, heads, losses):
        compiled = torch.compile(function, fullgraph=True, backend="aot_eager")
        compare(lambda *x: (compiled if isinstance(x[0], DTensor) else function)(*x), line, *operands, exact=False)


class Everything(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = torch.nn.Linear(4, 8), torch.nn.Linear(8, 8)

    def forward(self, x):
        x = self.second(self.first(x))
        return sum(op(x, 3).square().mean() for op in OPS.values())


def check_ddp_and_fsdp2(line, square):
    model, batches = Everything().to(DEVICE), torch.randn(RANKS, 3, 4, device=DEVICE)
    replicated, sharded = torch.nn.parallel.DistributedDataParallel(copy.deepcopy(model)), copy.deepcopy(model)
    for module in (sharded.first, sharded.second, sharded):
        fully_shard(module, mesh=line)
    (sum(map(model, batches)) / RANKS).backward()
    for each in (replicated, sharded):
        each(batches[dist.get_rank()]).backward()
    for expected, *ours in zip(*(each.parameters() for each in (model, replicated, sharded)), strict=True):
        torch.testing.assert_close(
            (ours[0].grad, ours[1].grad.full_tensor()), (expected.grad,) * 2, rtol=1e-4, atol=1e-4
        )


class TiedHead(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.hidden = torch.nn.Embedding(10, 4), torch.nn.Linear(4, 4)

    def forward(self, tokens, is_fused=True):
        hidden, weight, labels = self.hidden(self.embedding(tokens[:-1])), self.embedding.weight, tokens[1:]
        if is_fused:
            log_probs = linear_gather_log_softmax(hidden, weight, labels)
            return (linear_cross_entropy(hidden, weight, labels) - log_probs.mean()) / 2
        return torch.nn.functional.cross_entropy(hidden @ weight.T, labels)


def check_a_head_that_is_tied_to_the_embedding_under_fsdp2(line, square):
    model, batches = TiedHead().to(DEVICE), torch.randint(10, (RANKS, 6), device=DEVICE)
    sharded = copy.deepcopy(model)
    for module in (sharded.hidden, sharded):
        fully_shard(module, mesh=line, reshard_after_forward=True)
    (sum(model(each, is_fused=False) for each in batches) / RANKS).backward()
    sharded(batches[dist.get_rank()]).backward()
    for expected, ours in zip(model.parameters(), sharded.parameters(), strict=True):
        torch.testing.assert_close(ours.grad.full_tensor(), expected.grad)


class OwnHead(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.head = torch.nn.Linear(4, 4, bias=False)

    def forward(self, hidden, labels):
        return linear_gather_log_softmax(hidden, self.head.weight, labels)


def check_that_fsdp2_never_mixes_the_ranks_tokens(line, square):
    """A head that is sharded on its own is not gathered in its parent's forward."""
    hidden = torch.tensor([[[4.0, 0, 0, 0]], [[0, 0, 0, 8]]], device=DEVICE)[own := dist.get_rank() % 2]
    labels, apart, together = torch.tensor([3 * own], device=DEVICE), OwnHead().to(DEVICE), OwnHead().to(DEVICE)
    torch.nn.init.eye_(together.head.weight)
    for module in (apart.head, apart, together):
        fully_shard(module, mesh=line)
    assert_raises(RuntimeError, "Under FSDP2, make this call in the forward of", lambda: apart(hidden, labels))
    assert round(together(hidden, labels).item(), 4) == (-0.0535, -0.0010)[own]


def main(rank, folder):
    torch.set_num_threads(1)
    if DEVICE == "cuda":
        torch.cuda.set_device(0)
    timeout = datetime.timedelta(seconds=200)
    dist.init_process_group(BACKEND, f"file://{folder}/store", timeout, RANKS, rank)
    meshes = init_device_mesh(DEVICE, (RANKS,)), init_device_mesh(DEVICE, (min(RANKS, 2), max(RANKS // 2, 1)))
    for name, check in list(globals().items()):
        if name.startswith("check_"):
            torch.manual_seed(0)
            check(*meshes)
            print(name, flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    if RANKS > 1:  # or each of them would take seconds to import these
        import networkx  # noqa: F401
        import torch._inductor.compile_fx
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.start_processes(main, (folder,), RANKS, start_method="fork")
