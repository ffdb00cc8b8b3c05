"""Patterns of module names, as `capture`, `intervene` and `trainable` take them."""

import difflib
from collections.abc import Iterable

from torch import nn


def matching_modules(model: nn.Module, patterns: str | Iterable[str], last_resort: Iterable[str] = ()) -> list[str]:
    """The names, in the model's order, that end with a pattern. Segments match whole, and `*` is one segment.

    What lies in the modules `last_resort` counts only for a pattern that matches nothing else.
    """
    inside = tuple(f"{name}." for name in last_resort)
    names = [name for name, _ in model.named_modules(remove_duplicate=False) if name]
    found: set[str] = set()
    for pattern in [patterns] if isinstance(patterns, str) else patterns:
        if not isinstance(pattern, str):
            raise TypeError(f'a module pattern is a string such as "layers.*.mlp", not {type(pattern).__name__}.')
        matches = [name for name in names if _matches(name, pattern)]
        if not matches:
            raise ValueError(f"no module's name ends with {pattern!r}. Near names: {_near(names, pattern)}.")
        found.update([name for name in matches if not name.startswith(inside)] or matches)
    return [name for name in names if name in found]


def _matches(name: str, pattern: str) -> bool:
    segments, wanted = name.split("."), pattern.split(".")
    pairs = zip(reversed(segments), reversed(wanted), strict=False)
    return len(segments) >= len(wanted) and all(want in ("*", segment) for segment, want in pairs)


def _near(names: list[str], pattern: str) -> str:
    length = pattern.count(".") + 1
    endings = {".".join(name.split(".")[-length:]) for name in names}
    return ", ".join(difflib.get_close_matches(pattern, endings, n=5, cutoff=0))
