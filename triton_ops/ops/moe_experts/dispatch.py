"""`moe_dispatch`, and its steps, with which `moe_experts` begins too."""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from triton_ops.core.checks import check_has_rows, check_index_range, check_leading
from triton_ops.core.compat import require
from triton_ops.core.device import WARP, Gpu
from triton_ops.core.entry import call
from triton_ops.core.integers import ceil_div, ceil_pow2, clamp
from triton_ops.core.op import Operands, Saved, rows
from triton_ops.core.plan import Buffer, Plan, Scratch, Step, View, launch
from triton_ops.core.registration import register
from triton_ops.core.rows import VECTOR_BYTES, Rows
from triton_ops.core.tensors import TensorSpec, contiguous
from triton_ops.kernels.experts.dispatch import clear_padding_kernel, dispatch_kernel, slots_kernel
from triton_ops.kernels.experts.tiles import SPAN
from triton_ops.ops.dense_product import operand, result_matrix, rows_in
from triton_ops.ops.elementwise.embedded import Placed
from triton_ops.ops.moe_experts import reference
from triton_ops.ops.moe_experts.combine import moe_combine
from triton_ops.ops.products import PRODUCT_DTYPES, in_order, in_vectors, is_same_sum
from triton_ops.ops.runs import run_steps
from triton_ops.ops.topk.operands import COPY_WARPS
from triton_ops.tuning import data
from triton_ops.tuning.notation import K, Word
from triton_ops.tuning.space import Key, Space, why_malformed, why_overloaded
from triton_ops.tuning.tunable import Tunable

EXPERTS = Word("experts", "how many there are.", None, is_required=True)
MOST_EXPERTS = 2**20
SLOTS_A_PROGRAM = 256


class Dispatch(NamedTuple):
    """What `moe_dispatch` returns.

    Attributes:
        tokens: A row for each entry of `experts`, ordered by expert and then by position. Rows past the last offset
            are zero.
        offsets: int32, of shape (num_experts,): the end of each expert's rows, as `F.grouped_mm` takes it.
        slots: int64, with the shape of `experts`: each entry's row in `tokens`, or -1 for padding. On a GPU, an id
            above `num_experts` gets `len(tokens)`, for which `moe_combine` gives NaN.
    """

    tokens: Tensor
    offsets: Tensor
    slots: Tensor


def moe_dispatch(input: Tensor, experts: Tensor, num_experts: int) -> Dispatch:
    """Copies each token to each of its experts, so that an expert's rows lie together.

    No token is dropped, and the host does not wait for the GPU. `moe_combine` is the way back.

    Args:
        input: Floats of shape (..., d), in float16, bfloat16 or float32.
        experts: Integers of shape (..., k). They may repeat. A negative one, or `num_experts` itself, is padding and
            gets no row. A larger one is an `IndexError` on the CPU, and gets a slot past the end on a GPU.
        num_experts: From 1 to 2**20.
    """
    return Dispatch(*call(MoeDispatch, (input, experts), (num_experts,)))


@dataclass(frozen=True)
class Copy:
    """A program takes `width` columns of `rows` tokens."""

    rows: int
    width: int
    warps: int


@dataclass(frozen=True)
class Copying:
    """Each of the `tokens` is written `k` times, in `dtype`."""

    dtype: torch.dtype
    tokens: Rows
    k: int
    multiprocessors: int

    def tile(self, row_bytes: int = 2048, vectors: int = 1, warps: int = 4) -> Copy:
        """Each thread takes so many `vectors`."""
        width = min(row_bytes // self.dtype.itemsize, ceil_pow2(self.tokens.length))
        elements = vectors * warps * WARP * VECTOR_BYTES // self.dtype.itemsize
        return Copy(clamp(elements // width, 1, ceil_pow2(self.tokens.total)), width, warps)


def _key_of(problem: Copying) -> Key:
    tokens = problem.tokens
    return Key((problem.dtype.itemsize, tokens.kind), (tokens.total, problem.k, tokens.length), problem.dtype)


def _why_illegal(config: Copy, problem: Copying) -> str | None:
    return why_malformed(config) or why_overloaded(config.rows * config.width, config.warps, problem.dtype)


def _candidates(problem: Copying) -> Iterator[Copy]:
    return itertools.starmap(problem.tile, itertools.product((512, 2048, 8192), (1, 2, 4), (4, 8)))


def _may_borrow(config: Copy, problem: Copying) -> bool:
    return config.width <= ceil_pow2(problem.tokens.length)


COPIES = Space(1, (Copy,), (0.5, 0.5, 1), _key_of, lambda *_: None, _why_illegal, _candidates, _may_borrow)


def check_slots(function: str, name: str, slots: int) -> None:
    if slots >= SPAN.value:
        raise RuntimeError(f"{function}: {name} is too large: it makes {slots} rows, and the limit is 2**30 - 1")


def ordering_steps(experts: Placed, count: int, scratch: Scratch, **given: Any) -> list[Step]:
    """They fill the buffers that are `given` for `slots_kernel`. Those for the router's weights may be left out."""
    ids, chosen = Buffer(experts[1].dtype, experts[0].operand), in_order(experts[1])
    with scratch.borrowed():
        steps, runs = run_steps(ids, chosen, count, scratch)
    common = dict.fromkeys(("weights_ptr", "weights", "sources_ptr", "scales_ptr")) | runs._asdict() | given
    common |= {"experts_ptr": ids, "chosen": chosen}
    programs = ceil_div(max(runs.slots, count), SLOTS_A_PROGRAM)
    return [*steps, launch(slots_kernel, programs, COPY_WARPS, common, overlaps=True, BLOCK=SLOTS_A_PROGRAM)]


def dispatch_step(
    problem: Copying, config: Copy, input: Buffer, slots: Buffer, result: View, scales: Buffer | None = None
) -> Step:
    src = problem.tokens
    programs = ceil_div(src.total, config.rows) * ceil_div(src.length, config.width)
    given = {"input_ptr": input, "slots_ptr": slots, "result_ptr": result.buffer, "src": src, "dst": rows_in(result)}
    tile = {"ROWS": config.rows, "WIDTH": config.width}
    return launch(dispatch_kernel, programs, config.warps, given | tile, overlaps=True, scales_ptr=scales, k=problem.k)


def clearing_step(offsets: Buffer, experts: int, result: View, multiprocessors: int) -> Step:
    """Zeros for the rows past the last offset."""
    given = {"offsets_ptr": offsets, "result_ptr": result.buffer, "dst": rows_in(result), "experts": experts}
    programs = min(ceil_div(result.shape[0], 8), 8 * multiprocessors)
    return launch(clear_padding_kernel, programs, COPY_WARPS, given, overlaps=True, ROWS=8, WIDTH=256)


@register
class MoeDispatch(Tunable):
    input: TensorSpec = rows()
    experts: TensorSpec = rows()
    num_experts: int

    name = "moe_dispatch"
    schema = "(Tensor input, Tensor experts, SymInt num_experts) -> (Tensor tokens, Tensor offsets, Tensor slots)"
    space, words, family, mixes_rows = COPIES, (K, EXPERTS), "experts", True

    @property
    def k(self) -> int:
        return self.experts.shape[-1]

    def outputs(self) -> list[TensorSpec]:
        check_has_rows(self.name, "input", self.input, PRODUCT_DTYPES)
        check_leading(self.name, "experts", self.experts, "input", self.input, trailing=1)
        for holds in (self.num_experts >= 1, self.num_experts <= MOST_EXPERTS):
            require(holds, lambda: f"{self.name}: num_experts must be from 1 to 2**20, not {self.num_experts}")
        tokens = contiguous((math.prod(self.experts.shape), self.input.shape[-1]), self.input.dtype)
        return [tokens, contiguous((self.num_experts,), torch.int32), contiguous(self.experts.shape, torch.int64)]

    def is_vacuous(self) -> bool:
        return 0 in self.experts.shape

    def takes_config(self) -> bool:
        return self.input.shape[-1] > 0

    def check_values(self, *operands: Any) -> None:
        check_index_range(self.name, "experts", operands[1], self.num_experts + 1, f"num_experts is {self.num_experts}")

    def reference(self, *operands: Any) -> Sequence[Tensor]:
        offsets, slots, order = reference.ordering(operands[1], self.num_experts)
        return reference.dispatched(operands[0], order // self.k, offsets), offsets, slots

    def problem(self, gpu: Gpu) -> Copying:
        check_slots(self.name, "experts", math.prod(self.experts.shape))
        return Copying(self.input.dtype, in_vectors(self.input), self.k, gpu.multiprocessors)

    def plan(self, problem: Copying, config: Copy | None) -> Plan:
        scratch, tokens, config = Scratch(), result_matrix(self.result, 2), config or problem.tile()
        offsets, slots = Buffer(torch.int32, 3), Buffer(torch.int64, 4)
        experts = operand(self.experts, 1)
        steps = ordering_steps(experts, self.num_experts, scratch, offsets_ptr=offsets, slots_ptr=slots)
        if self.takes_config():
            steps.append(clearing_step(offsets, self.num_experts, tokens, problem.multiprocessors))
            steps.append(dispatch_step(problem, config, operand(self.input, 0)[0], slots, tokens))
        return Plan(config, tuple(steps), scratch.nbytes)

    def saved(self, operands: Operands, results: Sequence[Any]) -> Saved:
        return (results[2], operands[1]), ()

    def backward(self, saved: Sequence[Any], grads: Sequence[Any]) -> Sequence[Tensor | None]:
        return (None if grads[0] is None else moe_combine(grads[0], saved[0]),)

    def jvp(self, saved: Sequence[Any], tangents: Sequence[Any]) -> Sequence[Tensor]:
        return moe_dispatch(tangents[0], saved[1], self.num_experts)[:1]

    @classmethod
    def from_words(cls, first: TensorSpec, **fields: Any) -> "MoeDispatch":
        return cls(first, contiguous((*first.shape[:-1], fields["k"]), torch.int64), fields["experts"])

    def spelled(self, word: Word) -> str:
        return word.spelled(self.num_experts) if word is EXPERTS else super().spelled(word)

    @property
    def elements(self) -> int:
        return math.prod(self.result.shape)

    def make_inputs(self, kind: str, device: torch.device) -> list[Any]:
        """The kind of data is that of the routing."""
        experts = data.expert_choices(kind, self.experts.shape, self.num_experts, device)
        return [data.filled(self.input, data.USUAL_DATA, -1, device), experts]

    def baseline(self, *inputs: Any) -> Sequence[Tensor]:
        (input, experts), places = inputs, torch.arange(inputs[1].numel(), device=inputs[1].device)
        keys, order = experts.flatten().sort(stable=True)
        ends = torch.arange(1, self.num_experts + 1, device=keys.device)
        slots = torch.empty_like(order).scatter_(0, order, places).view_as(experts)
        return input.reshape(-1, input.shape[-1])[order // self.k], torch.searchsorted(keys, ends).int(), slots

    def expected(self, *inputs: Any) -> Sequence[Tensor]:
        tokens, *others = self.reference(inputs[0].float(), inputs[1])  # so that the gradient adds up in float32
        return tokens.to(self.input.dtype), *others

    def is_right_gradient(self, result: Tensor, expected: Tensor) -> bool:
        return is_same_sum(result, expected, result.dtype)
