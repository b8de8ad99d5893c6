"""Logits that are computed only if something reads them.

Casts, reshapes of the rows, scales and a softcap are only noted. `F.cross_entropy` of the result then becomes
`linear_cross_entropy`, so a model's own loss function does the shifting and the dividing. Any other op is a *read*.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from triton_ops.core.compat import (
    ignoring_subclasses,
    is_compiler_looking,
    is_inside_custom_forward,
    is_transforming,
    pytree,
    version_of,
)
from triton_ops.core.memory import PLAIN_TYPES
from triton_ops.ops.common.matmul import MATMUL_DTYPES, autocast_dtype
from triton_ops.ops.common.softmax import MOST
from triton_ops.ops.head.cross_entropy import linear_cross_entropy

_SAMPLED_ROWS = 16


class Recipe:
    """Says how the logits follow from the three factors. Each step is a method of `Tensor` and its arguments."""

    def __init__(self, factors: Any, autocast: Any, witness: Any, steps: tuple[Any, ...], dtype: torch.dtype) -> None:
        self.factors, self.autocast, self.witness, self.steps, self.dtype = factors, autocast, witness, steps, dtype

    @property
    def shape(self) -> tuple[int, ...]:
        return (*self.factors[0].shape[:-1], self.factors[1].shape[0])

    def then(self, *step: Any) -> "Recipe":
        if step[0] == "to" and step[1] == self.dtype:
            return self
        dtype = step[1] if step[0] == "to" else self.dtype
        return Recipe(self.factors, self.autocast, self.witness, (*self.steps, step), dtype)

    def with_input(self, input: Tensor) -> "Recipe":
        return Recipe((input, *self.factors[1:]), self.autocast, self.witness, self.steps, self.dtype)

    def as_at_the_head(self) -> Any:
        return torch.autocast(self.factors[0].device.type, self.autocast, enabled=self.autocast is not None)

    def logits_of(self, *factors: Any) -> Tensor:
        with self.as_at_the_head():
            logits = functional.linear(*factors)
        for name, *arguments in self.steps:
            logits = getattr(logits, name)(*arguments)
        return logits

    def check_unchanged(self) -> None:
        """Some optimisers do not count their changes, so a few of the weight's rows are compared too."""
        (version, sample), weight = self.witness, self.factors[1]
        if torch.compiler.is_compiling():
            return
        is_gone = weight.untyped_storage().nbytes() == 0
        if is_gone or version not in (None, version_of(weight)) or not _sample_of(weight).equal(sample):
            raise RuntimeError(
                "patch: these logits were not computed in the forward pass, and the head's weight has since been "
                f"{'freed' if is_gone else 'changed'}. Read them before that, or call the model without labels"
            )

    def scaling(self) -> dict[str, float | None] | None:
        """Returns the options that stand for the steps, or None if there are none such."""
        scales = [1.0]
        for name, *arguments in self.steps:
            if name == "tanh":
                scales.append(1.0)
            elif name in ("mul", "div"):
                scales[-1] = scales[-1] * arguments[0] if name == "mul" else scales[-1] / arguments[0]
        if len(scales) > 2 or not all(MOST**-0.5 < each < MOST**0.5 for each in scales):
            return None
        return {"temperature": 1 / math.prod(scales), "softcap": 1 / scales[0] if len(scales) == 2 else None}


def _sample_of(weight: Tensor) -> Tensor:
    return weight.detach()[:: max(weight.shape[0] // _SAMPLED_ROWS, 1)].nan_to_num()


def lazy_logits(input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor | None:
    """Returns None for a call that `linear_cross_entropy` would not take, or that is under a transform."""
    factors, autocast = [x for x in (input, weight, bias) if x is not None], autocast_dtype(input)
    is_plain = all(type(x) in PLAIN_TYPES and x.dtype in MATMUL_DTYPES and not x.is_meta for x in factors)
    if not is_plain or not (autocast or input.dtype == weight.dtype) or weight.numel() == 0:
        return None
    if not torch.compiler.is_compiling() and is_transforming():
        return None
    witness = version_of(weight), _sample_of(weight)
    return _lazy(Recipe((input, weight, bias), autocast, witness, (), autocast or input.dtype))


def _lazy(recipe: Recipe, viewed: Any = None) -> Tensor:
    """In a compiled graph, an output with a gradient would cost the backward pass two matmuls of zeros."""
    has_node = not torch.compiler.is_compiling()
    logits: Any = _Unread.apply(recipe, *recipe.factors) if has_node else _placeholder(recipe)
    logits = logits.as_subclass(LazyLogits)
    logits.recipe, logits.has_node, logits.read, logits.viewed = recipe, has_node, None, viewed
    return logits


def _placeholder(recipe: Recipe) -> Tensor:
    return torch.full((), torch.nan, dtype=recipe.dtype, device=recipe.factors[0].device).expand(recipe.shape)


class _Unread(torch.autograd.Function):
    """Gives the placeholder the gradient of the real logits, for a custom `Function` that takes it as it is."""

    @staticmethod
    def forward(ctx: Any, recipe: Recipe, *factors: Any) -> Tensor:
        ctx.recipe = recipe
        ctx.set_materialize_grads(False)
        return _placeholder(recipe)

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Any, ...]:
        recipe, wanted = ctx.recipe, ctx.needs_input_grad[1:]
        if grad is None:
            return (None,) * 4
        recipe.check_unchanged()
        keeps_graph = torch.is_grad_enabled()
        with torch.enable_grad():
            factors = [x if x is None else x.view_as(x) for x in recipe.factors]  # so that no hook of theirs runs twice
            leaves: Any = [x for x, is_wanted in zip(factors, wanted, strict=True) if is_wanted]
            gradients = iter(torch.autograd.grad(recipe.logits_of(*factors), leaves, grad, create_graph=keeps_graph))
        return None, *(next(gradients) if is_wanted else None for is_wanted in wanted)


class _Read(torch.autograd.Function):
    """Its gradient goes through the placeholder, on which DDP and FSDP2 have put their hooks."""

    @staticmethod
    def forward(ctx: Any, placeholder: Tensor, recipe: Recipe) -> Tensor:
        return recipe.logits_of(*recipe.factors).detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad, None


def _values_of(logits: Any) -> Tensor:
    recipe = logits.recipe
    is_past_the_graph = not logits.has_node and not torch.compiler.is_compiling() and is_inside_custom_forward()
    if is_past_the_graph and any(x is not None and x.requires_grad for x in recipe.factors):
        raise RuntimeError(
            "patch: the logits of a compiled model were passed straight to an autograd.Function, which would lose "
            "their gradient. Pass logits + 0, or call the model without labels"
        )
    if logits.viewed is not None:
        return _values_of(logits.viewed).view(recipe.shape)
    if logits.read is None:
        recipe.check_unchanged()
        with torch.enable_grad():
            has_node = logits.has_node and not torch.compiler.is_compiling()
            logits.read = _Read.apply(logits, recipe) if has_node else recipe.logits_of(*recipe.factors)
    return logits.read


# Each of these takes a recipe and the op's other arguments. It returns a recipe or a result, or None for a read.


def _cast(recipe: Recipe, *args: Any, **kwargs: Any) -> Recipe | None:
    like = torch.empty(0, dtype=recipe.dtype, device=recipe.factors[0].device)
    cast = like.to(*args, **kwargs)
    if cast.device != like.device or cast.dtype not in (recipe.dtype, torch.float32):
        return None
    return recipe.then("to", cast.dtype)


def _scale(name: str) -> Callable[..., Recipe | None]:
    def noted(recipe: Recipe, other: Any, **kwargs: Any) -> Recipe | None:
        return recipe.then(name, other) if isinstance(other, (int, float)) and other > 0 and not kwargs else None

    return noted


def _reshape(recipe: Recipe, *shape: Any, **kwargs: Any) -> Recipe | None:
    sizes = shape[0] if len(shape) == 1 and isinstance(shape[0], (tuple, list)) else shape
    if kwargs or len(sizes) == 0 or isinstance(sizes[-1], torch.dtype) or sizes[-1] != recipe.shape[-1]:
        return None
    return recipe.with_input(recipe.factors[0].reshape(*sizes[:-1], recipe.factors[0].shape[-1]))


def _cross_entropy(recipe: Recipe, target: Tensor, **options: Any) -> Tensor | None:
    scaling, (input, weight, bias) = recipe.scaling(), recipe.factors
    is_legacy = options.pop("size_average", None) is not None or options.pop("reduce", None) is not None
    if scaling is None or is_legacy or input.ndim != 2 or target.ndim != 1 or target.dtype != torch.int64:
        return None
    dtype = torch.float32 if autocast_dtype(input) else recipe.dtype
    with recipe.as_at_the_head():
        return linear_cross_entropy(input, weight, target, linear_bias=bias, **options, **scaling).to(dtype)  # type: ignore[arg-type]


_NOTED: dict[Any, Callable[..., Any]] = {
    Tensor.to: _cast,
    Tensor.float: lambda recipe: recipe.then("to", torch.float32),
    Tensor.contiguous: lambda recipe, **kwargs: None if kwargs else recipe,
    Tensor.clone: lambda recipe, **kwargs: None if kwargs else recipe.then("clone"),
    **dict.fromkeys((Tensor.mul, Tensor.__mul__, Tensor.__rmul__), _scale("mul")),
    **dict.fromkeys((Tensor.div, Tensor.__truediv__), _scale("div")),
    **dict.fromkeys((Tensor.tanh, torch.tanh), lambda recipe, **kwargs: None if kwargs else recipe.then("tanh")),
    **dict.fromkeys((Tensor.view, Tensor.reshape), _reshape),
    functional.cross_entropy: _cross_entropy,
}
_PROPERTIES = "shape ndim dtype device layout is_cuda is_cpu is_meta is_sparse is_nested requires_grad grad_fn is_leaf"
_METHODS = "size dim numel element_size is_floating_point is_complex register_hook __len__ __hash__"
_OF_THE_PLACEHOLDER = (
    *(getattr(Tensor, name).__get__ for name in _PROPERTIES.split()),
    *(getattr(Tensor, name) for name in _METHODS.split()),
    torch.is_floating_point,
)


class LazyLogits(Tensor):
    """A tensor with the shape and dtype of the logits, and one NaN for its memory."""

    recipe: Recipe
    has_node: bool  # whether its own `grad_fn` leads to the factors
    read: Tensor | None
    viewed: "LazyLogits | None"  # whose memory it shares, so that each sees the other's changes in place

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if function in _OF_THE_PLACEHOLDER or is_compiler_looking():
            with ignoring_subclasses():
                return function(*args, **kwargs)
        if function in _NOTED and len(args) > 0 and isinstance(args[0], cls):
            owner = args[0] if args[0].viewed is None else args[0].viewed
            result = _NOTED[function](args[0].recipe, *args[1:], **kwargs) if owner.read is None else None
            if isinstance(result, Recipe):
                is_view = _NOTED[function] is _reshape
                return args[0] if result is args[0].recipe else _lazy(result, owner if is_view else None)
            if result is not None:
                return result
        args, kwargs = pytree.tree_map_only(cls, _values_of, (args, kwargs))
        return function(*args, **kwargs)
