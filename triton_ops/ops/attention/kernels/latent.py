"""What the two Gluon kernels of latent attention share. They are for Hopper, and for 16-bit floats.

A key has a `LATENT` part, which is also its value, and may have a `ROTARY` part after it. A program takes `TILE` heads
of one query, and `TILE` slots in a step.
"""

from triton_ops.core.tensors import Rows
from triton_ops.device.gluon import async_load, gl, gluon, row_layout
from triton_ops.device.rows import row_offset

LATENT, ROTARY, TILE = gl.constexpr(512), gl.constexpr(64), gl.constexpr(64)


@gluon.jit
def head_pointers(tensor_ptr: gl.tensor, rows: Rows, first_head: gl.tensor, member: gl.tensor) -> gl.tensor:
    """Points to the row of each `member` of the group that starts at `first_head`."""
    first = row_offset(rows, first_head)
    return tensor_ptr + first + member * (row_offset(rows, first_head + 1) - first)


@gluon.jit
def key_pointers(key_ptr: gl.tensor, stride: gl.tensor, index: gl.tensor) -> gl.tensor:
    """Points to each key. These kernels take only aligned keys, whose `stride` counts groups of 8 elements."""
    return key_ptr + index.to(gl.int64) * stride * 8


@gluon.jit
def load_indices(lists_ptr: gl.tensor, step: gl.tensor, steps: gl.tensor, LAYOUT: gl.constexpr) -> gl.tensor:
    """Returns the keys of a step's slots, which are -1 after the last step."""
    return gl.load(lists_ptr + step * TILE + gl.arange(0, TILE, LAYOUT), step < steps, other=-1)


@gluon.jit
def start_loading(
    smem: gl.shared_memory_descriptor, pointers: gl.tensor, mask: gl.tensor, column: gl.constexpr
) -> None:
    """Starts to copy a row from each pointer, from `column` on (cp.async). Rows outside the `mask` become zeros."""
    columns = column + gl.arange(0, smem.shape[1], gl.SliceLayout(0, row_layout(gl.num_warps())))
    async_load(smem, pointers[:, None] + columns[None, :], mask[:, None], cache_modifier=".cg")


@gluon.jit
def store_rows(pointers: gl.tensor, smem: gl.shared_memory_descriptor, mask: gl.tensor) -> None:
    """Copies a tile from shared memory, which turns a matmul's layout into stores of 16 bytes."""
    ROWS: gl.constexpr = row_layout(gl.num_warps())
    columns = gl.arange(0, smem.shape[1], gl.SliceLayout(0, ROWS))
    gl.store(pointers[:, None] + columns[None, :], smem.load(ROWS), mask)
