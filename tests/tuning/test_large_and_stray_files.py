"""A store with thousands of entries, and files that are not where a lookup reads."""

import json
import math
import random
import time

import pytest
import torch
import triton
from typer.testing import CliRunner

import triton_ops
from tests.support import DEVICE
from tests.tuning.support import GPU, call_of, looked_up, path_of, store
from triton_ops.core.gpu import UNNAMED_GPU
from triton_ops.tools.cli.main import app
from triton_ops.tuning import lookup
from triton_ops.tuning.calls import parse_line, space_of

LINE = "topk --shape 3x512 --k 4"


def write(folder, lines):
    op = call_of(lines[0]).function
    measured = {"us": 1.0, "noise_us": 0.1, "default_us": 2.0, "complete": True, "triton": triton.__version__}
    entries = [{"call": line, "config": None, "revision": space_of(op).revision, **measured} for line in lines]
    path_of(folder, op).parent.mkdir(parents=True, exist_ok=True)
    path_of(folder, op).write_text(
        json.dumps({"format_version": 1, "gpu": GPU.name, "multiprocessors": 132, "entries": entries})
    )
    lookup.reload()


def seconds(work):
    start = time.process_time()
    work()
    return time.process_time() - start


@pytest.mark.parametrize(
    "template",
    ["topk --shape {}x8192 --k 32 --dtype bfloat16", "add --shape {}x4096 --dtype bfloat16 --operand b=4096"],
)
def test_6900_entries_cost_a_lookup_far_less_than_reading_them_all(folder, template):
    """Against this machine's own speed."""
    lines = [template.format(2 * rows) for rows in range(1, 6901)]
    one_line = seconds(lambda: [parse_line(line) for line in lines[:300]]) / 300
    write(folder, lines)
    assert seconds(lambda: looked_up(lines[0])) < 6900 * one_line / 3
    new = [template.format(rows) for rows in range(1001, 13000, 120)]
    assert seconds(lambda: [looked_up(line) for line in new]) < 100 * one_line * 10
    assert [looked_up(lines[at])[1].entry.call for at in (0, 3000, 6899)] == [lines[at] for at in (0, 3000, 6899)]


def random_line(choose, op):
    shape = [choose.choice([1, 2, 3, 6, 8, 24, 40, 48, 144, 240]) for _ in range(choose.randint(1, 3))]
    words = f"{op} --shape {'x'.join(map(str, shape))}"
    if op == "add":
        part = [choose.choice([1, size]) for size in shape[choose.randrange(len(shape)) :]]
        return f"{words} --operand b={choose.choice(['x'.join(map(str, part)), 'pyfloat', '0d'])}"
    options = {"topk": ["", " --dim 0", " --unsorted"], "moe_route": ["", " --groups 3 --top-groups 3"]}.get(op, [""])
    return f"{words} --k {choose.choice([1, 2, 32, 33])}{choose.choice(options)}"


@pytest.mark.parametrize("op", ["topk", "add", "moe_route", "in_top_k", "topk_mask"])
def test_every_call_finds_the_entry_that_a_search_of_all_would(folder, op):
    choose, space, keys = random.Random(0), space_of(op), {}
    while len(keys) < 400:
        try:
            call = call_of(random_line(choose, op))
        except ValueError:
            continue
        keys[str(call)] = space.key_of(call.problem(UNNAMED_GPU))
    stored = list(keys)[:300]
    write(folder, stored)

    def remoteness(a, b):
        steps = [
            weight * ((x - 1).bit_length() - (y - 1).bit_length())
            for weight, x, y in zip(space.weights, a.sizes, b.sizes, strict=True)
        ]
        exact = math.hypot(*(math.log2(x / y) for x, y in zip(a.sizes, b.sizes, strict=True)))
        return math.hypot(*steps) if a.family == b.family else math.inf, round(exact, 9), a.detail != b.detail

    for line, key in keys.items():
        nearest, found = min(remoteness(key, keys[each]) for each in stored), looked_up(line)[1]
        assert remoteness(key, keys[found.entry.call]) == nearest if found else nearest[0] > 1.75


def command(*words):
    return " ".join(CliRunner().invoke(app, words).output.split())


@pytest.mark.parametrize(
    ("place", "cause"),
    [
        (lambda path: path.with_name("topk.JSON"), "its name must be exactly .*topk.json"),
        (lambda path: path.with_name("TopK.json"), "its name must be exactly .*topk.json"),
        (lambda path: path.parent.parent / GPU.name / path.name, "its name must be exactly .*topk.json"),
        (lambda path: path.parent.parent / path.name, "it must be in a folder that is named after its GPU"),
    ],
    ids=["suffix", "stem", "folder", "no folder"],
)
def test_a_stray_file_is_named_with_the_cause(folder, place, cause):
    stray = place(path := store(folder, LINE, None))
    stray.parent.mkdir(exist_ok=True)
    path.rename(stray)
    with pytest.warns(triton_ops.ConfigWarning, match=f"{stray} is ignored: {cause}"):
        triton_ops.topk(torch.randn(3, 512, device=DEVICE), 4)
    for words in (("configs", "list", "--op", "topk"), ("env",)):
        assert stray.name in (output := command(*words))
        assert f"ignored: {cause.partition('.*')[0]}" in output


def test_a_file_in_place_of_the_folder_is_named(folder):
    folder.write_text("{}")
    with pytest.warns(triton_ops.ConfigWarning, match="is a file, not a folder"):
        triton_ops.topk(torch.randn(3, 512, device=DEVICE), 4)
    for words in (("configs", "list"), ("env",), ("tune", *LINE.split())):
        assert "(TRITON_OPS_CONFIG_DIR) is a file, not a folder" in command(*words)
