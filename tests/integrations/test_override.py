"""`enable` and `disable`. In the interpreter they act on CPU tensors."""

import contextlib
import functools
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts
from typer.testing import CliRunner

import triton_ops
from tests.ops.topk.support import assert_matches_oracle
from tests.support import DEVICE, run_python
from triton_ops.integrations import override
from triton_ops.tools.cli.main import app


@pytest.fixture(autouse=True)
def taken(monkeypatch):
    """The first option of each call that reached our kernels."""
    calls, ours = [], override.run_dispatched
    monkeypatch.setattr(override, "run_dispatched", lambda *call: (calls.append(call[2][0]), ours(*call))[1])
    yield calls
    triton_ops.disable()


def tied(*shape):
    return torch.randint(3, shape, device=DEVICE).float()


def test_functions_methods_and_out_get_our_order(taken):
    x, out = tied(5, 40), (torch.empty(0, device=DEVICE), torch.empty(0, dtype=torch.int64, device=DEVICE))
    triton_ops.enable()
    assert_matches_oracle(torch.topk(x, 7), x, 7)
    assert_matches_oracle(x.topk(k=2, dim=0, largest=False, sorted=False), x, 2, 0, False, False)
    assert torch.topk(x, 3, out=out).values is out[0]
    assert_matches_oracle(out, x, 3)
    with ThreadPoolExecutor(1) as pool:
        assert_matches_oracle(pool.submit(x.topk, 4).result(), x, 4)
    triton_ops.disable()
    x.topk(5)
    assert taken == [7, 2, 3, 4]


def test_kthvalue_and_median_get_our_order_and_torchs_own_gradients(taken):
    x, out = (
        tied(3, 9).requires_grad_(),
        (torch.empty(0, device=DEVICE), torch.empty(0, dtype=torch.int64, device=DEVICE)),
    )

    def results(module):
        found = [*module.kthvalue(x, 2), *module.median(x, 0, True), module.median(x.T)]
        found += torch.autograd.grad(found[0].sum() + found[2].sum() * 2 + found[4] * 3, x)
        return [*found, *map(torch.clone, module.median(x.detach(), 1, out=out))]

    with triton_ops.enable():
        torch.testing.assert_close(results(torch), results(triton_ops))
        assert x.kthvalue(3).values.mul_(2).grad_fn.next_functions[0][0].name() == "KthvalueBackward0"
    assert taken == [2, 0, 0, 1, 3]


def test_blocks_nest_and_restore_even_after_an_error(taken):
    x = tied(20)
    with contextlib.suppress(KeyError), triton_ops.enable():
        with triton_ops.enable():
            x.topk(1)
        with triton_ops.disable():
            x.topk(2)
        x.topk(3)
        raise KeyError
    x.topk(4)
    assert taken == [1, 3]


def test_what_we_do_not_take_behaves_as_in_torch(taken):
    def outcomes():
        x, found = torch.arange(6.0, device=DEVICE), []
        calls = [
            lambda: x.topk(0),
            lambda: x[0].topk(1),
            lambda: x.topk(7),
            lambda: x.topk(1, 3),
            lambda: x.cfloat().topk(1),
            lambda: x.kthvalue(7),
            lambda: x[:0].median(0),
            lambda: [x[:0].median().isnan()],
        ]
        for call in [*calls, lambda: torch.topk(x, 2, out=(x.double(), x.long()))]:
            try:
                found.append([each.tolist() for each in call()])
            except (RuntimeError, IndexError, TypeError) as error:
                found.append((type(error), str(error).splitlines()[0]))
        return found

    expected = outcomes()
    with triton_ops.enable():
        assert outcomes() == expected
    assert taken == []


def test_short_float64_rows_are_taken_for_any_k(taken):
    x = torch.randn(600, dtype=torch.float64, device=DEVICE)
    with triton_ops.enable():
        for k in (300, 3):
            assert_matches_oracle(x.topk(k), x, k)
    assert taken == [300, 3]


def test_autograd_and_a_policy_that_names_aten_topk(taken):
    saving = functools.partial(create_selective_checkpoint_contexts, [torch.ops.aten.topk.default])
    x = tied(3, 30).requires_grad_()
    with triton_ops.enable():
        assert x.topk(2).values.grad_fn.name() == "TopkBackward0"
        checkpoint(lambda x: x.topk(4).values.exp(), x, use_reentrant=False, context_fn=saving).sum().backward()
    assert taken == [2, 4]  # not again in the backward pass
    assert torch.equal(x.grad, *torch.autograd.grad(triton_ops.topk(x, 4).values.exp().sum(), x))


def test_code_that_was_compiled_before_follows_the_switch(taken):
    compiled, x = torch.compile(lambda x: x.topk(6), fullgraph=True), tied(4, 600)
    compiled(x)
    with triton_ops.enable():
        assert_matches_oracle(compiled(x), x, 6)
        assert_matches_oracle(torch.vmap(lambda row: row.topk(5))(x), x, 5)
    assert taken == [6, 5]


@pytest.mark.gpu
def test_a_graph_captures_our_kernels(taken):
    x, graph = tied(64, 5000), torch.cuda.CUDAGraph()
    with triton_ops.enable(), torch.cuda.graph(graph):
        result = x.topk(9)
    x.copy_(tied(64, 5000))
    graph.replay()
    assert_matches_oracle(result, x, 9)
    assert taken == [9]


SCRIPT = """
import multiprocessing, sys, warnings
import torch
from neighbour import DEVICE

def choose(k):
    torch.zeros(3, 50, device=DEVICE).topk(k)

if __name__ == "__main__":
    choose(2)
    print(sys.argv[1:], warnings.formatwarning.__module__)
    child = multiprocessing.get_context("spawn").Process(target=choose, args=(3,))
    child.start()
    child.join()
    sys.exit(7)
"""
INTERPRET = {} if DEVICE.type == "cuda" else {"TRITON_INTERPRET": "1"}


@pytest.fixture
def script(tmp_path):
    (tmp_path / "neighbour.py").write_text(f"DEVICE = {DEVICE.type!r}")
    (path := tmp_path / "my script.py").write_text(SCRIPT)
    return path


def test_run_leaves_the_script_its_arguments_and_status_and_records_its_children_too(script):
    shapes, arguments = script.with_name("shapes.txt"), ["--help", "--record", "a b", "--", "-k"]
    result = run_python("-m", "triton_ops", "run", "--record", shapes, script, *arguments, **INTERPRET)
    assert (result.returncode, result.stdout, result.stderr) == (7, f"{arguments} warnings\n", "")
    assert shapes.read_text().splitlines()[1:] == [f"topk --shape 3x50 --k {k} --dtype float32" for k in (2, 3)]


@pytest.mark.slow
def test_run_under_torchrun(script):
    script.write_text(
        "import os, torch, neighbour\ntorch.zeros(9, device=neighbour.DEVICE).topk(1 + int(os.environ['RANK']))"
    )
    shapes, launcher = script.with_name("shapes.txt"), "-m torch.distributed.run --nproc-per-node 2"
    meeting = "--rdzv-backend c10d --rdzv-endpoint 127.0.0.1:0 --local-addr 127.0.0.1"
    result = run_python(*f"{launcher} {meeting} -m triton_ops run --record".split(), shapes, script, **INTERPRET)
    assert result.returncode == 0, result.stderr
    assert sorted(shapes.read_text().splitlines()[1:]) == [f"topk --shape 9 --k {k} --dtype float32" for k in (1, 2)]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["missing.py"], "missing.py is not a file"),
        (["--record", "no/folder.txt", "my script.py"], "cannot write file"),
        (["--record", "my script.py", "neighbour.py"], "is a Python file"),
    ],
)
def test_run_refuses_bad_files(script, monkeypatch, arguments, message):
    monkeypatch.chdir(script.parent)
    before = [path.read_text() for path in sorted(script.parent.glob("*.py"))]
    result = CliRunner().invoke(app, ["run", *arguments])
    assert (result.exit_code, message in result.output) == (2, True), result.output
    assert [path.read_text() for path in sorted(script.parent.glob("*.py"))] == before


RECORDED = """
import torch, triton_ops
x, targets = torch.randn(4, 64), torch.zeros(4, dtype=torch.int64)
x.topk(5, largest=False)
triton_ops.moe_route(x, 2, groups=4, top_groups=2, group_top=1, normalize=False, return_scores=True, return_counts=True)
triton_ops.topk_mask(x, 3, keep_ties=True)
triton_ops.in_top_k(x, targets, 3, ties="exclude", finite_only=True)
"""


def test_run_records_cpu_calls_and_every_option_for_the_other_commands(tmp_path):
    (script := tmp_path / "train.py").write_text(RECORDED)
    result = run_python("-m", "triton_ops", "run", "--record", shapes := tmp_path / "shapes.txt", script)
    assert result.returncode == 0, result.stderr
    lines = shapes.read_text().splitlines()[1:]
    assert [line.partition(" --dtype float32 ")[2] for line in lines] == [
        "--smallest",
        "--groups 4 --top-groups 2 --group-top 1 --unnormalized --return-scores --return-counts",
        "--keep-ties",
        "--ties exclude --finite-only",
    ]
    for line in lines:
        assert CliRunner().invoke(app, ["explain", *line.split()]).output.splitlines()[0] == line
    measured = CliRunner().invoke(
        app, ["bench", "--from", str(shapes), "--backward", "--output", str(tmp_path / "results.json")]
    )
    assert measured.exit_code == 0, measured.output
