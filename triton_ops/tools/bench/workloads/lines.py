"""The benchmark's workloads that a line of flags describes: the thresholds, the training ops and the matmuls."""

import itertools
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from triton_ops.core.tensors import TensorSpec
from triton_ops.ops.thresholds.kernels.mass import MOST_CLASSES
from triton_ops.tools.bench.case import BASELINES, Case
from triton_ops.tools.bench.results import TORCH
from triton_ops.tools.bench.workloads.topk import GRID_LENGTHS, GRID_ROWS, MOST_ELEMENTS, QUICK_STEP
from triton_ops.tuning import verify
from triton_ops.tuning.calls import parse_line
from triton_ops.tuning.case import Subject
from triton_ops.tuning.data import CHOICE_KINDS, IGNORED_LABELS, USUAL_DATA


@dataclass(frozen=True)
class Workload:
    """The `parameters` are stored with its results, where `compare` matches them, and the `summary` shows them."""

    name: str
    lines: Sequence[str]  # the call, and then those of its backward pass that can be tuned
    summary: str
    parameters: Mapping[str, Any]
    needs_backward: bool = False  # whether a whole run always times both passes
    family: str | None = None
    baselines: Collection[str] = BASELINES

    @property
    def calls(self) -> list[Any]:
        return [parse_line(line)[0] for line in self.lines]

    def cases(self, backward: bool, data: str | None = None) -> list[Case]:
        parameters, subject = {**self.parameters, "backward": False}, self.calls[0]
        parameters |= {"data": data} if data else {}
        if self.name.startswith("autoencoder"):
            decoder = self.lines[0].replace("linear_topk", "sparse_matmul").removesuffix(" --bias --unsorted")
            subject = Autoencoder(subject, parse_line(decoder)[0])
        kind = parameters.get("data", USUAL_DATA)
        summary = self.summary + f", {kind}" * (kind != USUAL_DATA)
        case = Case(subject, self.name, parameters, summary, kind, self.baselines, self.family)
        return case.both_passes() if backward else [case]


class Autoencoder(Subject):
    """Its inputs are the activations, the encoder's weight and bias, and the decoder's table."""

    family, differentiated = "products", (1, 2, 3)

    def __init__(self, encoder: Any, decoder: Any) -> None:
        self.encoder, self.decoder = encoder, decoder

    def outputs(self) -> list[TensorSpec]:
        return self.decoder.outputs()

    def make_inputs(self, kind: str, device: torch.device) -> list[Any]:
        return [*self.encoder.make_inputs(kind, device), self.decoder.make_inputs(kind, device)[2]]

    def ours(self, *inputs: Any) -> Sequence[Tensor]:
        return self.decoder.ours(*self.encoder.ours(*inputs[:3]), inputs[3], None)

    def baseline(self, *inputs: Any) -> Sequence[Tensor]:
        values, indices = self.encoder.baseline(*inputs[:3])
        code = values.new_zeros(len(values), len(inputs[3])).scatter_(-1, indices, values)
        return (code @ inputs[3].to(code.dtype),)

    def expected(self, *inputs: Any) -> Sequence[Tensor]:
        return self.decoder.expected(*self.encoder.expected(*inputs[:3]), inputs[3], None)

    def is_right(self, result: Tensor, expected: Tensor) -> bool:
        return self.decoder.is_right(result, expected)

    def is_right_gradient(self, result: Tensor, expected: Tensor) -> bool:
        return verify.is_close_in_norm(result, expected, self.decoder.dtype)


def _threshold(name: str, line: str, rows: int, n: int, dtype: str) -> Workload:
    parameters = {"formula": line, "shape": [rows, n], "dtype": dtype}
    return Workload(name, [f"{line} --shape {rows}x{n} --dtype {dtype}"], f"{line}, {rows}x{n} {dtype}", parameters)


def _fused(name: str, formula: str, rows: int, n: int, k: int, dtype: str, line: str = "") -> Workload:
    lines, summary = (
        [f"{line or formula} --shape {rows}x{n} --k {k} --dtype {dtype}"],
        f"{formula}, {rows}x{n} {dtype} k={k}",
    )
    parameters = {"formula": formula, "shape": [rows, n], "dtype": dtype, "k": k}
    return Workload(name, lines, summary, parameters, not line.startswith("topk "), "fused")


def _matmul(name: str, op: str, rows: int, d: int, n: int, k: int, flags: str = "", data: str = USUAL_DATA) -> Workload:
    is_layer, is_policy = name.startswith("autoencoder"), op == _POLICY
    formula, ops = (
        "sparse_matmul of linear_topk" if is_layer else op + " with offsets" * ("--ragged" in flags),
        [op, *["linear_log_softmax_backward"] * is_policy],
    )
    lines = [f"{each} --shape {rows}x{d} --n {n} --k {k} --dtype bfloat16 {flags}" for each in ops]
    parameters = {"formula": formula, "shape": [rows, d], "n": n, "dtype": "bfloat16", "k": k, "data": data}
    return Workload(name, lines, f"{formula}, {rows}x{d} in {n} bfloat16 k={k}", parameters, is_layer or is_policy)


def _loss(name: str, rows: int, d: int, n: int, flags: str = "", data: str = USUAL_DATA) -> Workload:
    formula = f"linear_cross_entropy {flags}".strip()
    parameters = {"formula": formula, "shape": [rows, d], "n": n, "dtype": "bfloat16", "data": data}
    lines = [f"{formula} --shape {rows}x{d} --n {n} --dtype bfloat16"]
    return Workload(name, lines, f"{formula}, {rows}x{d} in {n} bfloat16", parameters, needs_backward=True)


def experts_workload(
    name: str, tokens: int, d: int, inner: int, k: int, experts: int, op: str = "moe_experts"
) -> Workload:
    sizes = f"--shape {tokens}x{d} --k {k} --dtype bfloat16" + f" --experts {experts}" * (op != "moe_combine")
    block = [
        *(f"{each} {sizes} --inner {inner}" for each in ("moe_experts", "moe_experts_backward")),
        f"grouped_gradient {sizes} --n {2 * inner}",
        f"grouped_linear --shape {tokens * k}x{2 * inner} --n {d} --experts {experts} --transposed --dtype bfloat16",
    ]
    summary = f"{op}, {tokens}x{d}{f', inner {inner}' * bool(inner)}, {k} of {experts} bfloat16"
    parameters = {"formula": op, "shape": [tokens, d], "inner": inner, "experts": experts, "dtype": "bfloat16", "k": k}
    return Workload(
        name, block if inner else [f"{op} {sizes}"], summary, parameters | {"data": USUAL_DATA}, bool(inner)
    )


def _causal(
    op: str, name: str, shape: str, k: int, flags: str = "", backward: bool = False, data: str = USUAL_DATA
) -> Workload:
    """A call of the indexer or of attention. Attention's backward pass has a config of its own."""
    formula = f"{op} --lengths {flags}".strip()
    parameters = {"formula": formula, "shape": [*map(int, shape.split("x"))], "dtype": "bfloat16", "k": k, "data": data}
    ops = (op, f"{op}_backward") if backward and op == "sparse_attention" else (op,)
    lines = [f"{each} --shape {shape} --k {k} --dtype bfloat16 --lengths {flags}" for each in ops]
    # Dense attention takes as long on any choice, and seconds for each call on long latent keys.
    is_alone = data != USUAL_DATA or ("--latent" in flags and not shape.startswith("8192x"))
    summary = f"{formula}, {shape} bfloat16 k={k}"
    return Workload(name, lines, summary, parameters, backward, baselines=() if is_alone else BASELINES)


_indexer, _attention = partial(_causal, "indexer_topk"), partial(_causal, "sparse_attention", backward=True)
# The heads, k and flags of GLM-5's absorbed MLA, of Qwen4 and of MiniMax-M3.
_ATTENTION = {
    "latent": ("64x576", 2048, "--latent --dv 512"),
    "qwen4": ("16x256", 512, "--kv-heads 2 --block 4"),
    "minimax": ("64x128", 16, "--kv-heads 4 --block 128 --per-head"),
}
_DEEPSEEK = "moe_route --score sigmoid --bias --groups 8 --top-groups 4"
_FUSED: tuple[tuple[Any, ...], ...] = (
    ("route-dsv3", "moe_route: sigmoid, bias, 4 of 8 groups", 16384, 256, 8, "float32", _DEEPSEEK),
    ("route-qwen3", "moe_route: softmax", 16384, 128, 8, "bfloat16", "moe_route"),
    ("teacher", "topk_log_softmax", 4096, 151936, 64, "bfloat16"),
    ("student", "gather_log_softmax", 4096, 151936, 64, "bfloat16"),
    ("sae-mask", "topk_mask", 4096, 32768, 32, "float32"),
    ("accuracy", "in_top_k", 4096, 50257, 5, "bfloat16"),
    ("sparsify-abs", "topk: by abs, unsorted", 1, 2**24, 16384, "float32", "topk --by abs --unsorted"),
    ("indexer-causal", "topk: causal lengths, unsorted", 4096, 16384, 512, "bfloat16", "topk --lengths --unsorted"),
)
_POLICY, _TEACHER, _ENCODER = (
    "linear_gather_log_softmax",
    "linear_topk_log_softmax",
    "--float32-table --bias --unsorted",
)
_TABLES = {"32k": (4096, 768, 32768, 32), "128k": (8192, 2048, 131072, 64), "vocabulary": (8192, 4096, 151936, 16)}
WORKLOADS = {
    "thresholds": (
        _threshold("kth-32k", "kthvalue --k 16384", 4096, 32768, "float32"),
        _threshold("kth-1k", "kthvalue --k 512", 16384, 1024, "bfloat16"),
        _threshold("kth-whole", f"kthvalue --k {2**25}", 1, 2**26, "float32"),
        _threshold("median-vocabulary", "median", 1024, 151936, "float32"),
        *(
            _threshold(f"median-{n}", "median", rows, n, dtype)
            for rows, n, dtype in ((2048, 65536, "float32"), (300, 50001, "float32"), (256, 262144, "bfloat16"))
        ),
        _threshold("nanmedian-65536", "nanmedian", 2048, 65536, "float32"),
        _threshold("nanquantile-32k", "nanquantile --q 0.99", 4096, 32768, "float32"),
        _threshold("clip-rows", "quantile --q 0.99", 4096, 32768, "float32"),
        _threshold("clip-whole", "quantile --q 0.99", 1, 2**24, "float32"),
        _threshold("quartiles", "quantile --quantiles 3", 1, 2**24, "float32"),
        *(_threshold(f"nucleus-{rows}", "top_p_mask", rows, 151936, "bfloat16") for rows in (1, 64, 4096)),
        _threshold("nucleus-of-50", "top_p_mask --k 50", 64, 151936, "bfloat16"),
        _threshold("mask-per-row", "topk_mask_per_row", 4096, 32768, "float32"),
    ),
    "fused": tuple(itertools.starmap(_fused, _FUSED)),
    "products": (
        *(_matmul(f"decode-{name}", "sparse_matmul", *sizes) for name, sizes in _TABLES.items()),
        *(_matmul(f"score-{name}", "gather_linear", *sizes) for name, sizes in _TABLES.items()),
        *(
            _matmul(f"table-gradient-{name}", "table_gradient", *sizes, "--float32-table", data)
            for name, sizes in _TABLES.items()
            for data in (USUAL_DATA, "clustered", "ascending")
        ),
        _matmul("search-128", "linear_topk", 4096, 128, 2**20, 10),
        _matmul("search-768", "linear_topk", 1024, 768, 2**20, 100),
        _matmul("search-graph", "linear_topk", 16384, 64, 16384, 20),
        *(_matmul(f"autoencoder-{name}", "linear_topk", *_TABLES[name], _ENCODER) for name in ("32k", "128k")),
        _matmul("batch-topk-32k", "linear_batch_topk", *_TABLES["32k"], "--float32-table --bias"),
        *(
            _matmul("decode-ragged-32k", "sparse_matmul", *_TABLES["32k"], "--ragged", data)
            for data in (USUAL_DATA, "clustered")
        ),
    ),
    "head": (
        _loss("loss-gpt2", 4096, 768, 50257),
        *(
            _loss(f"loss-{d}{suffix}", tokens, d, 151936, flags, data)
            for tokens, d in ((16384, 1024), (8192, 4096))
            for suffix, flags, data in (
                ("", "", USUAL_DATA),
                ("", "", IGNORED_LABELS),
                ("-frozen", "--frozen-weight", USUAL_DATA),
            )
        ),
        _matmul("policy-gpt2", _POLICY, 4096, 768, 50257, 1),
        _matmul("policy-1024", _POLICY, 16384, 1024, 151936, 1),
        _matmul("policy-4096", _POLICY, 8192, 4096, 151936, 1),
        _matmul("teacher-1024", _TEACHER, 16384, 1024, 151936, 64),
        _matmul("teacher-4096", _TEACHER, 8192, 4096, 151936, 64),
    ),
    "experts": (
        experts_workload("experts-768", 16384, 2048, 768, 8, 128),
        experts_workload("experts-1024", 16384, 2048, 1024, 8, 64),
        experts_workload("experts-128", 16384, 512, 128, 8, 128),
        experts_workload("experts-14336", 8192, 4096, 14336, 2, 8),
        experts_workload("experts-few-tokens", 256, 2048, 768, 8, 128),
        *(experts_workload(name, 16384, 2048, 0, 8, 128, f"moe_{name}") for name in ("dispatch", "combine")),
    ),
    "attention": (
        _indexer("indexer-8k", "8192x32x128", 2048, backward=True),
        *(
            _indexer(f"indexer-{heads}-heads", f"32768x{heads}x128", 2048, backward=heads == 32)
            for heads in (16, 32, 64)
        ),
        _indexer("indexer-packed", "32768x32x128", 2048, "--starts"),
        _indexer("indexer-compressed", "32768x64x128", 512, "--keys 8192"),
        _indexer("indexer-wide", "32768x16x256", 512, "--keys 8192 --no-weights"),
        _indexer("indexer-blocks", "4x32768x1x128", 16, "--block 128 --no-weights --no-relu"),
        _indexer("indexer-cache", "32x1x64x128", 2048, "--keys 131072"),
        *(
            _attention(f"attention-{name}-{tokens // 1024}k", f"{tokens}x{heads}", k, flags, data=data)
            for name, (heads, k, flags) in _ATTENTION.items()
            for tokens, data in ((8192, USUAL_DATA), *((32768, each) for each in (USUAL_DATA, *CHOICE_KINDS)))
        ),
        _attention("attention-latent-128-heads", "32768x128x576", 2048, "--latent --dv 512"),
        _attention("attention-cache", "32x1x64x576", 2048, "--latent --dv 512 --keys 131072", backward=False),
    ),
}
_QUICK = (
    "kth-1k",
    "nucleus-64",
    "route-qwen3",
    "sae-mask",
    "autoencoder-32k",
    "loss-gpt2",
    "policy-gpt2",
    "experts-128",
    "indexer-8k",
    "attention-qwen4-8k",
)
# These are small enough for the interpreter.
_SMALL = {
    "thresholds": (
        _threshold("median-small", "median", 2, 100, "bfloat16"),
        _threshold("nucleus-small", "top_p_mask", 2, 100, "float32"),
    ),
    "fused": [_fused(name, formula, 3, min(n, 200), 4, *rest) for name, formula, _, n, _, *rest in _FUSED],
    "products": [_matmul("autoencoder-32k", "linear_topk", 3, 8, 20, 2, _ENCODER)],
    "head": [
        _loss("loss-gpt2", 3, 8, 150),
        *(_matmul(*each, 3, 8, 150, 2) for each in (("policy-gpt2", _POLICY), ("teacher-4096", _TEACHER))),
    ],
    "experts": [experts_workload("experts-768", 3, 8, 8, 2, 4)],
    "attention": [
        _indexer("indexer-8k", "5x2x8", 3, backward=True),
        _attention("attention-qwen4-8k", "5x2x8", 2, "--block 2"),
    ],
}
# Each family has a call so small that only the host's work counts.
TINY_LINES = {
    "thresholds": "kthvalue --shape 4x64 --k 4",
    "fused": "moe_route --shape 4x64 --k 4",
    "products": "gather_linear --shape 4x64 --n 64 --k 4",
    "head": f"{_POLICY} --shape 4x64 --n 64 --k 1",
    "experts": "moe_dispatch --shape 4x64 --k 2 --experts 4",
    "attention": "indexer_topk --shape 4x4x64 --k 2 --sorted",
}


def _chosen(family: str, quick: bool, timed: bool) -> Sequence[Workload]:
    return [each for each in WORKLOADS[family] if each.name in _QUICK or not quick] if timed else _SMALL[family]


def threshold_cases(quick: bool, timed: bool, kinds: Sequence[str], backward: bool = False) -> list[Case]:
    return [
        case for each in _chosen("thresholds", quick, timed) for kind in kinds for case in each.cases(backward, kind)
    ]


def training_cases(quick: bool, timed: bool, backward: bool) -> list[Case]:
    """A whole run also times each block of experts with half of the tokens on one expert."""
    chosen = [each for family in WORKLOADS if family != "thresholds" for each in _chosen(family, quick, timed)]
    if not timed:
        return [each.cases(backward or each.needs_backward or not each.family)[-1] for each in chosen]
    usual = [case for each in chosen for case in each.cases(backward or (each.needs_backward and not quick))]
    blocks = [each for each in WORKLOADS["experts"] if each.needs_backward and not quick]
    return [*usual, *(each.cases(False, "clustered")[0].with_backward() for each in blocks)]


def grid_cases(quick: bool, timed: bool, kinds: Sequence[str]) -> list[Case]:
    """Each threshold along the last dimension, and `kthvalue` along the first too."""
    grid = []
    for n, dtype, rows in itertools.product(GRID_LENGTHS, ("float32", "bfloat16", "int64"), GRID_ROWS):
        shapes = {"median": (rows, n), f"kthvalue --k {n // 8}": (rows, n)}
        if rows > 1 and dtype == "float32":
            shapes[f"kthvalue --k {n // 8} --dim 0"] = (n, rows)
        if dtype != "int64":
            shapes |= dict.fromkeys(["quantile --q 0.99", *["top_p_mask"] * (n <= MOST_CLASSES)], (rows, n))
        if rows * n <= MOST_ELEMENTS and (timed or (rows == 1 and n <= 1024)):
            grid += [_threshold("grid", line, *shape, dtype) for line, shape in shapes.items()]
    listed = [each.cases(False, kind)[0] for each in grid[:: QUICK_STEP if quick else 1] for kind in kinds]
    return [replace(case, baselines=(TORCH,)) for case in listed]
