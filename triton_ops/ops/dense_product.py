"""The product of an input with all of a table, for ops that use each score and keep none.

torch computes a slice of the scores at a time, or `kernels/tile_product.py` computes tiles of them.
"""

from dataclasses import replace
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor

from triton_ops.core.integers import ceil_div, round_up
from triton_ops.core.plan import Buffer, Scratch, Step, TorchCall, View, launch
from triton_ops.core.rows import VECTOR_BYTES, Rows, make_rows
from triton_ops.core.strides import row_major
from triton_ops.core.tensors import TensorSpec
from triton_ops.kernels.tile_product import STEP, reduce_scores_kernel
from triton_ops.ops.elementwise.embedded import Placed, copy_step
from triton_ops.ops.log_softmax.softmax import partial_fields
from triton_ops.ops.products import in_order, in_vectors

_MOST_PRODUCTS = 2**15  # in one plan, which lists the steps of each


def check_products(function: str, count: int, rows: int, n: int) -> None:
    if count > _MOST_PRODUCTS:
        raise RuntimeError(
            f"{function}: input is too large: its {rows} rows against the {n} of weight need more "
            f"than {_MOST_PRODUCTS} products. Pass fewer rows in a call"
        )


def suits_tiles(tensor: TensorSpec) -> bool:
    """Whether a descriptor can take it as one matrix."""
    rows, vector = in_order(tensor), VECTOR_BYTES // tensor.dtype.itemsize
    steps_well = rows.total == 1 or (rows.strides[0] % vector == 0 and rows.strides[0] >= rows.length)
    return len(rows.sizes) == 1 and rows.is_contiguous and not tensor.offset and steps_well


def _suits_torch(tensor: TensorSpec) -> bool:
    """Or torch would copy it, and again for every slice."""
    rows = in_order(tensor)
    return len(rows.sizes) == 1 and (rows.is_contiguous or rows.strides[0] == 1)


def operand(tensor: TensorSpec, position: int) -> Placed:
    return Buffer(tensor.dtype, position, 0 if tensor.offset else VECTOR_BYTES), tensor


def result_matrix(tensor: TensorSpec, position: int) -> View:
    """The rows of a contiguous result."""
    rows = in_order(tensor)
    return View(Buffer(tensor.dtype, position, VECTOR_BYTES), (rows.total, rows.length), (rows.length, 1))


def narrowed(placed: Placed, start: int, length: int) -> Placed:
    """Up to `length` entries of the first axis."""
    buffer, tensor = placed
    skipped, shape = start * tensor.strides[0], (min(length, tensor.shape[0] - start), *tensor.shape[1:])
    offset = (tensor.offset + skipped) % (VECTOR_BYTES // tensor.dtype.itemsize)
    return buffer.after(skipped), tensor._replace(shape=shape, offset=offset)


def take_matrix(scratch: Scratch, dtype: torch.dtype, height: int, width: int) -> View:
    """Its rows start on 16-byte boundaries."""
    padded = round_up(width, VECTOR_BYTES // dtype.itemsize)
    return View(scratch.take(dtype, height * padded), (height, width), (padded, 1))


def as_matrix(placed: Placed, dtype: torch.dtype, is_usable: bool, scratch: Scratch, steps: list[Step]) -> View:
    """A tensor's rows, in place or else as a copy in `dtype`, whose step is added to `steps`."""
    (buffer, tensor), rows = placed, in_order(placed[1])
    if is_usable:
        stride = rows.strides[0] if rows.total > 1 else round_up(rows.length, VECTOR_BYTES // dtype.itemsize)
        return View(buffer, (rows.total, rows.length), (stride, rows.step))
    copy = take_matrix(scratch, dtype, rows.total, rows.length)
    if rows.length:
        steps.append(copy_step(placed, with_leading(copy, tensor.shape[:-1])))
    return copy


def with_leading(matrix: View, leading: tuple[int, ...]) -> Placed:
    """A matrix in scratch memory, with its rows along these axes."""
    strides = row_major((*leading, matrix.strides[0]))
    return matrix.buffer, TensorSpec((*leading, matrix.shape[1]), strides, matrix.buffer.dtype)


def rows_in(matrix: View, wide: bool = True) -> Rows:
    (total, length), (stride, step) = matrix.shape, matrix.strides
    return make_rows(length, step, [total], [stride], VECTOR_BYTES // matrix.buffer.dtype.itemsize if wide else 1)


class Placing(NamedTuple):
    """Brings the factors into a form that the product can take, and adds the copies that this needs to `steps`."""

    dtype: torch.dtype
    in_tiles: bool
    scratch: Scratch
    steps: list[Step]

    def matrix(self, placed: Placed) -> View:
        is_usable = placed[1].dtype == self.dtype and (suits_tiles if self.in_tiles else _suits_torch)(placed[1])
        return as_matrix(placed, self.dtype, is_usable, self.scratch, self.steps)

    def bias(self, placed: Placed | None) -> View | None:
        """A kernel rounds it as it reads it."""
        if placed is None:
            return None
        row = as_matrix(placed, self.dtype, self.in_tiles or placed[1].dtype == self.dtype, self.scratch, self.steps)
        return View(row.buffer, row.shape[1:], row.strides[1:])

    def factors(self, input: TensorSpec, weight: TensorSpec, bias: TensorSpec | None) -> "Factors":
        """Of an op whose operands start with these three."""
        matrices = self.matrix(operand(input, 0)), self.matrix(operand(weight, 1))
        return Factors(*matrices, self.bias(bias and operand(bias, 2)))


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

    def band(self, start: int, rows: int) -> "Factors":
        return self._replace(input=self.input.narrow(start, rows))

    def slice(self, start: int, width: int) -> "Factors":
        return self._replace(weight=self.weight.narrow(start, width), bias=self.bias and self.bias.narrow(start, width))

    def into(self, scores: View) -> tuple[TorchCall, View]:
        """The product by torch, and the columns of `scores` that it fills."""
        filled = replace(scores, shape=(self.rows, self.n))
        return TorchCall(_multiply, (*self, filled)), filled

    @property
    def arguments(self) -> dict[str, Any]:
        """For the kernels that compute scores."""
        input, weight = (in_vectors(TensorSpec(x.shape, x.strides, x.buffer.dtype)) for x in self[:2] if x)
        return {
            "input_ptr": self.input.buffer,
            "src": input,
            "table_ptr": self.weight.buffer,
            "table": weight,
            "bias_ptr": self.bias and self.bias.buffer,
            "biases": make_rows(self.n, self.bias.strides[0] if self.bias else 1, [1], [0]),
            "STEPS": ceil_div(self.input.shape[1], STEP.value),
        }

    def tiled(self, rows: int, columns: int, stripes: int, most_programs: int) -> tuple[int, dict[str, Any]]:
        """The programs and the arguments for a kernel that takes tiles of `rows` by `columns` scores."""
        return min(ceil_div(self.rows, rows) * stripes, most_programs), self.arguments | {
            "input_tiles": replace(self.input, tile=(rows, STEP.value)),
            "weight_tiles": replace(self.weight, tile=(columns, STEP.value)),
            "rows": self.rows,
            "stripes": stripes,
            "IS_RAGGED": stripes * columns > self.n,
            "ROWS": rows,
            "COLUMNS": columns,
        }

    def reducing(self, config: Any, stripes: int, most_programs: int, given: dict[str, Any]) -> list[Step]:
        """The launches of `reduce_scores_kernel`, for a config with its `rows`, `columns`, `warps` and `stages`.

        Masking the end of the table costs two instructions for each score, so a large product does it in a launch of
        its own. A branch in the kernel would make the assembler wait after every instruction of the product.
        """
        whole = (self.n - 1) // config.columns
        is_split = stripes * config.columns > self.n and ceil_div(self.rows, config.rows) * whole > 32 * most_programs
        steps: list[Step] = []
        for first, last in pairwise((0, whole, stripes) if is_split else (0, stripes)):
            part = self.slice(first * config.columns, (last - first) * config.columns)
            programs, common = part.tiled(config.rows, config.columns, last - first, most_programs)
            common = given | common | {"parts": stripes}
            if maxima := given["maxima_ptr"]:
                common["maxima_ptr"] = maxima.after(first * config.columns // given["CHUNK"])
            if partials := given["partials_ptr"]:
                common["partials_ptr"] = partials.after(first * partial_fields(given["MOMENTS"]))
            steps.append(launch(reduce_scores_kernel, programs, config.warps, common, stages=config.stages))
        return steps


def _multiply(input: Tensor, weight: Tensor, bias: Tensor | None, scores: Tensor) -> None:
    if bias is None:
        torch.mm(input, weight.T, out=scores)
    else:
        torch.addmm(bias, input, weight.T, out=scores)
