"""The configs in `autotune_configs/`."""

import itertools
import os
import subprocess
import sys
import zipfile

import pytest
from hatchling.builders.wheel import WheelBuilder

from tests.support import ROOT
from tests.tuning.support import looked_up
from triton_ops.core.compilation import variant_of
from triton_ops.core.gpu import Gpu
from triton_ops.ops.topk.configs import Block, Cluster
from triton_ops.tools.bench.suites import suite
from triton_ops.tools.cli.configs import survey
from triton_ops.tuning.folders import SHIPPED
from triton_ops.tuning.sweeps.ledger import Ledger

H100 = Gpu("NVIDIA H100 80GB HBM3", 132, architecture="sm_90")


def test_every_entry_is_usable():
    paths = list(SHIPPED.glob("*/*.json"))
    assert paths
    assert [survey(path)[1] for path in paths] == [[] for _ in paths]


@pytest.mark.parametrize("name", ["workloads", "thresholds", "products", "head", "experts", "attention", "common"])
def test_every_call_of_a_suite_has_an_entry_of_its_own(name):
    for call in suite(name):
        plan, stored = looked_up(str(call), H100)
        assert stored.key == Ledger(SHIPPED, H100).key_of(call)
        assert stored.entry.complete
        assert stored.entry.config in (None, plan.config)


def test_a_neighbour_that_is_too_short_for_a_cluster_lends_nothing_to_a_row_that_takes_one():
    configs = [looked_up(f"topk --shape 48x{n} --k 2048 --unsorted", H100)[0].config for n in (4096, 8192)]
    assert list(map(type, configs)) == [Block, Cluster]


@pytest.mark.parametrize("dtype", ["bf16", "fp32"])
def test_changing_lengths_do_not_keep_compiling(dtype):
    lengths = [n + step for n in (8000, 8200, 16384, 24000, 32768, 50256, 65536, 71992) for step in (0, 1)]
    for rows, k in itertools.product([1, 32, 64, 256, 4096], [1, 8, 50, 512, 2048]):
        plans = [looked_up(f"topk --shape {rows}x{n} --k {k} --dtype {dtype}", H100)[0] for n in lengths]
        assert len({variant_of(step) for plan in plans for step in plan.launches}) <= 14


def test_they_are_found_from_a_wheel_outside_the_checkout(tmp_path):
    (wheel,) = WheelBuilder(str(ROOT)).build(directory=str(tmp_path), versions=["standard"])
    zipfile.ZipFile(wheel).extractall(site := tmp_path / "site")
    explain = "-m triton_ops explain topk --shape 8192x4096 --k 64 --dtype bf16 --gpu H100"
    environment = os.environ | {"PYTHONPATH": str(site)}
    output = subprocess.check_output([sys.executable, *explain.split()], cwd=site.parent, env=environment, text=True)
    assert "its own entry" in output
    assert f"{site}/triton_ops/autotune_configs/nvidia-h100-80gb-hbm3/topk.json (shipped)" in output
