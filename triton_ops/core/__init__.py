"""What every op is built on. It knows no particular op.

    op, variadic, registration   an op's description, and its registration with torch
    entry                        the one way in, and the cache of plans
    autograd, batching           derivatives and `vmap`
    plan, compilation, execution launches as values, their binaries, and the code that starts them
    compat                       every private name of torch and Triton

The other files describe tensors, numbers and GPUs, and check arguments.
"""
