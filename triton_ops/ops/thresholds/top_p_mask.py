"""`top_p_mask`."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from triton_ops.core import checks
from triton_ops.core.compat import is_known, require
from triton_ops.core.entry import call
from triton_ops.core.gpu import Gpu
from triton_ops.core.op import Role, per_row, rows, runtime
from triton_ops.core.plan import Buffer, Plan, Scratch, Step, with_pdl
from triton_ops.core.registration import register
from triton_ops.core.scalars import Encoder, fill_encoder
from triton_ops.core.tensors import VECTOR_BYTES, TensorSpec, contiguous, one_for_each_row, packed_rows, rows_of
from triton_ops.device.keys import Order
from triton_ops.ops.common.softmax import scaling_operands
from triton_ops.ops.thresholds import reference
from triton_ops.ops.thresholds.base import Cutting
from triton_ops.ops.thresholds.configs import Ranks, choose_ranks_config
from triton_ops.ops.thresholds.kernels.mass import MOST_CLASSES
from triton_ops.ops.thresholds.plan import RankBuffers, rank_steps
from triton_ops.ops.thresholds.space import NUCLEI
from triton_ops.ops.thresholds.top_p_configs import MOST_LISTED_K, Histogram, Nucleus, TopPConfig, choose_top_p_config
from triton_ops.ops.thresholds.top_p_plan import cut_steps
from triton_ops.ops.topk.arguments import TopkBuffers
from triton_ops.ops.topk.heuristic import choose_config
from triton_ops.ops.topk.plan import pack_step, topk_steps
from triton_ops.ops.topk.problem import Selection
from triton_ops.tuning.tunable import Tunable

_DTYPES = (torch.float16, torch.bfloat16, torch.float32)
_AS_FLOAT64 = Encoder("top_p_mask", torch.float64)


def top_p_mask(
    logits: Tensor,
    p: float | Tensor,
    *,
    k: int | Tensor | None = None,
    temperature: float | Tensor = 1.0,
    fill: float = -math.inf,
) -> Tensor:
    """`logits` with all but each row's nucleus replaced by `fill`. Kept logits are unchanged, and take the gradient.

    The nucleus is the shortest prefix of top-k's order whose probability reaches `p`, and has at least one element.
    `p`, `k` and `temperature` may each be a tensor with a value for each row, which is clamped to its range. In a
    tensor `k`, every value below 1 sets no limit.

    Args:
        logits: float16, bfloat16 or float32, of shape (..., classes), with at most 2**21 classes.
        p: From 0 to 1. With 1, all are kept.
        k: Only the k best may be kept, and the softmax is taken over those. None, 0 and -1 set no limit.
        temperature: The softmax is of `logits / temperature`. It is from 1e-30 to 1e30.
        fill: A Python number that fits the dtype.
    """
    if isinstance(p, Tensor):
        p, ps = 1.0, p
    elif 0 <= (p := checks.as_number("top_p_mask", "p", p, "a Python number or a Tensor")) <= 1:
        ps = None
    else:
        raise ValueError(f"top_p_mask: p must be from 0 to 1, not {p}")
    if k is None or isinstance(k, Tensor):
        k, ks = 0, k
    else:
        k, ks = checks.as_int("top_p_mask", "k", k), None
        if is_known(k < -1):
            raise ValueError(f"top_p_mask: k must be at least 1, or None, 0 or -1 for no limit, not {k}")
        k = 0 if is_known(k == -1) else k
    temperature, temperatures, _ = scaling_operands("top_p_mask", temperature, None)
    operands = (logits, p, temperature, checks.as_number("top_p_mask", "fill", fill), ps, ks, temperatures)
    return call(TopPMask, operands, (k,))[0]


@register
class TopPMask(Cutting, Tunable):
    """A `k` of 0 sets no limit."""

    logits: TensorSpec = rows()
    p: Any = runtime()
    temperature: Any = runtime()
    fill: Any = runtime()
    k: int = 0
    ps: TensorSpec | None = per_row(default=None, argument="p")
    ks: TensorSpec | None = per_row(default=None, argument="k")
    temperatures: TensorSpec | None = per_row(default=None, argument="temperature")

    name = "top_p_mask"
    schema = (
        "(Tensor logits, Scalar p, Scalar temperature, Scalar fill, SymInt k=0, Tensor? ps=None, Tensor? ks=None,"
        " Tensor? temperatures=None) -> (Tensor, Tensor)"
    )
    space, result_names, results_like_first = NUCLEI, ("result", "cuts"), ("result",)
    dim, by, keep_ties = -1, "value", False

    @property
    def n(self) -> int:
        return self.logits.shape[-1]

    @property
    def has_one_limit(self) -> bool:
        return not self.ks and 0 < self.k < self.n

    @property
    def is_listed(self) -> bool:
        return self.has_one_limit and self.k <= MOST_LISTED_K

    def outputs(self) -> list[TensorSpec]:
        checks.check_has_rows(self.name, "logits", self.logits, _DTYPES)
        for each in self.operand_parameters:
            if each.role is Role.PER_ROW and (spec := getattr(self, each.name)):
                checks.check_dtype(
                    self.name,
                    each.argument,
                    spec.dtype,
                    checks.INTEGER_DTYPES if each.name == "ks" else checks.REAL_DTYPES,
                )
                checks.check_for_each_row(self.name, each.argument, spec, "logits", self.logits.shape[:-1])
        if is_known(self.n == 0):
            raise IndexError(f"{self.name}: logits has no classes to choose from")
        require(self.n <= MOST_CLASSES, lambda: f"{self.name}: logits has {self.n} classes, and the limit is 2**21")
        require(self.k >= 0, lambda: f"{self.name}: k = {self.k} is negative")
        return [contiguous(self.logits.shape, self.logits.dtype), contiguous((*self.logits.shape[:-1], 1), torch.int64)]

    def settings(self, *operands: Any) -> tuple[Tensor, Tensor | None, Tensor]:
        """`p`, a `k` from 1 to n, and `temperature`, as tensors that broadcast to a column."""
        logits, p, temperature, _, ps, ks, temperatures = operands

        def column(tensor: Tensor | None, number: float, dtype: torch.dtype = torch.float64) -> Tensor:
            return logits.new_full([1], number, dtype=dtype) if tensor is None else tensor.detach()[..., None]

        k = None
        if ks is not None or self.has_one_limit:
            given = column(ks, self.k, torch.int64).long()
            k = given.where(given > 0, self.n).clamp(max=self.n)
        return column(ps, p), k, column(temperatures, temperature)

    def reference(self, *operands: Any) -> Sequence[Tensor]:
        logits, fill = (given := self.by_name(operands)).logits, given.fill
        fill_encoder(self.name, logits.dtype)(fill)  # for its checks
        cuts = reference.cuts(logits.detach(), *self.settings(*operands))
        return self.kept(logits, logits, cuts, fill), cuts

    def problem(self, gpu: Gpu) -> Nucleus:
        src = rows_of(self.logits)
        searched = packed_rows(src.total, self.k) if self.is_listed else src
        return Nucleus(self.logits.dtype, searched, gpu.multiprocessors, self.is_listed, gpu.largest_cluster)

    def plan(self, problem: Nucleus, config: TopPConfig | None) -> Plan:
        config, scratch = config or choose_top_p_config(problem), Scratch()
        steps, given = self._searched_rows(problem, self.buffer("logits", rows_of(self.logits)), scratch)
        given |= {name: self.number(name, _AS_FLOAT64) for name in ("p", "temperature")}
        given |= {name: (x := self.spec(name)) and one_for_each_row(x, self.logits) for name in ("ps", "temperatures")}
        given |= self.pointers("ps", "temperatures", "cuts")
        given["dst"] = rows_of(self.spec("cuts"), like=self.logits, wide=False)
        fill = self.number("fill", fill_encoder(self.name, problem.dtype))
        if isinstance(config, Histogram):
            vector = 1 if rows_of(self.result).is_aligned else VECTOR_BYTES // problem.dtype.itemsize
            keeping = self.keeping(self.ref("logits"), None, vector, like=self.logits)
            given = keeping | {"masked": keeping["dst"], "fill": fill, "VECTOR": vector} | given
            last = []
        else:
            last = [self.keep_step(self.ref("logits"), None, fill, problem.multiprocessors)]
        steps += with_pdl([*cut_steps(problem, config, given, scratch), *last])
        return Plan(config, tuple(steps), scratch.nbytes)

    def _searched_rows(self, problem: Nucleus, logits: Buffer, scratch: Scratch) -> tuple[list[Step], dict[str, Any]]:
        """The steps that apply `k` and make the rows contiguous, and the arguments that say where they then are."""
        dtype, src, size = problem.dtype, rows_of(self.logits), problem.multiprocessors
        dst = packed_rows(src.total, self.k if self.is_listed else 1)
        values, columns = (scratch.take(each, dst.total * dst.length) for each in (dtype, torch.int32))
        selection, buffers = Selection(dtype, src, dst, Order(), False, size), TopkBuffers(logits, values, columns)
        if self.is_listed:
            steps = topk_steps(selection, choose_config(selection), buffers, scratch)
            return steps, {"logits_ptr": values, "src": dst, "columns_ptr": columns, "limits_ptr": None}
        steps, limits = [], columns if self.ks or self.has_one_limit else None
        if not src.is_contiguous:
            packing, src, logits = pack_step(selection, buffers, scratch)
            steps.append(packing)
        if limits:
            ks, of_ks = self.buffer("ks"), self.ks and one_for_each_row(self.ks, self.logits)
            ranks = Ranks(
                dtype, src, dst, Order(), size, None if ks else self.k, of_ks, largest_cluster=problem.largest_cluster
            )
            with scratch.borrowed():
                found = RankBuffers(logits, ks, None, limits)
                steps += with_pdl(rank_steps(ranks, choose_ranks_config(ranks), found, scratch, unset=self.n))
        return steps, {"logits_ptr": logits, "src": src, "columns_ptr": None, "limits_ptr": limits}
