"""Host code that several families use.

elementwise_steps  a copy or a small function, run by the elementwise kernels
matmul, matrices   the description that the matmuls with a table share, and their operands as matrices
runs               the counting sort of slots by their index
softmax            the temperature, the softcap and a softmax's partials
streaming          the config of kernels that pass over each row once
cases              the flags and checks that the matmuls' cases share
"""
