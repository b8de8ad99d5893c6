"""Integer helpers for planning. Triton's own cost 2 µs a call on the host."""


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def round_up(value: int, multiple: int) -> int:
    return ceil_div(value, multiple) * multiple


def ceil_pow2(value: int) -> int:
    return 1 << max(value - 1, 0).bit_length()


def floor_pow2(value: int) -> int:
    return 1 << (max(value, 1).bit_length() - 1)


def clamp(value: int, low: int, high: int) -> int:
    return max(low, min(value, high))


def powers_of_2(low: int, high: int) -> list[int]:
    return [2**bits for bits in range(high.bit_length()) if 2**bits >= low]
