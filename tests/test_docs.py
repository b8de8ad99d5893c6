"""The manual's examples run, its commands are real, and its links lead somewhere."""

import re
import shlex
from pathlib import Path

import pytest
import torch
import typer
from typer.testing import CliRunner

import triton_ops
from tests.support import ROOT, blocks_of, run_python
from triton_ops.tools.cli.main import app

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/**/*.md"))]
REFERENCE = ROOT / "docs" / "reference.md"  # its blocks are signatures
ONE_RANK = {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "1", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "0"}


def commands_of(page):
    found = (re.findall(r"(?:\btriton-ops|-m triton_ops) (.*)", block) for block in blocks_of(page, "sh"))
    return [shlex.split(line, comments=True) for lines in found for line in lines]


@pytest.fixture(autouse=True)
def _among_the_files_that_the_manual_names(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("shapes.txt").write_text("topk --shape 4x64 --k 2\n")
    Path("train.py").touch()
    torch.save(torch.randn(2, 60), "logits.pt")


def test_each_pages_examples_run_in_order():
    """Each page gets a process of its own, forked so that the package is imported only once."""
    script = """if True:
        import multiprocessing, runpy, sys, torch, triton_ops
        torch.manual_seed(0)
        for name in sys.argv[1:]:
            page = multiprocessing.get_context("fork").Process(target=runpy.run_path, args=(name, None, "__main__"))
            page.start()
            page.join()
            print(name, "ended with", page.exitcode)
    """
    examples = {f"{page.name}.py": code for page in PAGES if page != REFERENCE and (code := blocks_of(page, "python"))}
    for name, blocks in examples.items():
        Path(name).write_text("\n".join(blocks), encoding="utf-8")
    result = run_python("-c", script, *examples, **ONE_RANK)
    assert re.findall(r"(\S+) ended with 0", result.stdout) == list(examples) != [], result.stderr


@pytest.mark.parametrize("words", [words for page in PAGES for words in commands_of(page)], ids=" ".join)
def test_commands_parse_and_their_calls_can_be_planned(words):
    command, arguments = typer.main.get_command(app), words
    while hasattr(command, "commands"):
        command, arguments = command.commands[arguments[0]], arguments[1:]
    command.make_context(words[0], list(arguments))
    if "--shape" in words:
        result = CliRunner().invoke(app, ["explain", *arguments, "--gpu", "H100"])
        assert result.exit_code == 0, result.output


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_a_file_and_a_heading(page):
    for file, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
        target = page.parent / file if file else page
        assert target.exists(), file
        if anchor:
            headings = re.findall("^#+ (.*)", target.read_text(encoding="utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings], file


def test_the_gains_that_the_readme_and_the_guides_repeat_are_the_measured_ones():
    measured = (ROOT / "bench" / "report" / "h100.md").read_text(encoding="utf-8")
    pages = [page.read_text(encoding="utf-8") for page in (PAGES[0], *ROOT.glob("docs/guides/*.md"))]
    gains = re.findall(r"\| \d+\.\d\dx .*", "\n".join(pages))
    assert gains
    assert [each for each in gains if each not in measured] == []


def test_the_reference_has_an_entry_for_each_public_name():
    assert sorted(re.findall("^## `(.*)`", REFERENCE.read_text(encoding="utf-8"), re.MULTILINE)) == sorted(
        triton_ops.__all__
    )


def test_the_guide_to_adding_an_op_quotes_the_real_one():
    quoted = "".join(blocks_of(ROOT / "docs" / "development.md", "py"))
    source = "".join((ROOT / "triton_ops" / "ops" / "topk" / name).read_text() for name in ("in_top_k.py", "cases.py"))
    assert [line for line in quoted.splitlines() if line.partition(" ...")[0].partition("  # ")[0] not in source] == []


def test_the_walk_through_a_call_lists_its_launches_and_their_files():
    page = (ROOT / "docs" / "development.md").read_text()
    (command,) = re.findall("^triton-ops (explain moe_experts .*)", page, re.MULTILINE)
    launched = re.findall(r"(\w+_kernel):", CliRunner().invoke(app, command.split()).output)
    assert re.findall(r"`(\w+_kernel)`", page) == list(dict.fromkeys(launched))
    for kernels, files in re.findall(r"^\| (`\w+_kernel.*?) \| .* \| (.*) \|$", page, re.MULTILINE):
        source = "".join((ROOT / "triton_ops" / name).read_text() for name in re.findall("`(.*?)`", files))
        assert all(f"def {name}(" in source for name in re.findall("`(.*?)`", kernels))
