"""Spares Triton's interpreter work that it repeats, which is most of its time. No result changes."""

import dataclasses
import inspect

import numpy as np
import triton.language as tl
from triton.language.semantic import TritonSemantic
from triton.runtime import interpreter


def install(patch):
    _patch_the_language_once(patch)
    _remember_the_builtins(patch)
    _remember_types(patch)
    _remember_how_operands_are_prepared(patch)
    # It works out whether each integer sum overflows, though only in debug mode does it look at the answer.
    builder = interpreter.interpreter_builder
    patch.setattr(builder, "options", dataclasses.replace(builder.options, sanitize_overflow=builder.options.debug))


def _patch_the_language_once(patch):
    """It patches all of `triton.language` again for every device function. Once for each module in a launch will do."""
    patch_language, run_grid, patched = interpreter._patch_lang, interpreter.GridExecutor.__call__, set()

    def patch_once(function):
        modules = frozenset(name for name in ("tl", "core") if name in function.__globals__)
        if modules not in patched:
            patched.add(modules)
            return patch_language(function)

    def run_afresh(*arguments, **keywords):
        patched.clear()
        return run_grid(*arguments, **keywords)

    patch.setattr(interpreter, "_patch_lang", patch_once)
    patch.setattr(interpreter.GridExecutor, "__call__", run_afresh)


def _remember_the_builtins(patch):
    """Each launch searches the language for its builtins, and each call of one then passes through two wrappers."""
    semantic, bound = TritonSemantic(interpreter.interpreter_builder), {}

    def bind(builtin):
        function = getattr(builtin, "__wrapped__", builtin)
        return lambda *arguments, _semantic=None, **keywords: function(*arguments, **keywords, _semantic=semantic)

    def patch_builtins(holder, builder, scope):
        if holder not in bound:
            bound[holder] = {name: (each, bind(each)) for name, each in inspect.getmembers(holder, tl.core.is_builtin)}
        for name, (builtin, replacement) in bound[holder].items():
            if getattr(holder, name) is builtin:
                scope.set_attr(holder, name, replacement)

    patch.setattr(interpreter, "_patch_builtin", patch_builtins)


def _remember_types(patch):
    """Every operation builds and compares several types. A type's name says all about it."""
    new_block, new_tensor = tl.block_type.__init__, tl.tensor.__init__
    numpy_dtype, broadcast = interpreter._get_np_dtype, TritonSemantic.broadcast_impl_value
    blocks, tensors, numpy_dtypes = {}, {}, {}

    def block(self, element_ty, shape):
        key = (element_ty.name, *[getattr(size, "value", size) for size in getattr(shape, "values", shape)])
        if key not in blocks:
            new_block(self, element_ty, shape)
            blocks[key] = {**vars(self), "sizes": key[1:]}
        self.__dict__ = blocks[key].copy()

    def tensor(self, handle, type):
        if type.name not in tensors:
            new_tensor(self, None, type)
            tensors[type.name] = vars(self).copy()
        self.__dict__ = {**tensors[type.name], "handle": handle}

    def remembered_dtype(type):
        if type.name not in numpy_dtypes:
            numpy_dtypes[type.name] = numpy_dtype(type)
        return numpy_dtypes[type.name]

    def broadcast_if_unlike(self, a, b):
        return (a, b) if getattr(a.type, "sizes", ()) == getattr(b.type, "sizes", ()) else broadcast(self, a, b)

    patch.setattr(tl.block_type, "__init__", block)
    patch.setattr(tl.block_type, "__eq__", lambda self, other: self.name == getattr(other, "name", None))
    patch.setattr(tl.tensor, "__init__", tensor)
    patch.setattr(interpreter, "_get_np_dtype", remembered_dtype)
    patch.setattr(TritonSemantic, "broadcast_impl_value", broadcast_if_unlike)


def _remember_how_operands_are_prepared(patch):
    """A binary operation casts and broadcasts its operands, in a way that depends only on their types or numbers."""
    prepare, known = TritonSemantic.binary_op_type_checking_impl, {}

    def like(semantic, x, first):
        if type(x) is not tl.tensor:
            return first
        if x.dtype.name != first.dtype.name:
            x = semantic.cast(x, first.dtype)
        if x.type.name == first.type.name:
            return x
        data = np.empty(first.handle.data.shape, x.handle.data.dtype)
        data[...] = x.handle.data
        return tl.tensor(interpreter.TensorHandle(data, x.handle.dtype), first.type)

    def prepare_like_the_first(self, a, b, *flags, **named):
        key = (*[x.type.name if type(x) is tl.tensor else repr(x) for x in (a, b)], *flags, *named.items())
        if (first := known.get(key)) is None:
            return known.setdefault(key, prepare(self, a, b, *flags, **named))
        return like(self, a, first[0]), like(self, b, first[1])

    patch.setattr(TritonSemantic, "binary_op_type_checking_impl", prepare_like_the_first)
