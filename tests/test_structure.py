"""Imports point one way, and a family is one folder."""

import ast
import graphlib
import re

import pytest

from tests.support import ROOT, run_python

FAMILIES = ("elementwise", "common", "topk", "thresholds", "sparse", "head", "moe", "indexer", "attention")
LAYERS = ("core", "device", "tuning", *(f"ops.{each}" for each in FAMILIES), "integrations", "tools")
PACKAGE = ROOT / "triton_ops"
FILES = {
    ".".join(x.relative_to(PACKAGE).with_suffix("").parts).removesuffix(".__init__"): x for x in PACKAGE.rglob("*.py")
}


def imports_of(path):
    """Those inside functions count too."""
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom) and node.module.startswith("triton_ops."):
            module = node.module.removeprefix("triton_ops.")
            yield from (f"{module}.{x.name}" if f"{module}.{x.name}" in FILES else module for x in node.names)


IMPORTS = {module: set(imports_of(path)) for module, path in FILES.items() if not module.startswith("__")}
EDGES = [(module, imported) for module in IMPORTS for imported in IMPORTS[module]]


def layer_of(module):
    return next(at for at, layer in enumerate(LAYERS) if f"{module}.".startswith(f"{layer}."))


def test_a_layer_imports_only_from_itself_and_those_before_it():
    assert [(module, imported) for module, imported in EDGES if layer_of(imported) > layer_of(module)] == []


def test_no_imports_run_in_a_circle():
    assert set(graphlib.TopologicalSorter(IMPORTS).static_order()) == set(IMPORTS)


def test_kernels_use_only_their_own_family_and_the_device_functions():
    for module, imported in EDGES:
        if ".kernels." in module:
            assert imported.startswith(("core.", "device.", module.rpartition(".")[0])), (module, imported)


def test_all_triton_code_is_where_the_cache_key_looks_for_it():
    with_kernels = [module for module, path in FILES.items() if "@triton.jit" in path.read_text()]
    assert [each for each in with_kernels if not re.fullmatch(r"(device|ops\.\w+\.kernels)\.\w+", each)] == []


@pytest.mark.parametrize("family", [each for each in FAMILIES if each != "common"])
def test_each_family_has_the_same_files(family):
    assert {f"ops.{family}.{name}" for name in ("configs", "space", "plan", "reference", "cases", "kernels")} <= {
        *FILES
    }


def test_only_the_cases_name_flags():
    for module, path in FILES.items():
        if module.startswith(("core", "ops")) and not module.endswith((".cases", ".space")):
            assert not re.search(r"--[a-z]", path.read_text()), module


def test_importing_the_package_loads_no_cases_and_no_tools():
    loaded = run_python("-c", "import sys, triton_ops; print(*sys.modules)").stdout.split()
    assert "triton_ops.ops.topk.plan" in loaded
    assert [each for each in loaded if re.match(r"triton_ops\.(tools|.*\.cases?$)", each)] == []
