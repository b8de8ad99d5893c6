"""Which of torch's lines are recognised, and which ops count as theirs."""

import pytest
import torch
import torch.nn.functional as F
from torch._subclasses import FakeTensorMode
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils.checkpoint import checkpoint

import triton_ops
from tests.integrations.patch.support import needs_known_attention, random_tokens, tiny_model
from tests.support import DEVICE
from triton_ops.tools.profile.dataflow import Recorder
from triton_ops.tools.profile.gains import gains_in
from triton_ops.tools.profile.steps import profile_steps


def new(*shape):
    return torch.randn(*shape, device=DEVICE, requires_grad=True)


def labels(*shape):
    return torch.zeros(shape, dtype=torch.int64, device=DEVICE)


def nucleus(logits):
    best_first, order = logits.sort(descending=True)
    is_dropped = best_first.softmax(-1).cumsum(-1) > 0.9
    return logits.masked_fill(is_dropped.scatter(-1, order, is_dropped), -torch.inf)


def masked(x):
    values, indices = x.topk(3, 0)
    return torch.zeros_like(x).scatter(0, indices, values)


def autoencoder(x):
    values, indices = (scores := F.linear(x, new(90, 40)).relu()).topk(3)
    return F.linear(torch.zeros_like(scores).scatter_(-1, indices, values), new(40, 90))


def biased_router(x):
    scores = x.sigmoid()
    weights = scores.gather(-1, (scores + new(40)).topk(4).indices)
    return weights / (weights.sum(-1, keepdim=True) + 1e-20)


def selective(x):
    return x.gather(-1, labels(6, 1))[:, 0] - x.logsumexp(-1) + (x.softmax(-1) * x).sum(-1)


def in_inference_mode(x):
    with torch.inference_mode():
        return F.linear(x, new(90, 40)).topk(2), x.quantile(0.5, 1)


LINES = {
    "topk --shape 40x6/1x40 --k 2 --dtype float32 --dim 0 --smallest": lambda x: x.T.topk(2, 0, largest=False),
    "kthvalue --shape 6x40 --k 3 --dtype float32": lambda x: x.kthvalue(3),
    "median --shape 240 --dtype float32; median --shape 6x40 --dim 0 --dtype float32": lambda x: (
        x.median(),
        x.median(0),
    ),
    "quantile --shape 1 --q 0.5 --dtype float32": lambda x: x[0, 0].quantile(0.5),
    "quantile --shape 240 --q 0.99 --dtype float32": lambda x: x.quantile(0.99),
    "quantile --shape 6x40 --dtype float32 --quantiles 3": lambda x: x.quantile(torch.rand(3, device=DEVICE), -1),
    "top_p_mask --shape 6x40 --dtype float32": nucleus,
    "topk_mask --shape 6x40 --k 3 --dtype float32 --dim 0": masked,
    "linear_topk --shape 6x40 --k 3 --dtype float32 --n 90; sparse_matmul --shape 6x40 --k 3 --dtype float32 --n 90"
    " --transposed": autoencoder,
    "sparse_matmul --shape 2x40 --k 5 --dtype float32 --n 6": lambda x: F.embedding_bag(
        labels(2, 5), x, mode="sum", per_sample_weights=new(2, 5)
    ),
    "moe_route --shape 6x40 --k 4 --dtype float32 --score sigmoid --bias": biased_router,
    "moe_route --shape 6x40 --k 2 --dtype float32": lambda x: x.topk(2).values.softmax(-1),
    "gather_log_softmax --shape 6x40 --k 1 --dtype float32": selective,
    "gather_log_softmax --shape 6x40 --k 1 --dtype bfloat16": lambda x: F.cross_entropy(
        (torch.tanh((x.bfloat16() + 1) / 30) * 30).float(), labels(6)
    ),
    "linear_cross_entropy --shape 6x40 --n 90 --dtype float32 --frozen-input --frozen-weight": lambda x: (
        F.cross_entropy(F.linear(x, new(90, 40)) / 2, labels(6), label_smoothing=0.1)
    ),
    "linear_topk --shape 6x40 --k 2 --dtype float32 --n 90; quantile --shape 6x40 --q 0.5 --dtype float32": (
        in_inference_mode
    ),
}
NOT_REPLACED = {
    "a full KL divergence": lambda x: F.kl_div(x.log_softmax(-1), new(6, 40).softmax(-1), reduction="sum"),
    "log-probabilities that are used whole too": lambda x: ((y := x.log_softmax(-1)).gather(-1, labels(6, 1)), y @ x.T),
    "label smoothing": lambda x: F.cross_entropy(x, labels(6), label_smoothing=0.1),
    "classes on another axis": lambda x: F.cross_entropy(x.view(2, 3, 40), labels(2, 40)),
    "a plain sort": lambda x: x.sort().values.cumsum(-1),
    "a dtype that ours refuses": lambda x: nucleus(x.double()),
    "nothing to choose": lambda x: (x.topk(0), x[:0].topk(1), x[0, 0].topk(1), x[:0].median()),
    "messages along edges": lambda x: torch.zeros_like(x).index_add(0, labels(9), x[labels(9)] @ new(40, 40)),
    "our own op": lambda x: triton_ops.topk(x, 2),
    "a sparse tensor": lambda x: x.to_sparse() @ x.T,
    "control flow": lambda x: torch.ops.higher_order.cond(True, torch.sin, torch.cos, (x.detach(),)),
}


def calls_in(function):
    def script():
        optimiser = torch.optim.SGD([x := new(6, 40)])
        for _ in range(4):
            function(x)
            optimiser.step()

    return "; ".join(sorted(str(each.call) for each in gains_in(profile_steps(script, 1, 1).nodes)))


@pytest.mark.parametrize("lines", LINES)
def test_lines_that_one_of_our_ops_replaces(lines):
    assert calls_in(LINES[lines]) == lines


@pytest.mark.parametrize("name", NOT_REPLACED)
def test_lines_that_none_does(name):
    assert calls_in(NOT_REPLACED[name]) == ""


def recorded(function, *inputs):
    """The gains if each op took 1 µs, and the names of the ops that count for none of them."""
    with Recorder() as recorder:
        result = function(*inputs)
        result.backward(result.detach())
    nodes = [each for each in recorder.nodes if not each.is_view]
    for each in nodes:
        each.gpu_us = 1.0
    gains = gains_in(nodes)
    return gains, len(nodes) - sum(each.gpu_us for each in gains)


def test_a_policys_scaling_and_entropy_count_in_both_passes_and_its_product_does_not():
    def scored(hidden, weight, chosen):
        every = (F.linear(hidden, weight).float() / 0.7).log_softmax(-1)
        return every.gather(-1, chosen)[:, 0] + (every.exp() * every).sum(-1)

    inputs = [new(*shape).bfloat16().detach().requires_grad_() for shape in [(6, 8), (40, 8)]]
    (gain,), others = recorded(scored, *inputs, labels(6, 1))
    assert (gain.saved_us, others) == (gain.gpu_us, 5)  # three products, the last sum and the gradient of [:, 0]
    assert str(gain.leaner) == "linear_gather_log_softmax --shape 6x8 --k 1 --dtype bfloat16 --n 40"


@pytest.mark.parametrize(("is_frozen", "flag", "products"), [(False, "", 3), (True, " --frozen-weight", 2)])
def test_a_loss_keeps_the_products_of_both_passes(is_frozen, flag, products):
    def loss(hidden, weight):
        return F.cross_entropy(F.linear(hidden, weight).float(), labels(6))

    hidden, weight = (new(*shape).bfloat16().detach() for shape in [(6, 8), (40, 8)])
    (gain,), _ = recorded(loss, hidden.requires_grad_(), weight.requires_grad_(not is_frozen))
    assert str(gain.call) == f"linear_cross_entropy --shape 6x8 --n 40 --dtype bfloat16{flag}"
    assert gain.gpu_us - gain.saved_us == products


@needs_known_attention
@pytest.mark.parametrize("implementation", ["eager", "sdpa"])
@pytest.mark.parametrize(
    ("kind", "indexer", "attention"),
    [
        ("glm_moe_dsa", "20x8x16 --k 8", "20x2x16 --k 8"),
        ("qwen4", "20x8x16 --k 2", "20x2x16 --k 11"),
        ("minimax_m3_vl", "2x20x1x16 --k 4", "20x2x16 --k 12"),
        ("deepseek_v4", "20x8x16 --k 3", "20x2x16 --k 3"),
    ],
)
def test_the_indexers_and_the_masked_attention_of_transformers(kind, indexer, attention, implementation):
    model, tokens = tiny_model(kind), random_tokens(1, 20)
    model.set_attn_implementation("eager" if kind == "deepseek_v4" else implementation)
    gains, _ = recorded(lambda: model(tokens, labels=tokens).loss)
    found = {each.call.function: each for each in gains}
    assert str(found["indexer_topk"].call).startswith(f"indexer_topk --shape {indexer} ")
    assert str(found["sparse_attention"].call).startswith(f"sparse_attention --shape {attention} ")
    assert found["indexer_topk"].is_in_transformers


def test_an_autoencoder_keeps_one_product():
    (encoder, decoder), _ = recorded(autoencoder, new(6, 40))
    assert sorted([encoder.gpu_us - encoder.saved_us, decoder.gpu_us - decoder.saved_us]) == [0, 1]


@pytest.mark.parametrize("is_reentrant", [False, True])
def test_a_checkpoint_makes_a_call_twice(is_reentrant):
    def layer(x):
        return checkpoint(lambda x: x.sin().topk(2).values.square(), x, use_reentrant=is_reentrant)

    (gain,), _ = recorded(layer, new(6, 40))
    assert (gain.count, gain.ops) == (2, 4)  # its backward pass is zeros and a scatter


def test_a_wrapper_counts_by_its_parts_and_a_fake_tensor_not_at_all():
    def step(x):
        TwoTensor(x, x.clone()).median(0)
        with FakeTensorMode():
            torch.ones(9).kthvalue(2)

    assert calls_in(lambda x: step(x.detach())) == "median --shape 6x40 --dim 0 --dtype float32"


def test_the_recorder_changes_no_result():
    def step(x):
        y = autoencoder(x) * 1
        torch.view_as_complex(y.view(6, 20, 2))[:3].mul_(2)
        return torch.autograd.grad(y.sum(), x)

    expected = step(x := new(6, 40))
    torch.manual_seed(0)
    with Recorder():
        new(6, 40)
        torch.testing.assert_close(step(x), expected)
