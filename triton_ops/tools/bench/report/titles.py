"""What the report calls the tasks of `bench/training`, and their versions."""

from triton_ops.tools.bench.results import COMPILED_LOOP, OURS, OURS_COMPILED_LOOP, TORCH, label_of

REPEATED = "torch again"
TOPK_ATTENTION_TASKS = {  # by model and sequence length
    model: {1024 * tokens: f"{prefix}_{tokens}k" for tokens in (8, 16, 32)}
    for prefix, model in (("glm5", "3 layers of GLM-5"), ("qwen4", "3 attention layers of Qwen4"))
}
REAL_ARCHITECTURES = {
    **{
        task: f"{model}, {tokens} tokens"
        for model, tasks in TOPK_ATTENTION_TASKS.items()
        for tokens, task in tasks.items()
    },
    "qwen3": "Qwen3-0.6B",
    "qwen3_prompts": "Qwen3-0.6B, with 60% of the labels ignored",
    "qwen3_moe": "6 layers of Qwen3-30B-A3B",
}
_MADE_UP_MODELS = {
    "moe": "A small mixture of experts",
    **{
        task + suffix: f"A {size} sparse autoencoder{variant}"
        for task, size in (("sae", "small"), ("sae_large", "large"))
        for suffix, variant in (("", ""), ("_batch", ", batch top-k"), ("_skewed", ", batch top-k on skewed rows"))
    },
    "distill": "Top-k distillation, with no attention",
    "policy": "A GRPO update, with no attention",
}
_VERSIONS = {
    TORCH: "Eager torch",
    REPEATED: "Eager torch again",
    COMPILED_LOOP: "torch.compile",
    "liger": "Liger",
    "enabled": "No code change",
    "torch with our experts": "Our experts alone",
    OURS: "Our ops",
    "no logits": "Our ops, with no logits",
    OURS_COMPILED_LOOP: "Our ops under torch.compile",
}


def title_of(name: str) -> str:
    return label_of((REAL_ARCHITECTURES | _MADE_UP_MODELS | _VERSIONS).get(name, name))
