"""The unfused lines of the log-softmax ops in float64, and ways to compare with them."""

import torch
from torch.utils._pytree import tree_leaves

from tests.ops.sparse.support import integers
from tests.support import DEVICE

_MATMULS = ("reduce_scores_kernel", "softmax_tiles_kernel", "gradient_matmul_kernel", "_multiply", "multiply_into")


def factors(*leading, n=300, d=24, dtype=torch.bfloat16):
    return integers(*leading, d, dtype=dtype), integers(n, d, dtype=dtype) / 8, integers(n, dtype=dtype) / 4


def random_factors(rows, n, d, dtype=torch.bfloat16):
    """The logits have a spread of 2."""
    input, weight = (torch.randn(count, d, device=DEVICE) for count in (rows, n))
    return input.to(dtype), (weight * 2 / d**0.5).to(dtype)


def matmuls_in(plans):
    """Counts the steps that multiply by all the classes, or by a slice of them."""
    return sum(str(step).partition(":")[0] in _MATMULS for plan in plans for step in plan.steps)


def unfused(logits, indices, temperature=1.0, softcap=None, ignore_index=None, return_stats=False):
    """In the dtype of `logits`."""
    scaled = logits if softcap is None else softcap * (logits / softcap).tanh()
    scaled = scaled / (temperature.to(logits.dtype)[..., None] if torch.is_tensor(temperature) else temperature)
    all_log_probs, columns = scaled.log_softmax(-1), indices.long()
    columns = columns[..., None] if indices.ndim < logits.ndim else columns
    is_class = (columns >= 0) & (columns < logits.shape[-1])
    log_probs = all_log_probs.gather(-1, columns * is_class).masked_fill(~is_class, -torch.inf)
    log_probs = log_probs if ignore_index is None else log_probs.masked_fill(columns == ignore_index, 0)
    entropy = -(all_log_probs.exp() * all_log_probs.masked_fill(all_log_probs.isneginf(), 0)).sum(-1)
    log_probs = log_probs.reshape(indices.shape)
    return (log_probs, entropy, scaled.logsumexp(-1)) if return_stats else log_probs


def with_gradients(function, *leaves, used=slice(None)):
    """The float results, and then the leaves' gradients. Each element of the `used` results has a weight of its own."""
    leaves = [x.detach().requires_grad_() for x in leaves]
    results = [x for x in tree_leaves(function(*leaves)) if x.is_floating_point()]
    weights = [torch.arange(at, at + x.numel(), device=DEVICE).view(x.shape).cos() for at, x in enumerate(results)]
    weights = [(each / 4).to(x.dtype) for each, x in zip(weights, results, strict=True)]
    return results, list(torch.autograd.grad(results[used], leaves, weights[used]))


def labels_for(logits, *count, classes=None):
    return torch.randint(classes or logits.shape[-1], (*logits.shape[:-1], *count)).to(DEVICE)


def relative_error(actual, expected):
    return ((actual.double() - expected).norm() / expected.norm()).item()
