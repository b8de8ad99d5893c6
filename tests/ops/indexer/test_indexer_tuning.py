"""The indexer in the tools: its line of flags, its configs, and the bound on its scratch memory."""

import math

import pytest
from typer.testing import CliRunner

from tests.ops.indexer.support import causal, exact_factors, indexer_backward_of
from triton_ops import indexer_topk, record_shapes
from triton_ops.core.gpu import UNNAMED_GPU, model_named
from triton_ops.tools.cli.main import app
from triton_ops.tuning.calls import parse_line


def call_with(flags):
    (call,) = parse_line(f"indexer_topk --k 2048 --dtype bf16 --lengths --shape {flags}")
    return call


def test_a_recorded_call_reads_back_as_the_same_line(tmp_path):
    query, key, _ = exact_factors(3, 9, leading=(2,))
    with record_shapes(tmp_path / "list"):
        indexer_topk(query, key[0], None, 2, starts=causal(3), key_mask=causal(9) > 1, relu=False, block=4, sorted=True)
    line = (tmp_path / "list").read_text().splitlines()[-1]
    flags = "--keys 9 --block 4 --starts --key-mask --no-weights --no-relu --sorted"
    assert line == f"indexer_topk --shape 2x3x3x8 --k 2 --dtype bfloat16 {flags}" == str(parse_line(line)[0])


@pytest.mark.parametrize("shape", ["8192x32x128", "1x128x256 --keys 99999", "4x999x1x64 --block 128", "99x24x80"])
def test_on_any_gpu_the_default_is_legal_and_a_stored_call_has_its_own_key(shape):
    call = call_with(shape)
    for gpu in map(model_named, ("H100", "A100", "B200")):
        problem = call.problem(gpu)
        assert call.space.why_illegal(call.plan(problem, None).config, problem) is None
        assert call.space.key_of(problem) == call.space.key_of(call.problem(UNNAMED_GPU))


@pytest.mark.parametrize(
    "shape", ["32768x32x128", "131072x64x128 --starts", "8x20000x16x256 --key-mask", "64x1x1x64 --keys 16777216"]
)
def test_scratch_memory_is_bounded_but_for_where_each_keys_slots_start(shape):
    call = call_with(shape)
    forward, backward = (x.plan(x.problem(UNNAMED_GPU), None) for x in (call, indexer_backward_of(call)))
    assert forward.scratch_bytes < 400e6
    assert backward.scratch_bytes - 4 * math.prod(call.key.shape[:-1]) < 400e6


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--shape 8192x128", "--shape must have the queries, the heads and their width"),
        ("--shape 8x4x16 --keys 0", "--keys 0 is out of range"),
        ("--shape 8x4x16 --block 0", "block must be at least 1"),
        ("--shape 8x200x16", "query has 200 heads"),
        ("--shape 8x4x16 --dtype int8", "query has dtype torch.int8"),
    ],
)
def test_bad_flags_are_named(flags, message):
    result = CliRunner().invoke(app, f"explain indexer_topk --k 2 {flags} --gpu H100".split())
    assert (result.exit_code, message in result.output) == (2, True)
