"""Real architectures from transformers, with random bfloat16 weights, on Zipfian tokens. `patch` is the one change."""

import contextlib
import importlib
import importlib.util
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from language import QWEN_VOCABULARY, zipfian_tokens
from loop import Task
from torch import Tensor
from transformers import CONFIG_MAPPING, MODEL_FOR_CAUSAL_LM_MAPPING, AutoConfig, AutoModelForCausalLM

import triton_ops
from triton_ops.tuning.data import with_ignored_labels

_TINY = {"vocab_size": 200, "hidden_size": 16, "intermediate_size": 16, "head_dim": 8, "pad_token_id": None}
_TINY |= {"num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 2}


@dataclass(frozen=True)
class Architecture:
    kind: str
    sizes: dict[str, Any]
    batch: tuple[int, int]
    tiny: dict[str, Any] = field(default_factory=dict)
    has_indexers: bool = False  # such a model has checkpointed layers, and its small head is not compiled
    ignores_labels: bool = False

    TAKES_TURNS = False

    @property
    def STEPS(self) -> int:
        """A long sequence takes seconds a step, and its times hardly vary."""
        return max(12 * 8192 // self.batch[1], 6) if self.has_indexers else 40

    @property
    def MORE_VERSIONS(self) -> dict[str, Any]:
        has_liger = not self.has_indexers and importlib.util.find_spec("liger_kernel") and torch.cuda.is_available()
        return {"liger": {"uses_ops": False, "uses_liger": True}} if has_liger else {}

    @contextlib.contextmanager
    def restoring(self) -> Iterator[None]:
        """Liger replaces classes and functions of the model's module, which every later model would get too."""
        model_class = MODEL_FOR_CAUSAL_LM_MAPPING[CONFIG_MAPPING[self.kind]]
        names = vars(sys.modules[model_class.__module__])
        before = dict(names)
        try:
            yield
        finally:
            names.update(before)

    def build(self, uses_ops: bool, tiny: bool, uses_liger: bool = False) -> Task:
        config = AutoConfig.for_model(self.kind, use_cache=False, **self.sizes | (_TINY | self.tiny if tiny else {}))
        model = AutoModelForCausalLM.from_config(config, dtype=torch.float32 if tiny else torch.bfloat16).train()
        if self.has_indexers:
            model.activation_checkpointing_enable()
        if uses_ops and any((patched := triton_ops.patch(model)).left.values()):
            raise RuntimeError(f"patch has left a part of the model:\n{patched}")
        if uses_liger:
            library = importlib.import_module("liger_kernel.transformers")
            getattr(library, f"apply_liger_kernel_to_{self.kind}")(model=model)

        def labels_of(tokens: Tensor) -> Tensor:
            return with_ignored_labels(tokens, -100) if self.ignores_labels else tokens

        def loss_of(tokens: Tensor) -> Tensor:
            return model(tokens, labels=labels_of(tokens)).loss

        def head_loss(hidden: Tensor, labels: Tensor) -> Tensor:
            return model.loss_function(model.lm_head(hidden), labels, config.vocab_size)

        def compiled(backend: str) -> Callable[[Tensor], Tensor]:
            """Each layer on its own, as is usual for a deep model, and torch's head with its loss."""
            for layer in model.model.layers:
                layer.compile(backend=backend)
            if uses_ops or self.has_indexers:
                return loss_of
            head = torch.compile(head_loss, backend=backend)
            return lambda tokens: head(model.model(tokens).last_hidden_state, labels_of(tokens))

        next_batch = zipfian_tokens(config.vocab_size, *((2, 5) if tiny else self.batch))
        return Task(model, next_batch, loss_of, learning_rate=1e-4, compiled=compiled, uses_autocast=False)


_QWEN3 = Architecture(
    "qwen3",
    {"vocab_size": QWEN_VOCABULARY, "hidden_size": 1024, "intermediate_size": 3072, "num_hidden_layers": 28}
    | {"num_attention_heads": 16, "num_key_value_heads": 8, "head_dim": 128, "tie_word_embeddings": True},
    (4, 2048),
)
_QWEN3_MOE = Architecture(
    "qwen3_moe",
    {"vocab_size": QWEN_VOCABULARY, "hidden_size": 2048, "num_hidden_layers": 6, "norm_topk_prob": True}
    | {"num_attention_heads": 32, "num_key_value_heads": 4, "head_dim": 128, "experts_implementation": "grouped_mm"},
    (2, 4096),
    tiny={"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 8},
)
_GLM5 = Architecture(
    "glm_moe_dsa",
    {"vocab_size": 32000, "num_hidden_layers": 3},
    (1, 8192),
    tiny=dict.fromkeys(("q_lora_rank", "kv_lora_rank", "qk_rope_head_dim", "qk_nope_head_dim", "v_head_dim"), 8)
    | {"index_head_dim": 16, "index_topk": 3},
    has_indexers=True,
)
_QWEN4 = Architecture(
    "qwen4_text",
    {"vocab_size": 32000, "num_hidden_layers": 3, "layer_types": ["indexed_attention"] * 3, "pad_token_id": None},
    (1, 8192),
    tiny={"layer_types": ["indexed_attention"], "indexer_head_dim": 8, "indexer_budget": 4},
    has_indexers=True,
)
ARCHITECTURES = {
    **{f"glm5_{tokens}k": replace(_GLM5, batch=(1, 1024 * tokens)) for tokens in (8, 16, 32)},
    **{f"qwen4_{tokens}k": replace(_QWEN4, batch=(1, 1024 * tokens)) for tokens in (8, 16, 32)},
    "qwen3": _QWEN3,
    "qwen3_prompts": replace(_QWEN3, ignores_labels=True),
    "qwen3_moe": _QWEN3_MOE,
}
