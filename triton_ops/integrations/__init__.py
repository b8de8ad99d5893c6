"""Ways into the ops from the rest of PyTorch: `torch.topk` itself, DTensors, and the transformers library."""

from collections.abc import Sequence
from typing import Any

from triton_ops.core import entry
from triton_ops.core.op import Op, Operands, Options


def _on_dtensors(op: type[Op], operands: Operands, options: Options) -> Sequence[Any]:
    from triton_ops.integrations.dtensor import run  # only now, because importing DTensor takes a second

    return run(op.name, operands, options)


entry.on_dtensors = _on_dtensors
