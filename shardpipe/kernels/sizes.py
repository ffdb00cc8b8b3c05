"""Buffers of ever-new sizes fragment an accelerator's allocator."""


def rounded_size(size: int) -> int:
    """Rounded up to one of eight sizes to an octave."""
    step = 1 << max(size.bit_length() - 4, 0)
    return -(-size // step) * step
