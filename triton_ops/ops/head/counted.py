"""The steps that leave ignored rows out. See `kernels/counted.py`."""

from typing import Any, NamedTuple

import torch

from triton_ops.core.integers import ceil_div, ceil_pow2, clamp
from triton_ops.core.plan import COPY_WARPS, Buffer, Number, Scratch, Step, View, launch
from triton_ops.core.tensors import Rows, packed_rows, positions_grid
from triton_ops.ops.common.matrices import rows_in
from triton_ops.ops.head.kernels.counted import mark_counted_kernel, order_rows_kernel, pack_rows_kernel

_TILE = 4096  # elements, which leaves each thread its own 16 bytes


def streaming_grid(rows: Rows, most_width: int = 1024) -> tuple[int, dict[str, int]]:
    """Returns the programs and the tile of a kernel that streams a matrix."""
    width = clamp(ceil_pow2(rows.length), 8, most_width)
    programs = ceil_div(rows.total, _TILE // width) * ceil_div(rows.length, width)
    return programs, {"ROWS": _TILE // width, "WIDTH": width}


class CountedRows(NamedTuple):
    """The order of some rows, under the names of the kernels' parameters."""

    positions_ptr: Buffer
    sources_ptr: Buffer
    count_ptr: Buffer  # has a count for each chunk

    @classmethod
    def find(
        cls,
        indices: Buffer | None,
        chosen: Rows,
        ignore_index: Number | None,
        scratch: Scratch,
        steps: list[Step],
        least: int | None = None,
        chunk_rows: int | None = None,
    ) -> "CountedRows":
        """A row counts if one of its indices is neither ignored nor below `least`. With no `indices`, all do."""
        rows, chunk_rows = chosen.total, chunk_rows or chosen.total
        sizes = (rows, rows, ceil_div(rows, chunk_rows))
        found = cls(*(scratch.take(torch.int32, size, vectors=False) for size in sizes))
        with scratch.borrowed():
            given: dict[str, Any] = {"marks_ptr": indices and scratch.take(torch.int32, rows, vectors=False)}
        given |= {"indices_ptr": indices, "chosen": chosen, "ignore_index": ignore_index, "LEAST": least}
        given |= found._asdict() | {"counts_ptr": found.count_ptr, "rows": rows, "chunk_rows": chunk_rows}
        if indices:
            _, tile = positions_grid(chosen)
            steps.append(launch(mark_counted_kernel, ceil_div(rows, tile["ROWS"]), COPY_WARPS, given | tile))
        steps.append(launch(order_rows_kernel, 1, 8, given, BLOCK=2048))
        return found

    def chunk(self, number: int, chunk_rows: int) -> "CountedRows":
        sources = self.sources_ptr.after(number * chunk_rows)
        return self._replace(sources_ptr=sources, count_ptr=self.count_ptr.after(number))

    def packing(self, input: Buffer, src: Rows, packed: View) -> list[Step]:
        """Copies the rows that count to the top of `packed`, and clears the rest of it."""
        programs, tile = streaming_grid(dst := rows_in(packed))
        given = {"input_ptr": input, "src": src, "packed_ptr": packed.buffer, "dst": dst} | self._asdict() | tile
        return [launch(pack_rows_kernel, programs, COPY_WARPS, given)] if programs else []

    def packed(self, values: Any, rows: int, scratch: Scratch, steps: list[Step]) -> Any:
        """Returns a value for each of so many positions, given one for each row. A number stays as it is."""
        if not isinstance(values, Buffer):
            return values
        column = View(scratch.take(values.dtype, rows, vectors=False), (rows, 1), (1, 1))
        steps += self.packing(values, packed_rows(self.positions_ptr.numel, 1), column)
        return column.buffer
