"""Spares Triton's interpreter work that it repeats, which is most of its time. No result changes."""

import dataclasses

import triton.language as tl
from triton.language.semantic import TritonSemantic
from triton.runtime import interpreter


def install(patch):
    _patch_the_language_once(patch)
    _remember_types(patch)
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
