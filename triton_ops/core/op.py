"""The description of an op. Its checks, its registration with torch and its transforms all follow from it.

A subclass has a field for each argument of its schema. An instance stands for a call without its values, which is all
that a plan depends on. The fields with a *role* are the operands, and the others are options:

    input: TensorSpec = rows()   # a tensor
    fill: Any = runtime()        # a Python number that reaches the kernel as an argument, so any value shares the plan
    k: int                       # an option

Plans and derivatives refer to the operands by those names, and to the results by `result_names`.
"""

import enum
import functools
import operator
from collections.abc import Callable, Sequence
from dataclasses import MISSING, field, replace
from typing import TYPE_CHECKING, Any, ClassVar, Literal, NamedTuple, NoReturn

import torch
from torch import Tensor
from typing_extensions import Self

from triton_ops.core import execution
from triton_ops.core.checks import as_choice, check_beside, check_device, check_tensor
from triton_ops.core.gpu import Gpu, gpu_of, runs_kernels
from triton_ops.core.plan import Buffer, Number, Plan
from triton_ops.core.tensors import VECTOR_BYTES, Rows, TensorSpec

Operands = Sequence[Any]  # tensors, Python numbers, and None for an absent tensor
Options = tuple[Any, ...]
Run = Callable[..., Any]  # from the operands to a tuple of results
Output = TensorSpec | torch.dtype  # a bare dtype is a result that was not asked for: None, or to torch an empty tensor


class Role(enum.Enum):
    """How an operand relates to the rows of the first one. `vmap` and sharding go by this."""

    ROWS = enum.auto()  # has those rows along `dim`, with any length
    PER_ROW = enum.auto()  # has a value for each row, or broadcasts to that
    TABLE = enum.auto()  # serves all rows
    RUNTIME = enum.auto()  # is a Python number
    VARIADIC = enum.auto()  # is any number of tensors and numbers, which broadcast together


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


def variadic(*, default: Any = MISSING) -> Any:
    return field(default=default, metadata={"role": Role.VARIADIC})


def one_of(*choices: str, error: type[Exception] = ValueError) -> Any:
    """A string option, whose default is the first."""
    return field(default=choices[0], metadata={"check": functools.partial(as_choice, choices=choices, error=error)})


class Parameter(NamedTuple):
    name: str
    argument: str  # its name in the public function, for messages
    role: Role | None  # None for an option
    is_optional: bool
    check: Callable[..., Any] | None  # takes the op's name, its own and a value, and returns the value to use

    @property
    def is_described(self) -> bool:
        return self.role is not Role.RUNTIME or self.is_optional


class Named(list[Any]):
    """A list whose items are also attributes. `named` makes such a class for given names."""

    __slots__ = ()
    names: ClassVar[tuple[str, ...]]

    if TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any: ...

    def release(self, name: str) -> Any:
        """Returns an item and drops this reference to it, so that a tensor can be freed early."""
        at = self.names.index(name)
        value, self[at] = self[at], None
        return value


@functools.lru_cache(maxsize=4096)
def named(names: tuple[str, ...], absent: tuple[str, ...] = ()) -> type[Named]:
    """The `absent` names give None."""
    items = {name: property(operator.itemgetter(at)) for at, name in enumerate(names)}
    return type("Named", (Named,), dict.fromkeys(absent) | items | {"names": names, "__slots__": ()})


class Op:
    name: ClassVar[str]  # in `torch.ops.triton_ops`
    schema: ClassVar[str]  # once released, it may only gain arguments with defaults
    takes_any_strides: ClassVar[bool] = True  # with results whose strides do not depend on them
    result_names: Sequence[str] = ("result",)  # for each of the `outputs`
    differentiable: ClassVar[tuple[str, ...] | None] = None  # the operands with a gradient; None means the first
    results_like_first: ClassVar[tuple[str, ...]] = ()  # are sharded as the first operand is
    inner_results: ClassVar[tuple[str, ...]] = ()  # only the backward pass reads them
    frees_saved: ClassVar[bool] = False  # whether `backward` calls `release` on what was saved
    plain_way: ClassVar[str] = "topk and torch's own softmax"  # what to use for a derivative that the op refuses
    # `register` works these out from the fields.
    parameters: ClassVar[tuple[Parameter, ...]]
    operand_parameters: ClassVar[tuple[Parameter, ...]]
    option_parameters: ClassVar[tuple[Parameter, ...]]
    has_typed_options: ClassVar[bool]  # ints or bools, of which 1, 1.0 and True are equal but not all allowed

    def outputs(self) -> Sequence[Output]:
        """Checks shapes and dtypes, and describes the results. As the fake kernel, it may get symbolic sizes."""
        raise NotImplementedError

    def reference(self, *operands: Any, **_: Any) -> Sequence[Tensor | None]:
        """Computes the results in plain torch, with the same contract."""
        raise NotImplementedError

    def problem(self, gpu: Gpu) -> Any:
        """What a config must suit. An op that takes no config needs to know only the GPU's size."""
        return gpu.multiprocessors

    def plan(self, problem: Any, config: Any) -> Plan:
        """Returns the launches for `config`, or with None for the heuristic's."""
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

    def constant_results(self) -> Sequence[str]:
        """Names the floating-point results that have no gradient."""
        return ()

    def saved(self) -> Sequence[str | None]:
        """Names the operands and results that `backward` and `jvp` read. A None, as from `only_if`, is skipped."""
        return ()

    def backward(self, saved: Named, grads: Named) -> Sequence[Tensor | None]:
        """Returns the operands' gradients, as `by_operand` lists them. Some of `grads` may be None, but not all."""
        self._refuse("a second derivative")

    def jvp(self, saved: Named, tangents: Named) -> Sequence[Tensor | None]:
        """Returns the tangents of the leading results, given those of the operands."""
        self._refuse("forward-mode differentiation")

    def _refuse(self, what: str) -> NoReturn:
        raise NotImplementedError(f"{self.name}: {what} is not supported; use {self.plain_way} for that")

    # Few ops need to change what follows.

    def wanting(self, gradients: Sequence[bool]) -> Self:
        """Returns the call with only these operands requiring a gradient. Under a transform, all floats seem to."""
        wanted = zip(self.operand_names, gradients, strict=False)
        specs = {name: x._replace(requires_grad=is_wanted) for name, is_wanted in wanted if (x := self.spec(name))}
        return replace(self, **specs) if specs else self  # type: ignore[type-var]

    @property
    def mixes_rows(self) -> bool:
        """Whether a row's position or value in the results depends on the other rows."""
        return False

    def summed_results(self) -> Sequence[str]:
        """Names the results that add up over the rows. The others have rows of their own."""
        return ()

    @classmethod
    def differentiable_positions(cls, options: Options) -> Sequence[int]:
        if cls.differentiable is None:
            return (0,)
        return [at for at, each in enumerate(cls.operand_parameters) if each.name in cls.differentiable]

    @classmethod
    def batched(cls, operands: Operands, dims: Sequence[int | None], options: Options, batch_size: int) -> Any:
        """The op's own rule for `vmap`, or None where it follows from the roles. See `batching.py`."""

    @classmethod
    def describe(cls, specs: Sequence[Any], options: Options) -> Any:
        """`specs` has a `TensorSpec`, a number's type or None for each operand."""
        pairs = zip((*cls.operand_parameters, *cls.option_parameters), (*specs, *options), strict=True)
        return cls(**{each.name: value for each, value in pairs if each.is_described})

    @classmethod
    def checked(cls, operands: Operands, options: Options) -> tuple[Operands, Options]:
        """Checks what needs no shapes. A call is cached by its options and their types, so it does this once."""
        first = cls.operand_parameters[0]
        for each, x in zip(cls.operand_parameters, operands, strict=True):
            if each.role is not Role.RUNTIME and not (x is None and each.is_optional):
                check_tensor(cls.name, each.argument, x)
                check_beside(cls.name, each.argument, x, first.name, x if operands[0] is None else operands[0])
        pairs = zip(cls.option_parameters, options, strict=True)
        return operands, tuple([each.check(cls.name, each.name, x) if each.check else x for each, x in pairs])

    @classmethod
    def to_schema(cls, operands: Operands, options: Options) -> Sequence[Any]:
        given, chosen = iter(operands), iter(options)
        return [next(chosen if each.role is None else given) for each in cls.parameters]

    @classmethod
    def from_schema(cls, arguments: Sequence[Any]) -> tuple[Operands, Options]:
        pairs = list(zip(cls.parameters, arguments, strict=True))
        return [x for each, x in pairs if each.role], tuple([x for each, x in pairs if not each.role])

    @property
    def function(self) -> str:
        """The public function that makes this call, for messages and in the store."""
        return self.name

    @functools.cached_property
    def operand_names(self) -> Sequence[str]:
        return tuple([each.name for each in self.operand_parameters])

    @functools.cached_property
    def specs(self) -> Sequence[TensorSpec]:
        return [x for name in self.operand_names if (x := self.spec(name))]

    @property
    def options(self) -> Options:
        return tuple([getattr(self, each.name) for each in self.option_parameters])

    @property
    def result(self) -> Any:
        return self.outputs()[0]

    @property
    def device(self) -> torch.device:
        return self.specs[0].device

    # Operands and results by name. One that is absent, or was not asked for, gives None.

    def position(self, name: str) -> int:
        """A plan counts the call's operands, and then its results."""
        return (*self.operand_names, *self.result_names).index(name)

    def argument(self, name: str) -> str:
        """Returns an operand's name in the public function."""
        return self.operand_parameters[self.position(name)].argument

    def spec(self, name: str) -> Any:
        found = self.outputs()[self.result_names.index(name)] if name in self.result_names else getattr(self, name)
        return found if isinstance(found, TensorSpec) else None

    def buffer(self, name: str, rows: Rows | None = None) -> Any:
        """A pointer to the tensor, with the alignment that its `rows` count on."""
        spec = self.spec(name)
        return spec and Buffer(spec.dtype, self.position(name)).aligned_for(rows)

    def pointers(self, *names: str) -> dict[str, Any]:
        """The kernels' arguments `<name>_ptr`."""
        return {f"{name}_ptr": self.buffer(name) for name in names}

    def ref(self, name: str, wide: bool = False) -> Any:
        """A pointer and a layout. With `wide`, a tensor that starts on a 16-byte boundary says so to the compiler."""
        spec = self.spec(name)
        return spec and (Buffer(spec.dtype, self.position(name), VECTOR_BYTES * (wide and not spec.offset)), spec)

    def number(self, name: str, encode: Callable[[Any], int]) -> Any:
        is_absent = self.operand_parameters[self.position(name)].is_optional and not getattr(self, name)
        return None if is_absent else Number(self.position(name), encode)

    def by_name(self, operands: Operands) -> Named:
        return named(tuple(self.operand_names))(operands)

    def by_operand(self, **gradients: Tensor | None) -> list[Tensor | None]:
        return list(map(gradients.get, self.operand_names))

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
        """Is called once for each plan, on any device."""

    def with_plan(self, gpu: Gpu, build: Callable[[Plan], Any]) -> Any:
        return build(self.plan(self.problem(gpu), None))


def only_if(is_wanted: object, value: Any) -> Any:
    return value if is_wanted else None


Picker = Callable[[Sequence[Any]], Sequence[Any]]


def picker(positions: Sequence[int]) -> Picker:
    """Returns a function that picks these items. It always gives a sequence, which `itemgetter` does not for one."""
    if len(positions) > 1:
        return operator.itemgetter(*positions)
    return operator.itemgetter(slice(positions[0], positions[0] + 1) if positions else slice(0))
