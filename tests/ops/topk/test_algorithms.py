"""Each algorithm, forced, against the oracle. The configs are small so that small inputs span several programs."""

from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.ops.topk.support import ALGORITHMS, check_forced, selection_of
from tests.support import DEVICE, REAL_DTYPES, random_bits, special_values
from triton_ops.ops.topk.configs import Block, Cluster, Drop, Nested, Prune, Radix, Sample, Tile
from triton_ops.tuning.data import DATA_KINDS, make_input

each_algorithm = pytest.mark.parametrize("case", ALGORITHMS.values(), ids=ALGORITHMS)
both_directions = pytest.mark.parametrize("largest", [True, False], ids=["largest", "smallest"])


def skip_wide_tile(case, dtype):
    if isinstance(case.config, Tile | Cluster) and dtype.itemsize == 8:
        pytest.skip("64-bit rows go to the block kernel")


def drawn_from(values, shape):
    return values[torch.randint(len(values), shape)].to(DEVICE)


@each_algorithm
@both_directions
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("sorted", [True, False], ids=["sorted", "unsorted"])
def test_hard_data(case, dtype, largest, sorted):
    if DEVICE.type == "cpu" and (largest == sorted) != (dtype == torch.float32):
        pytest.skip("the slow interpreter takes each pair of choices once")
    rows = torch.cat([make_input(kind, (1, case.n), dtype, -1, DEVICE) for kind in DATA_KINDS])
    check_forced(case.config, rows, case.k, largest=largest, sorted=sorted)


@each_algorithm
@both_directions
@pytest.mark.parametrize("dtype", REAL_DTYPES, ids=str)
def test_every_dtype_on_extreme_values(case, dtype, largest):
    skip_wide_tile(case, dtype)
    shape, specials = (1, case.n), special_values(dtype)
    few_specials = torch.zeros(shape, dtype=dtype)
    few_specials[0, torch.randperm(case.n)[: len(specials)]] = specials
    rows = [random_bits(shape, dtype), drawn_from(specials, shape), few_specials.to(DEVICE)]
    check_forced(case.config, torch.cat(rows), case.k, largest=largest)


@each_algorithm
@pytest.mark.parametrize(
    ("dtype", "worst", "largest"),
    [(torch.float32, -torch.inf, True), (torch.float16, torch.nan, False), (torch.int32, -(2**31), True)],
    ids=str,
)
def test_padding_never_wins_a_tie(case, dtype, worst, largest):
    """An odd length gives each row another skew, so there is padding at both ends."""
    rows = torch.full((4, case.n - 3), worst, dtype=dtype, device=DEVICE)
    rows[1, -1] = rows[2, 0] = rows[3, case.n // 2] = 1
    check_forced(case.config, rows, case.k, largest=largest)


LAYOUTS = {
    "odd-length": lambda x, n: (x[: 3 * (n - 1)].view(3, n - 1), -1),
    "offset": lambda x, n: (x[1 : 2 * n + 1].view(2, n), -1),
    "gaps-between-rows": lambda x, n: (x[: 4 * n].view(2, 2 * n)[:, 5 : n - 2], -1),
    "every-other": lambda x, n: (x[: 2 * n : 2], 0),
    "first-dim": lambda x, n: (x[: 3 * n].view(n, 3), 0),
    "middle-dim": lambda x, n: (x[: 4 * n].view(2, n, 2), 1),
    "permuted": lambda x, n: (x[: 6 * n].view(2, 3, n)[:, :2].permute(2, 1, 0), 0),
    "expanded-batch": lambda x, n: (x[:n].expand(2, n), 1),
    "expanded-row": lambda x, n: (x[:2, None].expand(2, n), 1),
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.int64], ids=str)
def test_a_block_that_lists_only_the_winners_of_a_strided_row(dtype):
    check_forced(Block(warps=1), random_bits((60, 3), dtype), 40, dim=0, sorted=False)


@each_algorithm
@pytest.mark.parametrize("layout", LAYOUTS)
def test_layouts(case, layout):
    """Whatever lies beside the view is better than anything in it, so reading it would show."""
    memory = torch.full((6 * case.n,), torch.inf, dtype=torch.float16, device=DEVICE)
    used, _ = LAYOUTS[layout](torch.arange(6 * case.n, device=DEVICE), case.n)
    memory[used.unique()] = torch.randn(len(used.unique()), dtype=torch.float16, device=DEVICE)
    view, dim = LAYOUTS[layout](memory, case.n)
    check_forced(case.config, view, case.k, dim)


@pytest.mark.parametrize(
    ("config", "n", "k"),
    [
        (Tile(rows=32, span=1, warps=1), 1, 1),
        (Tile(rows=8, span=4, warps=1), 7, 7),
        (Tile(rows=1, span=32, warps=1), 32, 32),
        (Block(warps=1), 1, 1),
        (Block(warps=1), 100, 100),
        (Block(warps=4), 1024, 1024),
        (Block(warps=8), 2500, 1025),
        (Block(warps=4), 4500, 4097),
        (Prune(chunk=4, group=128, headroom=1, warps=1, split=True), 700, 1),
        (Prune(chunk=4, group=128, headroom=1, warps=1, split=True), 700, 171),
        (Prune(chunk=4, group=1024, headroom=1, warps=2, split=False), 4500, 1030),
        (Nested(chunk=4, group=128), 700, 1),
        (Nested(chunk=4, group=128), 700, 171),
        (Radix(segments=3, warps=2), 4500, 1),
        (Radix(segments=3, warps=2), 4500, 4500),
    ],
    ids=str,
)
@pytest.mark.parametrize("sorted", [True, False], ids=["sorted", "unsorted"])
def test_extremes_of_k(config, n, k, sorted):
    check_forced(config, torch.randn(2, n, device=DEVICE).round(decimals=1), k, sorted=sorted)


@both_directions
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32, torch.float64, torch.int64], ids=str)
@pytest.mark.parametrize("n", [200, 1000])
def test_block_with_half_the_row_winning(n, dtype, largest):
    rows = [make_input(kind, (1, n), dtype, -1, DEVICE) for kind in ("randn", "constant", "masked", "nan")]
    rows.append(drawn_from(special_values(dtype), (1, n)))
    check_forced(Block(warps=2), torch.cat(rows), n // 2, largest=largest, sorted=False)


@pytest.mark.parametrize("dtype", [torch.float32, torch.int16], ids=str)
def test_radix_with_ties_across_segments(dtype):
    rows = torch.randint(-2, 3, (2, 7001), device=DEVICE).to(dtype)
    check_forced(Radix(segments=4, warps=4), rows, 3500, sorted=False)


def test_radix_skips_bytes_in_only_some_segments():
    row = torch.randint(200, (7000,), device=DEVICE)
    row[2048:4096] += torch.randint(-(2**20), 2**20, (2048,), device=DEVICE)
    check_forced(Radix(segments=4, warps=4), row, 3500, sorted=False)


@pytest.mark.parametrize(
    ("config", "n", "k", "sorted"),
    [
        (Tile(rows=16, span=2, warps=1), 30, 6, True),
        (Block(warps=2), 500, 21, True),
        (Prune(chunk=16, group=32, headroom=1, warps=2, split=True), 700, 13, True),
        (Sample(size=256, group=512, warps=1, split=False), 1200, 40, False),
        (Drop(block=512), 30, 30, False),
    ],
    ids=str,
)
@pytest.mark.parametrize(("dtype", "largest"), [(torch.float16, True), (torch.float32, False)], ids=str)
def test_strided_rows_that_lie_side_by_side(config, n, k, sorted, dtype, largest):
    """They are loaded in vectors across the rows. There are three vectors of them, so a program has spare ones."""
    rows = drawn_from(torch.cat([special_values(dtype), torch.randn(40, dtype=dtype)]), (3, n, 16 // dtype.itemsize))
    assert selection_of(rows, k, 1, largest, sorted).side_by_side == rows.shape[-1]
    check_forced(config, rows, k, 1, largest, sorted)


@both_directions
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int64], ids=str)
@pytest.mark.parametrize("losers", [0, 1, 20])
def test_dropping_the_losers(losers, dtype, largest):
    rows = [make_input(kind, (1, 700), dtype, -1, DEVICE) for kind in ("randn", "constant", "ascending", "nan")]
    check_forced(Drop(block=256), torch.cat(rows), 700 - losers, largest=largest, sorted=False)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_copying_all_of_any_layout(layout):
    view, dim = LAYOUTS[layout](torch.randn(600, device=DEVICE), 100)
    check_forced(Drop(block=64), view, view.shape[dim], dim, sorted=False)


@pytest.mark.parametrize("sorted", [True, False], ids=["sorted", "unsorted"])
def test_tile_guess_is_corrected_by_the_dropped_bits(sorted):
    last_bits = torch.arange(64, dtype=torch.int32)
    all_alike = (last_bits + 0x3F800000).view(torch.float32)
    winners_alike = torch.where(last_bits < 6, all_alike, 0)
    for row in (all_alike, winners_alike):
        check_forced(Tile(rows=1, span=32, warps=1), row.to(DEVICE), 6, sorted=sorted)


@pytest.mark.parametrize(
    ("dtype", "n", "k", "largest", "sorted"),
    [
        (torch.float32, 128, 3, True, True),
        (torch.float32, 200, 8, False, False),
        (torch.bfloat16, 264, 5, False, True),
        (torch.float16, 256, 4, True, False),
        (torch.int32, 100, 3, False, True),
        (torch.int8, 496, 4, True, True),
    ],
    ids=str,
)
def test_a_tile_that_prunes(dtype, n, k, largest, sorted):
    """It takes many rows to a multiprocessor. In the last ones, only bits that a guess drops tell the chunks apart."""
    rows = [make_input(kind, (2, n), dtype, -1, DEVICE) for kind in DATA_KINDS]
    rows += [drawn_from(special_values(dtype), (8, n)), random_bits((3, n), dtype)]
    rows += [special_values(dtype)[:, None].expand(-1, n).to(DEVICE)]
    rows += [(torch.randint(16, (4, n), dtype=torch.int32) + 0x3F800000).view(torch.float32).to(DEVICE, dtype)]
    input, vector = torch.cat(rows), 16 // dtype.itemsize
    assert Tile.chunk(replace(selection_of(input, k, -1, largest, sorted), multiprocessors=1)) == vector
    check_forced(Tile(rows=4, span=8 * vector, warps=1), input, k, -1, largest, sorted, multiprocessors=1)


@pytest.mark.parametrize("name", ["block", "prune-fused"])
def test_winners_that_share_one_lane(name):
    """The worst case for the bound, which sees only one of them."""
    case = ALGORITHMS[name]
    row = torch.randn(case.n, device=DEVICE)
    row[::128] += 10
    row[1::128] += 10
    check_forced(case.config, row, 8)


@each_algorithm
@settings(max_examples=12)
@given(data=st.data())
def test_random_problems(case, data):
    n = data.draw(st.integers(case.n // 2 + 1, case.n))
    k = data.draw(st.integers(1, n if isinstance(case.config, Radix) else 16))
    values = data.draw(st.lists(st.floats(width=32), min_size=1, max_size=40))
    torch.manual_seed(data.draw(st.integers(0, 1000)))
    offset = data.draw(st.integers(0, 3))
    input = drawn_from(torch.tensor(values), (offset + 2 * n,))[offset:].view(2, n)
    check_forced(case.config, input, k, largest=data.draw(st.booleans()), sorted=data.draw(st.booleans()))
