"""Tiled: for tensors that disagree on their fastest axis. Each program takes a tile of the two axes in question.

Every tensor is read or written along its own fastest axis, and Triton transposes through shared memory.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from triton_ops.device.rows import parts_in
from triton_ops.ops.elementwise.kernels.expression import NUMBER, REPEATED, SINGLE, STEPPED, UNIT, Expression, evaluate


class TileAxes(NamedTuple):
    """The result's axes: its fastest (across a tile), the other tensors' fastest (down a tile), then the rest."""

    sizes: tuple[int, ...]
    strides: tuple[tuple[int, ...], ...]  # of each argument
    in_vectors: int  # whether tiles, and each tensor's offsets to their lines, are whole vectors


@triton.jit
def _along(coordinate: tl.tensor, stride: tl.tensor, ACCESS: tl.constexpr, ALIGN: tl.constexpr) -> tl.tensor:
    if ACCESS == UNIT:
        return coordinate
    elif ACCESS == REPEATED:
        return tl.zeros_like(coordinate)
    else:
        return coordinate * (stride // ALIGN * ALIGN)  # the rounding only shows the compiler the alignment


@triton.jit
def _offsets(
    coordinates: tl.tuple, strides: tl.tuple, ACROSS: tl.constexpr, DOWN: tl.constexpr, RUN: tl.constexpr
) -> tl.tensor:
    ALIGN: tl.constexpr = RUN if ACROSS == UNIT or DOWN == UNIT else 1
    offsets = _along(coordinates[1], strides[1], DOWN, ALIGN)
    for axis in tl.static_range(2, len(coordinates)):
        offsets += _along(coordinates[axis], strides[axis], STEPPED, ALIGN)
    return offsets + _along(coordinates[0], strides[0], ACROSS, ALIGN)


@triton.constexpr_function
def _latest_first(expression: Expression) -> tuple[int, ...]:
    """The results' positions among the arguments, in the order of their stores.

    Triton 3.6 can fail to compile a tile that stores a value before it stores another that was computed from it.
    """
    positions = dict(enumerate(expression.results, expression.inputs))
    return tuple(sorted(positions, key=positions.__getitem__, reverse=True))


@triton.jit
def _tile(
    arguments: tl.tuple,
    coordinates: tl.tuple,
    axes: TileAxes,
    EXPRESSION: tl.constexpr,
    ACROSS: tl.constexpr,
    DOWN: tl.constexpr,
    RUN: tl.constexpr,
) -> None:
    INPUTS: tl.constexpr = EXPRESSION.inputs
    mask = (coordinates[0] < axes.sizes[0] // RUN * RUN) & (coordinates[1] < axes.sizes[1] // RUN * RUN)
    values: tl.tuple = ()
    for at in tl.static_range(INPUTS):
        if ACROSS[at] == NUMBER:
            values += (arguments[at].to(tl.int64),)
        elif ACROSS[at] == SINGLE:
            values += (tl.load(arguments[at]),)
        else:
            offsets = _offsets(coordinates, axes.strides[at], ACROSS[at], DOWN[at], RUN)
            values += (tl.load(arguments[at] + offsets, mask),)
    results = evaluate(values, EXPRESSION)
    ORDER: tl.constexpr = _latest_first(EXPRESSION)
    for turn in tl.static_range(len(ORDER)):
        offsets = _offsets(coordinates, axes.strides[ORDER[turn]], ACROSS[ORDER[turn]], DOWN[ORDER[turn]], RUN)
        tl.store(arguments[ORDER[turn]] + offsets, results[ORDER[turn] - INPUTS], mask)


@triton.jit
def tiled_kernel(
    arguments: tl.tuple,
    axes: TileAxes,
    EXPRESSION: tl.constexpr,
    ACROSS: tl.constexpr,
    DOWN: tl.constexpr,
    INDEX: tl.constexpr,
    WIDTH: tl.constexpr,
    HEIGHT: tl.constexpr,
    VECTOR: tl.constexpr,
) -> None:
    """`arguments` are the expression's inputs and then its results, all of shape `axes.sizes` or broadcast to it.

    `ACROSS` and `DOWN` give their kinds of access. The branch is taken at run time, so that one binary serves every
    size.
    """
    tile = tl.program_id(0).to(INDEX)
    tiles_across, tiles_down = parts_in(axes.sizes[0], WIDTH), parts_in(axes.sizes[1], HEIGHT)
    across = tile % tiles_across * WIDTH + tl.arange(0, WIDTH)[None, :]
    down = tile // tiles_across % tiles_down * HEIGHT + tl.arange(0, HEIGHT)[:, None]
    coordinates: tl.tuple = (across, down)
    outer = tile // tiles_across // tiles_down
    for axis in tl.static_range(2, len(axes.sizes)):
        coordinates += (outer % axes.sizes[axis],)
        outer = outer // axes.sizes[axis]
    if axes.in_vectors != 0:
        _tile(arguments, coordinates, axes, EXPRESSION, ACROSS, DOWN, VECTOR)
    else:
        # Triton gives all accesses of one shape the widest layout among them. Another shape lets these scalar ones
        # put neighbouring elements in neighbouring threads, which touches a quarter of the cache lines.
        _tile(arguments, (across[None, :, :], down[None, :, :]) + coordinates[2:], axes, EXPRESSION, ACROSS, DOWN, 1)
