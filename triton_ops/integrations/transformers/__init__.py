"""Ways into the models of the transformers library, which is imported only when one of them is used.

`patch.py` has the public function. `parts.py` walks a model, and asks `attention.py`, `router.py`, `experts.py` and
`head.py` for a replacement of each module's `forward`. `replacing.py` puts one in place.
A module is recognised in one of two ways:

    routers and gates   by what they compute     `probing.py` runs them on random tensors
    attention           by its source code       `source.py`, which also runs that code with our functions in it
"""


def register_with_transformers() -> None:
    """Makes `experts_implementation="triton_ops"` work in the transformers library, from version 5.7.

    Call it before a model is built or loaded, or before `model.set_experts_implementation("triton_ops")`.
    """
    try:
        from transformers.utils.versions import require_version

        require_version("transformers>=5.7")  # earlier versions refuse any name but their own
        from transformers.integrations import moe
    except ImportError as error:
        raise ImportError(f"register_with_transformers needs transformers 5.7 or later: {error}") from error
    from triton_ops.integrations.transformers.experts import forward

    moe.ExpertsInterface.register("triton_ops", forward)
