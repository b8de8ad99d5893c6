"""A function that is traced into programs, and called by the cheapest way that is right."""

import functools
import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np
import torch
from torch import get_default_dtype, is_autocast_enabled, is_grad_enabled

from triton_ops.core.autograd import may_need_gradient
from triton_ops.core.checks import as_operand
from triton_ops.core.compat import has_only_default_device, ignoring_function_modes, is_in_forward_mode, is_watched
from triton_ops.core.entry import prepare
from triton_ops.core.memory import keys_of
from triton_ops.core.op import Run
from triton_ops.core.symbol import Symbol
from triton_ops.ops.elementwise.chain import Fuse, run_program
from triton_ops.ops.fuse.symbolic_math import with_symbolic_math
from triton_ops.ops.fuse.symbols import NumberSymbol
from triton_ops.ops.fuse.trace import Trace
from triton_ops.ops.fuse.tracing import Tracer, parameters_of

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
        run = prepare(Fuse, keys_of(operands) or (), (trace.program,)) if trace.program.results else lambda: ()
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


def _keys_with_constants(arguments: Sequence[Any]) -> list[Any] | None:
    keys = keys_of([None if type(x) in CONSTANT_TYPES else x for x in arguments])
    return keys and [x if type(x) in (str, torch.dtype) else key for x, key in zip(arguments, keys, strict=True)]


def _kind(x: Any) -> Any:
    """All that a trace depends on."""
    if isinstance(x, torch.Tensor):
        return x.dtype, x.device, x.ndim == 0, may_need_gradient(x)
    return x if type(x) in CONSTANT_TYPES else type(x)
