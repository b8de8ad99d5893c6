"""Oracles for the ops that find a threshold, and a look at whether a band has missed."""

import dataclasses

import torch

from tests.ops.topk.support import oracle_indices
from tests.support import DEVICE, as_bits, assert_same_bits, described
from triton_ops.core.execution import bind
from triton_ops.core.gpu import gpu_of
from triton_ops.ops.thresholds.kernels.listing import RECORD

TOLERANCE = 1e-6  # within this of p, the manual lets a running sum fall on either side


def tensor(*values, dtype=None):
    return torch.tensor(values, dtype=dtype, device=DEVICE)


def assert_is_kth(result, x, k, dim=-1):
    """`result` keeps `dim`."""
    index = oracle_indices(x, k, dim, largest=False).narrow(dim, k - 1, 1)
    assert_same_bits(result[1], index)
    assert_same_bits(result[0], as_bits(x.detach().cpu()).gather(dim, index).view(x.dtype))


def assert_is_nucleus(masked, logits, p, k=None, temperature=1.0):
    """For a matrix with no NaN or +inf, and a `fill` of NaN. `p`, `k` and `temperature` may be lists."""
    for number, (row, ours) in enumerate(zip(logits.cpu(), masked.cpu(), strict=True)):
        share, most, divisor = (x[number] if isinstance(x, list) else x for x in (p, k, temperature))
        order, count = oracle_indices(row, len(row))[:most], (~ours.isnan()).sum().item()
        assert_same_bits(ours[order[:count]], row[order[:count]])
        running = [0, *(row[order].double() / divisor).softmax(0).cumsum(0).tolist()]
        if share >= 1:
            assert count == len(order)
        else:
            assert count >= 1
            assert running[count] >= share - TOLERANCE
            assert count == 1 or running[count - 1] < share + TOLERANCE


def records_after(op, operands, options, config):
    """The last band's record for each row, with its list's capacity. The scratch memory starts out as junk."""
    call = described(op, operands, *options)
    plan = call.plan(call.problem(gpu_of(DEVICE)), call.space.decode(config))
    scratch = torch.full((plan.scratch_bytes,), 0x5A, dtype=torch.uint8, device=DEVICE)
    results = [each.empty(DEVICE) for each in call.outputs()]
    bind(dataclasses.replace(plan, scratch_bytes=0), DEVICE)(*operands, *results, scratch)
    last = [each.named for each in plan.launches if each.kernel.__name__.endswith("band_kernel")][-1]
    records = scratch[last["records_ptr"].offset :][: 8 * last["records_ptr"].numel].view(torch.int64)
    return results, records.view(-1, RECORD.value).cpu(), last["capacity"]
