"""An elementwise call as text. `--shape` is the result's, and an `--operand` describes each that is not like it."""

from collections.abc import Iterator, Sequence

import torch

from triton_ops.core.checks import ELEMENTWISE_DTYPES, check_dtype
from triton_ops.core.tensors import TensorSpec, contiguous, dtype_name
from triton_ops.ops.elementwise.inference import Signature, infer
from triton_ops.ops.elementwise.primitives import PUBLIC, Primitive
from triton_ops.tuning.notation import Flags, Word, layout_of, parse_dtype, parse_tensor, parse_tensors, quoted

OPERAND = Word("operand", "one that differs, such as b=8192 or b=pyfloat.", None)
FUNCTIONS = {name: each.function for name, each in PUBLIC.items()} | {"select": "select"}
_NUMBERS = {"pyfloat": float, "pyint": int, "pybool": bool}


def line_of(primitive: Primitive, operands: Sequence[Signature], out: TensorSpec | None, result: TensorSpec) -> str:
    named = dict(zip(primitive.operands, operands, strict=True), **{"out": out} if out else {})
    for name, each in named.items():
        if isinstance(each, TensorSpec) and each.device != result.device:  # a 0-d CPU tensor is passed as a number
            named[name] = float if each.dtype.is_floating_point else bool if each.dtype == torch.bool else int
    tensors = [each for name, each in named.items() if isinstance(each, TensorSpec) and name != "condition"]
    usual = contiguous(result.shape, tensors[0].dtype if tensors else torch.float32)
    words = [f"{primitive.name} --shape {layout_of(usual)} --dtype {dtype_name(usual.dtype)}"]
    for name, operand in named.items():
        if (text := _operand_text(operand, _usual_operand(name, usual))) or name == "out":
            words.append(f"--operand {name}={text or layout_of(usual)}")
    return " ".join(words)


def parse(name: str, flags: Flags) -> Iterator[tuple[str, tuple[Signature, ...], TensorSpec | None]]:
    """For each call, the primitive's name, the operands and the `out`."""
    primitive, described = PUBLIC["select_gt" if name == "select" else name], {}
    for text in flags.get("operand", ()):
        operand, equals, description = (part.strip() for part in text.partition("="))
        if not equals or operand not in (*primitive.operands, "out") or operand in described:
            names = ", ".join((*primitive.operands, "out"))
            raise ValueError(f"--operand must be NAME=TEXT, once for each of {names}, not {quoted(text)}")
        described[operand] = description
    for usual in parse_tensors(flags):
        parsed = {each: _parse_operand(each, text, usual) for each, text in described.items()}
        operands = tuple(parsed.get(each) or _usual_operand(each, usual) for each in primitive.operands)
        result, out = (
            infer(primitive, operands).result,
            given if isinstance(given := parsed.get("out"), TensorSpec) else None,
        )
        for written in filter(None, (result, out)):
            check_dtype(primitive.function, "out", written.dtype, ELEMENTWISE_DTYPES)
            if written.shape != usual.shape:
                raise ValueError(
                    f"--shape {layout_of(usual)} must be the shape of the result, which is {list(written.shape)}"
                )
            if not torch.can_cast(result.dtype, written.dtype):
                raise ValueError(f"--operand out has dtype {written.dtype}, which cannot take a {result.dtype} result")
        yield primitive.name, operands, out


def _usual_operand(name: str, usual: TensorSpec) -> TensorSpec | type:
    """What an operand is when no `--operand` describes it."""
    if name == "alpha":
        return int
    return usual._replace(dtype=torch.bool) if name == "condition" else usual


def _operand_text(operand: TensorSpec | type, usual: TensorSpec | type) -> str:
    """Only what is unusual."""
    if isinstance(operand, type):
        return "" if operand is usual else f"py{operand.__name__}"
    parts = [layout_of(operand), dtype_name(operand.dtype)]
    usual_parts = [] if isinstance(usual, type) else [layout_of(usual), dtype_name(usual.dtype)]
    return ":".join(part for part in parts if part not in usual_parts)


def _parse_operand(name: str, text: str, usual: TensorSpec) -> TensorSpec | type:
    if text in _NUMBERS:
        if name in ("condition", "out"):
            raise ValueError(f"--operand {name} must be a tensor, not {text}")
        return _NUMBERS[text]
    if name == "alpha":
        raise ValueError(f"--operand alpha must be one of {', '.join(_NUMBERS)}, not {quoted(text)}")
    layout, _, dtype_text = (part.strip() for part in text.partition(":"))
    if layout[:1].isalpha() and not dtype_text:
        layout, dtype_text = layout_of(usual), layout
    flag, usual_dtype = f"--operand {name}", torch.bool if name == "condition" else usual.dtype
    return parse_tensor(flag, layout, parse_dtype(flag, dtype_text) if dtype_text else usual_dtype)
