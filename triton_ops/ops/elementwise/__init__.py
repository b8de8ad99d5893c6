"""`where`, `select`, the binary ops and `fuse`. Each is a chain of elementwise steps that runs as one launch.

binary, fuse   the public functions
chain          the two registered ops: `pointwise` has one step, and `fuse` a whole program
calls          calls those ops by name
ir/            primitives, their derivatives and their lowering to an expression
tracing/       turns a Python function, or a program's derivatives, into a program
"""
