"""`topk_log_softmax` and `gather_log_softmax`.

Both end by gathering log-probabilities. Both also give each row's *normaliser*, its largest logit and the softmax's
denominator, for the backward pass.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from triton_ops.core.checks import FLOAT_DTYPES, as_number, check_has_rows, check_leading
from triton_ops.core.compat import require
from triton_ops.core.device import Gpu
from triton_ops.core.entry import call
from triton_ops.core.op import Operands, Saved, rows, runtime
from triton_ops.core.plan import Buffer, Launch, Number, Plan, Scratch, launch
from triton_ops.core.registration import register
from triton_ops.core.rows import places_grid
from triton_ops.core.tensors import TensorSpec, buffer_of, contiguous, rows_of
from triton_ops.kernels.log_softmax.forward import log_probs_kernel, partials_kernel
from triton_ops.ops.log_softmax_backward import LogSoftmaxBackward, inverse_bits
from triton_ops.ops.streaming import STREAMS, Pass, Stream
from triton_ops.ops.topk.configs import Config, Selection
from triton_ops.ops.topk.heuristic import choose_config, with_split_pass
from triton_ops.ops.topk.op import Topk, winners_shape
from triton_ops.ops.topk.operands import COPY_WARPS, TopkBuffers
from triton_ops.ops.topk.planning import partials_per_row, topk_steps
from triton_ops.ops.topk.space import TOPK
from triton_ops.tuning import data
from triton_ops.tuning.notation import K
from triton_ops.tuning.tunable import Tunable


def topk_log_softmax(logits: Tensor, k: int, *, temperature: float = 1.0) -> tuple[Tensor, Tensor]:
    """The float32 log-probabilities of each row's `k` largest logits, best first, and their int64 indices.

    Args:
        logits: Floats of shape (..., classes). The softmax is over all classes.
        k: From 0 to the number of classes.
        temperature: A positive Python number, by which the logits are divided.
    """
    return call(TopkLogSoftmax, (logits, _as_temperature("topk_log_softmax", temperature)), (k,))[:2]


def gather_log_softmax(logits: Tensor, indices: Tensor, *, temperature: float = 1.0) -> Tensor:
    """The float32 log-probabilities at `indices`, with their shape.

    Args:
        logits: Floats of shape (..., classes). The softmax is over all classes.
        indices: Integers of shape (..., any). They may repeat. One that is out of range gives -inf, and no gradient.
        temperature: A positive Python number, by which the logits are divided.
    """
    return call(GatherLogSoftmax, (logits, indices, _as_temperature("gather_log_softmax", temperature)), ())[0]


def _as_temperature(function: str, value: Any) -> Any:
    temperature = as_number(function, "temperature", value)
    if not 1e-30 <= temperature <= 1e30:  # so that its inverse is a float32
        raise ValueError(f"{function}: temperature must be positive, from 1e-30 to 1e30, not {temperature}")
    return temperature


class _LogSoftmax(Tunable):
    logits: TensorSpec
    words, is_rounded = (K,), True

    @property
    def _normalisers(self) -> TensorSpec:
        return contiguous((*self.logits.shape[:-1], 2), torch.float32)

    def backward(self, saved: Sequence[Any], grads: Sequence[Any]) -> Sequence[Tensor]:
        return call(LogSoftmaxBackward, (grads[0], *saved), (isinstance(self, TopkLogSoftmax), False))

    def _gathering(self, indices: TensorSpec, parts: int, **pointers: Any) -> Launch:
        tensors = {"src": self.logits, "chosen": indices, "dst": self.result, "normalisers": self._normalisers}
        layouts = {name: rows_of(each, like=self.logits, wide=False) for name, each in tensors.items()}
        programs, sizes = places_grid(layouts["dst"], also=parts)
        logits = Buffer(self.logits.dtype, 0)
        return launch(
            log_probs_kernel, programs, COPY_WARPS, layouts | sizes | pointers, logits_ptr=logits, parts=parts
        )


@register
class TopkLogSoftmax(_LogSoftmax):
    logits: TensorSpec = rows()
    temperature: Any = runtime()
    k: int

    name, schema = "topk_log_softmax", "(Tensor logits, Scalar temperature, SymInt k) -> (Tensor, Tensor, Tensor)"
    space, depends_on_data = TOPK, True

    def outputs(self) -> list[TensorSpec]:
        check_has_rows(self.name, "logits", self.logits, FLOAT_DTYPES)
        shape = winners_shape(self.name, "logits", self.logits, self.k, -1)
        return [contiguous(shape, torch.float32), contiguous(shape, torch.int64), self._normalisers]

    def is_vacuous(self) -> bool:
        return self.k == 0 or super().is_vacuous()

    def reference(self, *operands: Any) -> Sequence[Tensor]:
        logits, temperature = operands
        _, indices = Topk(self.logits, self.k).reference(logits, None)
        log_probs, normalisers = _gathered(logits, indices, temperature)
        return log_probs, indices, normalisers

    def problem(self, gpu: Gpu) -> Selection:
        return Topk(self.logits, self.k).problem(gpu)

    def plan(self, problem: Selection, config: Config | None) -> Plan:
        # With the exponentials, the pass needs too many registers to share a kernel with the selection.
        config, scratch = with_split_pass(problem, config or choose_config(problem)), Scratch()
        logits, indices, inverse = (
            buffer_of(problem.dtype, 0, problem.src),
            Buffer(torch.int64, 3),
            Number(1, inverse_bits),
        )
        buffers, steps = TopkBuffers(logits, scratch.take(problem.dtype, problem.rows * problem.k), indices), []
        if parts := partials_per_row(problem, config):
            partials = scratch.take(torch.float32, 2 * problem.rows * parts)
            buffers = buffers._replace(partials_ptr=partials, inverse_temperature=inverse)
        else:
            whole = Pass(problem.dtype, problem.src, problem.multiprocessors)
            step, partials, parts = _partials(whole, whole.choose_config(), inverse, scratch)
            steps.append(step)
        selecting = topk_steps(problem, config, buffers, scratch)
        results = {"log_probs_ptr": Buffer(torch.float32, 2), "normalisers_ptr": Buffer(torch.float32, 4)}
        given = {"indices_ptr": indices, "partials_ptr": partials, "inverse_temperature": inverse}
        return Plan(
            config, (*steps, *selecting, self._gathering(self.result, parts, **given, **results)), scratch.nbytes
        )

    def constant_results(self) -> Sequence[int]:
        return (2,)

    def saved(self, operands: Operands, results: Sequence[Any]) -> Saved:
        return (operands[0], *results[1:]), operands[1:]

    def baseline(self, *inputs: Any) -> Sequence[Tensor]:
        return inputs[0].float().log_softmax(-1).topk(self.k)


@register
class GatherLogSoftmax(_LogSoftmax):
    logits: TensorSpec = rows()
    indices: TensorSpec = rows()
    temperature: Any = runtime()

    name, schema = "gather_log_softmax", "(Tensor logits, Tensor indices, Scalar temperature) -> (Tensor, Tensor)"
    space = STREAMS

    def outputs(self) -> list[TensorSpec]:
        check_has_rows(self.name, "logits", self.logits, FLOAT_DTYPES)
        check_leading(self.name, "indices", self.indices, "logits", self.logits, trailing=1)
        require(self.logits.shape[-1] > 0, lambda: f"{self.name}: logits has no classes: its last size is 0")
        return [contiguous(self.indices.shape, torch.float32), self._normalisers]

    def reference(self, *operands: Any) -> Sequence[Tensor]:
        return _gathered(*operands)

    def problem(self, gpu: Gpu) -> Pass:
        return Pass(self.logits.dtype, rows_of(self.logits), gpu.multiprocessors)

    def plan(self, problem: Pass, config: Stream | None) -> Plan:
        config, scratch, inverse = config or problem.choose_config(), Scratch(), Number(2, inverse_bits)
        summing, partials, parts = _partials(problem, config, inverse, scratch)
        results = {"log_probs_ptr": Buffer(torch.float32, 3), "normalisers_ptr": Buffer(torch.float32, 4)}
        given = {"indices_ptr": Buffer(self.indices.dtype, 1), "partials_ptr": partials, "inverse_temperature": inverse}
        return Plan(config, (summing, self._gathering(self.indices, parts, **given, **results)), scratch.nbytes)

    def constant_results(self) -> Sequence[int]:
        return (1,)

    def saved(self, operands: Operands, results: Sequence[Any]) -> Saved:
        return (*operands[:2], results[1]), operands[2:]

    @property
    def k(self) -> int:
        return self.indices.shape[-1]

    @classmethod
    def from_words(cls, first: TensorSpec, **fields: Any) -> "GatherLogSoftmax":
        return cls(first, contiguous((*first.shape[:-1], fields["k"]), torch.int64))

    def other_inputs(self, first: Tensor) -> Sequence[Any]:
        return [data.random_indices(self.indices.shape, first.shape[-1], first.device), 1.0]

    def baseline(self, *inputs: Any) -> Sequence[Tensor]:
        return (inputs[0].float().log_softmax(-1).gather(-1, inputs[1]),)


def _gathered(logits: Tensor, indices: Tensor, temperature: float) -> tuple[Tensor, Tensor]:
    """A normaliser is (-inf, 0) for a row that is all -inf, and NaN for one that holds NaN or +inf."""
    logits, indices = logits.float(), indices.long()
    peak = logits.detach().amax(-1, keepdim=True)
    below = (logits - peak) / temperature
    total = below.exp().sum(-1, keepdim=True)
    is_class = (indices >= 0) & (indices < logits.shape[-1])
    log_probs = (below.gather(-1, indices * is_class) - total.log()).masked_fill(~is_class, -torch.inf)
    total = total.detach().masked_fill(peak == -torch.inf, 0)
    return log_probs.contiguous(), torch.cat([peak.where(total >= 0, torch.nan), total], -1).contiguous()


def _partials(whole: Pass, config: Stream, inverse_temperature: Number, scratch: Scratch) -> tuple[Launch, Buffer, int]:
    """The launch, the partials, and how many of them a row has."""
    programs, per_row, common = whole.segments(config)
    partials = scratch.take(torch.float32, 2 * whole.rows.total * per_row)
    common |= {"logits_ptr": buffer_of(whole.dtype, 0, whole.rows), "partials_ptr": partials, "src": whole.rows}
    return (
        launch(partials_kernel, programs, config.warps, common, inverse_temperature=inverse_temperature),
        partials,
        per_row,
    )
