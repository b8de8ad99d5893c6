"""A traced call, split into the host's part and the kernel's."""

import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from triton_ops.core.autograd import signature_of
from triton_ops.core.checks import NUMBER_TYPES
from triton_ops.core.compat import pytree
from triton_ops.core.symbol import Symbol
from triton_ops.ops.elementwise.program import Instruction, Program
from triton_ops.ops.fuse.symbols import Node
from triton_ops.ops.fuse.tracing import Tracer

_Picker = Callable[[Sequence[Any]], Sequence[Any]]


class _HostStep(NamedTuple):
    function: Callable[..., Any]
    pick_arguments: _Picker
    describe: Callable[[Any], Any]
    expected: Any  # what `describe` must say of the value. None for a tensor


class Trace:
    """Values are numbered: the call's arguments, the constants, the host's steps, and last the program's results."""

    def __init__(self, name: str, tracer: Tracer, returned: Any) -> None:
        leaves, self._structure = pytree.tree_flatten(returned)
        outputs = [_output(tracer, leaf) for leaf in leaves]
        arguments = [node for node in tracer.nodes if node.target is None]
        on_host = [node for node in tracer.nodes if callable(node.target)]
        steps = [node for node in tracer.nodes if isinstance(node.target, str)]
        self.program = _program(name, [*arguments, *on_host], steps, outputs)
        self.steered_by = _steering(arguments, on_host)

        used = [*outputs, *(each for node in on_host for each in node.arguments)]
        self._constants = [each for each in used if not isinstance(each, Node)]
        keys = [*map(_key, (*arguments, *self._constants, *on_host)), *self.program.results]
        positions = {key: position for position, key in enumerate(keys)}

        def by_keys(keys: Any) -> _Picker:
            return picker([positions[key] for key in keys])

        self._host_steps = [_host_step(node, by_keys(map(_key, node.arguments))) for node in on_host]
        self.pick_operands, self._pick_outputs = by_keys(self.program.operands), by_keys(map(_key, outputs))
        self._is_single = self._structure.is_leaf()
        self._is_tuple = type(returned) is tuple and all(map(pytree.tree_is_leaf, returned))

    def host_values(self, arguments: Sequence[Any]) -> list[Any] | None:
        """None if the function would go another way with these numbers."""
        values = [*arguments, *self._constants]
        for function, pick_arguments, describe, expected in self._host_steps:
            value = function(*pick_arguments(values))
            if expected is not None and describe(value) != expected:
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
    if leaf is not None and signature_of(leaf) not in NUMBER_TYPES and not isinstance(leaf, np.number):
        raise TypeError(
            f"the function must return tensors, alone or in a tuple, list or dict, not {type(leaf).__name__}"
        )
    return leaf


def _program(name: str, given: Sequence[Node], steps: Sequence[Node], outputs: Sequence[Any]) -> Program:
    instructions = {
        node.name: Instruction(str(node.target), [x.name if isinstance(x, Node) else x for x in node.arguments])
        for node in steps
    }
    results = [key for key in dict.fromkeys(map(_key, outputs)) if key in instructions]
    dtypes = {node.name: node.layout.dtype for node in (*given, *steps) if node.layout}
    operands = sorted((node.name for node in given), key=lambda each: each not in dtypes)
    return Program(name, operands, instructions, results, dtypes).only(results)


def _steering(arguments: Sequence[Node], on_host: Sequence[Node]) -> list[str]:
    """The arguments whose values the guards depend on."""
    needed: set[Node] = set()
    for node in reversed(on_host):
        if node.is_guard or node in needed:
            needed.update(each for each in node.arguments if isinstance(each, Node))
    return [node.name for node in arguments if node in needed]


def _key(value: Any) -> Any:
    """Constants go by identity, as 0, 0.0 and -0.0 are equal."""
    return value.name if isinstance(value, Node) else id(value)


def _host_step(node: Any, pick_arguments: _Picker) -> _HostStep:
    """A guard's value is compared as text, which tells 0.0 from -0.0 and takes a NaN for itself."""
    describe: Any = repr if node.is_guard else type
    return _HostStep(node.target, pick_arguments, describe, None if node.layout else describe(node.example))


def picker(positions: Sequence[int]) -> _Picker:
    """It always gives a sequence, which `itemgetter` does not for one position."""
    if len(positions) > 1:
        return operator.itemgetter(*positions)
    return operator.itemgetter(slice(positions[0], positions[0] + 1) if positions else slice(0))
