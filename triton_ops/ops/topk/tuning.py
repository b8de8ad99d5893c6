"""Top-k for the config store: a call as text, its key, and which configs are legal."""

import itertools
from dataclasses import dataclass

from triton_ops.configs import notation
from triton_ops.configs.notation import Flags, TensorSpec
from triton_ops.configs.space import Call, Key, Space
from triton_ops.ops.topk.checks import result_shape
from triton_ops.ops.topk.configs import MAX_TILE_K, Block, Config, Nested, Problem, Prune, Radix, Tile
from triton_ops.ops.topk.planning import COPY_WARPS, plan_topk
from triton_ops.runtime.device import MAX_WARPS, WARP
from triton_ops.runtime.integers import ceil_pow2
from triton_ops.runtime.rows import VECTOR_BYTES, pair_rows

_MAX_SEGMENTS = 1024


@dataclass(frozen=True)
class TopkCall:
    """Checked arguments that select something, from at least one dimension."""

    input: TensorSpec
    k: int
    dim: int = -1
    largest: bool = True
    sorted: bool = True
    op = "topk"

    def __str__(self) -> str:
        rank = len(self.input.shape)
        line = f"topk --shape {self.input.layout} --k {self.k} --dtype {notation.dtype_name(self.input.dtype)}"
        options = {
            f"--dim {self.dim % rank}": self.dim % rank != rank - 1,
            "--smallest": not self.largest,
            "--unsorted": not self.sorted,
        }
        return " ".join([line, *filter(options.get, options)])

    def problem(self, multiprocessors: int) -> Problem:
        shape, strides, dtype, offset = self.input
        vector = 1 if offset else VECTOR_BYTES // dtype.itemsize
        src, dst = pair_rows(shape, strides, self.dim % len(shape), self.k, vector)
        return Problem(dtype, src, dst, self.largest, self.sorted, multiprocessors)


def _calls_of(op: str, flags: Flags) -> list[Call]:
    if op != "topk":
        raise ValueError(f"{notation.quoted(op)} is not topk")
    notation.check_flags(op, flags, ("shape", "k"), ("dtype", "dim", "smallest", "unsorted"))
    largest, sorted = (not notation.parse_switch(flags, name) for name in ("smallest", "unsorted"))
    dtypes = [notation.parse_dtype("--dtype", text) for text in flags.get("dtype", ["float32"])]
    inputs = [notation.parse_tensor("--shape", text, dtype) for text in flags["shape"] for dtype in dtypes]
    ks = [notation.parse_int("--k", text) for text in flags["k"]]
    dims = [notation.parse_int("--dim", text) for text in flags.get("dim", ["-1"])]
    calls: list[Call] = []
    for input, k, dim in itertools.product(inputs, ks, dims):
        if k < 1 or not input.shape:
            raise ValueError(f"--k {k} of --shape {input.layout} leaves nothing to choose")
        call = TopkCall(input, k, dim, largest, sorted)
        try:
            result_shape(input.shape, input.dtype, k, dim)
        except (RuntimeError, IndexError) as error:
            raise ValueError(str(error)) from None
        calls.append(call)
    return calls


def _key_of(problem: Problem) -> Key:
    layout = "strided" if not problem.src.is_contiguous else "aligned" if problem.src.is_aligned else "unaligned"
    # Putting so few winners in order costs next to nothing.
    like_sorted = problem.sorted or problem.k <= MAX_TILE_K
    family = (problem.dtype.itemsize, problem.dtype.is_floating_point, layout, like_sorted)
    return Key(family, (problem.rows, problem.n, problem.k), (problem.dtype, problem.largest, problem.sorted))


def _objection(config: Config, problem: Problem) -> str | None:
    """A legal config is exact, compiles in seconds, and keeps the promise about scratch memory."""
    for name, value in vars(config).items():
        if name not in ("segments", "split") and value != ceil_pow2(value):
            return f"{name} = {value} is not a power of two"
    for name, most in (("warps", MAX_WARPS), ("segments", _MAX_SEGMENTS)):
        if getattr(config, name, 1) > most:
            return f"{name} is above {most}"
    if not config.fits(problem):
        return f"it cannot take k = {problem.k} of n = {problem.n} {notation.dtype_name(problem.dtype)} elements"
    if _overloads_threads(config, problem):
        return "it gives each thread more than its registers hold; it needs more warps or smaller blocks"
    if problem.n >= 16384 and problem.k <= 128:
        try:
            scratch = plan_topk(problem, config).scratch_bytes
        except RuntimeError as error:
            return str(error)
        if scratch >= 0.15 * problem.rows * problem.n * problem.dtype.itemsize:
            return "its scratch memory would reach 15% of the input"
    return None


def _overloads_threads(config: Config, problem: Problem) -> bool:
    """Kernels are unrolled, so past these shares they spill and take minutes to compile."""
    is_wide = problem.dtype.itemsize == 8
    most_keys, most_places = (64, 2) if is_wide else (128, 4)
    if isinstance(config, Radix):
        return False
    if isinstance(config, Nested):
        return config.group * config.chunk > most_keys * WARP * COPY_WARPS
    threads = WARP * config.warps
    if isinstance(config, Tile):
        return config.rows * ceil_pow2(problem.n) > most_keys * threads
    if isinstance(config, Block):
        keys = ceil_pow2(problem.n)
    elif config.group * config.chunk > most_keys * (WARP * COPY_WARPS if config.split else threads):
        return True
    else:
        keys = config.keys(problem)
    return keys > most_keys * threads or (problem.network or 0) > most_places * threads


def _may_borrow(config: Config, problem: Problem) -> bool:
    """Not across the cliffs that lie between close shapes."""
    if isinstance(config, Prune):
        fills_the_gpu = config.split or problem.rows >= problem.multiprocessors
        return fills_the_gpu and 2 * problem.k * config.chunk <= problem.n
    if isinstance(config, Block) and problem.is_latency_bound:
        return problem.n <= 32 * WARP * config.warps
    return True


TOPK = Space(
    revision=1,
    algorithms=(Tile, Block, Prune, Nested, Radix),
    weights=(0.5, 1, 1),  # rows only decide how full the GPU is
    calls_of=_calls_of,
    key_of=_key_of,
    objection=_objection,
    plan=plan_topk,
    may_borrow=_may_borrow,
)
