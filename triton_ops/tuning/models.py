"""What is known of a GPU from its name alone, for one that is not here and for a file that does not say."""

import re

from triton_ops.core.device import Gpu

# The first whose words are all in a name counts.
_MODELS = (
    *(Gpu(name, 114, architecture="sm_90") for name in ("H100 PCIe", "H800 PCIe")),
    *(Gpu(name, 132, architecture="sm_90") for name in ("H100", "H800", "H200", "GH200")),
    Gpu("H20", 78, architecture="sm_90"),
    *(Gpu(name, 108, shared_memory=166912, architecture="sm_80") for name in ("A100", "A800")),
    Gpu("B200", 148, architecture="sm_100"),
)


def words_in(name: str) -> list[str]:
    return re.findall("[a-z0-9]+", name.lower())


def is_part_of(part: str, name: str) -> bool:
    """By whole words, so that A10 is not A100."""
    return set(words_in(part)) <= set(words_in(name))


def model_named(name: str) -> Gpu:
    """One that is not known is planned for as an H100 is, but borrows no configs."""
    return next((each._replace(name=name) for each in _MODELS if is_part_of(each.name, name)), Gpu(name))
