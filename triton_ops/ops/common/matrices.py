"""The factors of a matmul as matrices that torch or TMA can take, and the matmul of an input with all of a table.

torch computes a slice of the scores at a time, or the GEMM of `device/matmul.py` computes tiles of them.
"""

import math
from dataclasses import replace
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor

from triton_ops.core.integers import ceil_div, round_up
from triton_ops.core.op import Op
from triton_ops.core.plan import Scratch, Step, TensorRef, TorchCall, View, launch
from triton_ops.core.tensors import VECTOR_BYTES, Rows, TensorSpec, in_order, in_vectors, make_rows, row_major
from triton_ops.device.matmul import BLOCK_K, reduce_scores_kernel
from triton_ops.ops.common.elementwise_steps import copy_step
from triton_ops.ops.common.softmax import partial_fields

_MOST_MATMULS = 2**15  # in one plan, which lists the steps of each


def check_matmul_count(function: str, count: int, rows: int, n: int) -> None:
    if count > _MOST_MATMULS:
        raise RuntimeError(
            f"{function}: input is too large: its {rows} rows against the {n} of weight need more "
            f"than {_MOST_MATMULS} matmuls. Pass fewer rows in a call"
        )


def suits_tma(tensor: TensorSpec) -> bool:
    """Whether a TMA descriptor can take it as one matrix."""
    rows, vector = in_order(tensor), VECTOR_BYTES // tensor.dtype.itemsize
    steps_well = rows.total == 1 or (rows.strides[0] % vector == 0 and rows.strides[0] >= rows.length)
    return len(rows.sizes) == 1 and rows.is_contiguous and not tensor.offset and steps_well


def _suits_torch(tensor: TensorSpec) -> bool:
    """Whether torch takes it as one matrix. Otherwise torch would copy it, and again for every slice."""
    rows = in_order(tensor)
    return len(rows.sizes) == 1 and (rows.is_contiguous or rows.strides[0] == 1)


def result_matrix(op: Op, name: str) -> View:
    """Views a contiguous result as the matrix of its rows."""
    buffer, spec = op.ref(name, wide=True)
    return View(buffer, (math.prod(spec.shape[:-1]), spec.shape[-1]), (spec.shape[-1], 1))


def narrowed(ref: TensorRef, start: int, length: int) -> TensorRef:
    """Returns up to `length` entries of the first axis."""
    buffer, tensor = ref
    skipped, shape = start * tensor.strides[0], (min(length, tensor.shape[0] - start), *tensor.shape[1:])
    offset = (tensor.offset + skipped) % (VECTOR_BYTES // tensor.dtype.itemsize)
    return buffer.after(skipped), tensor._replace(shape=shape, offset=offset)


def take_matrix(scratch: Scratch, dtype: torch.dtype, height: int, width: int) -> View:
    """Takes scratch memory for a matrix whose rows start on 16-byte boundaries."""
    padded = round_up(width, VECTOR_BYTES // dtype.itemsize)
    return View(scratch.take(dtype, height * padded), (height, width), (padded, 1))


def as_matrix(ref: TensorRef, dtype: torch.dtype, is_usable: bool, scratch: Scratch, steps: list[Step]) -> View:
    """A tensor's rows, in place or else as a copy in `dtype`, whose step is added to `steps`."""
    (buffer, tensor), rows = ref, in_order(ref[1])
    if is_usable:
        stride = rows.strides[0] if rows.total > 1 else round_up(rows.length, VECTOR_BYTES // dtype.itemsize)
        return View(buffer, (rows.total, rows.length), (stride, rows.step))
    copy = take_matrix(scratch, dtype, rows.total, rows.length)
    if rows.length:
        steps.append(copy_step(ref, with_leading(copy, tensor.shape[:-1])))
    return copy


def with_leading(matrix: View, leading: tuple[int, ...]) -> TensorRef:
    """A matrix in scratch memory, with its rows along these axes."""
    strides = row_major((*leading, matrix.strides[0]))
    return matrix.buffer, TensorSpec((*leading, matrix.shape[1]), strides, matrix.buffer.dtype)


def rows_in(matrix: View, wide: bool = True) -> Rows:
    (total, length), (stride, step) = matrix.shape, matrix.strides
    return make_rows(length, step, [total], [stride], VECTOR_BYTES // matrix.buffer.dtype.itemsize if wide else 1)


def padded_rows(matrix: View) -> Rows:
    """Returns the rows of a matrix from `take_matrix` with their padding, so that any width gets 16-byte accesses."""
    length = round_up(matrix.shape[1], VECTOR_BYTES // matrix.buffer.dtype.itemsize)
    return rows_in(replace(matrix, shape=(matrix.shape[0], length)))


def in_pieces(matrix: View, rows: int, columns: int) -> View:
    """Returns a TMA descriptor through which `store_tile` writes tiles of this size, 256 bytes of a row at a time."""
    return replace(matrix, tile=(rows, min(columns, 256 // matrix.buffer.dtype.itemsize)))


class Packer(NamedTuple):
    """Brings the factors into a form that the matmul can take, and adds the copies that this needs to `steps`."""

    dtype: torch.dtype
    for_tma: bool
    scratch: Scratch
    steps: list[Step]

    def matrix(self, ref: TensorRef) -> View:
        is_usable = ref[1].dtype == self.dtype and (suits_tma if self.for_tma else _suits_torch)(ref[1])
        return as_matrix(ref, self.dtype, is_usable, self.scratch, self.steps)

    def bias(self, ref: TensorRef | None) -> View | None:
        """A kernel rounds the bias as it reads it, so only torch may need a copy."""
        if ref is None:
            return None
        row = as_matrix(ref, self.dtype, self.for_tma or ref[1].dtype == self.dtype, self.scratch, self.steps)
        return View(row.buffer, row.shape[1:], row.strides[1:])

    def factors(self, op: Op) -> "Factors":
        """Takes the op's operands `input`, `weight` and `bias`."""
        input, weight, bias = (op.ref(name, wide=True) for name in Factors._fields)
        return Factors(self.matrix(input), self.matrix(weight), self.bias(bias))


class Factors(NamedTuple):
    input: View
    weight: View
    bias: View | None

    @property
    def rows(self) -> int:
        return self.input.shape[0]

    @property
    def n(self) -> int:
        return self.weight.shape[0]

    def row_chunk(self, start: int, rows: int) -> "Factors":
        return self._replace(input=self.input.narrow(start, rows))

    def slice(self, start: int, width: int) -> "Factors":
        return self._replace(weight=self.weight.narrow(start, width), bias=self.bias and self.bias.narrow(start, width))

    def into(self, scores: View) -> tuple[TorchCall, View]:
        """The matmul by torch, and the columns of `scores` that it fills."""
        filled = replace(scores, shape=(self.rows, self.n))
        return TorchCall(_multiply, (*self, filled)), filled

    @property
    def arguments(self) -> dict[str, Any]:
        """The arguments of the kernels that compute scores."""
        input, weight = (in_vectors(TensorSpec(x.shape, x.strides, x.buffer.dtype)) for x in self[:2] if x)
        return {
            "input_ptr": self.input.buffer,
            "src": input,
            "table_ptr": self.weight.buffer,
            "table": weight,
            "bias_ptr": self.bias and self.bias.buffer,
            "biases": make_rows(self.n, self.bias.strides[0] if self.bias else 1, [1], [0]),
            "K_STEPS": ceil_div(self.input.shape[1], BLOCK_K.value),
        }

    def tiled(self, rows: int, columns: int, column_tiles: int, most_programs: int) -> tuple[int, dict[str, Any]]:
        """The programs and the arguments for a kernel that takes tiles of `rows` by `columns` scores."""
        return min(ceil_div(self.rows, rows) * column_tiles, most_programs), self.arguments | {
            "input_desc": replace(self.input, tile=(rows, BLOCK_K.value)),
            "weight_desc": replace(self.weight, tile=(columns, BLOCK_K.value)),
            "rows": self.rows,
            "column_tiles": column_tiles,
            "IS_RAGGED": column_tiles * columns > self.n,
            "ROWS": rows,
            "COLUMNS": columns,
        }

    def reducing(self, config: Any, column_tiles: int, most_programs: int, given: dict[str, Any]) -> list[Step]:
        """The launches of `reduce_scores_kernel`, for a config with its `rows`, `columns`, `warps` and `stages`.

        Masking the end of the table costs two instructions for each score, so a large matmul does it in a launch of
        its own. A branch in the kernel would make the assembler wait after every instruction of the matmul.
        """
        whole = (self.n - 1) // config.columns
        is_split = (
            column_tiles * config.columns > self.n and ceil_div(self.rows, config.rows) * whole > 32 * most_programs
        )
        steps: list[Step] = []
        for first, last in pairwise((0, whole, column_tiles) if is_split else (0, column_tiles)):
            part = self.slice(first * config.columns, (last - first) * config.columns)
            programs, common = part.tiled(config.rows, config.columns, last - first, most_programs)
            common = (
                dict.fromkeys(("count_ptr", "anchors_ptr", "stored_desc")) | given | common | {"parts": column_tiles}
            )
            if stored := common["stored_desc"]:
                common["stored_desc"] = in_pieces(
                    stored.columns(first * config.columns, part.n), config.rows, config.columns
                )
            if maxima := given["maxima_ptr"]:
                common["maxima_ptr"] = maxima.after(first * config.columns // given["CHUNK"])
            if partials := given["partials_ptr"]:
                common["partials_ptr"] = partials.after(first * partial_fields(given["MOMENTS"]))
            steps.append(launch(reduce_scores_kernel, programs, config.warps, common, stages=config.stages))
        return steps


def _multiply(input: Tensor, weight: Tensor, bias: Tensor | None, scores: Tensor) -> None:
    if bias is not None and scores.dtype == input.dtype:
        torch.addmm(bias, input, weight.T, out=scores)
    else:
        multiply_into(input, weight.T, scores if bias is None else scores.copy_(bias), adds=bias is not None)


def multiply_into(a: Tensor, b: Tensor, result: Tensor, adds: bool) -> None:
    """torch gives a float32 matmul of 16-bit factors only on a GPU, and not where it may add up in float16."""
    if result.dtype == a.dtype:
        torch.addmm(result, a, b, out=result) if adds else torch.mm(a, b, out=result)
        return
    sums_in_half = a.is_cuda and a.dtype == torch.float16 and torch.backends.cuda.matmul.allow_fp16_accumulation
    if result.dtype == torch.float32 and result.is_cuda and not sums_in_half:
        torch.addmm(result, a, b, out_dtype=torch.float32, beta=int(adds), out=result)
    else:
        dtype = a.dtype if sums_in_half else torch.float32
        matmul = torch.mm(a.to(dtype), b.to(dtype), out=a.new_empty(result.shape, dtype=dtype))
        (result.add_ if adds else result.copy_)(matmul)
