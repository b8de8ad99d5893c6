"""A single elementwise op: a chain of one step, which can also be tuned, and can write to an `out`."""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from triton_ops.core.autograd import describe
from triton_ops.core.checks import ELEMENTWISE_DTYPES, as_operand, check_dense, check_dtype
from triton_ops.core.compat import is_watched
from triton_ops.core.device import Gpu
from triton_ops.core.entry import call, prepare, prepared
from triton_ops.core.memory import keys_of
from triton_ops.core.op import Operands, Options, Run
from triton_ops.core.out import check_writable, refuse_autograd, resize_out
from triton_ops.core.plan import Plan
from triton_ops.core.registration import register
from triton_ops.core.strides import is_dense
from triton_ops.core.symbol import Symbol
from triton_ops.core.tensors import TensorSpec, spec_of
from triton_ops.ops.elementwise import reference, words
from triton_ops.ops.elementwise.chain import Chain, Fuse
from triton_ops.ops.elementwise.configs import Config, Traversal, traversal_of
from triton_ops.ops.elementwise.derivatives import DERIVATIVES
from triton_ops.ops.elementwise.inference import Inferred, Signature, infer
from triton_ops.ops.elementwise.planning import plan_elementwise
from triton_ops.ops.elementwise.primitives import PRIMITIVES, PUBLIC, Primitive
from triton_ops.ops.elementwise.program import Instruction, Program
from triton_ops.ops.elementwise.space import ELEMENTWISE
from triton_ops.ops.elementwise.values import cast
from triton_ops.tuning import data, verify
from triton_ops.tuning.notation import Flags
from triton_ops.tuning.tunable import Tunable

_SLOTS = 4
_ULPS = 2  # of `pow` and `atan2`
_GRADIENT_ULPS = 8  # those two, counted in a finer binade, and then the formula's own products


def apply(name: str, operands: Operands, out: Tensor | None = None) -> Tensor:
    """The primitive of this name."""
    return call(Pointwise, operands, (name,))[0] if out is None else _apply_into(PRIMITIVES[name], operands, out)


# The `f` of the derivatives' formulas.
EACH_OP = SimpleNamespace(**{name: lambda *operands, name=name: apply(name, operands) for name in PRIMITIVES})


@register
class Pointwise(Chain, Tunable):
    primitive: str
    operands: tuple[Signature, ...]
    out: TensorSpec | None = None  # one more operand, in place of the result

    name, family, space, words = "pointwise", "elementwise", ELEMENTWISE, (words.OPERAND,)
    # A schema has no type for "tensor or number", so each operand has two arguments, of which one is None.
    schema = f"(str op, {', '.join(f'Tensor? tensor{slot}, Scalar? number{slot}' for slot in range(_SLOTS))}) -> Tensor"

    @functools.cached_property
    def inferred(self) -> Sequence[Inferred]:
        return [infer(PRIMITIVES[self.primitive], self.operands)]

    @functools.cached_property
    def program(self) -> Program:  # type: ignore[override]
        named = zip((*self.operand_names, "result"), (*self.operands, self.inferred[0].result), strict=True)
        dtypes = {name: each.dtype for name, each in named if isinstance(each, TensorSpec)}
        return Program.of_one_step(self.function, Instruction(self.primitive, self.operand_names), dtypes)

    @property
    def function(self) -> str:
        return PRIMITIVES[self.primitive].function

    @property
    def operand_names(self) -> Sequence[str]:
        return PRIMITIVES[self.primitive].operands

    def outputs(self) -> list[TensorSpec]:
        return [self.out] if self.out else super().outputs()

    def allocated(self) -> list[TensorSpec]:
        return [] if self.out else self.outputs()

    def takes_config(self) -> bool:
        return self.primitive in PUBLIC

    def problem(self, gpu: Gpu) -> Traversal:
        value = cast(self.inferred[0].value, self.result.dtype)
        return traversal_of({len(self.operands): value}, [*self.operands, self.result])

    def plan(self, problem: Traversal, config: Config | None) -> Plan:
        return plan_elementwise(problem, config)

    def reference(self, *operands: Any) -> Sequence[Tensor]:
        return (operands[-1].copy_(super().reference(*operands[:-1])[0]),) if self.out else super().reference(*operands)

    def bind(self) -> Run:
        run = super().bind()
        if not self.out or self.is_vacuous() or self.device.type == "meta":
            return run
        check_overlap = _overlap_check(self, self.out)

        def run_into(*operands: Any) -> None:
            check_overlap(operands)
            run(*operands)
            torch.autograd.graph.increment_version(operands[-1])

        return run_into

    @classmethod
    def differentiable(cls, operands: Operands, options: Options) -> Sequence[int]:
        formulas = DERIVATIVES.get(options[0], ())
        return [at for at, name in enumerate(PRIMITIVES[options[0]].operands) if name in formulas]

    @classmethod
    def describe(cls, specs: Sequence[Any], options: Options) -> "Pointwise":
        count = len(PRIMITIVES[options[0]].operands)
        return cls(options[0], tuple(specs[:count]), *specs[count:])

    @classmethod
    def checked(cls, operands: Operands, options: Options) -> tuple[Operands, Options]:
        primitive = PRIMITIVES[options[0]]
        named = zip(primitive.operands, operands, strict=True)
        return [as_operand(primitive.function, name, x) for name, x in named], options

    @classmethod
    def traced(cls, tracer: Any, operands: Operands, options: Options) -> Sequence[Any]:
        return (tracer.step(PRIMITIVES[options[0]], operands),)

    @classmethod
    def to_schema(cls, operands: Operands, options: Options) -> Sequence[Any]:
        slots: list[Any] = [None] * (2 * _SLOTS)
        for position, x in enumerate(operands):
            slots[2 * position + (not isinstance(x, Tensor))] = x
        return options[0], *slots

    @classmethod
    def from_schema(cls, arguments: Sequence[Any]) -> tuple[Operands, Options]:
        return [x for x in arguments[1:] if x is not None], (arguments[0],)

    @classmethod
    def functions(cls) -> Mapping[str, str]:
        return words.FUNCTIONS

    @classmethod
    def from_flags(cls, name: str, flags: Flags) -> list["Pointwise"]:
        return [cls(*fields) for fields in words.parse(name, flags)]

    def __str__(self) -> str:
        return words.line_of(PRIMITIVES[self.primitive], self.operands, self.out, self.result)

    @property
    def elements(self) -> int:
        return math.prod(self.result.shape)

    @property
    def is_rounded(self) -> bool:
        return self.function in ("pow", "atan2") and self.result.dtype.is_floating_point

    @property
    def differentiated(self) -> Sequence[int]:
        """No tolerance suits a sum of rounded terms, which may cancel."""
        wanted = () if self.out or self.primitive == "floor_divide" else self.differentiable((), (self.primitive,))
        tensors = {
            at: x for at in wanted if isinstance(x := self.operands[at], TensorSpec) and x.dtype.is_floating_point
        }
        return [at for at, x in tensors.items() if x.shape == self.result.shape or not self.is_rounded]

    def make_inputs(self, kind: str, device: torch.device) -> list[Any]:
        numbered = enumerate(self.operands)
        inputs = [x(2) if isinstance(x, type) else data.filled(x, kind, 0, device, seed) for seed, x in numbered]
        if self.function == "pow" and isinstance(base := inputs[0], Tensor) and base.is_floating_point():
            data.without_repeats(base).abs_()  # or half of the results would be NaN
        return inputs

    def ours(self, *inputs: Any) -> Sequence[Tensor]:
        return (apply(self.primitive, inputs, **self._fresh_out(inputs)),)

    def baseline(self, *inputs: Any) -> Sequence[Tensor]:
        return (reference.in_torch(self.primitive)(*inputs, **self._fresh_out(inputs)),)

    def _fresh_out(self, inputs: Sequence[Any]) -> dict[str, Tensor]:
        return {"out": self.out.empty(next(x.device for x in inputs if isinstance(x, Tensor)))} if self.out else {}

    def expected(self, *inputs: Any) -> Sequence[Tensor]:
        return (reference.pointwise(self.primitive, *inputs).to(self.result.dtype),)

    def is_right(self, result: Tensor, expected: Tensor) -> bool:
        return verify.has_same_bits(result, expected) or verify.is_within_ulps(
            result, expected, _ULPS * self.is_rounded
        )

    def is_right_gradient(self, result: Tensor, expected: Tensor) -> bool:
        is_near = self.is_rounded and verify.is_within_ulps(result, expected, _GRADIENT_ULPS)
        return is_near or verify.has_same_values(result, expected)


@torch.library.impl("triton_ops::fuse", "Batched")
def _run_in_steps(*arguments: Any) -> list[Tensor]:
    """For the batches of `is_grads_batched`. torch loops over those for any op but one that takes a list."""
    operands, (program,) = Fuse.from_schema(arguments)
    return program.evaluate(operands, lambda name, *given: apply(name, given))


def _apply_into(primitive: Primitive, operands: Operands, out: Any) -> Tensor:
    keys = None if is_watched() else keys_of((*operands, out))
    if keys and (run := prepared(Pointwise, keys, (primitive.name,))):  # only a call that passed the checks is cached
        run(*operands, out)
        return out
    for x in operands:
        if isinstance(x, Symbol):
            x.tracer.refuse(f"out= in {primitive.function}", "Return the result")
    operands, options = Pointwise.checked(operands, (primitive.name,))
    if not isinstance(out, Tensor):
        raise TypeError(f"{primitive.function}: out must be a Tensor, not {type(out).__name__}")
    check_dense(primitive.function, "out", out)
    if out.requires_grad or primitive.name in DERIVATIVES:
        refuse_autograd(
            primitive.function, [out, *(operands[at] for at in Pointwise.differentiable(operands, options))]
        )
    if is_watched() or (keys := keys_of((*operands, out), may_record=False)) is None:
        result = apply(primitive.name, operands)
        _prepare_out(primitive.function, operands, out, spec_of(result))
        return out.copy_(result)
    if _prepare_out(primitive.function, operands, out, describe(Pointwise, operands, options).result):
        return _apply_into(primitive, operands, out)
    prepare(Pointwise, keys, options)(*operands, out)
    return out


def _prepare_out(function: str, operands: Operands, out: Tensor, result: TensorSpec) -> bool:
    """Checks that `out` can take the result, and says whether it had to be resized."""
    check_dtype(function, "out", out.dtype, ELEMENTWISE_DTYPES)
    check_writable(function, "out", out, result.device)
    if out.dtype != result.dtype and (function in ("where", "select") or not torch.can_cast(result.dtype, out.dtype)):
        raise RuntimeError(f"{function}: the result has dtype {result.dtype}, which can't be cast to out's {out.dtype}")
    if out.shape == result.shape:
        return False
    if any(operand is out for operand in operands):
        shapes = f"its shape {list(out.shape)} doesn't match the broadcast shape {list(result.shape)}"
        raise RuntimeError(f"{function}: out is also an operand, and {shapes}")
    resize_out(function, out, result.shape, result.strides)
    return True


def _overlap_check(described: Pointwise, out: TensorSpec) -> Callable[[Operands], None]:
    """As in torch, `out` may be an operand but not part of one, and tensors with gaps are not examined."""

    def extent(tensor: TensorSpec) -> int:
        """Bytes, for a tensor that can be examined."""
        examined = tensor.device == out.device and is_dense(tensor.shape, tensor.strides)
        return math.prod(tensor.shape) * tensor.dtype.itemsize if examined else 0

    out_bytes = extent(out)
    suspects = [
        (position, nbytes, nbytes == out_bytes and tensor.strides == out.strides)
        for position, tensor in enumerate(described.operands)
        if out_bytes and isinstance(tensor, TensorSpec) and (nbytes := extent(tensor))
    ]

    def check(operands: Operands) -> None:
        start = operands[-1].data_ptr()
        for position, nbytes, alike in suspects:
            distance = start - operands[position].data_ptr()
            if -out_bytes < distance < nbytes and not (alike and distance == 0):
                name = described.operand_names[position]
                raise RuntimeError(
                    f"{described.function}: out and {name} overlap in part; clone {name} before the call"
                )

    return check
