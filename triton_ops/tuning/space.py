"""What an op tells the store about its configs."""

import dataclasses
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from triton_ops.core.gpu import MAX_WARPS, WARP
from triton_ops.core.integers import ceil_pow2
from triton_ops.tuning.notation import quoted

_MAX_FIELD = 2**16


class Key(NamedTuple):
    """Calls with one key share an entry. Calls of one family may borrow each other's configs."""

    family: Hashable
    sizes: tuple[int, ...]  # the first is what the multiprocessors share out, such as the rows
    detail: Hashable = None  # what hardly changes the best config


@dataclass(frozen=True, eq=False)
class Space:
    """The configs of one kind of problem. Several ops may share it."""

    revision: int  # raised when the kernels change so much that stored timings no longer hold
    algorithms: tuple[type, ...]  # frozen dataclasses of ints and bools
    weights: tuple[float, ...]  # how far it is to twice each of a key's sizes
    key_of: Callable[[Any], Key]  # of a problem
    why_illegal: Callable[[Any, Any], str | None]  # a legal config is exact on any data, and compiles in seconds
    candidates: Callable[[Any], Iterable[Any]]  # worth trying for a problem; some may be illegal
    may_borrow: Callable[[Any, Any], bool] = lambda config, problem: True  # a neighbour's legal config
    lender: str | None = None  # the op whose entries also serve the others
    still_serving: tuple[int, ...] = ()  # earlier revisions, whose entries are used until a sweep replaces them
    outline: Callable[[tuple[int, ...], int, str], Key | None] = lambda shape, k, flags: None  # see `KeyReader`

    def decode(self, fields: object) -> Any:
        """The inverse of `encode`."""
        if fields is None:
            return None
        if not isinstance(fields, Mapping):
            raise ValueError(f"config must map names to values, but it is of type {type(fields).__name__}")
        algorithms = {each.__name__.lower(): each for each in self.algorithms}
        name = str(fields.get("algorithm")).strip().lower()
        if name not in algorithms:
            raise ValueError(f"config's algorithm must be one of {', '.join(algorithms)}, not {quoted(name)}")
        types = {field.name: field.type for field in dataclasses.fields(algorithms[name])}
        if set(fields) != {"algorithm", *types}:
            raise ValueError(f"a {name} config must have exactly the fields algorithm, {', '.join(types)}")
        for field, kind in types.items():
            if type(fields[field]) is not kind or (kind is int and not 1 <= fields[field] <= _MAX_FIELD):
                wanted = "true or false" if kind is bool else f"a whole number from 1 to {_MAX_FIELD}"
                raise ValueError(f"config's {field} must be {wanted}, not {quoted(str(fields[field]))}")
        return algorithms[name](**{field: fields[field] for field in types})


def why_malformed(config: Any, exempt: Collection[str] = ()) -> str | None:
    """For any problem, sizes are powers of two, and a program has only so many warps."""
    for name, value in vars(config).items():
        if name not in exempt and value != ceil_pow2(value):
            return f"{name} = {value} is not a power of two"
    return f"warps is above {MAX_WARPS}" if getattr(config, "warps", 1) > MAX_WARPS else None


def why_overloaded(elements: int, warps: int, dtype: torch.dtype) -> str | None:
    """Kernels are unrolled, so past this share they spill and take several times as long to compile."""
    if elements > (64 if dtype.itemsize == 8 else 128) * WARP * warps:
        return "it gives each thread more than its registers hold; it needs more warps or smaller blocks"
    return None


def encode(config: Any) -> dict[str, Any] | None:
    """A config as JSON values. None stands for the heuristic."""
    return config and {"algorithm": type(config).__name__.lower(), **dataclasses.asdict(config)}


def config_text(config: Any) -> str:
    if config is None:
        return "default"
    return " ".join([type(config).__name__.lower(), *(f"{name}={value}" for name, value in vars(config).items())])
