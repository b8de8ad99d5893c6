"""The elementwise ops for the config store: a problem's key, which configs are legal, and which are worth trying."""

import itertools
import math
import re
from collections.abc import Iterator

from triton_ops.core.gpu import WARP
from triton_ops.core.integers import powers_of_2
from triton_ops.core.plan import Buffer
from triton_ops.ops.elementwise.configs import Config, Flat, Tiled, Traversal
from triton_ops.tuning.space import Key, Space, why_malformed

_COMPARISONS = frozenset(("eq", "ne", "gt", "ge", "lt", "le"))
_MOST_PER_THREAD = 64
_OPERAND_SHAPE = re.compile("=([1-9][0-9]*(?:x[0-9]+)*)")


def _key_of(problem: Traversal) -> Key:
    tensors = [each for each in problem.arguments if isinstance(each, Buffer)]
    functions = [step.function.__name__ for step in problem.expression.steps]
    family = (
        tuple("compare" if name in _COMPARISONS else name for name in functions),
        tuple((each.dtype.itemsize, each.dtype.is_floating_point, each.alignment) for each in tensors),
        problem.flat_access(),
        problem.crossing_axis() is None,
        len(problem.sizes) == 1 or problem.sizes[0] % problem.vector == 0,
    )
    return Key(family, (problem.numel, problem.sizes[0]), (tuple(each.dtype for each in tensors), tuple(functions)))


def _outline(shape: tuple[int, ...], k: int, flags: str) -> Key | None:
    """Axes run together for as long as each operand is broadcast along all of them or along none."""
    parts, full = _OPERAND_SHAPE.split(flags), []
    for text in parts[1::2]:
        sizes = list(map(int, text.split("x")))
        if len(sizes) > len(shape) or any(
            own not in (1, size) for own, size in zip(sizes[::-1], shape[::-1], strict=False)
        ):
            return None
        full.append((False,) * (len(shape) - len(sizes)) + tuple([size > 1 for size in sizes]))
    axes = [([each[axis] for each in full], size) for axis, size in enumerate(shape) if size > 1]
    fastest = math.prod([size for _, size in itertools.takewhile(lambda axis: axis[0] == axes[-1][0], axes[::-1])])
    return Key((*parts[::2], *full, *[text.count("x") for text in parts[1::2]]), (math.prod(shape), fastest))


def _why_illegal(config: Config, problem: Traversal) -> str | None:
    if fault := why_malformed(config):
        return fault
    extents = (config.block,) if isinstance(config, Flat) else (config.width, config.height)
    if min(extents) < 16:
        return "a block must be at least 16 elements each way"
    if math.prod(extents) > _MOST_PER_THREAD * WARP * config.warps:
        return f"it gives each thread more than {_MOST_PER_THREAD} elements; it needs more warps or a smaller block"
    if isinstance(config, Tiled) and len(problem.sizes) < 2:
        return "the tensors are dense, so there are no two axes to tile"
    return None


def _candidates(problem: Traversal) -> Iterator[Config]:
    for warps, per_thread in itertools.product((2, 4, 8), powers_of_2(max(problem.vector // 2, 2), 4 * problem.vector)):
        yield Flat(warps * WARP * per_thread, warps)
    if problem.crossing_axis() is not None:
        for width, height, per_thread in itertools.product((32, 64, 128), (32, 64, 128), (16, 32)):
            yield Tiled(width, height, width * height // (per_thread * WARP))


# The sizes are the elements, and those along the fastest axis. The kernels are compiled for neither.
ELEMENTWISE = Space(1, (Flat, Tiled), (0.5, 0.25), _key_of, _why_illegal, _candidates, outline=_outline)
