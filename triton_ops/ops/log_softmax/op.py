"""`topk_log_softmax` and `gather_log_softmax`."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from triton_ops.core.checks import FLOAT_DTYPES, as_bool, check_has_rows
from triton_ops.core.compat import require
from triton_ops.core.device import Gpu
from triton_ops.core.entry import call
from triton_ops.core.op import Operands, Options, Output, Saved, optional_runtime, per_row, rows, runtime
from triton_ops.core.plan import Buffer, Launch, Plan, Scratch
from triton_ops.core.registration import register
from triton_ops.core.tensors import TensorSpec, buffer_of, contiguous, one_for_each_row, rows_of
from triton_ops.ops.log_softmax.backward import LogSoftmaxBackward, with_zeros
from triton_ops.ops.log_softmax.partials import Partials, span_of, spans_in
from triton_ops.ops.log_softmax.reference import Scale, gathered
from triton_ops.ops.log_softmax.softmax import LogProbs, Softmax, as_ignore_index, scaling_operands, with_last_axis
from triton_ops.ops.log_softmax.temperature import WithMoments, temperature_gradient
from triton_ops.ops.streaming import STREAMS, Pass, Stream
from triton_ops.ops.topk.configs import Config, Selection
from triton_ops.ops.topk.heuristic import choose_config, with_split_pass
from triton_ops.ops.topk.op import Topk, winners_shape
from triton_ops.ops.topk.operands import TopkBuffers
from triton_ops.ops.topk.planning import takes_partials, topk_steps
from triton_ops.ops.topk.space import TOPK
from triton_ops.tuning import data
from triton_ops.tuning.notation import K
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
    words, is_rounded = (K,), True

    def check_logits(self) -> None:
        check_has_rows(self.function, "logits", self.logits, FLOAT_DTYPES)
        self.check_temperatures()

    @classmethod
    def differentiable(cls, operands: Operands, options: Options) -> Sequence[int]:
        return cls.positions_of("logits", "temperatures")

    def backward(self, saved: Sequence[Any], grads: Sequence[Any], is_part: bool = False) -> Sequence[Tensor | None]:
        logits, indices, normalisers, temperatures, temperature, softcap, ignore_index = saved
        grad, of_stats = with_zeros(grads[0], indices), grads[2:] if self.moments else (None, None)
        scaling, of_logits, of_temperatures = (temperature, temperatures, softcap), None, None
        if self.logits.requires_grad:
            operands = (grad, logits, indices, normalisers, *scaling, ignore_index, *of_stats)
            (of_logits,) = call(LogSoftmaxBackward, operands, (isinstance(self, TopkLogSoftmax), is_part))
        if self.learns_temperature:
            of_temperatures = temperature_gradient(
                lambda chosen: call(GatherLogSoftmaxMoments, (logits, chosen, *scaling, None), ()),
                self.logits.shape[-1],
                temperatures,
                indices,
                ignore_index,
                (grad, *of_stats),
                normalisers if is_part else None,
            )
        return self.by_operand(logits=of_logits, temperatures=of_temperatures)

    def _gathering(
        self, partials: Partials, indices: TensorSpec, indices_ptr: Buffer, results: Sequence[Any]
    ) -> Launch:
        tensors = {"src": self.logits, "chosen": indices, "dst": self.result}
        layouts = {
            name: rows_of(with_last_axis(each, len(self.logits.shape)), like=self.logits, wide=False)
            for name, each in tensors.items()
        }
        names = ("log_probs_ptr", "normalisers_ptr", "entropy_ptr", "logsumexp_ptr")
        pointers: dict[str, Any] = dict(zip(names, (*results, None, None), strict=False))
        return partials.to_log_probs(
            **layouts,
            **pointers,
            stats=one_for_each_row(contiguous(self.leading, torch.float32), self.logits),
            logits_ptr=self.buffer("logits"),
            indices_ptr=indices_ptr,
            ignore_index=self.number("ignore_index", int),
            classes=self.logits.shape[-1],
            IS_GATHERED=False,
        )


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
    space, depends_on_data = TOPK, True

    def outputs(self) -> list[Output]:
        self.check_logits()
        shape = winners_shape(self.name, "logits", self.logits, self.k, -1)
        return [contiguous(shape, torch.float32), contiguous(shape, torch.int64), self.row_outputs()[0]]

    def is_vacuous(self) -> bool:
        return self.k == 0 or super().is_vacuous()

    def reference(self, *operands: Any) -> Sequence[Tensor]:
        _, indices = Topk(self.logits, self.k).reference(operands[0])
        log_probs, normalisers, *_ = gathered(operands[0], indices, Scale.of(*operands[1:]))
        return log_probs, indices, normalisers

    def problem(self, gpu: Gpu) -> Selection:
        return Topk(self.logits, self.k).problem(gpu)

    def plan(self, problem: Selection, config: Config | None) -> Plan:
        # With the exponentials, the pass needs too many registers to share a kernel with the selection.
        config, scratch = with_split_pass(problem, config or choose_config(problem), span_of(problem.n)), Scratch()
        logits, (log_probs, indices, normalisers) = buffer_of(problem.dtype, 0, problem.src), self.result_buffers()
        steps, scaling = self.scaling(self.logits, scratch)
        buffers = TopkBuffers(logits, scratch.take(problem.dtype, problem.rows * problem.k), indices)
        partials = Partials.take(scratch, self, problem.rows, spans_in(problem.n), scaling)
        if takes_partials(problem, config):
            buffers = buffers._replace(partials_ptr=partials.buffer, **scaling._asdict())
        else:
            steps.append(partials.from_logits(logits, Pass(problem.dtype, problem.src, problem.multiprocessors)))
        steps += topk_steps(problem, config, buffers, scratch)
        steps.append(self._gathering(partials, self.result, indices, (log_probs, normalisers)))
        return Plan(config, tuple(steps), scratch.nbytes)

    def constant_results(self) -> Sequence[int]:
        return (2,)

    def saved(self, operands: Operands, results: Sequence[Any]) -> Saved:
        logits, temperature, temperatures, softcap = operands
        return (logits, *results[1:], temperatures), (temperature, softcap, None)

    def other_inputs(self, first: Tensor) -> Sequence[Any]:
        return [1.0, None, None]

    def ours(self, *inputs: Any) -> Sequence[Tensor]:
        return topk_log_softmax(inputs[0], self.k, temperature=inputs[1])

    def baseline(self, *inputs: Any) -> Sequence[Tensor]:
        return inputs[0].float().log_softmax(-1).topk(self.k)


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

    def outputs(self) -> list[Output]:
        self.check_logits()
        self.check_indices(self.indices)
        require(self.logits.shape[-1] > 0, lambda: f"{self.function}: logits has no classes: its last size is 0")
        outputs = [contiguous(self.indices.shape, torch.float32), *self.row_outputs()]
        return outputs if self.moments else outputs[:2]

    def is_vacuous(self) -> bool:
        return 0 in (self.logits if self.moments else self.indices).shape

    def check_values(self, *operands: Any) -> None:
        self.check_classes(operands[1], self.logits.shape[-1], operands[5])

    def reference(self, *operands: Any) -> Sequence[Tensor]:
        results = gathered(*operands[:2], Scale.of(*operands[2:5]), operands[5], self.moments)  # type: ignore[call-arg]
        return results if self.moments else results[:2]

    def problem(self, gpu: Gpu) -> Pass:
        return Pass(self.logits.dtype, rows_of(self.logits), gpu.multiprocessors)

    def plan(self, problem: Pass, config: Stream | None) -> Plan:
        config, scratch, src = config or problem.choose_config(), Scratch(), problem.rows
        steps, scaling = self.scaling(self.logits, scratch)
        partials = Partials.take(scratch, self, src.total, spans_in(src.length), scaling)
        steps.append(partials.from_logits(buffer_of(problem.dtype, 0, src), problem, config))
        steps.append(self._gathering(partials, self.indices, self.buffer("indices"), self.result_buffers()))
        return Plan(config, tuple(steps), scratch.nbytes)

    def constant_results(self) -> Sequence[int]:
        return (1,)

    def saved(self, operands: Operands, results: Sequence[Any]) -> Saved:
        logits, indices, temperature, temperatures, softcap, ignore_index = operands
        return (logits, indices, results[1], temperatures), (temperature, softcap, ignore_index)

    @property
    def k(self) -> int:
        return max(with_last_axis(self.indices, len(self.logits.shape)).shape[-1], 1)

    @classmethod
    def from_words(cls, first: TensorSpec, **fields: Any) -> "GatherLogSoftmax":
        return cls(first, contiguous((*first.shape[:-1], fields["k"]), torch.int64))

    def other_inputs(self, first: Tensor) -> Sequence[Any]:
        return [data.random_indices(self.indices.shape, first.shape[-1], first.device), 1.0, None, None, None]

    def ours(self, *inputs: Any) -> Sequence[Tensor]:
        return (gather_log_softmax(*inputs[:2], temperature=inputs[2]),)

    def baseline(self, *inputs: Any) -> Sequence[Tensor]:
        return (inputs[0].float().log_softmax(-1).gather(-1, inputs[1]),)


@register
class GatherLogSoftmaxStats(GatherLogSoftmax):
    """`return_stats=True`. It is an op of its own, because a released schema cannot gain results."""

    name = "gather_log_softmax_stats"
    schema = GatherLogSoftmax.schema.replace("(Tensor, Tensor)", "(Tensor, Tensor, Tensor, Tensor)")
    moments = 1

    @classmethod
    def functions(cls) -> Mapping[str, str]:
        return {}

    @classmethod
    def checked(cls, operands: Operands, options: Options) -> tuple[Operands, Options]:
        """So that an error names the public function."""
        return GatherLogSoftmax.checked(operands, options)


@register
class GatherLogSoftmaxMoments(WithMoments, GatherLogSoftmaxStats):
    name = "gather_log_softmax_moments"
