"""torch's own reference inputs for each op: shapes, layouts, scalars and extreme values."""

import pytest
import torch

from tests.ops.elementwise.support import ON_GPU, ROUNDED_DIVS, check_op, defined_divisor
from tests.support import BINARY_NAMES, DEVICE

VARIANTS = {"div": "no_rounding_mode", "div_trunc": "trunc_rounding", "div_floor": "floor_rounding"}
MAX_INTERPRETED_ELEMENTS = 4096


def op_info(name):
    from torch.testing._internal.common_methods_invocations import op_db  # takes seconds, so not while collecting

    key = ("div", VARIANTS[name]) if name in VARIANTS else (name, "")
    return next(info for info in op_db if (info.name, info.variant_test_name) == key)


@pytest.mark.parametrize(
    "name", [name for name in (*BINARY_NAMES, *ROUNDED_DIVS, "where") if name != "squared_difference"]
)
@pytest.mark.parametrize("wide", [True, pytest.param(False, marks=pytest.mark.gpu)], ids=["wide", "narrow"])
def test_reference_inputs(name, wide):
    floats, integers = (torch.float32, torch.int64) if wide else (torch.bfloat16, torch.uint8)
    info, checked = op_info(name), 0
    # `info.reference_inputs` would walk the stack and seed every device again for each sample.
    for sample in info.reference_inputs_func(info, str(DEVICE), integers if "bitwise" in name else floats, False):
        operands = [sample.input, *sample.args]
        if name == "where":
            operands[:2] = operands[1::-1]  # OpInfo puts the condition second
        if any(x.is_complex() if torch.is_tensor(x) else isinstance(x, complex) for x in operands):
            continue
        if not ON_GPU and any(torch.is_tensor(x) and x.numel() > MAX_INTERPRETED_ELEMENTS for x in operands):
            continue
        options = {key: value for key, value in sample.kwargs.items() if key != "rounding_mode"}
        check_op(name, *operands[:-1], defined_divisor(name, *operands[-2:]), **options)
        checked += 1
    assert checked >= 15
