"""The launches of either pass of attention, by the algorithm that a config names."""

from triton_ops.core.plan import Plan, Scratch
from triton_ops.ops.attention import blocks_plan, gather_plan, masked_plan
from triton_ops.ops.attention.base import OverChosenKeys
from triton_ops.ops.attention.configs import AttentionProblem, Blocks, Config, Masked
from triton_ops.ops.attention.heuristic import choose_config


def plan_attention(op: OverChosenKeys, problem: AttentionProblem, config: Config | None) -> Plan:
    config, scratch = config or choose_config(problem), Scratch()
    algorithm = {Masked: masked_plan, Blocks: blocks_plan}.get(type(config), gather_plan)
    steps = (algorithm.backward_steps if problem.is_backward else algorithm.forward_steps)(op, problem, config, scratch)
    return Plan(config, tuple(steps), scratch.nbytes)
