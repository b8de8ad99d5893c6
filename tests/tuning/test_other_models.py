"""Configs that were tuned on another model of GPU."""

from types import SimpleNamespace

import pytest
import torch
from typer.testing import CliRunner

from tests.tuning.support import edit, looked_up, store
from triton_ops.core.gpu import Gpu, gpu_of, model_named
from triton_ops.ops.topk.configs import Block, Prune
from triton_ops.tools.bench.suites import suite
from triton_ops.tools.bench.workloads.topk import WORKLOADS
from triton_ops.tools.cli.configs import survey
from triton_ops.tools.cli.main import app
from triton_ops.tuning.lookup import choose

LINE = "topk --shape 256x512 --k 4"
LARGE, TWIN, SMALL = (Gpu(*each, architecture="sm_89") for each in [("Large", 128), ("Twin", 128), ("Small", 32)])
pytestmark = pytest.mark.filterwarnings("error::triton_ops.ConfigWarning")


def config_on(gpu, line=LINE):
    plan, stored = looked_up(line, gpu)
    return stored and plan.config


def test_only_a_model_of_the_same_architecture_lends(folder):
    store(folder, LINE, Block(4), LARGE)
    assert config_on(TWIN) == Block(4)
    assert config_on(TWIN, "topk_mask --shape 256x512 --k 4") == Block(4)
    assert config_on(TWIN._replace(architecture="sm_86")) is None
    store(folder, LINE, Block(4), Gpu("Unknown"))
    assert config_on(Gpu("Also unknown")) is None


def test_a_models_own_entries_come_first(folders):
    store(folders[0], LINE, Block(4), LARGE)
    store(folders[2], "topk --shape 128x512 --k 4", Block(2), TWIN)
    assert config_on(TWIN) == Block(2)


def test_the_rows_count_for_each_multiprocessor(folder):
    for rows, warps in [(64, 8), (256, 4), (1024, 2)]:
        store(folder, f"topk --shape {rows}x512 --k 4", Block(warps), LARGE)
    assert config_on(SMALL) == Block(2)
    assert config_on(SMALL._replace(multiprocessors=114)) == Block(4)
    assert config_on(SMALL._replace(multiprocessors=512)) == Block(8)


def test_a_config_is_not_taken_where_it_would_leave_multiprocessors_idle(folder):
    line, one_program_a_row = "topk --shape 64x32768 --k 32", Prune(32, 256, 1, 8, split=False)
    store(folder, line, one_program_a_row, SMALL)
    assert config_on(LARGE, line) is None
    store(folder, line, one_program_a_row, LARGE)
    assert config_on(TWIN, line) == one_program_a_row


def test_a_file_with_no_architecture_lends_by_its_name(folder):
    path = store(folder, LINE, Block(4), Gpu("NVIDIA A100-SXM4-80GB", 108))
    edit(path, lambda document: document.pop("architecture"))
    assert config_on(model_named("NVIDIA A100 80GB PCIe")) == Block(4)
    assert config_on(model_named("NVIDIA A10")) is None


@pytest.mark.parametrize(("architecture", "config"), [(" SM_89", Block(4)), (89, None)])
def test_an_architecture_as_it_is_typed(folder, architecture, config):
    edit(path := store(folder, LINE, Block(4), LARGE), lambda document: document.update(architecture=architecture))
    assert config_on(TWIN) == config
    assert config or "its architecture must be text, not 89" in survey(path)[1][0]


def test_another_models_faults_are_passed_over_in_silence(folders):
    store(folders[0], LINE, Block(8), LARGE).write_text("{")
    store(folders[1], LINE, Block(4), LARGE, triton="3.1.0")
    store(folders[2], LINE, Block(2), LARGE)
    assert config_on(TWIN) == Block(2)


@pytest.mark.parametrize(("name", "multiprocessors"), [("NVIDIA H200 NVL", 132), ("NVIDIA H100 PCIe", 114)])
def test_explain_says_whose_shipped_config_it_took(name, multiprocessors):
    call = "explain kthvalue --shape 4096x32768 --k 16384 --gpu"
    output = CliRunner().invoke(app, [*call.split(), name]).stdout
    assert f"{name}, planned for {multiprocessors} multiprocessors" in output
    assert "on NVIDIA H100 80GB HBM3, another sm_90 model, with 132 multiprocessors" in output


def test_an_h200_has_its_own_entries_for_top_k():
    for call in (each.call for each in WORKLOADS):
        stored = choose(call, model_named("NVIDIA H200"))[1]
        assert (stored.path.parent.name, stored.entry.call) == ("nvidia-h200", str(call))


def test_an_h200_gets_the_other_plans_of_an_h100():
    for call in [*suite("thresholds"), *suite("experts"), *suite("products")]:
        theirs, ours = (choose(call, model_named(name)) for name in ("NVIDIA H100 80GB HBM3", "NVIDIA H200"))
        assert (ours[0].config, ours[1].path) == (theirs[0].config, theirs[1].path)


@pytest.mark.parametrize(("hip", "architecture"), [(None, "sm_94"), ("6.4", "gfx942")])
def test_a_device_gives_its_own_architecture(monkeypatch, hip, architecture):
    facts = SimpleNamespace(name="Acme", multi_processor_count=8, major=9, minor=4, gcnArchName="gfx942:xnack-")
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: facts)
    monkeypatch.setattr(torch.version, "hip", hip)
    assert gpu_of(torch.device("cuda")).architecture == architecture
