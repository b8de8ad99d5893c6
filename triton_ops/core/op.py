"""An op's one description. Its checks, its way in, its registration with torch and its transforms all follow from it.

A subclass has a field for each argument of its schema. An instance stands for a call without its values: all that a
plan depends on. The fields with a *role* are the operands, and the others are options:

    input: TensorSpec = rows()   # a tensor
    fill: Any = runtime()        # a Python number that reaches the kernel as an argument, so any value shares the plan
    k: int                       # an option

A plan's operands are the call's, and then its results.
"""

import enum
import functools
import struct
from collections.abc import Callable, Sequence
from dataclasses import MISSING, field, replace
from typing import Any, ClassVar, Literal, NamedTuple, NoReturn

import torch
from torch import Tensor

from triton_ops.core import execution
from triton_ops.core.checks import as_choice, check_beside, check_device, check_tensor
from triton_ops.core.device import Gpu, gpu_of, runs_kernels
from triton_ops.core.plan import Plan
from triton_ops.core.tensors import TensorSpec

Operands = Sequence[Any]  # tensors, Python numbers, and None for an absent tensor
Options = tuple[Any, ...]
Run = Callable[..., Any]  # from the operands to a tuple of results
Output = TensorSpec | torch.dtype  # a bare dtype is a result that was not asked for: None, or to torch an empty tensor
Saved = tuple[Sequence[Tensor | None], Sequence[Any]]  # tensors, and numbers

_pack_float, _unpack_int = struct.Struct("f").pack, struct.Struct("i").unpack


class Role(enum.Enum):
    """It tells `vmap` and DTensors which tensors go with the first operand's rows."""

    ROWS = enum.auto()  # has those rows along `dim`, with any length
    PER_ROW = enum.auto()  # has a value for each row, or broadcasts to that
    TABLE = enum.auto()  # serves all rows
    RUNTIME = enum.auto()


def rows(*, default: Any = MISSING) -> Any:
    return field(default=default, metadata={"role": Role.ROWS})


def per_row(*, default: Any = MISSING, argument: str | None = None) -> Any:
    return field(default=default, metadata={"role": Role.PER_ROW, "argument": argument})


def table(*, default: Any = MISSING, argument: str | None = None) -> Any:
    return field(default=default, metadata={"role": Role.TABLE, "argument": argument})


def runtime(*, init: Literal[False] = False) -> Any:
    return field(default=None, init=init, repr=False, metadata={"role": Role.RUNTIME})


def optional_runtime() -> Any:
    """A number that may be None. The description has its type or None, so a plan can tell whether it is there."""
    return field(default=None, metadata={"role": Role.RUNTIME, "is_optional": True})


def one_of(*choices: str, error: type[Exception] = ValueError) -> Any:
    """A string option, whose default is the first."""
    return field(default=choices[0], metadata={"check": functools.partial(as_choice, choices=choices, error=error)})


def float32_bits(value: float) -> int:
    """How a `runtime` number may travel."""
    return _unpack_int(_pack_float(value))[0]


class Parameter(NamedTuple):
    name: str
    argument: str  # its name in the public function, for messages
    role: Role | None  # None for an option
    is_optional: bool
    check: Callable[..., Any] | None  # takes the op's name, its own and a value, and returns the value to use

    @property
    def is_described(self) -> bool:
        return self.role is not Role.RUNTIME or self.is_optional


class Op:
    name: ClassVar[str]  # in `torch.ops.triton_ops`
    schema: ClassVar[str]  # once released, it may only gain arguments with defaults
    takes_any_strides: ClassVar[bool] = True  # with results whose strides do not depend on them
    results_like_first: ClassVar[tuple[int, ...]] = ()  # those that a DTensor shards as it does the first operand
    mixes_rows: ClassVar[bool] = False  # whether a row's place or value in the results depends on the other rows
    inner_results: ClassVar[tuple[int, ...]] = ()  # those that only the backward pass reads
    frees_saved: ClassVar[bool] = False  # whether `backward` gets a list, and frees a tensor by taking it out
    plain_way: ClassVar[str] = "topk and torch's own softmax"  # to the derivatives that it refuses
    # `register` works these out from the fields.
    parameters: ClassVar[tuple[Parameter, ...]]
    operand_parameters: ClassVar[tuple[Parameter, ...]]
    option_parameters: ClassVar[tuple[Parameter, ...]]
    has_typed_options: ClassVar[bool]  # ints or bools, of which 1, 1.0 and True are equal but not all allowed

    def outputs(self) -> Sequence[Output]:
        """Checks shapes and dtypes too. Sizes may be symbolic, because this also serves as the fake kernel."""
        raise NotImplementedError

    def reference(self, *operands: Any) -> Sequence[Tensor | None]:
        """The results in plain torch, with the same contract."""
        raise NotImplementedError

    def problem(self, gpu: Gpu) -> Any:
        """What a config must suit. An op that takes no config needs to know only the GPU's size."""
        return gpu.multiprocessors

    def plan(self, problem: Any, config: Any) -> Plan:
        """By `config`, or with None by the heuristic."""
        raise NotImplementedError

    def is_vacuous(self) -> bool:
        """Whether there is nothing to compute, so that the results are empty or all zeros."""
        return any(0 in each.shape for each in self.specs)

    def vacuous_results(self, *operands: Any) -> Sequence[Tensor | None]:
        """The results of a call that `is_vacuous`, or whose tensors are on the meta device."""
        return tuple([x.empty(self.device).zero_() if isinstance(x, TensorSpec) else None for x in self.outputs()])

    def check_values(self, *operands: Any) -> None:
        """Refuses a mistake in a CPU tensor's values. A kernel cannot raise without a wait, so it gives NaN instead."""

    # Derivatives are made of other ops.

    @classmethod
    def differentiable(cls, operands: Operands, options: Options) -> Sequence[int]:
        """The positions of the operands that can get a gradient."""
        return (0,)

    @classmethod
    def positions_of(cls, *operands: str) -> list[int]:
        return [at for at, each in enumerate(cls.operand_parameters) if each.name in operands]

    def constant_results(self) -> Sequence[int]:
        """The positions of the floating-point results that have no gradient."""
        return ()

    def saved(self, operands: Operands, results: Sequence[Any]) -> Saved:
        return (), ()

    def backward(self, saved: Sequence[Any], grads: Sequence[Any]) -> Sequence[Tensor | None]:
        """The gradients of the first so many operands. A result's may be None, but not all of them are."""
        self._refuse("a second derivative")

    def jvp(self, saved: Sequence[Any], tangents: Sequence[Any]) -> Sequence[Tensor | None]:
        """The tangents of the first so many results."""
        self._refuse("forward-mode differentiation")

    def _refuse(self, what: str) -> NoReturn:
        raise NotImplementedError(f"{self.name}: {what} is not supported; use {self.plain_way} for that")

    # Few ops need to change what follows.

    def wanting(self, gradients: Sequence[bool]) -> "Op":
        """The call, once it is known which operands want a gradient. Under a transform, all floats seem to."""
        named = zip((each.name for each in self.operand_parameters), gradients, strict=False)
        specs = {name: x._replace(requires_grad=is_wanted) for name, is_wanted in named if (x := self._spec_of(name))}
        return replace(self, **specs) if specs else self  # type: ignore[type-var]

    def _spec_of(self, operand: str) -> TensorSpec | None:
        return x if isinstance(x := getattr(self, operand), TensorSpec) else None

    def summed_results(self) -> Sequence[int]:
        """The positions of the results that add up over the rows, where the others have rows of their own."""
        return ()

    @classmethod
    def describe(cls, specs: Sequence[Any], options: Options) -> Any:
        """`specs` has a `TensorSpec`, a number's type or None for each operand."""
        named = zip((*cls.operand_parameters, *cls.option_parameters), (*specs, *options), strict=True)
        return cls(**{each.name: value for each, value in named if each.is_described})

    @classmethod
    def checked(cls, operands: Operands, options: Options) -> tuple[Operands, Options]:
        """Checks what needs no shapes. A call is cached by its options and their types, so it does this once."""
        first = cls.operand_parameters[0]
        for each, x in zip(cls.operand_parameters, operands, strict=True):
            if each.role is not Role.RUNTIME and not (x is None and each.is_optional):
                check_tensor(cls.name, each.argument, x)
                check_beside(cls.name, each.argument, x, first.name, x if operands[0] is None else operands[0])
        named = zip(cls.option_parameters, options, strict=True)
        return operands, tuple([each.check(cls.name, each.name, x) if each.check else x for each, x in named])

    @classmethod
    def traced(cls, tracer: Any, operands: Operands, options: Options) -> Sequence[Any]:
        """The call on the symbols of `fuse`."""
        return tracer.refuse(cls.name)

    @classmethod
    def to_schema(cls, operands: Operands, options: Options) -> Sequence[Any]:
        given, chosen = iter(operands), iter(options)
        return [next(chosen if each.role is None else given) for each in cls.parameters]

    @classmethod
    def from_schema(cls, arguments: Sequence[Any]) -> tuple[Operands, Options]:
        named = list(zip(cls.parameters, arguments, strict=True))
        return [x for each, x in named if each.role], tuple([x for each, x in named if not each.role])

    @property
    def function(self) -> str:
        """The public function that makes this call, for messages and in the store."""
        return self.name

    @property
    def operand_names(self) -> Sequence[str]:
        return [each.name for each in self.operand_parameters]

    @property
    def specs(self) -> Sequence[TensorSpec]:
        return [x for name in self.operand_names if (x := self._spec_of(name))]

    @property
    def device(self) -> torch.device:
        return self.specs[0].device

    def bind(self) -> Run:
        """Checks and plans the call, for real tensors."""
        self.outputs()  # for its checks
        check_device(self.function, self.operand_names[0], device := self.device)
        if not (is_vacuous := self.is_vacuous()):
            self.announce()
            if runs_kernels(device):
                return self.with_plan(gpu_of(device), lambda plan: execution.bind(plan, device, self.allocated()))
        if device.type == "meta" or runs_kernels(device):
            return self.vacuous_results

        def run(*operands: Any) -> Sequence[Tensor | None]:
            self.check_values(*operands)
            return (self.vacuous_results if is_vacuous else self.reference)(*operands)

        return run

    def allocated(self) -> Sequence[Output]:
        """The results that a launch must first allocate."""
        return self.outputs()

    def announce(self) -> None:
        """Called once for each plan, on any device."""

    def with_plan(self, gpu: Gpu, build: Callable[[Plan], Any]) -> Any:
        return build(self.plan(self.problem(gpu), None))
