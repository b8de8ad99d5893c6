"""Ways into the ops from the rest of PyTorch: `torch.topk` itself, and DTensors."""

from typing import Any

from triton_ops.ops import dispatch


def _on_dtensors(op: str, *arguments: Any) -> Any:
    from triton_ops.integrations.dtensor import run  # only now, because importing DTensor takes a second

    return run(op, *arguments)


dispatch.on_dtensors = _on_dtensors
