"""Patches each model that a program loads, for `triton-ops run --patch`."""

import contextvars
import functools
from collections.abc import Callable
from typing import Any

from transformers import PreTrainedModel

from triton_ops.integrations.transformers.patch import Patched, patch

_is_loading = contextvars.ContextVar("is_loading", default=False)


def patch_loaded_models(report: Callable[[Any, Patched], None]) -> None:
    """Covers `from_pretrained`, and the `from_config` of the Auto classes."""
    for name in ("from_pretrained", "_from_config"):
        setattr(PreTrainedModel, name, classmethod(_patching(getattr(PreTrainedModel, name).__func__, report)))


def _patching(load: Callable[..., Any], report: Callable[[Any, Patched], None]) -> Callable[..., Any]:
    @functools.wraps(load)
    def load_and_patch(*args: Any, **kwargs: Any) -> Any:
        if _is_loading.get():  # a model builds its parts in the same way
            return load(*args, **kwargs)
        outermost = _is_loading.set(True)
        try:
            loaded = load(*args, **kwargs)
        finally:
            _is_loading.reset(outermost)
        model = loaded[0] if isinstance(loaded, tuple) else loaded  # with `output_loading_info`
        report(model, patch(model))
        return loaded

    return load_and_patch
