"""A call as one line of text, the same on the command line, in a list of shapes and in a stored entry.

topk --shape 4096x32768 --k 32 --dtype bfloat16
"""

import re
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

import torch

from triton_ops.runtime.rows import VECTOR_BYTES
from triton_ops.runtime.strides import dense_strides

# Every value that each flag was given. A switch has the value "".
Flags = Mapping[str, Sequence[str]]

MAX_ELEMENTS = 2**40
_SHORT_DTYPES = {"bf16": "bfloat16", "fp16": "float16", "fp32": "float32", "fp64": "float64"}
_SIZES = r"[0-9]{1,18}(?:\s*[x\u00d7]\s*[0-9]{1,18}){0,63}"
_TENSOR = re.compile(rf"({_SIZES})(?:\s*/\s*({_SIZES}))?(?:\s*\+\s*([0-9]{{1,18}}))?")
# A word with a backslash or with one of the dashes that editors make of "--", or a flag with one hyphen.
_STRAY_WORD = re.compile(r"(?<!\S)(?:\S*[\\\u2010-\u2015\u2212]|-[A-Za-z])\S*")


class TensorSpec(NamedTuple):
    """A tensor without its values."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    offset: int = 0  # elements past a 16-byte boundary

    @property
    def extent(self) -> int:
        """Elements from that boundary to the tensor's end."""
        if 0 in self.shape:
            return self.offset
        return self.offset + 1 + sum((size - 1) * step for size, step in zip(self.shape, self.strides, strict=True))

    @property
    def layout(self) -> str:
        """SHAPE[/STRIDES][+OFFSET]"""
        axes = zip(self.shape, self.strides, _row_major(self.shape), strict=True)
        is_contiguous = all(step == dense or size == 1 for size, step, dense in axes)
        text = "x".join(map(str, self.shape)) or "0d"
        text += "" if is_contiguous else "/" + "x".join(map(str, self.strides))
        return text + (f"+{self.offset}" if self.offset else "")


def contiguous(shape: Sequence[int], dtype: torch.dtype) -> TensorSpec:
    return TensorSpec(tuple(shape), _row_major(shape), dtype)


def _row_major(shape: Sequence[int]) -> tuple[int, ...]:
    return tuple(dense_strides(shape, range(len(shape))[::-1]))


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def quoted(text: str) -> str:
    """A user's text for a message: short, and with no control characters."""
    return repr(text if len(text) <= 60 else text[:60] + "...")


def split_line(line: str) -> tuple[str, Flags]:
    if stray := _STRAY_WORD.search(line):
        hint = "a call takes one line" if "\\" in stray[0] else "a flag starts with two plain hyphens, as in --k"
        raise ValueError(f"cannot read the word {quoted(stray[0])}: {hint}")
    op, *parts = re.split(r"\s--", " ".join(line.lower().split()))
    flags: dict[str, list[str]] = {}
    for part in parts:
        name, value = re.split(r"\s?=\s?|\s|$", part, maxsplit=1)
        flags.setdefault(name, []).append(value)
    return op, flags


def check_flags(op: str, flags: Flags, required: Collection[str], optional: Collection[str]) -> None:
    for name in flags:
        if name not in (*required, *optional):
            known = ", ".join(f"--{each}" for each in (*required, *optional))
            raise ValueError(f"{op} takes {known}, and not {quoted('--' + name)}")
    for name in required:
        if name not in flags:
            # It may be there, run into the value before it.
            unread = [
                f"--{flag} {quoted(text)}"
                for flag, texts in flags.items()
                for text in texts
                if re.search(r"\s[^x\d]|-\D", text)
            ]
            raise ValueError(f"{op} needs --{name}" + "".join(f", and cannot read {each}" for each in unread[:1]))


def parse_switch(flags: Flags, name: str) -> bool:
    for text in filter(None, flags.get(name, ())):
        raise ValueError(f"--{name} takes no value, but {quoted(text)} follows it")
    return name in flags


def parse_int(flag: str, text: str) -> int:
    if not re.fullmatch(r"[-+]?[0-9]{1,18}", text):
        raise ValueError(f"{flag} must be one whole number, not {quoted(text)}; repeat the flag to give several")
    return int(text)


def parse_dtype(flag: str, text: str) -> torch.dtype:
    dtype = vars(torch).get(_SHORT_DTYPES.get(text, text.removeprefix("torch.")))
    if not isinstance(dtype, torch.dtype):
        raise ValueError(f"{flag} must be a dtype such as bf16, float32 or int64, not {quoted(text)}")
    return dtype


def parse_tensor(flag: str, text: str, dtype: torch.dtype) -> TensorSpec:
    if text == "0d":
        return contiguous((), dtype)
    if not (match := _TENSOR.fullmatch(text)):
        raise ValueError(f"{flag} must be sizes joined by x, such as 4096x32768, not {quoted(text)}")
    shape, strides, offset = (tuple(map(int, re.findall("[0-9]+", part or ""))) for part in match.groups())
    if 0 in shape:
        raise ValueError(f"{flag} {text} is empty, so there is nothing to run")
    if strides and len(strides) != len(shape):
        raise ValueError(f"{flag} {text} has {len(shape)} sizes and {len(strides)} strides")
    tensor = TensorSpec(shape, strides or _row_major(shape), dtype, sum(offset) % (VECTOR_BYTES // dtype.itemsize))
    if max(tensor.extent, contiguous(shape, dtype).extent) > MAX_ELEMENTS:
        raise ValueError(f"{flag} {quoted(text)} is too large: the limit is 2**40 elements")
    return tensor


def parse_tensors(flags: Flags) -> list[TensorSpec]:
    """Every `--shape` in every `--dtype`."""
    dtypes = [parse_dtype("--dtype", text) for text in flags.get("dtype", ["float32"])]
    return [parse_tensor("--shape", text, dtype) for text in flags["shape"] for dtype in dtypes]


def parse_ints(flags: Flags, name: str, default: int | None = None) -> list[int]:
    return [parse_int(f"--{name}", text) for text in flags.get(name, [str(default)])]


def parse_choices(flags: Flags, name: str, choices: Sequence[str]) -> Sequence[str]:
    """The first choice is the default."""
    for text in flags.get(name, ()):
        if text not in choices:
            raise ValueError(f"--{name} must be {' or '.join(choices)}, not {quoted(text)}")
    return flags.get(name, choices[:1])


def call_line(op: str, tensor: TensorSpec, k: int, options: Mapping[str, bool]) -> str:
    """A call of one of the top-k ops, with those of the `options` that are true."""
    words = f"{op} --shape {tensor.layout} --k {k} --dtype {dtype_name(tensor.dtype)}"
    return " ".join([words, *filter(options.get, options)])
