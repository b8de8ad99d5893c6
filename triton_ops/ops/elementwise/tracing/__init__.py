"""From a Python function to a `Program`.

Survey         bytecode, survey: what it reads from outside, and so when a trace may be reused
Trace          symbols, spellings, symbolic_math, tracer: a list of primitives, and of Python's work on numbers
Split          traced: the host's steps, and a program whose JSON text is the op's first argument
Differentiate  gradients: applies the formulas of `ir/derivatives.py`, and is traced in turn
"""
