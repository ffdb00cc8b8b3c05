"""Sizes of memory, as users write and read them."""

import re

Size = int | str  # Bytes, or text such as "24GiB".
_UNITS = {"": 1, "B": 1, "KB": 10**3, "MB": 10**6, "GB": 10**9, "TB": 10**12}
_BINARY_UNITS = {"TiB": 2**40, "GiB": 2**30, "MiB": 2**20, "KiB": 2**10}


def parse_bytes(size: Size) -> int:
    """A number of bytes, or text such as "24GiB" or "1.5 GB"."""
    units = _UNITS | {name.upper(): factor for name, factor in _BINARY_UNITS.items()}
    match = re.fullmatch(r"(\d+\.?\d*) *([A-Z]*)", str(size).strip().upper())
    if match is None or match[2] not in units or float(match[1]) * units[match[2]] < 1:
        raise ValueError(
            f'{size!r} is not a size of memory: write it like "24GiB" or "500MB", or give a count of bytes.'
        )
    return int(float(match[1]) * units[match[2]])


def format_bytes(size: float) -> str:
    unit = next((name for name, factor in _BINARY_UNITS.items() if size >= factor), None)
    return f"{size / _BINARY_UNITS[unit]:.1f} {unit}" if unit else f"{size:.0f} B"
