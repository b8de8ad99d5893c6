"""`triton-ops tune`, `explain`, `configs list` and `env`."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
import triton
from typer.testing import CliRunner

from tests.support import DEVICE, run_python
from tests.tuning.misbehaviour import always_wrong
from tests.tuning.support import GPU, edit, looked_up, only_candidates, path_of, store, stored_entries
from triton_ops import ConfigWarning
from triton_ops.ops.topk.configs import Block
from triton_ops.tools.cli.main import app
from triton_ops.tuning import lookup
from triton_ops.tuning.sweeps import trial

LINE = "topk --shape 3x512 --k 4 --dtype float32"


def run(line):
    return CliRunner().invoke(app, line.split())


def shapes(count):
    return " ".join(f"--shape {64 + 8 * number}" for number in range(count))


def start(*words):
    """In a process group of its own, as a shell starts it."""
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    return subprocess.Popen([sys.executable, *" ".join(words).split()], start_new_session=True, **pipes)


def test_a_tuned_call_is_stored_used_and_not_tuned_twice(folder, tmp_path):
    (tmp_path / "list").write_text("topk --shape 2x8 --k 2\nadd --shape 64\nTOPK --shape 1x2x8 --k 2\n")
    result = run(f"tune topk --from {tmp_path / 'list'}")
    assert result.exit_code == 0, result.output
    (entry,) = stored_entries(folder)
    assert (entry["call"], entry["triton"]) == ("topk --shape 2x8 --k 2 --dtype float32", triton.__version__)
    assert 0 < entry["noise_us"] < entry["us"] <= entry["default_us"]
    assert all(text in result.stdout for text in ("default µs", entry["call"], str(path_of(folder))))
    lookup.reload()
    assert looked_up(entry["call"])[1].entry.us == entry["us"]

    before = path_of(folder).read_bytes()
    assert "1 of 1 calls were already stored" in run("tune topk --shape 2x8 --k 2").stdout
    assert path_of(folder).read_bytes() == before


def test_outdated_entries_and_forced_ones_are_tuned_again(folder, monkeypatch):
    only_candidates(monkeypatch, [])
    store(folder, "add --shape 64", None, triton="3.1.0")
    store(folder, "add --shape 128", None, us=1e-9)
    with pytest.warns(ConfigWarning, match="outdated"):
        run("tune add --shape 64 --shape 128")
    assert [(each["triton"], each["us"] == 1e-9) for each in stored_entries(folder, "add")] == [
        (triton.__version__, False),
        (triton.__version__, True),
    ]
    run("tune add --shape 128 --force")
    assert stored_entries(folder, "add")[1]["us"] != 1e-9


def test_a_budget_cuts_the_sweep_short_and_the_next_run_goes_on(folder):
    result = run(f"tune add {shapes(2)} --budget 0.001")
    assert result.exit_code == 0, result.output
    assert "2 of 2 calls are not finished" in result.stdout
    assert [entry["complete"] for entry in stored_entries(folder, "add")] == [False]
    run(f"tune add {shapes(2)}")
    assert [entry["complete"] for entry in stored_entries(folder, "add")] == [True, True]


def processes_in_session(session):
    def is_member(status):
        try:
            state, _, _, its_session = status.read_text().rpartition(")")[2].split()[:4]
        except OSError:
            return False
        return state != "Z" and int(its_session) == session

    return list(filter(is_member, Path("/proc").glob("[0-9]*/stat")))


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGKILL], ids=["ctrl-c", "kill"])
@pytest.mark.slow
def test_a_stopped_sweep_keeps_its_results_and_leaves_no_process(folder, stop):
    inherited = signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background job ignores Ctrl-C
    process = start("-m triton_ops tune add", shapes(200))
    signal.signal(signal.SIGINT, inherited)
    assert "[1/200" in process.stdout.readline()
    (os.killpg if stop == signal.SIGINT else os.kill)(process.pid, stop)
    output = process.communicate(timeout=60)[0]
    if stop == signal.SIGINT:
        assert (process.returncode, "calls are not finished" in output, "Traceback" in output) == (130, True, False)
    deadline = time.monotonic() + 30
    while processes_in_session(process.pid) and time.monotonic() < deadline:
        time.sleep(0.1)
    assert processes_in_session(process.pid) == []
    done = len(stored_entries(folder, "add"))
    assert f"{done} of {done + 1} calls were already stored" in run(f"tune add {shapes(done + 1)}").stdout
    assert len(stored_entries(folder, "add")) == done + 1


@pytest.mark.slow
def test_under_torchrun_the_ranks_share_the_calls_out(folder):
    torchrun = "-m torch.distributed.run --nproc-per-node 2 --rdzv-backend c10d --rdzv-endpoint 127.0.0.1:0"
    process = start(torchrun, "--local-addr 127.0.0.1 -m triton_ops tune add", shapes(3))
    output = process.communicate(timeout=240)[0]
    assert process.returncode == 0, output
    assert (output.count("rank 0 of 2: ["), output.count("rank 1 of 2: [")) == (2, 1)
    assert len(stored_entries(folder, "add")) == 3


def test_a_call_for_which_nothing_works_fails_the_command_but_no_other_rank(folder, monkeypatch):
    only_candidates(monkeypatch, [])
    monkeypatch.setattr(trial, "find_fault", always_wrong)
    result = run("tune add --shape 64")
    assert (result.exit_code, "not tuned: no config works" in result.stdout) == (1, True)
    assert "skipped flat block=1024 warps=4, which was wrong" in result.output
    monkeypatch.setenv("WORLD_SIZE", "2")
    assert run("tune add --shape 64").exit_code == 0
    assert not path_of(folder, "add").exists()


def test_calls_that_round_to_the_sizes_of_earlier_ones_come_last(folder):
    output = run("tune topk --shape 100x64 --shape 101x64 --shape 900x64 --k 2 --dry-run").stdout
    assert output.index("100x64") < output.index("900x64") < output.index("101x64")


def test_an_unreadable_file_stops_a_sweep_before_it_starts(folder):
    (path := store(folder, LINE, None)).write_text("{ oops")
    for flag in ("", "--force"):
        result = run(f"tune {LINE} {flag}")
        assert (result.exit_code, path.read_text()) == (2, "{ oops")
        assert f"{path} is not valid JSON" in result.output


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("tune", "say what to tune"),
        ("tune topk", "topk needs --shape"),
        ("tune --shape 4x8 --suite common", "--shape needs an op"),
        ("tune sort --suite common", "op must be one of"),
        ("tune quantile --shape 4x8 --quantiles 40", "takes no config"),
        ("tune quantile --shape 4x8 --q 0,5", "--q must be one number from 0 to 1"),
        ("tune quantile --shape 4x8", "needs either --q, or --quantiles"),
        ("tune add --suite common", "no call of add"),
        (
            "tune --suite everything",
            "--suite must be workloads, thresholds, products, head, experts, attention, common, grid or one of moe-",
        ),
        ("tune --from missing.txt", "missing.txt cannot be read"),
        (f"tune {LINE} --budget 0", "--budget must be above 0"),
        (f"tune {LINE} --timeout nan", "--timeout must be above 0"),
        (f"tune {LINE} --gpu H100", "--gpu goes with --dry-run"),
        ("explain topk --shape 4x8 --k 9", "k = 9 is out of range"),
        ("explain topk --shape 4294967296x2 --k 1 --dtype int64", "too large"),
        ("tune topk --shape 4294967296x2 --k 1 --dtype int64 --dry-run", "too large"),
        (f"explain {LINE} --gpu ...", "--gpu must name a GPU"),
        ("configs list --op sort", "op must be one of"),
    ],
)
def test_bad_options_get_their_cause(folder, line, cause):
    result = run(line)
    assert (result.exit_code, cause in result.output) == (2, True), result.output
    assert not folder.exists()


@pytest.mark.skipif(DEVICE.type == "cuda", reason="a limit of the interpreter")
def test_the_interpreter_refuses_large_calls(folder):
    assert "the limit is 65536 elements" in run("tune --suite distill").output


def test_with_no_gpu_a_dry_run_works_and_a_sweep_says_why_not(folder):
    script = """if True:
        from typer.testing import CliRunner
        from triton_ops.tools.cli.main import app
        for line in ("tune --suite distill --dry-run", "tune --suite distill", "explain add --shape 8", "env"):
            result = CliRunner().invoke(app, line.split())
            print(result.exit_code, result.output, end="@")
    """
    dry_run, sweep, explain, env, _ = run_python("-c", script, CUDA_VISIBLE_DEVICES="").stdout.split("@")
    assert dry_run.startswith("0 ")
    assert "topk --shape 4096x151936 --k 64 --dtype bfloat16" in dry_run
    assert sweep.startswith("2 Error: there is no GPU to measure")
    assert explain.startswith("2 Error: there is no GPU here, so name one with --gpu")
    assert "GPU: none" in env
    assert not folder.exists()


def test_explain_tells_where_the_config_comes_from(folders):
    assert "the heuristic, because nothing is stored for this GPU" in run(f"explain {LINE}").stdout
    path = store(folders[1], LINE, Block(4))
    own = run(f"explain {LINE}").stdout
    assert all(text in own for text in ("its own entry", f"{path} (user cache)", "block_kernel: 3 programs of 4 warps"))
    assert "triton_ops.pin_config('topk', {'algorithm': 'block', 'warps': 4})" in own
    assert f"its nearest neighbour, {LINE}" in run("explain topk --shape 4x400 --k 3").stdout
    assert "no usable entry is near" in run("explain topk --shape 4x400000 --k 3").stdout


def test_a_gpu_is_named_by_whole_words(folder):
    original = store(folder, LINE, Block(4)).read_text()
    for name in ("Acme A100 40GB", "Acme A100 80GB", "Acme A10"):
        (path := folder / name.lower().replace(" ", "-") / "topk.json").parent.mkdir()
        path.write_text(original.replace(GPU.name, name))
    assert "Acme A10," in run(f"explain {LINE} --gpu a10").stdout
    assert "its own entry" in run(f"explain {LINE} --gpu A100-80gb").stdout
    assert "could be any of 'Acme A100 40GB', 'Acme A100 80GB'" in run(f"explain {LINE} --gpu A100").output
    assert "nothing is stored for this GPU" in run(f"explain {LINE} --gpu Z9").stdout


def test_the_list_shows_entries_and_every_fault_as_plain_text(folders):
    store(folders[0], LINE, Block(4))
    path = store(folders[0], "topk --shape 9x9 --k 2", None, triton="[bold]1\x1b[2J")
    edit(path, lambda document: document["entries"].append({}))
    store(folders[1], "add --shape 8", None).write_text("{")
    output = run("configs list").stdout
    for text in (
        LINE,
        "block warps=4",
        "1.20x",
        "Triton '[bold]1\\x1b[2J'",
        "damaged: entry 3",
        "add.json is not valid",
    ):
        assert text in output
    assert "add.json" not in run("configs list --op topk").stdout
    assert "No such configs are stored" in run("configs list --gpu Z9").stdout


def test_env_reports_versions_and_the_store_and_no_other_variables(folder, monkeypatch):
    store(folder, LINE, Block(4))
    monkeypatch.setenv("TRITON_SECRET", "hidden")
    output = run("env").stdout
    assert all(text in output for text in (torch.__version__, triton.__version__, str(folder), "topk.json: 1 usable"))
    assert "hidden" not in output
    assert DEVICE.type == "cpu" or GPU.name in output
