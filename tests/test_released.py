"""Programs and files of the last release keep working. `released/` holds what commit bbfe535 wrote."""

import inspect
import json
import pickle
import re
from pathlib import Path

import pytest
import torch
import typer.main
from support import run_python
from typer.testing import CliRunner

import triton_ops
from triton_ops.cli.main import app

RELEASED = Path(__file__).with_name("released")
INTERFACE = json.loads((RELEASED / "interface.json").read_text())


def test_every_name_and_parameter_is_still_there():
    assert set(INTERFACE["names"]) <= set(triton_ops.__all__)
    for name, released in INTERFACE["signatures"].items():
        parameters = inspect.signature(getattr(triton_ops, name)).parameters.values()
        today = [[x.name, str(x.kind), None if x.default is x.empty else repr(x.default)] for x in parameters]
        assert [each for each in today if each in released] == released
        assert all(
            kind == "KEYWORD_ONLY" and default for name, kind, default in today if [name, kind, default] not in released
        )


@pytest.mark.parametrize("name", INTERFACE["schemas"])
def test_a_schema_has_gained_only_arguments_with_defaults(name):
    arguments, results = INTERFACE["schemas"][name].split(") -> ")
    today = str(getattr(torch.ops.triton_ops, name).default._schema)
    assert re.fullmatch(rf"{re.escape(arguments)}(, [^,=]+=[^,=]+)*\) -> {re.escape(results)}", today)


def test_every_command_keeps_its_flags():
    for words, flags in INTERFACE["commands"].items():
        command = typer.main.get_command(app)
        for word in words.split():
            command = command.commands[word]
        assert set(flags) <= {flag for parameter in command.params for flag in parameter.opts}


def test_pickles_open_even_before_the_package_is_imported():
    routing, opcode, *public = pickle.loads((RELEASED / "objects.pickle").read_bytes())
    assert (type(routing), routing) == (triton_ops.Routing, ([0.5], [1], None, None))
    assert opcode is triton_ops.Opcode.MOD
    assert public == [getattr(triton_ops, name) for name in INTERFACE["names"]]
    script = "import pickle, sys; print(pickle.load(open(sys.argv[1], 'rb'))[0].experts)"
    assert run_python("-c", script, RELEASED / "objects.pickle").stdout == "[1]\n"


def test_an_exported_program_loads_and_runs():
    x = torch.tensor([[1.0, -2, 4, 9, 0.25, -1], [16, 3, -3, 2, 5, 0.5]], requires_grad=True)
    values, indices = x.topk(3)
    log_probs, masked = x.log_softmax(-1).gather(-1, indices), x * (x >= values[:, 1:2])
    parts = [values, masked, values[:, :2].softmax(-1), log_probs[:, :2], log_probs, torch.zeros(2, 1), 3 * x, 2**x]
    expected = torch.cat([*parts, torch.where(x > 0, x.abs().sqrt() * 1.5, x)], -1)
    actual = torch.export.load(RELEASED / "program.pt2").module()(x)
    torch.testing.assert_close(*[(y, torch.autograd.grad(y.square().sum(), x)) for y in (actual, expected)])


def test_each_line_of_a_recorded_list_means_what_it_did():
    for line in (RELEASED / "shapes.txt").read_text().splitlines()[1:]:
        assert CliRunner().invoke(app, ["explain", *line.split()]).output.splitlines()[0] == line
