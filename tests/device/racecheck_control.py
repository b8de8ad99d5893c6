"""A kernel with no race, in which `compute-sanitizer --tool racecheck` reports one. A script, for Hopper.

One warp group hands values to another as `latent_forward_kernel` hands over its `factors`, but only once.
"""

import torch

from triton_ops.device.gluon import UNSWIZZLED, barrier, gl, gluon, mbarrier, mma_layout

LAYOUT = gl.constexpr(gl.SliceLayout(1, mma_layout(1, 64)))


@gluon.jit
def produce(input_ptr, values, signal):
    values.store(gl.load(input_ptr + gl.arange(0, 64, LAYOUT)))
    barrier()
    mbarrier.arrive(signal)


@gluon.jit
def consume(result_ptr, values, signal):
    mbarrier.wait(signal, 0)
    gl.store(result_ptr + gl.arange(0, 64, LAYOUT), values.load(LAYOUT))


@gluon.jit
def hand_over_kernel(input_ptr, result_ptr):
    values = gl.allocate_shared_memory(gl.float32, [64], UNSWIZZLED)
    signal = gl.allocate_shared_memory(gl.int64, [1], mbarrier.MBarrierLayout())
    mbarrier.init(signal, 1)
    gl.warp_specialize([(produce, (input_ptr, values, signal)), (consume, (result_ptr, values, signal))], [4], [176])


if __name__ == "__main__":
    input, result = torch.randn(2, 64, device="cuda")
    hand_over_kernel[(1,)](input, result, num_warps=4)
    assert torch.equal(input, result)
