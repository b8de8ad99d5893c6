"""Runs a function on symbols, and records what it does: the kernel's steps, and the host's work, such as `1 - eps`."""

import collections
import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from triton_ops.core.autograd import may_need_gradient, operand_spec_of
from triton_ops.core.checks import ELEMENTWISE_DTYPES, NUMBER_TYPES, as_operand, check_dtype
from triton_ops.core.compat import carries_tangents, heeding_function_modes
from triton_ops.core.entry import intercept
from triton_ops.core.op import Op, Operands, Options
from triton_ops.core.tensors import OperandSpec, TensorSpec
from triton_ops.core.variadic import has_out
from triton_ops.ops.elementwise.calls import apply
from triton_ops.ops.elementwise.ir.derivatives import DERIVATIVES
from triton_ops.ops.elementwise.ir.inference import common_device, infer
from triton_ops.ops.elementwise.ir.primitives import PRIMITIVES, Primitive
from triton_ops.ops.elementwise.ir.symbol import Symbol
from triton_ops.ops.elementwise.tracing.spellings import apply_spelling, no_refusal_ignored, refuse
from triton_ops.ops.elementwise.tracing.symbols import Node, NumberSymbol, TensorSymbol


class Tracer:
    """A trace that is `reused` gives the function symbols for its numbers too, and builds constants into the kernel.

    Any other serves one call. The function gets its numbers as they are, and all numbers reach the kernel as
    arguments, because any of them may differ in the next call.
    """

    def __init__(self, max_nodes: float, reused: bool = True) -> None:
        self.nodes: list[Node] = []
        self.is_reused = reused
        self._node_limit, self._max_nodes, self._names = max_nodes, max_nodes, collections.Counter[str]()
        self._had_grad, self._device, self._is_over = torch.is_grad_enabled(), torch.device("cpu"), False
        self._has_tangents = carries_tangents()

    def run(self, function: Callable[..., Any], named: Sequence[tuple[str, Any]], keywords: Sequence[str]) -> Any:
        """The function's results for these arguments, of which the last are passed by `keywords`."""
        symbols = [self._argument(name, value) for name, value in named]
        self._device = common_device("fuse", {node.name: node.layout for node in self.nodes if node.layout})
        if not self.is_reused:  # so that `a is b` holds where it would
            by_identity = {id(value): symbol for (_, value), symbol in zip(named, symbols, strict=True)}
            symbols = [by_identity[id(value)] for _, value in named]
        count = len(symbols) - len(keywords)
        passed = dict(zip(keywords, symbols[count:], strict=True))
        for name, default in _unused_defaults(function, count, keywords).items() if self.is_reused else ():
            passed[name] = self._passed(default)  # so that passing another value compiles nothing
        try:
            with no_refusal_ignored(), heeding_function_modes():
                return function(*symbols[:count], **passed)
        finally:
            self._is_over = True

    def apply(self, target: Any, arguments: Sequence[Any], keywords: Mapping[str, Any]) -> Any:
        """`target` is an operator, a function or the name of a method."""
        self._check_not_over()
        is_python = getattr(target, "__module__", None) in ("_operator", "math", "builtins")
        if not is_python or any(isinstance(each, torch.Tensor) for each in arguments):
            return apply_spelling(target, [self.checked(each) for each in arguments], keywords)
        if keywords:
            names, count, function = tuple(keywords), len(arguments), target
            target = lambda *given: function(*given[:count], **dict(zip(names, given[count:], strict=True)))  # noqa: E731
        node = self._on_host(target, (*arguments, *keywords.values()))
        if operand_spec_of(node.example) in NUMBER_TYPES or isinstance(node.example, np.number | np.bool_):
            return NumberSymbol(node, self)
        node.is_guard = True
        return node.example

    def guard(self, outcome_of: Callable[..., Any], *arguments: Any) -> Any:
        if self._is_over:  # a number that the function kept
            return outcome_of(*map(_example, arguments))
        node = self._on_host(outcome_of, arguments)
        node.is_guard = True
        return node.example

    def step(self, op: Primitive, operands: Sequence[Any]) -> TensorSymbol:
        self._check_not_over()
        operands = [self._operand(op, name, each) for name, each in zip(op.operands, operands, strict=True)]
        result = _result_of(op, torch.get_default_dtype(), *map(_signature, operands))
        if op.function == "select":  # the backward pass looks for `where`
            condition = self.step(PRIMITIVES[op.name.removeprefix("select_")], operands[:2])
            return self.step(PRIMITIVES["where"], [condition, *operands[2:]])
        # Eager torch computes on the CPU with what comes from 0-d CPU tensors alone.
        target = op.name if result.device == self._device else lambda *values: apply(op.name, values)
        node = self._add(Node(op.function, target, [*map(_node_of, operands)], result))
        symbol = TensorSymbol(node, self, result.dtype.is_floating_point and self._passes_gradient(op, operands))
        return self.step(PRIMITIVES["detach"], [symbol]) if self.is_without_grad() and op.name != "detach" else symbol

    def is_without_grad(self) -> bool:
        return self._had_grad and not torch.is_grad_enabled()

    def checked(self, value: Any) -> Any:
        if value.tracer is not self if isinstance(value, Symbol) else isinstance(value, torch.Tensor):
            refuse("a tensor that is no argument of the function", "Pass it in, or write a constant as a Python number")
        if isinstance(value, TensorSymbol) and value.needs_gradient | self._had_grad:
            value.check_history()
        return value

    def _check_not_over(self) -> None:
        if self._is_over:
            refuse("using a value that a function kept from an earlier call", "Return it from the function")

    def _passes_gradient(self, op: Primitive, operands: Sequence[Any]) -> bool:
        """Refuses where the program, which is differentiated whole or not at all, would differ from eager torch."""
        pairs, formulas = zip(op.operands, operands, strict=True), DERIVATIVES.get(op.name, ())
        if not any(name in formulas and isinstance(x, TensorSymbol) and x.needs_gradient for name, x in pairs):
            return False
        if self._has_tangents:
            if self.is_without_grad() or not carries_tangents():
                refuse("no_grad or an autograd.Function under forward-mode differentiation", "Use detach")
            return True
        if torch.is_grad_enabled() and not self._had_grad:
            refuse("enable_grad in a call that records no gradient", "Put it around the call")
        return torch.is_grad_enabled()

    def _argument(self, name: str, value: Any) -> Any:
        signature = operand_spec_of(value)
        if not isinstance(signature, TensorSpec):
            node = self._add(Node(name, example=value))
            is_number = signature in NUMBER_TYPES or isinstance(value, int | float | np.number)
            return NumberSymbol(node, self) if is_number and self.is_reused else value
        check_dtype("fuse", name, signature.dtype, ELEMENTWISE_DTYPES)
        rank = min(len(signature.shape), 1)  # all that a dtype can depend on
        node = self._add(Node(name, layout=signature._replace(shape=(1,) * rank, strides=(1,) * rank)))
        symbol = TensorSymbol(node, self, may_need_gradient(value))
        symbol.is_aliased = True
        return symbol

    def _operand(self, op: Primitive, name: str, value: Any) -> Any:
        if isinstance(self.checked(value), TensorSymbol):
            return value
        number = as_operand(op.function, name, _example(value))
        if not isinstance(value, NumberSymbol):
            return number if self.is_reused and type(number) in NUMBER_TYPES else self._passed(number)
        is_converted = type(number) is not type(value.node.example)
        return NumberSymbol(self._on_host(type(number), [value]), self) if is_converted else value

    def _passed(self, number: Any) -> NumberSymbol:
        """Makes the number an argument of the kernel, where a constant would be compiled in."""
        self._node_limit += 1
        return NumberSymbol(self._add(Node("number", lambda: number, example=number)), self)

    def _on_host(self, function: Callable[..., Any], arguments: Sequence[Any]) -> Node:
        example = function(*map(_example, arguments))
        return self._add(Node("number", function, [*map(_node_of, arguments)], example=example))

    def _add(self, node: Node) -> Node:
        if len(self.nodes) >= self._node_limit:
            refuse(f"more than {self._max_nodes} arguments and operations", "Split the function")
        self._names[node.name] += 1
        if self._names[node.name] > 1:
            node.name += f".{self._names[node.name]}"  # no argument has a dot in its name
        self.nodes.append(node)
        return node


@functools.lru_cache(maxsize=4096)
def _result_of(op: Primitive, default_dtype: torch.dtype, *signatures: OperandSpec) -> TensorSpec:
    return infer(op, signatures).result


def _example(value: Any) -> Any:
    return value.node.example if isinstance(value, NumberSymbol) else value


def _node_of(value: Any) -> Any:
    return value.node if isinstance(value, Symbol) else value


def _signature(operand: Any) -> OperandSpec:
    return operand.node.layout if isinstance(operand, TensorSymbol) else operand_spec_of(_example(operand))


def parameters_of(function: Callable[..., Any]) -> Mapping[str, inspect.Parameter]:
    return {} if inspect.isbuiltin(function) else inspect.signature(function).parameters


def _unused_defaults(function: Callable[..., Any], positional: int, keywords: Sequence[str]) -> dict[str, float]:
    return {
        name: each.default
        for position, (name, each) in enumerate(parameters_of(function).items())
        if type(each.default) in (bool, int, float) and name not in keywords
        if each.kind == each.KEYWORD_ONLY or (each.kind == each.POSITIONAL_OR_KEYWORD and position >= positional)
    }


@intercept
def _on_symbols(op: type[Op], operands: Operands, options: Options) -> Sequence[Any] | None:
    """Records a call of an elementwise op as a step of the trace, and refuses any other op."""
    for x in operands:
        if isinstance(x, Symbol):
            if op.name != "pointwise":
                refuse(op.name)
            if has_out(op, operands, options):
                refuse(f"out= in {PRIMITIVES[options[0]].function}", "Return the result")
            return (x.tracer.step(PRIMITIVES[options[0]], operands),)
    return None
