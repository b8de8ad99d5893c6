"""`linear_topk` against a stable sort of all the scores."""

import functools

import pytest
import torch

from tests.ops.sparse.support import assert_exact, dense_topk, in_float64, integers
from tests.ops.support import config_of
from tests.support import DEVICE, assert_same_bits, described
from triton_ops import linear_topk, pin_config, topk
from triton_ops.core.execution import bind
from triton_ops.core.gpu import UNNAMED_GPU, Gpu
from triton_ops.ops.sparse.linear_topk import LinearTopk
from triton_ops.tuning.calls import parse_line
from triton_ops.tuning.data import DATA_KINDS
from triton_ops.tuning.space import encode

CHUNKS = config_of("chunks", band=128, chunk=16, rows=64, columns=128, stages=2, warps=4)
CONFIGS = {"heuristic": None, "slices": config_of("slices", band=4, blocks=1), "chunks": CHUNKS}
each_config = pytest.mark.parametrize("config", CONFIGS.values(), ids=CONFIGS)


def check(config, input, weight, k, bias=None, **options):
    with pin_config("linear_topk", config):
        ours = linear_topk(input, weight, k, bias=bias, **options)
    values, indices = dense_topk(*map(in_float64, (input, weight, k, bias)), **options, dtype=ours.values.dtype)
    torch.testing.assert_close(tuple(ours), (values.to(ours.values.dtype), indices), rtol=0, atol=0, equal_nan=True)
    return ours


def halves(*shape, most=3):
    return integers(*shape, dtype=torch.bfloat16, most=most)


@each_config
@pytest.mark.parametrize(("largest", "sorted"), [(True, True), (False, False)])
@pytest.mark.parametrize(("n", "d", "dtype"), [(256, 8, torch.bfloat16), (259, 67, torch.float16)])
def test_ties_go_to_the_lowest_index(config, largest, sorted, n, d, dtype):
    input, weight, bias = (integers(*shape, dtype=dtype, most=1) for shape in ((5, d), (n, d), (n,)))
    check(config, input, weight, 6, bias, largest=largest, sorted=sorted)


@each_config
@pytest.mark.parametrize("largest", [True, False])
def test_by_magnitude_the_values_keep_their_signs(config, largest):
    input, weight, bias = halves(5, 8), halves(259, 8), halves(259)
    input[0], input[1, 0] = 0, torch.nan
    check(config, input, weight, 6, largest=largest, by="abs")
    check(config, input, weight, 6, bias, largest=largest, sorted=False, by="abs")


@pytest.mark.usefixtures("path")
def test_the_largest_magnitudes():
    weight = torch.tensor([[1.0], [-5], [3], [-2]], device=DEVICE)
    assert linear_topk(weight[0], weight, 2, by="abs").values.tolist() == [-5, 3]
    with pytest.raises(ValueError, match="linear_topk: by must be one of"):
        linear_topk(weight[0], weight, 2, by="size")


@each_config
def test_scores_rank_as_rounded(config):
    """They differ in float32, and bfloat16 makes ties of them."""
    weight = torch.stack([torch.full((200,), 32.0), torch.arange(200) % 128 / 128], 1).to(DEVICE, torch.bfloat16)
    values, indices = check(config, torch.tensor([[32.0, 8.0]], device=DEVICE).bfloat16(), weight, 4)
    assert (values.tolist(), indices.tolist()) == ([[1032] * 4], [[65, 66, 67, 68]])


@each_config
@pytest.mark.parametrize("largest", [True, False])
def test_infinities_and_nans_never_bring_in_a_row_past_the_tables_end(config, largest):
    input, weight, bias = halves(5, 8), halves(150, 8).abs() + 1, halves(150)
    input[0], input[1], input[2], input[3, 0] = torch.nan, -torch.inf, torch.inf, 0
    weight[[17, 149], 0], bias[:140] = torch.inf, -torch.inf
    check(config, input, weight, 5, bias, largest=largest)
    check(config, input, weight, 5, largest=largest)


@pytest.mark.parametrize("kind", DATA_KINDS)
def test_chunks_on_hard_data(kind):
    (call,) = parse_line("linear_topk --shape 3x8 --n 200 --k 3 --dtype bf16")
    input, weight, _ = call.make_inputs(kind, DEVICE)
    check(CHUNKS, input, weight, 3)


@pytest.mark.parametrize("config", list(CONFIGS.values())[1:], ids=list(CONFIGS)[1:])
def test_any_strides_and_leading_dimensions(config):
    transposed, shifted = halves(16, 140).T, halves(141, 17)[1:, 1:]
    check(config, halves(3, 2, 16).transpose(0, 1), transposed, 3, halves(280)[::2])
    check(config, halves(16), shifted, 3, halves(1).expand(140))
    check(config, halves(1, 16).expand(3, 16), halves(140, 32)[:, :16], 3, halves(141)[1:])
    check(config, halves(3, 32)[:, ::2], halves(1, 16).expand(140, 16), 3)


def test_several_bands_long_runs_and_programs_with_several_tiles():
    """All rows choose the same chunks, which more than one program then scores."""
    input, weight = halves(135, 8).abs() + 1, halves(300, 8, most=1)
    weight[[5, 290]] = 2
    call = described(LinearTopk, (input, weight, None), 2, True, True, None, "value")
    plan = call.plan(call.problem(Gpu("a small GPU", multiprocessors=1)), call.space.decode(CHUNKS))
    assert plan.launches[0].grid == (2, 1, 1)
    values, indices = bind(plan, DEVICE, call.outputs())(input, weight, None)
    assert indices.tolist() == [[5, 290]] * 135
    assert torch.equal(values, (2 * input.float().sum(-1, keepdim=True)).bfloat16().expand(135, 2))


@pytest.mark.parametrize(("n", "k"), [(130, 100), (128, 128), (300, 1)])
def test_slices_in_float32_whose_last_is_shorter_than_k(n, k):
    check(config_of("slices", band=2, blocks=1), integers(3, 5), integers(n, 5), k, integers(n))


@pytest.mark.parametrize(
    ("rows", "n", "d", "k"), [(0, 3, 4, 2), (2, 0, 4, 0), (2, 3, 0, 2), (2, 3, 4, 0), (2, 3, 4, 3)]
)
def test_gradients_and_empty_tensors(rows, n, d, k):
    def ours(input, weight, k, bias):
        return linear_topk(input, weight, k, bias=bias)

    assert_exact(ours, dense_topk, integers(rows, d), integers(n, d), k, integers(n))


@each_config
def test_float32_parameters_under_autocast(config):
    nudged = [(integers(*shape) * (1 + 2**-12)).requires_grad_() for shape in ((3, 12), (140, 12), (140,))]
    with torch.autocast(DEVICE.type, torch.bfloat16), pin_config("linear_topk", config):
        ours, dense = linear_topk(*nudged[:2], 4, bias=nudged[2]), topk(torch.nn.functional.linear(*nudged), 4)
    assert ours.values.dtype == torch.bfloat16
    both = [(*each, *torch.autograd.grad(each.values.sum(), nudged)) for each in (ours, dense)]
    torch.testing.assert_close(*both, rtol=0, atol=0)


def test_a_bias_makes_it_a_search_by_euclidean_distance():
    queries, points = integers(4, 6), integers(50, 6)
    nearest = linear_topk(queries, points, 5, bias=points.square().sum(-1) / -2).indices
    distances = (queries[:, None] - points).square().sum(-1)
    assert torch.equal(nearest, distances.sort(stable=True).indices[:, :5])


@functools.cache
def plan_of(line, gpu=UNNAMED_GPU):
    (call,) = parse_line(f"linear_topk {line}")
    return call.plan(call.problem(gpu), None)


@pytest.mark.parametrize("dtype", ["bf16", "fp32"])
@pytest.mark.parametrize(
    "sizes", ["4096x128 --n 1048576 --k 10", "40960x768 --n 1048576 --k 100", "300x64 --n 9999999 --k 2000"]
)
def test_scratch_memory_does_not_grow_with_the_scores(sizes, dtype):
    assert plan_of(f"--shape {sizes} --dtype {dtype}").scratch_bytes < 220e6


def test_a_large_table_is_not_read_again_for_every_few_rows():
    assert plan_of("--shape 1024x768 --n 10485760 --k 100 --dtype bf16").config.band >= 512


def test_a_gpu_with_less_shared_memory_leaves_the_product_to_torch():
    line = "--shape 4096x128 --n 1048576 --k 10 --dtype bf16"
    assert encode(plan_of(line).config)["algorithm"] == "chunks"
    assert encode(plan_of(line, Gpu("an older GPU", 108, shared_memory=166912)).config)["algorithm"] == "slices"


@pytest.mark.gpu
@pytest.mark.parametrize("kind", DATA_KINDS)
@pytest.mark.parametrize("sizes", ["4096x768 --n 32768 --k 32", "300x100 --n 1000003 --k 10", "1x4096 --n 50257 --k 5"])
def test_full_sizes(sizes, kind):
    for words in ("--dtype bf16 --float32-table --bias", "--dtype fp16 --smallest", "--dtype fp32 --unsorted"):
        (call,) = parse_line(f"linear_topk --shape {sizes} {words}")
        inputs = call.make_inputs(kind, DEVICE)
        assert all(map(call.is_right, call.ours(*inputs), call.expected(*inputs)))


@pytest.mark.gpu
@pytest.mark.parametrize("d", [64, 100, 2048])
def test_both_products_give_a_score_the_same_bits(d):
    """A chunk that its recomputed scores did not deserve would show as a difference between the sizes of chunk."""
    input, weight = (torch.randn(rows, d, device=DEVICE).half() for rows in (2048, 2**16))
    results = []
    for config in (
        CHUNKS,
        config_of("chunks", band=4096, chunk=256, rows=128, columns=256, stages=3, warps=8),
        config_of("chunks", band=4096, chunk=64, rows=256, columns=128, stages=3, warps=8),
    ):
        with pin_config("linear_topk", config):
            results.append(linear_topk(input, weight, 50))
    for other in results[1:]:
        assert_same_bits(other.values, results[0].values)
        assert_same_bits(other.indices, results[0].indices)


@pytest.mark.gpu
def test_more_than_2_to_the_31_scores_take_little_memory():
    input, weight = halves(4096, 128), halves(2**20, 128)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    values, indices = linear_topk(input, weight, 10)
    assert torch.cuda.max_memory_allocated() - before < 200e6
    expected = topk((input[-8:].float() @ weight.float().T).bfloat16(), 10)
    torch.testing.assert_close((values[-8:], indices[-8:]), tuple(expected), rtol=0, atol=0)


@pytest.mark.gpu
@pytest.mark.parametrize("config", [CHUNKS, config_of("slices", band=4, blocks=4096)], ids=["chunks", "slices"])
def test_a_weight_of_more_than_2_to_the_31_elements(config):
    weight = torch.zeros(2**21 + 3, 1024, dtype=torch.bfloat16, device=DEVICE)
    weight[-3:, -1] = torch.tensor([1, 3, 2], device=DEVICE)
    with pin_config("linear_topk", config):
        values, indices = linear_topk(weight.new_ones(1, 1024), weight, 3)
    assert (values.tolist(), indices.tolist()) == ([[3, 2, 1]], [[2**21 + 1, 2**21 + 2, 2**21]])


@pytest.mark.gpu
@pytest.mark.parametrize(
    "config",
    [config_of("chunks", band=2**16, chunk=16, rows=128, columns=128, stages=3, warps=4), None],
    ids=["chunks", "heuristic"],
)
def test_an_input_of_more_than_2_to_the_31_elements(config):
    input, weight = torch.zeros(2**21 + 3, 1024, dtype=torch.bfloat16, device=DEVICE), halves(100, 1024)
    input[-3:] = halves(3, 1024)
    with pin_config("linear_topk", config):
        values, indices = linear_topk(input, weight, 2)
    expected = topk((input[-4:].float() @ weight.float().T).bfloat16(), 2)
    torch.testing.assert_close((values[-4:], indices[-4:]), tuple(expected), rtol=0, atol=0)
