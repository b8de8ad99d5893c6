"""Host code that several families use.

elementwise_steps  a copy or a small function, run by the elementwise kernels
matmul, matrices   the description that the matmuls with a table share, and their operands as matrices
queries            the description that the indexer and attention share
runs               the counting sort of slots by their index
smem               a kernel's shared memory, or the scratch memory that stands in for it
softmax            the temperature, the softcap and a softmax's partials
streaming          the config of kernels that pass over each row once
cases              the flags and checks that the matmuls' cases share
"""
