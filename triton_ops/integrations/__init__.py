"""Ways into the ops from the rest of PyTorch: `torch.topk` itself, DTensors, and the transformers library."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from triton_ops.core.entry import for_dispatcher, intercept
from triton_ops.core.memory import PLAIN_TYPES
from triton_ops.core.op import Op, Operands, Options
from triton_ops.core.variadic import has_out


@intercept
def _on_dtensors(op: type[Op], operands: Operands, options: Options) -> Sequence[Any] | None:
    has_dtensor = any(
        isinstance(x, Tensor) and type(x) not in PLAIN_TYPES and hasattr(x, "placements") for x in operands
    )
    if not has_dtensor or has_out(op, operands, options):  # such a call comes here again without its `out`
        return None
    from triton_ops.integrations.dtensor import run  # only now, because importing DTensor takes a second

    operands, options = op.checked(operands, options)
    return run(op.name, for_dispatcher(op, operands, options), options)
