"""A call as one line of text, the same on the command line, in a list of shapes and in a stored entry.

topk --shape 4096x32768 --k 32 --dtype bfloat16
"""

import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from triton_ops.core.tensors import VECTOR_BYTES, TensorSpec, contiguous, row_major

# Every value that each flag was given. A switch has the value "".
FlagValues = Mapping[str, Sequence[str]]

MAX_ELEMENTS = 2**40
_SHORT_DTYPES = {"bf16": "bfloat16", "fp16": "float16", "fp32": "float32", "fp64": "float64"}
_SIZES = r"[0-9]{1,18}(?:\s*[x\u00d7]\s*[0-9]{1,18}){0,63}"
_TENSOR = re.compile(rf"({_SIZES})(?:\s*/\s*({_SIZES}))?(?:\s*\+\s*([0-9]{{1,18}}))?")
# A word with a backslash or with one of the dashes that editors make of "--", or a flag with one hyphen.
_STRAY_TOKEN = re.compile(r"(?<!\S)(?:\S*[\\\u2010-\u2015\u2212]|-[A-Za-z])\S*")


class Flag(NamedTuple):
    """A flag for an op's option. Its `default` is an int or None, a tuple of choices, or a bool for a switch.

    With the type `float` in place of a default, it is a share from 0 to 1.
    """

    name: str
    help: str
    default: Any
    negated: str | None = None  # the option that a switch turns off
    is_required: bool = False
    stands_for: str | None = None  # the field, where that has another name

    @property
    def field(self) -> str:
        return self.negated or self.stands_for or self.name.replace("-", "_")

    def parse(self, given: FlagValues) -> Sequence[Any]:
        texts = given.get(self.name, ())
        if isinstance(self.default, bool):
            for text in filter(None, texts):
                raise ValueError(f"--{self.name} takes no value, but {quoted(text)} follows it")
            return [bool(texts) != self.default]
        if isinstance(self.default, tuple):
            for text in set(texts) - set(self.default):
                raise ValueError(f"--{self.name} must be {' or '.join(self.default)}, not {quoted(text)}")
            return texts or self.default[:1]
        if self.default is float:
            return [parse_share(f"--{self.name}", text) for text in texts] or [None]
        values = [parse_int(f"--{self.name}", text) for text in texts]
        if self.is_required and min(values, default=1) < 1:
            raise ValueError(f"--{self.name} {min(values)} leaves nothing to choose")
        return values or [self.default]

    def spelled(self, value: Any) -> str:
        """Returns the flag with a space before it, or nothing for the default."""
        if isinstance(self.default, bool):
            return f" --{self.name}" * (bool(value) != self.default)
        return (
            ""
            if value is None or value == (self.default[0] if isinstance(self.default, tuple) else self.default)
            else f" --{self.name} {value}"
        )


def switch(flag: str, help: str, negated: str | None = None) -> Flag:
    return Flag(flag, help, bool(negated), negated)


K, DIM = Flag("k", "how many to take.", None, is_required=True), Flag("dim", "the dimension.", -1)
BIAS = switch("bias", "with a bias.")


def layout_of(tensor: TensorSpec) -> str:
    """SHAPE[/STRIDES][+OFFSET]"""
    axes = zip(tensor.shape, tensor.strides, row_major(tensor.shape), strict=True)
    is_contiguous = all(step == dense or size == 1 for size, step, dense in axes)
    text = "x".join(map(str, tensor.shape)) or "0d"
    text += "" if is_contiguous else "/" + "x".join(map(str, tensor.strides))
    return text + (f"+{tensor.offset}" if tensor.offset else "")


def quoted(text: str) -> str:
    """A user's text for a message: short, and with no control characters."""
    return repr(text if len(text) <= 60 else text[:60] + "...")


def split_line(line: str) -> tuple[str, FlagValues]:
    if stray := _STRAY_TOKEN.search(line):
        hint = "a call takes one line" if "\\" in stray[0] else "a flag starts with two plain hyphens, as in --k"
        raise ValueError(f"cannot read the word {quoted(stray[0])}: {hint}")
    op, *parts = re.split(r"\s--", " ".join(line.lower().split()))
    given: dict[str, list[str]] = {}
    for part in parts:
        name, value = re.split(r"\s?=\s?|\s|$", part, maxsplit=1)
        given.setdefault(name, []).append(value)
    return op, given


def check_flags(op: str, given: FlagValues, required: Collection[str], optional: Collection[str]) -> None:
    for name in given:
        if name not in (*required, *optional):
            known = ", ".join(f"--{each}" for each in (*required, *optional))
            raise ValueError(f"{op} takes {known}, and not {quoted('--' + name)}")
    for name in required:
        if name not in given:
            # It may be there, run into the value before it.
            unread = [
                f"--{flag} {quoted(text)}"
                for flag, texts in given.items()
                for text in texts
                if re.search(r"\s[^x\d]|-\D", text)
            ]
            raise ValueError(f"{op} needs --{name}" + "".join(f", and cannot read {each}" for each in unread[:1]))


def parse_int(flag: str, text: str) -> int:
    if not re.fullmatch(r"[-+]?[0-9]{1,18}", text):
        raise ValueError(f"{flag} must be one whole number, not {quoted(text)}; repeat the flag to give several")
    return int(text)


def parse_share(flag: str, text: str) -> float:
    if not re.fullmatch(r"(?:[0-9]{1,30}\.?[0-9]{0,30}|\.[0-9]{1,30})(?:e[-+]?[0-9]{1,3})?", text) or float(text) > 1:
        raise ValueError(f"{flag} must be one number from 0 to 1, such as 0.95, not {quoted(text)}")
    return float(text)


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
    tensor = TensorSpec(shape, strides or row_major(shape), dtype, sum(offset) % (VECTOR_BYTES // dtype.itemsize))
    if max(tensor.extent, contiguous(shape, dtype).extent) > MAX_ELEMENTS:
        raise ValueError(f"{flag} {quoted(text)} is too large: the limit is 2**40 elements")
    return tensor


def parse_tensors(given: FlagValues) -> list[TensorSpec]:
    """Every `--shape` in every `--dtype`."""
    dtypes = [parse_dtype("--dtype", text) for text in given.get("dtype", ["float32"])]
    return [parse_tensor("--shape", text, dtype) for text in given["shape"] for dtype in dtypes]
