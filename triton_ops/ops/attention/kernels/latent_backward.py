"""The backward pass of latent attention in Gluon. Its twin is `gather_backward_kernel` with `slot_terms_kernel`.

Two warp groups take 32 heads each. One matmul gives both the scores and the probabilities' gradient, because its
second factor has the queries and the upstream gradients in turn, so that each thread gets both for the same heads:

    | query 0..31 | grad 0..31 | query 32..63 | grad 32..63 |
    |      warp group 0        |       warp group 1         |

Those *factors* leave shared memory for only one step's keys. So the keys come in parts of their columns, and each part
is loaded again as soon as the queries' gradient has read it. The slots' terms need no keys, and fill that wait. A
term is a sum over all heads, so where those take several programs, each leaves its coefficients instead.
"""

from triton_ops.core.tensors import Rows
from triton_ops.device.conversion import float32_from_bits
from triton_ops.device.gluon import (
    SWIZZLED,
    UNSWIZZLED,
    async_copy,
    barrier,
    fence_async_shared,
    gl,
    gluon,
    mma_layout,
    row_layout,
    warpgroup_mma,
    warpgroup_mma_wait,
)
from triton_ops.device.layout import in_held_order
from triton_ops.device.rows import row_offset
from triton_ops.ops.attention.kernels.choices import KEY_TILE
from triton_ops.ops.attention.kernels.gather import first_slot, own_heads, own_list
from triton_ops.ops.attention.kernels.latent import (
    LATENT,
    ROTARY,
    TILE,
    head_pointers,
    key_pointers,
    load_indices,
    start_loading,
    store_rows,
)
from triton_ops.ops.attention.kernels.softmax import offsets_from, probs_from

_PARTS = gl.constexpr(4)  # of the latent columns; the rotary ones are one more
_WIDTH = gl.constexpr(LATENT // _PARTS)
_ROWS = gl.constexpr(gl.SliceLayout(1, row_layout(8)))
_SCORES, _SUMS = gl.constexpr(mma_layout(2, TILE)), gl.constexpr(mma_layout(2, _WIDTH))
_HEADS = gl.constexpr(gl.SliceLayout(0, _SCORES))
# This is `_SCORES` in `held_order`, with its registers numbered such that a store takes 8 columns at once.
_HELD = gl.constexpr(
    gl.DistributedLinearLayout(
        reg_bases=[[0, 1], [0, 2], [0, 4], [8, 0]],
        lane_bases=[[0, 8], [0, 16], [1, 0], [2, 0], [4, 0]],
        warp_bases=[[16, 0], [32, 0], [0, 32]],
        block_bases=[],
        shape=[64, 64],
    )
)


@gluon.jit
def _views(buffers: gl.tuple, zero: gl.tensor) -> gl.tuple:
    """Indexes buffers whose first axis has length 1.

    The matmuls take over 200 descriptors of them. Were those the same in every step, the compiler would keep them all
    in registers, and spill. So the loop passes a `zero` that it cannot foresee.
    """
    views = ()
    for part in gl.static_range(len(buffers)):
        views += (buffers[part].index(zero),)
    return views


@gluon.jit
def _await_loads(PENDING: gl.constexpr) -> None:
    async_copy.wait_group(PENDING)
    barrier()


@gluon.jit
def _both_products(key: gl.tuple, factors: gl.tuple) -> tuple[gl.tensor, gl.tensor]:
    """Returns the scores and the probabilities' gradient, of shape (slots, heads)."""
    both = gl.zeros([TILE, 2 * TILE], gl.float32, mma_layout(2, 2 * TILE))
    for part in gl.static_range(_PARTS):
        _await_loads(len(key) - 1 - part)
        both = warpgroup_mma(key[part], factors[part].permute((1, 0)), both, use_acc=part > 0, is_async=True)
    if len(key) > _PARTS:
        _await_loads(0)
        rotary = gl.zeros([TILE, TILE], gl.float32, _SCORES)
        rotary = warpgroup_mma(key[_PARTS], factors[_PARTS].permute((1, 0)), rotary, use_acc=False, is_async=True)
        both, rotary = warpgroup_mma_wait(0, deps=[both, rotary])
    else:
        both = warpgroup_mma_wait(0, deps=[both])
    scores, of_probs = gl.split(both.reshape([TILE, 2, 2, TILE // 2]).permute((0, 1, 3, 2)).reshape([TILE, TILE, 2]))
    scores = gl.convert_layout(scores, _SCORES, assert_trivial=True)
    return scores + rotary if len(key) > _PARTS else scores, gl.convert_layout(of_probs, _SCORES, assert_trivial=True)


@gluon.jit
def _add_to_sums(
    sums: gl.tuple, of_scores: gl.shared_memory_descriptor, key: gl.tuple, next_keys: gl.tensor, mask: gl.tensor
) -> gl.tuple:
    """Adds a step to the queries' gradient, and starts to load the next step's keys."""
    pending, added = (), ()
    for part in gl.static_range(len(key)):
        pending += (warpgroup_mma(of_scores.permute((1, 0)), key[part], sums[part], is_async=True),)
    for part in gl.static_range(len(key)):
        added += (warpgroup_mma_wait(len(key) - 1 - part, deps=[pending[part]]),)
        barrier()
        start_loading(key[part], next_keys, mask, part * _WIDTH)
        async_copy.commit_group()
    return added


@gluon.jit
def _store_product(terms_ptr: gl.tensor, a: gl.tensor, b: gl.shared_memory_descriptor, D: gl.constexpr) -> None:
    terms = warpgroup_mma(a, b, gl.zeros([TILE, TILE], gl.float32, _SCORES), use_acc=False)
    terms = gl.convert_layout(in_held_order(terms.to(terms_ptr.dtype.element_ty)), _HELD, assert_trivial=True)
    slot, column = gl.arange(0, TILE, gl.SliceLayout(1, _HELD)), gl.arange(0, TILE, gl.SliceLayout(0, _HELD))
    gl.store(terms_ptr + slot[:, None] * D + column[None, :], terms)


@gluon.jit
def _store_terms(terms_ptr: gl.tensor, coefficients: gl.tuple, factors: gl.tuple, D: gl.constexpr) -> None:
    """Stores a step's terms with their columns in `held_order`. The coefficients take the factors' order first."""
    IN_REGISTERS: gl.constexpr = gl.DotOperandLayout(0, _SCORES, 2)
    both = gl.join(coefficients[0].load(IN_REGISTERS), coefficients[1].load(IN_REGISTERS))
    both = both.reshape([TILE, 2, TILE // 2, 2]).permute((0, 1, 3, 2)).reshape([TILE, 2 * TILE])
    both = gl.convert_layout(both, IN_REGISTERS, assert_trivial=True)
    for first in gl.static_range(0, LATENT, TILE):
        _store_product(terms_ptr + first, both, factors[first // _WIDTH].slice(first % _WIDTH, TILE, dim=1), D)
        # Without this, the assembler would start further matmuls before the stores, and run out of registers.
        gl.inline_asm_elementwise("bar.warp.sync 0xffffffff;", "=r", [], gl.int32, is_pure=False, pack=1)
    if D > LATENT:
        _store_product(terms_ptr + LATENT, coefficients[0], factors[_PARTS], D)


@gluon.jit
def latent_backward_kernel(
    query_ptr: gl.tensor,
    key_ptr: gl.tensor,
    grad_ptr: gl.tensor,
    logsumexp_ptr: gl.tensor,
    deltas_ptr: gl.tensor,
    lists_ptr: gl.tensor,
    counts_ptr: gl.tensor,
    query_grad_ptr: gl.tensor,
    coefficients_ptr: gl.tensor,
    terms_ptr: gl.tensor,
    queries: Rows,
    keys: Rows,
    key_sequences: Rows,
    grads: Rows,
    logsumexps: Rows,
    scale: gl.tensor,
    q_len: gl.tensor,
    first_row: gl.tensor,
    chunk_rows: gl.tensor,
    list_tiles: gl.tensor,
    KV_HEADS: gl.constexpr,
    GROUP: gl.constexpr,
    PADDED_GROUP: gl.constexpr,
    CHOICES: gl.constexpr,
    D: gl.constexpr,
) -> None:
    """query (rows, heads, D), key (batch, n, KV_HEADS, D), grad (rows, heads, 512), logsumexp, deltas (rows, heads),
    lists, counts -> query_grad (rows, heads, D), and terms (KV_HEADS, chunk_rows, slots, D) or coefficients.
    """
    DTYPE: gl.constexpr = query_ptr.dtype.element_ty
    local, sequence, first_head, first_member = own_heads(queries, q_len, first_row, KV_HEADS, GROUP, TILE)
    lists_ptr, count = own_list(lists_ptr, counts_ptr, local, list_tiles, CHOICES)
    steps, key_ptr = gl.cdiv(gl.maximum(count, 0), TILE), key_ptr + row_offset(key_sequences, sequence)
    index, lane = load_indices(lists_ptr, 0, steps, _ROWS), gl.arange(0, 2 * TILE, _ROWS)
    member = first_member + lane // TILE * (TILE // 2) + lane % (TILE // 2)
    of_query = head_pointers(query_ptr, queries, first_head, member)
    in_turn = gl.where(lane % TILE < TILE // 2, of_query, head_pointers(grad_ptr, grads, first_head, member))
    in_turn = gl.multiple_of(in_turn, 16)  # later versions of Triton lose the alignment in `where`
    key, factors, sums = (), (), ()
    for part in gl.static_range(_PARTS):
        key += (gl.allocate_shared_memory(DTYPE, [1, TILE, _WIDTH], SWIZZLED),)
        factors += (gl.allocate_shared_memory(DTYPE, [1, 2 * TILE, _WIDTH], SWIZZLED),)
        sums += (gl.zeros([TILE, _WIDTH], gl.float32, _SUMS),)
        start_loading(factors[part].index(0), in_turn, member < GROUP, part * _WIDTH)
    member = first_member + gl.arange(0, TILE, _ROWS)
    if D > LATENT:
        key += (gl.allocate_shared_memory(DTYPE, [1, TILE, ROTARY], SWIZZLED),)
        factors += (gl.allocate_shared_memory(DTYPE, [1, TILE, ROTARY], SWIZZLED),)
        sums += (gl.zeros([TILE, ROTARY], gl.float32, _SCORES),)
        start_loading(
            factors[_PARTS].index(0), head_pointers(query_ptr, queries, first_head, member), member < GROUP, LATENT
        )
    for part in gl.static_range(len(key)):
        start_loading(key[part].index(0), key_pointers(key_ptr, keys.strides[0], index), index >= 0, part * _WIDTH)
        async_copy.commit_group()

    head = first_member + gl.arange(0, TILE, _HEADS)
    logsumexp = gl.load(head_pointers(logsumexp_ptr, logsumexps, first_head, head), head < GROUP, other=-float("inf"))
    offsets = gl.allocate_shared_memory(gl.float32, [TILE], UNSWIZZLED, offsets_from(logsumexp))
    deltas = gl.allocate_shared_memory(
        gl.float32, [TILE], UNSWIZZLED, gl.load(deltas_ptr + first_head + head, head < GROUP, other=0.0)
    )
    stored = (
        gl.allocate_shared_memory(DTYPE, [1, TILE, TILE], SWIZZLED),
        gl.allocate_shared_memory(DTYPE, [1, TILE, TILE], SWIZZLED),
    )
    for step in range(steps):
        is_seen = load_indices(lists_ptr, step, steps, gl.SliceLayout(1, _SCORES))[:, None] >= 0
        index = load_indices(lists_ptr, step + 1, steps, _ROWS)
        zero = (step * TILE >= list_tiles * KEY_TILE).to(gl.int32)
        own_key, own_factors, coefficients = _views(key, zero), _views(factors, zero), _views(stored, zero)
        scores, of_probs = _both_products(own_key, own_factors)
        probs = gl.where(is_seen, probs_from(scores, scale, offsets.load(_HEADS)[None, :]), 0.0)
        of_scores = probs * (of_probs - deltas.load(_HEADS)[None, :]) * float32_from_bits(scale)
        coefficients[0].store(gl.where(is_seen, of_scores, 0.0).to(DTYPE))
        coefficients[1].store(probs.to(DTYPE))
        fence_async_shared()
        barrier()
        sums = _add_to_sums(sums, coefficients[0], own_key, key_pointers(key_ptr, keys.strides[0], index), index >= 0)
        slot = first_slot(local, chunk_rows, list_tiles) + step * TILE
        if terms_ptr is not None:
            _store_terms(terms_ptr + slot * D, coefficients, own_factors, D)
        if coefficients_ptr is not None:
            pointers = coefficients_ptr + (slot + gl.arange(0, TILE, _ROWS)) * (2 * PADDED_GROUP) + first_member
            is_stored = first_member + gl.arange(0, TILE, gl.SliceLayout(0, row_layout(8)))[None, :] < PADDED_GROUP
            for half in gl.static_range(2):
                store_rows(pointers + half * PADDED_GROUP, coefficients[half], is_stored)

    _await_loads(0)
    spent = _views(key, 0)
    for part in gl.static_range(len(key)):
        spent[part].store(sums[part].to(DTYPE))
    for part in gl.static_range(len(key)):
        store_rows(
            query_grad_ptr + (first_head + member).to(gl.int64) * D + part * _WIDTH,
            spent[part],
            member[:, None] < GROUP,
        )
