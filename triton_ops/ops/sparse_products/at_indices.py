"""What the products that are given their indices share."""

import math
from typing import Any

import torch

from triton_ops.core.device import Gpu
from triton_ops.core.tensors import TensorSpec
from triton_ops.ops.products import Product
from triton_ops.ops.sparse_products.planning import gathering
from triton_ops.ops.sparse_products.space import GATHERS, Gathering
from triton_ops.tuning import data


class AtIndices(Product):
    indices: TensorSpec
    space = GATHERS

    @property
    def k(self) -> int:
        return self.indices.shape[-1]

    def takes_config(self) -> bool:
        return self.table_spec.shape[1] > 0

    def problem(self, gpu: Gpu) -> Gathering:
        return gathering(self.name, self.table_spec, self.dtype, math.prod(self.leading), self.k, gpu)

    def make_inputs(self, kind: str, device: torch.device) -> list[Any]:
        """The kind of data is that of the indices."""
        specs = [getattr(self, name) for name in self.operand_names]
        indices = data.table_indices(kind, self.indices.shape, self.table_spec.shape[0], device)
        floats = (x and data.filled(x, data.USUAL_DATA, -1, device, seed) for seed, x in enumerate(specs))
        return [indices if name == "indices" else x for name, x in zip(self.operand_names, floats, strict=True)]
