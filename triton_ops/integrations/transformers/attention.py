"""The attention layers that have an indexer. Each runs its own code, with our functions for its costly steps.

A `Choice` among the keyword arguments tells an indexer that its layer is ours. With none, it runs as it did.
"""

import functools
import types
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from triton_ops.integrations.transformers import attention_functions, indexers
from triton_ops.integrations.transformers.indexers import Choice
from triton_ops.integrations.transformers.replacing import (
    Replacement,
    Unsupported,
    argument,
    original_forward,
    position_of,
)
from triton_ops.integrations.transformers.source import Overridden, fingerprint, globals_of, with_globals
from triton_ops.integrations.transformers.versions import KINDS
from triton_ops.ops.attention.configs import MOST_WIDTH
from triton_ops.ops.common.matmul import MATMUL_DTYPES
from triton_ops.ops.indexer import configs as indexer_limits

_HELPERS = ("select_indexer_tokens", "select_compression_indices", "build_attention_mask_from_topk")
_CHILDREN = ("compressor", "indexer", "scorer")


def has_indexer(layer: Module) -> bool:
    """A layer of DeepSeek-V4 counts without one too, because all of its layers take the same mask."""
    names = vars(layer).keys() | layer._modules.keys()
    if "compressor" in names:
        return True
    shares = "indexer" in names and position_of("prev_topk_indices", original_forward(layer)) is not None
    return "scaling" in names and ("indexer" in layer._modules or shares)


def replacements_for(layer: Any, model: Any) -> dict[Module, Replacement]:
    """Covers the layer, the children that choose its keys, and for DeepSeek-V4 the `model` that makes its mask."""
    if getattr(layer, "attention_dropout", 0):
        raise Unsupported("sparse_attention has no dropout")
    if layer.config._attn_implementation not in ("eager", "sdpa"):
        raise Unsupported(f"it was given the attention implementation {layer.config._attn_implementation!r}")
    for module in (modules := [layer, *_descendants(layer)]):
        _check_sizes(module, is_indexer=module is not layer and not hasattr(module, "indexer"))
    modules += [model] * hasattr(layer, "compressor")
    return {
        module: _replacement(original_forward(module), getattr(type(module), "expand_kv", None)) for module in modules
    }


def _descendants(module: Module) -> Iterator[Module]:
    for child in filter(None, (getattr(module, name, None) for name in _CHILDREN)):
        yield from (child, *_descendants(child))


def _check_sizes(module: Module, is_indexer: bool) -> None:
    width = indexer_limits.MOST_WIDTH if is_indexer else MOST_WIDTH
    limits = dict.fromkeys(("head_dim", "index_head_dim", "qk_head_dim", "v_head_dim"), width)
    if is_indexer:
        limits |= dict.fromkeys(("n_heads", "index_n_heads", "num_heads"), indexer_limits.MOST_HEADS)
    for name, most in limits.items():
        if getattr(module, name, 0) > most:
            raise Unsupported(f"{type(module).__name__} has {name} = {getattr(module, name)}, and the limit is {most}")


def source_version(forward: Callable[..., Any], expand_kv: Any) -> str:
    """Covers the code that runs with other globals, and that of the functions which ours replace."""
    helpers = [each for name, each in globals_of(forward).items() if name in _HELPERS]
    return fingerprint([forward, *filter(None, [expand_kv]), *helpers])


@functools.cache
def _replacement(forward: Callable[..., Any], expand_kv: Any) -> Replacement:
    if (version := source_version(forward, expand_kv)) not in KINDS:
        owner = forward.__qualname__.partition(".")[0]
        raise Unsupported(f"the code of {owner} is not a version that has been tested ({version})")
    return _REPLACEMENTS[KINDS[version]](forward)


class _WithOtherGlobals:
    def __init__(self, forward: Callable[..., Any]) -> None:
        self.original, self.forward = forward, with_globals(forward, self.changes(forward))

    def changes(self, forward: Callable[..., Any]) -> dict[str, Any]:
        return {}

    def __call__(self, module: Any, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if "triton_ops" not in kwargs:
            return original(module, *args, **kwargs)
        with torch.no_grad():  # a choice has no gradient
            return self.forward(module, *args, **kwargs)

    def __deepcopy__(self, memo: Any) -> Any:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.original,)


def _runs_sparsely(module: Any, kwargs: dict[str, Any], dtype: torch.dtype) -> bool:
    config = module.config
    wants_weights = kwargs.get("output_attentions") or config.output_attentions
    drops = module.training and getattr(module, "attention_dropout", 0)
    return config._attn_implementation in ("eager", "sdpa") and dtype in MATMUL_DTYPES and not (wants_weights or drops)


def _interface(function: Callable[..., Any]) -> dict[str, Any]:
    def checked(layer: Any, *args: Any, **kwargs: Any) -> Any:
        chooser = getattr(getattr(layer, "compressor", layer), "indexer", None)
        if chooser is not None and kwargs["triton_ops"].indices is None:
            raise RuntimeError("patch: a layer's indexer was replaced after the model was patched. Patch it again")
        return function(layer, *args, **kwargs)

    return {
        "ALL_ATTENTION_FUNCTIONS": types.SimpleNamespace(get_interface=lambda name, default: checked),
        "build_attention_mask_from_topk": lambda *args, **kwargs: None,
    }


class Layer(_WithOtherGlobals):
    """That of DeepSeek-V3.2, GLM-5 and Qwen4."""

    function = staticmethod(attention_functions.by_rank)

    def changes(self, forward: Callable[..., Any]) -> dict[str, Any]:
        self.mask_position: Any = position_of("attention_mask", forward)
        return _interface(self.function)

    def __call__(self, layer: Any, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        hidden = argument("hidden_states", 0, args, kwargs)
        if not _runs_sparsely(layer, kwargs, hidden.dtype):
            return original(layer, *args, **kwargs)
        choice = Choice(argument("attention_mask", self.mask_position, args, kwargs), hidden)
        if attention_functions.can_absorb(layer):
            layer = Overridden(layer, expand_kv=attention_functions.latent_keys)
        return self.forward(layer, *args, **kwargs, triton_ops=choice)


class Indexer(_WithOtherGlobals):
    def changes(self, forward: Callable[..., Any]) -> dict[str, Any]:
        return indexers.BY_RANK


class MiniMaxLayer(Layer):
    function = staticmethod(attention_functions.by_blocks_of_each_head)


class MiniMaxIndexer(_WithOtherGlobals):
    """Its own code builds a dense mask before it scores, so this has to make the queries and keys itself."""

    def __init__(self, forward: Callable[..., Any]) -> None:
        self.original, self.rotate = forward, globals_of(forward)["apply_rotary_pos_emb"]

    def forward(self, indexer: Any, hidden: Tensor, angles: Any, counts: Tensor, cache: Any, **others: Any) -> Any:
        width, pairs = indexer.head_dim, ((indexer.q_proj, indexer.q_norm), (indexer.k_proj, indexer.k_norm))
        factors = [norm(project(hidden).unflatten(-1, (-1, width))).transpose(1, 2) for project, norm in pairs]
        query, key = self.rotate(*factors, *(each[..., :width] for each in angles))
        if cache is not None:  # it keeps a key for each position, padding included
            as_if_unpadded = counts[:, :1] + torch.arange(counts.shape[1], device=counts.device)
            key = cache.update_compressed_states(key[:, 0], indexer.layer_idx, as_if_unpadded, hidden.shape[1])[:, None]
        return indexers.blocks_of_each_head(indexer, query, key.to(query.dtype), others["triton_ops"]), None


class V4Model(_WithOtherGlobals):
    """It gives the layers of DeepSeek-V4 the indices of their sliding window, in place of its mask."""

    def changes(self, forward: Callable[..., Any]) -> dict[str, Any]:
        builders = dict.fromkeys(("eager", "sdpa"), attention_functions.window_indices)
        create = globals_of(forward)[name := "create_sliding_window_causal_mask"]
        return {name: with_globals(create, {"ALL_MASK_ATTENTION_FUNCTIONS": builders})}

    def __call__(self, model: Any, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        layers = [each.self_attn for each in model.layers]
        is_sparse = all(_runs_sparsely(layer, kwargs, layer.sinks.dtype) for layer in layers)
        return (self.forward if is_sparse else original)(model, *args, **kwargs)


class V4Layer(_WithOtherGlobals):
    def changes(self, forward: Callable[..., Any]) -> dict[str, Any]:
        return _interface(attention_functions.by_window_and_compressed)

    def __call__(self, layer: Any, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        hidden_states, masks = argument("hidden_states", 0, args, kwargs), kwargs["attention_mask"]
        if (window := masks["sliding_attention"]) is None or window.dtype != torch.int32:  # a dense mask was given
            return original(layer, *args, **kwargs)
        # The layer appends the compressed keys' mask to this one, which has no columns.
        kwargs["attention_mask"] = {
            **masks,
            "sliding_attention": hidden_states.new_empty(*window.shape[:2], 0)[:, None],
        }
        choice = Choice(masks.get("compression"), hidden_states)
        return self.forward(layer, *args, **kwargs, triton_ops=choice, triton_ops_window=window)


class V4Compressor(_WithOtherGlobals):
    def changes(self, forward: Callable[..., Any]) -> dict[str, Any]:
        return {"build_selection_mask": lambda indices, keys: indices[..., :0] >= 0}

    def __call__(self, module: Any, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        return (self.forward if "triton_ops" in kwargs else original)(module, *args, **kwargs)


class V4Indexer(_WithOtherGlobals):
    def changes(self, forward: Callable[..., Any]) -> dict[str, Any]:
        return indexers.AMONG_COMPRESSED

    def __call__(self, indexer: Any, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if "triton_ops" in kwargs:
            indexer = Overridden(indexer, scorer=functools.partial(indexer.scorer, triton_ops=True))
        return super().__call__(indexer, original, *args, **kwargs)


class V4Scorer(_WithOtherGlobals):
    def __call__(self, scorer: Any, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        return indexers.Scores(args[0], args[1], scorer.weights_proj(args[2])) if kwargs else original(scorer, *args)


_REPLACEMENTS = {
    each.__name__: each
    for each in (Layer, Indexer, MiniMaxLayer, MiniMaxIndexer, V4Model, V4Layer, V4Compressor, V4Indexer, V4Scorer)
}
