"""A program's derivatives, as functions of tensors that are themselves traced and fused.

They compute what they need again from the operands, and apply the formulas of the single ops.
"""

import functools
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from triton_ops.core.compat import is_known, is_transforming, is_watched, untraced
from triton_ops.core.memory import keys_of
from triton_ops.core.tensors import TensorSpec
from triton_ops.ops.elementwise.calls import EACH_OP
from triton_ops.ops.elementwise.ir.derivatives import DERIVATIVES, Formula, needs
from triton_ops.ops.elementwise.ir.primitives import PRIMITIVES
from triton_ops.ops.elementwise.ir.program import Program
from triton_ops.ops.elementwise.tracing.symbols import TensorSymbol
from triton_ops.ops.elementwise.tracing.traced import Traced


class Tape:
    """The derivatives of a program's calls on such operands, with such results."""

    def __init__(self, program: Program, operands: Sequence[Any], results: Sequence[TensorSpec]) -> None:
        tensors = {name: x for name, x in zip(program.operands, operands, strict=True) if isinstance(x, TensorSpec)}
        wanted = frozenset(name for name, x in tensors.items() if x.requires_grad)
        self._derivatives = derivatives = _derivatives(program, wanted, is_transforming())
        self._shapes = [getattr(x, "shape", None) for x in operands]
        self.constant_results = [name for name in program.results if name not in derivatives.edges]
        self.saved = derivatives.kept
        # For each shape of result, which results have it, and what gives their part of the gradients.
        self._passes = []
        for at, result in enumerate(results):
            alike = [_is_same(each.shape, result.shape) for each in results]
            if alike.index(True) == at:
                broadcast = tuple(name for name, x in tensors.items() if not _is_same(x.shape, result.shape))
                self._passes.append((alike, _traced_backward(derivatives, broadcast)))

    def backward(self, saved: Sequence[Any], grads: Sequence[Any]) -> Sequence[Any]:
        """Takes a launch for each shape of result. Autograd sums a broadcast gradient, and gives it its dtype."""
        arguments = (*saved, *grads)
        if len(self._passes) == 1 and not is_watched() and (keys := keys_of(arguments)) is not None:
            return self._passes[0][1].call_plain(arguments, keys)
        return self._backward_with_care(saved, grads)

    @untraced
    def _backward_with_care(self, saved: Sequence[Any], grads: Sequence[Any]) -> Sequence[Any]:
        totals = [None] * len(self._shapes)
        for alike, traced in self._passes:
            own = [grad if is_own else None for grad, is_own in zip(grads, alike, strict=True)]
            totals = list(map(_sum, totals, traced.call((*saved, *own)), self._shapes))
        return totals

    @untraced
    def jvp(self, saved: Sequence[Any], tangents: Sequence[Any]) -> Sequence[Any]:
        return self._derivatives.traced_jvp.call((*saved, *tangents))


def _is_same(shape: Sequence[int], other: Sequence[int]) -> bool:
    return len(shape) == len(other) and all(is_known(a == b) for a, b in zip(shape, other, strict=True))


def _sum(total: Any, term: Any, shape: Any) -> Any:
    if total is None or term is None:
        return term if total is None else total
    return EACH_OP.add(total.sum_to_size(shape), term.sum_to_size(shape))


@functools.lru_cache(maxsize=4096)
def _traced_backward(derivatives: "Derivatives", broadcast: tuple[str, ...]) -> Traced:
    return Traced(lambda *given: derivatives.backward(broadcast, *given), f"{derivatives.program.function} backward")


class _Edge(NamedTuple):
    """A way for a gradient, from a step to one of its arguments."""

    argument: str
    formula: Formula
    known: Sequence[str | float]  # what the formula takes after the gradient


class _Gradient(NamedTuple):
    """A gradient that is 0 where no select on the way chose this value. There `grad` may hold anything, even NaN."""

    grad: Any
    chosen: Any = None  # a bool tensor, or None for everywhere

    def settled(self) -> Any:
        return self.grad if self.chosen is None else EACH_OP.where(self.chosen, self.grad, 0)

    def plus(self, other: "_Gradient") -> "_Gradient":
        if self.chosen is other.chosen:
            return _Gradient(EACH_OP.add(self.grad, other.grad), self.chosen)
        either = None if self.chosen is None or other.chosen is None else self.chosen | other.chosen
        return _Gradient(EACH_OP.add(self.settled(), other.settled()), either)


class Derivatives:
    """A program's derivatives by its `wanted` operands. Forward mode needs it to keep all operands."""

    def __init__(self, program: Program, wanted: Collection[str], keeps_all: bool) -> None:
        self.program, self.edges = program, _edges(program, wanted)
        known = {
            each for edges in self.edges.values() for edge in edges for each in edge.known if isinstance(each, str)
        }
        # A single op keeps its result, as torch's does. A chain computes again, which saves memory.
        results = known & {*program.results} if program.results == ["result"] else set()
        self._needed = program.needed_for(known - results)
        kept = [*(name for name in program.operands if keeps_all or name in self._needed), *results]
        self.kept = sorted(kept, key=lambda name: name not in program.dtypes)  # tensors first
        self.traced_jvp = Traced(self.jvp, f"{program.function} jvp")

    def backward(self, broadcast: Collection[str], *arguments: Any) -> tuple[Any, ...]:
        """The operands' gradients, from the kept values and then the results' gradients, which share one shape.

        The `broadcast` operands are smaller than that. Theirs are left for the caller to sum.
        """
        program, count = self.program, len(self.kept)
        values = self._recompute(zip(self.kept, arguments[:count], strict=True), self._needed)
        full_size = program.depending_on(set(program.tensors) - set(broadcast))
        given = zip(program.results, arguments[count:], strict=True)
        gradients = {name: _Gradient(grad) for name, grad in given if grad is not None}
        for name in reversed(self.edges):
            for edge in self.edges[name] if name in gradients else ():
                grad, chosen = _unmasked(_apply(edge, gradients[name].grad, values), gradients[name].chosen)
                # Eager torch would sum before it rounds to a narrower dtype, in which the terms may underflow.
                dtype = program.dtypes[edge.argument]
                dtype = dtype if edge.argument in full_size else torch.promote_types(dtype, grad.dtype)
                term = _Gradient(grad.to(dtype), chosen)
                gradients[edge.argument] = gradients[edge.argument].plus(term) if edge.argument in gradients else term
        return tuple(gradients[name].settled() if name in gradients else None for name in program.operands)

    def jvp(self, *arguments: Any) -> tuple[Any, ...]:
        """The results' tangents, from the kept values and then the operands' tangents."""
        program, count = self.program, len(self.kept)
        values = self._recompute(zip(self.kept, arguments[:count], strict=True), program.steps)
        tangents = dict(zip(program.operands, arguments[count:], strict=True))
        for name, edges in self.edges.items():
            terms = [
                _apply(edge, tangents[edge.argument], values) for edge in edges if tangents[edge.argument] is not None
            ]
            total = functools.reduce(EACH_OP.add, terms, torch.zeros_like(values[name]))
            tangents[name] = total.to(program.dtypes[name]) if terms else None
        return tuple(tangents.get(name) for name in program.results)

    def _recompute(self, operands: Iterable[tuple[str, Any]], names: Collection[str]) -> dict[str, Any]:
        values = dict(operands)
        for name, step in self.program.steps.items():
            if name in names and name not in values:
                values[name] = getattr(EACH_OP, step.op)(*step.arguments_from(values))
        return values


_derivatives = functools.lru_cache(maxsize=4096)(Derivatives)


def _edges(program: Program, wanted: Collection[str]) -> dict[str, list[_Edge]]:
    """Lists the edges of each step on a path from a wanted operand to a result, in the program's order."""
    edges: dict[str, list[_Edge]] = {}
    for name, step in program.steps.items():
        named = dict(zip(PRIMITIVES[step.op].operands, step.arguments, strict=True), result=name)
        found = [
            _Edge(argument, formula, [named[each] for each in needs(formula)])
            for operand, formula in DERIVATIVES.get(step.op, {}).items()
            if isinstance(argument := named[operand], str) and (argument in wanted or argument in edges)
        ]
        if found and program.dtypes[name].is_floating_point:
            edges[name] = found
    reached = set(program.results)
    for name in reversed(edges):
        reached.update(edge.argument for edge in edges[name] if name in reached)
    return {name: found for name, found in edges.items() if name in reached}


def _apply(edge: _Edge, factor: Any, values: Mapping[str, Any]) -> Any:
    return edge.formula(EACH_OP, factor, *(values[each] if isinstance(each, str) else each for each in edge.known))


def _unmasked(grad: Any, chosen: Any) -> _Gradient:
    """Takes `where(condition, grad, 0)` apart. A plain 0 would not survive: 0 times an infinite derivative is NaN."""
    node = grad.node
    if node.target != "where" or 0 not in node.arguments[1:]:
        return _Gradient(grad, chosen)
    is_reversed = node.arguments[1] == 0
    parts = node.arguments[0], node.arguments[1 + is_reversed]
    condition, inner = (TensorSymbol(each, grad.tracer, needs_gradient=False) for each in parts)
    taken = condition.logical_not() if is_reversed else condition.bool()
    return _Gradient(inner, taken if chosen is None else chosen & taken)
