"""`moe_experts`."""

import functools
import weakref

import pytest
import torch

from tests.ops.head.support import relative_error
from tests.ops.moe.support import ACTIVATIONS, assert_exact_block, block_operands, plain_experts, random_operands
from tests.ops.sparse.support import in_float64, integers, with_gradients
from tests.support import DEVICE, assert_same_bits
from triton_ops import moe_experts
from triton_ops.core.entry import drop_plans
from triton_ops.core.gpu import Gpu
from triton_ops.ops.moe import configs, plan
from triton_ops.ops.moe.configs import Grouped

bf16 = torch.bfloat16


@pytest.fixture
def patch(monkeypatch):
    """For what plans depend on."""
    drop_plans()
    yield monkeypatch.setattr
    drop_plans()


@pytest.mark.parametrize(
    ("sizes", "dtype"),
    [
        ((40, 2, 3, 72, 40), bf16),
        ((150, 2, 2, 136, 264), torch.float16),
        ((9, 3, 4, 21, 5), bf16),
        ((70, 2, 2, 37, 70), torch.float32),
        ((1, 1, 1, 1, 1), torch.float16),
        ((3, 2, 20, 8, 8), torch.float32),
    ],
)
def test_values_and_gradients_are_exact(sizes, dtype):
    assert_exact_block(*block_operands(*sizes, dtype))


@pytest.mark.parametrize("has_tma", [True, False])
@pytest.mark.parametrize("config", [(16, 64, 2, True), (64, 128, 3, False), (128, 256, 3, True)], ids=str)
def test_with_any_config(config, has_tma, patch, configs_run, folders):
    patch(Gpu, "has_tma", has_tma)
    patch(configs.Grouping, "choose_config", lambda self: Grouped(*config[:3], config[3] and self.reads_tokens))
    assert_exact_block(*block_operands(20 if config[0] == 16 else 140, 2, 2, 136, 136, bf16))
    assert configs_run.count(Grouped(*config)) >= 3


@pytest.mark.parametrize("routing", ["one expert", "half on one", "all padding", "one slot"])
def test_uneven_routing_with_runs_that_are_cut_into_pieces(routing, patch):
    patch(plan, "_SHORTEST_PIECE", 8)
    input, experts, *others = block_operands(45, 2, 3, 8, 8, bf16)
    part, expert = {"one expert": (..., 1), "half on one": (slice(0, None, 2), 2)}.get(routing, (..., -1))
    experts[part] = expert
    if routing == "one slot":
        experts[0, 0] = 0
    assert_exact_block(input, experts, *others)


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_each_activation_in_float32(activation):
    operands, grad = random_operands(6, 2, 3, 16, 24), integers(6, 16)
    operands[0] = operands[0] * torch.tensor([0, 0.1, 1, 3, 30, 1000], device=DEVICE)[:, None]
    ours = with_gradients(functools.partial(moe_experts, activation=activation), *operands, grad=grad)
    exact = with_gradients(plain_experts, *map(in_float64, operands), activation, grad=grad)
    for actual, expected in zip(ours, exact, strict=True):
        assert all(relative_error(a, b) < 5e-6 for a, b in zip(actual, expected, strict=True) if b.any())


def test_autocast_rounds_float32_parameters_and_gives_them_unrounded_gradients():
    def autocast(*operands, **options):
        with torch.autocast(DEVICE.type, bf16):
            return moe_experts(*operands, **options)

    input, *others = block_operands(60, 2, 2, 40, 24)
    result, *gradients = assert_exact_block(input.to(bf16), *others, function=autocast)
    assert [each.dtype for each in (result, *gradients)] == [bf16, bf16, *[torch.float32] * 3]
    assert_same_bits(autocast(input + 2**-12 * input, *others, activation="relu"), result)


def test_the_tf32_setting_is_followed_from_call_to_call(request):
    request.addfinalizer(functools.partial(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision()))
    results, (input, *others) = [], block_operands(5, 2, 2, 16, 16)
    for setting in ("highest", "high", "highest"):
        torch.set_float32_matmul_precision(setting)
        results.append([moe_experts(x, *others, activation="relu") for x in (input, input * (1 - 2**-13))])
    assert [torch.equal(*each) for each in results] == [False, True, False]


def test_any_strides_and_leading_dimensions():
    input, experts, weights, gate_up, down = block_operands(12, 2, 2, 16, 8, bf16)
    across = [x.mT.contiguous().mT for x in (input.view(3, 4, 16), experts.view(3, 4, 2), weights.view(3, 4, 2))]
    assert_exact_block(*across, gate_up.mT.contiguous().mT, down.mT.contiguous().mT)
    shifted = [torch.cat([x, x], -1)[..., 1 : 1 + x.shape[-1]] for x in (input, experts.int(), weights.half(), gate_up)]
    assert_exact_block(*shifted, down[:1].expand_as(down))
    assert_exact_block(input[0], experts[0], weights[0], gate_up, down)


@pytest.mark.parametrize("dtype", [bf16, torch.float32])
def test_a_nan_stays_with_its_token_and_its_expert(dtype):
    def run(*operands):
        result, of_input, of_weights, *of_stacks = with_gradients(moe_experts, *operands, grad=grad)
        return result[1::3], of_input[1::3], of_weights[1::3], *(each[1] for each in of_stacks)

    input, experts, weights, gate_up, down = operands = block_operands(9, 2, 3, 24, 8, dtype)
    experts[:, 0], experts[:, 1], grad = torch.arange(9) % 3, -1, integers(9, 24)
    expected = run(*operands)
    input[::3] = input[2::3] = weights[:, 1] = gate_up[::2] = down[::2] = grad[::3] = grad[2::3] = torch.nan
    torch.testing.assert_close(run(*operands), expected, rtol=0, atol=0)


@pytest.mark.parametrize("at", range(5), ids=["tokens", "k", "experts", "d", "inner"])
def test_an_empty_size_gives_zeros_that_stay_in_the_graph(at):
    operands = block_operands(*[0 if each == at else 2 for each in range(5)])
    result, *gradients = with_gradients(moe_experts, *operands, grad=torch.ones_like(operands[0]))
    floats = [operands[0], *(x for x in operands if x.is_floating_point())]
    torch.testing.assert_close([result, *gradients], list(map(torch.zeros_like, floats)))


@pytest.mark.parametrize("wanted", [0, 2, 3, 4], ids=["input", "weights", "gate_up", "down"])
def test_one_gradient_alone_and_twice_from_a_retained_graph(wanted):
    operands, grad = block_operands(5, 2, 2, 8, 8, bf16), integers(5, 8, dtype=bf16)
    expected = with_gradients(moe_experts, *operands, grad=grad)
    with torch.no_grad():
        assert_same_bits(moe_experts(*operands), expected[0])
    operands[wanted].requires_grad_()
    result = moe_experts(*operands)
    for retains in (True, False):
        (actual,) = torch.autograd.grad(result, operands[wanted], grad, retain_graph=retains)
        assert_same_bits(actual, expected[max(wanted, 1)])


def test_only_the_hidden_rows_are_saved_and_the_backward_pass_frees_them_early():
    def save(x):
        if not any(x.data_ptr() == each.data_ptr() for each in operands):
            saved.append(weakref.ref(x := x.detach()))
        return x

    operands, saved, alive = block_operands(16, 2, 2, 64, 8), [], []
    leaves = [x.requires_grad_() for x in operands if x.is_floating_point()]
    with torch.autograd.graph.saved_tensors_hooks(save, lambda x: x):
        result = moe_experts(*operands)
    assert sorted(each().numel() for each in saved) == [2, 32, 32, 32, 32 * 16]
    result.grad_fn.register_hook(lambda *_: alive.extend(each() is not None for each in saved))
    torch.autograd.grad(result.sum(), leaves)
    assert alive == [False] * 5


def test_a_program_that_was_exported_without_gradients_still_gives_them():
    class Block(torch.nn.Module):
        def forward(self, *operands):
            return moe_experts(*operands, activation="relu")

    operands = block_operands(5, 2, 2, 8, 8)
    exported = torch.export.export(Block(), tuple(operands)).module()
    assert_exact_block(*operands, function=lambda *operands, activation: exported(*operands))
