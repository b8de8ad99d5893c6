"""Every private or experimental name of torch and Triton that we use. `tests/core/test_compat.py` has a test for each.

A new version of either can break this file, and should break no other.
"""

import contextlib
import functools
import hashlib
import importlib
import pathlib
import struct
import sys
import threading
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
import triton
import triton.language as tl
from torch._C import (
    _are_functorch_transforms_active,
    _get_function_stack_at,
    _is_torch_function_mode_enabled,
    _is_tracing,
    _len_torch_dispatch_stack,
    _len_torch_function_stack,
)
from torch._compile import _disable_dynamo
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling
from torch.utils import _pytree
from torch.utils._device import DeviceContext
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, make_backend

pytree = _pytree
require = torch._check  # on a symbolic condition, the compiled code asserts it
untraced = _disable_dynamo  # unlike `torch.compiler.disable`, it imports Dynamo late
ignoring_function_modes = torch._C.DisableTorchFunction
ignoring_subclasses = torch._C.DisableTorchFunctionSubclass
heeding_function_modes = torch._C._EnableTorchFunction
has_storage = torch._C._has_storage
DispatchMode = TorchDispatchMode
running_autograd_node = torch._C._current_autograd_node  # None outside a backward pass
spin_gpu = torch.cuda._sleep
OPERATOR_TYPES = (torch._ops.OperatorBase, torch._ops.OpOverloadPacket)
FUNCTION_MODULES = ("torch", "torch.functional", "torch.nn.functional", "torch._C._nn", "torch._ops.aten")
DECORATOR_MODULE = "torch.utils._contextlib"  # of `@torch.no_grad()`
MODULE_HOOKS = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
PARAMETER_FLAG = "_is_param"  # what `isinstance(x, Parameter)` asks a subclass of Tensor
kernel_builtin = tl.core.builtin

# Eager torch rounds after every op and keeps denormals. Triton's own defaults differ, and change between versions.
EXACT_ARITHMETIC = {"enable_fp_fusion": False, "enable_reflect_ftz": False, "allow_flush_denorm": False}


def _places_quantiles_in_float32() -> bool:
    steps = torch.arange(11, dtype=torch.float32, device="cpu")
    return steps.quantile(0.7, interpolation="lower").item() == 7  # as a float32, 0.7 is a little less


# Older versions of torch round the position of a float32 quantile, q * (n - 1), to float32. Newer ones do not.
ROUNDS_QUANTILE_POSITIONS = _places_quantiles_in_float32()


@functools.cache
def clamp_passes_at_limit() -> bool:
    """Whether a value that equals a limit of `clamp` has a gradient. It has in torch 2.11, and has none in 2.14."""
    with ignoring_all_modes(), torch.inference_mode(False), torch.enable_grad():
        one = torch.ones((), requires_grad=True)
        return bool(torch.autograd.grad(one.clamp(max=1), one)[0])


def is_watched() -> bool:
    """Whether something must see a call as one op: a compiler, a tracer, a mode, a transform or forward mode."""
    return (
        is_dynamo_compiling()
        or _len_torch_dispatch_stack() > 0
        or _is_torch_function_mode_enabled()
        or _are_functorch_transforms_active()
        or _is_tracing()
        or forward_ad._current_level >= 0
    )


def has_only_default_device() -> bool:
    """Whether the one function mode at work is that of `torch.set_default_device` or `with torch.device(...)`."""
    if is_dynamo_compiling() or not _is_torch_function_mode_enabled():
        return False
    return _len_torch_function_stack() == 1 and type(_get_function_stack_at(0)) is DeviceContext


@contextlib.contextmanager
def ignoring_all_modes() -> Iterator[None]:
    """Runs torch's ops plainly and on the CPU, whatever the default device, a profiler's mode or fake tensors ask."""
    with ignoring_function_modes(), _disable_current_modes():
        yield


def is_inside_custom_forward() -> bool:
    """Whether this is the `forward` of an `autograd.Function`, which unlike `no_grad` also switches tangents off."""
    return not (forward_ad._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())


def is_compiler_looking() -> bool:
    """Whether the caller is `torch.compile` itself, which examines its inputs, and not code that it traces."""
    return not is_dynamo_compiling() and torch._guards.CompileContext.try_get() is not None


def version_of(tensor: torch.Tensor) -> int | None:
    """Counts the changes in place. A compiler and an inference tensor keep no such count."""
    return None if is_dynamo_compiling() or tensor.is_inference() else tensor._version


def would_lose_a_mode() -> bool:
    """Whether a compiled function is running, on whose return torch will switch off any mode that starts now."""
    is_inside = any(frame.f_code.co_name == "compile_wrapper" for frame, _ in traceback.walk_stack(sys._getframe()))
    return is_inside and hasattr(torch._C, "_dynamo_restore_local_dispatch_key_set")


def is_profiling() -> bool:
    return torch.autograd.profiler._is_profiler_enabled


def profiling_all_threads() -> Any:
    """The profiler's `experimental_config`."""
    return torch._C._profiler._ExperimentalConfig(profile_all_threads=True)


@contextlib.contextmanager
def before_each_profiler(hook: Callable[[], None]) -> Iterator[None]:
    """Calls `hook` when any of torch's profilers is about to warm up, and again before it records."""
    profiler = torch.autograd.profiler.profile
    methods = {name: getattr(profiler, name) for name in ("_prepare_trace", "_start_trace")}

    def after_hook(session: Any, method: Callable[..., None]) -> None:
        hook()
        method(session)

    for name, method in methods.items():
        setattr(profiler, name, functools.partialmethod(after_hook, method))
    try:
        yield
    finally:
        for name, method in methods.items():
            setattr(profiler, name, method)


def is_in_forward_mode() -> bool:
    return forward_ad._current_level >= 0


def carries_tangents() -> bool:
    """Whether ops carry tangents now. They do not inside the `forward` of an `autograd.Function`."""
    return forward_ad._current_level >= 0 and forward_ad._is_fwd_grad_enabled()


def carrying_tangents() -> Any:
    """Lets torch's own ops inside a `jvp` carry tangents, or an outer `jvp` would take their results for constants."""
    return forward_ad._set_fwd_grad_enabled(True)


def is_transforming() -> bool:
    """Whether `torch.func` or forward mode is at work. Functionalization, which takes a registered op, is not meant."""
    if forward_ad._current_level >= 0:
        return True
    kinds = torch._C._functorch
    return _are_functorch_transforms_active() and all(
        each.key() != kinds.TransformType.Functionalize for each in kinds.get_interpreter_stack()
    )


def bare_apply(function: Any) -> Callable[..., Any]:
    """The `apply` of an `autograd.Function`, without the Python that torch puts around it and around its `backward`."""
    function._backward_cls.apply = function.backward
    return super(torch.autograd.Function, function).apply


def release_saved(ctx: Any) -> None:
    """Autograd would hold the saved tensors until `backward` returns. It still keeps those of a retained graph."""
    ctx.maybe_clear_saved_tensors()


def schema_of(registered_op: Any) -> Any:
    return registered_op._schema


def unregister(library: torch.library.Library) -> None:
    library._destroy()


def tensor_without_values(kind: Any, dtype: torch.dtype, requires_grad: bool) -> Any:
    """A 0-d instance of a subclass of Tensor."""
    return kind._make_wrapper_subclass(kind, (), dtype=dtype, device=torch.device("meta"), requires_grad=requires_grad)


def break_graph(reason: str) -> None:
    torch._dynamo.graph_break(reason)


def mark_cacheable(function: Callable[..., Any]) -> None:
    """Lets AOTAutograd cache a graph that calls `function`, whose arguments must determine all that it does."""
    marked = importlib.import_module("torch._inductor.config").unsafe_marked_cacheable_functions
    marked[f"{function.__module__}.{function.__name__}"] = source_digest()


@functools.cache
def source_digest(only_kernels: bool = False) -> str:
    """A hash of the package's source, or of its Triton code alone, for the keys of compilers' caches."""
    patterns = ("device/*.py", "ops/*/kernels/*.py") if only_kernels else ("**/*.py",)
    files = sorted(path for each in patterns for path in pathlib.Path(__file__).parent.parent.glob(each))
    return hashlib.sha256(b"".join(path.read_bytes() for path in files)).hexdigest()


def is_known(condition: Any) -> bool:
    """Whether a condition holds. It is False where only the data can tell."""
    return condition if isinstance(condition, bool) else _symbolic_shapes().guard_or_false(condition)


def depends_on_data(sizes: Sequence[Any]) -> bool:
    symbolic = [each for each in sizes if isinstance(each, torch.SymInt)]
    return bool(symbolic and _symbolic_shapes().free_unbacked_symbols(symbolic))


def with_every_symbol_at(value: int, sizes: Sequence[Any]) -> tuple[int, ...]:
    expressions = [each.node.expr if isinstance(each, torch.SymInt) else each for each in sizes]
    return tuple(x if isinstance(x, int) else int(x.subs(dict.fromkeys(x.free_symbols, value))) for x in expressions)


def _symbolic_shapes() -> Any:
    return importlib.import_module("torch.fx.experimental.symbolic_shapes")  # only now, because SymPy is slow to load


def all_gather(tensor: torch.Tensor, mesh: Any, mesh_dim: int) -> torch.Tensor:
    """Gathers along the first axis, in a way that a compiler can trace."""
    collectives = importlib.import_module("torch.distributed._functional_collectives")
    gather = getattr(collectives, "all_gather_single", collectives.all_gather_tensor)  # later versions warn of this
    return collectives.wait_tensor(gather(tensor, 0, (mesh, mesh_dim)))


def allocator(shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype, device: torch.device) -> Any:
    """Allocates on the current device, as the code that `torch.compile` writes does."""
    empty_strided = getattr(torch._C._dynamo.guards, f"_empty_strided_{device.type}")
    return functools.partial(empty_strided, tuple(shape), tuple(strides), dtype)


def device_and_stream_readers() -> tuple[Callable[[], int], Callable[[int], int]]:
    return torch._C._cuda_getDevice, torch._C._cuda_getCurrentRawStream


def make_context_current(index: int) -> None:
    """A TMA descriptor needs this thread to have a CUDA context, and Triton makes it before its launch sees to that."""
    torch._C._cuda_setDevice(index)


def current_target() -> Any:
    return triton.runtime.driver.active.get_current_target()


def targets_hopper_or_later(options: Any) -> bool:
    """Asks the compiler's own options, which take `TRITON_OVERRIDE_ARCH` into account as a target does not."""
    return options.backend_name == "cuda" and int(options.arch.removeprefix("sm")) >= 90


@functools.cache
def ptx_of(probe: Any, arch: str) -> str | None:
    """Compiles a kernel that takes one int32 pointer, for an NVIDIA `arch` as the compiler's options name it."""
    source = KernelSource(probe, ["*i32"], {}, {}, source_digest(only_kernels=True))
    target = GPUTarget("cuda", int(arch.removeprefix("sm")), 32)
    compiled = triton.compile(source, target, {"num_warps": 1, **EXACT_ARITHMETIC})
    return compiled.asm.get("ptx")  # under TRITON_STORE_BINARY_ONLY there is none


def options_for(target: Any) -> Any:
    return make_backend(target).parse_options(dict(EXACT_ARITHMETIC))


def options_in_builtin(semantic: Any) -> Any:
    """Finds the compiler's options in what Triton passes to a `kernel_builtin`."""
    return semantic.builder.options


@triton.constexpr_function
def in_interpreter(function: Callable[..., Any], *operands: tl.tensor) -> tl.tensor:
    """Applies a NumPy function to the interpreter's tensors. The result is like the first."""
    first, result = operands[0], function(*(each.handle.data for each in operands))
    return tl.tensor(type(first.handle)(result.astype(first.handle.data.dtype), first.dtype), first.type)


@functools.cache
def keep_interpreted_masks_boolean() -> None:
    """The interpreter broadcasts a comparison of two scalars as integers, which Triton 3.9 then refuses as a mask."""
    builder = importlib.import_module("triton.runtime.interpreter").interpreter_builder
    splat = builder.create_splat

    def keeping_bools(block_type: Any, scalar: Any) -> Any:
        block = splat(block_type, scalar)
        return type(block)(block.data.astype(bool), tl.int1) if scalar.data.dtype == bool else block

    builder.create_splat = keeping_bools


class KernelSource(ASTSource):  # type: ignore[misc]
    """A kernel with its types, its constants and its alignments, each of the last two by its path in the arguments.

    Triton 3.6's own cache key depends on which other kernels the process has used, so this one takes a `digest`.
    """

    def __init__(
        self,
        kernel: Any,
        types: Sequence[Any],
        constants: Mapping[Any, Any],
        alignments: Mapping[Any, int],
        digest: str,
    ) -> None:
        attributes = {path: [["tt.divisibility", alignment]] for path, alignment in alignments.items()}
        super().__init__(kernel, dict(zip(kernel.arg_names, types, strict=True)), dict(constants), attributes)
        self._key = repr((digest, kernel.__name__, types, constants, alignments))

    def hash(self) -> str:
        return hashlib.sha256(self._key.encode()).hexdigest()


# Gluon and the launch of clusters change between versions. On any other, such a kernel gives way to a plain one.
IS_KNOWN_TRITON = triton.__version__.startswith(("3.6.", "3.8.", "3.9."))


def source_type(kernel: Any) -> type[KernelSource]:
    is_gluon = isinstance(kernel, triton.JITFunction) and kernel.is_gluon()
    return _gluon_source_type() if is_gluon else KernelSource


@functools.cache
def _gluon_source_type() -> type[KernelSource]:
    gluon_source = importlib.import_module("triton.experimental.gluon._runtime").GluonASTSource
    return type("GluonSource", (KernelSource, gluon_source), {})


def declared_shared_memory(kernel: Any) -> int:
    """The bytes that inline PTX declares, which Triton does not count: the cubin's ELF sections that hold no data."""
    cubin, no_bits = kernel.asm["cubin"], 8
    first, count = struct.unpack_from("<40xQ12xH", cubin)
    sections = (struct.unpack_from("<4xI24xQ", cubin, first + 64 * each) for each in range(count))
    return sum(size for kind, size in sections if kind == no_bits)


def claim_shared_memory(kernel: Any, nbytes: int) -> None:
    """What Triton asks the driver to allow when it loads the kernel. A launch still takes what it was compiled for."""
    kernel.metadata = kernel.metadata._replace(shared=nbytes)


def launch_in_clusters(kernel: Any, members: int) -> None:
    """Triton's own `num_ctas` would spread each tensor over a cluster. This way every member is a whole program."""
    warps, _, shared = kernel.packed_metadata
    kernel.packed_metadata = warps, members, shared


def build_launcher(kernel: Any) -> None:
    """Builds it into Triton's cache. Triton 3.6 runs a C compiler for each signature, for a quarter of a second."""
    triton.runtime.driver.active.launcher_cls(kernel.src, kernel.metadata)


_loading = threading.Lock()


def entry_point(kernel: Any) -> tuple[Callable[..., None], tuple[Any, ...]]:
    """What starts a compiled kernel without hooks. It takes the grid, the stream, these settings and the arguments.

    Loading raises OutOfResources for a kernel that does not fit on the current GPU.
    """
    with _loading:  # Triton hands a second thread the launcher while the first is still loading the function
        kernel._init_handles()  # `run` alone raises OutOfResources only the first time
        launcher = kernel.run
    without_hooks = (kernel.packed_metadata, None, None, None)
    # The C function behind the launcher saves another µs, but its signature changes between versions.
    known = triton.__version__.startswith("3.6.") and kernel.metadata.target.backend == "cuda"
    if known and not (launcher.global_scratch_size or launcher.profile_scratch_size):
        return launcher.launch, (kernel.function, False, launcher.launch_pdl, None, None, *without_hooks)
    return launcher, (kernel.function, *without_hooks)


launch_settings = triton.knobs.runtime
HAS_LAUNCH_HOOKS = 'getattr(launch_settings.launch_enter_hook, "calls", True)'  # as while a profiler listens


def hash_triton() -> str:
    """The first compilation in a process spends most of a second on this."""
    return importlib.import_module("triton.runtime.cache").triton_key()
