"""Which calls the optional baselines take, and how they are called. Modules of the same names stand in for them."""

import sys
import types
from importlib.machinery import ModuleSpec

import pytest
import torch
from torch.nn.functional import cross_entropy, linear

from tests.support import DEVICE
from tests.tuning.support import call_of
from triton_ops.tools.bench import peers
from triton_ops.tools.bench.case import cases_of
from triton_ops.tools.bench.peers import FLAG_GEMS, FLASHINFER, FLASHINFER_STABLE, TRANSFORMERS, TRANSFORMERS_COMPILED
from triton_ops.tools.bench.results import OURS, TORCH
from triton_ops.tools.bench.workloads.topk import Workload
from triton_ops.tools.cli.bench_cases import with_baselines


def install(monkeypatch, name, **members):
    module = types.ModuleType(name)
    vars(module).update(members, __spec__=ModuleSpec(name, None), __version__="1.2")
    monkeypatch.setitem(sys.modules, name, module)


@pytest.fixture(autouse=True)
def _installed(monkeypatch):
    install(monkeypatch, FLASHINFER, top_k=lambda input, k, sorted, **options: torch.topk(input, k, sorted=sorted))
    install(monkeypatch, FLAG_GEMS, topk=torch.topk)


@pytest.mark.parametrize(
    ("flags", "names"),
    [
        ("--shape 2x3x64 --k 4", [FLASHINFER, FLASHINFER_STABLE, FLAG_GEMS]),
        ("--shape 64 --k 4 --dtype bf16 --smallest", [FLAG_GEMS]),
        ("--shape 2x9000 --k 1000", [FLASHINFER, FLASHINFER_STABLE]),
        ("--shape 9000 --k 3000", [FLASHINFER]),
        ("--shape 64x8 --k 4 --dim 0", []),
        ("--shape 2x64 --k 4 --dtype int32", []),
        ("--shape 2x64 --k 4 --by abs", []),
    ],
)
def test_a_peer_takes_only_the_calls_that_it_has(flags, names):
    call = call_of(f"topk {flags}")
    functions, input = peers.peers_of(call), torch.randn(call.input.shape).to(call.input.dtype)
    assert list(functions) == names
    for function in functions.values():
        assert function(input)[0].flatten().equal(input.topk(call.k, largest=call.largest).values.flatten())
    assert peers.imported_versions().items() >= {FLASHINFER: "1.2", FLAG_GEMS: "1.2"}.items()


def test_the_experts_of_transformers_have_both_passes():
    line = "moe_experts --shape 5x8 --k 2 --experts 3 --inner 8 --activation gelu_tanh"
    case = cases_of(call_of(line), ["randn"])[-1]
    functions, inputs = case.implementations(), case.make_inputs(DEVICE)
    assert list(functions)[-2:] == [TRANSFORMERS, TRANSFORMERS_COMPILED]
    torch.testing.assert_close(functions[TRANSFORMERS](*inputs), functions[OURS](*inputs))
    assert not peers.peers_of(call_of(f"{line} --dtype bf16 --float32-table"))


def test_the_losses_of_trl_and_liger_have_both_passes(monkeypatch):
    def liger(input, weight, target, bias, chunk_mem_const):
        return cross_entropy(linear(input, weight, bias), target)

    def trl(input, weight, bias, target, *_):
        return linear(input, weight, bias).log_softmax(-1).gather(-1, target[:, None]), None

    install(monkeypatch, "liger_kernel")
    install(monkeypatch, "liger_kernel.transformers.functional", liger_fused_linear_cross_entropy=liger)
    install(monkeypatch, "trl")
    install(monkeypatch, "trl.kernels", ChunkedLogProbFunction=types.SimpleNamespace(apply=trl))
    case = cases_of(call_of("linear_cross_entropy --shape 5x8 --n 9 --bias"), ["ignored"])[-1]
    functions, inputs = case.implementations(), case.make_inputs(DEVICE)
    assert (inputs[3] == -100).sum() == 3
    for name in (peers.TRL_CHUNKED, peers.LIGER):
        torch.testing.assert_close(functions[name](*inputs), functions[OURS](*inputs))


def test_flashinfer_gets_no_row_that_would_hang_it(monkeypatch):
    gpu = types.SimpleNamespace(multi_processor_count=132, shared_memory_per_block_optin=227 * 1024)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda: gpu)
    for n, is_taken in ((2**22, True), (2**23, False)):
        assert (FLASHINFER in peers.peers_of(Workload("", (1, n), 9, torch.float32).call)) == is_taken


def test_chosen_baselines_run_where_they_have_the_pass():
    forward, backward = with_baselines(cases_of(call_of("topk --shape 2x64 --k 4"), ["randn"]), ["FlashInfer ", TORCH])
    assert list(forward.implementations()) == [OURS, TORCH, FLASHINFER]
    assert list(backward.implementations()) == [OURS, TORCH]


def test_a_missing_peer_is_left_out_and_refused_by_name(monkeypatch):
    monkeypatch.setitem(sys.modules, FLASHINFER, None)
    assert list(peers.peers_of(call_of("topk --shape 2x64 --k 4"))) == [FLAG_GEMS]
    with pytest.raises(ValueError, match="--baseline flashinfer is not installed"):
        with_baselines([], [FLASHINFER])
