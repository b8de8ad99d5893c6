"""The elementwise ops for the config store: a call as text, its key, and which configs are legal."""

import itertools
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from triton_ops.configs import notation
from triton_ops.configs.notation import Flags, TensorSpec
from triton_ops.configs.space import Call, Key, Space, malformation
from triton_ops.ops.checks import ELEMENTWISE_DTYPES, check_dtype
from triton_ops.ops.pointwise.configs import Config, Flat, Problem, Tiled, problem_of
from triton_ops.ops.pointwise.inference import Inferred, Layout, Signature, infer
from triton_ops.ops.pointwise.planning import plan_pointwise
from triton_ops.ops.pointwise.table import OPS, Op
from triton_ops.ops.pointwise.values import cast
from triton_ops.runtime.device import INTERPRETED, WARP
from triton_ops.runtime.plan import Buffer

_NUMBERS = {"pyfloat": float, "pyint": int, "pybool": bool}
_COMPARISONS = frozenset(("eq", "ne", "gt", "ge", "lt", "le"))
_MOST_PER_THREAD = 64
_OPERAND_SHAPE = re.compile("=([1-9][0-9]*(?:x[0-9]+)*)")


@dataclass(frozen=True)
class PointwiseCall:
    """An operand is a tensor or the type of a Python number."""

    name: str  # in `OPS`
    operands: tuple[TensorSpec | type, ...]
    out: TensorSpec | None = None

    @property
    def op(self) -> str:
        return OPS[self.name].function

    @property
    def result(self) -> TensorSpec:
        return self.out or _spec_of(self._infer().result)

    def __str__(self) -> str:
        named = dict(zip(OPS[self.name].operands, self.operands, strict=True), **{"out": self.out} if self.out else {})
        tensors = [each for name, each in named.items() if isinstance(each, TensorSpec) and name != "condition"]
        dtype = tensors[0].dtype if tensors else torch.float32
        usual = notation.contiguous(self.result.shape, dtype)
        words = [f"{self.name} --shape {usual.layout} --dtype {notation.dtype_name(dtype)}"]
        for name, operand in named.items():
            if (text := _operand_text(operand, _usual_operand(name, usual))) or name == "out":
                words.append(f"--operand {name}={text or usual.layout}")
        return " ".join(words)

    def problem(self, multiprocessors: int) -> Problem:
        inferred = self._infer()
        result = self.out or _spec_of(inferred.result)
        return problem_of([cast(inferred.value, result.dtype)], list(map(_signature, (*self.operands, result))))

    def _infer(self) -> Inferred:
        return infer(OPS[self.name], list(map(_signature, self.operands)))


def call_of(op: Op, signatures: Sequence[Signature], result: Layout, is_given: bool) -> PointwiseCall:
    """`is_given` says that `result` is the caller's `out`."""

    def operand(signature: Signature) -> TensorSpec | type:
        if isinstance(signature, type):
            return signature
        if signature.device != result.device:  # a 0-d CPU tensor is passed as a number
            return type(torch.zeros((), dtype=signature.dtype, device="cpu").item())
        return _spec_of(signature)

    return PointwiseCall(op.name, tuple(map(operand, signatures)), _spec_of(result) if is_given else None)


def _spec_of(tensor: Layout) -> TensorSpec:
    offset = tensor.misalignment // tensor.dtype.itemsize
    return TensorSpec(tuple(tensor.shape), tuple(tensor.strides), tensor.dtype, offset)


def _signature(operand: TensorSpec | type) -> Signature:
    """Meta tensors are planned as for a GPU."""
    if isinstance(operand, type):
        return operand
    device = torch.device("cpu" if INTERPRETED else "meta")
    return Layout(operand.shape, operand.strides, operand.dtype, device, operand.offset * operand.dtype.itemsize)


def _usual_operand(name: str, usual: TensorSpec) -> TensorSpec | type:
    """What an operand is when no `--operand` describes it."""
    if name == "alpha":
        return int
    return usual._replace(dtype=torch.bool) if name == "condition" else usual


def _operand_text(operand: TensorSpec | type, usual: TensorSpec | type) -> str:
    """Only what is unusual."""
    if isinstance(operand, type):
        return "" if operand is usual else f"py{operand.__name__}"
    parts = [operand.layout, notation.dtype_name(operand.dtype)]
    usual_parts = [] if isinstance(usual, type) else [usual.layout, notation.dtype_name(usual.dtype)]
    return ":".join(part for part in parts if part not in usual_parts)


def _parse_operand(name: str, text: str, usual: TensorSpec) -> TensorSpec | type:
    if text in _NUMBERS:
        if name in ("condition", "out"):
            raise ValueError(f"--operand {name} must be a tensor, not {text}")
        return _NUMBERS[text]
    if name == "alpha":
        raise ValueError(f"--operand alpha must be one of {', '.join(_NUMBERS)}, not {notation.quoted(text)}")
    layout, _, dtype_text = (part.strip() for part in text.partition(":"))
    if layout[:1].isalpha() and not dtype_text:
        layout, dtype_text = usual.layout, layout
    flag, usual_dtype = f"--operand {name}", torch.bool if name == "condition" else usual.dtype
    return notation.parse_tensor(flag, layout, notation.parse_dtype(flag, dtype_text) if dtype_text else usual_dtype)


def _calls_of(name: str, flags: Flags) -> list[Call]:
    op = OPS.get("select_gt" if name == "select" else name)
    if op is None:
        raise ValueError(f"{notation.quoted(name)} is not an elementwise op")
    notation.check_flags(name, flags, ("shape",), ("dtype", "operand"))
    described: dict[str, str] = {}
    for text in flags.get("operand", ()):
        operand, equals, description = (part.strip() for part in text.partition("="))
        if not equals or operand not in (*op.operands, "out") or operand in described:
            names = ", ".join((*op.operands, "out"))
            raise ValueError(f"--operand must be NAME=TEXT, once for each of {names}, not {notation.quoted(text)}")
        described[operand] = description
    return [_checked_call(op, usual, described) for usual in notation.parse_tensors(flags)]


def _checked_call(op: Op, usual: TensorSpec, described: dict[str, str]) -> PointwiseCall:
    parsed = {name: _parse_operand(name, text, usual) for name, text in described.items()}
    out = parsed.get("out")
    operands = tuple(parsed.get(name) or _usual_operand(name, usual) for name in op.operands)
    call = PointwiseCall(op.name, operands, out if isinstance(out, TensorSpec) else None)
    try:
        result = call._infer().result
        check_dtype(op.function, "out", call.result.dtype, ELEMENTWISE_DTYPES)
    except (RuntimeError, TypeError) as error:
        raise ValueError(str(error)) from None
    for shape in (result.shape, call.result.shape):
        if tuple(shape) != usual.shape:
            raise ValueError(f"--shape {usual.layout} must be the shape of the result, which is {list(shape)}")
    if not torch.can_cast(result.dtype, call.result.dtype):
        raise ValueError(f"--operand out has dtype {call.result.dtype}, which cannot take a {result.dtype} result")
    return call


def _key_of(problem: Problem) -> Key:
    tensors = [each for each in problem.arguments if isinstance(each, Buffer)]
    functions = [step.function.__name__ for step in problem.expression.steps]
    family = (
        tuple("compare" if name in _COMPARISONS else name for name in functions),
        tuple((each.dtype.itemsize, each.dtype.is_floating_point, each.alignment) for each in tensors),
        problem.flat_access(),
        problem.crossing_axis() is None,
        len(problem.sizes) == 1 or problem.sizes[0] % problem.vector == 0,
    )
    return Key(family, (problem.numel, problem.sizes[0]), (tuple(each.dtype for each in tensors), tuple(functions)))


def _outline(shape: tuple[int, ...], k: int, words: str) -> Key | None:
    """Axes run together for as long as each operand is broadcast along all of them or along none."""
    parts, full = _OPERAND_SHAPE.split(words), []
    for text in parts[1::2]:
        sizes = list(map(int, text.split("x")))
        if len(sizes) > len(shape) or any(
            own not in (1, size) for own, size in zip(sizes[::-1], shape[::-1], strict=False)
        ):
            return None
        full.append((False,) * (len(shape) - len(sizes)) + tuple([size > 1 for size in sizes]))
    axes = [([each[axis] for each in full], size) for axis, size in enumerate(shape) if size > 1]
    fastest = math.prod([size for _, size in itertools.takewhile(lambda axis: axis[0] == axes[-1][0], axes[::-1])])
    return Key((*parts[::2], *full, *[text.count("x") for text in parts[1::2]]), (math.prod(shape), fastest))


def _objection(config: Config, problem: Problem) -> str | None:
    """A legal config is exact and compiles in seconds."""
    if fault := malformation(config):
        return fault
    extents = (config.block,) if isinstance(config, Flat) else (config.width, config.height)
    if min(extents) < 16:
        return "a block must be at least 16 elements each way"
    if math.prod(extents) > _MOST_PER_THREAD * WARP * config.warps:
        return f"it gives each thread more than {_MOST_PER_THREAD} elements; it needs more warps or a smaller block"
    if isinstance(config, Tiled) and len(problem.sizes) < 2:
        return "the tensors are dense, so there are no two axes to tile"
    return None


POINTWISE = Space(
    revision=1,
    algorithms=(Flat, Tiled),
    weights=(0.5, 0.25),  # the elements, and those along the fastest axis; the kernels are compiled for neither
    calls_of=_calls_of,
    key_of=_key_of,
    objection=_objection,
    plan=plan_pointwise,
    outline=_outline,
)
