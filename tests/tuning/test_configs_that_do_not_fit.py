"""A config that needs more shared memory than the GPU has gives way to one that does not."""

import pytest
import torch
import triton

from tests.ops.sparse.support import integers
from tests.support import DEVICE
from triton_ops import linear_topk_log_softmax, pin_config
from triton_ops.core import entry, execution


@pytest.fixture(autouse=True)
def _planned_afresh():
    entry.drop_plans()
    yield
    entry.drop_plans()


def refusing(monkeypatch, is_too_large):
    """The interpreter has no shared memory, so this stands in for the driver. It gives the configs that were bound."""
    bind, bound = execution.bind, []

    def bind_if_it_fits(plan, *others):
        if is_too_large(plan.config):
            raise triton.OutOfResources(278576, 232448, "shared memory")
        bound.append(plan.config)
        return bind(plan, *others)

    entry.drop_plans()
    monkeypatch.setattr(execution, "bind", bind_if_it_fits)
    return bound


def head(rows=65):
    torch.manual_seed(0)
    return linear_topk_log_softmax(integers(rows, 16, dtype=torch.bfloat16), integers(600, 16).bfloat16(), 2)


def test_the_heuristics_gives_way_to_a_smaller_one_of_its_algorithm(monkeypatch, folders):
    expected, bound = head(), refusing(monkeypatch, lambda config: config.rows > 64)
    torch.testing.assert_close(head(), expected, rtol=0, atol=0)
    assert [(type(each).__name__, each.rows, each.stages) for each in bound] == [("Chunks", 64, 3)]


def test_a_pinned_one_is_refused_and_so_is_a_call_for_which_none_fits(monkeypatch, folders):
    refusing(monkeypatch, lambda config: True)
    with pytest.raises(triton.OutOfResources):
        head()
    with (
        pin_config("linear_topk_log_softmax", {"algorithm": "slices", "band": 4, "blocks": 1}),
        pytest.raises(ValueError, match="is illegal here: it needs 278576 of shared memory, and this GPU has 232448"),
    ):
        head()


@pytest.mark.gpu
def test_with_tritons_own_check_and_on_a_second_plan(monkeypatch, folders, configs_run):
    if torch.cuda.get_device_capability(DEVICE) != (9, 0):
        pytest.skip("the sizes are those of Hopper's kernels")
    torch.manual_seed(0)
    x, weight = integers(130, 512, dtype=torch.bfloat16), integers(2000, 512).bfloat16()
    expected = linear_topk_log_softmax(x, weight, 2)
    monkeypatch.setattr(execution, "_binaries", {})
    monkeypatch.setattr(triton.compiler.compiler, "max_shared_mem", lambda device: 140_000)
    for _ in range(2):
        entry.drop_plans()
        torch.testing.assert_close(linear_topk_log_softmax(x, weight, 2), expected, rtol=0, atol=0)
    assert [each.rows for each in configs_run] == [128, 64, 64]
