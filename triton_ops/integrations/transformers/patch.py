"""`patch`."""

import re
import sys
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from torch.nn import Module

from triton_ops.integrations.transformers import replacing

PARTS = ("attention", "router", "experts", "head")


@dataclass(eq=False, repr=False)
class Patched:
    """What `patch` did to a model. Print it for a summary.

    Attributes:
        replaced: For each part, the qualified names of the modules that now use our ops.
        left: For each part, the qualified names of the modules that were left as they were, each with the reason.
    """

    replaced: dict[str, list[str]]
    left: dict[str, dict[str, str]]
    _modules: list[Module] = field(default_factory=list, init=False)

    def undo(self) -> None:
        """Gives those modules their own code back."""
        while self._modules:
            replacing.restore(self._modules.pop())

    def __str__(self) -> str:
        lines = []
        for part, left in self.left.items():
            if self.replaced[part]:
                lines.append(f"{part}: replaced {_listed(self.replaced[part])}")
            for reason in dict.fromkeys(left.values()):
                lines.append(f"{part}: left {_listed([x for x in left if left[x] == reason])}, because {reason}")
            if not (self.replaced[part] or left):
                lines.append(f"{part}: the model has none")
        return "\n".join(lines)

    __repr__ = __str__


def _listed(names: Iterable[str]) -> str:
    """Names that differ only in their numbers are shown once."""
    alike: dict[str, list[str]] = {}
    for name in names:
        alike.setdefault(re.sub(r"\b\d+\b", "*", name), []).append(name)
    return ", ".join(f"{pattern} ({len(each)} modules)" if each[1:] else each[0] for pattern, each in alike.items())


def patch(model: Module, parts: Iterable[str] = PARTS) -> Patched:
    """Makes a model of the transformers library use our ops, in place.

    No class and no other model changes. The parameters, their names and the state dict stay. A module whose results we
    cannot reproduce is left as it is, and listed with the reason.

    Args:
        model: A model of transformers, or a module that holds one, such as a model of peft.
        parts: Any of "attention" (top-k attention and its indexers), "router", "experts" and "head" (the loss of a
            language model that is given labels).
    """
    parts = _checked_parts(parts)
    if not isinstance(model, Module) or not any(map(_is_pretrained, model.modules())):
        raise TypeError(f"patch: model must be a model of transformers or hold one, not {type(model).__name__}")
    from triton_ops.integrations.transformers.parts import examine  # only now, because it imports transformers

    patched, names = Patched({part: [] for part in parts}, {}), {module: name for name, module in model.named_modules()}
    for part in parts:
        accepted, left = examine(model, part)
        patched.left[part] = {names[module]: reason for module, reason in left.items()}
        for module, replacements in accepted.items():
            patched.replaced[part].append(names[module])
            patched._modules += replacements
            for each, replacement in replacements.items():
                replacing.replace(each, replacement)
    return patched


def _checked_parts(parts: Any) -> list[str]:
    if not isinstance(parts, Iterable):
        raise TypeError(f"patch: parts must be strings, not {type(parts).__name__}")
    given = [parts] if isinstance(parts, str) else list(parts)
    for part in given:
        if part not in PARTS:
            raise ValueError(f"patch: parts holds {part!r}, which is not one of {', '.join(PARTS)}")
    return [part for part in PARTS if part in given]


def _is_pretrained(module: Module) -> bool:
    library = sys.modules.get("transformers.modeling_utils")
    return library is not None and isinstance(module, library.PreTrainedModel)
