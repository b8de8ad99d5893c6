"""The undecorated function as the oracle of `fuse`, and random functions to give it."""

import operator
import random

import torch
from torch.nn.functional import silu
from torch.utils._pytree import tree_leaves

import triton_ops
from tests.ops.elementwise.support import ON_GPU, assert_like_torch, passing_over_nan
from tests.support import DEVICE


def clipped_loss(logp, old_logp, advantage, mask, eps):
    ratio = torch.exp(logp - old_logp)
    loss = -torch.minimum(ratio * advantage, ratio.clamp(1 - eps, 1 + eps) * advantage)
    return torch.where(mask, loss, 0.0)


def noise(*shape, dtype=torch.float32):
    """A float needs a gradient."""
    values = torch.randn(shape, dtype=torch.float64, device=DEVICE)
    if dtype.is_floating_point:
        return values.to(dtype).requires_grad_()
    return values > 0 if dtype == torch.bool else (values * 4).long().to(dtype)


def loss_arguments(*shape, dtype=torch.float32):
    return *(noise(*shape, dtype=dtype) for _ in range(3)), noise(*shape, dtype=torch.bool), 0.2


def gradients_of(results, arguments, **options):
    """For the same seeded gradients of the results."""
    leaves = [x for x in arguments if torch.is_tensor(x) and x.requires_grad]
    results = [y for y in tree_leaves(results) if torch.is_tensor(y) and y.requires_grad]
    generator = torch.Generator().manual_seed(1)
    grads = [torch.randn(y.shape, generator=generator).to(y) for y in results]
    return torch.autograd.grad(results, leaves, grads, allow_unused=True, **options) if results else ()


def check_fused(function, *arguments, oracle=None, tolerance=0):
    """The same results bit for bit, and equal gradients wherever eager torch's are not NaN."""
    ours, theirs = triton_ops.fuse(function)(*arguments), (oracle or function)(*arguments)
    for actual, expected in zip(tree_leaves(ours), tree_leaves(theirs), strict=True):
        assert (actual.shape, actual.requires_grad) == (expected.shape, expected.requires_grad)
        assert_like_torch(actual.squeeze(), expected.squeeze())  # the stride of an axis of size 1 means nothing
    for actual, expected in zip(gradients_of(ours, arguments), gradients_of(theirs, arguments), strict=True):
        assert (actual is None) == (expected is None)
        if expected is not None:
            known = ~expected.isnan()
            torch.testing.assert_close(actual[known], expected[known], rtol=tolerance, atol=tolerance)


def _settled(function):
    """The CPU leaves the sign of a zero open here, and a later division would show it."""
    return function if ON_GPU else lambda *operands: function(*operands) + 0


# By the kinds of their operands: t is a tensor, n a tensor or a number, and m a mask.
_EXACT = [
    *(
        (kinds, op)
        for op in (operator.add, operator.sub, operator.mul, operator.truediv)
        for kinds in ("tt", "tn", "nt")
    ),
    *(("tt", _settled(op)) for op in (torch.minimum, torch.maximum, *map(passing_over_nan, (torch.fmin, torch.fmax)))),
    *(("tn", op) for op in (operator.gt, operator.le, operator.eq, operator.ne)),
    *(("mm", op) for op in (operator.and_, operator.xor, torch.logical_or)),
    *(("t", op) for op in (operator.neg, abs, _settled(torch.relu), torch.square)),
    *[("mtn", torch.where), ("mnt", torch.where), ("mtt", torch.where)] * 2,
    ("m", operator.invert),
    ("t", lambda x: x.detach()),
    ("tm", lambda x, mask: x.masked_fill(mask, 2)),
    ("t", _settled(lambda x: x.clamp(-0.7, 1))),
    ("tn", _settled(lambda x, low: x.clamp(min=low))),
]
# Not where gradients are summed: a cast shows the order of the sum, and the backward of torch 2.11's clamp fails.
_UNSUMMED = [("ttt", _settled(torch.clamp))]
_UNSUMMED += [("t", getattr(torch.Tensor, name)) for name in ("float", "bfloat16", "half", "double")]
if ON_GPU:  # the CPU's vector loops for these are inexact, as is the interpreter's float64 fma
    _EXACT += [("tt", lambda a, b: a.add(b, alpha=3))]
    _EXACT += [("t", torch.sqrt), ("tn", lambda a, b: (a + 0.5) % b), ("tn", lambda a, b: (a + 0.5).fmod(b))]
# Within 2 ulp of torch's, which later steps can magnify. So the oracle takes these steps as `fuse` does, one by one.
_INEXACT = [("t", op) for op in (torch.exp, torch.log, torch.sqrt, torch.rsqrt, torch.sigmoid, torch.tanh, silu)]
_INEXACT += [("tn", torch.pow), ("tt", torch.atan2)]
_ALONE = {op: triton_ops.fuse(op) for _, op in _INEXACT}


def random_function(seed, arguments, length, summed=False):
    """A function of `arguments` with one to three results, and its oracle."""
    choose, steps = random.Random(seed), []
    values = [*arguments, 2, -0.3]

    def pick(kind):
        def suits(x):
            return x.dtype == torch.bool if kind == "m" else x.dtype != torch.bool

        positions = [at for at, x in enumerate(values) if (suits(x) if torch.is_tensor(x) else kind == "n")]
        return choose.choice(positions[-3:] if choose.random() < 0.5 else positions)

    while len(steps) < length:
        kinds, op = choose.choice(_EXACT + _INEXACT + ([] if summed else _UNSUMMED))
        positions = [pick(kind) for kind in kinds]
        try:
            values.append(op(*(values[at] for at in positions)))
        except RuntimeError:  # such as silu of an integer
            continue
        steps.append((op, positions))
    outputs = [len(values) - 1, *choose.sample(range(len(values) - length, len(values) - 1), choose.randrange(3))]

    def run(arguments, replaced):
        values = [*arguments, 2, -0.3]
        for op, positions in steps:
            values.append(replaced.get(op, op)(*(values[at] for at in positions)))
        return [values[at] for at in outputs]

    # Written out, its trace is reused. As a loop over these steps it may be traced on every call.
    names = [f"v{at}" for at in range(len(values))]
    lines = [
        f"def written({', '.join(names[: len(arguments)])}):",
        f"{names[len(arguments)]}, {names[len(arguments) + 1]} = 2, -0.3",
    ]
    for number, (_, positions) in enumerate(steps):
        lines.append(f"{names[number - length]} = op{number}({', '.join(names[at] for at in positions)})")
    namespace = {f"op{number}": op for number, (op, _) in enumerate(steps)}
    exec("\n    ".join([*lines, f"return [{', '.join(names[at] for at in outputs)}]"]), namespace)
    return namespace["written"] if seed % 4 else lambda *arguments: run(arguments, {}), lambda *arguments: run(
        arguments, _ALONE
    )
