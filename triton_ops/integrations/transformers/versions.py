"""The versions of transformers' attention code that the tests have seen, all from transformers 5.27.

`patch` names the fingerprint of a version that is not here. Read what has changed in that code, add the fingerprint,
and run `tests/integrations/patch`.
"""

# From each fingerprint to the class of `attention.py` that replaces that code.
KINDS = {
    "aa5201059c2d": "Indexer",  # deepseek_v32, axk2
    "453d28914e33": "Layer",  # deepseek_v32
    "426b3846ee2e": "Indexer",  # glm_moe_dsa, dots3_note
    "1826b71d6a0a": "Layer",  # glm_moe_dsa
    "a4e92289450d": "Layer",  # axk2
    "272d48109929": "Indexer",  # hy_v4, hy_v4_vl
    "4bd01147d6b5": "Layer",  # hy_v4, hy_v4_vl
    "08d66b19b309": "Indexer",  # mistral_large4
    "788a9f8cee07": "Layer",  # mistral_large4
    "3c9c39b7fce1": "Layer",  # dots3_note
    "723b660e1072": "Indexer",  # glm5_next
    "c155eaf76e30": "Layer",  # glm5_next
    "36fcd7095f06": "Indexer",  # qwen4, qwen4_moe, qwen4_exp
    "c9ca12c8d5e3": "Layer",  # qwen4, qwen4_moe, qwen4_exp
    "50851c77b8eb": "MiniMaxLayer",  # minimax_m3_vl
    "bb4c4f80e9fe": "MiniMaxIndexer",  # minimax_m3_vl
    "605f513cd3e2": "V4Scorer",  # deepseek_v4
    "773cb99668bd": "V4Indexer",  # deepseek_v4
    "cbe57560e2bb": "V4Compressor",  # deepseek_v4
    "f6c392f7644a": "V4Layer",  # deepseek_v4
    "cc684bdfb5d1": "V4Model",  # deepseek_v4
}
