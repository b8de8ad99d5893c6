"""Flat: each program takes the next `BLOCK` elements of the result, wherever its rows begin and end.

Dense tensors thus get aligned 16-byte accesses at any size. The others work out their offsets from the flat index.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from triton_ops.ops.elementwise.kernels.expression import DENSE, NUMBER, REPEATED, SINGLE, UNIT, evaluate


class Axes(NamedTuple):
    """The result's axes, fastest first, for the tensors that are not dense."""

    sizes: tuple[int, ...]
    # index // sizes[axis] == index * multipliers[axis] >> shifts[axis], for every index below 2^31
    multipliers: tuple[int, ...]
    shifts: tuple[int, ...]
    strides: tuple[tuple[int, ...], ...]  # of each argument
    in_vectors: int  # whether rows, and each tensor's offsets to them, are whole vectors


@triton.jit
def _coordinates(index: tl.tensor, axes: Axes) -> tl.tuple:
    coordinates: tl.tuple = ()
    for axis in tl.static_range(len(axes.sizes) - 1):
        if index.dtype == tl.int64:
            outer = index // axes.sizes[axis]
        else:
            product = index.to(tl.uint32).to(tl.uint64) * axes.multipliers[axis].to(tl.uint32).to(tl.uint64)
            outer = (product >> axes.shifts[axis].to(tl.uint64)).to(tl.int32)
        coordinates += (index - outer * axes.sizes[axis],)
        index = outer
    return coordinates + (index,)


@triton.jit
def _offsets(
    start: tl.tensor, axes: Axes, ARGUMENT: tl.constexpr, ACCESS: tl.constexpr, BLOCK: tl.constexpr, RUN: tl.constexpr
) -> tl.tensor:
    """Where a tensor holds the block. Each `RUN` of elements lies in one row, so it needs one set of coordinates."""
    if ACCESS == DENSE:
        return start + tl.arange(0, BLOCK)
    else:
        lane, strides = tl.arange(0, BLOCK) % RUN, axes.strides[ARGUMENT]
        coordinates = _coordinates(start + tl.arange(0, BLOCK) // RUN * RUN, axes)
        row = tl.zeros((BLOCK,), start.dtype)
        for axis in tl.static_range(1, len(coordinates)):
            row += coordinates[axis] * strides[axis]
        if ACCESS == REPEATED:
            return row
        elif ACCESS == UNIT:
            return (row + coordinates[0]) // RUN * RUN + lane  # the rounding only shows the compiler the alignment
        else:
            return row + (coordinates[0] + lane) * strides[0]


@triton.jit
def _block(
    arguments: tl.tuple,
    start: tl.tensor,
    mask: tl.tensor,
    axes: Axes,
    EXPRESSION: tl.constexpr,
    ACCESS: tl.constexpr,
    BLOCK: tl.constexpr,
    RUN: tl.constexpr,
) -> None:
    INPUTS: tl.constexpr = EXPRESSION.inputs
    values: tl.tuple = ()
    for at in tl.static_range(INPUTS):
        if ACCESS[at] == NUMBER:
            values += (arguments[at].to(tl.int64),)
        elif ACCESS[at] == SINGLE:
            values += (tl.load(arguments[at]),)
        else:
            values += (tl.load(arguments[at] + _offsets(start, axes, at, ACCESS[at], BLOCK, RUN), mask),)
    results = evaluate(values, EXPRESSION)
    for at in tl.static_range(INPUTS, len(arguments)):
        tl.store(arguments[at] + _offsets(start, axes, at, ACCESS[at], BLOCK, RUN), results[at - INPUTS], mask)


@triton.jit
def flat_kernel(
    arguments: tl.tuple,
    numel: tl.tensor,
    axes: Axes,
    EXPRESSION: tl.constexpr,
    ACCESS: tl.constexpr,
    INDEX: tl.constexpr,
    BLOCK: tl.constexpr,
    VECTOR: tl.constexpr,
) -> None:
    """`arguments` are the expression's inputs, which broadcast, and then its results of `numel` elements each.

    `axes` is None if no tensor needs it. The branches are taken at run time, so that one binary serves every size.
    """
    start = tl.program_id(0).to(INDEX) * BLOCK
    if numel - start < BLOCK:
        _block(arguments, start, tl.arange(0, BLOCK) < numel - start, axes, EXPRESSION, ACCESS, BLOCK, 1)
    elif axes is None:
        _block(arguments, start, None, axes, EXPRESSION, ACCESS, BLOCK, 1)
    elif axes.in_vectors != 0:
        _block(arguments, start, None, axes, EXPRESSION, ACCESS, BLOCK, VECTOR)
    else:
        _block(arguments, start, None, axes, EXPRESSION, ACCESS, BLOCK, 1)
