"""A program's derivatives, as functions of tensors that are themselves traced and fused.

They compute what they need again from the operands, and apply the formulas of the single ops.
"""

import functools
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from triton_ops.ops.chain.program import Program
from triton_ops.ops.chain.symbols import TensorSymbol
from triton_ops.ops.pointwise.calling import EACH_OP
from triton_ops.ops.pointwise.derivatives import DERIVATIVES, Formula, needs
from triton_ops.ops.pointwise.table import STEPS


class _Edge(NamedTuple):
    """A way for a gradient, from a step to one of its arguments."""

    argument: str
    formula: Formula
    known: Sequence[str | float]  # what the formula takes after the gradient


class _Gradient(NamedTuple):
    """It is 0 wherever no select on the way chose this value. There `grad` may hold anything, NaN included."""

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
    """Of a program's results, by the `wanted` ones of its operands."""

    def __init__(self, program: Program, wanted: Collection[str]) -> None:
        self.program, self._edges = program, _edges(program, wanted)
        known = [each for edges in self._edges.values() for edge in edges for each in edge.known]
        self._needed = program.needed_for(each for each in known if isinstance(each, str))
        self.needed_operands = [name for name in program.operands if name in self._needed]
        self.has_gradient = [name in self._edges for name in program.results]

    def backward(self, broadcast: Collection[str], *arguments: Any) -> tuple[Any, ...]:
        """The operands' gradients, from the needed operands and then the results' gradients, which share one shape.

        The `broadcast` operands are smaller than that. Theirs are left for the caller to sum.
        """
        program, count = self.program, len(self.needed_operands)
        values = self._recompute(zip(self.needed_operands, arguments[:count], strict=True), self._needed)
        full_size = program.depending_on(set(program.operands[: program.tensor_count]) - set(broadcast))
        given = zip(program.results, arguments[count:], strict=True)
        gradients = {name: _Gradient(grad) for name, grad in given if grad is not None}
        for name in reversed(self._edges):
            for edge in self._edges[name] if name in gradients else ():
                grad, chosen = _unmasked(_apply(edge, gradients[name].grad, values), gradients[name].chosen)
                # Eager torch would sum before it rounds to a narrower dtype, in which the terms may underflow.
                dtype = program.dtypes[edge.argument]
                dtype = dtype if edge.argument in full_size else torch.promote_types(dtype, grad.dtype)
                term = _Gradient(grad.to(dtype), chosen)
                gradients[edge.argument] = gradients[edge.argument].plus(term) if edge.argument in gradients else term
        return tuple(gradients[name].settled() if name in gradients else None for name in program.operands)

    def jvp(self, *arguments: Any) -> tuple[Any, ...]:
        """The results' tangents, from all operands and then their tangents."""
        program, count = self.program, len(self.program.operands)
        values = self._recompute(zip(program.operands, arguments[:count], strict=True), program.steps)
        tangents = dict(zip(program.operands, arguments[count:], strict=True))
        for name, edges in self._edges.items():
            terms = [
                _apply(edge, tangents[edge.argument], values) for edge in edges if tangents[edge.argument] is not None
            ]
            total = functools.reduce(EACH_OP.add, terms, torch.zeros_like(values[name]))
            tangents[name] = total.to(program.dtypes[name]) if terms else None
        return tuple(tangents.get(name) for name in program.results)

    def _recompute(self, operands: Iterable[tuple[str, Any]], names: Collection[str]) -> dict[str, Any]:
        values = dict(operands)
        for name, step in self.program.steps.items():
            if name in names:
                values[name] = getattr(EACH_OP, step.op)(*step.arguments_from(values))
        return values


def _edges(program: Program, wanted: Collection[str]) -> dict[str, list[_Edge]]:
    """For each step on a path from a wanted operand to a result, in the program's order."""
    edges: dict[str, list[_Edge]] = {}
    for name, step in program.steps.items():
        named = dict(zip(STEPS[step.op].operands, step.arguments, strict=True), result=name)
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
