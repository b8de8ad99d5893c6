"""A group of torch's ops that one of ours replaces, and what the patterns share in finding one."""

from collections.abc import Sequence
from typing import NamedTuple

from triton_ops.core.tensors import TensorSpec, contiguous, dtype_name
from triton_ops.tools.profile.dataflow import Node, Use
from triton_ops.tuning.notation import layout_of

CASTS = ("to_copy", "clone")
PRODUCTS = ("mm", "addmm")


class Finding(NamedTuple):
    line: str  # our call, in the words of `tune`
    replaces: str  # torch's, for the reader
    nodes: Sequence[Node]
    kept: Sequence[Node] = ()  # matmuls that ours must compute too, from either pass
    leaner: str = ""  # a call that also takes in the linear layer before it, and so stores no logits


def line_of(op: str, first: TensorSpec, **flags: object) -> str:
    """A flag that is True is a switch, and one that is False or None is left out."""
    given = {name.replace("_", "-"): value for name, value in flags.items() if value is not False and value is not None}
    words = "".join(f" --{name}" + f" {value}" * (value is not True) for name, value in given.items())
    return f"{op} --shape {layout_of(first)} --dtype {dtype_name(first.dtype)}{words}"


def is_along_rows(node: Node) -> bool:
    return node.arguments["dim"] in (-1, len(node.first.shape) - 1, [-1], [len(node.first.shape) - 1])


def upstream(use: Use, *names: str) -> tuple[Use, list[Node]]:
    """What `use` was before any such elementwise ops, in its own shape, and those ops.

    It stops at an op with two full-sized operands, such as the sum of two tensors.
    """
    passed, spec = [], use.spec
    while node := use.made_by(*names):
        whole = [each for each in node.inputs if each.numel == node.result.numel and each.spec.dtype.is_floating_point]
        if len(whole) != 1:
            break
        passed.append(node)
        use = whole[0]
    return Use(use.value, contiguous(spec.shape, use.spec.dtype) if passed else spec), passed


class Linear(NamedTuple):
    product: Node
    input: Use
    weight: Use  # d by n
    casts: list[Node]  # of the weight and the bias

    @classmethod
    def of(cls, product: Node) -> "Linear":
        *bias, input, weight = product.inputs
        return cls(product, input, weight, [node for each in (*bias, weight) for node in upstream(each, "to_copy")[1]])

    @classmethod
    def behind(cls, scores: Use, readers: Sequence[Node]) -> "Linear | None":
        """The layer that made `scores`, if it widens its input and nothing but these nodes reads them."""
        product = scores.made_by(*PRODUCTS)
        if not product or not set(scores.value.readers) <= set(readers):
            return None
        width, n = (linear := cls.of(product)).weight.shape
        return linear if width < n == scores.shape[-1] and scores.numel == product.result.numel else None

    @property
    def is_cast(self) -> bool:
        """Whether the weight is kept in another dtype, as under autocast."""
        return upstream(self.weight, "to_copy")[0].spec.dtype != self.weight.spec.dtype

    @property
    def products(self) -> list[Node]:
        """Those of both passes."""
        return [self.product, *(each for each in self.product.backward if each.name in PRODUCTS)]

    def line(self, op: str, k: int | None, **flags: object) -> str:
        table = {"n": self.weight.shape[1], "float32_table": self.is_cast, "bias": self.product.name == "addmm"}
        return line_of(op, self.input.spec, k=k, **table, **flags)
