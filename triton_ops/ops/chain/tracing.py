"""Runs a function on symbols, and records what it does as an fx graph of three kinds of node.

- `placeholder`: an argument.
- `call_method`, with the name of an op: a step of the kernel.
- `call_function`: work for the host on every call, such as `1 - eps`.
"""

import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import fx

from triton_ops.ops.chain.spellings import apply_spelling, refuse
from triton_ops.ops.chain.symbols import NumberSymbol, Symbol, TensorSymbol, symbols_accepted
from triton_ops.ops.checks import ELEMENTWISE_DTYPES, as_operand, check_dtype
from triton_ops.ops.pointwise.calling import call
from triton_ops.ops.pointwise.inference import Layout, Signature, common_device, infer, signature_of
from triton_ops.ops.pointwise.table import STEPS, Op


class Tracer(fx.proxy.GraphAppendingTracer):
    def __init__(self, max_nodes: float) -> None:
        super().__init__(fx.Graph())
        self._max_nodes, self._had_grad, self._device = max_nodes, torch.is_grad_enabled(), torch.device("cpu")

    def run(self, function: Callable[..., Any], named: Sequence[tuple[str, Any]], keywords: Sequence[str]) -> Any:
        """The function's results for these arguments, of which the last are passed by `keywords`."""
        symbols = [self._placeholder(name, value) for name, value in named]
        tensors = {each.node.name: each.layout for each in symbols if isinstance(each, TensorSymbol)}
        self._device = common_device("fuse", tensors)
        count = len(symbols) - len(keywords)
        passed = dict(zip(keywords, symbols[count:], strict=True))
        for name, default in _unused_defaults(function, count, keywords).items():
            passed[name] = self._on_host(type(default), [default])  # so that passing another value compiles nothing
        with symbols_accepted(function):
            return function(*symbols[:count], **passed)

    def create_proxy(self, kind: str, target: Any, args: Any, kwargs: Any, *_: Any, **__: Any) -> Any:
        """Everything that is done to a symbol ends here."""
        if target is call:
            return self._step(*args)
        is_python = getattr(target, "__module__", None) in ("_operator", "math")
        if is_python and not any(isinstance(each, TensorSymbol | torch.Tensor) for each in args):
            return self._on_host(functools.partial(target, **kwargs) if kwargs else target, args)
        return apply_spelling(target, [self.checked(each) for each in args], kwargs)

    def guard(self, outcome_of: Callable[[Any], Any], number: NumberSymbol) -> Any:
        node = self._on_host(outcome_of, [number]).node
        node.meta["required"] = node.meta["example"]
        return node.meta["example"]

    def is_without_grad(self) -> bool:
        return self._had_grad and not torch.is_grad_enabled()

    def checked(self, value: Any) -> Any:
        if isinstance(value, torch.Tensor) or (isinstance(value, Symbol) and value.tracer is not self):
            refuse("a tensor that is no argument of the function", "Pass it in, or write a constant as a Python number")
        return value

    def _placeholder(self, name: str, value: Any) -> Any:
        node = self.graph.placeholder(name)
        signature = signature_of(value)
        if isinstance(signature, Layout):
            check_dtype("fuse", name, signature.dtype, ELEMENTWISE_DTYPES)
            rank = min(len(signature.shape), 1)  # all that a dtype can depend on
            symbol = self._tensor(node, signature._replace(shape=(1,) * rank, strides=(1,) * rank))
            symbol.is_shared = True
            return symbol
        node.meta["example"] = value
        return NumberSymbol(node, self) if signature in (bool, int, float) else value

    def _tensor(self, node: fx.Node, layout: Layout) -> TensorSymbol:
        node.meta["layout"] = layout
        return TensorSymbol(node, self)

    def _node(self, kind: str, target: Any, arguments: Sequence[Any], name: str) -> fx.Node:
        if len(self.graph.nodes) >= self._max_nodes:
            refuse(f"more than {self._max_nodes} arguments and operations", "Split the function")
        arguments = tuple(each.node if isinstance(each, Symbol) else each for each in arguments)
        return self.graph.create_node(kind, target, arguments, name=name)

    def _on_host(self, function: Callable[..., Any], arguments: Sequence[Any]) -> NumberSymbol:
        example = function(*(each.example if isinstance(each, NumberSymbol) else each for each in arguments))
        node = self._node("call_function", function, arguments, "number")
        node.meta["example"] = example
        return NumberSymbol(node, self)

    def _step(self, op: Op, operands: Sequence[Any], out: Any = None) -> TensorSymbol:
        if out is not None:
            refuse(f"out= in {op.function}", "Return the result")
        named = zip(op.operands, map(self.checked, operands), strict=True)
        operands = [each if isinstance(each, Symbol) else as_operand(op.function, name, each) for name, each in named]
        result = infer(
            op, [_signature(op, name, each) for name, each in zip(op.operands, operands, strict=True)]
        ).result
        if op.function == "select":  # the backward pass looks for `where`
            condition = self._step(STEPS[op.name.removeprefix("select_")], operands[:2])
            return self._step(STEPS["where"], [condition, *operands[2:]])
        if result.device == self._device:
            node = self._node("call_method", op.name, operands, op.function)
        else:  # on 0-d CPU tensors alone, which eager torch also computes with on the CPU
            node = self._node("call_function", lambda *values: call(op, values), operands, op.function)
        symbol = self._tensor(node, result)
        return self._step(STEPS["detach"], [symbol]) if self.is_without_grad() and op.name != "detach" else symbol


def _signature(op: Op, name: str, operand: Any) -> Signature:
    if isinstance(operand, TensorSymbol):
        return operand.layout
    return signature_of(
        as_operand(op.function, name, operand.example if isinstance(operand, NumberSymbol) else operand)
    )


def parameters_of(function: Callable[..., Any]) -> Mapping[str, inspect.Parameter]:
    return {} if inspect.isbuiltin(function) else inspect.signature(function).parameters


def _unused_defaults(function: Callable[..., Any], positional: int, keywords: Sequence[str]) -> dict[str, float]:
    return {
        name: each.default
        for position, (name, each) in enumerate(parameters_of(function).items())
        if type(each.default) in (bool, int, float) and name not in keywords
        if each.kind == each.KEYWORD_ONLY or (each.kind == each.POSITIONAL_OR_KEYWORD and position >= positional)
    }
