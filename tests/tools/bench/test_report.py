"""`triton-ops report`, and its page in a browser."""

import html
import json
import os
import re
import shutil
import subprocess
from dataclasses import replace
from pathlib import Path
from xml.etree import ElementTree

import pytest
from typer.testing import CliRunner

from tests.support import ROOT, run_python
from triton_ops.tools.bench.results import COMPILED, OURS, TORCH, Result, Run
from triton_ops.tools.bench.results_file import save_run
from triton_ops.tools.cli.main import app

HOSTILE = "<script>document.body.remove()</script> $\\x$ | [a](b) \x07"
FORMAT_1 = Path(__file__).with_name("format_1") / "results.json"


@pytest.fixture(autouse=True)
def _in_a_folder_with_results(tmp_path, monkeypatch):
    """The leads over the fastest baseline are 32, 1/2, 1/1.01, and 1.01 in the grid, whose geometric mean is 2."""
    monkeypatch.chdir(tmp_path)
    plans = [{"call": "", "config": "radix segments=2", "origin": "own entry"}]
    cell = {"shape": [64, 8191], "k": 32, "dtype": "float32", "sorted": True, "data": "randn"}
    results = [
        Result("topk", HOSTILE, {}, "wins", "exact", 10**6, {OURS: 1, TORCH: 32}, plans=plans, default_us=3),
        Result("fuse", "loser", {}, HOSTILE, "exact", 10**9, {OURS: 400, TORCH: 900, COMPILED: 200}),
        Result("fuse", "tied", {}, "", "exact", 10**9, {OURS: 101, TORCH: 100}, baseline_errors={COMPILED: HOSTILE}),
        Result("topk", "grid", cell, "", "exact", 10**6, {OURS: 100, TORCH: 101}, plans=plans),
        Result("topk", "crashed", {}, "", "failed", error=HOSTILE),
    ]
    save_run(Run(HOSTILE, results, {"topk": {OURS: 16.5, HOSTILE: 1}}, copy_tb_per_s=2.0), Path("my run.json"))
    elsewhere = [
        Result("fuse", "tied", {}, "", "wrong"),
        Result("fuse", "loser", {}, HOSTILE, "exact", 10**9, {OURS: 100, TORCH: 50}),
        Result("fuse", "loser", {"another": "shape"}, "", "exact", 10**9, {OURS: 7, TORCH: 7}),
        replace(results[0], gpu_us={OURS: 1}),
        results[3],
    ]
    save_run(Run("H200 " + HOSTILE, elsewhere), Path("other.json"))
    runs = {"torch": ([4.0, 2.0], 10, 100), "torch compiled": ([4.0, 2.0], 4, 50), HOSTILE: ([4.0, 2.5], 5, 25)}
    runs = {name: dict(zip(("losses", "step_ms", "peak_mb"), run, strict=True)) for name, run in runs.items()}
    training = {"format_version": 1, "versions": {}, "gpu": HOSTILE, "tasks": {"sae": runs}}
    Path("steps.json").write_text(json.dumps(training))


def report(*arguments):
    return CliRunner().invoke(app, ["report", *map(str, arguments)])


def test_markdown_leads_with_the_verdict_and_every_loss():
    assert report("my run.json", "--output", "my page.MD").exit_code == 0
    page = Path("my page.MD").read_text(encoding="utf-8")
    verdict = page.split("\n## ")[1]
    assert "is 2.00 times as fast" in verdict
    assert "slower in 2 of 4 timed cases, and in 1 by more than the noise" in verdict
    assert re.search(r"loser.*\+100\.0% .*torch\.compile.*\n.*tied.*\+1\.0% \(noise\)", verdict)
    assert re.search("Exact results: 4 of 5.*crashed.*failed", verdict, re.DOTALL)
    assert re.search(r"could not run.*tied.*torch\.compile", verdict, re.DOTALL)
    assert "| fuse | 2 | 0.70x | 0.50x | 1.49x | 0.50x in 1 |" in verdict
    assert "was 3.00 in geometric mean" in page
    assert "| 125% |" in page  # 2.5 TB/s
    assert not re.search(r"(?<!\\)(<script|\$|\[a)|\x07", page)

    images = re.findall(r"\]\(my%20page(-\d+\.svg)\)", page)
    texts = ["".join(ElementTree.parse(f"my page{each}").getroot().itertext()) for each in images]
    assert len(texts) == 6
    assert HOSTILE[:-1] in texts[0]
    assert "radix" in texts[4]


def test_the_figures_have_cases_with_no_baseline_and_name_the_one_that_needs_less_memory():
    times, peaks = {OURS: 1, TORCH: 2, HOSTILE: 3}, {OURS: 5 * 10**6, TORCH: 9 * 10**6, HOSTILE: 4 * 10**6}
    plans = [{"call": "", "config": "latent", "origin": "heuristic"}]
    results = [
        Result("head", "hungry", {}, "", "exact", 0, times, peaks),
        Result("head", "level", {}, "", "exact", 0, times, peaks | {OURS: 4_010_000}),
        Result("attention", "alone", {}, "", "exact", 0, {OURS: 7e3}, {OURS: 10**6}, wall_us={OURS: 8e3}, plans=plans),
    ]
    save_run(Run("H100", results), Path("run.json"))
    assert report("run.json", "--output", "page.md").exit_code == 0
    figures = Path("page.md").read_text(encoding="utf-8").partition("## The workloads in figures")[2]
    assert re.search(r"hungry.* \| 5\.0 / 9\.0 \| \\<script.* 4\.0 \|\n.*level.* \| 4\.0 / 9\.0 \|  \|\n", figures)
    assert re.search(r"attention, in ms.*\n.*\n.*alone.* \| 7\.00 ± 0\.07 \|  \|  \| 8\.00 \| 1\.0 \|  \|\n", figures)
    assert re.search(r"alone.* \| latent \| heuristic \|", figures)


def test_a_gather_has_no_bandwidth_and_running_out_of_memory_is_told_briefly():
    plans = [{"call": "gather_linear --shape 4x8", "config": "", "origin": "heuristic"}]
    errors = {COMPILED: "OutOfMemoryError: CUDA out of memory. Tried to allocate 4.00 GiB. GPU 0 has"}
    result = Result("products", "a", {}, "", "exact", 10**9, {OURS: 1, TORCH: 2}, plans=plans, baseline_errors=errors)
    save_run(Run("H100", [result], copy_tb_per_s=2.0), Path("run.json"))
    assert report("run.json", "--output", "page.md").exit_code == 0
    page = Path("page.md").read_text(encoding="utf-8")
    assert "| OutOfMemoryError: CUDA out of memory. |" in page
    assert ("## Bandwidth" in page, "% |" in page) == (False, False)


def test_the_opening_gives_the_gain_over_eager_and_over_compiled_torch():
    training = json.loads(Path("steps.json").read_text())
    runs = training["tasks"]["sae"]
    runs[OURS] = runs.pop(HOSTILE)
    runs["triton_ops compiled"] = runs[OURS] | {"step_ms": 1.0}
    Path("steps.json").write_text(json.dumps(training))
    assert report("my run.json", "--training", "steps.json", "--output", "page.md").exit_code == 0
    opening = Path("page.md").read_text(encoding="utf-8").partition("A time is")[0]
    assert re.findall(r"Added to (.*?), .*? (\S+) times", opening) == [
        ("torch.compile", "4.00"),
        ("eager torch", "2.00"),
    ]


def test_real_steps_open_the_report_with_a_chart_of_where_memory_runs_out():
    def run(step_ms, gigabytes):
        return {"losses": [1.0], "step_ms": step_ms, "peak_mb": 1000 * gigabytes}

    training = json.loads(Path("steps.json").read_text())
    ours = {OURS: run(300, 17), "triton_ops compiled": run(200, 16)}
    training["tasks"] |= {
        "glm5_8k": {TORCH: run(600, 40), "torch compiled": run(500, 20), **ours},
        "glm5_16k": {"torch compiled": run(2000, 79), **ours},
        "glm5_32k": {},
        "qwen4_8k": ours,
    }
    training["out_of_memory"] = {"glm5_16k": [TORCH], "glm5_32k": [TORCH, "torch compiled", HOSTILE]}
    Path("steps.json").write_text(json.dumps(training))
    assert report("my run.json", "--training", "steps.json", "--output", "page.md").exit_code == 0
    real, made_up = Path("page.md").read_text(encoding="utf-8").split("\n## ")[1:3]
    assert "Added to torch.compile, our ops make a whole step 2.50 to 10.00 times as fast" in real
    assert "GLM-5, 8192 tokens | 2.50x | 16.0 / 20.0 | 2.00x | 17.0 / 40.0 |" in real
    assert "GLM-5, 16384 tokens | 10.00x | 16.0 / 79.0 |  | 17.0 / out of memory |" in real
    assert "| Eager torch |  |  | out of memory |" in real
    assert ("autoencoder" in real, "autoencoder" in made_up, real.count("![")) == (False, True, 1)
    assert not re.search(r"(?<!\\)<script|\x07", real)
    words = list(ElementTree.parse("page-1.svg").getroot().itertext())
    assert {"Eager torch is out of memory", "torch.compile is out of memory", "32768"} <= set(words)


def test_training_steps_come_first_with_their_losses():
    assert report("my run.json", "--training", "steps.json", "--output", "page.md").exit_code == 0
    page = Path("page.md").read_text(encoding="utf-8")
    assert re.match(
        r"Steps of made-up models.*\| 5\.00 \| 0\.80x \(slower\) \| 2\.00x \| 25 \|",
        page.split("\n## ")[1],
        re.DOTALL,
    )
    assert "| 2 | 4.0000 | 4.0000 | 2.5000 | 12.50% | 25.00% |" in page
    assert not re.search(r"(?<!\\)<script|\x07", page)


def test_another_gpu_stands_beside_the_workloads_that_both_runs_have():
    assert report("my run.json", "--beside", "other.json", "--output", "page.md").exit_code == 0
    page = Path("page.md").read_text(encoding="utf-8")
    section = page.split("\n## Beside another GPU\n")[1].split("\n## ")[0]
    assert re.search(r"On H200.* is 2\.00 times as fast .* from 1\.00 to 4\.00 times", section)
    figures = [line.split(" | ")[-4:] for line in section.splitlines()[-3:]]
    assert figures == [
        ["1.0", "32.00x", "1.0", " |"],
        ["400.0", "2.25x", "100.0", "0.50x (slower) |"],
        ["101.0", "0.99x (slower)", "wrong", " |"],
    ]
    assert not re.search(r"(?<!\\)<script|\x07", page)


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs Chromium")
def test_the_page_in_a_wide_and_a_narrow_browser(tmp_path):
    assert report("my run.json", "--training", "steps.json", "--beside", "other.json").exit_code == 0
    page = Path("my run.html").read_text(encoding="utf-8")
    assert not re.search(r'(src|href)="(?!data:|#)', page)
    frames = "".join(f'<iframe width={width} srcdoc="{html.escape(page)}"></iframe>' for width in (1300, 360))
    Path("frames.html").write_text(
        f"""<meta charset="utf-8">{frames}<script>onload = () => {{
            const seen = [...document.querySelectorAll("iframe")].map(({{contentDocument: page}}) => ({{
                overflow: page.documentElement.scrollWidth - page.documentElement.clientWidth,
                drawn: [...page.images].filter(each => each.naturalWidth > 0).length,
                scripts: page.scripts.length,
                title: page.querySelector("h1").textContent,
            }}));
            document.body.textContent = JSON.stringify(seen);
        }}</script>""",
        encoding="utf-8",
    )
    offline = "--disable-background-networking --disable-component-update --disable-sync --disable-quic --no-first-run"
    command = ["chromium", "--headless", "--disable-gpu", *offline.split(), "--dump-dom"]
    command += ["--no-sandbox"] * (os.geteuid() == 0)  # Chromium has none for root
    command += [f"--user-data-dir={tmp_path / 'profile'}", (tmp_path / "frames.html").as_uri()]
    document = subprocess.run(command, capture_output=True, text=True, check=True, timeout=120).stdout
    seen = json.loads(html.unescape(re.search("<body>(.*)</body>", document)[1]))
    assert seen == [{"overflow": 0, "drawn": 6, "scripts": 0, "title": f"triton-ops on {HOSTILE[:-1]}\\x07"}] * 2


def test_matplotlibs_warnings_and_notes_stay_out_of_the_output():
    results = [Result("topk", name, {}, "", "exact", 0, {OURS: 1, TORCH: 2}) for name in ("\u6a21\u578b", "W" * 300)]
    save_run(Run("H100", results), Path("odd.json"))
    result = run_python("-m", "triton_ops", "report", "odd.json", MPLCONFIGDIR=str(Path("odd.json") / "no folder"))
    assert (result.returncode, result.stderr) == (0, "")


def test_older_files_and_runs_with_no_gpu():
    save_run(Run(None, [Result("topk", "a", {}, "", "exact")]), Path("checked.json"))
    for results, words in ((FORMAT_1, "slower in 0 of 2"), ("checked.json", "Nothing was timed")):
        assert report(results, "--output", "page.html").exit_code == 0
        assert words in Path("page.html").read_text(encoding="utf-8")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["missing.json"], "missing.json cannot be read"),
        (["my run.json", "--output", "my run.json"], "must end in .html or .md"),
        (["my run.json", "--output", "no/folder.md"], "cannot write no/folder"),
        (["my run.json", "--training", "my run.json"], "results of `python bench/training`: it has no tasks"),
        (["my run.json", "--beside", FORMAT_1], "has none of the workloads that my run.json timed"),
        (["saved.html"], "is the results file"),
        (["my run.json", "--beside", "saved.html", "--output", "saved.html"], "is the results file"),
    ],
)
def test_bad_files_are_named_and_nothing_is_lost(arguments, message):
    shutil.copy("my run.json", "saved.html")
    result = report(*arguments)
    assert (result.exit_code, message in result.output) == (2, True), result.output
    assert Path("saved.html").read_bytes() == Path("my run.json").read_bytes()


def test_the_published_report_is_that_of_the_published_results():
    others = ["--training", ROOT / "bench" / "h100-training.json", "--beside", ROOT / "bench" / "h200.json"]
    assert report(ROOT / "bench" / "h100.json", *others, "--output", "h100.md").exit_code == 0
    assert Path("h100.md").read_bytes() == (ROOT / "bench" / "report" / "h100.md").read_bytes()
