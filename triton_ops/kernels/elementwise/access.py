"""How a kernel reaches each of its arguments. These are compile-time constants, so that loads can be wide."""

import triton.language as tl

NUMBER = tl.constexpr(0)  # passed by value
SINGLE = tl.constexpr(1)  # one element in memory
DENSE = tl.constexpr(2)  # at the flat index itself

# Along one axis of a strided tensor:
REPEATED = tl.constexpr(3)  # stride 0
UNIT = tl.constexpr(4)  # stride 1
STEPPED = tl.constexpr(5)  # any other
