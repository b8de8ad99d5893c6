"""Writes this tree's fingerprint for an H100 to the JSON file that it is given. See `fingerprint.py`.

Names and paths are left out, so that a kernel, a parameter, a config or its fields can be renamed or moved. The
exception is the names of the elementwise functions in a chain, which say what it computes.
"""

import ast
import dataclasses
import functools
import hashlib
import json
import multiprocessing
import re
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
import triton.language as tl
from fingerprint_calls import Workload, workloads
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from triton import JITFunction
from triton._C.libtriton import ir
from triton.backends.compiler import GPUTarget
from triton.compiler import make_backend
from triton.compiler.code_generator import CodeGenerator

import triton_ops
from triton_ops.core.compilation import variant_of
from triton_ops.core.gpu import Gpu
from triton_ops.core.memory import keys_of, spec_from
from triton_ops.core.plan import Buffer, Launch, Number, Plan, View
from triton_ops.core.registration import REGISTRY
from triton_ops.core.tensors import Rows

H100, SM_90 = Gpu("NVIDIA H100 80GB HBM3", 132), GPUTarget("cuda", 90, 32)
PACKAGE = Path(triton_ops.__file__).parent


def plan_of(registered: Any, given: Sequence[Any]) -> Plan:
    op, defaults = REGISTRY[registered._opname], [each.default_value for each in registered._schema.arguments]
    operands, options = op.from_schema([*given, *defaults[len(given) :]])
    return op.describe(list(map(spec_from, keys_of(operands) or ())), options).with_plan(H100, lambda plan: plan)


def settings_of(launch: Launch) -> tuple[Any, ...]:
    programs = launch.grid[0] if launch.grid[1:] == (1, 1) else launch.grid
    return programs, launch.warps, launch.max_registers, launch.pdl, *filter(None, [launch.stages])


class Recorder(TorchDispatchMode):
    """Lists the plans of our ops, and the names of torch's that do any work."""

    def __init__(self) -> None:
        super().__init__()
        self.steps: list[Plan | str] = []

    def __torch_dispatch__(self, op: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        if op.namespace == "triton_ops":
            self.steps.append(plan_of(op, args))
        elif not op.is_view and op._opname != "promote_types":
            self.steps.append(op._opname.removeprefix("new_").rstrip("_"))
        return op(*args, **kwargs or {})


def passes_of(workload: Workload) -> Iterator[tuple[str, list[Plan | str]]]:
    with Recorder() as forward:
        results = [each for each in tree_leaves(workload.function(*workload.operands)) if each.requires_grad]
    yield workload.name, forward.steps
    leaves = [each for each in workload.operands if torch.is_tensor(each) and each.requires_grad]
    grads = list(map(torch.empty_like, results))
    if results and not workload.name.startswith("floor_divide"):
        with Recorder() as backward:
            torch.autograd.grad(results, leaves, grads, allow_unused=True)
        yield f"{workload.name}, backward", backward.steps


def leaves_of(value: Any) -> Iterator[Any]:
    if isinstance(value, tuple | list):
        yield from (leaf for each in value for leaf in leaves_of(each))
    else:
        yield value.value if isinstance(value, tl.constexpr) else value


def described(plan: Plan) -> str:
    """Operands are numbered in the order in which the launches first use them."""
    order: dict[int | None, int] = {None: -1}

    def of(value: Any) -> Any:
        if isinstance(value, Buffer):
            return value.dtype, order.setdefault(value.operand, len(order)), value.alignment, value.offset, value.numel
        if isinstance(value, Number):
            return "number", order.setdefault(value.operand, len(order))
        if isinstance(value, JITFunction):
            return value.__name__
        if dataclasses.is_dataclass(value):
            return [of(getattr(value, field.name)) for field in dataclasses.fields(value)]
        return list(map(of, leaves_of(value))) if isinstance(value, tuple) else value

    steps = [
        (isinstance(step, Launch) and settings_of(step), *map(of, leaves_of(step.arguments))) for step in plan.steps
    ]
    return repr((of(plan.config), plan.scratch_bytes, steps))


def features_of(launch: Launch) -> set[Any]:
    """What a kernel may branch on while it compiles. Sizes count only as small or large."""

    def of(value: Any, is_constant: bool) -> Any:
        if isinstance(value, Buffer):
            return value.dtype.itemsize, value.dtype.is_floating_point
        if isinstance(value, View):
            return value.tile
        if isinstance(value, Rows):
            return value.kind, len(value.sizes) > 1
        if isinstance(value, tuple) and not is_constant:
            return len(getattr(value, "sizes", ())) > 2
        if type(value) is int:
            return (value > 1, value >= 512) if is_constant else value >= 2**31
        return isinstance(value, Number) or repr(value)

    features = [(name, of(value, name.isupper())) for name, value in launch.named.items()]
    absent = tuple(name for name, feature in features if feature in ("None", "False"))
    return {(launch.kernel, each) for each in (*features, absent)}


@functools.cache
def recorded() -> tuple[dict[str, str], dict[str, Launch]]:
    """A digest of each pass's plans, and enough launches to have every feature of each kind of pass."""
    plans, launches, seen = {}, {}, set()
    for name, steps in (each for workload in workloads() for each in passes_of(workload)):
        plans[name] = digest(
            repr((sorted(x for x in steps if isinstance(x, str)), [described(x) for x in steps if isinstance(x, Plan)]))
        )
        for number, launch in enumerate(step for each in steps if isinstance(each, Plan) for step in each.launches):
            if new := {(name.endswith("backward"), each) for each in features_of(launch)} - seen:
                launches[f"{name}, launch {number + 1}"] = launch
                seen |= new
    return plans, launches


def digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def compiled(name: str) -> tuple[str, set[tuple[str, int]]]:
    """A digest of the machine code, and the lines of source behind it."""
    variant, reached, visit = variant_of(recorded()[1][name]), set(), CodeGenerator.visit
    binary, backend = variant.compile(SM_90), make_backend(SM_90)

    def noting(generator: Any, node: Any) -> Any:
        if isinstance(node, ast.stmt) and hasattr(node, "lineno"):
            reached.add((generator.file_name, generator.begin_line + node.lineno))
        return visit(generator, node)

    CodeGenerator.visit, context = noting, ir.context()
    try:
        ir.load_dialects(context)
        backend.load_dialects(context)
        options = backend.parse_options({"num_warps": variant.warps})
        variant.source.make_ir(
            SM_90, options, backend.get_codegen_implementation(options), backend.get_module_map(), context
        )
    finally:
        CodeGenerator.visit = visit
    code = re.sub(r"Function:.*|\$\w+\$", "", binary.asm["sass"])
    return digest(repr((code, binary.metadata.shared))), reached


def statements() -> Iterator[tuple[str, int]]:
    for path in sorted(PACKAGE.rglob("*.py")):
        for function in ast.walk(ast.parse(path.read_text())):
            if isinstance(function, ast.FunctionDef) and "triton.jit" in map(ast.unparse, function.decorator_list):
                inside = [each for each in ast.walk(function) if isinstance(each, ast.stmt) and each is not function]
                yield from ((str(path), each.lineno) for each in inside)


def main(output: Path) -> None:
    plans, launches = recorded()
    with multiprocessing.get_context("fork").Pool() as pool:
        digests, reached = zip(*pool.map(compiled, launches, chunksize=1), strict=True)
    unreached = [
        f"{Path(path).relative_to(PACKAGE)}:{line}" for path, line in sorted({*statements()}.difference(*reached))
    ]
    output.write_text(
        json.dumps({"plans": plans, "code": dict(zip(launches, digests, strict=True)), "unreached": unreached})
    )


if __name__ == "__main__":
    main(Path(sys.argv[1]))
