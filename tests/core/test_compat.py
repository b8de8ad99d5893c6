"""Each private name of torch and Triton that we use, so that a new version shows which one it broke."""

import re
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import triton
import triton.language as tl
from torch.autograd import forward_ad
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.overrides import BaseTorchFunctionMode
from torch.utils.flop_counter import FlopCounterMode
from triton.backends.compiler import GPUTarget

from tests.ops.topk.support import plan_for
from tests.support import DEVICE, ROOT
from triton_ops.core import compat
from triton_ops.core.compilation import variant_of
from triton_ops.core.gpu import INTERPRETED

# These need a compiler, a GPU or several ranks, and have their tests there.
ELSEWHERE = {
    "all_gather": "integrations/on_ranks.py",
    "before_each_profiler": "tools/profile/test_unruly_scripts.py",
    "is_compiler_looking": "integrations/patch/test_head.py",
    "is_profiling": "tools/profile/test_unruly_scripts.py",
    "profiling_all_threads": "tools/profile/test_unruly_scripts.py",
    "EXACT_ARITHMETIC": "device/test_compile_ahead.py",
    "keep_interpreted_masks_boolean": "ops/sparse/test_sparse_products.py",
    "make_context_current": "ops/head/test_head_full_size.py",
    "break_graph": "ops/elementwise/fuse/test_outside_values.py",
    "launch_in_clusters": "ops/thresholds/test_clusters.py",
    "claim_shared_memory": "device/test_compile_ahead.py",
    "declared_shared_memory": "device/test_compile_ahead.py",
    "kernel_builtin": "device/test_compile_ahead.py",
    "options_in_builtin": "device/test_compile_ahead.py",
    "IS_KNOWN_TRITON": "ops/attention/test_attention_tuning.py",
    "source_type": "device/test_compile_ahead.py",
    "KernelSource": "device/test_compile_ahead.py",
    "would_lose_a_mode": "tools/profile/test_profile.py",
}


def test_no_other_file_uses_a_private_name():
    private = re.compile(
        r"\b(torch|triton|tl|forward_ad)(\.\w+)*\._[A-Za-z]|from (torch|triton)\b\S* import .*\b_[A-Za-z]"
        r"|triton\.(runtime|compiler|backends)|tl\.core|fx\.experimental|\._(schema|opname|destroy|backward_cls)\b"
    )
    files = [path for path in (ROOT / "triton_ops").rglob("*.py") if private.search(path.read_text())]
    assert files == [Path(compat.__file__)]


def test_every_name_has_a_test():
    source = Path(compat.__file__).read_text()
    names = set(re.findall(r"^(?:def |class )?([A-Za-z]\w+)(?:\(| = )", source, re.MULTILINE))
    assert names - set(re.findall(r"compat\.(\w+)", Path(__file__).read_text())) == set(ELSEWHERE)


def test_how_torch_places_a_quantile():
    steps = torch.arange(21.0, device=DEVICE)
    assert (steps.quantile(0.35, interpolation="lower").item() == 7) == compat.ROUNDS_QUANTILE_POSITIONS


def test_what_clamp_does_at_its_limit():
    x = torch.tensor([-2.0, 2.0], device=DEVICE, requires_grad=True)
    assert torch.autograd.grad(x.clamp(-2, 2).sum(), x)[0].tolist() == [compat.clamp_passes_at_limit()] * 2


def test_what_the_patched_models_use():
    class Inside(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x + compat.is_inside_custom_forward()

    class Kind(torch.Tensor):
        pass

    with torch.no_grad():
        assert (Inside.apply(x := torch.zeros(())), compat.is_inside_custom_forward()) == (1, False)
    assert compat.version_of(x) + 1 == compat.version_of(x.add_(1))
    with compat.ignoring_subclasses():
        assert type(x.as_subclass(Kind) + 1) is torch.Tensor
    with torch.device("meta"), FlopCounterMode(display=False) as counter, compat.ignoring_all_modes():
        assert (torch.ones(2, 2) @ torch.ones(2, 2)).is_cpu
    assert counter.get_total_flops() == 0


def states():
    return compat.is_watched(), compat.has_only_default_device(), compat.is_transforming(), compat.is_in_forward_mode()


def test_what_is_watching():
    def within(transform):
        seen = []
        transform(lambda x: (seen.append(states()), x.sum())[1])(torch.ones(2))
        return seen[0]

    assert states() == (False, False, False, False)
    assert within(torch.vmap) == within(torch.func.grad) == (True, False, True, False)
    assert within(torch.func.functionalize) == (True, False, False, False)
    for context in (BaseTorchFunctionMode(), FlopCounterMode(display=False)):
        with context:
            assert states() == (True, False, False, False)
    with forward_ad.dual_level():
        assert (*states(), compat.carries_tangents()) == (True, False, True, True, True)
        with forward_ad._set_fwd_grad_enabled(False), compat.carrying_tangents():
            assert compat.carries_tangents()
    with torch.device("meta"):
        assert states()[:2] == (True, True)
        with compat.ignoring_function_modes():
            assert (states()[:2], torch.ones(1).is_meta) == ((False, False), False)
            with compat.heeding_function_modes():
                assert torch.ones(1).is_meta
        with BaseTorchFunctionMode():
            assert states()[:2] == (True, False)


def test_dynamo_leaves_an_untraced_function_alone_and_caches_a_marked_one():
    ask = compat.untraced(lambda x: x + torch.compiler.is_dynamo_compiling())
    assert torch.compile(lambda x: ask(x * 2), backend="eager")(torch.zeros(())) == 0
    compat.mark_cacheable(states)
    assert torch._inductor.config.unsafe_marked_cacheable_functions[f"{__name__}.states"] == compat.source_digest()


def test_sizes_that_depend_on_the_data():
    rows = ShapeEnv().create_unbacked_symint()
    assert (compat.depends_on_data([3, rows]), compat.depends_on_data([3])) == (True, False)
    assert compat.with_every_symbol_at(5, [3, 2 * rows]) == (3, 10)
    assert not compat.is_known(rows >= 4)
    compat.require(rows >= 5)
    assert compat.is_known(rows >= 2)


def test_a_bare_function_has_its_own_backward():
    class Doubling(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: 2 * x)
        backward = staticmethod(lambda ctx, grad: 3 * grad)

    x = torch.ones((), requires_grad=True)
    assert torch.autograd.grad(compat.bare_apply(Doubling)(x), x) == (3,)


def test_a_backward_pass_can_release_what_was_saved():
    class Saving(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(copy := x.clone())
            copies.append(weakref.ref(copy))
            return x.clone()

        @staticmethod
        def backward(ctx, grad):
            compat.release_saved(ctx)
            return grad * (copies[0]() is not None)

    x, copies = torch.ones((), requires_grad=True), []
    y = Saving.apply(x)
    assert [torch.autograd.grad(y, x, retain_graph=each)[0] for each in (True, False)] == [1, 0]


def test_a_mode_can_tell_which_node_of_autograd_runs_an_op():
    class Noting(compat.DispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            nodes.append(compat.running_autograd_node())
            return op(*args, **kwargs or {})

    x, nodes = torch.ones((), requires_grad=True), []
    with Noting():
        torch.autograd.grad(y := x.sin(), x)
    assert (nodes[0], nodes[-1].name()) == (None, y.grad_fn.name())


def test_registered_ops():
    library = torch.library.Library("compat_test", "DEF")
    library.define("one(int first=4) -> int")
    assert compat.schema_of(op := torch.ops.compat_test.one.default).arguments[0].default_value == 4
    assert isinstance(op, compat.OPERATOR_TYPES)
    compat.unregister(library)
    assert not hasattr(torch.ops.compat_test, "one")


def test_tensors_and_their_containers():
    class Hollow(torch.Tensor):
        __torch_dispatch__ = classmethod(lambda *_: NotImplemented)

    hollow = compat.tensor_without_values(Hollow, torch.float16, requires_grad=True)
    assert (type(hollow), hollow.dtype, hollow.requires_grad) == (Hollow, torch.float16, True)
    setattr(hollow, compat.PARAMETER_FLAG, True)
    assert isinstance(hollow, torch.nn.Parameter)
    assert (compat.has_storage(torch.ones(1)), compat.has_storage(torch.ones(1).to_sparse())) == (True, False)
    assert compat.pytree.tree_leaves({"a": (1, [2])}) == [1, 2]
    fresh = compat.allocator([2, 3], [1, 2], torch.int8, DEVICE)()
    assert (fresh.shape, fresh.stride(), fresh.dtype, fresh.device) == ((2, 3), (1, 2), torch.int8, DEVICE)


def test_where_torch_keeps_its_functions_and_hooks():
    functions = (torch.add, torch.einsum, torch.nn.functional.silu, torch.nn.functional.gelu, torch.ops.aten.add)
    assert {each.__module__ for each in functions} == set(compat.FUNCTION_MODULES)
    assert torch.no_grad()(states).__globals__["__name__"] == compat.DECORATOR_MODULE
    module = torch.nn.Identity()
    for kind in ("forward_pre", "forward", "full_backward_pre", "full_backward"):
        getattr(module, f"register_{kind}_hook")(print)
    assert [len(getattr(module, name)) for name in compat.MODULE_HOOKS] == [1] * 4


def test_tritons_targets_hooks_and_hash():
    targets = GPUTarget("cuda", 80, 32), GPUTarget("cuda", 90, 32), GPUTarget("hip", "gfx942", 64)
    assert [compat.targets_hopper_or_later(compat.options_for(each)) for each in targets] == [False, True, False]
    assert triton.__version__ in compat.hash_triton()
    names = {"launch_settings": compat.launch_settings}
    assert not eval(compat.HAS_LAUNCH_HOOKS, names)
    compat.launch_settings.launch_enter_hook.add(print)
    try:
        assert eval(compat.HAS_LAUNCH_HOOKS, names)
    finally:
        compat.launch_settings.launch_enter_hook.remove(print)


@pytest.mark.gpu
def test_the_ptx_of_a_probe():
    """With no GPU, `compile_ahead.py` relies on it."""

    @triton.jit
    def probe(x_ptr):
        tl.atomic_add(x_ptr, 1)

    assert all(text in compat.ptx_of(probe, "sm80") for text in (".target sm_80", "atom."))


@pytest.mark.skipif(not INTERPRETED, reason="needs the interpreter")
def test_numpy_in_the_interpreter():
    @triton.jit
    def root_kernel(x_ptr):
        tl.store(x_ptr, compat.in_interpreter(np.sqrt, tl.load(x_ptr)))

    root_kernel[(1,)](x := torch.tensor(9.0))
    assert x == 3


@pytest.mark.gpu
def test_the_current_device_stream_and_target():
    device, stream = compat.device_and_stream_readers()
    with torch.cuda.stream(other := torch.cuda.Stream()):
        assert stream(device()) == other.cuda_stream
        compat.spin_gpu(10**8)
        assert not other.query()
    assert compat.current_target().backend == ("hip" if torch.version.hip else "cuda")


def test_an_entry_point_waits_for_a_kernel_that_another_thread_is_loading():
    class Kernel:
        """Like Triton's, it has its launcher before its function."""

        metadata, packed_metadata, function = SimpleNamespace(target=GPUTarget("hip", "gfx942", 64)), (), None

        run = print

        def _init_handles(self):
            if not is_loading.is_set():
                is_loading.set()
                time.sleep(0.2)
                self.function = 7

    kernel, is_loading = Kernel(), threading.Event()
    with ThreadPoolExecutor(2) as pool:
        assert [settings[0] for _, settings in pool.map(compat.entry_point, [kernel] * 2)] == [7, 7]


@pytest.mark.gpu
def test_build_launcher():
    """A failure in a thread would only make the first call slower."""
    binary = variant_of(plan_for((4, 64), 2).launches[0]).compile(compat.current_target())
    compat.build_launcher(binary)
    assert callable(compat.entry_point(binary)[0])
