"""Whether a kernel may read a tensor through its pointer. Every tensor passes here on its way to a launch.

Many a `torch.Tensor` is not what its pointer says: autograd's zero tensors and a storage that FSDP has freed have no
memory, a negated view has the wrong sign, and a transform's wrapper holds another tensor. Such a tensor goes through
torch's dispatcher, which makes a plain one of it wherever that can be done. What is left is refused.
"""

from collections.abc import Iterable
from typing import Any

import torch

PLAIN_TYPES = frozenset((torch.Tensor, torch.nn.Parameter))

# A tensor with no memory has its offset into the storage as its address, and no storage is this large.
_ABOVE_ANY_OFFSET = 2**40


def address_of(value: Any) -> int | None:
    """None unless this is a tensor whose memory holds its values."""
    if type(value) not in PLAIN_TYPES or value.is_neg():
        return None
    try:
        address = value.data_ptr()
    except RuntimeError:  # it has no storage: it is sparse, or a wrapper
        return None
    if address >= _ABOVE_ANY_OFFSET or address > value.storage_offset() * value.element_size():
        return address
    return address if value.is_meta or value.numel() == 0 else None


def is_plain(value: Any) -> bool:
    return address_of(value) is not None


def check_memory(function: str, names: Iterable[str], values: Iterable[Any]) -> None:
    """For arguments that the dispatcher has been through."""
    for name, value in zip(names, values, strict=False):
        if type(value) in PLAIN_TYPES and not is_plain(value) and _is_freed(value):
            raise RuntimeError(
                f"{function}: {name} has shape {list(value.shape)} but no memory. Its storage was freed, "
                "as FSDP does with a parameter outside its module's forward and backward passes"
            )


def _is_freed(tensor: torch.Tensor) -> bool:
    return torch._C._has_storage(tensor) and tensor.untyped_storage().nbytes() == 0
