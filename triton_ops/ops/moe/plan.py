"""The launches of the dispatch, the grouped GEMMs and the combination."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from triton_ops.core.compilation import TRITON_DTYPES
from triton_ops.core.gpu import Gpu
from triton_ops.core.integers import ceil_div
from triton_ops.core.op import Op
from triton_ops.core.plan import COPY_WARPS, Buffer, Plan, Scratch, Step, TensorRef, View, launch
from triton_ops.core.tensors import VECTOR_BYTES, Rows, TensorSpec, contiguous, in_order, in_vectors
from triton_ops.ops.common.elementwise_steps import copy_step
from triton_ops.ops.common.matrices import Packer, rows_in, take_matrix
from triton_ops.ops.common.runs import run_steps
from triton_ops.ops.moe.configs import Copy, Copying, Grouped, Grouping
from triton_ops.ops.moe.kernels.dispatch import clear_padding_kernel, dispatch_kernel, slots_kernel
from triton_ops.ops.moe.kernels.grouped_matmul import grouped_linear_kernel
from triton_ops.ops.moe.kernels.row_tiles import FIELDS, row_tiles_kernel
from triton_ops.ops.moe.kernels.tile_access import TMA_EXTENT, Tiling
from triton_ops.ops.moe.kernels.weight_gradient import add_pieces_kernel, weight_gradient_kernel
from triton_ops.ops.sparse.configs import Gather, Gathering, gathering
from triton_ops.ops.sparse.kernels.gather import sparse_matmul_kernel
from triton_ops.ops.sparse.plan import gather_matmul_steps

SLOTS_A_PROGRAM = 256


def ordering_steps(experts: TensorRef, count: int, scratch: Scratch, **given: Any) -> list[Step]:
    """Sorts the slots by expert, into the buffers `given` for `slots_kernel`. Those for the weights may be left out."""
    ids, chosen = experts[0], in_order(experts[1])
    with scratch.borrowed():
        steps, runs = run_steps(ids, chosen, count, scratch)
    common = dict.fromkeys(("weights_ptr", "weights", "sources_ptr", "scales_ptr")) | runs._asdict() | given
    common |= {"experts_ptr": ids, "chosen": chosen}
    programs = ceil_div(max(runs.slots, count), SLOTS_A_PROGRAM)
    return [*steps, launch(slots_kernel, programs, COPY_WARPS, common, pdl=True, BLOCK=SLOTS_A_PROGRAM)]


def dispatch_step(
    problem: Copying, config: Copy, input: Buffer, slots: Buffer, result: View, scales: Buffer | None = None
) -> Step:
    src = problem.tokens
    programs = ceil_div(src.total, config.rows) * ceil_div(src.length, config.width)
    given = {"input_ptr": input, "slots_ptr": slots, "result_ptr": result.buffer, "src": src, "dst": rows_in(result)}
    tile = {"ROWS": config.rows, "WIDTH": config.width}
    return launch(dispatch_kernel, programs, config.warps, given | tile, pdl=True, scales_ptr=scales, k=problem.k)


def clearing_step(offsets: Buffer, experts: int, result: View, multiprocessors: int) -> Step:
    """Zeros for the rows past the last offset."""
    given = {"offsets_ptr": offsets, "result_ptr": result.buffer, "dst": rows_in(result), "experts": experts}
    programs = min(ceil_div(result.shape[0], 8), 8 * multiprocessors)
    return launch(clear_padding_kernel, programs, COPY_WARPS, given, pdl=True, ROWS=8, WIDTH=256)


def combining(outputs: TensorSpec, slots: TensorSpec, gpu: Gpu) -> Gathering:
    return gathering("moe_combine", outputs, outputs.dtype, math.prod(slots.shape[:-1]), slots.shape[-1], gpu)


def combining_steps(
    problem: Gathering, config: Gather, operands: Sequence[Any], result: Buffer, scratch: Scratch
) -> list[Step]:
    """`operands` are the `TensorRef`s of `MoeCombine`."""
    (slots_ptr, slots), outputs, weights = operands
    given = {"indices_ptr": slots_ptr, "chosen": in_order(slots), "DTYPE": TRITON_DTYPES[torch.float32]}
    given |= {"values_ptr": weights and weights[0], "weights": weights and in_order(weights[1])}
    return gather_matmul_steps(sparse_matmul_kernel, problem, config, outputs, result, scratch, **given)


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


def transposed(ref: TensorRef) -> TensorRef:
    buffer, spec = ref
    shape, strides = ((x[0], x[2], x[1]) for x in (spec.shape, spec.strides))
    return buffer, spec._replace(shape=shape, strides=strides)


class GroupedSteps:
    """Collects the steps of one plan, whose matmuls share their runs."""

    def __init__(self, op: Op, problem: Grouping) -> None:
        self.op, self.problem, self.scratch = op, problem, Scratch()
        self.steps: list[Step] = []

    def operand(self, name: str) -> TensorRef:
        return self.op.ref(name, wide=True)

    def plan(self, config: Grouped) -> Plan:
        return Plan(config, tuple(self.steps), self.scratch.nbytes)

    def launch(self, kernel: Any, programs: int, given: dict[str, Any], tile: Grouped | None = None) -> None:
        warps, stages = (tile.warps, tile.stages) if tile else (COPY_WARPS, None)
        self.steps.append(launch(kernel, programs, warps, given, stages=stages, pdl=True))

    # Operands, brought into a form that the kernels can take.

    def packed(self, name: str, is_wide: bool = False) -> Buffer:
        """Makes an earlier op's result contiguous. Only a transform or a hook would have changed its layout."""
        buffer, spec = self.operand(name)
        wanted = contiguous(spec.shape, spec.dtype)
        axes = zip(spec.shape, spec.strides, wanted.strides, strict=True)
        if any(size > 1 and step != usual for size, step, usual in axes) or (is_wide and spec.offset):
            buffer = self.scratch.take(spec.dtype, math.prod(spec.shape))
            self.steps.append(copy_step(self.operand(name), (buffer, wanted)))
        return replace(buffer, alignment=VECTOR_BYTES * is_wide)

    def matrix(self, ref: TensorRef) -> View:
        return Packer(self.problem.dtype, True, self.scratch, self.steps).matrix(ref)

    def stack(self, weight: TensorRef, may_be_transposed: bool = True) -> Stack:
        """Views a weight of shape (experts, outputs, inputs) as a stack, as it lies in memory if that will do."""
        is_transposed = may_be_transposed and weight[1].strides[1] < weight[1].strides[2]
        weight = transposed(weight) if is_transposed else weight
        return Stack(self.matrix(weight), weight[1].shape[1], is_transposed)

    def tokens(self, ref: TensorRef, slots: Buffer, sources: Buffer, copies: bool) -> Factor:
        if not copies:
            return Factor(self.matrix(ref), sources)
        return self.dispatched(ref, slots, self.take_rows(ref[1].shape[-1]))

    def dispatched(self, ref: TensorRef, slots: Buffer, copy: View, scales: Buffer | None = None) -> Factor:
        problem, src = self.problem, in_vectors(ref[1])
        copying = Copying(problem.dtype, src, problem.slots // src.total, problem.gpu.multiprocessors)
        self.steps.append(dispatch_step(copying, copying.tile(), ref[0], slots, copy, scales))
        return Factor(copy)

    def take_rows(self, width: int) -> View:
        return take_matrix(self.scratch, self.problem.dtype, self.problem.slots, width)

    def row_tiles(self, offsets: Buffer, height: int, are_pieces: bool = False) -> tuple[Buffer, int]:
        """Adds the launch that lists the row tiles. Returns their list, and the most that it can have."""
        slots, experts = self.problem.slots, self.problem.experts
        most = slots // height + (0 if are_pieces else min(experts, slots))
        row_tiles = self.scratch.take(torch.int32, 1 + FIELDS.value * most, vectors=False)
        given = {
            "offsets_ptr": offsets,
            "row_tiles_ptr": row_tiles,
            "height": height,
            "ARE_PIECES": are_pieces,
            "BLOCK": 256,
        }
        self.launch(row_tiles_kernel, experts, given)
        return row_tiles, most

    # TMA descriptors, or else pointers.

    def _suits_tma(self, matrix: View) -> bool:
        dtype = matrix.buffer.dtype
        return self.problem.has_tma and dtype.itemsize == 2 and matrix.strides[0] * 2 % VECTOR_BYTES == 0

    def _runs(self, factor: Factor, height: int, width: int) -> View | Buffer:
        """See `kernels/tile_access.py`."""
        matrix, stride = factor.matrix, factor.matrix.strides[0]
        if factor.sources or not self._suits_tma(matrix):
            return matrix.buffer
        shape = (2**31 - 2**16, 2**31 - 2**16, TMA_EXTENT.value, matrix.shape[1])
        strides = (2**34 - stride, stride, stride, 1)
        return View(matrix.buffer, shape, strides, (1, 1, height, width))

    def _tiling(self, tile: Grouped, is_persistent: bool = False) -> Tiling:
        return Tiling(tile.rows, tile.columns, self.problem.block_k, is_persistent, self.problem.in_tf32)

    def _storing(self, tile: Grouped, factors: list[Any], result: View, tiles: int) -> tuple[Grouped, int, Any]:
        """The tile, the programs and the arguments of a kernel that stores its sums as they are.

        With TMA descriptors throughout, one large program on each multiprocessor hides its stores behind the next tile.
        Others store through pointers, because a TMA descriptor's buffer would leave no space for a second program.
        """
        problem = self.problem
        is_persistent = tile.warps == 8 and self._suits_tma(result) and all(isinstance(x, View) for x in factors)
        if is_persistent and not problem.fits(tile, with_result=True):
            tile = replace(tile, stages=min(tile.stages, 3))
        stored = self._runs(Factor(result), tile.rows, tile.columns) if is_persistent else result.buffer
        programs = min(tiles, problem.gpu.multiprocessors) if is_persistent else tiles
        return tile, programs, {"result": stored, "dst": rows_in(result), "TILE": self._tiling(tile, is_persistent)}

    # Matmuls.

    def matmul(self, input: Factor, weight: Stack, tile: Grouped, matrices: int = 1) -> dict[str, Any]:
        """The arguments that the kernels of `kernels/grouped_matmul.py` share. An expert has so many `matrices`."""
        (table, height, is_transposed), step = weight, self.problem.block_k
        height, stack = height // matrices, table.buffer
        if self._suits_tma(table):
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
            "K_STEPS": ceil_div(input.matrix.shape[1], step),
            "TILE": self._tiling(tile),
        }

    def linear(
        self,
        input: View,
        weight: Stack,
        bias: TensorRef | None,
        row_tiles: tuple[Buffer, int],
        result: View,
        config: Grouped,
        scales: Buffer | None = None,
    ) -> None:
        """The row tiles must have the config's rows. Any `scales` are those of the bias."""
        tile = config.within(config.rows, result.shape[1])
        given = self.matmul(Factor(input), weight, tile)
        tiles = row_tiles[1] * ceil_div(result.shape[1], tile.columns)
        tile, programs, storing = self._storing(tile, [given["input"], given["weight"]], result, tiles)
        given |= {"bias_ptr": bias and bias[0], "biases": bias and in_order(bias[1]), "row_tiles_ptr": row_tiles[0]}
        given["scales_ptr"] = scales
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
            "left": self._runs(left, problem.block_k, tile.rows),
            "right": self._runs(right, problem.block_k, tile.columns),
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
            pieces, most = self.row_tiles(offsets, shortest, are_pieces=True)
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


def gate_half(dtype: torch.dtype, slots: int, inner: int) -> Rows:
    """The rows of the gate's half of the hidden rows."""
    return rows_in(View(Buffer(dtype), (slots, inner), (2 * inner, 1)))
