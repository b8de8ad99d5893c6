"""The launches of the grouped products."""

import math
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from triton_ops.core.compilation import TRITON_DTYPES
from triton_ops.core.integers import ceil_div
from triton_ops.core.plan import Buffer, Plan, Scratch, Step, View, launch
from triton_ops.core.rows import VECTOR_BYTES
from triton_ops.core.tensors import TensorSpec, contiguous
from triton_ops.kernels.experts.bands import FIELDS, bands_kernel
from triton_ops.kernels.experts.products import grouped_linear_kernel
from triton_ops.kernels.experts.tiles import SPAN, Tiling
from triton_ops.kernels.experts.weight_gradient import add_pieces_kernel, weight_gradient_kernel
from triton_ops.ops.dense_product import Placing, operand, rows_in, take_matrix
from triton_ops.ops.elementwise.embedded import Placed, copy_step
from triton_ops.ops.moe_experts.dispatch import Copying, dispatch_step
from triton_ops.ops.moe_experts.space import Grouped, Grouping
from triton_ops.ops.products import in_order, in_vectors
from triton_ops.ops.topk.operands import COPY_WARPS

_SHORTEST_PIECE = 1024
_MOST_PARTIAL_SUMS = 2**24


class Stack(NamedTuple):
    """The experts' matrices, one below the other."""

    matrix: View
    height: int
    is_transposed: bool  # whether a row has one term of many sums, and not the terms of one


class Factor(NamedTuple):
    """Rows in the experts' order, or tokens and the token behind each of those rows."""

    matrix: View
    sources: Buffer | None = None


def transposed(placed: Placed) -> Placed:
    buffer, spec = placed
    shape, strides = ((x[0], x[2], x[1]) for x in (spec.shape, spec.strides))
    return buffer, spec._replace(shape=shape, strides=strides)


class GroupedSteps:
    """Collects the steps of one plan, whose products share their runs."""

    def __init__(self, problem: Grouping) -> None:
        self.problem, self.scratch = problem, Scratch()
        self.steps: list[Step] = []

    def plan(self, config: Grouped) -> Plan:
        return Plan(config, tuple(self.steps), self.scratch.nbytes)

    def launch(self, kernel: Any, programs: int, given: dict[str, Any], tile: Grouped | None = None) -> None:
        warps, stages = (tile.warps, tile.stages) if tile else (COPY_WARPS, None)
        self.steps.append(launch(kernel, programs, warps, given, stages=stages, overlaps=True))

    # Operands, brought into a form that the kernels can take.

    def packed(self, spec: TensorSpec, position: int, is_wide: bool = False) -> Buffer:
        """An earlier op's result. Only a transform or a hook would have changed its layout."""
        (buffer, _), wanted = operand(spec, position), contiguous(spec.shape, spec.dtype)
        axes = zip(spec.shape, spec.strides, wanted.strides, strict=True)
        if any(size > 1 and step != usual for size, step, usual in axes) or (is_wide and spec.offset):
            buffer = self.scratch.take(spec.dtype, math.prod(spec.shape))
            self.steps.append(copy_step(operand(spec, position), (buffer, wanted)))
        return replace(buffer, alignment=VECTOR_BYTES * is_wide)

    def matrix(self, placed: Placed) -> View:
        return Placing(self.problem.dtype, True, self.scratch, self.steps).matrix(placed)

    def stack(self, weight: Placed, may_be_transposed: bool = True) -> Stack:
        """Of a weight of shape (experts, outputs, inputs), as it lies in memory if that will do."""
        is_transposed = may_be_transposed and weight[1].strides[1] < weight[1].strides[2]
        weight = transposed(weight) if is_transposed else weight
        return Stack(self.matrix(weight), weight[1].shape[1], is_transposed)

    def tokens(self, placed: Placed, slots: Buffer, sources: Buffer, copies: bool) -> Factor:
        if not copies:
            return Factor(self.matrix(placed), sources)
        return self.dispatched(placed, slots, self.take_rows(placed[1].shape[-1]))

    def dispatched(self, placed: Placed, slots: Buffer, copy: View, scales: Buffer | None = None) -> Factor:
        problem, src = self.problem, in_vectors(placed[1])
        copying = Copying(problem.dtype, src, problem.slots // src.total, problem.gpu.multiprocessors)
        self.steps.append(dispatch_step(copying, copying.tile(), placed[0], slots, copy, scales))
        return Factor(copy)

    def take_rows(self, width: int) -> View:
        return take_matrix(self.scratch, self.problem.dtype, self.problem.slots, width)

    def bands(self, offsets: Buffer, height: int, are_pieces: bool = False) -> tuple[Buffer, int]:
        """Their list, and the most that it can have."""
        slots, experts = self.problem.slots, self.problem.experts
        most = slots // height + (0 if are_pieces else min(experts, slots))
        bands = self.scratch.take(torch.int32, 1 + FIELDS.value * most, vectors=False)
        given = {"offsets_ptr": offsets, "bands_ptr": bands, "height": height, "ARE_PIECES": are_pieces, "BLOCK": 256}
        self.launch(bands_kernel, experts, given)
        return bands, most

    # Descriptors, or else pointers.

    def _describes(self, matrix: View) -> bool:
        dtype = matrix.buffer.dtype
        return self.problem.has_descriptors and dtype.itemsize == 2 and matrix.strides[0] * 2 % VECTOR_BYTES == 0

    def _runs(self, factor: Factor, height: int, width: int) -> View | Buffer:
        """See `kernels/experts/tiles.py`."""
        matrix, stride = factor.matrix, factor.matrix.strides[0]
        if factor.sources or not self._describes(matrix):
            return matrix.buffer
        shape, strides = (
            (2**31 - 2**16, 2**31 - 2**16, SPAN.value, matrix.shape[1]),
            (2**34 - stride, stride, stride, 1),
        )
        return View(matrix.buffer, shape, strides, (1, 1, height, width))

    def _tiling(self, tile: Grouped, is_persistent: bool = False) -> Tiling:
        return Tiling(tile.rows, tile.columns, self.problem.step, is_persistent, self.problem.in_tf32)

    def _storing(self, tile: Grouped, factors: list[Any], result: View, tiles: int) -> tuple[Grouped, int, Any]:
        """The tile, the programs and the arguments of a kernel that stores its sums as they are.

        With descriptors throughout, one large program on each multiprocessor hides its stores behind the next tile.
        Others store through pointers, because a descriptor's buffer would leave no room for a second program.
        """
        problem = self.problem
        is_persistent = tile.warps == 8 and self._describes(result) and all(isinstance(x, View) for x in factors)
        if is_persistent and not problem.fits(tile, with_result=True):
            tile = replace(tile, stages=min(tile.stages, 3))
        stored = self._runs(Factor(result), tile.rows, tile.columns) if is_persistent else result.buffer
        programs = min(tiles, problem.gpu.multiprocessors) if is_persistent else tiles
        return tile, programs, {"result": stored, "dst": rows_in(result), "TILE": self._tiling(tile, is_persistent)}

    # Products.

    def product(self, input: Factor, weight: Stack, tile: Grouped, matrices: int = 1) -> dict[str, Any]:
        """The arguments that the kernels of `kernels/experts/products.py` share. An expert has so many `matrices`."""
        (table, height, is_transposed), step = weight, self.problem.step
        height, stack = height // matrices, table.buffer
        if self._describes(table):
            shape, stride = (table.shape[0] // height, height, table.shape[1]), table.strides[0]
            box = (1, step, tile.columns) if is_transposed else (matrices, tile.columns // matrices, step)
            stack = View(table.buffer, shape, (height * stride, stride, 1), box)  # type: ignore[assignment]
        return {
            "input": self._runs(input, tile.rows, step),
            "sources_ptr": input.sources,
            "src": rows_in(input.matrix),
            "weight": stack,
            "table": rows_in(table),
            "height": height,
            "TRANSPOSED": is_transposed,
            "STEPS": ceil_div(input.matrix.shape[1], step),
            "TILE": self._tiling(tile),
        }

    def linear(
        self, input: View, weight: Stack, bias: Placed | None, bands: tuple[Buffer, int], result: View, config: Grouped
    ) -> None:
        """The bands must have the config's rows."""
        tile = config.within(config.rows, result.shape[1])
        given = self.product(Factor(input), weight, tile)
        tiles = bands[1] * ceil_div(result.shape[1], tile.columns)
        tile, programs, storing = self._storing(tile, [given["input"], given["weight"]], result, tiles)
        given |= {"bias_ptr": bias and bias[0], "biases": bias and in_order(bias[1]), "bands_ptr": bands[0]}
        self.launch(
            grouped_linear_kernel, programs, given | storing | {"DTYPE": TRITON_DTYPES[self.problem.dtype]}, tile
        )

    def weight_gradient(self, left: Factor, right: Factor, offsets: Buffer, result: View, config: Grouped) -> None:
        """`result` has each expert's `left.T @ right`, one below the other."""
        problem, height, width = self.problem, left.matrix.shape[1], right.matrix.shape[1]
        tile, numel = config.within(height, width), height * width
        tiles = ceil_div(height, tile.rows) * ceil_div(width, tile.columns)
        shortest = self._shortest_piece(tiles, numel)
        given = {
            "left": self._runs(left, problem.step, tile.rows),
            "right": self._runs(right, problem.step, tile.columns),
            "lefts": rows_in(left.matrix),
            "rights": rows_in(right.matrix),
            "sources_ptr": left.sources or right.sources,
            "GATHERED": "left" if left.sources else "right" if right.sources else "",
            "offsets_ptr": offsets,
            "experts": problem.experts,
            "shortest": shortest,
        }

        def add_up(into: View, matrices: int, pieces: Buffer | None) -> None:
            own, programs, storing = self._storing(tile, [given["left"], given["right"]], into, matrices * tiles)
            self.launch(weight_gradient_kernel, programs, given | storing | {"pieces_ptr": pieces}, own)

        add_up(result, problem.experts, None)
        if problem.slots >= 2 * shortest:
            pieces, most = self.bands(offsets, shortest, are_pieces=True)
            sums = self.scratch.take(torch.float32, most * numel)
            add_up(View(sums, (most * height, width), (width, 1)), most, pieces)
            adding = {"sums_ptr": sums, "pieces_ptr": pieces, "result_ptr": result.buffer, "numel": numel, "BLOCK": 512}
            self.launch(add_pieces_kernel, ceil_div(numel, 512), given | adding)

    def _shortest_piece(self, tiles: int, numel: int) -> int:
        """Runs are cut only where one expert's `tiles` would leave half of the GPU idle, and usual runs stay whole."""
        problem, multiprocessors = self.problem, self.problem.gpu.multiprocessors
        most = min(_MOST_PARTIAL_SUMS // numel, ceil_div(8 * multiprocessors, tiles))
        if most < 2 or 2 * tiles > multiprocessors:
            return problem.slots
        usual = problem.mean_run if problem.experts * tiles >= 2 * multiprocessors else 0
        return max(_SHORTEST_PIECE, ceil_div(problem.slots, most), usual)
