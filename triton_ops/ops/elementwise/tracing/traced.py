"""A function that is traced into programs. Each trace is split into the host's part and the kernel's."""

import functools
import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import get_default_dtype, is_autocast_enabled, is_grad_enabled

from triton_ops.core.autograd import may_need_gradient, operand_spec_of
from triton_ops.core.checks import NUMBER_TYPES, as_operand
from triton_ops.core.compat import (
    has_only_default_device,
    ignoring_function_modes,
    is_in_forward_mode,
    is_watched,
    pytree,
)
from triton_ops.core.entry import prepare
from triton_ops.core.memory import keys_of
from triton_ops.core.op import Picker, Run, picker
from triton_ops.core.registration import REGISTRY
from triton_ops.ops.elementwise.calls import run_program
from triton_ops.ops.elementwise.ir.program import Instruction, Program
from triton_ops.ops.elementwise.ir.symbol import Symbol
from triton_ops.ops.elementwise.tracing.symbolic_math import with_symbolic_math
from triton_ops.ops.elementwise.tracing.symbols import Node, NumberSymbol
from triton_ops.ops.elementwise.tracing.tracer import Tracer, parameters_of


class _HostStep(NamedTuple):
    function: Callable[..., Any]
    pick_arguments: Picker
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

        def by_keys(keys: Any) -> Picker:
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
    if leaf is not None and operand_spec_of(leaf) not in NUMBER_TYPES and not isinstance(leaf, np.number):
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


def _host_step(node: Any, pick_arguments: Picker) -> _HostStep:
    """A guard's value is compared as text, which tells 0.0 from -0.0 and takes a NaN for itself."""
    describe: Any = repr if node.is_guard else type
    return _HostStep(node.target, pick_arguments, describe, None if node.layout else describe(node.example))


CONSTANT_TYPES = frozenset((type(None), str, torch.dtype))  # each value has a trace of its own


class TooManyTraces(Exception):
    """Its arguments are the names of the numbers that keep sending the function another way."""


class Traced:
    """A function, with its traces by the kinds of its arguments, and what runs them by the arguments' layouts."""

    def __init__(
        self, function: Callable[..., Any], name: str, max_nodes: float = math.inf, max_traces: float = math.inf
    ) -> None:
        self._function, self._name, self._max_nodes, self._max_traces = function, name, max_nodes, max_traces
        self._traces: Callable[..., list[Trace]] = functools.lru_cache(maxsize=256)(lambda *kinds: [])
        self._launches: Callable[..., list[tuple[Trace, Run]]] = functools.lru_cache(maxsize=4096)(lambda *keys: [])

    def call(self, arguments: Sequence[Any], keywords: tuple[str, ...] = (), version: Hashable = None) -> Any:
        """The last arguments are passed by `keywords`. A trace serves only calls with the same `version`."""
        if not is_watched() and (keys := keys_of(arguments) or _keys_with_constants(arguments)) is not None:
            return self.call_plain(arguments, keys, keywords, version)
        if has_only_default_device():
            with ignoring_function_modes():
                if not is_watched() and (keys := keys_of(arguments) or _keys_with_constants(arguments)) is not None:
                    return self.call_plain(arguments, keys, keywords, version)
        if is_part_of_another(arguments):
            return self._inline(arguments, keywords)
        return self._run(*self._trace_for([each for _, each in self._checked(arguments, keywords)], keywords, version))

    def call_plain(
        self, arguments: Sequence[Any], keys: Sequence[Any], keywords: tuple[str, ...] = (), version: Hashable = None
    ) -> Any:
        launches = self._launches(
            keywords, version, get_default_dtype(), is_autocast_enabled(), is_grad_enabled(), *keys
        )
        for trace, run in launches:
            if (values := trace.host_values(arguments)) is not None:
                return trace.returned(values, run(*trace.pick_operands(values)))
        trace, values = self._trace_for(arguments, keywords, version)
        operands = trace.pick_operands(values)
        run = (
            prepare(REGISTRY["fuse"], keys_of(operands) or (), (trace.program,))
            if trace.program.results
            else lambda: ()
        )
        launches.append((trace, run))
        return trace.returned(values, run(*operands))

    def call_afresh(self, arguments: Sequence[Any], keywords: tuple[str, ...]) -> Any:
        """Runs the function's Python code, as eager torch would. Only the kernel is reused."""
        if is_part_of_another(arguments):
            return self._inline(arguments, keywords)
        tracer = Tracer(self._max_nodes, reused=False)
        trace = Trace(self._name, tracer, tracer.run(self._function, self._checked(arguments, keywords), keywords))
        return self._run(trace, trace.host_values(arguments) or [])

    def _inline(self, arguments: Sequence[Any], keywords: Sequence[str]) -> Any:
        has_numbers = any(isinstance(each, NumberSymbol) for each in arguments)
        function = with_symbolic_math(self._function) if has_numbers else self._function
        count = len(arguments) - len(keywords)
        return function(*arguments[:count], **dict(zip(keywords, arguments[count:], strict=True)))

    def _run(self, trace: Trace, values: list[Any]) -> Any:
        return trace.returned(values, run_program(trace.program, trace.pick_operands(values)))

    def _trace_for(
        self, arguments: Sequence[Any], keywords: tuple[str, ...], version: Hashable
    ) -> tuple[Trace, list[Any]]:
        modes = (get_default_dtype(), is_autocast_enabled(), is_grad_enabled(), is_in_forward_mode())
        traces = self._traces(keywords, version, modes, *map(_kind, arguments))
        for trace in traces:
            if (values := trace.host_values(arguments)) is not None:
                return trace, values
        if len(traces) >= self._max_traces:
            raise TooManyTraces(*traces[-1].steered_by)
        tracer, named = Tracer(self._max_nodes), self._checked(arguments, keywords)
        traces.append(Trace(self._name, tracer, tracer.run(with_symbolic_math(self._function), named, keywords)))
        return self._trace_for(arguments, keywords, version)

    @functools.cached_property
    def _declared(self) -> list[str]:
        return [name for name, each in parameters_of(self._function).items() if each.kind < each.VAR_POSITIONAL]

    def _checked(self, arguments: Sequence[Any], keywords: Sequence[str]) -> list[tuple[str, Any]]:
        """Pairs the arguments with their names. NumPy's numbers stay, as they compute in their own precision."""
        count = len(arguments) - len(keywords)
        names = [*self._declared, *(f"argument_{position}" for position in range(len(self._declared), count))][:count]
        named = []
        for name, each in zip([*names, *keywords], arguments, strict=True):
            operand = each if type(each) in CONSTANT_TYPES else as_operand(self._name, name, each)
            named.append((name, each if isinstance(each, np.number) else operand))
        return named


def is_part_of_another(arguments: Sequence[Any]) -> bool:
    """Whether another function, which calls this one, is being traced."""
    return any(isinstance(each, Symbol | torch.fx.Proxy) for each in arguments)


def _keys_with_constants(arguments: Sequence[Any]) -> list[Any] | None:
    keys = keys_of([None if type(x) in CONSTANT_TYPES else x for x in arguments])
    return keys and [x if type(x) in (str, torch.dtype) else key for x, key in zip(arguments, keys, strict=True)]


def _kind(x: Any) -> Any:
    """All that a trace depends on."""
    if isinstance(x, torch.Tensor):
        return x.dtype, x.device, x.ndim == 0, may_need_gradient(x)
    return x if type(x) in CONSTANT_TYPES else type(x)
