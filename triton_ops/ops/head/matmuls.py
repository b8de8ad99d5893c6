"""The steps from the logits' gradient to those of the input, the weight and the bias. See `kernels/matmuls.py`.

torch's matmuls take no row count from the GPU, so they also multiply the zeros that stand for the ignored rows.
"""

from dataclasses import replace
from typing import Any, NamedTuple

import torch

from triton_ops.core.integers import ceil_div, ceil_pow2, clamp
from triton_ops.core.plan import COPY_WARPS, Buffer, Scratch, Step, TorchCall, View, launch
from triton_ops.core.tensors import VECTOR_BYTES, Rows, make_rows
from triton_ops.device.matmul import BLOCK_K
from triton_ops.ops.common.matrices import in_pieces, multiply_into, padded_rows, rows_in, take_matrix
from triton_ops.ops.head.counted import CountedRows, streaming_grid
from triton_ops.ops.head.kernels.logit_grads import softmax_rows_kernel
from triton_ops.ops.head.kernels.matmuls import (
    MOST_SPLITS,
    ROW_TILE,
    column_sums_kernel,
    gradient_matmul_kernel,
    round_sums_kernel,
)
from triton_ops.ops.sparse.configs import MOST_SCRATCH, Scoring

_LEAST_IN_SPLIT = 1024  # terms of a sum
_OPTIONAL = ("splits_ptr", "sources_ptr", "count_ptr", "scale_ptr", "row_scales_ptr", "row_scales", "labels_ptr")


def softmax_rows_step(logits: View, logit_grads: View, common: dict[str, Any]) -> Step:
    """Makes the gradient of stored logits. Both matrices are from `take_matrix`, and may be the same."""
    programs, tile = streaming_grid(dst := padded_rows(logit_grads), most_width=4096)
    given = {"logits_ptr": logits.buffer, "src": padded_rows(logits), "result_ptr": logit_grads.buffer, "dst": dst}
    return launch(softmax_rows_kernel, programs, COPY_WARPS, common | given | tile)


def rounding_steps(sums: View, result: View, adds: bool = False, **given: Any) -> list[Step]:
    """Launches `round_sums_kernel`. What is not `given` is left out."""
    programs, tile = streaming_grid(dst := rows_in(result))
    common = dict.fromkeys((*_OPTIONAL, "label_grads_ptr", "table_ptr", "table")) | tile | given
    common |= {"sums_ptr": sums.buffer, "sums": rows_in(sums), "result_ptr": result.buffer, "dst": dst, "ADDS": adds}
    return [launch(round_sums_kernel, programs, COPY_WARPS, common)] if programs else []


class PartialSums(NamedTuple):
    """The float32 sums of a matmul, of one split or of as many as its kernel chooses."""

    matrix: View
    splits_ptr: Buffer | None
    most_splits: int


class GradientMatmuls(NamedTuple):
    """Plans the matmuls for the rows that count, by our GEMM if `by_tiles` and otherwise by torch."""

    problem: Scoring
    counted: CountedRows
    by_tiles: bool
    scratch: Scratch

    @property
    def _columns(self) -> int:
        """A float32 tile leaves tensor memory through shared memory, where only a narrow one fits."""
        return clamp(ceil_pow2(self.problem.width), 64, 128 if self.problem.has_tensor_memory else 256)

    def _tiles(self, height: int) -> int:
        return ceil_div(height, ROW_TILE.value) * ceil_div(self.problem.width, self._columns)

    def take_sums(self, height: int, terms: int) -> PartialSums:
        """Takes memory for a result of this `height`, and for splits that give each multiprocessor two tiles."""
        if not self.by_tiles:
            return PartialSums(take_matrix(self.scratch, torch.float32, height, self.problem.width), None, 1)
        row_tiles, most = ceil_div(height, ROW_TILE.value), clamp(terms // _LEAST_IN_SPLIT, 1, MOST_SPLITS.value)
        capacity = clamp(2 * self.problem.multiprocessors // self._tiles(1), row_tiles, most * row_tiles)
        matrix = take_matrix(self.scratch, torch.float32, capacity * ROW_TILE.value, self.problem.width)
        return PartialSums(matrix, self.scratch.take(torch.int32, 1, vectors=False), most)

    def _matmul(
        self, logit_grads: View, factor: View, sums: PartialSums, of_weight: bool, adds: bool, **scales: Any
    ) -> Step:
        (rows, classes), result = logit_grads.shape, sums.matrix
        if not self.by_tiles:
            left = replace(logit_grads, shape=(classes, rows), strides=logit_grads.strides[::-1])
            arguments = (left if of_weight else logit_grads, factor, result.narrow(0, classes if of_weight else rows))
            return TorchCall(multiply_into, (*arguments, adds))
        is_aligned = result.buffer.alignment and result.strides[0] * result.buffer.dtype.itemsize % VECTOR_BYTES == 0
        tile = (ROW_TILE.value, BLOCK_K.value)
        given: dict[str, Any] = {
            "logit_grads_desc": replace(logit_grads, tile=tile[::-1] if of_weight else tile),
            "factor_desc": replace(factor, tile=(BLOCK_K.value, self._columns)),
            "result": in_pieces(result, ROW_TILE.value, self._columns) if is_aligned and not adds else result.buffer,
            "dst": rows_in(result),
            "classes": classes,
            "OF_WEIGHT": of_weight,
            "ADDS": adds,
        }
        given |= {"scale_ptr": None, "upstream_ptr": None} | scales | sums._asdict() | self.counted._asdict()
        programs = min(self._tiles(result.shape[0]), self.problem.multiprocessors)
        return launch(gradient_matmul_kernel, programs, 8, given, stages=self.problem.most_stages)

    def of_input(self, logit_grads: View, weight: View, sums: PartialSums, adds: bool) -> list[Step]:
        """Stores `logit_grads @ weight` in the sums, or adds it to them."""
        return [self._matmul(logit_grads, weight, sums, False, adds)] if self.problem.width else []

    def to_rows(self, sums: PartialSums, positions: int, result: Buffer, **given: Any) -> list[Step]:
        """Brings the sums of so many positions back to their rows of the input's contiguous gradient."""
        rows = View(result, (positions, self.problem.width), (self.problem.width, 1))
        return rounding_steps(sums.matrix, rows, splits_ptr=sums.splits_ptr, **self.counted._asdict(), **given)

    def of_weight(
        self, logit_grads: View, input: View, result: View, adds: bool = False, scales: tuple[Any, Any] = (None, None)
    ) -> list[Step]:
        """Stores `logit_grads.T @ input`, times the two `scales`, or adds it to a float32 result."""
        (rows, classes), (scale, upstream), steps = logit_grads.shape, scales, list[Step]()
        if not self.problem.width:
            return steps
        has_few_tiles = 4 * self._tiles(classes) < 3 * self.problem.multiprocessors and rows >= 2 * _LEAST_IN_SPLIT
        if not (has_few_tiles if self.by_tiles else scale):
            whole = PartialSums(result, None, 1)
            return [self._matmul(logit_grads, input, whole, True, adds, scale_ptr=scale, upstream_ptr=upstream)]
        height = min(classes, ceil_pow2(ceil_div(MOST_SCRATCH, 4 * self.problem.width)))
        given = {"scale_ptr": scale, "row_scales_ptr": upstream, "row_scales": upstream and same_for_each(classes)}
        with self.scratch.borrowed():
            sums = self.take_sums(height, rows)
            for first in range(0, classes, height):
                steps.append(self._matmul(logit_grads.columns(first, height), input, sums, True, False))
                steps += rounding_steps(
                    sums.matrix, result.narrow(first, height), adds, splits_ptr=sums.splits_ptr, **given
                )
        return steps

    def of_bias(self, logit_grads: View, result: Buffer, adds: bool = False) -> list[Step]:
        classes = logit_grads.shape[1]
        width = 64 if classes >= 128 * self.problem.multiprocessors else 16
        given = {"logit_grads_ptr": logit_grads.buffer, "src": padded_rows(logit_grads), "classes": classes}
        given |= {"result_ptr": replace(result, alignment=0), "ADDS": adds, "ROWS": 8192 // width, "WIDTH": width}
        return [launch(column_sums_kernel, ceil_div(classes, width), COPY_WARPS, given | self.counted._asdict())]


def same_for_each(rows: int) -> Rows:
    """Describes one scalar as a value for each of so many rows."""
    return make_rows(1, 1, [rows], [0])
