"""The experts of a mixture: `moe_dispatch`, `moe_combine`, `moe_experts`, and the grouped products between them."""
