"""A traced call, split into the host's part and the kernel's."""

import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import fx
from torch.utils import _pytree as pytree

from triton_ops.ops.chain.program import Instruction, Program
from triton_ops.ops.chain.symbols import Symbol
from triton_ops.ops.chain.tracing import Tracer
from triton_ops.ops.checks import NUMBER_TYPES

_Picker = Callable[[Sequence[Any]], Sequence[Any]]


class _HostStep(NamedTuple):
    function: Callable[..., Any]
    pick_arguments: _Picker
    is_guard: bool
    expected: Any  # a guard's value, or any other number's type. None for a tensor


class Trace:
    """Values are numbered: the call's arguments, the constants, the host's steps, and last the program's results."""

    def __init__(self, name: str, tracer: Tracer, returned: Any) -> None:
        leaves, self._structure = pytree.tree_flatten(returned)
        outputs = [_output(tracer, leaf) for leaf in leaves]
        nodes: dict[str, list[fx.Node]] = {"placeholder": [], "call_function": [], "call_method": []}
        for node in tracer.graph.nodes:
            nodes[node.op].append(node)
        arguments, on_host, steps = nodes.values()
        self.program = _program(name, [*arguments, *on_host], steps, outputs)

        used = [*outputs, *(each for node in on_host for each in node.args)]
        self._constants = [each for each in used if not isinstance(each, fx.Node)]
        keys = [*map(_key, (*arguments, *self._constants, *on_host)), *self.program.results]
        positions = {key: position for position, key in enumerate(keys)}

        def picker(keys: Any) -> _Picker:
            return _picker([positions[key] for key in keys])

        self._host_steps = [_host_step(node, picker(map(_key, node.args))) for node in on_host]
        self.pick_operands, self._pick_outputs = picker(self.program.operands), picker(map(_key, outputs))
        self._is_single = self._structure.is_leaf()
        self._is_tuple = type(returned) is tuple and all(map(pytree.tree_is_leaf, returned))

    def host_values(self, arguments: Sequence[Any]) -> list[Any] | None:
        """None if the function would go another way with these numbers."""
        values = [*arguments, *self._constants]
        for function, pick_arguments, is_guard, expected in self._host_steps:
            value = function(*pick_arguments(values))
            if expected is not None and (value if is_guard else type(value)) != expected:
                return None
            values.append(value)
        return values

    def returned(self, host_values: list[Any], results: Sequence[torch.Tensor]) -> Any:
        leaves = self._pick_outputs((*host_values, *results))
        if self._is_single:
            return leaves[0]
        return leaves if self._is_tuple else pytree.tree_unflatten(leaves, self._structure)


def _output(tracer: Tracer, leaf: Any) -> Any:
    if isinstance(tracer.checked(leaf), Symbol):
        return leaf.node
    if leaf is not None and type(leaf) not in NUMBER_TYPES:
        raise TypeError(
            f"the function must return tensors, alone or in a tuple, list or dict, not {type(leaf).__name__}"
        )
    return leaf


def _program(name: str, given: Sequence[fx.Node], steps: Sequence[fx.Node], outputs: Sequence[Any]) -> Program:
    instructions = {
        node.name: Instruction(str(node.target), fx.map_arg(node.args, lambda each: each.name))  # type: ignore[arg-type]
        for node in steps
    }
    results = [key for key in dict.fromkeys(map(_key, outputs)) if key in instructions]
    dtypes = {node.name: node.meta["layout"].dtype for node in (*given, *steps) if "layout" in node.meta}
    operands = sorted((node.name for node in given), key=lambda each: each not in dtypes)
    return Program(name, operands, instructions, results, dtypes).only(results)


def _key(value: Any) -> Any:
    """Constants go by identity, as 0, 0.0 and -0.0 are equal."""
    return value.name if isinstance(value, fx.Node) else id(value)


def _host_step(node: Any, pick_arguments: _Picker) -> _HostStep:
    if "required" in node.meta:
        return _HostStep(node.target, pick_arguments, True, node.meta["required"])
    return _HostStep(node.target, pick_arguments, False, type(node.meta["example"]) if "example" in node.meta else None)


def _picker(positions: Sequence[int]) -> _Picker:
    """It always gives a tuple, which `itemgetter` alone does not."""
    return (
        operator.itemgetter(*positions) if len(positions) > 1 else lambda values: tuple(values[at] for at in positions)
    )
