"""Finds the modules of each part of a model, and their replacements."""

from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

from torch.nn import Module
from transformers import PreTrainedModel

from triton_ops.integrations.transformers import attention, experts, head, router
from triton_ops.integrations.transformers.probing import settings_of
from triton_ops.integrations.transformers.replacing import Replacement, Unsupported, check_replaceable

Replacements = Mapping[Module, Replacement]  # those of a module, and of the others that work with it
_Candidates = Iterator[tuple[Module, Callable[[], Replacements]]]


def examine(model: Module, part: str) -> tuple[dict[Module, Replacements], dict[Module, str]]:
    """Returns the modules that can be replaced, and those that cannot with the reasons."""
    accepted, left = {}, {}
    for module, replacements_of in _FINDERS[part](model):
        try:
            for each in (replacements := replacements_of()):
                check_replaceable(each)
            accepted[module] = replacements
        except Unsupported as reason:
            left[module] = str(reason)
    if part == "attention" and left:
        return {}, left | dict.fromkeys(accepted, "the layers share their masks and choices, and one was left")
    return accepted, left


def _attention(module: Module, model: Module | None = None) -> _Candidates:
    if model is not None and attention.has_indexer(module):
        yield module, partial(attention.replacements_for, module, model)
    for child in module.children():
        yield from _attention(child, module if isinstance(module, PreTrainedModel) else model)


def _routers(model: Module) -> _Candidates:
    """Routers with the same settings share one probe."""
    known: dict[Any, Replacement] = {}

    def replacements_of(module: Module) -> Replacements:
        if (settings := settings_of(module)) not in known:
            known[settings] = router.route_for(module)
        return {module: known[settings]}

    return ((each, partial(replacements_of, each)) for each in filter(router.is_router, model.modules()))


def _experts(model: Module) -> _Candidates:
    for each in filter(experts.are_experts, model.modules()):
        yield each, partial(lambda module: {module: experts.replacement_for(module)}, each)


def _heads(module: Module) -> _Candidates:
    if isinstance(module, PreTrainedModel) and (output := head.head_of(module)) is not None:
        yield output, partial(head.replacements_for, output, module)
    else:
        for child in module.children():
            yield from _heads(child)


_FINDERS: dict[str, Callable[[Module], _Candidates]] = {
    "attention": _attention,
    "router": _routers,
    "experts": _experts,
    "head": _heads,
}
