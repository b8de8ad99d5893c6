"""What the tests share."""

import os
import re
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import torch

import triton_ops
from triton_ops.core.memory import keys_of, spec_from

DEVICE = torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")
ROOT = Path(__file__).parents[2]

# What the manual promises. These are not taken from the source, so that a test fails if the source loses one.
MATMUL_DTYPES = (torch.float16, torch.bfloat16, torch.float32)
FLOAT_DTYPES = (*MATMUL_DTYPES, torch.float64)
INTEGER_DTYPES = (torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)
REAL_DTYPES = (*FLOAT_DTYPES, *INTEGER_DTYPES)
ELEMENTWISE_DTYPES = (torch.bool, *REAL_DTYPES)
_BINARY_NAMES = """add sub mul div floor_divide remainder fmod pow minimum maximum fmin fmax atan2 squared_difference
eq ne gt ge lt le logical_and logical_or logical_xor bitwise_and bitwise_or bitwise_xor
bitwise_left_shift bitwise_right_shift"""
BINARY_NAMES = tuple(_BINARY_NAMES.split())


def as_bits(tensor):
    return tensor.view({1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}[tensor.element_size()])


def assert_same_bits(actual, expected):
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    torch.testing.assert_close(as_bits(actual.detach().cpu()), as_bits(expected.detach().cpu()), rtol=0, atol=0)


def random_bits(shape, dtype):
    """Every bit pattern is equally likely: denormals, huge values and NaNs of both signs included."""
    raw = torch.randint(0, 256, (*shape, dtype.itemsize), dtype=torch.uint8)
    return raw.view(dtype).squeeze(-1).to(DEVICE)


def special_values(dtype):
    if dtype == torch.bool:
        return torch.tensor([False, True])
    if not dtype.is_floating_point:
        limits = torch.iinfo(dtype)
        return torch.tensor([limits.min, limits.min + 1, 0, 1, limits.max - 1, limits.max], dtype=dtype)
    limits = torch.finfo(dtype)
    positive = torch.tensor([0, limits.tiny * limits.eps, limits.tiny, 1, limits.max, torch.inf], dtype=dtype)
    bits = as_bits(positive)
    integers = torch.iinfo(bits.dtype)
    bits = torch.cat([bits, bits[-1:] + 1, bits.new_tensor([integers.max])])  # the first NaN and the last
    return torch.cat([bits, bits | integers.min]).view(dtype)


def run_python(*arguments, **environment):
    """A fresh process, in which Triton compiles unless told otherwise."""
    inherited = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(command, env=inherited | environment, capture_output=True, text=True, check=False)


def blocks_of(page, language):
    return re.findall(f"^```{language}\n(.*?)^```", page.read_text(encoding="utf-8"), re.DOTALL | re.MULTILINE)


def functions_in(page):
    """Those that the examples on a page of the manual define."""
    names, source = {"torch": torch, "triton_ops": triton_ops}, "\n".join(blocks_of(ROOT / "docs" / page, "python"))
    exec("\n".join(re.findall(r"^def .*\n(?: .*\n|\n)+", source, re.MULTILINE)), names)
    return SimpleNamespace(**names)


def described(op, operands, *options):
    """The description of a call on these real tensors."""
    return op.describe(list(map(spec_from, keys_of(operands))), options)


def by_reference(op, operands, *options):
    return described(op, operands, *options).reference(*operands)
