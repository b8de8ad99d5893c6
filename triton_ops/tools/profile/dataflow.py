"""Records torch's ops as a graph: what each one read, and which ops of the backward pass are its own.

It works below autograd, where `x.topk`, `torch.topk` and a library's wrapper are all one op, and `F.cross_entropy`
is a log-softmax and a loss. A view writes no value, so a value is followed through any reshaping.
"""

import inspect
import math
import re
import threading
import traceback
import weakref
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from triton_ops.core.compat import DispatchMode, has_storage, pytree, running_autograd_node, schema_of
from triton_ops.core.tensors import TensorSpec, spec_of

LABEL = "triton_ops node "  # and its number, in torch's profiler
_PATCHABLE = ("grouped_mm", "index_add", "topk", "nll_loss_forward")
_OF_A_VIEW = re.compile(
    r"(Select|Slice|Split|Unbind|(Unsafe)?View|T|Transpose|Permute|Expand|(S|Uns)queeze)(WithSizes)?Backward"
)


@dataclass(eq=False)
class Value:
    """What one op wrote to a storage, or what was there before the recording."""

    producer: "Node | None" = None
    readers: list["Node"] = field(default_factory=list)


class Use(NamedTuple):
    """A value, in the view through which an op read or wrote it."""

    value: Value
    spec: TensorSpec

    @property
    def shape(self) -> tuple[int, ...]:
        return self.spec.shape

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    def made_by(self, *names: str) -> "Node | None":
        producer = self.value.producer
        return producer if producer and producer.name in names else None

    def read_by(self, *names: str) -> list["Node"]:
        return [each for each in self.value.readers if each.name in names]


@dataclass(eq=False)
class Node:
    name: str  # aten's, without underscores at either end
    arguments: dict[str, Any] = field(default_factory=dict)  # by name, with a `Use` for each tensor
    inputs: list[Use] = field(default_factory=list)
    results: list[Use] = field(default_factory=list)
    backward: list["Node"] = field(default_factory=list)
    is_view: bool = False
    gpu_us: float = 0.0
    is_in_transformers: bool = False  # whether `patch` may reach it
    quantile: int | None = None  # tells apart the calls of `torch.quantile`, which is made of other ops

    @property
    def first(self) -> Use:
        return self.inputs[0]

    @property
    def result(self) -> Use:
        return self.results[0]

    @property
    def readers(self) -> list["Node"]:
        return [reader for result in self.results for reader in result.value.readers]

    @property
    def producers(self) -> list["Node"]:
        return [each.value.producer for each in self.inputs if each.value.producer]


def reachable(
    start: Iterable[Node], neighbours: Callable[[Node], Iterable[Node]], may_join: Callable[[Node], object]
) -> list[Node]:
    """`start`, and all that is connected to it through nodes that may join."""
    found = list(seen := dict.fromkeys(start))
    for node in found:
        for each in neighbours(node):
            if each not in seen and may_join(each):
                seen[each] = None
                found.append(each)
    return found


class Recorder(DispatchMode):
    """`nodes` has the ops of both passes, numbered as their labels are. A checkpoint's second run counts as forward."""

    supports_higher_order_operators = True

    def __init__(self) -> None:
        super().__init__()
        self.nodes: list[Node] = []
        self._values: weakref.WeakKeyDictionary[Any, Value] = weakref.WeakKeyDictionary()
        self._unlinked: dict[int, tuple[Node, list[Tensor]]] = {}  # by thread
        self._numbering = threading.Lock()  # autograd has a thread for each GPU

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if any(hasattr(each, "__tensor_flatten__") for each in types):
            return NotImplemented  # a DTensor then calls again, with this rank's part
        self._link_to_autograd()
        if set(types) - {Tensor} or op.namespace in ("higher_order", "profiler"):
            return op(*args, **kwargs)  # on fake tensors, or control flow, or a label
        if torch.is_inference_mode_enabled():  # where nothing has taken `F.linear` and the like apart yet
            with self:
                if (results := op.decompose(*args, **kwargs)) is not NotImplemented:
                    return results
        node = Node((schema := schema_of(op)).name.removeprefix("aten::").strip("_"))
        with self._numbering:
            label = f"{LABEL}{len(self.nodes)}"
            self.nodes.append(node)
        with torch.profiler.record_function(label):
            results = op(*args, **kwargs)
        read, written = list(_tensors_in((args, kwargs))), list(_tensors_in(results))
        storages = {each.untyped_storage() for each in read}
        running: Any = running_autograd_node()
        if written and not schema.is_mutable and all(each.untyped_storage() in storages for each in written):
            node.is_view = True
        elif running is None or torch.is_grad_enabled():
            defaults = {each.name: each.default_value for each in schema.arguments}
            self._add_forward(node, defaults | dict(zip(defaults, args, strict=False)) | kwargs, read, written)
        elif owner := running.metadata.get(self):
            owner.backward.append(node)
        return results

    def _add_forward(self, node: Node, given: dict[str, Any], read: list[Tensor], results: list[Tensor]) -> None:
        node.arguments = pytree.tree_map(lambda x: self._use(x) if _is_dense(x) else x, given)
        if not (node.name.endswith("_like") or node.name.startswith("new_")):  # these read only a shape
            node.inputs = list(map(self._use, read))
        for use in node.inputs:
            use.value.readers.append(node)
        for each in results:
            self._values[each.untyped_storage()] = Value(node)
        node.results = list(map(self._use, results))
        node.is_in_transformers = node.name in _PATCHABLE and _is_called_by_transformers()
        if torch.is_grad_enabled() and any(each.requires_grad for each in read):
            self._unlinked[threading.get_ident()] = node, results

    def _use(self, tensor: Tensor) -> Use:
        return Use(self._values.setdefault(tensor.untyped_storage(), Value()), spec_of(tensor, tensor.requires_grad))

    def _link_to_autograd(self) -> None:
        """A result gets its `grad_fn` only after the op has returned, so this waits for the next one.

        The gradient of a view can cost a pass over all of its base, and counts for the view's first reader.
        """
        node, results = self._unlinked.pop(threading.get_ident(), (None, ()))
        # Asking a view that was just written to can deadlock.
        steps: list[Any] = [each.grad_fn for each in results if each._base is None and each.grad_fn is not None]
        for step in steps:
            if step.metadata.setdefault(self, node) is node:
                steps += [each for each, _ in step.next_functions if each and _OF_A_VIEW.match(each.name())]


def _is_called_by_transformers() -> bool:
    modules = (frame.f_globals.get("__name__") for frame, _ in traceback.walk_stack(inspect.currentframe()))
    return any(str(each).startswith(("transformers.models.", "transformers.integrations.moe")) for each in modules)


def _is_dense(x: Any) -> bool:
    return isinstance(x, Tensor) and has_storage(x) and not x.is_nested


def _tensors_in(tree: Any) -> Iterator[Tensor]:
    return filter(_is_dense, pytree.tree_leaves(tree))
