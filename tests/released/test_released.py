"""Programs and files of each release keep working. Each folder here has what a release's commit wrote."""

import inspect
import json
import pickle
import re
import shutil
from pathlib import Path
from unittest import mock

import pytest
import torch
import triton
import typer.main
from typer.testing import CliRunner

import triton_ops
from tests.support import run_python
from triton_ops.tools.cli.main import app

RELEASED = Path(__file__).parent
INTERFACES = {each.parent.name: json.loads(each.read_text()) for each in sorted(RELEASED.glob("*/interface.json"))}
NEW_DEFAULTS = {"top_groups": "None"}  # each has its upgrade step in the changelog
X = [[1.0, -2, 4, 9, 0.25, -1], [16, 3, -3, 2, 5, 0.5]]  # the input of the exported programs
each_release = pytest.mark.parametrize("release", INTERFACES)


@each_release
def test_every_name_and_parameter_is_still_there(release):
    assert set(INTERFACES[release]["names"]) <= set(triton_ops.__all__)
    for name, signature in INTERFACES[release]["signatures"].items():
        released = [[each, kind, NEW_DEFAULTS.get(each, default)] for each, kind, default in signature]
        parameters = inspect.signature(getattr(triton_ops, name)).parameters.values()
        today = [[x.name, str(x.kind), None if x.default is x.empty else repr(x.default)] for x in parameters]
        assert [each for each in today if each in released] == released
        assert all(
            kind == "KEYWORD_ONLY" and default for name, kind, default in today if [name, kind, default] not in released
        )


@pytest.mark.parametrize(
    ("release", "name"), [(each, name) for each in INTERFACES for name in INTERFACES[each]["schemas"]]
)
def test_a_schema_has_gained_only_arguments_with_defaults(release, name):
    arguments, results = INTERFACES[release]["schemas"][name].split(") -> ")
    today = str(getattr(torch.ops.triton_ops, name).default._schema)
    assert re.fullmatch(rf"{re.escape(arguments)}(, [^,=]+=[^,=]+)*\) -> {re.escape(results)}", today)


@each_release
def test_every_command_keeps_its_flags(release):
    for words, flags in INTERFACES[release]["commands"].items():
        command = typer.main.get_command(app)
        for word in words.split():
            command = command.commands[word]
        assert set(flags) <= {flag for parameter in command.params for flag in parameter.opts}


@each_release
def test_pickles_open_even_before_the_package_is_imported(release):
    routing, opcode, *public = pickle.loads((RELEASED / release / "objects.pickle").read_bytes())
    assert (type(routing), routing) == (triton_ops.Routing, ([0.5], [1], None, None))
    assert opcode is triton_ops.Opcode.MOD
    assert public == [getattr(triton_ops, name) for name in INTERFACES[release]["names"]]
    script = "import pickle, sys; print(pickle.load(open(sys.argv[1], 'rb'))[0].experts)"
    assert run_python("-c", script, RELEASED / release / "objects.pickle").stdout == "[1]\n"


def test_an_exported_program_loads_and_runs():
    x = torch.tensor(X, requires_grad=True)
    values, indices = x.topk(3)
    log_probs, masked = x.log_softmax(-1).gather(-1, indices), x * (x >= values[:, 1:2])
    parts = [values, masked, values[:, :2].softmax(-1), log_probs[:, :2], log_probs, torch.zeros(2, 1), 3 * x, 2**x]
    expected = torch.cat([*parts, torch.where(x > 0, x.abs().sqrt() * 1.5, x)], -1)
    actual = torch.export.load(RELEASED / "bbfe535" / "program.pt2").module()(x)
    torch.testing.assert_close(*[(y, torch.autograd.grad(y.square().sum(), x)) for y in (actual, expected)])


@each_release
def test_each_line_of_a_recorded_list_means_what_it_did(release):
    for line in (RELEASED / release / "shapes.txt").read_text().splitlines()[1:]:
        assert CliRunner().invoke(app, ["explain", *line.split()]).output.splitlines()[0] == line


def test_a_program_of_the_later_ops_gives_what_it_gave(path):
    x, then = torch.tensor(X, requires_grad=True), json.loads((RELEASED / "0b667c5" / "program.json").read_text())
    result = torch.export.load(RELEASED / "0b667c5" / "program.pt2").module()(x)
    torch.testing.assert_close(result, torch.tensor(then["result"]))
    # The sine of a result in the thousands magnifies its last bit.
    (gradient,) = torch.autograd.grad(result, x, torch.tensor(then["result"]).cos())
    torch.testing.assert_close(gradient, torch.tensor(then["gradient"]), rtol=1e-5, atol=1e-4)


def test_results_and_stored_configs_open(tmp_path, folder):
    files = RELEASED / "0b667c5"
    words = [str(files / "results.json"), "--training", str(files / "training.json"), "--output", f"{tmp_path}/page.md"]
    assert CliRunner().invoke(app, ["report", *words]).exit_code == 0
    assert "A small sparse autoencoder" in (tmp_path / "page.md").read_text(encoding="utf-8")
    shutil.copytree(files / "configs", folder)
    line = "explain linear_topk --shape 16384x64 --k 20 --dtype bf16 --n 16384 --gpu H100"
    with mock.patch.object(triton, "__version__", "3.6.0"):  # a user's entries serve the Triton that timed them
        assert "rows=128 columns=128" in CliRunner().invoke(app, line.split()).output


def test_a_new_pickle_names_only_the_package():
    assert {getattr(triton_ops, name).__module__ for name in triton_ops.__all__} == {"triton_ops"}
