"""A function that is called as a fused chain, by the cheapest way that is right."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.autograd import forward_ad

from triton_ops.ops.chain.captured import CONSTANT_TYPES, Path, paths_to_values, read_values
from triton_ops.ops.chain.eager import Run
from triton_ops.ops.chain.program import Program
from triton_ops.ops.chain.trace import Trace
from triton_ops.ops.chain.tracing import Tracer, parameters_of
from triton_ops.ops.checks import NUMBER_TYPES, as_operand
from triton_ops.ops.dispatch import PLAIN_TYPES, is_observed

Binder = Callable[[Program, Sequence[Any]], Run]  # gives what runs a program on operands like these


class Chain:
    """A function, with its traces by the kinds of its arguments, and their launches by the arguments' layouts."""

    def __init__(self, function: Callable[..., Any], name: str, bind: Binder, max_nodes: float = math.inf) -> None:
        self._function, self._name, self._bind, self._max_nodes = function, name, bind, max_nodes
        self._traces: Callable[..., list[Trace]] = functools.lru_cache(maxsize=256)(lambda *kinds: [])
        self._launches: Callable[..., list[tuple[Trace, Run]]] = functools.lru_cache(maxsize=4096)(lambda *keys: [])

    @functools.cached_property
    def captured_paths(self) -> tuple[Path, ...]:
        """Found on the first call, when the function's globals exist."""
        return paths_to_values(self._function)

    def captured(self) -> list[Any]:
        return read_values(self._function, self.captured_paths)

    def call(self, arguments: Sequence[Any], keywords: tuple[str, ...] = ()) -> Any:
        """The last arguments are passed by `keywords`."""
        captured = self.captured_paths and repr(self.captured())  # as text, which tells 1 from 1.0
        state = (keywords, captured, torch.get_default_dtype(), torch.is_autocast_enabled(), torch.is_grad_enabled())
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

    def _call_with_care(self, arguments: Sequence[Any], state: tuple[Any, ...]) -> Any:
        keywords = state[0]
        if any(isinstance(each, torch.fx.Proxy) for each in arguments):  # it is part of another chain
            count = len(arguments) - len(keywords)
            return self._function(*arguments[:count], **dict(zip(keywords, arguments[count:], strict=True)))
        arguments = [
            each if type(each) in CONSTANT_TYPES else as_operand(self._name, name, each)
            for name, each in self._named(arguments, keywords)
        ]
        trace, values = self._trace_for(arguments, state)
        operands = trace.pick_operands(values)
        return trace.returned(values, self._bind(trace.program, operands)(operands))

    def _trace_for(self, arguments: Sequence[Any], state: tuple[Any, ...]) -> tuple[Trace, list[Any]]:
        traces = self._traces(state, *map(_kind, arguments))
        for trace in traces:
            if (values := trace.host_values(arguments)) is not None:
                return trace, values
        tracer = Tracer(self._max_nodes)
        traces.append(Trace(self._name, tracer, tracer.run(self._function, self._named(arguments, state[0]), state[0])))
        return self._trace_for(arguments, state)

    @functools.cached_property
    def _declared(self) -> list[str]:
        return [name for name, each in parameters_of(self._function).items() if each.kind < each.VAR_POSITIONAL]

    def _named(self, arguments: Sequence[Any], keywords: Sequence[str]) -> list[tuple[str, Any]]:
        count = len(arguments) - len(keywords)
        names = [*self._declared, *(f"argument_{position}" for position in range(len(self._declared), count))][:count]
        return list(zip([*names, *keywords], arguments, strict=True))


def _plain_keys(arguments: Sequence[Any]) -> list[Any] | None:
    """All that a launch depends on, or None if an argument needs a closer look."""
    keys: list[Any] = []
    for x in arguments:
        kind = type(x)
        if kind in PLAIN_TYPES and not x.is_neg():
            try:
                keys.append((x.shape, x.stride(), x.dtype, x.device, x.data_ptr() & 15, x.requires_grad))
            except RuntimeError:  # a sparse or nested tensor
                return None
        elif kind in NUMBER_TYPES:
            keys.append(kind)
        elif kind in CONSTANT_TYPES:
            keys.append(x)
        else:
            return None
    return keys


def _kind(x: Any) -> Any:
    """All that a trace depends on."""
    if isinstance(x, torch.Tensor):
        return x.dtype, x.device, x.ndim == 0
    return x if type(x) in CONSTANT_TYPES else type(x)
