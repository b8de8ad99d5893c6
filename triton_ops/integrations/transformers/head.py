"""The head of a language model. Given labels, it computes its logits only if something reads them."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor
from torch.nn import Linear, Module

from triton_ops.integrations.transformers.lazy_logits import lazy_logits
from triton_ops.integrations.transformers.replacing import (
    Replacement,
    Unsupported,
    argument,
    check_floats,
    has_hooks,
    original_forward,
    position_of,
    replacement_of,
)


def head_of(model: Any) -> Module | None:
    """Returns the output layer of a model that takes labels."""
    takes_labels = position_of("labels", original_forward(model)) is not None
    head = model.get_output_embeddings() if takes_labels else None
    return head if isinstance(head, Module) else None


def replacements_for(head: Any, model: Module) -> dict[Module, Replacement]:
    if original_forward(head) is not Linear.forward:
        raise Unsupported(f"it is a {type(head).__module__}.{type(head).__name__}, and not a plain linear layer")
    check_floats(head)
    if has_hooks(head):
        raise Unsupported(
            "it has hooks, as when it is sharded on its own, so its weight may be gone when the loss needs it"
        )
    return {head: Head(), model: ModelWithHead(position_of("labels", original_forward(model)) or 0)}


@dataclass(frozen=True)
class ModelWithHead:
    """Tells the head whether there are labels. The head may since have been wrapped, replaced or copied."""

    labels_position: int

    def __call__(self, model: Any, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if argument("labels", self.labels_position, args, kwargs) is None:
            return original(model, *args, **kwargs)
        heads = [each for each in model.get_output_embeddings().modules() if isinstance(replacement_of(each), Head)]
        for head in heads:
            head.triton_ops_has_labels = True
        try:
            return original(model, *args, **kwargs)
        finally:
            for head in heads:
                head.triton_ops_has_labels = False


@dataclass(frozen=True)
class Head:
    def __call__(self, head: Any, original: Callable[..., Any], input: Tensor) -> Tensor:
        may_wait = getattr(head, "triton_ops_has_labels", False) and not has_hooks(head)
        logits = lazy_logits(input, head.weight, head.bias) if may_wait else None
        return original(head, input) if logits is None else logits
