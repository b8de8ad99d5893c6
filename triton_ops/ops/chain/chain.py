"""A function that is called as a fused chain, by the cheapest way that is right."""

import functools
import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np
import torch
from torch.autograd import forward_ad

from triton_ops.ops.chain.eager import Run
from triton_ops.ops.chain.program import Program
from triton_ops.ops.chain.symbolic_math import with_symbolic_math
from triton_ops.ops.chain.symbols import NumberSymbol
from triton_ops.ops.chain.trace import Trace
from triton_ops.ops.chain.tracing import Tracer, may_need_gradient, parameters_of
from triton_ops.ops.checks import NUMBER_TYPES, as_operand
from triton_ops.ops.dispatch import is_observed
from triton_ops.ops.memory import address_of
from triton_ops.ops.symbol import Symbol

CONSTANT_TYPES = frozenset((type(None), str, torch.dtype))  # each value has a trace of its own

Binder = Callable[[Program, Sequence[Any]], Run]  # gives what runs a program on operands like these


class TooManyTraces(Exception):
    """Its arguments are the names of the numbers that keep sending the function another way."""


class Chain:
    """A function, with its traces by the kinds of its arguments, and their launches by the arguments' layouts."""

    def __init__(
        self,
        function: Callable[..., Any],
        name: str,
        bind: Binder,
        max_nodes: float = math.inf,
        max_traces: float = math.inf,
    ) -> None:
        self._function, self._name, self._bind = function, name, bind
        self._max_nodes, self._max_traces = max_nodes, max_traces
        self._traces: Callable[..., list[Trace]] = functools.lru_cache(maxsize=256)(lambda *kinds: [])
        self._launches: Callable[..., list[tuple[Trace, Run]]] = functools.lru_cache(maxsize=4096)(lambda *keys: [])

    def call(self, arguments: Sequence[Any], keywords: tuple[str, ...] = (), version: Hashable = None) -> Any:
        """The last arguments are passed by `keywords`. A trace serves only calls with the same `version`."""
        state = (keywords, version, torch.get_default_dtype(), torch.is_autocast_enabled(), torch.is_grad_enabled())
        keys = None if is_observed() or forward_ad._current_level >= 0 else _plain_keys(arguments)
        if keys is None:
            return self._call_with_care(arguments, state)
        launches = self._launches(state, *keys)
        for trace, run in launches:
            if (values := trace.host_values(arguments)) is not None:
                return trace.returned(values, run(trace.pick_operands(values)))
        trace, values = self._trace_for(arguments, state)
        operands = trace.pick_operands(values)
        run = self._bind(trace.program, operands)
        launches.append((trace, run))
        return trace.returned(values, run(operands))

    def call_afresh(self, arguments: Sequence[Any], keywords: tuple[str, ...]) -> Any:
        """Runs the function's Python code, as eager torch would. Only the kernel is reused."""
        if is_part_of_another(arguments):
            return self._inline(arguments, keywords)
        tracer = Tracer(self._max_nodes, reused=False)
        trace = Trace(self._name, tracer, tracer.run(self._function, self._checked(arguments, keywords), keywords))
        return self._run(trace, trace.host_values(arguments) or [])

    def _call_with_care(self, arguments: Sequence[Any], state: tuple[Any, ...]) -> Any:
        if is_part_of_another(arguments):
            return self._inline(arguments, state[0])
        return self._run(*self._trace_for([each for _, each in self._checked(arguments, state[0])], state))

    def _inline(self, arguments: Sequence[Any], keywords: Sequence[str]) -> Any:
        has_numbers = any(isinstance(each, NumberSymbol) for each in arguments)
        function = with_symbolic_math(self._function) if has_numbers else self._function
        count = len(arguments) - len(keywords)
        return function(*arguments[:count], **dict(zip(keywords, arguments[count:], strict=True)))

    def _run(self, trace: Trace, values: list[Any]) -> Any:
        operands = trace.pick_operands(values)
        return trace.returned(values, self._bind(trace.program, operands)(operands))

    def _trace_for(self, arguments: Sequence[Any], state: tuple[Any, ...]) -> tuple[Trace, list[Any]]:
        traces = self._traces(state, forward_ad._current_level >= 0, *map(_kind, arguments))
        for trace in traces:
            if (values := trace.host_values(arguments)) is not None:
                return trace, values
        if len(traces) >= self._max_traces:
            raise TooManyTraces(*traces[-1].steered_by)
        tracer, named = Tracer(self._max_nodes), self._checked(arguments, state[0])
        traces.append(Trace(self._name, tracer, tracer.run(with_symbolic_math(self._function), named, state[0])))
        return self._trace_for(arguments, state)

    @functools.cached_property
    def _declared(self) -> list[str]:
        return [name for name, each in parameters_of(self._function).items() if each.kind < each.VAR_POSITIONAL]

    def _checked(self, arguments: Sequence[Any], keywords: Sequence[str]) -> list[tuple[str, Any]]:
        """With their names. NumPy's numbers stay as they are, because they compute in their own precision."""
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


def _plain_keys(arguments: Sequence[Any]) -> list[Any] | None:
    """All that a launch depends on, or None if an argument needs a closer look."""
    keys: list[Any] = []
    for x in arguments:
        kind = type(x)
        if kind in NUMBER_TYPES:
            keys.append(kind)
        elif kind in CONSTANT_TYPES:
            keys.append(x)
        elif (address := address_of(x)) is None:
            return None
        else:
            try:
                keys.append((x.shape, x.stride(), x.dtype, x.device, address & 15, x.requires_grad))
            except RuntimeError:  # a nested tensor
                return None
    return keys


def _kind(x: Any) -> Any:
    """All that a trace depends on."""
    if isinstance(x, torch.Tensor):
        return x.dtype, x.device, x.ndim == 0, may_need_gradient(x)
    return x if type(x) in CONSTANT_TYPES else type(x)
