"""What takes the place of a layer's attention function. In transformers the heads come before the tokens."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import Dropout, Identity, Linear
from torch.nn.functional import pad

from triton_ops.core.memory import PLAIN_TYPES
from triton_ops.integrations.transformers.indexers import Choice
from triton_ops.integrations.transformers.replacing import has_hooks
from triton_ops.ops.attention.configs import MOST_WIDTH
from triton_ops.ops.attention.sparse_attention import sparse_attention


def by_rank(layer: Any, query: Tensor, key: Tensor, value: Any, mask: None, **given: Any) -> tuple[Tensor, None]:
    """Attends to chosen ranks, or blocks of ranks. With no `value`, `key` has the latents of MLA."""
    choice: Choice = given["triton_ops"]
    block, keys = layer.config.index_group_size, key.shape[2]
    # A packed document leaves a gap of up to a block, so there may be more ranks than keys.
    positions = choice.positions(max(choice.counts.shape[1] - 1, keys), keys)  # type: ignore[union-attr]
    sequences = torch.arange(key.shape[0], device=key.device)[:, None]
    key = key.transpose(1, 2)[sequences, positions]
    options = {"lengths": choice.ends(), "block": block, "scale": given["scaling"], "sinks": given.get("s_aux")}
    if value is not None:
        value = value.transpose(1, 2)[sequences, positions]
        return sparse_attention(query.transpose(1, 2), key, value, given["indices"], **options), None
    to_latents, from_latents = _absorbed_projections(layer, key)
    query = torch.einsum("bhqd,hdr->bqhr", query, to_latents)
    latents = sparse_attention(query, key, None, given["indices"], value_dim=layer.kv_lora_rank, **options)
    return torch.einsum("bqhr,hvr->bqhv", latents, from_latents), None


def latent_keys(latents: Tensor, rotary: Tensor) -> tuple[Tensor, None]:
    """Takes the place of the method that would expand MLA's keys and values for each head."""
    return torch.cat([latents, rotary], -1), None


def can_absorb(layer: Any) -> bool:
    """Whether it is MLA, and `kv_b_proj` applies one matrix to every token."""
    if not hasattr(layer, "expand_kv") or layer.kv_lora_rank + layer.qk_rope_head_dim > MOST_WIDTH:
        return False
    projection = layer.kv_b_proj
    if (type(projection).__module__, type(projection).__name__) != ("peft.tuners.lora.layer", "Linear"):
        return _is_plain_linear(projection)
    drops = any(
        type(x) is not Identity and (type(x) is not Dropout or x.training) for x in projection.lora_dropout.values()
    )
    layers = (projection.base_layer, *projection.lora_A.values(), *projection.lora_B.values())
    return not (drops or projection.lora_variant or has_hooks(projection)) and all(map(_is_plain_linear, layers))


def _is_plain_linear(module: Any) -> bool:
    is_linear = type(module) is Linear and "forward" not in vars(module) and type(module.weight) in PLAIN_TYPES
    return is_linear and module.bias is None and not has_hooks(module)


def _absorbed_projections(layer: Any, like: Tensor) -> tuple[Tensor, Tensor]:
    """Returns each head's matrices for its query and for its output. The first passes the rotary part through."""
    rank, rotary, projection = layer.kv_lora_rank, layer.qk_rope_head_dim, layer.kv_b_proj
    eye = torch.eye(rank + rotary, dtype=like.dtype, device=like.device)
    weight = projection.weight if type(projection) is Linear else projection(eye[:rank, :rank]).T
    of_keys, of_values = weight.unflatten(0, (-1, layer.qk_nope_head_dim + layer.v_head_dim)).split(
        [layer.qk_nope_head_dim, layer.v_head_dim], 1
    )
    return torch.cat([pad(of_keys, (0, rotary)), eye[rank:].expand(len(of_keys), -1, -1)], 1), of_values


def by_blocks_of_each_head(layer: Any, query: Tensor, key: Tensor, value: Tensor, mask: None, **given: Any) -> Any:
    positions, is_token = given["triton_ops"].among_positions(key.shape[2])
    factors = (x.transpose(1, 2) for x in (query, key, value, given["block_indices"]))
    options = {"lengths": positions + 1, "key_mask": is_token, "block": layer.indexer.block_size}
    return sparse_attention(*factors, **options, scale=given["scaling"]), None


def by_window_and_compressed(layer: Any, query: Tensor, key: Tensor, value: Tensor, mask: Tensor, **given: Any) -> Any:
    """The compressed keys follow the tokens. A layer with no indexer sees all earlier ones, as its `mask` says."""
    choice, indices = given["triton_ops"], given["triton_ops_window"]
    chosen, compressed = choice.indices, choice.keys
    if chosen is None:
        compressed = mask.shape[-1]
        chosen = torch.arange(compressed, dtype=indices.dtype, device=key.device).where(mask[:, 0] == 0, -1)
    indices = torch.cat([indices, (chosen + key.shape[2] - compressed).where(chosen >= 0, -1)], -1)
    options = {"scale": given["scaling"], "sinks": given["s_aux"]}
    return sparse_attention(query.transpose(1, 2), key.transpose(1, 2), None, indices, **options), None


def window_indices(batch_size: int, q_length: int, kv_length: int, local_size: int, **given: Any) -> Tensor:
    """Takes the place of a sliding window's mask. It asks the library's own rule about each key within reach."""
    arange = [torch.arange(size, device=given["device"]) for size in (batch_size, q_length, local_size)]
    sequence, query, first = arange[0][:, None, None], arange[1][:, None] + given["q_offset"], given["kv_offset"]
    key = query - arange[2]
    inside = key.clamp(first, first + kv_length - 1)
    is_seen = (key == inside) & given["mask_function"](sequence, 0, query, inside)
    if (is_token := given["attention_mask"]) is not None:
        is_seen = is_seen & pad(is_token, (0, max(first + kv_length - is_token.shape[-1], 0)))[sequence, inside]
    return (key - first).where(is_seen, -1).int().expand(batch_size, -1, -1)
