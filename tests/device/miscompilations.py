"""Signs, in a compiled kernel, of mistakes that Triton makes. The interpreter shows none of them."""

import ast
import re

_LINEAR_LAYOUT = re.compile(r"^(#linear\d*) = .*lane = (.*), warp = (.*), block", re.MULTILINE)
_REDUCTION = re.compile(r'"tt\.(?:reduce|scan)"\([^)]*\) <\{axis = (\d).*?\}\) : \(tensor<\S+, (.*?)>\) ->', re.DOTALL)


def _has_gap(bases, dim):
    bits = [bit for bit, basis in enumerate(bases) if basis[dim]]
    return bool(bits) and bits[-1] - bits[0] >= len(bits)


def reduces_over_interleaved_threads(binary):
    """Triton 3.6 takes the bits of a lane's or a warp's number that belong to one dimension to be neighbours."""
    ir = binary.asm["ttgir"]
    layouts = {name: tuple(map(ast.literal_eval, bases)) for name, *bases in _LINEAR_LAYOUT.findall(ir)}
    for position, layout in _REDUCTION.findall(ir):
        for lanes, warps in map(layouts.get, re.findall(r"#linear\d*", layout)[:1]):
            dims = list(range(len(lanes[0])))
            for sliced in reversed(re.findall(r"dim = (\d)", layout)):
                del dims[int(sliced)]
            axis = dims[int(position)]
            is_across_warps = any(basis[axis] for basis in warps)
            if any(_has_gap(bases, dim) for bases in (lanes, warps) for dim in (dims if is_across_warps else [axis])):
                return True
    return False


def pads_with_wrong_integers(binary):
    """Triton 3.8 extends the sign of a load's constant `other` over the neighbours in its register."""
    return bool(re.search(r"mov\.u(16|32) \S+ 0xf{12}(8000|ff80);", binary.asm["ptx"]))


def reads_an_unset_uniform_register(binary):
    """Triton 3.6's assembler can lose a matmul's descriptor, where two factors take turns at one address of smem."""
    written = set()
    for opcode, operands in re.findall(r"\t(?:@\S+ )?([A-Z][\w.]*) (.*);", binary.asm["sass"]):
        rest = operands.partition(",")[2]
        if opcode.startswith("UIADD3") and set(map(int, re.findall(r"UR(\d+)", rest))) - written:
            return True
        if target := re.search(r"^(?:U?P\w+, )?UR(\d+)", operands):
            written.update(range(int(target[1]), int(target[1]) + 1 + bool(re.search(r"\.(64|WIDE)", opcode))))
    return False
