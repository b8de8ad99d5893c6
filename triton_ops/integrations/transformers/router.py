"""Routers whose rule is one of `moe_route`'s. Their attributes suggest a few rules, and a probe picks the right one."""

import contextlib
import functools
import inspect
import itertools
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Linear, Module
from torch.nn.functional import linear

from triton_ops.integrations.transformers.probing import attribute_among, probing, stand_in
from triton_ops.integrations.transformers.replacing import Unsupported, original_class, original_forward
from triton_ops.ops.moe import reference
from triton_ops.ops.moe.moe_route import MAX_EXPERTS, moe_route

_ARGUMENT = "its second argument"  # stands for the name of a bias that is not the router's own
_TOKENS = 64
Precision = tuple[torch.dtype, torch.dtype, bool]  # that of the tokens, that of the router, and whether autocast is on
_PRECISIONS = (
    (torch.bfloat16, torch.bfloat16, False),
    (torch.bfloat16, torch.float32, False),
    (torch.float32, torch.float32, True),
)


@dataclass(frozen=True)
class Logits:
    """How a router computes its logits, with its own weight or with a linear `layer`."""

    layer: str | None
    factor_dtype: str = "own"  # or "float32", or that of the "weight"
    follows_autocast: bool = True
    is_widened: bool = False

    def of(self, router: Any, tokens: Tensor) -> Tensor:
        if not self.follows_autocast:
            with torch.autocast(tokens.device.type, enabled=False):
                return self._multiplied(router, tokens)
        return self._multiplied(router, tokens)

    def _multiplied(self, router: Any, tokens: Tensor) -> Tensor:
        owner = getattr(router, self.layer) if self.layer else router
        factors = [tokens] if self.layer else [tokens, owner.weight, getattr(owner, "bias", None)]
        if self.factor_dtype != "own":
            dtype = torch.float32 if self.factor_dtype == "float32" else owner.weight.dtype
            factors = [x if x is None else x.to(dtype) for x in factors]
        logits = (owner if self.layer else linear)(*factors)
        return logits.float() if self.is_widened else logits


@dataclass(frozen=True)
class Route:
    """Replaces a router's `forward`. The strings after `score` name the attributes that it reads in each call."""

    logits: Logits
    score: str
    bias: str | None
    normalize: str | bool
    scale: str | None
    groups: tuple[str, str, int] | None  # their number, how many are kept, and `group_top`
    weights_dtype: str = "float32"  # or that of the "logits", or of the "tokens"
    ranks: tuple[int, ...] = (2, 3)  # of the inputs that the router flattens

    def __call__(self, router: Any, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if kwargs or args[0].ndim not in self.ranks or args[0].dtype == torch.float64:
            return original(router, *args, **kwargs)
        return self.results(router, args, _by_kernel)

    def results(self, router: Any, args: Sequence[Any], route: Callable[..., Any]) -> tuple[Tensor, Tensor, Tensor]:
        logits = self.logits.of(router, args[0].flatten(0, -2))
        bias: Any = args[1] if self.bias == _ARGUMENT else self.bias and _attribute(router, self.bias)
        groups = (getattr(router, self.groups[0]), getattr(router, self.groups[1])) if self.groups else (1, 1)
        weights, experts = route(
            logits,
            router.top_k,
            score=self.score,
            bias=None if bias is None else bias.flatten(),
            groups=groups[0],
            top_groups=groups[1],
            group_top=self.groups[2] if self.groups else 2,
            normalize=bool(getattr(router, self.normalize) if isinstance(self.normalize, str) else self.normalize),
            scale=getattr(router, self.scale) if self.scale else 1.0,
        )
        dtypes = {"float32": torch.float32, "logits": logits.dtype, "tokens": args[0].dtype}
        return logits, weights.to(dtypes[self.weights_dtype]), experts


def _attribute(module: Any, path: str) -> Any:
    for name in path.split("."):
        module = getattr(module, name)
    return module


def _by_kernel(logits: Tensor, k: int, **options: Any) -> Any:
    return moe_route(logits, k, **options)[:2]


def _by_reference(logits: Tensor, k: int, score: str, normalize: bool, scale: float, **choice: Any) -> Any:
    scores = reference.scores_of(logits, score)
    experts = reference.choose(logits, scores, score=score, k=k, **choice)
    return reference.weigh(scores, experts, scale, normalize), experts


def is_router(module: Module) -> bool:
    """Only finds candidates. What a module computes is checked before it is replaced."""
    methods = [x for x in vars(original_class(module)).values() if inspect.isfunction(x)]
    chooses = any("topk" in inspect.unwrap(each).__code__.co_names for each in methods)
    return bool(re.search("Router$|Gating$", type(module).__name__)) or (chooses and hasattr(module, "top_k"))


def route_for(router: Module) -> Route:
    """Raises `Unsupported` unless a rule gives the router's results, in training and out of it."""
    layers = [name for name, child in router.named_children() if isinstance(child, Linear)]
    layer = None if "weight" in router._parameters else next(iter(layers), None)
    weight = getattr(getattr(router, layer) if layer else router, "weight", None)
    if not (isinstance(weight, Tensor) and weight.ndim == 2 and weight.is_floating_point() and weight.itemsize > 1):
        raise Unsupported("its logits do not come from a plain linear layer")
    if len(weight) > MAX_EXPERTS or not attribute_among(router, "top_k"):
        raise Unsupported(f"it has no top_k, or more than {MAX_EXPERTS} experts")
    with probing():
        try:
            probe = _Probe(router, layer)
        except Exception as error:
            raise Unsupported(f"it cannot be copied for a trial run ({type(error).__name__})") from error
        route = next(filter(probe.has_rule, _rules(router, layer, len(weight), probe.takes_bias)), None)
        if not route:
            raise Unsupported("moe_route has no rule that gives its results")
        route = replace(route, ranks=tuple([rank for rank in (2, 3) if probe.has_rule(route, rank)]))
        if not (route := next(filter(probe.has_dtypes, _with_dtypes(route)), None)):
            raise Unsupported("it rounds its logits or its weights in a way of its own")
    return route


def _rules(router: Module, layer: str | None, experts: int, takes_bias: bool) -> Iterator[Route]:
    tensors = itertools.chain(router.named_parameters(), router.named_buffers())
    biases = [_ARGUMENT] * takes_bias + [name for name, x in tensors if x.numel() == experts]
    normalize = attribute_among(router, "norm_topk_prob")
    scales = [name for name in vars(router) if "scal" in name and attribute_among(router, name)]
    counts = attribute_among(router, "num_group", "n_group"), attribute_among(router, "topk_group")
    groups = [(*counts, group_top) for group_top in (2, 1) if all(counts)]
    choices: Any = ([*biases, None], [*filter(None, [normalize]), True, False], [*scales, None], [*groups, None])
    return (Route(Logits(layer), *each) for each in itertools.product(reference.SCORES, *choices))


def _with_dtypes(route: Route) -> Iterator[Route]:
    for *logits, weights in itertools.product(
        ("own", "float32", "weight"), (True, False), (False, True), ("float32", "logits", "tokens")
    ):
        yield replace(route, logits=Logits(route.logits.layer, *logits), weights_dtype=weights)  # type: ignore[arg-type]


class _Outcome(NamedTuple):
    tokens: Tensor
    logits: Tensor
    weights: Tensor  # with one for every expert
    experts: Tensor  # in ascending order

    def is_close_to(self, other: "_Outcome") -> bool:
        def is_close(x: Tensor, y: Tensor, atol: float) -> bool:
            return x.shape == y.shape and torch.allclose(x.double(), y.double(), rtol=1e-4, atol=atol)

        has_values = self.experts.equal(other.experts) and is_close(self.weights, other.weights, 0)
        if not (has_values and is_close(self.logits, other.logits, 1e-4) and other.weights.requires_grad):
            return False
        grad = torch.randn_like(self.weights)
        ours, theirs = (torch.autograd.grad(x.weights, x.tokens, grad, retain_graph=True)[0] for x in (self, other))
        return is_close(ours, theirs, 1e-4 * float(ours.abs().max()) + 1e-5)


class _Probe:
    """Some tokens get very low logits, which shows an epsilon in a sum. A large bias shows how groups are masked."""

    def __init__(self, router: Module, layer: str | None) -> None:
        self._forward, self._twins = original_forward(router), {}
        self.takes_bias = len(inspect.signature(self._forward).parameters) == 3
        for dtype in (torch.bfloat16, torch.float32):
            self._twins[dtype] = stand_in(router, dtype)
            weight = _attribute(self._twins[dtype], f"{layer}.weight" if layer else "weight")
            weight.mul_(2 / weight.shape[1] ** 0.5)[:, 0] = 1
        self._tokens, self._bias = torch.randn(_TOKENS, weight.shape[1]).float(), torch.randn(len(weight)).float()
        self._tokens[::4, 0] = -16
        self._theirs = functools.cache(self._outcome)

    def _outcome(self, route: Route | None, rank: int, precision: Precision, training: bool = True) -> _Outcome | None:
        """Returns that of the `route`, or with None the router's own. An error gives None."""
        tokens_dtype, dtype, autocasts = precision
        twin, tokens = self._twins[dtype], self._tokens.to(tokens_dtype, copy=True).requires_grad_()
        twin.training, args = training, (tokens[None] if rank == 3 else tokens, *[self._bias] * self.takes_bias)
        with contextlib.suppress(Exception), torch.autocast("cpu", torch.bfloat16, enabled=autocasts):
            logits, weights, experts = route.results(twin, args, _by_reference) if route else self._forward(twin, *args)
            dense = torch.zeros(logits.shape, dtype=weights.dtype).scatter(-1, experts, weights)
            return _Outcome(tokens, logits, dense, experts.sort().values)
        return None

    def has_rule(self, route: Route, rank: int | None = None) -> bool:
        if rank is None:
            return self.has_rule(route, 2) or self.has_rule(route, 3)
        in_float32 = (torch.float32, torch.float32, False)
        theirs = [self._theirs(None, rank, in_float32, training) for training in (True, False)]
        ours = self._outcome(route, rank, in_float32) if all(theirs) else None
        return ours is not None and all(each and ours.is_close_to(each) for each in theirs)

    def has_dtypes(self, route: Route) -> bool:
        for precision in _PRECISIONS:
            if theirs := self._theirs(None, route.ranks[0], precision):
                if not (ours := self._outcome(route, route.ranks[0], precision)):
                    return False
                if [x.dtype for x in ours] != [x.dtype for x in theirs] or not ours.logits.equal(theirs.logits):
                    return False
        return True
