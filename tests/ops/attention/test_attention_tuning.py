"""Attention in the tools: its line of flags, its configs, its kinds of data, and the bound on its scratch memory."""

import pytest
from typer.testing import CliRunner

from tests.ops.attention.support import factors, random_indices
from tests.ops.indexer.support import causal
from tests.support import DEVICE
from triton_ops import record_shapes, sparse_attention
from triton_ops.core.gpu import UNNAMED_GPU, model_named
from triton_ops.ops.attention import configs
from triton_ops.tools.bench.case import cases_of
from triton_ops.tools.cli.main import app
from triton_ops.tuning.calls import parse_line
from triton_ops.tuning.data import chosen_keys

H100 = model_named("H100")
LATENT = "64x576 --k 2048 --latent --dv 512"
MINIMAX = "64x128 --k 16 --block 128 --kv-heads 4 --per-head"
QWEN = "16x256 --k 512 --block 4 --kv-heads 2"


def passes(flags):
    return [
        parse_line(f"sparse_attention{each} --dtype bf16 --lengths --shape {flags}")[0] for each in ("", "_backward")
    ]


def algorithms(flags, gpu=H100):
    return " ".join(type(x.plan(x.problem(gpu), None).config).__name__.lower() for x in passes(flags))


def test_a_recorded_call_reads_back_as_the_same_lines(tmp_path):
    (query, key, _), indices = factors(3, 9, leading=(2,)), random_indices(2, 3, 2, 5, blocks=3)
    options = {"starts": causal(3), "key_mask": causal(9) > 1, "block": 4, "value_dim": 8, "sinks": query[0, 0, :, 0]}
    with record_shapes(tmp_path / "list"):
        sparse_attention(query, key[0].requires_grad_(), None, indices, **options).sum().backward()
    flags = "--shape 2x3x4x16 --k 5 --dtype float32 --keys 9"
    flags += " --block 4 --starts --key-mask --kv-heads 2 --dv 8 --latent --per-head"
    lines = (tmp_path / "list").read_text().splitlines()[-2:]
    assert lines == [f"sparse_attention {flags} --sinks", f"sparse_attention_backward {flags}"]
    assert lines == [str(parse_line(line)[0]) for line in lines]


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        (f"32768x{LATENT}", "latent latent"),
        (f"8192x{QWEN}", "masked masked"),
        (f"131072x{QWEN}", "gather gather"),
        (f"32768x{MINIMAX}", "blocks blocks"),
        (f"1x{MINIMAX} --keys 32768", "gather gather"),
        ("16384x32x128 --k 512 --kv-heads 8", "gather masked"),
    ],
)
def test_the_shape_decides_the_algorithm(flags, expected):
    assert algorithms(flags) == expected


def test_gluon_gives_way_to_its_twin(monkeypatch):
    assert algorithms(f"512x{LATENT}", model_named("B200")) == "gather gather"
    assert algorithms("512x64x576/36928x577x1 --k 2048 --latent --dv 512") == "gather gather"
    monkeypatch.setattr(configs, "IS_KNOWN_TRITON", False)
    assert algorithms(f"512x{LATENT}") == "gather gather"


@pytest.mark.parametrize(
    "flags", [f"999x{LATENT}", f"999x{QWEN}", f"4x999x{MINIMAX}", "99x200x80 --k 9", "99x3x576 --k 9"]
)
def test_on_any_gpu_the_default_is_legal_and_a_stored_call_has_its_own_key(flags):
    for call in passes(flags):
        for problem in (call.problem(model_named(name)) for name in ("H100", "A100", "B200")):
            assert call.space.why_illegal(call.plan(problem, None).config, problem) is None
            assert call.space.key_of(problem) == call.space.key_of(call.problem(UNNAMED_GPU))


@pytest.mark.parametrize(
    "flags", [f"131072x{LATENT}", f"32768x{QWEN}", f"131072x{QWEN}", f"64x4096x{QWEN}", f"131072x{MINIMAX}"]
)
def test_scratch_memory_is_bounded_but_for_the_keys_gradient_in_float32(flags):
    forward, backward = passes(flags)
    problem = backward.problem(H100)
    totals = 4 * problem.batches * problem.n * problem.kv_heads * (problem.d + problem.dv * problem.has_value)
    assert forward.plan(forward.problem(H100), None).scratch_bytes < 1e9
    assert backward.plan(problem, None).scratch_bytes - totals < 2.6e9


@pytest.mark.parametrize(
    ("kind", "least", "most"), [("randn", 0.05, 0.15), ("shared", 0.78, 0.86), ("local", 0.7, 0.85)]
)
def test_how_many_keys_neighbours_share(kind, least, most):
    ends = causal(40) + 1960
    indices = chosen_keys(kind, ends * 0, ends, 2000, 1, 200)[:, 0]
    assert (indices < ends[:, None]).all()
    assert least < (indices[1:, :, None] == indices[:-1, None]).sum() / indices[1:].numel() < most
    assert (indices == 0).any(1).all() == (kind == "local")


@pytest.mark.parametrize(
    "flags", ["2x5x4x8 --kv-heads 2 --per-head --sinks --starts", "5x2x8 --block 2 --latent --dv 4 --keys 9"]
)
def test_the_benchmarks_check_accepts_ours_and_the_baseline_but_no_other_result(flags):
    (call,) = parse_line(f"sparse_attention --k 3 --lengths --shape {flags}")
    *_, case = cases_of(call, ["randn"])
    inputs, functions = case.make_inputs(DEVICE), case.implementations()
    ours = functions["triton_ops"](*inputs)
    assert case.is_right(ours, inputs)
    assert case.is_right(functions["torch"](*inputs), inputs)
    assert not case.is_right((*ours[:-1], ours[-1] * 1.001), inputs)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--shape 8192x128", "--shape must have the queries, the heads and their width"),
        ("--shape 8x4x16 --kv-heads 3", "query has 4 heads, which is not a multiple"),
        ("--shape 8x4x16 --dv 0", "--kv-heads and --dv must be at least 1"),
        ("--shape 8x4x16 --latent --dv 17", "value_dim = 17 is out of range"),
    ],
)
@pytest.mark.parametrize("op", ["sparse_attention", "sparse_attention_backward"])
def test_bad_flags_are_named(op, flags, message):
    result = CliRunner().invoke(app, f"explain {op} --k 2 {flags} --gpu H100".split())
    assert (result.exit_code, message in result.output) == (2, True)
