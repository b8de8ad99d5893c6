"""What the descriptions of attention, of its probabilities and of its backward pass share."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from triton_ops.core.gpu import Gpu
from triton_ops.core.integers import ceil_pow2
from triton_ops.core.op import Operands, Run
from triton_ops.core.tensors import VECTOR_BYTES, TensorSpec, in_vectors
from triton_ops.ops.attention.configs import AttentionProblem
from triton_ops.ops.attention.reference import Inputs
from triton_ops.ops.common.matmul import allows_tf32, following_tf32
from triton_ops.ops.common.queries import OverKeys


class OverChosenKeys(OverKeys):
    indices: TensorSpec
    scale: Any
    plain_way = "scaled_dot_product_attention under a mask"

    @property
    def own_dims(self) -> Mapping[str, int]:
        of_indices = 3 if len(self.indices.shape) == len(self.query.shape) else 2
        of_heads = {"query": 3, "key": 3, "value": 3, "logsumexp": 2, "indices": of_indices}
        return of_heads | {"starts": 1, "lengths": 1, "key_mask": 1}

    @property
    def choices(self) -> int:
        """The rows of indices that a query has."""
        return self.indices.shape[-2] if self.own_dims["indices"] == 3 else 1

    @property
    def dv(self) -> int:
        return self.query.shape[-1]

    def given(self, name: str) -> Any:
        """Is `spec` for an operand that only some of these ops have."""
        return self.spec(name) if name in self.operand_names else None

    def attending(self, gpu: Gpu, is_backward: bool = False) -> AttentionProblem:
        """A block that holds all keys shrinks, because its size is compiled in."""
        (q_len, heads, d), kv_heads, dtype = self.query.shape[-3:], self.key.shape[-2], self.query.dtype
        factors = filter(None, map(self.given, ("query", "key", "grad")))
        return AttentionProblem(
            dtype=dtype,
            batches=math.prod(self.leading),
            q_len=q_len,
            kv_heads=kv_heads,
            group=heads // kv_heads,
            d=d,
            dv=self.dv,
            n=self.n,
            k=self.indices.shape[-1],
            block=min(self.block, ceil_pow2(self.n)),
            choices=self.choices,
            has_value=bool(self.given("value")),
            is_aligned=all(in_vectors(x).align.value * dtype.itemsize == VECTOR_BYTES for x in factors),
            in_tf32=dtype == torch.float32 and allows_tf32(),
            is_backward=is_backward,
            gpu=gpu,
        )

    def inputs(self, operands: Operands) -> Inputs:
        """Sorts out the operands for the reference."""
        named: dict[str, Any] = {"value": None} | dict(zip(self.operand_names, operands, strict=True))
        names = ("query", "key", "value", "indices", "starts", "lengths", "key_mask", "scale")
        return Inputs.of(**{name: named[name] for name in names}, block=self.block, dv=self.dv)

    def is_vacuous(self) -> bool:
        return super().is_vacuous() or self.dv == 0

    def vacuous_results(self, *operands: Any) -> Sequence[Tensor | None]:
        """Even with no keys there is a sink's logsumexp, or an index past the end."""
        return (super().vacuous_results if self.device.type == "meta" else self.reference)(*operands)

    def bind(self) -> Run:
        return following_tf32(super().bind, self.query.dtype)
