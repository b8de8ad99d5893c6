"""`topk_log_softmax` and `gather_log_softmax`."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from triton_ops.core.checks import FLOAT_DTYPES, as_bool, check_has_rows
from triton_ops.core.compat import require
from triton_ops.core.entry import call
from triton_ops.core.gpu import Gpu
from triton_ops.core.op import Named, Operands, Options, Output, only_if, optional_runtime, per_row, rows, runtime
from triton_ops.core.plan import Launch, Plan, Scratch
from triton_ops.core.registration import register
from triton_ops.core.tensors import TensorSpec, contiguous, one_for_each_row, rows_of
from triton_ops.ops.common.softmax import Partials, part_width, parts_for, scaling_operands
from triton_ops.ops.common.streaming import STREAMS, Pass, Stream
from triton_ops.ops.head.base import LogProbs, Softmax, as_ignore_index, with_last_axis
from triton_ops.ops.head.log_softmax_backward import LogSoftmaxBackward, with_zeros
from triton_ops.ops.head.reference import Scale, gathered
from triton_ops.ops.head.temperature import WithMoments, temperature_gradient
from triton_ops.ops.topk.arguments import TopkBuffers
from triton_ops.ops.topk.configs import Config
from triton_ops.ops.topk.heuristic import choose_config, with_split_pass
from triton_ops.ops.topk.plan import takes_partials, topk_steps
from triton_ops.ops.topk.problem import Selection
from triton_ops.ops.topk.space import TOPK
from triton_ops.ops.topk.topk import Topk, winners_shape
from triton_ops.tuning.tunable import Tunable


def topk_log_softmax(
    logits: Tensor, k: int, *, temperature: float | Tensor = 1.0, softcap: float | None = None
) -> tuple[Tensor, Tensor]:
    """The float32 log-probabilities of each row's `k` largest logits, best first, and their int64 indices.

    Args:
        logits: Floats of shape (..., classes). The softmax is over all classes.
        k: From 0 to the number of classes.
        temperature: Divides the logits. A positive number, or a tensor that broadcasts to the leading dimensions. A
            tensor has a gradient.
        softcap: A positive number. The logits first become `softcap * tanh(logits / softcap)`.
    """
    return call(TopkLogSoftmax, (logits, *scaling_operands("topk_log_softmax", temperature, softcap)), (k,))[:2]


def gather_log_softmax(
    logits: Tensor,
    indices: Tensor,
    *,
    temperature: float | Tensor = 1.0,
    softcap: float | None = None,
    ignore_index: int | None = None,
    return_stats: bool = False,
) -> Any:
    """The float32 log-probabilities at `indices`, with their shape. A row's have the same bits in any batch.

    Args:
        logits: Floats of shape (..., classes). The softmax is over all classes.
        indices: Integers of shape (..., any), or of shape (...) as labels are. They may repeat. A negative one is
            padding, which gives -inf and no gradient. One past the end is an `IndexError` on the CPU, and NaN on a GPU.
        temperature: Divides the logits. A positive number, or a tensor that broadcasts to the leading dimensions. A
            tensor has a gradient.
        softcap: A positive number. The logits first become `softcap * tanh(logits / softcap)`.
        ignore_index: An index that gives 0, and no gradient.
        return_stats: Whether to return a `LogProbs`, which also has each row's entropy and logsumexp.
    """
    name = "gather_log_softmax"
    operands = (logits, indices, *scaling_operands(name, temperature, softcap), as_ignore_index(name, ignore_index))
    if as_bool(name, "return_stats", return_stats):
        log_probs, _, entropy, logsumexp = call(GatherLogSoftmaxStats, operands, ())
        return LogProbs(log_probs, entropy, logsumexp)
    return call(GatherLogSoftmax, operands, ())[0]


class _OfLogits(Softmax, Tunable):
    logits: TensorSpec
    differentiable = ("logits", "temperatures")

    def check_logits(self) -> None:
        check_has_rows(self.function, "logits", self.logits, FLOAT_DTYPES)
        self.check_temperatures()

    def backward(self, saved: Named, grads: Named, is_part: bool = False) -> Sequence[Tensor | None]:
        logits, indices, ignore_index = saved.logits, saved.indices, getattr(saved, "ignore_index", None)
        grad, of_stats = with_zeros(grads.log_probs, indices), self.stats_among(grads)
        scaling, of_logits, of_temperatures = (saved.temperature, saved.temperatures, saved.softcap), None, None
        if self.logits.requires_grad:
            operands = (grad, logits, indices, saved.normalisers, *scaling, ignore_index, *of_stats)
            (of_logits,) = call(LogSoftmaxBackward, operands, (isinstance(self, TopkLogSoftmax), is_part))
        if self.learns_temperature:
            of_temperatures = temperature_gradient(
                lambda chosen: call(GatherLogSoftmaxMoments, (logits, chosen, *scaling, None), ()),
                self.logits.shape[-1],
                saved,
                indices,
                (grad, *of_stats),
                is_part,
            )
        return self.by_operand(logits=of_logits, temperatures=of_temperatures)

    def _gathering(self, partials: Partials) -> Launch:
        tensors = {"src": self.logits, "chosen": self.spec("indices"), "dst": self.result}
        given: dict[str, Any] = {
            name: rows_of(with_last_axis(each, len(self.logits.shape)), like=self.logits, wide=False)
            for name, each in tensors.items()
        }
        given |= {"stats": one_for_each_row(contiguous(self.leading, torch.float32), self.logits)}
        given |= self.pointers("logits", "indices")
        return self.log_probs_step(partials, **given, classes=self.logits.shape[-1], IS_GATHERED=False)

    def constant_results(self) -> Sequence[str]:
        return ("normalisers",)

    def saved(self) -> Sequence[str | None]:
        return *self.operand_names, "normalisers", only_if("indices" in self.result_names, "indices")


@register
class TopkLogSoftmax(_OfLogits):
    logits: TensorSpec = rows()
    temperature: Any = runtime()
    k: int
    temperatures: TensorSpec | None = per_row(default=None, argument="temperature")
    softcap: Any = optional_runtime()

    name = "topk_log_softmax"
    schema = (
        "(Tensor logits, Scalar temperature, SymInt k, Tensor? temperatures=None, Scalar? softcap=None)"
        " -> (Tensor, Tensor, Tensor)"
    )
    space, result_names = TOPK, ("log_probs", "indices", "normalisers")

    def outputs(self) -> list[Output]:
        self.check_logits()
        shape = winners_shape(self.name, "logits", self.logits, self.k, -1)
        return [contiguous(shape, torch.float32), contiguous(shape, torch.int64), self.row_outputs()[0]]

    def is_vacuous(self) -> bool:
        return self.k == 0 or super().is_vacuous()

    def reference(self, logits: Tensor, *scaling: Any) -> Sequence[Tensor]:
        _, indices = Topk(self.logits, self.k).reference(logits)
        log_probs, normalisers, *_ = gathered(logits, indices, Scale.of(*scaling))
        return log_probs, indices, normalisers

    def problem(self, gpu: Gpu) -> Selection:
        return Topk(self.logits, self.k).problem(gpu)

    def plan(self, problem: Selection, config: Config | None) -> Plan:
        # With the exponentials, the pass needs too many registers to share a kernel with the selection.
        config, scratch = with_split_pass(problem, config or choose_config(problem), part_width(problem.n)), Scratch()
        logits, indices = self.buffer("logits", problem.src), self.buffer("indices")
        steps, scaling = self.scaling(self.logits, scratch)
        buffers = TopkBuffers(logits, scratch.take(problem.dtype, problem.rows * problem.k), indices)
        partials = self.take_partials(scratch, problem.rows, parts_for(problem.n), scaling)
        if takes_partials(problem, config):
            buffers = buffers._replace(partials_ptr=partials.buffer, **scaling._asdict())
        else:
            steps.append(partials.from_logits(logits, Pass(problem.dtype, problem.src, problem.multiprocessors)))
        steps += topk_steps(problem, config, buffers, scratch)
        steps.append(self._gathering(partials))
        return Plan(config, tuple(steps), scratch.nbytes)


@register
class GatherLogSoftmax(_OfLogits):
    logits: TensorSpec = rows()
    indices: TensorSpec = rows()
    temperature: Any = runtime()
    temperatures: TensorSpec | None = per_row(default=None, argument="temperature")
    softcap: Any = optional_runtime()
    ignore_index: Any = optional_runtime()

    name, function = "gather_log_softmax", "gather_log_softmax"
    schema = (
        "(Tensor logits, Tensor indices, Scalar temperature, Tensor? temperatures=None, Scalar? softcap=None,"
        " Scalar? ignore_index=None) -> (Tensor, Tensor)"
    )
    space = STREAMS
    result_names = tuple[str, ...](("log_probs", "normalisers"))

    def outputs(self) -> list[Output]:
        self.check_logits()
        self.check_indices(self.indices)
        require(self.logits.shape[-1] > 0, lambda: f"{self.function}: logits has no classes: its last size is 0")
        return [contiguous(self.indices.shape, torch.float32), *self.row_outputs()][: len(self.result_names)]

    def is_vacuous(self) -> bool:
        return 0 in (self.logits if self.moments else self.indices).shape

    def check_values(self, *operands: Any) -> None:
        self.check_classes(self.by_name(operands), self.logits.shape[-1])

    def reference(self, logits: Tensor, indices: Tensor, *others: Any) -> Sequence[Tensor]:
        *scaling, ignore_index = others
        return gathered(logits, indices, Scale.of(*scaling), ignore_index, self.moments)[: len(self.result_names)]

    def problem(self, gpu: Gpu) -> Pass:
        return Pass(self.logits.dtype, rows_of(self.logits), gpu.multiprocessors)

    def plan(self, problem: Pass, config: Stream | None) -> Plan:
        config, scratch, src = config or problem.choose_config(), Scratch(), problem.rows
        steps, scaling = self.scaling(self.logits, scratch)
        partials = self.take_partials(scratch, src.total, parts_for(src.length), scaling)
        steps.append(partials.from_logits(self.buffer("logits", src), problem, config))
        steps.append(self._gathering(partials))
        return Plan(config, tuple(steps), scratch.nbytes)


@register
class GatherLogSoftmaxStats(GatherLogSoftmax):
    """`return_stats=True`. It is an op of its own, because a released schema cannot gain results."""

    name = "gather_log_softmax_stats"
    schema = GatherLogSoftmax.schema.replace("(Tensor, Tensor)", "(Tensor, Tensor, Tensor, Tensor)")
    result_names, moments = (*GatherLogSoftmax.result_names, "entropy", "logsumexp"), 1

    @classmethod
    def functions(cls) -> Mapping[str, str]:
        return {}

    @classmethod
    def checked(cls, operands: Operands, options: Options) -> tuple[Operands, Options]:
        """This lets an error name the public function."""
        return GatherLogSoftmax.checked(operands, options)


@register
class GatherLogSoftmaxMoments(WithMoments, GatherLogSoftmaxStats):
    name = "gather_log_softmax_moments"
