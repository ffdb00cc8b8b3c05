"""Fewer cases than a cross product, for choices that have no bearing on each other."""

from itertools import cycle, islice

import pytest


def each_value(**choices):
    """Like a `parametrize` for each name, but with only as many cases as the longest list. The others repeat."""
    count = max(map(len, choices.values()))
    return pytest.mark.parametrize(tuple(choices), list(islice(zip(*map(cycle, choices.values()), strict=True), count)))
