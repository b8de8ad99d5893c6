"""A chain of elementwise ops as a value, and as the text that stands for it in a compiled or exported graph."""

import functools
import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch

from triton_ops.core.checks import NUMBER_TYPES
from triton_ops.core.tensors import OperandSpec, TensorSpec, dtype_name
from triton_ops.ops.elementwise.ir.inference import Inferred, Source, infer, tier_of
from triton_ops.ops.elementwise.ir.primitives import PRIMITIVES
from triton_ops.ops.elementwise.ir.values import Literal


class Instruction(NamedTuple):
    op: str  # in `PRIMITIVES`
    arguments: Sequence[str | float]  # the name of an operand or of an earlier step, or a number

    @property
    def names(self) -> list[str]:
        return [each for each in self.arguments if isinstance(each, str)]

    def arguments_from(self, values: Mapping[str, Any]) -> list[Any]:
        return [values[each] if isinstance(each, str) else each for each in self.arguments]


@dataclass(frozen=True, eq=False)
class Program:
    """A chain of steps. It holds for one dtype of each operand, and for any shapes, strides and numbers."""

    function: str  # for messages
    operands: Sequence[str]  # a traced program has its tensors first
    steps: Mapping[str, Instruction]
    results: Sequence[str]  # distinct steps
    dtypes: Mapping[str, torch.dtype]  # of the tensors and the steps

    @functools.cached_property
    def text(self) -> str:
        dtypes = {name: dtype_name(dtype) for name, dtype in self.dtypes.items()}
        return json.dumps([self.function, self.operands, self.steps, self.results, dtypes])

    @functools.cached_property
    def tensors(self) -> list[str]:
        return [name for name in self.operands if name in self.dtypes]

    @staticmethod
    def of_one_step(function: str, step: Instruction, dtypes: Mapping[str, torch.dtype]) -> "Program":
        return parse(Program(function, step.names, {"result": step}, ["result"], dtypes).text)

    def needed_for(self, names: Iterable[str]) -> set[str]:
        """These values, and all that they are computed from."""
        needed = set(names)
        for name in reversed(list(self.steps)):
            if name in needed:
                needed.update(self.steps[name].names)
        return needed

    def depending_on(self, names: Iterable[str]) -> set[str]:
        """These values, and all that are computed from them."""
        found = set(names)
        for name, step in self.steps.items():
            if found.intersection(step.names):
                found.add(name)
        return found

    def only(self, results: Sequence[str]) -> "Program":
        """The program for these results, with no operand or step that they do not need."""
        needed = self.needed_for(results)
        steps, dtypes = ({name: each[name] for name in each if name in needed} for each in (self.steps, self.dtypes))
        operands = [name for name in self.operands if name in needed]
        return parse(Program(self.function, operands, steps, results, dtypes).text)  # type: ignore[arg-type]

    def with_constant_numbers(self, operands: Sequence[Any]) -> tuple["Program", list[Any]]:
        """The program with these Python numbers built in, and the operands that it still takes."""
        named = dict(zip(self.operands, operands, strict=True))
        others = {name: each for name, each in named.items() if type(each) not in NUMBER_TYPES}
        arguments = named | {name: name for name in (*others, *self.steps)}
        steps = {name: Instruction(step.op, step.arguments_from(arguments)) for name, step in self.steps.items()}
        return replace(self, operands=list(others), steps=steps), list(others.values())

    def evaluate(self, operands: Sequence[Any], run_step: Callable[..., Any]) -> list[Any]:
        """The results, a step at a time. `run_step` takes the name of an op and its operands."""
        values = dict(zip(self.operands, operands, strict=True))
        for name, step in self.steps.items():
            values[name] = run_step(step.op, *step.arguments_from(values))
        return [values[name] for name in self.results]


@functools.lru_cache(maxsize=4096)
def parse(text: str) -> Program:
    """The same text gives the same object, by which plans are cached."""
    function, operands, steps, results, dtypes = json.loads(text)
    instructions = {name: Instruction(*step) for name, step in steps.items()}
    return Program(function, operands, instructions, results, {name: getattr(torch, dtypes[name]) for name in dtypes})


def infer_results(program: Program, operands: Sequence[OperandSpec]) -> list[Inferred]:
    """Each step is checked, typed and laid out as it would be by itself, so it also rounds the same."""
    signatures = dict(zip(program.operands, operands, strict=True))
    sources: dict[str, Source] = {name: position for position, name in enumerate(program.operands)}
    inferred: dict[str, Inferred] = {}
    for name, step in program.steps.items():
        try:
            value, layout = infer(
                PRIMITIVES[step.op],
                [signatures[each] if isinstance(each, str) else type(each) for each in step.arguments],
                [sources[each] if isinstance(each, str) else Literal(each) for each in step.arguments],
            )
        except RuntimeError as error:
            raise type(error)(f"{program.function}: {error}. {_origins(program, name, signatures)}") from None
        signatures[name], sources[name] = layout, replace(value, tier=tier_of(layout))
        inferred[name] = Inferred(value, layout)
    return [inferred[name] for name in program.results]


def _origins(program: Program, step: str, signatures: Mapping[str, OperandSpec]) -> str:
    needed = program.needed_for([step])
    tensors = {
        name: each for name in program.operands if name in needed and isinstance(each := signatures[name], TensorSpec)
    }
    return "They come from " + ", ".join(f"{name} of shape {list(each.shape)}" for name, each in tensors.items())
