"""Calls as text, and lists of them."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.tuning.support import call_of
from triton_ops.core.gpu import UNNAMED_GPU
from triton_ops.core.tensors import TensorSpec
from triton_ops.tools.bench.suites import suite
from triton_ops.tuning.calls import parse_line
from triton_ops.tuning.shape_list import read_calls

CLEAN = "topk --shape 4096x32768 --k 32 --dtype bfloat16"


@pytest.mark.parametrize(
    "typed",
    [
        "topk --shape 4096x32768 --k 32 --dtype bf16",
        "  TopK\t--K=32   --Shape 4096 X 32768 --dtype = torch.BFloat16 ",
        "topk --shape 4096\u00d732768 --k\u00a032 --dtype BF16 --dim -1",
        "topk --shape 4096x32768/32768x1+8 --k 32 --dtype bf16 --dim 1",
    ],
)
def test_a_call_may_be_typed_in_many_ways(typed):
    assert str(call_of(typed)) == CLEAN


def test_repeated_flags_give_every_combination():
    calls = parse_line("topk --shape 4x64 --shape 8x64 --k 2 --k 3 --k 4 --dtype fp16 --dtype int8 --unsorted")
    assert len(set(calls)) == 12
    assert str(calls[-1]) == "topk --shape 8x64 --k 4 --dtype int8 --unsorted"


def test_operands_differ_from_the_shape_and_dtype_as_described():
    call = call_of("where --shape 4x8 --dtype bf16 --operand condition=4x1 --operand other=pyint --operand input=fp32")
    assert call.operands == (TensorSpec((4, 1), (1, 1), torch.bool), TensorSpec((4, 8), (8, 1), torch.float32), int)


def test_every_built_in_call_reads_back():
    for call in (*suite("workloads"), *suite("common")):
        assert call_of(str(call)).problem(UNNAMED_GPU) == call.problem(UNNAMED_GPU)


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("top-k --shape 4x8 --k 2", "op must be one of add, .*moe_route, .*topk, .*not 'top-k'"),
        ("topk --shape 4x8", "topk needs --k"),
        ("topk --shape 4x8 \u2013k 32", "cannot read the word '\u2013k': a flag starts with two plain hyphens"),
        ("topk \u2014shape 4x8 --k 2", "cannot read the word '\u2014shape'"),
        ("topk --shape 4x8 -k 2", "cannot read the word '-k'"),
        ("topk --shape 4x8 \\", "cannot read the word .*: a call takes one line"),
        ("topk --shape 4x8 k 2", "needs --k, and cannot read --shape '4x8 k 2'"),
        ("topk --shape 4x8--k 2", "needs --k, and cannot read --shape '4x8--k 2'"),
        ("topk --shape 4x8 --k", "--k must be one whole number"),
        ("topk --shape 4x8 --k 2,4", "repeat the flag"),
        ("topk --shape 4x8 --k 9", "k = 9 is out of range.*n = 8"),
        ("topk --shape 4x8 --k 0", "--k 0 .* nothing to choose"),
        ("topk --shape 4x8 --k 2 --dim 2", "dim = 2 is out of range"),
        ("topk --shape 4,096x32,768 --k 2", "--shape must be sizes joined by x.*'4,096x32,768'"),
        ("topk --shape 4096 32768 --k 2", "--shape must be sizes joined by x"),
        ("topk --shape 0x8 --k 2", "is empty"),
        ("topk --shape 4x8/1 --k 2", "2 sizes and 1 strides"),
        ("topk --shape 9999999x9999999 --k 2", r"limit is 2\*\*40"),
        ("topk --shape 4x8 --k 2 --dtype tensor", "--dtype must be a dtype"),
        ("topk --shape 4x8 --k 2 --dtype complex64", "complex64, which is not one of"),
        ("topk --shape 4x8 --k 2 --unsorted false", "--unsorted takes no value"),
        ("add --shape 4x8 --k 2", "add takes --shape, --dtype, --operand, and not '--k'"),
        ("add --shape 4x8 --operand c=8", "once for each of a, b, out"),
        ("add --shape 4x8 --operand b=7", "do not broadcast"),
        ("add --shape 4x8 --operand b=2x4x8", r"shape of the result, which is \[2, 4, 8\]"),
        ("add --shape 4x8 --operand out=int8", "cannot take a torch.float32 result"),
        ("where --shape 4x8 --operand condition=pybool", "must be a tensor"),
        ("bitwise_and --shape 4x8", "float"),
    ],
)
def test_a_bad_call_gets_its_cause(line, cause):
    with pytest.raises(ValueError, match=cause):
        parse_line(line)


WORDS = (
    "--shape 4x8 0d 8/0 4x8+3 --k 2 -1 --dim --dtype bool int8 uint16 qint8 --operand b=pyint a=pyfloat out=4x8 b= ="
)


@settings(max_examples=300)
@given(st.sampled_from(["topk", "add", "pow", "select", "add_scaled"]), st.lists(st.sampled_from(WORDS.split())))
def test_any_line_gives_calls_that_read_back_or_a_value_error(op, words):
    try:
        calls = parse_line(" ".join([op, "--shape 4x8", *words]))
    except ValueError:
        return
    assert [str(call_of(str(call))) for call in calls] == [str(call) for call in calls]


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_a_list_as_editors_save_it(tmp_path, newline, encoding):
    lines = [CLEAN.upper() + "  # the SAE, größer", "", " \t", "# add --shape 1", "  add --shape 8"]
    (tmp_path / "list").write_bytes(newline.join(lines).encode(encoding))
    calls = read_calls(tmp_path / "list", parse_line)
    assert list(map(str, calls)) == [CLEAN, "add --shape 8 --dtype float32"]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"# nothing\n\n", "list lists no calls"),
        (f"{CLEAN}\n\ntopk --shape 8\n".encode(), "list, line 3: topk needs --k"),
        (CLEAN.encode("utf-16"), "list is not UTF-8"),
        (None, "list cannot be read: No such file"),
    ],
)
def test_a_bad_list_is_named(tmp_path, content, cause):
    if content is not None:
        (tmp_path / "list").write_bytes(content)
    with pytest.raises(ValueError, match=cause):
        read_calls(tmp_path / "list", parse_line)
