"""Integer arithmetic for counts of tokens."""


def ceil_div(dividend: int, divisor: int) -> int:
    """Divide and round up. Unlike a division of floats, it is exact for numbers of any size."""
    return -(-dividend // divisor)
