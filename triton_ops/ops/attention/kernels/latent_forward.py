"""The forward pass of latent attention in Gluon. Its twin is `gather_forward_kernel`.

Four warp groups have a job each (warp specialisation), so that loads, the softmax and both matmuls overlap:

    _load_keys     gathers a step's keys into one of two buffers, in halves        then signals `loaded`
    _score         multiplies them by the query, and takes the softmax             then signals `scored`
    _add_values    two groups, each of which adds up one half of the values        then signal `released`

The signals are mbarriers, one for each buffer. A step's weights replace the rotary part of its keys.
"""

from triton_ops.core.tensors import Rows
from triton_ops.device.gluon import (
    SWIZZLED,
    UNSWIZZLED,
    async_copy,
    barrier,
    fence_async_shared,
    gl,
    gluon,
    mbarrier,
    mma_layout,
    row_layout,
    warpgroup_mma,
    warpgroup_mma_wait,
)
from triton_ops.device.portable import flushing_exp2
from triton_ops.device.rows import row_offset
from triton_ops.ops.attention.kernels.gather import own_heads, own_list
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
from triton_ops.ops.attention.kernels.softmax import advance_peak, finish_softmax, logit_scale

_HALF = gl.constexpr(LATENT // 2)
_ROWS = gl.constexpr(gl.SliceLayout(1, row_layout(4)))
_SCORES = gl.constexpr(mma_layout(1, TILE))
_SUMS = gl.constexpr(mma_layout(1, _HALF // 2))  # a wider instruction has more registers than a thread starts with


@gluon.jit
def _load_keys(
    buffers: gl.tuple,
    signals: gl.tuple,
    key_ptr: gl.tensor,
    stride: gl.tensor,
    lists_ptr: gl.tensor,
    steps: gl.tensor,
    D: gl.constexpr,
) -> None:
    left, right, rotary = buffers
    loaded, _, released = signals
    upcoming = load_indices(lists_ptr, 0, steps, _ROWS)
    for step in range(steps):
        index, upcoming, own = upcoming, load_indices(lists_ptr, step + 1, steps, _ROWS), step % 2
        pointers = key_pointers(key_ptr, stride, index)
        mbarrier.wait(released.index(own), (step // 2 + 1) % 2)  # a new mbarrier counts as past an odd phase
        start_loading(left.index(own), pointers, index >= 0, 0)
        async_copy.mbarrier_arrive(loaded.index(2 * own), increment_count=False)
        start_loading(right.index(own), pointers, index >= 0, _HALF)
        if D > LATENT:
            start_loading(rotary.index(own), pointers, index >= 0, LATENT)
        async_copy.mbarrier_arrive(loaded.index(2 * own + 1), increment_count=False)


@gluon.jit
def _score(
    query: gl.tuple,
    buffers: gl.tuple,
    signals: gl.tuple,
    factors: gl.shared_memory_descriptor,
    lists_ptr: gl.tensor,
    count: gl.tensor,
    steps: gl.tensor,
    scale: gl.tensor,
    sinks_ptr: gl.tensor,
    sinks: Rows,
    first_sink: gl.tensor,
    logsumexp_ptr: gl.tensor,
    heads: gl.tensor,
    D: gl.constexpr,
) -> None:
    """Leaves each step's factor for the earlier sums in `factors`, and after the last step the one that normalises."""
    left, right, rotary = buffers
    loaded, scored, _ = signals
    async_copy.wait_group(0)
    barrier()
    peak = gl.full([TILE], -float("inf"), gl.float32, gl.SliceLayout(1, _SCORES))
    mass = gl.zeros([TILE], gl.float32, gl.SliceLayout(1, _SCORES))
    for step in range(steps):
        index, own = load_indices(lists_ptr, step, steps, gl.SliceLayout(0, _SCORES)), step % 2
        scores = gl.zeros([TILE, TILE], gl.float32, _SCORES)
        mbarrier.wait(loaded.index(2 * own), step // 2 % 2)
        scores = warpgroup_mma(query[0], left.index(own).permute((1, 0)), scores, use_acc=False, is_async=True)
        mbarrier.wait(loaded.index(2 * own + 1), step // 2 % 2)
        scores = warpgroup_mma(query[1], right.index(own).permute((1, 0)), scores, is_async=True)
        if D > LATENT:
            scores = warpgroup_mma(query[2], rotary.index(own).permute((1, 0)), scores, is_async=True)
        scores = warpgroup_mma_wait(0, deps=[scores])
        logits = gl.where(index[None, :] >= 0, scores * logit_scale(scale), -float("inf"))
        peak, offset, shrink = advance_peak(peak, gl.max(logits, 1))
        weights = flushing_exp2(logits - offset[:, None])
        barrier()  # every warp has read the rotary part
        rotary.index(own).store(weights.to(rotary.dtype))
        factors.index(own).store(shrink)
        fence_async_shared()
        barrier()
        mbarrier.arrive(scored.index(own))
        mass = mass * shrink + gl.sum(weights, 1)
    member = gl.arange(0, TILE, gl.SliceLayout(1, _SCORES))
    factor, logsumexp = finish_softmax(peak, mass, count, sinks_ptr, sinks, first_sink + member)
    factors.index(2).store(factor)
    barrier()
    mbarrier.arrive(scored.index(2))
    gl.store(logsumexp_ptr + member, logsumexp, member < heads)


@gluon.jit
def _add_values(
    values: gl.shared_memory_descriptor,
    weights: gl.shared_memory_descriptor,
    spent_query: gl.shared_memory_descriptor,
    signals: gl.tuple,
    factors: gl.shared_memory_descriptor,
    output_ptr: gl.tensor,
    heads: gl.tensor,
    steps: gl.tensor,
) -> None:
    _, scored, released = signals
    sums = gl.zeros([TILE, _HALF], gl.float32, _SUMS)
    for step in range(steps):
        own = step % 2
        mbarrier.wait(scored.index(own), step // 2 % 2)
        shrink = factors.index(own).load(gl.SliceLayout(1, _SUMS))
        in_registers = weights.index(own).load(gl.DotOperandLayout(0, _SUMS, 2))
        sums = warpgroup_mma(in_registers, values.index(own), sums * shrink[:, None])
        barrier()
        mbarrier.arrive(released.index(own))
    mbarrier.wait(scored.index(2), 0)
    spent_query.store((sums * factors.index(2).load(gl.SliceLayout(1, _SUMS))[:, None]).to(values.dtype))
    member = gl.arange(0, TILE, _ROWS)
    store_rows(output_ptr + member * LATENT, spent_query, member[:, None] < heads)


@gluon.jit
def _mbarriers(NUMBER: gl.constexpr, ARRIVALS: gl.constexpr) -> gl.shared_memory_descriptor:
    signals = gl.allocate_shared_memory(gl.int64, [NUMBER, 1], mbarrier.MBarrierLayout())
    for each in gl.static_range(NUMBER):
        mbarrier.init(signals.index(each), ARRIVALS)
    return signals


@gluon.jit
def latent_forward_kernel(
    query_ptr: gl.tensor,
    key_ptr: gl.tensor,
    sinks_ptr: gl.tensor,
    lists_ptr: gl.tensor,
    counts_ptr: gl.tensor,
    output_ptr: gl.tensor,
    logsumexp_ptr: gl.tensor,
    queries: Rows,
    keys: Rows,
    key_sequences: Rows,
    sinks: Rows,
    scale: gl.tensor,
    q_len: gl.tensor,
    first_row: gl.tensor,
    list_tiles: gl.tensor,
    KV_HEADS: gl.constexpr,
    GROUP: gl.constexpr,
    CHOICES: gl.constexpr,
    D: gl.constexpr,
) -> None:
    """query (rows, heads, D), key (batch, n, KV_HEADS, D), sinks (heads,), lists, counts -> output (rows, heads, 512),
    logsumexp (rows, heads).
    """
    DTYPE: gl.constexpr = query_ptr.dtype.element_ty
    local, sequence, first_head, first_member = own_heads(queries, q_len, first_row, KV_HEADS, GROUP, TILE)
    lists_ptr, count = own_list(lists_ptr, counts_ptr, local, list_tiles, CHOICES)
    query = (
        gl.allocate_shared_memory(DTYPE, [TILE, _HALF], SWIZZLED),
        gl.allocate_shared_memory(DTYPE, [TILE, _HALF], SWIZZLED),
        gl.allocate_shared_memory(DTYPE, [TILE, ROTARY], SWIZZLED),
    )
    left = gl.allocate_shared_memory(DTYPE, [2, TILE, _HALF], SWIZZLED)
    right = gl.allocate_shared_memory(DTYPE, [2, TILE, _HALF], SWIZZLED)
    rotary = gl.allocate_shared_memory(DTYPE, [2, TILE, ROTARY], SWIZZLED)
    factors = gl.allocate_shared_memory(gl.float32, [3, TILE], UNSWIZZLED)
    member = first_member + gl.arange(0, TILE, _ROWS)
    pointers = head_pointers(query_ptr, queries, first_head, member)
    for part in gl.static_range(3 if D > LATENT else 2):
        start_loading(query[part], pointers, member < GROUP, part * _HALF)
    async_copy.commit_group()
    buffers, signals = (left, right, rotary), (_mbarriers(4, 128), _mbarriers(3, 1), _mbarriers(2, 2))
    key_ptr += row_offset(key_sequences, sequence)
    row, heads = (first_head + first_member).to(gl.int64), GROUP - first_member
    steps = gl.cdiv(gl.maximum(count, 0), TILE)
    output_ptr, first_sink = output_ptr + row * LATENT, gl.program_id(1) * GROUP + first_member
    gl.warp_specialize(
        [
            (
                _score,
                (
                    query,
                    buffers,
                    signals,
                    factors,
                    lists_ptr,
                    count,
                    steps,
                    scale,
                    sinks_ptr,
                    sinks,
                    first_sink,
                    logsumexp_ptr + row,
                    heads,
                    D,
                ),
            ),
            (_add_values, (left, rotary, query[0], signals, factors, output_ptr, heads, steps)),
            (_add_values, (right, rotary, query[1], signals, factors, output_ptr + _HALF, heads, steps)),
            (_load_keys, (buffers, signals, key_ptr, keys.strides[0], lists_ptr, steps, D)),
        ],
        [4, 4, 4],
        [176, 176, 48],
    )
