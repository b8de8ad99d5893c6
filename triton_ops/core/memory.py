"""Whether a kernel may read a tensor through its pointer. Every tensor passes here on its way to a launch.

Many a `torch.Tensor` is not what its pointer says: autograd's zero tensors and a storage that FSDP has freed have no
memory, a negated view has the wrong sign, and a transform's wrapper holds another tensor. Such a tensor goes through
torch's dispatcher, which makes a plain one of it wherever that can be done. What is left is refused.
"""

from collections.abc import Iterable
from typing import Any

from torch import Tensor, is_grad_enabled
from torch.nn import Parameter

from triton_ops.core.compat import has_storage
from triton_ops.core.tensors import TensorSpec

PLAIN_TYPES = frozenset((Tensor, Parameter))
_PASSED_BY_VALUE = frozenset((float, int, bool, type(None)))

# A tensor with no memory has its offset into the storage as its address, and no storage is this large.
_ABOVE_ANY_OFFSET = 2**40


def keys_of(operands: Iterable[Any], may_record: bool = True) -> list[Any] | None:
    """All that a plan depends on, or None if a tensor's memory may not hold its values.

    A tensor's key is a plain tuple, which is much quicker to make than a `TensorSpec`. A number's is its type.
    """
    keys: list[Any] = []
    try:
        for x in operands:
            kind = type(x)
            if kind is Tensor or kind is Parameter:
                address = x.data_ptr()
                if x.is_neg() or (address < _ABOVE_ANY_OFFSET and _has_no_memory(x, address)):
                    return None
                records = x.requires_grad and may_record and is_grad_enabled()
                keys.append((x.shape, x.stride(), x.dtype, address & 15, x.device, records))
            elif kind in _PASSED_BY_VALUE:
                keys.append(kind)
            else:
                return None
    except RuntimeError:  # it has no storage or no strides: it is sparse, nested or a wrapper
        return None
    return keys


def _has_no_memory(tensor: Tensor, address: int) -> bool:
    return address <= tensor.storage_offset() * tensor.element_size() and not tensor.is_meta and tensor.numel() > 0


def spec_from(key: Any) -> Any:
    """A tensor's `TensorSpec`, a number's type, or None."""
    if isinstance(key, type):
        return None if key is type(None) else key
    shape, strides, dtype, misalignment, *rest = key
    return TensorSpec(tuple(shape), strides, dtype, -(-misalignment // dtype.itemsize), *rest)


def check_memory(function: str, names: Iterable[str], values: Iterable[Any]) -> None:
    """Refuses a tensor whose storage was freed, among arguments that the dispatcher has been through."""
    for name, value in zip(names, values, strict=False):
        if type(value) in PLAIN_TYPES and _is_freed(value):
            raise RuntimeError(
                f"{function}: {name} has shape {list(value.shape)} but no memory. Its storage was freed, "
                "as FSDP does with a parameter outside its module's forward and backward passes"
            )


def _is_freed(tensor: Tensor) -> bool:
    return keys_of([tensor]) is None and has_storage(tensor) and tensor.untyped_storage().nbytes() == 0
